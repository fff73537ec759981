//! Finding the machine behind a Node, whatever kind it is.

use std::cell::OnceCell;
use std::collections::HashMap;

use azure::config::VmType;
use azure::model::{Interface, ScaleSet, Vm};
use azure::{Config, Name, ResourceId, Scope};

use crate::Node;
use crate::node::Provider;
use crate::observed::{Step, View};

/// The base-36 digits that follow a scale set's prefix in an instance's host name.
const INSTANCE_DIGITS: usize = 6;

pub(crate) struct Machines<'a> {
    view: &'a View<'a>,
    config: &'a Config,
    vms_by_name: OnceCell<Step<HashMap<&'a Name, &'a ResourceId>>>,
}

impl<'a> Machines<'a> {
    pub fn new(view: &'a View<'a>, config: &'a Config) -> Self {
        Self { view, config, vms_by_name: OnceCell::new() }
    }

    /// The ID of a Node's VM or instance, which need not exist.
    pub fn id_of(&self, node: &Node) -> Step<Option<ResourceId>> {
        match &node.provider {
            Provider::Azure(id) => Ok(Some(id.clone())),
            Provider::Other => Ok(None),
            Provider::Unset => self.find(&node.name),
        }
    }

    /// A machine that a Node names but the listing lacks is probably newer than the listing.
    pub fn get(&self, id: &ResourceId) -> Step<Option<&'a Vm>> {
        self.get_or_watch(&Scope::of_machine(id), id)
    }

    pub fn primary_interface(&self, vm: &Vm) -> Step<Option<&'a Interface>> {
        match vm.properties.primary_interface() {
            Some(id) => self.get_or_watch(&Scope::Interfaces(id.group()), id),
            None => Ok(None),
        }
    }

    /// The scale set, uniform or flexible, that a machine belongs to.
    pub fn scale_set(&self, vm: &Vm) -> Step<Option<&'a ScaleSet>> {
        let flexible = || Some(vm.properties.virtual_machine_scale_set.as_ref()?.id.clone());
        match vm.id.parent().or_else(flexible) {
            Some(id) => self.get_or_watch(&Scope::ScaleSets(id.group()), &id),
            None => Ok(None),
        }
    }

    /// The name of a Node's scale set or availability set.
    pub fn set_name(&self, node: &Node) -> Step<Option<Name>> {
        let Some(id) = self.id_of(node)? else { return Ok(None) };
        if let Some(set) = id.parent() {
            return Ok(Some(set.name().into()));
        }
        let Some(Vm { properties, .. }) = self.get(&id)? else { return Ok(None) };
        let set =
            properties.virtual_machine_scale_set.as_ref().or(properties.availability_set.as_ref());
        Ok(set.map(|set| set.id.name().into()))
    }

    fn get_or_watch<T: azure::Model>(&self, scope: &Scope, id: &ResourceId) -> Step<Option<&'a T>> {
        let found = self.view.get(scope, id)?;
        if found.is_none() {
            self.view.watch(scope, id);
        }
        Ok(found)
    }

    fn find(&self, host_name: &str) -> Step<Option<ResourceId>> {
        let config = self.config;
        if config.vm_type == VmType::Vmss {
            let mut sets = self.view.list::<ScaleSet>(&Scope::ScaleSets(config.group.clone()))?;
            let instance = sets.find_map(|set| instance_named(set, host_name));
            if instance.is_some()
                || (config.disable_availability_set_nodes && !config.enable_vmss_flex_nodes)
            {
                return Ok(instance);
            }
        }
        let vms = self.vms_by_name.get_or_init(|| {
            let vms: Vec<&Vm> = self.view.list(&Scope::Vms(config.group.clone()))?.collect();
            let by_host =
                vms.iter().filter_map(|vm| Some((vm.properties.computer_name()?, &vm.id)));
            Ok(by_host.chain(vms.iter().map(|vm| (&vm.name, &vm.id))).collect())
        });
        Ok(vms.as_ref().map_err(Clone::clone)?.get(&Name::from(host_name)).map(|id| (*id).clone()))
    }
}

/// The instance of a uniform scale set that would have this host name.
pub fn instance_named(set: &ScaleSet, host_name: &str) -> Option<ResourceId> {
    let (prefix, digits) =
        host_name.split_at_checked(host_name.len().checked_sub(INSTANCE_DIGITS)?)?;
    if set.properties.is_flexible() || set.properties.computer_name_prefix()? != prefix {
        return None;
    }
    let instance = u64::from_str_radix(digits, 36).ok()?;
    Some(set.id.child("virtualMachines", &instance.to_string()))
}
