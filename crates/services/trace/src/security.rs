//! A security group's inbound rules, applied in priority order.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use azure::model::{SecurityGroup, SecurityRule, SecurityRuleProperties};
use reconcile::words::some_of;
use serde::Serialize;

use crate::addresses::Addresses;
use crate::tags::{Members, Tags, items};

/// Name, priority, source and destination. Azure lets nobody change them.
const DEFAULT_RULES: [(&str, u32, &str, &str); 3] = [
    ("AllowVnetInBound", 65000, "VirtualNetwork", "VirtualNetwork"),
    ("AllowAzureLoadBalancerInBound", 65001, "AzureLoadBalancer", "*"),
    ("DenyAllInBound", 65500, "*", "*"),
];

/// Packets as the security group sees them, after the load balancer.
pub struct Packets<'a> {
    pub sources: &'a Addresses,
    /// They come from a tag that cannot be resolved, which lies somewhere in `sources`.
    pub tag: Option<&'a str>,
    pub protocol: &'a str,
    pub destination: IpAddr,
    pub port: u16,
}

/// The sources that may get through, and those that may not. One in both cannot be decided.
#[derive(Clone, Debug, Default)]
pub struct Passage {
    pub admitted: Addresses,
    pub denied: Addresses,
    pub rules: Vec<Considered>,
}

/// A rule that covers the packets' protocol, destination and port.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Considered {
    pub group: String,
    pub priority: u32,
    pub name: String,
    pub allows: bool,
    pub sources: String,
    pub matches: Match,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub doubt: Option<String>,
}

/// How much of the sources that no earlier rule took.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Match {
    None,
    Unknown,
    Some,
    All,
}

pub struct Filter {
    pub name: String,
    rules: Vec<Rule>,
}

struct Rule {
    built: SecurityRule,
    named_sources: Vec<String>,
    sources: Members,
    destinations: Members,
    ports: Vec<RangeInclusive<u16>>,
}

impl Filter {
    pub fn new(group: &SecurityGroup, tags: &Tags) -> Self {
        let own = group.properties.rules.iter().filter(|it| it.properties.direction == "Inbound");
        let all = own.cloned().chain(DEFAULT_RULES.map(default_rule));
        let of_destinations = tags.of_destinations();
        let mut rules: Vec<_> = all.map(|rule| Rule::new(rule, tags, &of_destinations)).collect();
        rules.sort_by_key(|rule| rule.built.properties.priority);
        Self { name: group.id.name().to_owned(), rules }
    }

    /// The rules that may have this destination, by position, and whether each surely does.
    pub fn rules_for(&self, address: IpAddr) -> Vec<(usize, bool)> {
        let destinations = self.rules.iter().map(|rule| &rule.destinations).enumerate();
        let possible = destinations.filter(|(_, it)| it.possibly.contains(address));
        possible.map(|(at, it)| (at, it.surely.contains(address))).collect()
    }

    pub fn pass(&self, packets: &Packets<'_>) -> Passage {
        let (mut passage, mut left) = (Passage::default(), packets.sources.clone());
        for rule in self.rules.iter().filter(|rule| rule.may_cover(packets)) {
            if left.is_empty() {
                break;
            }
            let Members { surely, possibly, doubt } = rule.takes(packets);
            let (surely, possibly) = (left.and(&surely), left.and(&possibly));
            let matches = match () {
                () if possibly.is_empty() => Match::None,
                () if surely != possibly => Match::Unknown,
                () if surely == left => Match::All,
                () if packets.tag.is_some() => Match::Unknown,
                () => Match::Some,
            };
            let allows = !rule.built.properties.denies();
            let side = if allows { &mut passage.admitted } else { &mut passage.denied };
            *side = side.or(&possibly);
            left = left.without(&surely);
            let unresolved =
                || Some(format!("the service tag {} cannot be resolved", packets.tag?));
            passage.rules.push(Considered {
                group: self.name.clone(),
                priority: rule.built.properties.priority.unwrap_or_default(),
                name: rule.built.name.to_string(),
                allows,
                sources: some_of(&rule.named_sources),
                matches,
                doubt: doubt.or_else(unresolved).filter(|_| matches == Match::Unknown),
            });
        }
        passage
    }
}

impl Considered {
    /// Whether it is neither Lazuli's nor Azure's last resort, which deny only what no rule admits.
    pub fn is_foreign(&self) -> bool {
        self.name != "DenyAllInBound" && !self.name.starts_with("k8s-azure-lb_")
    }
}

impl fmt::Display for Considered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, priority, group, .. } = self;
        write!(f, "the rule {name} (priority {priority}) of security group {group}")
    }
}

impl Passage {
    /// The first rule that is known to deny some of the sources.
    pub fn denial(&self) -> Option<&Considered> {
        self.rules.iter().find(|it| !it.allows && matches!(it.matches, Match::Some | Match::All))
    }

    /// The rule to name where all sources are denied: the one that took the last of them.
    pub fn last_denial(&self) -> Option<&Considered> {
        let denials = self.rules.iter().filter(|it| !it.allows && it.matches != Match::None);
        let deciding = denials.clone().rfind(|it| it.matches == Match::All);
        deciding.or_else(|| denials.clone().next())
    }

    pub fn admitting(sources: &Addresses) -> Self {
        Self { admitted: sources.clone(), ..Self::default() }
    }

    /// A packet must pass both.
    pub fn then(mut self, next: Self) -> Self {
        self.rules.extend(next.rules);
        Self {
            admitted: self.admitted.and(&next.admitted),
            denied: self.denied.or(&next.denied),
            rules: self.rules,
        }
    }
}

impl Rule {
    fn new(built: SecurityRule, tags: &Tags, of_destinations: &Tags) -> Self {
        let it = &built.properties;
        let linked = it.rest.get("sourceApplicationSecurityGroups").map_or(&[][..], items);
        let from: Vec<_> =
            linked.iter().filter_map(|it| it["id"].as_str()?.rsplit('/').next()).collect();
        let to: Vec<_> = it.destination_groups.iter().map(|link| link.id.name()).collect();
        let with_groups = |members, groups: &[&str]| {
            groups.iter().map(|name| tags.group_members(name)).fold(members, Members::or)
        };
        Self {
            named_sources: it.all_sources().chain(from.iter().copied()).map(String::from).collect(),
            sources: with_groups(tags.members(it.all_sources()), &from),
            destinations: with_groups(of_destinations.members(it.all_destinations()), &to),
            ports: it.all_ports().filter_map(ports).collect(),
            built,
        }
    }

    fn may_cover(&self, packets: &Packets<'_>) -> bool {
        let it = &self.built.properties;
        self.ports.iter().any(|range| range.contains(&packets.port))
            && (it.protocol == "*" || it.protocol == packets.protocol)
            && self.destinations.possibly.contains(packets.destination)
    }

    /// The sources whose packets it matches.
    fn takes(&self, packets: &Packets<'_>) -> Members {
        let it = &self.built.properties;
        let is_named = |tag| it.all_sources().any(|source| source.eq_ignore_ascii_case(tag));
        let sources = match packets.tag {
            Some(tag) if is_named(tag) => Members::exactly(Addresses::all()),
            _ => self.sources.clone(),
        };
        let mut client_ports = it.all_source_ports().filter_map(ports);
        if !self.destinations.surely.contains(packets.destination) {
            Members::among(sources.possibly, self.destinations.doubt.clone().unwrap_or_default())
        } else if !client_ports.any(|range| range.contains(&1) && range.contains(&u16::MAX)) {
            Members::among(sources.possibly, "it depends on the client's port".into())
        } else {
            sources
        }
    }
}

fn default_rule((name, priority, source, destination): (&str, u32, &str, &str)) -> SecurityRule {
    let properties = SecurityRuleProperties {
        access: if name.starts_with("Allow") { "Allow" } else { "Deny" }.into(),
        priority: Some(priority),
        protocol: "*".into(),
        source: Some(source.into()),
        source_port: Some("*".into()),
        destination: Some(destination.into()),
        port: Some("*".into()),
        ..Default::default()
    };
    SecurityRule::new(name.into(), properties)
}

fn ports(text: &str) -> Option<RangeInclusive<u16>> {
    if text == "*" {
        return Some(0..=u16::MAX);
    }
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.trim().parse().ok()?..=last.trim().parse().ok()?)
}
