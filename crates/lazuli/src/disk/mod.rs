//! `lazuli disk`: the process around the CSI driver.

mod cloud;
mod flags;
mod ignored;
mod link;
mod metrics;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use azure::Config;
use disks_csi::Server;
use disks_csi::node::{self, Node, Sources};
use prometheus_client::registry::Registry;
use runtime::process::{kube_client, vitals};
use tokio::time::timeout;
use tracing::warn;

pub use self::flags::{Controller as ControllerFlags, Flags};
use self::link::Link;
use crate::controller::announce;

/// How long each optional step of the start may take.
const PATIENCE: Duration = Duration::from_secs(10);

/// Only the pre-stop hook ends by itself.
pub async fn run(flags: Flags) -> Result<()> {
    let node_options = flags.node_options();
    let is_node = node_options.is_some() || flags.node.pre_stop_hook;
    let kube = async { kube_client(&flags.kube()).await.map(Some) };
    let kube = tolerate(is_node || flags.kubeconfig.is_empty(), kube).await?;
    if flags.node.pre_stop_hook {
        let name = std::env::var("KUBE_NODE_NAME").unwrap_or_default();
        ensure!(!name.is_empty(), "--pre-stop-hook needs KUBE_NODE_NAME");
        let Some(kube) = kube else { return Ok(()) };
        return Ok(node::pre_stop(kube, &name, &flags.drivername).await?);
    }
    announce(&flags.ignored, &[]);

    let (mut registry, arm_metrics, metrics) =
        (Registry::default(), arm::Metrics::default(), disks_csi::Metrics::default());
    arm_metrics.register(&mut registry);
    metrics.register(&mut registry);
    vitals::register(&mut registry);
    let loaded = cloud::load(&flags.cloud, kube.as_ref(), is_node).await;
    let loaded = tolerate(is_node, async { loaded }).await?;
    let (config, source) = loaded.map(|(config, source)| (Arc::new(config), source)).unzip();
    let link = config.clone().zip(source).map(|(config, source)| Link {
        credentials: source.credentials(kube.clone(), Config::parse_login),
        options: flags.controller_options(),
        kube: kube.clone(),
        config,
        metrics: arm_metrics,
        arm: Arc::default(),
        controller: Arc::default(),
    });
    if let Some(link) = &link {
        tolerate(is_node, async { link.connect().await.map(Some) }).await?;
    }
    let late_controller = link.as_ref().map(|it| it.controller.clone()).unwrap_or_default();
    let (controller, disk_limit) =
        (late_controller.get().cloned(), link.as_ref().map(Link::disk_limit));
    if let Some(link) = link.filter(|it| it.config.credential.is_some()) {
        tokio::spawn(link.keep_trying());
    }

    let node = match node_options {
        Some(options) => {
            if let Some(kube) = kube.clone().filter(|_| flags.node.remove_not_ready_taint) {
                tokio::spawn(node::remove_startup_taint(
                    kube,
                    options.driver_name.clone(),
                    options.node_name.clone(),
                ));
            }
            let sources = Sources {
                metadata: tolerate(true, async { metadata(&flags, config.as_deref()) }).await?,
                kubernetes: kube,
                controller: late_controller,
                disk_limit,
            };
            Some(Node::new(options, sources))
        }
        None => None,
    };
    let server = Server { driver_name: flags.drivername.clone(), controller, node, metrics };
    tokio::select! {
        biased;
        ended = metrics::serve(&flags.metrics_address, registry, is_node) => ended,
        Err(error) = server.serve(&flags.endpoint) => Err(error).with_context(|| format!("--endpoint {}", flags.endpoint)),
    }
}

/// A node mounts disks without Azure or Kubernetes, so neither may stop it or keep it waiting.
async fn tolerate<T>(
    is_optional: bool,
    step: impl Future<Output = Result<Option<T>>>,
) -> Result<Option<T>> {
    if !is_optional {
        return step.await;
    }
    let result = timeout(PATIENCE, step).await.unwrap_or_else(|late| Err(late.into()));
    Ok(result.inspect_err(|error| warn!("going on without this: {error:#}")).unwrap_or_default())
}

fn metadata(flags: &Flags, config: Option<&Config>) -> Result<Option<arm::Metadata>> {
    let endpoint = match (flags.node.instance_metadata_endpoint.as_str(), config) {
        ("", Some(config)) if !config.use_instance_metadata => return Ok(None),
        ("", Some(config)) => config.instance_metadata_endpoint.clone(),
        ("", None) => azure::config::instance_metadata_endpoint(&|name| std::env::var(name).ok()),
        (endpoint, _) => endpoint.to_owned(),
    };
    Ok(Some(arm::Metadata::new(&endpoint)?))
}
