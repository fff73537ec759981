//! Between the name of a Node and its machine.

use std::collections::{BTreeMap, BTreeSet};

use arm::if_present;
use azure::config::VmType;
use azure::model::{DiskHost, ScaleSet};
use azure::{Kind, Listed, ResourceGroup, ResourceId};
use disks_plan::holders;
use k8s_openapi::api::core::v1::Node;
use reconcile::provider::{GROUP_LABEL, MANAGED_LABEL};
use reconcile::{Namesakes, Provider, SystemUuid, instance_named};
use serde::de::DeserializeOwned;
use tonic::{Code, Status};

use super::{Controller, Driver, Result, status};

impl Controller {
    /// A node's own machine. The node need not have the right to read its Node.
    pub(crate) async fn machine_of(&self, name: &str) -> Result<DiskHost> {
        let node = self.0.node(name).await.unwrap_or_default();
        let id = only(name, self.0.machines_of(name, node.as_ref()).await?)?;
        self.0.host(&id).await?.ok_or_else(|| Status::not_found(format!("{id} does not exist")))
    }
}

pub(super) fn only(node: &str, machines: Vec<ResourceId>) -> Result<ResourceId> {
    match &machines[..] {
        [] => Err(Status::not_found(format!("node {node} has no machine in Azure"))),
        [only] => Ok(only.clone()),
        [one, other, ..] => Err(status::new(
            Code::FailedPrecondition,
            format!("node {node} has no provider ID of Azure's, and could be {one} or {other}"),
        )),
    }
}

impl Driver {
    /// `None` if there is no such Node, or no Kubernetes to ask.
    pub(super) async fn node(&self, name: &str) -> Result<Option<Node>> {
        match &self.cluster {
            Some(cluster) => cluster.node(name).await,
            None => Ok(None),
        }
    }

    /// The machine of the Node's provider ID, which need not exist. Without Azure's, every machine that
    /// goes by the name.
    pub(super) async fn machines_of(
        &self,
        name: &str,
        node: Option<&Node>,
    ) -> Result<Vec<ResourceId>> {
        let label = |key| node?.metadata.labels.as_ref()?.get(key);
        let is_unmanaged = label(MANAGED_LABEL).is_some_and(|it| it.eq_ignore_ascii_case("false"));
        match node.map_or(Provider::Unset, Provider::of) {
            Provider::Azure(machine) => Ok(vec![machine]),
            Provider::Other if is_unmanaged => Ok(Vec::new()),
            Provider::Unset | Provider::Other => {
                let mut group = self.config.group.clone();
                if let Some(own) = label(GROUP_LABEL) {
                    group.name = own.as_str().into();
                }
                self.search(&group, name, &node.map(SystemUuid::of).unwrap_or_default()).await
            }
        }
    }

    async fn search(
        &self,
        group: &ResourceGroup,
        name: &str,
        uuid: &SystemUuid,
    ) -> Result<Vec<ResourceId>> {
        let mut found = Namesakes::default();
        if self.config.vm_type == VmType::Vmss {
            let sets = self.all::<ScaleSet>(group, Kind::SCALE_SET).await?;
            sets.unreadable.iter().for_each(|set| found.add_unreadable(set, name));
            found.instances.extend(sets.items.iter().filter_map(|set| instance_named(set, name)));
            for id in &found.instances {
                found
                    .machines
                    .extend(self.host(id).await?.map(|it| (id.clone(), it.properties.vm_id)));
            }
        }
        // Every attach comes this way, so the VMs are listed only if the instances leave a doubt.
        if found.machines.is_empty() || found.are_all_others(uuid) {
            let vms = self.all::<DiskHost>(group, Kind::VM).await?;
            vms.unreadable.iter().for_each(|vm| found.add_unreadable(vm, name));
            let named = vms.items.into_iter().filter(|vm| is_called(vm, name));
            found.machines.extend(named.map(|vm| (vm.id, vm.properties.vm_id)));
        }
        match found.choose(name, uuid) {
            Ok(chosen) => Ok(chosen.into_iter().cloned().collect()),
            Err(_) if found.machines.len() > 1 => {
                Ok(found.machines.into_iter().map(|(id, _)| id).collect())
            }
            Err(doubt) => Err(Status::failed_precondition(doubt)),
        }
    }

    async fn all<T: DeserializeOwned>(
        &self,
        group: &ResourceGroup,
        kind: Kind,
    ) -> Result<Listed<T>> {
        let listed = if_present(self.arm.list(&group.collection(kind), &[]).await);
        Ok(listed.map_err(status::of_azure)?.unwrap_or_default())
    }

    pub(super) async fn host(&self, machine: &ResourceId) -> Result<Option<DiskHost>> {
        if_present(self.arm.get(machine).await).map_err(status::of_azure)
    }

    /// For a Node whose name leads to no machine, since it was in another group, or to several: the
    /// disk's holder of that name, or else one that is gone.
    pub(super) async fn holder_named(
        &self,
        disk: &ResourceId,
        name: &str,
        uuid: &SystemUuid,
    ) -> Result<Option<ResourceId>> {
        let (mut named, mut gone) = (Namesakes::default(), None);
        for holder in self.find(disk).await?.as_ref().map(holders).unwrap_or_default() {
            match self.host(&holder).await? {
                Some(host) if uuid.rules_out(host.properties.vm_id.as_deref()) => {}
                Some(host) if is_called(&host, name) => named.machines.push((holder, None)),
                Some(_) => {}
                None => gone = Some(holder),
            }
        }
        let chosen = named.choose(name, &SystemUuid::default());
        Ok(chosen.map_err(Status::failed_precondition)?.cloned().or(gone))
    }

    /// The names of the machines that are Nodes. Without Kubernetes, their host names.
    pub(super) async fn node_names(
        &self,
        machines: BTreeSet<ResourceId>,
    ) -> Result<BTreeMap<ResourceId, String>> {
        let mut names = match &self.cluster {
            Some(cluster) if !machines.is_empty() => cluster.nodes_by_machine().await?,
            _ => BTreeMap::new(),
        };
        for machine in Vec::from_iter(machines.into_iter().filter(|it| !names.contains_key(it))) {
            let Some(host) = self.host(&machine).await? else { continue };
            let name = host.computer_name().map_or(host.id.name(), |it| it).to_lowercase();
            let is_node = match self.node(&name).await? {
                Some(node) => self.machines_of(&name, Some(&node)).await? == [machine.clone()],
                None => self.cluster.is_none(),
            };
            names.extend(is_node.then_some((machine, name)));
        }
        Ok(names)
    }
}

/// A VM made from a specialised disk shows no host name, so its own name counts too.
fn is_called(host: &DiskHost, name: &str) -> bool {
    host.computer_name().is_some_and(|own| own == name) || host.id.name().eq_ignore_ascii_case(name)
}
