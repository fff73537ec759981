//! Nodes from their registration to their end.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{Event, Node};
use kube::Api;
use kube::api::{ListParams, Patch, PatchParams};
use serde_json::{Value, json};
use sim::cluster::{Cluster, compute_id, network_id};
use sim::{CallKind, Effect, Fault, Settings};
use testkit::nodes::{addresses, is_routed, network, pod_ranges, taints};
use testkit::{Launch, World, eventually, free_port, load_balancer};

use crate::{LAZULI, chart};

const NEW: &str = "pool000001";

/// The cluster's machines exist, and none has registered yet.
async fn world_of(cluster: &Cluster) -> Result<World> {
    let world = World::start_with(Settings::default(), &Cluster::new()).await?;
    world.sim.seed(cluster.resources())?;
    Ok(world)
}

/// The chart's own command line, with this world's file and a free port.
fn from_chart(world: &World, settings: &[&str]) -> Result<Launch> {
    let mut launch = world.launch(LAZULI);
    let arguments = chart::arguments(settings, "controller")?;
    assert_eq!(arguments[0], "controller");
    let is_local =
        |it: &String| it.starts_with("--cloud-config=") || it.starts_with("--secure-port=");
    launch.flags = arguments.into_iter().skip(1).filter(|it| !is_local(it)).collect();
    Ok(launch)
}

fn link(world: &World, name: &str) -> Result<PathBuf> {
    let link = world.api.folder().join(name);
    std::os::unix::fs::symlink(LAZULI, &link)?;
    Ok(link)
}

async fn wait_for_azure(world: &World, path: &str, text: &str, is_there: bool) -> Result<()> {
    eventually(&format!("{text} in {path}: {is_there}"), async || {
        let resource = world.sim.get(&network_id(path)).context("it does not exist")?;
        ensure!(resource.to_string().contains(text) == is_there, "it is {resource}");
        Ok(())
    })
    .await
}

/// A tainted Node gets all it needs, is stopped and started, and goes with its machine.
async fn live_and_die(
    launch: Launch,
    world: &World,
    agent: &mut Command,
    agent_rights: PathBuf,
) -> Result<()> {
    let cluster = Cluster::new().scale_set("pool", 2);
    world.edit_cloud_config(|config| {
        config["loadBalancerBackendPoolConfigurationType"] = json!("nodeIP")
    })?;
    world.api.apply_node(cluster.nodes().remove(0)).await?;
    let controller = launch
        .flags(&[
            "--leader-elect",
            "--leader-elect-renew-deadline=100s",
            "--leader-elect-lease-duration=120s",
        ])
        .start()
        .await?;
    world.api.apply_service(load_balancer("web", 80)).await?;
    world.api.wait_for_address("web").await?;
    world.api.wait_for_node("pool000000", is_routed).await?;

    world.api.apply_node(cluster.joining_nodes().remove(1)).await?;
    let agent = world.spawn_node(agent, NEW, &agent_rights)?;
    let node = world.api.wait_for_node(NEW, is_routed).await?;
    let machine = compute_id("virtualMachineScaleSets/pool/virtualMachines/1");
    assert_eq!(node["spec"]["providerID"], format!("azure://{machine}"));
    let labels = json!({
        "node.kubernetes.io/instance-type": "Standard_D4s_v5",
        "topology.kubernetes.io/region": "eastus",
        "topology.kubernetes.io/zone": "eastus-2",
    });
    assert_eq!(node["metadata"]["labels"], labels);
    assert_eq!(addresses(&node), ["Hostname pool000001", "InternalIP 10.224.10.5"]);
    assert_eq!((taints(&node), pod_ranges(&node)), (vec![], vec!["10.244.1.0/24".to_owned()]));
    let route = world.sim.get(&network_id("routeTables/routes/routes/pool000001____102441024"));
    assert_eq!(route.context("no route")?["properties"]["nextHopIpAddress"], "10.224.10.5");
    wait_for_azure(world, "loadBalancers/kubernetes", "10.224.10.5", true).await?;

    world.sim.edit(&machine, |vm| {
        vm["properties"]["instanceView"]["statuses"][1]["code"] = json!("PowerState/deallocated")
    });
    world.api.set_node_ready(NEW, "Unknown").await?;
    world
        .api
        .wait_for_node(NEW, |it| taints(it) == ["shutdown:NoSchedule", "out-of-service:NoExecute"])
        .await?;
    world.api.set_node_ready(NEW, "True").await?;
    world.api.wait_for_node(NEW, |it| taints(it).is_empty()).await?;

    world.sim.remove(&machine);
    world.api.set_node_ready(NEW, "Unknown").await?;
    for path in ["routeTables/routes", "loadBalancers/kubernetes"] {
        wait_for_azure(world, path, "10.224.10.5", false).await?;
        wait_for_azure(world, path, "10.224.10.4", true).await?;
    }
    assert!(Api::<Node>::all(world.api.client()).get_opt(NEW).await?.is_none());
    eventually("the Event", async || {
        let events = Api::<Event>::all(world.api.client());
        let found = events.list(&ListParams::default().fields("reason=DeletingNode")).await?;
        found.items.first().map(drop).context("there is none")
    })
    .await?;
    assert!(!controller.log().contains("forbidden") && !agent.log().contains("forbidden"));
    Ok(())
}

#[tokio::test]
async fn a_node_lives_and_dies_under_the_charts_rights_and_command_lines() -> Result<()> {
    let world = world_of(&Cluster::new().scale_set("pool", 2)).await?;
    let mut agent = Command::new(LAZULI);
    agent.args(chart::arguments(&["node.waitRoutes=true"], "node")?);
    agent.arg(format!("--secure-port={}", free_port()?));
    let rights = world.api.chart_kubeconfig("node").await?;
    live_and_die(from_chart(&world, &[])?, &world, &mut agent, rights).await
}

#[tokio::test]
async fn a_node_lives_and_dies_under_upstreams_rights_and_names() -> Result<()> {
    let world = world_of(&Cluster::new().scale_set("pool", 2)).await?;
    let rule = |group: &str, resources: &[&str], verbs: &[&str]| json!({"apiGroups": [group], "resources": resources, "verbs": verbs});
    let status = rule("", &["nodes/status"], &["patch"]);
    let controller_rules = json!([
        rule("coordination.k8s.io", &["leases"], &["get", "create", "update"]),
        rule("", &["services", "services/status"], &["list", "watch", "patch", "update"]),
        rule("", &["nodes"], &["*"]),
        status,
        rule("", &["events"], &["create", "patch", "update"]),
        rule("", &["secrets"], &["get", "list", "watch"]),
        rule("discovery.k8s.io", &["endpointslices"], &["get", "list", "watch"]),
    ]);
    let agent_rules =
        json!([rule("", &["nodes"], &["get", "list", "watch", "update", "patch"]), status]);
    let account = async |name: &str, rules: Value| {
        world.api.grant("kube-system", name, rules).await?;
        world.api.service_account_kubeconfig("kube-system", name).await
    };

    let mut launch = world.launch(link(&world, "cloud-controller-manager")?).flags(&[
        "--allocate-node-cidrs=true",
        "--cluster-cidr=10.244.0.0/16",
        "--configure-cloud-routes=true",
        "--route-reconciliation-period=10s",
    ]);
    launch.subcommand = None;
    launch.kubeconfig = account("cloud-controller-manager", controller_rules).await?;
    let mut agent = Command::new(link(&world, "cloud-node-manager")?);
    let rights = account("cloud-node-manager", agent_rules).await?;
    live_and_die(launch, &world, agent.arg("--v=2"), rights).await
}

#[tokio::test]
async fn no_range_is_given_twice_whatever_an_earlier_controller_left() -> Result<()> {
    let cluster = Cluster::new().scale_set("pool", 30).availability_set("set", 10).dual_stack();
    let world = world_of(&cluster).await?;
    let nodes = Api::<Node>::all(world.api.client());
    // A Node that the selector leaves out, with its range and its route.
    world.api.apply_node(json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": "aside", "labels": {"aside": "yes"}},
        "spec": {"podCIDR": "10.244.0.0/24", "podCIDRs": ["10.244.0.0/24"]},
    })).await?;
    let hop = json!({"addressPrefix": "10.244.0.0/24", "nextHopType": "VirtualAppliance", "nextHopIpAddress": "10.224.9.9"});
    world.sim.edit(&network_id("routeTables/routes"), |table| {
        table["properties"]["routes"] = json!([{"name": "aside", "properties": hop}])
    });

    let settings = ["node.enabled=false", r"controller.clusterCIDR=10.244.0.0/16\,fd00:244::/56"];
    let launch = from_chart(&world, &settings)?.flags(&["--node-filter-requirements=!aside"]);
    for batch in cluster.joining_nodes().chunks(10) {
        let mut before = Vec::new();
        for node in batch {
            before.push(world.api.apply(node.clone()).await?.metadata);
        }
        let mut controller = launch.start().await?;
        let first = before[0].name.as_deref().context("no name")?;
        let given =
            pod_ranges(&world.api.wait_for_node(first, |it| !pod_ranges(it).is_empty()).await?);
        controller.kill()?;
        // A patch of an earlier controller's arrives late, with the same range for another Node.
        let late = json!({"metadata": {"resourceVersion": before[9].resource_version}, "spec": {"podCIDR": given[0], "podCIDRs": given}});
        let last = before[9].name.as_deref().context("no name")?;
        let refusal = nodes.patch(last, &PatchParams::default(), &Patch::Merge(late)).await;
        assert!(matches!(refusal, Err(kube::Error::Api(status)) if status.code == 409));
    }

    let _controller = launch.start().await?;
    let mut ranges = BTreeSet::from(["10.244.0.0/24".to_owned()]);
    for expected in cluster.nodes() {
        let node = world
            .api
            .wait_for_node(expected["metadata"]["name"].as_str().context("no name")?, is_routed)
            .await?;
        assert_eq!(node["spec"]["providerID"], expected["spec"]["providerID"]);
        assert_eq!(addresses(&node)[1..], addresses(&expected));
        assert!(node["metadata"]["annotations"].is_null(), "{}", node["metadata"]);
        ranges.extend(pod_ranges(&node));
    }
    assert_eq!(ranges.len(), 81);
    let table = world.sim.get(&network_id("routeTables/routes")).context("no table")?;
    assert_eq!(table["properties"]["routes"].as_array().map(Vec::len), Some(81));
    assert_eq!(network(&world.api.node("aside").await?), None);
    Ok(())
}

#[tokio::test]
async fn the_node_command_keeps_addresses_through_metadata_errors_and_can_ask_arm() -> Result<()> {
    let cluster = Cluster::new().availability_set("set", 2).dual_stack();
    let world = world_of(&cluster).await?;
    let (ip, nic) =
        (network_id("publicIPAddresses/own"), network_id("networkInterfaces/set-0-nic"));
    world.sim.seed([
        json!({"id": ip, "sku": {"name": "Standard"}, "properties": {"ipAddress": "198.18.9.9"}}),
    ])?;
    let link_ip = |link: Value| {
        world.sim.edit(&nic, |nic| {
            nic["properties"]["ipConfigurations"][0]["properties"]["publicIPAddress"] = link
        })
    };
    link_ip(json!({"id": ip}));
    world.sim.configure(|settings| settings.throttle = false);
    for node in cluster.joining_nodes() {
        world.api.apply_node(node).await?;
    }
    let rights = world.api.chart_kubeconfig("node").await?;

    let mut command = Command::new(LAZULI);
    command.args([
        "node",
        "--node-status-update-frequency=200ms",
        "--wait-routes",
        "--enable-deprecated-beta-topology-labels",
    ]);
    command.args(["--instance-metadata-endpoint", &world.server.imds_url("set-0")]);
    let mut agent = world.spawn_node(&mut command, "set-0", &rights)?;
    let node = world.api.wait_for_node("set-0", |it| taints(it).is_empty()).await?;
    let all = [
        "Hostname set-0",
        "InternalIP 10.224.10.4",
        "InternalIP fd00:224::10:4",
        "ExternalIP 198.18.9.9",
    ];
    assert_eq!(addresses(&node), all);
    assert_eq!(network(&node).as_deref(), Some("True NodeInitialization"));
    assert_eq!(node["metadata"]["labels"]["failure-domain.beta.kubernetes.io/zone"], "0");
    assert!(world.sim.calls().iter().all(|call| call.kind == CallKind::Metadata));

    for (path, status, times) in [
        ("/loadbalancer", 404, 1),
        ("/loadbalancer", 400, 3),
        ("/instance", 400, 3),
        ("/loadbalancer", 500, 1),
    ] {
        world.sim.clear_calls();
        world.sim.inject(Fault::new(Effect::reply(status, "Trouble")).path(path).times(times));
        agent
            .wait_until("the errors to pass", async || {
                let calls = world.sim.calls();
                let since =
                    calls.iter().rposition(|call| call.status == status).context("none yet")?;
                ensure!(calls.len() > since + 6, "too few readings since");
                Ok(())
            })
            .await?;
    }
    let version = |node: &Value| node["metadata"]["resourceVersion"].clone();
    assert_eq!(version(&world.api.node("set-0").await?), version(&node));
    link_ip(Value::Null);
    world.api.wait_for_node("set-0", |it| addresses(it) == all[..3]).await?;

    assert_eq!(taints(&world.api.node("set-1").await?), ["uninitialized:NoSchedule"]);
    let mut command = Command::new(LAZULI);
    command
        .args(["node", "--use-instance-metadata=false", "--cloud-config"])
        .arg(world.cloud_config());
    let _agent = world.spawn_node(&mut command, "set-1", &rights)?;
    let node = world.api.wait_for_node("set-1", |it| taints(it).is_empty()).await?;
    assert_eq!(node["metadata"]["labels"]["topology.kubernetes.io/zone"], "1");
    assert!(world.sim.calls().iter().all(|call| !call.path.contains("/imds/set-1")));
    Ok(())
}

#[tokio::test]
async fn the_node_command_does_not_undo_newer_addresses_with_an_old_reading() -> Result<()> {
    let cluster = Cluster::new().availability_set("set", 1);
    let world = world_of(&cluster).await?;
    world.api.apply_node(cluster.joining_nodes().remove(0)).await?;
    let rights = world.api.chart_kubeconfig("node").await?;
    let mut command = Command::new(LAZULI);
    command.args(["node", "--enable-deprecated-beta-topology-labels"]);
    let _agent = world.spawn_node(&mut command, "set-0", &rights)?;
    // An edit's addresses go before its labels, so a copied label shows that the agent has had its say.
    let (nodes, params) = (Api::<Node>::all(world.api.client()), PatchParams::default());
    let move_to = async |zone: &str| {
        let patch = json!({"metadata": {"labels": {"topology.kubernetes.io/zone": zone}}});
        nodes.patch("set-0", &params, &Patch::Merge(patch)).await?;
        let beta = "failure-domain.beta.kubernetes.io/zone";
        world.api.wait_for_node("set-0", |it| it["metadata"]["labels"][beta] == zone).await
    };
    world.api.wait_for_node("set-0", |it| taints(it).is_empty()).await?;
    move_to("first").await?;

    let newer = json!({"status": {"addresses": [{"type": "InternalIP", "address": "10.224.7.7"}]}});
    nodes.patch_status("set-0", &params, &Patch::Merge(newer)).await?;
    assert_eq!(addresses(&move_to("second").await?), ["InternalIP 10.224.7.7"]);
    Ok(())
}

#[tokio::test]
async fn without_instance_metadata_the_node_command_frees_an_unmanaged_node() -> Result<()> {
    let cluster = Cluster::new().availability_set("set", 1);
    let world = world_of(&cluster).await?;
    world.sim.inject(Fault::new(Effect::reply(400, "Trouble")).path("/instance"));
    let mut node = cluster.joining_nodes().remove(0);
    node["metadata"]["labels"] = json!({"kubernetes.azure.com/managed": "false"});
    world.api.apply_node(node).await?;
    let rights = world.api.chart_kubeconfig("node").await?;
    let _agent = world.spawn_node(Command::new(LAZULI).arg("node"), "set-0", &rights)?;
    let node = world.api.wait_for_node("set-0", |it| taints(it).is_empty()).await?;
    assert!(node["spec"]["providerID"].is_null());
    Ok(())
}

#[tokio::test]
async fn a_windows_node_needs_no_agent_and_the_controller_no_restart_for_a_new_secret() -> Result<()>
{
    let cluster = Cluster::new().scale_set("pool", 1).scale_set("win", 1);
    let world = world_of(&cluster).await?;
    let _controller = from_chart(&world, &[])?.start().await?;
    world.rotate_client_secret()?;
    for (mut node, system) in cluster.joining_nodes().into_iter().zip(["linux", "windows"]) {
        node["metadata"]["labels"] = json!({"kubernetes.io/os": system});
        world.api.apply_node(node).await?;
    }
    let node =
        world.api.wait_for_node("win000000", |it| is_routed(it) && taints(it).is_empty()).await?;
    assert_eq!(node["spec"]["providerID"], cluster.nodes()[1]["spec"]["providerID"]);
    assert_eq!(node["metadata"]["labels"]["node.kubernetes.io/instance-type"], "Standard_D4s_v5");
    assert_eq!(addresses(&node)[1..], addresses(&cluster.nodes()[1]));
    world.api.apply_service(load_balancer("web", 80)).await?;
    wait_for_azure(&world, "loadBalancers/kubernetes", "win/virtualMachines/0", true).await?;
    // A Linux Node is left to its agent.
    assert_eq!(taints(&world.api.node("pool000000").await?), ["uninitialized:NoSchedule"]);
    Ok(())
}

#[tokio::test]
async fn told_to_ask_arm_the_node_command_outlasts_a_missing_credential() -> Result<()> {
    let cluster = Cluster::new().availability_set("set", 2);
    let world = world_of(&cluster).await?;
    let rights = world.api.chart_kubeconfig("node").await?;
    for (node, has_metadata) in cluster.joining_nodes().into_iter().zip([true, false]) {
        let name = node["metadata"]["name"].as_str().context("no name")?.to_owned();
        world.api.apply_node(node).await?;
        world.edit_cloud_config(|config| {
            config["aadClientSecret"] = json!("");
            config["useInstanceMetadata"] = json!(has_metadata);
        })?;
        let mut command = Command::new(LAZULI);
        command.args(["node", "--use-instance-metadata=false", "--cloud-config"]);
        let mut agent = world.spawn_node(command.arg(world.cloud_config()), &name, &rights)?;
        if !has_metadata {
            agent.wait_for_log("credential").await?;
            world.edit_cloud_config(|_| {})?;
        }
        world.api.wait_for_node(&name, |it| taints(it).is_empty()).await?;
    }
    Ok(())
}
