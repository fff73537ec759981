//! Whether a refused Service goes back to its last applied settings, or keeps what Azure shows.

use std::collections::BTreeSet;
use std::net::IpAddr;

use azure::model::{Rule, State};
use reconcile::{Blocked, Family, Step};

use super::target::Target;
use crate::adopt::ObservedService;
use crate::input::Input;
use crate::names;
use crate::observe::{ObservedFrontend, admits_more_than, floats};
use crate::parse::{Applied, Port};

/// Another program may have finished a change that this process found under way, and its rules may be taking
/// traffic. So they go only if Azure refuses them this often.
const REFUSALS_OF_FOUND_RULES: u32 = 3;

/// Leaving a refused change out of the next write is not enough if a failed write has left it in
/// the resource, or if the Service has given up its old load balancer for it.
pub fn must_go_back<'a>(
    input: Input<'a>,
    it: &ObservedService<'a>,
    present: &Step<Target<'a>>,
) -> Option<Blocked> {
    let network = input.network;
    let balancers = network.balancers.iter().map(|it| (it.id(), it.state()));
    let resources = balancers.chain(network.group().map(|it| (it.id(), it.state())));
    let mut failed = resources.filter(|(_, state)| *state == State::Failed).map(|(id, _)| id);
    let moved_to = present.as_ref().ok().filter(|target| {
        it.service.applied.as_ref().is_some_and(|applied| {
            applied.revision.desired.is_internal == target.desired().is_internal
                && applied.balancer != target.balancer.name()
                && !it.rules().any(|(_, frontend)| applied.balancer == frontend.balancer.name())
        })
    });
    let refused = moved_to.and_then(|target| input.admit(it.id(), &target.balancer).err());
    let refused = refused.filter(|blocked| matches!(blocked, Blocked::Refuse(_)));
    refused.or_else(|| failed.find_map(|id| input.admit(it.id(), id).err()))
}

/// The settings to go back to from a failed write. Rules that another program has gone on to, and that Azure
/// has taken, are not what that write left, so then there is nothing to go back from.
pub fn after_failed_write<'a>(input: Input<'_>, it: &ObservedService<'a>) -> Option<&'a Applied> {
    let refusals = |at| input.memory.quarantine.strike(it.id(), at).map_or(0, |it| it.count);
    let shared = it.parts.iter().map(|it| it.balancer.id()).chain(&input.config.security_group);
    let refusing = shared.filter(|at| input.admit(it.id(), at).is_err());
    let is_found = |at: &&_| input.was_never_confirmed(at);
    let mut doubted =
        refusing.clone().filter(|at| is_found(at) || input.memory.inherited.contains(it.id()));
    let is_sure = doubted.all(|at| refusals(at) >= REFUSALS_OF_FOUND_RULES);
    let may_be_left = |was| {
        refusing.clone().any(|at| is_found(&at))
            || it.is_status_behind()
            || has_only_its_rules(it, was)
    };
    standing_record(input, it).filter(|was| is_sure && may_be_left(was))
}

/// The settings to go back to from refused ones. Going back is a repair of drift, unless a change of ours has
/// come after them or the edit has changed the ports at which the Nodes answer.
pub fn after_refusal<'a>(input: Input<'_>, it: &ObservedService<'a>) -> Option<&'a Applied> {
    standing_record(input, it).filter(|was| {
        let may_write = input.repairs_drift_of(it.service) || was.follows_node_ports;
        it.is_status_behind() || (may_write && describes(input, was, it))
    })
}

/// Whether a write for the target moves Azure away from the last applied settings. If another program has built
/// the target's rules in place of theirs, that move is not ours to undo.
pub fn leaves_last_applied(it: &ObservedService<'_>, target: &Target<'_>) -> bool {
    let had_them = || it.service.applied.as_ref().is_none_or(|was| has_only_its_rules(it, was));
    !target.is_last_applied(it.service) && (!target.is_built || had_them())
}

/// The last applied settings, unless other addresses have been reported or Azure has confirmed later settings.
fn standing_record<'a>(input: Input<'_>, it: &ObservedService<'a>) -> Option<&'a Applied> {
    let is_overtaken =
        it.is_ahead_of_status() || !it.service.reports(input.last_reported(it.service));
    it.service.reported_record().filter(|_| !is_overtaken)
}

fn has_only_its_rules(it: &ObservedService<'_>, applied: &Applied) -> bool {
    let desired = &*applied.revision.desired;
    let rules = desired.addresses.keys().flat_map(|&family| {
        let name = move |at: &Port| names::rule(it.id(), desired, at.protocol, at.number, family);
        desired.ports.iter().map(move |port| (name(port), desired.floats(family)))
    });
    let rules: BTreeSet<_> = rules.collect();
    reported_rules(it, applied).all(|(rule, _)| rules.contains(&(rule.name.clone(), floats(rule))))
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
        // Another cluster's Nodes may be in the same security rule.
        let is_there = |address: &IpAddr| match floats(rule) {
            true => frontend.address == Some(*address),
            false => input.may_be_a_nodes(*address),
        };
        let entries = input.network.group().into_iter().flat_map(|group| &group.rules);
        entries.filter(|entry| entry.is_as_written && entry.concerns(&ports)).any(|entry| {
            Family::BOTH.into_iter().any(|family| {
                let exceeds = |access| admits_more_than(entry.resource, access, family);
                let mut addresses = entry.addresses.iter().filter(|it| Family::of(**it) == family);
                exceeds(&desired.access) && !exceeds(present) && addresses.any(is_there)
            })
        })
    };
    let has_moved = |at: &ObservedFrontend<'_>| {
        at.address.is_some_and(|it| applied.addresses.contains(&it))
            && applied.balancer != at.balancer.name()
    };
    has_only_its_rules(it, applied)
        && !it.frontends().any(has_moved)
        && !reported_rules(it, applied).any(|(rule, at)| admits_newer_sources(rule, at))
}
