//! What a Service's entries on the Nodes leave behind when they go with the last Node of its pool.
//!
//! Only those entries tell whom a refused Service without last applied settings admits. So its claim keeps
//! what they said.

use azure::model::Rule;
use reconcile::Family;

use super::ownership::Ownership;
use super::security_group::{Renderer, Say};
use crate::adopt::backend_port;
use crate::assign::{Assignment, Intent};
use crate::input::Input;
use crate::observe::{ObservedFrontend, ObservedGroup, ObservedRule};
use crate::parse::{Access, Ports};
use crate::security_rule::Shape;

impl<'a> Renderer<'a> {
    /// A pool that was empty has no entry for its new Nodes to copy.
    pub(super) fn reopen_nodes(&mut self, service: usize) {
        let (input, it) = (self.input, &self.services[service]);
        let admitted = admitted(input, self.group, &self.rendered.ownership, it);
        let Some(admitted) = admitted else { return };
        let (nodes, mut ports) = (self.nodes_behind(it), node_ports(it));
        ports.retain(|port| {
            let port = [*port].into();
            !nodes.iter().any(|it| self.group.rules_at(*it).any(|rule| rule.opens(&port)))
        });
        // Where drift is left, the claim keeps the sources only from one Node's end to the next one's entries.
        let is_between_nodes = self.rendered.losing_last_node.contains(&service)
            || (it.claim.admitted.is_some() && !ports.is_empty());
        if !(is_between_nodes || input.repairs_drift_of(it.service())) {
            self.rendered.admitted.insert(service, None);
            return;
        }
        if self.roles[service].0 == Say::Full {
            for (ports, nodes) in self.kept_by(service, nodes, &ports, false) {
                for shape in
                    Family::BOTH.iter().flat_map(|it| Shape::allowing(&admitted, *it, &ports))
                {
                    self.grant(service, &shape, nodes.iter().copied());
                }
            }
        }
        self.rendered.admitted.insert(service, Some(admitted));
    }

    /// Whether its allow entries are all on machines that are no longer behind its rules.
    pub(super) fn loses_last_node(&self, service: &Assignment<'a>) -> bool {
        let is_known = |(rule, at): (&Rule, &ObservedFrontend<'_>)| {
            let pool = self.pools.get(at.balancer, rule.properties.pool_name());
            pool.is_some_and(|it| it.backends.is_ok())
        };
        let ports = node_ports(service);
        if ports.is_empty() || !service.observed.rules_to_nodes().all(is_known) {
            return false;
        }
        let rules = self.group.rules.iter().filter(|it| it.opens(&ports));
        let rules: Vec<_> = rules.map(|it| &it.addresses).collect();
        rules.iter().copied().flatten().any(|it| self.rendered.ownership.is_node(*it))
            && !self.nodes_behind(service).iter().any(|at| rules.iter().any(|it| it.contains(at)))
    }
}

/// The node ports that its rules lead to, and that it still has.
fn node_ports(service: &Assignment<'_>) -> Ports {
    let ports = service.observed.rules_to_nodes().filter_map(|(rule, _)| backend_port(rule));
    ports.filter(|port| service.service().asked().has_node_port(*port)).collect()
}

/// What the entries of all those ports admit or last admitted, narrowed by its present restrictions.
fn admitted<'a>(
    input: Input<'a>,
    group: &ObservedGroup<'a>,
    ownership: &Ownership<'a>,
    service: &Assignment<'a>,
) -> Option<Access> {
    let needs_rules = service.service().asked().access.needs_rules();
    if !(matches!(service.intent, Intent::Keep) && service.is_refused() && needs_rules) {
        return None;
    }
    let is_on_nodes = |rule: &&ObservedRule<'_>| {
        rule.is_as_written && rule.addresses.iter().any(|it| ownership.is_node(*it))
    };
    let ports = node_ports(service);
    let rules: Vec<_> =
        group.rules.iter().filter(|it| it.opens(&ports)).filter(is_on_nodes).collect();
    let at_port = |port| {
        let rules = rules.iter().filter(|it| it.concerns(&[port].into()));
        Access::of_rule(rules.flat_map(|it| it.resource.properties.all_sources()))
    };
    let shown = ports.into_iter().filter(|_| !rules.is_empty()).map(at_port);
    let shown = shown.reduce(|all, it| all.narrowed_by(&it));
    let recorded = service.claim.admitted.clone();
    let recorded = recorded.filter(|(digest, _)| *digest == service.service().present.digest);
    Some(shown.or(recorded.map(|(_, it)| it))?.narrowed_by(&service.limit(input)))
}
