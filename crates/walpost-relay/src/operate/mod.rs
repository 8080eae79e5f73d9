//! What an operator asks of a relay, apart from running it.

mod init;
mod presets;
mod recover;
mod teardown;

pub use init::{Proposal, Proposed, propose, setup_sql};
pub use recover::Recovery;
pub use teardown::Teardown;
