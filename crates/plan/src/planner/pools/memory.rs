//! What one plan for the pools hands to the next.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Instant;

use azure::ResourceId;
use foldhash::HashMap;

use super::roll::Roll;
use crate::Node;
use crate::brake::{Brake, Verdict};

#[derive(Clone, Debug, Default)]
pub(crate) struct PoolMemory {
    pub(super) brake: Brake,
    /// The machines whose Nodes were seen to go: when, and with what addresses.
    pub(super) departed: BTreeMap<ResourceId, (Instant, Vec<IpAddr>)>,
    pub(super) rolls: BTreeMap<ResourceId, Roll>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct PoolFindings {
    pub verdict: Verdict,
    pub(super) rolls: BTreeMap<ResourceId, Roll>,
    /// The departed machines and addresses that the brake keeps in a pool, and that must not be forgotten.
    pub kept_machines: Vec<ResourceId>,
    pub kept_addresses: Vec<IpAddr>,
}

impl PoolMemory {
    pub fn node_left(&mut self, node: &Node, now: Instant) {
        self.departed.extend(node.machine().map(|id| (id.clone(), (now, node.addresses.clone()))));
    }

    pub fn learn(
        &mut self,
        findings: &PoolFindings,
        is_remembered: impl Fn(&ResourceId) -> bool,
        now: Instant,
    ) {
        self.brake.learn(&findings.verdict, now);
        self.rolls.clone_from(&findings.rolls);
        self.departed.retain(|id, _| is_remembered(id));
    }

    pub(super) fn addresses_of(&self, machine: &ResourceId) -> &[IpAddr] {
        self.departed.get(machine).map_or(&[], |(_, addresses)| addresses)
    }

    /// The departed machine that had each address last.
    pub(super) fn machines_by_address(&self) -> HashMap<IpAddr, &ResourceId> {
        let mut departed: Vec<_> = self.departed.iter().collect();
        departed.sort_by_key(|(_, (when, _))| *when);
        departed
            .into_iter()
            .flat_map(|(id, (_, all))| all.iter().map(move |it| (*it, id)))
            .collect()
    }
}
