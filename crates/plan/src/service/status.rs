//! The conditions in a Service's status: one for people, and three records that outlive a restart.

use std::collections::BTreeSet;
use std::net::IpAddr;

use azure::Name;
use k8s_openapi::api::core::v1 as core;
use md5::{Digest, Md5};
use serde_json::json;

use super::Service;
use super::annotation::PREFIX;
use crate::{Outcome, Report};

const READY: &str = "LoadBalancerReady";
/// Tells drift from an edit that was made while no controller ran.
const APPLIED: &str = "LoadBalancerSettingsApplied";
const APPLIED_TEXT: &str = "Azure confirmed the settings with the digest ";
/// Finds a public IP in a resource group that no annotation or frontend names any more.
const GROUPS: &str = "LoadBalancerAddressGroups";
const GROUPS_TEXT: &str = "It may have public IPs in the resource groups ";
/// Finds a deny entry on an address that it has left. A change of type wipes the addresses from the
/// status, but not the conditions.
const GUARDED: &str = "LoadBalancerGuardedAddresses";
const GUARDED_TEXT: &str = "The security group has deny entries for its addresses ";
/// So many fit in a message. One that was cut short could read as another.
const MOST_GUARDED: usize = 48;
const LONGEST_MESSAGE: usize = 2048;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    pub kind: &'static str,
    pub is_true: bool,
    pub reason: String,
    pub message: String,
}

impl Condition {
    fn new(kind: &'static str, is_true: bool, reason: &str, message: &str) -> Self {
        let message = message[..message.floor_char_boundary(LONGEST_MESSAGE)].to_owned();
        Self {
            kind,
            is_true,
            reason: reason.into(),
            message: message.replace(char::is_control, " "),
        }
    }

    /// A record of `items`, if there are any.
    fn listing(
        kind: &'static str,
        text: &str,
        items: impl IntoIterator<Item = impl ToString>,
    ) -> Option<Self> {
        let items = items.into_iter().map(|it| it.to_string()).collect::<Vec<_>>().join(" ");
        (!items.is_empty()).then(|| Self::new(kind, true, "Recorded", &format!("{text}{items}")))
    }

    /// Those of ours, in the order that [`Service::wanted_conditions`] gives them.
    pub(super) fn all(service: &core::Service) -> Vec<Self> {
        let found = service.status.iter().flat_map(|status| status.conditions.iter().flatten());
        let read = |kind| {
            let it = found.clone().find(|it| it.type_ == kind)?;
            Some(Self::new(kind, it.status == "True", &it.reason, &it.message))
        };
        [READY, APPLIED, GROUPS, GUARDED].into_iter().filter_map(read).collect()
    }
}

/// It is stored, so what goes into it must never change.
pub(super) fn digest(service: &core::Service, spec: &core::ServiceSpec) -> String {
    let annotations = service.metadata.annotations.iter().flatten();
    let annotations: Vec<_> = annotations.filter(|(key, _)| key.starts_with(PREFIX)).collect();
    let ports = spec.ports.iter().flatten();
    let ports: Vec<_> =
        ports.map(|it| (&it.name, &it.protocol, &it.app_protocol, it.port, it.node_port)).collect();
    let asked = json!([
        annotations,
        ports,
        spec.load_balancer_source_ranges,
        spec.load_balancer_ip,
        spec.ip_families,
        spec.external_traffic_policy,
        spec.health_check_node_port,
        spec.session_affinity,
    ]);
    format!("{:.16x}", Md5::digest(asked.to_string()))
}

impl Service {
    /// The conditions that it should have. A wait shows only once it `is_overdue`, or if there is nothing else.
    pub fn wanted_conditions(&self, report: &Report, is_overdue: bool) -> Vec<Condition> {
        let unready = |reason, message: &str| Condition::new(READY, false, reason, message);
        let (mut applied, present) = (self.condition(APPLIED).cloned(), self.condition(READY));
        let ready = match &report.outcome {
            Outcome::Released => return Vec::new(),
            Outcome::NeedsFinalizer => Some(unready("Pending", "Waiting for Azure")),
            Outcome::Waiting(why) if is_overdue => Some(unready("Pending", why)),
            Outcome::Waiting(_) => present.cloned(),
            Outcome::Refused(why) => {
                Some(unready(report.code.as_deref().unwrap_or("Refused"), why))
            }
            Outcome::Ready(_) => {
                let record = format!("{APPLIED_TEXT}{}", self.digest);
                applied = Some(Condition::new(APPLIED, true, "Confirmed", &record));
                Some(match report.describe_drift() {
                    Some(drift) => unready("Drifted", &drift),
                    None => Condition::new(READY, true, "Ready", "Azure has what it asks for"),
                })
            }
        };
        let groups = Condition::listing(GROUPS, GROUPS_TEXT, &report.groups);
        // Sorted, or another order of frontends would cost a write.
        let guarded: BTreeSet<_> = report.guarded.iter().take(MOST_GUARDED).collect();
        let guarded = Condition::listing(GUARDED, GUARDED_TEXT, guarded);
        [ready, applied, groups, guarded].into_iter().flatten().collect()
    }

    /// Whether it was served as it is now. One that upstream served has no record, and counts.
    pub(crate) fn was_served(&self) -> bool {
        let recorded = self.condition(APPLIED).and_then(|it| it.message.strip_prefix(APPLIED_TEXT));
        self.has_finalizer
            && !self.is_leaving()
            && !self.reported.is_empty()
            && recorded.is_none_or(|digest| digest == self.digest)
    }

    /// The resource groups, besides the cluster's, in which its status says to look for public IPs.
    pub fn recorded_groups(&self) -> BTreeSet<Name> {
        self.listed(GROUPS, GROUPS_TEXT).filter_map(<Name as super::value::Value>::parse).collect()
    }

    /// The addresses that it has or had, and that had a deny entry when its status was last written.
    pub(crate) fn recorded_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.listed(GUARDED, GUARDED_TEXT).filter_map(|it| it.parse().ok())
    }

    /// The record counts only while the status has no address. Else upstream may have moved the Service since.
    pub fn wiped_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.recorded_addresses().filter(|_| self.reported.is_empty())
    }

    fn listed(&self, kind: &str, text: &str) -> impl Iterator<Item = &str> {
        let listed = self.condition(kind).and_then(|it| it.message.strip_prefix(text));
        listed.unwrap_or_default().split(' ')
    }

    fn condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.kind == kind)
    }
}
