//! What Services leave behind when their finalizers are removed by hand.

use serde_json::{Value, json};
use services_plan::OrphanKind;

use crate::rig::*;

const GRACE: u32 = 600;
const NODE_PORT: u16 = 31001;
const OF_A_PUBLIC_SERVICE: [OrphanKind; 4] =
    [OrphanKind::Frontend, OrphanKind::Rule, OrphanKind::Probe, OrphanKind::PublicIp];

fn kinds(rig: &Rig) -> Vec<OrphanKind> {
    rig.plan.orphans.iter().map(|orphan| orphan.kind).collect()
}

#[tokio::test(start_paused = true)]
async fn the_only_service_force_deleted_while_no_controller_runs_is_reported_and_stays() {
    let mut rig = Rig::new().await;
    rig.apply(service("web", &[80], &[]));
    rig.settle().await;
    let address = rig.address("web");
    rig.force_delete("web");
    rig.assert_quiet().await;
    assert_eq!(kinds(&rig), OF_A_PUBLIC_SERVICE);
    let ip = rig.plan.orphans.last().unwrap().to_string();
    assert!(ip.contains(&address) && ip.ends_with("default/web"), "{ip}");
    rig.run_for(24 * 3600 * SECOND).await;
    assert_eq!(rig.writes(), Vec::<String>::new());
}

#[tokio::test(start_paused = true)]
async fn on_request_orphans_go_after_the_grace_period_and_the_living_stay() {
    let mut rig = Rig::new().await;
    rig.apply(service("web", &[80], &[]));
    let link = [(INTERNAL, "true"), ("azure-pls-create", "true"), (RANGES, "10.1.0.0/16")];
    let gone =
        [("a", &[(RANGES, "192.0.2.0/24"), (DENY, "true")][..]), ("b", &link), ("c", &[NO_FLOAT])];
    gone.iter().for_each(|(name, annotations)| rig.apply(service(name, &[80], annotations)));
    rig.settle().await;
    gone.iter().for_each(|(name, _)| rig.force_delete(name));
    rig.remove_orphans_after(GRACE * SECOND).await;
    rig.run_for((GRACE - 1) * SECOND).await;
    assert_eq!(kinds(&rig).len(), 11, "{:#?}", rig.plan.orphans);
    rig.run_for(120 * SECOND).await;
    rig.settle().await;
    assert_eq!(kinds(&rig), []);
    assert_eq!(rig.openings(), [format!("Allow Internet > {}:80", rig.address("web"))]);
    assert_eq!(rig.ports("web", "kubernetes"), [80]);
    rig.assert_leaks_nothing().await;
}

#[tokio::test(start_paused = true)]
async fn a_local_services_pool_is_an_orphan_once_its_rule_has_gone() {
    let keys = json!({
        "loadBalancerBackendPoolConfigurationType": "nodeIP",
        "multipleStandardLoadBalancerConfigurations": [{"name": "kubernetes", "primaryVMSet": "pool"}],
    });
    let mut rig = Rig::of(&sim::cluster::Cluster::new().scale_set("pool", 1), keys).await;
    let local = with(service("gone", &[80], &[]), "spec", "externalTrafficPolicy", "Local".into());
    rig.apply(with(local, "spec", "healthCheckNodePort", 32000.into()));
    rig.apply(service("web", &[80], &[]));
    rig.reconciler.set_endpoints("default/gone".into(), Some(["pool000000".into()].into()));
    rig.settle().await;
    let (id, balancer) = (rig.id("gone"), "loadBalancers/kubernetes");
    rig.force_delete("gone");
    rig.settle().await;
    assert_eq!(kinds(&rig), OF_A_PUBLIC_SERVICE);
    rig.edit(balancer, "loadBalancingRules", |all| {
        all.retain(|it| !it["name"].to_string().contains(id.as_str()))
    });
    rig.run_for(120 * SECOND).await;
    assert!(kinds(&rig).contains(&OrphanKind::Pool), "{:#?}", rig.plan.orphans);

    rig.remove_orphans_after(GRACE * SECOND).await;
    rig.run_for(2 * GRACE * SECOND).await;
    let pools = &rig.get(balancer)["properties"]["backendAddressPools"];
    assert_eq!(
        (kinds(&rig), texts(items(pools).map(|it| &it["name"]))),
        (vec![], vec!["kubernetes".into()])
    );
}

#[tokio::test(start_paused = true)]
async fn a_shared_frontend_and_what_is_not_this_clusters_are_no_orphans() {
    let mut rig = Rig::new().await;
    let tagged =
        |name, address, tags| with(own_ip(name, address), "tags", "k8s-azure-service", tags);
    let mut theirs = tagged("theirs", "198.19.0.2", json!("default/gone"));
    theirs["tags"]["k8s-azure-cluster-name"] = json!("other");
    let unmarked = tagged("unmarked", "198.19.0.3", json!("default/gone"));
    rig.sim.seed([own_ip("mine", "198.19.0.1"), theirs, unmarked]).unwrap();
    rig.apply(service("first", &[80], &[(IPV4, "198.19.0.1")]));
    rig.apply(service("second", &[81], &[(IPV4, "198.19.0.1")]));
    rig.settle().await;
    rig.force_delete("first");
    rig.remove_orphans_after(GRACE * SECOND).await;
    rig.settle().await;
    assert_eq!(kinds(&rig), [OrphanKind::Rule, OrphanKind::Probe]);
    rig.run_for(2 * GRACE * SECOND).await;
    assert_eq!((kinds(&rig), rig.ports("second", "kubernetes")), (vec![], vec![81]));
    assert_eq!(rig.names("publicIPAddresses"), ["mine", "theirs", "unmarked"]);
}

#[tokio::test(start_paused = true)]
async fn the_orphans_of_a_service_whose_name_is_in_use_again_go_too() {
    let mut rig = Rig::new().await;
    rig.apply(service("web", &[80], &[]));
    rig.settle().await;
    rig.force_delete("web");
    rig.apply(service("web", &[80], &[]));
    rig.remove_orphans_after(GRACE * SECOND).await;
    rig.settle().await;
    let address = rig.address("web");
    assert_eq!(kinds(&rig), OF_A_PUBLIC_SERVICE);
    rig.run_for(2 * GRACE * SECOND).await;
    assert_eq!((rig.names("publicIPAddresses").len(), rig.address("web")), (1, address));
    rig.assert_leaks_nothing().await;
}

#[tokio::test(start_paused = true)]
async fn an_address_that_a_refused_service_asks_for_is_not_removed() {
    let mut rig = Rig::new().await;
    rig.apply(service("old", &[80], &[]));
    rig.settle().await;
    let address = rig.address("old");
    rig.force_delete("old");
    rig.apply(service("new", &[80], &[(IPV4, &address), BAD]));
    rig.remove_orphans_after(GRACE * SECOND).await;
    rig.run_for(2 * GRACE * SECOND).await;
    rig.apply(service("new", &[80], &[(IPV4, &address)]));
    rig.settle().await;
    assert_eq!(rig.address("new"), address);
}

/// A new cluster, after the cluster `other` has built these Services with the same configuration.
async fn beside_another_cluster(keys: Value, theirs: &[Value]) -> Rig {
    let machines = sim::cluster::Cluster::new().scale_set("ours", 1).scale_set("theirs", 1);
    let mut rig = Rig::of(&machines, keys).await;
    let our_node = rig.node("ours000000");
    rig.remove_node("ours000000");
    rig.settings.cluster_name = "other".into();
    rig.restart().await;
    theirs.iter().for_each(|it| rig.apply(it.clone()));
    rig.settle().await;
    theirs.iter().for_each(|it| rig.force_delete(it["metadata"]["name"].as_str().unwrap()));
    rig.remove_node("theirs000000");
    rig.set_node(our_node);
    rig.settings.cluster_name = "kubernetes".into();
    rig.ledger.clear();
    rig.restart().await;
    rig
}

#[tokio::test(start_paused = true)]
async fn another_cluster_with_a_pool_of_nics_on_the_same_load_balancer_has_no_orphans() {
    let theirs = [service("public", &[80], &[]), service("private", &[80], &[(INTERNAL, "true")])];
    let mut rig = beside_another_cluster(json!({"loadBalancerName": "shared"}), &theirs).await;
    rig.remove_orphans_after(GRACE * SECOND).await;
    rig.sim.clear_calls();
    rig.run_for(2 * GRACE * SECOND).await;
    assert_eq!((kinds(&rig), rig.writes()), (vec![], vec![]));
}

#[tokio::test(start_paused = true)]
async fn another_cluster_on_the_same_load_balancer_loses_nothing_as_an_orphan() {
    let one_of_several = json!({
        "loadBalancerBackendPoolConfigurationType": "nodeIP",
        "multipleStandardLoadBalancerConfigurations": [{"name": "shared", "primaryVMSet": "theirs"}],
    });
    let theirs = [service("public", &[80], &[]), service("private", &[80], &[(INTERNAL, "true")])];
    let the_only =
        json!({"loadBalancerBackendPoolConfigurationType": "nodeIP", "loadBalancerName": "shared"});
    // With several load balancers, its private Service looks like a Local one of ours whose Node has gone.
    for (keys, reported) in [(the_only, 0), (one_of_several, 4)] {
        let mut rig = beside_another_cluster(keys, &theirs).await;
        // Their pool still lists a deleted machine, whose address one of our Nodes now has.
        let reused = json!({"name": "old", "properties": {
            "ipAddress": rig.node_address("ours000000"),
            "virtualNetwork": {"id": sim::cluster::network_id("virtualNetworks/vnet")},
        }});
        rig.edit("loadBalancers/shared-internal", "backendAddressPools", |pools| {
            pools[0]["properties"]["loadBalancerBackendAddresses"]
                .as_array_mut()
                .unwrap()
                .push(reused);
        });
        rig.restart().await;
        rig.remove_orphans_after(GRACE * SECOND).await;
        rig.sim.clear_calls();
        rig.run_for(2 * GRACE * SECOND).await;
        assert_eq!((kinds(&rig).len(), rig.writes()), (reported, vec![]));
        assert!(rig.plan.orphans.iter().all(|it| it.to_string().ends_with("another cluster's")));
    }
}

fn on_node_port(name: &str, annotations: &[(&str, &str)]) -> Value {
    with_node_port(service(name, &[80], &[annotations, &[NO_FLOAT]].concat()), Some(NODE_PORT))
}

fn rules_on(rig: &Rig, balancer: &str) -> usize {
    items(&rig.get(&format!("loadBalancers/{balancer}"))["properties"]["loadBalancingRules"])
        .count()
}

#[tokio::test(start_paused = true)]
async fn another_cluster_on_the_same_load_balancer_keeps_its_rule_to_a_node_port_like_ours() {
    let theirs = [on_node_port("theirs", &[(INTERNAL, "true")])];
    let mut rig = beside_another_cluster(json!({"loadBalancerName": "shared"}), &theirs).await;
    rig.apply(on_node_port("ours", &[]));
    rig.run_for(60 * SECOND).await;
    let rules = rules_on(&rig, "shared-internal");
    assert_eq!((rules, rig.is_ready("ours")), (1, true), "{:#?}", rig.summary());
}

#[tokio::test(start_paused = true)]
async fn an_orphans_rule_goes_once_its_node_port_is_another_services_even_a_floating_ones() {
    let mut rig = Rig::new().await;
    rig.apply(on_node_port("gone", &[(INTERNAL, "true")]));
    rig.settle().await;
    rig.force_delete("gone");
    rig.apply(with_node_port(service("new", &[80], &GUARDED), Some(NODE_PORT)));
    rig.settle().await;
    let rules = rules_on(&rig, "kubernetes-internal");
    assert_eq!((rules, rig.is_ready("new")), (0, true), "{:#?}", rig.summary());
}

#[tokio::test(start_paused = true)]
async fn an_orphans_denial_on_the_nodes_lets_the_probes_of_the_ports_next_service_pass() {
    let mut rig = Rig::new().await;
    rig.apply(on_node_port("gone", &GUARDED));
    rig.settle().await;
    rig.force_delete("gone");
    rig.run_for(10 * SECOND).await;
    let guards = rig.openings();
    assert!(guards.iter().any(|it| it.starts_with("Allow AzureLoadBalancer")), "{guards:?}");
    rig.edit("networkSecurityGroups/nsg", "securityRules", |rules| {
        rules.retain(|it| it["properties"]["access"] == "Deny");
    });
    rig.restart().await;
    rig.settle().await;
    assert_eq!(rig.openings(), guards);
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_on_an_orphans_address_leaves_its_security_rules() {
    let mut rig = Rig::new().await;
    rig.apply(service("gone", &[80], &[&FIXED[..], &GUARDED].concat()));
    rig.settle().await;
    rig.force_delete("gone");
    rig.apply(service("new", &[81], &FIXED));
    rig.settle().await;
    assert_eq!(rig.address("new"), "10.224.0.50");
    // A denial of every port would shut the newcomer out.
    assert_eq!(rig.openings(), ["Allow 10.1.0.0/16 > 10.224.0.50:80", "Deny * > 10.224.0.50:80"]);
}

#[tokio::test(start_paused = true)]
async fn an_orphans_frontend_without_rules_is_closed_and_outlasts_a_service_pinned_to_it() {
    let mut rig = Rig::new().await;
    rig.sim.seed([own_ip("mine", "198.19.0.1")]).unwrap();
    let pin = (IPV4, "198.19.0.1");
    rig.apply(service("gone", &[80], &[&[pin], &GUARDED[..]].concat()));
    rig.settle().await;
    rig.force_delete("gone");
    rig.edit("loadBalancers/kubernetes", "loadBalancingRules", Vec::clear);
    rig.restart().await;
    rig.apply(service("refused", &[81], &[pin, BAD]));
    rig.settle().await;
    rig.delete("refused");
    rig.settle().await;
    let orphans: Vec<_> = rig.plan.orphans.iter().map(|it| it.kind).collect();
    assert_eq!((orphans, rig.openings()), (vec![OrphanKind::Frontend, OrphanKind::Probe], vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_rule_to_a_node_port_goes_before_that_ports_next_user_is_opened() {
    for (successor, is_fragile) in
        [(INTERNAL, "true"), (INTERNAL, "false")].into_iter().zip([true, false])
    {
        let mut rig = Rig::new().await;
        rig.apply(on_node_port("api", &GUARDED));
        rig.settle().await;
        rig.force_delete("api");
        rig.settle().await;
        let has_rule = |rig: &Rig| kinds(rig).contains(&OrphanKind::Rule);
        assert!(has_rule(&rig));

        rig.sim.inject(put(sim::Effect::reply(409, "ScopeLocked"), "/loadBalancers/"));
        rig.apply(on_node_port("next", &[successor, (RANGES, "0.0.0.0/0")]));
        rig.run_for(30 * SECOND).await;
        assert!(has_rule(&rig) && !rig.is_ready("next"));
        assert!(!rig.openings().iter().any(|it| it.contains("0.0.0.0/0")), "{:#?}", rig.openings());

        rig.sim.clear_faults();
        rig.is_fragile = is_fragile;
        assert!(
            rig.run_until(120 * SECOND, |it| it.is_ready("next")).await,
            "{:#?}",
            rig.summary()
        );
        rig.is_fragile = false;
        rig.assert_quiet().await;
        assert_eq!(kinds(&rig), [OrphanKind::Frontend, OrphanKind::PublicIp]);
    }
}
