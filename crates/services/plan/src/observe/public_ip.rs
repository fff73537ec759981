//! Public IPs, and whose they are by upstream's tags.

use std::net::IpAddr;
use std::sync::Arc;

use azure::model::{PublicIp, State};
use azure::{Kind, Name, ResourceId, Scope};
use foldhash::HashMap;
use reconcile::{Family, ServiceId, View};

use crate::tags::{CLUSTER, SERVICES};

/// Every public IP read so far, in any resource group.
pub struct PublicIps<'a> {
    pub all: Vec<ObservedIp<'a>>,
    by_id: HashMap<&'a ResourceId, usize>,
    by_address: HashMap<IpAddr, Vec<usize>>,
    by_service: HashMap<Name, Vec<usize>>,
}

pub struct ObservedIp<'a> {
    pub resource: &'a Arc<PublicIp>,
    pub address: Option<IpAddr>,
    /// The Services that it is tagged with, as `namespace/name`. An IP of the user's or of another cluster has none.
    pub services: Vec<Name>,
    pub other_cluster: Option<&'a str>,
    /// A NIC, gateway or load balancer outside our listing that has it. For those inside, the
    /// listing is newer than the IP's back-reference.
    pub outside_holder: Option<&'a ResourceId>,
}

pub fn ip_scope(ip: &ResourceId) -> Scope {
    Scope::PublicIps(ip.group())
}

impl<'a> PublicIps<'a> {
    pub fn observe(view: &View<'a>, cluster_name: &str) -> Self {
        let listed = view.all(|scope| matches!(scope, Scope::PublicIps(_)));
        let all: Vec<_> = listed.map(|ip| ObservedIp::new(ip, view, cluster_name)).collect();
        let (mut by_address, mut by_service) =
            (HashMap::<_, Vec<_>>::default(), HashMap::<_, Vec<_>>::default());
        for (position, ip) in all.iter().enumerate() {
            ip.address.iter().for_each(|it| by_address.entry(*it).or_default().push(position));
            ip.services
                .iter()
                .for_each(|it| by_service.entry(it.clone()).or_default().push(position));
        }
        let by_id = all.iter().enumerate().map(|(position, ip)| (ip.id(), position)).collect();
        Self { all, by_id, by_address, by_service }
    }

    pub fn get(&self, id: &ResourceId) -> Option<&ObservedIp<'a>> {
        self.all.get(*self.by_id.get(id)?)
    }

    /// A list that is out of date can make it more than one.
    pub fn at(&self, address: IpAddr) -> impl Iterator<Item = &ObservedIp<'a>> {
        self.by_address.get(&address).into_iter().flatten().filter_map(|it| self.all.get(*it))
    }

    pub fn tagged_with(&self, key: &Name) -> impl Iterator<Item = &ObservedIp<'a>> + use<'_, 'a> {
        self.by_service.get(key).into_iter().flatten().filter_map(|it| self.all.get(*it))
    }
}

impl<'a> ObservedIp<'a> {
    fn new(ip: &'a Arc<PublicIp>, view: &View<'a>, cluster_name: &str) -> Self {
        let other_cluster = CLUSTER.on(ip).filter(|name| !name.eq_ignore_ascii_case(cluster_name));
        let holder = ip.properties.holder.as_ref().or(ip.properties.nat_gateway.as_ref());
        let is_listed = |holder: &ResourceId| {
            holder.is_under(Kind::LOAD_BALANCER)
                && holder.is_in(&view.config.load_balancer_group)
                && !view.unreadable().iter().any(|(_, item)| holder.is_inside(&item.id))
        };
        Self {
            resource: ip,
            address: ip.properties.address(),
            services: if other_cluster.is_some() { Vec::new() } else { tagged_services(ip) },
            other_cluster,
            outside_holder: holder.map(|link| &link.id).filter(|id| !is_listed(id)),
        }
    }

    pub fn id(&self) -> &'a ResourceId {
        &self.resource.id
    }

    pub fn state(&self) -> State {
        State::of(&self.resource.properties.state)
    }

    /// Whether it is the cluster's to tag and to delete.
    pub fn is_managed(&self) -> bool {
        !self.services.is_empty()
    }

    /// Whether its address stays ours without a frontend. Azure frees a dynamic one.
    pub fn holds_its_address(&self) -> bool {
        self.is_managed()
            && self.resource.properties.allocation.as_ref().is_none_or(|it| it != "Dynamic")
    }

    pub fn dns_label(&self) -> Option<&'a Name> {
        self.resource.properties.dns.as_ref()?.label.as_ref()
    }

    pub fn family(&self) -> Family {
        Family::of_version(&self.resource.properties.version)
    }
}

fn tagged_services(ip: &PublicIp) -> Vec<Name> {
    // Companies also call a tag `service`. The in-tree provider put it only on the IPs that it named.
    let is_marked = ip.tag(SERVICES.key).is_some()
        || ip.name.split('-').any(|part| ServiceId::in_name(part).is_some());
    let listed = SERVICES.on(ip).filter(|_| is_marked).unwrap_or_default();
    let keys = listed.split(',').map(str::trim).filter(|key| !key.is_empty());
    // Upstream copies a company's tag into its own, so an entry that is no Service shows the user's IP.
    let services = keys.map(|key| key.contains('/').then(|| key.into()));
    services.collect::<Option<_>>().unwrap_or_default()
}
