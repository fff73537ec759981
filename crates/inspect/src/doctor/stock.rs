//! The cluster's resources as read, and those among them that are Failed or retired.

use std::collections::{BTreeMap, BTreeSet};

use azure::config::Sku;
use azure::model::{LoadBalancer, PublicIp, State, Vm};
use azure::{Model, Name, Resource, ResourceId, Scope};
use reconcile::{Observed, ServiceId};
use services_plan::{Cluster, Settings};

use super::{Check, Finding, Level};

const CLUSTER_TAG: &str = "k8s-azure-cluster-name";

pub struct Stock<'a> {
    pub settings: &'a Settings,
    pub cluster: &'a Cluster,
    pub observed: &'a Observed,
}

impl<'a> Stock<'a> {
    pub fn all<T: Model + 'a>(&self) -> impl Iterator<Item = &'a T> + use<'a, T> {
        self.observed.listings.values().flat_map(|it| it.values()).filter_map(T::within)
    }

    /// `None` if it could not be read, and `Some(None)` if it does not exist.
    pub fn get<T: Model>(&self, scope: &Scope, id: &ResourceId) -> Option<Option<&'a T>> {
        let found = self.observed.listings.get(scope)?.get(id);
        found.map_or(Some(None), |resource| T::within(resource).map(Some))
    }

    /// A resource group can hold the load balancers of others.
    pub fn balancers(&self) -> Vec<&'a LoadBalancer> {
        let Settings { config, cluster_name, .. } = self.settings;
        let is_ours = |balancer: &&LoadBalancer| {
            let stem = balancer.name.without_suffix("-internal").unwrap_or(&balancer.name);
            let mut names =
                config.balancers.iter().map(|it| &it.name).chain(&config.load_balancer_name);
            let serves =
                |name: &Name| self.cluster.services.keys().any(|id| name.has_prefix(id.as_str()));
            stem.eq_ignore_ascii_case(cluster_name)
                || names.any(|name| name == stem)
                || balancer.properties.rules.iter().any(|rule| serves(&rule.name))
        };
        self.all().filter(is_ours).collect()
    }

    /// The load balancers on which a frontend or a rule is named after each Service.
    pub fn balancers_by_service(&self) -> BTreeMap<ServiceId, BTreeSet<&'a ResourceId>> {
        let mut homes = BTreeMap::<_, BTreeSet<_>>::new();
        for LoadBalancer { id, properties, .. } in self.all() {
            let frontends = properties.frontends.iter().map(|it| &it.name);
            let names = frontends.chain(properties.rules.iter().map(|it| &it.name));
            for service in names.filter_map(|name| ServiceId::in_name(name)) {
                homes.entry(service).or_default().insert(id);
            }
        }
        homes
    }

    fn public_ips(&self) -> Vec<&'a PublicIp> {
        let frontends = self.balancers().into_iter().flat_map(|it| it.properties.frontends.iter());
        let used: BTreeSet<_> =
            frontends.filter_map(|it| Some(&it.properties.public_ip.as_ref()?.id)).collect();
        let is_tagged = |ip: &PublicIp| ip.tag(CLUSTER_TAG) == Some(&self.settings.cluster_name);
        self.all().filter(|ip: &&PublicIp| used.contains(&ip.id) || is_tagged(ip)).collect()
    }

    pub fn failed(&self) -> Vec<Finding> {
        let balancers = self.balancers().into_iter().map(|it| &it.id);
        let own: BTreeSet<_> =
            balancers.chain(self.public_ips().into_iter().map(|it| &it.id)).collect();
        let (mut network, mut machines) = (BTreeSet::new(), BTreeSet::new());
        let all = self.observed.listings.values().flat_map(|it| it.values());
        for resource in all.filter(|it| it.state() == State::Failed) {
            match resource {
                Resource::LoadBalancer(_) | Resource::PublicIp(_)
                    if !own.contains(resource.id()) =>
                {
                    false
                }
                Resource::Vm(_) | Resource::ScaleSet(_) => machines.insert(resource.id()),
                _ => network.insert(resource.id()),
            };
        }
        let lists = [
            (
                network,
                Level::Problem,
                "Failed, which can block every write that refers to them",
                "Find the cause in the activity log, then write each again: az resource update --ids ID.",
            ),
            (
                machines,
                Level::Warning,
                "Failed machines or scale sets",
                "Find the cause in the instance view, then update, reimage or replace each.",
            ),
        ];
        let lists = lists.into_iter().filter(|(ids, ..)| !ids.is_empty());
        lists
            .map(|(ids, level, text, remedy)| Check::Failed.finds(level, text, remedy).about(ids))
            .collect()
    }

    pub fn retired(&self) -> Vec<Finding> {
        let balancers =
            self.balancers().into_iter().filter(|it| it.is_basic()).map(|it| it.id.short());
        let ips = self.public_ips().into_iter().filter(|it| it.is_basic()).map(|it| it.id.short());
        let key = (self.settings.config.sku == Sku::Basic)
            .then_some("loadBalancerSku in the configuration");
        let has_blob = |vm: &&Vm| {
            let disk = vm.properties.storage_profile.as_ref().and_then(|it| it.os_disk.as_ref());
            disk.is_some_and(|disk| disk.vhd.is_some())
        };
        let lists: [(Vec<_>, _, _); 2] = [
            (
                key.into_iter().chain(balancers).chain(ips).collect(),
                "Azure retired Basic load balancers and public IPs on 2025-09-30",
                "Upgrade the public IPs to Standard, and set loadBalancerSku to standard.",
            ),
            (
                self.all().filter(has_blob).map(|vm| vm.id.short()).collect(),
                "Azure retired unmanaged disks on 2026-03-31",
                "Convert the machines to managed disks: az vm convert.",
            ),
        ];
        let lists = lists.into_iter().filter(|(names, ..)| !names.is_empty());
        lists
            .map(|(names, text, remedy)| {
                Check::Retired.finds(Level::Warning, text, remedy).about(names)
            })
            .collect()
    }
}
