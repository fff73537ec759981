//! What one plan hands to the next: the ledger, and the timers that a restart only starts again.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use azure::{ResourceId, Scope};
use reconcile::brake::Brake;
use reconcile::{Effect, Policy, Problem, Quarantine, ServiceId, Taggings};

use crate::cluster::Cluster;
use crate::ledger::{Ledger, LedgerChange};
use crate::orphan::Orphan;
use crate::output::{KnownMembers, Plan};
use crate::settled::SettledServices;

/// How long a machine may sit in a pool without ever having had a Node. A new instance joins through
/// its scale set's model before its Node registers.
const STRAY_GRACE: Duration = Duration::from_secs(15 * 60);
/// Azure may be slow to free an address, so it is asked for this often.
const TRIES_FOR_AN_ADDRESS: u32 = 3;

/// It belongs to one [`crate::Settings`] and one policy.
#[derive(Clone, Debug, Default)]
pub struct Memory {
    pub policy: Policy,
    pub quarantine: Quarantine<ServiceId>,
    pub taggings: Taggings,
    /// The ledger cannot be stored just now, so a restart would lose what is added to it.
    pub lacks_ledger: bool,
    pub(crate) ledger: Ledger,
    /// The ledger is an earlier process's, which may have written more to Azure than it stored.
    pub(crate) is_restored: bool,
    pub(crate) settled: SettledServices,
    pub(crate) brake: Brake,
    pub(crate) unwatched: BTreeSet<ResourceId>,
    pub(crate) never_confirmed: BTreeSet<ResourceId>,
    pub(crate) inherited: BTreeSet<ServiceId>,
    pub(crate) unechoed: BTreeMap<ServiceId, Vec<IpAddr>>,
    /// The Services whose changes were in a resource's writes since the last one that succeeded.
    pub(crate) failed_changes: BTreeMap<ResourceId, BTreeSet<ServiceId>>,
    pub(crate) members: BTreeMap<ResourceId, KnownMembers>,
    /// The scale sets whose model could not be written, so that their instances wait no longer.
    pub(crate) failing_models: BTreeSet<ResourceId>,
    /// The private addresses in a status that something else has taken.
    pub(crate) lost_addresses: BTreeSet<(ServiceId, IpAddr)>,
    /// The strays and the orphans whose grace period is over.
    pub(crate) expired_strays: Vec<ResourceId>,
    pub(crate) expired_orphans: Vec<Orphan>,
    strays: BTreeMap<ResourceId, Instant>,
    orphans: BTreeMap<ResourceId, Instant>,
}

impl Memory {
    pub fn new(policy: Policy, ledger: Ledger, now: Instant) -> Self {
        Self {
            policy,
            brake: Brake::restored(&ledger.brake, now),
            taggings: Taggings::restored(&ledger.overridden_tags, now),
            ledger,
            is_restored: true,
            ..Self::default()
        }
    }

    /// A Service that was edited or deleted starts afresh.
    pub fn forget(&mut self, service: &ServiceId) {
        self.quarantine.forget(service);
        self.inherited.remove(service);
        self.lost_addresses.retain(|(id, _)| id != service);
    }

    /// A report's patch names the version that it is for, so any later one has it or has voided it.
    pub fn saw_version_of(&mut self, service: &ServiceId) {
        self.unechoed.remove(service);
    }

    /// Takes up a plan. The changes to the ledger must be stored before the plan's writes are sent.
    pub fn learn(&mut self, plan: &Plan, now: Instant) -> Vec<LedgerChange> {
        let Some(lessons) = &plan.lessons else { return Vec::new() };
        self.brake.learn(&lessons.verdict, now);
        self.settled.clone_from(&lessons.settled);
        self.unwatched.clone_from(&lessons.unwatched);
        self.never_confirmed.clone_from(&lessons.never_confirmed);
        self.inherited.clone_from(&lessons.inherited);
        self.unechoed.clone_from(&lessons.unechoed);
        self.members.clone_from(&lessons.members);
        self.strays = since(&self.strays, lessons.strays.iter(), now);
        let expired = self.strays.iter().filter(|(_, since)| now - **since >= STRAY_GRACE);
        self.expired_strays = expired.map(|(id, _)| id.clone()).collect();
        if let Some(grace) = self.policy.orphan_grace {
            let ours = plan.orphans.iter().filter(|it| !it.may_be_another_clusters);
            self.orphans = since(&self.orphans, ours.map(|it| &it.id), now);
            let is_old =
                |it: &&Orphan| self.orphans.get(&it.id).is_some_and(|at| now - *at >= grace);
            self.expired_orphans = plan.orphans.iter().filter(is_old).cloned().collect();
        }
        lessons.once_untagged.iter().for_each(|id| self.taggings.forget(id));
        self.taggings.learn(&lessons.has_tags, now);
        let ledger = Ledger {
            services: lessons.claims.clone(),
            nodes: lessons.nodes.clone(),
            drained: lessons.drained.clone(),
            brake: self.brake.record(),
            overridden_tags: self.taggings.record(),
        };
        let changes = ledger.changes_since(&self.ledger);
        (self.ledger, self.is_restored) = (ledger, false);
        changes
    }

    /// Takes up the end of any write, after the quarantine has.
    pub fn wrote(
        &mut self,
        cluster: &Cluster,
        resource: &ResourceId,
        effect: &Effect,
        failure: Option<&Problem>,
    ) {
        let Some(problem) = failure else {
            self.failing_models.remove(resource);
            self.failed_changes.remove(resource);
            return;
        };
        if matches!(effect.scope, Scope::Balancers(_) | Scope::SecurityGroup(_)) {
            let services = self.failed_changes.entry(resource.clone()).or_default();
            // If a repair fails by itself, the cause came from a write that this process has not seen.
            let suspects =
                if effect.services.is_empty() { &effect.awaited_by } else { &effect.services };
            services.extend(suspects.iter().cloned());
            services.retain(|id| cluster.services.contains_key(id));
        }
        if matches!(effect.scope, Scope::ScaleSets(_)) {
            self.failing_models.insert(resource.clone());
        }
        // Only Azure's refusal shows that a machine has taken an address.
        let words =
            || problem.quoted.split_whitespace().map(|it| it.trim_matches([',', '.', '\'', '"']));
        for service in effect.services.iter().filter_map(|id| cluster.services.get(id)) {
            let strike = self.quarantine.strike(&service.id, resource);
            if strike.is_some_and(|strike| strike.count >= TRIES_FOR_AN_ADDRESS) {
                let named = words().filter_map(|word| word.parse().ok());
                let lost = named.filter(|address| service.reported.contains(address));
                self.lost_addresses.extend(lost.map(|address| (service.id.clone(), address)));
            }
        }
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }
}

/// When each of the `present` was first seen.
fn since<'i>(
    known: &BTreeMap<ResourceId, Instant>,
    present: impl Iterator<Item = &'i ResourceId>,
    now: Instant,
) -> BTreeMap<ResourceId, Instant> {
    present.map(|id| (id.clone(), known.get(id).copied().unwrap_or(now))).collect()
}
