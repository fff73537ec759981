//! Which machines run without a Node.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use azure::config::VmType;
use azure::model::{Interface, ScaleSet, State, Vm};
use azure::{ResourceGroup, ResourceId, Scope};
use foldhash::HashMap;

use crate::problem::{Blocked, Step};
use crate::view::View;

/// What is known of the machine behind a route or a pool entry.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trace {
    Machine(ResourceId),
    Address(IpAddr),
}

impl Trace {
    pub fn machine(&self) -> Option<&ResourceId> {
        if let Self::Machine(id) = self { Some(id) } else { None }
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Machine(id) => id.fmt(f),
            Self::Address(address) => address.fmt(f),
        }
    }
}

impl FromStr for Trace {
    type Err = <ResourceId as FromStr>::Err;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self::Address).or_else(|_| text.parse().map(Self::Machine))
    }
}

pub(super) struct Census {
    /// The machines that have Nodes.
    present: BTreeSet<ResourceId>,
    /// Read only once an address has to be traced.
    directory: Option<Directory>,
}

#[derive(PartialEq)]
pub(super) enum Life {
    /// Also if it cannot be read, since that is no evidence.
    Runs(Trace),
    /// It is gone, going or off, or it has a Node after all.
    Over,
    Unread,
}

/// The scale set or availability set of a machine.
pub fn set_of(vm: &Vm) -> Option<ResourceId> {
    let it = &vm.properties;
    let named = it.virtual_machine_scale_set.as_ref().or(it.availability_set.as_ref());
    vm.id.parent().or_else(|| Some(named?.id.clone()))
}

fn runs(vm: &Vm) -> bool {
    State::of(&vm.properties.state) != State::Deleting && !vm.properties.is_off()
}

impl Census {
    pub fn new(present: BTreeSet<ResourceId>) -> Self {
        Self { present, directory: None }
    }

    pub fn nodes(&self) -> usize {
        self.present.len()
    }

    pub fn has_node(&self, trace: &Trace) -> bool {
        matches!(trace, Trace::Machine(id) if self.present.contains(id))
    }

    /// As read since this was first asked.
    pub fn life(&mut self, view: &mut View<'_>, trace: &Trace) -> Life {
        let life = |trace: Trace, runs: Step<bool>| match runs {
            Ok(true) | Err(Blocked::Refuse(_)) => Life::Runs(trace),
            Ok(false) => Life::Over,
            Err(Blocked::Wait(_)) => Life::Unread,
        };
        let id = match trace {
            Trace::Machine(id) => id,
            Trace::Address(address) => {
                let read = || Directory::read(view, self.present.iter().map(ResourceId::group));
                match self.directory.get_or_insert_with(read).machine_at(*address) {
                    Ok(Some(id)) => id,
                    unknown => return life(trace.clone(), unknown.map(|_| false)),
                }
            }
        };
        if self.present.contains(id) {
            return Life::Over;
        }
        let scope = Scope::of_machine(id);
        let found = view.confirm(&scope, id.as_str()).and_then(|()| view.get(&scope, id));
        life(Trace::Machine(id.clone()), found.map(|vm| vm.is_some_and(runs)))
    }

    /// Whether the cluster's resource groups may have more machines than this. `None` until they are read.
    pub fn has_more_than(&mut self, view: &mut View<'_>, count: usize) -> Option<bool> {
        let read = || Directory::read(view, self.present.iter().map(ResourceId::group));
        let directory = self.directory.get_or_insert_with(read);
        match directory.complete {
            Ok(()) => Some(BTreeSet::from_iter(directory.machines.values()).len() > count),
            Err(Blocked::Refuse(_)) => Some(true),
            Err(Blocked::Wait(_)) => None,
        }
    }

    /// The running machines without a Node in the sets of `unseen` and of the Nodes: another
    /// program may have let them go. `None` until they are read.
    pub fn without_nodes<'t>(
        &self,
        view: &mut View<'_>,
        unseen: impl Iterator<Item = &'t Trace>,
    ) -> Option<Vec<Trace>> {
        let mut ours: BTreeSet<_> = unseen.filter_map(Trace::machine).cloned().collect();
        if ours.is_empty() {
            return Some(Vec::new());
        }
        ours.extend(self.present.iter().cloned());
        let scopes: BTreeSet<_> = ours.iter().map(Scope::of_machine).collect();
        let lists: Vec<_> = scopes.iter().map(|scope| view.list::<Vm>(scope)).collect();
        if lists.iter().any(|list| matches!(list, Err(Blocked::Wait(_)))) {
            return None;
        }
        let all: Vec<&Vm> = lists.into_iter().flatten().flatten().collect();
        let sets: BTreeSet<_> =
            all.iter().filter(|vm| ours.contains(&vm.id)).filter_map(|vm| set_of(vm)).collect();
        let lost = all.into_iter().filter(|vm| {
            !self.present.contains(&vm.id)
                && runs(vm)
                && set_of(vm).is_some_and(|set| sets.contains(&set))
        });
        Some(lost.map(|vm| Trace::Machine(vm.id.clone())).collect())
    }
}

/// The machine at each address.
pub struct Directory {
    machines: HashMap<IpAddr, ResourceId>,
    /// Whether all lists could be read.
    complete: Step<()>,
}

impl Directory {
    /// Looks in the cluster's resource group and in `groups`.
    pub fn read(view: &mut View<'_>, groups: impl Iterator<Item = ResourceGroup>) -> Self {
        let mut directory = Self { machines: HashMap::default(), complete: Ok(()) };
        for group in groups.chain([view.config.group.clone()]).collect::<BTreeSet<_>>() {
            directory.add_group(view, group);
        }
        directory
    }

    /// That no machine has the address is known only once every list has been read.
    pub fn machine_at(&self, address: IpAddr) -> Step<Option<&ResourceId>> {
        match self.machines.get(&address) {
            None => self.complete.clone().map(|()| None),
            found => Ok(found),
        }
    }

    fn add_group(&mut self, view: &mut View<'_>, group: ResourceGroup) {
        if view.config.vm_type == VmType::Vmss {
            let sets = self.list::<ScaleSet>(view, Scope::ScaleSets(group.clone()));
            for set in sets.into_iter().filter(|set| !set.properties.is_flexible()) {
                for nic in self.list::<Interface>(view, Scope::InstanceInterfaces(set.id.clone())) {
                    nic.id.parent().into_iter().for_each(|instance| self.add(nic, &instance));
                }
            }
        }
        if view.has_plain_vms() {
            let nics = self.list::<Interface>(view, Scope::Interfaces(group.clone()));
            let nics: HashMap<_, _> = nics.into_iter().map(|nic| (&nic.id, nic)).collect();
            for vm in self.list::<Vm>(view, Scope::Vms(group)) {
                let profiles = vm.properties.network_profile.iter();
                let links = profiles.flat_map(|it| &*it.network_interfaces);
                links.filter_map(|it| nics.get(&it.id)).for_each(|nic| self.add(nic, &vm.id));
            }
        }
    }

    fn list<'a, T: azure::Model + 'a>(&mut self, view: &mut View<'a>, scope: Scope) -> Vec<&'a T> {
        let whole = view.read(&scope).and_then(|()| view.rule_out(|it, _| *it == scope));
        self.complete = self.complete.clone().and(whole);
        view.list(&scope).into_iter().flatten().collect()
    }

    fn add(&mut self, nic: &Interface, machine: &ResourceId) {
        let configurations = nic.properties.ip_configurations.iter();
        let addresses = configurations.filter_map(|it| it.properties.address());
        self.machines.extend(addresses.map(|address| (address, machine.clone())));
    }
}
