//! Decides how long the stream's reader pauses when the socket runs dry.
//!
//! The walsender makes one `send` for each message. While we do not read, TCP merges them, which
//! halves its cost. So during a backlog we pause, for as long as the sockets can hold what comes.
//! All times are the server's, from the messages themselves.

use std::time::Duration;

use pgwire_replication::protocol::unix_to_pg_timestamp;
use walpost_core::pgoutput;

use crate::connection::FRAME_HEADER;

/// A transaction that is this old when the server sends it shows a backlog.
const BEHIND: Duration = Duration::from_millis(50);
/// More gains nothing, and this is well within what Linux lets a socket hold.
const BURST_BYTES: f64 = 2_500_000.0;
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(40);

pub struct Bursts {
    /// The server has more to send at once.
    pub behind: bool,
    pause: Duration,
    /// When the last message was sent, in microseconds.
    last_sent: i64,
    /// These two are since the last pause.
    bytes: usize,
    longest_stall: Duration,
}

impl Bursts {
    pub fn new() -> Self {
        Self {
            behind: false,
            pause: LONGEST_PAUSE / 8,
            last_sent: 0,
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

    /// Call it when the socket has run dry.
    pub fn pause(&mut self) -> Option<Duration> {
        let (bytes, stall) = (std::mem::take(&mut self.bytes), std::mem::take(&mut self.longest_stall));
        if !self.behind {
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

    /// The share of the time in which a server with a backlog can send, and the last pause.
    fn simulate(socket_bytes: u64) -> (f64, Duration) {
        let (mut bursts, mut now, mut sending) = (Bursts::new(), 0, 0);
        bursts.behind = true;
        let mut frame = [0; MESSAGE_BYTES as usize];
        (frame[0], frame[FRAME_HEADER]) = (b'd', b'w');
        for _ in 0..500 {
            let pause = bursts.pause().unwrap().as_micros() as u64;
            let messages = (pause / MESSAGE_MICROSECONDS).min(socket_bytes / MESSAGE_BYTES);
            for sent in (0..messages).map(|message| now + message * MESSAGE_MICROSECONDS) {
                frame[FRAME_HEADER + 17..][..8].copy_from_slice(&sent.to_be_bytes());
                bursts.note(&frame);
            }
            (now, sending) = (now + pause, sending + messages * MESSAGE_MICROSECONDS);
        }
        (sending as f64 / now as f64, bursts.pause)
    }

    #[test]
    fn pauses_fit_what_the_sockets_hold() {
        for socket_bytes in [128 << 10, 256 << 10, 1 << 20, 8 << 20] {
            let (share, _) = simulate(socket_bytes);
            assert!(share > 0.85, "{socket_bytes} bytes: {share}");
        }
        assert!(simulate(8 << 20).1 > LONGEST_PAUSE / 2);
    }
}
