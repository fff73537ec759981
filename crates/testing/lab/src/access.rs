//! The way into a running lab.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::addresses::{RESOURCE_MANAGER, metadata_url};
use crate::cloud::Settled;
use crate::folder::{Folder, Record};
use crate::guest::{PID_FILE, under};
use crate::launch::Stored;

/// Where a client stands. From either place it reaches the API server and the simulator.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Network {
    /// Outside Azure. Only public frontends can be reached
    Internet,
    /// In the cluster's virtual network, on a machine that is no Node
    Vnet,
}

impl Network {
    pub(crate) const BOTH: [Self; 2] = [Self::Internet, Self::Vnet];

    /// The name of its network namespace, and of the link to that.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Internet => "internet",
            Self::Vnet => "vnet",
        }
    }

    /// A client may send from any address of these ranges. Without a choice it has the one that is written here.
    pub fn ranges(self) -> &'static [&'static str] {
        match self {
            Self::Internet => &["203.0.113.7/24", "198.51.100.7/24", "2001:db8:1::7/48"],
            Self::Vnet => &["10.239.0.7/24", "fd00:224:0:ff::7/64"],
        }
    }
}

/// The ID, on the host, of the process that made the cloud's namespaces.
#[derive(Serialize, Deserialize)]
pub(crate) struct CloudProcess(pub u32);

impl Record for CloudProcess {
    const FILE: &str = "pid";
}

#[derive(Clone)]
pub struct Lab {
    folder: Folder,
    /// The cloud's folder in `/proc`.
    process: PathBuf,
    environment: Vec<(&'static str, PathBuf)>,
}

impl Lab {
    /// Fails unless a lab runs in `path`, and its control plane is up.
    pub fn open(path: &Path) -> Result<Self> {
        let absent = || format!("no lab is up in {}, or it is still starting", path.display());
        let folder = Folder::at(path.canonicalize().with_context(absent)?);
        // The ID of a lab that has ended may be another process's by now.
        let is_up = folder.is_taken().with_context(absent)? && folder.inner_kubeconfig().exists();
        ensure!(is_up, absent());
        let process = format!("/proc/{}", folder.load::<CloudProcess>()?.0).into();
        Ok(Self { environment: environment(&folder)?, folder, process })
    }

    /// The kubeconfig that works on the host.
    pub fn kubeconfig(&self) -> PathBuf {
        self.folder.kubeconfig()
    }

    /// The `azure.json` that works in the lab's networks.
    pub fn cloud_config(&self) -> PathBuf {
        self.folder.cloud_config()
    }

    /// `program` as a client in one of the lab's networks. It sees the host's files, and ends with the lab.
    pub fn command(&self, network: Network, program: impl AsRef<OsStr>) -> Command {
        let flag = |name: &str, path: &Path| format!("--{name}={}", path.display());
        let mut command = Command::new("nsenter");
        command.arg(flag("net", &self.namespace(network)));
        command.arg(flag("mount", &self.process.join("ns/mnt")));
        command.arg(flag("pid", &self.process.join("ns/pid_for_children")));
        // Entering a mount namespace moves a process to its root.
        let here = std::env::current_dir().unwrap_or_else(|_| "/".into());
        command.args(["--", "env", "--chdir"]).arg(here).arg("--").arg(program);
        for name in ["ALL_PROXY", "HTTP_PROXY", "HTTPS_PROXY", "SSL_CERT_DIR"] {
            command.env_remove(name).env_remove(name.to_lowercase());
        }
        command.envs(self.environment.iter().cloned());
        command
    }

    /// `program` as root on a machine that runs.
    pub fn command_on(&self, machine: &str, program: impl AsRef<OsStr>) -> Result<Command> {
        // A machine's `dev` is mounted only in the cloud's namespace.
        let file = self.folder.machines().join(machine).join(PID_FILE);
        let first_process = fs::read_to_string(under(&self.process.join("root"), file));
        let first_process = first_process.ok().with_context(|| {
            format!("no machine {machine} runs; `kubectl get nodes` lists them")
        })?;
        let mut command = self.command(Network::Internet, "nsenter");
        command.args(["--all", "--target", &first_process, "--", "env", "--ignore-environment"]);
        command.arg(format!("PATH={}", crate::PATH)).arg(program);
        Ok(command)
    }

    /// Runs `work` on a thread in one of the lab's networks. Sockets that it opens stay in that network.
    pub fn within<T: Send>(
        &self,
        network: Network,
        work: impl FnOnce() -> Result<T> + Send,
    ) -> Result<T> {
        let namespace = File::open(self.namespace(network)).context("the lab has ended")?;
        let enter_and_work = || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
            work()
        };
        let outcome = std::thread::scope(|scope| scope.spawn(enter_and_work).join());
        outcome.map_err(|_| anyhow!("a thread in the lab panicked"))?
    }

    /// Waits until packets go as the simulator's present state says, and every health probe has caught up.
    pub async fn settle(&self) -> Result<()> {
        let now = SystemTime::now();
        testkit::eventually("the data plane to settle", async || {
            ensure!(self.folder.load::<Settled>()?.0 > now, "it has not");
            Ok(())
        })
        .await
    }

    /// The state of the cluster and the ends of its logs, for a failure's message.
    pub fn report(&self) -> String {
        let questions = [
            "get nodes,pods,services --all-namespaces --output=wide",
            "events --all-namespaces --types=Warning",
            "logs --namespace=kube-system --selector=app.kubernetes.io/name=lazuli --prefix --tail=20",
        ];
        let ask = |question: &str| {
            let mut kubectl = self.command(Network::Internet, "kubectl");
            match testkit::output(kubectl.args(question.split(' ')).arg("--request-timeout=20s")) {
                Ok(answer) => String::from_utf8_lossy(&answer).into_owned(),
                Err(error) => format!("{error:#}\n"),
            }
        };
        let log = fs::read_to_string(self.folder.log("cloud")).unwrap_or_default();
        format!("The cluster:\n{}\nThe cloud:\n{log}", questions.map(ask).join("\n"))
    }

    fn namespace(&self, network: Network) -> PathBuf {
        self.process.join("root/run/netns").join(network.name())
    }
}

/// Points Kubernetes' clients, Azure's SDKs, curl and `lazuli` at the lab.
fn environment(folder: &Folder) -> Result<Vec<(&'static str, PathBuf)>> {
    let config: Value = serde_json::from_slice(&fs::read(folder.cloud_config())?)?;
    let key = |name: &str| config[name].as_str().unwrap_or_default().into();
    let own_path = std::env::var_os("PATH").unwrap_or_default();
    let search = [folder.programs(), folder.load::<Stored>()?.kubernetes].into_iter();
    let search = search.chain(std::env::split_paths(&own_path));
    Ok(vec![
        ("PATH", std::env::join_paths(search.chain(std::env::split_paths(crate::PATH)))?.into()),
        ("KUBECONFIG", folder.inner_kubeconfig()),
        ("KUBECACHEDIR", folder.path().join("cache")),
        ("HELM_CACHE_HOME", folder.path().join("cache")),
        ("SSL_CERT_FILE", folder.azure_ca()),
        ("CURL_CA_BUNDLE", folder.azure_ca()),
        ("LAZULI_SIM_URL", format!("https://{RESOURCE_MANAGER}").into()),
        ("AZURE_CREDENTIAL_FILE", folder.cloud_config()),
        ("AZURE_INSTANCE_METADATA_ENDPOINT", metadata_url("none").into()),
        ("AZURE_TENANT_ID", key("tenantId")),
        ("AZURE_CLIENT_ID", key("aadClientId")),
        ("AZURE_CLIENT_SECRET", key("aadClientSecret")),
        ("AZURE_SUBSCRIPTION_ID", key("subscriptionId")),
    ])
}
