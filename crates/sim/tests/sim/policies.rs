//! What Resource Manager and Azure Policy make of a PUT that holds only a part of its resource.

use lazuli_sim::cluster::{Cluster, compute_id};
use serde_json::json;

use crate::support::*;

const DENIED: &str = "RequestDisallowedByPolicy";

#[tokio::test]
async fn a_policy_on_sizes_needs_the_size_in_a_vms_put_and_not_in_its_patch() {
    let (arm, vm) = (Arm::new(), compute_id("virtualMachines/as1-0"));
    arm.sim.configure(|it| it.allowed_sizes = Some(vec!["standard_d4s_v5".into()]));
    let bare = json!({"location": "eastus"});
    let sized = |size| with(bare.clone(), json!({"hardwareProfile": {"vmSize": size}}));
    arm.put(&vm, &bare).await.refused(403, DENIED);
    arm.put(&vm, &sized("Standard_D2s_v5")).await.refused(403, DENIED);
    arm.put(&vm, &sized("Standard_D4s_v5")).await.accepted();
    arm.send("PATCH", &vm, &[], &json!({})).await.accepted();
    arm.put(&instance(0), &bare).await.accepted();
}

#[tokio::test]
async fn policies_on_tags_see_only_the_tags_that_a_put_has() {
    let (arm, set) = (Arm::new(), scale_set());
    arm.sim.edit(&set, |it| it["tags"] = json!({"Owner": "a"}));
    let (bare, tags) =
        (json!({"location": "eastus"}), || arm.sim.get(&set).unwrap()["tags"].clone());
    arm.put(&set, &bare).await.accepted();
    assert_eq!(tags(), json!({"Owner": "a"}));

    arm.sim.configure(|it| it.required_tags = vec!["owner".into()]);
    arm.put(&set, &bare).await.refused(403, DENIED);
    arm.send("PATCH", &set, &[], &json!({})).await.accepted();
    arm.change(&set, |_| {}).await.accepted();

    arm.sim.configure(|it| {
        (it.required_tags, it.policy_tags) = (vec![], [("unit".into(), "b".into())].into());
    });
    arm.put(&set, &bare).await.accepted();
    assert_eq!(tags(), json!({"unit": "b"}));
}

#[tokio::test]
async fn a_put_must_name_the_edge_zone_of_its_resource() {
    let arm =
        Arm::of(&Cluster::new().scale_set("pool1", 1).availability_set("as", 1).edge_zone("la"));
    let zoned = |name| json!({"location": "eastus", "extendedLocation": {"name": name, "type": "EdgeZone"}});
    for id in [scale_set(), compute_id("virtualMachines/as-0")] {
        for body in [json!({"location": "eastus"}), zoned("perth")] {
            arm.put(&id, &body).await.refused(409, "InvalidExtendedLocation");
        }
        arm.put(&id, &zoned("LA")).await.accepted();
    }
    arm.put(&instance(0), &json!({})).await.accepted();
    Arm::new().put(&scale_set(), &zoned("la")).await.refused(409, "InvalidExtendedLocation");
}

#[tokio::test]
async fn a_tag_may_have_the_word_null_only_with_a_space() {
    let (arm, set) = (Arm::new(), scale_set());
    arm.change(&set, |it| it["tags"] = json!({"a": "Null"})).await.refused(400, "InvalidTagValue");
    arm.change(&set, |it| it["tags"] = json!({"a": "Null "})).await.accepted();
}
