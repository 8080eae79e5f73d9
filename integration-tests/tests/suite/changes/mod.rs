//! What operators and applications do to a relay, and what must become of the events.

mod failed_scans;
