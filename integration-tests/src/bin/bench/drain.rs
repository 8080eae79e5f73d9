//! How fast a backlog is drained, beside two readers that do nothing with it.

use std::{
    io::{Read, Write},
    net::TcpStream,
    process::Command,
    time::{Duration, Instant},
};

use integration_tests::{Mode, parse_lsn};

use crate::{
    measure::{Runs, Usage, cpu_time, heading, timed, turns},
    rig::{Backlog, EVENT, Rig, TABLE},
};

/// Events for each transaction, and events in all.
pub const SHAPES: [(u64, u64); 2] = [(1, 600_000), (100, 1_200_000)];

pub type Contestant<'a> = (&'a str, Box<dyn Fn(&Backlog) -> Usage + 'a>);

pub fn run(rig: &Rig) {
    for (per_transaction, events) in SHAPES {
        race(&rig.backlog(TABLE, events, per_transaction, EVENT), per_transaction, &contestants());
    }
}

pub fn contestants<'a>() -> Vec<Contestant<'a>> {
    vec![
        ("`pg_recvlogical` to /dev/null", Box::new(Backlog::recvlogical)),
        ("Ceiling: a reader that discards, in bursts", Box::new(Backlog::ceiling)),
        ("walpost, exactly once", Box::new(|backlog| backlog.relay(&[]))),
        ("walpost, at least once", Box::new(|backlog| backlog.relay(&Mode::AtLeastOnce.flags()))),
    ]
}

pub fn in_turns(backlog: &Backlog, contestants: &[Contestant]) -> Vec<Runs> {
    let mut results: Vec<_> =
        contestants.iter().map(|_| Runs { events: backlog.events, usages: Vec::new() }).collect();
    for (_, at) in turns(contestants.len()) {
        results[at].usages.push(contestants[at].1(backlog));
    }
    results
}

/// Runs them in turns, and prints their medians against the first two.
pub fn race(backlog: &Backlog, per_transaction: u64, contestants: &[Contestant]) -> Vec<Runs> {
    let results = in_turns(backlog, contestants);
    heading(&format!(
        "{per_transaction} a transaction | {} | To `pg_recvlogical` | To the ceiling",
        Runs::COLUMNS
    ));
    for ((name, _), runs) in contestants.iter().zip(&results) {
        let [plain, ceiling] = [0, 1].map(|other| runs.rate(0.5) / results[other].rate(0.5));
        println!("| {name} | {} | {plain:.2} | {ceiling:.2} |", runs.cells());
    }
    println!();
    results
}

impl Backlog {
    /// Times `walpost run --drain` from start to exit, and checks that every event came.
    pub fn relay(&self, flags: &[&str]) -> Usage {
        self.relay_to(flags, |_| self.scene.topic(), self.events)
    }

    /// `topic` gives, for the slot's name, the topic that must gain `records`.
    pub fn relay_to(&self, flags: &[&str], topic: impl Fn(&str) -> String, records: u64) -> Usage {
        self.drain_by(self.scene.command(&[&["run", "--drain"], flags].concat()), topic, records)
    }

    /// As [`Self::relay_to`], for any binary's `run --drain`.
    pub fn drain_by(&self, mut command: Command, topic: impl Fn(&str) -> String, records: u64) -> Usage {
        self.with_slot(|slot| {
            let (scene, topic) = (&self.scene, topic(slot));
            let (usage, _) = timed(command.args(["--slot", slot, "--publication", &scene.name]));
            assert_eq!(scene.kafka.count(&topic), records);
            if topic != scene.topic() {
                scene.kafka.empty(&topic);
            }
            usage
        })
    }

    pub fn recvlogical(&self) -> Usage {
        self.with_slot(|slot| {
            let mut command = Command::new(self.scene.postgres.dir.join("bin/pg_recvlogical"));
            command.args([
                "--dbname",
                &self.scene.url,
                "--slot",
                slot,
                "--start",
                "--file",
                "/dev/null",
                "--endpos",
                &self.end,
            ]);
            timed(command.args([
                "--fsync-interval",
                "0",
                "-o",
                "proto_version=1",
                "-o",
                &format!("publication_names={}", self.scene.name),
            ]))
            .0
        })
    }

    /// The walsender's own limit: this looks at nothing but the last bytes of each read.
    fn ceiling(&self) -> Usage {
        self.with_slot(|slot| {
            let (scene, start, cpu) = (&self.scene, Instant::now(), cpu_time(std::process::id()));
            let mut socket = TcpStream::connect(("127.0.0.1", scene.postgres.port)).unwrap();
            let mut send = |tag: &[u8], body: String| {
                socket
                    .write_all(&[tag, &(body.len() as u32 + 4).to_be_bytes(), body.as_bytes()].concat())
                    .unwrap()
            };
            send(
                b"",
                format!("\0\x03\0\0user\0ceiling\0database\0{}\0replication\0database\0\0", scene.name),
            );
            send(
                b"Q",
                format!(
                    "START_REPLICATION SLOT {slot} LOGICAL 0/0 (proto_version '1', publication_names '{}')\0",
                    scene.name
                ),
            );
            let (mut buffer, end) = (vec![0; 8 << 20], parse_lsn(&self.end));
            let mut pause = Duration::from_millis(40);
            loop {
                let mut length = socket.read(&mut buffer).unwrap();
                assert!(length > 0, "the server hung up on the ceiling's reader");
                // Each read opens the window for more of what waits on the server's side.
                socket.set_nonblocking(true).unwrap();
                while let Ok(more @ 1..) = socket.read(&mut buffer[length..]) {
                    length += more;
                }
                socket.set_nonblocking(false).unwrap();
                // A caught-up server's last message is a keepalive with its position.
                if let Some([b'd', 0, 0, 0, 22, b'k', rest @ ..]) = buffer[..length].last_chunk::<23>()
                    && u64::from_be_bytes(*rest.first_chunk().unwrap()) >= end
                {
                    return Usage {
                        wall: start.elapsed(),
                        cpu: cpu_time(std::process::id()) - cpu,
                        peak_memory: buffer.len() as u64,
                    };
                }
                // While it sleeps the kernel merges the server's sends, up to what the sockets hold.
                pause =
                    pause.mul_f64((2.5e6 / length as f64).clamp(0.5, 1.25)).min(Duration::from_millis(40));
                std::thread::sleep(pause);
            }
        })
    }
}
