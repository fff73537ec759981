use std::time::Duration;

use lazuli_sim::cluster::compute_id;
use lazuli_sim::{Effect, Fault};
use serde_json::{Value, json};
use tokio::time::advance;

use crate::support::*;

fn disk(name: &str) -> String {
    compute_id(&format!("disks/{name}"))
}

fn empty_disk() -> Value {
    json!({"location": "eastus", "properties": {"creationData": {"createOption": "Empty"}, "diskSizeGB": 10}})
}

fn entry(name: &str, lun: usize) -> Value {
    json!({"lun": lun, "createOption": "Attach", "managedDisk": {"id": disk(name)}})
}

async fn set_disks(arm: &Arm, machine: &str, entries: &[Value]) -> Answer {
    let body =
        json!({"location": "eastus", "properties": {"storageProfile": {"dataDisks": entries}}});
    arm.put(machine, &body).await
}

#[tokio::test(start_paused = true)]
async fn a_disk_is_held_until_its_detach_has_succeeded() {
    let arm = Arm::new();
    arm.put(&disk("a"), &empty_disk()).await.accepted();
    set_disks(&arm, &instance(0), &[entry("a", 0)]).await.accepted();
    arm.sim.configure(|settings| settings.write_duration = Duration::from_secs(1));
    let mut leaving = entry("a", 0);
    leaving["toBeDetached"] = json!(true);

    arm.sim.inject(Fault::new(Effect::fail_operation("InternalError")).times(1));
    set_disks(&arm, &instance(0), &[leaving.clone()]).await.accepted();
    advance(Duration::from_secs(1)).await;
    assert_eq!(
        arm.sim.get(&disk("a")).unwrap()["managedBy"],
        format!("{}/virtualMachines/pool1_0", scale_set())
    );
    arm.delete(&disk("a")).await.refused(409, "OperationNotAllowed");
    set_disks(&arm, &instance(1), &[entry("a", 0)]).await.refused(409, "ConflictingUserInput");
    let again = set_disks(&arm, &instance(0), &[entry("a", 0)]).await;
    again.refused(409, "AttachDiskWhileBeingDetached");

    set_disks(&arm, &instance(0), &[leaving]).await.accepted();
    assert_eq!(arm.prop(&disk("a"), "diskState"), "Attached");
    advance(Duration::from_secs(1)).await;
    assert_eq!(arm.prop(&disk("a"), "diskState"), "Unattached");
    assert_eq!(arm.prop(&instance(0), "storageProfile")["dataDisks"], json!([]));
}

#[tokio::test]
async fn a_list_that_azure_would_refuse_is_refused() {
    let arm = Arm::new();
    let nine: Vec<_> = (0..9).map(|lun| entry(&lun.to_string(), lun)).collect();
    for name in 0..9 {
        arm.put(&disk(&name.to_string()), &empty_disk()).await.accepted();
    }
    let mut zonal = empty_disk();
    zonal["zones"] = json!(["2"]);
    arm.put(&disk("zonal"), &zonal).await.accepted();

    for (entries, status, code) in [
        (&nine[..], 409, "OperationNotAllowed"),
        (&[entry("0", 1), entry("1", 1)], 400, "InvalidParameter"),
        (&[entry("absent", 0)], 404, "NotFound"),
        (&[entry("zonal", 0)], 400, "BadRequest"),
    ] {
        set_disks(&arm, &instance(0), entries).await.refused(status, code);
    }
    set_disks(&arm, &instance(0), &nine[..8]).await.accepted();
    let smaller = with(empty_disk(), json!({"diskSizeGB": 9}));
    arm.put(&disk("8"), &smaller).await.refused(400, "BadRequest");
}

#[tokio::test]
async fn a_vm_makes_its_disks_and_takes_along_those_set_to_go() {
    let arm = Arm::new();
    let vm = compute_id("virtualMachines/as2-0");
    let mut body = arm.sim.get(&vm).unwrap();
    arm.delete(&vm).await.accepted();
    body["properties"]["storageProfile"] = json!({
        "osDisk": {"name": "os", "deleteOption": "Delete"},
        "dataDisks": [{"name": "data", "lun": 0, "createOption": "Empty", "diskSizeGB": 5}],
    });
    arm.put(&vm, &body).await.accepted();
    assert_eq!(arm.sim.get(&disk("os")).unwrap()["managedBy"], vm);

    arm.delete(&vm).await.accepted();
    assert_eq!(arm.sim.get(&disk("os")), None);
    assert_eq!(arm.prop(&disk("data"), "diskState"), "Unattached");
}
