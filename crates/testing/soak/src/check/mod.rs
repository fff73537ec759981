//! The promises, checked on Azure's JSON after every write and on everything that Lazuli reports.

mod drains;
mod end;
mod flows;
mod foreign;
mod machines;
mod mirror;
mod pacing;
mod picture;
mod services;
mod terms;

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use sim::Snapshot;
use tokio::time::Instant;

use self::mirror::Mirror;
pub use self::pacing::Pacing;
use self::picture::{Effect, Picture};
pub use self::services::Status;
use crate::api::Objects;
use crate::history::Setting;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Promise {
    OnlyOurs,
    DeleteOnEvidence,
    NeverWider,
    BadEditBreaksNothing,
    /// No untouched Service, Node or volume loses what it had.
    SparesTheRest,
    NeverTheLastMember,
    ConditionalWrites,
    NothingDoubled,
    OnlyWhatAzureConfirmed,
    Converges,
    QuietWhenSettled,
    LeaksNothing,
    WithinBudget,
    /// The planner's lint never has to stop a write.
    NothingWithheld,
    NoPanic,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    pub promise: Promise,
    pub what: String,
}

impl Violation {
    /// The promise and the first words, without those that differ from one history to the next.
    pub fn kind(&self) -> String {
        let words = self.what.split([' ', '/']).take_while(|it| !it.contains(['{', '[']));
        let words: Vec<_> =
            words.filter(|it| !it.contains(|c: char| c.is_ascii_digit())).take(6).collect();
        format!("{:?}: {}", self.promise, words.join(" "))
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.promise, self.what)
    }
}

pub struct Checker {
    pub violations: Vec<Violation>,
    pub trace: Option<Vec<String>>,
    started: Instant,
    setting: Setting,
    mirror: Mirror,
    now: Picture,
    /// What the trace has shown of Azure.
    traced: BTreeSet<String>,
    services: services::Records,
    machines: machines::Ledger,
    /// Addresses whose rules someone has edited, until Lazuli has put them right.
    tampered: BTreeSet<IpAddr>,
    meddled_at: Duration,
    /// Azure has refused a write to the security group since the controller last caught up.
    pub has_refused_entries: bool,
    untracked: end::Untracked,
    drains: drains::Tally,
    pub drain_count: u64,
    /// The ledger was lost or set back, and nothing else tells our admin states from an operator's.
    pub may_have_forgotten_drains: bool,
}

impl Checker {
    pub fn new(azure: &Snapshot, setting: Setting, is_traced: bool) -> Self {
        let mut checker = Self {
            violations: Vec::new(),
            trace: is_traced.then(Vec::new),
            started: Instant::now(),
            setting,
            mirror: Mirror::default(),
            now: Picture::default(),
            traced: BTreeSet::new(),
            services: Default::default(),
            machines: Default::default(),
            tampered: BTreeSet::new(),
            meddled_at: Duration::ZERO,
            has_refused_entries: false,
            untracked: Default::default(),
            drains: Default::default(),
            drain_count: 0,
            may_have_forgotten_drains: false,
        };
        checker.mirror.refresh(azure);
        checker.look_again(|| "at first:".into());
        checker
    }

    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn note(&mut self, line: impl FnOnce() -> String) {
        let seconds = self.elapsed().as_secs_f64();
        self.trace
            .iter_mut()
            .zip([line])
            .for_each(|(it, line)| it.push(format!("{seconds:8.3} {}", line())));
    }

    pub fn broken(&mut self, promise: Promise, what: String) {
        self.note(|| format!("BROKEN {promise:?}: {what}"));
        self.violations.push(Violation { promise, what });
    }

    pub fn after_write(&mut self, written: &str, azure: &Snapshot, nodes: &Objects) {
        let replaced = self.mirror.refresh(azure);
        let before = self
            .look_again(|| format!("ended: {}", written.splitn(8, '/').last().unwrap_or_default()));
        replaced.iter().for_each(|(old, position)| self.check_foreign(old, *position));
        self.note_births_and_deaths(&before);
        self.check_traffic(&before);
        self.check_machines(&before, nodes);
        self.check_drains();
    }

    /// Someone else has changed Azure, and nothing of that is held against Lazuli.
    pub fn after_meddling(&mut self, azure: &Snapshot) {
        self.mirror.refresh(azure);
        let before = self.look_again(|| "meddled:".into());
        self.note_births_and_deaths(&before);
        self.meddled_at = self.elapsed();
        self.note_tampering(&before);
        self.drains = drains::tally(&self.mirror.resources);
        self.machines.excuse(&before, &self.now);
    }

    /// Returns the picture before.
    fn look_again(&mut self, why: impl FnOnce() -> String) -> Picture {
        let before = std::mem::replace(&mut self.now, Picture::of(&self.mirror.resources));
        if self.trace.is_some() {
            let lines = self.lines();
            let old = std::mem::replace(&mut self.traced, lines);
            let gone = old.difference(&self.traced).map(|it| format!(" -{it}"));
            let changes: String =
                gone.chain(self.traced.difference(&old).map(|it| format!(" +{it}"))).collect();
            self.note(|| why() + &changes);
        }
        before
    }

    /// Azure in a few words, so that a trace can show what changed.
    fn lines(&self) -> BTreeSet<String> {
        let it = &self.now;
        let entries = it.entries.iter().map(|entry| {
            let effect = match entry.effect {
                Effect::Admits(_) => "allow",
                Effect::AdmitsProbes => "probes",
                Effect::Denies => "deny",
            };
            format!("{effect}:{}:{}", entry.destination, entry.port)
        });
        let parts = self.parts().into_iter();
        let parts = parts.map(|it| it.id.replace("aaaa4bbb8cccddddddddddd", "").replace("rg/", ""));
        let backends = it.network.frontends.iter().flat_map(|frontend| {
            let backends = frontend.rules.iter().flat_map(|rule| &rule.backends);
            backends.map(|backend| format!("{}>{backend}", frontend.address))
        });
        let luns = it.machines.iter().flat_map(|(name, machine)| {
            let disk = |id: &str| id.rsplit('/').next().unwrap_or_default().to_owned();
            machine.luns.iter().map(move |(lun, id)| format!("{name}:{lun}:{}", disk(id)))
        });
        let (held, routes) = (it.held.iter().map(ToString::to_string), it.routes.keys().cloned());
        let machines = it.machines.keys().cloned().chain(luns).chain(routes);
        let is_compact =
            it.network.security_rules.iter().any(|rule| rule.name.contains("_compact_"));
        let entries = entries.chain(is_compact.then(|| "compact".into()));
        entries.chain(parts).chain(held).chain(backends).chain(machines).collect()
    }
}
