//! Scheduled events, from instance metadata through the Node to the load balancer.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::Api;
use kube::api::ListParams;
use serde_json::{Value, json};
use sim::ScheduledEvent;
use sim::cluster::network_id;
use testkit::nodes::taints;
use testkit::{Process, World, eventually, load_balancer};

use crate::{LAZULI, chart};

const NODE: &str = "pool000001";

fn schedule(world: &World, kind: &str, resources: &[&str], duration_seconds: Option<u32>) {
    let resources = resources.iter().map(ToString::to_string).collect();
    world.sim.schedule(ScheduledEvent {
        kind: kind.into(),
        resources,
        notice_seconds: 900,
        duration_seconds,
    });
}

async fn wait_for_reason(world: &World, reason: &str) -> Result<Value> {
    let shows = |node: &Value| {
        let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
        conditions.any(|it| it["type"] == "VMEventScheduled" && it["reason"] == reason)
    };
    world.api.wait_for_node(NODE, shows).await
}

async fn wait_for_down(world: &World, expected: [bool; 3]) -> Result<()> {
    eventually(&format!("members that are Down: {expected:?}"), async || {
        let pool =
            world.sim.get(&network_id("loadBalancers/kubernetes/backendAddressPools/kubernetes"));
        let members = pool.context("no pool")?["properties"]["loadBalancerBackendAddresses"].take();
        let down = members
            .as_array()
            .into_iter()
            .flatten()
            .map(|it| it["properties"]["adminState"] == "Down");
        ensure!(down.eq(expected), "{members}");
        Ok(())
    })
    .await
}

async fn wait_for_node_event(world: &World, reason: &str) -> Result<()> {
    let selector =
        ListParams::default().fields(&format!("reason={reason},involvedObject.name={NODE}"));
    eventually(reason, async || {
        let found = Api::<Event>::all(world.api.client()).list(&selector).await?;
        found.items.first().map(drop).context("there is none")
    })
    .await
}

/// The chart's agent, with its arguments and its rights.
async fn agent(world: &World, settings: &[&str], flags: &[&str]) -> Result<Process> {
    world.api.install_chart(settings).await?;
    let rights = world.api.pod_kubeconfig("kube-system", "lazuli-node", NODE).await?;
    let mut command = Command::new(LAZULI);
    command.args(chart::arguments(settings, "node")?).arg("--secure-port=0").args(flags);
    world.spawn_node(&mut command, NODE, &rights)
}

fn approvals(world: &World) -> usize {
    world
        .sim
        .calls()
        .iter()
        .filter(|it| it.method == "POST" && it.path.ends_with("/scheduledevents"))
        .count()
}

async fn set_endpoints(world: &World, nodes: &[&str]) -> Result<()> {
    let endpoint =
        |(at, node)| json!({"addresses": [format!("10.244.0.{}", at + 1)], "nodeName": node});
    let labels = json!({"kubernetes.io/service-name": "web"});
    let slice = json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
        "metadata": {"name": "web", "namespace": "default", "labels": labels},
        "endpoints": nodes.iter().enumerate().map(endpoint).collect::<Value>(),
    });
    world.api.apply(slice).await.map(drop)
}

#[tokio::test]
async fn an_event_drains_its_own_node_until_it_ends_and_nothing_more_by_default() -> Result<()> {
    let world = World::start().await?;
    let controller = world.start_controller(LAZULI, &[]).await?;
    let mut web = load_balancer("web", 80);
    web["spec"]["externalTrafficPolicy"] = json!("Local");
    set_endpoints(&world, &[NODE]).await?;
    world.api.apply_service(web).await?;
    world.api.wait_for_address("web").await?;
    wait_for_down(&world, [false; 3]).await?;
    let mut first = agent(&world, &[], &[]).await?;

    schedule(&world, "Terminate", &["pool_2"], None);
    schedule(&world, "Freeze", &["pool_1"], Some(5));
    wait_for_reason(&world, "ShortFreezeScheduled").await?;
    schedule(&world, "Reboot", &["pool_1"], None);
    assert!(taints(&wait_for_reason(&world, "RebootScheduled").await?).is_empty());
    wait_for_node_event(&world, "RebootScheduled").await?;
    wait_for_node_event(&world, "NotDrained").await?;
    wait_for_down(&world, [false; 3]).await?;
    set_endpoints(&world, &[NODE, "pool000000"]).await?;
    wait_for_down(&world, [false, true, false]).await?;
    wait_for_node_event(&world, "Drained").await?;

    // The event ends while the machine is off.
    first.kill()?;
    world.sim.end_events();
    let second = agent(&world, &[], &[]).await?;
    wait_for_reason(&world, "NoVMEventScheduled").await?;
    wait_for_down(&world, [false; 3]).await?;
    assert_eq!(approvals(&world), 0);
    assert!(
        [controller.log(), first.log(), second.log()].iter().all(|it| !it.contains("forbidden"))
    );
    Ok(())
}

#[tokio::test]
async fn no_node_is_drained_before_the_ledger_can_say_so() -> Result<()> {
    let world = World::start().await?;
    let rules = |leases: &[&str]| {
        json!([
            {"apiGroups": [""], "resources": ["*"], "verbs": ["*"]},
            {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["*"], "resourceNames": leases},
        ])
    };
    world.api.grant("kube-system", "fickle", rules(&[])).await?;
    let mut launch = world.launch(LAZULI);
    launch.kubeconfig = world.api.service_account_kubeconfig("kube-system", "fickle").await?;
    let _controller = launch.start().await?;
    world.api.apply_service(load_balancer("web", 80)).await?;
    world.api.wait_for_address("web").await?;
    wait_for_down(&world, [false; 3]).await?;

    world.api.grant("kube-system", "fickle", rules(&["aks-managed-resource-locker"])).await?;
    let _agent = agent(&world, &[], &[]).await?;
    schedule(&world, "Reboot", &["pool_1"], None);
    wait_for_node_event(&world, "NotDrained").await?;
    assert!(world.writes().iter().all(|it| !it.path.contains("/backendAddressPools/")));
    world.api.grant("kube-system", "fickle", rules(&[])).await?;
    wait_for_down(&world, [false, true, false]).await
}

#[tokio::test]
async fn if_asked_it_evicts_pods_and_then_approves_only_its_own_event() -> Result<()> {
    let world = World::start().await?;
    world.api.service_account_token("default", "default").await?;
    let pods = [
        ("web", "ReplicaSet", NODE),
        ("daemon", "DaemonSet", NODE),
        ("far", "ReplicaSet", "pool000000"),
    ];
    for (name, kind, node) in pods {
        let owner = json!({"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": name, "controller": true});
        let metadata = json!({"name": name, "namespace": "default", "ownerReferences": [owner]});
        let spec =
            json!({"nodeName": node, "containers": [{"name": "main", "image": "localhost/none"}]});
        world
            .api
            .apply(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}))
            .await?;
    }
    let settings = ["node.scheduledEvents.evictPods=true", "node.scheduledEvents.approve=true"];
    let mut agent = agent(&world, &settings, &["--approval-delay=0s"]).await?;
    schedule(&world, "Redeploy", &["pool_1"], None);
    schedule(&world, "Reboot", &["pool_1", "pool_2"], None);
    agent.wait_for_log("evicted a pod").await?;
    assert_eq!(taints(&world.api.node(NODE).await?), ["draining:NoSchedule"]);
    let pods = Api::<Pod>::namespaced(world.api.client(), "default");
    let listed = pods.list(&ListParams::default()).await?.items.into_iter().map(|it| it.metadata);
    let going = Vec::from_iter(listed.filter_map(|it| it.deletion_timestamp.and(it.name)));
    assert_eq!((going, approvals(&world)), (vec!["web".to_owned()], 0));

    // The kubelet would do this once the pod has ended.
    pods.delete("web", &kube::api::DeleteParams::default().grace_period(0)).await?;
    agent.wait_for_log("approved a scheduled event").await?;
    world.api.wait_for_node(NODE, |it| it.to_string().contains("Redeploy has started")).await?;
    assert_eq!(approvals(&world), 1);
    world.sim.end_events();
    world.api.wait_for_node(NODE, |it| taints(it).is_empty()).await.map(drop)
}

#[tokio::test]
async fn with_upstreams_rights_it_sets_the_condition_and_names_the_right_for_events() -> Result<()>
{
    let world = World::start().await?;
    let rules = json!([
        {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get", "list", "watch", "update", "patch"]},
        {"apiGroups": [""], "resources": ["nodes/status"], "verbs": ["patch"]},
    ]);
    world.api.grant("kube-system", "cloud-node-manager", rules).await?;
    let rights = world.api.service_account_kubeconfig("kube-system", "cloud-node-manager").await?;
    let mut agent = world.spawn_node(Command::new(LAZULI).arg("node"), NODE, &rights)?;
    schedule(&world, "Preempt", &["pool_1"], None);
    wait_for_reason(&world, "PreemptScheduled").await?;
    agent.wait_for_log("cannot create resource").await?;
    agent.kill()?;

    let mut command = Command::new(LAZULI);
    let _deaf =
        world.spawn_node(command.args(["node", "--scheduled-events=false"]), NODE, &rights)?;
    wait_for_reason(&world, "NoVMEventScheduled").await.map(drop)
}
