//! A Service that names a neighbour's address changes nothing about who reaches that neighbour.

use serde_json::json;

use crate::rig::*;

const ADDITIONAL: &str = "azure-additional-public-ips";

#[tokio::test(start_paused = true)]
async fn a_bad_edit_does_not_let_a_neighbour_open_the_restricted_port() {
    let edits = [service("strict", &[443], &[BAD, GUARDED[0]]), service("strict", &[80], &[BAD])];
    let nowhere = ("azure-load-balancer-internal-subnet", "nowhere");
    let unplaceable = service("strict", &[80], &[(INTERNAL, "true"), nowhere]);
    let cases = edits.iter().flat_map(|it| [(it, true), (it, false)]);
    for (edit, has_record) in cases.chain([(&unplaceable, true)]) {
        let mut rig = Rig::new().await;
        rig.apply(service("strict", &[80], &GUARDED));
        rig.settle().await;
        rig.apply(service("lax", &[80], &[(ADDITIONAL, &rig.address("strict"))]));
        rig.settle().await;
        if !has_record {
            rig.set_conditions("strict", json!([]));
        }
        rig.apply(edit.clone());
        rig.settle().await;
        rig.assert_refused("lax", "Service default/strict");
        assert!(!rig.is_open_beyond_443(), "{:?}", rig.openings());
    }
}

#[tokio::test(start_paused = true)]
async fn a_denial_on_an_additional_address_shuts_out_no_neighbours_clients() {
    let mut rig = Rig::new().await;
    rig.apply(service("open", &[80], &FIXED));
    rig.settle().await;
    rig.apply(service("strict", &[80], &[GUARDED[0], GUARDED[1], (ADDITIONAL, FIXED[1].1)]));
    rig.settle().await;
    rig.assert_refused("strict", "admits others on that port");
    assert_eq!(denied(&rig), Vec::<String>::new());
}

#[tokio::test(start_paused = true)]
async fn two_services_that_name_each_other_can_both_change_their_sources() {
    let mut rig = Rig::new().await;
    ["a", "b"].iter().for_each(|name| rig.apply(service(name, &[80], &[])));
    rig.settle().await;
    let others = [("a", rig.address("b")), ("b", rig.address("a"))];
    for ranges in ["192.0.2.0/24", "198.51.100.0/24"] {
        for (name, other) in &others {
            rig.apply(service(name, &[80], &[(RANGES, ranges), (ADDITIONAL, other)]));
        }
        rig.settle().await;
        assert!(rig.is_ready("a") && rig.is_ready("b"), "{:#?}", rig.summary());
    }
}
