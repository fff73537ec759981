//! Conclude: what the stages add up to for each Service, as a report for its owner and a claim for the ledger.

mod claim;
mod report;

use std::collections::BTreeMap;
use std::mem::take;

use reconcile::{Blocked, ServiceId, View};

use self::claim::next_claim;
use self::report::report;
pub use self::report::unplanned;
use crate::advance::Progress;
use crate::assign::Assignment;
use crate::diff::{Diff, Finding};
use crate::input::Input;
use crate::ledger::Claims;
use crate::observe::ObservedRule;
use crate::pools::Pools;
use crate::render::{OnNodes, Rendered};
use crate::report::Report;

pub fn conclude<'a>(
    input: Input<'a>,
    view: &View<'a>,
    services: &[Assignment<'a>],
    progress: &[Progress<'a>],
    pools: &Pools<'a>,
    rendered: &Rendered<'a>,
    diff: &mut Diff,
) -> (Claims, BTreeMap<ServiceId, Report>) {
    let (mut claims, mut reports, unchanged) = (Vec::new(), Vec::new(), OnNodes::default());
    for (position, finding) in take(&mut diff.findings).into_iter().enumerate() {
        let service = &services[position];
        let unfinished = unfinished(view, service, &progress[position], &finding);
        let on_nodes =
            rendered.security_group.as_ref().map_or(&unchanged, |it| &it.on_nodes[position]);
        let claim = next_claim(input, service, pools, &finding, on_nodes, unfinished.is_none());
        claims.extend(claim.map(|claim| (service.id().clone(), claim.into())));
        if !service.observed.is_absent {
            let is_serving = is_serving(input, service, &progress[position], diff);
            reports.push((service.id().clone(), report(service, is_serving, unfinished, finding)));
        }
    }
    (BTreeMap::from_iter(claims).into(), BTreeMap::from_iter(reports))
}

/// Whether all that is left of the Service's change lies away from the addresses where it now takes traffic.
fn is_serving(
    input: Input<'_>,
    service: &Assignment<'_>,
    progress: &Progress<'_>,
    diff: &Diff,
) -> bool {
    let Some(target) = service.target() else { return false };
    let frontends = target.held_addresses();
    let mut addresses =
        frontends.chain(progress.flows.iter().flat_map(|it| it.addresses.iter().copied()));
    let ports = &service.claim.ports | &service.claim.node_ports;
    let is_unsettled = |address| {
        let is_unasked = |it: &ObservedRule<'_>| {
            it.is_ours
                && it.denies()
                && !target.desired().access.denies_others
                && it.concerns(&ports)
        };
        diff.edited_addresses.contains(&address)
            || input
                .network
                .group()
                .is_some_and(|it| it.is_changing(address) || it.rules_at(address).any(is_unasked))
    };
    progress.has_moved
        && service.blocked.is_none()
        && service.observed.pending.is_empty()
        && input.network.shows_entries().is_ok()
        && !addresses.any(is_unsettled)
}

/// What keeps Azure from having just what the Service's intent says.
fn unfinished(
    view: &View<'_>,
    service: &Assignment<'_>,
    progress: &Progress<'_>,
    finding: &Finding,
) -> Option<Blocked> {
    let pending =
        service.observed.pending.iter().filter_map(|id| Some((view.observed.pending.get(id)?, id)));
    let pending = pending.map(|(effect, id)| view.awaiting(&effect.scope, id));
    let mut unfinished = None;
    for blocked in progress.blocked.iter().chain(&finding.blocked).cloned().chain(pending) {
        blocked.add_to(&mut unfinished);
    }
    unfinished
}
