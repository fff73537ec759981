//! `explain` against the simulation's traffic checker, with which it shares no code.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use fastrand::Rng;
use lazuli_inspect::explain::{Match, Path, Stage, Verdict};
use serde_json::{Value, json};
use sim::cluster::{Cluster, network_id};
use soak::traffic::{self, Packet};
use testkit::fuzz::pick;

use crate::rig::*;

const PROBES: &str = "168.63.129.16";
/// Nothing says which addresses it holds.
const OPAQUE_TAG: &str = "AzureCloud";
const OUTSIDE: [&str; 5] =
    ["203.0.113.7", "203.0.113.200", "198.51.100.9", "2001:db8::7", "2001:db8:1::7"];
const INSIDE: [&str; 5] =
    ["10.224.5.9", "10.224.200.1", "10.230.0.1", "fd00:224::9", "fd00:224:0:5::9"];
const SOURCE_RANGES: [&str; 6] = [
    "203.0.113.0/24",
    "203.0.113.0/25",
    "10.224.5.0/24",
    "10.224.0.0/16",
    "2001:db8::/48",
    "fd00:224::/64",
];

fn random_cluster(random: &mut Rng) -> Rig {
    let size = random.usize(1..4);
    let mut cluster = match random.u8(..4) {
        0 => Cluster::new().scale_set("pool", size),
        1 => Cluster::new().flexible_scale_set("flex", size),
        2 => Cluster::new().availability_set("set", size),
        _ => Cluster::new().scale_set("pool", size).availability_set("set", 1),
    };
    let is_dual_stack = random.bool();
    if is_dual_stack {
        cluster = cluster.dual_stack();
    }
    let pools = pick(random, &["nodeIPConfiguration", "nodeIP"]);
    let mut rig = Rig::of(&cluster, json!({"loadBalancerBackendPoolConfigurationType": pools}));
    for number in 0..4 {
        let ranges = format!("{},{}", pick(random, &SOURCE_RANGES), pick(random, &SOURCE_RANGES));
        let mut annotations = vec![
            INTERNAL,
            NO_FLOAT,
            (RANGES, &*ranges),
            ("azure-deny-all-except-load-balancer-source-ranges", "true"),
        ];
        annotations.retain(|_| random.u8(..5) < 2);
        if !is_dual_stack && !annotations.contains(&NO_FLOAT) && random.u8(..8) == 0 {
            annotations.push(("azure-load-balancer-enable-high-availability-ports", "true"));
        }
        let ports = [53, 80, 443]
            .map(|port| json!({"port": port, "protocol": pick(random, &["TCP", "TCP", "UDP"])}));
        let families =
            if is_dual_stack && random.bool() { &["IPv4", "IPv6"][..] } else { &["IPv4"] };
        let spec = json!({"ports": ports[random.usize(..3)..], "ipFamilies": families});
        rig.add(&format!("s{number}"), &annotations, spec);
    }
    rig
}

fn add_random_rules(rig: &Rig, random: &mut Rng, addresses: &[IpAddr]) {
    if random.u8(..3) == 0 {
        rig.add_rule(security_rule("one-member", 110, "Deny", "Internet", "10.224.10.5", "*"));
    }
    let mut priorities: Vec<u32> = (100..110).chain(4000..4010).collect();
    random.shuffle(&mut priorities);
    for priority in priorities.into_iter().take(random.usize(..7)) {
        let tags = ["*", "Internet", "VirtualNetwork", "AzureLoadBalancer", OPAQUE_TAG, OUTSIDE[0]];
        let source = pick(random, &[&tags[..], &SOURCE_RANGES].concat());
        let frontend = pick(random, addresses).to_string();
        let destination =
            pick(random, &["*", "*", "VirtualNetwork", "10.224.10.4", "10.224.10.4/31", &frontend]);
        let (access, ports) =
            (pick(random, &["Allow", "Deny"]), pick(random, &["*", "80", "50-100", "30000-30015"]));
        let mut rule = security_rule(
            &format!("user-{priority}"),
            priority,
            access,
            source,
            destination,
            ports,
        );
        let it = &mut rule["properties"];
        it["protocol"] = pick(random, &["*", "*", "Tcp", "Udp", "Icmp"]).into();
        it["direction"] = pick(random, &["Inbound", "Inbound", "Inbound", "Outbound"]).into();
        if ports != "*" && random.bool() {
            it["destinationPortRanges"] = json!([it["destinationPortRange"].take(), "443"]);
        }
        rig.add_rule(rule);
    }
}

fn edit_by_hand(rig: &Rig, random: &mut Rng) {
    let balancer = pick(random, &[BALANCER, "loadBalancers/kubernetes-internal"]);
    let (path, list, field, value) = match random.u8(..9) {
        0 => (NSG, "securityRules", "", Value::Null),
        1 => (NSG, "securityRules", "access", json!("Deny")),
        2 => (balancer, "loadBalancingRules", "", Value::Null),
        3 => (balancer, "loadBalancingRules", "enableFloatingIP", json!(random.bool())),
        4 => (balancer, "loadBalancingRules", "backendPort", json!(443)),
        5 => (balancer, "loadBalancingRules", "protocol", json!("Udp")),
        6 => (balancer, "frontendIPConfigurations", "", Value::Null),
        7 => (balancer, "probes", "port", json!(80)),
        _ => (balancer, "backendAddressPools", "loadBalancerBackendAddresses", json!([])),
    };
    rig.sim.edit(&network_id(path), |resource| {
        let Some(items) = resource["properties"][list].as_array_mut().filter(|it| !it.is_empty())
        else {
            return;
        };
        let at = random.usize(..items.len());
        match field {
            "" => drop(items.remove(at)),
            // Azure would refuse that edit to a rule for all ports.
            _ if items[at]["properties"]["frontendPort"] == 0 => {}
            _ => items[at]["properties"][field] = value,
        }
    });
}

/// The stage at which the checker stops a packet, the verdict there, and the deciding rules.
type Answer = (Stage, Verdict, BTreeSet<String>);

fn ask_checker(azure: &[Value], network: &traffic::Network, packet: Packet) -> Answer {
    let stop = |stage| (stage, Verdict::Broken, BTreeSet::new());
    let (rule, mut backends) = match network.follow(packet) {
        traffic::Verdict::NoFrontend => return stop(Stage::Address),
        traffic::Verdict::NoRule => return stop(Stage::Rule),
        traffic::Verdict::Routed { backends, .. } if backends.is_empty() => {
            return stop(Stage::Pool);
        }
        traffic::Verdict::Routed { rule, backends, .. } => (rule, backends),
    };
    let parts = |list: &'static str| {
        azure.iter().flat_map(move |it| it["properties"][list].as_array()).flatten()
    };
    let probe = &parts("loadBalancingRules").find(|it| it["name"] == rule).unwrap()["properties"]["probe"]
        ["id"];
    if let Some(probe) = parts("probes").find(|it| it["id"] == *probe) {
        let (source, port) =
            (PROBES.parse().unwrap(), probe["properties"]["port"].as_u64().unwrap() as u16);
        backends.retain(|&(destination, _)| {
            network.decide(Packet { source, destination, protocol: "Tcp", port }).admits
        });
    }
    let verdict = match backends.iter().filter(|(_, decision)| decision.admits).count() {
        _ if backends.is_empty() => return stop(Stage::Probe),
        0 => Verdict::Broken,
        admitting if admitting == backends.len() => Verdict::Open,
        _ => Verdict::Partial,
    };
    (
        Stage::Security,
        verdict,
        backends.iter().map(|(_, decision)| decision.rule.to_owned()).collect(),
    )
}

fn answer_of(path: &Path) -> Answer {
    let early =
        path.steps.iter().find(|it| it.stage < Stage::Security && it.verdict != Verdict::Open);
    if let Some(step) = early {
        return (step.stage, step.verdict, BTreeSet::new());
    }
    let steps = || path.steps.iter().filter(|step| step.stage == Stage::Security);
    let deciding = steps().flat_map(|step| &step.rules).filter(|rule| rule.matches == Match::All);
    (
        Stage::Security,
        steps().map(|it| it.verdict).max().unwrap(),
        deciding.map(|it| it.name.clone()).collect(),
    )
}

/// The checker's Azure, with the opaque tag read as `meaning`.
fn checker(azure: &[Value], meaning: &str, is_v4: bool) -> traffic::Network {
    let mut text = json!(azure).to_string().replace(OPAQUE_TAG, meaning);
    if is_v4 {
        // Azure counts the probes' address in VirtualNetwork. The checker knows only the address space.
        text = text.replace("\"10.224.0.0/12\"", &format!("\"10.224.0.0/12\",\"{PROBES}/32\""));
    }
    traffic::Network::of(&serde_json::from_str::<Vec<Value>>(&text).unwrap())
}

#[tokio::test(start_paused = true)]
async fn it_agrees_with_the_traffic_checker_on_random_clusters() {
    let clusters = std::env::var("LAZULI_TEST_CLUSTERS").map_or(30, |it| it.parse().unwrap());
    let mut seen = BTreeMap::<_, usize>::new();
    for seed in 0..clusters {
        let random = &mut Rng::with_seed(seed);
        let mut rig = random_cluster(random);
        rig.serve().await;
        let services = rig.objects.cluster(&rig.settings.config).services;
        let addresses: Vec<_> = services.values().flat_map(|it| it.reported.clone()).collect();
        add_random_rules(&rig, random, &addresses);
        (0..random.u8(..4)).for_each(|_| edit_by_hand(&rig, random));
        let azure = rig.sim.dump();
        let has_opaque_tag = json!(azure).to_string().contains(OPAQUE_TAG);
        let checkers =
            [false, true].map(|is_v4| ["Nobody", "Internet"].map(|it| checker(&azure, it, is_v4)));

        for (service, destination) in
            services.values().flat_map(|it| it.reported.iter().map(move |to| (it, *to)))
        {
            let name = service.key.trim_start_matches("default/");
            let near = if checkers[0][0].is_inside(destination) { INSIDE } else { OUTSIDE };
            let sources: Vec<_> = near
                .into_iter()
                .filter(|it| it.contains('.') == destination.is_ipv4())
                .map(Some)
                .collect();
            for explanation in rig.explain_each(name, &sources).await {
                for path in &explanation.paths {
                    let protocol = if path.protocol == "TCP" { "Tcp" } else { "Udp" };
                    let packet = Packet {
                        source: explanation.from.unwrap(),
                        destination,
                        protocol,
                        port: path.port,
                    };
                    let [without, with] = checkers[usize::from(destination.is_ipv4())]
                        .each_ref()
                        .map(|it| ask_checker(&azure, it, packet));
                    let (stage, verdict, rules) = answer_of(path);
                    let context =
                        format!("seed {seed}: {packet:?}: {without:?} or {with:?}, but {path:#?}");
                    if verdict == Verdict::Unknown {
                        assert!(has_opaque_tag, "{context}");
                    } else {
                        assert_eq!((stage, verdict), (with.0, with.1), "{context}");
                        assert_eq!((stage, verdict, rules), without, "{context}");
                    }
                    *seen.entry((stage, verdict)).or_default() += 1;
                }
            }
        }
    }
    println!("{seen:?}");
    assert_eq!(seen.len(), 8, "each way to end should have come up: {seen:?}");
}
