//! One write for the security group.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use azure::model::{SecurityGroup, SecurityRule, State};
use azure::{Name, Scope};
use foldhash::HashMap;
use ipnet::IpNet;
use reconcile::Write;

use super::findings::{Changed, Differ, Subject};
use crate::observe::{ObservedGroup, ObservedRule};
use crate::render::RenderedGroup;
use crate::security_rule::{Form, RANGE_BITS, Shape};

/// Azure takes 4,000 destinations in a group. The gap between these two prevents flapping.
const COMPACT_ABOVE: usize = 3800;
const PLAIN_UP_TO: usize = 3000;

type Entries = BTreeMap<Shape, BTreeSet<IpAddr>>;

/// A rule that is to change: its shape unless that stays, and all its addresses.
struct Edit {
    shape: Option<Shape>,
    addresses: BTreeSet<IpAddr>,
}

pub fn diff<'a>(
    differ: &mut Differ<'_, 'a>,
    group: &'a ObservedGroup<'a>,
    rendered: &RenderedGroup<'a>,
) {
    let form = form_for(group, rendered);
    differ.diff.has_compact_rules = form == Form::Compact;
    let mut wanted = by_name(group, rendered, form);
    let mut changed: Changed = rendered.lacking.clone();
    let (mut edits, mut touched) = (BTreeMap::new(), BTreeSet::new());
    for (rule, untouched) in
        group.rules.iter().zip(&rendered.left.addresses).filter(|(rule, _)| rule.is_ours)
    {
        let (shape, mut addresses) = wanted.remove(&rule.resource.name).unzip();
        let addresses = &addresses.take().unwrap_or_default() | untouched;
        let is_reshaped = shape.is_some() && shape != rule.shape;
        if is_reshaped || addresses != rule.addresses {
            let lost = rule.addresses.iter().filter(|it| is_reshaped || !addresses.contains(it));
            lost.clone().for_each(|address| blame_removal(rendered, rule, *address, &mut changed));
            touched.extend(lost.chain(addresses.difference(&rule.addresses)));
            let shape = shape.filter(|_| is_reshaped);
            edits.insert(rule.resource.name.clone(), Edit { shape, addresses });
        }
    }
    for (name, (shape, addresses)) in wanted {
        touched.extend(&addresses);
        edits.insert(name, Edit { shape: Some(shape), addresses });
    }
    for (_, destination, services) in &rendered.legacy.removed {
        touched.extend(destination.parse::<IpAddr>());
        for service in services {
            changed.entry(*service).or_default();
        }
    }
    differ.diff.edited_addresses.clone_from(&touched);
    for (service, notice) in &rendered.legacy.notices {
        differ.diff.findings[*service].notices.push(notice.clone());
    }
    for service in changed.keys() {
        differ.admits(*service, group.id());
    }

    let is_in_use = differ.services.iter().any(|service| service.target().is_some());
    let tags =
        is_in_use.then(|| differ.retag_shared(group.id(), &group.resource.tags, true)).flatten();
    let has_edits = !(edits.is_empty() && rendered.legacy.removed.is_empty());
    if !has_edits && tags.is_none() && group.state() != State::Failed {
        return;
    }
    let scope = Scope::SecurityGroup(group.id().clone());
    let subject = Subject { scope: scope.clone(), id: group.id(), state: group.state() };
    differ.write(
        subject,
        &changed,
        |service| service.claim.has_entries,
        |_| {
            let mut body = edited(group, edits, rendered, form);
            let (tags, digest) = tags.unzip();
            body.tags = tags.or(body.tags);
            let mut write = Write::put(scope, &body, true);
            (write.effect.addresses, write.effect.tags) = (touched, digest);
            Ok(write)
        },
    );
}

/// Notes the Services that an entry goes for, unless other entries will say the same.
fn blame_removal(
    rendered: &RenderedGroup<'_>,
    rule: &ObservedRule<'_>,
    address: IpAddr,
    changed: &mut Changed,
) {
    let ownership = &rendered.ownership;
    let mut services: Vec<usize> = Vec::new();
    match rule.shape.as_ref().filter(|_| !rule.denies_all()) {
        Some(shape) => {
            let staying = rendered
                .entries
                .iter()
                .filter(|(it, all)| it.family == shape.family && all.contains(&address));
            for port in shape
                .all_ports()
                .filter(|(_, port)| !staying.clone().any(|(it, _)| it.covers(shape, *port)))
            {
                let claimers: Vec<_> = ownership.at_port(address, port).map(|(it, _)| it).collect();
                let all = ownership.at_address(address).map(|(it, _)| it);
                services
                    .extend(all.filter(|_| claimers.is_empty()).chain(claimers.iter().copied()));
            }
        }
        None => services.extend(ownership.at_address(address).map(|(it, _)| it)),
    }
    // An entry may go because a Node has, or because a neighbour on its address has changed.
    let is_drift = !ownership.is_node(address)
        && ownership.at_address(address).all(|(_, it)| it.was_confirmed());
    for service in services {
        *changed.entry(service).or_default() |= is_drift || !rule.is_as_written;
    }
}

fn form_for(group: &ObservedGroup<'_>, rendered: &RenderedGroup<'_>) -> Form {
    let ours = || group.rules.iter().zip(&rendered.left.addresses).filter(|(rule, _)| rule.is_ours);
    let count = |rule: &SecurityRule| rule.properties.all_destinations().count();
    let all: usize = group.resource.properties.rules.iter().map(count).sum();
    let replaced: usize =
        ours().map(|(rule, untouched)| count(rule.resource).saturating_sub(untouched.len())).sum();
    let plain = all - replaced + rendered.entries.values().map(BTreeSet::len).sum::<usize>();
    let is_compact = |(rule, untouched): (&ObservedRule<'_>, &BTreeSet<IpAddr>)| {
        Form::of(rule.resource) == Form::Compact && *untouched != rule.addresses
    };
    let is_crowded = match ours().any(is_compact) {
        true => plain > PLAIN_UP_TO,
        // A group that already has all that is wanted is left as it is, however full.
        false => plain > COMPACT_ABOVE && !rendered.lacking.is_empty(),
    };
    if is_crowded { Form::Compact } else { Form::Plain }
}

/// The rules that have these entries.
fn by_name(
    group: &ObservedGroup<'_>,
    RenderedGroup { entries, left, .. }: &RenderedGroup<'_>,
    form: Form,
) -> BTreeMap<Name, (Shape, BTreeSet<IpAddr>)> {
    let users = group
        .rules
        .iter()
        .filter(|it| !it.is_ours || left.edited_rules.contains(&it.resource.name));
    let users: HashMap<_, _> = users.map(|it| (&it.resource.name, it)).collect();
    let name = |(shape, mut addresses): (Shape, BTreeSet<IpAddr>)| {
        let mut name = shape.name(form);
        // What a rule that has become the user's lacks goes in one beside it.
        while let Some(theirs) = users.get(&name) {
            addresses.retain(|it| {
                !(theirs.shape.as_ref() == Some(&shape) && theirs.addresses.contains(it))
            });
            name = format!("{name}_").into();
        }
        (!addresses.is_empty()).then_some((name, (shape, addresses)))
    };
    let entries = if form == Form::Compact { merged(entries) } else { entries.clone() };
    entries.into_iter().filter_map(name).collect()
}

/// The fewest destinations that say the same: each address once for the same sources.
fn merged(entries: &Entries) -> Entries {
    let mut open: BTreeMap<Shape, BTreeMap<IpAddr, BTreeSet<u16>>> = BTreeMap::new();
    for (shape, addresses) in entries {
        let open = open.entry(Shape { ports: BTreeSet::new(), ..shape.clone() }).or_default();
        addresses.iter().for_each(|address| open.entry(*address).or_default().extend(&shape.ports));
    }
    let mut merged = Entries::new();
    for (shape, open) in open {
        let mut alike: BTreeMap<_, BTreeSet<IpAddr>> = BTreeMap::new();
        for (address, ports) in open {
            alike.entry(ports).or_default().insert(address);
        }
        merged.extend(
            alike.into_iter().map(|(ports, alike)| (Shape { ports, ..shape.clone() }, alike)),
        );
    }
    merged
}

fn edited(
    group: &ObservedGroup<'_>,
    mut edits: BTreeMap<Name, Edit>,
    rendered: &RenderedGroup<'_>,
    form: Form,
) -> SecurityGroup {
    let others: HashMap<_, _> =
        group.rules.iter().map(|it| (&it.resource.name, &it.other_destinations)).collect();
    let priorities = |rules: &[SecurityRule]| -> BTreeSet<u32> {
        rules.iter().filter_map(|it| it.properties.priority).collect()
    };
    let mut body = group.resource.clone();
    let rules = body.properties.rules.edit();
    let mut taken = priorities(rules);
    rules.retain_mut(|rule| {
        let removed = rendered.legacy.removed.iter().filter(|(name, ..)| **name == rule.name);
        let removed: Vec<_> = removed.map(|(_, destination, _)| *destination).collect();
        let destinations = match edits.remove(&rule.name) {
            Some(edit) => edit.apply(rule, others.get(&rule.name).map_or(&[], |it| it)),
            None if removed.is_empty() => return true,
            None => rule
                .properties
                .all_destinations()
                .filter(|it| !removed.contains(it))
                .map(String::from)
                .collect(),
        };
        let is_needed = !destinations.is_empty() || !rule.properties.destination_groups.is_empty();
        rule.properties.set_destinations(destinations);
        is_needed
    });
    if form == Form::Compact {
        taken = priorities(rules).into_iter().chain(0..last_overriding_deny(group)).collect();
    }
    for (name, edit) in edits {
        let mut rule = SecurityRule::new(name, Default::default());
        rule.properties.priority = edit.shape.as_ref().and_then(|shape| shape.priority(&taken));
        taken.extend(rule.properties.priority);
        let destinations = edit.apply(&mut rule, &[]);
        rule.properties.set_destinations(destinations);
        rules.push(rule);
    }
    body
}

impl Edit {
    /// Gives the rule its shape, and returns its destinations.
    fn apply(&self, rule: &mut SecurityRule, others: &[&str]) -> Vec<String> {
        self.shape.iter().for_each(|shape| shape.impose(rule));
        let mut ranges: Vec<_> = self.addresses.iter().copied().map(IpNet::from).collect();
        if Form::of(rule) == Form::Compact {
            let split =
                |it: IpNet| it.subnets(it.prefix_len().max(it.max_prefix_len() - RANGE_BITS));
            ranges = IpNet::aggregate(&ranges).into_iter().flat_map(split).flatten().collect();
        }
        let text = |it: IpNet| {
            if it.prefix_len() == it.max_prefix_len() {
                it.addr().to_string()
            } else {
                it.to_string()
            }
        };
        let sorted: BTreeSet<_> =
            ranges.into_iter().map(text).chain(others.iter().map(|it| (*it).to_owned())).collect();
        sorted.into_iter().collect()
    }
}

/// The priority of the user's last deny rule that outranks an allow rule of ours. A merged rule must
/// not overtake it.
fn last_overriding_deny(group: &ObservedGroup<'_>) -> u32 {
    let ours = || group.rules.iter().filter(|rule| rule.is_ours);
    let last_allow =
        ours().filter(|it| !it.denies()).filter_map(|it| it.resource.properties.priority).max();
    let all = group.resource.properties.rules.iter();
    let denying = all.filter(|it| it.properties.denies() && it.properties.direction == "Inbound");
    let theirs = denying.filter(|rule| ours().all(|it| it.resource.name != rule.name));
    theirs
        .filter_map(|it| it.properties.priority)
        .filter(|it| Some(*it) < last_allow)
        .max()
        .unwrap_or_default()
}
