//! What a plan says of one Service, and the conditions that follow from it.

use std::collections::BTreeSet;
use std::net::IpAddr;

use azure::Name;
use reconcile::{Notice, Problem};

use crate::parse::{Condition, Revision, Service};

#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    pub outcome: Outcome,
    pub notices: Vec<Notice>,
    /// The resources that differ from what was once confirmed. If it is ready all the same, they are left so.
    pub drift: BTreeSet<String>,
    /// Also a refused Service is confirmed, with its last applied settings.
    pub(crate) confirmed: Option<Confirmed>,
    /// Its traffic has left an address in its status, and only the clearing away is unfinished.
    pub(crate) moved: Option<Confirmed>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Confirmed {
    pub revision: Revision,
    pub balancer: Name,
    pub addresses: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Nothing is created before the finalizer is on.
    NeedsFinalizer,
    Waiting(String),
    Refused(Problem),
    /// Azure has confirmed everything, with these addresses.
    Ready(Vec<IpAddr>),
    /// Nothing of it is left in Azure.
    Released,
}

impl Report {
    /// A lock can keep an old address from being cleared away, and no client should be sent there meanwhile.
    pub fn follows_move(&self) -> bool {
        self.moved.is_some() && matches!(self.outcome, Outcome::Refused(_))
    }

    pub(crate) fn in_effect(&self) -> Option<&Confirmed> {
        if self.follows_move() { self.moved.as_ref() } else { self.confirmed.as_ref() }
    }

    /// The addresses for its status, if Azure has confirmed them.
    pub fn addresses(&self) -> Option<&[IpAddr]> {
        self.in_effect().map(|confirmed| &confirmed.addresses[..])
    }

    pub fn describe_drift(&self) -> Option<String> {
        let resources = self.drift.iter().map(String::as_str).collect::<Vec<_>>().join(", ");
        (!resources.is_empty()).then(|| format!("changed outside Kubernetes: {resources}"))
    }

    /// The warning for a Service that is ready although it has drifted.
    pub fn standing_drift(&self) -> Option<Notice> {
        let drift = self.describe_drift().filter(|_| matches!(self.outcome, Outcome::Ready(_)))?;
        let message = format!("{drift}; left as it is, since repair is off or paused");
        Some(Notice { reason: "DriftDetected", message })
    }

    /// The conditions that the plan gives the Service. A wait shows only once it `is_overdue`.
    pub fn conditions(&self, service: &Service, is_overdue: bool) -> Vec<Condition> {
        let ready = match &self.outcome {
            Outcome::Released => return Vec::new(),
            Outcome::NeedsFinalizer => Some(readiness(false, "Pending", "Waiting for Azure")),
            Outcome::Waiting(why) if is_overdue => Some(readiness(false, "Pending", why)),
            Outcome::Waiting(_) => service.condition(Condition::READY).cloned(),
            Outcome::Refused(Problem { code, message, .. }) => {
                Some(readiness(false, code.as_deref().unwrap_or("Refused"), message))
            }
            Outcome::Ready(_) => Some(match self.describe_drift() {
                Some(drift) => readiness(false, "Drifted", &drift),
                None => readiness(true, "Ready", "Azure has what it asks for"),
            }),
        };
        let records = match self.in_effect() {
            Some(Confirmed { revision, balancer, addresses }) => {
                vec![revision.condition(balancer, addresses, *revision != service.present)]
            }
            // A paused Service that upstream served needs a record, or its next edit would pass for drift.
            None if matches!(self.outcome, Outcome::Ready(_))
                && service.condition(Condition::APPLIED).is_none() =>
            {
                vec![service.present.digest_condition()]
            }
            None => service
                .conditions
                .iter()
                .filter(|it| ![Condition::READY, Condition::REACHABLE].contains(&it.kind))
                .cloned()
                .collect(),
        };
        ready.into_iter().chain(records).collect()
    }
}

fn readiness(is_true: bool, reason: &str, message: &str) -> Condition {
    Condition::new(Condition::READY, is_true, reason, message)
}
