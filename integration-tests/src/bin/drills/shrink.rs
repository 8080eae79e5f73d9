//! Shortens a history that fails, by leaving out ever smaller stretches of its actions.

use crate::history::History;

/// `fails` runs a history, and if that fails in the same way, says how many of its actions were
/// begun. Timing differs from run to run, so the result is short and not the shortest.
pub fn shrink(history: &History, mut tries: usize, fails: impl Fn(&History) -> Option<usize>) -> History {
    let mut shortest = history.clone();
    let mut stretch = shortest.actions.len().div_ceil(2);
    while stretch > 0 {
        // From the end, since the first actions start the relay, which most failures need.
        let mut end = shortest.actions.len();
        while end > 0 && tries > 0 {
            tries -= 1;
            let start = end.saturating_sub(stretch);
            let mut candidate = shortest.clone();
            candidate.actions.drain(start..end);
            if let Some(reached) = fails(&candidate) {
                candidate.actions.truncate(reached);
                shortest = candidate;
            }
            end = start.min(shortest.actions.len());
        }
        stretch = (stretch / 2).min(shortest.actions.len().div_ceil(2));
    }
    shortest
}
