//! Tells Kubernetes what a plan found: finalizers, addresses and Events.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use apply::now;
use k8s_openapi::api::core::v1::ObjectReference;
use reconcile::{Notice, Problem, ServiceId, backoff};
use runtime::Metrics;
use runtime::events::Events;
use services_plan::{Cluster, Condition, Outcome, Plan, Report, Service};
use services_trace::Unreachable;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::patches::Change;
use crate::reachability::Reachability;

const PATCHES_AT_ONCE: usize = 16;
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
/// The API server drops an Event after an hour, so a lasting problem is told again before then.
const REPEAT_AFTER: Duration = Duration::from_secs(30 * 60);
/// A shorter wait is not worth a write to the Service.
const OVERDUE_AFTER: Duration = Duration::from_secs(20);

const ENSURE: &str = "services_ensure_loadbalancer";
const DELETE: &str = "services_ensure_loadbalancer_deleted";

pub struct Reporter {
    client: kube::Client,
    events: Events,
    metrics: Metrics,
    records: BTreeMap<ServiceId, Record>,
    node_warnings: BTreeMap<(String, Notice), Instant>,
    patches: JoinSet<(ServiceId, kube::Result<()>)>,
    turns: Arc<Semaphore>,
}

struct Record {
    reference: ObjectReference,
    progress: Progress,
    warned: BTreeMap<Notice, Instant>,
    /// Azure's code for its latest refusal.
    refusal_code: Option<String>,
    /// When it was first seen without an address, until it has one.
    without_address: Option<Instant>,
    /// When its present wait is overdue.
    overdue: Option<Instant>,
    /// The resources that are being repaired, and those whose drift has been reported.
    repairing: BTreeSet<String>,
    drift: BTreeSet<String>,
    /// Its owner has been told that it cannot be reached.
    is_unreachable: bool,
    patch: Patching,
    failures: u32,
}

#[derive(Clone, Copy)]
enum Progress {
    /// Found at the start. If it turns out to be settled, nothing is said.
    Unknown,
    Edited(Instant),
    Announced(Instant),
    Done(Instant),
}

enum Patching {
    Idle,
    Sending {
        version: Option<String>,
    },
    /// The watch has yet to show it.
    Sent {
        version: Option<String>,
    },
    RetryAt(Instant),
}

impl Reporter {
    pub fn new(client: kube::Client, events: Events, metrics: Metrics) -> Self {
        let turns = Arc::new(Semaphore::new(PATCHES_AT_ONCE));
        Self {
            client,
            events,
            metrics,
            records: BTreeMap::new(),
            node_warnings: BTreeMap::new(),
            patches: JoinSet::new(),
            turns,
        }
    }

    /// Notes a Service's latest version. `is_edited` if it asks for something new.
    pub fn track(&mut self, service: &Service, reference: ObjectReference, is_edited: bool) {
        let is_served =
            service.has_finalizer && !service.reported.is_empty() && !service.is_leaving;
        let record = self.records.entry(service.id.clone()).or_insert_with(|| Record {
            reference: ObjectReference::default(),
            progress: if is_served { Progress::Unknown } else { Progress::Edited(now()) },
            warned: BTreeMap::new(),
            refusal_code: None,
            without_address: None,
            overdue: None,
            repairing: BTreeSet::new(),
            drift: BTreeSet::new(),
            is_unreachable: false,
            patch: Patching::Idle,
            failures: 0,
        });
        record.reference = reference;
        if service.reported.is_empty() {
            record.without_address.get_or_insert_with(now);
        } else if let Some(since) = record.without_address.take().filter(|_| !service.is_leaving) {
            self.metrics.got_address(now() - since);
        }
        if is_edited {
            record.progress = Progress::Edited(now());
            // What blocked the Service still does until the edit is applied, and that is no news.
            record.warned.retain(|notice, _| Unreachable::REASONS.contains(&notice.reason));
        }
    }

    pub fn forget(&mut self, id: &ServiceId) {
        self.records.remove(id);
    }

    pub fn report(
        &mut self,
        cluster: &Cluster,
        plan: &Plan,
        reachability: &Reachability,
        node_reference: impl Fn(&str) -> Option<ObjectReference>,
    ) {
        for (id, report) in &plan.services {
            let (Some(service), Some(record)) =
                (cluster.services.get(id), self.records.get_mut(id))
            else {
                continue;
            };
            let is_waiting = matches!(report.outcome, Outcome::Waiting(_));
            record.overdue = is_waiting.then(|| record.overdue.unwrap_or(now() + OVERDUE_AFTER));
            let is_overdue = record.overdue.is_some_and(|at| at <= now());
            let unreachable = reachability.condition(service);
            let change = Change::wanted(service, report, is_overdue, unreachable);
            let is_unwritten = change.as_ref().is_some_and(Change::is_essential);
            record.tell(&self.events, &self.metrics, service, report, is_unwritten);
            record.tell_of_drift(&self.events, &self.metrics, report);
            record.tell_of_reachability(&self.events, service, unreachable);
            if let Some(change) = change.filter(|_| record.may_patch()) {
                record.patch =
                    Patching::Sending { version: record.reference.resource_version.clone() };
                let (client, turns, id, reference) =
                    (self.client.clone(), self.turns.clone(), id.clone(), record.reference.clone());
                self.patches.spawn(async move {
                    let _turn = turns.acquire().await;
                    (id, change.apply(client, &reference).await)
                });
            }
        }
        self.node_warnings.retain(|_, told| now() - *told < REPEAT_AFTER);
        for key @ (node, notice) in &plan.node_notices {
            if !self.node_warnings.contains_key(key)
                && let Some(reference) = node_reference(node)
            {
                self.events.warning(&reference, notice.reason, &notice.message);
                self.node_warnings.insert(key.clone(), now());
            }
        }
    }

    /// Tells those of the Services that have been settled `since` that their pool's members have changed.
    pub fn hosts_changed(&self, services: BTreeSet<&ServiceId>, since: Instant) {
        let records = services.into_iter().filter_map(|id| self.records.get(id));
        for record in records.filter(|it| matches!(it.progress, Progress::Done(at) if at <= since))
        {
            self.events.normal(
                &record.reference,
                "UpdatedLoadBalancer",
                "Updated load balancer with new hosts",
            );
        }
    }

    /// Returns when it is time to report again. It is safe to cancel.
    pub async fn changed(&mut self) {
        let retries = self.records.values().filter_map(|record| match record.patch {
            Patching::RetryAt(time) => Some(time),
            _ => record.overdue,
        });
        let now = now();
        let retry = retries.filter(|time| *time > now).min();
        tokio::select! {
            Some(first) = self.patches.join_next() => {
                let others = std::iter::from_fn(|| self.patches.try_join_next());
                for (id, result) in [first].into_iter().chain(others).flatten() {
                    self.records.entry(id).and_modify(|record| record.patched(&self.events, result));
                }
            }
            () = apply::sleep_until(retry) => {}
        }
    }
}

impl Record {
    fn may_patch(&self) -> bool {
        match &self.patch {
            Patching::Idle => true,
            Patching::Sending { .. } => false,
            Patching::Sent { version } => *version != self.reference.resource_version,
            Patching::RetryAt(time) => *time <= now(),
        }
    }

    fn patched(&mut self, events: &Events, result: kube::Result<()>) {
        let Patching::Sending { version } = std::mem::replace(&mut self.patch, Patching::Idle)
        else {
            return;
        };
        // In both cases the watch is about to bring news.
        let is_outdated = |error: &kube::Error| matches!(error, kube::Error::Api(status) if matches!(status.code, 404 | 409));
        self.patch = match result {
            Err(error) if !is_outdated(&error) => {
                self.failures += 1;
                let message = format!("cannot update the Service: {error}");
                self.warn(events, Notice { reason: "SyncLoadBalancerFailed", message });
                Patching::RetryAt(now() + backoff(FIRST_RETRY, self.failures, LONGEST_RETRY))
            }
            _ => {
                self.failures = 0;
                Patching::Sent { version }
            }
        };
    }

    fn tell(
        &mut self,
        events: &Events,
        metrics: &Metrics,
        service: &Service,
        report: &Report,
        is_unwritten: bool,
    ) {
        let (request, starting, failed) = match service.is_leaving {
            true => (
                DELETE,
                ("DeletingLoadBalancer", "Deleting load balancer"),
                "DeleteLoadBalancerFailed",
            ),
            false => (
                ENSURE,
                ("EnsuringLoadBalancer", "Ensuring load balancer"),
                "SyncLoadBalancerFailed",
            ),
        };
        if let Progress::Edited(since) = self.progress {
            events.normal(&self.reference, starting.0, starting.1);
            self.progress = Progress::Announced(since);
        }
        self.warned.retain(|_, told| now() - *told < REPEAT_AFTER);
        for notice in &report.notices {
            self.warn(events, notice.clone());
        }
        let finished = match &report.outcome {
            Outcome::Refused(Problem { code, message, .. }) => {
                // Azure's messages carry times and request IDs, which make no error a new one.
                let is_told = self.warned.keys().any(|it| it.reason == failed);
                let is_repeat = is_told && code.is_some() && *code == self.refusal_code;
                self.refusal_code.clone_from(code);
                if !is_repeat
                    && self.warn(events, Notice { reason: failed, message: message.clone() })
                {
                    metrics.failed(request);
                }
                if !matches!(self.progress, Progress::Announced(_)) {
                    self.progress = Progress::Announced(now());
                }
                return;
            }
            Outcome::Ready(_) if !is_unwritten => ("EnsuredLoadBalancer", "Ensured load balancer"),
            Outcome::Released => ("DeletedLoadBalancer", "Deleted load balancer"),
            _ => return,
        };
        if let Progress::Announced(since) = self.progress {
            tracing::info!(service = %service.key, "{}", finished.1);
            events.normal(&self.reference, finished.0, finished.1);
            metrics.finished(request, now() - since);
            self.warned.retain(|notice, _| notice.reason != failed);
        }
        if !matches!(self.progress, Progress::Done(_)) {
            self.progress = Progress::Done(now());
        }
    }

    fn tell_of_drift(&mut self, events: &Events, metrics: &Metrics, report: &Report) {
        if !matches!(report.outcome, Outcome::Ready(_)) {
            return self.repairing.extend(report.drift.iter().cloned());
        }
        let repaired = std::mem::take(&mut self.repairing);
        if let Some(notice) = report.standing_drift() {
            self.warn(events, notice);
            if !report.drift.is_subset(&self.drift) {
                metrics.drift("reported");
            }
        } else if !repaired.is_empty() {
            let resources = Vec::from_iter(repaired).join(", ");
            let message = format!("put back what was changed outside Kubernetes: {resources}");
            events.warning(&self.reference, "DriftRepaired", &message);
            metrics.drift("repaired");
        }
        if self.drift != report.drift {
            let is_over = report.drift.is_empty();
            self.warned.retain(|notice, _| !(is_over && notice.reason == "DriftDetected"));
            self.drift = report.drift.clone();
        }
    }

    fn tell_of_reachability(
        &mut self,
        events: &Events,
        service: &Service,
        unreachable: Option<&Condition>,
    ) {
        if let Some(Condition { reason, message, .. }) = unreachable {
            if let Some(reason) = Unreachable::REASONS.into_iter().find(|it| it == reason) {
                self.warn(events, Notice { reason, message: message.clone() });
            }
        } else if self.is_unreachable && !service.is_leaving {
            self.warned.retain(|notice, _| !Unreachable::REASONS.contains(&notice.reason));
            events.normal(&self.reference, "Reachable", "What blocked the load balancer is gone");
        }
        self.is_unreachable = unreachable.is_some();
    }

    /// Returns whether it was news.
    fn warn(&mut self, events: &Events, notice: Notice) -> bool {
        let is_new = !self.warned.contains_key(&notice);
        if is_new {
            events.warning(&self.reference, notice.reason, &notice.message);
            self.warned.insert(notice, now());
        }
        is_new
    }
}
