//! The [`Model`] as nftables rules. Only addresses and numbers reach the text, never a name from Azure.
//!
//! A new connection to a frontend is marked with the number of its member's link, and the mark routes it. Security
//! groups see it on its way to that link, so with floating IP they see the frontend's address, as in Azure.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::IpAddr;

use ipnet::IpNet;

use super::model::{
    Affinity, BalancingRule, Machine, Model, Ports, Protocol, SecurityRule, Side, Target,
};
use crate::Network;
use crate::addresses::PROBE_SOURCES;

/// The cable to a running machine. Its number, from 1, is also its packet mark and its routing table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Link(pub u8);

/// A member whose machine is off keeps its share of the packets until its probe has failed.
const NOWHERE: Link = Link(u8::MAX);

impl Link {
    pub fn interface(self) -> String {
        format!("vm{}", self.0)
    }
}

/// The table that stands for the load balancers.
pub fn balancing(
    model: &Model,
    machines: &[(Link, &Machine)],
    is_healthy: impl Fn(&Target) -> bool,
) -> String {
    let link_to = |address| machines.iter().find(|(_, it)| it.addresses.contains(&address));
    let (mut choices, mut translations) = (Vec::new(), Vec::new());
    for rule in &model.rules {
        let members: Vec<_> = rule
            .serving(&is_healthy)
            .map(|it| (link_to(it).map_or(NOWHERE, |it| it.0), it))
            .collect();
        if members.is_empty() {
            continue;
        }
        let (ip, packets) = (family(rule.frontend), packets_of(rule));
        let key = match rule.affinity {
            Affinity::Connection => format!("{ip} saddr . th sport"),
            Affinity::Source => format!("{ip} saddr"),
            Affinity::SourceAndProtocol => format!("{ip} saddr . meta l4proto"),
        };
        let marks =
            set(members.iter().zip(0..).map(|((link, _), at)| format!("{at} : {}", link.0)));
        // A fixed seed keeps a client on its member when the table is loaded again.
        let choice = format!("jhash {key} mod {} seed 1 map {marks}", members.len());
        choices.push(format!("ct state new ct mark 0 {packets} ct mark set {choice}"));
        for (link, member) in members {
            let address = if rule.has_floating_ip { rule.frontend } else { member };
            let destination = match rule.ports {
                Some(ports) => std::net::SocketAddr::new(address, ports.backend).to_string(),
                None => address.to_string(),
            };
            translations.push(format!("{packets} ct mark {} dnat {ip} to {destination}", link.0));
        }
    }
    choices.push(format!("ct mark {} drop", NOWHERE.0));
    choices.push("ct direction original ct mark != 0 meta mark set ct mark accept".to_owned());
    choices.extend(model.frontends.iter().map(|it| format!("{} daddr {it} drop", family(*it))));
    table(
        "balancing",
        [
            chain("choose", Some("filter hook prerouting priority mangle"), choices),
            chain("translate", Some("nat hook prerouting priority dstnat"), translations),
        ],
    )
}

fn packets_of(rule: &BalancingRule) -> String {
    let mut words = vec![format!("{} daddr {}", family(rule.frontend), rule.frontend)];
    if let Some(Ports { protocol, frontend, .. }) = rule.ports {
        words.push(format!("meta l4proto {} th dport {frontend}", name_of(protocol)));
    }
    if !rule.is_public {
        words.push(format!("iifname != \"{}\"", Network::Internet.name()));
    }
    words.join(" ")
}

/// The table that stands for the security groups.
pub fn security(model: &Model, machines: &[(Link, &Machine)]) -> String {
    let internet = format!("iifname \"{}\"", Network::Internet.name());
    let numbers: BTreeMap<_, _> = model.security_groups.keys().zip(0..).collect();
    let (mut inbound, mut outbound) = (Vec::new(), Vec::new());
    for (link, machine) in machines {
        let interface = link.interface();
        let groups: Vec<_> =
            machine.security_groups.iter().filter_map(|it| numbers.get(it)).collect();
        if groups.is_empty() {
            // A Standard public address is closed until a security group opens it.
            inbound.push(format!("oifname \"{interface}\" {internet} drop"));
        }
        for number in groups {
            inbound.push(format!("oifname \"{interface}\" jump inbound_{number}"));
            outbound.push(format!("iifname \"{interface}\" jump outbound_{number}"));
        }
    }

    let mut chains = Vec::new();
    for (rules, number) in model.security_groups.values().zip(0..) {
        for (direction, is_inbound) in [("inbound", true), ("outbound", false)] {
            let rules = rules.iter().filter(|rule| rule.is_inbound == is_inbound);
            chains.push(chain(&format!("{direction}_{number}"), None, rules.flat_map(statements)));
        }
    }
    chains.push(chain("inbound", None, inbound));
    let known = "ct state established,related accept".to_owned();
    let unbalanced = format!("{internet} meta mark 0 drop");
    let forwarded = [vec![known.clone(), unbalanced], outbound, vec!["jump inbound".to_owned()]];
    chains.push(chain(
        "forwarded",
        Some("filter hook forward priority filter"),
        forwarded.concat(),
    ));
    let probes =
        PROBE_SOURCES.map(|it| format!("meta l4proto tcp {} saddr {it} jump inbound", family(it)));
    let probes = [known].into_iter().chain(probes);
    chains.push(chain("probes", Some("filter hook output priority filter"), probes));
    table("security", chains)
}

/// One statement for each family that the rule can match. A rule that allows hands the packet to the next group.
fn statements(rule: &SecurityRule) -> Vec<String> {
    let has_ports = rule.source.ports.is_some() || rule.destination.ports.is_some();
    let protocol = match rule.protocol {
        None if has_ports => "meta l4proto { tcp, udp } ".to_owned(),
        None => String::new(),
        Some(protocol) => format!("meta l4proto {} ", name_of(protocol)),
    };
    let has_ports = matches!(rule.protocol, None | Some(Protocol::Tcp | Protocol::Udp));
    let verdict = if rule.allows { "return" } else { "drop" };
    let statement = |ip: &str| {
        let side = |side: &Side, letter: char| {
            let prefixes = IpNet::aggregate(&side.prefixes);
            let prefixes: Vec<_> = prefixes.iter().filter(|it| family(it.addr()) == ip).collect();
            let ports = match side.ports.as_deref().filter(|_| has_ports) {
                None => String::new(),
                Some([]) => return None,
                Some(ranges) => format!(" th {letter}port {}", set(merged(ranges))),
            };
            (!prefixes.is_empty()).then(|| format!("{ip} {letter}addr {}{ports}", set(prefixes)))
        };
        let (source, destination) = (side(&rule.source, 's')?, side(&rule.destination, 'd')?);
        Some(format!("{protocol}{source} {destination} {verdict}"))
    };
    ["ip", "ip6"].into_iter().filter_map(statement).collect()
}

/// nftables refuses a set whose ranges overlap.
fn merged(ranges: &[std::ops::RangeInclusive<u16>]) -> impl Iterator<Item = String> {
    let mut ranges: Vec<_> = ranges.iter().map(|it| (*it.start(), *it.end())).collect();
    ranges.sort_unstable();
    ranges.dedup_by(|next, kept| {
        let overlaps = next.0 <= kept.1;
        if overlaps {
            kept.1 = kept.1.max(next.1);
        }
        overlaps
    });
    ranges.into_iter().map(|(first, last)| match first == last {
        true => first.to_string(),
        false => format!("{first}-{last}"),
    })
}

/// The text replaces any earlier table of that name in one transaction.
fn table(name: &str, chains: impl IntoIterator<Item = String>) -> String {
    let chains: String = chains.into_iter().collect();
    format!("table inet {name}\ndelete table inet {name}\ntable inet {name} {{\n{chains}}}\n")
}

fn chain(name: &str, hook: Option<&str>, statements: impl IntoIterator<Item = String>) -> String {
    let lines = hook.map(|hook| format!("type {hook};")).into_iter().chain(statements);
    let lines: String = lines.map(|line| format!("    {line}\n")).collect();
    format!("  chain {name} {{\n{lines}  }}\n")
}

fn set(items: impl IntoIterator<Item = impl Display>) -> String {
    format!("{{ {} }}", items.into_iter().map(|it| it.to_string()).collect::<Vec<_>>().join(", "))
}

fn family(address: IpAddr) -> &'static str {
    if address.is_ipv6() { "ip6" } else { "ip" }
}

fn name_of(protocol: Protocol) -> &'static str {
    match protocol {
        Protocol::Tcp => "tcp",
        Protocol::Udp => "udp",
        Protocol::Icmp => "{ icmp, ipv6-icmp }",
        Protocol::Esp => "esp",
        Protocol::Ah => "ah",
    }
}
