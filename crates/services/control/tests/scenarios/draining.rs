//! The admin state of leaving Nodes' pool members.

use std::collections::BTreeSet;

use reconcile::Policy;
use serde_json::{Value, json};
use sim::Effect;
use sim::cluster::{Cluster, compute_id, network_id};

use crate::rig::*;

const POOL: &str = "loadBalancers/kubernetes/backendAddressPools/kubernetes";
const MEMBERS: &str = "loadBalancerBackendAddresses";
const NODES: [&str; 3] = ["pool000000", "pool000001", "pool000002"];

fn by_address() -> Value {
    json!({"loadBalancerBackendPoolConfigurationType": "nodeIP"})
}

async fn serving(keys: Value, web: Value) -> Rig {
    let mut rig = Rig::of(&Cluster::new().scale_set("pool", 3), keys).await;
    rig.apply(web);
    rig.settle().await;
    rig.sim.clear_calls();
    rig
}

fn taint(rig: &mut Rig, node: &str, is_leaving: bool) {
    let taint = json!({"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"});
    rig.set_node(with(
        rig.node(node),
        "spec",
        "taints",
        Vec::from_iter(is_leaving.then_some(taint)).into(),
    ));
}

/// One letter for each member: `D` for Down, `U` for Up, and else `-`.
fn states(rig: &Rig, pool: &str) -> String {
    let letter = |it: &Value| match it["properties"]["adminState"].as_str() {
        Some("Down") => 'D',
        Some("Up") => 'U',
        _ => '-',
    };
    items(&rig.get(pool)["properties"][MEMBERS]).map(letter).collect()
}

async fn settled_states(rig: &mut Rig) -> String {
    rig.settle().await;
    states(rig, POOL)
}

fn set_state(rig: &Rig, position: usize, state: &str) {
    let mut members = rig.get(POOL)["properties"][MEMBERS].clone();
    members[position]["properties"]["adminState"] = state.into();
    rig.sim.edit(&network_id(POOL), |it| it["properties"][MEMBERS] = members);
}

fn assert_told(rig: &Rig, cause: &str) {
    let notices = &rig.plan.node_notices;
    assert!(notices.iter().any(|(_, it)| it.message.contains(cause)), "{notices:?}");
}

fn set_pods(rig: &mut Rig, all: &[&str], ready: &[&str]) {
    let names = |nodes: &[&str]| BTreeSet::from_iter(nodes.iter().map(ToString::to_string));
    rig.reconciler.set_endpoints("default/web".into(), Some(names(all)));
    rig.reconciler.set_ready_endpoints([("default/web".into(), names(ready))].into());
}

fn local() -> Value {
    let web = with(service("web", &[80], &[]), "spec", "externalTrafficPolicy", "Local".into());
    with(web, "spec", "healthCheckNodePort", 32000.into())
}

#[tokio::test(start_paused = true)]
async fn each_pool_takes_one_write_however_many_leave_and_a_new_process_undoes_it() {
    let mixed = Cluster::new().scale_set("pool", 2).availability_set("set", 2).dual_stack();
    for keys in [json!({}), by_address()] {
        let mut rig = Rig::of(&mixed, keys).await;
        for (name, annotations) in [("web", &[][..]), ("inner", &[(INTERNAL, "true")])] {
            rig.apply(with(
                service(name, &[80], annotations),
                "spec",
                "ipFamilies",
                json!(["IPv4", "IPv6"]),
            ));
        }
        rig.settle().await;
        rig.sim.clear_calls();
        let pools = ["kubernetes", "kubernetes-internal"].map(|balancer| {
            ["", "-IPv6"].map(|suffix| {
                format!("loadBalancers/{balancer}/backendAddressPools/kubernetes{suffix}")
            })
        });
        let down = |rig: &Rig| {
            Vec::from_iter(pools.concat().iter().map(|it| states(rig, it).matches('D').count()))
        };

        ["pool000001", "set-0"].iter().for_each(|node| taint(&mut rig, node, true));
        assert!(rig.run_until(6 * SECOND, |rig| down(rig) == [2; 4]).await, "{:?}", down(&rig));
        rig.settle().await;
        assert_eq!(rig.writes().len(), 4, "{:?}", rig.writes());
        assert!(rig.is_ready("web") && rig.is_ready("inner"));
        rig.assert_quiet().await;

        ["pool000001", "set-0"].iter().for_each(|node| taint(&mut rig, node, false));
        rig.restart().await;
        rig.settle().await;
        assert_eq!(down(&rig), [0; 4]);
        assert!(!rig.ledger.keys().any(|key| key.starts_with("down:")), "{:?}", rig.ledger);
    }
}

#[tokio::test(start_paused = true)]
async fn with_several_load_balancers_each_pool_keeps_a_member_of_its_own() {
    let mut keys = by_address();
    keys["multipleStandardLoadBalancerConfigurations"] = json!([{"name": "kubernetes", "primaryVMSet": "one"}, {"name": "lb2", "primaryVMSet": "two", "nodeSelector": {"matchLabels": {"lb": "2"}}}]);
    let mut rig = Rig::of(&Cluster::new().scale_set("one", 2).scale_set("two", 1), keys).await;
    for (name, balancer) in [("a", "kubernetes"), ("b", "lb2")] {
        rig.apply(service(name, &[80], &[("azure-load-balancer-configurations", balancer)]));
    }
    rig.settle().await;
    ["one000001", "two000000"].iter().for_each(|node| taint(&mut rig, node, true));
    assert_eq!(settled_states(&mut rig).await, "-D");
    assert_eq!(states(&rig, "loadBalancers/lb2/backendAddressPools/kubernetes"), "-");
}

#[tokio::test(start_paused = true)]
async fn an_operators_state_stays_theirs() {
    for keys in [json!({}), by_address()] {
        let mut rig = serving(keys, service("web", &[80], &[])).await;
        set_state(&rig, 0, "Down");
        set_state(&rig, 1, "Up");
        for is_leaving in [true, false] {
            NODES[..2].iter().for_each(|node| taint(&mut rig, node, is_leaving));
            assert_eq!(settled_states(&mut rig).await, "DU-");
        }
        assert_eq!(rig.writes().len(), 0);

        // The member that the operator has set Down does not serve.
        NODES[1..].iter().for_each(|node| taint(&mut rig, node, true));
        assert_eq!(settled_states(&mut rig).await, "DU-");
    }
}

#[tokio::test(start_paused = true)]
async fn so_does_one_that_is_set_while_azure_refuses_ours() {
    let mut rig = serving(json!({}), service("web", &[80], &[])).await;
    rig.sim.inject(put(Effect::reply(400, "InvalidRequest"), "/backendAddressPools/"));
    taint(&mut rig, NODES[1], true);
    rig.run_for(100 * SECOND).await;
    assert!(rig.writes().len() < 8, "{:?}", rig.writes());
    set_state(&rig, 1, "Down");
    rig.restart().await;
    rig.sim.clear_faults();
    taint(&mut rig, NODES[1], false);
    assert_eq!(settled_states(&mut rig).await, "-D-");
}

#[tokio::test(start_paused = true)]
async fn a_member_is_drained_whatever_its_name_and_under_karpenters_label() {
    for keys in [json!({}), by_address()] {
        let mut rig = serving(keys.clone(), service("web", &[80], &[])).await;
        if keys == by_address() {
            rig.sim
                .edit(&network_id(POOL), |it| it["properties"][MEMBERS][1]["name"] = "guid".into());
        }
        rig.restart().await;
        rig.label_node(
            NODES[1],
            json!({"node.kubernetes.io/exclude-from-external-load-balancers": "karpenter"}),
        );
        rig.set_node(with(
            rig.node(NODES[1]),
            "metadata",
            "deletionTimestamp",
            "2030-01-01T00:00:00Z".into(),
        ));
        assert_eq!(settled_states(&mut rig).await, "-D-");
    }
}

#[tokio::test(start_paused = true)]
async fn a_drain_that_azure_fails_keeps_no_node_from_joining() {
    let mut rig = serving(by_address(), service("web", &[80], &[])).await;
    rig.sim.inject(
        put(Effect::reply(500, "InternalServerError"), "/backendAddressPools/").body("Down"),
    );
    taint(&mut rig, NODES[1], true);
    rig.run_for(SECOND).await;
    rig.set_node(Cluster::new().scale_set("pool", 4).nodes().remove(3));
    assert!(rig.run_until(25 * SECOND, |rig| states(rig, POOL) == "----").await);
}

#[tokio::test(start_paused = true)]
async fn the_last_serving_members_stay_and_come_back() {
    for keys in [json!({}), by_address()] {
        let mut rig = serving(keys, service("web", &[80], &[])).await;
        NODES[1..].iter().for_each(|node| taint(&mut rig, node, true));
        assert_eq!(settled_states(&mut rig).await, "-DD");
        let ready = rig.node(NODES[0]);
        rig.set_node(with(
            ready.clone(),
            "status",
            "conditions",
            json!([{"type": "Ready", "status": "Unknown"}]),
        ));
        assert_eq!(settled_states(&mut rig).await, "---");
        rig.set_node(ready);
        assert_eq!(settled_states(&mut rig).await, "-DD");
        taint(&mut rig, NODES[0], true);
        assert_eq!(settled_states(&mut rig).await, "---");
        assert_told(&rig, "no other member serves");
    }
}

#[tokio::test(start_paused = true)]
async fn a_local_services_node_stays_until_another_has_a_ready_pod() {
    let mut rig = serving(json!({}), local()).await;
    NODES[1..].iter().for_each(|node| taint(&mut rig, node, true));
    assert_eq!(settled_states(&mut rig).await, "---");
    assert_told(&rig, "EndpointSlices have not been listed");

    for (all, ready, expected) in [
        (&NODES[1..2], &NODES[1..2], "--D"),
        (&NODES[1..], &NODES[1..], "---"),
        (&NODES[..2], &[], "--D"),
        (&NODES[..2], &NODES[..1], "-DD"),
    ] {
        set_pods(&mut rig, all, ready);
        assert_eq!(settled_states(&mut rig).await, expected, "{all:?} {ready:?}");
    }
    rig.restart().await;
    rig.assert_quiet().await;
}

#[tokio::test(start_paused = true)]
async fn a_member_stays_down_from_its_nodes_deletion_until_its_machines() {
    let mut rig = serving(json!({}), service("web", &[80], &[])).await;
    taint(&mut rig, NODES[2], true);
    assert_eq!(settled_states(&mut rig).await, "--D");
    rig.sim.on_write(|_, azure| {
        let balancer = azure.get(&network_id("loadBalancers/kubernetes")).unwrap();
        let third = &balancer["properties"]["backendAddressPools"][0]["properties"][MEMBERS][2];
        assert!(third.is_null() || third["properties"]["adminState"] == "Down", "{third}");
    });
    rig.remove_node(NODES[2]);
    rig.run_for(SECOND).await;
    rig.sim.remove(&compute_id("virtualMachineScaleSets/pool/virtualMachines/2"));
    rig.apply(service("web", &[80, 443], &[]));
    assert_eq!(settled_states(&mut rig).await, "--");
    assert!(rig.is_ready("web"), "{:#?}", rig.summary());
    assert!(!rig.ledger.keys().any(|key| key.starts_with("down:")), "{:?}", rig.ledger);
}

#[tokio::test(start_paused = true)]
async fn a_drain_goes_ahead_of_other_changes_and_a_refused_one_holds_up_none() {
    let mut rig = serving(json!({}), service("web", &[80], &[])).await;
    rig.sim.inject(put(Effect::reply(400, "InvalidRequest"), "/backendAddressPools/"));
    taint(&mut rig, NODES[1], true);
    rig.apply(service("web", &[80, 443], &[]));
    assert!(rig.run_until(20 * SECOND, |rig| rig.ports("web", "kubernetes") == [80, 443]).await);
    rig.run_for(3 * SECOND).await;
    assert_told(&rig, "InvalidRequest");
    rig.sim.clear_faults();
    assert_eq!(settled_states(&mut rig).await, "-D-");

    // Both come while a drain is being written, after which it would be the load balancer's turn.
    rig.sim.clear_calls();
    taint(&mut rig, NODES[1], false);
    rig.run_for(SECOND / 4).await;
    rig.apply(service("web", &[80], &[]));
    taint(&mut rig, NODES[2], true);
    assert_eq!(settled_states(&mut rig).await, "--D");
    let written =
        Vec::from_iter(rig.writes().into_iter().filter(|it| it.contains("loadBalancers/")));
    assert!(written[1].contains("backendAddressPools") && written.len() == 3, "{written:?}");
}

#[tokio::test(start_paused = true)]
async fn nothing_is_drained_that_azure_would_not_honour_or_nobody_could_undo() {
    let mut rig = serving(json!({}), service("web", &[80], &[])).await;
    rig.reconciler.set_lacks_ledger(true);
    taint(&mut rig, NODES[1], true);
    assert_eq!(settled_states(&mut rig).await, "---");
    assert_told(&rig, "ledger's Leases");
    rig.reconciler.set_lacks_ledger(false);
    assert_eq!(settled_states(&mut rig).await, "-D-");

    let mut policy = Policy::default();
    policy.drains = false;
    rig.set_policy(policy).await;
    assert_eq!(settled_states(&mut rig).await, "---");

    // Without a drain, a pool of addresses drops the Node.
    let mut rig = serving(by_address(), service("web", &[80], &[])).await;
    rig.set_policy(policy).await;
    taint(&mut rig, NODES[1], true);
    assert_eq!(settled_states(&mut rig).await, "--");

    let mut rig = serving(
        json!({"loadBalancerSku": "basic", "primaryScaleSetName": "pool"}),
        service("web", &[80], &[]),
    )
    .await;
    taint(&mut rig, NODES[1], true);
    rig.assert_quiet().await;

    let mut rig = serving(json!({}), service("web", &[80], &[])).await;
    let frontend = rig.get("loadBalancers/kubernetes")["properties"]["frontendIPConfigurations"][0]
        ["id"]
        .clone();
    let nat = json!({
        "protocol": "Tcp", "frontendPortRangeStart": 2200, "frontendPortRangeEnd": 2299, "backendPort": 22,
        "frontendIPConfiguration": {"id": frontend}, "backendAddressPool": {"id": network_id(POOL)},
    });
    rig.edit("loadBalancers/kubernetes", "inboundNatRules", |all| {
        all.push(json!({"name": "ssh", "properties": nat}))
    });
    taint(&mut rig, NODES[1], true);
    rig.restart().await;
    assert_eq!(settled_states(&mut rig).await, "---");
}

/// Such a write is planned only after a fresh read, and its backoff must outlast that gap.
#[tokio::test(start_paused = true)]
async fn a_failing_write_that_carries_admin_states_keeps_its_backoff() {
    for (status, code) in [(409, "ScopeLocked"), (500, "InternalServerError")] {
        let mut counts = Vec::new();
        for (is_leaving, states) in [(false, "---"), (true, "D--")] {
            let mut rig = serving(json!({}), service("web", &[80], &[])).await;
            taint(&mut rig, "pool000000", is_leaving);
            assert_eq!(settled_states(&mut rig).await, states);
            rig.sim.inject(put(Effect::reply(status, code), "/loadBalancers/"));
            rig.sim.clear_calls();
            rig.apply(service("web", &[80, 81], &[]));
            rig.run_for(60 * SECOND).await;
            counts.push(rig.writes().len());
        }
        assert!((2..=counts[0]).contains(&counts[1]), "{code}: {counts:?}");
    }
}
