//! Whether a controller leads, and does its work.

use azure::Config;

use super::{Check, Cluster, Finding, Level};
use crate::survey::Election;
use crate::words::count;

const START: &str = "Find out why no controller runs or takes the Lease: kubectl describe and kubectl logs on its pods.";
const RESTART: &str = "Read the leader's log, and delete its pod so that a standby takes over. Check that --controllers includes service.";

impl Cluster<'_> {
    pub(super) fn leader(&self, config: &Config) -> Finding {
        let election = match &self.vitals.election {
            Ok(election) => election,
            Err(unread) => return Check::Leader.unread(unread, "get the leader's Lease"),
        };
        // A controller's first act on a Service is its finalizer, which needs nothing from Azure.
        let mut ignored = self.services(config);
        ignored.retain(|(object, service)| {
            !service.has_finalizer
                && !service.is_leaving
                && self.is_overdue(object.metadata.creation_timestamp.as_ref())
        });
        let (many, names) = (count(ignored.len(), "Service"), ignored.iter().map(|it| &it.1.key));
        let problem = |text: String, remedy| Check::Leader.finds(Level::Problem, text, remedy);
        match election {
            Election::Held { holder } if ignored.is_empty() => Check::Leader.ok(holder),
            Election::Held { holder } => {
                problem(format!("{holder} leads, but is stuck: it has not taken up {many}"), RESTART)
                    .about(names)
            }
            Election::NeverHeld if ignored.is_empty() => Check::Leader.finds(
                Level::Skipped,
                "there is no Lease: no controller has run yet, or it runs without an election",
                "If one should lead, pass its --leader-elect-resource-name and --leader-elect-resource-namespace.",
            ),
            Election::NeverHeld => {
                problem(format!("there is no leader, and nobody has taken up {many}"), START).about(names)
            }
            Election::Free => problem("there is no leader: nobody holds the Lease".into(), START),
            Election::Expired { holder, renewed } => {
                let since = renewed.map(|time| format!(" since {time:.0}")).unwrap_or_default();
                problem(format!("there is no leader: {holder} has not renewed the Lease{since}"), START)
            }
        }
    }
}
