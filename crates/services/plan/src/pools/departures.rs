//! The Nodes that are excluded or gone: which machines leave the pools, and which the brake keeps.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use azure::config::PoolType;
use azure::model::Vm;
use azure::{ResourceId, Scope};
use foldhash::HashSet;
use reconcile::brake::{Directory, Loss, Trace, Verdict, set_of};
use reconcile::{Step, View};

use super::member::Member;
use super::membership::PoolMembership;
use super::roster::Roster;
use crate::input::Input;
use crate::node::{Membership, Node};

#[derive(Default)]
pub struct Departures<'a> {
    /// The machines to take out of pools of NICs now.
    pub leavers: Vec<Leaver<'a>>,
    /// The excluded or Node-less machines that may be in a pool of NICs, each with whether it is to leave.
    pub lingering: BTreeMap<ResourceId, bool>,
    /// The instances and NICs that are to be out of those pools, whether or not their write has been sent.
    pub going: HashSet<&'a ResourceId>,
    /// The addresses without a Node that stay in each pool of addresses.
    pub kept: BTreeMap<ResourceId, BTreeSet<IpAddr>>,
    pub verdict: Verdict,
    pub strays: BTreeSet<ResourceId>,
}

pub struct Leaver<'a> {
    pub member: Member<'a>,
    pub pools: Vec<ResourceId>,
    /// `None` if it is gone.
    pub node: Option<&'a Node>,
    machine: ResourceId,
}

pub fn find<'a>(
    input: Input<'a>,
    view: &mut View<'a>,
    roster: &Roster<'a>,
    pools: &[&PoolMembership<'a>],
) -> Departures<'a> {
    match input.config.pool_type {
        _ if pools.is_empty() => {
            Departures { verdict: Verdict::nothing_at_stake(), ..Departures::default() }
        }
        PoolType::NodeIp => judge_addresses(input, view, roster, pools),
        PoolType::NodeIpConfiguration => judge_machines(input, view, roster, pools),
    }
}

fn judge<'a>(
    input: Input<'a>,
    view: &mut View<'a>,
    roster: &Roster<'a>,
    losses: impl Iterator<Item = Loss>,
) -> Verdict {
    let present = |view: &mut View<'a>| {
        input.cluster.nodes.values().filter_map(|node| node.find_machine(view).ok()?).collect()
    };
    // A Node that was in none of the pools counts too.
    let gone = roster.former.keys().map(|machine| loss_of(roster, machine));
    let percent = input.memory.policy.brake_percent;
    input.memory.brake.judge(view, &gone.chain(losses).collect(), percent, present)
}

fn loss_of(roster: &Roster<'_>, machine: &ResourceId) -> Loss {
    let was_seen = roster.former.contains_key(machine) && !roster.unwatched.contains(machine);
    Loss { trace: Trace::Machine(machine.clone()), was_seen }
}

/// Judges the members of pools of addresses that no Node has, by name or by address.
fn judge_addresses<'a>(
    input: Input<'a>,
    view: &mut View<'a>,
    roster: &Roster<'a>,
    pools: &[&PoolMembership<'a>],
) -> Departures<'a> {
    let (recorded, mut losses) = (&input.memory.ledger.nodes, Vec::new());
    let (mut kept, mut directory) = (BTreeMap::<_, BTreeSet<_>>::new(), None);
    for pool in pools {
        let is_absent = |address: &IpAddr| !roster.present.contains(address);
        let listed = pool.listed.iter().filter(|(address, it)| {
            is_absent(address) && !input.cluster.nodes.contains_key(&*it.name)
        });
        let joining = pool.joining(input.observed).into_iter().flatten().copied();
        let unlisted = pool.is_migrating(input.config).then(|| recorded.keys().copied());
        let unlisted = unlisted.into_iter().flatten().chain(joining).filter(is_absent);
        for address in listed.map(|(address, _)| *address).chain(unlisted) {
            let machine = recorded.get(&address).and_then(Option::as_ref);
            let may_be_silent = match machine {
                _ if roster.silent.is_empty() => false,
                Some(machine) => roster.silent.contains(machine),
                None => directory
                    .get_or_insert_with(|| Directory::read(view, std::iter::empty()))
                    .machine_at(address)
                    .map_or(true, |it| it.is_some_and(|it| roster.silent.contains(it))),
            };
            if may_be_silent {
                kept.entry(pool.id.clone()).or_default().insert(address);
                continue;
            }
            let unseen = Loss { trace: Trace::Address(address), was_seen: false };
            losses.push((&pool.id, address, machine.map_or(unseen, |it| loss_of(roster, it))));
        }
    }
    let verdict = judge(input, view, roster, losses.iter().map(|(.., loss)| loss.clone()));
    for (pool, address, _) in losses.into_iter().filter(|(.., loss)| verdict.keeps(loss)) {
        kept.entry(pool.clone()).or_default().insert(address);
    }
    Departures { kept, verdict, ..Departures::default() }
}

/// Judges the machines in pools of NICs whose Nodes are excluded or gone.
fn judge_machines<'a>(
    input: Input<'a>,
    view: &mut View<'a>,
    roster: &Roster<'a>,
    pools: &[&PoolMembership<'a>],
) -> Departures<'a> {
    let mut it = Departures::default();
    let drains = pools.iter().all(|pool| super::drain::is_possible(input, pool));
    let Ok((present, mut candidates)) = present_and_excluded(input, view, drains) else {
        // Without every Node's machine, none can be called Node-less.
        it.lingering.extend(roster.former.keys().map(|machine| ((*machine).clone(), false)));
        return it;
    };
    let counted = input.memory.ledger.brake.keys().filter_map(Trace::machine);
    let departed = roster.former.keys().copied().chain(&input.memory.expired_strays).chain(counted);
    let departed: BTreeSet<_> = departed.filter(|id| !present.contains(*id)).collect();
    candidates.extend(departed.into_iter().map(|id| (id.clone(), None)));

    let is_managed = |id: &ResourceId| pools.iter().any(|pool| pool.id == *id);
    let (mut leavers, mut found) = (Vec::new(), Vec::new());
    for (machine, node) in candidates {
        match Member::of_machine_id(view, &machine) {
            Ok(Some(member)) => {
                found.push((member.id(), node.is_none().then(|| loss_of(roster, &machine))));
                let pools: Vec<_> = member.pools().filter(|id| is_managed(id)).cloned().collect();
                if !pools.is_empty() {
                    leavers.push(Leaver { member, pools, node, machine });
                } else if view.is_pending(member.id()) || member.is_changing() {
                    // A write under way may yet put it in, and does not show what it takes it out of.
                    it.lingering.insert(machine, node.is_some());
                }
            }
            Ok(None) if node.is_some() => view.watch(&Scope::of_machine(&machine), &machine),
            Ok(None) => {}
            Err(_) => drop(it.lingering.insert(machine, false)),
        }
    }
    it.strays = strays(view, &present, is_managed);

    let loss = |it: &Leaver<'_>| it.node.is_none().then(|| loss_of(roster, &it.machine));
    it.verdict = judge(input, view, roster, leavers.iter().filter_map(loss));
    found.retain(|(_, loss)| !loss.as_ref().is_some_and(|loss| it.verdict.keeps(loss)));
    it.going = found.into_iter().map(|(member, _)| member).collect();
    for leaver in leavers {
        let leaves = !loss(&leaver).is_some_and(|loss| it.verdict.keeps(&loss));
        it.lingering.insert(leaver.machine.clone(), leaves);
        // A Node usually goes because its machine did, which a fresh read shows.
        let mut is_there = || view.confirm(&leaver.member.scope(), leaver.machine.as_str()).is_ok();
        if leaves && (leaver.node.is_some() || is_there()) && !leaver.member.is_unwritable() {
            it.leavers.push(leaver);
        }
    }
    it
}

type Candidates<'a> = Vec<(ResourceId, Option<&'a Node>)>;

/// The machines that have Nodes, and those of them that are to leave.
fn present_and_excluded<'a>(
    input: Input<'a>,
    view: &mut View<'a>,
    drains: bool,
) -> Step<(HashSet<ResourceId>, Candidates<'a>)> {
    let (mut present, mut excluded) = (HashSet::default(), Vec::new());
    for node in input.cluster.nodes.values() {
        let id = node.find_machine(view)?;
        // The machines of Nodes outside the cluster's group may be beyond our rights, and never joined.
        let leaves = |id: &&ResourceId| {
            (node.membership == Membership::Leaves
                || (node.membership == Membership::Draining && !drains))
                && id.is_in(&input.config.group)
        };
        excluded.extend(id.as_ref().filter(leaves).map(|id| (id.clone(), Some(node))));
        let namesakes = node.ambiguity(view).into_iter().flat_map(|(all, _)| all);
        present.extend(id.into_iter().chain(namesakes));
    }
    Ok((present, excluded))
}

/// Only the sets that have Nodes are the cluster's. Any other machine was put in the pool by its owner.
fn strays(
    view: &mut View<'_>,
    present: &HashSet<ResourceId>,
    is_managed: impl Fn(&ResourceId) -> bool,
) -> BTreeSet<ResourceId> {
    let (with_node, without): (Vec<&Vm>, Vec<&Vm>) =
        view.all::<Vm>(Scope::holds_machines).partition(|vm| present.contains(&vm.id));
    let sets: BTreeSet<_> =
        with_node.into_iter().filter(|_| !without.is_empty()).filter_map(set_of).collect();
    let in_our_sets =
        without.into_iter().filter(|vm| set_of(vm).is_some_and(|set| sets.contains(&set)));
    let mut is_member = |vm| {
        Member::of_machine(view, vm)
            .is_ok_and(|it| it.is_some_and(|it| it.pools().any(&is_managed)))
    };
    in_our_sets.filter(|vm| is_member(vm)).map(|vm| vm.id.clone()).collect()
}
