//! `lazuli disk` as a process.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;

use disks_csi::csi::controller_client::ControllerClient;
use disks_csi::csi::identity_client::IdentityClient;
use disks_csi::csi::node_client::NodeClient;
use disks_csi::csi::volume_capability::access_mode::Mode;
use disks_csi::csi::volume_capability::{AccessMode, AccessType};
use disks_csi::csi::*;
use serde_json::json;
use testkit::{World, free_port};
use tonic::Code;

use crate::LAZULI;

pub fn creating(name: &str) -> CreateVolumeRequest {
    let capability = VolumeCapability {
        access_type: Some(AccessType::Mount(Default::default())),
        access_mode: Some(AccessMode { mode: Mode::SingleNodeWriter.into() }),
    };
    CreateVolumeRequest {
        name: name.into(),
        volume_capabilities: vec![capability],
        ..Default::default()
    }
}

pub fn scrape(port: u16) -> anyhow::Result<String> {
    let (mut stream, mut reply) = (TcpStream::connect(("127.0.0.1", port))?, String::new());
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
    stream.read_to_string(&mut reply)?;
    Ok(reply)
}

#[tokio::test(flavor = "multi_thread")]
async fn with_the_charts_rights_it_attaches_a_volume_and_survives_a_kill() -> anyhow::Result<()> {
    let (world, port) = (World::start().await?, free_port()?);
    world.api.install_chart(&["disk.enabled=true"]).await?;
    let kubeconfig =
        world.api.service_account_kubeconfig("kube-system", "lazuli-disk-controller").await?;
    let flags = [
        format!("--kubeconfig={}", kubeconfig.display()),
        format!("--metrics-address=127.0.0.1:{port}"),
    ];
    let flags = [flags[0].as_str(), &flags[1]];
    let mut driver = world.start_disk_driver(Path::new(LAZULI), &flags).await?;
    let mut client = ControllerClient::new(driver.channel.clone());
    let info = IdentityClient::new(driver.channel.clone())
        .get_plugin_info(GetPluginInfoRequest {})
        .await?;
    assert_eq!(info.get_ref().name, "disk.csi.azure.com");

    let bad = CreateVolumeRequest {
        parameters: [("skuName".into(), "Gold".into())].into(),
        ..creating("bad")
    };
    let refusal = client.create_volume(bad).await.unwrap_err();
    assert!(
        refusal.code() == Code::InvalidArgument && refusal.message().contains("skuName"),
        "{refusal}"
    );
    assert!(world.writes().is_empty());

    let volume = client.create_volume(creating("pvc-1")).await?.into_inner().volume.unwrap();
    let publishing = ControllerPublishVolumeRequest {
        volume_id: volume.volume_id,
        node_id: "pool000001".into(),
        volume_capability: creating("").volume_capabilities.pop(),
        ..Default::default()
    };
    let published = client.controller_publish_volume(publishing.clone()).await?.into_inner();
    let metrics = scrape(port)?;
    for line in [
        r#"azuredisk_csi_driver_operations_total{operation="controller_create_volume",success="false"} 1"#,
        r#"azuredisk_csi_driver_operation_duration_seconds_count{operation="controller_publish_volume",success="true"} 1"#,
        r#"_labeled_count{operation="controller_create_volume",success="true",storage_account_type="StandardSSD_LRS"} 1"#,
        "arm_request_duration_seconds_count",
    ] {
        assert!(metrics.contains(line), "{line} is not in {metrics}");
    }

    driver.process.kill()?;
    let mut driver = world.start_disk_driver(Path::new(LAZULI), &flags).await?;
    let again =
        ControllerClient::new(driver.channel.clone()).controller_publish_volume(publishing).await?;
    assert_eq!((again.into_inner(), world.writes().len()), (published, 2));
    driver.process.terminate()?;
    assert!(driver.process.wait().await?.success());
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn under_upstreams_name_a_node_needs_no_configuration_and_a_secret_comes_first()
-> anyhow::Result<()> {
    let world = World::start().await?;
    let plugin = world.api.folder().join("azurediskplugin");
    std::os::unix::fs::symlink(LAZULI, &plugin)?;
    std::fs::remove_file(world.cloud_config())?;
    let refusal =
        world.start_disk_driver(&plugin, &["-allow-empty-cloud-config=false"]).await.err().unwrap();
    assert!(format!("{refusal:#}").contains("azure.json"), "{refusal:#}");

    let flags = ["-nodeid=pool000000", "-volume-attach-limit", "5", "-support-zone=false"];
    let node = world.start_disk_driver(&plugin, &flags).await?;
    let info = NodeClient::new(node.channel.clone())
        .node_get_info(NodeGetInfoRequest {})
        .await?
        .into_inner();
    assert_eq!((&*info.node_id, info.max_volumes_per_node), ("pool000000", 5));
    let refusal = ControllerClient::new(node.channel.clone())
        .create_volume(creating("pvc-1"))
        .await
        .unwrap_err();
    assert_eq!(refusal.code(), Code::Unimplemented);
    drop(node);

    world.edit_cloud_config(|config| config["resourceGroup"] = "absent".into())?;
    let secret = json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "azure-cloud-provider", "namespace": "kube-system"},
        "stringData": {"cloud-config": world.server.cloud_config().to_string()},
    });
    world.api.apply(secret).await?;
    let controller = world.start_disk_driver(&plugin, &[]).await?;
    let volume =
        ControllerClient::new(controller.channel.clone()).create_volume(creating("pvc-1")).await?;
    assert_eq!(
        volume.into_inner().volume.unwrap().volume_id,
        sim::cluster::compute_id("disks/pvc-1")
    );
    Ok(())
}

async fn node_info(world: &World, flags: &[&str]) -> anyhow::Result<(i64, String)> {
    let flags = [&["--nodeid=pool000001", "--allow-empty-cloud-config=false"], flags].concat();
    let node = world.start_disk_driver(Path::new(LAZULI), &flags).await?;
    let info = NodeClient::new(node.channel.clone()).node_get_info(NodeGetInfoRequest {}).await?;
    let NodeGetInfoResponse { max_volumes_per_node, accessible_topology, .. } = info.into_inner();
    let zone = accessible_topology.and_then(|it| it.segments.into_values().max());
    Ok((max_volumes_per_node, zone.unwrap_or_default()))
}

const MACHINE: &str = "virtualMachineScaleSets/pool/virtualMachines/1";

#[tokio::test(flavor = "multi_thread")]
async fn a_node_asks_arm_without_metadata_and_counts_the_machines_own_disks() -> anyhow::Result<()>
{
    let world = World::start().await?;
    let no_kubernetes = "--kubeconfig=/absent";
    assert_eq!(node_info(&world, &[no_kubernetes]).await?, (8, "eastus-2".into()));
    assert!(world.sim.calls().iter().all(|call| call.kind != sim::CallKind::Metadata));

    world.sim.edit(&sim::cluster::compute_id(MACHINE), |vm| {
        vm["properties"]["storageProfile"]["dataDisks"] =
            json!([{"lun": 0, "name": "etcd", "createOption": "Empty", "diskSizeGB": 16}])
    });
    let metadata = format!("--instance-metadata-endpoint={}", world.server.imds_url("pool000001"));
    let mut node = sim::cluster::Cluster::new().scale_set("pool", 3).nodes().remove(1);
    node["metadata"]["labels"] = json!({"node.kubernetes.io/instance-type": "Standard_D4s_v5"});
    world.api.apply_node(node).await?;
    for flags in [
        &[][..],
        &[no_kubernetes],
        &[&metadata],
        &["--reserved-data-disk-slot-num=1"],
        &["--get-node-info-from-labels"],
    ] {
        assert_eq!(node_info(&world, flags).await?.0, 7, "{flags:?}");
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_starts_and_knows_its_limit_whatever_else_is_broken() -> anyhow::Result<()> {
    let world = World::start().await?;
    let taken = std::net::TcpListener::bind("127.0.0.1:0")?;
    let metadata = format!("--instance-metadata-endpoint={}", world.server.imds_url("pool000001"));
    let no_credential = json!({"aadClientSecret": ""});
    for (size, limit, keys, flag) in [
        ("Standard_NC4as_T4_v3", 8, no_credential.clone(), "--v=2".to_owned()),
        ("Standard_M64s", 64, no_credential, format!("--metrics-address={}", taken.local_addr()?)),
        (
            "Standard_E8-4ds_v5",
            32,
            json!({"aadClientSecret": "", "aadClientCertPath": "/absent"}),
            "--metrics-address=nonsense".into(),
        ),
        (
            "Standard_M64s",
            64,
            json!({"resourceManagerEndpoint": "https://127.0.0.1:1"}),
            format!("--kubeconfig={}", world.ca_file().display()),
        ),
        ("Standard_M64s", 64, json!({"loadBalancerSku": "gold"}), "--v=2".into()),
    ] {
        world.sim.edit(&sim::cluster::compute_id(MACHINE), |vm| {
            vm["sku"]["name"] = json!(size);
            vm["properties"]["hardwareProfile"]["vmSize"] = json!(size);
        });
        world.edit_cloud_config(|config| {
            keys.as_object().into_iter().flatten().for_each(|(key, it)| config[key] = it.clone())
        })?;
        assert_eq!(node_info(&world, &[&metadata, &flag]).await?.0, limit, "{keys} {flag}");
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rotated_client_secret_needs_no_restart() -> anyhow::Result<()> {
    let world = World::start().await?;
    let driver = world.start_disk_driver(Path::new(LAZULI), &[]).await?;
    let mut client = ControllerClient::new(driver.channel.clone());
    client.create_volume(creating("pvc-1")).await?;
    world.rotate_client_secret()?;
    client.create_volume(creating("pvc-2")).await?;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_missed_azure_at_its_start_asks_it_later() -> anyhow::Result<()> {
    let world = World::start().await?;
    world
        .sim
        .inject(sim::Fault::new(sim::Effect::reply(400, "Trouble")).path("/metadata/endpoints"));
    let mut node = world
        .start_disk_driver(Path::new(LAZULI), &["--nodeid=pool000001", "--kubeconfig=/absent"])
        .await?;
    let mut client = NodeClient::new(node.channel.clone());
    assert_eq!(
        client.node_get_info(NodeGetInfoRequest {}).await.unwrap_err().code(),
        Code::Unavailable
    );
    world.sim.clear_faults();
    node.process
        .wait_until("an answer", async || {
            Ok(client.node_get_info(NodeGetInfoRequest {}).await.map(drop)?)
        })
        .await
}
