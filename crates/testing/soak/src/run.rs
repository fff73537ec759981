//! Playing a history: its steps, then calm, a restart, and the deletion of everything.

use std::ops::AddAssign;
use std::time::Duration;

use serde_json::json;
use sim::CallKind;
use tokio::runtime::Builder;
use tokio::task::{JoinSet, LocalSet};
use tokio::time::sleep;

use crate::actors::{self, Process, Resize};
use crate::ask::Ask;
use crate::history::{History, SERVICES, Step, VOLUMES};
use crate::ledgers::Mishap;
use crate::world::{State, World};
use crate::{Promise, Violation, meddling};

/// Longer than every backoff, and than the wait for a machine without a Node.
const PATIENCE: Duration = Duration::from_secs(30 * 60);
/// The pause between tries that doubles from 10 s allows this many in a drift period.
const TAG_RETRIES: usize = 3;
const GLANCE: Duration = Duration::from_secs(5);

#[derive(Debug, Default, PartialEq)]
pub struct Outcome {
    pub violations: Vec<Violation>,
    pub counts: Counts,
    /// Empty unless it was asked for.
    pub trace: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    pub simulated: Duration,
    pub requests: u64,
    /// Each was followed by a check.
    pub writes: u64,
    pub faults: u64,
    pub stale_reads: u64,
    pub meddlings: u64,
    pub kills: u64,
    /// The writes that set pool members Down.
    pub drains: u64,
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.simulated += other.simulated;
        self.requests += other.requests;
        self.writes += other.writes;
        self.faults += other.faults;
        self.stale_reads += other.stale_reads;
        self.meddlings += other.meddlings;
        self.kills += other.kills;
        self.drains += other.drains;
    }
}

impl History {
    pub fn run(&self) -> Outcome {
        self.play(false)
    }

    /// The same, with a line for every step, request, write and report.
    pub fn trace(&self) -> Outcome {
        self.play(true)
    }

    fn play(&self, is_traced: bool) -> Outcome {
        // The client's jitter draws on the thread's generator.
        fastrand::seed(self.seed);
        let runtime = Builder::new_current_thread().enable_time().start_paused(true).build();
        LocalSet::new().block_on(&runtime.unwrap(), async {
            let world = World::new(self, is_traced);
            world.state().checker.note(|| format!("{:?}", self.setting));
            let mut tasks = JoinSet::new();
            tasks.spawn_local(actors::kubelets(world.clone()));
            for process in Process::ALL {
                tasks.spawn_local(process.supervise(world.clone()));
            }
            tokio::select! {
                biased;
                Some(Err(panic)) = tasks.join_next() => {
                    world.state().checker.broken(Promise::NoPanic, panic.to_string());
                }
                _ = self.stages(&world) => {}
            }
            let State { checker, counts, .. } = &mut *world.state();
            Outcome {
                counts: Counts {
                    simulated: checker.elapsed(),
                    drains: checker.drain_count,
                    ..*counts
                },
                violations: std::mem::take(&mut checker.violations),
                trace: checker.trace.take().unwrap_or_default(),
            }
        })
    }

    /// Ends at the first violation.
    async fn stages(&self, world: &World) -> Option<()> {
        for (step, time) in &self.steps {
            take(world, step).await;
            pause(world, *time).await?;
        }

        world.sim.clear_faults();
        world.state().wires.calm();
        world.state().checker.note(|| "the faults stop".into());
        // Others' edits show only at the next routine read.
        if world.state().counts.meddlings > 0 {
            pause(world, reconcile::Policy::default().drift_period).await?;
        }
        settle(world, Promise::Converges, |it| {
            it.checker.unserved().or(it.checker.still_drained())
        })
        .await?;

        // A tag that does not stick may be tried again, less and less often.
        let retries = if self.setting.has_tag_policy { TAG_RETRIES } else { 0 };
        let drift_period = reconcile::Policy::default().drift_period;
        stay_quiet(world, "a settled process", drift_period + GLANCE, retries).await?;
        for process in Process::ALL {
            world.state().wires.kill(process, 0, Duration::ZERO);
        }
        stay_quiet(world, "a new process", 2 * GLANCE, 0).await?;

        for step in (0..SERVICES).map(Step::Delete).chain((0..VOLUMES).map(Step::DeleteVolume)) {
            take(world, &step).await;
        }
        settle(world, Promise::LeaksNothing, |it| it.checker.leftover(&it.leases.stored)).await
    }
}

async fn pause(world: &World, time: Duration) -> Option<()> {
    sleep(time).await;
    world.state().checker.violations.is_empty().then_some(())
}

/// For this long nothing may be written to a Service, and no resource more often than `retries`.
async fn stay_quiet(world: &World, who: &str, time: Duration, retries: usize) -> Option<()> {
    world.sim.clear_calls();
    let version = world.state().services.version();
    pause(world, time).await?;
    let mut writes = world.sim.calls();
    // Exporting a template is a POST that changes nothing.
    writes.retain(|call| call.kind == CallKind::Write && !call.path.ends_with("/exportTemplate"));
    // One try at a tag may take several requests.
    writes.retain(|call| retries == 0 || call.status < 400);
    let write = writes
        .iter()
        .find(|call| writes.iter().filter(|it| it.path == call.path).count() > retries);
    let write = write.map(|call| {
        let resource = call.path.splitn(8, '/').last().unwrap_or_default();
        format!("{who} sent {} {resource}", call.method)
    });
    let state = &mut *world.state();
    let patch = (state.services.version() != version).then(|| format!("{who} patched a Service"));
    let Some(what) = write.or(patch) else { return Some(()) };
    state.checker.broken(Promise::QuietWhenSettled, what);
    None
}

/// Waits until, twice in a row, nobody has anything left to do and `fault` finds nothing.
async fn settle(
    world: &World,
    promise: Promise,
    fault: fn(&State) -> Option<String>,
) -> Option<()> {
    let (started, mut was_quiet) = (tokio::time::Instant::now(), false);
    loop {
        pause(world, GLANCE).await?;
        // A write that waits out its backoff shows in no plan.
        let table = world.sim.get(&sim::cluster::network_id("routeTables/routes")).unwrap();
        let is_idle =
            world.sim.is_idle() && table["properties"]["provisioningState"] == "Succeeded";
        let state = &mut *world.state();
        let unfinished = state.unfinished.iter().next().map(|(who, what)| format!("{who}: {what}"));
        let unsettled = unfinished
            .or_else(|| (!is_idle || state.is_expecting()).then(|| "something is under way".into()))
            .or_else(|| state.checker.untended(&state.nodes))
            .or_else(|| state.checker.scaling_leftover());
        match unsettled
            .map(|what| (Promise::Converges, what))
            .or_else(|| Some((promise, fault(state)?)))
        {
            None if was_quiet => return Some(()),
            None => was_quiet = true,
            Some((promise, what)) if started.elapsed() > PATIENCE => {
                state.checker.broken(promise, what)
            }
            Some(_) => was_quiet = false,
        }
    }
}

async fn take(world: &World, step: &Step) {
    world.state().checker.note(|| format!("STEP {step:?}"));
    match step {
        Step::Fault(fault) => {
            world.sim.inject(fault.clone());
            world.state().counts.faults += 1;
        }
        Step::Meddle(meddling, choice) => meddling.act(world, *choice).await,
        Step::LegacyRule { service, to_anywhere } => {
            let service = world.state().services.current.get(&name(*service)).cloned();
            service.and_then(|it| meddling::add_legacy_rule(world, &it, *to_anywhere));
        }
        _ => world.state().take(step),
    }
    world.ring();
}

impl State {
    fn is_expecting(&self) -> bool {
        let latest = self.watch_is_stale_until.max(self.kubelets_are_silent_until);
        !self.resizes.is_empty()
            || self.wires.has_unanswered()
            || self.leases.is_troubled()
            || latest > tokio::time::Instant::now()
    }

    fn take(&mut self, step: &Step) {
        let node_at = |position: usize| {
            let nodes = &self.nodes.current;
            nodes.keys().nth(position.checked_rem(nodes.len())?).cloned()
        };
        match *step {
            Step::Apply(number, ask) => self.apply(number, ask),
            Step::Spoil(number) => {
                let service = self.services.current.get(&name(number));
                let service = service.filter(|it| it["spec"]["type"] == "LoadBalancer");
                if let Some(ask) = service.and_then(|it| self.checker.latest_ask(it)) {
                    self.apply(number, Ask { is_bad: true, ..ask });
                }
            }
            Step::Delete(number) | Step::MakeClusterIp(number) | Step::ForceDelete(number) => {
                self.services.edit(&name(number), |service| {
                    self.checker.may_remove_service(service);
                    if matches!(step, Step::MakeClusterIp(_)) {
                        service["spec"]["type"] = "ClusterIP".into();
                        service["status"]["loadBalancer"] = json!({});
                        return;
                    }
                    service["metadata"]["deletionTimestamp"] = "2030-01-01T00:00:00Z".into();
                    if matches!(step, Step::ForceDelete(_)) {
                        service["metadata"]["finalizers"] = json!([]);
                    }
                });
            }
            Step::DropNode(position) => {
                if let Some(node) = node_at(position) {
                    self.checker.may_leave(&node);
                    self.nodes.remove(&node);
                }
            }
            Step::DropNodes(spared, time) => {
                let spared = spared.and_then(node_at);
                let mut dropped: Vec<_> = self.nodes.current.keys().cloned().collect();
                dropped.retain(|node| Some(node) != spared.as_ref());
                self.checker.nodes_vanish(&self.nodes, &dropped);
                dropped.iter().for_each(|node| self.nodes.remove(node));
                self.kubelets_are_silent_until = tokio::time::Instant::now() + time;
            }
            Step::Leave(position, time) => {
                node_at(position).into_iter().for_each(|it| self.mark_leaving(&it, time))
            }
            Step::MoveEndpoint(service, position) => self.checker.move_endpoint(service, position),
            Step::MigratePools => {
                self.migrates_pools = true;
                self.wires.kill(Process::Controller, 0, Duration::ZERO);
            }
            Step::Ledger(mishap) => {
                self.checker.may_have_forgotten_drains |=
                    matches!(mishap, Mishap::Lost | Mishap::Stale(_));
                self.leases.next_mishap = Some(mishap);
                self.wires.kill(Process::Controller, 0, Duration::ZERO);
            }
            Step::Grow => self.resizes.push(Resize::Grow),
            Step::Shrink(position) => self.resizes.push(Resize::Shrink(position)),
            Step::Attach(volume, position) => {
                self.volumes[volume].wanted_on = node_at(position);
                self.volumes[volume].wanted_gib.get_or_insert(1);
            }
            Step::Detach(volume) => self.volumes[volume].wanted_on = None,
            Step::Expand(volume) => *self.volumes[volume].wanted_gib.get_or_insert(1) *= 2,
            Step::DeleteVolume(volume) => {
                (self.volumes[volume].wanted_gib, self.volumes[volume].wanted_on) = (None, None);
            }
            Step::Noise(noise) => self.wires.add(noise),
            Step::StaleWatch(time) => {
                self.watch_is_stale_until =
                    self.watch_is_stale_until.max(tokio::time::Instant::now() + time)
            }
            Step::Kill { process, after_requests, down } => {
                self.wires.kill(process, after_requests, down);
            }
            Step::Fault(_) | Step::Meddle(..) | Step::LegacyRule { .. } => {}
        }
    }

    fn apply(&mut self, number: u16, ask: Ask) {
        let name = name(number);
        let new = || json!({"metadata": {"name": name, "namespace": "default"}});
        let mut service = self.services.current.get(&name).cloned().unwrap_or_else(new);
        service["metadata"]["annotations"] = ask.annotations();
        service["spec"] = ask.spec(number);
        self.services.store(service);
        self.checker.asked(&self.services.current[&name], number, ask);
    }
}

fn name(service: u16) -> String {
    format!("s{service}")
}
