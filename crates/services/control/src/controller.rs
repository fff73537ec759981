//! One loop that plans whenever Kubernetes or Azure has news.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;
use std::time::Instant;

use apply::{WriteResult, now};
use azure::ResourceId;
use reconcile::Policy;
use runtime::events::Events;
use runtime::process::watchdog::Loop;
use runtime::watch::Change;
use runtime::{Context, LeaseStore, LedgerLeases, Metrics};
use services_plan::{Node, Outcome, Plan, Settings};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::JoinSet;

use crate::intake::{self, Intake};
use crate::locker::{Locker, Turn};
use crate::namespaces::Namespaces;
use crate::orphans::Orphans;
use crate::reachability::Reachability;
use crate::reconciler::{Reconciler, Round};
use crate::reporter::Reporter;
use crate::rest::Rest;

const UPDATE: &str = "services_update_loadbalancer";

struct Controller {
    reconciler: Reconciler,
    ledger: LeaseStore,
    intake: Intake,
    reporter: Reporter,
    locker: Locker,
    namespaces: Namespaces,
    orphans: Orphans,
    events: Events,
    reachability: Reachability,
    metrics: Metrics,
    /// The latest plan, which is current unless `is_outdated`.
    plan: Plan,
    is_outdated: bool,
    host_changes: Option<HostChanges>,
}

/// The changes to pools' members since the controller was last settled.
struct HostChanges {
    first: Instant,
    latest: Instant,
    pools: BTreeSet<ResourceId>,
}

pub async fn run(context: Context, policy: Policy, nodes: UnboundedReceiver<Change<Node>>) {
    let (mut tasks, accounts) = (JoinSet::new(), &context.accounts);
    let (events, event_writer) = Events::new(accounts.services.clone(), "service-controller");
    tasks.spawn(event_writer);
    let mut sightings = intake::start_watches(&context, nodes, &mut tasks);
    let settings = Settings {
        config: context.config.clone(),
        cluster_name: context.options.cluster_name.clone(),
        migrate_legacy_rules: context.options.migrate_legacy_rules,
    };
    let mut ledger = LedgerLeases::SERVICES.store(&context.leases);
    let records = ledger.load().await;
    let mut it = Controller {
        reconciler: Reconciler::new(settings, context.arm.clone(), policy, &records),
        ledger,
        intake: Intake::new(&context.config),
        reporter: Reporter::new(accounts.services.clone(), events.clone(), context.metrics.clone()),
        locker: Locker::new(accounts.provider.clone()),
        namespaces: Namespaces::new(accounts.provider.clone()),
        orphans: Orphans::default(),
        events,
        reachability: Reachability::new(context.config.clone()),
        metrics: context.metrics.clone(),
        plan: Plan::default(),
        is_outdated: true,
        host_changes: None,
    };
    it.reconciler.set_lacks_ledger(it.ledger.is_failing());
    while !it.intake.is_synced() {
        let Some(sighting) = sightings.recv().await else { return };
        it.absorb(sighting);
    }
    context.ready.store(true, Ordering::Relaxed);
    tracing::info!(
        services = it.reconciler.cluster().services.len(),
        nodes = it.reconciler.cluster().nodes.len(),
        "serving Services"
    );

    let mut rest = Rest::default();
    let mut turns = Loop::new("the Service loop");
    loop {
        let started = now();
        while let Ok(sighting) = sightings.try_recv() {
            it.is_outdated |= it.absorb(sighting);
        }
        if std::mem::take(&mut it.is_outdated) {
            it.round().await;
        }
        it.report();
        it.ledger.save(it.reconciler.ledger_changes()).await;
        if let Some(pause) = Some(rest.after(started, now())).filter(|it| !it.is_zero()) {
            tokio::time::sleep(pause).await;
        }
        let _waiting = turns.wait().await;
        // A heartbeat is no news, and must not cost a pass over all Services.
        it.is_outdated = it.reconciler.set_lacks_ledger(it.ledger.is_failing());
        while !(it.is_outdated || it.wait(&mut sightings).await) {}
    }
}

impl Controller {
    fn absorb(&mut self, sighting: intake::Sighting) -> bool {
        self.intake.absorb(sighting, &mut self.reconciler, &mut self.reporter, &self.plan)
    }

    /// Returns whether there is anything to plan or to report.
    async fn wait(&mut self, sightings: &mut UnboundedReceiver<intake::Sighting>) -> bool {
        tokio::select! {
            Some(sighting) = sightings.recv() => {
                let is_service = matches!(sighting, intake::Sighting::Services(_));
                self.is_outdated = self.absorb(sighting);
                return self.is_outdated || is_service;
            }
            results = self.reconciler.changed() => results.iter().for_each(|it| self.note_hosts(it)),
            turn = self.locker.changed() => {
                if matches!(turn, Some(Turn::Taken { after_another: true })) {
                    self.reconciler.distrust();
                }
            }
            (name, labels) = self.namespaces.next() => self.reconciler.set_namespace(name, labels),
            () = self.reporter.changed() => return true,
            () = apply::sleep_until(self.reachability.next_check()) => return true,
            () = apply::sleep_until(self.ledger.next_retry()) => return true,
        }
        self.is_outdated = true;
        true
    }

    fn report(&mut self) {
        let Self { reconciler, plan, reachability, intake, .. } = self;
        if reachability.check_if_due(reconciler, plan, now()) {
            self.metrics.unreachable(reachability.counts());
        }
        let node_reference = |node: &str| intake.node_reference(node);
        self.reporter.report(reconciler.cluster(), plan, reachability, node_reference);
    }

    fn note_hosts(&mut self, WriteResult { resource, effect, result, .. }: &WriteResult) {
        for (name, is_down) in effect.drained.iter().filter(|_| result.is_ok()) {
            let (reason, what) =
                if *is_down { ("Drained", "no new") } else { ("Undrained", "new") };
            let message = format!("Load balancer {} sends it {what} connections", resource.name());
            self.intake.node_reference(name).inspect(|it| self.events.normal(it, reason, &message));
        }
        match result {
            _ if effect.nodes.is_empty() => {}
            Err(_) => self.metrics.failed(UPDATE),
            Ok(()) => {
                let none = HostChanges { first: now(), latest: now(), pools: BTreeSet::new() };
                let changes = self.host_changes.get_or_insert(none);
                changes.latest = now();
                changes.pools.extend(effect.joined_pools.iter().chain(&effect.left_pools).cloned());
            }
        }
    }

    async fn round(&mut self) {
        let Round { mut plan, mut ready } = self.metrics.time_plan(|| self.reconciler.plan_apart());
        let wants_writes = !(ready.is_empty() && plan.writes.is_empty());
        if self.locker.steer(!ready.is_empty() || self.reconciler.is_writing()) {
            if !ready.is_empty() {
                self.ledger.save(self.reconciler.ledger_changes()).await;
            }
            // A drain that no ledger shows would never be undone after a restart.
            ready.retain(|write| {
                !(self.ledger.is_failing() && write.effect.drained.values().any(|it| *it))
            });
            self.reconciler.send(&ready);
        } else if let Some(why) = self.locker.obstacle() {
            ready.iter().for_each(|write| plan.hold_back(write, &why.into()));
        }
        self.metrics.braked("pool_members", plan.held_members());
        self.namespaces.follow(&plan.namespaces);
        let count = |test: fn(&Outcome) -> bool| {
            plan.services.values().filter(|it| test(&it.outcome)).count()
        };
        let (ready, refused) = (
            count(|it| matches!(it, Outcome::Ready(_))),
            count(|it| matches!(it, Outcome::Refused(_))),
        );
        self.metrics.planned([
            ("ready", ready),
            ("refused", refused),
            ("waiting", plan.services.len() - ready - refused),
        ]);
        self.metrics.drifted(plan.services.values().filter(|it| !it.drift.is_empty()).count());
        self.orphans.report(&plan.orphans, self.reconciler.policy(), &self.metrics);
        let is_settled = !wants_writes && !self.reconciler.is_writing();
        if let Some(HostChanges { first, latest, pools }) =
            self.host_changes.take_if(|_| is_settled)
        {
            self.metrics.finished(UPDATE, now() - first);
            let users = pools.iter().filter_map(|pool| plan.pool_users.get(pool));
            self.reporter.hosts_changed(users.flatten().collect(), latest);
        }
        plan.writes.clear();
        self.plan = plan;
    }
}
