//! walpost's rules, with no I/O and no clock: positions, pgoutput, the mapping from rows to records,
//! the ledger of what may be confirmed, the stored formats and the decision how to resume.

pub mod checkpoint;
mod error;
pub mod guards;
pub mod ledger;
pub mod letter;
pub mod mapping;
mod names;
pub mod outbox;
pub mod pgoutput;
mod position;
pub mod publication;
pub mod reading;
pub mod receipt;
mod record;
pub mod row;

pub use error::{BadEvent, Error, ErrorKind, Origin, Result, nearest};
pub use names::{RelayName, SlotName, TableName, check_topic, quote_identifier};
pub use position::{Commit, Lsn, Position, Transaction};
pub use record::{Field, Headers, LARGEST_EVENT, Record};
