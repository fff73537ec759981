//! What the chart lets the pods on each Node do to Nodes.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Node;
use kube::api::{Api, Patch, PatchParams};
use kube::config::Kubeconfig;
use serde_json::{Value, json};
use sim::Settings;
use sim::cluster::Cluster;
use testkit::chart::{NAMESPACE, render_for};
use testkit::nodes::{addresses, network, taints};
use testkit::{World, eventually};

use crate::LAZULI;

const OWN: &str = "pool000000";
const OTHER: &str = "pool000001";

/// Tries a patch without making it. A patch with a status goes to that subresource.
async fn attempt(kubeconfig: &Path, node: &str, patch: &Value) -> Result<()> {
    let nodes = Api::<Node>::all(kube::Client::try_from(Kubeconfig::read_from(kubeconfig)?)?);
    let params = PatchParams::default().dry_run();
    match patch.get("status") {
        Some(_) => nodes.patch_status(node, &params, &Patch::Strategic(patch)).await?,
        None => nodes.patch(node, &params, &Patch::Strategic(patch)).await?,
    };
    Ok(())
}

async fn is_denied(kubeconfig: &Path, node: &str, patch: &Value) -> bool {
    let result = attempt(kubeconfig, node, patch).await;
    result.is_err_and(|error| error.to_string().contains("denied request"))
}

#[tokio::test]
async fn a_nodes_pods_do_their_work_on_their_own_node_and_nothing_else() -> Result<()> {
    let cluster = Cluster::new().scale_set("pool", 2);
    let world = World::start_with(Settings::default(), &Cluster::new()).await?;
    world.sim.seed(cluster.resources())?;
    let taint = |key: &str| json!({"key": key, "effect": "NoSchedule"});
    let uninitialised = taint("node.cloudprovider.kubernetes.io/uninitialized");
    let (not_ready, dedicated) = (taint("disk.csi.azure.com/agent-not-ready"), taint("dedicated"));
    for mut node in cluster.joining_nodes() {
        node["spec"]["taints"] = json!([uninitialised, not_ready, dedicated]);
        node["metadata"]["labels"] = json!({"team": "a"});
        world.api.apply_node(node).await?;
    }
    world.api.install_chart(&["disk.enabled=true"]).await?;
    let agent = world.api.pod_kubeconfig(NAMESPACE, "lazuli-node", OWN).await?;
    let disk = world.api.pod_kubeconfig(NAMESPACE, "lazuli-disk-node", OWN).await?;

    let with_taints = |taints: &[&Value]| json!({"spec": {"taints": taints}});
    let initialise = with_taints(&[&not_ready, &dedicated]);
    let untaint = with_taints(&[&uninitialised, &dedicated]);
    let readdress =
        json!({"status": {"addresses": [{"type": "InternalIP", "address": "10.9.9.9"}]}});
    let scheduled =
        json!({"status": {"conditions": [{"type": "VMEventScheduled", "status": "True"}]}});
    for (pod, patch) in
        [(&agent, &initialise), (&agent, &readdress), (&agent, &scheduled), (&disk, &untaint)]
    {
        eventually("the policy to refuse another Node", async || {
            ensure!(is_denied(pod, OTHER, patch).await, "it allows {patch}");
            Ok(())
        })
        .await?;
        attempt(pod, OWN, patch).await?;
    }
    let unbound = world.api.service_account_kubeconfig(NAMESPACE, "lazuli-node").await?;
    assert!(is_denied(&unbound, OWN, &initialise).await);

    let control_plane = json!({"labels": {"node-role.kubernetes.io/control-plane": ""}});
    let owner = json!([{"apiVersion": "v1", "kind": "Pod", "name": "gone", "uid": "1"}]);
    for patch in [
        json!({"metadata": control_plane}),
        json!({"metadata": {"labels": {"team": null}}}),
        json!({"metadata": {"annotations": {"a": "b"}}}),
        json!({"metadata": {"ownerReferences": owner}}),
        json!({"spec": {"unschedulable": true}}),
        json!({"spec": {"podCIDR": "10.1.0.0/24", "podCIDRs": ["10.1.0.0/24"]}}),
        with_taints(&[&uninitialised, &not_ready]),
        with_taints(&[&uninitialised, &not_ready, &dedicated, &taint("new")]),
    ] {
        for pod in [&agent, &disk] {
            assert!(is_denied(pod, OWN, &patch).await, "{patch}");
        }
    }
    for (pod, patch) in [
        (&agent, json!({"metadata": control_plane, "status": {}})),
        (&agent, json!({"status": {"capacity": {"cpu": "999"}}})),
        (&agent, json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}})),
        (&agent, untaint),
        (&disk, initialise),
        (&disk, json!({"spec": {"providerID": "azure:///other"}})),
        (&disk, json!({"metadata": {"labels": {"topology.kubernetes.io/zone": "a"}}})),
    ] {
        assert!(is_denied(pod, OWN, &patch).await, "{patch}");
    }

    let mut command = Command::new(LAZULI);
    command.args(["node", "--wait-routes", "--enable-deprecated-beta-topology-labels"]);
    let _agent = world.spawn_node(&mut command, OWN, &agent)?;
    let drivers = json!({"drivers": [{"name": "disk.csi.azure.com", "nodeID": OWN}]});
    let registration = json!({"apiVersion": "storage.k8s.io/v1", "kind": "CSINode", "metadata": {"name": OWN}, "spec": drivers});
    world.api.apply(registration).await?;
    let flags = [format!("--kubeconfig={}", disk.display()), format!("--nodeid={OWN}")];
    let _disk = world.start_disk_driver(Path::new(LAZULI), &[&flags[0], &flags[1]]).await?;
    let node = world.api.wait_for_node(OWN, |it| taints(it) == ["dedicated:NoSchedule"]).await?;
    assert_eq!(addresses(&node), ["Hostname pool000000", "InternalIP 10.224.10.4"]);
    assert_eq!(network(&node).as_deref(), Some("True NodeInitialization"));
    Ok(())
}

#[test]
fn only_a_cluster_whose_tokens_name_their_node_gets_the_policy() -> Result<()> {
    for (version, setting, count) in [
        ("1.29.9", "node.enabled=true", 0),
        ("1.30.0-rc.1", "node.enabled=true", 1),
        // An upgrade with --reuse-values has no such value.
        ("1.30.0", "confineNodes=null", 1),
        ("1.30.0", "confineNodes=false", 0),
    ] {
        let objects = render_for(version, &[setting])?;
        let policies = objects.iter().filter(|it| it["kind"] == "ValidatingAdmissionPolicy");
        assert_eq!(policies.count(), count, "{version} {setting}");
    }
    Ok(())
}
