//! The part of Azure that Services' packets cross, indexed so that many can be followed.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::rc::Rc;

use azure::model::{Frontend, LoadBalancer, Pool, PublicIp, Rest};
use azure::{Name, ResourceId};
use reconcile::{Family, ServiceId};
use serde::Deserialize;
use services_plan::Listening;

use crate::gate::Gate;

pub const SECURITY_GROUP: &str = "networkSecurityGroup";
pub const ROUTE_TABLE: &str = "routeTable";

#[derive(Default)]
pub struct Network<'a> {
    fronts: Vec<Front<'a>>,
    /// Positions in `fronts`.
    by_address: HashMap<IpAddr, Vec<usize>>,
    by_service: HashMap<ServiceId, BTreeSet<usize>>,
    pools: BTreeMap<(&'a ResourceId, &'a Name), Vec<Backend>>,
}

#[derive(Clone, Copy)]
pub struct Front<'a> {
    pub balancer: &'a LoadBalancer,
    pub frontend: &'a Frontend,
    pub address: Option<IpAddr>,
    /// Its public IP could not be read.
    pub is_unread: bool,
}

/// A member of a pool.
pub struct Backend {
    /// Its Node's name, if it has a Node.
    pub name: String,
    /// `None` if its NIC was not found.
    pub address: Option<IpAddr>,
    /// `None` if something that guards it could not be read.
    gate: Option<Rc<Gate>>,
    /// Members that no security rule tells apart have the same number, and one verdict serves them all.
    pub(crate) class: usize,
}

/// A link that the models keep among their unnamed fields.
pub fn linked(rest: &Rest, field: &str) -> Option<ResourceId> {
    ResourceId::deserialize(rest.get(field)?.get("id")?).ok()
}

impl Front<'_> {
    pub fn is_public(&self) -> bool {
        self.frontend.properties.public_ip.is_some()
    }
}

impl Backend {
    pub fn new(name: String, address: Option<IpAddr>, gate: Option<Rc<Gate>>) -> Self {
        Self { name, address, gate, class: 0 }
    }

    /// What guards it, and its own address.
    pub fn gate(&self) -> Option<(&Gate, IpAddr)> {
        self.gate.as_deref().zip(self.address)
    }
}

impl<'a> Network<'a> {
    /// `public_ip` gives `None` for one that could not be read.
    pub fn new(
        balancers: impl IntoIterator<Item = &'a LoadBalancer>,
        public_ip: impl Fn(&ResourceId) -> Option<&'a PublicIp>,
        mut members: impl FnMut(&'a Pool) -> Vec<Backend>,
    ) -> Self {
        let mut network = Self::default();
        for balancer in balancers {
            network.add_fronts(balancer, &public_ip);
            for pool in balancer.properties.pools.iter() {
                network.pools.insert((&balancer.id, &pool.name), members(pool));
            }
        }
        let (mut classes, mut known) = (HashMap::new(), HashMap::new());
        for backend in network.pools.values_mut().flatten() {
            let Some((gate, address)) = backend.gate() else { continue };
            let place = std::ptr::from_ref(gate);
            backend.class = *known.entry((place, address)).or_insert_with(|| {
                let next = classes.len() + 1;
                *classes.entry((place, gate.rules_for(address))).or_insert(next)
            });
        }
        network
    }

    fn add_fronts(
        &mut self,
        balancer: &'a LoadBalancer,
        public_ip: impl Fn(&ResourceId) -> Option<&'a PublicIp>,
    ) {
        let mut by_name = BTreeMap::new();
        for frontend in balancer.properties.frontends.iter() {
            let ip = frontend.properties.public_ip.as_ref().map(|link| public_ip(&link.id));
            let address = match ip {
                Some(ip) => ip.and_then(|it| it.properties.address()),
                None => frontend.properties.private_address(),
            };
            let (at, is_unread) = (self.fronts.len(), matches!(ip, Some(None)));
            self.fronts.push(Front { balancer, frontend, address, is_unread });
            address.into_iter().for_each(|it| self.by_address.entry(it).or_default().push(at));
            by_name.insert(frontend.name.clone(), at);
        }
        let own = by_name.iter().map(|(name, at)| (name, *at));
        let shared = balancer.properties.rules.iter().filter_map(|rule| {
            Some((&rule.name, *by_name.get(&Name::from(rule.properties.frontend_name()))?))
        });
        for (id, at) in own.chain(shared).filter_map(|(it, at)| Some((ServiceId::in_name(it)?, at)))
        {
            self.by_service.entry(id).or_default().insert(at);
        }
    }

    /// The frontend behind the Service's address, or else one that was built for the Service.
    pub fn front_of(&self, service: &Listening, family: Family) -> Option<Front<'a>> {
        let own = self.by_service.get(&service.id);
        let reported = service.addresses.iter().filter_map(|it| self.by_address.get(it)).flatten();
        let fronts = reported.chain(own.into_iter().flatten());
        let fronts = fronts.filter_map(|at| Some((*at, *self.fronts.get(*at)?)));
        let rank = |(at, front): &(usize, Front<'_>)| {
            let is_reported = front.address.is_some_and(|it| service.addresses.contains(&it));
            (!is_reported, !own.is_some_and(|it| it.contains(at)), front.address.is_none(), *at)
        };
        let fronts = fronts.filter(|(_, it)| it.address.is_none_or(|it| Family::of(it) == family));
        fronts.min_by_key(rank).map(|(_, front)| front)
    }

    pub(crate) fn members(&self, balancer: &'a LoadBalancer, pool: &'a Pool) -> &[Backend] {
        self.pools.get(&(&balancer.id, &pool.name)).map_or(&[], Vec::as_slice)
    }
}
