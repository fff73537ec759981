//! Pools that list their Nodes' addresses. Members change by a write to the pool, because what a
//! write to the load balancer does to them is not documented.

use std::borrow::Cow;
use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::net::IpAddr;

use azure::model::{Link, LoadBalancer, Pool, PoolMember, PoolMemberProperties, State};
use foldhash::{HashMap, HashSet};
use serde_json::json;

use super::{Attachments, Demand};
use crate::node::Membership;
use crate::observed::{Step, refuse};
use crate::planner::Round;
use crate::{Action, Precondition, Write};

fn listed(pool: &Pool) -> impl Iterator<Item = (IpAddr, &PoolMember)> {
    pool.properties.members.iter().filter_map(|it| Some((it.properties.address()?, it)))
}

/// The members that the pool should have. Those that it has already stay as they are.
pub(super) fn members<'a>(
    round: &Round<'_>,
    demand: &Demand<'a>,
) -> Step<Vec<Cow<'a, PoolMember>>> {
    let present = || demand.built.into_iter().flat_map(|(_, pool)| listed(pool));
    let as_it_is = || Ok(present().map(|(_, member)| Cow::Borrowed(member)).collect());
    if demand.is_pre_configured {
        return as_it_is();
    }
    let nodes = demand.wanted.as_ref().map_err(Clone::clone)?;
    let mut missing: HashMap<IpAddr, &str> =
        nodes.iter().filter_map(|node| Some((node.address(demand.family)?, &*node.name))).collect();
    // A Node that shows no address just now has not left.
    let left_in = LazyCell::new(|| -> HashSet<&str> {
        let silent = nodes.iter().copied().filter(|node| node.addresses.is_empty());
        let all = (!demand.is_local).then_some(round.cluster.nodes.values()).into_iter().flatten();
        let as_is = all.filter(|node| node.membership == Membership::AsIs);
        silent.chain(as_is).map(|node| &*node.name).collect()
    });
    let stays = |(address, member): &(IpAddr, &PoolMember)| {
        missing.remove(address).is_some()
            || demand.kept.contains(address)
            || left_in.contains(member.name.as_str())
    };
    let mut members: Vec<_> = present().filter(stays).map(|(_, it)| Cow::Borrowed(it)).collect();
    members.extend(BTreeMap::from_iter(missing).into_iter().map(|(address, name)| {
        let properties =
            PoolMemberProperties { address: Some(address.to_string()), ..Default::default() };
        Cow::Owned(PoolMember::new(name.into(), properties))
    }));
    // A single load balancer's pool may also carry the Nodes' outbound traffic.
    if members.is_empty() && round.config.balancers.is_empty() {
        return as_it_is();
    }
    Ok(members)
}

pub(super) fn fill<'a>(
    round: &Round<'a>,
    demand: &Demand<'a>,
    attachments: &mut Attachments<'_, 'a>,
) -> Step<()> {
    let Some((balancer, pool)) = demand.built else { return Ok(()) };
    if !pool.properties.interfaces.is_empty() && round.config.migrate_to_ip_pools {
        attachments.read_members(pool)?;
        let write = pool_write(
            round,
            balancer,
            Action::Post("migrateToIpBased", json!({"pools": [pool.name]})),
        )?;
        round.write(Write { precondition: Precondition::None, ..write }, []);
        return Ok(());
    }
    attachments.empty_pool(&demand.id, pool)?;
    let members = members(round, demand)?;
    let is_present = |member: &Cow<_>| matches!(member, Cow::Borrowed(_));
    if members.iter().all(is_present) && members.len() == listed(pool).count() {
        return Ok(());
    }
    let mut members: Vec<PoolMember> = members.into_iter().map(Cow::into_owned).collect();
    let names = |members: &mut dyn Iterator<Item = &PoolMember>| -> BTreeMap<_, _> {
        members.map(|member| (member.properties.address(), member.name.to_string())).collect()
    };
    let (before, after) = (names(&mut listed(pool).map(|(_, it)| it)), names(&mut members.iter()));
    let Some(vnet) = &round.config.vnet else {
        return refuse("vnetName must be set in the cloud configuration".into());
    };
    let mut draft = pool.clone();
    draft.properties.network.get_or_insert_with(|| Link::to(vnet.clone()));
    // Azure takes the network from the pool or from its members, not from both.
    members.iter_mut().for_each(|member| member.properties.network = None);
    draft.properties.members = members.into_iter().collect();
    let mut write = pool_write(round, balancer, Action::Put(json!(draft)))?.at(demand.id.clone());
    let moved = before
        .iter()
        .chain(&after)
        .filter(|(address, _)| before.contains_key(address) != after.contains_key(address));
    write.effect.nodes = moved.map(|(_, name)| name.clone()).collect();
    round.write(write, []);
    Ok(())
}

/// Passes once the pool lists no address, which NICs need before they can join it.
pub(super) fn clear(round: &Round<'_>, demand: &Demand<'_>) -> Step<()> {
    let Some((balancer, pool)) = demand.built.filter(|(_, pool)| listed(pool).next().is_some())
    else {
        return Ok(());
    };
    let mut draft = pool.clone();
    draft.properties.members.edit().clear();
    draft.properties.network = None;
    round.write(pool_write(round, balancer, Action::Put(json!(draft)))?.at(demand.id.clone()), []);
    Err(round.view.awaiting(&round.balancer_scope(), &demand.id))
}

fn pool_write(round: &Round<'_>, balancer: &LoadBalancer, action: Action) -> Step<Write> {
    let (scope, state) = (round.balancer_scope(), State::of(&balancer.properties.state));
    round.view.at_rest(&scope, &balancer.id, state)?;
    if state == State::Failed {
        return Err(round.view.awaiting(&scope, &balancer.id));
    }
    Ok(Write::new(scope, &balancer.id, &balancer.etag, action))
}
