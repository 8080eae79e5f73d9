//! Holds walpost against the real Debezium under Kafka Connect: `handover [bytes] [slot]`.

mod bytes;
mod slot;

fn main() {
    let asked: Vec<_> = std::env::args().skip(1).collect();
    let parts: [(&str, fn()); 2] = [("bytes", bytes::compare), ("slot", slot::back_and_forth)];
    assert!(
        asked.iter().all(|name| parts.iter().any(|(part, _)| part == name)),
        "the parts are bytes and slot"
    );
    for (name, part) in parts {
        if asked.is_empty() || asked.iter().any(|asked| asked == name) {
            part();
        }
    }
}
