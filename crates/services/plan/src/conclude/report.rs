//! What to tell each Service's owner.

use std::collections::BTreeSet;
use std::net::IpAddr;

use reconcile::Blocked;

use crate::assign::{Assignment, Intent, Target};
use crate::diff::Finding;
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
    is_serving: bool,
    unfinished: Option<Blocked>,
    finding: Finding,
) -> Report {
    let it = service.service();
    let has_left = |target: &&Target<'_>| {
        is_serving && it.reported.iter().any(|old| !addresses(target).contains(old))
    };
    let (confirmed, moved) = match unfinished {
        None => (service.target().map(confirm), None),
        Some(_) => (None, service.target().filter(has_left).map(confirm)),
    };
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

fn confirm(target: &Target<'_>) -> Confirmed {
    let (revision, balancer) = (target.revision.clone(), target.balancer.name().into());
    Confirmed { revision, balancer, addresses: addresses(target) }
}

fn addresses(target: &Target<'_>) -> Vec<IpAddr> {
    let mut addresses: Vec<_> = target.held_addresses().collect();
    for address in &target.desired().additional_addresses {
        addresses.extend((!addresses.contains(address)).then_some(*address));
    }
    addresses
}

fn blocked_outcome(service: &Service, blocked: Blocked) -> Outcome {
    match blocked {
        _ if !service.has_finalizer && !service.is_leaving => Outcome::NeedsFinalizer,
        Blocked::Wait(what) => Outcome::Waiting(what),
        Blocked::Refuse(problem) => Outcome::Refused(problem),
    }
}
