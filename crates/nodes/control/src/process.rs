//! The process that runs on each machine and looks after its own Node.

use std::convert::Infallible;
use std::future::pending;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use azure::Config;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::runtime::watcher;
pub use nodes_plan::Style;
use tokio::sync::mpsc::unbounded_channel;
use tracing::{info, warn};

use runtime::process::{
    Cloud, HttpsSettings, KubeSettings, Readiness, Source, from_file, run_unelected,
};
use runtime::watch::watch;

use crate::editor::Editor;
pub use crate::maintenance::Settings as Maintenance;
use crate::reconciler::{Periods, Reconciler};
use crate::store::{NodeChange, NodeStore, VersionedHost};
use crate::{controller, maintenance, metadata};

const RETRY: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// The Node's name, if it is not the host's.
    pub name: Option<String>,
    pub origin: Origin,
    pub style: Style,
    pub maintenance: Maintenance,
    /// How often the addresses are read.
    pub period: Duration,
    pub kube: KubeSettings,
    pub https: Option<HttpsSettings>,
}

/// Who is asked about the machine.
#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    /// The instance metadata service at this URL.
    Metadata(String),
    /// Azure Resource Manager, with this `azure.json`.
    Arm(PathBuf),
}

enum Informant {
    Metadata(String),
    Arm(Cloud),
    Nobody,
}

impl Informant {
    /// Only a file that is missing or malformed stops the start. Whatever else keeps ARM away may be mended.
    async fn of(origin: Origin) -> Result<Self> {
        let path = match origin {
            Origin::Metadata(endpoint) => return Ok(Self::Metadata(endpoint)),
            Origin::Arm(path) => path,
        };
        loop {
            let error = match from_file(path.clone()).await {
                Ok(cloud) => return Ok(cloud.map_or(Self::Nobody, Self::Arm)),
                Err(error) => error,
            };
            let source = Source::File(path.clone());
            let login = source.parse_with(source.read(None).await, Config::parse_login)?.config;
            if login.use_instance_metadata {
                warn!("asking instance metadata, as useInstanceMetadata allows: {error:#}");
                return Ok(Self::Metadata(login.instance_metadata_endpoint));
            }
            warn!("cannot ask Azure Resource Manager yet: {error:#}");
            tokio::time::sleep(RETRY).await;
        }
    }
}

/// Runs until the start fails. Dropping the future stops everything.
pub async fn run(settings: Settings) -> Result<Infallible> {
    let (kube, https) = (settings.kube.clone(), settings.https.clone());
    run_unelected(kube, https, async |client, readiness| work(settings, client, readiness).await)
        .await
}

async fn work(
    settings: Settings,
    client: kube::Client,
    readiness: Readiness,
) -> Result<Infallible> {
    let Settings { name, origin, style, maintenance, period, .. } = settings;
    let name = name
        .unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into())
        .to_lowercase();
    info!(node = name, "watching the Node");

    let (sender, updates) = unbounded_channel();
    let watching = watch(
        Api::<Node>::all(client.clone()),
        watcher::Config::default().fields(&format!("metadata.name={name}")),
        |node| Some(VersionedHost::parse(node)),
        move |change| drop(sender.send(NodeChange::Nodes(change))),
    );
    let (mut store, editor) = (NodeStore::new(updates, false), Editor::new(client.clone(), None));
    let working = async {
        match Informant::of(origin).await? {
            Informant::Metadata(endpoint) => {
                let metadata = arm::Metadata::new(&endpoint)?;
                store.synced().await;
                readiness.reset(true);
                tokio::select! {
                    () = maintenance::serve(maintenance, name, client, metadata.clone()) => {}
                    () = metadata::serve(metadata, period, style, store, editor) => {}
                }
            }
            Informant::Nobody => {
                warn!("disableCloudProvider is set: nothing runs");
                readiness.reset(true);
                return pending().await;
            }
            Informant::Arm(Cloud { config, arm }) => {
                let settings = nodes_plan::Settings {
                    config,
                    initialise: Some(style),
                    lifecycle: false,
                    routes: None,
                    ranges: None,
                };
                let periods = Periods { routes: period, lifecycle: period, addresses: period };
                let reconciler = Reconciler::new(settings, periods, arm, Default::default());
                controller::serve(reconciler, store, editor, None, Some(&readiness.reset(false)))
                    .await;
            }
        }
        anyhow::Ok(())
    };
    tokio::select! {
        ended = working => ended?,
        () = watching => {}
    }
    bail!("the work on the Node stopped")
}
