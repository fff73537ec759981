//! What depends on Nodes and VolumeAttachments, on a real API server.

use std::time::Duration;

use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::api::{Api, Patch};
use lazuli_disk::DRIVER_NAME;
use lazuli_disk::controller::Options;
use serde_json::json;
use sim::cluster::compute_id;
use testkit::ApiServer;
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
