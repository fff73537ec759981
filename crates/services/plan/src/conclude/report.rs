//! What to tell each Service's owner.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use reconcile::{Blocked, ServiceId};

use crate::assign::{Assignment, Intent, Target};
use crate::diff::Finding;
use crate::input::Input;
use crate::parse::Service;
use crate::report::{Confirmed, Outcome, Report};

/// The report while too little of Azure is known to plan.
pub fn unplanned(service: &Service, blocked: &Blocked) -> Report {
    Report {
        outcome: blocked_outcome(service, blocked.clone()),
        notices: service.notices.clone(),
        drift: BTreeSet::new(),
        confirmed: None,
        moved: None,
    }
}

pub fn report(
    service: &Assignment<'_>,
    has_moved: bool,
    unfinished: Option<Blocked>,
    finding: Finding,
) -> Report {
    let it = service.service();
    let confirmed = service.target().filter(|_| unfinished.is_none()).map(confirm);
    let moved = service.target().filter(|_| has_moved).map(confirm);
    let mut blocked = service.blocked.clone();
    unfinished.into_iter().for_each(|it| it.add_to(&mut blocked));
    let outcome = match (blocked, &confirmed) {
        _ if matches!(service.intent, Intent::Pause) => Outcome::Ready(it.reported.clone()),
        (Some(blocked), _) => blocked_outcome(it, blocked),
        (None, Some(confirmed)) => Outcome::Ready(confirmed.addresses.clone()),
        (None, None) => Outcome::Released,
    };
    let notices = [&it.notices[..], &service.notices, &finding.notices].concat();
    Report { outcome, notices, drift: finding.drift, confirmed, moved }
}

/// The addresses last reported for each Service whose status, as last seen, has others.
pub fn unechoed(
    input: Input<'_>,
    reports: &BTreeMap<ServiceId, Report>,
) -> BTreeMap<ServiceId, Vec<IpAddr>> {
    let differing = |(id, report): (&ServiceId, &Report)| {
        let addresses =
            report.addresses().or_else(|| input.memory.unechoed.get(id).map(Vec::as_slice))?;
        let service = input.cluster.services.get(id)?;
        (!service.reports(addresses) && !service.is_leaving).then(|| (id.clone(), addresses.into()))
    };
    reports.iter().filter_map(differing).collect()
}

fn confirm(target: &Target<'_>) -> Confirmed {
    let (revision, balancer) = (target.revision.clone(), target.balancer.name().into());
    Confirmed { revision, balancer, addresses: target.status_addresses() }
}

fn blocked_outcome(service: &Service, blocked: Blocked) -> Outcome {
    match blocked {
        _ if !service.has_finalizer && !service.is_leaving => Outcome::NeedsFinalizer,
        Blocked::Wait(what) => Outcome::Waiting(what),
        Blocked::Refuse(problem) => Outcome::Refused(problem),
    }
}
