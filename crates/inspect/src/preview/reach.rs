//! Who can reach each port of each Service, at the start or at the end of a rehearsal.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use azure::model::{Frontend, LoadBalancer, PublicIp, Rule, SecurityGroup};
use azure::{Model, Resource, ResourceId};
use k8s_openapi::api::core::v1::Service;
use reconcile::{Family, ServiceId};

use super::facts::pools_of;
use super::guard::Guard;
use super::rehearsal::Rehearsal;
use super::sources::Sources;
use services_trace::addresses::Addresses;

/// One port of one Service at one address.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Listener {
    pub service: ServiceId,
    pub address: IpAddr,
    pub is_public: bool,
    /// In upper case.
    pub protocol: String,
    pub port: u16,
}

/// What kube-proxy does with packets that are addressed to a Service's frontend.
#[derive(Clone, Debug, PartialEq)]
pub struct Proxy {
    ports: BTreeSet<(String, u16)>,
    source_ranges: Addresses,
}

/// The resources as they are at one moment.
pub struct Moment<'a> {
    pub resources: BTreeMap<&'a ResourceId, &'a Resource>,
    pub proxies: &'a BTreeMap<ServiceId, Proxy>,
}

pub struct Reach {
    pub guard: Guard,
    pub listeners: BTreeMap<Listener, Addresses>,
}

impl Proxy {
    pub fn of_each(services: &[Service]) -> BTreeMap<ServiceId, Self> {
        let of = |service: &Service| {
            let spec = service.spec.as_ref()?;
            let ports = spec.ports.iter().flatten().filter_map(|it| {
                Some((crate::manifest::protocol(it).to_owned(), it.port.try_into().ok()?))
            });
            let ranges = spec.load_balancer_source_ranges.iter().flatten().map(|it| it.trim());
            let proxy = Self { ports: ports.collect(), source_ranges: Addresses::parse(ranges) };
            Some((ServiceId::from_uid(service.metadata.uid.as_ref()?), proxy))
        };
        services.iter().filter_map(of).collect()
    }

    /// A family in which the Service names no range is not filtered.
    fn filter(&self, sources: Addresses, family: Family) -> Addresses {
        let named = self.source_ranges.and(&Addresses::family(family));
        if named.is_empty() { sources } else { sources.and(&named) }
    }
}

impl<'a> Moment<'a> {
    pub fn all<T: Model + 'a>(&self) -> impl Iterator<Item = &'a T> {
        self.resources.values().filter_map(|it| T::within(it))
    }

    /// The planner reads only the group of `azure.json`.
    pub fn security_group(&self) -> Option<&'a SecurityGroup> {
        self.all().next()
    }

    /// The addresses of public IPs and of private frontends.
    pub fn addresses(&self) -> BTreeSet<IpAddr> {
        let public = self.all::<PublicIp>().filter_map(|ip| ip.properties.address());
        public.chain(self.private_addresses()).collect()
    }

    fn private_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let frontends = self.all::<LoadBalancer>().flat_map(|it| it.properties.frontends.iter());
        frontends.filter_map(|it| it.properties.private_address())
    }

    pub fn reach(&self, rehearsal: &Rehearsal, sources: &Sources) -> Reach {
        let nodes = rehearsal.nodes().flat_map(|node| node.addresses.iter().copied());
        let tags = sources.tags(self.private_addresses().chain(nodes));
        let guard = Guard::new(self.security_group(), sources, tags);
        let mut pools = self.members(rehearsal);
        for members in pools.values_mut() {
            let mut seen = BTreeSet::new();
            members.retain(|it| seen.insert((Family::of(*it), guard.rules_naming(*it))));
        }
        let mut listeners = BTreeMap::new();
        for balancer in self.all::<LoadBalancer>() {
            for rule in balancer.properties.rules.iter() {
                let pool = balancer.id.child("backendAddressPools", rule.properties.pool_name());
                let members = pools.get(&pool);
                for (listener, proxy) in self.listeners(balancer, rule) {
                    let anyone = sources.toward(listener.is_public, Family::of(listener.address));
                    let admitted =
                        members.map(|it| follow(&listener, rule, it, proxy, &guard, anyone));
                    listeners.insert(listener, admitted.unwrap_or_default());
                }
            }
        }
        Reach { guard, listeners }
    }

    /// None for a rule that is no Service's. A rule for all ports carries those that the Service has.
    fn listeners(&self, balancer: &LoadBalancer, rule: &Rule) -> Vec<(Listener, &'a Proxy)> {
        let it = &rule.properties;
        let service = ServiceId::in_name(&rule.name).and_then(|id| self.proxies.get_key_value(&id));
        let front = balancer.properties.frontend(it.frontend_name()).and_then(|it| self.front(it));
        let Some(((service, proxy), (address, is_public))) = service.zip(front) else {
            return Vec::new();
        };
        let ports = match it.frontend_port.unwrap_or_default() {
            0 => proxy.ports.clone(),
            port => [(it.protocol.to_ascii_uppercase(), port)].into(),
        };
        let listener = |(protocol, port)| {
            (Listener { service: service.clone(), address, is_public, protocol, port }, proxy)
        };
        ports.into_iter().map(listener).collect()
    }

    /// The frontend's address, and whether that is public.
    fn front(&self, frontend: &Frontend) -> Option<(IpAddr, bool)> {
        let Some(link) = &frontend.properties.public_ip else {
            return Some((frontend.properties.private_address()?, false));
        };
        Some((PublicIp::within(self.resources.get(&link.id)?)?.properties.address()?, true))
    }

    /// Each pool that has members, with those of their addresses that are known.
    fn members(&self, rehearsal: &Rehearsal) -> HashMap<ResourceId, Vec<IpAddr>> {
        let nodes: HashMap<_, _> =
            rehearsal.nodes().filter_map(|it| Some((it.machine()?, &it.addresses))).collect();
        let mut pools = HashMap::<_, Vec<_>>::new();
        // The copy of Azure does not list a machine in a pool that it joins, so the machines are asked too.
        for resource in self.resources.values() {
            let machine = match resource {
                Resource::Vm(vm) => Some(&vm.id),
                Resource::Interface(nic) => nic.properties.machine.as_ref().map(|it| &it.id),
                _ => continue,
            };
            let addresses = machine.and_then(|id| nodes.get(id)).map_or(&[][..], |it| it);
            for pool in pools_of(resource) {
                pools.entry(pool).or_default().extend(addresses);
            }
        }
        for balancer in self.all::<LoadBalancer>() {
            for pool in balancer.properties.pools.iter() {
                let id = balancer.id.child("backendAddressPools", &pool.name);
                let listed =
                    pool.properties.members.iter().filter_map(|it| it.properties.address());
                let listed: Vec<_> = listed.collect();
                if !listed.is_empty() || !pool.properties.interfaces.is_empty() {
                    pools.entry(id).or_default().extend(listed);
                }
            }
        }
        pools
    }
}

/// Those of `sources` whose packets some member of the pool takes.
fn follow(
    listener: &Listener,
    rule: &Rule,
    members: &[IpAddr],
    proxy: &Proxy,
    guard: &Guard,
    sources: Addresses,
) -> Addresses {
    let family = Family::of(listener.address);
    let port = rule.properties.backend_port.filter(|port| *port != 0).unwrap_or(listener.port);
    let at = |destination| guard.admitted(&sources, &listener.protocol, (destination, port));
    // kube-proxy filters what is sent to the frontend's address, and not the node port.
    if rule.properties.floating_ip == Some(true) {
        return proxy.filter(at(listener.address), family);
    }
    let members = members.iter().filter(|it| Family::of(**it) == family);
    members.fold(Addresses::default(), |so_far, member| so_far.or(&at(*member)))
}
