//! Decides how long the stream's reader pauses when the socket runs dry.
//!
//! The walsender makes one `send` for each message. While we do not read, TCP merges them, which
//! halves its cost. So during a backlog we pause, for as long as the sockets can hold what comes.
//! Each message tells when it was sent, by the server's clock, which need not agree with ours.

use std::time::Duration;

use pgwire_replication::protocol::unix_to_pg_timestamp;
use walpost_core::pgoutput;

use crate::connection::FRAME_HEADER;

/// A transaction that is this old when the server sends it shows a backlog.
const BEHIND: Duration = Duration::from_millis(50);
/// More gains nothing, and this is well within what Linux lets a socket hold.
const BURST_BYTES: f64 = 2_500_000.0;
/// A message that took this much longer than the quickest has waited in the server's socket.
const QUEUED_MICROSECONDS: i64 = 2_000;
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(40);

pub struct Bursts {
    /// The server has more to send at once.
    pub behind: bool,
    pause: Duration,
    /// When the last message was sent, in microseconds.
    last_sent: i64,
    /// The least by which our clock was ahead of a message's, at a dry socket.
    quickest: i64,
    /// These two are since the last pause.
    bytes: usize,
    longest_stall: Duration,
}

impl Bursts {
    pub fn new() -> Self {
        Self {
            behind: false,
            pause: LONGEST_PAUSE / 2,
            last_sent: 0,
            quickest: i64::MAX,
            bytes: 0,
            longest_stall: Duration::ZERO,
        }
    }

    pub fn note(&mut self, frame: &[u8]) {
        match (frame[0], frame.get(FRAME_HEADER..).unwrap_or_default()) {
            // The server sends a keepalive when it has caught up.
            (b'd', [b'k', ..]) => self.behind = false,
            (b'd', [b'w', rest @ ..]) => {
                let Some((sent, data)) = rest.get(16..).and_then(<[u8]>::split_first_chunk) else { return };
                let sent = i64::from_be_bytes(*sent);
                let since = |then| Duration::from_micros(sent.saturating_sub(then).max(0) as u64);
                match pgoutput::begun(data) {
                    // Before a transaction the server reads WAL, which may take any time.
                    Some(begun) => self.behind = since(unix_to_pg_timestamp(begun.commit_time)) > BEHIND,
                    None => self.longest_stall = self.longest_stall.max(since(self.last_sent)),
                }
                (self.last_sent, self.bytes) = (sent, self.bytes + frame.len());
            }
            _ => {}
        }
    }

    /// Call it when the socket has run dry, with any steady clock.
    pub fn pause(&mut self, now: Duration) -> Option<Duration> {
        let transit = (now.as_micros() as i64).saturating_sub(self.last_sent);
        // It creeps up, since clocks drift apart.
        self.quickest = transit.min(self.quickest.saturating_add(1));
        // Our side can run dry while the server's still holds much, as it does when our window is small.
        if self.behind && transit.saturating_sub(self.quickest) > QUEUED_MICROSECONDS {
            return None;
        }
        let (bytes, stall) = (std::mem::take(&mut self.bytes), std::mem::take(&mut self.longest_stall));
        if !self.behind {
            self.quickest = i64::MAX;
            return None;
        }
        // A server that stalled within a transaction was waiting for us: the sockets were full.
        let fit = if stall > self.pause / 4 { 0.6 } else { (BURST_BYTES / bytes as f64).clamp(0.5, 1.1) };
        self.pause = self.pause.mul_f64(fit).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        Some(self.pause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MESSAGE_BYTES: u64 = 400;
    const MESSAGE_MICROSECONDS: u64 = 5;

    /// The share of the time in which a server with a backlog can send, and the last pause. One
    /// read gets at most `window` bytes of the `capacity` that both sockets hold.
    fn simulate(window: u64, capacity: u64) -> (f64, Duration) {
        let (mut bursts, mut queue) = (Bursts::new(), std::collections::VecDeque::new());
        bursts.behind = true;
        let mut frame = [0; MESSAGE_BYTES as usize];
        (frame[0], frame[FRAME_HEADER]) = (b'd', b'w');
        let (steps, mut sent, mut paused_until) = (600_000, 0, 0);
        for now in (0..steps).map(|step| step * MESSAGE_MICROSECONDS) {
            if (queue.len() as u64) < capacity / MESSAGE_BYTES {
                queue.push_back(now);
                sent += 1;
            }
            if now >= paused_until {
                for time in queue.drain(..queue.len().min((window / MESSAGE_BYTES) as usize)) {
                    frame[FRAME_HEADER + 17..][..8].copy_from_slice(&time.to_be_bytes());
                    bursts.note(&frame);
                }
                let our_clock = Duration::from_secs(7) + Duration::from_micros(now);
                paused_until = now + bursts.pause(our_clock).unwrap_or_default().as_micros() as u64;
            }
        }
        (f64::from(sent) / steps as f64, bursts.pause)
    }

    #[test]
    fn pauses_fit_what_the_sockets_hold() {
        for (window, capacity) in
            [(128 << 10, 256 << 10), (128 << 10, 1 << 20), (64 << 10, 4 << 20), (8 << 20, 8 << 20)]
        {
            let (share, _) = simulate(window, capacity);
            assert!(share > 0.85, "{window} of {capacity} bytes: {share}");
        }
        assert!(simulate(64 << 10, 4 << 20).1 > LONGEST_PAUSE / 2);
    }
}
