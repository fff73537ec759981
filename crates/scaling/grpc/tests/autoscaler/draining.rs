//! The wait for a Node's drain, before its machine is deleted.

use http::Method;
use lazuli_scaling_grpc::wire;
use serde_json::{Value, json};
use sim::Effect;
use sim::cluster::{OsDisks, network_id};

use crate::rig::*;

const RULE: &str = "a0123456789abcdef0123456789abcde-TCP-80";

/// Lists a Service's load balancer with these members. Azure is `state` meanwhile.
fn show_pool(rig: &Rig, state: &'static str, members: Value) {
    let link =
        |child: &str| json!({"id": network_id(&format!("loadBalancers/kubernetes/{child}"))});
    let rule = json!({"backendAddressPool": link("backendAddressPools/pool"), "probe": link("probes/probe")});
    let properties = json!({
        "provisioningState": state,
        "backendAddressPools": [{"name": "pool", "properties": {"loadBalancerBackendAddresses": members}}],
        "loadBalancingRules": [{"name": RULE, "properties": rule}],
    });
    let id = network_id("loadBalancers/kubernetes");
    let balancer = json!({"id": id, "name": "kubernetes", "sku": {"name": "Standard"}, "properties": properties});
    rig.stop_rewriting();
    rig.rewrite("/loadBalancers", move |list| list["value"] = json!([balancer]));
}

fn nic(id: &str, state: &str) -> Value {
    let configuration = json!({"id": format!("{id}/ipConfigurations/ipconfig1")});
    json!({"name": "guid", "properties": {"networkInterfaceIPConfiguration": configuration, "adminState": state}})
}

fn instance(number: usize, state: &str) -> Value {
    nic(&format!("{}/networkInterfaces/nic", instance_id("set", number)), state)
}

async fn wait(count: u64) {
    tokio::time::sleep(seconds(count)).await;
}

async fn delete(rig: &Rig, number: usize) {
    rig.delete("set", [node(&instance_id("set", number))]).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_deletion_waits_for_down_in_effect_and_then_for_the_period() {
    let rig = Rig::scale_set(3).await;
    show_pool(&rig, "Succeeded", json!([instance(0, "None"), instance(1, "None")]));
    delete(&rig, 1).await;
    assert_eq!(rig.size("set").await, 2);
    wait(10).await;
    show_pool(&rig, "Updating", json!([instance(0, "None"), instance(1, "Down")]));
    // A machine that has left the pool waits only for the period, and takes no other along.
    delete(&rig, 2).await;
    wait(25).await;
    assert_eq!(rig.writes().len(), 0);
    wait(7).await;
    show_pool(&rig, "Succeeded", json!([instance(0, "None"), instance(1, "Down")]));
    wait(29).await;
    assert_eq!([1, 2].map(|it| rig.sim.get(&instance_id("set", it)).is_some()), [true, false]);
    assert_eq!(rig.writes().len(), 1);
    wait(5).await;
    assert_eq!(rig.writes().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_drain_that_never_comes_or_cannot_be_seen_only_delays_the_deletion() {
    for (status, seconds) in [(None, 60), (Some(500), 60), (Some(403), 30)] {
        let rig = Rig::scale_set(2).await;
        show_pool(&rig, "Succeeded", json!([instance(1, "None")]));
        if let Some(status) = status {
            rig.sim.inject(fault(
                Effect::reply(status, "AuthorizationFailed"),
                Method::GET,
                "/loadBalancers",
            ));
        }
        delete(&rig, 1).await;
        wait(seconds - 5).await;
        assert_eq!(rig.writes().len(), 0, "{status:?}");
        wait(5).await;
        assert_eq!(rig.writes().len(), 1, "{status:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_vm_is_known_by_its_nic_or_by_its_nodes_name() {
    for is_by_address in [false, true] {
        let (rig, vm) = (Rig::pool(2, OsDisks::Managed).await, vm_id("pool", 1));
        let links = &rig.sim.get(&vm).unwrap()["properties"]["networkProfile"]["networkInterfaces"];
        let member = match is_by_address {
            true => {
                json!({"name": "leaver", "properties": {"ipAddress": "10.0.0.5", "adminState": "None"}})
            }
            false => nic(links[0]["id"].as_str().unwrap(), "None"),
        };
        show_pool(&rig, "Succeeded", json!([member]));
        rig.delete("pool", [wire::Node { name: "leaver".into(), ..node(&vm) }]).await.unwrap();
        wait(50).await;
        assert_eq!(rig.writes().len(), 0);
        wait(120).await;
        assert!(rig.sim.get(&vm).is_none());
    }
}
