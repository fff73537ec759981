//! Bringing a lab up, from outside its namespaces.

use std::collections::BTreeSet;
use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Error, Result, anyhow, ensure};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{Api, ListParams};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use testkit::{Process, eventually_within, servers};
use tokio::net::{TcpListener, TcpSocket};
use tokio::task::JoinSet;

use crate::access::CloudProcess;
use crate::addresses::API_SERVER;
use crate::cgroups::Cgroups;
use crate::folder::{Folder, Record, link_or_copy, write_whole};
use crate::janitor::Janitor;
use crate::{Lab, Network, chart};

/// Long enough for a loaded machine with two cores.
const PATIENCE: Duration = Duration::from_secs(600);

#[derive(Clone, Serialize, Deserialize)]
pub struct Settings {
    pub nodes: usize,
    pub dual_stack: bool,
    /// Keys that replace or add to those of the simulator's `azure.json`.
    pub cloud_config: Map<String, Value>,
}

impl Settings {
    /// A range for each of the cluster's families, as a flag takes them.
    pub(crate) fn ranges(&self, pair: [&str; 2]) -> String {
        pair[..1 + usize::from(self.dual_stack)].join(",")
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Stored {
    pub settings: Settings,
    /// The folder of Kubernetes' programs.
    pub kubernetes: PathBuf,
}

impl Record for Stored {
    const FILE: &str = "settings.json";
}

/// A lab's folder, before anything runs. Dropping this removes it.
pub struct Launch {
    folder: Folder,
    janitor: Janitor,
}

/// Dropping this ends the lab, and returns once all that it made is gone.
pub struct Running {
    pub lab: Lab,
    settings: Settings,
    folder: Folder,
    // Dropped in this order: the janitor waits for the cloud's processes to end.
    _relay: JoinSet<Result<()>>,
    cloud: Process,
    _janitor: Janitor,
}

impl Launch {
    /// Claims the folder at `path`. Commands in the lab will find `lazuli` on their path.
    pub fn new(path: &Path, lazuli: &Path) -> Result<Self> {
        let (folder, lock) = Folder::claim(path)?;
        link_or_copy(&std::env::current_exe()?, &folder.own_program())?;
        let janitor = Janitor::spawn(&folder, lock)?;
        link_or_copy(lazuli, &folder.programs().join("lazuli"))?;
        std::os::unix::fs::symlink("lazuli", folder.programs().join(crate::CREDENTIAL_PROVIDER))?;
        Ok(Self { folder, janitor })
    }

    /// The folder whose archives every machine loads. It must have the [`crate::TOOLBOX`] and the chart's images.
    pub fn images(&self) -> PathBuf {
        self.folder.images()
    }

    pub fn add_image(&self, archive: &Path) -> Result<()> {
        let number = fs::read_dir(self.images())?.count();
        link_or_copy(archive, &self.images().join(format!("extra-{number}.tar")))
    }

    /// Returns once the control plane and the simulator are up. The machines are still starting.
    pub async fn start(self, settings: Settings) -> Result<Running> {
        let Self { folder, janitor } = self;
        let kubernetes = servers::locate("kubelet")?.with_file_name("").canonicalize()?;
        folder.store(&Stored { settings: settings.clone(), kubernetes: kubernetes.clone() })?;
        // A process ID alone may be another lab's in another PID namespace.
        let time = std::time::UNIX_EPOCH.elapsed()?.as_nanos();
        let cgroups =
            Cgroups::nearest()?.child(&format!("lazuli-lab-{}-{time:x}", std::process::id()));
        folder.store(&cgroups)?;
        cgroups.create()?;
        cgroups.delegate()?;

        let mut command = Command::new("unshare");
        command.args(["--net", "--mount-proc", "--pid", "--fork", "--kill-child", "--"]);
        command.args(folder.role("cloud")).env_clear().env("PATH", crate::PATH);
        command.env(servers::OVERRIDE, kubernetes).env("TMPDIR", folder.path());
        let mut cloud = Process::spawn(&mut command, &folder.log("cloud"))?;
        folder.store(&CloudProcess(cloud.id()))?;
        let lab = cloud.wait_until("the control plane", async || Lab::open(folder.path())).await?;

        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let kubeconfig = fs::read_to_string(folder.inner_kubeconfig())?
            .replace(&API_SERVER.to_string(), &listener.local_addr()?.to_string());
        write_whole(&folder.kubeconfig(), kubeconfig.as_bytes())?;
        let mut relays = JoinSet::new();
        relays.spawn(relay(listener, lab.clone(), API_SERVER));
        Ok(Running { lab, settings, folder, _relay: relays, cloud, _janitor: janitor })
    }
}

impl Running {
    /// Installs the chart, and waits for its pods. Each setting is an argument of `helm --set`.
    pub async fn install_chart(&mut self, settings: &[String]) -> Result<()> {
        let values = self.folder.path().join("values.json");
        write_whole(&values, format!("{:#}\n", chart::values(&self.settings)).as_bytes())?;
        let mut helm = self.lab.command(Network::Internet, "helm");
        helm.args(["install", "lazuli", testkit::chart::CHART, "--wait"]);
        helm.args(["--namespace", testkit::chart::NAMESPACE, "--values"]).arg(values);
        helm.arg(format!("--timeout={}s", PATIENCE.as_secs()));
        helm.args(settings.iter().flat_map(|setting| ["--set", setting]));
        let pods = Api::<Pod>::all(testkit::connect(&self.lab.kubeconfig()).await?);
        self.watch(async {
            tokio::select! {
                ended = tokio::task::spawn_blocking(move || testkit::output(&mut helm)) => ended?.map(drop),
                error = missing_images(pods) => Err(error),
            }
        })
        .await
    }

    /// Waits until every Node is initialised, ready and routed.
    pub async fn wait_for_nodes(&mut self) -> Result<()> {
        let nodes = Api::<Node>::all(testkit::connect(&self.lab.kubeconfig()).await?);
        let wanted = self.settings.nodes;
        self.watch(eventually_within(PATIENCE, "the Nodes to take pods", async || {
            let ready = nodes.list(&ListParams::default()).await?.into_iter().filter(takes_pods);
            ensure!(ready.count() >= wanted, "some do not");
            Ok(())
        }))
        .await
    }

    /// Returns when the cloud has stopped by itself, with the end of its log.
    pub async fn failure(&mut self) -> Error {
        loop {
            if let Err(error) = self.cloud.ensure_running() {
                return error;
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }

    async fn watch<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = tokio::select! {
            outcome = work => outcome,
            error = self.failure() => return Err(error),
        };
        self.cloud.ensure_running()?;
        outcome.inspect_err(|_| eprintln!("{}", self.lab.report()))
    }
}

/// Returns once a pod waits for an image. With no route out, that never comes.
async fn missing_images(pods: Api<Pod>) -> Error {
    loop {
        let all = pods.list(&ListParams::default()).await.into_iter().flatten();
        let containers = all.filter_map(|pod| pod.status?.container_statuses).flatten();
        let missing = containers.filter_map(|it| {
            (it.state?.waiting?.reason? == "ImagePullBackOff").then_some(it.image)
        });
        let missing = Vec::from_iter(BTreeSet::from_iter(missing)).join(", ");
        if !missing.is_empty() {
            return anyhow!(
                "the lab pulls no image, and lacks {missing}: see --program and --image"
            );
        }
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
}

fn takes_pods(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|it| it.conditions.iter().flatten());
    conditions.any(|it| it.type_ == "NetworkUnavailable" && it.status == "False")
        && node.spec.iter().all(|it| it.taints.as_ref().is_none_or(Vec::is_empty))
}

/// Carries connections from the host into the lab. Nothing can come the other way.
async fn relay(listener: TcpListener, lab: Lab, to: SocketAddr) -> Result<()> {
    let mut connections = JoinSet::new();
    loop {
        let (mut outer, _) = listener.accept().await?;
        while connections.try_join_next().is_some() {}
        let socket = lab.within(Network::Internet, || Ok(TcpSocket::new_v4()?))?;
        connections.spawn(async move {
            let mut inner = socket.connect(to).await?;
            inner.set_nodelay(true).and(outer.set_nodelay(true))?;
            tokio::io::copy_bidirectional(&mut outer, &mut inner).await
        });
    }
}
