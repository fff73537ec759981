//! Whom a refused Service without last applied settings admits on the Nodes.
//!
//! Only its entries tell, and those go with the last Node of its pool. So its claim keeps what they said.

use super::ownership::Ownership;
use crate::adopt::backend_port;
use crate::assign::{Assignment, Intent};
use crate::input::Input;
use crate::observe::{ObservedGroup, ObservedRule};
use crate::parse::{Access, Ports};

/// The node ports that its rules lead to, and that it still has.
pub fn node_ports(service: &Assignment<'_>) -> Ports {
    let ports = service.observed.rules_to_nodes().filter_map(|(rule, _)| backend_port(rule));
    ports.filter(|port| service.service().asked().has_node_port(*port)).collect()
}

/// What the entries of all those ports admit or last admitted, narrowed by its present restrictions.
pub fn admitted<'a>(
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
