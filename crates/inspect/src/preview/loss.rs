//! The changes that can stop traffic which flows today, or that cannot be undone.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use azure::model::SecurityGroup;
use azure::{Model, Resource, ResourceId};
use ipnet::IpNet;

use super::blame::{Blame, Causes};
use super::change::{Action, Change, Field, PRIVATE_LINK, PUBLIC_IP, SCALE_SET, field};
use super::facts::{CONNECTION, FRONTEND, MEMBERS, POOL, ROUTE, RULE, member_name, pools_of};
use super::guard::Guard;
use super::rehearsal::Rehearsal;
use super::replica::Touch;
use services_trace::tags::INTERNET;

/// Sentences that go on from the resource's name.
pub fn of(
    change: &Change,
    (id, touch): (&ResourceId, &Touch),
    rehearsal: &Rehearsal,
    blame: &Blame,
    guard: &Guard,
) -> Vec<(String, Causes)> {
    let mut losses = of_parts(change);
    let mut lose = |what: String| losses.push((what, change.causes.clone()));
    if change.kind == PUBLIC_IP {
        removed(&change.fields, "ipAddress")
            .for_each(|it| lose(format!("releases the address {it}")));
        let labels = removed(&change.fields, "dnsSettings.domainNameLabel");
        labels.for_each(|label| lose(format!("gives up the DNS label {label}")));
    }
    if change.kind == PRIVATE_LINK && matches!(change.action, Action::Delete | Action::Replace) {
        lose("is deleted".into());
    }
    let (Some(before), Some(after)) = (&touch.before, rehearsal.replica.get(&touch.scope, id))
    else {
        return losses;
    };
    // A scale set's model takes no traffic.
    for pool in (&pools_of(before) - &pools_of(after)).iter().filter(|_| change.kind != SCALE_SET) {
        let why = if blame.node_of(before).is_none() { ", and has no Node" } else { "" };
        if !rehearsal.replica.migrated.contains(pool) {
            let balancer = pool.parent().map(|it| it.name().to_owned()).unwrap_or_default();
            lose(format!("leaves pool {} of load balancer {balancer}{why}", pool.name()));
        }
    }
    for (destination, what) in of_security_group(before, after, guard) {
        if !rehearsal.unassigned.is_stand_in(&destination.to_string()) {
            losses.push((what, blame.of_addresses([destination], touch)));
        }
    }
    losses
}

fn removed<'f>(fields: &'f [Field], name: &str) -> impl Iterator<Item = &'f str> {
    field(fields, name).into_iter().flat_map(|it| &it.removed).map(String::as_str)
}

fn of_parts(change: &Change) -> Vec<(String, Causes)> {
    let mut losses = Vec::new();
    for part in &change.parts {
        let was = |name| removed(&part.fields, name).next();
        let mut lose = |what: String| losses.push((what, part.causes.clone()));
        let is_gone = part.action == Action::Delete;
        match part.kind.as_str() {
            FRONTEND => was("privateIPAddress")
                .or(was("publicIPAddress"))
                .into_iter()
                .for_each(|address| lose(format!("loses the frontend at {address}"))),
            RULE if is_gone => lose(match (was("protocol"), was("frontendPort")) {
                (Some(protocol), Some(port)) if port != "0" => {
                    format!("loses the rule for {protocol} port {port}")
                }
                _ => "loses the rule for all ports".into(),
            }),
            ROUTE if is_gone => {
                lose(format!("loses the route to {}", was("addressPrefix").unwrap_or("?")))
            }
            ROUTE => was("nextHopIpAddress")
                .into_iter()
                .for_each(|hop| lose(format!("no longer sends route {} to {hop}", part.name))),
            CONNECTION if is_gone => {
                lose(format!("loses private endpoint connection {}", part.name))
            }
            POOL => losses.extend(removed(&part.fields, MEMBERS).map(|member| {
                let node = member_name(member).map(|node| format!("Node {node}"));
                (format!("takes {member} out of pool {}", part.name), node.into_iter().collect())
            })),
            _ => {}
        }
    }
    losses
}

/// For each destination, whether denied or allowed, and protocol: the sources and ports.
type Entries<'a> = BTreeMap<(IpAddr, bool, String), BTreeSet<(&'a str, &'a str)>>;

fn entries(resource: &Resource) -> Entries<'_> {
    let mut entries = Entries::new();
    for rule in
        SecurityGroup::within(resource).into_iter().flat_map(|it| it.properties.rules.iter())
    {
        let rule = &rule.properties;
        for destination in
            rule.all_destinations().flat_map(addresses).filter(|_| rule.direction == "Inbound")
        {
            let pairs =
                rule.all_sources().flat_map(|it| rule.all_ports().map(move |port| (it, port)));
            let key = (destination, rule.denies(), rule.protocol.to_ascii_uppercase());
            entries.entry(key).or_default().extend(pairs);
        }
    }
    entries
}

/// A crowded group lists neighbouring addresses as small ranges. Wider ones are never Lazuli's.
pub fn addresses(destination: &str) -> Vec<IpAddr> {
    match destination.parse::<IpNet>() {
        Ok(range) if range.max_prefix_len() - range.prefix_len() <= 8 => range
            .subnets(range.max_prefix_len())
            .into_iter()
            .flatten()
            .map(|it| it.addr())
            .collect(),
        _ => destination.parse().into_iter().collect(),
    }
}

/// An address moves to another rule whenever its ports or sources change, so rules alone say nothing.
fn of_security_group(before: &Resource, after: &Resource, guard: &Guard) -> Vec<(IpAddr, String)> {
    let (before, after, mut losses) = (entries(before), entries(after), Vec::new());
    for (key @ (destination, denies, protocol), pairs) in &before {
        let is_kept = |&&(source, port): &&(&str, &str)| {
            let mut kept = after.get(key).into_iter().flatten();
            kept.any(|&(wider, same)| same == port && covers(wider, source))
                // Another rule, such as one of Azure's defaults, may admit the source in its place.
                || (!denies && port.parse().is_ok_and(|port| guard.admits(source, protocol, (*destination, port))))
        };
        let mut closed: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for (source, port) in pairs.iter().filter(|pair| !is_kept(pair)) {
            closed.entry(port).or_default().push(source);
        }
        losses.extend(closed.into_iter().map(|(port, sources)| {
            let sources = sources.join(", ");
            let what = match denies {
                true => format!("no longer denies other traffic to {destination}"),
                false => {
                    format!("no longer allows {sources} to {protocol} port {port} of {destination}")
                }
            };
            (*destination, what)
        }));
    }
    let denied = after.keys().filter(|key| key.1 && !before.contains_key(key));
    for destination in denied.map(|(destination, ..)| destination).collect::<BTreeSet<_>>() {
        losses.push((*destination, format!("starts to deny other traffic to {destination}")));
    }
    losses
}

/// A Service that is open to the Internet restricts nobody. Any other service tag covers only itself.
fn covers(wider: &str, source: &str) -> bool {
    let ranges = wider.parse::<IpNet>().ok().zip(source.parse::<IpNet>().ok());
    wider == "*"
        || wider.eq_ignore_ascii_case(INTERNET)
        || wider.eq_ignore_ascii_case(source)
        || ranges.is_some_and(|(a, b)| a.contains(&b))
}
