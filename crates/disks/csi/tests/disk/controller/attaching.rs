use std::collections::BTreeSet;

use http::Method;
use lazuli_disks_csi::csi::ControllerPublishVolumeRequest;
use lazuli_disks_csi::csi::volume_capability::access_mode::Mode;
use serde_json::{Value, json};
use sim::cluster::compute_id;
use sim::{Effect, Fault};
use tokio::time::Instant;
use tonic::Code;

use super::rig::*;

#[tokio::test(start_paused = true)]
async fn a_lone_attach_is_one_write_at_once_on_every_kind_of_machine() {
    let rig = Rig::new().await;
    let vm = |name| compute_id(&format!("virtualMachines/{name}"));
    for (node, machine) in
        [(NODE, instance(0)), ("flex-0", vm("flex-0")), ("plain-0", vm("plain-0"))]
    {
        let (disk, start) = (rig.disk(node), Instant::now());
        assert_eq!(rig.attach(&disk, node).await.unwrap(), 0);
        assert_eq!((start.elapsed().as_secs(), rig.writes().len()), (1, 1));
        assert_eq!(rig.luns(&machine), [(disk.clone(), 0)].into());

        rig.detach(&disk, node).await.unwrap();
        assert_eq!((rig.entries(&machine), rig.forced()), (vec![], vec![false]));
        assert_eq!(rig.get(&disk)["managedBy"], Value::Null);
    }
}

#[tokio::test(start_paused = true)]
async fn attaches_and_detaches_share_a_write_but_not_a_lun() {
    let rig = Rig::new().await;
    let (old, new) = (rig.disk("old"), rig.disk("new"));
    set_entries(&rig.sim, &instance(0), json!([entry(&old, 0)]));
    let (detached, attached) = tokio::join!(rig.detach(&old, NODE), rig.attach(&new, NODE));
    assert_eq!((detached.unwrap(), attached.unwrap(), rig.writes().len()), ((), 1, 1));
    assert_eq!(rig.luns(&instance(0)), [(new, 1)].into());
}

#[tokio::test(start_paused = true)]
async fn what_fits_is_attached_and_the_rest_is_exhausted() {
    let rig = Rig::new().await;
    let disks = rig.disks(10);
    let (attached, full): (Vec<_>, Vec<_>) =
        rig.attach_all(&disks).await.into_iter().partition(Result::is_ok);
    assert_eq!(attached.into_iter().flatten().collect::<BTreeSet<_>>(), (0..8).collect());
    assert_eq!(rig.writes().len(), 1);
    full.into_iter().for_each(|result| drop(refused(result, Code::ResourceExhausted)));

    let (leaving, extra) = (rig.luns(&instance(0)).pop_first().unwrap(), rig.disk("extra"));
    let (attached, detached) = tokio::join!(rig.attach(&extra, NODE), rig.detach(&leaving.0, NODE));
    assert_eq!((attached.unwrap(), detached.unwrap()), (leaving.1, ()));
}

#[tokio::test(start_paused = true)]
async fn without_the_sku_api_azure_decides_what_fits() {
    let rig = Rig::new().await;
    rig.sim.inject(Fault::new(Effect::reply(403, "AuthorizationFailed")).path("/skus"));
    let results = rig.attach_all(&rig.disks(9)).await;
    assert_eq!((results.iter().flatten().count(), rig.entries(&instance(0)).len()), (8, 8));
}

#[tokio::test(start_paused = true)]
async fn a_repeated_attach_gets_the_same_lun_in_any_case_of_the_id() {
    let rig = Rig::new().await;
    let disk = rig.disk("data");
    set_entries(&rig.sim, &instance(0), json!([entry(&disk.to_uppercase(), 3)]));
    assert_eq!(rig.attach(&disk, NODE).await.unwrap(), 3);
    assert_eq!(rig.writes(), [] as [Value; 0]);

    let twice = [rig.disk("twice"), disk_id("TWICE")];
    assert_eq!(rig.attach_all(&twice).await.into_iter().flatten().collect::<Vec<_>>(), [0, 0]);
    assert_eq!((rig.writes().len(), rig.entries(&instance(0)).len()), (1, 2));
    rig.detach(&disk, NODE).await.unwrap();
    assert_eq!(rig.entries(&instance(0)).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_machine_without_a_storage_profile_has_no_disks() {
    let rig = Rig::new().await;
    let disk = rig.disk("data");
    rig.sim.edit(&instance(0), |vm| vm["properties"]["storageProfile"] = Value::Null);
    rig.detach(&disk, NODE).await.unwrap();
    assert_eq!(rig.attach(&disk, NODE).await.unwrap(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_list_that_someone_else_changed_is_not_overwritten() {
    let rig = Rig::new().await;
    let (ours, theirs) = (rig.disk("ours"), rig.disk("theirs"));
    let mut foreign = entry(&theirs, 0);
    foreign["novel"] = json!({"kept": true});
    rig.before_next_write(move |sim| set_entries(sim, &instance(0), json!([foreign])));
    assert_eq!(rig.attach(&ours, NODE).await.unwrap(), 1);
    assert_eq!(rig.luns(&instance(0)), [(theirs, 0), (ours, 1)].into());
    assert_eq!(rig.entries(&instance(0))[0]["novel"]["kept"], true);
}

#[tokio::test(start_paused = true)]
async fn the_entry_follows_the_disk() {
    let rig = Rig::new().await;
    let set = compute_id("diskEncryptionSets/os");
    rig.sim.edit(&instance(0), |vm| {
        vm["properties"]["storageProfile"]["osDisk"]["managedDisk"] =
            json!({"diskEncryptionSet": {"id": set}});
    });
    let cases = [
        ("/properties/diskSizeGB", json!(4095), "", "ReadOnly"),
        ("/properties/diskSizeGB", json!(10), "ReadWrite", "ReadWrite"),
        ("/properties/diskSizeGB", json!(4096), "ReadWrite", "None"),
        ("/sku/name", json!("PremiumV2_LRS"), "", "None"),
        ("/sku/name", json!("UltraSSD_LRS"), "", "None"),
    ];
    for (number, (field, value, asked, sent)) in cases.into_iter().enumerate() {
        let disk = rig.disk_with(&disk_id(&number.to_string()), |disk| {
            *disk.pointer_mut(field).unwrap() = value
        });
        rig.publish(publishing(&disk, NODE, &[("cachingmode", asked)])).await.unwrap();
        let entry = &rig.entries(&instance(0))[number];
        assert_eq!(
            (&entry["caching"], &entry["managedDisk"]["diskEncryptionSet"]["id"]),
            (&json!(sent), &json!(set))
        );
    }

    let own_set = compute_id("diskEncryptionSets/own");
    let disk = rig.disk_with(&disk_id("static"), |disk| {
        disk["tags"] = json!({"writeAcceleratorEnabled": "true"});
        disk["properties"]["encryption"] = json!({"diskEncryptionSetId": own_set});
    });
    let context = rig.publish(publishing(&disk, NODE, &[])).await.unwrap();
    assert_eq!(
        context,
        pairs(&[("LUN", "5"), ("skuname", "Premium_LRS"), ("diskencryptionsetid", &own_set)])
    );
    let entry = &rig.entries(&instance(0))[5];
    assert_eq!(
        (&entry["writeAcceleratorEnabled"], &entry["managedDisk"]["diskEncryptionSet"]["id"]),
        (&json!(true), &json!(own_set))
    );
    let context =
        rig.publish(publishing(&disk, NODE, &[("requestedsizegib", "10")])).await.unwrap();
    assert_eq!(context, pairs(&[("LUN", "5")]));
}

#[tokio::test(start_paused = true)]
async fn a_shared_disk_goes_to_as_many_nodes_as_it_has_shares() {
    let rig = Rig::new().await;
    let shared =
        rig.disk_with(&disk_id("shared"), |disk| disk["properties"]["maxShares"] = 2.into());
    let to = |disk: &str, node| ControllerPublishVolumeRequest {
        volume_capability: Some(block(Mode::MultiNodeMultiWriter)),
        ..publishing(disk, node, &[])
    };
    tokio::try_join!(rig.publish(to(&shared, NODE)), rig.publish(to(&shared, OTHER_NODE))).unwrap();
    refused(rig.publish(to(&shared, "plain-0")).await, Code::FailedPrecondition);
    refused(rig.publish(to(&rig.disk("unshared"), NODE)).await, Code::InvalidArgument);
    rig.detach(&shared, NODE).await.unwrap();
    assert_eq!((rig.entries(&instance(0)).len(), rig.entries(&instance(1)).len()), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn without_kubernetes_a_disk_stays_with_its_holder() {
    let rig = Rig::new().await;
    let disk = rig.disk("data");
    set_entries(&rig.sim, &instance(1), json!([entry(&disk, 0)]));
    assert!(
        refused(rig.attach(&disk, NODE).await, Code::FailedPrecondition).contains(&instance(1))
    );
    assert_eq!(rig.writes().len(), 0);
}

#[tokio::test(start_paused = true)]
async fn only_a_404_is_not_found() {
    let rig = Rig::new().await;
    let disk = rig.disk("data");
    for (volume, node) in [
        ("fake-vol-id-1", NODE),
        (&disk_id("absent"), NODE),
        (&disk, "nobody"),
        (&disk, "pool00000z"),
    ] {
        refused(rig.attach(volume, node).await, Code::NotFound);
    }
    refused(rig.attach("fake-vol-id-1", "").await, Code::InvalidArgument);
    rig.sim.inject(Fault::new(Effect::throttle(SECOND * 300)).method(Method::GET).path("/disks/"));
    refused(rig.attach(&disk, NODE).await, Code::Unavailable);
    assert_eq!(rig.writes().len(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_classs_delay_holds_up_its_own_volume_only() {
    let rig = Rig::new().await;
    let (slow, quick, start) = (rig.disk("slow"), rig.disk("quick"), Instant::now());
    rig.publish(publishing(&slow, NODE, &[("attachDiskInitialDelay", "5000")])).await.unwrap();
    assert_eq!(start.elapsed().as_secs(), 6);
    rig.attach(&quick, NODE).await.unwrap();
    assert_eq!(start.elapsed().as_secs(), 7);
}

#[tokio::test(start_paused = true)]
async fn a_plain_vm_is_found_even_if_its_name_reads_as_an_instances() {
    let (rig, vm) = (Rig::new().await, compute_id("virtualMachines/plain-0"));
    rig.sim.edit(&vm, |vm| vm["properties"]["osProfile"]["computerName"] = "poolmaster".into());
    let disk = rig.disk("data");
    rig.attach(&disk, "poolmaster").await.unwrap();
    assert_eq!(rig.luns(&vm), [(disk, 0)].into());
}

#[tokio::test(start_paused = true)]
async fn a_disk_outlives_its_machine_whatever_the_default() {
    for deletes in [true, false] {
        let rig = Rig::new().await;
        rig.sim.configure(|settings| settings.flexible_sets_delete_disks = deletes);
        let disk = rig.disk("data");
        rig.attach(&disk, "flex-0").await.unwrap();
        rig.sim.remove(&compute_id("virtualMachines/flex-0"));
        assert!(rig.sim.get(&disk).is_some());
    }
}

#[tokio::test(start_paused = true)]
async fn azure_stack_is_sent_no_delete_option() {
    let rig = Rig::on_azure_stack().await;
    rig.attach(&rig.disk("data"), NODE).await.unwrap();
    assert!(!rig.writes()[0].to_string().contains("deleteOption"));
}

#[tokio::test(start_paused = true)]
async fn a_disk_that_is_asked_about_no_longer_goes_with_its_machine_and_others_still_do() {
    let rig = Rig::new().await;
    let disks = rig.disks(3);
    let entries = disks.iter().zip(0..).map(|(disk, lun)| doomed_entry(disk, lun));
    set_entries(&rig.sim, &instance(0), entries.collect());
    assert_eq!((rig.attach(&disks[0], NODE).await.unwrap(), rig.writes().len()), (0, 1));
    rig.fail_writes("InternalDiskManagementError", "", "", usize::MAX);
    refused(rig.detach(&disks[1], NODE).await, Code::Internal);

    rig.sim.remove(&instance(0));
    let exists: Vec<_> = disks.iter().map(|disk| rig.sim.get(disk).is_some()).collect();
    assert_eq!(exists, [true, true, false]);
}

#[tokio::test(start_paused = true)]
async fn a_name_that_two_machines_have_gets_no_attach_but_its_detach() {
    let (rig, twin) = (Rig::new().await, compute_id("virtualMachines/plain-0"));
    let holder = compute_id("virtualMachines/flex-0");
    for vm in [&twin, &holder] {
        rig.sim.edit(vm, |vm| vm["properties"]["osProfile"]["computerName"] = "twin".into());
    }
    let disk = rig.disk("data");
    let message = refused(rig.attach(&disk, "twin").await, Code::FailedPrecondition);
    assert!(message.contains(&twin) && message.contains(&holder), "{message}");
    assert_eq!(rig.writes().len(), 0);
    for vm in [&twin, &holder] {
        set_entries(&rig.sim, vm, json!([entry(&disk, 0)]));
        rig.detach(&disk, "twin").await.unwrap();
        assert_eq!(rig.entries(vm).len(), 0);
    }
}
