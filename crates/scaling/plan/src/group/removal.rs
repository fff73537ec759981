//! Scale-downs: which machines may go.

use std::collections::BTreeMap;
use std::time::Instant;

use azure::ResourceId;
use azure::model::State;

use super::{Ground, Group, NodeRef, Refused};
use crate::vm_name::split_name;
use crate::{Leaver, Member};

impl Group {
    /// Takes all of the Nodes out of the size, or none. Returns the machines to delete.
    pub fn doom(&mut self, nodes: &[NodeRef], now: Instant) -> Result<Vec<ResourceId>, Refused> {
        self.target()?;
        let mut grounds = BTreeMap::new();
        for node in nodes.iter().filter(|node| !node.is_unmade_of(&self.spec.name)) {
            grounds.extend(self.machine_to_delete(node, now)?);
        }
        let machines: Vec<_> = grounds.keys().cloned().collect();
        self.doomed.extend(grounds);
        self.check_minimum(&machines, now).inspect_err(|_| self.reprieve(&machines))?;
        self.unsent.extend(machines.iter().cloned());
        for node in nodes {
            self.unmade.remove(&node.provider_id);
            self.claim(node, now);
        }
        Ok(machines)
    }

    /// Keeps a call's doomed machines out of other calls' requests. Returns those that have Nodes to drain.
    pub fn hold_for_drain(&mut self, nodes: &[NodeRef], doomed: &[ResourceId]) -> Vec<Leaver> {
        let leaver = |node: &NodeRef| {
            let machine = node.machine().filter(|it| !node.is_stand_in && doomed.contains(it))?;
            Some(Leaver { machine, node: node.name.clone(), interfaces: Vec::new() })
        };
        self.draining.extend(doomed.iter().cloned());
        nodes.iter().filter_map(leaver).collect()
    }

    pub fn end_drain(&mut self, machines: &[ResourceId]) {
        self.draining.retain(|id| !machines.contains(id));
    }

    /// Whether each of these Nodes is in the last reading, or needs none.
    pub fn lists(&self, nodes: &[NodeRef]) -> bool {
        nodes.iter().filter_map(NodeRef::machine).all(|id| self.members.contains_key(&id))
    }

    /// The doomed machines that nobody has taken up yet, so that they can share one request.
    pub fn take_unsent(&mut self) -> Vec<ResourceId> {
        self.unsent.extract_if(.., |id| !self.draining.contains(id)).collect()
    }

    /// Those of these doomed machines that are still to be deleted, after a fresh reading.
    /// The others are reprieved: nobody here would see a deletion of theirs fail.
    pub fn confirm(
        &mut self,
        machines: &[ResourceId],
        now: Instant,
    ) -> Result<Vec<ResourceId>, Refused> {
        let (due, others): (Vec<_>, Vec<_>) = machines.iter().cloned().partition(|id| {
            self.members.get(id).is_some_and(|member| member.state != State::Deleting)
                && !self.has_revived(id, now)
        });
        self.reprieve(&others);
        self.check_minimum(&due, now).map(|()| due)
    }

    /// Whether a machine that was to go without a drain has since registered or recovered.
    pub fn has_revived(&self, id: &ResourceId, now: Instant) -> bool {
        let Some(member) = self.members.get(id) else { return false };
        let is_sound = self.failure(id, member, now).is_none();
        match self.doomed.get(id) {
            Some(Ground::Unregistered) => is_sound && self.has_node(id, now),
            Some(Ground::Failed) => is_sound,
            Some(Ground::Drained) | None => false,
        }
    }

    /// Their deletion failed: they count again, and the autoscaler can ask again.
    pub fn reprieve(&mut self, machines: &[ResourceId]) {
        for id in machines {
            self.doomed.remove(id);
            self.unsent.remove(id);
        }
    }

    /// Whether none of them counts any more.
    pub fn has_let_go(&self, machines: &[ResourceId]) -> bool {
        machines.iter().all(|id| self.members.get(id).is_none_or(|it| self.is_going(id, it)))
    }

    /// `None` for one that is gone or going already.
    fn machine_to_delete(
        &self,
        node: &NodeRef,
        now: Instant,
    ) -> Result<Option<(ResourceId, Ground)>, Refused> {
        let (NodeRef { name, provider_id, .. }, group) = (node, &self.spec.name);
        let foreign = || {
            Refused::Foreign(format!("Node {name} ({provider_id}) is not in node group {group}"))
        };
        let id = node.machine().ok_or_else(foreign)?;
        let Some((id, member)) = self.members.get_key_value(&id) else {
            let was_ours = self.is_parent_of(&id) || self.sightings.contains_key(&id);
            return if was_ours { Ok(None) } else { Err(foreign()) };
        };
        if self.is_going(id, member) {
            return Ok(None);
        }
        let ground = match self.failure(id, member, now) {
            _ if !node.is_stand_in => Ground::Drained,
            Some(_) => Ground::Failed,
            None => Ground::Unregistered,
        };
        if matches!(ground, Ground::Unregistered) && self.has_node(id, now) {
            return Err(Refused::Unsafe(format!(
                "{provider_id} of node group {group} is not unregistered: a Node has that provider \
                 ID, if case is ignored"
            )));
        }
        if node.is_stand_in && self.may_be_a_neighbours(id, now) {
            return Err(Refused::Unsafe(format!(
                "VM {} may belong to another cluster: node group {group} has VMs of several name \
                 prefixes, and none with this one is a Node",
                id.name()
            )));
        }
        Ok(Some((id.clone(), ground)))
    }

    /// A pool is known by a tag, which another cluster in the resource group can use too.
    fn may_be_a_neighbours(&self, vm: &ResourceId, now: Instant) -> bool {
        let stem = |id: &ResourceId| split_name(id).map(|(stem, _)| stem);
        let (alike, others): (Vec<_>, Vec<_>) =
            self.members.keys().partition(|id| stem(id) == stem(vm));
        self.is_pool && !others.is_empty() && !alike.iter().any(|id| self.has_node(id, now))
    }

    /// Only working machines count towards the minimum, and so a failed one may always go.
    fn check_minimum(&self, doomed: &[ResourceId], now: Instant) -> Result<(), Refused> {
        let is_broken = |id: &ResourceId, member: &Member| {
            self.failure(id, member, now).is_some()
                || (member.state == State::Failed && !self.has_node(id, now))
        };
        let is_working = |id: &&ResourceId| {
            self.members.get(id).is_some_and(|it| !is_broken(id, it) && !self.is_evicted(it))
        };
        let working = doomed.iter().filter(is_working).count();
        let broken = self.count(|id, member| self.is_staying(id, member) && is_broken(id, member));
        // What is only ordered, or still being made, may never come.
        let present = self.count(|id, member| {
            let has_come = member.state != State::Changing || self.has_node(id, now);
            has_come && self.is_staying(id, member) && !is_broken(id, member)
        });
        let left = present.min(self.target()?.saturating_sub(broken + self.unmade.len() as u32));
        let (name, min) = (&self.spec.name, self.spec.min);
        if working > 0 && left < min {
            return Err(Refused::Unsafe(format!(
                "node group {name} cannot lose {working} to be left with {left}: its minimum is {min}"
            )));
        }
        Ok(())
    }
}
