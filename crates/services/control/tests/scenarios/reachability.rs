//! What the controller finds when it traces its Services through what it has read.

use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;

use azure::config::PoolType;
use azure::model::{LoadBalancer, SecurityGroup};
use lazuli_services_control::Reachability;
use reconcile::{Drift, Family, Policy, ServiceId};
use serde_json::{Value, from_value, json};
use services_plan::Listening;
use services_trace::gate::Gate;
use services_trace::tags::Tags;
use services_trace::{Backend, Cause, Network, Tracer};
use sim::cluster::{Cluster, network_id};

use crate::rig::*;

const NSG: &str = "networkSecurityGroups/nsg";

fn denial(source: &str, destination: &str, ports: &str) -> Value {
    json!({"name": "theirs", "properties": {
        "access": "Deny", "direction": "Inbound", "protocol": "*", "priority": 100, "sourcePortRange": "*",
        "sourceAddressPrefix": source, "destinationAddressPrefix": destination, "destinationPortRange": ports,
    }})
}

/// Makes this the only foreign rule, and waits for a drift round.
async fn deny(rig: &mut Rig, rule: Option<Value>) {
    rig.edit(NSG, "securityRules", |rules| {
        rules.retain(|it| it["name"] != "theirs");
        rules.extend(rule);
    });
    rig.run_for(61 * SECOND).await;
}

/// The reason and the message for the Service `web`.
fn found(rig: &Rig) -> Option<String> {
    let mut reachability = Reachability::new(rig.settings.config.clone());
    reachability.check_if_due(&rig.reconciler, &rig.plan, apply::now());
    let condition =
        reachability.condition(rig.reconciler.cluster().services.get(&rig.id("web"))?)?;
    Some(format!("{}: {}", condition.reason, condition.message))
}

#[track_caller]
fn assert_found(rig: &Rig, reason: &str, phrase: &str) {
    let found = found(rig).unwrap_or_default();
    assert!(found.starts_with(reason) && found.contains(phrase), "{found:?}");
}

async fn rigs() -> [Rig; 3] {
    let scale_set = Cluster::new().scale_set("pool", 2);
    [
        Rig::of(&scale_set, json!({})).await,
        Rig::of(&Cluster::new().availability_set("as", 2), json!({})).await,
        Rig::of(&scale_set, json!({"loadBalancerBackendPoolConfigurationType": "nodeIP"})).await,
    ]
}

async fn serving(annotations: &[(&str, &str)]) -> Rig {
    let mut rig = Rig::new().await;
    rig.apply(service("web", &[80], annotations));
    rig.settle().await;
    rig.run_for(61 * SECOND).await;
    rig
}

#[tokio::test(start_paused = true)]
async fn a_foreign_denial_is_named_and_left_alone_and_a_healthy_service_never_raises_anything() {
    let tag = ("azure-allowed-service-tags", "ApiManagement");
    let own_rules = ("azure-disable-load-balancer-nsg-rule", "true");
    let kinds = [&[][..], &[NO_FLOAT], &[(INTERNAL, "true")], &GUARDED, &[tag], &[own_rules]];
    for annotations in kinds {
        for mut rig in rigs().await {
            rig.apply(service("web", &[80], annotations));
            let has_raised = rig.run_until(70 * SECOND, |rig| found(rig).is_some()).await;
            assert!(!has_raised && rig.is_ready("web"), "{annotations:?}: {:?}", found(&rig));

            rig.sim.clear_calls();
            deny(&mut rig, Some(denial("*", "*", "*"))).await;
            let named = "80/TCP over IPv4: the rule theirs (priority 100) of security group nsg";
            assert_found(&rig, "SecurityRuleBlocks", named);
            assert_eq!(rig.writes(), [""; 0]);
            deny(&mut rig, None).await;
            assert_eq!(found(&rig), None, "{annotations:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_rule_that_keeps_out_only_some_clients_or_other_ports_is_no_fault() {
    for annotations in [&[][..], &[(INTERNAL, "true")]] {
        let mut rig = serving(annotations).await;
        for (source, port) in [("203.0.113.0/24", "80"), ("10.224.0.0/16", "80"), ("*", "22")] {
            deny(&mut rig, Some(denial(source, "*", port))).await;
            assert_eq!(found(&rig), None, "{source} {port}");
        }
        deny(&mut rig, Some(denial("VirtualNetwork", "VirtualNetwork", "80"))).await;
        assert_eq!(found(&rig).is_some(), !annotations.is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn one_denied_node_is_a_fault_for_clients_and_none_for_the_probe() {
    let mut rig = serving(&[NO_FLOAT]).await;
    let node = rig.node_address("pool000001");
    deny(&mut rig, Some(denial("Internet", &node, "*"))).await;
    assert_found(&rig, "SecurityRuleBlocks", "denies the Internet on some of the Nodes");
    deny(&mut rig, Some(denial("AzureLoadBalancer", &node, "*"))).await;
    assert_eq!(found(&rig), None);
    deny(&mut rig, Some(denial("AzureLoadBalancer", "VirtualNetwork", "*"))).await;
    assert_found(&rig, "ProbeCannotSucceed", "theirs (priority 100) of security group nsg denies");
}

#[tokio::test(start_paused = true)]
async fn a_pool_that_every_node_has_left_is_empty_until_one_is_back() {
    for mut rig in rigs().await {
        rig.apply(service("web", &[80], &[]));
        rig.settle().await;
        let names: Vec<_> = rig.reconciler.cluster().nodes.keys().cloned().collect();
        let excluded = json!({"node.kubernetes.io/exclude-from-external-load-balancers": "true"});
        names.iter().for_each(|name| rig.label_node(name, excluded.clone()));
        rig.run_for(65 * SECOND).await;
        // Lazuli never takes the last addresses out of a pool, so someone else has to.
        if rig.settings.config.pool_type == PoolType::NodeIp {
            assert_eq!(found(&rig), None);
            rig.edit("loadBalancers/kubernetes", "backendAddressPools", |pools| {
                pools[0]["properties"]["loadBalancerBackendAddresses"] = json!([]);
            });
        }
        rig.run_for(65 * SECOND).await;
        assert_eq!(rig.members("kubernetes", "kubernetes"), [""; 0]);
        assert_found(&rig, "EmptyPool", "the pool kubernetes is empty");
        rig.label_node(&names[0], json!({}));
        rig.settle().await;
        assert_eq!(found(&rig), None);
    }
}

#[tokio::test(start_paused = true)]
async fn a_refused_service_is_traced_with_the_settings_that_are_in_effect() {
    let mut rig = serving(&[]).await;
    rig.apply(service("web", &[443], &[BAD]));
    deny(&mut rig, Some(denial("*", "*", "443"))).await;
    assert_eq!(found(&rig), None);
    deny(&mut rig, Some(denial("*", "*", "80"))).await;
    assert_found(&rig, "SecurityRuleBlocks", "80/TCP");
}

#[tokio::test(start_paused = true)]
async fn a_missing_rule_of_ours_counts_where_it_is_not_repaired_unless_drift_is_off() {
    let mut rig = serving(&[]).await;
    let mut policy = Policy::default();
    for drift in [Drift::Report, Drift::Off] {
        policy.drift = drift;
        rig.set_policy(policy).await;
        rig.edit(NSG, "securityRules", Vec::clear);
        rig.run_for(61 * SECOND).await;
        let is_named = found(&rig).is_some_and(|it| it.contains("DenyAllInBound"));
        assert_eq!(is_named, drift == Drift::Report);
    }
}

#[tokio::test(start_paused = true)]
async fn it_checks_once_a_period_and_soon_after_a_read_that_shows_a_change() {
    let mut rig = serving(&[]).await;
    let (mut reachability, start) = (Reachability::new(rig.settings.config.clone()), apply::now());
    let mut checks_at = |rig: &Rig, seconds: u32| {
        reachability.check_if_due(&rig.reconciler, &rig.plan, start + seconds * SECOND)
    };
    assert_eq!([0, 1, 59, 60].map(|at| checks_at(&rig, at)), [true, false, false, true]);
    deny(&mut rig, Some(denial("*", "*", "80"))).await;
    assert_eq!([61, 66, 72].map(|at| checks_at(&rig, at)), [false, true, false]);
}

#[tokio::test(start_paused = true)]
async fn after_a_restart_the_condition_stays_until_azure_has_been_read() {
    let mut rig = serving(&[]).await;
    let mut conditions = rig.conditions("web");
    conditions.as_array_mut().unwrap().push(json!({
        "type": "LoadBalancerReachable", "status": "False", "reason": "EmptyPool", "message": "then",
        "lastTransitionTime": "2030-01-01T00:00:00Z",
    }));
    rig.set_conditions("web", conditions);
    rig.restart().await;
    assert_found(&rig, "EmptyPool", "then");
    rig.settle().await;
    assert_eq!(found(&rig), None);
}

#[test]
fn among_a_thousand_services_on_five_thousand_nodes_one_denied_flow_is_found() {
    let address = |first: u32, number: u32| IpAddr::from(Ipv4Addr::from_bits(first + number));
    // The Nodes' addresses do not touch, as with Azure CNI.
    let nodes: Vec<_> = (0..5000).map(|it| address(0x0a00_0000, 31 * it)).collect();
    let services: Vec<_> = (0..1000)
        .map(|it| Listening {
            id: ServiceId::from_uid(&format!("{it:08x}{:024}", 0)),
            addresses: vec![address(0x0ae0_0000, it)],
            ports: vec![("TCP", 80)],
            ports_without_rule: Default::default(),
            sources: None,
            has_own_rules: false,
        })
        .collect();
    let link = |name: &str| json!({"id": network_id(&format!("loadBalancers/b/parts/{name}"))});
    let each = |properties: &dyn Fn(&Listening, usize) -> Value| -> Value {
        let part = |(at, it): (_, &Listening)| json!({"name": it.id.as_str(), "properties": properties(it, 30000 + at)});
        services.iter().enumerate().map(part).collect()
    };
    let balancer: LoadBalancer = from_value(json!({"properties": {
        "backendAddressPools": [{"name": "pool"}],
        "frontendIPConfigurations": each(&|it, _| json!({"privateIPAddress": it.addresses[0]})),
        "probes": each(&|_, port| json!({"protocol": "Tcp", "port": port})),
        "loadBalancingRules": each(&|it, port| json!({
            "protocol": "Tcp", "frontendPort": 80, "backendPort": port, "backendAddressPool": link("pool"),
            "frontendIPConfiguration": link(it.id.as_str()), "probe": link(it.id.as_str()),
        })),
    }}))
    .unwrap();
    let mut rules: Vec<_> = (1..1000).map(|it| denial("*", "*", &it.to_string())).collect();
    rules.push(denial("*", &nodes[4321].to_string(), "30777"));
    let group: SecurityGroup = from_value(json!({"properties": {"securityRules": rules}})).unwrap();
    let config = testkit::config(json!({}));

    let gate = Rc::new(Gate::new(Tags::unread(), [(&group, String::new())], &[]));
    let member = |it: &IpAddr| Backend::new(it.to_string(), Some(*it), Some(gate.clone()));
    let network = Network::new([&balancer], |_| None, |_| nodes.iter().map(member).collect());
    let is_denied = |service: &&Listening| {
        let mut tracer = Tracer::new(&config, &network, service, None, Family::V4, ("TCP", 80));
        let forwarding = tracer.forward().unwrap();
        tracer.probe(&forwarding);
        tracer.security(&forwarding, &forwarding.backends);
        tracer.finish().steps.iter().any(|it| matches!(it.cause, Some(Cause::Denied { .. })))
    };
    assert_eq!(services.iter().filter(is_denied).collect::<Vec<_>>(), [&services[777]]);
}

#[tokio::test(start_paused = true)]
async fn an_edit_that_azure_refuses_in_part_is_traced_with_the_sources_that_it_got() {
    let mut rig = serving(&[(RANGES, "192.0.2.0/24")]).await;
    rig.sim.inject(put(sim::Effect::reply(409, "ScopeLocked"), "/loadBalancers/"));
    rig.apply(service("web", &[80, 81], &[(RANGES, "198.51.100.0/24")]));
    rig.run_for(30 * SECOND).await;
    assert!(rig.openings().iter().any(|it| it.starts_with("Allow 198.51.100.0/24")));
    assert_eq!(found(&rig), None);

    rig.apply(service("web", &[80], &[(RANGES, "203.0.113.0/24"), BAD]));
    rig.run_for(30 * SECOND).await;
    assert_found(&rig, "SecurityRuleBlocks", "admit no source");
}
