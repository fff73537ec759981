//! Management locks that keep Lazuli from changing or deleting what is the cluster's.

use std::collections::BTreeSet;

use azure::model::{RouteTable, ScaleSet, SecurityGroup};
use azure::{Name, ResourceId};
use serde::Deserialize;

use super::stock::Stock;
use super::{Check, Finding, Level};

pub const ACTION: &str = "Microsoft.Authorization/locks/read";
/// A lock's ID is its scope, then this, then its name.
const INFIX: &str = "/providers/microsoft.authorization/locks/";

#[derive(Deserialize)]
pub struct Lock {
    id: String,
    properties: LockProperties,
}

#[derive(Deserialize)]
struct LockProperties {
    level: Name,
}

impl Lock {
    /// `None` for a lock on a resource group or a subscription.
    fn resource(&self) -> Option<ResourceId> {
        let id = self.id.to_ascii_lowercase();
        id.split_once(INFIX).filter(|(scope, _)| scope.contains("/providers/"))?.0.parse().ok()
    }
}

impl Stock<'_> {
    /// `lists` has one entry for each resource group in which the identity may list locks.
    pub fn locks(&self, lists: Vec<arm::Result<Vec<Lock>>>) -> Vec<Finding> {
        if lists.is_empty() {
            let remedy = format!("Grant {ACTION}, to have this checked.");
            return vec![Check::Locks.finds(
                Level::Skipped,
                "the identity may not list them",
                remedy,
            )];
        }
        let written: BTreeSet<_> = (self.balancers().into_iter().map(|it| &it.id))
            .chain(self.all::<SecurityGroup>().map(|it| &it.id))
            .chain(self.all::<RouteTable>().map(|it| &it.id))
            .chain(self.all::<ScaleSet>().map(|it| &it.id))
            .chain(self.cluster.nodes.values().filter_map(|node| node.machine()))
            .collect();
        let config = &self.settings.config;
        let deletes_within = |lock: &Lock| {
            let id = Name::from(lock.id.as_str());
            [&config.public_ip_group, &config.load_balancer_group].iter().any(|group| {
                let subscription = format!("/subscriptions/{}", group.subscription);
                let scopes =
                    [format!("{subscription}/resourceGroups/{}", group.name), subscription];
                scopes.iter().any(|scope| id.has_prefix(&format!("{scope}{INFIX}")))
            })
        };
        let (mut findings, mut read_only, mut undeletable) =
            (Vec::new(), BTreeSet::new(), BTreeSet::new());
        for list in lists {
            let unread = |error: arm::Error| Check::Locks.interrupted(error.to_string());
            for lock in list.map_err(|error| findings.push(unread(error))).unwrap_or_default() {
                if lock.properties.level == "ReadOnly"
                    && lock.resource().is_none_or(|id| written.contains(&id))
                {
                    read_only.insert(lock.id);
                } else if lock.properties.level == "CanNotDelete" && deletes_within(&lock) {
                    undeletable.insert(lock.id);
                }
            }
        }
        let remedy = "Remove each with az lock delete --ids ID, or put it on single resources that Lazuli does not write.";
        for (level, text, ids) in [
            (Level::Problem, "ReadOnly locks stop Lazuli's writes", read_only),
            (
                Level::Warning,
                "CanNotDelete locks will keep a deleted Service from going",
                undeletable,
            ),
        ] {
            findings
                .extend(Check::Locks.finds(level, text, remedy).listing(ids.into_iter().collect()));
        }
        Check::Locks.or_ok(findings, "none is in the way")
    }
}
