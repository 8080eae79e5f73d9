//! The saga soak: `trips [COUNT]` books trips under faults, and checks how each has ended.

mod soak;

fn main() {
    let trips = std::env::args().nth(1).map_or(10_000, |count| count.parse().expect("usage: trips [COUNT]"));
    println!("{}", soak::run(trips, 10));
}
