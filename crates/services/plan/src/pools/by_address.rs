//! Pools that list their Nodes' addresses.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::net::IpAddr;

use azure::model::{AdminState, PoolMember, PoolMemberProperties};
use foldhash::{HashMap, HashSet};

use super::departures::Departures;
use super::drain;
use super::membership::{Fill, PoolMembership};
use crate::input::Input;
use crate::node::{Membership, Node};

pub fn fill<'a>(input: Input<'a>, pool: &mut PoolMembership<'a>, departures: &Departures<'a>) {
    let listed = &pool.listed;
    let wanted = match &pool.nodes {
        Ok(nodes) if !pool.is_pre_configured => Some(members(input, pool, nodes, departures)),
        _ => None,
    };
    // A single load balancer's pool may also carry the Nodes' outbound traffic, so it is never emptied.
    let wanted =
        wanted.filter(|members| !(members.is_empty() && input.config.balancers.is_empty()));
    pool.members = wanted.unwrap_or_else(|| listed.iter().map(as_listed).collect());
    pool.is_read = pool.nodes.as_ref().map(drop).map_err(Clone::clone);

    let losing =
        input.observed.pending.get(&pool.balancer).filter(|it| it.left_pools.contains(&pool.id));
    let is_emptied =
        losing.is_some_and(|it| it.nodes.len() == listed.len() && it.joined_pools.is_empty());
    let keeps_one = pool.members.iter().any(|(_, member)| matches!(member, Cow::Borrowed(_)));
    pool.fill = match (pool.has_nics() || !listed.is_empty(), pool.members.is_empty()) {
        (true, true) if !listed.is_empty() => Fill::Empty,
        (true, _) if is_emptied => Fill::Coming,
        (true, _) if losing.is_some() || !keeps_one => Fill::Changing,
        (true, _) => Fill::Confirmed,
        (false, false) => Fill::Coming,
        (false, true) => Fill::Empty,
    };
}

fn as_listed<'a>(&(address, member): &(IpAddr, &'a PoolMember)) -> (IpAddr, Cow<'a, PoolMember>) {
    (address, Cow::Borrowed(member))
}

fn members<'a>(
    input: Input<'a>,
    pool: &PoolMembership<'a>,
    nodes: &[&'a Node],
    departures: &Departures<'a>,
) -> Vec<(IpAddr, Cow<'a, PoolMember>)> {
    let mut missing: HashMap<IpAddr, &str> =
        nodes.iter().filter_map(|node| Some((node.address(pool.family)?, &*node.name))).collect();
    let (mut members, mut others) = (Vec::new(), Vec::new());
    let kept = departures.kept.get(&pool.id);
    for member @ (address, _) in &pool.listed {
        let stays =
            missing.remove(address).is_some() || kept.is_some_and(|it| it.contains(address));
        if stays { members.push(as_listed(member)) } else { others.push(member) }
    }
    if !others.is_empty() {
        // A Node that shows no address just now has not left.
        let silent = nodes.iter().copied().filter(|node| node.addresses.is_empty());
        let all = input.cluster.nodes.values().filter(|_| !pool.is_local);
        let as_is = all.clone().filter(|node| node.membership == Membership::AsIs);
        let left_in: HashSet<&str> = silent
            .chain(as_is)
            .chain(pool.unplaced.iter().copied())
            .map(|node| &*node.name)
            .collect();
        let draining = all.filter(|node| node.membership == Membership::Draining);
        let draining: HashSet<_> = draining.filter_map(|node| node.address(pool.family)).collect();
        let unplaced: HashSet<_> = pool.unplaced.iter().flat_map(|node| &node.addresses).collect();
        others.retain(|(address, it)| {
            let is_down = it.properties.admin_state() == AdminState::Down;
            left_in.contains(it.name.as_str())
                || unplaced.contains(address)
                || (draining.contains(address) && (is_down || drain::is_possible(input, pool)))
        });
        members.extend(others.into_iter().map(as_listed));
    }
    members.extend(BTreeMap::from_iter(missing).into_iter().map(|(address, name)| {
        let properties =
            PoolMemberProperties { address: Some(address.to_string()), ..Default::default() };
        (address, Cow::Owned(PoolMember::new(name.into(), properties)))
    }));
    members
}
