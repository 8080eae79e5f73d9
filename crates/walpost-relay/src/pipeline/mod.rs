//! The one way from a row to Kafka, whether it is streamed, backfilled, replayed, repaired or redriven.
//!
//! The [`Pipeline`] filters, maps, encodes and admits a row, also for those who send nothing. The
//! [`Publisher`] sends its record or deals with its failure, and [`send_scan`] does so for a whole scan.

mod batches;
mod progress;
mod publisher;
mod stages;

pub use batches::{Sent, send_scan};
pub use progress::Progress;
pub use publisher::{Fate, Publisher};
pub use stages::{Judgement, LATE, Late, Pipeline};
