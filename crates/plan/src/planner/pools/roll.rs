//! Notices a machine that someone took out of a pool. Machines are listed seldom, but the load
//! balancer is read every drift period, and names its pools' members.

use azure::ResourceId;
use foldhash::{HashMap, HashSet};

use super::Demand;
use super::holder::Holder;
use crate::planner::Round;
use crate::{Drift, Node};

/// The instances and NICs that have been in a pool, and should still be.
pub type Roll = HashMap<ResourceId, Sighting>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sighting {
    /// The machine names the pool, and the load balancer has not been read since.
    Joined,
    Listed,
    /// Fresh reads of the two disagree, and more would not help.
    Unlisted,
}

pub struct RollCall<'r, 'a> {
    round: &'r Round<'a>,
    demand: &'r Demand<'a>,
    listed: HashSet<ResourceId>,
    /// A machine is being written.
    is_busy: bool,
    roll: Roll,
}

impl<'r, 'a> RollCall<'r, 'a> {
    pub fn new(round: &'r Round<'a>, demand: &'r Demand<'a>) -> Self {
        let links = demand.built.iter().flat_map(|(_, pool)| pool.properties.interfaces.iter());
        let nics = links.filter_map(|link| link.id.parent());
        let listed = nics.map(|nic| nic.parent().unwrap_or(nic)).collect();
        let is_busy = round.view.observed.pending.values().any(|it| it.scope.holds_machines());
        Self { round, demand, listed, is_busy, roll: Roll::default() }
    }

    /// The machine named the pool when it was last read. If the pool disagrees, it is read again.
    pub fn present(&mut self, holder: Holder<'_>) {
        if self.demand.built.is_none() || matches!(holder, Holder::Model(_)) {
            return;
        }
        let round = self.round;
        let is_read = |scope| {
            round.view.confirm(&scope, &format!("{} in {}", holder.id(), self.demand.id)).is_ok()
        };
        let sighting = match self.before(holder).unwrap_or(Sighting::Joined) {
            _ if self.listed.contains(holder.id()) => Sighting::Listed,
            // Machines that join together share one read.
            Sighting::Joined if self.is_busy || !is_read(round.balancer_scope()) => {
                Sighting::Joined
            }
            Sighting::Unlisted => Sighting::Unlisted,
            _ if is_read(holder.scope()) => Sighting::Unlisted,
            before => before,
        };
        self.roll.insert(holder.id().clone(), sighting);
    }

    /// The machine does not name the pool. Returns whether it is to join.
    pub fn absent(&mut self, holder: Holder<'_>, node: &Node) -> bool {
        if self.before(holder).is_none() {
            return true;
        }
        self.roll.insert(holder.id().clone(), Sighting::Joined);
        let drift = self.round.memory.policy.drift;
        let (reason, outcome) = match drift {
            Drift::Repair => ("DriftRepaired", "it is being put back"),
            Drift::Report => ("DriftDetected", "--drift=report leaves it out"),
            Drift::Off => return false,
        };
        let pool = self.demand.id.short();
        self.round.warn_node(
            node,
            reason,
            format!("its machine was taken out of {pool}; {outcome}"),
        );
        drift == Drift::Repair
    }

    pub fn finish(self) {
        self.round.plan.borrow_mut().pools.rolls.insert(self.demand.id.clone(), self.roll);
    }

    fn before(&self, holder: Holder<'_>) -> Option<Sighting> {
        self.round.memory.pools.rolls.get(&self.demand.id)?.get(holder.id()).copied()
    }
}
