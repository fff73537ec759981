//! Which Nodes belong in which backend pool.

mod assignment;
mod attachments;
mod by_address;
mod failed_nics;
mod holder;
mod leavers;
mod memory;
mod roll;

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use azure::config::{PoolType, Sku};
use azure::model::{LoadBalancer, Pool};
use azure::{Name, ResourceId};

pub use self::attachments::Attachments;
use self::leavers::Leaver;
pub(crate) use self::memory::{PoolFindings, PoolMemory};
use super::case::Case;
use super::{Round, names};
use crate::node::Membership;
use crate::observed::{Setback, Step};
use crate::service::Spec;
use crate::{Family, Node, Service, brake};

const HELD: &str = "many Nodes vanished while their machines run, so the brake keeps them in the \
                    backend pool; see --brake-percent";

/// The pools that some Service uses. The others are left as they are.
pub struct Pools<'a> {
    demands: BTreeMap<ResourceId, Demand<'a>>,
    leavers: Vec<Leaver<'a>>,
}

pub struct Demand<'a> {
    id: ResourceId,
    balancer: ResourceId,
    family: Family,
    built: Option<(&'a LoadBalancer, &'a Pool)>,
    is_local: bool,
    /// Someone else fills it.
    is_pre_configured: bool,
    /// The Nodes that should join, if their machines can.
    wanted: Step<Vec<&'a Node>>,
    /// The addresses of members without a Node that the brake keeps in it.
    kept: BTreeSet<IpAddr>,
    /// The addresses of the Nodes that it will hold.
    addresses: OnceCell<Step<Vec<IpAddr>>>,
}

impl<'a> Pools<'a> {
    pub(super) fn in_use(round: &Round<'a>, cases: &[Case<'a>]) -> Self {
        let mut used: BTreeMap<(&ResourceId, Name), (Family, Option<&Service>)> = BTreeMap::new();
        let cluster_pools =
            Family::BOTH.map(|family| (names::cluster_pool(round.settings, family), family));
        for case in cases {
            for (balancer, pool) in pools_of(case).filter(|(id, _)| !round.is_of_retired_sku(id)) {
                let shared = cluster_pools
                    .iter()
                    .find(|(name, _)| *name == pool)
                    .map(|(_, family)| (*family, None));
                let is_own = |family: &Family| names::local_pool(case.service, *family) == pool;
                let own = || {
                    Family::BOTH.into_iter().find(is_own).map(|family| (family, Some(case.service)))
                };
                used.extend(shared.or_else(own).map(|kind| ((balancer, pool), kind)));
            }
        }
        let shared = used.iter().filter(|(_, (_, local))| local.is_none());
        let assigned = assignment::Assignment::new(
            round,
            shared.map(|((balancer, _), _)| names::stem(balancer)).collect(),
        );
        let demands = used.into_iter().map(|((balancer, name), (family, local))| {
            let id = names::pool_id(balancer, &name);
            let resource = round.balancer(balancer).map(|built| built.resource);
            let built =
                resource.and_then(|resource| Some((resource, resource.properties.pool(&name)?)));
            let is_pre_configured =
                round.config.pre_configured.covers(names::is_internal(balancer));
            if is_pre_configured && built.is_none() {
                round.plan.borrow_mut().missing_pools.insert(id.clone());
            }
            let demand = Demand {
                is_local: local.is_some(),
                is_pre_configured: is_pre_configured
                    && built.is_some()
                    && local.is_none()
                    && !round.memory.own_pools.contains(&id),
                wanted: match local {
                    Some(service) => Ok(with_endpoints(round, service)),
                    None if round.config.sku == Sku::Basic => in_machine_set(round, balancer),
                    None if round.config.balancers.is_empty() => Ok(joining(round).collect()),
                    None => assigned.nodes_of(&names::stem(balancer)),
                },
                id: id.clone(),
                balancer: balancer.clone(),
                family,
                built,
                kept: BTreeSet::new(),
                addresses: OnceCell::new(),
            };
            (id, demand)
        });
        let mut demands = demands.collect();
        Self { leavers: leavers::find(round, &mut demands), demands }
    }

    /// The destinations of traffic that is sent to these pools without a floating IP.
    pub(super) fn addresses<'n>(
        &self,
        round: &Round<'a>,
        balancer: &ResourceId,
        pools: impl IntoIterator<Item = &'n Name>,
    ) -> Step<Vec<IpAddr>> {
        let mut addresses = Vec::new();
        for demand in
            pools.into_iter().filter_map(|pool| self.demands.get(&names::pool_id(balancer, pool)))
        {
            let found = demand.addresses.get_or_init(|| match round.config.pool_type {
                PoolType::NodeIp => Ok(by_address::members(round, demand)?
                    .iter()
                    .filter_map(|it| it.properties.address())
                    .collect()),
                PoolType::NodeIpConfiguration => attachments::member_addresses(round, demand),
            });
            addresses.extend(found.clone()?);
        }
        Ok(addresses)
    }

    /// Plans the writes that bring Nodes in and out. No Service's address waits for them.
    pub(super) fn fill(
        &self,
        round: &Round<'a>,
        cases: &[Case<'a>],
        attachments: &mut Attachments<'_, 'a>,
    ) {
        let is_braking = round.plan.borrow().held_members() > 0;
        for demand in self.demands.values().filter(|demand| !demand.is_pre_configured) {
            let filled = match round.config.pool_type {
                PoolType::NodeIp => by_address::fill(round, demand, attachments),
                PoolType::NodeIpConfiguration => {
                    by_address::clear(round, demand).and_then(|()| attachments.fill(demand))
                }
            };
            let is_empty =
                demand.wanted.as_ref().is_ok_and(Vec::is_empty) && joining(round).next().is_none();
            let problem = match filled {
                Err(Setback::Refuse(why)) => Some(("UpdateLoadBalancerFailed", why)),
                _ => is_empty.then(|| {
                    (
                        "UnAvailableLoadBalancer",
                        "there is no Node to send its traffic to".to_owned(),
                    )
                }),
            };
            let held = is_braking.then(|| (brake::REASON, HELD.to_owned()));
            for (reason, message) in problem.into_iter().chain(held) {
                let uses_it = |case: &&Case<'a>| {
                    pools_of(case).any(|(balancer, pool)| {
                        *balancer == demand.balancer && pool == demand.id.name()
                    })
                };
                cases.iter().filter(uses_it).for_each(|case| case.warn(reason, message.clone()));
            }
        }
        self.leavers.iter().for_each(|leaver| attachments.take_out(leaver));
        let in_use = |id: &ResourceId| {
            self.demands.values().any(|demand| demand.balancer == *id)
                || cases.iter().any(|case| case.holding_on(id).is_some())
        };
        for balancer in round.balancers.iter().filter(|balancer| in_use(balancer.id())) {
            attachments.unblock(cases, balancer.resource);
        }
    }
}

/// With several load balancers a Local Service has a pool of its own.
pub(super) fn name_for(round: &Round<'_>, service: &Service, spec: &Spec, family: Family) -> Name {
    if spec.local && !round.config.balancers.is_empty() {
        names::local_pool(service, family)
    } else {
        names::cluster_pool(round.settings, family)
    }
}

fn pools_of<'c>(case: &'c Case<'_>) -> impl Iterator<Item = (&'c ResourceId, Name)> {
    let wanted = case
        .target()
        .into_iter()
        .flat_map(|it| it.halves.iter().map(|half| (&it.balancer, half.pool.clone())));
    let kept = case.holdings.iter().filter(|_| case.is_kept());
    wanted.chain(kept.flat_map(|it| {
        it.rules.iter().map(|rule| (it.balancer.id(), rule.properties.pool_name().into()))
    }))
}

fn joining<'a>(round: &Round<'a>) -> impl Iterator<Item = &'a Node> + use<'a> {
    round.cluster.nodes.values().filter(|node| node.membership == Membership::Joins)
}

/// Without any EndpointSlice nothing is known of the Pods, and the probe must tell.
fn with_endpoints<'a>(round: &Round<'a>, service: &Service) -> Vec<&'a Node> {
    match round.cluster.endpoints.get(service.key.as_str()) {
        // Its traffic must go where its Pods are, also on a Node that other Services avoid.
        Some(names) => names.iter().filter_map(|name| round.cluster.nodes.get(name)).collect(),
        None => joining(round).collect(),
    }
}

/// A Basic load balancer serves one availability set or scale set.
fn in_machine_set<'a>(round: &Round<'a>, balancer: &ResourceId) -> Step<Vec<&'a Node>> {
    let stem = names::stem(balancer);
    let set = if stem == names::default_balancer(round.settings) {
        round.config.primary_vm_set()
    } else {
        Some(&stem)
    };
    let mut nodes = Vec::new();
    for node in joining(round) {
        if set.is_none() || round.machines.set_name(node)?.as_ref() == set {
            nodes.push(node);
        }
    }
    Ok(nodes)
}
