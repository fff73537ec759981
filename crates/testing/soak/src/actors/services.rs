//! The Service controller's reconciler, between the watches and the three patches that it asks for.

use std::collections::BTreeMap;
use std::sync::Arc;

use azure::Resource;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::serde::Deserialize;
use reconcile::ServiceId;
use serde_json::{Value, json};
use services_control::Reconciler;
use services_plan::{Condition, FINALIZER, Node, Outcome, Plan, Report, Service, Settings};
use tokio::time::Instant;

use super::{MOST_PLANS, Process};
use crate::Promise;
use crate::api::Cursor;
use crate::check::Status;
use crate::json::{address, items, merge, text};
use crate::line::Sabotage;
use crate::world::{State, World};

struct Loop {
    reconciler: Reconciler,
    config: Arc<azure::Config>,
    /// It stands in for upstream, which knows nothing of Lazuli's conditions.
    is_upstream: bool,
    cursors: (Cursor, Cursor),
    services: BTreeMap<ServiceId, Arc<Value>>,
    node_names: BTreeMap<String, String>,
    outcomes: BTreeMap<ServiceId, Outcome>,
    /// When each orphan was first reported.
    orphans: BTreeMap<azure::ResourceId, Instant>,
}

pub async fn run(world: &World, arm: arm::Client) {
    let settings = Settings {
        config: world.controller_config(),
        cluster_name: "kubernetes".into(),
        migrate_legacy_rules: false,
    };
    let mut records = world.state().leases.load().services;
    if world.state().wires.sabotage == Some(Sabotage::ForgetTheLedger) {
        records.clear();
    }
    let is_upstream = world.state().leases.is_upstream_leading();
    let mut it = Loop {
        config: settings.config.clone(),
        reconciler: Reconciler::new(settings, arm, super::policy(world), &records),
        is_upstream,
        cursors: (None, None),
        services: BTreeMap::new(),
        node_names: BTreeMap::new(),
        outcomes: BTreeMap::new(),
        orphans: BTreeMap::new(),
    };
    if world.state().leases.interlude().is_some() {
        it.reconciler.set_lacks_ledger(true);
        world.state().checker.lacks_ledger();
    }
    it.reconciler.set_ready_endpoints(BTreeMap::new());
    let mut news = world.news();
    let mut is_outdated = true;
    for _ in 0..MOST_PLANS {
        news.mark_unchanged();
        if it.catch_up(world) | is_outdated {
            let round = it.reconciler.plan();
            world.state().store_ledger(|it| &mut it.services, it.reconciler.ledger_changes());
            it.reconciler.send(&round.ready);
            if it.report(&mut world.state(), &round.plan) {
                world.ring();
            }
        }
        is_outdated = tokio::select! {
            biased;
            () = world.watch(&mut news) => false,
            _ = it.reconciler.changed() => true,
        };
    }
    unreachable!("the Service controller spins: {:?}", it.outcomes);
}

impl Loop {
    /// Returns whether the watches had news.
    fn catch_up(&mut self, world: &World) -> bool {
        let state = world.state();
        // A new process lists afresh, whatever an old watch has missed.
        if self.cursors.0.is_some() && state.watch_is_stale_until > Instant::now() {
            return false;
        }
        let services = state.services.watch(&mut self.cursors.0);
        let mut is_news = !services.is_empty();
        for (uid, object) in services {
            let id = ServiceId::from_uid(&uid);
            let parse = |it: &Value| {
                let mut service = core::Service::deserialize(it).unwrap();
                if let Some(status) = service.status.as_mut().filter(|_| self.is_upstream) {
                    status.conditions = None;
                }
                let mut keys = service.metadata.annotations.iter().flat_map(|it| it.keys());
                if state.wires.sabotage == Some(Sabotage::RemoveRefusedServices)
                    && keys.any(|it| it.contains("idle-timeout"))
                {
                    service.metadata.deletion_timestamp =
                        service.metadata.creation_timestamp.clone();
                }
                Service::parse(&service, &world.config)
            };
            match object.as_deref().and_then(parse).zip(object) {
                Some((service, object)) => {
                    self.reconciler.set_service(service);
                    self.services.insert(id, object);
                }
                None => {
                    self.reconciler.remove_service(&id);
                    self.services.remove(&id);
                }
            }
        }
        for (uid, object) in state.nodes.watch(&mut self.cursors.1) {
            if let Some(object) = object {
                let node = Node::parse(&Deserialize::deserialize(&*object).unwrap(), &self.config);
                is_news |= self.reconciler.cluster().nodes.get(&node.name) != Some(&node);
                self.node_names.insert(uid, node.name.clone());
                self.reconciler.set_node(node);
            } else if let Some(name) = self.node_names.remove(&uid) {
                self.reconciler.remove_node(&name);
                is_news = true;
            }
        }
        for (number, node) in state.checker.endpoints() {
            let key = format!("default/s{number}");
            if self.reconciler.cluster().endpoints.get(&key).and_then(|it| it.first()) != Some(node)
            {
                self.reconciler.set_ready_endpoints([(key.clone(), [node.clone()].into())].into());
                self.reconciler.set_endpoints(key, Some([node.clone()].into()));
                is_news = true;
            }
        }
        is_news
    }

    /// Returns whether a Service was patched.
    fn report(&mut self, state: &mut State, plan: &Plan) -> bool {
        let mut unfinished =
            plan.writes.first().map(|write| format!("a write to {}", write.target));
        unfinished = unfinished.or(self.reconciler.is_writing().then(|| "a write".into()));
        // The controller reads a resource that others are writing at growing intervals.
        let mut known = self.reconciler.observed().listings.values().flat_map(|it| it.values());
        let awaits_a_read = known.any(|it| {
            use Resource::{LoadBalancer, PrivateLink, PublicIp, SecurityGroup};
            matches!(it, LoadBalancer(_) | SecurityGroup(_) | PublicIp(_) | PrivateLink(_))
                && it.state().is_busy()
        });
        let listings = &self.reconciler.observed().listings;
        let is_unread =
            |it: &azure::Scope| *it != azure::Scope::Zones && !listings.contains_key(it);
        let awaits_a_read = awaits_a_read || plan.reads.scopes.iter().any(is_unread);
        unfinished = unfinished.or(awaits_a_read.then(|| "a read".into()));
        // A refused Service tells of its bad edit, and not that Azure has refused its way back.
        unfinished = unfinished.or(self.reconciler.has_retry_due().then(|| "a retry".into()));
        state.set_unfinished("the brake", (plan.held_members() > 0).then(|| "it holds".into()));
        self.orphans.retain(|id, _| plan.orphans.iter().any(|it| it.id == *id));
        for orphan in &plan.orphans {
            let since = self.orphans.entry(orphan.id.clone()).or_insert_with(Instant::now);
            // One that may stay may also go, with the first plan after its grace period.
            let policy = self.reconciler.policy();
            let may_yet_go = since.elapsed() <= policy.orphan_grace.unwrap() + policy.drift_period;
            if state.checker.reported_orphan(orphan.id.name()) || may_yet_go {
                unfinished = Some(format!("the orphan {orphan}"));
            }
        }
        for why in &plan.withheld {
            state.checker.broken(Promise::NothingWithheld, why.message.clone());
        }
        let mut has_patched = false;
        for (id, seen) in &self.services {
            let (report, name) = (&plan.services[id], text(&seen["metadata"]["name"]));
            let outcome = &report.outcome;
            if state.wires.sabotage == Some(Sabotage::ReportAfterRestart)
                && !self.outcomes.contains_key(id)
            {
                state.services.edit(name, |_| {});
                has_patched = true;
            }
            if self.outcomes.get(id) != Some(outcome) {
                self.outcomes.insert(id.clone(), outcome.clone());
                state.checker.note(|| format!("{name} ({}) is {outcome:?}", &id.as_str()[..9]));
            }
            let cannot_move = matches!(outcome, Outcome::Refused(why) if why.message.contains("its address cannot move"));
            let is_justified = state.checker.refused(seen, cannot_move);
            match outcome {
                Outcome::Waiting(why) => unfinished = Some(format!("{name}: {why}")),
                Outcome::Refused(why) if !is_justified && !why.message.contains("idle-timeout") => {
                    unfinished = Some(format!("{name}: {why}"));
                }
                _ => {}
            }
            if !state.services.is_current(seen) {
                continue;
            }
            let patch = self.patch(
                &self.reconciler.cluster().services[id],
                report,
                seen,
                state.wires.sabotage,
            );
            if patch.is_some() && !state.may_send(Process::Controller) {
                continue;
            }
            // A move is held to the present settings, though the old address is yet to be cleared away.
            let is_ready = report.follows_move() || matches!(outcome, Outcome::Ready(_));
            if let Some(addresses) = report.addresses() {
                let is_upstream = self.is_upstream;
                state.checker.reported(
                    seen,
                    &Status { addresses, is_ready, is_new: patch.is_some(), is_upstream },
                );
            } else if *outcome == Outcome::Released {
                state.checker.released(seen);
            } else if state.wires.sabotage == Some(Sabotage::ReportEarly)
                && matches!(outcome, Outcome::Waiting(_))
            {
                let addresses = &state.checker.addresses_with_empty_pool(seen);
                if !addresses.is_empty() {
                    state.checker.reported(
                        seen,
                        &Status { addresses, is_ready: true, is_new: true, is_upstream: false },
                    );
                }
            }
            if let Some(patch) = patch {
                state.services.edit(name, |service| merge(service, &patch));
                has_patched = true;
            }
        }
        state.set_unfinished("the Service controller", unfinished);
        has_patched
    }

    /// What the controller would change in the Service, as a merge patch.
    fn patch(
        &self,
        service: &Service,
        report: &Report,
        seen: &Value,
        sabotage: Option<Sabotage>,
    ) -> Option<Value> {
        let mut patch = Value::Null;
        match report.outcome {
            Outcome::NeedsFinalizer => patch["metadata"]["finalizers"] = json!([FINALIZER]),
            Outcome::Released if service.has_finalizer => {
                patch["metadata"]["finalizers"] = json!([])
            }
            _ => {}
        }
        let shown =
            items(&seen["status"]["loadBalancer"]["ingress"]).filter_map(|it| address(&it["ip"]));
        if let Some(addresses) = report.addresses().filter(|it| !shown.eq(it.iter().copied())) {
            patch["status"]["loadBalancer"]["ingress"] =
                addresses.iter().map(|it| json!({"ip": it})).collect();
        }
        let mut conditions = report.conditions(service, false);
        if sabotage == Some(Sabotage::ForgetAppliedSettings) {
            conditions.retain(|it| it.kind != Condition::APPLIED);
        }
        if !self.is_upstream && conditions != service.conditions {
            patch["status"]["conditions"] = conditions.iter().map(condition).collect();
        }
        (!patch.is_null()).then_some(patch)
    }
}

fn condition(it: &Condition) -> Value {
    json!({
        "type": it.kind, "status": if it.is_true { "True" } else { "False" }, "reason": it.reason,
        "message": it.message, "lastTransitionTime": "2030-01-01T00:00:00Z",
    })
}
