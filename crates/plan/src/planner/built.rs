//! The load balancers as they stand, indexed by what planning asks of them.

use std::borrow::Cow;
use std::net::IpAddr;

use azure::model::{Child, Frontend, List, LoadBalancer, Probe, PublicIp, Rule, State};
use azure::{Config, Model, Name, ResourceId, Scope};
use foldhash::HashMap;

use super::{Cluster, Round, public_ip};
use crate::ServiceId;
use crate::observed::View;

pub struct Balancer<'a> {
    pub resource: &'a LoadBalancer,
    /// Whether any frontend has no load-balancing rule.
    pub has_idle_seat: bool,
    seats: Vec<Seat<'a>>,
    by_name: HashMap<&'a Name, usize>,
    by_ip: HashMap<&'a ResourceId, usize>,
    by_address: HashMap<IpAddr, usize>,
}

/// A frontend and what uses it.
pub struct Seat<'a> {
    pub frontend: &'a Frontend,
    pub rules: Vec<&'a Rule>,
    /// An outbound rule, NAT rule or NAT pool that uses it.
    pub other_user: Option<&'a Name>,
    /// Its public IP and the address of that, if it is in the cluster's own group.
    pub home_ip: Option<(&'a PublicIp, Option<IpAddr>)>,
}

/// What one Service has on one load balancer.
pub struct Holding<'a> {
    pub balancer: &'a Balancer<'a>,
    /// The frontends that are named after it or carry its rules.
    pub seats: Vec<&'a Seat<'a>>,
    pub rules: Vec<&'a Rule>,
    pub probes: Vec<&'a Probe>,
}

impl<'a> Balancer<'a> {
    pub fn new(resource: &'a LoadBalancer, view: &View<'a>, config: &Config) -> Self {
        let home = view.observed.listings.get(&Scope::PublicIps(config.public_ip_group.clone()));
        let home_ip = |frontend: &Frontend| {
            let ip = PublicIp::within(home?.get(&frontend.properties.public_ip.as_ref()?.id)?)?;
            Some((ip, ip.properties.address()))
        };
        let parts = &resource.properties;
        let frontends = || parts.frontends.iter().zip(0..);
        let by_name: HashMap<_, _> =
            frontends().map(|(frontend, at)| (&frontend.name, at)).collect();
        let position = |name: &str| by_name.get(&Name::from(name)).copied();
        let mut seats: Vec<_> = parts
            .frontends
            .iter()
            .map(|frontend| Seat {
                frontend,
                rules: Vec::new(),
                other_user: None,
                home_ip: home_ip(frontend),
            })
            .collect();
        for rule in parts.rules.iter() {
            if let Some(at) = position(rule.properties.frontend_name()) {
                seats[at].rules.push(rule);
            }
        }
        let nat = parts
            .nat()
            .flat_map(|nat| nat.properties.frontend.iter().map(|link| (link, &nat.name)));
        let outbound = (parts.outbound_rules.iter())
            .flat_map(|rule| rule.properties.frontends.iter().map(|link| (link, &rule.name)));
        for (link, user) in nat.chain(outbound) {
            if let Some(at) = position(link.id.name()) {
                seats[at].other_user = Some(user);
            }
        }
        Self {
            resource,
            has_idle_seat: seats.iter().any(|seat| seat.rules.is_empty()),
            seats,
            by_name,
            by_ip: frontends()
                .filter_map(|(it, at)| Some((&it.properties.public_ip.as_ref()?.id, at)))
                .collect(),
            by_address: frontends()
                .filter_map(|(it, at)| Some((it.properties.private_address()?, at)))
                .collect(),
        }
    }

    pub fn id(&self) -> &'a ResourceId {
        &self.resource.id
    }

    pub fn state(&self) -> State {
        State::of(&self.resource.properties.state)
    }

    pub fn seat(&self, name: &Name) -> Option<&Seat<'a>> {
        self.seats.get(*self.by_name.get(name)?)
    }

    pub fn seat_of_ip(&self, ip: &ResourceId) -> Option<&Seat<'a>> {
        self.seats.get(*self.by_ip.get(ip)?)
    }

    pub fn seat_of_address(&self, private: IpAddr) -> Option<&Seat<'a>> {
        self.seats.get(*self.by_address.get(&private)?)
    }

    pub fn holdings(&'a self) -> HashMap<ServiceId, Holding<'a>> {
        let mut holdings = HashMap::default();
        let empty =
            || Holding { balancer: self, seats: Vec::new(), rules: Vec::new(), probes: Vec::new() };
        for seat in &self.seats {
            let names = seat.rules.iter().map(|rule| &rule.name).chain([&seat.frontend.name]);
            for owner in names.filter_map(|name| ServiceId::in_name(name)) {
                let seats = &mut holdings.entry(owner).or_insert_with(empty).seats;
                if !seats.iter().any(|known| known.frontend.name == seat.frontend.name) {
                    seats.push(seat);
                }
            }
        }
        for (owner, rule) in with_owners(&self.resource.properties.rules) {
            holdings.entry(owner).or_insert_with(empty).rules.push(rule);
        }
        for (owner, probe) in with_owners(&self.resource.properties.probes) {
            holdings.entry(owner).or_insert_with(empty).probes.push(probe);
        }
        holdings
    }
}

fn with_owners<P: Default + PartialEq>(
    children: &[Child<P>],
) -> impl Iterator<Item = (ServiceId, &Child<P>)> {
    children.iter().filter_map(|child| Some((ServiceId::in_name(&child.name)?, child)))
}

impl Seat<'_> {
    /// Something besides the Service's own rules that uses this frontend.
    pub fn user_besides(&self, service: &ServiceId) -> Option<&Name> {
        let mut rules = self.rules.iter().map(|rule| &rule.name);
        self.other_user.or_else(|| rules.find(|name| !name.has_prefix(service.as_str())))
    }

    /// Whether the Service may change or remove it without touching anyone else.
    pub fn is_only_for(&self, service: &ServiceId) -> bool {
        let is_its = match ServiceId::in_name(&self.frontend.name) {
            Some(namesake) => namesake == *service || !self.rules.is_empty(),
            None => false,
        };
        is_its && self.user_besides(service).is_none()
    }
}

/// A failed operation leaves its changes in the resource. This takes the Services' parts back to
/// what they were, so that the next write can leave the culprit's change out.
pub fn rewound<'a>(
    found: &'a LoadBalancer,
    view: &View<'a>,
    cluster: &Cluster,
) -> Cow<'a, LoadBalancer> {
    let Some(before) = view.before_failure::<LoadBalancer>(&found.id) else {
        return without_unconfirmed(found, cluster);
    };
    fn rewind<P: Clone + Default + PartialEq>(
        now: &mut List<Child<P>>,
        before: &[Child<P>],
        is_ours: impl Fn(&Name) -> bool,
    ) {
        now.edit().retain(|child| !is_ours(&child.name));
        now.edit().extend(before.iter().filter(|child| is_ours(&child.name)).cloned());
    }
    let is_restored = |name: &Name| {
        name == super::names::SHARED_PROBE
            || ServiceId::in_name(name).is_some_and(|owner| cluster.services.contains_key(&owner))
    };
    let mut balancer = found.clone();
    let (parts, before) = (&mut balancer.properties, &before.properties);
    rewind(&mut parts.frontends, &before.frontends, is_restored);
    rewind(&mut parts.rules, &before.rules, is_restored);
    rewind(&mut parts.probes, &before.probes, is_restored);
    // A restored rule needs what it names, even if that was dropped along with it.
    for rule in before.rules.iter().filter(|rule| is_restored(&rule.name)) {
        let (pool, frontend) = (rule.properties.pool_name(), rule.properties.frontend_name());
        if parts.pool(pool).is_none() {
            parts.pools.edit().extend(before.pool(pool).cloned());
        }
        if parts.frontend(frontend).is_none() {
            parts.frontends.edit().extend(before.frontend(frontend).cloned());
        }
    }
    Cow::Owned(balancer)
}

/// The addresses of the frontends that [`rewound`] hides. They may take traffic all the same.
pub(super) fn unconfirmed_addresses(round: &Round<'_>) -> HashMap<ServiceId, Vec<IpAddr>> {
    let mut addresses: HashMap<_, Vec<_>> = HashMap::default();
    for rewound in round.balancers.iter().filter(|it| it.state() != State::Succeeded) {
        let Ok(Some(found)) = round.view.get(&round.balancer_scope(), rewound.id()) else {
            continue;
        };
        for (owner, holding) in Balancer::new(found, round.view, round.config).holdings() {
            let hidden =
                holding.seats.iter().filter(|it| rewound.seat(&it.frontend.name).is_none());
            let hidden = hidden.filter_map(|seat| public_ip::address_of(round, seat));
            addresses.entry(owner).or_default().extend(hidden);
        }
    }
    addresses
}

/// After a restart nothing says what a Failed load balancer was before. The rules of Services that
/// never had an address are the likeliest cause, so they count as not built.
fn without_unconfirmed<'a>(found: &'a LoadBalancer, cluster: &Cluster) -> Cow<'a, LoadBalancer> {
    if State::of(&found.properties.state) != State::Failed {
        return Cow::Borrowed(found);
    }
    let is_confirmed = |name: &Name| {
        let owner = ServiceId::in_name(name).and_then(|id| cluster.services.get(&id));
        owner.is_none_or(|service| !service.reported.is_empty())
    };
    let mut balancer = found.clone();
    let parts = &mut balancer.properties;
    parts.rules.edit().retain(|rule| is_confirmed(&rule.name));
    let is_used =
        |probe: &Probe| parts.rules.iter().any(|rule| probe.name == rule.properties.probe_name());
    parts.probes.edit().retain(|probe| is_confirmed(&probe.name) || is_used(probe));
    Cow::Owned(balancer)
}
