//! Which load balancer serves a Service, in every kind of cluster.

use serde_json::{Value, json};
use sim::cluster::{Cluster, network_id};

use crate::rig::*;
use crate::unreadable::garble;

const MODE: &str = "azure-load-balancer-mode";
const CONFIGURATIONS: &str = "azure-load-balancer-configurations";

fn home(rig: &Rig, name: &str) -> String {
    rig.names("loadBalancers")
        .into_iter()
        .filter(|balancer| !rig.ports(name, balancer).is_empty())
        .collect::<Vec<_>>()
        .join(" ")
}

async fn basic() -> Rig {
    let cluster = Cluster::new()
        .availability_set("as1", 1)
        .availability_set("as2", 1)
        .availability_set("as3", 1)
        .availability_set("boss", 1);
    let mut rig = Rig::of(&cluster, json!({"vmType": "standard", "loadBalancerSku": "basic", "primaryAvailabilitySetName": "as1", "maximumLoadBalancerRuleCount": 3})).await;
    rig.label_node("boss-0", json!({"node-role.kubernetes.io/master": ""}));
    rig
}

async fn several(second: Value) -> Rig {
    let mut lb2 = json!({"name": "lb2", "primaryVMSet": "two"});
    lb2.as_object_mut().unwrap().extend(second.as_object().cloned().unwrap());
    let keys = json!({
        "loadBalancerBackendPoolConfigurationType": "nodeIP",
        "multipleStandardLoadBalancerConfigurations": [{"name": "kubernetes", "primaryVMSet": "one"}, lb2],
    });
    Rig::of(&Cluster::new().scale_set("one", 1).scale_set("two", 1).scale_set("spare", 2), keys)
        .await
}

#[tokio::test(start_paused = true)]
async fn the_mode_picks_a_set_without_a_balancer_and_then_the_least_used() {
    let mut rig = basic().await;
    for (name, ports, mode, expected) in [
        ("a", &[80, 81][..], "AS3, as2", "as2"),
        ("b", &[80], "as2,as3", "as3"),
        ("c", &[80, 81, 82], "__AUTO__", "kubernetes"),
        ("d", &[80], "__auto__", "as3"),
    ] {
        rig.apply(service(name, ports, &[(MODE, mode)]));
        rig.settle().await;
        assert_eq!(home(&rig, name), expected, "{name}: {:#?}", rig.summary());
    }
    assert_eq!(rig.members("as3", "kubernetes"), ["as3-0-nic"]);
    for (mode, cause) in
        [("as2,as9", "as9"), ("boss", "boss"), ("as1", "maximumLoadBalancerRuleCount")]
    {
        rig.apply(service("e", &[80], &[(MODE, mode)]));
        rig.settle().await;
        rig.assert_refused("e", cause);
    }
    rig.assert_quiet().await;

    let address = rig.address("a");
    rig.apply(service("a", &[80], &[(MODE, "as3")]));
    rig.settle().await;
    assert_eq!(
        (home(&rig, "a"), rig.address("a"), rig.names("loadBalancers").len()),
        ("as3".into(), address, 2)
    );
    rig.assert_leaks_nothing().await;
}

#[tokio::test(start_paused = true)]
async fn a_basic_ipv6_address_is_reported_once_azure_assigns_it() {
    let keys = json!({"loadBalancerSku": "basic", "primaryScaleSetName": "pool"});
    let mut rig = Rig::of(&Cluster::new().dual_stack().scale_set("pool", 1), keys).await;
    rig.apply(with(service("web", &[80], &[]), "spec", "ipFamilies", json!(["IPv4", "IPv6"])));
    rig.settle().await;
    assert_eq!((rig.address("web").as_str(), rig.openings().len()), ("198.18.0.4 2001:db8::4", 2));
    rig.assert_leaks_nothing().await;
}

#[tokio::test(start_paused = true)]
async fn a_basic_balancer_is_not_replaced_because_the_configuration_says_standard() {
    let mut rig = basic().await;
    rig.apply(service("web", &[80], &[]));
    rig.settle().await;
    rig.sim.clear_calls();
    rig.reconfigure(json!({"vmType": "standard"})).await;
    rig.apply(service("new", &[80], &[]));
    rig.settle().await;
    rig.assert_refused("web", "Basic SKU");
    rig.assert_refused("new", "loadBalancerSku");
    assert_eq!(rig.writes(), Vec::<String>::new());
    rig.assert_leaks_nothing().await;
}

#[tokio::test(start_paused = true)]
async fn a_burst_is_spread_over_the_balancers_and_so_are_the_nodes() {
    let mut rig = several(json!({})).await;
    let names: Vec<_> = (0..6).map(|number| format!("web{number}")).collect();
    names.iter().for_each(|name| rig.apply(service(name, &[80], &[])));
    rig.settle().await;
    assert_eq!(
        names.iter().map(|name| home(&rig, name)).collect::<Vec<_>>(),
        ["kubernetes", "lb2"].repeat(3)
    );
    for (balancer, node) in [("kubernetes", "one000000"), ("lb2", "two000000")] {
        let members = rig.members(balancer, "kubernetes");
        assert!(members.len() == 2 && members.contains(&rig.node_address(node)), "{members:?}");
    }
    rig.assert_quiet().await;
    rig.assert_leaks_nothing().await;
}

#[tokio::test(start_paused = true)]
async fn selectors_choose_the_balancer_of_a_service_and_of_a_node() {
    let selector = json!({"matchLabels": {"tier": "gold"}});
    let mut rig = several(json!({"serviceLabelSelector": selector, "serviceNamespaceSelector": selector, "nodeSelector": selector})).await;
    rig.label_node("spare000001", json!({"tier": "gold"}));
    rig.reconciler.set_namespace("default".into(), Ok([("tier".into(), "gold".into())].into()));
    rig.apply(with(service("gold", &[80], &[]), "metadata", "labels", json!({"tier": "gold"})));
    rig.apply(service("plain", &[80], &[]));
    rig.apply(service("pushy", &[80], &[(CONFIGURATIONS, "lb2")]));
    rig.apply(service("lost", &[80], &[(CONFIGURATIONS, "lb9")]));
    rig.settle().await;
    assert_eq!([home(&rig, "gold"), home(&rig, "plain")], ["lb2", "kubernetes"]);
    rig.assert_refused("pushy", "selector");
    rig.assert_refused("lost", CONFIGURATIONS);
    assert_eq!(
        rig.members("lb2", "kubernetes"),
        [rig.node_address("two000000"), rig.node_address("spare000001")]
    );

    let address = rig.address("gold");
    rig.reconciler.set_namespace("default".into(), Ok([].into()));
    rig.settle().await;
    assert_eq!((home(&rig, "gold"), rig.address("gold")), ("kubernetes".into(), address));
}

#[tokio::test(start_paused = true)]
async fn a_closed_balancer_takes_no_new_service() {
    let mut rig = several(json!({"allowServicePlacement": false})).await;
    for name in ["a", "b"] {
        rig.apply(service(name, &[80], &[]));
    }
    rig.settle().await;
    assert_eq!(rig.names("loadBalancers"), ["kubernetes"]);
}

#[tokio::test(start_paused = true)]
async fn an_address_survives_a_move_and_a_shared_one_blocks_it() {
    for (kind, suffix) in [("false", ""), ("true", "-internal")] {
        let mut rig = several(json!({})).await;
        let on = |balancer| {
            service(
                "a",
                &[80],
                &[
                    (INTERNAL, kind),
                    (CONFIGURATIONS, balancer),
                    (RANGES, "10.1.0.0/16"),
                    (DENY, "true"),
                ],
            )
        };
        rig.apply(on("kubernetes"));
        rig.promises.guard(&rig.id("a"));
        rig.settle().await;
        let (address, openings) = (rig.address("a"), rig.openings());
        rig.apply(on("lb2"));
        rig.settle().await;
        assert_eq!(
            (home(&rig, "a"), rig.address("a"), rig.openings()),
            (format!("lb2{suffix}"), address.clone(), openings)
        );

        rig.apply(service("b", &[443], &[(INTERNAL, kind), (IPV4, &address)]));
        rig.settle().await;
        assert_eq!(home(&rig, "b"), format!("lb2{suffix}"));
        rig.apply(on("kubernetes"));
        rig.settle().await;
        rig.assert_refused("a", "cannot move");
        assert_eq!(home(&rig, "a"), format!("lb2{suffix}"));

        let ruleless = [(INTERNAL, kind), (IPV4, &address), ("port_443_no_lb_rule", "true")];
        rig.apply(service("b", &[443], &ruleless));
        rig.settle().await;
        rig.assert_refused("a", "Service default/b shares it");
        rig.assert_leaks_nothing().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_local_service_has_a_pool_of_its_endpoints_nodes() {
    let mut rig = several(json!({})).await;
    rig.label_node("spare000000", json!({"node-role.kubernetes.io/control-plane": ""}));
    let web = service("web", &[80], &[]);
    rig.apply(with(
        with(web.clone(), "spec", "externalTrafficPolicy", "Local".into()),
        "spec",
        "healthCheckNodePort",
        32000.into(),
    ));
    for nodes in [&["one000000", "spare000000"][..], &["two000000"], &[]] {
        rig.reconciler.set_endpoints(
            "default/web".into(),
            Some(nodes.iter().map(ToString::to_string).collect()),
        );
        rig.settle().await;
        assert_eq!(
            rig.members("kubernetes", "default-web"),
            nodes.iter().map(|node| rig.node_address(node)).collect::<Vec<_>>()
        );
    }
    rig.apply(web);
    rig.settle().await;
    let balancer = rig.get("loadBalancers/kubernetes");
    assert_eq!(
        texts(items(&balancer["properties"]["backendAddressPools"]).map(|pool| &pool["name"])),
        ["kubernetes"]
    );
}

#[tokio::test(start_paused = true)]
async fn a_new_balancer_name_moves_services_with_their_addresses() {
    let mut rig = Rig::new().await;
    rig.apply(service("web", &[80], &[]));
    rig.settle().await;
    rig.reconfigure(json!({"loadBalancerName": "edge"})).await;
    rig.settle().await;
    assert_eq!(
        (rig.names("loadBalancers"), rig.address("web")),
        (vec!["edge".to_owned()], "198.18.0.4".into())
    );
    assert_eq!(rig.members("edge", "kubernetes"), ["pool/0", "pool/1"]);
}

#[tokio::test(start_paused = true)]
async fn network_resources_may_be_in_other_groups_and_another_subscription() {
    const OURS: &str = "/subscriptions/00000000-0000-0000-0000-000000000001/resourceGroups/rg/providers/Microsoft.Network/";
    const NETWORK: &str = "00000000-0000-0000-0000-000000000002";
    let theirs = |group| {
        format!("/subscriptions/{NETWORK}/resourceGroups/{group}/providers/Microsoft.Network/")
    };
    let cluster = Cluster::new().scale_set("pool", 1);
    let mut resources = cluster.resources();
    resources.extend([own_ip("in-rg", "198.19.0.1"), own_ip("in-edge", "198.19.0.2")]);
    let mut text = Value::from(resources).to_string();
    for (path, group) in [
        ("virtualNetworks", "net"),
        ("networkSecurityGroups", "guard"),
        ("publicIPAddresses/in-rg", "rg"),
        ("publicIPAddresses/in-edge", "edge"),
    ] {
        text = text.replace(&format!("{OURS}{path}"), &format!("{}{path}", theirs(group)));
    }
    let keys = json!({"networkResourceSubscriptionID": NETWORK, "vnetResourceGroup": "net", "securityGroupResourceGroup": "guard", "loadBalancerResourceGroup": "edge"});
    let mut rig =
        Rig::from_parts(serde_json::from_str(&text).unwrap(), cluster.nodes(), keys).await;
    rig.apply(service("web", &[80], &[]));
    rig.apply(service("db", &[80], &[(INTERNAL, "true")]));
    rig.settle().await;
    let get =
        |group, path: &str| rig.sim.get(&format!("{}{path}", theirs(group))).unwrap().to_string();
    assert!(get("guard", "networkSecurityGroups/nsg").contains(&rig.address("web")));
    assert!(
        get("rg", &format!("publicIPAddresses/kubernetes-{}", rig.id("web")))
            .contains(&rig.address("web"))
    );
    assert!(get("edge", "loadBalancers/kubernetes-internal").contains("/pool/virtualMachines/0/"));
    rig.assert_leaks_nothing().await;
}

#[tokio::test(start_paused = true)]
async fn an_edge_zone_takes_the_place_of_zones() {
    let keys = json!({"extendedLocationName": "losangeles", "extendedLocationType": "EdgeZone"});
    let mut rig = Rig::of(&Cluster::new().scale_set("pool", 1), keys).await;
    rig.apply(service("web", &[80], &[]));
    rig.apply(service("db", &[80], &[(INTERNAL, "true")]));
    rig.settle().await;
    for path in [
        format!("publicIPAddresses/kubernetes-{}", rig.id("web")),
        "loadBalancers/kubernetes-internal".into(),
    ] {
        assert_eq!(
            rig.get(&path)["extendedLocation"],
            json!({"name": "losangeles", "type": "EdgeZone"})
        );
        assert!(!rig.get(&path).to_string().contains("zones"));
    }
}

#[tokio::test(start_paused = true)]
async fn azure_stack_hub_gets_its_api_versions_and_no_zones() {
    let mut rig = Rig::of(
        &Cluster::new().scale_set("pool", 1),
        json!({"loadBalancerSku": "basic", "primaryScaleSetName": "pool"}),
    )
    .await;
    std::sync::Arc::make_mut(&mut rig.settings.config).azure_stack = true;
    rig.restart().await;
    rig.apply(service("web", &[80], &[]));
    rig.settle().await;
    assert!(rig.is_ready("web"));
    for call in rig
        .sim
        .calls()
        .iter()
        .filter(|call| matches!(call.kind, sim::CallKind::Read | sim::CallKind::Write))
    {
        let version =
            if call.path.contains("Microsoft.Network") { "2018-11-01" } else { "2019-07-01" };
        assert!(call.query.contains(version), "{call:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn sctp_is_asked_for_as_upstream_does_and_served_with_ha_ports() {
    let mut rig = Rig::new().await;
    let hss = |ha_ports| {
        let annotations = [
            (INTERNAL, "true"),
            (RANGES, "10.1.0.0/16"),
            ("azure-load-balancer-enable-high-availability-ports", ha_ports),
        ];
        with(
            service("hss", &[], &annotations),
            "spec",
            "ports",
            json!([{"protocol": "SCTP", "port": 3868, "nodePort": 30001}]),
        )
    };
    rig.apply(hss("false"));
    assert!(rig.run_until(SECOND, |rig| !rig.plan.writes.is_empty()).await);
    let reconcile::Action::Put(body) = &rig.plan.writes[0].action else {
        panic!("{:?}", rig.plan.writes)
    };
    let asked = &body["properties"]["loadBalancingRules"][0]["properties"];
    assert_eq!((&asked["protocol"], &asked["frontendPort"]), (&json!("All"), &json!(3868)));

    rig.apply(hss("true"));
    rig.settle().await;
    let rule = rig.get(&format!(
        "loadBalancers/kubernetes-internal/loadBalancingRules/{}-SCTP-3868",
        rig.id("hss")
    ));
    assert_eq!(rule["properties"]["protocol"], "All", "{:#?}", rig.summary());
    assert_eq!(
        rig.get("networkSecurityGroups/nsg")["properties"]["securityRules"][0]["properties"]["protocol"],
        "*"
    );
}

#[tokio::test(start_paused = true)]
async fn two_services_can_swap_balancers() {
    let mut rig = several(json!({})).await;
    rig.apply(service("a", &[80], &[(CONFIGURATIONS, "kubernetes")]));
    rig.apply(service("b", &[80], &[(CONFIGURATIONS, "lb2")]));
    rig.settle().await;
    rig.sim.clear_calls();
    rig.apply(service("a", &[80], &[(CONFIGURATIONS, "lb2")]));
    rig.apply(service("b", &[80], &[(CONFIGURATIONS, "kubernetes")]));
    rig.run_for(1800 * SECOND).await;
    let ports = ["a", "b"].map(|it| ["kubernetes", "lb2"].map(|lb| rig.ports(it, lb)));
    assert!(rig.is_ready("a") && rig.is_ready("b"), "{ports:?} {:?}", rig.summary());
}

#[tokio::test(start_paused = true)]
async fn a_node_that_an_idle_pool_lists_too_stays_where_it_serves() {
    let keys = json!({
        "vmType": "standard",
        "loadBalancerBackendPoolConfigurationType": "nodeIP",
        "multipleStandardLoadBalancerConfigurations":
            [{"name": "kubernetes", "primaryVMSet": "one"}, {"name": "lb2", "primaryVMSet": "two"}],
    });
    let sets = Cluster::new().availability_set("one", 1).availability_set("two", 1);
    let mut rig = Rig::of(&sets.availability_set("spare", 1), keys).await;
    rig.apply(service("web", &[80], &[(CONFIGURATIONS, "lb2")]));
    rig.settle().await;
    let members = rig.members("lb2", "kubernetes");
    assert_eq!(members.len(), 3);

    let listed = members.iter().map(|it| json!({"name": it, "properties": {"ipAddress": it}}));
    let listed = json!({"loadBalancerBackendAddresses": Value::from_iter(listed)});
    let idle = json!({
        "id": network_id("loadBalancers/kubernetes"), "sku": {"name": "Standard"},
        "properties": {"backendAddressPools": [{"name": "kubernetes", "properties": listed}]},
    });
    rig.sim.seed([idle]).unwrap();
    // One Node's set is unknown, and the other's is no load balancer's own.
    garble(&rig.sim, &rig.machine("two-0"));
    rig.restart().await;
    rig.settle().await;
    let stayed = ["two-0", "spare-0"].map(|it| rig.node_address(it));
    assert_eq!(rig.members("lb2", "kubernetes"), stayed);
}

#[tokio::test(start_paused = true)]
async fn a_node_that_returns_while_it_is_taken_out_does_not_fill_its_pool() {
    let mut rig = several(json!({"nodeSelector": {"matchLabels": {"tier": "gold"}}})).await;
    rig.apply(service("web", &[80], &[(CONFIGURATIONS, "lb2")]));
    rig.settle().await;
    rig.sim.inject(put(sim::Effect::SlowOperation(30 * SECOND), "/backendAddressPools/").times(1));
    // Its status goes on saying that it is ready.
    rig.loses_patches = true;
    rig.label_node(
        "two000000",
        json!({"node.kubernetes.io/exclude-from-external-load-balancers": "true"}),
    );
    rig.run_for(5 * SECOND).await;
    rig.label_node("two000000", json!({}));
    assert!(!rig.run_until(20 * SECOND, |rig| rig.is_ready("web")).await, "{:#?}", rig.summary());
    assert!(rig.run_until(60 * SECOND, |rig| rig.is_ready("web")).await, "{:#?}", rig.summary());
}
