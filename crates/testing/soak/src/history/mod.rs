//! A history: a cluster, and the steps that users, faults and kills take on it. All chance is here.

mod variation;

use std::ops::RangeInclusive;
use std::time::Duration;

use fastrand::Rng;
use http::Method;
use sim::{Effect, Fault};

use crate::Violation;
use crate::actors::Process;
use crate::ask::Ask;
use crate::ledgers::Mishap;
use crate::line::{Noise, Sabotage};
use crate::meddling::Meddling;

pub const SERVICES: u16 = 4;
pub const VOLUMES: usize = 3;
const STEPS: RangeInclusive<usize> = 8..=28;
const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct History {
    pub seed: u64,
    /// Makes Lazuli break a promise, to show that the checker notices.
    pub sabotage: Option<Sabotage>,
    pub(crate) setting: Setting,
    /// Each step, and the time until the next.
    pub(crate) steps: Vec<(Step, Duration)>,
}

#[derive(Clone, Copy, Debug)]
pub struct Setting {
    pub pools_by_address: bool,
    pub is_dual_stack: bool,
    pub supersedes: bool,
    pub members_move_etag: bool,
    pub pages_lists: bool,
    pub has_several_balancers: bool,
    /// The autoscaler's group is an agent pool of VMs, and no scale set.
    pub has_agent_pool: bool,
    /// Others' rules leave room for few more destinations, so ours must be compact.
    pub has_crowded_group: bool,
    /// An Azure policy rewrites a tag that `azure.json` asks for.
    pub has_tag_policy: bool,
    /// Nodes are marked as leaving, and a scale-down waits for its drain.
    pub has_leaving_nodes: bool,
}

#[derive(Clone, Debug)]
pub enum Step {
    Apply(u16, Ask),
    /// Adds an invalid annotation and changes nothing else.
    Spoil(u16),
    Delete(u16),
    MakeClusterIp(u16),
    /// Someone removes the finalizer by hand.
    ForceDelete(u16),
    /// The Node at this position is deleted, though its machine runs.
    DropNode(usize),
    /// All Nodes are deleted, but for the one at this position if there is one. No kubelet registers for a time.
    DropNodes(Option<usize>, Duration),
    /// The Node at this position is leaving for a time, and then stays after all.
    Leave(usize, Duration),
    /// The Service's only Pod moves to the machine at this position.
    MoveEndpoint(u16, usize),
    /// The in-tree provider's rule for the Service turns up, if the Service is settled and open to all.
    LegacyRule {
        service: u16,
        to_anywhere: bool,
    },
    /// The controller restarts with pools of addresses, and migrates those of NICs.
    MigratePools,
    /// The controller is killed, and something befalls its ledgers.
    Ledger(Mishap),
    Grow,
    Shrink(usize),
    /// Attach the volume to the Node at this position.
    Attach(usize, usize),
    Detach(usize),
    Expand(usize),
    DeleteVolume(usize),
    Fault(Fault),
    Noise(Noise),
    Meddle(Meddling, usize),
    StaleWatch(Duration),
    Kill {
        process: Process,
        after_requests: u32,
        down: Duration,
    },
}

impl Step {
    fn is_about_a_volume(&self) -> bool {
        matches!(self, Self::Attach(..) | Self::Detach(_) | Self::Expand(_) | Self::DeleteVolume(_))
    }
}

impl History {
    pub fn new(seed: u64) -> Self {
        Self::draw(seed, false)
    }

    pub(crate) fn draw(seed: u64, is_dense: bool) -> Self {
        let random = &mut Rng::with_seed(seed);
        let has_several_balancers = random.u8(..4) == 0;
        let setting = Setting {
            has_several_balancers,
            has_agent_pool: random.u8(..6) == 0,
            has_crowded_group: random.u8(..100) == 0 && !is_dense,
            has_tag_policy: random.u8(..8) == 0,
            pools_by_address: has_several_balancers || random.u8(..5) == 0,
            is_dual_stack: random.u8(..4) == 0,
            supersedes: random.bool(),
            members_move_etag: random.bool(),
            pages_lists: random.u8(..5) == 0,
            has_leaving_nodes: !seed.is_multiple_of(3),
        };
        let steps = (0..random.usize(STEPS)).map(|at| {
            // The first steps make something to harm.
            let step = if at < 2 { apply(random, &setting) } else { any_step(random, &setting) };
            let step = if is_dense { denser(step, random, &setting) } else { step };
            (step, any_pause(random))
        });
        let mut steps: Vec<_> = steps.collect();
        for _ in (0..random.usize(1..6)).filter(|_| setting.has_leaving_nodes) {
            let step = Step::Leave(random.usize(..60), SECOND * random.u32(1..90));
            steps.insert(random.usize(1..=steps.len()), (step, Duration::ZERO));
        }
        let mut history = Self { seed, sabotage: None, setting, steps };
        history.keep_private_links_off_address_pools();
        history
    }

    /// Azure has no private link services for pools of addresses.
    fn keep_private_links_off_address_pools(&mut self) {
        let migrates = self.steps.iter().any(|it| matches!(it.0, Step::MigratePools));
        for (step, _) in &mut self.steps {
            if let Step::Apply(_, ask) = step {
                ask.has_private_link &= !(self.setting.pools_by_address || migrates);
            }
        }
    }

    /// The later steps keep their distance from the one before.
    fn remove_step(&mut self, at: usize) {
        let (_, pause) = self.steps.remove(at);
        if let Some((_, before)) = at.checked_sub(1).and_then(|it| self.steps.get_mut(it)) {
            *before += pause;
        }
    }

    /// All other steps stay as they were, each at its time.
    #[must_use]
    pub(crate) fn without_leaving_nodes(mut self) -> Self {
        self.steps.retain(|(step, _)| !matches!(step, Step::Leave(..)));
        self.setting.has_leaving_nodes = false;
        self
    }

    /// Drops every step that the first violation does not need.
    #[must_use]
    pub fn shortened(mut self) -> Self {
        let broken = |history: &Self| history.run().violations.first().map(Violation::kind);
        let Some(kind) = broken(&self) else { return self };
        for at in (0..self.steps.len()).rev() {
            let mut shorter = self.clone();
            shorter.remove_step(at);
            if broken(&shorter).as_ref() == Some(&kind) {
                self = shorter;
            }
        }
        self
    }
}

fn any_pause(random: &mut Rng) -> Duration {
    let longest = random.choice([0, 1500, 4000, 4000, 15_000]).unwrap();
    Duration::from_millis(random.u64(..=longest))
}

fn apply(random: &mut Rng, setting: &Setting) -> Step {
    Step::Apply(random.u16(..SERVICES), Ask::any(random, setting))
}

fn any_step(random: &mut Rng, setting: &Setting) -> Step {
    let (service, volume, node) =
        (random.u16(..SERVICES), random.usize(..VOLUMES), random.usize(..60));
    match random.u8(..110) {
        0..24 => apply(random, setting),
        24..26 => Step::Spoil(service),
        26..31 => Step::Delete(service),
        31 => Step::MakeClusterIp(service),
        32 => Step::ForceDelete(service),
        33..35 => Step::DropNode(node),
        35..38 => Step::Grow,
        38..41 => Step::Shrink(node),
        41..48 => Step::Attach(volume, node % 3),
        48..50 => Step::Detach(volume),
        50 => Step::Expand(volume),
        51 => Step::DeleteVolume(volume),
        52..72 => Step::Fault(any_fault(random)),
        72..78 => Step::Noise(any_noise(random)),
        78..88 => Step::Meddle(random.choice(Meddling::ALL).unwrap(), node),
        88..91 => Step::StaleWatch(SECOND * random.u32(1..30)),
        91 => Step::DropNodes(random.bool().then_some(node), SECOND * random.u32(10..90)),
        92 | 93 => Step::LegacyRule { service, to_anywhere: random.bool() },
        94..97 => Step::Ledger(any_mishap(random)),
        97 | 98 if setting.has_several_balancers => Step::MoveEndpoint(service, node),
        97 if !setting.pools_by_address => Step::MigratePools,
        97..101 => apply(random, setting),
        _ => Step::Kill {
            process: random.choice(Process::BY_LIKELIHOOD).unwrap(),
            after_requests: random.u32(..12),
            down: SECOND * random.choice([0, 0, 2, 15]).unwrap(),
        },
    }
}

/// Trades the volumes' steps for more of the Services', and aims those at fewer Services.
fn denser(step: Step, random: &mut Rng, setting: &Setting) -> Step {
    let step = match step {
        step if step.is_about_a_volume() => match random.u8(..11) {
            0..3 => Step::Ledger(any_mishap(random)),
            3..5 => Step::Spoil(random.u16(..SERVICES)),
            5 => {
                let spared = random.bool().then_some(random.usize(..60));
                Step::DropNodes(spared, SECOND * random.u32(10..90))
            }
            6 => Step::ForceDelete(random.u16(..SERVICES)),
            _ => apply(random, setting),
        },
        other => other,
    };
    match step {
        Step::Apply(service, mut ask) => {
            ask.is_bad |= random.u8(..12) == 0;
            ask.floats &= random.u8(..5) > 0;
            Step::Apply(service.min(random.u16(..SERVICES)), ask)
        }
        Step::Spoil(service) => Step::Spoil(service.min(random.u16(..SERVICES))),
        other => other,
    }
}

fn any_mishap(random: &mut Rng) -> Mishap {
    let (time, age) = (SECOND * random.u32(5..40), random.usize(1..12));
    let mishaps =
        [Mishap::Lost, Mishap::Stale(age), Mishap::Forbidden(time), Mishap::Upstream(time)];
    random.choice(mishaps).unwrap()
}

fn any_noise(random: &mut Rng) -> Noise {
    let count = random.u32(1..5);
    random
        .choice([Noise::StaleReads(count), Noise::OtherCase(count * 5), Noise::Lost(count)])
        .unwrap()
}

fn any_fault(random: &mut Rng) -> Fault {
    let throttled = |code: &str, retry_after| Effect::Reply {
        status: 429,
        code: code.into(),
        message: "Too many requests.".into(),
        retry_after,
    };
    let effects = [
        Effect::throttle(3 * SECOND),
        throttled("OperationNotAllowed", Some(20 * SECOND)),
        throttled("RetryableError", None),
        Effect::reply(500, "InternalServerError"),
        Effect::reply(503, "ServiceUnavailable"),
        Effect::reply(403, "AuthorizationFailed"),
        Effect::reply(400, "InvalidRequest"),
        Effect::LoseReply,
        Effect::LoseReply,
        Effect::SlowReply(3 * SECOND),
        Effect::SlowReply(200 * SECOND),
        Effect::SlowOperation(7 * SECOND),
        Effect::SlowOperation(40 * SECOND),
        Effect::fail_operation("InternalServerError"),
        Effect::fail_operation("InvalidRequest"),
    ];
    let paths = [
        "/loadBalancers",
        "/loadBalancers",
        "/publicIPAddresses",
        "/networkSecurityGroups",
        "/networkInterfaces",
        "/routeTables",
        "/virtualMachine",
        "/disks",
        "/operations",
        "/subscriptions",
    ];
    let fault = Fault::new(random.choice(effects).unwrap()).path(random.choice(paths).unwrap());
    let methods = [None, None, Some(Method::GET), Some(Method::PUT), Some(Method::DELETE)];
    Fault { method: random.choice(methods).unwrap(), ..fault.times(random.usize(1..5)) }
}
