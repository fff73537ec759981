//! The scenarios about Nodes.

use std::collections::BTreeSet;
use std::process::Command;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use kube::api::{Api, PostParams};
use serde_json::{Value, json};
use sim::cluster::Cluster;
use testkit::nodes::{is_routed, taints};
use testkit::{ApiServer, free_port};

use super::trial::Trial;
use super::watch::{Changes, REQUESTS_AT_ONCE};

const FLAGS: &[&str] = &[
    "--controllers=*",
    "--allocate-node-cidrs=true",
    "--configure-cloud-routes=true",
    "--cluster-cidr=10.240.0.0/14",
];

/// A kubelet lists up to 50.
const IMAGES: usize = 25;

/// Creates the Nodes with a list of images, which is most of the size of a real one.
pub async fn register(api: &ApiServer, nodes: Vec<Value>) -> Result<()> {
    let image = |number| {
        let name = format!("registry.example/team/workload-{number}");
        json!({"names": [format!("{name}@sha256:{number:064x}"), format!("{name}:v1.2.3")], "sizeBytes": 50_000_000})
    };
    let (api, images): (_, Value) =
        (Api::<Node>::all(api.client()), (0..IMAGES).map(image).collect());
    let create = async |mut node: Value| {
        node["status"]["images"] = images.clone();
        api.create(&PostParams::default(), &serde_json::from_value(node)?).await?;
        Ok(())
    };
    stream::iter(nodes).map(Ok).try_for_each_concurrent(REQUESTS_AT_ONCE, create).await
}

async fn names(api: &ApiServer) -> Result<Vec<String>> {
    let nodes = Api::<Node>::all(api.client()).list(&Default::default()).await?;
    Ok(nodes.iter().map(Node::name_any).collect())
}

pub async fn beat(trial: &mut Trial<'_>, count: usize) -> Result<()> {
    trial.start_controller(&[]).await?;
    trial.start_clock().await?;
    for name in names(&trial.world.api).await?.iter().cycle().take(count) {
        trial.world.api.heartbeat(name).await?;
    }
    Ok(())
}

/// The scale set grows to `size`. From the first registration until a watch has seen the last Node initialised and routed.
pub async fn join(trial: &mut Trial<'_>, size: usize) -> Result<()> {
    let (world, grown) = (trial.world, Cluster::new().scale_set("pool", size));
    let mut nodes = grown.joining_nodes();
    trial.start_controller(FLAGS).await?;
    for old in names(&world.api).await? {
        world.api.wait_for_node(&old, is_routed).await?;
        nodes.retain(|node| node["metadata"]["name"] != old);
    }
    trial.settle().await?;
    // The route table must stay as the controller left it.
    let is_machine =
        |it: &Value| it["id"].as_str().is_some_and(|id| id.contains("/Microsoft.Compute/"));
    world.sim.seed(grown.resources().into_iter().filter(is_machine))?;
    let mut changes = Changes::follow(Api::<Node>::all(world.api.client())).await?;

    trial.start_clock().await?;
    let mut waiting: BTreeSet<_> = nodes
        .iter()
        .filter_map(|node| node["metadata"]["name"].as_str().map(String::from))
        .collect();
    let observe = async {
        while !waiting.is_empty() {
            let (node, _) = changes.next().await?;
            let seen = json!(node);
            if is_routed(&seen) && taints(&seen).is_empty() {
                waiting.remove(&node.name_any());
            }
        }
        Ok(())
    };
    tokio::try_join!(register(&world.api, nodes), observe)?;
    trial.stop_clock();
    Ok(())
}

/// From the start of `lazuli node`, with its probes served as in the chart, until the taint is gone.
pub async fn initialise_one(trial: &mut Trial<'_>) -> Result<()> {
    let (world, cluster, name) = (trial.world, Cluster::new().scale_set("pool", 1), "pool000000");
    world.sim.seed(cluster.resources())?;
    register(&world.api, cluster.joining_nodes()).await?;
    let kubeconfig = world.api.chart_kubeconfig("node").await?;
    let mut command = Command::new(trial.binary);
    command.args(["node", "--bind-address=127.0.0.1", &format!("--secure-port={}", free_port()?)]);

    trial.start_clock().await?;
    trial.adopt(world.spawn_node(&mut command, name, &kubeconfig)?);
    world.api.wait_for_node(name, |node| taints(node).is_empty()).await?;
    trial.stop_clock();
    Ok(())
}
