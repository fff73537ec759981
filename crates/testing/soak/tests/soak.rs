//! Fixed seeds for CI, and proof that the checker can fail. `cargo xtask soak` runs many more.

use lazuli_soak::{History, Promise, Sabotage, Seed};

/// Returns how many writes drained a Node.
fn assert_sound(seeds: impl IntoIterator<Item = Seed>) -> u64 {
    let drains = seeds.into_iter().map(|seed| {
        let outcome = seed.history().run();
        assert_eq!(outcome.violations, [], "cargo xtask soak --replay {seed}");
        outcome.counts.drains
    });
    drains.sum()
}

#[test]
fn the_promises_hold_in_the_first_histories() {
    let drains = assert_sound((0..30).map(|number| Seed { number, ..Seed::default() }));
    assert!(drains > 10, "{drains}");
}

// The halves are two tests, so that they run side by side.
#[test]
fn the_promises_hold_in_one_half_of_the_histories_that_once_broke_one() {
    assert_sound(Seed::found().into_iter().step_by(2));
}

#[test]
fn the_promises_hold_in_the_other_half() {
    assert_sound(Seed::found().into_iter().skip(1).step_by(2));
}

/// The generator has changed since, so these are no longer the histories that failed.
#[test]
fn the_promises_hold_for_seeds_that_broke_one_with_an_earlier_generator() {
    let numbers = [
        2, 15, 16, 47, 71, 73, 82, 84, 214, 243, 256, 257, 285, 332, 386, 528, 534, 550, 556, 594,
        606, 629, 667, 695, 7, 55, 80, 98, 288, 385, 456, 468, 688, 977, 1274, 2248, 2277, 2427,
        3119, 3146, 5404, 5944, 1839, 3888, 4095, 4360, 6572, 7500, 7701, 8435, 8557, 9014, 9044,
        9187, 21174, 21267, 21859, 24104, 24870, 25168, 30527, 31077, 5006825, 5007897, 5008549,
        5016926, 5020079, 7003840, 7007637,
    ];
    assert_sound(numbers.map(|number| Seed { number, nobody_leaves: true, ..Seed::default() }));
}

#[test]
fn a_seed_is_read_as_it_is_printed() {
    for text in ["7", "d7", "n7", "dn7.8.9"] {
        assert_eq!(text.parse::<Seed>().unwrap().to_string(), text);
    }
    assert!(["", "d", "nd7", "7.", "-7"].iter().all(|it| it.parse::<Seed>().is_err()));
}

#[test]
fn the_checker_catches_broken_promises() {
    for (sabotage, promise) in [
        (Sabotage::WriteUnconditionally, Promise::ConditionalWrites),
        (Sabotage::DropUnknownFields, Promise::OnlyOurs),
        (Sabotage::OpenToEveryone, Promise::NeverWider),
        (Sabotage::DropAnotherRule, Promise::SparesTheRest),
        (Sabotage::DrainEveryMember, Promise::NeverTheLastMember),
        (Sabotage::ReportEarly, Promise::OnlyWhatAzureConfirmed),
        (Sabotage::ReleaseTheBrake, Promise::DeleteOnEvidence),
        (Sabotage::ForgetTheLedger, Promise::LeaksNothing),
        (Sabotage::KeepLedgerRecords, Promise::LeaksNothing),
        (Sabotage::RemoveRefusedServices, Promise::BadEditBreaksNothing),
        (Sabotage::ReportAfterRestart, Promise::QuietWhenSettled),
        (Sabotage::OrderTwice, Promise::NothingDoubled),
        (Sabotage::IgnoreRetryAfter, Promise::WithinBudget),
        (Sabotage::ForgetAppliedSettings, Promise::Converges),
        // Lazuli reads back what it wrote, so these leave it stuck and not wrong.
        (Sabotage::LeaveOutDenyRules, Promise::Converges),
        (Sabotage::BlockProbes, Promise::Converges),
        (Sabotage::SkipDeletingAddresses, Promise::Converges),
        (Sabotage::ShiftLuns, Promise::Converges),
    ] {
        let is_caught = (0..30).any(|seed| {
            let mut history = History::new(seed);
            history.sabotage = Some(sabotage);
            history.run().violations.first().is_some_and(|it| it.promise == promise)
        });
        assert!(is_caught, "{sabotage:?}");
    }
}

#[test]
fn a_crowded_security_group_makes_the_rules_compact() {
    let is_compact =
        |seed| History::new(seed).trace().trace.iter().any(|it| it.contains("+compact"));
    assert!([113, 135, 156].into_iter().any(is_compact));
}

#[test]
fn a_seed_replays_request_for_request() {
    for seed in 0..2 {
        let (first, second) = (History::new(seed).trace(), History::new(seed).trace());
        assert!(first.counts.writes > 10 && first == second, "seed {seed}");
    }
}
