//! The brake: when many Nodes vanish while their machines run, their routes and pool entries stay.
//!
//! It counts machines that run without a Node, not removals, so those that it let go at first
//! still count. Its [`BrakeRecord`] carries that count over a restart.

mod census;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use azure::ResourceId;
use serde::{Deserialize, Serialize};

use self::census::{Census, Life};
pub use self::census::{Directory, Trace, set_of};
use crate::view::View;

/// This many always go, unless they are most of the cluster.
const HANDFUL: usize = 5;
/// Past a handful a removal waits this long, in case it is the start of something larger.
const PATIENCE: Duration = Duration::from_secs(30);
/// The count starts afresh once nothing has been up for removal for this long.
const WINDOW: Duration = Duration::from_secs(60 * 60);

/// The reason of the brake's Events.
pub const REASON: &str = "RemovalsHeld";

/// Whether more than a handful, and more than `percent`, are lost.
pub fn is_too_many(lost: usize, staying: usize, percent: u8) -> bool {
    lost > HANDFUL && is_above(lost, staying, percent)
}

fn is_above(lost: usize, staying: usize, percent: u8) -> bool {
    lost * 100 > (lost + staying) * usize::from(percent)
}

/// In a small cluster a handful can be all there is.
fn takes_hold(lost: usize, staying: usize, percent: u8) -> bool {
    is_too_many(lost, staying, percent) || (lost > staying && is_above(lost, staying, percent))
}

/// A route or a pool entry whose Node is missing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Loss {
    pub trace: Trace,
    /// The Node is known to have gone, and so is what went before it.
    pub was_seen: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Brake {
    /// The machines that lost their Nodes in this window, and since when.
    lost: BTreeMap<Trace, Instant>,
    /// Each stays held until it has a Node or stops, so that a recovery does not drop the last ones.
    held: BTreeSet<Trace>,
    /// When something was last up for removal.
    latest: Option<Instant>,
}

/// The machines that lost their Nodes, and what became of each.
pub type BrakeRecord = BTreeMap<Trace, Fate>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Fate {
    Counted,
    Held,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Verdict {
    /// What must not be removed now: it is held, or waits for a read or for its time.
    kept: BTreeSet<Loss>,
    /// The machines that something is held for.
    held: BTreeSet<Trace>,
    /// `None` if they were not counted.
    lost: Option<BTreeSet<Trace>>,
    has_losses: bool,
}

impl Verdict {
    /// It ends the count, where the default leaves it as it is.
    pub fn nothing_at_stake() -> Self {
        Self { lost: Some(BTreeSet::new()), ..Self::default() }
    }

    pub fn keeps(&self, loss: &Loss) -> bool {
        self.kept.contains(loss)
    }

    pub fn held(&self) -> usize {
        self.held.len()
    }
}

impl Brake {
    /// The brake as an earlier process left it. Its waits start again.
    pub fn restored(record: &BrakeRecord, now: Instant) -> Self {
        let held = record.iter().filter(|(_, fate)| **fate == Fate::Held);
        Self {
            lost: record.keys().map(|trace| (trace.clone(), now)).collect(),
            held: held.map(|(trace, _)| trace.clone()).collect(),
            latest: (!record.is_empty()).then_some(now),
        }
    }

    pub fn record(&self) -> BrakeRecord {
        let fate = |trace| if self.held.contains(trace) { Fate::Held } else { Fate::Counted };
        self.lost.keys().map(|trace| (trace.clone(), fate(trace))).collect()
    }

    /// `present` gives the machines that have Nodes. It is not called while nothing is lost.
    pub fn judge<'a>(
        &self,
        view: &mut View<'a>,
        losses: &BTreeSet<Loss>,
        percent: u8,
        present: impl FnOnce(&mut View<'a>) -> BTreeSet<ResourceId>,
    ) -> Verdict {
        if percent >= 100 || (losses.is_empty() && self.lost.is_empty()) {
            return Verdict::nothing_at_stake();
        }
        let mut census = Census::new(present(view));
        let traces = self.lost.keys().chain(losses.iter().map(|loss| &loss.trace));
        let lost: BTreeSet<_> = traces.filter(|it| !census.has_node(it)).cloned().collect();
        let is_plain = lost.len() <= HANDFUL.min(census.nodes())
            && self.held.is_empty()
            && losses.iter().all(|loss| loss.was_seen);
        if is_plain || losses.is_empty() {
            let has_losses = !losses.is_empty();
            return Verdict { lost: Some(lost), has_losses, ..Verdict::default() };
        }
        self.count(view, losses, &lost, percent, &mut census)
    }

    /// Asks Azure which of the `suspects` run.
    fn count(
        &self,
        view: &mut View<'_>,
        losses: &BTreeSet<Loss>,
        suspects: &BTreeSet<Trace>,
        percent: u8,
        census: &mut Census,
    ) -> Verdict {
        let lives: BTreeMap<_, _> = suspects.iter().map(|it| (it, census.life(view, it))).collect();
        let running = |trace: &Trace| match lives.get(trace) {
            Some(Life::Runs(machine)) => Some(machine),
            _ => None,
        };
        let mut lost: BTreeSet<_> = suspects.iter().filter_map(running).cloned().collect();
        let unread: Vec<_> =
            suspects.iter().filter(|it| lives.get(it) == Some(&Life::Unread)).collect();
        let unseen = losses.iter().filter(|loss| !loss.was_seen);
        let others = census.without_nodes(view, unseen.filter_map(|loss| running(&loss.trace)));
        let count = lost.len() + others.iter().flatten().filter(|it| !lost.contains(it)).count();
        // Where Nodes went unseen, one of another set may have left no trace, and would tip a tie.
        let is_tie = count == census.nodes() && losses.iter().any(|loss| !loss.was_seen);
        let is_tipped = if is_tie { census.has_more_than(view, count * 2) } else { Some(false) };
        let is_complete = unread.is_empty() && others.is_some() && is_tipped.is_some();
        let takes_hold =
            takes_hold(count + usize::from(is_tipped == Some(true)), census.nodes(), percent);

        let mut verdict = Verdict { has_losses: true, ..Verdict::default() };
        for loss in losses {
            let stays = match lives.get(&loss.trace) {
                None | Some(Life::Over) => false,
                Some(Life::Unread) => true,
                Some(Life::Runs(machine)) if takes_hold || self.held.contains(machine) => {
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
            self.held.retain(|trace| verdict.has_losses && lost.contains(trace));
            self.held.extend(verdict.held.iter().cloned());
        }
        if verdict.has_losses {
            self.latest = Some(now);
        } else if self.latest.is_some_and(|latest| now - latest >= WINDOW) {
            *self = Self::default();
        }
    }
}
