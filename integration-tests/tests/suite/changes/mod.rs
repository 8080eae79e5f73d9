//! What operators and applications do to a relay, and what must become of the events.

mod backfills;
mod catalog;
mod checkpoints;
mod failed_scans;
mod gaps;
mod outboxes;
mod signals;
mod slots;
pub mod steps;
