//! Which Nodes' routes the next write tries, once Azure has refused one.
//!
//! Azure's limit on routes varies, and its code for a full table is not documented. So a refused
//! write is halved, which finds the limit just as it finds a single route that Azure will not take.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use reconcile::backoff;

use crate::cluster::Cluster;
use crate::plan::Plan;

const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// When this many different Nodes in a row are refused alone, the cause lies with the table.
const HOPELESS: u32 = 3;

/// Nodes are known by name here, as in a write's effect.
#[derive(Debug, Default)]
pub struct Admission {
    /// The most Nodes in one write.
    batch: Option<usize>,
    /// The Nodes that were refused alone: when last, and why.
    refused: BTreeMap<String, (Instant, String)>,
    /// The Nodes whose routes were last sent in a write that failed.
    failed: BTreeSet<String>,
    streak: Option<Streak>,
    /// Whether the latest write drops the route of a Node that is gone.
    makes_room: bool,
}

/// The Nodes refused alone since Azure last took a route, or room was made.
#[derive(Debug)]
struct Streak {
    first_refusals: u32,
    repeats: u32,
    latest: Instant,
    why: String,
}

impl Streak {
    fn untried_at(&self) -> Option<Instant> {
        (self.first_refusals >= HOPELESS).then(|| self.latest + FIRST_PAUSE)
    }

    fn retry_at(&self) -> Instant {
        self.latest + backoff(FIRST_PAUSE, self.repeats + 1, LONGEST_PAUSE)
    }
}

impl Admission {
    pub(crate) fn learn(&mut self, cluster: &Cluster, plan: &Plan) {
        self.refused.retain(|name, _| cluster.hosts.values().any(|host| host.name == *name));
        // A write that seemed to fail may have landed.
        if plan.is_table_confirmed {
            self.failed.clear();
        } else if !self.failed.is_empty() {
            let names: BTreeSet<_> = cluster.hosts.values().map(|host| &host.name).collect();
            self.failed.retain(|name| names.contains(name));
        }
        if plan.write.is_some() {
            self.makes_room = plan.makes_room;
        }
    }

    pub fn accepted(&mut self, nodes: &[String]) {
        self.refused.retain(|name, _| !nodes.contains(name));
        nodes.iter().for_each(|name| _ = self.failed.remove(name));
        if self.makes_room || !nodes.is_empty() {
            self.batch = self.batch.map(|batch| batch.saturating_mul(2));
            self.streak = None;
        }
    }

    /// Call this for any write that fails, refused or not.
    pub fn failed(&mut self, nodes: &[String]) {
        self.failed.extend(nodes.iter().cloned());
    }

    pub(crate) fn has_failed(&self, node: &str) -> bool {
        self.failed.contains(node)
    }

    pub fn refused(&mut self, nodes: &[String], why: String, now: Instant) {
        match nodes {
            [] => {}
            [node] => {
                let is_repeat = self.refused.insert(node.clone(), (now, why.clone())).is_some();
                let (first, repeats) =
                    self.streak.as_ref().map_or((0, 0), |it| (it.first_refusals, it.repeats));
                self.streak = Some(Streak {
                    first_refusals: first + u32::from(!is_repeat),
                    repeats: repeats + u32::from(is_repeat),
                    latest: now,
                    why,
                });
            }
            _ => self.batch = Some(nodes.len() / 2),
        }
    }

    pub fn next_retry(&self, now: Instant) -> Option<Instant> {
        let streak = self.streak.as_ref()?;
        streak.untried_at().into_iter().chain([streak.retry_at()]).find(|at| *at > now)
    }

    /// What a Node that lacks its route is to be told.
    pub(crate) fn refusal(&self, node: &str) -> Option<&str> {
        let general = self.streak.as_ref().filter(|it| it.untried_at().is_some());
        self.refused.get(node).map(|(_, why)| why.as_str()).or(general.map(|it| it.why.as_str()))
    }

    /// Those of `waiting` that the next write carries. A Node that was refused goes alone, and last.
    pub(crate) fn choose<T>(
        &self,
        waiting: Vec<T>,
        name: impl Fn(&T) -> &str,
        now: Instant,
    ) -> Vec<T> {
        let refused_at = |item: &T| self.refused.get(name(item)).map(|(at, _)| *at);
        let (mut untried, refused): (Vec<_>, Vec<_>) =
            waiting.into_iter().partition(|item| refused_at(item).is_none());
        let streak = self.streak.as_ref();
        if untried.is_empty() && streak.is_none_or(|it| it.retry_at() <= now) {
            return refused.into_iter().min_by_key(refused_at).into_iter().collect();
        }
        untried.truncate(match streak.and_then(Streak::untried_at) {
            Some(at) => usize::from(at <= now),
            None => self.batch.unwrap_or(usize::MAX),
        });
        untried
    }
}
