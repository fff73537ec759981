//! Nodes that vanish from the API while their machines run keep taking traffic.

use serde_json::{Value, json};
use sim::cluster::Cluster;

use crate::rig::*;

const POOL_TYPES: [&str; 2] = ["nodeIPConfiguration", "nodeIP"];

/// The pool's members, and the Nodes' entries in the security group.
fn counts(rig: &Rig) -> (usize, usize) {
    (rig.members("kubernetes", "kubernetes").len(), rig.openings().len())
}

async fn serving(size: usize, pools: &str) -> (Rig, Vec<Value>) {
    let cluster = Cluster::new().scale_set("pool", size);
    let keys = json!({"loadBalancerBackendPoolConfigurationType": pools});
    let mut rig = Rig::of(&cluster, keys).await;
    rig.apply(service("web", &[80], &[NO_FLOAT]));
    rig.settle().await;
    assert_eq!(counts(&rig), (size, size));
    (rig, cluster.nodes())
}

fn remove(rig: &mut Rig, nodes: &[Value]) {
    nodes.iter().for_each(|node| rig.remove_node(node["metadata"]["name"].as_str().unwrap()));
}

#[tokio::test(start_paused = true)]
async fn the_brake_holds_when_most_of_five_nodes_vanish() {
    for pools in POOL_TYPES {
        for lost in [3, 4] {
            let (mut rig, nodes) = serving(5, pools).await;
            remove(&mut rig, &nodes[..lost]);
            rig.run_for(1200 * SECOND).await;
            assert_eq!(counts(&rig), (5, 5), "{pools}, {lost} vanished");
            rig.assert_warned("web", "brake");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_brake_still_holds_after_a_restart() {
    for pools in POOL_TYPES {
        // With 10 back, the two that are missing would not be enough to set the brake anew.
        for returned in [0, 10] {
            let (mut rig, nodes) = serving(14, pools).await;
            remove(&mut rig, &nodes[..12]);
            rig.run_for(120 * SECOND).await;
            nodes[..returned].iter().for_each(|node| rig.set_node(node.clone()));
            rig.run_for(120 * SECOND).await;
            assert_eq!(counts(&rig), (14, 14), "{pools}: the brake did not take hold");

            rig.restart().await;
            rig.run_for(1200 * SECOND).await;
            assert_eq!(counts(&rig), (14, 14), "{pools}, {returned} returned");
            rig.assert_warned("web", "brake");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn members_without_nodes_are_read_together() {
    let (mut rig, nodes) = serving(40, POOL_TYPES[0]).await;
    remove(&mut rig, &nodes[1..]);
    rig.ledger.clear();
    rig.restart().await;
    rig.apply(service("new", &[81], &[NO_FLOAT]));
    rig.run_for(5 * SECOND).await;
    assert!(rig.is_ready("new"), "{:?}", rig.summary());
    assert_eq!(counts(&rig), (40, 80));
}

#[tokio::test(start_paused = true)]
async fn a_strangers_unreadable_nic_holds_no_denial_back() {
    let cluster = Cluster::new().availability_set("as", 2);
    let mut rig = Rig::of(&cluster, json!({})).await;
    rig.unknow_node("as-1");
    rig.sim.edit(&sim::cluster::network_id("networkInterfaces/as-1-nic"), |nic| {
        nic["properties"]["ipConfigurations"] = "odd".into()
    });
    rig.apply(service("web", &[80], &[NO_FLOAT, GUARDED[0], GUARDED[1]]));
    rig.settle().await;
    assert!(rig.is_ready("web"), "{:?}", rig.summary());
}
