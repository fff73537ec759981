//! One node group: what Azure last showed, what has been asked for since, and the size that follows.

mod growth;
mod orphans;
mod readings;
mod removal;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::{Duration, Instant};

use azure::config::Scaling;
use azure::model::State;
use azure::{Name, ResourceId};

use crate::order::{Goal, Order, OrderId, Ticket};
use crate::vm_name::index_of;
use crate::{FailedScaleUps, Failure, GroupSpec, Member, Members, Set, Shape};

/// The autoscaler asks about each Node in every loop, so one that it has not named for this long is gone.
const SIGHTING_LIFE: Duration = Duration::from_secs(5 * 60);
/// The provider ID of a machine that Azure never made continues with the group's name.
const UNMADE: &str = "lazuli://unmade/";

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refused {
    /// The request is wrong whatever the group's state.
    #[error("{0}")]
    Invalid(String),
    /// It is past a limit, or would do harm.
    #[error("{0}")]
    Unsafe(String),
    #[error("{0}")]
    Foreign(String),
    #[error("the size of node group {0} is not known")]
    Unread(Name),
}

/// A Node as the autoscaler names it.
#[derive(Clone, Debug, Default)]
pub struct NodeRef {
    pub provider_id: String,
    pub name: String,
    /// The autoscaler made it up for an instance that has no Node, or that failed.
    pub is_stand_in: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Instance {
    pub provider_id: String,
    pub phase: Phase,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Phase {
    Running,
    Creating,
    Deleting,
    Failed(Failure),
}

/// Why a machine may go. The last two can stop being true while its deletion waits.
#[derive(Clone, Copy)]
enum Ground {
    Drained,
    Unregistered,
    Failed,
}

struct Sighting {
    provider_id: String,
    at: Instant,
}

pub struct Group {
    pub spec: GroupSpec,
    is_pool: bool,
    report_extension_failures: bool,
    report_stopped_failures: bool,

    set: Option<Set>,
    set_read: Ticket,
    members: Members,
    members_read: Option<Ticket>,
    /// Something has shown that the members are out of date.
    is_stale: bool,
    pool_shape: Option<Shape>,
    coming: Vec<Range<u32>>,
    leaving: Vec<ResourceId>,
    free_index: u32,
    failed_scale_ups: FailedScaleUps,
    /// The failed scale-ups that are known to have no NIC left without a VM.
    cleaned: BTreeSet<ResourceId>,
    /// Above every index whose NIC is being deleted.
    reserved_below: u32,

    sightings: BTreeMap<ResourceId, Sighting>,
    orders: BTreeMap<OrderId, Order>,
    /// Stand-ins for machines that were ordered and not made, by provider ID.
    unmade: BTreeMap<String, Failure>,
    /// Failed members, with the error of the scale-up that made them.
    blamed: BTreeMap<ResourceId, Failure>,
    /// Capacity without instances that is no longer waited for.
    written_off: u32,
    /// Members that are to go, and those of them for which nothing has been sent yet.
    doomed: BTreeMap<ResourceId, Ground>,
    unsent: BTreeSet<ResourceId>,
    /// Those of them that wait for their connections to end.
    draining: BTreeSet<ResourceId>,
    /// The instances that we have lately deleted, and when a list first lacked each.
    deleted: BTreeMap<ResourceId, Instant>,
}

impl NodeRef {
    fn machine(&self) -> Option<ResourceId> {
        self.provider_id.strip_prefix("azure://")?.parse().ok()
    }

    fn is_unmade_of(&self, group: &Name) -> bool {
        let rest = self.provider_id.strip_prefix(UNMADE).and_then(|rest| rest.split_once('/'));
        rest.is_some_and(|(name, _)| group == name)
    }
}

impl Group {
    pub fn new(spec: GroupSpec, is_pool: bool, settings: &Scaling) -> Self {
        Self {
            spec,
            is_pool,
            report_extension_failures: settings.report_extension_failures,
            report_stopped_failures: settings.report_stopped_failures,
            set: None,
            set_read: Ticket::default(),
            members: Members::new(),
            members_read: None,
            is_stale: false,
            pool_shape: None,
            coming: Vec::new(),
            leaving: Vec::new(),
            free_index: 0,
            failed_scale_ups: FailedScaleUps::new(),
            cleaned: BTreeSet::new(),
            reserved_below: 0,
            sightings: BTreeMap::new(),
            orders: BTreeMap::new(),
            unmade: BTreeMap::new(),
            blamed: BTreeMap::new(),
            written_off: 0,
            doomed: BTreeMap::new(),
            unsent: BTreeSet::new(),
            draining: BTreeSet::new(),
            deleted: BTreeMap::new(),
        }
    }

    pub fn set(&self) -> Option<&Set> {
        self.set.as_ref()
    }

    pub fn shape(&self) -> Option<&Shape> {
        self.set.as_ref().map(|set| &set.shape).or(self.pool_shape.as_ref())
    }

    /// Whether its members should be read again soon.
    pub fn is_changing(&self) -> bool {
        self.is_stale
            || !(self.orders.is_empty() && self.doomed.is_empty() && self.coming.is_empty())
            || self.set.as_ref().is_some_and(|set| set.is_busy)
            || self.members.values().any(|member| member.state.is_busy())
    }

    /// Whether its members are known to differ from the last reading.
    pub fn is_stale(&self) -> bool {
        self.is_stale
    }

    /// The number of Nodes that there will be once all that is under way has ended.
    pub fn target(&self) -> Result<u32, Refused> {
        let unread = || Refused::Unread(self.spec.name.clone());
        self.members_read.ok_or_else(unread)?;
        let staying = self.count(|id, member| self.is_staying(id, member));
        let provided = if self.is_pool {
            staying.saturating_add(self.unfilled_indexes())
        } else {
            // Azure may lower the capacity at either end of a deletion, and may overprovision.
            let capacity = self.capacity().ok_or_else(unread)?;
            capacity.min(staying + self.vacancies())
        };
        Ok(provided.saturating_add(self.waiting()).saturating_add(self.unmade.len() as u32))
    }

    pub fn instances(&self, now: Instant) -> Result<Vec<Instance>, Refused> {
        self.target()?;
        let present = self.members.iter().filter(|(_, member)| !self.is_evicted(member));
        let present = present.map(|(id, member)| Instance {
            // The autoscaler compares these byte for byte, and deletes what matches no Node.
            provider_id: (self.sightings.get(id))
                .map_or_else(|| id.provider_id(), |seen| seen.provider_id.clone()),
            phase: self.phase(id, member, now),
        });
        let unmade = self.unmade.iter().map(|(id, failure)| Instance {
            provider_id: id.clone(),
            phase: Phase::Failed(failure.clone()),
        });
        Ok(present.chain(unmade).collect())
    }

    /// Whether the Node is this group's. If so, its spelling of the provider ID is used from now on.
    pub fn claim(&mut self, node: &NodeRef, now: Instant) -> bool {
        let Some(id) = node.machine() else { return node.is_unmade_of(&self.spec.name) };
        let member = self.members.get(&id);
        if member.is_none() && !self.is_parent_of(&id) {
            return false;
        }
        let (is_unlisted, is_evicted) =
            (member.is_none(), member.is_some_and(|member| self.is_evicted(member)));
        if !node.is_stand_in {
            let seen = Sighting { provider_id: node.provider_id.clone(), at: now };
            self.is_stale |= self.sightings.insert(id, seen).is_none() && is_unlisted;
        }
        // Counted as a Node but not in the size, it would hide a machine that is on its way.
        !is_evicted && self.target().is_ok()
    }

    fn is_parent_of(&self, id: &ResourceId) -> bool {
        self.set.as_ref().is_some_and(|set| id.is_inside(&set.id))
    }

    fn has_node(&self, id: &ResourceId, now: Instant) -> bool {
        self.sightings.get(id).is_some_and(|seen| seen.is_recent(now))
    }

    fn phase(&self, id: &ResourceId, member: &Member, now: Instant) -> Phase {
        match member.state {
            _ if self.is_going(id, member) => Phase::Deleting,
            State::Changing => Phase::Creating,
            _ => self.failure(id, member, now).map_or(Phase::Running, Phase::Failed),
        }
    }

    /// The autoscaler deletes a failed instance without draining it, so few things count.
    fn failure(&self, id: &ResourceId, member: &Member, now: Instant) -> Option<Failure> {
        let has_node = self.has_node(id, now);
        if let Some(failure) = &member.extension_failure
            && self.report_extension_failures
            && !has_node
        {
            return Some(Failure::clone(failure));
        }
        if member.state != State::Failed || member.is_on != Some(false) {
            return None;
        }
        let shortage = member.failure.as_deref().filter(|failure| failure.is_out_of_resources);
        let unborn = shortage.or(self.blamed.get(id)).filter(|_| !has_node).cloned();
        unborn.or_else(|| {
            let message = "Azure could not provision the machine, and it is not running";
            let failure = Failure::new("provisioning-state-failed", message);
            self.report_stopped_failures.then_some(Failure { is_out_of_resources: true, ..failure })
        })
    }

    fn is_evicted(&self, member: &Member) -> bool {
        let is_spot = self.set.as_ref().is_some_and(|set| set.is_spot);
        // A machine that never found a host may show as deallocated too.
        is_spot && member.is_deallocated && member.state == State::Succeeded
    }

    fn is_going(&self, id: &ResourceId, member: &Member) -> bool {
        member.state == State::Deleting || self.doomed.contains_key(id)
    }

    fn is_staying(&self, id: &ResourceId, member: &Member) -> bool {
        !self.is_going(id, member) && !self.is_evicted(member)
    }

    fn count(&self, test: impl Fn(&ResourceId, &Member) -> bool) -> u32 {
        self.members.iter().filter(|(id, member)| test(id, member)).count() as u32
    }

    /// The capacity as read, or as written if no reading has shown that yet.
    fn capacity(&self) -> Option<u32> {
        let written = |order: &Order| Some((order.unshown_capacity()?, order.delta - order.reused));
        let written = self.orders.values().filter_map(written);
        let read = self.set.as_ref()?.capacity?;
        // Each goal includes the others' deltas, so orders that take turns at failing would outbid each other.
        let (highest, sum) = written.fold((read, read), |(highest, sum), (wanted, added)| {
            (highest.max(wanted), sum.saturating_add(added))
        });
        Some(highest.min(sum))
    }

    fn waiting(&self) -> u32 {
        self.orders.values().filter(|order| order.goal.is_none()).map(|order| order.delta).sum()
    }

    /// The VMs that deployments have yet to make.
    fn unfilled_indexes(&self) -> u32 {
        let most = self.spec.max as usize;
        let mut open: BTreeSet<u32> =
            self.ordered_indexes().flat_map(|indexes| indexes.clone().take(most)).collect();
        for index in self.members.keys().filter_map(|vm| index_of(vm.name())) {
            open.remove(&index);
        }
        (open.len() as u32).saturating_sub(self.written_off)
    }

    fn ordered_indexes(&self) -> impl Iterator<Item = &Range<u32>> {
        let own = self.orders.values().filter_map(|order| match &order.goal {
            Some(Goal::Indexes(indexes)) => Some(indexes),
            _ => None,
        });
        own.chain(&self.coming)
    }

    /// A scale set's capacity that has no instance yet.
    fn vacancies(&self) -> u32 {
        let accounted = (self.members.len() as u32).saturating_add(self.written_off);
        self.capacity().unwrap_or(0).saturating_sub(accounted)
    }
}

impl Sighting {
    fn is_recent(&self, now: Instant) -> bool {
        now.saturating_duration_since(self.at) < SIGHTING_LIFE
    }
}
