//! The three things that can name a pool: a scale set's model, one of its instances, and a NIC.

use std::collections::BTreeSet;
use std::net::IpAddr;

use azure::model::{
    Child, Interface, InterfaceProperties, IpConfiguration, Link, NetworkTemplate, ScaleSet, State,
    Vm, primary_position,
};
use azure::{Kind, Resource, ResourceId, Scope};
use reconcile::{Action, Family, Observed, Step, View, Write};
use serde_json::json;

/// The image whose scale sets cannot be in an IPv6 pool.
const WINDOWS_2019: &str = "/windows-2019-containerd/versions/17763.";

/// The model of a flexible scale set must name the API version that its NICs are made with.
const FLEXIBLE_NETWORK_API: &str = "2020-11-01";

#[derive(Clone, Copy)]
pub enum Member<'a> {
    Model(&'a ScaleSet),
    Instance(&'a Vm),
    Nic(&'a Interface),
}

/// An IP configuration: the position of its NIC, and its own.
pub type Slot = (usize, usize);

impl<'a> Member<'a> {
    pub fn of(resource: &'a Resource) -> Option<Self> {
        match resource {
            Resource::ScaleSet(set) => Some(Self::Model(set)),
            Resource::Vm(vm) if vm.properties.network_profile_configuration.is_some() => {
                Some(Self::Instance(vm))
            }
            Resource::Interface(nic) => Some(Self::Nic(nic)),
            _ => None,
        }
    }

    /// What names the pools for a machine: an instance itself, or a VM's primary NIC.
    pub fn of_machine(view: &mut View<'a>, vm: &'a Vm) -> Step<Option<Self>> {
        if vm.id.is(Kind::VM) {
            return Ok(view.primary_interface(vm)?.map(Self::Nic));
        }
        Ok(Some(Self::Instance(vm)))
    }

    pub fn of_machine_id(view: &mut View<'a>, id: &ResourceId) -> Step<Option<Self>> {
        view.get(&Scope::of_machine(id), id)?.map_or(Ok(None), |vm| Self::of_machine(view, vm))
    }

    /// The instance or NIC behind an IP configuration that a pool lists.
    pub fn id_behind(configuration: &ResourceId) -> Option<ResourceId> {
        let nic = configuration.parent()?;
        Some(nic.parent().unwrap_or(nic))
    }

    /// `None` if its list has not been read, and else the member if it is there.
    pub fn read(observed: &'a Observed, id: &ResourceId) -> Option<Option<Self>> {
        Some(observed.listings.get(&Self::scope_of(id))?.get(id).and_then(Self::of))
    }

    pub fn names(self, pool: &ResourceId) -> bool {
        self.pools().any(|it| it == pool)
    }

    pub fn id(self) -> &'a ResourceId {
        match self {
            Self::Model(set) => &set.id,
            Self::Instance(vm) => &vm.id,
            Self::Nic(nic) => &nic.id,
        }
    }

    pub fn scope(self) -> Scope {
        Self::scope_of(self.id())
    }

    pub fn scope_of(member: &ResourceId) -> Scope {
        match member {
            set if set.is(Kind::SCALE_SET) => Scope::ScaleSets(set.group()),
            nic if nic.is(Kind::INTERFACE) => Scope::Interfaces(nic.group()),
            instance => Scope::of_machine(instance),
        }
    }

    pub fn state(self) -> State {
        State::of(match self {
            Self::Model(set) => &set.properties.state,
            Self::Instance(vm) => &vm.properties.state,
            Self::Nic(nic) => &nic.properties.state,
        })
    }

    /// Azure refuses to update these, or would do more than update them.
    pub fn is_unwritable(self) -> bool {
        self.state() == State::Deleting
            || (matches!(self, Self::Nic(_)) && self.state() != State::Succeeded)
    }

    pub fn is_changing(self) -> bool {
        self.state().is_busy() && self.state() != State::Deleting
    }

    pub fn is_off(self) -> bool {
        matches!(self, Self::Instance(vm) if vm.properties.is_off())
    }

    fn template(self) -> Option<&'a NetworkTemplate> {
        match self {
            Self::Model(set) => set.properties.network(),
            Self::Instance(vm) => vm.properties.network_profile_configuration.as_ref(),
            Self::Nic(_) => None,
        }
    }

    fn interfaces(self) -> impl Iterator<Item = &'a InterfaceProperties> {
        let own = if let Self::Nic(nic) = self { Some(&nic.properties) } else { None };
        self.template()
            .into_iter()
            .flat_map(|it| it.interfaces.iter().map(|nic| &nic.properties))
            .chain(own)
    }

    pub fn pools(self) -> impl Iterator<Item = &'a ResourceId> {
        let configurations = self.interfaces().flat_map(|nic| nic.ip_configurations.iter());
        configurations.flat_map(|it| it.properties.pools.iter()).map(|link| &link.id)
    }

    /// The primary NIC's primary IP configuration, or its IPv6 one.
    pub fn slot(self, family: Family) -> Option<(Slot, &'a IpConfiguration)> {
        let is_primary = |nic: &Child<InterfaceProperties>| nic.properties.primary;
        let nic =
            self.template().map_or(Some(0), |it| primary_position(&it.interfaces, is_primary))?;
        let configurations = &self.interfaces().nth(nic)?.ip_configurations;
        let position = match family {
            Family::V4 => primary_position(configurations, |it| it.properties.primary)?,
            Family::V6 if self.is_windows_2019() => return None,
            Family::V6 => configurations
                .iter()
                .position(|it| Family::of_version(&it.properties.version) == family)?,
        };
        Some(((nic, position), configurations.get(position)?))
    }

    /// Where a pool of the family sends the packets, if it is a NIC. A Node may show another address, since it
    /// can outlive its machine and be matched with the next of that name.
    pub fn address(self, family: Family) -> Option<IpAddr> {
        self.slot(family)?.1.properties.address()
    }

    fn is_windows_2019(self) -> bool {
        let Self::Model(set) = self else { return false };
        set.properties
            .image()
            .is_some_and(|image| image.as_str().to_ascii_lowercase().contains(WINDOWS_2019))
    }

    pub fn write(self, join: &BTreeSet<(Slot, ResourceId)>, leave: &BTreeSet<ResourceId>) -> Write {
        let edit = |at: usize, nic: &mut InterfaceProperties| {
            for (position, configuration) in nic.ip_configurations.edit().iter_mut().enumerate() {
                let pools = &mut configuration.properties.pools;
                if pools.iter().any(|link| leave.contains(&link.id)) {
                    pools.edit().retain(|link| !leave.contains(&link.id));
                }
                for (_, pool) in join.iter().filter(|(slot, _)| *slot == (at, position)) {
                    pools.edit().push(Link::to(pool.clone()));
                }
            }
        };
        let mut template = self.template().cloned().unwrap_or_default();
        template
            .interfaces
            .edit()
            .iter_mut()
            .enumerate()
            .for_each(|(at, nic)| edit(at, &mut nic.properties));
        let (etag, body) = match self {
            Self::Model(set) => {
                if set.properties.is_flexible() {
                    template.rest.entry("networkApiVersion").or_insert(FLEXIBLE_NETWORK_API.into());
                }
                let model = json!({"networkProfile": template});
                (&set.etag, set.partial_put([("virtualMachineProfile", model)]))
            }
            Self::Instance(vm) => {
                (&vm.etag, vm.partial_put([("networkProfileConfiguration", json!(template))]))
            }
            Self::Nic(built) => {
                let mut nic = built.clone();
                edit(0, &mut nic.properties);
                (&built.etag, json!(nic))
            }
        };
        // An instance's update moves its scale set's ETag.
        let set = self.id().parent().map(|set| Scope::ScaleSets(set.group()));
        let mut write = Write::new(self.scope(), self.id(), etag, Action::Put(body));
        write.effect.joined_pools = join.iter().map(|(_, pool)| pool.clone()).collect();
        write.effect.left_pools.clone_from(leave);
        write.disturbing(set)
    }
}
