//! A lab for one test, and the commands that a user would type into it.

use std::ffi::OsStr;
use std::io::Write;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Service;
use kube::Api;
use lab::{Lab, Network};
use serde_json::{Value, json};
use tempfile::TempDir;
use testkit::chart::{CHART, NAMESPACE};
use testkit::{Process, eventually_within};
use tokio::sync::{Mutex, MutexGuard};

use crate::client::Client;

/// The first start also fetches Kubernetes and the images' packages.
const START: Duration = Duration::from_secs(1800);
/// Long enough for a loaded machine. Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(420);

/// Two labs would starve each other on a small machine.
static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());

pub struct Rig {
    pub lab: Lab,
    pub kube: kube::Client,
    pub process: Process,
    pub dir: PathBuf,
    _parent: Parent,
    _turn: MutexGuard<'static, ()>,
}

/// The folder around a lab's. It outlasts the janitor, which finds in the lab's folder what to remove.
struct Parent(TempDir);

impl Parent {
    fn lab(&self) -> PathBuf {
        self.0.path().join("lab")
    }
}

impl Drop for Parent {
    fn drop(&mut self) {
        let deadline = std::time::Instant::now() + PATIENCE;
        while self.lab().exists() && std::time::Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}

pub async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let paced = async || {
        let outcome = check().await;
        if outcome.is_err() {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        outcome
    };
    eventually_within(PATIENCE, what, paced).await
}

/// Whether a test that nobody asked for by name can run. CI sets the variable that makes a skip a failure.
pub fn can_run() -> Result<bool> {
    match lab::check_needs() {
        Err(needs) if std::env::var_os("LAZULI_TESTS_NEED_ROOT").is_none() => {
            // Unlike `eprintln!`, this is not captured.
            writeln!(std::io::stderr(), "SKIPPED the lab's test: {needs}")?;
            Ok(false)
        }
        outcome => outcome.map(|()| true),
    }
}

impl Rig {
    /// Runs `test` in a lab with these flags and the pods of `examples/lab`. A failure shows the cluster.
    pub async fn run(
        flags: &[&str],
        test: impl AsyncFnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let mut rig = Self::start(flags).await?;
        let outcome = async {
            let example = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/lab");
            rig.command("kubectl", ["apply", "--filename", example]).await?;
            rig.kubectl("rollout status daemonset/hello --timeout=7m").await?;
            test(&mut rig).await
        };
        outcome.await.with_context(|| rig.lab.report())?;
        if rig.process.ensure_running().is_ok() {
            rig.process.terminate()?;
            ensure!(rig.process.wait().await?.success(), "{}", rig.process.log());
            ensure!(!rig.dir.exists(), "the lab has left its folder");
        }
        Ok(())
    }

    async fn start(flags: &[&str]) -> Result<Self> {
        let _turn = ONE_AT_A_TIME.lock().await;
        let parent = Parent(TempDir::with_prefix_in("lab ", env!("CARGO_TARGET_TMPDIR"))?);
        let dir = parent.lab();
        let mut command = testkit::cargo();
        command.args(["xtask", "lab", "--binary", env!("CARGO_BIN_EXE_lazuli"), "--dir"]);
        let mut process =
            Process::spawn(command.arg(&dir).args(flags), &parent.0.path().join("log"))?;
        process.show_log_on_drop(true);
        let is_up = async || {
            let has_ended = process.ensure_running().is_err();
            ensure!(has_ended || process.log().contains("The lab is up"), "it is not");
            Ok(())
        };
        eventually_within(START, "the lab to be up", is_up).await?;
        process.ensure_running()?;
        let lab = Lab::open(&dir)?;
        let kube = testkit::connect(&lab.kubeconfig()).await?;
        Ok(Self { lab, kube, process, dir, _parent: parent, _turn })
    }

    /// Runs a program on the lab's Internet, and returns what it printed.
    pub async fn command(
        &self,
        program: &str,
        arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Result<String> {
        let mut command = self.lab.command(Network::Internet, program);
        command.args(arguments);
        let output = tokio::task::spawn_blocking(move || testkit::output(&mut command)).await??;
        Ok(String::from_utf8(output)?)
    }

    /// `line` is split at spaces.
    pub async fn kubectl(&self, line: &str) -> Result<String> {
        self.command("kubectl", line.split(' ')).await
    }

    /// Returns once the release's pods are ready.
    pub async fn helm(&self, arguments: &[&str]) -> Result<()> {
        let common = ["--namespace", NAMESPACE, "--wait", "--timeout=7m"];
        self.command("helm", arguments.iter().chain(&common)).await.map(drop)
    }

    pub async fn upgrade(&self, values: &str) -> Result<()> {
        self.helm(&["upgrade", "lazuli", CHART, "--reuse-values", "--set", values]).await
    }

    /// Makes a ServiceAccount that may do anything, for a program from elsewhere.
    pub async fn add_administrator(&self, name: &str) -> Result<()> {
        self.kubectl(&format!("create serviceaccount {name} --namespace={NAMESPACE}")).await?;
        let binding = format!("--clusterrole=cluster-admin --serviceaccount={NAMESPACE}:{name}");
        self.kubectl(&format!("create clusterrolebinding {name} {binding}")).await.map(drop)
    }

    pub async fn apply(&self, manifest: Value) -> Result<()> {
        testkit::apply(self.kube.clone(), manifest).await.map(drop)
    }

    /// Applies a dual-stack Service for port 80 of the example's pods. Annotations lack their common prefix.
    pub async fn expose(
        &self,
        name: &str,
        annotations: &[(&str, &str)],
        spec: Value,
    ) -> Result<()> {
        let mut service = testkit::load_balancer(name, 80);
        service["spec"]["ports"][0]["targetPort"] = json!(8080);
        service["spec"]["selector"] = json!({"app": "hello"});
        service["spec"]["ipFamilyPolicy"] = json!("PreferDualStack");
        for (key, value) in spec.as_object().into_iter().flatten() {
            service["spec"][key] = value.clone();
        }
        for (key, value) in annotations {
            service["metadata"]["annotations"][format!("service.beta.kubernetes.io/azure-{key}")] =
                json!(value);
        }
        self.apply(service).await
    }

    /// Waits until the Service has an address in each of its families.
    pub async fn addresses(&self, name: &str) -> Result<Vec<IpAddr>> {
        let services = Api::<Service>::namespaced(self.kube.clone(), "default");
        eventually(&format!("the addresses of {name}"), async || {
            let service = services.get(name).await?;
            let families = service.spec.iter().flat_map(|it| it.ip_families.iter().flatten());
            let addresses = testkit::addresses(&service);
            ensure!(addresses.len() == families.count(), "it has {addresses:?}");
            addresses.iter().map(|it| Ok(it.parse()?)).collect()
        })
        .await
    }

    /// Waits until each of the Service's addresses answers a client in `network`, and returns them.
    pub async fn reach(&self, name: &str, network: Network) -> Result<Vec<IpAddr>> {
        let addresses = self.addresses(name).await?;
        for &address in &addresses {
            let client = Client::toward(address, network)?;
            let get = async || client.get(&self.lab, (address, 80)).await;
            eventually(&format!("a reply from {name}"), get).await?;
        }
        Ok(addresses)
    }

    /// Calls the simulator. A path outside `/sim/` is a resource's, and gets a login and an API version.
    pub async fn azure(&self, method: &str, path: &str, body: Option<&Value>) -> Result<Value> {
        let base = format!("https://{}", lab::addresses::RESOURCE_MANAGER);
        let mut arguments =
            ["--silent", "--show-error", "--fail", "--globoff"].map(String::from).to_vec();
        let mut url = format!("{base}{path}");
        if !path.starts_with("/sim/") {
            let form = format!(
                "grant_type=client_credentials&client_id=user&client_secret=secret&resource={base}"
            );
            let login = ["--data".to_owned(), form, format!("{base}/adfs/oauth2/token")];
            let reply = self.command("curl", arguments.iter().chain(&login)).await?;
            let token = serde_json::from_str::<Value>(&reply)?["access_token"].take();
            arguments
                .extend(["--oauth2-bearer", token.as_str().context("no token")?].map(String::from));
            url.push_str("?api-version=2023-09-01");
        }
        arguments.extend(body.into_iter().flat_map(|it| ["--json".to_owned(), it.to_string()]));
        arguments.extend(["--request".to_owned(), method.to_owned(), url]);
        let reply = self.command("curl", arguments).await?;
        Ok(if reply.is_empty() { Value::Null } else { serde_json::from_str(&reply)? })
    }

    /// Changes a resource as its owner would, and waits until packets obey.
    pub async fn edit(&self, id: &str, edit: impl Fn(&mut Value)) -> Result<()> {
        self.settle().await?;
        let mut resource = self.azure("GET", id, None).await?;
        edit(&mut resource);
        self.azure("PUT", id, Some(&resource)).await?;
        self.settle().await
    }

    /// Waits until no write is running in Azure, and the data plane has caught up.
    pub async fn settle(&self) -> Result<()> {
        eventually("Azure to be idle", async || {
            ensure!(self.azure("GET", "/sim/state", None).await?["idle"] == true, "it is busy");
            Ok(())
        })
        .await?;
        self.lab.settle().await
    }
}

/// The flag that makes an image of a program from elsewhere.
pub fn program(name: &str) -> Result<String> {
    const FOLDER: &str = "LAZULI_LAB_PROGRAMS";
    let folder = std::env::var_os(FOLDER)
        .with_context(|| format!("set {FOLDER} to a folder with {name}"))?;
    let path = Path::new(&folder).join(name);
    ensure!(path.is_file(), "{} is missing", path.display());
    Ok(format!("--program={}", std::path::absolute(path)?.display()))
}
