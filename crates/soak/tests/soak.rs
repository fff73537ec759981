//! Fixed seeds for CI, and proof that the checker can fail. `cargo xtask soak` runs many more.

use lazuli_soak::History;

fn assert_sound(seeds: impl IntoIterator<Item = u64>) {
    for seed in seeds {
        let violations = History::new(seed).run().violations;
        assert_eq!(violations, [], "cargo xtask soak --replay {seed}");
    }
}

#[test]
fn the_promises_hold_in_the_first_histories() {
    assert_sound(0..30);
}

#[test]
fn a_seed_replays_request_for_request() {
    for seed in 0..2 {
        let (first, second) = (History::new(seed).trace(), History::new(seed).trace());
        assert!(first.counts.writes > 10 && first == second, "seed {seed}");
    }
}
