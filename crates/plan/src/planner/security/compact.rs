//! Fitting more into a security group that is nearly full, without admitting more.
//!
//! In Azure, a compact rule has all the ports that its destinations open to the same sources, and
//! lists neighbouring addresses as ranges. The planner never sees one. It works on *parts*: rules
//! of one port and plain addresses, which say the same and of which each Service's can be told.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use azure::Name;
use azure::model::{SecurityGroup, SecurityRule};
use foldhash::HashMap;
use ipnet::IpNet;

use super::claims::Claims;
use super::shape::{self, Form, Shape};

/// Azure takes 4,000 destinations in a group. The gap between these two prevents flapping.
const COMPACT_ABOVE: usize = 3800;
const PLAIN_UP_TO: usize = 3000;
/// The size of the widest range that we write, and so of the widest that we take for ours.
const RANGE_BITS: u8 = 8;

/// The form that the Services' entries should have.
pub fn form_for(claims: &Claims<'_, '_>, stored: &SecurityGroup) -> Form {
    let granted: HashMap<Name, _> =
        claims.granted.iter().map(|(shape, wanted)| (shape.name(Form::Plain), wanted)).collect();
    let wanted: usize = granted.values().map(|wanted| wanted.len()).sum();
    let (mut present, mut others) = (0, 0);
    for rule in stored.properties.rules.iter() {
        let is_plain = shape::is_ours(rule) && Form::of(rule) == Form::Plain;
        let wanted = granted.get(&rule.name);
        for destination in rule.properties.all_destinations() {
            match destination.parse() {
                Ok(address) if wanted.is_some_and(|it| it.contains_key(&address)) => present += 1,
                Ok(address) if is_plain && claims.is_going(rule, address) => {}
                _ => others += 1,
            }
        }
    }
    let is_crowded = match is_in_use(stored) {
        true => wanted + others > PLAIN_UP_TO,
        // A group that already has all that is wanted is left as it is, however full.
        false => wanted + others > COMPACT_ABOVE && present < wanted,
    };
    if is_crowded { Form::Part } else { Form::Plain }
}

pub fn is_in_use(group: &SecurityGroup) -> bool {
    group.properties.rules.iter().any(is_compact)
}

fn is_compact(rule: &SecurityRule) -> bool {
    shape::is_ours(rule) && Form::of(rule) == Form::Compact
}

/// Replaces the compact rules by their parts. One that was edited by hand stays whole, with its
/// ranges spelled out, so that the planner moves our addresses out of it.
pub fn expand(stored: &SecurityGroup) -> Cow<'_, SecurityGroup> {
    if !is_in_use(stored) {
        return Cow::Borrowed(stored);
    }
    let mut rules = Vec::new();
    let mut parts: BTreeMap<Shape, (Option<u32>, BTreeSet<IpAddr>)> = BTreeMap::new();
    for rule in stored.properties.rules.iter() {
        if !is_compact(rule) {
            rules.push(rule.clone());
            continue;
        }
        let (addresses, rest) = spell_out(rule);
        let is_as_written = |shape: &Shape| {
            shape.name(Form::Compact) == rule.name.trim_end_matches('_')
                && rest.is_empty()
                && rule.properties.destination_groups.is_empty()
        };
        if let Some(shape) = Shape::of(rule).filter(is_as_written) {
            for part in shape.parts() {
                let (priority, listed) = parts.entry(part).or_default();
                *priority = rule.properties.priority;
                listed.extend(&addresses);
            }
        } else {
            let mut rule = rule.clone();
            let addresses = addresses.iter().map(IpAddr::to_string);
            rule.properties.set_destinations(addresses.chain(rest).collect());
            rules.push(rule);
        }
    }
    rules.extend(parts.into_iter().map(|(shape, (priority, addresses))| {
        let mut rule = SecurityRule::new(shape.name(Form::Part), Default::default());
        shape.impose(&mut rule);
        rule.properties.priority = priority;
        rule.properties.set_destinations(addresses.iter().map(IpAddr::to_string).collect());
        rule
    }));
    let mut group = stored.clone();
    group.properties.rules = rules.into_iter().collect();
    Cow::Owned(group)
}

/// Turns the parts of an edited group into compact rules. Those that are `stored` keep their place.
pub fn fold(group: &mut SecurityGroup, stored: &SecurityGroup) {
    let rules = group.properties.rules.edit();
    let parts: Vec<_> = rules.extract_if(.., |rule| Form::of(rule) == Form::Part).collect();
    for rule in rules.iter_mut().filter(|rule| is_compact(rule)) {
        let (addresses, rest) = spell_out(rule);
        rule.properties.set_destinations(ranges(&addresses).chain(rest).collect());
    }
    let mut new = Vec::new();
    for (shape, addresses) in merged(&parts) {
        let mut name = shape.name(Form::Compact);
        while rules.iter().any(|rule| rule.name == name) {
            name = format!("{name}_").into();
        }
        let known = stored.properties.rules.iter().find(|rule| rule.name == name);
        let mut rule =
            known.cloned().unwrap_or_else(|| SecurityRule::new(name, Default::default()));
        shape.impose(&mut rule);
        rule.properties.set_destinations(ranges(&addresses).collect());
        if known.is_none() {
            new.push((rules.len(), shape));
        }
        rules.push(rule);
    }
    let mut taken: BTreeSet<u32> =
        rules.iter().filter_map(|rule| rule.properties.priority).collect();
    taken.extend(0..last_overriding_deny(stored));
    for (position, shape) in new {
        rules[position].properties.priority = shape.priority(&taken);
        taken.extend(rules[position].properties.priority);
    }
}

/// The fewest destinations that say what the parts say: each address once for the same sources.
fn merged(parts: &[SecurityRule]) -> BTreeMap<Shape, BTreeSet<IpAddr>> {
    let mut open: BTreeMap<Shape, BTreeMap<IpAddr, BTreeSet<&str>>> = BTreeMap::new();
    for (shape, part) in parts.iter().filter_map(|part| Some((Shape::of(part)?, part))) {
        let open = open.entry(shape.with_ports([])).or_default();
        for address in shape::addresses(part) {
            open.entry(address).or_default().extend(part.properties.all_ports());
        }
    }
    let mut merged = BTreeMap::new();
    for (shape, open) in open {
        let mut alike: BTreeMap<_, BTreeSet<IpAddr>> = BTreeMap::new();
        for (address, ports) in open {
            alike.entry(ports).or_default().insert(address);
        }
        merged.extend(alike.into_iter().map(|(ports, alike)| (shape.with_ports(ports), alike)));
    }
    merged
}

/// The priority of the user's last deny rule that outranks an allow rule of ours. A merged rule must
/// not overtake it.
fn last_overriding_deny(group: &SecurityGroup) -> u32 {
    let priorities = |is_ours: bool, denies: bool| {
        let inbound =
            group.properties.rules.iter().filter(|it| it.properties.direction == "Inbound");
        inbound
            .filter(move |it| shape::is_ours(it) == is_ours && it.properties.denies() == denies)
            .filter_map(|it| it.properties.priority)
    };
    let last_allow = priorities(true, false).max().unwrap_or_default();
    priorities(false, true).filter(|deny| *deny < last_allow).max().unwrap_or_default()
}

/// A rule's addresses, and the destinations that we cannot have written.
fn spell_out(rule: &SecurityRule) -> (BTreeSet<IpAddr>, Vec<String>) {
    let (mut addresses, mut rest) = (BTreeSet::new(), Vec::new());
    for text in rule.properties.all_destinations() {
        let range = text.parse::<IpAddr>().map(IpNet::from).or_else(|_| text.parse::<IpNet>());
        match range.ok().filter(|it| it.max_prefix_len() - it.prefix_len() <= RANGE_BITS) {
            Some(range) => addresses.extend(split(range, 0).map(|single| single.addr())),
            None => rest.push(text.to_owned()),
        }
    }
    (addresses, rest)
}

/// Ranges that hold these addresses and no other.
fn ranges(addresses: &BTreeSet<IpAddr>) -> impl Iterator<Item = String> + use<> {
    let singles = addresses.iter().copied().map(IpNet::from).collect();
    IpNet::aggregate(&singles).into_iter().flat_map(|range| split(range, RANGE_BITS)).map(|range| {
        match range.prefix_len() == range.max_prefix_len() {
            true => range.addr().to_string(),
            false => range.to_string(),
        }
    })
}

/// The range in pieces of at most `bits` host bits.
fn split(range: IpNet, bits: u8) -> impl Iterator<Item = IpNet> {
    range.subnets(range.prefix_len().max(range.max_prefix_len() - bits)).into_iter().flatten()
}
