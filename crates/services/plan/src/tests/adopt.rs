use std::collections::BTreeMap;
use std::time::Instant;

use azure::Scope;

use super::world::*;
use crate::ledger::Claim;
use crate::{Ledger, Memory};

fn claim(world: &World) -> Claim {
    world.stages(|it| it.services[0].observed.claim.clone())
}

#[test]
fn without_a_ledger_names_and_tags_give_the_same_claim() {
    for annotations in [&[][..], &[RANGES, DENY], &[INTERNAL], &[NO_FLOAT]] {
        let mut world = World::serving(&[80], annotations);
        let recorded = claim(&world);
        world.memory = Memory::default();
        assert_eq!((claim(&world), world.plan().writes), (recorded, vec![]));
    }
}

#[test]
fn a_claim_that_the_status_has_outlived_is_not_used() {
    let mut world = World::serving(&[80], &[RANGES, DENY]);
    let stale = world.memory.ledger().clone();
    world.apply("1", &[443], &[INTERNAL]);
    world.settle();
    world.memory.learn(&world.plan(), Instant::now());
    let fresh = claim(&world);
    world.memory = Memory::new(world.memory.policy, stale, Instant::now());
    assert_eq!(claim(&world), fresh);
}

#[test]
fn a_claim_keeps_its_address_while_the_group_of_its_public_ip_is_unread() {
    let mut world = World::serving(&[80], &[("azure-load-balancer-resource-group", "other")]);
    let recorded = claim(&world).addresses;
    world.remove(BALANCER);
    world.cluster.services.clear();
    let mut observed = world.observed();
    observed.listings.retain(|it, _| !matches!(it, Scope::PublicIps(at) if at.name == "other"));
    let plan = crate::plan(&world.settings, &world.cluster, &observed, &world.memory);
    world.memory.learn(&plan, Instant::now());
    let kept = world.memory.ledger().services.values().map(|it| &it.addresses);
    assert_eq!((Vec::from_iter(kept), recorded.len()), (vec![&recorded], 1));
}

#[test]
fn a_ledger_reads_back_from_its_records_but_for_those_that_are_damaged() {
    let world = World::serving(&[80], &[RANGES, DENY, NO_FLOAT]);
    let changes = world.memory.ledger().changes_since(&Ledger::default());
    let mut records: BTreeMap<_, _> =
        changes.into_iter().map(|(key, it)| (key, it.unwrap())).collect();
    insta::assert_snapshot!(
        Vec::from_iter(records.iter().map(|(key, it)| format!("{key} {it}"))).join("\n")
    );
    records.extend(
        [("service:a2", "{"), ("node:x", "null"), ("later", "1")]
            .map(|(key, it)| (key.into(), it.into())),
    );
    let restored = Memory::new(world.memory.policy, Ledger::from_records(&records), Instant::now());
    assert_eq!(restored.ledger(), world.memory.ledger());
}

#[test]
fn the_ledger_is_empty_once_the_last_service_has_left() {
    let mut world = World::serving(&[80], &[NO_FLOAT]);
    world.delete("1");
    world.settle();
    world.cluster.services.clear();
    world.memory.learn(&world.plan(), Instant::now());
    assert_eq!(*world.memory.ledger(), Ledger::default());
}
