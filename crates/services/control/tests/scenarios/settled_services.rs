//! A plan reuses the reports of settled Services, and must still notice whatever concerns one of them.
//!
//! A development build also compares every such plan with one that reuses nothing.

use serde_json::json;
use sim::cluster::network_id;

use crate::rig::*;

const NAMES: [&str; 4] = ["a", "b", "c", "d"];

async fn settled() -> Rig {
    let mut rig = Rig::new().await;
    NAMES.iter().for_each(|name| rig.apply(service(name, &[80], &[])));
    rig.settle().await;
    rig.run_for(SECOND).await;
    assert_eq!(rig.plan.reused, NAMES.len() - 1);
    rig
}

#[tokio::test(start_paused = true)]
async fn an_edit_is_applied_while_the_others_are_left_out() {
    let mut rig = settled().await;
    rig.apply(service("d", &[81], &[]));
    rig.run_for(SECOND / 2).await;
    assert_eq!(rig.plan.reused, NAMES.len() - 2);
    rig.settle().await;
    assert_eq!(NAMES.map(|it| rig.ports(it, "kubernetes")), [[80], [80], [80], [81]]);
    assert_eq!(rig.openings().len(), NAMES.len());
}

#[tokio::test(start_paused = true)]
async fn a_service_that_asks_for_a_settled_ones_port_is_told_whose_it_is() {
    let mut rig = settled().await;
    rig.apply(service("late", &[80], &[(IPV4, &rig.address("d"))]));
    rig.settle().await;
    rig.assert_refused("late", "taken by Service default/d");
}

#[tokio::test(start_paused = true)]
async fn the_entry_of_a_settled_service_is_put_back() {
    let mut rig = settled().await;
    let (before, others) = (rig.openings(), ["a", "b", "c"].map(|it| rig.address(it)));
    assert!(rig.sim.edit(&network_id("networkSecurityGroups/nsg"), |group| {
        group["properties"]["securityRules"][0]["properties"]["destinationAddressPrefixes"] =
            json!(others);
    }));
    assert_ne!(rig.openings(), before);
    assert!(rig.run_until(90 * SECOND, |rig| rig.openings() == before).await);
}

#[tokio::test(start_paused = true)]
async fn all_settled_services_hear_that_no_node_is_left() {
    let mut rig = settled().await;
    for node in ["pool000000", "pool000001"] {
        rig.label_node(
            node,
            json!({"node.kubernetes.io/exclude-from-external-load-balancers": ""}),
        );
    }
    rig.settle().await;
    NAMES.iter().for_each(|name| rig.assert_refused(name, "no Node"));
}
