//! Finding the machine behind a Node, whatever kind it is.

use azure::config::VmType;
use azure::model::{Interface, ScaleSet, Vm};
use azure::{Model, Name, ResourceGroup, ResourceId, Scope};
use foldhash::HashMap;

use crate::namesakes::{Namesakes, SystemUuid, instance_named};
use crate::problem::{Step, refuse};
use crate::view::View;

impl<'a> View<'a> {
    /// A machine that a Node names but the listing lacks is probably newer than the listing.
    pub fn machine(&mut self, id: &ResourceId) -> Step<Option<&'a Vm>> {
        self.get_or_watch(&Scope::of_machine(id), id)
    }

    pub fn primary_interface(&mut self, vm: &Vm) -> Step<Option<&'a Interface>> {
        match vm.properties.primary_interface() {
            Some(id) => self.get_or_watch(&Scope::Interfaces(id.group()), id),
            None => Ok(None),
        }
    }

    /// The scale set, uniform or flexible, that a machine belongs to.
    pub fn scale_set(&mut self, vm: &Vm) -> Step<Option<&'a ScaleSet>> {
        let flexible = || Some(vm.properties.virtual_machine_scale_set.as_ref()?.id.clone());
        match vm.id.parent().or_else(flexible) {
            Some(id) => self.get_or_watch(&Scope::ScaleSets(id.group()), &id),
            None => Ok(None),
        }
    }

    /// The one ID that a host name stands for in the cluster's group. An instance's need not exist.
    pub fn find_machine(&mut self, host_name: &str, uuid: &SystemUuid) -> Step<Option<ResourceId>> {
        let found = self.namesakes(&self.config.group, host_name, uuid)?;
        Ok(match (found.choose(host_name, uuid), &found.instances[..]) {
            (Ok(Some(id)), _) => Some(id.clone()),
            (Ok(None), [id]) if found.machines.is_empty() => Some(id.clone()),
            _ => None,
        })
    }

    /// The machine that has this host name. That there is none, or several, rests on fresh reads.
    pub fn machine_named(
        &mut self,
        group: &ResourceGroup,
        host_name: &str,
        uuid: &SystemUuid,
    ) -> Step<Option<ResourceId>> {
        let found = self.namesakes(group, host_name, uuid)?;
        if let Some(id) = found.proven(uuid) {
            return Ok(Some(id.clone()));
        }
        for id in &found.instances {
            if self.machine(id)?.is_none() {
                self.confirm(&Scope::of_machine(id), id.as_str())?;
            }
        }
        let chosen = found.choose(host_name, uuid);
        if !matches!(chosen, Ok(Some(_))) {
            self.confirm_lists(group, host_name)?;
        }
        chosen.map(Option::<&ResourceId>::cloned).or_else(refuse)
    }

    pub fn namesakes(
        &mut self,
        group: &ResourceGroup,
        name: &str,
        uuid: &SystemUuid,
    ) -> Step<Namesakes> {
        let entry = |vm: &Vm| (vm.id.clone(), vm.properties.vm_id.clone());
        let mut found = Namesakes::default();
        found.instances = self.instances_named(group, name)?;
        let instances: Vec<_> = found.instances.iter().map(|id| self.machine(id)).collect();
        found.machines.extend(instances.iter().flatten().flatten().copied().map(entry));
        if found.proven(uuid).is_some() {
            return Ok(found);
        }
        let vms = self.vms_named(group, name);
        instances.into_iter().try_for_each(|it| it.map(drop))?;
        // A cluster of scale sets may lack the right to list VMs.
        if found.machines.is_empty() || !self.is_denied(&Scope::Vms(group.clone())) {
            found.machines.extend(vms?.into_iter().map(entry));
        }
        for (scope, item) in self.unreadable() {
            if matches!(scope, Scope::ScaleSets(it) | Scope::Vms(it) if it == group) {
                found.add_unreadable(item, name);
            }
        }
        // The Node's own machine, or its whole scale set, may be newer than the lists.
        if found.are_all_others(uuid) {
            self.confirm_lists(group, name)?;
        }
        Ok(found)
    }

    /// Whether the configuration lets Nodes be VMs outside uniform scale sets.
    pub fn has_plain_vms(&self) -> bool {
        let config = self.config;
        config.vm_type != VmType::Vmss
            || !config.disable_availability_set_nodes
            || config.enable_vmss_flex_nodes
    }

    fn get_or_watch<T: Model>(&mut self, scope: &Scope, id: &ResourceId) -> Step<Option<&'a T>> {
        let found = self.get(scope, id)?;
        if found.is_none() {
            self.watch(scope, id);
        }
        Ok(found)
    }

    fn confirm_lists(&mut self, group: &ResourceGroup, host_name: &str) -> Step<()> {
        let sets = (self.config.vm_type == VmType::Vmss).then(|| Scope::ScaleSets(group.clone()));
        let vms = self.has_plain_vms().then(|| Scope::Vms(group.clone()));
        let scopes: Vec<_> = sets.iter().chain(&vms).filter(|it| !self.is_denied(it)).collect();
        scopes.into_iter().map(|scope| self.confirm(scope, host_name)).fold(Ok(()), Step::and)
    }

    fn instances_named(&mut self, group: &ResourceGroup, host_name: &str) -> Step<Vec<ResourceId>> {
        if self.config.vm_type != VmType::Vmss {
            return Ok(Vec::new());
        }
        let sets = self.list::<ScaleSet>(&Scope::ScaleSets(group.clone()))?;
        Ok(sets.filter_map(|set| instance_named(set, host_name)).collect())
    }

    /// The VMs that have this name or host name.
    fn vms_named(&mut self, group: &ResourceGroup, host_name: &str) -> Step<Vec<&'a Vm>> {
        if !self.has_plain_vms() {
            return Ok(Vec::new());
        }
        let listed = self.list::<Vm>(&Scope::Vms(group.clone()))?;
        let vms = self.vms_by_name.entry(group.clone()).or_insert_with(|| {
            let mut index: HashMap<_, Vec<_>> = HashMap::default();
            for vm in listed {
                let host = vm.properties.computer_name().filter(|host| **host != vm.name);
                let names = host.into_iter().chain([&vm.name]);
                names.for_each(|name| index.entry(name).or_default().push(vm));
            }
            index
        });
        Ok(vms.get(&Name::from(host_name)).cloned().unwrap_or_default())
    }
}
