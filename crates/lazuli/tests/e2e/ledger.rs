//! The Services' ledger on its Leases, under each set of rights that a controller may have.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use inspect::survey::Ledgers;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, ResourceExt};
use reconcile::ServiceId;
use serde_json::{Value, json};
use services_plan::annotation::PREFIX;
use sim::cluster::{compute_id, network_id};
use testkit::{Launch, World, eventually, load_balancer};

use crate::{LAZULI, diagnose};

const LEAVING_NODE: &str = "pool000002";
const LEAVING_ADDRESS: &str = "10.224.10.6";

/// An account with the rights of upstream's manifests, but for this rule on Leases.
async fn upstreams_account(world: &World, mut leases: Value) -> Result<PathBuf> {
    (leases["apiGroups"], leases["resources"]) =
        (json!(["coordination.k8s.io"]), json!(["leases"]));
    let rule = |group: &str, resources: &[&str], verbs: &[&str]| json!({"apiGroups": [group], "resources": resources, "verbs": verbs});
    let rules = json!([
        leases,
        rule("", &["services", "services/status"], &["list", "watch", "patch", "update"]),
        rule("", &["nodes"], &["*"]),
        rule("", &["nodes/status"], &["patch"]),
        rule("", &["events"], &["create", "patch", "update"]),
        rule("", &["secrets"], &["get", "list", "watch"]),
        rule("discovery.k8s.io", &["endpointslices"], &["get", "list", "watch"]),
    ]);
    world.api.grant("kube-system", "upstream", rules).await?;
    world.api.service_account_kubeconfig("kube-system", "upstream").await
}

async fn has_record(world: &World, service: &ServiceId) -> Result<bool> {
    let ledgers = Ledgers::read(&Api::namespaced(world.api.client(), "kube-system")).await;
    ensure!(ledgers.failure.is_none(), "{:?}", ledgers.failure);
    Ok(ledgers.services.keys().any(|key| key.ends_with(service.as_str())))
}

fn is_admitted(world: &World, address: &str) -> Result<bool> {
    let group = world.sim.get(&network_id("networkSecurityGroups/nsg")).context("no group")?;
    Ok(group["properties"]["securityRules"].to_string().contains(&format!("\"{address}\"")))
}

/// Without floating IP the security rules list the Nodes' addresses.
async fn serve_on_the_nodes_addresses(world: &World) -> Result<ServiceId> {
    let mut web = load_balancer("web", 80);
    web["metadata"]["annotations"] =
        json!({format!("{PREFIX}azure-disable-load-balancer-floating-ip"): "true"});
    let uid = world.api.apply_service(web).await?.uid().context("no UID")?;
    diagnose::add_endpoint(world, "web").await?;
    world.api.wait_for_address("web").await?;
    ensure!(is_admitted(world, LEAVING_ADDRESS)?);
    Ok(ServiceId::from_uid(&uid))
}

/// Once a Node and its machine are gone, only the ledger says that its address was ours.
async fn check_that_the_ledger_outlives_a_kill(world: &World, launch: Launch) -> Result<()> {
    let mut first = launch.start().await?;
    let web = serve_on_the_nodes_addresses(world).await?;
    ensure!(has_record(world, &web).await?, "the record comes before the address");
    first.kill()?;

    assert!(world.sim.remove(&compute_id("virtualMachineScaleSets/pool/virtualMachines/2")));
    Api::<Node>::all(world.api.client()).delete(LEAVING_NODE, &Default::default()).await?;
    let closing = format!("of {LEAVING_ADDRESS} (for Service default/web)");
    let (code, plan) = diagnose::run(world, &["plan"]).await?;
    assert!(code == 3 && plan.contains(&closing), "{plan}");
    let (_, plan) =
        diagnose::run(world, &["plan", "--leader-elect-resource-namespace=default"]).await?;
    assert!(!plan.contains(LEAVING_ADDRESS), "{plan}");

    let second = launch.start().await?;
    eventually("the address to leave the rules", async || {
        ensure!(!is_admitted(world, LEAVING_ADDRESS)?, "it is still there");
        Ok(())
    })
    .await?;
    assert!(is_admitted(world, "10.224.10.4")?);
    let (code, diagnosis) = diagnose::run(world, &["doctor", "--role=reader"]).await?;
    assert!(code == 0 && !diagnosis.contains("ledger"), "{diagnosis}");

    world.api.delete_service("web").await?;
    world.api.wait_until_gone("web").await?;
    eventually("the record to go", async || {
        ensure!(!has_record(world, &web).await?, "it is still there");
        Ok(())
    })
    .await?;
    for log in [first.log(), second.log()] {
        assert!(!log.contains("the ledger: going on without it"), "{log}");
    }
    Ok(())
}

#[tokio::test]
async fn under_the_charts_rights_it_outlives_a_kill() -> Result<()> {
    let world = World::start().await?;
    check_that_the_ledger_outlives_a_kill(&world, world.launch(LAZULI)).await
}

#[tokio::test]
async fn under_upstreams_rights_it_outlives_a_kill() -> Result<()> {
    let world = World::start().await?;
    let kubeconfig =
        upstreams_account(&world, json!({"verbs": ["get", "create", "update"]})).await?;
    check_that_the_ledger_outlives_a_kill(&world, Launch { kubeconfig, ..world.launch(LAZULI) })
        .await
}

#[tokio::test]
async fn services_are_served_when_it_is_forbidden_and_doctor_says_so() -> Result<()> {
    let world = World::start().await?;
    let locker = "aks-managed-resource-locker";
    let metadata = json!({"name": locker, "namespace": "kube-system"});
    let lease =
        json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata});
    world.api.apply(lease).await?;
    let rule = json!({"resourceNames": [locker], "verbs": ["get", "update"]});
    let launch =
        Launch { kubeconfig: upstreams_account(&world, rule).await?, ..world.launch(LAZULI) };
    let mut first = launch.start().await?;
    let web = serve_on_the_nodes_addresses(&world).await?;
    assert!(!has_record(&world, &web).await?);
    assert_eq!(first.log().matches("the ledger: going on without it").count(), 1);
    first.kill()?;

    let (code, diagnosis) = diagnose::run(&world, &["doctor", "--role=reader"]).await?;
    assert!(code == 4 && diagnosis.contains("has stored no ledger"), "{diagnosis}");
    // A reader that may not read the ledger either goes on without it.
    let (code, plan) = diagnose::run_without_the_ledger(&world, &["plan"]).await?;
    assert!(code == 0 && plan.contains("cannot read the ledger"), "{plan}");
    let (code, diagnosis) =
        diagnose::run_without_the_ledger(&world, &["doctor", "--role=reader"]).await?;
    assert!(code == 0 && diagnosis.contains("the ledger cannot be read"), "{diagnosis}");
    let (_, explanation) = diagnose::run_without_the_ledger(&world, &["explain", "web"]).await?;
    assert!(explanation.contains("default/web is "), "{explanation}");

    let _second = launch.start().await?;
    world.api.delete_service("web").await?;
    world.api.wait_until_gone("web").await?;
    assert!(!is_admitted(&world, LEAVING_ADDRESS)?);
    Ok(())
}
