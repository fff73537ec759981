//! A bad Service is refused by name, keeps what it had, spares the rest and can be deleted.

use serde_json::json;
use sim::{Effect, Fault};

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn a_bad_edit_names_its_field_and_changes_nothing() {
    let internal = (INTERNAL, "true");
    let edits: &[&[(&str, &str)]] = &[
        &[("azure-load-balancer-tcp-idle-timeout", "3")],
        &[("azure-load-balancer-tcp-idle-timeout", "ten")],
        &[("azure-load-balancer-health-probe-interval", "1")],
        &[
            ("azure-load-balancer-health-probe-num-of-probe", "20"),
            ("azure-load-balancer-health-probe-interval", "10"),
        ],
        &[("port_443_health-probe_port", "nameless")],
        &[(IPV4, "198.19.9.9")],
        &[(IPV4, "10.0.0.1")],
        &[(IPV4, "2001:db8::1")],
        &[(IPV4, "192.168.0.1"), internal],
        &[("azure-pip-name", "nowhere")],
        &[("azure-pip-name", "../loadBalancers/kubernetes")],
        &[("azure-pip-prefix-id", "block")],
        &[("azure-load-balancer-resource-group", "rg/providers?x=")],
        &[("azure-load-balancer-internal-subnet", "nowhere"), internal],
        &[("azure-additional-public-ips", "198.19.5.5;198.19.5.6")],
        &[("azure-dns-label-name", "shop.example.com")],
        &[("azure-pls-create", "true")],
        &[
            ("azure-pls-ip-configuration-ip-address-count", "9"),
            ("azure-pls-create", "true"),
            internal,
        ],
    ];
    let mut rig = Rig::new().await;
    rig.apply(service("web", &[80], &[]));
    rig.settle().await;
    rig.sim.clear_calls();
    for edit in edits {
        rig.apply(service("web", &[443], edit));
        rig.settle().await;
        rig.assert_refused("web", edit[0].0);
        if edit.contains(&internal) {
            // It was to be private, so it is closed.
            assert_eq!((rig.ports("web", "kubernetes"), rig.openings()), (vec![80], vec![]));
            rig.apply(service("web", &[80], &[]));
            rig.settle().await;
            rig.sim.clear_calls();
        }
        assert_eq!((rig.address("web"), rig.writes()), ("198.18.0.4".into(), vec![]), "{edit:?}");
    }
    rig.assert_leaks_nothing().await;
}

#[tokio::test(start_paused = true)]
async fn a_bad_spec_is_refused_by_field_and_gets_nothing() {
    let mut rig = Rig::new().await;
    let specs = [
        ("loadBalancerIP", json!("soon"), "spec.loadBalancerIP"),
        ("ports", json!([{"protocol": "SCTP", "port": 80, "nodePort": 30080}]), "SCTP"),
        ("ports", json!([{"port": 80}]), "allocateLoadBalancerNodePorts"),
        ("loadBalancerSourceRanges", json!(["192.0.2.0/24"]), "spec.loadBalancerSourceRanges"),
    ];
    for (field, value, cause) in specs {
        rig.apply(with(service("web", &[80], &[(RANGES, "203.0.113.0/24")]), "spec", field, value));
        rig.settle().await;
        rig.assert_refused("web", cause);
    }
    assert_eq!(rig.writes(), Vec::<String>::new());
}

#[tokio::test(start_paused = true)]
async fn an_unknown_annotation_is_served_with_a_suggestion() {
    let mut rig = Rig::new().await;
    rig.apply(service(
        "web",
        &[80],
        &[
            ("azure-loadbalancer-tcp-idle-timeout", "5"),
            ("port_80_health_probe_protocol", "http"),
            ("aws-load-balancer-type", "nlb"),
        ],
    ));
    rig.settle().await;
    assert!(rig.is_ready("web"));
    rig.assert_warned("web", "did you mean azure-load-balancer-tcp-idle-timeout?");
    rig.assert_warned("web", "did you mean port_80_health-probe_protocol?");
    assert_eq!(rig.plan.services[&rig.id("web")].notices.len(), 2);
}

#[tokio::test(start_paused = true)]
async fn an_ip_made_after_our_last_read_is_found_at_once() {
    let mut rig = Rig::new().await;
    rig.apply(service("a", &[80], &[]));
    rig.settle().await;
    rig.sim.seed([own_ip("mine", "198.19.0.1")]).unwrap();
    rig.apply(service("b", &[80], &[("azure-pip-name", "mine")]));
    rig.settle().await;
    assert_eq!(rig.address("b"), "198.19.0.1");
}

#[tokio::test(start_paused = true)]
async fn a_taken_static_address_leaves_the_old_one_open_through_every_retry() {
    let mut rig = Rig::new().await;
    let at = |address| {
        service("db", &[80], &[(INTERNAL, "true"), (RANGES, "10.1.0.0/16"), (IPV4, address)])
    };
    rig.apply(at("10.224.0.50"));
    rig.settle().await;
    let before = rig.openings();
    let taken = rig.node_address("pool000000");
    rig.apply(at(&taken));
    rig.settle().await;
    rig.assert_refused("db", "PrivateIPAddress");
    rig.sim.clear_calls();
    rig.run_for(120 * SECOND).await;
    assert!(rig.writes().iter().all(|write| write.contains("loadBalancers")), "{:?}", rig.writes());
    assert_eq!(
        (rig.address("db"), rig.openings(), rig.ports("db", "kubernetes-internal")),
        ("10.224.0.50".into(), before, vec![80])
    );
}

#[tokio::test(start_paused = true)]
async fn a_group_that_is_missing_or_forbidden_blocks_nobody_and_no_deletion() {
    let mut rig = Rig::new().await;
    rig.sim.inject(
        Fault::new(Effect::reply(403, "AuthorizationFailed")).path("/resourceGroups/secret/"),
    );
    rig.apply(service("a", &[80], &[("azure-load-balancer-resource-group", "secret")]));
    rig.apply(service("b", &[80], &[("azure-load-balancer-resource-group", "nowhere")]));
    rig.apply(service("c", &[80], &[]));
    rig.settle().await;
    rig.assert_refused("a", "AuthorizationFailed");
    rig.assert_refused("b", "ResourceGroupNotFound");
    assert!(rig.is_ready("c"));
    rig.assert_leaks_nothing().await;
}

#[tokio::test(start_paused = true)]
async fn a_missing_security_group_is_named_and_nothing_is_made() {
    let mut rig = Rig::new().await;
    rig.reconfigure(json!({"securityGroupName": "nowhere"})).await;
    rig.apply(service("web", &[80], &[]));
    rig.settle().await;
    rig.assert_refused("web", "securityGroupName");
    assert_eq!(rig.writes(), Vec::<String>::new());
    rig.assert_leaks_nothing().await;
}

#[tokio::test(start_paused = true)]
async fn a_refused_ip_tag_keeps_the_address() {
    let mut rig = Rig::new().await;
    rig.apply(service("web", &[80], &[]));
    rig.settle().await;
    rig.sim.clear_calls();
    rig.sim.inject(put(Effect::reply(400, "InvalidIpTag"), "/publicIPAddresses/").body("Internt"));
    rig.apply(service("web", &[80], &[("azure-pip-ip-tags", "RoutingPreference=Internt")]));
    rig.run_for(60 * SECOND).await;
    assert_eq!(
        rig.names("publicIPAddresses").len(),
        1,
        "status {} {:?}",
        rig.address("web"),
        rig.summary()
    );
}

#[tokio::test(start_paused = true)]
async fn a_port_that_the_security_group_refuses_keeps_the_old_one() {
    let mut rig = Rig::new().await;
    rig.apply(service("web", &[80], &[]));
    rig.settle().await;
    rig.sim.inject(
        put(Effect::reply(403, "RequestDisallowedByPolicy"), "/networkSecurityGroups/")
            .body("\"22\""),
    );
    rig.apply(service("web", &[22], &[]));
    rig.run_for(60 * SECOND).await;
    assert_eq!(rig.ports("web", "kubernetes"), [80], "{:?}", rig.summary());
}

#[tokio::test(start_paused = true)]
async fn a_refused_subnet_keeps_the_private_link() {
    let mut rig = Rig::new().await;
    let base = [(INTERNAL, "true"), ("azure-pls-create", "true")];
    rig.apply(service("db", &[80], &base));
    rig.settle().await;
    assert_eq!(rig.names("privateLinkServices").len(), 1, "the case is not set up");
    rig.sim.clear_calls();
    rig.sim.inject(put(Effect::reply(400, "SubnetIsFull"), "/loadBalancers/").body("subnets/ilb"));
    rig.apply(service(
        "db",
        &[80],
        &[base[0], base[1], ("azure-load-balancer-internal-subnet", "ilb")],
    ));
    rig.run_for(60 * SECOND).await;
    assert_eq!(rig.names("privateLinkServices").len(), 1, "{:?}", rig.summary());
}

#[tokio::test(start_paused = true)]
async fn two_labels_on_the_users_ip_settle() {
    let mut rig = Rig::new().await;
    rig.sim.seed([own_ip("mine", "198.19.0.1")]).unwrap();
    let on = |label| [(IPV4, "198.19.0.1"), ("azure-dns-label-name", label)];
    rig.apply(service("a", &[80], &on("first")));
    rig.settle().await;
    rig.sim.clear_calls();
    rig.apply(service("b", &[443], &on("second")));
    rig.run_for(900 * SECOND).await;
    let dns = rig.get("publicIPAddresses/mine")["properties"]["dnsSettings"].clone();
    assert!(rig.is_ready("a"), "{dns} {:?}", rig.summary());
}

#[tokio::test(start_paused = true)]
async fn a_bad_edit_during_a_port_change_keeps_a_port() {
    let mut rig = Rig::new().await;
    rig.apply(service("web", &[80], &[]));
    rig.settle().await;
    rig.sim.inject(put(Effect::reply(403, "AuthorizationFailed"), "/loadBalancers/"));
    rig.apply(service("web", &[443], &[]));
    rig.run_for(10 * SECOND).await;
    rig.sim.clear_faults();
    rig.apply(service("web", &[443], &[BAD]));
    rig.run_for(600 * SECOND).await;
    assert!(rig.is_open_beyond_443(), "{:?} {:?}", rig.ports("web", "kubernetes"), rig.openings());
}

#[tokio::test(start_paused = true)]
async fn a_bad_edit_on_top_of_a_half_applied_one_goes_back_to_the_last_applied() {
    let mut rig = Rig::new().await;
    rig.apply(service("web", &[80], &[]));
    rig.settle().await;
    rig.apply(service("web", &[81], &[]));
    assert!(rig.run_until(10 * SECOND, |rig| rig.ports("web", "kubernetes") == [81]).await);
    rig.apply(service("web", &[81], &[BAD]));
    rig.run_for(30 * SECOND).await;
    assert_eq!((rig.ports("web", "kubernetes"), rig.openings().len()), (vec![80], 1));
}

#[tokio::test(start_paused = true)]
async fn a_refused_services_probe_follows_its_traffic_policy() {
    let web = |annotations: &[(&str, &str)], health_port: Option<u16>| {
        let policy = if health_port.is_some() { "Local" } else { "Cluster" };
        let web = with(
            service("web", &[80], annotations),
            "spec",
            "externalTrafficPolicy",
            policy.into(),
        );
        with(web, "spec", "healthCheckNodePort", json!(health_port))
    };
    let node_port = web(&[], None)["spec"]["ports"][0]["nodePort"].clone();
    for (before, after) in [(Some(32000), None), (None, Some(32000)), (Some(32000), Some(32001))] {
        let mut rig = Rig::new().await;
        rig.apply(web(&[], before));
        rig.settle().await;
        rig.apply(web(&[BAD], after));
        rig.settle().await;
        rig.assert_refused("web", BAD.0);
        assert_eq!(rig.probed_ports(), [after.map_or(node_port.clone(), Into::into)]);
        rig.assert_quiet().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_refused_service_keeps_a_live_probe_whichever_node_ports_it_has() {
    let web = |has_node_port: bool, is_local: bool, annotations| {
        let mut web =
            with_node_port(service("web", &[80], annotations), has_node_port.then_some(31000));
        if is_local {
            web["spec"]["externalTrafficPolicy"] = "Local".into();
            web["spec"]["healthCheckNodePort"] = 32000.into();
        }
        web
    };
    for (had_node_port, was_local) in [(false, true), (true, true), (true, false)] {
        for (has_node_port, annotations, why, probed) in [
            (true, &[BAD][..], BAD.0, 31000),
            (false, &[BAD], BAD.0, 10256),
            (false, &[], "nodePort", 10256),
        ] {
            let mut rig = Rig::new().await;
            rig.apply(web(had_node_port, was_local, &[]));
            rig.settle().await;
            rig.apply(web(has_node_port, false, annotations));
            rig.settle().await;
            rig.assert_refused("web", why);
            assert_eq!(rig.probed_ports(), [probed], "{had_node_port} {was_local}");
            rig.assert_quiet().await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn without_floating_ip_a_refused_service_loses_just_the_rule_whose_node_port_it_gave_up() {
    let mut rig = Rig::new().await;
    let web = service("web", &[80, 443], &[NO_FLOAT]);
    rig.apply(web.clone());
    rig.settle().await;
    rig.apply(with_node_port(web, None));
    rig.settle().await;
    rig.assert_refused("web", "nodePort");
    assert_eq!((rig.ports("web", "kubernetes"), rig.probed_ports().len()), (vec![443], 1));
    rig.assert_quiet().await;
}

#[tokio::test(start_paused = true)]
async fn a_port_that_stays_is_not_probed_at_one_that_a_refused_edit_has_removed() {
    let at_port_80 = ("port_443_health-probe_port", "80");
    let mut rig = Rig::new().await;
    rig.apply(service("web", &[80, 443], &[at_port_80]));
    rig.settle().await;
    let of_port_80 = rig.probed_ports().remove(0);
    rig.apply(service("web", &[443], &[at_port_80, BAD]));
    rig.settle().await;
    assert_eq!(rig.probed_ports(), [of_port_80, 10256.into()]);
    rig.assert_quiet().await;
}

#[tokio::test(start_paused = true)]
async fn a_refused_service_is_repaired_whatever_the_order_of_its_addresses() {
    let additional = ("azure-additional-public-ips", "203.0.113.1");
    let mut rig = Rig::new().await;
    rig.apply(service("web", &[80], &[additional]));
    rig.settle().await;
    let ingress = &mut rig.services.get_mut("web").unwrap()["status"]["loadBalancer"]["ingress"];
    ingress.as_array_mut().unwrap().reverse();
    // The controller patches no status for the order alone.
    rig.loses_patches = true;
    rig.apply(service("web", &[80], &[additional, BAD]));
    rig.run_for(10 * SECOND).await;
    rig.edit("loadBalancers/kubernetes", "loadBalancingRules", Vec::clear);
    rig.run_for(600 * SECOND).await;
    assert_eq!(rig.ports("web", "kubernetes"), [80]);
}
