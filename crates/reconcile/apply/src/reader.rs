//! Carries out one read.

use std::sync::Arc;

use arm::{Client, Result, if_present};
use azure::model::{
    AvailabilitySet, Interface, LoadBalancer, PrivateLink, PublicIp, RouteTable, ScaleSet,
    SecurityGroup, Subnet, Vm,
};
use azure::{Config, Listed, Resource, Scope};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::inventory::{Read, Reading};

pub const WITH_INSTANCE_VIEW: &[(&str, &str)] = &[("$expand", "instanceView")];

pub async fn read(arm: &Client, config: &Config, read: &Read) -> Result<Reading> {
    let Some(path) = read.scope.path() else { return zones(arm, config).await.map(Reading::Zones) };
    let request = Request { arm, read, path, query: &[] };
    let resources = match &read.scope {
        Scope::Balancers(_) => request.list::<LoadBalancer>().await,
        Scope::PublicIps(_) => request.list::<PublicIp>().await,
        Scope::PrivateLinks(_) => request.list::<PrivateLink>().await,
        Scope::ScaleSets(_) => request.list::<ScaleSet>().await,
        Scope::Interfaces(_) => request.list::<Interface>().await,
        Scope::Instances(_) if !config.list_instances_without_view => {
            Request { query: WITH_INSTANCE_VIEW, ..request }.list::<Vm>().await
        }
        Scope::Instances(_) | Scope::Vms(_) => request.list::<Vm>().await,
        Scope::Members(set) => {
            let filter = format!("'virtualMachineScaleSet/id' eq '{set}'");
            let query = &[WITH_INSTANCE_VIEW, &[("$filter", filter.as_str())]].concat();
            Request { query, ..request }.list::<Vm>().await
        }
        Scope::Machine(id) => {
            let request = Request { query: WITH_INSTANCE_VIEW, ..request };
            // Filed under the ID that was asked for, so that no spelling of it passes for a 404.
            let found = request.get::<Vm>(&request.path).await;
            found.map(|vm| into_resources(vm.map(|vm| Vm { id: id.clone(), ..vm })))
        }
        Scope::InstanceInterfaces(_) => {
            request.list::<Interface>().await.map(|nics| nics.into_iter().map(slimmed).collect())
        }
        Scope::InstancePublicIps(_) => request.list::<PublicIp>().await,
        Scope::AvailabilitySets(_) => request.list::<AvailabilitySet>().await,
        Scope::RouteTable(_) => request.get::<RouteTable>(&request.path).await.map(into_resources),
        Scope::SecurityGroup(_) => {
            request.get::<SecurityGroup>(&request.path).await.map(into_resources)
        }
        Scope::Subnet(_) => request
            .get::<Subnet>(&request.path)
            .await
            .map(|subnet| into_resources(subnet.map(without_users))),
        Scope::Zones => Ok(Vec::new()),
    };
    Ok(Reading::Resources(
        resources?.into_iter().map(|resource| (resource.id().clone(), resource)).collect(),
    ))
}

struct Request<'a> {
    arm: &'a Client,
    read: &'a Read,
    path: String,
    query: &'a [(&'a str, &'a str)],
}

impl Request<'_> {
    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        if_present(self.arm.get_at(path, self.query).await)
    }

    async fn list<T: Into<Resource> + DeserializeOwned>(&self) -> Result<Vec<Resource>> {
        let Some(ids) = &self.read.only else {
            let listed = if_present(self.arm.list::<T>(&self.path, self.query).await)?;
            let Listed { items, unreadable } = listed.unwrap_or_default();
            let mut found = into_resources(items);
            found.extend(unreadable.into_iter().map(|it| Resource::Unreadable(it.into())));
            return Ok(found);
        };
        let mut found = Vec::new();
        for id in ids {
            found.extend(self.get::<T>(id.as_str()).await?.map(T::into));
        }
        Ok(found)
    }
}

fn into_resources<T: Into<Resource>>(found: impl IntoIterator<Item = T>) -> Vec<Resource> {
    found.into_iter().map(T::into).collect()
}

/// An instance's NIC is never sent back, and there is one for every Node.
fn slimmed(mut resource: Resource) -> Resource {
    if let Resource::Interface(nic) = &mut resource {
        let nic = Arc::make_mut(nic);
        (nic.rest, nic.properties.rest) = Default::default();
        for configuration in nic.properties.ip_configurations.edit() {
            (configuration.rest, configuration.properties.rest) = Default::default();
        }
    }
    resource
}

/// The read-only list of a subnet's users has an entry for every Node and, with Azure CNI, every Pod.
fn without_users(mut subnet: Subnet) -> Subnet {
    subnet.properties.rest.remove("ipConfigurations");
    subnet
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Provider {
    resource_types: Vec<ResourceType>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ResourceType {
    resource_type: azure::Name,
    zone_mappings: Option<Vec<ZoneMapping>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ZoneMapping {
    /// A display name: `East US`.
    location: String,
    zones: Option<Vec<String>>,
}

async fn zones(arm: &Client, config: &Config) -> Result<Vec<String>> {
    let path = format!("/subscriptions/{}/providers/Microsoft.Compute", config.group.subscription);
    let provider: Provider = arm.get_at(&path, &[]).await?;
    let machines =
        provider.resource_types.into_iter().find(|kind| kind.resource_type == "virtualMachines");
    let mut mappings = machines.and_then(|kind| kind.zone_mappings).into_iter().flatten();
    let region = mappings.find(|mapping| config.location == *mapping.location.replace(' ', ""));
    let mut zones = region.and_then(|region| region.zones).unwrap_or_default();
    zones.sort();
    Ok(zones)
}
