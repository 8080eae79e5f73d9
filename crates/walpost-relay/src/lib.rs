//! The relay joins `walpost-postgres` to `walpost-kafka`.
//!
//! The `supervisor` runs one session after another. A session becomes the `leader`, goes through
//! `startup`, and then has the `driver` run `walpost-core`'s engine, with the `backfill` and the
//! `cleanup` beside it. Every row becomes a record in the `pipeline`, also for the `commands`.

mod backfill;
mod cleanup;
pub mod commands;
mod driver;
mod gaps;
mod leader;
mod metrics;
mod outbox;
mod pipeline;
mod relay;
mod servers;
mod startup;
mod supervisor;
mod tally;

pub use relay::Relay;
