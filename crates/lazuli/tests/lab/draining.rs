//! Machines leave under a stream of connections, with draining and without.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use lab::Network::Internet;
use serde_json::json;
use sim::cluster::compute_id;
use tokio::time::{interval, sleep};

use crate::client::{Client, ask};
use crate::rig::{Rig, eventually, program};
use crate::scaling::{AUTOSCALER, start_autoscaler};

const NODES: [&str; 3] = ["pool000000", "pool000001", "pool000002"];
/// The pods of `hello` and `local` are a DaemonSet's, which nothing evicts. Only `local` has the policy `Local`.
const SERVICES: [&str; 3] = ["local", "cluster", "hello"];
const KEEP: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";
/// A spot machine's notice. A reboot's is 15 minutes, which would show nothing more.
const NOTICE: Duration = Duration::from_secs(30);
/// How long the machine is off, before it starts again or is deleted.
const AFTERMATH: Duration = Duration::from_secs(30);
const NEW_EVERY: Duration = Duration::from_millis(250);
/// Every fourth connection is open for this long before it asks.
const LONG: Duration = Duration::from_secs(20);
const REPLY: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
struct Tally {
    opened: usize,
    service: &'static str,
    /// The first packet got no answer, or a reset.
    refused: usize,
    /// The connection stood, and gave no reply.
    broken: usize,
}

#[tokio::test]
#[ignore = "it needs cluster-autoscaler"]
async fn with_draining_no_connection_fails() -> Result<()> {
    let tallies = three_departures("node.scheduledEvents.evictPods=true").await?;
    let mut covered = tallies.iter().filter(|it| it.service != "hello");
    ensure!(covered.all(|it| it.refused + it.broken == 0 && it.opened > 100), "{tallies:?}");
    Ok(())
}

#[tokio::test]
#[ignore = "it needs cluster-autoscaler"]
async fn without_it_connections_fail() -> Result<()> {
    let values = "node.scheduledEvents.enabled=false,controller.extraArgs={--drain-leaving-nodes=false},\
        autoscaler.extraArgs={--drain-timeout=0s,--drain-period=0s}";
    let tallies = three_departures(values).await?;
    ensure!(tallies.iter().any(|it| it.refused > 0), "{tallies:?}");
    Ok(())
}

async fn three_departures(values: &str) -> Result<Vec<Tally>> {
    let mut tallies = Vec::new();
    Rig::run(&["--nodes=3", "--ipv4-only", &program(AUTOSCALER)?], async |rig| {
        rig.kubectl(&format!("annotate nodes --all {KEEP}=true")).await?;
        // Lazuli's own pods stay out of the way, on the Node that never leaves.
        let place = |it| format!(r"{it}.nodeSelector.kubernetes\.io/hostname={}", NODES[0]);
        rig.upgrade(&format!(
            "{values},controller.replicas=1,{},{}",
            place("controller"),
            place("autoscaler")
        ))
        .await?;
        start_autoscaler(rig).await?;
        rig.expose("local", &[], json!({"externalTrafficPolicy": "Local"})).await?;
        rig.expose("cluster", &[], json!({"selector": {"app": "web"}})).await?;
        let machine = compute_id("virtualMachineScaleSets/pool/virtualMachines/2");
        let announce = async |kind: &str| {
            let event =
                json!({"type": kind, "resources": ["pool_2"], "noticeSeconds": NOTICE.as_secs()});
            rig.azure("POST", "/sim/events", Some(&event)).await?;
            sleep(NOTICE).await;
            anyhow::Ok(())
        };

        let reboot = async {
            announce("Reboot").await?;
            rig.azure("POST", &format!("{machine}/powerOff"), None).await?;
            sleep(AFTERMATH).await;
            rig.azure("POST", &format!("{machine}/start"), None).await?;
            rig.azure("DELETE", "/sim/events", None).await?;
            wait_for_replies(rig, "local", NODES[2]).await
        };
        tallies.extend(under_load(rig, "reboot", NODES[2], reboot).await?);

        let eviction = async {
            announce("Preempt").await?;
            rig.azure("POST", &format!("{machine}/powerOff"), None).await?;
            sleep(AFTERMATH).await;
            rig.azure("DELETE", &format!("/sim/state{machine}"), None).await?;
            rig.azure("DELETE", "/sim/events", None).await?;
            wait_until_gone(rig, NODES[2]).await
        };
        tallies.extend(under_load(rig, "spot eviction", NODES[2], eviction).await?);

        let scale_down = async {
            rig.kubectl(&format!("annotate node {} {KEEP}-", NODES[1])).await?;
            wait_until_gone(rig, NODES[1]).await
        };
        tallies.extend(under_load(rig, "scale-down", NODES[1], scale_down).await?);
        Ok(())
    })
    .await?;
    Ok(tallies)
}

async fn wait_until_gone(rig: &Rig, node: &str) -> Result<()> {
    rig.kubectl(&format!("wait node/{node} --for=delete --timeout=7m")).await.map(drop)
}

async fn wait_for_replies(rig: &Rig, service: &str, node: &str) -> Result<()> {
    let address = rig.addresses(service).await?[0];
    eventually(&format!("{service} to be served by {node}"), async || {
        let reply = Client::toward(address, Internet)?.get(&rig.lab, (address, 80)).await?;
        ensure!(reply.node == node, "{reply:?}");
        Ok(())
    })
    .await
}

/// Three pods of `examples/lab`'s kind, spread anew. Each serves on for a while when it is told to end.
async fn deploy(rig: &Rig) -> Result<()> {
    rig.kubectl("delete deployment web --ignore-not-found --cascade=foreground").await?;
    let daemons =
        rig.kubectl("get daemonset hello --output=jsonpath={.spec.template.spec}").await?;
    let (mut spec, labels) =
        (serde_json::from_str::<serde_json::Value>(&daemons)?, json!({"app": "web"}));
    spec["terminationGracePeriodSeconds"] = json!(LONG.as_secs() + 5);
    spec["topologySpreadConstraints"] = json!([{
        "maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway",
        "nodeTaintsPolicy": "Honor", "labelSelector": {"matchLabels": labels},
    }]);
    let template = json!({"metadata": {"labels": labels}, "spec": spec});
    let spec = json!({"replicas": 3, "selector": {"matchLabels": labels}, "template": template});
    let metadata = json!({"name": "web", "namespace": "default"});
    rig.apply(
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}),
    )
    .await?;
    rig.kubectl("rollout status deployment/web --timeout=7m").await.map(drop)
}

/// Returns a tally for each Service, from while `departure` ran.
async fn under_load(
    rig: &Rig,
    name: &str,
    node: &str,
    departure: impl Future<Output = Result<()>>,
) -> Result<Vec<Tally>> {
    deploy(rig).await?;
    let (services, mut addresses) = (SERVICES, Vec::new());
    for service in services {
        wait_for_replies(rig, service, node).await?;
        wait_for_replies(rig, service, NODES[0]).await?;
        addresses.push(rig.addresses(service).await?[0]);
    }
    let mut tallies = services.map(|service| Tally { service, ..Tally::default() });
    let (mut departure, mut ticks, mut open) =
        (std::pin::pin!(departure), interval(NEW_EVERY), FuturesUnordered::new());
    let (mut is_over, started) = (false, std::time::Instant::now());
    while !(is_over && open.is_empty()) {
        tokio::select! {
            ended = &mut departure, if !is_over => is_over = ended.map(|()| true)?,
            _ = ticks.tick(), if !is_over => for (at, address) in addresses.iter().copied().enumerate() {
                tallies[at].opened += 1;
                let idle = if tallies[at].opened.is_multiple_of(4) { LONG } else { Duration::ZERO };
                open.push(async move { (at, converse(rig, address, idle).await) });
            },
            Some((at, outcome)) = open.next() => {
                let (count, error) = match outcome {
                    Ok(Ok(())) => continue,
                    Ok(Err(error)) => (&mut tallies[at].broken, error),
                    Err(error) => (&mut tallies[at].refused, error),
                };
                *count += 1;
                eprintln!("{name}, {} after {:.1?}: {error:#}", services[at], started.elapsed());
            }
        }
    }
    tallies.iter().for_each(|it| println!("{name}: {it:?}"));
    Ok(tallies.into())
}

/// Fails if no connection comes about, and else tells whether a pod replied.
async fn converse(rig: &Rig, address: IpAddr, idle: Duration) -> Result<Result<()>> {
    let stream = Client::toward(address, Internet)?.connect(&rig.lab, (address, 80).into()).await?;
    let stream = stream.context("no answer")?;
    sleep(idle).await;
    let reply = tokio::time::timeout(REPLY, ask(stream)).await;
    Ok(reply
        .unwrap_or_else(|late| Err(late.into()))
        .map(drop)
        .with_context(|| format!("idle for {idle:?}")))
}
