//! Feeds arbitrary bytes to the pgoutput and checkpoint parsers.
#![no_main]

use walpost_core::{checkpoint::Checkpoint, pgoutput, row::Spans};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut spans = Spans::new();
    if pgoutput::decode(data, &mut spans).is_ok() {
        assert!(spans.iter().flatten().all(|(start, end)| start <= end && *end <= data.len()));
    }
    if let Ok(checkpoint) = Checkpoint::decode(data) {
        assert_eq!(Checkpoint::decode(&checkpoint.encode()), Ok(checkpoint));
    }
});
