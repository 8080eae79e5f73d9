//! `verify` tells what it has proved from what it cannot know, and `--repair` sends only what is proved unsent.

mod gaps;
mod interrupted;
mod no_gap;
mod server_disk;
mod steps;
mod undecided;
