//! `cargo xtask demo`: the real processes, driven as a user would drive them.

mod summary;

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Service;
use kube::api::{Api, ListParams};
use serde_json::Value;
use testkit::{ApiServer, Launch, Process, addresses, servers};

use crate::table;

pub async fn run(lazuli: &Path, once: bool) -> Result<()> {
    println!("Starting etcd and kube-apiserver");
    let api = ApiServer::start().await?;

    println!("Starting lazuli sim: an Azure with three machines, where each write takes 1 s");
    let mut azure = Azure::start(lazuli, &api).await?;
    kubectl(&api, "create", &azure.folder.join("nodes.json")).await?;

    println!("Starting lazuli controller");
    let mut controller =
        Launch::new(lazuli, &api, azure.folder.join("azure.json"), azure.ca_file()).spawn()?;
    controller.show_log_on_drop(false);
    controller.wait_until_ready().await?;

    println!("Applying examples/");
    kubectl(&api, "apply", &crate::root().join("examples")).await?;
    let applied = Instant::now();
    let services = controller
        .wait_until("every Service to have an address", async || served(&api).await)
        .await?;
    println!("\nAfter {:.1} s, in Kubernetes:", applied.elapsed().as_secs_f64());
    table::print(&services.iter().map(summary::service).collect::<Vec<_>>());

    let resources = azure.resources().await?;
    println!("\nIn Azure:");
    table::print(&resources.iter().flat_map(summary::resource).collect::<Vec<_>>());
    let known: Vec<_> = resources.iter().flat_map(summary::addresses).collect();
    for address in services.iter().flat_map(addresses) {
        ensure!(known.contains(&&*address), "Azure has no frontend or public IP at {address}");
    }
    if once {
        return Ok(());
    }

    println!("\nTry it from another terminal:");
    println!("  export KUBECONFIG={}", api.kubeconfig().display());
    println!("  alias kubectl={}", servers::locate("kubectl")?.display());
    println!("  kubectl create service loadbalancer hello --tcp=80");
    println!("  kubectl get services --watch");
    println!("  kubectl describe service hello");
    println!("  curl --cacert {} {}{STATE}", azure.ca_file().display(), azure.url);
    println!("  tail -f {}", controller.log_path().display());
    println!("\nThe addresses are simulated and carry no traffic. Ctrl-C stops everything.");
    loop {
        controller.ensure_running()?;
        azure.process.ensure_running()?;
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// The simulator's control route that lists all it holds.
const STATE: &str = "/sim/state";

struct Azure {
    process: Process,
    folder: PathBuf,
    url: String,
}

impl Azure {
    async fn start(lazuli: &Path, api: &ApiServer) -> Result<Self> {
        let folder = api.folder().join("azure");
        let mut command = Command::new(lazuli);
        command.args(["sim", "--listen=127.0.0.1:0", "--dir"]).arg(&folder);
        let mut process = Process::spawn(&mut command, &api.folder().join("sim.log"))?;
        process.wait_for_log("listening on").await?;
        let config: Value = serde_json::from_slice(&fs::read(folder.join("azure.json"))?)?;
        let url = config["resourceManagerEndpoint"]
            .as_str()
            .context("azure.json names no endpoint")?
            .to_owned();
        Ok(Self { process, folder, url })
    }

    fn ca_file(&self) -> PathBuf {
        self.folder.join("ca.pem")
    }

    async fn resources(&self) -> Result<Vec<Value>> {
        let authority = reqwest::Certificate::from_pem(&fs::read(self.ca_file())?)?;
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([authority]).build()?;
        let reply = client.get(format!("{}{STATE}", self.url)).send().await?.error_for_status()?;
        let mut state: Value = serde_json::from_slice(&reply.bytes().await?)?;
        Ok(serde_json::from_value(state["resources"].take())?)
    }
}

async fn kubectl(api: &ApiServer, verb: &str, manifests: &Path) -> Result<()> {
    let mut command = Command::new(servers::locate("kubectl")?);
    // With a home of its own it leaves no cache in the user's.
    command.env_clear().env("HOME", api.folder()).env("KUBECONFIG", api.kubeconfig());
    command.args([OsStr::new(verb), OsStr::new("--filename"), manifests.as_os_str()]);
    let mut process = Process::spawn(&mut command, &api.folder().join("kubectl.log"))?;
    ensure!(process.wait().await?.success(), "kubectl {verb} failed:\n{}", process.log());
    Ok(())
}

/// The LoadBalancer Services, once each has an address.
async fn served(api: &ApiServer) -> Result<Vec<Service>> {
    let balancers = ListParams::default().fields("spec.type=LoadBalancer");
    let services = Api::<Service>::all(api.client()).list(&balancers).await?.items;
    ensure!(!services.is_empty(), "there are none");
    for service in &services {
        ensure!(
            !addresses(service).is_empty(),
            "{} has none",
            kube::ResourceExt::name_any(service)
        );
    }
    Ok(services)
}
