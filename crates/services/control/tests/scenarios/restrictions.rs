//! What looks like a restriction never opens a Service, and a restriction harms nobody else.

use serde_json::{Value, json};
use sim::cluster::{Cluster, network_id};

use crate::rig::*;

const OFFICE: &str = "203.0.113.0/24";
const TAGS: &str = "azure-allowed-service-tags";
const NO_RULES: &str = "azure-disable-load-balancer-nsg-rule";
const SUBNET: &str = "azure-load-balancer-internal-subnet";

fn with_key(mut service: Value, key: &str, value: &str) -> Value {
    service["metadata"]["annotations"][key] = value.into();
    service
}

#[tokio::test(start_paused = true)]
async fn a_new_service_with_an_unreadable_restriction_gets_nothing() {
    let web = |key, value| service("web", &[80], &[(key, value)]);
    let prefixed = "service.kubernetes.io/azure-load-balancer-internal";
    let cases = [
        (web("azure-loadbalancer-internal", "true"), INTERNAL),
        (with_key(service("web", &[80], &[]), prefixed, "true"), INTERNAL),
        (web(INTERNAL, "yes"), INTERNAL),
        (web(INTERNAL, ""), INTERNAL),
        (web(SUBNET, "ilb"), INTERNAL),
        (web("azure-allowed-ip-range", OFFICE), RANGES),
        (web("azure-allowed-service-tag", "ApiManagement"), TAGS),
        (web("azure-deny-all", "true"), DENY),
        (web(DENY, "1"), DENY),
        (web(NO_RULES, "yes"), NO_RULES),
        (web("port_80_no_lb_rule", "yes"), "port_80_no_lb_rule"),
        (web("port_80_nolb_rule", "true"), "port_80_no_lb_rule"),
    ];
    let mut rig = Rig::new().await;
    for (service, meant) in cases {
        rig.apply(service.clone());
        rig.settle().await;
        rig.assert_refused("web", &format!("service.beta.kubernetes.io/{meant}"));
        assert_eq!(rig.writes(), Vec::<String>::new(), "{service}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_internal_service_stays_private_and_serving_through_a_slip() {
    let mut rig = Rig::new().await;
    rig.apply(service("db", &[80], &[(INTERNAL, "True")]));
    rig.settle().await;
    assert_eq!(rig.ports("db", "kubernetes-internal"), [80]);
    rig.sim.clear_calls();
    for slip in [(INTERNAL, "yes"), (INTERNAL, "no"), ("azure-loadbalancer-internal", "true")] {
        rig.apply(service("db", &[80], &[slip]));
        rig.settle().await;
        rig.assert_refused("db", INTERNAL);
        assert_eq!(rig.writes(), Vec::<String>::new(), "{slip:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_unreadable_restriction_closes_an_open_service() {
    let narrowed = [format!("Allow {OFFICE} > 198.18.0.4:80")];
    let slips: [(_, &[String]); 4] = [
        ((INTERNAL, "yes"), &[]),
        (("azure-loadbalancer-internal", "true"), &[]),
        ((NO_RULES, "on"), &[]),
        (("azure-allowed-ip-range", OFFICE), &narrowed),
    ];
    let mut rig = Rig::new().await;
    for (slip, openings) in slips {
        rig.apply(service("web", &[80], &[]));
        rig.settle().await;
        assert_eq!(rig.openings(), ["Allow Internet > 198.18.0.4:80"]);
        rig.apply(service("web", &[80], &[slip]));
        rig.settle().await;
        assert_eq!(rig.openings(), openings, "{slip:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn service_tags_get_the_deny_rule_too() {
    let mut rig = Rig::new().await;
    rig.apply(service("db", &[80], &[(INTERNAL, "true"), (TAGS, "ApiManagement"), (DENY, "true")]));
    rig.promises.guard(&rig.id("db"));
    rig.settle().await;
    let address = rig.address("db");
    assert_eq!(
        rig.openings(),
        [format!("Allow ApiManagement > {address}:80"), format!("Deny * > {address}:*")]
    );
}

#[tokio::test(start_paused = true)]
async fn a_bare_address_is_that_one_host() {
    let mut rig = Rig::new().await;
    rig.apply(service("web", &[80], &[(RANGES, "192.0.2.1, 2001:db8::1")]));
    rig.settle().await;
    assert_eq!(rig.openings(), ["Allow 192.0.2.1/32 > 198.18.0.4:80"]);
}

#[tokio::test(start_paused = true)]
async fn without_floating_ip_only_the_services_node_ports_are_denied() {
    let typo = format!("{OFFICE},office");
    let restrictions: [&[_]; 3] = [
        &[NO_FLOAT, (RANGES, OFFICE), (DENY, "true")],
        &[NO_FLOAT, (RANGES, &typo)],
        &[NO_FLOAT, (RANGES, &typo), BAD],
    ];
    for restriction in restrictions {
        let mut rig = Rig::of(&Cluster::new().scale_set("pool", 1), json!({})).await;
        let web = service("web", &[80], &[NO_FLOAT]);
        let node_port = &web["spec"]["ports"][0]["nodePort"];
        let at = format!("{}:{node_port}", rig.node_address("pool000000"));
        rig.apply(web.clone());
        rig.settle().await;
        rig.apply(service("web", &[80], restriction));
        rig.settle().await;
        let expected =
            [format!("Allow {OFFICE}"), "Allow AzureLoadBalancer".into(), "Deny *".into()];
        assert_eq!(rig.openings(), expected.map(|it| format!("{it} > {at}")), "{restriction:?}");
        rig.assert_quiet().await;
        rig.assert_leaks_nothing().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_deny_rule_that_cuts_the_nodes_off_is_replaced() {
    for last in [(DENY, "true"), BAD] {
        let mut rig = Rig::of(&Cluster::new().scale_set("pool", 1), json!({})).await;
        rig.apply(service("web", &[80], &[NO_FLOAT, (RANGES, OFFICE)]));
        rig.settle().await;
        let node = rig.node_address("pool000000");
        let deny_all = json!({"name": "k8s-azure-lb_deny-all_IPv4", "properties": {
            "access": "Deny", "direction": "Inbound", "protocol": "*", "priority": 4095,
            "sourceAddressPrefix": "*", "sourcePortRange": "*", "destinationPortRange": "*",
            "destinationAddressPrefix": node,
        }});
        rig.edit("networkSecurityGroups/nsg", "securityRules", |rules| rules.push(deny_all));
        rig.apply(service("web", &[80], &[NO_FLOAT, (RANGES, OFFICE), (DENY, "true"), last]));
        rig.restart().await;
        rig.settle().await;
        let denied: Vec<_> =
            rig.openings().into_iter().filter(|it| it.starts_with("Deny")).collect();
        assert!(matches!(&denied[..], [one] if !one.ends_with('*')), "{denied:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_additional_address_is_denied_on_the_services_ports_only() {
    let mut rig = Rig::new().await;
    let node = rig.node_address("pool000000");
    let additional = ("azure-additional-public-ips", &*node);
    rig.apply(service("web", &[80], &[additional, (RANGES, OFFICE), (DENY, "true")]));
    rig.settle().await;
    let denied: Vec<_> = rig.openings().into_iter().filter(|it| it.starts_with("Deny")).collect();
    assert_eq!(denied, [format!("Deny * > {node}:80"), "Deny * > 198.18.0.4:*".into()]);
}

#[tokio::test(start_paused = true)]
async fn an_additional_address_keeps_its_owners_other_ports() {
    let denying = [("azure-additional-public-ips", "198.19.5.5"), (RANGES, OFFICE), (DENY, "true")];
    for (more, ports) in [(&[][..], &["80"][..]), (&[NO_FLOAT], &["30364", "80"])] {
        let mut rig = Rig::new().await;
        rig.apply(service("web", &[80], &[&denying, more].concat()));
        rig.settle().await;
        let openings = rig.openings();
        let denied = openings.iter().filter_map(|it| it.strip_prefix("Deny * > 198.19.5.5:"));
        assert_eq!(Vec::from_iter(denied), ports, "{openings:#?}");
        rig.assert_leaks_nothing().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_company_tag_named_service_leaves_the_ip_the_users() {
    let taken_over = json!({"service": "payments", "k8s-azure-service": "payments,default/web"});
    for tags in [json!({"service": "payments"}), json!({"Service": "default/web"}), taken_over] {
        let mut rig = Rig::of(&Cluster::new().scale_set("pool", 1), json!({"tags": "a=b"})).await;
        let mut ip = own_ip("mine", "198.19.0.1");
        ip["tags"] = tags.clone();
        rig.sim.seed([ip]).unwrap();
        rig.apply(service("web", &[80], &[("azure-pip-name", "mine")]));
        rig.settle().await;
        assert_eq!(rig.address("web"), "198.19.0.1");
        rig.delete("web");
        rig.settle().await;
        assert!(!rig.has("web"));
        assert!(!rig.writes().iter().any(|it| it.contains("publicIPAddresses")), "{tags}");
        assert_eq!(rig.sim.get(&network_id("publicIPAddresses/mine")).unwrap()["tags"], tags);
    }
}

#[tokio::test(start_paused = true)]
async fn control_plane_nodes_join_pools_of_addresses_if_the_configuration_says_so() {
    for (is_excluded, members) in [(true, 1), (false, 2)] {
        let keys = json!({
            "loadBalancerBackendPoolConfigurationType": "nodeIP",
            "excludeMasterFromStandardLB": is_excluded,
        });
        let mut rig = Rig::of(&Cluster::new().scale_set("pool", 2), keys).await;
        rig.label_node("pool000000", json!({"node-role.kubernetes.io/control-plane": ""}));
        rig.apply(service("web", &[80], &[]));
        rig.settle().await;
        assert_eq!(rig.members("kubernetes", "kubernetes").len(), members);
    }
}

#[tokio::test(start_paused = true)]
async fn a_list_under_a_key_that_only_hints_at_ranges_admits_nobody() {
    let mut rig = Rig::new().await;
    rig.apply(service("web", &[80], &[]));
    rig.settle().await;
    rig.apply(service("web", &[80], &[("azure-blocked-ip-ranges", OFFICE)]));
    rig.settle().await;
    assert_eq!(rig.openings(), ["Deny * > 198.18.0.4:*"]);
}

#[tokio::test(start_paused = true)]
async fn an_unreadable_wish_for_no_rule_takes_the_rule_of_a_running_service() {
    for slip in [("port_80_no_lb_rule", "yes"), ("port_80_nolb_rule", "true")] {
        let mut rig = Rig::new().await;
        rig.apply(service("web", &[80, 443], &[]));
        rig.settle().await;
        rig.apply(service("web", &[80, 443], &[slip]));
        rig.run_for(10 * SECOND).await;
        assert_eq!(rig.ports("web", "kubernetes"), [443]);
        rig.assert_quiet().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_neighbours_port_without_a_rule_does_not_open_a_restricted_one() {
    let pin = (IPV4, "198.19.0.1");
    let both = [
        service("strict", &[80], &[pin, (RANGES, OFFICE)]),
        service("lax", &[80, 81], &[pin, ("port_80_no_lb_rule", "true")]),
    ];
    for order in [[0, 1], [1, 0]] {
        let mut rig = Rig::new().await;
        rig.sim.seed([own_ip("mine", pin.1)]).unwrap();
        for position in order {
            rig.apply(both[position].clone());
            rig.settle().await;
        }
        rig.assert_refused("lax", "restricts that port");
        assert!(rig.is_ready("strict") && !crate::traffic::admits_anyone(&rig, pin.1, 80));
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_has_its_deny_entry_from_before_it_joins_until_it_has_left() {
    for keys in [json!({}), json!({"loadBalancerBackendPoolConfigurationType": "nodeIP"})] {
        let cluster = sim::cluster::Cluster::new().availability_set("as", 3);
        let mut rig = Rig::from_parts(cluster.resources(), cluster.nodes()[..2].into(), keys).await;
        rig.apply(service("web", &[80], &[GUARDED[0], GUARDED[1], NO_FLOAT]));
        rig.settle().await;
        let counts = |rig: &Rig| (rig.members("kubernetes", "kubernetes").len(), denied(rig).len());
        let refusal = || sim::Effect::reply(503, "ServiceUnavailable");

        rig.sim.inject(put(refusal(), "/networkSecurityGroups/"));
        rig.set_node(cluster.nodes().remove(2));
        rig.run_for(20 * SECOND).await;
        assert_eq!(counts(&rig), (2, 2));
        rig.sim.clear_faults();
        rig.run_for(70 * SECOND).await;
        assert_eq!(counts(&rig), (3, 3));

        rig.sim.inject(put(refusal(), "/networkInterfaces/"));
        rig.sim.inject(put(refusal(), "/loadBalancers/"));
        rig.remove_node("as-2");
        rig.run_for(20 * SECOND).await;
        assert_eq!(counts(&rig), (3, 3));
        rig.sim.clear_faults();
        rig.run_for(70 * SECOND).await;
        assert_eq!(counts(&rig), (2, 2));
    }
}

#[tokio::test(start_paused = true)]
async fn a_public_service_that_cannot_become_internal_is_closed() {
    let taken = Rig::new().await.node_address("pool000000");
    for slip in [BAD, (SUBNET, "missing"), (IPV4, &taken)] {
        let mut rig = Rig::new().await;
        rig.apply(service("web", &[80], &[]));
        rig.settle().await;
        rig.apply(service("web", &[80], &[(INTERNAL, "true"), slip]));
        rig.run_for(30 * SECOND).await;
        assert_eq!((rig.is_ready("web"), rig.openings()), (false, vec![]), "{slip:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_port_that_a_service_no_longer_holds_is_closed() {
    let node_ports = |rig: &Rig| {
        let openings = rig.openings();
        let ports = openings.iter().map(|it| it.rsplit(':').next().unwrap().to_owned());
        Vec::from_iter(std::collections::BTreeSet::from_iter(ports))
    };
    let mut rig = Rig::new().await;
    rig.apply(service("web", &[80, 443], &[NO_FLOAT]));
    rig.settle().await;
    let ports = json!([{"protocol": "TCP", "port": 80, "nodePort": 32000}]);
    rig.apply(with(service("web", &[], &[NO_FLOAT, BAD]), "spec", "ports", ports));
    rig.run_for(10 * SECOND).await;
    assert_eq!(
        (rig.ports("web", "kubernetes"), node_ports(&rig)),
        (vec![80], vec!["32000".into()])
    );
    rig.force_delete("web");
    rig.run_for(10 * SECOND).await;
    assert_eq!(rig.openings(), Vec::<String>::new());
}
