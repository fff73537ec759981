//! What a Service's entries on the Nodes leave behind when they go with the last Node of its pool.
//!
//! Only those entries tell whom a Service admits once it is gone, or refused without last applied settings. So its
//! claim keeps what they said.

use azure::model::Rule;
use reconcile::Family;

use super::deciders::{Deciders, Say};
use super::grants::Grants;
use crate::assign::{Assignment, Target};
use crate::observe::{ObservedFrontend, node_port};
use crate::parse::{Access, Ports};
use crate::security_rule::Shape;

/// What a Service's claim is to say of its entries on the Nodes.
#[derive(Default)]
pub struct OnNodes {
    /// Its allow entries are all on machines that are no longer behind its rules.
    pub loses_last_node: bool,
    pub admitted: Admitted,
}

#[derive(Default)]
pub enum Admitted {
    /// The security group tells nothing new.
    #[default]
    AsRecorded,
    Forgotten,
    Sources(Access),
}

/// A pool that was empty has no entry for its new Nodes to copy, so they get what the claim says.
pub fn follow<'a>(
    deciders: &Deciders<'a>,
    grants: &mut Grants<'_, 'a>,
    position: usize,
) -> OnNodes {
    let (input, group, service) = (deciders.input, deciders.group, &deciders.services[position]);
    let mut ports = node_ports(service);
    let loses_last_node = loses_last_node(deciders, service, &ports);
    let kept = admitted(deciders, service, &ports);
    // The target's sources say nothing of an old rule to a node port that it has no rule to.
    let leads_to_all =
        |it: &&Target<'_>| ports.is_subset(&it.rules().filter_map(node_port).collect());
    let built = service.target().filter(|it| it.is_built && !ports.is_empty()).filter(leads_to_all);
    let served = built.map(|it| &it.desired().access).filter(|it| it.needs_rules());
    if kept.is_none() && served.is_none() {
        return OnNodes { loses_last_node, admitted: Admitted::AsRecorded };
    }
    let nodes = deciders.nodes_behind(service);
    ports.retain(|port| {
        let port = [*port].into();
        !nodes.iter().any(|it| group.rules_at(*it).any(|rule| rule.opens(&port)))
    });
    let Some(admitted) = kept else {
        let unshown = served.filter(|_| {
            nodes.is_empty() || (service.claim.admitted.is_some() && !ports.is_empty())
        });
        let admitted = unshown.cloned().map_or(Admitted::Forgotten, Admitted::Sources);
        return OnNodes { loses_last_node, admitted };
    };
    // Where drift is left, the claim keeps the sources only from one Node's end to the next one's entries.
    let is_between_nodes =
        loses_last_node || (service.claim.admitted.is_some() && !ports.is_empty());
    if !(is_between_nodes || input.repairs_drift_of(service.service())) {
        return OnNodes { loses_last_node, admitted: Admitted::Forgotten };
    }
    if deciders.roles[position].say == Say::Full {
        for (ports, nodes) in deciders.kept_by(position, nodes, &ports, false) {
            let shapes = Family::BOTH.iter().flat_map(|it| Shape::allowing(&admitted, *it, &ports));
            shapes.for_each(|shape| grants.grant(position, &shape, &nodes));
        }
    }
    OnNodes { loses_last_node, admitted: Admitted::Sources(admitted) }
}

/// The node ports that its rules lead to, and that it still has.
fn node_ports(service: &Assignment<'_>) -> Ports {
    let ports = service.observed.rules().filter_map(|(rule, _)| node_port(rule));
    ports.filter(|port| service.service().asked().has_node_port(*port)).collect()
}

fn loses_last_node<'a>(deciders: &Deciders<'a>, service: &Assignment<'a>, ports: &Ports) -> bool {
    let is_known = |(rule, at): (&Rule, &ObservedFrontend<'_>)| {
        let pool = deciders.pools.get(at.balancer, rule.properties.pool_name());
        pool.is_some_and(|it| it.backends.is_ok())
    };
    if ports.is_empty() || !service.observed.rules_to_nodes().all(is_known) {
        return false;
    }
    let rules: Vec<_> = deciders.group.rules.iter().filter(|it| it.opens(ports)).collect();
    let is_open = |node: &_| rules.iter().any(|it| it.addresses.contains(node));
    rules.iter().any(|it| deciders.lists_a_node(it))
        && !deciders.nodes_behind(service).iter().any(is_open)
}

/// What the entries of all those ports admit or last admitted, narrowed by its present restrictions.
fn admitted<'a>(
    deciders: &Deciders<'a>,
    service: &Assignment<'a>,
    ports: &Ports,
) -> Option<Access> {
    if !(service.is_refused_without_settings() && service.service().asked().access.needs_rules()) {
        return None;
    }
    let rules = deciders.group.rules.iter().filter(|it| it.opens(ports) && it.is_as_written);
    let rules: Vec<_> = rules.filter(|it| deciders.lists_a_node(it)).collect();
    let at_port = |port| {
        let rules = rules.iter().filter(|it| it.concerns(&[port].into()));
        Access::of_rule(rules.flat_map(|it| it.resource.properties.all_sources()))
    };
    let shown = ports.iter().copied().filter(|_| !rules.is_empty()).map(at_port);
    let shown = shown.reduce(|all, it| all.narrowed_by(&it));
    let recorded = || service.claim.admitted.as_ref().map(|(_, it)| it.clone());
    Some(shown.or_else(recorded)?.narrowed_by(&service.limit(deciders.input)))
}
