//! The Azure half of the Node controllers. It knows nothing of the API server, so it also runs
//! against a simulator on a paused clock.

use std::time::{Duration, Instant};

use apply::{Executor, WriteResult, now};
use azure::Scope;
use k8s_openapi::jiff::Timestamp;
use nodes_plan::{Cluster, Health, Ledger, Memory, Now, Plan, Settings};
use reconcile::{Policy, Write};

use runtime::Metrics;

/// How often things are looked at when nothing calls for it.
#[derive(Clone, Copy, Debug)]
pub struct Periods {
    pub routes: Duration,
    pub lifecycle: Duration,
    pub addresses: Duration,
}

pub struct Reconciler {
    settings: Settings,
    periods: Periods,
    memory: Memory,
    executor: Executor,
    metrics: Metrics,
    /// When the Nodes that are not ready are next taken stock of, if there are any.
    next_stocktaking: Option<Instant>,
    next_retry: Option<Instant>,
    sent: Instant,
    /// The ledger as the caller last heard of it, and whether a plan was made since.
    reported_ledger: Ledger,
    has_planned: bool,
}

impl Reconciler {
    pub fn new(settings: Settings, periods: Periods, arm: arm::Client, metrics: Metrics) -> Self {
        Self {
            executor: Executor::new(arm, settings.config.clone()),
            settings,
            periods,
            memory: Memory::default(),
            metrics,
            next_stocktaking: None,
            next_retry: None,
            sent: now(),
            reported_ledger: Ledger::new(),
            has_planned: false,
        }
    }

    pub fn with_policy(mut self, policy: Policy) -> Self {
        self.memory.policy = policy;
        self
    }

    /// Takes up the ledger of an earlier process. Call this before the first plan.
    pub fn restore(&mut self, ledger: Ledger) {
        self.memory.restore(&ledger, now());
        self.reported_ledger = ledger;
    }

    /// What the plans since the last call have changed in the ledger. Save it before [`Reconciler::send`].
    pub fn ledger_changes(&mut self) -> Vec<(String, Option<String>)> {
        if !std::mem::take(&mut self.has_planned) {
            return Vec::new();
        }
        let ledger = self.memory.ledger(self.settings.routes.as_deref().unwrap_or_default());
        let before = std::mem::replace(&mut self.reported_ledger, ledger);
        let gone = before.keys().filter(|key| !self.reported_ledger.contains_key(*key));
        let set =
            self.reported_ledger.iter().filter(|(key, value)| before.get(*key) != Some(value));
        let set = set.map(|(key, value)| (key.clone(), Some(value.clone())));
        gone.map(|key| (key.clone(), None)).chain(set).collect()
    }

    /// The plan has its write only if that may go now.
    pub fn plan(&mut self, cluster: &Cluster, time: Timestamp) -> Plan {
        let now = Now { instant: now(), time };
        if self.settings.lifecycle {
            self.take_stock(cluster, now.instant);
        }
        let mut plan =
            nodes_plan::plan(&self.settings, cluster, self.executor.observed(), &self.memory, now);
        self.memory.learn(cluster, &plan);
        self.has_planned = true;
        self.metrics.braked("routes", plan.held_routes());
        self.metrics.braked("nodes", plan.held_nodes);
        self.next_retry = self.memory.admission.next_retry(now.instant);
        let may_go = !self.executor.follow(&plan.reads, plan.write.as_slice()).is_empty();
        for scope in &plan.reads.scopes {
            match scope {
                Scope::RouteTable(_) => self.executor.read_every(scope, self.periods.routes),
                Scope::Interfaces(_)
                | Scope::InstanceInterfaces(_)
                | Scope::PublicIps(_)
                | Scope::InstancePublicIps(_) => {
                    self.executor.read_every(scope, self.periods.addresses);
                }
                _ => {}
            }
        }
        if let Some(why) =
            plan.write.take_if(|_| !may_go).and_then(|it| self.executor.obstacle(&it))
        {
            plan.hold_back(cluster, &why.message);
        }
        plan
    }

    pub fn send(&mut self, write: &Write) {
        self.sent = now();
        self.executor.send(write);
    }

    pub fn is_writing(&self) -> bool {
        self.executor.is_writing()
    }

    /// Returns when there is reason to plan again. It is safe to cancel.
    pub async fn changed(&mut self) {
        let wake = self.next_stocktaking.into_iter().chain(self.next_retry).min();
        tokio::select! {
            biased;
            results = self.executor.changed() => results.iter().for_each(|it| self.learn(it)),
            () = apply::sleep_until(wake) => {}
        }
    }

    fn take_stock(&mut self, cluster: &Cluster, now: Instant) {
        let suspects = &mut self.memory.suspects;
        if self.next_stocktaking.is_none_or(|due| due <= now) {
            let unready = cluster.hosts.values().filter(|host| host.health != Health::Ready);
            *suspects = unready.map(|host| host.uid.clone()).collect();
            self.next_stocktaking = (!suspects.is_empty()).then(|| now + self.periods.lifecycle);
        }
    }

    fn learn(&mut self, WriteResult { resource, effect, result, .. }: &WriteResult) {
        if result.as_ref().err().is_none_or(apply::is_refusal) {
            self.memory.taggings.tried(resource, effect, now());
        }
        let request =
            if effect.nodes.is_empty() { "routes_delete_route" } else { "routes_create_route" };
        let Err(error) = result else {
            self.metrics.finished(request, now() - self.sent);
            return self.memory.admission.accepted(&effect.nodes);
        };
        self.metrics.failed(request);
        self.memory.admission.failed(&effect.nodes);
        if apply::is_refusal(error) {
            self.memory.admission.refused(&effect.nodes, error.to_string(), now());
        }
    }
}
