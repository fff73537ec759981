//! Node groups, and the names of machines.

use azure::model::{ScaleSet, Vm};
use lazuli_fuzz::{Tally, cases};
use plan::instance_named;
use plan::scaling::{Discovery, GroupSpec, Pool};
use serde_json::{Value, json};

const COMPUTE: &str = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute";

fn scale_set(tags: Value) -> ScaleSet {
    let profile = json!({"osProfile": {"computerNamePrefix": "pool"}});
    let id = format!("{COMPUTE}/virtualMachineScaleSets/pool");
    let properties = json!({"virtualMachineProfile": profile});
    serde_json::from_value(
        json!({"id": id, "name": "pool", "tags": tags, "properties": properties}),
    )
    .unwrap()
}

fn host_name(instance: u32) -> String {
    let digit = |place| char::from_digit(instance / 36u32.pow(place) % 36, 36).unwrap();
    "pool".chars().chain((0..6).rev().map(digit)).collect()
}

#[test]
fn a_node_group_reads_back_and_its_bounds_are_in_order() {
    let mut tally = Tally::default();
    for mut case in cases(10_000) {
        let parsed = case.damaged(&["1:10:pool-1", "0:0:a"]).parse::<GroupSpec>();
        let Some(group) = tally.count(parsed.ok()) else { continue };
        let GroupSpec { name, min, max } = &group;
        assert!(min <= max && i32::try_from(*max).is_ok() && !name.contains('/'));
        assert_eq!(format!("{min}:{max}:{name}").parse(), Ok(group));
    }
}

#[test]
fn discovery_takes_no_untagged_set_and_no_bounds_out_of_order() {
    let mut tally = Tally::default();
    for mut case in cases(10_000) {
        let parsed = case.damaged(&["label:auto=yes", "label:auto=yes,min=1,max=5"]).parse();
        let Some(rules) = tally.count(parsed.ok()).map(|rule: Discovery| [rule]) else { continue };
        assert_eq!(Discovery::select(&rules, &scale_set(json!({}))), None);
        let tags = json!({"auto": "yes", "min": case.damaged(&["2"]), "max": case.damaged(&["4"])});
        if let Some(Ok(group)) = Discovery::select(&rules, &scale_set(tags)) {
            assert!(group.min <= group.max);
        }
    }
}

#[test]
fn an_instance_has_one_host_name() {
    let (set, mut tally) = (scale_set(json!({})), Tally::default());
    assert_eq!(instance_named(&set, "pool+00001"), None);
    for mut case in cases(10_000) {
        let instance = case.rng.u32(..36u32.pow(6)) >> case.rng.u32(..32);
        let name = host_name(instance);
        let id = set.id.child("virtualMachines", &instance.to_string());
        assert_eq!(instance_named(&set, &case.recased(&name)), Some(id));

        let damaged = case.damaged(&[&name]);
        if let Some(id) = tally.count(instance_named(&set, &damaged)) {
            assert_eq!(host_name(id.name().parse().unwrap()), damaged.to_ascii_lowercase());
        }
    }
}

#[test]
fn an_agent_pool_takes_vms_of_any_name() {
    let names = ["k8s-pool-11290731-7", "k8s-pool-1129073a105", "38988k8s90312", "2851k8s0112"];
    for mut case in cases(5000) {
        let vm = |_| {
            let id = format!("{COMPUTE}/virtualMachines/{}", case.damaged(&names));
            serde_json::from_value(json!({"id": id, "tags": {"poolName": "pool"}})).unwrap()
        };
        let vms: Vec<Vm> = (0..3).map(vm).collect();
        assert!(vms.iter().all(|vm| Pool::holds(&"pool".into(), vm)));
        Pool::of(&"pool".into(), &vms, &[]);
    }
}
