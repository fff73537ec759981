//! Fixed seeds for CI, and proof that the checker can fail. `cargo xtask soak` runs many more.

use lazuli_soak::{History, Promise, Sabotage};

const FOUND_WITH_LEAVING_NODES: &[u64] = &[
    6002721, 6003887, 7014535, 7014698, 7015717, 8000084, 8004685, 8014023, 8014405, 8019349,
    8019740, 10010513, 10012493, 10016338, 11001883, 12004657, 12007947, 12016147, 13007983,
    13009805, 13006253, 15002885, 15008800, 16001864, 16021006, 16023256, 17004443, 20010892,
    20013670, 22000581, 23006032, 24004852, 26001854, 27001576, 28000226, 28000746, 29005367,
    30023877, 31009993, 32001232, 33052989, 33056307, 34012795, 35037008, 38000307, 38010381,
    39006436, 40025035, 41035271, 42005412, 45008025, 49011832, 50015802, 50041276, 50041949,
    51064746, 51073349,
];
const DENSE_WITH_LEAVING_NODES: &[u64] =
    &[1100015247, 47159106, 47138735, 47133458, 47125198, 47114325, 47108835, 47107558, 47103510];

fn assert_sound(seeds: impl IntoIterator<Item = u64>) {
    for seed in seeds {
        let violations = History::new(seed).without_leaving_nodes().run().violations;
        assert_eq!(violations, [], "cargo xtask soak --nobody-leaves --replay {seed}");
    }
}

#[test]
fn the_promises_hold_in_the_first_histories() {
    let mut drains = 0;
    for seed in (0..30).chain(FOUND_WITH_LEAVING_NODES.iter().copied()) {
        let outcome = History::new(seed).run();
        assert_eq!(outcome.violations, [], "cargo xtask soak --replay {seed}");
        drains += outcome.counts.drains;
    }
    assert!(drains > 10, "{drains}");
}

#[test]
fn the_promises_hold_in_histories_that_once_broke_one() {
    assert_sound([2, 15, 16, 47, 71, 73, 82, 84, 214, 243, 256, 257, 285, 332, 386]);
    assert_sound([528, 534, 550, 556, 594, 606, 629, 667, 695]);
    assert_sound([
        7, 55, 80, 98, 288, 385, 456, 468, 688, 977, 1274, 2248, 2277, 2427, 3119, 3146, 5404,
        5944, 1839, 3888, 4095, 4360, 6572, 7500, 7701, 8435, 8557, 9014, 9044, 9187,
    ]);
    assert_sound([21174, 21267, 21859, 24104, 24870, 25168, 30527, 31077]);
    assert_sound([5006825, 5007897, 5008549, 5016926, 5020079, 7003840, 7007637]);
}

#[test]
fn the_promises_hold_in_rare_histories_that_once_broke_one() {
    assert_sound([
        4058, 5174, 8200, 8271, 24267, 1000220, 1000407, 1001204, 1001509, 1002180, 1002565,
        1003242, 1003976, 1004210, 1004899, 1005272, 1005913, 1007738, 1008262, 1008555, 1009346,
        1010132, 1011005, 1011458, 1011557, 1012957, 1014092, 1016452, 1017084, 1018291, 1018733,
        2002511, 3008846, 3010186, 4008392, 4008589, 4011036, 4017627,
    ]);
}

#[test]
fn the_promises_hold_in_dense_histories_that_once_broke_one() {
    let offsets = [
        923, 2103, 2485, 4876, 6591, 6672, 8330, 8817, 9319, 9476, 9628, 9994, 12080, 14732, 17721,
        18767, 21971, 24463, 24574, 26075, 29080, 32064, 37202, 37435, 37729, 39548,
    ];
    for seed in offsets.map(|it| 1_000_000_000 + it) {
        let violations = History::dense(seed).without_leaving_nodes().run().violations;
        assert_eq!(violations, [], "cargo xtask soak --dense --nobody-leaves --replay {seed}");
    }
    for &seed in DENSE_WITH_LEAVING_NODES {
        let violations = History::dense(seed).run().violations;
        assert_eq!(violations, [], "cargo xtask soak --dense --replay {seed}");
    }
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
