//! What depends on Nodes and VolumeAttachments, on a real API server.

use std::time::Duration;

use anyhow::ensure;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::api::{Api, Patch};
use lazuli_disks_csi::controller::Options;
use lazuli_disks_csi::{DRIVER_NAME, Endpoint, Server};
use serde_json::json;
use sim::cluster::compute_id;
use sim::{Effect, Fault};
use testkit::namesakes::{VM_ID, set_vm_id, with_uuid};
use testkit::{ApiServer, eventually};
use tonic::Code;

use super::rig::*;

async fn start() -> (ApiServer, Rig) {
    let (api, sim) = (ApiServer::start().await.unwrap(), simulator());
    sim.configure(|settings| {
        (settings.write_duration, settings.retry_after) = (Duration::ZERO, None)
    });
    for node in cluster().nodes().into_iter().take(2) {
        api.apply_node(node).await.unwrap();
    }
    let rig = Rig::on(sim, Options::default(), Some(api.client()), |_| {}).await;
    (api, rig)
}

async fn record(api: &ApiServer, name: &str, disk: &str, node: &str) -> Api<VolumeAttachment> {
    let volume = json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": {
        "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "10Gi"}, "csi": {"driver": DRIVER_NAME, "volumeHandle": disk},
    }});
    let attachment = json!({"apiVersion": "storage.k8s.io/v1", "kind": "VolumeAttachment", "metadata": {"name": name}, "spec": {
        "attacher": DRIVER_NAME, "nodeName": node, "source": {"persistentVolumeName": name},
    }});
    api.apply(volume).await.unwrap();
    api.apply(attachment).await.unwrap();
    let attachments = Api::all(api.client());
    let status = json!({"status": {"attached": true, "attachmentMetadata": {"LUN": "0"}}});
    attachments.patch_status(name, &Default::default(), &Patch::Merge(status)).await.unwrap();
    attachments
}

#[tokio::test]
async fn a_disk_is_taken_only_from_a_node_that_kubernetes_does_not_have_it_on() {
    let (api, rig) = start().await;
    let (disk, strangers) = (rig.disk("data"), rig.disk("strangers"));
    set_entries(&rig.sim, &instance(1), json!([entry(&disk, 0)]));
    set_entries(&rig.sim, &instance(2), json!([entry(&strangers, 0)]));
    let attachments = record(&api, "data", &disk.to_uppercase(), OTHER_NODE).await;
    record(&api, "unrelated", &disk_id("unrelated"), OTHER_NODE).await;
    assert!(refused(rig.attach(&disk, NODE).await, Code::FailedPrecondition).contains(OTHER_NODE));
    assert!(
        refused(rig.attach(&strangers, NODE).await, Code::FailedPrecondition).contains("no Node")
    );
    assert_eq!(rig.writes().len(), 0);

    attachments.delete("data", &Default::default()).await.unwrap();
    assert_eq!(rig.attach(&disk, NODE).await.unwrap(), 0);
    assert_eq!((rig.entries(&instance(1)).len(), rig.forced()), (0, vec![false, false]));
}

#[tokio::test]
async fn a_k3s_node_gets_the_machine_of_its_name_only_if_their_uuids_agree() {
    let (api, rig) = start().await;
    let (disk, machine) = (rig.disk("data"), "virtualMachines/plain-0");
    set_vm_id(&rig.sim, machine, VM_ID);
    let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "plain-0"}, "spec": {"providerID": "k3s://plain-0"}});
    set_entries(&rig.sim, &compute_id(machine), json!([entry(&disk, 0)]));
    for uuid in ["", &VM_ID.replace('0', "f")] {
        api.apply_node(with_uuid(node.clone(), uuid)).await.unwrap();
        refused(rig.attach(&disk, "plain-0").await, Code::NotFound);
        rig.detach(&disk, "plain-0").await.unwrap();
        assert_eq!(rig.writes().len(), 0);
    }
    set_entries(&rig.sim, &compute_id(machine), json!([]));

    api.apply_node(with_uuid(node, VM_ID)).await.unwrap();
    assert_eq!(rig.attach(&disk, "plain-0").await.unwrap(), 0);
    assert_eq!(rig.luns(&compute_id(machine)), [(disk.clone(), 0)].into());
    // The machine is known to be a Node's, so a disk that Kubernetes does not have there can leave it.
    rig.attach(&disk, NODE).await.unwrap();
    assert!(rig.entries(&compute_id(machine)).is_empty());
}

#[tokio::test]
async fn a_node_leads_to_its_own_group_and_keeps_its_recorded_luns() {
    let (api, rig) = start().await;
    let namesake = compute_id("virtualMachines/plain-0");
    let (mut vm, far) = (rig.get(&namesake), namesake.replace("/rg/", "/other/"));
    vm["id"] = json!(far);
    rig.sim.edit(&namesake, |vm| vm["properties"]["networkProfile"] = json!({}));
    rig.sim.seed([vm]).unwrap();
    let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "plain-0"}, "spec": {"providerID": format!("azure://{far}")}});
    api.apply(node).await.unwrap();
    record(&api, "detached-by-hand", &disk_id("detached-by-hand"), "plain-0").await;

    let disk = rig.disk("data");
    assert_eq!(rig.attach(&disk, "plain-0").await.unwrap(), 1);
    assert_eq!((rig.luns(&far), rig.entries(&namesake)), ([(disk, 1)].into(), vec![]));
}

#[tokio::test]
async fn a_failed_attach_that_a_killed_process_left_is_undone_but_one_in_use_is_not() {
    let (api, rig) = start().await;
    let (used, left) = (rig.disk("used"), rig.disk("left"));
    record(&api, "used", &used, NODE).await;
    set_entries(&rig.sim, &instance(0), json!([entry(&used, 0), entry(&left, 1)]));
    set_state(&rig.sim, &instance(0), "Failed");
    for (disk, message, remaining) in [(&used, "'used'", 2), (&left, "", 2), (&left, "'left'", 1)] {
        rig.fail_writes("AttachFailed", message, "", 1);
        refused(rig.attach(disk, NODE).await, Code::Internal);
        assert_eq!(rig.entries(&instance(0)).len(), remaining, "{message}");
    }
    assert_eq!(rig.luns(&instance(0)), [(used, 0)].into());
}

async fn report(api: &ApiServer, node: &str, ready: &str, in_use: &[&str]) {
    let in_use = in_use.iter().map(|disk| format!("kubernetes.io/csi/{DRIVER_NAME}^{disk}"));
    let status = json!({"status": {
        "conditions": [{"type": "Ready", "status": ready}], "volumesInUse": in_use.collect::<Vec<_>>(),
    }});
    let nodes = Api::<Node>::all(api.client());
    nodes.patch_status(node, &Default::default(), &Patch::Merge(status)).await.unwrap();
}

#[tokio::test]
async fn a_running_machine_gets_force_only_once_its_kubelet_has_unmounted_the_disk() {
    let (api, rig) = start().await;
    let (disk, other) = (rig.disk("data"), disk_id("other"));
    for (ready, in_use, caching, is_forced) in [
        ("True", disk.to_uppercase(), "ReadOnly", false),
        ("Unknown", other.clone(), "ReadOnly", false),
        ("True", other.clone(), "ReadWrite", false),
        ("True", other, "ReadOnly", true),
    ] {
        rig.publish(publishing(&disk, NODE, &[("cachingMode", caching)])).await.unwrap();
        report(&api, NODE, ready, &[&in_use]).await;
        rig.fail_writes("InternalDiskManagementError", "", "", 1);
        rig.detach(&disk, NODE).await.unwrap();
        assert_eq!(rig.forced(), [false, false, is_forced], "{ready} {in_use} {caching}");
    }
}

#[tokio::test]
async fn a_disk_without_an_attachment_is_not_taken_while_mounted_and_never_by_force() {
    let (api, rig) = start().await;
    let disk = rig.disk("data");
    set_entries(&rig.sim, &instance(1), json!([entry(&disk, 0)]));
    report(&api, OTHER_NODE, "True", &[&disk]).await;
    assert!(refused(rig.attach(&disk, NODE).await, Code::FailedPrecondition).contains("in use"));
    assert_eq!(rig.writes().len(), 0);

    // The kubelet would not know of a disk that someone attached and mounted by hand.
    report(&api, OTHER_NODE, "True", &[]).await;
    rig.fail_writes("InternalDiskManagementError", "", "", 1);
    rig.attach(&disk, NODE).await.unwrap();
    assert_eq!(rig.forced(), [false; 3]);
}

#[tokio::test]
async fn a_controller_that_starts_keeps_attached_volumes_from_going_with_their_machines() {
    let (api, rig) = start().await;
    let [blocked, ours, theirs, absent] =
        ["blocked", "ours", "theirs", "absent"].map(|name| rig.disk(name));
    set_entries(&rig.sim, &instance(0), json!([doomed_entry(&blocked, 0)]));
    set_entries(&rig.sim, &instance(1), json!([doomed_entry(&theirs, 0), doomed_entry(&ours, 1)]));
    record(&api, "blocked", &blocked, NODE).await;
    record(&api, "ours", &ours, OTHER_NODE).await;
    record(&api, "absent", &absent, OTHER_NODE).await;
    rig.sim.inject(Fault::new(Effect::reply(409, "ScopeLocked")).body("disks/blocked"));

    let options = |number| -> Vec<_> {
        rig.entries(&instance(number)).iter().map(|it| it["deleteOption"].clone()).collect()
    };
    let is_kept = async |number, expected: &[&str]| {
        let check = async || {
            ensure!(options(number) == expected, "{:?}", options(number));
            Ok(())
        };
        eventually("the delete options", check).await.unwrap();
    };
    let watch = async {
        is_kept(1, &["Delete", "Detach"]).await;
        rig.sim.clear_faults();
        is_kept(0, &["Detach"]).await;
    };
    let server = Server {
        driver_name: DRIVER_NAME.into(),
        controller: Some(rig.driver.clone()),
        node: None,
        metrics: Default::default(),
    };
    let endpoint = Endpoint::Unix(api.folder().join("csi.sock"));
    tokio::select! {
        ended = server.serve(&endpoint) => panic!("{ended:?}"),
        () = watch => {}
    }
}
