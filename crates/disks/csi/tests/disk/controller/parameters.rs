use lazuli_disks_csi::csi::CreateVolumeRequest;
use serde_json::{Value, json};
use sim::CallKind;
use sim::cluster::compute_id;
use tonic::Code;

use super::rig::*;

#[tokio::test(start_paused = true)]
async fn a_bad_parameter_is_named_and_nothing_is_sent() {
    let rig = Rig::new().await;
    let many_tags = (0..50).map(|key| format!("{key}=x")).collect::<Vec<_>>().join(",");
    let access = compute_id("diskAccesses/a");
    // The first key of each is the one to name.
    let volumes: &[&[(&str, &str)]] = &[
        &[("skuNmae", "Premium_LRS")],
        &[("SKUNAME", "premium_lrs")],
        &[("storageAccountType", "Premium_LRS"), ("skuName", "Standard_LRS")],
        &[("FSTYPE", "xfs"), ("fsType", "ext4")],
        &[("fsType", "vfat")],
        &[("cachingMode", "readonly")],
        &[("cachingMode", "ReadOnly"), ("skuName", "PremiumV2_LRS")],
        &[("location", "east/us")],
        &[("resourceGroup", "../other")],
        &[("subscriptionID", "another")],
        &[("tags", "novalue")],
        &[("tags", "a/b=c")],
        &[("tags", &many_tags)],
        &[("DiskIOPSReadWrite", "3000")],
        &[("DiskIOPSReadWrite", "many"), ("skuName", "UltraSSD_LRS")],
        &[("DiskMBpsReadWrite", "-1"), ("skuName", "UltraSSD_LRS")],
        &[("LogicalSectorSize", "512")],
        &[("LogicalSectorSize", "513"), ("skuName", "PremiumV2_LRS")],
        &[("diskEncryptionSetID", "my-set")],
        &[("diskEncryptionType", "EncryptionAtRestWithCustomerKey")],
        &[("maxShares", "0")],
        &[("networkAccessPolicy", "Open")],
        &[("diskAccessID", ""), ("networkAccessPolicy", "AllowPrivate")],
        &[("diskAccessID", &access), ("networkAccessPolicy", "AllowAll")],
        &[("publicNetworkAccess", "true")],
        &[("enablePerformancePlus", "yes")],
        &[("perfProfile", "fast")],
        &[("perfProfile", "advanced")],
        &[("device-setting/../../x", "1")],
        &[("attachDiskInitialDelay", "1s")],
    ];
    for parameters in volumes {
        let in_class = creating("data", 1, parameters);
        let mutable = CreateVolumeRequest {
            mutable_parameters: pairs(parameters),
            ..creating("data", 1, &[])
        };
        for request in [in_class, mutable] {
            let message = refused(rig.create(request).await, Code::InvalidArgument);
            assert!(message.starts_with(&format!("parameter {}:", parameters[0].0)), "{message}");
        }
    }
    for bad in [
        ("skuName", "Premium_LRS"),
        ("instantAccessDurationMinutes", "59"),
        ("dataAccessAuthMode", "Key"),
        ("tags", "="),
    ] {
        let message =
            refused(rig.snapshot("snap", &disk_id("data"), &[bad]).await, Code::InvalidArgument);
        assert!(message.starts_with(&format!("parameter {}:", bad.0)), "{message}");
    }
    assert!(rig.sim.calls().iter().all(|call| call.kind == CallKind::Login));
}

#[tokio::test(start_paused = true)]
async fn a_disk_access_without_a_policy_opens_nothing() {
    let (rig, access) = (Rig::new().await, compute_id("diskAccesses/a"));
    let class = [("diskAccessID", access.as_str()), ("LogicalSectorSize", "0")];
    let disk = rig.get(&rig.create(creating("pvc-1", 1, &class)).await.unwrap().volume_id);
    assert_eq!(disk["properties"]["networkAccessPolicy"], "DenyAll");
    assert!(disk["properties"]["diskAccessId"].is_null());
}

#[tokio::test(start_paused = true)]
async fn every_parameter_reaches_the_disk() {
    let rig = Rig::new().await;
    let (set, access) = (compute_id("diskEncryptionSets/s"), compute_id("diskAccesses/a"));
    let elsewhere = "/subscriptions/two/resourceGroups/data/providers/Microsoft.Compute/disks";
    rig.disk_with(&format!("{elsewhere}/makes-the-group"), |_| {});
    let class = [
        ("storageAccountType", "Standard_LRS"),
        ("location", "West US"),
        ("subscriptionID", "two"),
        ("resourceGroup", "data"),
        ("diskName", "${pvc.metadata.namespace}-${pvc.metadata.name}"),
        ("tags", " a = b=c ; pv=${pv.metadata.name},x"),
        ("tagValueDelimiter", ";"),
        ("diskiopsreadwrite", "3000"),
        ("DiskMBpsReadWrite", "200"),
        ("LogicalSectorSize", "512"),
        ("diskEncryptionSetID", &set),
        ("diskEncryptionType", "EncryptionAtRestWithPlatformAndCustomerKeys"),
        ("maxShares", "3"),
        ("networkAccessPolicy", "AllowPrivate"),
        ("diskAccessID", &access),
        ("publicNetworkAccess", "Enabled"),
        ("enableBursting", "True"),
        ("writeAcceleratorEnabled", "true"),
        ("enablePerformancePlus", "true"),
        ("fsType", "XFS"),
        ("perfProfile", "Advanced"),
        ("device-setting/queue/nr_requests", "64"),
        ("attachDiskInitialDelay", "0"),
        ("userAgent", "x"),
        ("kind", "managed"),
        ("zoned", "true"),
        ("enableAsyncAttach", "false"),
        ("csi.storage.k8s.io/pvc/name", "claim"),
        ("csi.storage.k8s.io/pvc/namespace", "shop"),
        ("csi.storage.k8s.io/pv/name", "pvc-1"),
    ];
    let mutable = pairs(&[("skuName", "PremiumV2_LRS"), ("DiskIOPSReadWrite", "4000")]);
    let volume = rig
        .create(CreateVolumeRequest {
            mutable_parameters: mutable.clone(),
            ..creating("pvc-1", 1, &class)
        })
        .await
        .unwrap();
    assert_eq!(
        (volume.volume_id, volume.capacity_bytes),
        (format!("{elsewhere}/shop-claim"), 513 * GIB)
    );
    let body = json!({
        "location": "westus",
        "sku": {"name": "PremiumV2_LRS"},
        "tags": {
            "a": "b=c",
            "pv": "pvc-1,x",
            "k8s-azure-created-by": "kubernetes-azure-dd",
            "kubernetes.io-created-for-pv-name": "pvc-1",
            "kubernetes.io-created-for-pvc-name": "claim",
            "kubernetes.io-created-for-pvc-namespace": "shop",
            "writeacceleratorenabled": "true",
        },
        "properties": {
            "creationData": {"createOption": "Empty", "logicalSectorSize": 512, "performancePlus": true},
            "diskSizeGB": 513,
            "diskIOPSReadWrite": 4000,
            "diskMBpsReadWrite": 200,
            "encryption": {"diskEncryptionSetId": set, "type": "EncryptionAtRestWithPlatformAndCustomerKeys"},
            "maxShares": 3,
            "networkAccessPolicy": "AllowPrivate",
            "diskAccessId": access,
            "publicNetworkAccess": "Enabled",
            "burstingEnabled": true,
        },
    });
    assert_eq!(rig.writes(), [body]);
    let mut context = pairs(&class);
    context.retain(|key, _| key != "storageAccountType" && key != "diskiopsreadwrite");
    context.extend(mutable.into_iter().chain(pairs(&[
        ("kind", "Managed"),
        ("cachingmode", "None"),
        ("requestedsizegib", "513"),
    ])));
    assert_eq!(volume.volume_context, context);
}

#[tokio::test(start_paused = true)]
async fn the_defaults_are_upstreams() {
    let rig = Rig::new().await;
    rig.create(CreateVolumeRequest { capacity_range: None, ..creating("plain", 0, &[]) })
        .await
        .unwrap();
    let body = json!({"location": "eastus", "sku": {"name": "StandardSSD_LRS"}, "tags": {"k8s-azure-created-by": "kubernetes-azure-dd"}, "properties": {
        "creationData": {"createOption": "Empty"}, "diskSizeGB": 1, "networkAccessPolicy": "DenyAll", "publicNetworkAccess": "Disabled",
    }});
    assert_eq!(rig.writes(), [body]);
    for (gib, mbps, speed) in
        [(10, "", [500, 100]), (30_000, "", [30_000, 118]), (2000, "300", [500, 300])]
    {
        let class = [("skuName", "UltraSSD_LRS"), ("DiskMBpsReadWrite", mbps)];
        let disk =
            rig.get(&rig.create(creating(&gib.to_string(), gib, &class)).await.unwrap().volume_id);
        assert_eq!(
            ["diskIOPSReadWrite", "diskMBpsReadWrite"].map(|key| disk["properties"][key].clone()),
            speed.map(Value::from)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn what_no_node_could_stage_is_not_created() {
    use lazuli_disks_csi::csi::volume_capability::{AccessType, MountVolume};

    let rig = Rig::new().await;
    let tuned = creating("data", 1, &[("perfProfile", "advanced"), ("device-setting/delete", "1")]);
    assert!(
        refused(rig.create(tuned).await, Code::InvalidArgument).contains("device-setting/delete")
    );
    let mut zfs = creating("data", 1, &[]);
    zfs.volume_capabilities[0].access_type =
        Some(AccessType::Mount(MountVolume { fs_type: "zfs".into(), ..Default::default() }));
    assert!(refused(rig.create(zfs).await, Code::InvalidArgument).contains("fsType"));
    assert_eq!(rig.count("disks"), 0);
}
