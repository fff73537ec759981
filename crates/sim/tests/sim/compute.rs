use std::time::Duration;

use lazuli_sim::cluster::{Cluster, SUBSCRIPTION, compute_id};
use serde_json::{Value, json};
use tokio::time::advance;

use crate::support::*;

fn capacity(count: usize) -> Value {
    json!({"location": "eastus", "sku": {"capacity": count}})
}

async fn names(arm: &Arm, url: &str) -> Vec<Value> {
    list(&arm.get(url).await.accepted().body["value"])
        .iter()
        .map(|item| item["name"].clone())
        .collect()
}

#[tokio::test(start_paused = true)]
async fn capacity_makes_instances_from_the_model_and_never_reuses_a_number() {
    let arm = Arm::new();
    arm.create_balancer("web").await;
    arm.set_pools(&scale_set(), &[pool("web")]).await.accepted();
    arm.delete(&instance(1)).await.accepted();
    assert_eq!(arm.sim.get(&scale_set()).unwrap()["sku"]["capacity"], 1);

    arm.sim.configure(|settings| settings.write_duration = Duration::from_secs(50));
    arm.put(&scale_set(), &capacity(3)).await.accepted();
    assert_eq!(arm.prop(&instance(2), "provisioningState"), "Creating");
    advance(Duration::from_secs(50)).await;
    let instances = format!("{}/virtualMachines", scale_set());
    assert_eq!(names(&arm, &instances).await, ["pool1_0", "pool1_2", "pool1_3"]);
    assert_eq!(arm.prop(&instance(3), "osProfile")["computerName"], "pool1000003");
    assert_eq!(arm.prop(&instance(3), "instanceView")["statuses"][1]["code"], "PowerState/running");
    assert_eq!(list(&arm.prop(&pool("web"), "backendIPConfigurations")).len(), 2);
    let new_nic = arm.get(&format!("{}/networkInterfaces/nic", instance(3))).await.accepted().body;
    assert_eq!(
        new_nic["properties"]["ipConfigurations"][0]["properties"]["privateIPAddress"],
        "10.224.0.5"
    );

    arm.put(&scale_set(), &capacity(1)).await.accepted();
    arm.put(&instance(3), &json!({})).await.refused(400, "InvalidParameter");
    advance(Duration::from_secs(50)).await;
    assert_eq!(names(&arm, &instances).await, ["pool1_0"]);
    assert_eq!(names(&arm, &format!("{}/networkInterfaces", scale_set())).await, ["nic"]);
}

#[tokio::test]
async fn capacity_beyond_a_limit_is_refused_whole() {
    let arm = Arm::new();
    let before = arm.sim.dump();
    arm.put(&scale_set(), &capacity(1001)).await.refused(400, "InvalidParameter");
    arm.sim.configure(|settings| settings.limits.machines = 6);
    assert!(
        arm.put(&scale_set(), &capacity(4))
            .await
            .refused(409, "OperationNotAllowed")
            .contains("Current Usage: 5")
    );
    assert_eq!(arm.sim.dump(), before);
}

#[tokio::test]
async fn instances_get_the_public_ip_that_the_model_asks_for() {
    let arm = Arm::new();
    arm.change(&scale_set(), |set| {
        set["sku"]["capacity"] = json!(3);
        let nic = &mut set["properties"]["virtualMachineProfile"]["networkProfile"]["networkInterfaceConfigurations"][0];
        nic["properties"]["ipConfigurations"][0]["properties"]["publicIPAddressConfiguration"] = json!({"name": "own"});
    })
    .await
    .accepted();
    let id = format!(
        "{}/networkInterfaces/nic/ipconfigurations/ipconfig1/publicipaddresses/own",
        instance(2)
    );
    assert_eq!(arm.get(&id).await.accepted().body["properties"]["ipAddress"], "198.18.0.4");
    arm.get(&format!("{id}?api-version=2025-05-01"))
        .await
        .refused(400, "NoRegisteredProviderFound");
}

#[tokio::test]
async fn an_instance_put_merges_and_moves_the_scale_sets_etag() {
    let arm = Arm::new();
    let etag = arm.get(&scale_set()).await.body["etag"].clone();
    let change = json!({"properties": {"protectionPolicy": {"protectFromScaleIn": true}}});
    arm.put(&instance(0), &change).await.accepted();
    assert_eq!(arm.prop(&instance(0), "protectionPolicy")["protectFromScaleIn"], true);
    assert_eq!(arm.prop(&instance(0), "osProfile")["computerName"], "pool1000000");
    assert_ne!(arm.get(&scale_set()).await.body["etag"], etag);

    assert!(
        arm.put(&instance(9), &change)
            .await
            .refused(400, "InvalidParameter")
            .contains(r#""target":"instanceIds""#)
    );
    arm.get(&instance(9)).await.refused(404, "NotFound");
    arm.get(&compute_id("virtualMachineScaleSets/gone/virtualMachines"))
        .await
        .refused(404, "ParentResourceNotFound");
}

#[tokio::test]
async fn instance_views_come_only_when_asked_for() {
    let arm = Arm::of(&Cluster::new().flexible_scale_set("flex", 1).availability_set("as1", 1));
    let (vms, set) = (compute_id("virtualMachines"), compute_id("virtualMachineScaleSets/flex"));
    let power = |vm: &Value| vm["properties"]["instanceView"]["statuses"][1]["code"].clone();
    assert_eq!(power(&arm.get(&format!("{vms}/as1-0")).await.body), Value::Null);
    assert_eq!(
        power(&arm.get(&format!("{vms}/as1-0?$expand=instanceView")).await.body),
        "PowerState/running"
    );
    arm.get(&format!("{vms}?$expand=instanceView")).await.refused(400, "BadRequest");

    let filtered =
        format!("{vms}?$expand=instanceView&$filter='virtualMachineScaleSet/id'+eq+'{set}'");
    assert_eq!(names(&arm, &filtered).await, ["flex-0"]);
    assert_eq!(power(&arm.get(&filtered).await.body["value"][0]), "PowerState/running");

    let all = arm.get(&format!("/subscriptions/{SUBSCRIPTION}/providers/Microsoft.Compute/virtualMachines?statusOnly=true")).await;
    let first = &all.body["value"][0];
    assert_eq!(
        (power(first), &first["properties"]["osProfile"]),
        (json!("PowerState/running"), &Value::Null)
    );
    assert!(first["id"].as_str().unwrap().contains("/resourceGroups/RG/"));
}

#[tokio::test]
async fn a_flexible_set_grows_by_plain_vms_and_nics() {
    let arm = Arm::of(&Cluster::new().flexible_scale_set("flex", 1));
    let (set, before) = (compute_id("virtualMachineScaleSets/flex"), arm.sim.dump().len());
    arm.put(&set, &capacity(2)).await.accepted();
    let vms = names(&arm, &compute_id("virtualMachines")).await;
    assert_eq!((vms.len(), arm.sim.dump().len()), (2, before + 2));
    arm.get(&format!("{set}/virtualMachines")).await.refused(400, "BadRequest");
    arm.delete(&nic("flex-0")).await.refused(400, "NicInUse");

    arm.delete(&compute_id(&format!("virtualMachines/{}", vms[1].as_str().unwrap())))
        .await
        .accepted();
    assert_eq!(arm.sim.dump().len(), before);
    assert_eq!(arm.sim.get(&set).unwrap()["sku"]["capacity"], 1);
}

#[tokio::test]
async fn every_region_has_the_zones_that_are_set() {
    let arm = Arm::new();
    let provider = arm
        .get(&format!("/subscriptions/{SUBSCRIPTION}/providers/Microsoft.Compute"))
        .await
        .accepted()
        .body;
    let vms = list(&provider["resourceTypes"])
        .iter()
        .find(|kind| kind["resourceType"] == "virtualMachines")
        .unwrap();
    assert_eq!(vms["zoneMappings"], json!([{"location": "eastus", "zones": ["1", "2", "3"]}]));
}
