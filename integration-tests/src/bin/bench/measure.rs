//! Time, CPU and memory of a process, and medians of them.

use std::{
    fs,
    process::Command,
    time::{Duration, Instant},
};

use integration_tests::{Finished, Process};

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub wall: Duration,
    pub cpu: Duration,
    pub peak_memory: u64,
}

/// Runs a command to its end, which must be exit 0.
pub fn timed(command: &mut Command) -> (Usage, Finished) {
    let (start, process, mut usage) = (Instant::now(), Process::spawn(command), Usage::default());
    // An ended process keeps its CPU time until it is waited for, but not its memory.
    while let Some(peak) = process.peak_memory() {
        usage.peak_memory = peak;
        std::thread::sleep(Duration::from_millis(5));
    }
    (usage.wall, usage.cpu) = (start.elapsed(), cpu_time(process.pid()));
    (usage, process.wait().exits(0))
}

/// Of all its threads, in steps of 10 ms.
pub fn cpu_time(pid: u32) -> Duration {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let ticks = stat
        .rsplit_once(") ")
        .unwrap()
        .1
        .split(' ')
        .skip(11)
        .take(2)
        .map(|ticks| ticks.parse::<u64>().unwrap());
    Duration::from_millis(ticks.sum::<u64>() * 10)
}

pub fn percentile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let place = (values.len() - 1) as f64 * share;
    f64::midpoint(values[place.floor() as usize], values[place.ceil() as usize])
}

/// Several runs of one job on `events` events.
pub struct Runs {
    pub events: u64,
    pub usages: Vec<Usage>,
}

impl Runs {
    pub const COLUMNS: &str = "Events/s (lowest-highest) | CPU an event | Peak memory";

    pub fn one(events: u64, usage: Usage) -> Self {
        Self { events, usages: vec![usage] }
    }

    pub fn of(events: u64, job: impl FnMut() -> Usage) -> Self {
        Self { events, usages: std::iter::repeat_with(job).take(rounds()).collect() }
    }

    pub fn seconds(&self) -> f64 {
        self.events as f64 / self.rate(0.5)
    }

    pub fn rate(&self, share: f64) -> f64 {
        percentile(self.usages.iter().map(|usage| self.events as f64 / usage.wall.as_secs_f64()), share)
    }

    pub fn cpu_microseconds(&self) -> f64 {
        percentile(self.usages.iter().map(|usage| usage.cpu.as_secs_f64() * 1e6 / self.events as f64), 0.5)
    }

    pub fn cells(&self) -> String {
        let memory = self.usages.iter().map(|usage| usage.peak_memory).max().unwrap() / 1_000_000;
        let [low, median, high] = [0.0, 0.5, 1.0].map(|share| grouped(self.rate(share)));
        let spread = if self.usages.len() > 1 { format!(" ({low}-{high})") } else { String::new() };
        format!("{median}{spread} | {:.1} us | {memory} MB", self.cpu_microseconds())
    }
}

/// To three significant digits, with commas.
pub fn grouped(number: f64) -> String {
    let unit = 10f64.powf((number.max(1.0).log10().floor() - 2.0).max(0.0));
    let digits = format!("{:.0}", (number / unit).round() * unit);
    digits
        .as_bytes()
        .rchunks(3)
        .rev()
        .map(|group| str::from_utf8(group).unwrap())
        .collect::<Vec<_>>()
        .join(",")
}

/// Starts a Markdown table.
pub fn heading(columns: &str) {
    println!("| {columns} |\n{}|", "|---".repeat(columns.split('|').count()));
}

/// How many times each contestant runs.
pub fn rounds() -> usize {
    std::env::var("ROUNDS").map_or(3, |rounds| rounds.parse().expect("ROUNDS is a number"))
}

/// The round and the contestant of each run. Every other round goes backwards, so that a drift in
/// the machine's speed favours nobody.
pub fn turns(contestants: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..rounds()).flat_map(move |round| {
        (0..contestants).map(move |at| (round, if round % 2 == 0 { at } else { contestants - 1 - at }))
    })
}
