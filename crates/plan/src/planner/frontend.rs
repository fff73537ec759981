//! The frontend that gives a Service its address in one family.

use std::collections::BTreeMap;
use std::net::IpAddr;

use azure::model::{Frontend, FrontendProperties, Link, PublicIp, Subnet};
use azure::{Name, ResourceId, Scope};
use ipnet::IpNet;

use super::built::{Balancer, Seat};
use super::case::Case;
use super::public_ip::{self, IpChoice};
use super::{Round, names, private_link};
use crate::Family;
use crate::observed::{Setback, Step, refuse};
use crate::service::annotation::SUBNET;
use crate::service::{Source, Spec};

/// What makes two Services share a frontend.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Anchor {
    Ip(ResourceId),
    Private(IpAddr),
}

/// The frontends that this plan adds, with their load balancers.
pub type Drafted = BTreeMap<Anchor, (ResourceId, Frontend)>;

pub struct Seating<'a> {
    pub name: Name,
    /// The frontend to add, unless it is there.
    pub create: Option<Frontend>,
    /// The frontends that must go in the same write, since it takes their name or address.
    pub displaces: Vec<&'a Seat<'a>>,
    /// Its address is on another load balancer, which must let go of it first.
    pub moves: bool,
    /// The address, once it is ours.
    pub address: Option<IpAddr>,
}

impl Anchor {
    pub fn of(frontend: &Frontend) -> Option<Self> {
        let public = frontend.properties.public_ip.as_ref().map(|link| Self::Ip(link.id.clone()));
        public.or_else(|| frontend.properties.private_address().map(Self::Private))
    }

    /// Those that may stand for an address.
    pub(super) fn all_at(round: &Round<'_>, address: IpAddr) -> impl Iterator<Item = Self> {
        let public = round.view.public_ips_at(address).map(|ip| Self::Ip(ip.id.clone()));
        public.chain([Self::Private(address)])
    }

    /// The frontend that has it. A private address counts only in the cluster's own network.
    pub(super) fn holder<'a>(&self, round: &Round<'a>) -> Option<(&'a Balancer<'a>, &'a Seat<'a>)> {
        let in_our_network = |seat: &&Seat<'_>| {
            let subnet = seat.frontend.properties.subnet.as_ref();
            subnet
                .zip(round.config.vnet.as_ref())
                .is_none_or(|(subnet, vnet)| subnet.id.is_inside(vnet))
        };
        round.balancers.iter().find_map(|balancer| {
            let seat = match self {
                Self::Ip(id) => balancer.seat_of_ip(id),
                Self::Private(address) => balancer.seat_of_address(*address).filter(in_our_network),
            };
            Some((balancer, seat?))
        })
    }
}

/// Finds or drafts the frontend for one family of one Service on `balancer`.
pub struct Usher<'r, 'a> {
    pub(super) round: &'r Round<'a>,
    pub case: &'r Case<'a>,
    pub spec: &'a Spec,
    pub balancer: &'r ResourceId,
    pub drafted: &'r Drafted,
    pub family: Family,
}

impl<'a> Usher<'_, 'a> {
    pub fn public(&self, ip: &IpChoice<'a>) -> Step<Seating<'a>> {
        let anchor = Anchor::Ip(ip.id.clone());

        let properties =
            FrontendProperties { public_ip: Some(Link::to(ip.id.clone())), ..Default::default() };
        let draft = || self.draft(Some(&anchor), Frontend::new(Name::default(), properties));
        let seating = self.shared(&anchor).map_or_else(draft, Ok)?;
        // Only a frontend ties the user's IP to us. Opened before that, it might never be closed.
        let is_traced = |ip: &&PublicIp| {
            seating.create.is_none() || !public_ip::bound_services(self.round, ip).is_empty()
        };
        Ok(Seating {
            address: ip.existing.filter(is_traced).and_then(|ip| ip.properties.address()),
            ..seating
        })
    }

    pub fn internal(&self, source: &Source) -> Step<Seating<'a>> {
        let wanted = names::frontend(self.case.id(), self.spec, self.family);
        let pin = match source {
            Source::Address { address, field } => Some((*address, field)),
            _ => None,
        };
        let as_it_is = match pin {
            Some((address, _)) => self.shared(&Anchor::Private(address)).filter(|seating| {
                let is_own =
                    self.seat(&seating.name).is_some_and(|seat| seat.is_only_for(self.case.id()));
                !(is_own
                    && seating.name.has_prefix(self.case.id().as_str())
                    && seating.name != wanted)
            }),
            None => {
                self.seat(&wanted).filter(|seat| self.is_in_place(seat.frontend)).map(Seating::of)
            }
        };
        if let Some(seating) = as_it_is {
            return Ok(seating);
        }

        let (subnet, ranges) = self.subnet()?;
        let is_inside = |address: &IpAddr| ranges.iter().any(|range| range.contains(address));
        let address = match pin {
            Some((address, field)) if !is_inside(&address) => {
                return refuse(format!("{field}: {address} is not in subnet {}", subnet.name()));
            }
            Some((address, _)) => Some(address),
            None => self.former_addresses().find(is_inside),
        };
        let mut frontend = Frontend::new(
            Name::default(),
            FrontendProperties {
                subnet: Some(Link::to(subnet)),
                private_address: address.map(|address| address.to_string()),
                version: (self.family == Family::V6).then(|| self.family.as_str().into()),
                allocation: Some(if address.is_some() { "Static" } else { "Dynamic" }.into()),
                ..Default::default()
            },
        );
        // Azure does not let a frontend's zones change.
        frontend.zones = match self.seat(&wanted).or_else(|| self.own_seats().next()) {
            Some(seat) => seat.frontend.zones.clone(),
            None => self.round.zones()?,
        };
        self.draft(address.map(Anchor::Private).as_ref(), frontend)
    }

    fn seat(&self, name: &Name) -> Option<&'a Seat<'a>> {
        self.round.balancer(self.balancer)?.seat(name)
    }

    fn own_seats(&self) -> impl Iterator<Item = &'a Seat<'a>> {
        let seats =
            self.case.holding_on(self.balancer).into_iter().flat_map(|holding| &holding.seats);
        seats.copied().filter(|seat| seat.is_only_for(self.case.id()))
    }

    /// Without the annotation a frontend stays in its subnet, even if `subnetName` has changed.
    fn is_in_place(&self, frontend: &Frontend) -> bool {
        let subnet = frontend.properties.subnet.as_ref().map_or("", |subnet| subnet.id.name());
        Family::of_version(&frontend.properties.version) == self.family
            && self.spec.subnet.as_ref().is_none_or(|wanted| wanted == subnet)
    }

    /// The addresses that a new frontend may take over, so that clients notice nothing.
    fn former_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let service = self.case.service;
        let built = self.own_seats().filter_map(|seat| seat.frontend.properties.private_address());
        let reported = service
            .reported
            .iter()
            .copied()
            .filter(|it| !service.footprint.additional.contains(it));
        built.chain(reported).filter(|address| {
            let anchor = Anchor::Private(*address);
            let is_its = |(balancer, seat): (&Balancer<'_>, &Seat<'_>)| {
                seat.is_only_for(&service.id)
                    || (balancer.id() != self.balancer
                        && seat.frontend.name.has_prefix(service.id.as_str()))
            };
            // Only Azure's refusal shows that a machine has taken it since.
            let is_lost =
                || self.round.memory.holds.blames_address(&service.id, self.balancer, *address);
            !self.drafted.contains_key(&anchor)
                && anchor.holder(self.round).map_or_else(|| !is_lost(), is_its)
        })
    }

    fn subnet(&self) -> Step<(ResourceId, Vec<IpNet>)> {
        let field = if self.spec.subnet.is_some() { SUBNET.key() } else { "subnetName".into() };
        let subnet = find_subnet(self.round, self.spec.subnet.as_ref(), &field)?;
        let ranges =
            subnet.properties.all_prefixes().filter_map(|range| range.parse::<IpNet>().ok());
        let ranges: Vec<_> =
            ranges.filter(|range| Family::of(range.addr()) == self.family).collect();
        if ranges.is_empty() {
            let why = format!("{field}: subnet {} has no {} range", subnet.id.name(), self.family);
            return Err(self.round.view.refuse_if_confirmed(
                &Scope::Subnet(subnet.id.clone()),
                self.family.as_str(),
                why,
            ));
        }
        Ok((subnet.id.clone(), ranges))
    }

    /// The frontend on this load balancer, built or drafted, that has the address already.
    fn shared(&self, anchor: &Anchor) -> Option<Seating<'a>> {
        if let Some((_, seat)) =
            anchor.holder(self.round).filter(|(host, _)| host.id() == self.balancer)
        {
            return Some(Seating::of(seat));
        }
        // A draft that replaces a frontend is its Service's business until it is built.
        let (host, frontend) = self.drafted.get(anchor)?;
        (host == self.balancer && self.seat(&frontend.name).is_none()).then(|| Seating {
            name: frontend.name.clone(),
            create: Some(frontend.clone()),
            displaces: Vec::new(),
            moves: false,
            address: None,
        })
    }

    /// An address is closed before its frontend is replaced. Once Azure has refused the new one, each try
    /// would interrupt the Service, so the new one is built beside it. A private link service cannot follow.
    fn must_outlast_retry(&self, seat: &Seat<'a>, anchor: Option<&Anchor>) -> bool {
        let id = names::frontend_id(self.balancer, &seat.frontend.name);
        self.round.memory.holds.has_strike(self.case.id(), self.balancer)
            && public_ip::given_up(self.round, seat).is_some()
            && Anchor::of(seat.frontend).as_ref() != anchor
            && !private_link::find(self.round, self.case, &id).is_ok_and(|link| link.is_some())
    }

    fn draft(&self, anchor: Option<&Anchor>, mut frontend: Frontend) -> Step<Seating<'a>> {
        let service = self.case.id();
        if anchor.is_some_and(|anchor| self.drafted.contains_key(anchor)) {
            return Err(Setback::Wait("another Service is taking the same address".into()));
        }
        let mut seating = Seating {
            name: Name::default(),
            create: None,
            displaces: Vec::new(),
            moves: false,
            address: None,
        };
        if let Some((host, seat)) = anchor.and_then(|anchor| anchor.holder(self.round)) {
            if !seat.is_only_for(service) {
                let user = seat.user_besides(service).unwrap_or(&seat.frontend.name);
                let why = format!(
                    "its address cannot move to load balancer {} while {user} uses it on {}",
                    self.balancer.name(),
                    host.id().name()
                );
                return Err(self.round.view.refuse_if_confirmed(
                    &self.round.balancer_scope(),
                    service.as_str(),
                    why,
                ));
            }
            seating.moves = host.id() != self.balancer;
            if !seating.moves {
                seating.address = seat.frontend.properties.private_address();
                seating.displaces.push(seat);
            }
        }
        // The usual name may be on a frontend that others still use.
        let usual = names::frontend(service, self.spec, self.family);
        let spares = (2..).map(|number| Name::from(format!("{service}-{number}")));
        let is_free = |name: &Name| {
            self.seat(name).is_none_or(|seat| {
                seat.is_only_for(service) && !self.must_outlast_retry(seat, anchor)
            })
        };
        let spares = spares.skip(self.family as usize).step_by(Family::BOTH.len());
        frontend.name = [usual.clone()].into_iter().chain(spares).find(is_free).unwrap_or(usual);
        seating.displaces.extend(self.seat(&frontend.name));
        Ok(Seating { name: frontend.name.clone(), create: Some(frontend), ..seating })
    }
}

impl<'a> Seating<'a> {
    fn of(seat: &Seat<'a>) -> Self {
        let (name, address) =
            (seat.frontend.name.clone(), seat.frontend.properties.private_address());
        Self { name, create: None, displaces: Vec::new(), moves: false, address }
    }
}

/// The subnet of that name in the cluster's network, or the Nodes' subnet. `field` is what named it.
pub(super) fn find_subnet<'a>(
    round: &Round<'a>,
    name: Option<&Name>,
    field: &str,
) -> Step<&'a Subnet> {
    let (Some(vnet), Some(name)) = (&round.config.vnet, name.or(round.config.subnet_name.as_ref()))
    else {
        return refuse("vnetName and subnetName must be set in the cloud configuration".into());
    };
    let id = vnet.child("subnets", name);
    let scope = Scope::Subnet(id.clone());
    round.view.get(&scope, &id)?.ok_or_else(|| {
        let why = format!("{field}: there is no subnet {name} in virtual network {}", vnet.name());
        round.view.refuse_if_confirmed(&scope, name, why)
    })
}
