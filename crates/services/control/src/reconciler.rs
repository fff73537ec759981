//! The Azure half of the Service controller: plan, send, and learn from the answers.
//!
//! It knows nothing of the API server, so it also runs against a simulator on a paused clock.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use apply::{Executor, WriteResult, now};
use azure::{ResourceId, Scope};
use reconcile::{Drift, Labels, Observed, Policy, Problem, Refusal, ServiceId, Write};
use services_plan::{Cluster, Ledger, LedgerChange, Memory, Node, Plan, Service, Settings};

use crate::gathering::Gathering;

/// After this many refusals in a row, the cause is unlikely to be any one Service.
const HOPELESS_REFUSALS: u32 = 24;

/// With `--drift=off` Azure is still read now and then, for orphans.
const SELDOM: Duration = Duration::from_secs(60 * 60);

pub struct Reconciler {
    settings: Settings,
    cluster: Cluster,
    memory: Memory,
    executor: Executor,
    gathering: Gathering,
    /// Resources whose write under way carries a Service that has been edited since.
    overtaken: BTreeSet<ResourceId>,
    /// What the plans have changed in the ledger since the caller last asked.
    ledger_changes: BTreeMap<String, Option<String>>,
    /// What the last plan withheld, so that each is logged once.
    withheld: Vec<Problem>,
}

/// A plan, and those of its writes that may go now.
pub struct Round {
    pub plan: Plan,
    pub ready: Vec<Write>,
}

impl Reconciler {
    /// `ledger` has the records that an earlier process stored.
    pub fn new(
        settings: Settings,
        arm: arm::Client,
        policy: Policy,
        ledger: &BTreeMap<String, String>,
    ) -> Self {
        Self {
            executor: Executor::new(arm, settings.config.clone()),
            settings,
            gathering: Gathering::default(),
            cluster: Cluster::default(),
            memory: Memory::new(policy, Ledger::from_records(ledger), now()),
            overtaken: BTreeSet::new(),
            ledger_changes: BTreeMap::new(),
            withheld: Vec::new(),
        }
    }

    /// What the plans since the last call have changed in the ledger. Store it before [`Reconciler::send`].
    pub fn ledger_changes(&mut self) -> Vec<LedgerChange> {
        std::mem::take(&mut self.ledger_changes).into_iter().collect()
    }

    pub fn policy(&self) -> &Policy {
        &self.memory.policy
    }

    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    pub fn observed(&self) -> &Observed {
        self.executor.observed()
    }

    pub fn set_service(&mut self, service: impl Into<Arc<Service>>) {
        let service = service.into();
        let known = self.cluster.services.get(&service.id);
        if !known.is_some_and(|known| known.asks_the_same(&service)) {
            self.memory.forget(&service.id);
            self.gathering.edited(&service.id, now());
            let pending = self.executor.observed().pending.iter();
            let carrying = pending.filter(|(_, effect)| effect.services.contains(&service.id));
            self.overtaken.extend(carrying.map(|(resource, _)| resource.clone()));
        }
        self.memory.saw_version_of(&service.id);
        self.cluster.services.insert(service.id.clone(), service);
    }

    pub fn remove_service(&mut self, id: &ServiceId) {
        self.memory.forget(id);
        self.cluster.services.remove(id);
    }

    pub fn set_node(&mut self, node: Node) {
        self.cluster.nodes.insert(node.name.clone(), node);
    }

    pub fn remove_node(&mut self, name: &str) {
        self.cluster.nodes.remove(name);
    }

    /// `None` if the Service has no EndpointSlice.
    pub fn set_endpoints(&mut self, service: String, nodes: Option<BTreeSet<String>>) {
        match nodes {
            Some(nodes) => self.cluster.endpoints.insert(service, nodes),
            None => self.cluster.endpoints.remove(&service),
        };
    }

    /// The Nodes with a ready endpoint, for the Services that have changed. The first call says that all are known.
    pub fn set_ready_endpoints(&mut self, services: BTreeMap<String, BTreeSet<String>>) {
        let known = self.cluster.ready_endpoints.get_or_insert_default();
        known.extend(services);
        known.retain(|_, nodes| !nodes.is_empty());
    }

    /// Returns whether that is news.
    pub fn set_lacks_ledger(&mut self, lacks_ledger: bool) -> bool {
        std::mem::replace(&mut self.memory.lacks_ledger, lacks_ledger) != lacks_ledger
    }

    pub fn set_namespace(&mut self, name: String, labels: Result<Labels, String>) {
        self.cluster.namespaces.insert(name, labels);
    }

    pub fn plan(&mut self) -> Round {
        let (plan, ready) = self.decide();
        let ready = plan.writes.iter().zip(ready).filter(|(_, is_ready)| *is_ready);
        Round { ready: ready.map(|(write, _)| write.clone()).collect(), plan }
    }

    /// Like [`Reconciler::plan`], but the writes that may go leave the plan. A copy of one can be megabytes.
    pub(crate) fn plan_apart(&mut self) -> Round {
        let (mut plan, ready) = self.decide();
        let mut ready = ready.into_iter();
        let ready = plan.writes.extract_if(.., |_| ready.next() == Some(true)).collect();
        Round { plan, ready }
    }

    /// A plan, and for each of its writes whether it may go now.
    fn decide(&mut self) -> (Plan, Vec<bool>) {
        self.memory.quarantine.expire(now());
        let mut plan = self.plan_once();
        let pending = &self.executor.observed().pending;
        let is_idle = |id: &_| {
            !pending.contains_key(id) && !plan.writes.iter().any(|write| write.resource == *id)
        };
        if self.memory.quarantine.end_idle_trials(is_idle) {
            plan = self.plan_once();
        }
        for problem in plan.withheld.iter().filter(|it| !self.withheld.contains(it)) {
            tracing::error!("{problem}");
        }
        self.withheld.clone_from(&plan.withheld);
        let mut ready = self.executor.follow(&plan.reads, &plan.writes);
        self.gathering.hold(&mut ready, now());
        let ready: HashSet<_> = ready.into_iter().map(std::ptr::from_ref).collect();
        let ready =
            Vec::from_iter(plan.writes.iter().map(|it| ready.contains(&std::ptr::from_ref(it))));
        plan.postpone(&ready);
        self.ledger_changes.extend(self.memory.learn(&plan, now()));
        let Policy { drift, drift_period, .. } = self.memory.policy;
        let period = if drift == Drift::Off { drift_period.max(SELDOM) } else { drift_period };
        for scope in
            plan.reads.scopes.iter().filter(|it| !it.holds_machines() && **it != Scope::Zones)
        {
            self.executor.read_every(scope, period);
        }
        let writes = std::mem::take(&mut plan.writes);
        for write in &writes {
            self.executor.obstacle(write).into_iter().for_each(|why| plan.hold_back(write, why));
        }
        plan.writes = writes;
        (plan, ready)
    }

    fn plan_once(&self) -> Plan {
        services_plan::plan(&self.settings, &self.cluster, self.executor.observed(), &self.memory)
    }

    pub fn send(&mut self, writes: &[Write]) {
        for write in writes {
            self.overtaken.remove(&write.resource);
            self.gathering.sent(write, now());
            self.executor.send(write);
        }
    }

    pub fn is_writing(&self) -> bool {
        self.executor.is_writing()
    }

    /// Whether a change that Azure has refused is yet to be tried again.
    pub fn has_retry_due(&self) -> bool {
        self.memory.quarantine.next_expiry().is_some()
    }

    pub fn distrust(&mut self) {
        self.executor.distrust();
    }

    /// Returns when there is reason to plan again. It is safe to cancel.
    pub async fn changed(&mut self) -> Vec<WriteResult> {
        let results = tokio::select! {
            biased;
            results = self.executor.changed() => results,
            () = apply::sleep_until(self.memory.quarantine.next_expiry()) => Vec::new(),
            () = apply::sleep_until(self.gathering.next_release) => Vec::new(),
        };
        results.iter().for_each(|result| self.learn(result));
        results
    }

    fn learn(&mut self, WriteResult { resource, effect, result, failures }: &WriteResult) {
        self.gathering.ended(resource, effect, result.is_ok(), now());
        // The settings that Azure refused may be the ones just replaced.
        let is_overtaken = self.overtaken.remove(resource);
        let problem = result.as_ref().err().map(apply::problem);
        match result.as_ref().err().zip(problem.as_ref()) {
            None => self.memory.quarantine.accepted(resource, &effect.services),
            Some((error, problem)) if !is_overtaken && has_culprit(error, *failures) => {
                let is_full = error.causes().any(|cause| cause.code.contains("Limit"));
                let suspects = effect.services.iter().cloned().collect();
                let is_general = is_full || *failures >= HOPELESS_REFUSALS;
                let refusal = Refusal { resource, suspects, problem, is_general };
                let shrinks =
                    |id: &ServiceId| self.cluster.services.get(id).is_none_or(|it| it.is_leaving);
                self.memory.quarantine.refused(refusal, shrinks, now());
            }
            Some(_) => {}
        }
        if result.as_ref().err().is_none_or(apply::is_refusal) {
            self.memory.taggings.tried(resource, effect, now());
        }
        self.memory.wrote(&self.cluster, resource, effect, problem.as_ref());
    }
}

/// A server's error is put down to chance until it comes again.
fn has_culprit(error: &arm::Error, failures: u32) -> bool {
    apply::is_refusal(error) || (apply::may_have_culprit(error) && failures > 1)
}
