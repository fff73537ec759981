//! `doctor` warns of just the machines that the simulator may cut off from the Internet.

use lazuli_inspect::doctor::Role;
use serde_json::{Value, json};
use sim::cluster::{Cluster, compute_id, network_id};

use crate::rig::*;

/// Each machine, and what `doctor` calls it.
const MACHINES: [(&str, &str); 2] = [
    ("virtualMachineScaleSets/pool/virtualMachines/0", "pool/virtualMachines/0"),
    ("virtualMachines/as-0", "as-0-nic"),
];

async fn serving(keys: Value, services: &[&[(&str, &str)]]) -> Rig {
    let mut rig = Rig::of(&Cluster::new().scale_set("pool", 1).availability_set("as", 1), keys);
    for (number, annotations) in services.iter().enumerate() {
        rig.add(&format!("web-{number}"), annotations, json!({}));
    }
    rig.serve().await;
    rig
}

async fn assert_cut_off(rig: &Rig, expected: [bool; 2]) {
    let diagnosis = rig.doctor(Role::Controller).await;
    let findings = diagnosis.findings().iter().filter(|it| it.text.contains("outbound access"));
    let named: Vec<_> = findings.flat_map(|it| &it.items).collect();
    let may_be_cut_off = |machine: &str| {
        [true, false].into_iter().any(|keeps| {
            rig.sim.configure(|settings| settings.public_pools_keep_default_outbound = keeps);
            !rig.sim.has_outbound_access(&compute_id(machine)).unwrap()
        })
    };
    assert_eq!(MACHINES.map(|(machine, _)| may_be_cut_off(machine)), expected);
    assert_eq!(MACHINES.map(|(_, name)| named.iter().any(|it| it.ends_with(name))), expected);
}

fn set(rig: &Rig, path: &str, field: &str, value: Value) {
    assert!(rig.sim.edit(&network_id(path), |it| it["properties"][field] = value));
}

#[tokio::test(start_paused = true)]
async fn a_pool_ends_default_outbound_access_unless_a_public_rule_translates() {
    let by_address = json!({"loadBalancerBackendPoolConfigurationType": "nodeIP"});
    let cases: [(_, &[&[_]], _); 5] = [
        (json!({}), &[], false),
        (json!({}), &[&[INTERNAL]], true),
        (json!({}), &[&[INTERNAL], &[]], false),
        (json!({"disableOutboundSNAT": true}), &[&[]], true),
        (by_address, &[&[INTERNAL]], false),
    ];
    for (keys, services, is_cut_off) in cases {
        assert_cut_off(&serving(keys, services).await, [is_cut_off; 2]).await;
    }
}

#[tokio::test(start_paused = true)]
async fn each_explicit_way_out_counts() {
    let rig = serving(json!({"disableOutboundSNAT": true}), &[&[]]).await;
    let pool = json!({"id": network_id(&format!("{BALANCER}/backendAddressPools/kubernetes"))});
    let route = json!({"addressPrefix": "0.0.0.0/0", "nextHopType": "VirtualAppliance"});
    for (path, field, value) in [
        (SUBNET, "natGateway", json!({"id": network_id("natGateways/out")})),
        ("routeTables/routes", "routes", json!([{"name": "out", "properties": route}])),
        (
            BALANCER,
            "outboundRules",
            json!([{"name": "out", "properties": {"backendAddressPool": pool}}]),
        ),
    ] {
        set(&rig, path, field, value);
        assert_cut_off(&rig, [false; 2]).await;
        set(&rig, path, field, Value::Null);
    }
    let ip = json!({"id": network_id("publicIPAddresses/own")});
    set(&rig, "networkInterfaces/as-0-nic/ipConfigurations/ipconfig1", "publicIPAddress", ip);
    assert_cut_off(&rig, [true, false]).await;
}
