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
    let wanted = pool.nodes.as_ref().map_err(Clone::clone)?;
    let by_address = input.config.pool_type == PoolType::NodeIp;
    let (listed, found) = Default::default();
    let mut it = Finder { input, view, roster, departures, pool, listed, found };
    if needs_addresses
        && (!by_address || (pool.is_migrating(input.config) && pool.listed().next().is_none()))
    {
        let wanted = wanted.iter().filter(|_| !by_address && !pool.is_pre_configured);
        it.add_machines(&wanted.map(|node| &*node.name).collect())?;
    }
    let Backends { mut serving, mut leaving, unread } = it.found;
    if by_address {
        serving.extend(pool.members.iter().filter_map(|member| member.properties.address()));
        serving.extend(departures.kept.get(&pool.id).into_iter().flatten());
    }
    let pending = input.observed.pending.get(&pool.balancer);
    let joining = pending.filter(|it| it.joined_pools.contains(&pool.id)).map(|it| &it.addresses);
    leaving.extend(pool.listed().map(|(address, _)| address));
    leaving.extend(joining.into_iter().flatten());
    let staying: HashSet<_> = serving.iter().filter(|_| !leaving.is_empty()).collect();
    leaving.retain(|address| !staying.contains(address));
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
}

impl<'a> Finder<'_, 'a> {
    /// Adds every address of the machines that are in the pool or about to be, as upstream lists them.
    fn add_machines(&mut self, wanted: &HashSet<&str>) -> Step<()> {
        self.listed = self.pool.nics().collect();
        let mut seen = HashSet::default();
        // An excluded Node's machine is among those that linger, if it is ours to read.
        let is_due = |node: &&Node| {
            node.membership != Membership::Leaves
                || node.machine().is_none_or(|it| self.departures.lingering.contains_key(it))
        };
        for node in Vec::from_iter(self.input.cluster.nodes.values().filter(is_due)) {
            let may_join = wanted.contains(&*node.name);
            let added = machine_of(self.view, node).and_then(|vm| {
                let Some(vm) = vm else { return Ok(()) };
                seen.insert(&vm.id);
                seen.extend(self.add(vm, &node.addresses, may_join)?.map(Member::id));
                Ok(())
            });
            self.unless_unreadable(added, if may_join { &node.addresses } else { &[] })?;
        }
        // A member without a Node comes and goes unannounced, so it is read again and again.
        let listed = self.listed.iter().filter(|id| !seen.contains(id)).cloned();
        for member in listed.collect::<BTreeSet<_>>() {
            let vms = member.is(Kind::INTERFACE).then(|| Scope::Vms(member.group()));
            let scopes = vms.into_iter().chain([Member::scope_of(&member)]);
            let reads = scopes.map(|scope| self.view.confirm(&scope, member.as_str()));
            match reads.fold(Ok(()), Step::and) {
                Err(Blocked::Refuse(_)) if member.group() != self.input.config.group => {}
                read => self.unless_unreadable(read, &[])?,
            }
        }
        let all = self.view.all::<Vm>(Scope::holds_machines).map(|vm| &vm.id);
        let others = all.chain(self.departures.lingering.keys()).filter(|id| !seen.contains(id));
        for id in others.collect::<BTreeSet<_>>() {
            let added = self.view.get::<Vm>(&Scope::of_machine(id), id).and_then(|vm| {
                let member = vm.map_or(Ok(None), |vm| self.add(vm, &[], false))?;
                member.into_iter().for_each(|it| self.view.watch(&it.scope(), it.id()));
                Ok(())
            });
            let (roster, stays) = (self.roster, self.departures.lingering.get(id) == Some(&false));
            let known = roster.former.get(id).filter(|_| stays);
            self.unless_unreadable(added, known.map_or(&[], Vec::as_slice))?;
        }
        Ok(())
    }

    /// One list that cannot be read must not keep the rules of all Nodes from changing, so its
    /// machine is taken to serve at the `known` addresses.
    fn unless_unreadable(&mut self, step: Step<()>, known: &[IpAddr]) -> Step<()> {
        match step {
            Err(Blocked::Refuse(problem)) if known.is_empty() => self.found.unread = Some(problem),
            Err(Blocked::Refuse(_)) => self.found.serving.extend(known),
            other => other?,
        }
        Ok(())
    }

    /// Returns the machine's member if it may get traffic. `shown` has its Node's addresses.
    fn add(&mut self, vm: &'a Vm, shown: &[IpAddr], may_join: bool) -> Step<Option<Member<'a>>> {
        let Some(member) = Member::of_machine(self.view, vm)? else { return Ok(None) };
        let (pool, leaves) = (self.pool, self.departures.lingering.get(&vm.id).copied());
        let pending = self.input.observed.pending.get(member.id());
        let is_in = member.pools().any(|it| *it == pool.id)
            || pending.is_some_and(|it| it.joined_pools.contains(&pool.id))
            || (may_join && may_come_to_join(self.input, member, pool));
        // A write under way does not show what it takes the machine out of.
        let was_in = leaves.is_some() || self.listed.contains(member.id());
        if !(is_in || (was_in && member.is_changing())) {
            return Ok(None);
        }
        let addresses = match self.roster.former.get(&vm.id) {
            _ if !shown.is_empty() => shown.to_vec(),
            Some(former) => former.clone(),
            None => self.read_addresses(member)?,
        };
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
