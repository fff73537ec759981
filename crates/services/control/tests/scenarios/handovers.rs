//! An address, a DNS label or a name passes from one holder to the next without loss.

use serde_json::{Value, json};
use sim::Effect;
use sim::cluster::Cluster;

use crate::rig::*;

const LABEL: (&str, &str) = ("azure-dns-label-name", "shop");

fn label_of(rig: &Rig, ip: &str) -> Value {
    let ip = rig.get(&format!("publicIPAddresses/{ip}"));
    ip["properties"]["dnsSettings"]["domainNameLabel"].clone()
}

fn in_families(families: &[&str]) -> Value {
    with(service("web", &[80], &[]), "spec", "ipFamilies", json!(families))
}

#[tokio::test(start_paused = true)]
async fn a_service_that_waits_for_a_dns_label_gets_it_with_the_address() {
    let mut rig = Rig::new().await;
    rig.apply(service("old", &[80], &[LABEL]));
    rig.settle().await;
    let address = rig.address("old");
    rig.apply(service("new", &[443], &[(IPV4, &address), LABEL]));
    rig.settle().await;
    rig.assert_refused("new", "holds the DNS label");
    rig.delete("old");
    rig.settle().await;
    assert_eq!(rig.address("new"), address);
    assert_eq!(label_of(&rig, &rig.names("publicIPAddresses")[0]), LABEL.1);
    rig.assert_leaks_nothing().await;
}

#[tokio::test(start_paused = true)]
async fn a_dns_label_follows_its_service_to_another_public_ip() {
    let mut rig = Rig::new().await;
    rig.sim.seed([own_ip("mine", "198.19.0.1")]).unwrap();
    rig.apply(service("web", &[80], &[LABEL]));
    rig.settle().await;
    rig.apply(service("web", &[80], &[LABEL, ("azure-pip-name", "mine")]));
    rig.settle().await;
    assert!(rig.is_ready("web"), "{:#?}", rig.summary());
    assert_eq!((&*rig.address("web"), label_of(&rig, "mine")), ("198.19.0.1", LABEL.1.into()));
    assert_eq!(rig.names("publicIPAddresses"), ["mine"]);
}

#[tokio::test(start_paused = true)]
async fn a_service_that_puts_ipv6_first_gains_and_loses_ipv4() {
    let (one, both) = (&["IPv6"][..], &["IPv6", "IPv4"][..]);
    for versions in [[one, both, one], [both, one, both]] {
        let mut rig = Rig::of(&Cluster::new().dual_stack().scale_set("pool", 1), json!({})).await;
        for families in versions {
            rig.apply(in_families(families));
            rig.settle().await;
            assert!(rig.is_ready("web"), "{families:?}: {:#?}", rig.summary());
            assert!(rig.address("web").ends_with("2001:db8::4"), "{}", rig.address("web"));
            assert_eq!(rig.names("publicIPAddresses").len(), families.len());
            rig.assert_quiet().await;
        }
        rig.assert_leaks_nothing().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_dynamic_address_keeps_its_frontend_until_it_is_closed() {
    let keys = json!({"loadBalancerSku": "basic", "primaryScaleSetName": "pool"});
    let mut rig = Rig::of(&Cluster::new().dual_stack().scale_set("pool", 1), keys).await;
    rig.apply(service("stays", &[81], &[]));
    rig.apply(in_families(&["IPv4", "IPv6"]));
    rig.settle().await;
    rig.sim.inject(put(Effect::SlowOperation(20 * SECOND), "/networkSecurityGroups/").times(1));
    rig.delete("web");
    rig.run_for(10 * SECOND).await;
    let addresses = rig.names("publicIPAddresses").into_iter().map(|name| {
        rig.get(&format!("publicIPAddresses/{name}"))["properties"]["ipAddress"].clone()
    });
    assert!(addresses.collect::<Vec<_>>().contains(&"2001:db8::4".into()));
    rig.assert_leaks_nothing().await;
}

#[tokio::test(start_paused = true)]
async fn services_that_share_an_ip_do_not_fight_over_its_ip_tags() {
    let keys = json!({"enableIPTagMutationForExistingPublicIP": true});
    let mut rig = Rig::of(&Cluster::new().scale_set("pool", 1), keys).await;
    rig.apply(service("a", &[80], &[("azure-pip-ip-tags", "RoutingPreference=Internet")]));
    rig.settle().await;
    let other = ("azure-pip-ip-tags", "FirstPartyUsage=/Other");
    rig.apply(service("b", &[81], &[(IPV4, &rig.address("a")), other]));
    rig.settle().await;
    rig.assert_refused("b", "Service default/a asks for other IP tags");
    assert!(rig.is_ready("a"));
}

#[tokio::test(start_paused = true)]
async fn a_service_keeps_its_ip_and_label_if_the_next_ip_has_anothers_label() {
    let mut rig = Rig::new().await;
    rig.apply(service("web", &[80], &[LABEL]));
    rig.apply(service("other", &[81], &[(LABEL.0, "blog")]));
    rig.settle().await;
    let address = rig.address("web");
    rig.apply(service("web", &[80], &[LABEL, (IPV4, &rig.address("other"))]));
    rig.settle().await;
    rig.assert_refused("web", "Service default/other holds");
    assert_eq!((rig.address("web"), rig.names("publicIPAddresses").len()), (address, 2));
}

#[tokio::test(start_paused = true)]
async fn a_service_with_a_dynamic_address_moves_to_another_basic_load_balancer() {
    let keys = json!({"loadBalancerSku": "basic", "primaryScaleSetName": "one"});
    let cluster = Cluster::new().dual_stack().scale_set("one", 1).scale_set("two", 1);
    let mut rig = Rig::of(&cluster, keys).await;
    for set in ["one", "two"] {
        let web = service("web", &[80], &[("azure-load-balancer-mode", set)]);
        rig.apply(with(web, "spec", "ipFamilies", json!(["IPv4", "IPv6"])));
        rig.settle().await;
    }
    assert!(rig.is_ready("web"), "{:#?}", rig.summary());
    assert_eq!(rig.names("loadBalancers"), ["two"]);
    rig.assert_leaks_nothing().await;
}
