//! Conclude: what the stages add up to for each Service, as a report for its owner and a claim for the ledger.

mod claim;
mod moved;
mod report;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use reconcile::{Blocked, ServiceId, View};

use self::claim::next_claim;
use self::moved::has_moved;
use self::report::report;
pub use self::report::{unechoed, unplanned};
use crate::advance::Progress;
use crate::assign::Assignment;
use crate::diff::Finding;
use crate::input::Input;
use crate::ledger::Claims;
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
    (findings, edited_addresses): (Vec<Finding>, &BTreeSet<IpAddr>),
) -> (Claims, BTreeMap<ServiceId, Report>) {
    let (mut claims, mut reports, unchanged) = (Vec::new(), Vec::new(), OnNodes::default());
    for (position, finding) in findings.into_iter().enumerate() {
        let service = &services[position];
        let unfinished = unfinished(view, service, &progress[position], &finding);
        let on_nodes =
            rendered.security_group.as_ref().map_or(&unchanged, |it| &it.on_nodes[position]);
        let claim = next_claim(
            input,
            service,
            &progress[position],
            pools,
            &finding,
            on_nodes,
            unfinished.is_none(),
        );
        claims.extend(claim.map(|claim| (service.id().clone(), claim.into())));
        if !service.observed.is_absent {
            let has_moved = unfinished.is_some()
                && has_moved(input, service, &progress[position], edited_addresses);
            reports.push((service.id().clone(), report(service, has_moved, unfinished, finding)));
        }
    }
    (BTreeMap::from_iter(claims).into(), BTreeMap::from_iter(reports))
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
