//! With floating IP off, what a Node that is leaving its pool keeps, and what it waits for.

use serde_json::json;
use sim::cluster::Cluster;
use sim::{Effect, Fault};

use crate::rig::*;

const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const POOL_TYPE: &str = "loadBalancerBackendPoolConfigurationType";

async fn three_nodes(pool_type: &str) -> Rig {
    Rig::of(&Cluster::new().scale_set("pool", 3), json!({POOL_TYPE: pool_type})).await
}

fn members(rig: &Rig) -> Vec<String> {
    rig.members("kubernetes", "kubernetes")
}

#[tokio::test(start_paused = true)]
async fn a_node_stays_open_until_it_has_left_the_pool() {
    for (pool_type, written) in
        [("nodeIP", "/backendAddressPools/"), ("nodeIPConfiguration", "/virtualMachines/")]
    {
        let mut rig = three_nodes(pool_type).await;
        rig.apply(service("web", &[80], &[NO_FLOAT]));
        rig.settle().await;
        let entry = format!("> {}:", rig.node_address("pool000000"));
        let is_open = |rig: &Rig| rig.openings().iter().any(|it| it.contains(&entry));

        rig.sim.inject(put(Effect::SlowOperation(20 * SECOND), written).times(1));
        rig.label_node("pool000000", json!({EXCLUDED: "true"}));
        rig.run_for(15 * SECOND).await;
        assert!(is_open(&rig), "{pool_type}");
        rig.settle().await;
        assert!(!is_open(&rig) && members(&rig).len() == 2, "{pool_type}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_node_that_cannot_be_guarded_holds_up_no_removal() {
    let mut rig = three_nodes("nodeIP").await;
    rig.label_node("pool000002", json!({EXCLUDED: "true"}));
    rig.apply(service("web", &[80], &[NO_FLOAT, GUARDED[0], GUARDED[1]]));
    rig.settle().await;
    let [first, second, third] = [0, 1, 2].map(|it| rig.node_address(&format!("pool00000{it}")));
    assert_eq!(members(&rig), [&*first, &second]);

    rig.sim.inject(put(Effect::reply(403, "AuthorizationFailed"), "/networkSecurityGroups/"));
    rig.label_node("pool000002", json!({}));
    rig.label_node("pool000000", json!({EXCLUDED: "true"}));
    rig.run_for(10 * SECOND).await;
    assert_eq!(members(&rig), [&*second]);

    rig.sim.clear_faults();
    assert!(rig.run_until(300 * SECOND, |rig| members(rig) == [&*second, &third]).await);
}

#[tokio::test(start_paused = true)]
async fn entries_stay_on_an_address_that_another_machine_has_though_a_fresh_list_fails() {
    let mut rig = three_nodes("nodeIP").await;
    rig.apply(service("web", &[80], &[NO_FLOAT]));
    rig.settle().await;
    let (address, openings) = (rig.node_address("pool000002"), rig.openings());
    // The ledger has the address for a machine that is gone, and the list has it for this one.
    let record = rig.ledger.get_mut(&format!("node:{address}")).unwrap();
    *record = record.replace("/virtualMachines/2", "/virtualMachines/9");
    rig.edit("loadBalancers/kubernetes", "backendAddressPools", |pools| {
        let members = pools[0]["properties"]["loadBalancerBackendAddresses"].as_array_mut();
        members.unwrap().retain(|it| it["properties"]["ipAddress"] != address);
    });
    rig.remove_node("pool000002");
    rig.sim.clear_calls();
    rig.restart().await;
    let is_list = |call: &sim::Call| call.path.ends_with("/pool/networkInterfaces");
    assert!(rig.run_until(10 * SECOND, |rig| rig.sim.calls().iter().any(is_list)).await);
    rig.sim
        .inject(Fault::new(Effect::reply(403, "AuthorizationFailed")).path("/networkInterfaces"));
    rig.run_for(20 * SECOND).await;
    assert!(rig.sim.calls().iter().any(|it| is_list(it) && it.status == 403));
    assert_eq!(rig.openings(), openings);
}
