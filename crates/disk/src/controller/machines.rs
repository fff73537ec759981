//! Between the name of a Node and its machine.

use std::collections::{BTreeMap, BTreeSet};

use azure::config::VmType;
use azure::model::{DiskHost, ScaleSet};
use azure::{Kind, ResourceGroup, ResourceId};
use fleet::if_present;
use plan::disk::holders;
use plan::{Provider, instance_named};
use serde::de::DeserializeOwned;

use super::{Driver, Result, status};

const GROUP_LABEL: &str = "kubernetes.azure.com/resource-group";

impl Driver {
    /// The machine need not exist. `None` if nothing in Azure goes by the name.
    pub(super) async fn machine_of(&self, name: &str) -> Result<Option<ResourceId>> {
        let node = match &self.cluster {
            Some(cluster) => cluster.node(name).await?.unwrap_or_default(),
            None => Default::default(),
        };
        match Provider::parse(&node.spec.and_then(|spec| spec.provider_id).unwrap_or_default()) {
            Provider::Azure(machine) => Ok(Some(machine)),
            Provider::Other => Ok(None),
            Provider::Unset => {
                let mut group = self.config.group.clone();
                if let Some(own) =
                    node.metadata.labels.and_then(|mut labels| labels.remove(GROUP_LABEL))
                {
                    group.name = own.into();
                }
                self.search(&group, name).await
            }
        }
    }

    async fn search(&self, group: &ResourceGroup, name: &str) -> Result<Option<ResourceId>> {
        if self.config.vm_type == VmType::Vmss {
            let sets: Vec<ScaleSet> = self.all(group, Kind::SCALE_SET).await?;
            // A plain VM's name can read as an instance's: `poolmaster` beside the set `pool`.
            if let Some(instance) = sets.iter().find_map(|set| instance_named(set, name))
                && self.host(&instance).await?.is_some()
            {
                return Ok(Some(instance));
            }
        }
        let vms: Vec<DiskHost> = self.all(group, Kind::VM).await?;
        let by_name = vms.iter().find(|vm| vm.id.name().eq_ignore_ascii_case(name));
        Ok(by_name.or_else(|| vms.iter().find(|vm| is_called(vm, name))).map(|vm| vm.id.clone()))
    }

    async fn all<T: DeserializeOwned>(&self, group: &ResourceGroup, kind: Kind) -> Result<Vec<T>> {
        let listed = if_present(self.arm.list(&group.collection(kind), &[]).await);
        Ok(listed.map_err(status::of_azure)?.unwrap_or_default())
    }

    pub(super) async fn host(&self, machine: &ResourceId) -> Result<Option<DiskHost>> {
        if_present(self.arm.get(machine).await).map_err(status::of_azure)
    }

    /// For a Node that is gone and was not found by name, since it was in another group: the disk's
    /// holder of that name, or else one that is gone too.
    pub(super) async fn holder_named(
        &self,
        disk: &ResourceId,
        name: &str,
    ) -> Result<Option<ResourceId>> {
        let mut gone = None;
        for holder in self.find(disk).await?.as_ref().map(holders).unwrap_or_default() {
            match self.host(&holder).await? {
                // A VM made from a specialised disk shows no host name.
                Some(host)
                    if is_called(&host, name) || holder.name().eq_ignore_ascii_case(name) =>
                {
                    return Ok(Some(holder));
                }
                Some(_) => {}
                None => gone = Some(holder),
            }
        }
        Ok(gone)
    }

    /// The names of the machines that are Nodes. Without Kubernetes, their host names.
    pub(super) async fn node_names(
        &self,
        machines: BTreeSet<ResourceId>,
    ) -> Result<BTreeMap<ResourceId, String>> {
        if let Some(cluster) = self.cluster.as_ref().filter(|_| !machines.is_empty()) {
            return cluster.nodes_by_machine().await;
        }
        let mut names = BTreeMap::new();
        for machine in machines {
            if let Some(name) =
                self.host(&machine).await?.as_ref().and_then(DiskHost::computer_name)
            {
                names.insert(machine, name.to_lowercase());
            }
        }
        Ok(names)
    }
}

fn is_called(host: &DiskHost, name: &str) -> bool {
    host.computer_name().is_some_and(|own| own == name)
}
