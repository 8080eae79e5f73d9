//! What an operator asks of a relay, apart from running it.
//!
//! `recover`, `teardown` and skipping an event take the leader's lock. The others run beside a relay.
//! Those that write to Kafka have transactional ids of their own, and none of them moves the checkpoint.

mod check;
mod dead_letters;
mod gaps;
mod init;
mod presets;
mod preview;
mod recover;
mod replay;
mod selection;
mod status;
mod teardown;
mod verify;

pub use dead_letters::{Redriven, ShownLetter};
pub use init::{Proposal, Proposed, propose, setup_sql};
pub use recover::Recovery;
pub use replay::Replayed;
pub use selection::Selection;
pub use status::Status;
pub use teardown::Teardown;
pub use verify::{Audit, Findings, Mode};
