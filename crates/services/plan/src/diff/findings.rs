//! Collects the writes, and what each Service has to wait for.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use azure::model::{State, Tags};
use azure::{Name, ResourceId, Scope};
use reconcile::{Blocked, Notice, Step, Taggings, View, Write};

use crate::advance::Progress;
use crate::assign::Assignment;
use crate::input::Input;

#[derive(Default)]
pub struct Diff {
    pub writes: Vec<Write>,
    /// One for each Service, in the order of the assignments.
    pub findings: Vec<Finding>,
    pub node_notices: BTreeSet<(String, Notice)>,
    /// Whether resources have the users' tags. Those that always had them are left out.
    pub has_tags: BTreeMap<ResourceId, bool>,
    /// The addresses whose security entries are to change, whether or not a Service waits for that.
    pub edited_addresses: BTreeSet<IpAddr>,
    /// The security rules are to be compact, so each depends on all Services.
    pub has_compact_rules: bool,
}

#[derive(Clone, Default)]
pub struct Finding {
    pub blocked: Option<Blocked>,
    pub notices: Vec<Notice>,
    pub drift: BTreeSet<String>,
    /// A write of this plan has a change of its.
    pub is_written: bool,
    /// The resources that writes on its behalf may make or change, for its claim.
    pub resources: Vec<ResourceId>,
}

pub struct Differ<'v, 'a> {
    pub input: Input<'a>,
    pub view: &'v mut View<'a>,
    pub services: &'a [Assignment<'a>],
    pub progress: &'a [Progress<'a>],
    pub diff: Diff,
}

/// The resource that a write is about to be made for.
pub struct Subject<'s> {
    pub scope: Scope,
    pub id: &'s ResourceId,
    pub state: State,
}

/// The Services whose changes are in a write, each with whether its change can be the repair of drift.
pub type Changed = BTreeMap<usize, bool>;

impl<'v, 'a> Differ<'v, 'a> {
    pub fn new(
        input: Input<'a>,
        view: &'v mut View<'a>,
        services: &'a [Assignment<'a>],
        progress: &'a [Progress<'a>],
    ) -> Self {
        let diff = Diff { findings: vec![Finding::default(); services.len()], ..Diff::default() };
        Self { input, view, services, progress, diff }
    }

    pub fn block(&mut self, service: usize, blocked: Blocked) {
        blocked.add_to(&mut self.diff.findings[service].blocked);
    }

    /// The value of a step that passed. Otherwise the Service is told.
    pub fn pass<T>(&mut self, service: usize, step: Step<T>) -> Option<T> {
        step.map_err(|blocked| self.block(service, blocked)).ok()
    }

    /// Whether the Service's changes to the resource may be written. If not, it is told why.
    pub fn admits(&mut self, service: usize, resource: &ResourceId) -> bool {
        self.pass(service, self.input.admit(self.services[service].id(), resource)).is_some()
    }

    /// Whether no stage so far owes the Service anything.
    pub fn is_clear(&self, service: usize) -> bool {
        self.diff.findings[service].blocked.is_none()
            && self.progress[service].blocked.is_none()
            && self.services[service].observed.pending.is_empty()
    }

    pub fn warn(&mut self, service: usize, reason: &'static str, message: String) {
        self.diff.findings[service].notices.push(Notice { reason, message });
    }

    pub fn is_written(&self, id: &ResourceId) -> bool {
        self.diff.writes.iter().any(|write| write.resource == *id)
    }

    /// The tags that a resource should have and their digest, if it lacks them and they may be written now.
    /// Tags carry no traffic, so no Service waits for them.
    pub fn retag(
        &mut self,
        id: &ResourceId,
        present: &Option<Tags>,
        wanted: &Tags,
        keep: &[Name],
        exists: bool,
    ) -> Option<(Tags, u64)> {
        let merged = (!self.view.is_pending(id)).then(|| Tags::merged(present, wanted, keep))?;
        if exists && (merged.is_some() || self.input.memory.taggings.is_overridden(id)) {
            self.diff.has_tags.insert(id.clone(), merged.is_none());
        }
        // A new resource has them from its first write, whatever became of a namesake's.
        let taggings = if exists { &self.input.memory.taggings } else { &Taggings::default() };
        Some((merged?, taggings.admit(id, wanted)?))
    }

    /// The same for a resource that the Services share, which is left alone unless tags are configured.
    pub fn retag_shared(
        &mut self,
        id: &ResourceId,
        present: &Option<Tags>,
        exists: bool,
    ) -> Option<(Tags, u64)> {
        let config = self.input.config;
        (!config.tags.is_empty())
            .then(|| self.retag(id, present, &config.tags, &config.system_tags, exists))?
    }

    /// Makes the `changed` Services wait, and adds the write that `make` gives once the resource is at rest.
    /// `affected` tells the Services that depend on the resource.
    pub fn write(
        &mut self,
        Subject { scope, id, state }: Subject<'_>,
        changed: &Changed,
        affected: impl Fn(&Assignment<'a>) -> bool,
        make: impl FnOnce(&mut Self) -> Step<Write>,
    ) {
        for (&service, &may_be_drift) in changed {
            if may_be_drift && self.services[service].is_unedited() {
                self.diff.findings[service].drift.insert(id.short().into());
            }
        }
        let made = self.view.at_rest(&scope, id, state).and_then(|()| make(self));
        let blocked =
            made.as_ref().err().cloned().unwrap_or_else(|| self.view.awaiting(&scope, id));
        changed.keys().for_each(|service| self.block(*service, blocked.clone()));
        let Ok(mut write) = made else { return };
        self.view.want(&scope);
        changed.keys().for_each(|service| self.diff.findings[*service].is_written = true);
        // A failed write leaves its changes in the resource, so whoever made them is in this one too.
        let on_failed = (0..self.services.len())
            .filter(|it| state == State::Failed && affected(&self.services[*it]));
        for position in changed.keys().copied().chain(on_failed) {
            let (service, effect) = (&self.services[position], &mut write.effect);
            let is_suspect = changed.contains_key(&position)
                || (service.claim.is_changing
                    && service.target().is_some()
                    && self.input.may_show_failed_change(id, service.id()));
            let is_admitted = self.input.admit(service.id(), id).is_ok();
            let among = if is_suspect && is_admitted {
                &mut effect.services
            } else {
                &mut effect.awaited_by
            };
            among.insert(service.id().clone());
        }
        self.diff.writes.push(write);
    }
}
