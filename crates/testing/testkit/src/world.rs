use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde_json::Value;
use sim::cluster::Cluster;
use sim::{Call, CallKind, Settings, Sim};

use crate::roles::{self, Enforced};
use crate::{ApiServer, Controller, Launch, Process};

/// A cluster on a simulated Azure: all that a controller needs around it.
pub struct World {
    pub api: ApiServer,
    pub sim: Sim,
    pub server: sim::Server,
    controller_kubeconfig: PathBuf,
    _roles: Enforced,
}

impl World {
    /// Three Nodes in the scale set `pool`, on an Azure whose writes are instant.
    pub async fn start() -> Result<Self> {
        Self::start_with(Settings::default(), &Cluster::new().scale_set("pool", 3)).await
    }

    /// Seeds the simulator with the cluster's resources and registers its Nodes.
    pub async fn start_with(settings: Settings, cluster: &Cluster) -> Result<Self> {
        let api = ApiServer::start().await?;
        let controller_kubeconfig = api.chart_kubeconfig("controller").await?;
        for node in cluster.nodes() {
            api.apply_node(node).await?;
        }
        let sim = Sim::new(settings);
        sim.seed(cluster.resources())?;
        let server = sim.serve((Ipv4Addr::LOCALHOST, 0).into()).await?;
        let world = Self { _roles: roles::enforce(&sim)?, api, sim, server, controller_kubeconfig };
        fs::write(world.ca_file(), world.server.ca_pem())?;
        world.edit_cloud_config(|_| {})?;
        Ok(world)
    }

    /// The path of `azure.json`.
    pub fn cloud_config(&self) -> PathBuf {
        self.api.folder().join("azure.json")
    }

    /// Writes `azure.json` anew: the simulator's own, with this one edit.
    pub fn edit_cloud_config(&self, edit: impl FnOnce(&mut Value)) -> Result<()> {
        let mut config = self.server.cloud_config();
        edit(&mut config);
        Ok(fs::write(self.cloud_config(), format!("{config:#}\n"))?)
    }

    /// Puts a new secret in `azure.json`. The old one and its tokens stop working.
    pub fn rotate_client_secret(&self) -> Result<()> {
        self.edit_cloud_config(|config| config["aadClientSecret"] = "rotated".into())?;
        self.sim.configure(|settings| settings.client_secret = Some("rotated".into()));
        self.sim.revoke_tokens();
        Ok(())
    }

    /// The path of the simulator's certificate authority.
    pub fn ca_file(&self) -> PathBuf {
        self.api.folder().join("azure-ca.pem")
    }

    /// The standard way to start `binary` here, to adjust before starting it. It has the chart's rights.
    pub fn launch(&self, binary: impl AsRef<Path>) -> Launch {
        let launch = Launch::new(binary, &self.api, self.cloud_config(), self.ca_file());
        Launch { kubeconfig: self.controller_kubeconfig.clone(), ..launch }
    }

    /// Starts `command`, which is `lazuli node` in some form, as if on the machine of this Node.
    pub fn spawn_node(
        &self,
        command: &mut Command,
        node: &str,
        kubeconfig: &Path,
    ) -> Result<Process> {
        command
            .env_clear()
            .env("SSL_CERT_FILE", self.ca_file())
            .env(roles::CLIENT_ID, "node")
            .env("AZURE_INSTANCE_METADATA_ENDPOINT", self.server.imds_url(node))
            .args(["--node-name", node, "--kubeconfig"])
            .arg(kubeconfig);
        let mut process =
            Process::spawn(command, &self.api.folder().join(format!("node-{node}.log")))?;
        process.show_log_on_drop(true);
        Ok(process)
    }

    /// Starts `lazuli controller` with these extra flags, and waits until it is ready.
    pub async fn start_controller(
        &self,
        binary: impl AsRef<Path>,
        flags: &[&str],
    ) -> Result<Controller> {
        self.launch(binary).flags(flags).start().await
    }

    /// The writes that Azure has been sent, accepted or not.
    pub fn writes(&self) -> Vec<Call> {
        self.sim.calls().into_iter().filter(|call| call.kind == CallKind::Write).collect()
    }
}
