//! The deny entries that a machine must have before it joins a pool.

use std::net::IpAddr;

use azure::model::Pool;
use foldhash::HashMap;
use reconcile::{Family, ServiceId};

use super::findings::Differ;
use crate::assign::{Assignment, Target};
use crate::input::Input;
use crate::observe::{ObservedBalancer, ObservedGroup, ObservedRule, node_port};
use crate::parse::Ports;
use crate::pools::{NodeAddresses, PoolMembership};
use crate::security_rule::{Shape, Verdict};

pub struct Guard<'a> {
    family: Family,
    shapes: Vec<Shape>,
    /// `None` unless it shows the entries that are in force.
    group: Option<&'a ObservedGroup<'a>>,
}

impl<'a> Guard<'a> {
    pub fn new(
        differ: &Differ<'_, 'a>,
        nodes: &NodeAddresses,
        pool: &PoolMembership<'a>,
        balancer: &ObservedBalancer<'a>,
        observed: &Pool,
    ) -> Self {
        let (input, services, family) = (differ.input, differ.services, pool.family);
        let denying: HashMap<_, _> = services
            .iter()
            .filter_map(|it| Some((it.id(), denies_behind(input, it, pool)?)))
            .collect();
        let denied_elsewhere = denied_on_nodes(input, nodes, family);
        let being_written =
            services.iter().filter(|it| it.observed.pending.contains(&balancer.id()));
        let coming = being_written.clone().filter_map(Assignment::target).flat_map(Target::rules);
        let rules = balancer.resource.properties.rules.iter().chain(coming);
        let rules = rules.filter(|it| observed.name == it.properties.pool_name());
        let ports = rules.filter_map(|rule| {
            let denies = ServiceId::in_name(&rule.name).and_then(|it| denying.get(&it).copied());
            node_port(rule).filter(|port| denies.unwrap_or_else(|| denied_elsewhere.contains(port)))
        });
        // The write under way may have the rules of settings that have since been edited.
        let claims = being_written.map(|it| &it.claim).filter(|claim| claim.denies);
        let ports = ports.chain(claims.flat_map(|claim| &claim.node_ports).copied());
        let hidden =
            input.was_never_confirmed(balancer.id()).then(|| ruleless(input, &denied_elsewhere));
        let ports = ports.chain(hidden.into_iter().flatten());
        // A port has one set of entries, and the Service that asks for it decides.
        let asked = differ.progress.iter().flat_map(|it| &it.flows).filter(|it| it.is_on_nodes);
        let open =
            asked.filter(|it| !it.addresses.is_empty() && !it.shapes.iter().any(Shape::is_guard));
        let open: Ports = open.flat_map(|it| &it.ports).copied().collect();
        let ports = ports.filter(|it| !open.contains(it)).collect();
        let group = input.network.group().filter(|it| it.in_effect.is_ok());
        Self { family, shapes: Shape::for_ports(&Verdict::Deny, family, &ports), group }
    }

    pub fn is_in_place_on(&self, addresses: &[IpAddr]) -> bool {
        let addresses = addresses.iter().filter(|it| Family::of(**it) == self.family);
        let has = |shape| {
            addresses
                .clone()
                .all(|it| self.group.is_some_and(|group| group.keeps_having(shape, *it)))
        };
        self.shapes.is_empty()
            || (addresses.clone().next().is_some() && self.shapes.iter().all(has))
    }
}

/// Whether the Service denies other sources behind its rules to the pool. `None` leaves that to the entries
/// that other Nodes have.
fn denies_behind(
    input: Input<'_>,
    service: &Assignment<'_>,
    pool: &PoolMembership<'_>,
) -> Option<bool> {
    let is_built = service.target().is_some_and(|it| it.is_built_on(&pool.balancer));
    let may_deny = || {
        input.hides_entries_for_now()
            || service.claim.denies
            || service.service().versions().any(|it| it.access.denies_others)
    };
    // A security group that cannot be read does not show the other Nodes' entries.
    let denies = service.denies_on(&pool.balancer, pool.is_empty_for(service.observed))
        || (!is_built && input.network.security_group.is_err() && may_deny());
    (denies || is_built).then_some(denies)
}

fn denied_on_nodes(input: Input<'_>, nodes: &NodeAddresses, family: Family) -> Ports {
    let is_node = |it: &IpAddr| Family::of(*it) == family && nodes.standing(*it).is_some();
    let rules = input.network.group().into_iter().flat_map(|it| &it.rules);
    let denying = rules.filter(|it| it.is_ours && it.denies() && it.addresses.iter().any(is_node));
    denying.filter_map(ObservedRule::ports).flatten().collect()
}

/// The ports that no rule is seen to lead to. An earlier process's write may be hiding their rules.
fn ruleless(input: Input<'_>, ports: &Ports) -> Ports {
    let rules = input.network.balancers.iter().flat_map(|it| it.resource.properties.rules.iter());
    ports - &rules.filter_map(node_port).collect()
}
