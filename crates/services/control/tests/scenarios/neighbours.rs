//! A Service that names a neighbour's address changes nothing about who reaches that neighbour.

use serde_json::json;

use crate::rig::*;

const ADDITIONAL: &str = "azure-additional-public-ips";

#[tokio::test(start_paused = true)]
async fn a_bad_edit_does_not_let_a_neighbour_open_the_restricted_port() {
    let edits = [service("strict", &[443], &[BAD, GUARDED[0]]), service("strict", &[80], &[BAD])];
    for (edit, has_record) in edits.iter().flat_map(|it| [(it, true), (it, false)]) {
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
