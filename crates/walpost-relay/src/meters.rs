//! The relay's own metrics. The slot's are read on a connection of their own, so that a standby, a
//! stalled relay and a halted one all still tell how much WAL is piling up.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeSet, VecDeque},
    sync::{Arc, Mutex, atomic::AtomicU64},
    time::Duration,
};

use foldhash::HashMap;
use jiff::Timestamp;
use prometheus_client::metrics::{
    counter::Counter,
    family::Family,
    gauge::Gauge,
    histogram::{Histogram, exponential_buckets},
};
use tokio::time::sleep;
use tracing::debug;
use walpost_core::{Lsn, Result};
use walpost_postgres::{Primary, slot::Standing};

use crate::{
    Relay,
    monitor::{Monitor, Panel, Role, Unit},
};

/// Topics past this many are counted together, since rows can name any number of them.
const TOPIC_LABELS: usize = 200;
const OTHER_TOPICS: &str = "(other)";

type ByTopic = Family<[(&'static str, String); 1], Counter>;
/// A gauge that is absent while its value is not known.
type Known = Family<[(&'static str, String); 1], Gauge<f64, AtomicU64>>;

pub struct Meters {
    pub monitor: Monitor,
    events: ByTopic,
    bytes: ByTopic,
    topics: RefCell<BTreeSet<String>>,
    all_events: Counter,
    dead_letters: Counter,
    latency: Histogram,
    worst_latency: Arc<Mutex<Option<f64>>>,
    pub cleaned: Counter,
    pub cleanup_backlog: Gauge,
    /// All that was committed before this time is in Kafka.
    delivered_until: Cell<Option<Timestamp>>,
}

/// What one batch holds. It counts only once the batch is stored.
#[derive(Default)]
pub struct Counts {
    /// Events and bytes.
    topics: HashMap<String, (u64, u64)>,
    pub dead_letters: u64,
}

impl Counts {
    pub fn add(&mut self, topic: &str, bytes: usize) {
        let (events, total) = match self.topics.get_mut(topic) {
            Some(counts) => counts,
            None => self.topics.entry(topic.to_owned()).or_default(),
        };
        (*events, *total) = (*events + 1, *total + bytes as u64);
    }

    pub fn is_empty(&self) -> bool {
        self.topics.is_empty() && self.dead_letters == 0
    }
}

impl Meters {
    pub fn new(monitor: &Monitor) -> Self {
        let buckets = Histogram::new(exponential_buckets(0.001, 2.0, 18));
        let meters = Self {
            events: monitor.register("events", "Events that Kafka has acknowledged", ByTopic::default()),
            bytes: monitor.register(
                "event_bytes",
                "The bytes of those events' keys, values and headers",
                ByTopic::default(),
            ),
            dead_letters: monitor.register("dead_letters", "Events that were set aside", Counter::default()),
            latency: monitor.register(
                "commit_to_ack_seconds",
                "From PostgreSQL's commit to Kafka's acknowledgement, for each batch's oldest event",
                buckets,
            ),
            cleaned: monitor.register(
                "cleaned_rows",
                "Delivered rows that were deleted or marked",
                Counter::default(),
            ),
            cleanup_backlog: monitor.register(
                "cleanup_backlog_rows",
                "Delivered rows that wait for their clean-up",
                Gauge::default(),
            ),
            monitor: monitor.clone(),
            topics: RefCell::default(),
            all_events: Counter::default(),
            worst_latency: Arc::default(),
            delivered_until: Cell::new(None),
        };
        let (events, worst) = (meters.all_events.clone(), meters.worst_latency.clone());
        monitor.chart("Events", Unit::PerSecond, move || Some(events.get() as f64));
        monitor.chart("Commit to acknowledgement, worst", Unit::Seconds, move || worst.lock().ok()?.take());
        meters
    }

    /// A batch was stored. `advanced` says that it moved the checkpoint, or that nothing is left to read.
    pub fn stored(&self, counts: Counts, advanced: bool, delivered_until: Option<Timestamp>) {
        if advanced || !counts.is_empty() {
            self.monitor.progress(Role::Leader);
        }
        self.delivered_until.set(delivered_until);
        self.dead_letters.inc_by(counts.dead_letters);
        let mut known = self.topics.borrow_mut();
        for (topic, (events, bytes)) in counts.topics {
            let topic = if known.contains(&topic) || known.len() < TOPIC_LABELS {
                topic
            } else {
                OTHER_TOPICS.into()
            };
            known.insert(topic.clone());
            let label = [("topic", topic)];
            self.events.get_or_create(&label).inc_by(events);
            self.bytes.get_or_create(&label).inc_by(bytes);
            self.all_events.inc_by(events);
        }
    }

    pub fn acknowledged(&self, committed: Timestamp) {
        let seconds = Timestamp::now().duration_since(committed).as_secs_f64().max(0.0);
        self.latency.observe(seconds);
        let mut worst = self.worst_latency.lock().expect("no holder panics");
        *worst = Some(worst.unwrap_or(0.0).max(seconds));
    }

    /// Reads the slot's standing each second, for as long as the process runs.
    pub async fn watch_slot(&self, relay: &Relay) -> ! {
        let gauges = SlotGauges::new(&self.monitor);
        let mut lag = Lag::default();
        loop {
            let Err(error) = self.follow(relay, &gauges, &mut lag).await else { continue };
            debug!("cannot read the slot's standing: {error}");
            gauges.show("", None, None);
            sleep(Duration::from_secs(2)).await;
        }
    }

    async fn follow(&self, relay: &Relay, gauges: &SlotGauges, lag: &mut Lag) -> Result<()> {
        let postgres = (relay.postgres)()?;
        let (_, mut connection) = Primary::find(&postgres).await?;
        loop {
            let standing = Standing::read(&mut connection, &postgres.slot).await?;
            let seconds = standing.as_ref().map(|standing| lag.seconds(standing, self.delivered_until.get()));
            gauges.show(&postgres.slot.to_string(), standing.as_ref(), seconds);
            let row = |topic: &String| {
                let label = [("topic", topic.clone())];
                vec![
                    topic.clone(),
                    self.events.get_or_create(&label).get().to_string(),
                    self.bytes.get_or_create(&label).get().to_string(),
                ]
            };
            let rows = self.topics.borrow().iter().map(row).collect();
            self.monitor.panel("Topics", Panel { columns: vec!["Topic", "Events", "Bytes"], rows });
            tokio::select! {
                error = connection.closed() => return Err(error),
                () = sleep(Duration::from_secs(1)) => {}
            }
        }
    }
}

/// Remembers when the WAL reached each LSN that the slot has yet to confirm.
#[derive(Default)]
struct Lag(VecDeque<(Lsn, Timestamp)>);

impl Lag {
    fn seconds(&mut self, standing: &Standing, delivered_until: Option<Timestamp>) -> f64 {
        let first = self.0.is_empty();
        // A long outage thins the samples out, so that they take no more room.
        if self.0.len() >= 4096 {
            self.0 = self.0.iter().copied().step_by(2).collect();
        }
        self.0.push_back((standing.wal_end, standing.now));
        let confirmed = self.0.partition_point(|(lsn, _)| *lsn <= standing.confirmed);
        self.0.drain(..confirmed.saturating_sub(1));
        let oldest = self.0.iter().find(|(lsn, _)| *lsn > standing.confirmed).map(|(_, at)| *at);
        // A backlog from before this process began is older than any sample.
        let older = delivered_until.filter(|_| !first && confirmed == 0);
        oldest
            .map_or(0.0, |oldest| standing.now.duration_since(older.unwrap_or(oldest)).as_secs_f64().max(0.0))
    }
}

struct SlotGauges {
    gauges: [Known; 5],
    latest: Arc<Mutex<[Option<f64>; 5]>>,
}

impl SlotGauges {
    fn new(monitor: &Monitor) -> Self {
        let gauges = [
            ("lag_seconds", "The age of the oldest WAL that the slot has not confirmed"),
            ("lag_bytes", "The WAL that the slot has not confirmed"),
            ("retained_wal_bytes", "The WAL that the slot keeps on disk"),
            ("wal_headroom_bytes", "The WAL that may still be written before the slot is invalidated"),
            ("slot_xmin_age", "The transactions for which the slot keeps vacuum from the catalogs"),
        ];
        let latest = Arc::new(Mutex::new([None; 5]));
        for (at, title, unit) in [(0, "Lag", Unit::Seconds), (2, "WAL retained", Unit::Bytes)] {
            let latest = latest.clone();
            monitor.chart(title, unit, move || latest.lock().ok()?[at]);
        }
        Self { gauges: gauges.map(|(name, help)| monitor.register(name, help, Known::default())), latest }
    }

    fn show(&self, slot: &str, standing: Option<&Standing>, lag: Option<f64>) {
        let values = standing.map_or([None; 5], |it| {
            let bytes = [
                Some(it.lag_bytes() as i64),
                it.retained_bytes().map(|bytes| bytes as i64),
                it.headroom_bytes,
                it.xmin_age,
            ];
            let [behind, retained, headroom, age] = bytes.map(|number| number.map(|number| number as f64));
            [lag, behind, retained, headroom, age]
        });
        for (gauge, value) in self.gauges.iter().zip(values) {
            gauge.clear();
            value
                .into_iter()
                .for_each(|value| _ = gauge.get_or_create(&[("slot", slot.to_owned())]).set(value));
        }
        *self.latest.lock().expect("no holder panics") = values;
    }
}
