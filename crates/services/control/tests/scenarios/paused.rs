//! What goes on for a Service whose drift is not repaired.

use reconcile::Drift;
use serde_json::{Value, json};
use sim::cluster::Cluster;

use crate::drift::{BALANCER, GROUP, policy, serving};
use crate::rig::*;

const OFFICE: (&str, &str) = (RANGES, "192.0.2.0/24");

fn edit_a_probe(rig: &Rig) {
    rig.edit(BALANCER, "probes", |it| it[0]["properties"]["port"] = json!(1));
}

/// `web` is served on the Nodes' own addresses. The Node that is returned has yet to register.
async fn on_one_of_two_nodes() -> (Rig, Value) {
    let cluster = Cluster::new().scale_set("pool", 2);
    let mut nodes = cluster.nodes();
    let late = nodes.pop().unwrap();
    let mut rig = Rig::from_parts(cluster.resources(), nodes, json!({})).await;
    rig.set_policy(policy(Drift::Report)).await;
    rig.apply(service("web", &[80], &[NO_FLOAT, OFFICE]));
    rig.settle().await;
    (rig, late)
}

/// The sources that each rule admits on a Node.
fn admitted_on(rig: &Rig, node: &str) -> Vec<String> {
    let end = format!(" > {}:", rig.node_address(node));
    let sources = |it: &String| Some(it.strip_prefix("Allow ")?.split_once(&end)?.0.to_owned());
    rig.openings().iter().filter_map(sources).collect()
}

#[tokio::test(start_paused = true)]
async fn undoing_a_refused_edit_gives_back_what_it_closed() {
    for closing in [(RANGES, "nonsense"), ("port_80_no_lb_rule", "true")] {
        let mut rig = serving(Drift::Off, [service("web", &[80], &[])]).await;
        let state = |rig: &Rig| (rig.openings(), rig.ports("web", "kubernetes"));
        let before = state(&rig);
        rig.apply(service("web", &[80], &[BAD, closing]));
        rig.settle().await;
        assert_ne!(state(&rig), before);
        rig.apply(service("web", &[80], &[]));
        rig.settle().await;
        assert_eq!(state(&rig), before);
    }
}

#[tokio::test(start_paused = true)]
async fn the_successor_of_the_only_node_is_opened() {
    for (is_refused, is_at_once) in [(false, false), (false, true), (true, false), (true, true)] {
        let (mut rig, late) = on_one_of_two_nodes().await;
        if is_refused {
            rig.apply(service("web", &[80], &[NO_FLOAT, OFFICE, BAD]));
        } else {
            edit_a_probe(&rig);
        }
        rig.run_for(120 * SECOND).await;
        assert!(rig.sim.remove(&rig.machine("pool000000")));
        rig.remove_node("pool000000");
        if !is_at_once {
            rig.run_for(30 * SECOND).await;
            assert_eq!(rig.openings(), Vec::<String>::new());
        }
        rig.set_node(late);
        rig.run_for(30 * SECOND).await;
        assert_eq!(admitted_on(&rig, "pool000001"), [OFFICE.1], "{is_refused} {is_at_once}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_node_gets_of_an_edited_rule_what_the_service_admits() {
    for (edited, expected) in [("*", OFFICE.1), ("192.0.2.0/25", "192.0.2.0/25")] {
        let (mut rig, late) = on_one_of_two_nodes().await;
        rig.edit(GROUP, "securityRules", |rules| {
            rules[0]["properties"]["sourceAddressPrefix"] = edited.into();
        });
        rig.run_for(120 * SECOND).await;
        rig.set_node(late);
        rig.settle().await;
        assert_eq!(admitted_on(&rig, "pool000001"), [expected]);
        assert!(admitted_on(&rig, "pool000000").contains(&edited.into()));
        rig.assert_quiet().await;

        rig.set_policy(policy(Drift::Repair)).await;
        rig.settle().await;
        assert_eq!(["pool000000", "pool000001"].map(|it| admitted_on(&rig, it)), [[OFFICE.1]; 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_paused_service_keeps_its_dns_label_on_the_users_ip() {
    let mut rig = serving(Drift::Report, []).await;
    rig.sim.seed([own_ip("mine", "198.19.0.1")]).unwrap();
    let on = |label| [(IPV4, "198.19.0.1"), ("azure-dns-label-name", label)];
    rig.apply(service("a", &[80], &on("first")));
    rig.apply(service("b", &[443], &on("second")));
    rig.settle().await;
    edit_a_probe(&rig);
    rig.run_for(120 * SECOND).await;
    assert!(!rig.plan.services[&rig.id("a")].drift.is_empty());
    let label = &rig.get("publicIPAddresses/mine")["properties"]["dnsSettings"]["domainNameLabel"];
    assert_eq!(label, "first");
}

#[tokio::test(start_paused = true)]
async fn a_new_node_does_not_turn_repair_on_for_a_refused_service() {
    let (mut rig, late) = on_one_of_two_nodes().await;
    rig.apply(service("web", &[80], &[NO_FLOAT, OFFICE, BAD]));
    rig.settle().await;
    rig.set_node(late);
    rig.run_for(30 * SECOND).await;
    assert_eq!(rig.openings().len(), 2);
    rig.edit(GROUP, "securityRules", Vec::clear);
    rig.run_for(120 * SECOND).await;
    assert_eq!(rig.openings(), Vec::<String>::new());
}

#[tokio::test(start_paused = true)]
async fn a_service_that_is_refused_a_dns_label_does_not_take_it_from_its_holder() {
    let mut rig = serving(Drift::Report, [service("older", &[443], &[])]).await;
    let label = ("azure-dns-label-name", "taken");
    rig.apply(service("holder", &[80], &[label]));
    rig.settle().await;
    let address = rig.address("holder");
    for annotations in [&[(IPV4, &*address)][..], &[(IPV4, &address), label]] {
        rig.apply(service("older", &[443], annotations));
        rig.settle().await;
    }
    rig.assert_refused("older", "Service default/holder holds");
    assert!(rig.is_ready("holder"), "{:#?}", rig.summary());
}

#[tokio::test(start_paused = true)]
async fn the_probe_follows_each_refused_change_of_node_port_and_its_undoing() {
    let web = |node_port, annotations| {
        with_node_port(service("web", &[80], annotations), Some(node_port))
    };
    let mut rig = serving(Drift::Report, [web(31000, &[])]).await;
    for (node_port, annotations) in [(31500, &[BAD][..]), (31600, &[BAD]), (31000, &[])] {
        rig.apply(web(node_port, annotations));
        rig.settle().await;
        assert_eq!(rig.probed_ports(), [node_port]);
    }

    // The edits are done with, so what someone changes afterwards stays.
    edit_a_probe(&rig);
    rig.run_for(120 * SECOND).await;
    assert_eq!(rig.probed_ports(), [1]);
}
