//! The brake: when many Nodes vanish while their machines run, their routes and pool entries stay.
//!
//! It counts machines that run without a Node, not removals, so those that it let go at first
//! still count, and a new process can count them again from Azure alone.

mod census;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use azure::ResourceId;

use self::census::Life;
pub(crate) use self::census::{Census, set_of};

/// This many always go, whatever their share.
const HANDFUL: usize = 5;
/// Past a handful a removal waits this long, in case it is the start of something larger.
const PATIENCE: Duration = Duration::from_secs(30);
/// The count starts afresh once nothing has been up for removal for this long.
const WINDOW: Duration = Duration::from_secs(60 * 60);

/// The reason of the brake's Events.
pub(crate) const REASON: &str = "RemovalsHeld";

pub(crate) fn is_too_many(lost: usize, staying: usize, percent: u8) -> bool {
    lost > HANDFUL && lost * 100 > (lost + staying) * usize::from(percent)
}

/// What is known of the machine behind a route or a pool entry.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Trace {
    Machine(ResourceId),
    Address(IpAddr),
}

/// A route or a pool entry whose Node is missing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Loss {
    pub trace: Trace,
    /// This process saw the Node go, and so knows what went before it.
    pub was_seen: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Brake {
    /// The machines that lost their Nodes in this window, and since when.
    lost: BTreeMap<Trace, Instant>,
    /// Each stays held until it has a Node or stops, so that a recovery does not drop the last ones.
    held: BTreeSet<Trace>,
    /// When something was last up for removal.
    latest: Option<Instant>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Verdict {
    /// What must not be removed now: it is held, or waits for a read or for its time.
    kept: BTreeSet<Loss>,
    /// The machines that something is held for.
    held: BTreeSet<Trace>,
    /// `None` if they were not counted.
    lost: Option<BTreeSet<Trace>>,
    has_losses: bool,
}

impl Verdict {
    pub fn keeps(&self, loss: &Loss) -> bool {
        self.kept.contains(loss)
    }

    pub fn held(&self) -> usize {
        self.held.len()
    }
}

impl Brake {
    pub fn judge<'a>(
        &self,
        losses: &BTreeSet<Loss>,
        percent: u8,
        census: impl FnOnce() -> Census<'a>,
    ) -> Verdict {
        if percent >= 100 || (losses.is_empty() && self.lost.is_empty()) {
            return Verdict::default();
        }
        let census = census();
        let traces = self.lost.keys().chain(losses.iter().map(|loss| &loss.trace));
        let lost: BTreeSet<_> = traces.filter(|it| !census.has_node(it)).cloned().collect();
        let is_plain = lost.len() <= HANDFUL
            && self.held.is_empty()
            && losses.iter().all(|loss| loss.was_seen);
        if is_plain || losses.is_empty() {
            return Verdict {
                lost: Some(lost),
                has_losses: !losses.is_empty(),
                ..Verdict::default()
            };
        }
        self.count(losses, &lost, percent, &census)
    }

    /// Asks Azure which of the `suspects` run.
    fn count(
        &self,
        losses: &BTreeSet<Loss>,
        suspects: &BTreeSet<Trace>,
        percent: u8,
        census: &Census<'_>,
    ) -> Verdict {
        let lives: BTreeMap<_, _> = suspects.iter().map(|it| (it, census.life(it))).collect();
        let running = |trace: &Trace| match lives.get(trace) {
            Some(Life::Runs(machine)) => Some(machine),
            _ => None,
        };
        let mut lost: BTreeSet<_> = suspects.iter().filter_map(running).cloned().collect();
        let unread: Vec<_> =
            suspects.iter().filter(|it| lives.get(it) == Some(&Life::Unread)).collect();
        let unseen = losses.iter().filter(|loss| !loss.was_seen);
        let others = census.without_nodes(unseen.filter_map(|loss| running(&loss.trace)));
        let count = lost.len() + others.iter().flatten().filter(|it| !lost.contains(it)).count();
        let is_complete = unread.is_empty() && others.is_some();
        let is_too_many = is_too_many(count, census.nodes(), percent);

        let mut verdict = Verdict { has_losses: true, ..Verdict::default() };
        for loss in losses {
            let stays = match lives.get(&loss.trace) {
                None | Some(Life::Over) => false,
                Some(Life::Unread) => true,
                Some(Life::Runs(machine)) if is_too_many || self.held.contains(machine) => {
                    verdict.held.insert(machine.clone());
                    true
                }
                Some(Life::Runs(machine)) => {
                    !is_complete || (count > HANDFUL && !self.has_waited(machine))
                }
            };
            if stays {
                verdict.kept.insert(loss.clone());
            }
        }
        lost.extend(unread.into_iter().cloned());
        Verdict { lost: Some(lost), ..verdict }
    }

    fn has_waited(&self, machine: &Trace) -> bool {
        self.lost.get(machine).zip(self.latest).is_some_and(|(since, now)| now - *since >= PATIENCE)
    }

    pub fn learn(&mut self, verdict: &Verdict, now: Instant) {
        if let Some(lost) = &verdict.lost {
            let since = |trace| self.lost.get(trace).copied().unwrap_or(now);
            self.lost = lost.iter().map(|trace| (trace.clone(), since(trace))).collect();
            self.held.retain(|trace| lost.contains(trace));
            self.held.extend(verdict.held.iter().cloned());
        }
        if verdict.has_losses {
            self.latest = Some(now);
        } else if self.latest.is_some_and(|latest| now - latest >= WINDOW) {
            *self = Self::default();
        }
    }
}
