//! What an operator asks of a relay, apart from running it.

mod check;
mod init;
mod presets;
mod preview;
mod recover;
mod status;
mod teardown;

pub use init::{Proposal, Proposed, propose, setup_sql};
pub use recover::Recovery;
pub use status::Status;
pub use teardown::Teardown;
