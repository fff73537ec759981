//! Unmanaged disks, and Azure Stack Hub.

use serde_json::json;
use sim::cluster::compute_id;
use tonic::Code;

use super::rig::*;

const BLOB: &str = "https://account.blob.test/vhds/data.vhd";

#[tokio::test(start_paused = true)]
async fn a_blob_attaches_as_a_vhd_entry() {
    for (rig, flags_the_entry) in [(Rig::new().await, true), (Rig::on_azure_stack().await, false)] {
        let (vm, namesake) = (compute_id("virtualMachines/plain-0"), BLOB.replace("vhds", "more"));
        assert_eq!(rig.attach(BLOB, "plain-0").await.unwrap(), 0);
        let entry = json!({"name": "data.vhd", "lun": 0, "createOption": "Attach", "caching": "ReadOnly", "vhd": {"uri": BLOB}});
        assert_eq!(rig.writes(), [put_of(entry)]);
        assert_eq!(rig.attach(&namesake, "plain-0").await.unwrap(), 1);
        assert_eq!(rig.entries(&vm)[1]["name"], "data.vhd-1");

        rig.detach(BLOB, "plain-0").await.unwrap();
        assert_eq!(rig.luns(&vm), [(namesake, 1)].into());
        assert_eq!(rig.writes()[1].to_string().contains(r#""toBeDetached":true"#), flags_the_entry);
    }
}

#[tokio::test(start_paused = true)]
async fn after_a_lease_or_missing_blob_failure_the_entry_goes_and_the_first_error_is_returned() {
    for rig in [Rig::new().await, Rig::on_azure_stack().await] {
        for code in ["AcquireDiskLeaseFailed", "DiskBlobNotFound"] {
            rig.fail_writes(code, "", "", 1);
            rig.fail_writes("Later", "", "", 1);
            let message = refused(rig.attach(BLOB, NODE).await, Code::Internal);
            assert!(message.contains(code) && !message.contains("Later"), "{message}");
            assert_eq!((rig.entries(&instance(0)), rig.forced()), (vec![], vec![false; 3]));
            assert_eq!(rig.get(&instance(0))["properties"]["provisioningState"], "Succeeded");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn leaving_an_entry_out_counts_only_when_the_write_succeeds() {
    let rig = Rig::on_azure_stack().await;
    rig.attach(BLOB, NODE).await.unwrap();
    rig.fail_writes("DetachFailed", "", "", 4);
    refused(rig.detach(BLOB, NODE).await, Code::Internal);
    refused(rig.detach(BLOB, NODE).await, Code::Internal);
    rig.detach(BLOB, NODE).await.unwrap();
    assert_eq!(rig.get(&instance(0))["properties"]["provisioningState"], "Succeeded");
}

#[tokio::test(start_paused = true)]
async fn azure_stack_gets_only_what_it_has() {
    let rig = Rig::on_azure_stack().await;
    let volume = rig.create(creating("data", 1, &[])).await.unwrap();
    let body = rig.writes().remove(0);
    assert_eq!(body["sku"]["name"], "Standard_LRS");
    assert_eq!(
        body["properties"],
        json!({"creationData": {"createOption": "Empty"}, "diskSizeGB": 1})
    );
    for bad in [("skuName", "StandardSSD_LRS"), ("maxShares", "2")] {
        assert!(
            refused(rig.create(creating("bad", 1, &[bad])).await, Code::InvalidArgument)
                .contains(bad.0)
        );
    }
    rig.snapshot("snap", &volume.volume_id, &[]).await.unwrap();
    assert_eq!(rig.writes()[0]["properties"]["incremental"], false);
}
