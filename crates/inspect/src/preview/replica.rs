//! A private copy of Azure, and what a write does to it.
//!
//! It does only what the planner depends on: it stores the body, assigns addresses, and drops back-references.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use azure::model::{LoadBalancer, NetworkTemplate, Pool, PublicIp, is_ipv6};
use azure::{Name, Resource, ResourceId, Scope};
use reconcile::{Action, Family, Observed, ServiceId, Write};
use serde::Deserialize;
use serde_json::Value;

use super::Unassigned;
use super::facts::pools_of;

#[derive(Default)]
pub struct Replica {
    pub observed: Observed,
    pub touched: BTreeMap<ResourceId, Touch>,
    /// The pools whose NICs Azure turned into addresses, without a break.
    pub migrated: BTreeSet<ResourceId>,
}

/// A resource that was written.
pub struct Touch {
    pub scope: Scope,
    pub before: Option<Resource>,
    pub was_deleted: bool,
    pub services: BTreeSet<ServiceId>,
}

impl Replica {
    pub fn get(&self, scope: &Scope, id: &ResourceId) -> Option<&Resource> {
        self.observed.listings.get(scope)?.get(id)
    }

    /// `owner` names the Service that a new address is for, given the name of what gets it.
    pub fn apply(
        &mut self,
        write: &Write,
        unassigned: &mut Unassigned,
        owner: impl Fn(&str) -> String,
    ) -> Result<()> {
        let (scope, id) = (&write.effect.scope, &write.resource);
        let now = self.get(scope, id).cloned();
        let touch = self.touch(scope, id);
        touch.services.extend(write.effect.services.iter().cloned());
        touch.was_deleted |= write.action == Action::Delete && write.target == *id;

        let mut next = match (&write.action, now) {
            (Action::Delete, _) if write.target == *id => {
                self.observed.listings.get_mut(scope).and_then(|listing| listing.remove(id));
                return Ok(());
            }
            (Action::Put(body), now) if write.target == *id => put(scope, now, body)?,
            (Action::Put(body), Some(Resource::LoadBalancer(mut balancer))) => {
                let pool = Pool::deserialize(body)?;
                let pools = Arc::make_mut(&mut balancer).properties.pools.edit();
                let known = pools.iter_mut().find(|it| it.name == pool.name);
                let known = known.context("no such pool")?;
                let before = std::mem::replace(known, pool);
                known.properties.interfaces = before.properties.interfaces;
                Resource::LoadBalancer(balancer)
            }
            (Action::Delete, Some(Resource::PrivateLink(mut link))) => {
                Arc::make_mut(&mut link)
                    .properties
                    .connections
                    .edit()
                    .retain(|it| it.id != write.target);
                Resource::PrivateLink(link)
            }
            (Action::Post("migrateToIpBased", body), Some(Resource::LoadBalancer(balancer))) => {
                self.migrate(Arc::unwrap_or_clone(balancer), &Vec::deserialize(&body["pools"])?)
                    .into()
            }
            _ => bail!("cannot tell what the write to {} does", write.target.short()),
        };
        let mut assign = |name: &str, version: &Option<Name>, kind: &str| {
            let (family, word) =
                if is_ipv6(version) { (Family::V6, " IPv6") } else { (Family::V4, "") };
            unassigned.address(family, &format!("new {kind}{word} address of {}", owner(name)))
        };
        match &mut next {
            Resource::PublicIp(ip) if ip.properties.address.is_none() => {
                let PublicIp { name, properties, .. } = Arc::make_mut(ip);
                properties.address = Some(assign(name, &properties.version, "public").to_string());
            }
            Resource::LoadBalancer(balancer) => {
                for frontend in Arc::make_mut(balancer).properties.frontends.edit() {
                    let it = &mut frontend.properties;
                    if it.subnet.is_some() && it.private_address.is_none() {
                        let address = assign(&frontend.name, &it.version, "private");
                        it.private_address = Some(address.to_string());
                    }
                }
            }
            _ => {}
        }
        self.store(scope, next);
        Ok(())
    }

    fn touch(&mut self, scope: &Scope, id: &ResourceId) -> &mut Touch {
        let listing = self.observed.listings.get(scope);
        self.touched.entry(id.clone()).or_insert_with(|| Touch {
            scope: scope.clone(),
            before: listing.and_then(|listing| listing.get(id)).cloned(),
            was_deleted: false,
            services: BTreeSet::new(),
        })
    }

    fn store(&mut self, scope: &Scope, resource: Resource) {
        let id = resource.id().clone();
        let (named, before) = (pools_of(&resource), self.get(scope, &id).map(pools_of));
        for left in before.iter().flatten().filter(|pool| !named.contains(pool)) {
            let Some(balancer) = left.parent() else { continue };
            let listing = self.observed.listings.get_mut(&Scope::Balancers(balancer.group()));
            if let Some(Resource::LoadBalancer(it)) = listing.and_then(|it| it.get_mut(&balancer)) {
                let pools = Arc::make_mut(it).properties.pools.edit();
                for pool in pools.iter_mut().filter(|it| it.name == left.name()) {
                    pool.properties.interfaces.edit().retain(|link| !link.id.is_inside(&id));
                }
            }
        }
        self.observed.listings.entry(scope.clone()).or_default().insert(id, resource);
    }

    /// The machines stop naming the pools. The next plan then lists their addresses, as Azure would have.
    fn migrate(&mut self, mut balancer: LoadBalancer, pools: &[Name]) -> LoadBalancer {
        for pool in
            balancer.properties.pools.edit().iter_mut().filter(|it| pools.contains(&it.name))
        {
            pool.properties.interfaces.edit().clear();
            self.migrated.insert(balancer.id.child("backendAddressPools", &pool.name));
        }
        balancer
    }
}

/// A pool's NICs are read-only: a PUT leaves them out, and Azure keeps them.
fn keep_interfaces(next: &mut LoadBalancer, now: &LoadBalancer) {
    for pool in next.properties.pools.edit() {
        if let Some(before) = now.properties.pools.iter().find(|it| it.name == pool.name) {
            pool.properties.interfaces.clone_from(&before.properties.interfaces);
        }
    }
}

/// A Network PUT replaces the resource, and a Compute PUT merges.
fn put(scope: &Scope, now: Option<Resource>, body: &Value) -> Result<Resource> {
    fn whole<T: Into<Resource> + for<'de> Deserialize<'de>>(body: &Value) -> Result<Resource> {
        let mut body = body.clone();
        body["properties"]["provisioningState"] = "Succeeded".into();
        Ok(T::deserialize(body)?.into())
    }
    use azure::model as m;
    let properties = &body["properties"];
    match (scope, now) {
        (Scope::Balancers(_), now) => {
            let mut next = whole::<LoadBalancer>(body)?;
            if let (Resource::LoadBalancer(next), Some(Resource::LoadBalancer(now))) =
                (&mut next, now)
            {
                keep_interfaces(Arc::make_mut(next), &now);
            }
            Ok(next)
        }
        (Scope::PublicIps(_), _) => whole::<PublicIp>(body),
        (Scope::PrivateLinks(_), _) => whole::<m::PrivateLink>(body),
        (Scope::SecurityGroup(_), _) => whole::<m::SecurityGroup>(body),
        (Scope::Subnet(_), _) => whole::<m::Subnet>(body),
        (Scope::RouteTable(_), _) => whole::<m::RouteTable>(body),
        (Scope::Interfaces(_), _) => whole::<m::Interface>(body),
        (_, Some(Resource::Vm(mut vm))) => {
            let template =
                NetworkTemplate::deserialize(&properties["networkProfileConfiguration"])?;
            Arc::make_mut(&mut vm).properties.network_profile_configuration = Some(template);
            Ok(Resource::Vm(vm))
        }
        (_, Some(Resource::ScaleSet(mut set))) => {
            let template = &properties["virtualMachineProfile"]["networkProfile"];
            let profile =
                Arc::make_mut(&mut set).properties.virtual_machine_profile.get_or_insert_default();
            profile.network_profile = Some(NetworkTemplate::deserialize(template)?);
            Ok(Resource::ScaleSet(set))
        }
        _ => bail!("cannot tell what a write to {scope} does"),
    }
}
