//! walpost in the place of Debezium's outbox router. `make handover` runs the real one beside it.

mod recorded;
mod running;
