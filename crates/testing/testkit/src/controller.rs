use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use http::{Request, header};
use kube::client::Body;

use crate::{ApiServer, Process, free_port, roles};

/// How to start a controller. Edit the fields for what flags cannot express.
#[derive(Clone, Debug)]
pub struct Launch {
    pub binary: PathBuf,
    /// `controller`, or none for a binary that is the controller itself.
    pub subcommand: Option<&'static str>,
    pub cloud_config: PathBuf,
    pub kubeconfig: PathBuf,
    /// The simulator's certificate authority.
    pub ca_file: PathBuf,
    pub log_folder: PathBuf,
    /// Whether it is held to Lazuli's Azure role. If not, it logs in as `azure.json` says and may do anything.
    pub has_role: bool,
    /// These follow the standard ones and override them, `--controllers` included.
    pub flags: Vec<String>,
}

impl Launch {
    pub fn new(
        binary: impl AsRef<Path>,
        api: &ApiServer,
        cloud_config: PathBuf,
        ca_file: PathBuf,
    ) -> Self {
        Self {
            binary: binary.as_ref().to_owned(),
            subcommand: Some("controller"),
            cloud_config,
            kubeconfig: api.kubeconfig().to_owned(),
            ca_file,
            log_folder: api.folder().to_owned(),
            has_role: true,
            flags: Vec::new(),
        }
    }

    #[must_use]
    pub fn flags(mut self, flags: &[&str]) -> Self {
        self.flags.extend(flags.iter().map(ToString::to_string));
        self
    }

    /// Starts the process with a command line that upstream takes too, and does not wait for it.
    pub fn spawn(&self) -> Result<Controller> {
        let port = free_port()?;
        // A second `--controllers` would add to the list, not replace it.
        let own_controllers = self.flags.iter().any(|flag| flag.starts_with("--controllers"));
        let mut command = Command::new(&self.binary);
        // The user's credentials and proxies must not reach a controller under test.
        command.env_clear().env("SSL_CERT_FILE", &self.ca_file);
        if self.has_role && self.subcommand.is_some() {
            command.env(roles::CLIENT_ID, roles::of_controller(&self.flags));
        }
        command
            .args(self.subcommand)
            .arg("--cloud-provider=azure")
            .arg(path_flag("--cloud-config", &self.cloud_config))
            .arg(path_flag("--kubeconfig", &self.kubeconfig))
            .args([
                "--cluster-name=kubernetes",
                "--leader-elect=false",
                "--v=2",
                "--bind-address=127.0.0.1",
            ])
            .arg(format!("--secure-port={port}"))
            .args((!own_controllers).then_some("--controllers=*,-cloud-node"))
            .args(["--configure-cloud-routes=false", "--allocate-node-cidrs=false"])
            .args(&self.flags);
        let mut process =
            Process::spawn(&mut command, &self.log_folder.join(format!("controller-{port}.log")))?;
        process.show_log_on_drop(true);
        Ok(Controller { process, port })
    }

    /// Starts the process and waits for `/readyz`.
    pub async fn start(&self) -> Result<Controller> {
        let mut controller = self.spawn()?;
        controller.wait_until_ready().await?;
        Ok(controller)
    }
}

fn path_flag(name: &str, path: &Path) -> String {
    format!("{name}={}", path.display())
}

/// A running controller. A test that fails shows its log.
pub struct Controller {
    process: Process,
    port: u16,
}

impl Controller {
    pub fn new(process: Process, port: u16) -> Self {
        Self { process, port }
    }

    /// Its HTTPS port on loopback.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The status and the body of a GET, sent with a bearer token or with none.
    pub async fn get(&self, path: &str, token: Option<&str>) -> Result<(u16, String)> {
        get(self.port, path, token).await
    }

    /// The value of a metric without labels, read with the API server's admin token.
    pub async fn metric(&self, api: &ApiServer, name: &str) -> Result<f64> {
        let (_, text) = self.get("/metrics", Some(api.admin_token())).await?;
        let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        Ok(value.with_context(|| format!("there is no metric {name}"))?.parse()?)
    }

    pub async fn wait_until_ready(&mut self) -> Result<()> {
        let port = self.port;
        let ready = async || {
            let (status, body) = get(port, "/readyz", None).await?;
            ensure!(status == 200, "/readyz says {status} {body}");
            Ok(())
        };
        self.process.wait_until("the controller to be ready", ready).await
    }
}

impl From<Controller> for Process {
    fn from(controller: Controller) -> Self {
        controller.process
    }
}

impl Deref for Controller {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Controller {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}

async fn get(port: u16, path: &str, token: Option<&str>) -> Result<(u16, String)> {
    let mut config = kube::Config::new(format!("https://127.0.0.1:{port}").parse()?);
    // The controller signs its own certificate, as it does for the kubelet's probes.
    config.accept_invalid_certs = true;
    config.root_cert = Some(Vec::new());
    config.default_retry = false;
    let mut request = Request::get(path);
    if let Some(token) = token {
        request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
    }
    let reply = kube::Client::try_from(config)?.send(request.body(Body::empty())?).await?;
    let status = reply.status().as_u16();
    Ok((status, String::from_utf8(reply.into_body().collect_bytes().await?.into())?))
}
