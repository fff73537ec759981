//! The scenarios about Services.

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use kube::api::{Api, PostParams};
use serde_json::{Value, json};
use sim::cluster::network_id;
use testkit::{ApiServer, addresses, load_balancer};
use tokio::time::{sleep, sleep_until, timeout};

use super::trial::Trial;
use super::watch::{Changes, REQUESTS_AT_ONCE};

const ANNOTATION: &str = "service.beta.kubernetes.io/azure-";
const AFTER_START: Duration = Duration::from_secs(2);
pub const RIVALS_SHARE: f64 = 2.0 / 3.0;

/// A change to several public Services.
struct Batch {
    names: Vec<String>,
    /// Makes the manifest of a new Service from its name.
    manifest: fn(&str) -> Value,
    deletes: bool,
    /// The time between two requests.
    spacing: Duration,
}

struct Times {
    whole: Duration,
    longest_wait: Duration,
}

impl Batch {
    fn of(prefix: &str, count: usize) -> Self {
        let names = (0..count).map(|number| format!("{prefix}-{number}")).collect();
        Self {
            names,
            manifest: |name| load_balancer(name, 80),
            deletes: false,
            spacing: Duration::ZERO,
        }
    }

    /// Returns once a watch has seen every Service get its address, or go.
    async fn perform(&self, trial: &mut Trial<'_>) -> Result<Times> {
        let api = &trial.world.api;
        let mut changes = Changes::follow(services(api)).await?;
        let (start, asked) = (Instant::now(), RefCell::new(HashMap::new()));
        let ask = async |(name, number): (&String, u32)| {
            sleep_until((start + self.spacing * number).into()).await;
            asked.borrow_mut().insert(name.clone(), Instant::now());
            if self.deletes {
                api.delete_service(name).await
            } else {
                create(api, (self.manifest)(name)).await
            }
        };
        let send = stream::iter(self.names.iter().zip(0..))
            .map(Ok)
            .try_for_each_concurrent(REQUESTS_AT_ONCE, ask);
        let observe = async {
            let mut waits = Vec::new();
            while waits.len() < self.names.len() {
                let Ok(change) = timeout(Duration::from_secs(1), changes.next()).await else {
                    trial.process()?.ensure_running()?;
                    continue;
                };
                let (service, is_gone) = change?;
                if if self.deletes { is_gone } else { !addresses(&service).is_empty() } {
                    waits.extend(
                        asked.borrow_mut().remove(&service.name_any()).map(|at| at.elapsed()),
                    );
                }
            }
            Ok(Times {
                whole: start.elapsed(),
                longest_wait: waits.into_iter().max().unwrap_or_default(),
            })
        };
        Ok(tokio::try_join!(send, observe)?.1)
    }

    /// From the first request until the last Service is done.
    async fn time(&self, trial: &mut Trial<'_>) -> Result<()> {
        trial.start_clock().await?;
        let times = self.perform(trial).await?;
        trial.took(times.whole);
        Ok(())
    }
}

fn services(api: &ApiServer) -> Api<Service> {
    Api::namespaced(api.client(), "default")
}

/// A plain create: server-side apply would spend the shared cores on the API server.
async fn create(api: &ApiServer, manifest: Value) -> Result<()> {
    services(api).create(&PostParams::default(), &serde_json::from_value(manifest)?).await?;
    Ok(())
}

/// Serves the Services that a scenario starts with.
pub async fn serve(trial: &mut Trial<'_>, count: usize) -> Result<()> {
    trial.spawn_controller()?;
    Batch::of("old", count).perform(trial).await?;
    trial.settle().await
}

pub async fn create_together(trial: &mut Trial<'_>, count: usize) -> Result<()> {
    trial.start_controller(&[]).await?;
    Batch::of("new", count).time(trial).await
}

pub async fn create_restricted(trial: &mut Trial<'_>) -> Result<()> {
    let manifest = |name: &str| {
        let mut service = load_balancer(name, 80);
        service["spec"]["loadBalancerSourceRanges"] = json!(["192.0.2.0/24", "203.0.113.0/24"]);
        service["metadata"]["annotations"] =
            json!({format!("{ANNOTATION}deny-all-except-load-balancer-source-ranges"): "true"});
        service
    };
    trial.start_controller(&[]).await?;
    Batch { manifest, ..Batch::of("new", 1) }.time(trial).await
}

pub async fn delete_together(trial: &mut Trial<'_>, count: usize) -> Result<()> {
    trial.start_controller(&[]).await?;
    Batch { deletes: true, ..Batch::of("old", count) }.time(trial).await
}

/// Until the Service has its address and Azure has put the last machine in its pool.
pub async fn first(trial: &mut Trial<'_>, machines: usize) -> Result<()> {
    create_together(trial, 1).await?;
    let (sim, pool) =
        (&trial.world.sim, network_id("loadBalancers/kubernetes/backendAddressPools/kubernetes"));
    let members =
        || Some(sim.get(&pool)?["properties"]["backendIPConfigurations"].as_array()?.len());
    while !sim.is_idle() || members() != Some(machines) {
        sleep(Duration::from_millis(20)).await;
    }
    trial.stop_clock();
    Ok(())
}

/// The time is the new Service's. Everything else counts from the start of the process.
pub async fn after_restart(trial: &mut Trial<'_>) -> Result<()> {
    trial.start_clock().await?;
    trial.spawn_controller()?;
    sleep(AFTER_START).await;
    let times = Batch::of("new", 1).perform(trial).await?;
    trial.took(times.whole);
    Ok(())
}

/// The time is that of the Service that waited longest.
pub async fn stream(trial: &mut Trial<'_>, count: usize, spacing: Duration) -> Result<()> {
    trial.start_controller(&[]).await?;
    trial.start_clock().await?;
    let times = Batch { spacing, ..Batch::of("new", count) }.perform(trial).await?;
    trial.took(times.longest_wait);
    Ok(())
}

pub async fn contested(trial: &mut Trial<'_>, count: usize) -> Result<()> {
    trial.start_controller(&[]).await?;
    let config = trial.world.server.cloud_config();
    let client = config["aadClientId"].as_str().context("azure.json names no client")?;
    // The rival starts with the clock, or the buckets would refill while the trial waits for its turn.
    trial.start_clock().await?;
    let (rival, batch) =
        (trial.world.sim.clone().compete(client, RIVALS_SHARE), Batch::of("new", count));
    tokio::select! {
        biased;
        () = rival => {}
        times = batch.perform(trial) => trial.took(times?.whole),
    }
    Ok(())
}

/// The time runs until the Service has a Warning.
pub async fn bad_edit(trial: &mut Trial<'_>, ranges: usize) -> Result<()> {
    let api = &trial.world.api;
    let mut service = load_balancer("ranges", 80);
    // The ranges are no neighbours, so none merge.
    service["spec"]["loadBalancerSourceRanges"] =
        (0..ranges).map(|number| format!("100.{}.{}.0/25", number / 250, number % 250)).collect();
    service["metadata"]["annotations"] =
        json!({format!("{ANNOTATION}disable-load-balancer-floating-ip"): "true"});
    api.apply_service(service).await?;
    trial.start_controller(&[]).await?;
    api.wait_for_address("ranges").await?;
    trial.settle().await?;

    trial.start_clock().await?;
    let annotations = json!({format!("{ANNOTATION}load-balancer-tcp-idle-timeout"): "1"});
    api.patch_service("ranges", json!({"metadata": {"annotations": annotations}})).await?;
    api.wait_for_event("ranges", "SyncLoadBalancerFailed").await?;
    trial.stop_clock();
    Ok(())
}

/// Counting starts after the refusal, so the figures are those of the next Service.
pub async fn beside_refused(trial: &mut Trial<'_>, ports: usize) -> Result<()> {
    trial.start_controller(&[]).await?;
    let api = &trial.world.api;
    let mut huge = load_balancer("huge", 80);
    // Kubernetes has too few node ports, and a Local Service needs only the one for its probe.
    huge["spec"]["externalTrafficPolicy"] = "Local".into();
    huge["spec"]["allocateLoadBalancerNodePorts"] = false.into();
    huge["spec"]["ports"] =
        (1..=ports).map(|port| json!({"name": format!("p{port}"), "port": port})).collect();
    create(api, huge).await?;
    api.wait_for_event("huge", "SyncLoadBalancerFailed").await?;
    trial.settle().await?;
    Batch::of("new", 1).time(trial).await
}
