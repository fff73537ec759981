//! Public IPs and frontends: sharing, replacing and keeping them.

use serde_json::{Value, json};
use sim::cluster::{Cluster, network_id};

use crate::rig::*;

fn managed_ip(rig: &Rig, name: &str) -> Value {
    rig.get(&format!("publicIPAddresses/kubernetes-{}", rig.id(name)))
}

#[tokio::test(start_paused = true)]
async fn a_burst_costs_one_write_for_each_resource_and_four_rounds() {
    let mut rig = Rig::new().await;
    (0..40).for_each(|number| rig.apply(service(&format!("web{number}"), &[80], &[])));
    let started = tokio::time::Instant::now();
    assert!(
        rig.run_until(10 * SECOND, |rig| (0..40)
            .all(|number| rig.is_ready(&format!("web{number}"))))
            .await
    );
    // The IPs, the load balancer, the model and the instances follow each other.
    assert_eq!(started.elapsed().as_secs(), 4, "on the paused clock, with writes of one second");
    rig.settle().await;
    // The IPs, the load balancer, the security group, the model and two instances.
    assert_eq!(rig.writes().len(), 40 + 5);

    rig.sim.clear_calls();
    rig.assert_leaks_nothing().await;
    assert_eq!(rig.writes().len(), 40 + 5, "{:#?}", rig.writes());
}

#[tokio::test(start_paused = true)]
async fn services_created_together_share_one_frontend_and_not_a_port() {
    for (pin, balancer) in [
        (&[(IPV4, "198.19.0.1")][..], "kubernetes"),
        (&[(IPV4, "10.224.0.50"), (INTERNAL, "true")], "kubernetes-internal"),
    ] {
        let mut rig = Rig::new().await;
        rig.sim.seed([own_ip("mine", "198.19.0.1")]).unwrap();
        for (name, port) in [("a", 80), ("b", 443), ("c", 80)] {
            rig.apply(service(name, &[port], pin));
        }
        rig.settle().await;
        assert_eq!(
            [rig.address("a"), rig.address("b"), rig.address("c")],
            [pin[0].1, pin[0].1, ""]
        );
        rig.assert_refused("c", "default/a");
        assert_eq!(items(&rig.get(&format!("loadBalancers/{balancer}"))["properties"]["frontendIPConfigurations"]).count(), 1);

        rig.delete("a");
        rig.settle().await;
        assert_eq!((rig.address("c").as_str(), rig.ports("b", balancer)), (pin[0].1, vec![443]));
        rig.assert_leaks_nothing().await;
        assert_eq!(rig.names("publicIPAddresses"), ["mine"]);
    }
}

#[tokio::test(start_paused = true)]
async fn the_first_user_of_an_address_leaves_it_to_the_second() {
    let mut rig = Rig::new().await;
    rig.sim.seed([own_ip("mine", "198.19.0.1")]).unwrap();
    rig.apply(service("a", &[80], &[]));
    rig.settle().await;
    rig.apply(service("b", &[443], &[(IPV4, "198.18.0.4")]));
    rig.settle().await;
    rig.apply(service("a", &[80], &[("azure-pip-name", "mine")]));
    rig.settle().await;
    assert_eq!([rig.address("a"), rig.address("b")], ["198.19.0.1", "198.18.0.4"]);
    assert_eq!(
        rig.openings(),
        ["Allow Internet > 198.18.0.4:443", "Allow Internet > 198.19.0.1:80"]
    );
    assert_eq!(managed_ip(&rig, "a")["tags"]["k8s-azure-service"], "default/b");
    rig.assert_quiet().await;
    rig.assert_leaks_nothing().await;
}

#[tokio::test(start_paused = true)]
async fn an_internal_service_that_stops_sharing_gets_an_address_of_its_own() {
    let mut rig = Rig::new().await;
    rig.apply(service("a", &[80], &[(INTERNAL, "true")]));
    rig.settle().await;
    let shared = rig.address("a");
    rig.apply(service("b", &[443], &[(INTERNAL, "true"), (IPV4, &shared)]));
    rig.settle().await;
    rig.apply(service("b", &[443], &[(INTERNAL, "true")]));
    rig.settle().await;
    assert!(rig.is_ready("b") && rig.address("b") != shared && rig.address("a") == shared);
}

#[tokio::test(start_paused = true)]
async fn a_recreated_internal_frontend_keeps_its_address() {
    let mut rig = Rig::new().await;
    rig.apply(service("a", &[80], &[(INTERNAL, "true")]));
    rig.apply(service("b", &[80], &[(INTERNAL, "true")]));
    rig.settle().await;
    let address = rig.address("b");
    rig.delete("a");
    rig.settle().await;
    rig.apply(service(
        "b",
        &[80],
        &[(INTERNAL, "true"), ("azure-load-balancer-internal-subnet", "nodes")],
    ));
    rig.settle().await;
    let frontend = rig.get(&format!(
        "loadBalancers/kubernetes-internal/frontendIPConfigurations/{}-nodes",
        rig.id("b")
    ));
    assert_eq!(
        (rig.address("b"), &frontend["properties"]["privateIPAddress"]),
        (address.clone(), &json!(address))
    );
    rig.assert_leaks_nothing().await;
}

#[tokio::test(start_paused = true)]
async fn other_ip_tags_replace_the_ip_unless_it_may_be_changed_in_place() {
    for in_place in [false, true] {
        let mut rig = Rig::of(
            &Cluster::new().scale_set("pool", 1),
            json!({"enableIPTagMutationForExistingPublicIP": in_place}),
        )
        .await;
        rig.apply(service("web", &[80], &[]));
        rig.settle().await;
        rig.apply(service("web", &[80], &[("azure-pip-ip-tags", "RoutingPreference=Internet")]));
        rig.settle().await;
        assert!(rig.is_ready("web"), "{:#?}", rig.summary());
        assert_eq!(
            managed_ip(&rig, "web")["properties"]["ipTags"],
            json!([{"ipTagType": "RoutingPreference", "tag": "Internet"}])
        );
        assert_eq!(
            rig.writes().iter().any(|write| write.starts_with("DELETE publicIP")),
            !in_place
        );

        rig.sim.clear_calls();
        rig.apply(service("web", &[80], &[("azure-pip-ip-tags", "RoutingPreference:Internet")]));
        rig.settle().await;
        rig.assert_warned("web", "azure-pip-ip-tags");
        assert_eq!(rig.writes(), Vec::<String>::new(), "a typing mistake changes nothing");
    }
}

#[tokio::test(start_paused = true)]
async fn only_one_service_holds_a_dns_label() {
    let mut rig = Rig::new().await;
    rig.apply(service("a", &[80], &[("azure-dns-label-name", "shop")]));
    rig.settle().await;
    let ip = format!("publicIPAddresses/kubernetes-{}", rig.id("a"));
    rig.apply(service("b", &[443], &[(IPV4, "198.18.0.4"), ("azure-dns-label-name", "store")]));
    rig.settle().await;
    rig.assert_refused("b", "default/a");
    assert_eq!(rig.get(&ip)["properties"]["dnsSettings"]["domainNameLabel"], "shop");

    rig.apply(service("b", &[443], &[(IPV4, "198.18.0.4")]));
    rig.settle().await;
    rig.delete("a");
    rig.apply(service("b", &[443], &[(IPV4, "198.18.0.4"), ("azure-dns-label-name", "store")]));
    rig.settle().await;
    assert_eq!(rig.get(&ip)["properties"]["dnsSettings"]["domainNameLabel"], "store");
    assert_eq!(rig.get(&ip)["tags"]["k8s-azure-dns-label-service"], "default/b");
}

#[tokio::test(start_paused = true)]
async fn system_tags_decide_which_other_tags_stay() {
    let cluster = Cluster::new().scale_set("pool", 1);
    let mut rig = Rig::of(&cluster, json!({"tags": "env=prod"})).await;
    rig.apply(service(
        "web",
        &[80],
        &[("azure-pip-tags", "team=web, k8s-azure-service=other/thief")],
    ));
    rig.settle().await;
    let ip = network_id(&format!("publicIPAddresses/kubernetes-{}", rig.id("web")));
    for id in [&ip, &network_id("loadBalancers/kubernetes")] {
        rig.sim.edit(id, |it| {
            it["tags"]
                .as_object_mut()
                .unwrap()
                .extend([("aks-x".into(), json!("1")), ("stray".into(), json!("1"))])
        });
    }
    rig.assert_quiet().await;

    rig.reconfigure(json!({"tags": "env=prod", "systemTags": "AKS-"})).await;
    rig.settle().await;
    assert_eq!(rig.get("loadBalancers/kubernetes")["tags"], json!({"env": "prod", "aks-x": "1"}));
    let markers = json!({"env": "prod", "aks-x": "1", "team": "web", "k8s-azure-cluster-name": "kubernetes", "k8s-azure-service": "default/web"});
    assert_eq!(managed_ip(&rig, "web")["tags"], markers);
}

#[tokio::test(start_paused = true)]
async fn another_clusters_ip_with_the_same_service_name_is_left_alone() {
    let mut rig = Rig::new().await;
    let mut theirs = own_ip("theirs", "198.19.0.1");
    theirs["tags"] = json!({"k8s-azure-service": "default/web", "k8s-azure-cluster-name": "other"});
    rig.sim.seed([theirs]).unwrap();
    rig.apply(service("web", &[80], &[]));
    rig.settle().await;
    rig.delete("web");
    rig.settle().await;
    assert_eq!(rig.names("publicIPAddresses"), ["theirs"]);
    assert!(!rig.writes().iter().any(|write| write.contains("theirs")));
}

#[tokio::test(start_paused = true)]
async fn a_frontend_that_an_outbound_rule_uses_stays_with_its_ip() {
    let mut rig = Rig::new().await;
    rig.apply(service("web", &[80], &[]));
    rig.settle().await;
    let child =
        |path: String| json!({"id": network_id(&format!("loadBalancers/kubernetes/{path}"))});
    let outbound = json!({"name": "egress", "properties": {
        "protocol": "All",
        "frontendIPConfigurations": [child(format!("frontendIPConfigurations/{}", rig.id("web")))],
        "backendAddressPool": child("backendAddressPools/kubernetes".into()),
    }});
    rig.edit("loadBalancers/kubernetes", "outboundRules", |rules| rules.push(outbound));
    rig.delete("web");
    rig.settle().await;
    assert!(!rig.has("web"));
    assert_eq!((rig.names("publicIPAddresses").len(), rig.openings()), (1, vec![]));
    assert_eq!(rig.get("loadBalancers/kubernetes")["properties"]["loadBalancingRules"], json!([]));
}

#[tokio::test(start_paused = true)]
async fn what_a_force_deleted_service_left_is_not_removed() {
    let mut rig = Rig::new().await;
    rig.apply(service("a", &[80], &[]));
    rig.apply(service("b", &[80], &[]));
    rig.settle().await;
    rig.force_delete("a");
    rig.assert_quiet().await;
    rig.delete("b");
    rig.settle().await;
    assert_eq!(
        (
            rig.names("publicIPAddresses").len(),
            rig.names("loadBalancers").len(),
            rig.openings().len()
        ),
        (1, 1, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_managed_ip_follows_its_resource_group() {
    let mut rig = Rig::new().await;
    let mut anchor = own_ip("mine", "198.19.0.1");
    anchor["id"] = anchor["id"].as_str().unwrap().replace("/rg/", "/ips/").into();
    rig.sim.seed([anchor]).unwrap();
    let groups = |rig: &Rig| {
        let managed =
            rig.sim.dump().into_iter().filter(|it| !it["tags"]["k8s-azure-service"].is_null());
        managed
            .map(|it| it["id"].as_str().unwrap().split('/').nth(4).unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    for (annotations, group) in
        [(&[("azure-load-balancer-resource-group", "ips")][..], "ips"), (&[], "rg")]
    {
        rig.apply(service("web", &[80], annotations));
        rig.settle().await;
        assert_eq!(groups(&rig), [group]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_service_gains_and_loses_a_family_without_losing_the_other() {
    let mut rig = Rig::of(&Cluster::new().dual_stack().scale_set("pool", 1), json!({})).await;
    for (families, addresses) in [
        (json!(["IPv4"]), "198.18.0.4"),
        (json!(["IPv4", "IPv6"]), "198.18.0.4 2001:db8::4"),
        (json!(["IPv4"]), "198.18.0.4"),
    ] {
        rig.apply(with(service("web", &[80], &[]), "spec", "ipFamilies", families));
        rig.settle().await;
        assert_eq!(rig.address("web"), addresses);
        assert_eq!(rig.names("publicIPAddresses").len(), addresses.split(' ').count());
    }
    rig.assert_leaks_nothing().await;
}

#[tokio::test(start_paused = true)]
async fn a_service_takes_another_private_address_when_a_machine_has_its_former_one() {
    for is_pinned in [false, true] {
        let mut rig = Rig::new().await;
        rig.apply(service("stays", &[81], &[FIXED[0]]));
        rig.apply(service("web", &[80], if is_pinned { &FIXED } else { &FIXED[..1] }));
        rig.settle().await;
        let (before, id) = (rig.address("web"), rig.id("web"));
        for part in ["loadBalancingRules", "frontendIPConfigurations"] {
            rig.edit("loadBalancers/kubernetes-internal", part, |all| {
                all.retain(|it| !it["name"].as_str().unwrap().starts_with(id.as_str()));
            });
        }
        let seat = json!({
            "subnet": {"id": network_id("virtualNetworks/vnet/subnets/nodes")},
            "privateIPAddress": before, "privateIPAllocationMethod": "Static",
        });
        let nic = json!({
            "id": network_id("networkInterfaces/theirs"), "name": "theirs", "location": "eastus",
            "properties": {"ipConfigurations": [{"name": "first", "properties": seat}]},
        });
        rig.sim.seed([nic]).unwrap();
        rig.restart().await;
        rig.run_for(20 * SECOND).await;
        assert_eq!(rig.address("web"), before, "Azure may be slow to free it");
        rig.run_for(60 * SECOND).await;
        let has_moved = rig.is_ready("web") && rig.address("web") != before;
        assert_eq!(has_moved, !is_pinned, "{:#?}", rig.summary());
    }
}

#[tokio::test(start_paused = true)]
async fn a_reported_move_stands_although_the_watch_still_shows_the_old_status() {
    let mut rig = Rig::new().await;
    rig.apply(service("web", &[80], &[&FIXED[..], &GUARDED].concat()));
    rig.settle().await;
    let failure = sim::Fault::new(sim::Effect::fail_operation("InvalidRequest"));
    rig.sim.inject(failure.method(http::Method::DELETE).path("/loadBalancers"));
    rig.loses_patches = true;
    rig.apply(service("web", &[80], &[]));
    let has_moved = |rig: &Rig| rig.plan.services[&rig.id("web")].follows_move();
    assert!(rig.run_until(120 * SECOND, has_moved).await, "{:#?}", rig.summary());
    let is_closed = |rig: &Rig| rig.openings() != ["Allow Internet > 198.18.0.4:80"];
    assert!(!rig.run_until(600 * SECOND, is_closed).await, "{:#?}", rig.openings());
}
