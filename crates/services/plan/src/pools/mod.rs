//! Which Nodes belong in which backend pool, and whether a pool can take traffic.

mod assignment;
mod backends;
mod by_address;
mod by_interface;
mod departures;
mod drain;
mod member;
mod membership;
mod node_addresses;
mod roster;

use std::collections::{BTreeMap, BTreeSet};

use azure::config::{PoolType, Sku};
use azure::{Name, ResourceId};
use reconcile::{Family, Notice, Step, View};

use self::assignment::NodeAssignment;
use self::departures::Departures;
use self::drain::Drains;
pub use self::drain::StateChange;
pub use self::member::{Member, Slot};
pub use self::membership::{Backends, Fill, Join, PoolMembership};
pub use self::node_addresses::{NodeAddresses, Standing};
use self::roster::Roster;
use crate::assign::{Assignment, Intent};
use crate::input::Input;
use crate::names;
use crate::node::{Node, NodeSets};
use crate::output::KnownMembers;
use crate::parse::Ports;

/// The pools that some Service uses. The others are left as they are.
pub struct Pools<'a> {
    pub all: BTreeMap<ResourceId, PoolMembership<'a>>,
    pub departures: Departures<'a>,
    pub drains: Drains<'a>,
    pub addresses: NodeAddresses,
    pub unwatched: BTreeSet<ResourceId>,
    pub node_notices: BTreeSet<(String, Notice)>,
}

impl<'a> Pools<'a> {
    pub fn get(&self, balancer: &ResourceId, pool: &str) -> Option<&PoolMembership<'a>> {
        self.all.get(&names::pool_id(balancer, pool))
    }

    /// The destinations of traffic that is sent to these pools without a floating IP.
    pub fn backends<'p>(
        &self,
        pools: impl IntoIterator<Item = (&'p ResourceId, &'p str)>,
    ) -> Step<Backends> {
        let mut all = Backends::default();
        let pools = BTreeSet::from_iter(pools).into_iter();
        for pool in pools.filter_map(|(balancer, pool)| self.get(balancer, pool)) {
            let backends = pool.backends.as_ref().map_err(Clone::clone)?;
            all.serving.extend(&backends.serving);
            all.leaving.extend(&backends.leaving);
            all.unread = all.unread.or(backends.unread.clone());
        }
        Ok(all)
    }
}

pub fn memberships<'a>(
    input: Input<'a>,
    view: &mut View<'a>,
    services: &'a [Assignment<'a>],
) -> Pools<'a> {
    let mut all = in_use(input, services);
    let mut node_notices = BTreeSet::new();
    let shared = all.values().filter(|pool| !pool.is_local).map(|pool| names::stem(&pool.balancer));
    let assignment = NodeAssignment::new(input, view, shared.collect(), &mut node_notices);
    for pool in all.values_mut() {
        let stem = names::stem(&pool.balancer);
        pool.nodes = match pool.users.first().and_then(|user| services.get(*user)) {
            Some(owner) if pool.is_local => Ok(with_endpoints(input, &owner.claim.key)),
            _ if input.config.sku == Sku::Basic => {
                in_machine_set(input, view, pool, &mut node_notices)
            }
            _ if input.config.balancers.is_empty() => Ok(input.cluster.joining_nodes().collect()),
            _ => {
                pool.unplaced.clone_from(&assignment.unplaced);
                assignment.nodes_of(&stem)
            }
        };
    }
    let roster = Roster::new(input, view);
    let managed: Vec<_> = all.values().filter(|pool| !pool.is_pre_configured).collect();
    let departures = departures::find(input, view, &roster, &managed);
    let node_ports: Ports = services.iter().flat_map(|it| &it.claim.node_ports).copied().collect();
    for pool in all.values_mut() {
        match input.config.pool_type {
            PoolType::NodeIp => by_address::fill(input, pool, &departures),
            PoolType::NodeIpConfiguration => {
                by_interface::fill(input, view, pool, &departures.going, &mut node_notices)
            }
        }
        pool.backends =
            backends::find(input, view, (&roster, &departures), pool, !node_ports.is_empty());
    }
    let mut addresses = NodeAddresses::new(input, view, &roster, &all, &departures, &node_ports);
    if services.iter().all(|service| service.claim.resources.is_empty()) {
        addresses.recorded = Default::default();
    }
    let mut drains = drain::find(input, view, services, &all);
    node_notices.append(&mut drains.notices);
    Pools { all, departures, drains, addresses, unwatched: roster.unwatched, node_notices }
}

fn in_use<'a>(
    input: Input<'a>,
    services: &'a [Assignment<'a>],
) -> BTreeMap<ResourceId, PoolMembership<'a>> {
    let mut used: BTreeMap<(&ResourceId, Name), Vec<usize>> = BTreeMap::new();
    for (position, service) in services.iter().enumerate() {
        let target = service.target();
        let wanted = target
            .iter()
            .flat_map(|it| it.addresses.iter().map(|of| (&it.balancer, of.pool.clone())));
        let is_settled = target.is_some_and(|it| it.is_built) && service.observed.parts.len() == 1;
        let may_have_other_pools =
            !(is_settled || service.observed.is_absent || matches!(service.intent, Intent::Remove));
        let rules = service.observed.rules().filter(|_| may_have_other_pools);
        for pool in
            wanted.chain(rules.map(|(rule, at)| (at.balancer, rule.properties.pool_name().into())))
        {
            let users = used.entry(pool).or_default();
            users.extend((users.last() != Some(&position)).then_some(position));
        }
    }
    let membership = |((balancer, name), mut users): ((&ResourceId, Name), Vec<usize>)| {
        let is_local = !names::is_cluster_pool(input.settings, &name);
        let name_for = |user: &usize, family| match services.get(*user).filter(|_| is_local) {
            Some(owner) => names::local_pool(&owner.claim.key, family),
            None => names::cluster_pool(input.settings, family),
        };
        users.retain(|user| !is_local || Family::BOTH.iter().any(|it| name_for(user, *it) == name));
        let first = users.first().filter(|_| !input.is_of_retired_sku(balancer))?;
        let family = Family::BOTH.into_iter().find(|family| name_for(first, *family) == name)?;
        let id = names::pool_id(balancer, &name);
        let observed = input.network.balancer(balancer).and_then(|it| Some((it, it.pool(&name)?)));
        let was_made_for_one =
            || services.iter().any(|service| service.claim.resources.contains(&id));
        let has_rule = observed.is_some_and(|(it, _)| it.has_rule_to(&name));
        let stays = |user: &usize| {
            services[*user]
                .target()
                .is_none_or(|it| names::stem(&it.balancer) == names::stem(balancer))
        };
        let members = observed.into_iter().flat_map(|(_, it)| it.properties.members.iter());
        let pool = PoolMembership {
            listed: members.filter_map(|it| Some((it.properties.address()?, it))).collect(),
            takes_members: has_rule && users.iter().any(stays),
            is_pre_configured: input.config.pre_configured.covers(names::is_internal(balancer))
                && !was_made_for_one(),
            id: id.clone(),
            balancer: balancer.clone(),
            family,
            observed,
            users,
            is_local,
            nodes: Ok(Vec::new()),
            unplaced: Vec::new(),
            members: Vec::new(),
            joins: Vec::new(),
            known_members: KnownMembers::default(),
            is_read: Ok(()),
            fill: Fill::Empty,
            lacks_nodes: false,
            backends: Ok(Backends::default()),
        };
        Some((id, pool))
    };
    used.into_iter().filter_map(membership).collect()
}

/// Without any EndpointSlice nothing is known of the Pods, and the probe must tell.
fn with_endpoints<'a>(input: Input<'a>, service: &Name) -> Vec<&'a Node> {
    let known = input.cluster.endpoints.get(service.as_str());
    match known.filter(|_| !input.config.balancers.is_empty()) {
        // Its traffic must go where its Pods are, also on a Node that other Services avoid.
        Some(names) => names.iter().filter_map(|name| input.cluster.nodes.get(name)).collect(),
        None => input.cluster.joining_nodes().collect(),
    }
}

/// A Basic load balancer serves one availability set or scale set.
fn in_machine_set<'a>(
    input: Input<'a>,
    view: &mut View<'a>,
    pool: &mut PoolMembership<'a>,
    notices: &mut BTreeSet<(String, Notice)>,
) -> Step<Vec<&'a Node>> {
    let stem = &names::stem(&pool.balancer);
    let is_default = *stem == names::default_balancer(input.settings);
    let set = if is_default { input.config.primary_vm_set() } else { Some(stem) };
    let Some(set) = set else { return Ok(input.cluster.joining_nodes().collect()) };
    let sets = NodeSets::read(view, input.cluster.joining_nodes())?;
    notices.extend(sets.notices());
    pool.unplaced = sets.unplaced();
    let members = sets.known.into_iter().filter(|(_, it)| it.as_ref() == Some(set));
    Ok(members.map(|(node, _)| node).collect())
}
