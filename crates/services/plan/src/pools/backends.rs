//! The addresses that a pool sends traffic to. Without a floating IP the security rules name those.

use std::collections::BTreeSet;
use std::net::IpAddr;

use azure::config::PoolType;
use azure::model::{Interface, Vm};
use azure::{Kind, ResourceId, Scope};
use foldhash::HashSet;
use reconcile::{Blocked, Step, View};

use super::by_interface::{machine_of, may_come_to_join};
use super::departures::Departures;
use super::member::Member;
use super::membership::{Backends, PoolMembership};
use super::roster::Roster;
use crate::input::Input;
use crate::node::{Membership, Node};

/// The machines of a pool of NICs are only read if a Service `needs_addresses`.
pub fn find<'a>(
    input: Input<'a>,
    view: &mut View<'a>,
    (roster, departures): (&Roster<'a>, &Departures<'a>),
    pool: &PoolMembership<'a>,
    needs_addresses: bool,
) -> Step<Backends> {
    let by_address = input.config.pool_type == PoolType::NodeIp;
    let (listed, found) = Default::default();
    let mut it = Finder { input, view, roster, departures, pool, listed, found, is_read: Ok(()) };
    it.note(pool.nodes.as_ref().map(drop).map_err(Clone::clone), true);
    let has_nics = !by_address || (pool.is_migrating(input.config) && pool.listed.is_empty());
    if needs_addresses && has_nics {
        let wanted = pool
            .nodes
            .iter()
            .flatten()
            .chain(&pool.unplaced)
            .filter(|_| !by_address && !pool.is_pre_configured);
        it.listed = pool.nics().collect();
        let seen = it.add_nodes(&wanted.map(|node| &*node.name).collect());
        it.add_others(&seen);
    }
    it.is_read?;
    let Backends { mut serving, mut leaving, unread } = it.found;
    // The members that cannot be read may be those that have entries and no Node.
    if let Some(group) = input.network.group().filter(|_| unread.is_some()) {
        let recorded = input.memory.ledger.nodes.keys().filter(|it| !roster.present.contains(it));
        serving.extend(recorded.filter(|it| group.rules_at(**it).any(|rule| rule.is_ours)));
    }
    if by_address {
        serving.extend(pool.members.iter().map(|(address, _)| address));
        serving.extend(departures.kept.get(&pool.id).into_iter().flatten());
    }
    leaving.extend(pool.listed.iter().map(|(address, _)| address));
    leaving.extend(pool.joining(input.observed).into_iter().flatten());
    let staying: HashSet<_> = serving.iter().filter(|_| !leaving.is_empty()).collect();
    leaving.retain(|address| !staying.contains(address));
    // A Node gets its share of connections until it has left, so closing it sooner would drop them.
    serving.extend(leaving.extract_if(.., |address| roster.present.contains(address)));
    for addresses in [&mut serving, &mut leaving] {
        addresses.retain(|address| input.network.may_be_a_machines(*address));
    }
    Ok(Backends { serving, leaving, unread })
}

struct Finder<'f, 'a> {
    input: Input<'a>,
    view: &'f mut View<'a>,
    roster: &'f Roster<'a>,
    departures: &'f Departures<'a>,
    pool: &'f PoolMembership<'a>,
    listed: HashSet<ResourceId>,
    found: Backends,
    /// All reads are asked for in one plan, so a wait ends no search.
    is_read: Step<()>,
}

impl<'a> Finder<'_, 'a> {
    /// Adds every address of the Nodes that are in the pool or about to be, as upstream lists them.
    /// Returns the machines and members that have Nodes.
    fn add_nodes(&mut self, wanted: &HashSet<&str>) -> HashSet<&'a ResourceId> {
        let (input, mut seen) = (self.input, HashSet::default());
        // An excluded Node outside the cluster's group may be beyond our rights.
        let is_due = |node: &&Node| {
            node.membership != Membership::Leaves
                || node.machine().is_none_or(|it| it.is_in(&input.config.group))
        };
        for node in input.cluster.nodes.values().filter(is_due) {
            let may_join = wanted.contains(&*node.name);
            seen.extend(node.machine());
            let added = machine_of(self.view, node).and_then(|vm| {
                let Some(vm) = vm else { return Ok(()) };
                seen.insert(&vm.id);
                seen.extend(self.add(vm, &node.addresses, may_join)?.map(Member::id));
                Ok(())
            });
            // One list that cannot be read must not keep the rules of all Nodes from changing.
            let is_draining = node.is_leaving && node.membership != Membership::Leaves;
            let may_be_in = may_join
                || is_draining
                || node.machine().is_some_and(|it| self.listed.contains(it));
            self.found
                .serving
                .extend(node.addresses.iter().filter(|_| added.is_err() && may_be_in));
            self.note(added, may_be_in && node.addresses.is_empty());
        }
        seen
    }

    /// A member without a Node comes and goes unannounced, so it is read again and again.
    fn add_others(&mut self, seen: &HashSet<&'a ResourceId>) {
        let listed = self.listed.iter().filter(|id| !seen.contains(id)).cloned();
        for member in listed.collect::<BTreeSet<_>>() {
            let vms = member.is(Kind::INTERFACE).then(|| Scope::Vms(member.group()));
            for scope in vms.into_iter().chain([Member::scope_of(&member)]) {
                let read = self.view.confirm(&scope, member.as_str());
                self.note(read, member.is_in(&self.input.config.group));
            }
        }
        let (roster, lingering) = (self.roster, &self.departures.lingering);
        let all = self.view.all::<Vm>(Scope::holds_machines).map(|vm| &vm.id);
        let others = all.chain(lingering.keys()).filter(|id| !seen.contains(id));
        for id in others.collect::<BTreeSet<_>>() {
            let added = self.view.get::<Vm>(&Scope::of_machine(id), id).and_then(|vm| {
                let member = vm.map_or(Ok(None), |vm| self.add(vm, &[], false))?;
                member.into_iter().for_each(|it| self.view.watch(&it.scope(), it.id()));
                Ok(())
            });
            let known =
                roster.former.get(id).filter(|_| added.is_err() && lingering.contains_key(id));
            self.found.serving.extend(known.into_iter().flatten());
            self.note(added, known.is_none() && self.listed.contains(id));
        }
    }

    /// Takes up a read. If it has failed, that counts only where it `hides_addresses` of the pool.
    fn note(&mut self, read: Step<()>, hides_addresses: bool) {
        match read {
            Err(Blocked::Refuse(problem)) if hides_addresses => self.found.unread = Some(problem),
            Ok(()) | Err(Blocked::Refuse(_)) => {}
            waiting => self.is_read = waiting,
        }
    }

    /// Returns the machine's member if it may get traffic. `shown` has its Node's addresses.
    fn add(&mut self, vm: &'a Vm, shown: &[IpAddr], may_join: bool) -> Step<Option<Member<'a>>> {
        let Some(member) = Member::of_machine(self.view, vm)? else { return Ok(None) };
        let (pool, leaves) = (self.pool, self.departures.lingering.get(&vm.id).copied());
        let pending = self.input.observed.pending.get(member.id());
        // A migration takes the pool off a NIC and keeps its address, which a later read of the pool will show.
        let config = self.input.config;
        let migrates = config.pool_type == PoolType::NodeIp && config.migrate_to_ip_pools;
        let is_in = member.names(&pool.id)
            || (migrates && self.listed.contains(member.id()))
            || pending.is_some_and(|it| it.joined_pools.contains(&pool.id))
            || (may_join && may_come_to_join(self.input, member, pool));
        // A write under way does not show what it takes the machine out of.
        let was_in = leaves.is_some() || self.listed.contains(member.id());
        if !(is_in || (was_in && member.is_changing())) {
            return Ok(None);
        }
        let mut addresses = match self.roster.former.get(&vm.id) {
            _ if !shown.is_empty() => shown.to_vec(),
            Some(former) => former.clone(),
            None => self.read_addresses(member)?,
        };
        addresses.extend(member.address(pool.family).filter(|it| !addresses.contains(it)));
        let serves = is_in && (pool.is_pre_configured || leaves != Some(true));
        (if serves { &mut self.found.serving } else { &mut self.found.leaving }).extend(addresses);
        Ok(Some(member))
    }

    fn read_addresses(&mut self, member: Member<'a>) -> Step<Vec<IpAddr>> {
        let nics = match (member, member.id().parent()) {
            (Member::Nic(nic), _) => vec![nic],
            (_, set) => {
                let (scope, id) = (Scope::InstanceInterfaces(set.unwrap_or_default()), member.id());
                let nics = self.view.children::<Interface>(&scope, id, "networkInterfaces")?;
                // The list may be older than the instance.
                if nics.is_empty() {
                    self.view.confirm(&scope, id.as_str())?;
                }
                nics
            }
        };
        let configurations = nics.into_iter().flat_map(|it| &*it.properties.ip_configurations);
        Ok(configurations.filter_map(|it| it.properties.address()).collect())
    }
}
