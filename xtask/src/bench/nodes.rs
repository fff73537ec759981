//! The scenarios about Nodes. Each returns the time it took and the process to weigh.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use kube::api::{Api, PostParams};
use kube::runtime::watcher::{self, Event, watcher};
use serde_json::{Value, json};
use sim::cluster::Cluster;
use testkit::nodes::{is_routed, taints};
use testkit::{Process, World, free_port};
use tokio::time::timeout;

use super::{PATIENCE, REQUESTS_AT_ONCE, settle, start};

const FLAGS: &[&str] = &[
    "--controllers=*",
    "--allocate-node-cidrs=true",
    "--configure-cloud-routes=true",
    "--cluster-cidr=10.240.0.0/14",
];

/// From the first registration until a watch has seen the last Node initialised and routed.
pub async fn join(world: &World, binary: &Path, grown: &Cluster) -> Result<(Duration, Process)> {
    let api = Api::<Node>::all(world.api.client());
    let mut nodes: Vec<Node> = serde_json::from_value(json!(grown.joining_nodes()))?;
    let controller = start(world, binary, FLAGS).await?;
    for old in api.list(&Default::default()).await? {
        world.api.wait_for_node(&old.name_any(), is_routed).await?;
        nodes.retain(|node| node.metadata.name != old.metadata.name);
    }
    settle(&world.sim).await?;
    // The route table must stay as the controller left it.
    let is_machine =
        |it: &Value| it["id"].as_str().is_some_and(|id| id.contains("/Microsoft.Compute/"));
    world.sim.seed(grown.resources().into_iter().filter(is_machine))?;
    let mut events = watcher(api.clone(), watcher::Config::default()).boxed();
    while !matches!(events.try_next().await?, Some(Event::InitDone)) {}

    world.sim.clear_calls();
    let started = Instant::now();
    let register =
        stream::iter(&nodes).map(Ok).try_for_each_concurrent(REQUESTS_AT_ONCE, async |node| {
            Ok(api.create(&PostParams::default(), node).await.map(drop)?)
        });
    let observe = async {
        let mut waiting: BTreeSet<_> = nodes.iter().map(Node::name_any).collect();
        while !waiting.is_empty() {
            if let Event::Apply(node) = events.try_next().await?.context("the watch ended")? {
                let seen = json!(node);
                if is_routed(&seen) && taints(&seen).is_empty() {
                    waiting.remove(&node.name_any());
                }
            }
        }
        anyhow::Ok(started.elapsed())
    };
    let both = timeout(PATIENCE, async { tokio::try_join!(register, observe) });
    Ok((both.await.context("Nodes are still waiting")??.1, controller.into()))
}

/// From the start of `lazuli node`, with its probes served as in the chart, until the taint is gone.
pub async fn initialise_one(world: &World, binary: &Path) -> Result<(Duration, Process)> {
    let (cluster, name) = (Cluster::new().scale_set("pool", 1), "pool000000");
    world.sim.seed(cluster.resources())?;
    world.api.apply_node(cluster.joining_nodes().remove(0)).await?;
    let kubeconfig = world.api.chart_kubeconfig("node").await?;
    let mut command = Command::new(binary);
    command.args(["node", "--bind-address=127.0.0.1", &format!("--secure-port={}", free_port()?)]);

    let started = Instant::now();
    let process = world.spawn_node(&mut command, name, &kubeconfig)?;
    world.api.wait_for_node(name, |node| taints(node).is_empty()).await?;
    Ok((started.elapsed(), process))
}
