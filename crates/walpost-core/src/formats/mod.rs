//! All that walpost stores. A released format is read by every later release.

pub mod checkpoint;
mod checkpoint_v1;
pub mod letter;
pub mod log;
pub mod mark;
pub mod receipt;
pub mod state;
