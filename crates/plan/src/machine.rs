//! Finding the machine behind a Node, whatever kind it is.

use std::cell::RefCell;

use azure::config::VmType;
use azure::model::{Interface, ScaleSet, Vm};
use azure::{Config, Name, ResourceGroup, ResourceId, Scope};
use foldhash::HashMap;

use crate::Node;
use crate::node::Provider;
use crate::observed::{Step, View};

/// The base-36 digits that follow a scale set's prefix in an instance's host name.
const INSTANCE_DIGITS: usize = 6;

pub(crate) struct Machines<'a> {
    view: &'a View<'a>,
    config: &'a Config,
    vms_by_name: RefCell<HashMap<ResourceGroup, HashMap<&'a Name, &'a Vm>>>,
}

impl<'a> Machines<'a> {
    pub fn new(view: &'a View<'a>, config: &'a Config) -> Self {
        Self { view, config, vms_by_name: RefCell::default() }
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
        if let Some(set) = id.parent_name() {
            return Ok(Some(set.into()));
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

    /// The ID that a host name stands for in the cluster's group. An instance's need not exist.
    pub fn find(&self, host_name: &str) -> Step<Option<ResourceId>> {
        let group = &self.config.group;
        match self.instances_named(group, host_name)?.into_iter().next() {
            Some(instance) => Ok(Some(instance)),
            None => Ok(self.vm_named(group, host_name)?.map(|vm| vm.id.clone())),
        }
    }

    /// The machine that has this host name. That there is none rests on fresh reads.
    pub fn named(&self, group: &ResourceGroup, host_name: &str) -> Step<Option<&'a Vm>> {
        for id in self.instances_named(group, host_name)? {
            match self.get(&id)? {
                Some(instance) => return Ok(Some(instance)),
                None => self.view.confirm(&Scope::of_machine(&id), id.as_str())?,
            }
        }
        let found = self.vm_named(group, host_name)?;
        if found.is_none() {
            let sets =
                (self.config.vm_type == VmType::Vmss).then(|| Scope::ScaleSets(group.clone()));
            let vms = self.has_plain_vms().then(|| Scope::Vms(group.clone()));
            let asked: Vec<_> =
                sets.iter().chain(&vms).map(|scope| self.view.confirm(scope, host_name)).collect();
            asked.into_iter().collect::<Step<()>>()?;
        }
        Ok(found)
    }

    /// The scope that shows a machine's instance view: a list where Azure has one.
    pub fn view_scope(&self, vm: &Vm) -> Scope {
        match &vm.properties.virtual_machine_scale_set {
            _ if vm.properties.instance_view.is_some() => Scope::of_machine(&vm.id),
            Some(set) if set.id.group() == vm.id.group() => Scope::Members(set.id.clone()),
            _ => Scope::Machine(vm.id.clone()),
        }
    }

    fn instances_named(&self, group: &ResourceGroup, host_name: &str) -> Step<Vec<ResourceId>> {
        if self.config.vm_type != VmType::Vmss {
            return Ok(Vec::new());
        }
        let sets = self.view.list::<ScaleSet>(&Scope::ScaleSets(group.clone()))?;
        Ok(sets.filter_map(|set| instance_named(set, host_name)).collect())
    }

    pub fn has_plain_vms(&self) -> bool {
        let config = self.config;
        config.vm_type != VmType::Vmss
            || !config.disable_availability_set_nodes
            || config.enable_vmss_flex_nodes
    }

    fn vm_named(&self, group: &ResourceGroup, host_name: &str) -> Step<Option<&'a Vm>> {
        if !self.has_plain_vms() {
            return Ok(None);
        }
        let listed = self.view.list::<Vm>(&Scope::Vms(group.clone()))?;
        let mut groups = self.vms_by_name.borrow_mut();
        let vms = groups.entry(group.clone()).or_insert_with(|| {
            let vms: Vec<&Vm> = listed.collect();
            let by_host = vms.iter().filter_map(|vm| Some((vm.properties.computer_name()?, *vm)));
            by_host.chain(vms.iter().map(|vm| (&vm.name, *vm))).collect()
        });
        Ok(vms.get(&Name::from(host_name)).copied())
    }
}

/// The instance of a uniform scale set that would have this host name.
pub fn instance_named(set: &ScaleSet, host_name: &str) -> Option<ResourceId> {
    let (prefix, digits) =
        host_name.split_at_checked(host_name.len().checked_sub(INSTANCE_DIGITS)?)?;
    if set.properties.is_flexible() || set.properties.computer_name_prefix()? != prefix {
        return None;
    }
    let instance = u64::from_str_radix(digits, 36).ok().filter(|_| !digits.starts_with('+'))?;
    Some(set.id.child("virtualMachines", &instance.to_string()))
}
