//! `cargo xtask demo`: the real processes, driven as a user would drive them.

mod hints;
mod summary;

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use kube::api::{Api, ListParams};
use serde_json::{Value, json};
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

    // No address waits for the machines to join its pool.
    let filled = async || {
        let resources = azure.resources().await?;
        ensure!(
            resources.iter().flat_map(summary::pool_sizes).all(|size| size == MACHINES),
            "some have not"
        );
        Ok(resources)
    };
    let resources = controller.wait_until("the machines to join the pools", filled).await?;
    println!("\nIn Azure:");
    table::print(&resources.iter().flat_map(summary::resource).collect::<Vec<_>>());
    let known: Vec<_> = resources.iter().flat_map(summary::addresses).collect();
    for address in services.iter().flat_map(addresses) {
        ensure!(known.contains(&&*address), "Azure has no frontend or public IP at {address}");
    }
    for service in &services {
        api.apply(stand_in_endpoint(service)).await?;
    }
    if once {
        return Ok(());
    }

    hints::print(lazuli, &api, &azure, controller.log_path())?;
    println!("\nThe addresses are simulated and carry no traffic. Ctrl-C stops everything.");
    loop {
        controller.ensure_running()?;
        azure.process.ensure_running()?;
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// What `lazuli sim` starts with.
const MACHINES: usize = 3;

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
        ensure!(!addresses(service).is_empty(), "{} has none", service.name_any());
    }
    Ok(services)
}

/// No Pod runs here, and `lazuli explain` follows a packet as far as its endpoints.
fn stand_in_endpoint(service: &Service) -> Value {
    let ports = service.spec.iter().flat_map(|spec| &spec.ports).flatten();
    let ports: Value = ports
        .map(|it| json!({"name": it.name, "port": it.port, "protocol": it.protocol}))
        .collect();
    let (name, namespace) = (service.name_any(), service.namespace());
    json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": name, "namespace": namespace, "labels": {"kubernetes.io/service-name": name}},
        "addressType": "IPv4",
        "ports": ports,
        "endpoints": [{"addresses": ["10.244.0.2"], "nodeName": "pool000000"}],
    })
}
