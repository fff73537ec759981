//! `exposes` and `closes` against the simulation's traffic checker, with which they share no code.
//!
//! Each edit is previewed from manifests. Then the controller applies it, and the checker follows packets.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use fastrand::Rng;
use ipnet::IpNet;
use kube::ResourceExt;
use lazuli_inspect::preview::Flow;
use reconcile::ServiceId;
use serde_json::{Value, json};
use services_plan::annotation::PREFIX;
use sim::cluster::{Cluster, network_id};
use soak::traffic::{Network, Packet, Verdict};
use testkit::fuzz::pick;

use crate::rig::{Rig, text};
use crate::scenes::service;

const NAMES: [&str; 4] = ["a", "bb", "ccc", "dddd"];
const PORTS: [u16; 3] = [53, 80, 443];
/// The checker knows no addresses of a service tag, so it is told that this one has just the one.
const TAG: (&str, &str) = ("AzureCloud", "192.0.2.77");
const OUTSIDE: [&str; 6] =
    ["203.0.113.7", "203.0.113.200", "198.51.100.9", TAG.1, "2001:db8:1::7", "2001:db8:2::7"];
const INSIDE: [&str; 5] =
    ["10.224.5.9", "10.224.200.1", "10.230.0.1", "fd00:224::9", "fd00:224:0:5::9"];
const RANGES: [&str; 7] = [
    "203.0.113.0/24",
    "203.0.113.0/25",
    "198.51.100.9/32",
    "10.224.5.0/24",
    "10.224.0.0/16",
    "2001:db8:1::/48",
    "fd00:224::/64",
];

/// A Service, its address, a protocol, a port and a source.
type Way = (String, String, String, u16, IpAddr);

fn random_cluster(random: &mut Rng, is_dual_stack: bool) -> Rig {
    let cluster = match random.u8(..3) {
        0 => Cluster::new().scale_set("pool", 2),
        1 => Cluster::new().flexible_scale_set("flex", 2),
        _ => Cluster::new().scale_set("pool", 1).availability_set("set", 1),
    };
    let cluster = if is_dual_stack { cluster.dual_stack() } else { cluster };
    let pools = pick(random, &["nodeIPConfiguration", "nodeIP"]);
    let rig =
        Rig::with_cluster(&cluster, json!({"loadBalancerBackendPoolConfigurationType": pools}));
    let rules = (0..random.u32(..4)).map(|number| {
        let sources = [&["*", "Internet", "VirtualNetwork", TAG.0][..], &RANGES[..5]].concat();
        json!({"name": format!("user-{number}"), "properties": {
            "priority": pick(random, &[100, 4000]) + number,
            "direction": "Inbound",
            "access": pick(random, &["Allow", "Deny"]),
            "protocol": pick(random, &["*", "Tcp", "Udp"]),
            "sourceAddressPrefix": pick(random, &sources),
            "sourcePortRange": "*",
            "destinationAddressPrefix": pick(random, &["*", "*", "VirtualNetwork", "10.224.10.4"]),
            "destinationPortRange": pick(random, &["*", "80", "50-100", "30000-30300"]),
        }})
    });
    let rules: Value = rules.collect();
    let group = network_id("networkSecurityGroups/nsg");
    assert!(rig.sim.edit(&group, |it| it["properties"]["securityRules"] = rules));
    rig
}

fn random_service(random: &mut Rng, name: &str, families: &[&str]) -> Value {
    let ranges = [pick(random, &RANGES), pick(random, &RANGES)];
    let listed = ranges.join(",");
    let mut annotations = vec![
        ("azure-load-balancer-internal", "true"),
        ("azure-disable-load-balancer-floating-ip", "true"),
        ("azure-deny-all-except-load-balancer-source-ranges", "true"),
        ("azure-allowed-ip-ranges", &*listed),
        ("azure-allowed-service-tags", TAG.0),
        ("azure-load-balancer-enable-high-availability-ports", "true"),
    ];
    annotations.retain(|_| random.u8(..3) == 0);
    let mut service = service(name, &PORTS[random.usize(..3)..], &annotations);
    service["spec"]["ports"][0]["protocol"] = pick(random, &["TCP", "TCP", "UDP"]).into();
    service["spec"]["ipFamilies"] = json!(families);
    if annotations.iter().all(|(key, _)| !key.contains("allowed")) && random.bool() {
        service["spec"]["loadBalancerSourceRanges"] = json!(ranges);
    }
    service
}

/// Most edits change one thing, as people's do. Some of them are refused.
fn edit(random: &mut Rng, old: &mut Value, new: Value) {
    let keys = |it: &Value| it["metadata"]["annotations"].as_object().unwrap().clone();
    let mut annotations = keys(old);
    match random.u8(..6) {
        0 => return *old = new,
        1 => old["spec"]["ports"] = new["spec"]["ports"].clone(),
        2 => {
            old["spec"]["loadBalancerSourceRanges"] =
                new["spec"]["loadBalancerSourceRanges"].clone()
        }
        3 => annotations.extend(random.choice(keys(&new))),
        4 => drop(annotations.remove(&format!("{PREFIX}azure-allowed-ip-ranges"))),
        _ => drop(random.choice(keys(old)).map(|(key, _)| annotations.remove(&key))),
    }
    old["metadata"]["annotations"] = annotations.into();
}

/// Azure refuses a second rule for all ports on one pool, unless both have floating IP. No plan foresees that.
fn spare_azure(service: &mut Value) {
    let is_dual_stack = service["spec"]["ipFamilies"][1].is_string();
    let annotations = service["metadata"]["annotations"].as_object_mut().unwrap();
    if is_dual_stack || annotations.keys().any(|key| key.ends_with("floating-ip")) {
        annotations.retain(|key, _| !key.ends_with("high-availability-ports"));
    }
}

fn checker(rig: &Rig) -> Network {
    let text = json!(rig.sim.dump()).to_string().replace(TAG.0, TAG.1);
    Network::of(&serde_json::from_str::<Vec<Value>>(&text).unwrap())
}

fn clients(is_public: bool, is_ipv6: bool) -> impl Iterator<Item = IpAddr> {
    let all = if is_public { &OUTSIDE[..] } else { &INSIDE };
    all.iter().map(|it| it.parse().unwrap()).filter(move |it: &IpAddr| it.is_ipv6() == is_ipv6)
}

/// Every way in, and every Service's addresses.
fn follow_packets(rig: &Rig) -> (BTreeSet<Way>, BTreeMap<(String, String), bool>) {
    let (network, mut ways, mut addresses) = (checker(rig), BTreeSet::new(), BTreeMap::new());
    for frontend in &network.frontends {
        let destination = frontend.address;
        for service in &rig.objects.services {
            if testkit::addresses(service).contains(&destination.to_string()) {
                let name = format!("default/{}", service.name_any());
                addresses.insert((name, destination.to_string()), frontend.is_public);
            }
        }
        let ports = PORTS.into_iter().flat_map(|port| [("Tcp", port), ("Udp", port)]);
        for (protocol, port) in ports {
            for source in clients(frontend.is_public, destination.is_ipv6()) {
                let packet = Packet { source, destination, protocol, port };
                let Verdict::Routed { rule, floating, backends } = network.follow(packet) else {
                    continue;
                };
                let mut services = rig.objects.services.iter();
                let service = services
                    .find(|it| rule.starts_with(ServiceId::from_uid(&it.uid().unwrap()).as_str()))
                    .unwrap();
                let (name, spec) =
                    (format!("default/{}", service.name_any()), service.spec.as_ref().unwrap());

                // The checker ends at the machine, where kube-proxy has its own conditions.
                let protocol = protocol.to_uppercase();
                let is_for_all = frontend.rules.iter().any(|it| it.name == rule && it.port == 0);
                let mut own = spec.ports.iter().flatten();
                let is_served = !is_for_all
                    || own.any(|it| {
                        it.port == i32::from(port) && it.protocol.as_ref() == Some(&protocol)
                    });
                let ranges = spec.load_balancer_source_ranges.iter().flatten();
                let mut ranges: Vec<IpNet> = ranges.map(|it| it.parse().unwrap()).collect();
                ranges.retain(|it| floating.is_some() && it.addr().is_ipv6() == source.is_ipv6());
                let is_named = ranges.is_empty() || ranges.iter().any(|it| it.contains(&source));
                if is_served && is_named && backends.iter().any(|(_, decision)| decision.admits) {
                    ways.insert((name, destination.to_string(), protocol, port, source));
                }
            }
        }
    }
    (ways, addresses)
}

fn new_address(is_public: bool, is_ipv6: bool) -> String {
    format!("new, public: {is_public}, IPv6: {is_ipv6}")
}

fn ways_of(flows: &[Flow], network: &Network) -> BTreeSet<Way> {
    let holds = |names: &[String], source: IpAddr| {
        names.iter().any(|name| match name.as_str() {
            "Internet" => !network.is_inside(source),
            "VirtualNetwork" => network.is_inside(source),
            name if name == TAG.0 => source.to_string() == TAG.1,
            range => range.parse::<IpNet>().unwrap().contains(&source),
        })
    };
    let mut ways = BTreeSet::new();
    for flow in flows {
        let is_ipv6 = flow.address.contains(':') || flow.address.contains("IPv6");
        let is_new = flow.address.starts_with("<new ");
        let address = if is_new { new_address(flow.public, is_ipv6) } else { flow.address.clone() };
        let sources = clients(flow.public, is_ipv6);
        for source in sources.filter(|it| holds(&flow.sources, *it) && !holds(&flow.except, *it)) {
            ways.insert((
                flow.service.clone(),
                address.clone(),
                flow.protocol.clone(),
                flow.port,
                source,
            ));
        }
    }
    ways
}

#[track_caller]
fn assert_same(listed: &BTreeSet<Way>, real: &BTreeSet<Way>, at: &str) {
    assert!(listed == real, "untrue: {:?}\nmissing: {:?}\n{at}", listed - real, real - listed);
}

#[tokio::test(start_paused = true)]
async fn the_lists_agree_with_the_traffic_checker_on_generated_edits() {
    let clusters = std::env::var("LAZULI_TEST_CLUSTERS").map_or(20, |it| it.parse().unwrap());
    let mut seen = BTreeMap::<_, usize>::new();
    for seed in 0..clusters {
        let random = &mut Rng::with_seed(seed);
        let families = if random.bool() { &["IPv4", "IPv6"][..] } else { &["IPv4"] };
        let mut rig = random_cluster(random, families.len() == 2);
        let mut services = BTreeMap::new();
        for round in 0..6 {
            let mut deleted = Vec::new();
            for name in NAMES {
                let new = random_service(random, name, families);
                match (services.get_mut(name), random.u8(..8)) {
                    (None, 0..6) => drop(services.insert(name, new)),
                    (Some(_), 0) => deleted.extend(services.remove(name).map(|_| name)),
                    (Some(old), 1..6) => edit(random, old, new),
                    _ => {}
                }
            }
            services.values_mut().for_each(spare_azure);
            let mut services: Vec<Value> = services.values().cloned().collect();
            services
                .iter_mut()
                .for_each(|it| (it["apiVersion"], it["kind"]) = (json!("v1"), json!("Service")));
            let manifests = json!({"apiVersion": "v1", "kind": "List", "items": services});
            let preview = rig.try_preview_with(&manifests.to_string(), &deleted).await.unwrap();

            let (before, known) = follow_packets(&rig);
            rig.set_services(&services);
            rig.run_services().await;
            let refused = rig.sim.calls().into_iter().find(|call| call.status == 400);
            assert!(
                refused.is_none(),
                "seed {seed}: a plan takes every write to succeed: {refused:?}"
            );
            let (after, present) = follow_packets(&rig);
            let gained = (&after - &before).into_iter().map(|mut way| {
                let key = (way.0.clone(), way.1.clone());
                if !known.contains_key(&key) {
                    way.1 = new_address(present[&key], way.4.is_ipv6());
                }
                way
            });
            let (network, at) =
                (checker(&rig), format!("seed {seed}, round {round}\n{}", text(&preview)));
            assert_same(&ways_of(&preview.exposes, &network), &gained.collect(), &at);
            assert_same(&ways_of(&preview.closes, &network), &(&before - &after), &at);
            let lost =
                preview.lost_addresses.iter().map(|it| (it.service.clone(), it.address.clone()));
            let gone = known.keys().filter(|it| !present.contains_key(it)).cloned();
            assert_eq!(BTreeSet::from_iter(lost), gone.collect(), "{at}");

            let widened = preview.exposes.iter().filter(|it| !it.except.is_empty());
            for (what, count) in [
                ("edits", 1),
                ("ways opened", (&after - &before).len()),
                ("ways closed", (&before - &after).len()),
                ("ways kept", (&before & &after).len()),
                ("ports opened to all others", widened.count()),
                ("addresses lost", preview.lost_addresses.len()),
                ("refusals", preview.count(lazuli_inspect::preview::State::Refused)),
            ] {
                *seen.entry(what).or_default() += count;
            }
        }
    }
    println!("{seen:?}");
    assert!(seen.values().all(|count| *count > 0), "each kind should have come up: {seen:?}");
}
