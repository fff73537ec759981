//! Azure's network resources as last read, indexed by what the stages ask of them.

mod balancer;
mod public_ip;
mod rule;
mod security_group;

use std::net::IpAddr;
use std::sync::Arc;

use azure::config::Sku;
use azure::model::{LoadBalancer, PrivateLink, PublicIp};
use azure::{Name, ResourceId, Scope};
use foldhash::HashMap;
use reconcile::{ServiceId, Step, View};

pub use self::balancer::{ObservedBalancer, ObservedFrontend, Parts};
pub use self::public_ip::{ObservedIp, PublicIps, ip_scope};
pub use self::rule::{
    Destination, backend_port, destination, floats, frontend_port, node_port, single_frontend_port,
};
pub use self::security_group::{LegacyRule, ObservedGroup, ObservedRule, admits_more_than};
use crate::cluster::Cluster;
use crate::ledger::Ledger;
use crate::names;
use crate::settings::Settings;
use crate::tags::{CLUSTER, LINK_OWNER};

pub struct Network<'a> {
    pub balancers: Vec<ObservedBalancer<'a>>,
    pub ips: PublicIps<'a>,
    /// `None` if none is configured, or if it does not exist.
    pub security_group: Step<Option<ObservedGroup<'a>>>,
    pub private_links: Vec<ObservedLink<'a>>,
    /// The positions of a load balancer and of its frontend.
    by_ip: HashMap<&'a ResourceId, (usize, usize)>,
    by_address: HashMap<IpAddr, (usize, usize)>,
}

pub struct ObservedLink<'a> {
    pub resource: &'a PrivateLink,
    pub is_ours: bool,
}

impl<'a> Network<'a> {
    /// Fails until the load balancers and the cluster's public IPs are known. Nothing can be said without them.
    pub fn observe(
        view: &mut View<'a>,
        settings: &Settings,
        cluster: &Cluster,
        ledger: &Ledger,
    ) -> Step<Self> {
        let config = view.config;
        config.security_group.iter().for_each(|id| view.want(&Scope::SecurityGroup(id.clone())));
        if config.sku == Sku::Standard && config.has_zones() && !cluster.services.is_empty() {
            view.want(&Scope::Zones);
        }
        let listed =
            view.list::<Arc<LoadBalancer>>(&Scope::Balancers(config.load_balancer_group.clone()));
        let home = view.read(&Scope::PublicIps(config.public_ip_group.clone()));
        let listed = listed?;
        home?;

        let mut stems =
            vec![names::default_balancer(settings), settings.cluster_name.as_str().into()];
        stems.extend(config.balancers.iter().map(|entry| entry.name.clone()));
        let nodes = cluster.nodes.values().filter(|_| config.sku == Sku::Basic);
        stems.extend(nodes.filter_map(|node| node.set_name(view).ok()?));
        let is_ours = |id: &ResourceId| stems.contains(&names::stem(id));
        view.rule_out(|scope, item| {
            matches!(scope, Scope::Balancers(_))
                && (is_ours(&item.id)
                    || cluster.services.keys().any(|id| item.mentions(id.as_str())))
        })?;

        let ips = PublicIps::observe(view, &settings.cluster_name);
        let observe = |it: &'a Arc<LoadBalancer>| ObservedBalancer::new(it, is_ours(&it.id), &ips);
        let balancers: Vec<_> = listed.map(observe).collect();
        let (mut by_ip, mut by_address) = (HashMap::default(), HashMap::default());
        for (outer, balancer) in balancers.iter().enumerate() {
            for (inner, frontend) in balancer.frontends.iter().enumerate() {
                let it = &frontend.resource.properties;
                by_ip.extend(it.public_ip.as_ref().map(|ip| (&ip.id, (outer, inner))));
                // A private address counts only in the cluster's own network.
                let network = it.subnet.as_ref().zip(config.vnet.as_ref());
                if network.is_none_or(|(subnet, vnet)| subnet.id.is_inside(vnet)) {
                    by_address.extend(frontend.address.map(|address| (address, (outer, inner))));
                }
            }
        }
        let is_the_clusters = |id: &ServiceId| {
            let mut frontends =
                balancers.iter().filter(|it| it.is_ours).flat_map(|it| &it.frontends);
            cluster.services.contains_key(id)
                || ledger.services.contains_key(id)
                || frontends.any(|it| it.has_rule_of(id))
        };
        let security_group = ObservedGroup::read(view, cluster, is_the_clusters);
        let link = |resource: &'a PrivateLink| {
            let cluster = CLUSTER.on(resource).filter(|_| LINK_OWNER.on(resource).is_some());
            let is_ours = cluster.is_some_and(|it| it.eq_ignore_ascii_case(&settings.cluster_name));
            ObservedLink { resource, is_ours }
        };
        let private_links = view.all(|it| matches!(it, Scope::PrivateLinks(_))).map(link).collect();
        Ok(Self { balancers, ips, security_group, private_links, by_ip, by_address })
    }

    pub fn balancer(&self, id: &ResourceId) -> Option<&ObservedBalancer<'a>> {
        self.balancers.iter().find(|balancer| balancer.id() == id)
    }

    pub fn frontend_of(&self, ip: &PublicIp) -> Option<&ObservedFrontend<'a>> {
        self.frontend(self.by_ip.get(&ip.id)?)
    }

    pub fn frontend_at(&self, address: IpAddr) -> Option<&ObservedFrontend<'a>> {
        self.frontend(self.by_address.get(&address)?)
    }

    /// Azure may give a deleted machine's address to a frontend while its Node is still there.
    pub fn may_be_a_machines(&self, address: IpAddr) -> bool {
        self.frontend_at(address).is_none()
    }

    /// The security group, if it has been read and exists.
    pub fn group(&self) -> Option<&ObservedGroup<'a>> {
        self.security_group.as_ref().ok()?.as_ref()
    }

    /// Passes if the security group shows the entries that are in force.
    pub fn shows_entries(&self) -> Step<()> {
        let group = self.security_group.as_ref().map_err(Clone::clone)?;
        group.as_ref().map_or(Ok(()), |group| group.in_effect.clone())
    }

    pub fn private_link_on(
        &self,
        balancer: &ResourceId,
        frontend: &Name,
    ) -> Option<&ObservedLink<'a>> {
        self.private_links.iter().find(|link| {
            let mut frontends = link.resource.properties.frontends.iter();
            frontends.any(|it| frontend == it.id.name() && it.id.is_inside(balancer))
        })
    }

    /// Whether the address cannot go to anyone else: a frontend or a managed public IP of ours has it.
    pub fn holds(&self, address: IpAddr) -> bool {
        self.frontend_at(address).is_some_and(|frontend| frontend.is_on_our_balancer)
            || self.ips.at(address).any(ObservedIp::is_managed)
    }

    /// Whether something that is not this cluster's is seen to have the address.
    pub fn is_taken_by_another(&self, address: IpAddr) -> bool {
        self.frontend_at(address).is_some_and(|frontend| !frontend.is_on_our_balancer)
            || self
                .ips
                .at(address)
                .any(|ip| ip.outside_holder.is_some() || ip.other_cluster.is_some())
    }

    /// What is named after each Service, on all load balancers.
    pub fn parts_by_service(&'a self) -> HashMap<ServiceId, Vec<Parts<'a>>> {
        let mut all: HashMap<_, Vec<_>> = HashMap::default();
        for (service, parts) in self.balancers.iter().flat_map(ObservedBalancer::parts) {
            all.entry(service).or_default().push(parts);
        }
        all
    }

    fn frontend(&self, (balancer, frontend): &(usize, usize)) -> Option<&ObservedFrontend<'a>> {
        self.balancers.get(*balancer)?.frontends.get(*frontend)
    }
}
