//! A load balancer, and what each Service has on it by upstream's names.

use std::net::IpAddr;
use std::sync::Arc;

use azure::model::{Frontend, LoadBalancer, Pool, Probe, Rule, State};
use azure::{Name, ResourceId};
use foldhash::HashMap;
use reconcile::ServiceId;

use super::public_ip::PublicIps;

pub struct ObservedBalancer<'a> {
    pub resource: &'a Arc<LoadBalancer>,
    /// The configuration gives the cluster a load balancer of this name.
    pub is_ours: bool,
    pub frontends: Vec<ObservedFrontend<'a>>,
    by_name: HashMap<&'a Name, usize>,
}

/// A frontend and what uses it.
pub struct ObservedFrontend<'a> {
    pub resource: &'a Frontend,
    pub balancer: &'a ResourceId,
    pub is_on_our_balancer: bool,
    /// `None` also if its public IP has not been read.
    pub address: Option<IpAddr>,
    /// Its public IP is ours and static, and so keeps the address when the frontend goes.
    pub ip_holds_address: bool,
    /// The Service that it is named after. Any other frontend is the user's.
    pub namesake: Option<ServiceId>,
    pub rules: Vec<&'a Rule>,
    /// An outbound rule, NAT rule or NAT pool that uses it.
    pub other_user: Option<&'a Name>,
}

/// What one Service has on one load balancer.
pub struct Parts<'a> {
    pub balancer: &'a ObservedBalancer<'a>,
    /// The frontends that are named after it or carry its rules.
    pub frontends: Vec<&'a ObservedFrontend<'a>>,
    pub rules: Vec<(&'a Rule, &'a ObservedFrontend<'a>)>,
    pub probes: Vec<&'a Probe>,
}

impl<'a> ObservedBalancer<'a> {
    pub fn new(resource: &'a Arc<LoadBalancer>, is_ours: bool, ips: &PublicIps<'a>) -> Self {
        let parts = &resource.properties;
        let observe = |frontend: &'a Frontend| {
            let ip = frontend.properties.public_ip.as_ref().and_then(|link| ips.get(&link.id));
            ObservedFrontend {
                resource: frontend,
                balancer: &resource.id,
                is_on_our_balancer: is_ours,
                address: ip.map_or_else(|| frontend.properties.private_address(), |ip| ip.address),
                ip_holds_address: ip.is_some_and(|ip| ip.holds_its_address()),
                namesake: ServiceId::in_name(&frontend.name),
                rules: Vec::new(),
                other_user: None,
            }
        };
        let mut frontends: Vec<_> = parts.frontends.iter().map(observe).collect();
        let by_name: HashMap<_, _> = parts.frontends.iter().map(|it| &it.name).zip(0..).collect();
        let position = |name: &str| by_name.get(&Name::from(name)).copied();
        for rule in parts.rules.iter() {
            if let Some(at) = position(rule.properties.frontend_name()) {
                frontends[at].rules.push(rule);
            }
        }
        let nat =
            parts.nat().flat_map(|it| it.properties.frontend.iter().map(|link| (link, &it.name)));
        let outbound = (parts.outbound_rules.iter())
            .flat_map(|it| it.properties.frontends.iter().map(|link| (link, &it.name)));
        for (link, user) in nat.chain(outbound) {
            if let Some(at) = position(link.id.name()) {
                frontends[at].other_user = Some(user);
            }
        }
        Self { resource, is_ours, frontends, by_name }
    }

    pub fn id(&self) -> &'a ResourceId {
        &self.resource.id
    }

    pub fn state(&self) -> State {
        State::of(&self.resource.properties.state)
    }

    pub fn frontend(&self, name: &Name) -> Option<&ObservedFrontend<'a>> {
        self.frontends.get(*self.by_name.get(name)?)
    }

    pub fn has_rule_to(&self, pool: &Name) -> bool {
        self.resource.properties.rules.iter().any(|rule| *pool == rule.properties.pool_name())
    }

    pub fn pool(&self, name: &str) -> Option<&'a Pool> {
        self.resource.properties.pool(name)
    }

    pub(super) fn parts(&'a self) -> HashMap<ServiceId, Parts<'a>> {
        let mut all = HashMap::default();
        let empty = || Parts { balancer: self, frontends: vec![], rules: vec![], probes: vec![] };
        for frontend in &self.frontends {
            let rules = frontend.rules.iter().map(|it| (ServiceId::in_name(&it.name), Some(*it)));
            for (service, rule) in rules.chain([(frontend.namesake.clone(), None)]) {
                let Some(service) = service else { continue };
                let parts = all.entry(service).or_insert_with(empty);
                parts.rules.extend(rule.map(|rule| (rule, frontend)));
                if !parts.frontends.last().is_some_and(|last| last.is(frontend)) {
                    parts.frontends.push(frontend);
                }
            }
        }
        for probe in self.resource.properties.probes.iter() {
            if let Some(service) = ServiceId::in_name(&probe.name) {
                all.entry(service).or_insert_with(empty).probes.push(probe);
            }
        }
        all
    }
}

impl<'a> ObservedFrontend<'a> {
    pub fn name(&self) -> &'a Name {
        &self.resource.name
    }

    pub fn is(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }

    pub fn ip(&self) -> Option<&'a ResourceId> {
        self.resource.properties.public_ip.as_ref().map(|link| &link.id)
    }

    pub fn has_rule_of(&self, service: &ServiceId) -> bool {
        self.rules.iter().any(|rule| rule.name.has_prefix(service.as_str()))
    }

    /// Something besides the Service's own rules that uses this frontend.
    pub fn user_besides(&self, service: &ServiceId) -> Option<&'a Name> {
        let mut rules = self.rules.iter().map(|rule| &rule.name);
        self.other_user.or_else(|| rules.find(|name| !name.has_prefix(service.as_str())))
    }
}
