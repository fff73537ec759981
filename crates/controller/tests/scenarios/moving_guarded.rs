//! The deny entry on an address that a Service has left, when a new process must remove it.

use serde_json::{Value, json};
use sim::Effect;
use sim::cluster::network_id;

use crate::found::{GUARDED, denied};
use crate::rig::*;

const OLD: &str = "198.19.0.1";
const NEW: &str = "198.19.0.2";

fn guarded_at(address: &str) -> Value {
    service("web", &[80], &[(IPV4, address), GUARDED[0], GUARDED[1]])
}

/// `web` has moved from `OLD` to `NEW`, and no write gets to remove its first deny entry.
async fn caught_moving() -> Rig {
    let mut rig = Rig::new().await;
    rig.sim.seed([own_ip("old", OLD), own_ip("new", NEW)]).unwrap();
    rig.apply(guarded_at(OLD));
    rig.settle().await;
    let slow = put(Effect::SlowOperation(20 * SECOND), "/loadBalancers/");
    rig.sim.inject(slow.body("publicIPAddresses/new").times(1));
    rig.apply(guarded_at(NEW));
    rig.run_for(10 * SECOND).await;
    rig.sim.inject(put(Effect::reply(503, "ServiceUnavailable"), "/networkSecurityGroups/"));
    rig.run_for(20 * SECOND).await;
    assert!(
        rig.get("publicIPAddresses/old")["properties"]["ipConfiguration"].is_null(),
        "{:#?}",
        rig.summary()
    );
    assert_eq!(denied(&rig), [format!("{OLD}:*")]);
    rig
}

async fn retype_and_restart(rig: &mut Rig) {
    rig.apply(with(service("web", &[80], &[]), "spec", "type", "ClusterIP".into()));
    rig.restart().await;
    rig.sim.clear_faults();
    rig.settle().await;
}

#[tokio::test(start_paused = true)]
async fn it_goes_though_a_change_of_type_wiped_the_status() {
    let mut rig = caught_moving().await;
    retype_and_restart(&mut rig).await;
    assert_eq!(rig.openings(), Vec::<String>::new());
}

#[tokio::test(start_paused = true)]
async fn it_stays_once_another_cluster_has_the_address() {
    let mut rig = caught_moving().await;
    let ip = json!({"publicIPAddress": {"id": network_id("publicIPAddresses/old")}});
    let theirs = json!({
        "id": network_id("loadBalancers/other"), "name": "other", "location": "eastus",
        "sku": {"name": "Standard"},
        "properties": {"frontendIPConfigurations": [{"name": "theirs", "properties": ip}]},
    });
    rig.sim.seed([theirs]).unwrap();
    retype_and_restart(&mut rig).await;
    assert_eq!(denied(&rig), [format!("{OLD}:*")]);
}
