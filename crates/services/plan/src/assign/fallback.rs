//! Whether a refused Service goes back to its last applied settings, or keeps what Azure shows.

use std::collections::BTreeSet;
use std::net::IpAddr;

use azure::model::{Rule, State};
use reconcile::Family;

use crate::adopt::{ObservedService, destination};
use crate::input::Input;
use crate::names;
use crate::observe::{ObservedFrontend, admits_more_than};
use crate::parse::{Applied, Port};

/// Unless a change of ours has come after the last applied settings, going back is a repair of drift.
pub fn may_go_back(input: Input<'_>, it: &ObservedService<'_>, applied: &Applied) -> bool {
    it.is_status_behind() || (input.repairs_drift_of(it.service) && describes(input, applied, it))
}

/// Whether another program has gone on from the last applied settings, to rules that Azure has taken.
/// Those are not what a failed write left, so there is nothing to go back from.
pub fn is_overtaken(it: &ObservedService<'_>, applied: &Applied) -> bool {
    !it.is_status_behind()
        && it.parts.iter().all(|parts| parts.balancer.state() != State::Failed)
        && !has_only_its_rules(it, applied)
}

fn has_only_its_rules(it: &ObservedService<'_>, applied: &Applied) -> bool {
    let desired = &*applied.revision.desired;
    let rules = desired.addresses.keys().flat_map(|&family| {
        let name = move |at: &Port| names::rule(it.id(), desired, at.protocol, at.number, family);
        desired.ports.iter().map(move |port| (name(port), desired.floats(family)))
    });
    let rules: BTreeSet<_> = rules.collect();
    reported_rules(it, applied).all(|(rule, _)| {
        rules.contains(&(rule.name.clone(), rule.properties.floating_ip == Some(true)))
    })
}

/// Its rules that may stay on the recorded addresses. Whoever had finished a move to another would have reported that.
fn reported_rules<'a>(
    it: &ObservedService<'a>,
    applied: &Applied,
) -> impl Iterator<Item = (&'a Rule, &'a ObservedFrontend<'a>)> {
    it.rules().filter(|(rule, at)| {
        !it.forbids(rule) && at.address.is_none_or(|it| applied.addresses.contains(&it))
    })
}

/// Whether Azure still has the last applied settings, or a part of them. If another program has
/// gone on to others, going back would take away what works.
fn describes(input: Input<'_>, applied: &Applied, it: &ObservedService<'_>) -> bool {
    let (desired, present) = (&*applied.revision.desired, &it.service.asked().access);
    let admits_newer_sources = |rule: &Rule, frontend: &ObservedFrontend<'_>| {
        let ports = it.backend_ports(rule);
        let is_there = |address: &IpAddr| {
            destination(rule, frontend).is_some_and(|to| to.is_none_or(|to| to == *address))
        };
        let entries = input.network.group().into_iter().flat_map(|group| &group.rules);
        entries.filter(|entry| entry.is_as_written && entry.concerns(&ports)).any(|entry| {
            let exceeds = |access, at| admits_more_than(entry.resource, access, Family::of(at));
            let mut at = entry.addresses.iter().copied().filter(is_there);
            at.any(|at| exceeds(&desired.access, at) && !exceeds(present, at))
        })
    };
    has_only_its_rules(it, applied)
        && !reported_rules(it, applied).any(|(rule, at)| admits_newer_sources(rule, at))
}
