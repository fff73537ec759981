//! The security groups in front of a pool's members, and their verdict on probes and on clients.

use std::collections::BTreeMap;
use std::net::IpAddr;

use azure::ResourceId;
use azure::model::Route;
use reconcile::Family;

use super::Verdict;
use super::addresses::Addresses;
use super::asked::Clients;
use super::network::{Backend, Network, Place, SECURITY_GROUP, linked};
use super::security::{Filter, Packets, Passage};
use super::tags::Tags;

/// What guards the members in one place. A packet meets the subnet's group, then the NIC's.
pub struct Gate<'a> {
    pub tags: Tags,
    /// Each group with what it is attached to.
    pub groups: Vec<(ResourceId, String)>,
    pub routes: &'a [Route],
    filters: Vec<Filter>,
}

/// Where packets are addressed once the load balancer has passed them on.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub protocol: &'a str,
    /// The frontend's address, with floating IP. Without, it is each member's own.
    pub floating: Option<IpAddr>,
    pub port: u16,
    /// The verdict where there is no security group.
    pub unguarded: Verdict,
}

/// The members on which the same rules give the same verdict.
pub struct Ruling<'a> {
    pub verdict: Verdict,
    /// `None` if something on the way could not be read.
    pub gate: Option<&'a Gate<'a>>,
    pub passage: Passage,
    pub members: Vec<&'a Backend>,
}

pub struct Gates<'a>(BTreeMap<Place, Gate<'a>>);

impl<'a> Gate<'a> {
    fn new(place: &Place, network: &'a Network) -> Option<Self> {
        let subnet = network.subnets.get(&place.subnet)?;
        let parent = place.subnet.parent().and_then(|id| network.virtual_networks.get(&id));
        let routes = network.routes(subnet);
        let tags = Tags::new(subnet, parent, routes);
        let on_subnet = linked(&subnet.properties.rest, SECURITY_GROUP);
        let on_subnet = on_subnet.map(|id| (id, format!("subnet {}", place.subnet.name())));
        let on_nic = place.nic_group.clone().map(|id| (id, "the NIC".to_owned()));
        let groups: Vec<_> = on_subnet.into_iter().chain(on_nic).collect();
        let filter = |(id, _): &(_, _)| Some(Filter::new(network.security_groups.get(id)?, &tags));
        let filters = groups.iter().map(filter).collect::<Option<_>>()?;
        Some(Self { tags, groups, routes: routes.unwrap_or_default(), filters })
    }

    pub fn pass(
        &self,
        sources: &Addresses,
        tag: Option<&str>,
        target: Target<'_>,
        member: IpAddr,
    ) -> Passage {
        let Target { protocol, floating, port, unguarded } = target;
        if self.filters.is_empty() {
            let unless =
                |verdict| if unguarded == verdict { Addresses::default() } else { sources.clone() };
            return Passage {
                admitted: unless(Verdict::Broken),
                denied: unless(Verdict::Open),
                rules: Vec::new(),
            };
        }
        self.filters.iter().fold(Passage::admitting(sources), |so_far, filter| {
            let destination = floating.unwrap_or(member);
            let next = filter.pass(&Packets {
                sources: &so_far.admitted,
                tag,
                protocol,
                destination,
                port,
            });
            so_far.then(next)
        })
    }
}

impl<'a> Gates<'a> {
    pub fn new(backends: &[Backend], network: &'a Network) -> Self {
        let mut gates = BTreeMap::new();
        for (place, _) in backends.iter().filter_map(|backend| backend.seat.as_ref()) {
            if !gates.contains_key(place) {
                gates.extend(Gate::new(place, network).map(|gate| (place.clone(), gate)));
            }
        }
        Self(gates)
    }

    pub fn all(&self) -> impl Iterator<Item = &Gate<'a>> {
        self.0.values()
    }

    pub fn of(&self, backend: &Backend) -> Option<(&Gate<'a>, IpAddr)> {
        let (place, address) = backend.seat.as_ref()?;
        Some((self.0.get(place)?, *address))
    }

    pub fn rule_on(
        &'a self,
        clients: &Clients,
        family: Family,
        target: Target<'_>,
        members: &[&'a Backend],
    ) -> Vec<Ruling<'a>> {
        let mut rulings: Vec<Ruling<'a>> = Vec::new();
        for &member in members {
            let found = self.of(member);
            let gate = found.map(|(gate, _)| gate);
            let is_here =
                |it: &Ruling<'_>| it.gate.map(std::ptr::from_ref) == gate.map(std::ptr::from_ref);
            // With floating IP, a member's own address plays no part.
            if let Some(known) =
                rulings.iter_mut().find(|it| target.floating.is_some() && is_here(it))
            {
                known.members.push(member);
                continue;
            }
            let (verdict, passage) =
                found.map_or((Verdict::Unknown, Passage::default()), |(gate, address)| {
                    let (sources, tag) = clients.resolve(&gate.tags, family);
                    let passage = gate.pass(&sources, tag, target, address);
                    (judge(&passage, tag.is_some()), passage)
                });
            let is_alike =
                |it: &Ruling<'_>| it.verdict == verdict && it.passage.rules == passage.rules;
            match rulings.iter_mut().find(|it| is_here(it) && is_alike(it)) {
                Some(known) => known.members.push(member),
                None => rulings.push(Ruling { verdict, gate, passage, members: vec![member] }),
            }
        }
        rulings
    }
}

pub fn judge(Passage { admitted, denied, .. }: &Passage, is_of_unresolved_tag: bool) -> Verdict {
    match (admitted.is_empty(), denied.is_empty()) {
        (false, true) => Verdict::Open,
        (true, false) => Verdict::Broken,
        _ if is_of_unresolved_tag => Verdict::Unknown,
        _ if admitted.without(denied).is_empty() || denied.without(admitted).is_empty() => {
            Verdict::Unknown
        }
        _ => Verdict::Partial,
    }
}
