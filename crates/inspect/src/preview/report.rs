//! The result of a rehearsal, for people and for programs.

use std::collections::BTreeSet;

use anyhow::Result;
use azure::model::SecurityGroup;
use azure::{Model, ResourceId};
use reconcile::Notice;
use serde::{Deserialize, Serialize};
use services_plan::Outcome;

use super::blame::Blame;
use super::change::{Action, Change, rank};
use super::guard::Guard;
use super::loss;
use super::rehearsal::Rehearsal;
use super::traffic::{Flow, LostAddress, Traffic};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Preview {
    pub verdict: Verdict,
    /// What becomes reachable.
    pub exposes: Vec<Flow>,
    /// What stops being reachable.
    pub closes: Vec<Flow>,
    pub lost_addresses: Vec<LostAddress>,
    /// In Azure, one for each resource.
    pub changes: Vec<Change>,
    /// What the changes take away.
    pub destructive: Vec<Remark>,
    pub services: Vec<ServiceReport>,
    /// What would be done to Nodes in Kubernetes.
    pub nodes: Vec<Remark>,
    /// What someone else is changing right now, so that there is no telling what would follow.
    pub busy: Vec<Remark>,
    pub warnings: Vec<Remark>,
    pub orphans: Vec<Remark>,
    /// What a simulation took to exist.
    pub assumed: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    #[default]
    Unchanged,
    /// Or changes that cannot be ruled out.
    Changes,
    /// A Service is, whatever else would change.
    Refused,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Remark {
    pub subject: String,
    pub message: String,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub causes: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ServiceReport {
    /// `namespace/name`.
    pub name: String,
    pub state: State,
    /// Why it is refused or waiting.
    pub reason: Option<String>,
    /// In its status, now and afterwards.
    pub addresses_before: Vec<String>,
    pub addresses: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Ready,
    Released,
    Waiting,
    Refused,
}

impl Remark {
    pub(crate) fn new(subject: impl Into<String>, message: impl Into<String>) -> Self {
        Self { subject: subject.into(), message: message.into(), causes: BTreeSet::new() }
    }
}

impl ServiceReport {
    pub fn is_unchanged(&self) -> bool {
        let sorted = |addresses| BTreeSet::<&String>::from_iter(addresses);
        self.state == State::Ready && sorted(&self.addresses) == sorted(&self.addresses_before)
    }
}

impl Preview {
    pub(super) fn of(mut rehearsal: Rehearsal) -> Result<Self> {
        mask_digests(&mut rehearsal);
        let Traffic { exposes, closes, lost_addresses, guard } = Traffic::of(&rehearsal);
        let mut preview = Self { exposes, closes, lost_addresses, ..Self::default() };
        preview.add_changes(&rehearsal, &guard);
        preview.add_services(&rehearsal);
        preview.add_nodes(&rehearsal);
        preview.add_surroundings(&rehearsal);
        let is_quiet = preview.changes.is_empty()
            && preview.nodes.is_empty()
            && preview.busy.is_empty()
            && !preview.changes_traffic();
        preview.verdict = match preview.services.iter().all(ServiceReport::is_unchanged) {
            _ if preview.count(State::Refused) > 0 => Verdict::Refused,
            true if is_quiet => Verdict::Unchanged,
            _ => Verdict::Changes,
        };
        // Through JSON, so that no field can be forgotten.
        let mut text = serde_json::to_value(preview)?;
        rehearsal.unassigned.mask_all(&mut text);
        Ok(serde_json::from_value(text)?)
    }

    pub fn count(&self, state: State) -> usize {
        self.services.iter().filter(|service| service.state == state).count()
    }

    pub fn changes_traffic(&self) -> bool {
        !(self.exposes.is_empty() && self.closes.is_empty() && self.lost_addresses.is_empty())
    }

    /// Whether more may follow than the plan shows.
    pub fn is_incomplete(&self) -> bool {
        !self.busy.is_empty() || self.count(State::Waiting) > 0
    }

    fn add_changes(&mut self, rehearsal: &Rehearsal, guard: &Guard) {
        let mut touched: Vec<_> = rehearsal.replica.touched.iter().collect();
        touched.sort_by_key(|(id, _)| (rank(id), id.parent().is_some()));
        let mut blame = Blame::new(rehearsal);
        for (id, touch) in touched {
            let after = rehearsal.replica.get(&touch.scope, id);
            let mut change = Change::between(id, touch.before.as_ref(), after);
            if touch.was_deleted && change.action == Action::Update {
                change.action = Action::Replace;
            }
            blame.assign(&mut change, id, touch);
            let subject = format!("{} {}", change.kind, change.name);
            for (message, causes) in loss::of(&change, (id, touch), rehearsal, &blame, guard) {
                self.destructive.push(Remark { subject: subject.clone(), message, causes });
            }
            self.changes.push(change);
        }
    }

    fn add_services(&mut self, rehearsal: &Rehearsal) {
        let mut services: Vec<_> = rehearsal.start.services.values().collect();
        services.sort_by_key(|service| &service.key);
        for service in services {
            let Some(report) = rehearsal.report(&service.id) else { continue };
            // A refused Service is confirmed too, with its last applied settings.
            let kept = report.addresses().unwrap_or(&service.reported);
            let (state, reason, addresses) = match &report.outcome {
                Outcome::Ready(addresses) => (State::Ready, None, &addresses[..]),
                Outcome::Released => (State::Released, None, &[][..]),
                Outcome::Refused(why) => (State::Refused, Some(why.to_string()), kept),
                Outcome::Waiting(why) => (State::Waiting, Some(why.clone()), kept),
                Outcome::NeedsFinalizer => (State::Waiting, None, kept),
            };
            self.services.push(ServiceReport {
                name: service.key.to_string(),
                state,
                reason,
                addresses_before: service.reported.iter().map(ToString::to_string).collect(),
                addresses: addresses.iter().map(ToString::to_string).collect(),
            });
            for notice in report.notices.iter().chain(&report.standing_drift()) {
                self.warn(format!("Service {}", service.key), notice);
            }
        }
    }

    fn add_nodes(&mut self, rehearsal: &Rehearsal) {
        rehearsal
            .plan
            .node_notices
            .iter()
            .for_each(|(name, it)| self.warn(format!("Node {name}"), it));
        let Some(hosts) = &rehearsal.hosts else { return };
        for (uid, notice) in &rehearsal.node_plan.notices {
            self.warn(format!("Node {}", hosts.name(uid)), notice);
        }
        self.nodes.clone_from(&hosts.changes);
        self.nodes.sort_by(|a, b| a.subject.cmp(&b.subject));
        let deleted = hosts.deleted.iter();
        self.destructive
            .extend(deleted.map(|node| Remark::new(node, "is deleted, since its machine is gone")));
    }

    fn add_surroundings(&mut self, rehearsal: &Rehearsal) {
        for fresh in rehearsal.plan.reads.fresh.union(&rehearsal.node_plan.reads.fresh) {
            let id = fresh.about.parse::<ResourceId>().ok();
            let watched = id.and_then(|id| rehearsal.replica.get(&fresh.scope, &id));
            if let Some(busy) = watched.filter(|resource| resource.state().is_busy()) {
                self.busy
                    .push(Remark::new(busy.id().short(), "another operation is running on it"));
            }
        }
        for (scope, failure) in &rehearsal.replica.observed.failed_reads {
            self.warnings.push(Remark::new("Azure", failure.problem_with(scope).message));
        }
        if let Some(why) = &rehearsal.ledger_failure {
            let message = format!("cannot read the ledger, so the plan is made without it: {why}");
            self.warnings.push(Remark::new("Kubernetes", message));
        }
        let orphans = rehearsal.plan.orphans.iter();
        self.orphans.extend(orphans.map(|it| Remark::new(it.id.as_str(), it.to_string())));
    }

    fn warn(&mut self, subject: String, notice: &Notice) {
        self.warnings.push(Remark::new(subject, &notice.message));
    }
}

/// A security rule's name ends in a digest of its ports, which is not known either while one of them is not.
fn mask_digests(rehearsal: &mut Rehearsal) {
    let resources =
        rehearsal.replica.observed.listings.values().flat_map(|listing| listing.values());
    for rule in
        resources.filter_map(SecurityGroup::within).flat_map(|it| it.properties.rules.iter())
    {
        if rule.properties.all_ports().any(|port| rehearsal.unassigned.is_stand_in(port)) {
            let digest = rule.name.trim_end_matches('_').rsplit('_').next().unwrap_or_default();
            rehearsal.unassigned.add_word(digest, "digest");
        }
    }
}
