//! Deployments, blobs, actions on machines, and shortages.

use std::time::Duration;

use lazuli_sim::cluster::{Cluster, OsDisks, SIZE, compute_id};
use serde_json::{Value, json};

use crate::support::{Answer, Arm, instance, raw, scale_set};

fn deployment(name: &str) -> String {
    compute_id(name).replace("Microsoft.Compute", "Microsoft.Resources/deployments")
}

async fn post(arm: &Arm, url: &str, body: Value) -> Answer {
    arm.send("POST", url, &[], &body).await
}

/// Deploys the pool's own template, edited, for the VMs 1 and 2.
async fn grow(arm: &Arm, edit: impl FnOnce(&mut Value)) -> Answer {
    let mut properties =
        post(arm, &deployment("cluster/exportTemplate"), Value::Null).await.accepted().body;
    properties["mode"] = json!("Incremental");
    properties["parameters"] = json!({
        "pOffset": {"value": 1},
        "pCount": {"value": 3},
        "servicePrincipalClientSecret": {"value": "hunter2"},
    });
    edit(&mut properties);
    arm.put(&deployment("more"), &json!({"properties": properties})).await
}

fn pool() -> Arm {
    Arm::of(&Cluster::new().agent_pool("p", 1, OsDisks::Blobs))
}

fn vm(index: usize) -> String {
    compute_id(&format!("virtualMachines/k8s-p-11290731-{index}"))
}

fn statuses(arm: &Arm, machine: &str) -> Vec<Value> {
    let view = arm.prop(machine, "instanceView");
    view["statuses"].as_array().unwrap().iter().map(|status| status["code"].clone()).collect()
}

#[tokio::test(start_paused = true)]
async fn a_deployment_makes_its_loops_in_order_and_hides_secrets() {
    let arm = pool();
    arm.sim.configure(|it| it.write_duration = Duration::from_secs(1));
    let answer = grow(&arm, |_| {}).await.accepted();
    grow(&arm, |_| {}).await.refused(409, "DeploymentActive");
    for has_vm in [false, false, true] {
        assert_eq!(arm.poll(&answer).await["status"], "Running");
        assert_eq!(arm.sim.get(&vm(2)).is_some(), has_vm);
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    assert_eq!(arm.poll(&answer).await["status"], "Succeeded");
    assert_eq!(arm.sim.get(&vm(3)), None);
    assert!(!arm.get(&deployment("more")).await.body.to_string().contains("hunter2"));
}

#[tokio::test]
async fn a_bad_template_is_refused_and_makes_nothing() {
    let arm = pool();
    let before = arm.sim.dump();
    for (path, value, cause) in [
        ("/parameters/pCount/value", json!(0), "pCount"),
        ("/parameters/pOffset/value", json!(4), "copy count"),
        ("/parameters", json!({"stray": {"value": 1}}), "stray"),
        ("/template/resources/0/name", json!("other"), "is not defined"),
        ("/template/resources/0/name", json!("[concat('é]"), "no end"),
        ("/template/resources/0/name", json!("[div(1, 0)]"), "div"),
        ("/template/variables/nsgID", json!("[variables('nsgID')]"), "too deeply"),
        ("/template/resources/2/dependsOn/0", json!("k8s-p-11290731-1"), "circle"),
    ] {
        let answer = grow(&arm, |it| *it.pointer_mut(path).unwrap() = value).await;
        let error = answer.refused(400, "InvalidTemplate");
        assert!(error.contains(cause), "{error}");
    }
    arm.sim.configure(|it| it.limits.machines = 2);
    let error = grow(&arm, |_| {}).await.refused(400, "InvalidTemplateDeployment");
    assert!(error.contains("QuotaExceeded"));
    arm.sim.configure(|it| it.limits.deployments = 1);
    grow(&arm, |_| {}).await.refused(409, "DeploymentQuotaExceeded");
    assert_eq!(arm.sim.dump(), before);
}

#[tokio::test]
async fn a_sold_out_size_fails_a_deployment_and_leaves_failed_vms() {
    let arm = pool();
    arm.sim.configure(|it| it.sold_out_sizes = vec![SIZE.into()]);
    let end = arm.poll(&grow(&arm, |_| {}).await.accepted()).await;
    assert_eq!(end["error"]["code"], "DeploymentFailed");
    assert!(end["error"]["details"][0]["message"].as_str().unwrap().contains("AllocationFailed"));
    assert_eq!(statuses(&arm, &vm(1)), ["ProvisioningState/failed/AllocationFailed"]);
}

#[tokio::test]
async fn a_blob_needs_its_accounts_signature() {
    let arm = pool();
    let headers =
        [("authorization", "SharedKey osdisks:AAAA"), ("x-ms-date", "x"), ("x-ms-version", "x")];
    let path = "/blob/osdisks/vhds/k8s-p-11290731-0-osdisk.vhd";
    let answer = raw(&arm.sim, "DELETE", path, &headers, String::new()).await;
    assert_eq!((answer.status, answer.header("x-ms-error-code")), (403, "AuthenticationFailed"));
}

#[tokio::test(start_paused = true)]
async fn a_batch_delete_takes_all_that_it_names_or_none() {
    let arm = Arm::of(&Cluster::new().scale_set("pool1", 3));
    arm.sim.configure(|it| it.write_duration = Duration::from_secs(1));
    let url = format!("{}/delete", scale_set());
    post(&arm, &url, json!({"instanceIds": ["0", "7"]})).await.refused(400, "InvalidParameter");
    post(&arm, &url, json!({})).await.refused(400, "InvalidParameter");
    let answer = post(&arm, &url, json!({"instanceIds": ["0", "2"]})).await.accepted();
    assert_eq!(arm.prop(&instance(2), "provisioningState"), "Deleting");
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_eq!(arm.poll(&answer).await["status"], "Succeeded");
    assert_eq!([0, 1, 2].map(|it| arm.sim.get(&instance(it)).is_some()), [false, true, false]);
    assert_eq!(arm.sim.get(&scale_set()).unwrap()["sku"]["capacity"], 1);
}

#[tokio::test]
async fn power_follows_actions_and_only_spot_machines_are_evicted() {
    let arm = Arm::new();
    let power = |number| statuses(&arm, &instance(number)).remove(1);
    post(&arm, &format!("{}/powerOff", scale_set()), Value::Null).await.accepted();
    post(&arm, &format!("{}/start", instance(1)), Value::Null).await.accepted();
    assert_eq!([power(0), power(1)], ["PowerState/stopped", "PowerState/running"]);
    let evict = format!("{}/simulateEviction", instance(1));
    post(&arm, &evict, Value::Null).await.refused(409, "OperationNotAllowed");
    arm.sim.edit(&scale_set(), |it| {
        it["properties"]["virtualMachineProfile"]["priority"] = json!("Spot")
    });
    post(&arm, &evict, Value::Null).await.accepted();
    assert_eq!(power(1), "PowerState/deallocated");
}
