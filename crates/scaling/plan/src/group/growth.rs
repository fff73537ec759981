//! Scale-ups, from the autoscaler's order to the reading that shows how it ended.

use std::collections::BTreeSet;
use std::ops::Range;

use azure::ResourceId;
use azure::model::State;

use super::{Group, Refused, UNMADE};
use crate::Failure;
use crate::order::{Goal, Order, OrderId, Ticket};
use crate::vm_name::index_of;

impl Group {
    /// Takes an order, which counts towards the size from now on.
    pub fn order(&mut self, id: OrderId, delta: i32) -> Result<(), Refused> {
        let name = &self.spec.name;
        let delta = u32::try_from(delta).ok().filter(|delta| *delta > 0).ok_or_else(|| {
            Refused::Invalid(format!(
                "node group {name} cannot grow by {delta}: it must be above 0"
            ))
        })?;
        self.check_maximum(self.target()?.saturating_add(delta), delta)?;
        let order = Order { delta, goal: None, reused: 0, elders: BTreeSet::new(), end: None };
        self.orders.insert(id, order);
        Ok(())
    }

    /// Whether the instances were listed along with the capacity, and with the set at rest.
    pub fn has_floor(&self) -> bool {
        self.set.as_ref().is_some_and(|set| !set.is_busy)
            && self.members_read == Some(self.set_read)
    }

    /// Whether the capacity could be below the number of machines: no ETag would catch a read that
    /// lags, or a deletion that a scale-up overtook has lowered it since.
    pub fn doubts_capacity(&self) -> bool {
        let made = self.count(|id, it| it.state != State::Changing && !self.is_going(id, it));
        self.set.as_ref().is_some_and(|set| set.etag.is_none())
            || self.capacity().is_some_and(|capacity| capacity < made)
    }

    /// Whether a running deletion may yet lower the capacity, so that none is safe to write.
    pub fn is_shrinking(&self) -> bool {
        let left = self.count(|_, member| member.state != State::Deleting);
        left < self.members.len() as u32 && self.capacity().is_some_and(|it| it > left)
    }

    /// The capacity to ask for, right after a fresh reading. `None` if the order was taken back.
    pub fn plan_capacity(&mut self, id: OrderId) -> Result<Option<u32>, Refused> {
        let earlier = self.orders.get(&id).and_then(Order::unshown_capacity);
        let Some(delta) = self.recheck(id)? else { return Ok(None) };
        let mut base = self.capacity().ok_or_else(|| Refused::Unread(self.spec.name.clone()))?;
        // Azure would delete machines to meet a capacity that was read from a lagging replica.
        if self.has_floor() {
            // The list can lag too, and still show a machine whose deletion was sent.
            let is_sent =
                |id: &ResourceId| self.doomed.contains_key(id) && !self.unsent.contains(id);
            base = base.max(self.count(|id, it| it.state != State::Deleting && !is_sent(id)));
            let staying = self.count(|id, member| self.is_staying(id, member));
            self.check_maximum(staying.saturating_add(delta), delta)?;
        }
        let reused = self.reusable(delta);
        let wanted = base.saturating_add(delta - reused);
        if let Some(order) = self.orders.get_mut(&id) {
            order.reused = reused;
            self.written_off -= reused;
        }
        // This write carries the orders that no reading has shown, so they are met along with it.
        for order in self.orders.values_mut() {
            if let Some(Goal::Capacity { wanted: theirs, is_shown: false }) = &mut order.goal {
                *theirs = wanted.min(*theirs);
            }
        }
        // An earlier attempt that a lagging reading hides meets the order too.
        let enough = earlier.map_or(wanted, |it| it.min(wanted));
        self.aim(id, Goal::Capacity { wanted: enough, is_shown: false });
        Ok(Some(wanted))
    }

    /// Likewise the indexes of a pool's new VMs: above every one in use, so gaps stay.
    pub fn plan_indexes(&mut self, id: OrderId) -> Result<Option<Range<u32>>, Refused> {
        let Some(delta) = self.recheck(id)? else { return Ok(None) };
        let lowest = self.free_index.max(self.reserved_below);
        let mut offset = self.ordered_indexes().map(|it| it.end).fold(lowest, u32::max);
        for vm in self.members.keys().chain(&self.leaving) {
            let index = index_of(vm.name()).ok_or_else(|| {
                let (pool, vm) = (&self.spec.name, vm.name());
                Refused::Unsafe(format!("node group {pool} cannot grow: VM {vm} has no index"))
            })?;
            offset = offset.max(index.saturating_add(1));
        }
        // A new VM would take over the Node of an earlier one of its name, which is about to be deleted.
        let registered = self.sightings.keys().filter_map(|vm| index_of(vm.name()));
        let offset = registered.map(|index| index.saturating_add(1)).fold(offset, u32::max);
        let indexes = offset..offset.saturating_add(delta);
        self.aim(id, Goal::Indexes(indexes.clone()));
        Ok(Some(indexes))
    }

    /// Whether a reading has shown the capacity or the machines that the order asked for.
    pub fn is_met(&self, id: OrderId) -> bool {
        // A write that raises nothing leaves no trace, and can safely be sent again.
        let order = self.orders.get(&id).filter(|order| order.reused < order.delta);
        order.is_some_and(|it| matches!(it.goal, Some(Goal::Capacity { is_shown: true, .. })))
    }

    /// Whether a capacity was written for the order, and no reading has shown it.
    pub fn is_in_doubt(&self, id: OrderId) -> bool {
        self.orders.get(&id).and_then(Order::unshown_capacity).is_some()
    }

    /// The write is over. The next reading closes the order, and shows what is missing as failed.
    pub fn end_order(&mut self, id: OrderId, now: Ticket, failure: Option<Failure>) {
        if let Some(order) = self.orders.get_mut(&id) {
            order.end = Some((now, failure));
            self.is_stale = true;
        }
    }

    /// Azure made nothing. With a failure, each machine of the order shows as failed.
    pub fn drop_order(&mut self, id: OrderId, failure: Option<Failure>) {
        let Some(order) = self.orders.remove(&id) else { return };
        self.written_off += order.reused;
        if let Some(failure) = failure {
            self.add_unmade(id, order.delta, &failure);
        }
    }

    /// Stops waiting for machines that have not come. It never removes one.
    pub fn decrease(&mut self, delta: i32) -> Result<(), Refused> {
        let name = &self.spec.name;
        if delta >= 0 {
            let why = format!("node group {name} cannot shrink by {delta}: it must be below 0");
            return Err(Refused::Invalid(why));
        }
        let (target, mut left) = (self.target()?, delta.unsigned_abs());
        let machines = self.count(|id, member| self.is_staying(id, member));
        if left > target.saturating_sub(machines) {
            return Err(Refused::Unsafe(format!(
                "node group {name} cannot go from {target} by {delta}: it has {machines} machines"
            )));
        }
        while left > 0 && self.unmade.pop_last().is_some() {
            left -= 1;
        }
        for order in self.orders.values_mut().filter(|order| order.goal.is_none()) {
            let taken = left.min(order.delta);
            (order.delta, left) = (order.delta - taken, left - taken);
        }
        self.orders.retain(|_, order| order.delta > 0);
        self.written_off += left;
        Ok(())
    }

    pub(super) fn forget_write_offs(&mut self) {
        self.written_off = 0;
        self.orders.values_mut().for_each(|order| order.reused = 0);
    }

    pub(super) fn settle_orders(&mut self) {
        let shown = self.set.as_ref().and_then(|set| set.capacity);
        let has_floor = self.has_floor();
        for order in self.orders.values_mut() {
            if let Some(Goal::Capacity { wanted, is_shown }) = &mut order.goal {
                // The capacity may lag behind the list, or a deletion may have lowered it since.
                let newcomers = self.members.keys().filter(|it| !order.elders.contains(it)).count();
                let is_listed = newcomers >= order.delta as usize
                    && newcomers + order.elders.len() >= *wanted as usize;
                *is_shown |= shown >= Some(*wanted) || (has_floor && is_listed);
            }
        }
        let read = self.members_read.unwrap_or_default().min(self.set_read);
        let has_ended = |_: &OrderId, order: &mut Order| {
            order.end.as_ref().is_some_and(|(ended, _)| *ended < read)
        };
        for (id, order) in self.orders.extract_if(.., has_ended).collect::<Vec<_>>() {
            self.close(id, order);
        }
        if self.is_pool && self.ordered_indexes().next().is_none() {
            self.written_off = 0;
        }
    }

    fn close(&mut self, id: OrderId, order: Order) {
        let Some((_, Some(failure))) = order.end else { return };
        let mut missing = order.delta;
        for (machine, member) in &self.members {
            let is_its_own = match &order.goal {
                Some(Goal::Indexes(own)) => {
                    index_of(machine.name()).is_some_and(|it| own.contains(&it))
                }
                _ => !order.elders.contains(machine),
            };
            missing = missing.saturating_sub(is_its_own.into());
            if is_its_own && member.state == State::Failed {
                self.blamed.insert(machine.clone(), failure.clone());
            }
        }
        self.written_off += missing.min(self.vacancies());
        self.add_unmade(id, missing, &failure);
    }

    fn add_unmade(&mut self, OrderId(order): OrderId, count: u32, failure: &Failure) {
        let group = &self.spec.name;
        let ids = (0..count).map(|number| format!("{UNMADE}{group}/{order}-{number}"));
        self.unmade.extend(ids.map(|id| (id, failure.clone())));
    }

    /// Forgets an earlier attempt, and checks the order against the size as it is now.
    fn recheck(&mut self, id: OrderId) -> Result<Option<u32>, Refused> {
        let Some(order) = self.orders.get_mut(&id) else { return Ok(None) };
        order.goal = None;
        let delta = order.delta;
        self.written_off += std::mem::take(&mut order.reused);
        if let Some(capacity) = self.capacity() {
            // Machines may have come after all.
            let empty = capacity.saturating_sub(self.members.len() as u32);
            self.written_off = self.written_off.min(empty);
        }
        let size = (self.target()? - self.waiting()).saturating_add(delta);
        // What stays written off comes back with the write, and unmade machines do not.
        let returning = self.written_off - self.reusable(delta);
        let extra = returning.saturating_sub(self.unmade.len() as u32);
        self.check_maximum(size.saturating_add(extra), delta).map(|()| Some(delta))
    }

    /// A pool's write-offs belong to running deployments, and so cannot be used again.
    fn reusable(&self, delta: u32) -> u32 {
        if self.is_pool { 0 } else { delta.min(self.written_off) }
    }

    fn aim(&mut self, id: OrderId, goal: Goal) {
        if let Some(order) = self.orders.get_mut(&id) {
            (order.goal, order.elders) = (Some(goal), self.members.keys().cloned().collect());
        }
    }

    fn check_maximum(&self, size: u32, delta: u32) -> Result<(), Refused> {
        let (name, max) = (&self.spec.name, self.spec.max);
        if size > max {
            return Err(Refused::Unsafe(format!(
                "node group {name} cannot grow by {delta} to {size}: its maximum is {max}"
            )));
        }
        Ok(())
    }
}
