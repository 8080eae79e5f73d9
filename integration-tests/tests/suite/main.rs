//! The real binary against real servers. It is one test binary, so that the tests can share them.

mod delivery;
mod start;
