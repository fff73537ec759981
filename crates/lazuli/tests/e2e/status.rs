//! Where people look: conditions, and the Events, log lines and metrics of drift and orphans.

use anyhow::{Context, Result, ensure};
use http::Method;
use inspect::survey::Ledgers;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use reconcile::ServiceId;
use serde_json::json;
use services_plan::Ledger;
use sim::cluster::network_id;
use sim::{Effect, Fault};
use testkit::{Controller, World, eventually, load_balancer};

use crate::LAZULI;

const OFTEN: &str = "--drift-period=200ms";

async fn conditions(world: &World) -> Result<Vec<Condition>> {
    let status = world.api.service("web").await?.status;
    Ok(status.and_then(|status| status.conditions).unwrap_or_default())
}

async fn wait_for_reason(world: &World, reason: &str) -> Result<Condition> {
    eventually(&format!("the condition to say {reason}"), async || {
        let all = conditions(world).await?;
        let is_it = |it: &&Condition| it.type_ == "LoadBalancerReady" && it.reason == reason;
        all.iter().find(is_it).cloned().with_context(|| format!("{all:?}"))
    })
    .await
}

async fn wait_for_metric(world: &World, controller: &Controller, line: &str) -> Result<()> {
    eventually(line, async || {
        let (_, metrics) = controller.get("/metrics", Some(world.api.admin_token())).await?;
        ensure!(metrics.lines().any(|it| it == line), "{metrics}");
        Ok(())
    })
    .await
}

fn security_rules(world: &World) -> usize {
    let group = world.sim.get(&network_id("networkSecurityGroups/nsg")).unwrap_or_default();
    group["properties"]["securityRules"].as_array().map_or(0, Vec::len)
}

fn delete_security_rules(world: &World) {
    world.sim.edit(&network_id("networkSecurityGroups/nsg"), |group| {
        group["properties"]["securityRules"] = json!([]);
    });
}

#[tokio::test]
async fn the_condition_has_azures_code_until_it_is_served_and_goes_with_the_type() -> Result<()> {
    let world = World::start().await?;
    let (api, controller) = (&world.api, world.start_controller(LAZULI, &[]).await?);
    let full = Effect::Reply {
        status: 400,
        code: "PublicIPCountLimitReached".into(),
        message: "Cannot create more than 10 public IP addresses.".into(),
        retry_after: None,
    };
    world.sim.inject(Fault::new(full).method(Method::PUT).path("/publicIPAddresses/"));
    api.apply_service(load_balancer("web", 80)).await?;
    let refused = wait_for_reason(&world, "PublicIPCountLimitReached").await?;
    assert!(refused.status == "False" && refused.message.contains("more than 10"), "{refused:?}");

    world.sim.clear_faults();
    assert_eq!(wait_for_reason(&world, "Ready").await?.status, "True");
    wait_for_metric(&world, &controller, "lazuli_time_to_address_seconds_count 1").await?;
    assert_eq!(api.wait_for_event("web", "SyncLoadBalancerFailed").await?.count, Some(1));

    api.patch_service("web", json!({"spec": {"type": "ClusterIP"}})).await?;
    eventually("the conditions to go", async || {
        ensure!(conditions(&world).await?.is_empty());
        Ok(())
    })
    .await
}

#[tokio::test]
async fn the_record_of_a_guarded_address_outlives_a_change_of_type() -> Result<()> {
    let world = World::start().await?;
    let (api, mut first) = (&world.api, world.start_controller(LAZULI, &[]).await?);
    let mut web = load_balancer("web", 80);
    web["metadata"]["annotations"] = json!({
        "service.beta.kubernetes.io/azure-allowed-ip-ranges": "10.1.0.0/16",
        "service.beta.kubernetes.io/azure-deny-all-except-load-balancer-source-ranges": "true",
    });
    let uid = api.apply_service(web).await?.metadata.uid.context("no UID")?;
    let address = api.wait_for_address("web").await?;
    first.kill()?;

    api.patch_service("web", json!({"spec": {"type": "ClusterIP"}})).await?;
    let status = api.service("web").await?.status.unwrap_or_default();
    assert_eq!(status.load_balancer.unwrap_or_default().ingress, None);
    let ledgers = Ledgers::read(&kube::Api::namespaced(api.client(), "kube-system")).await;
    let (ledger, id) = (Ledger::from_records(&ledgers.services), ServiceId::from_uid(&uid));
    let recorded = ledger.addresses_of(&id).map(|it| it.to_string());
    assert_eq!(Vec::from_iter(recorded), [address]);

    let _second = world.start_controller(LAZULI, &[]).await?;
    eventually("the conditions to go", async || {
        ensure!(conditions(&world).await?.is_empty());
        Ok(())
    })
    .await?;
    assert_eq!(security_rules(&world), 0);
    Ok(())
}

#[tokio::test]
async fn drift_is_repaired_and_told_unless_the_service_is_paused() -> Result<()> {
    let world = World::start().await?;
    let (api, controller) = (&world.api, world.start_controller(LAZULI, &[OFTEN]).await?);
    let mut web = load_balancer("web", 80);
    web["metadata"]["annotations"] = json!({"lazuli/pause-drift-repair": "true"});
    api.apply_service(web).await?;
    api.wait_for_event("web", "EnsuredLoadBalancer").await?;

    delete_security_rules(&world);
    let drifted = wait_for_reason(&world, "Drifted").await?;
    assert!(drifted.message.contains("networkSecurityGroups/nsg"), "{drifted:?}");
    wait_for_metric(&world, &controller, "lazuli_drifted_services 1").await?;
    api.wait_for_event("web", "DriftDetected").await?;
    assert_eq!(security_rules(&world), 0);

    let resumed = json!({"metadata": {"annotations": {"lazuli/pause-drift-repair": null}}});
    api.patch_service("web", resumed).await?;
    let repaired = api.wait_for_event("web", "DriftRepaired").await?;
    assert!(repaired.message.unwrap_or_default().contains("networkSecurityGroups/nsg"));
    assert_eq!(security_rules(&world), 1);
    wait_for_reason(&world, "Ready").await?;
    wait_for_metric(&world, &controller, "lazuli_drift_total{action=\"repaired\"} 1").await?;
    wait_for_metric(&world, &controller, "lazuli_drift_total{action=\"reported\"} 1").await?;
    assert_eq!(api.wait_for_event("web", "DriftDetected").await?.count, Some(1));
    Ok(())
}

#[tokio::test]
async fn a_service_force_deleted_while_no_controller_runs_leaves_reported_orphans() -> Result<()> {
    let world = World::start().await?;
    let (api, mut first) = (&world.api, world.start_controller(LAZULI, &[]).await?);
    api.apply_service(load_balancer("web", 80)).await?;
    let address = api.wait_for_address("web").await?;
    first.kill()?;
    api.patch_service("web", json!({"metadata": {"finalizers": null}})).await?;
    api.delete_service("web").await?;

    let mut second = world.start_controller(LAZULI, &[]).await?;
    for kind in ["frontend", "public_ip"] {
        wait_for_metric(&world, &second, &format!("lazuli_orphans{{kind=\"{kind}\"}} 1")).await?;
    }
    second.wait_for_log("orphan: publicIPAddresses/").await?;
    assert!(second.log().contains(&format!("({address}), once of Service default/web")));
    second.kill()?;
    assert_eq!(security_rules(&world), 1);

    let removing = ["--remove-orphans", "--orphan-grace-period=1s", OFTEN];
    let _third = world.start_controller(LAZULI, &removing).await?;
    eventually("the orphans to go", async || {
        let azure = serde_json::Value::from(world.sim.dump()).to_string();
        ensure!(!azure.contains(&address) && !azure.contains("/loadBalancers/"));
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_foreign_denial_is_named_in_a_condition_an_event_and_a_metric_until_it_goes() -> Result<()>
{
    let world = World::start().await?;
    let (api, controller) = (&world.api, world.start_controller(LAZULI, &[OFTEN]).await?);
    let blocked =
        |count| format!("lazuli_unreachable_services{{reason=\"SecurityRuleBlocks\"}} {count}");
    let reachable = async || {
        anyhow::Ok(
            conditions(&world).await?.into_iter().find(|it| it.type_ == "LoadBalancerReachable"),
        )
    };
    for (name, port) in [("web", 80), ("other", 443)] {
        api.apply_service(load_balancer(name, port)).await?;
        api.wait_for_event(name, "EnsuredLoadBalancer").await?;
    }
    wait_for_metric(&world, &controller, &blocked(0)).await?;
    let (other, writes) = (api.service("other").await?, world.writes().len());
    assert_eq!(reachable().await?, None);

    let edit_rules = |edit: &dyn Fn(&mut Vec<serde_json::Value>)| {
        world.sim.edit(&network_id("networkSecurityGroups/nsg"), |group| {
            group["properties"]["securityRules"].as_array_mut().into_iter().for_each(edit);
        });
    };
    let rule = json!({"name": "no-http", "properties": {
        "access": "Deny", "direction": "Inbound", "protocol": "Tcp", "priority": 100, "sourcePortRange": "*",
        "sourceAddressPrefix": "*", "destinationAddressPrefix": "*", "destinationPortRange": "80",
    }});
    edit_rules(&|rules| rules.push(rule.clone()));
    let found = eventually("the condition", async || reachable().await?.context("none")).await?;
    assert_eq!((&*found.status, &*found.reason), ("False", "SecurityRuleBlocks"));
    assert!(found.message.contains("the rule no-http (priority 100)"), "{found:?}");
    assert_eq!(api.wait_for_event("web", "SecurityRuleBlocks").await?.message, Some(found.message));
    wait_for_metric(&world, &controller, &blocked(1)).await?;

    // An edit that leaves the denial in force does not repeat the Warning.
    api.patch_service("web", json!({"spec": {"sessionAffinity": "ClientIP"}})).await?;
    eventually("the edit to be applied", async || {
        ensure!(api.wait_for_event("web", "EnsuredLoadBalancer").await?.count == Some(2));
        Ok(())
    })
    .await?;

    edit_rules(&|rules| rules.retain(|it| it["name"] != "no-http"));
    api.wait_for_event("web", "Reachable").await?;
    eventually("the condition to go", async || {
        ensure!(reachable().await?.is_none());
        Ok(())
    })
    .await?;
    wait_for_metric(&world, &controller, &blocked(0)).await?;
    assert_eq!(api.wait_for_event("web", "SecurityRuleBlocks").await?.count, Some(1));
    assert_eq!((api.service("other").await?, world.writes().len()), (other, writes + 1));
    Ok(())
}
