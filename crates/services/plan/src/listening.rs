//! The traffic that a Service is meant to take, for whoever follows it through Azure.

use std::collections::BTreeSet;
use std::net::IpAddr;

use azure::Name;
use reconcile::ServiceId;

use crate::parse::Service;
use crate::report::{Outcome, Report};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listening {
    pub id: ServiceId,
    pub addresses: Vec<IpAddr>,
    /// Each with its protocol, as Kubernetes spells it.
    pub ports: Vec<(&'static str, u16)>,
    pub ports_without_rule: BTreeSet<u16>,
    /// The ranges and service tags that it admits; `None` if it names none.
    pub sources: Option<Vec<Name>>,
    /// Its owner keeps the security rules.
    pub has_own_rules: bool,
}

impl Listening {
    /// By the settings that are in effect: the present ones once Azure has them, and else the last applied.
    /// `None` if it has no address, or nothing says what it is served with.
    pub fn of(service: &Service, report: &Report) -> Option<Self> {
        let present = service.problem.is_none().then_some(&service.present);
        let addresses = report.addresses().unwrap_or(&service.reported).to_vec();
        let revision = match (report.in_effect(), &report.outcome) {
            (Some(confirmed), _) => &confirmed.revision,
            (None, Outcome::Ready(_)) => present?,
            (None, _) => service.applied.as_ref().map(|it| &it.revision).or(present)?,
        };
        let (desired, access) = (&revision.desired, &revision.desired.access);
        // A valid edit gets its sources ahead of the rest, and they may have none in common with the old ones.
        let new_sources = present
            .filter(|_| report.in_effect().is_none())
            .and_then(|it| it.desired.access.all_sources());
        let sources =
            access.all_sources().map(|old| new_sources.filter(|_| old.is_empty()).unwrap_or(old));
        (!service.is_leaving && !addresses.is_empty()).then(|| Self {
            id: service.id.clone(),
            addresses,
            ports: desired.ports.iter().map(|it| (it.protocol.in_names(), it.number)).collect(),
            ports_without_rule: desired.ports_without_rule.clone(),
            sources,
            has_own_rules: !desired.is_internal && !access.needs_rules(),
        })
    }
}
