//! The promises about admin states.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Checker, Promise};
use crate::json::{id, of_type, parts};

/// For each pool, how many of its members are Down, and how many are not.
pub type Tally = BTreeMap<String, (usize, usize)>;

pub fn tally(azure: &[Value]) -> Tally {
    let pools = of_type(azure, "loadBalancers").flat_map(|it| parts(it, "backendAddressPools"));
    let count = |pool: &Value| {
        let members = || parts(pool, "loadBalancerBackendAddresses");
        // Of the NICs, a settled load balancer has only those with a state in that list.
        let all = members().count().max(parts(pool, "backendIPConfigurations").count());
        let down = members().filter(|it| it["properties"]["adminState"] == "Down").count();
        (id(pool), (down, all - down))
    };
    pools.map(count).filter(|(_, (down, _))| *down > 0).collect()
}

impl Checker {
    /// A write that sets a member Down leaves another, unless that one went at the same time.
    pub(super) fn check_drains(&mut self) {
        let before = std::mem::replace(&mut self.drains, tally(&self.mirror.resources));
        if self.drains != before {
            let now = format!("{:?}", self.drains);
            self.note(|| format!("Down and others: {now}"));
        }
        let grown = self
            .drains
            .iter()
            .filter(|(pool, (down, _))| before.get(*pool).is_none_or(|it| it.0 < *down));
        let grown = Vec::from_iter(grown);
        self.drain_count += grown.len() as u64;
        let emptied = grown
            .iter()
            .find(|(pool, (_, others))| *others == 0 && !self.may_have_lost_members(pool));
        if let Some((pool, _)) = emptied {
            self.broken(Promise::NeverTheLastMember, format!("a write took down all of {pool}"));
        }
    }

    /// The controller has caught up, so no pool is left with only members that it has set Down.
    pub fn check_last_members(&mut self) {
        let dark = self.drains.iter().find(|(_, (_, others))| *others == 0);
        if let Some((pool, _)) = dark.filter(|_| !self.may_have_forgotten_drains) {
            self.broken(Promise::NeverTheLastMember, format!("all members stay Down in {pool}"));
        }
    }

    /// No Node is leaving any more.
    pub fn still_drained(&self) -> Option<String> {
        let pool = self.drains.keys().next().filter(|_| !self.may_have_forgotten_drains)?;
        Some(format!("a member stays Down in {pool}"))
    }
}
