//! The checkpoint topic gives back the last state that was stored, and a commit stays small.

use std::collections::{BTreeMap, HashSet};

use fastrand::Rng;
use walpost_core::{
    Lsn,
    formats::{
        log::{StateReader, StateRecord, StateWriter, close_gap},
        state::{Foreign, Gap, OutboxState, Phase, State},
    },
};

use super::{example, read, record};

/// A leader that stores random states, and what a reader must find.
struct Run {
    rng: Rng,
    example: State,
    topic: Vec<StateRecord>,
    state: State,
    writer: StateWriter,
    /// A leader keeps a closed gap until it reads the topic again.
    closed: HashSet<u32>,
}

impl Run {
    fn new(seed: u64) -> Self {
        let (state, mut writer) = (example(), StateWriter::default());
        let topic = writer.write(&state);
        Self {
            rng: Rng::with_seed(seed),
            example: state.clone(),
            topic,
            state,
            writer,
            closed: HashSet::new(),
        }
    }

    fn expected(&self) -> State {
        let mut state = self.state.clone();
        state.outboxes.sort_by(|a, b| a.id.cmp(&b.id));
        state.gaps.retain(|gap| !self.closed.contains(&gap.id));
        state
    }

    /// Returns what it has done.
    fn step(&mut self) -> &'static str {
        match self.rng.u8(..20) {
            0..8 => {
                (0..self.rng.u8(1..4)).for_each(|_| self.change());
                self.topic.extend(self.writer.write(&self.state));
                "a commit with changes"
            }
            8..12 => {
                for _ in 0..self.rng.u8(1..40) {
                    self.state.checkpoint.idle.0 += 1;
                    self.topic.extend(self.writer.write_checkpoint(&self.state.checkpoint));
                }
                "commits of the checkpoint alone"
            }
            12..14 => {
                let Some(gap) = self.rng.choice(&self.state.gaps) else { return "nothing" };
                self.closed.insert(gap.id);
                self.topic.push(close_gap(gap.id));
                "a closure"
            }
            14..16 => {
                self.topic.push(record("fence", ""));
                self.state = self.expected();
                self.writer = read(&self.topic).1;
                "a new leader"
            }
            16..19 => {
                // The active segment is left as it is, and tombstones stay for a while.
                let active = self.topic.split_off(self.rng.usize(..=self.topic.len()));
                self.topic = compacted(&self.topic, self.rng.bool());
                self.topic.extend(active);
                "a compaction"
            }
            _ => {
                self.topic.extend(std::mem::take(&mut self.writer).erase());
                assert_eq!(read(&self.topic).0, None);
                // The new relay's gaps have the ids of earlier ones, whose closures are still there.
                self.closed.clear();
                self.state = self.example.clone();
                self.topic.extend(self.writer.write(&self.state));
                "a teardown and a first start"
            }
        }
    }

    fn change(&mut self) {
        let Self { rng, example, state, .. } = self;
        // Few names, so that an entry that was removed often comes back.
        let name = ["a", "b", "message:c", "\"d:é\"", "gap:1", ""][rng.usize(..6)];
        let foreign = if rng.bool() { Foreign::Prefix(name.into()) } else { Foreign::Table(rng.u32(..3)) };
        match rng.u8(..9) {
            0..3 => {
                let like = rng.choice(&example.outboxes).unwrap().clone();
                state.outboxes.retain(|outbox| outbox.id != name);
                state.outboxes.push(OutboxState { id: name.into(), swept: rng.i64(..), ..like });
            }
            3 => state.outboxes.retain(|_| rng.bool()),
            4 => drop(
                state.passed_over.insert(foreign, example.checkpoint.whole.clone().filter(|_| rng.bool())),
            ),
            5 => state.passed_over.retain(|_, _| rng.bool()),
            6 => state.publication = example.publication.clone().filter(|_| rng.bool()),
            _ => {
                state.checkpoint.last_gap += 1;
                let like = rng.choice(&example.gaps).unwrap().clone();
                state.gaps.push(Gap { id: state.checkpoint.last_gap, ..like });
            }
        }
    }
}

/// Each key's last record.
fn compacted(topic: &[StateRecord], keeps_tombstones: bool) -> Vec<StateRecord> {
    let mut keys = HashSet::new();
    let stays =
        |(key, value): &&StateRecord| keys.insert(key.clone()) && (keeps_tombstones || value.is_some());
    let mut kept: Vec<_> = topic.iter().rev().filter(stays).cloned().collect();
    kept.reverse();
    kept
}

#[test]
fn the_last_state_is_read_back_after_any_commits_and_any_compaction() {
    let mut tally = BTreeMap::<_, usize>::new();
    for seed in 0..40 {
        let mut run = Run::new(seed);
        for _ in 0..60 {
            let step = run.step();
            *tally.entry(step).or_default() += 1;
            let expected = Some(Ok(run.expected()));
            assert_eq!(read(&run.topic).0, expected, "seed {seed}, after {step}");
            assert_eq!(
                read(&compacted(&run.topic, false)).0,
                expected,
                "seed {seed}, compacted after {step}"
            );
        }
    }
    tally.remove("nothing");
    assert!(tally.len() == 6 && tally.values().all(|times| *times >= 50), "{tally:?}");
}

#[test]
fn entries_after_the_last_checkpoint_do_not_count() {
    let (mut state, mut writer) = (example(), StateWriter::default());
    let mut topic = writer.write(&state);
    state.outboxes[0].swept += 1;
    state.publication = None;
    topic.extend(writer.write(&state));
    topic.pop();
    assert_eq!(read(&topic).0, Some(Ok(example())));
}

/// They all stream, and the checkpoint's snapshot is as long as a stored one gets.
fn with_500_outboxes() -> State {
    let mut state = example();
    let whole = state.checkpoint.whole.as_mut().unwrap();
    let in_progress: Vec<_> = (0..1000).map(|xid| (50_000_000_000_u64 + xid).to_string()).collect();
    whole.snapshot = format!("0:60000000000:{}", in_progress.join(",")).parse().unwrap();
    *whole = whole.clone().shortened();

    let like = state.outboxes.iter().find(|outbox| outbox.id == "public.outbox").unwrap().clone();
    let like = OutboxState { phase: Phase::Streaming, held: None, damage: None, ..like };
    let outbox = |at| {
        let name = format!("tenant_{at:03}.outbox");
        OutboxState { id: name.clone(), name, ..like.clone() }
    };
    state.outboxes = (0..500).map(outbox).collect();
    state.gaps.clear();
    state
}

#[test]
fn a_commit_stores_under_2_kb_with_500_outboxes() {
    let (mut state, mut writer) = (with_500_outboxes(), StateWriter::default());
    writer.write(&state);
    for commit in 0..600 {
        state.checkpoint.idle = Lsn(state.checkpoint.idle.0 + 100);
        // With nothing else changed, `write` must store no more than `write_checkpoint`.
        let records =
            if commit % 100 == 0 { writer.write(&state) } else { writer.write_checkpoint(&state.checkpoint) };
        let bytes: usize = records.iter().map(|(key, value)| key.len() + value.as_ref().unwrap().len()).sum();
        assert!(bytes < 2000, "commit {commit} stores {bytes} bytes");
    }
}

#[test]
fn a_reader_goes_back_no_further_as_the_topic_grows() {
    let without_gaps = State { gaps: Vec::new(), ..example() };
    for (state, most_records) in [(without_gaps, 300), (with_500_outboxes(), 1100)] {
        let mut writer = StateWriter::default();
        let mut topic = writer.write(&state);
        (0..2000).for_each(|_| topic.extend(writer.write_checkpoint(&state.checkpoint)));
        assert_eq!(read(&topic[topic.len() - most_records..]).0, Some(Ok(state)));

        let mut reader = StateReader::default();
        topic.iter().rev().take(most_records).for_each(|(key, value)| reader.read(key, value.as_deref()));
        assert!(reader.is_done());
    }
}
