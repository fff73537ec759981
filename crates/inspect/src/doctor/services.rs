//! Services that are not ready, by a plan and by what the running controller has reported.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1 as core;
use services_plan::{Condition, Outcome, Plan, Service};

use super::stock::Stock;
use super::{Check, Cluster, Finding, Level};
use crate::words::count;

/// Why a Service is not ready.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Trouble {
    /// Only the controller knows of it, since it takes a write to find out.
    Failing,
    Stuck,
    /// It is refused, and has never had an address.
    Unserved,
    Refused,
    Drifted,
}

impl Cluster<'_> {
    pub(super) fn readiness(&self, plan: &Plan, stock: &Stock<'_>) -> Vec<Finding> {
        let failed_reads = stock.observed.failed_reads.iter();
        let unread: Vec<_> = failed_reads.map(|(scope, it)| it.problem_with(scope)).collect();
        let mut troubled = BTreeMap::<_, Vec<_>>::new();
        for (object, service) in self.services(&stock.settings.config) {
            let found = match plan.services.get(&service.id).map(|report| &report.outcome) {
                // A failed read is reported once, not for each Service.
                Some(Outcome::Refused(why)) if unread.contains(why) => None,
                Some(Outcome::Refused(why))
                    if service.reported.is_empty()
                        && self.is_overdue(object.metadata.creation_timestamp.as_ref()) =>
                {
                    Some((Trouble::Unserved, why.to_string()))
                }
                Some(Outcome::Refused(why)) => Some((Trouble::Refused, why.to_string())),
                outcome => self.reported_trouble(object, &service, outcome),
            };
            if let Some((trouble, why)) = found {
                troubled.entry(trouble).or_default().push(format!("{}: {why}", service.key));
            }
        }
        troubled.into_iter().map(|(trouble, items)| trouble.finding(items)).collect()
    }

    fn reported_trouble(
        &self,
        object: &core::Service,
        service: &Service,
        outcome: Option<&Outcome>,
    ) -> Option<(Trouble, String)> {
        let mut conditions = object.status.iter().flat_map(|it| it.conditions.iter().flatten());
        let unready = conditions.find(|it| it.type_ == Condition::READY && it.status == "False");
        let since = match unready {
            Some(it) if it.reason == "Drifted" => {
                return Some((Trouble::Drifted, it.message.clone()));
            }
            Some(it) if it.reason != "Pending" => {
                return Some((Trouble::Failing, format!("{}: {}", it.reason, it.message)));
            }
            _ if object.metadata.deletion_timestamp.is_some() => {
                object.metadata.deletion_timestamp.as_ref().filter(|_| service.has_finalizer)
            }
            Some(it) => Some(&it.last_transition_time),
            None if service.reported.is_empty() && !service.is_leaving => {
                object.metadata.creation_timestamp.as_ref()
            }
            None if service.has_unapplied_edit()
                && matches!(outcome, Some(Outcome::Waiting(_))) =>
            {
                object
                    .metadata
                    .managed_fields
                    .iter()
                    .flatten()
                    .filter_map(|it| it.time.as_ref())
                    .max()
            }
            None => None,
        };
        let why = match outcome {
            _ if !service.has_finalizer => "no controller has taken it up".into(),
            Some(Outcome::Waiting(step)) => format!("the next step is {step}"),
            _ => "Azure needs no more, and no controller has reported that".into(),
        };
        self.is_overdue(since).then_some((Trouble::Stuck, why))
    }
}

impl Trouble {
    fn finding(self, items: Vec<String>) -> Finding {
        let many = count(items.len(), "Service");
        let (level, text, remedy) = match self {
            Self::Failing => (
                Level::Problem,
                format!("the controller cannot make {many} ready"),
                "Remove the cause that each names, such as a lock, a quota, a policy or a missing role. The controller tries again by itself.",
            ),
            Self::Stuck => (
                Level::Problem,
                format!("the work on {many} is overdue"),
                "Read the leader's log. lazuli plan shows what is left to do.",
            ),
            Self::Unserved => (
                Level::Problem,
                format!("Lazuli refuses {many} without an address"),
                "Correct what each names.",
            ),
            Self::Refused => {
                (Level::Warning, format!("Lazuli refuses {many}"), "Correct what each names.")
            }
            Self::Drifted => (
                Level::Warning,
                format!("the drift of {many} is not repaired"),
                "Remove the annotation lazuli/pause-drift-repair, or run the controller with --drift=repair.",
            ),
        };
        Check::Services.finds(level, text, remedy).about(items)
    }
}
