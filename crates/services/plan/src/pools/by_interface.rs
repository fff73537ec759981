//! Pools that machines join by naming them on a NIC.

use std::collections::{BTreeMap, BTreeSet};

use azure::ResourceId;
use azure::config::Sku;
use azure::model::{State, Vm};
use foldhash::HashSet;
use reconcile::{Drift, Notice, Step, View};

use super::member::{Member, Slot};
use super::membership::{Fill, Join, PoolMembership};
use crate::input::Input;
use crate::names;
use crate::node::Node;
use crate::output::MemberState;

const NOT_JOINED: &str = "UpdateLoadBalancerFailed";

/// Where a machine stands toward a pool that its Node should be in.
enum Prospect {
    In,
    Joins(Slot),
    /// It may be able to later.
    NotNow,
    Cannot(String),
}

/// Finds the machines that are to join, and whether any is in. Those that are `going` are meant to leave.
pub fn fill<'a>(
    input: Input<'a>,
    view: &mut View<'a>,
    pool: &mut PoolMembership<'a>,
    going: &HashSet<&ResourceId>,
    notices: &mut BTreeSet<(String, Notice)>,
) {
    let listed: HashSet<_> = pool.nics().collect();
    let nodes = if pool.is_pre_configured { Ok(Vec::new()) } else { pool.nodes.clone() };
    pool.is_read = nodes.as_ref().map(drop).map_err(Clone::clone);
    let is_busy = input.observed.pending.values().any(|effect| effect.scope.holds_machines());
    let mut filler = Filler {
        input,
        view,
        pool,
        notices,
        listed,
        is_busy,
        models: BTreeMap::new(),
        seen: HashSet::default(),
        may_shrink: false,
    };
    for node in nodes.unwrap_or_default() {
        if let Err(blocked) = filler.add(node) {
            let mut known = filler.pool.is_read.clone().err();
            blocked.add_to(&mut known);
            filler.pool.is_read = known.map_or(Ok(()), Err);
        }
    }
    let Filler { view, pool, listed, seen, may_shrink, .. } = filler;
    pool.lacks_nodes = !pool.is_pre_configured
        && pool.is_read.is_ok()
        && pool.known_members.values().all(|it| *it == MemberState::Joining)
        && pool.listed.is_empty();
    // Of the members that are no Nodes of ours to look after, only the load balancer tells.
    let is_leaving =
        |id| input.observed.pending.get(id).is_some_and(|it| it.left_pools.contains(&pool.id));
    let others = listed.iter().filter(|id| !seen.contains(id) && !is_leaving(id));
    for id in BTreeSet::from_iter(others.filter(|_| pool.fill < Fill::Confirmed)) {
        // A read of the machine is newer than the load balancer's list, which also has those that are joining.
        let member = Member::read(input.observed, id).map(|it| it.filter(|it| it.names(&pool.id)));
        pool.fill = pool.fill.max(match member {
            _ if pool.fill == Fill::Confirmed => break,
            None if pool.is_pre_configured => Fill::Confirmed,
            Some(None) => Fill::Empty,
            Some(Some(member)) if !member.state().is_busy() => Fill::Confirmed,
            _ => {
                view.watch(&Member::scope_of(id), id);
                Fill::Changing
            }
        });
    }
    // The end of an earlier Service may be taking out one that would be left in now.
    let is_dropped = |id| {
        let member = Member::read(input.observed, id).flatten();
        is_leaving(id) || member.is_some_and(|it| it.is_changing() && !it.names(&pool.id))
    };
    let staying = listed.iter().filter(|id| !seen.contains(id) && !going.contains(id));
    let dropped = BTreeSet::from_iter(staying.filter(|id| is_dropped(id)));
    for id in dropped.iter().filter(|id| !is_leaving(id)) {
        view.watch(&Member::scope_of(id), id);
    }
    let may_shrink = may_shrink || !dropped.is_empty();
    if !pool.listed.is_empty() || (may_shrink && pool.fill == Fill::Confirmed) {
        pool.fill = Fill::Changing;
    }
}

struct Filler<'f, 'a> {
    input: Input<'a>,
    view: &'f mut View<'a>,
    pool: &'f mut PoolMembership<'a>,
    notices: &'f mut BTreeSet<(String, Notice)>,
    /// The instances and NICs that the load balancer lists in the pool.
    listed: HashSet<ResourceId>,
    /// A machine is being written.
    is_busy: bool,
    /// For each scale set: whether its machines wait for its model to join.
    models: BTreeMap<&'a ResourceId, bool>,
    seen: HashSet<&'a ResourceId>,
    /// A write that is under way takes out a machine which should be in.
    may_shrink: bool,
}

impl<'a> Filler<'_, 'a> {
    fn add(&mut self, node: &'a Node) -> Step<()> {
        if let Some((_, why)) = node.ambiguity(self.view) {
            self.warn(node, NOT_JOINED, why);
        }
        let Some(vm) = machine_of(self.view, node)? else { return Ok(()) };
        let (member, model) = (Member::of_machine(self.view, vm), self.view.scale_set(vm));
        let waits_for_model =
            model?.is_some_and(|model| self.add_model(Member::Model(model), node));
        let Some(member) = member? else { return Ok(()) };
        self.seen.insert(member.id());
        let pending = self.input.observed.pending.get(member.id());
        let prospect = prospect(self.input, member, self.pool);
        // A write that another process sent may be taking it out.
        self.may_shrink |= !matches!(prospect, Prospect::In)
            && member.is_changing()
            && self.listed.contains(member.id());
        let fill = match prospect {
            Prospect::In => {
                // If its operation fails, it blocks the load balancer.
                if member.is_changing()
                    && (matches!(member, Member::Nic(_)) || self.pool.fill < Fill::Confirmed)
                {
                    self.view.watch(&member.scope(), member.id());
                }
                let is_in_doubt = self.note_present(member);
                let is_leaving = pending.is_some_and(|it| it.left_pools.contains(&self.pool.id));
                self.may_shrink |= is_leaving;
                if is_leaving {
                    Fill::Coming
                } else if is_in_doubt || member.state().is_busy() {
                    Fill::Changing
                } else {
                    Fill::Confirmed
                }
            }
            Prospect::Joins(slot) if self.is_to_rejoin(member, node) => {
                if !waits_for_model {
                    self.pool.joins.push(Join { member, slot, node });
                }
                Fill::Coming
            }
            Prospect::Joins(_) => Fill::Empty,
            Prospect::NotNow => {
                self.view.watch(&member.scope(), member.id());
                if member.is_changing() { Fill::Coming } else { Fill::Empty }
            }
            Prospect::Cannot(why) => {
                self.warn(node, NOT_JOINED, format!("not in {}: {why}", self.pool.id.short()));
                Fill::Empty
            }
        };
        self.pool.fill = self.pool.fill.max(fill);
        Ok(())
    }

    /// New instances start with the model, so it joins before those that exist. Returns whether they wait for it.
    fn add_model(&mut self, model: Member<'a>, node: &'a Node) -> bool {
        if let Some(waits) = self.models.get(model.id()) {
            return *waits;
        }
        let prospect = prospect(self.input, model, self.pool);
        match prospect {
            Prospect::Joins(slot) => self.pool.joins.push(Join { member: model, slot, node }),
            Prospect::NotNow => self.view.watch(&model.scope(), model.id()),
            Prospect::In | Prospect::Cannot(_) => {}
        }
        let waits = matches!(prospect, Prospect::Joins(_))
            && !self.input.memory.failing_models.contains(model.id());
        *self.models.entry(model.id()).or_insert(waits)
    }

    /// Machines are listed seldom, but the load balancer is read every drift period. If it no longer
    /// lists a machine that named the pool, that machine is read again. Returns whether that read is awaited.
    fn note_present(&mut self, member: Member<'a>) -> bool {
        let before = match self.state_before(member) {
            Some(MemberState::Joining) => MemberState::Joined,
            before => before.unwrap_or(MemberState::Found),
        };
        let about = || format!("{} in {}", member.id(), self.pool.id);
        let mut is_read = |scope| self.view.confirm(&scope, &about()).is_ok();
        let state = match before {
            _ if self.listed.contains(member.id()) => Some(MemberState::Listed),
            // Machines that join together share one read.
            MemberState::Joined if self.is_busy || !is_read(self.input.balancer_scope()) => {
                Some(before)
            }
            MemberState::Found if !is_read(self.input.balancer_scope()) => None,
            MemberState::Unlisted => Some(before),
            _ => is_read(member.scope()).then_some(MemberState::Unlisted),
        };
        self.pool.known_members.insert(member.id().clone(), state.unwrap_or(before));
        state.is_none()
    }

    /// A machine that was in the pool and is not any more has been taken out by hand.
    fn is_to_rejoin(&mut self, member: Member<'a>, node: &Node) -> bool {
        if let None | Some(MemberState::Joining | MemberState::Found) = self.state_before(member) {
            self.pool.known_members.insert(member.id().clone(), MemberState::Joining);
            return true;
        }
        self.pool.known_members.insert(member.id().clone(), MemberState::Joined);
        let (reason, outcome) = match self.input.memory.policy.drift {
            Drift::Repair => ("DriftRepaired", "it is being put back"),
            Drift::Report => ("DriftDetected", "--drift=report leaves it out"),
            Drift::Off => return false,
        };
        self.warn(
            node,
            reason,
            format!("its machine was taken out of {}; {outcome}", self.pool.id.short()),
        );
        self.input.memory.policy.drift == Drift::Repair
    }

    fn state_before(&self, member: Member<'_>) -> Option<MemberState> {
        self.input.memory.members.get(&self.pool.id)?.get(member.id()).copied()
    }

    fn warn(&mut self, node: &Node, reason: &'static str, message: String) {
        self.notices.insert((node.name.clone(), Notice { reason, message }));
    }
}

/// Whether a machine that should be in the pool can join it, now or once its present write has ended.
pub fn may_come_to_join(input: Input<'_>, member: Member<'_>, pool: &PoolMembership<'_>) -> bool {
    let now = prospect(input, member, pool);
    let is_deferred = matches!(now, Prospect::NotNow) && member.is_changing();
    matches!(if is_deferred { once_writable(input, member, pool) } else { now }, Prospect::Joins(_))
}

pub fn machine_of<'a>(view: &mut View<'a>, node: &Node) -> Step<Option<&'a Vm>> {
    node.find_machine(view)?.map_or(Ok(None), |id| view.machine(&id))
}

fn prospect(input: Input<'_>, member: Member<'_>, pool: &PoolMembership<'_>) -> Prospect {
    if member.names(&pool.id) {
        return Prospect::In;
    }
    // Writing a Failed NIC is what mends it, and our own write may have left it so.
    if (member.is_unwritable() && member.state() != State::Failed) || member.is_off() {
        return Prospect::NotNow;
    }
    once_writable(input, member, pool)
}

/// Whether a machine that is not in the pool could join it, whatever its state.
fn once_writable(input: Input<'_>, member: Member<'_>, pool: &PoolMembership<'_>) -> Prospect {
    let Some((slot, configuration)) = member.slot(pool.family) else {
        return Prospect::Cannot(format!(
            "its primary NIC has no {} configuration to use",
            pool.family
        ));
    };
    let mut balancers = configuration.properties.pools.iter().filter_map(|link| link.id.parent());
    let is_another = |it: &ResourceId| names::stem(it) != names::stem(&pool.balancer);
    match balancers.find(is_another).filter(|_| input.config.sku == Sku::Standard) {
        Some(other) => {
            Prospect::Cannot(format!("its NIC is behind load balancer {}", other.name()))
        }
        None => Prospect::Joins(slot),
    }
}
