//! The frontend that gives a Service its address in one family.

use std::net::IpAddr;

use azure::config::Sku;
use azure::model::{Frontend, FrontendProperties, Link, List, State, Subnet};
use azure::{Kind, Name, ResourceId, Scope};
use ipnet::IpNet;
use reconcile::{Family, Notice, ServiceId, Step, View, refuse};

use super::conflicts::Taken;
use super::public_ip;
use super::target::{Target, TargetFrontend, TargetIp, has_ip_tags};
use crate::adopt::ObservedService;
use crate::input::Input;
use crate::names;
use crate::observe::{ObservedBalancer, ObservedFrontend, ObservedIp};
use crate::parse::annotation::{IP_TAGS, SUBNET};
use crate::parse::{AddressSource, DesiredService};

pub struct FrontendResolver<'r, 'a> {
    pub input: Input<'a>,
    pub view: &'r mut View<'a>,
    pub taken: &'r Taken<'a>,
    pub notices: &'r mut Vec<Notice>,
    pub service: &'a ObservedService<'a>,
    pub desired: &'a DesiredService,
    pub balancer: &'r ResourceId,
    pub family: Family,
}

impl<'a> FrontendResolver<'_, 'a> {
    pub fn public(&mut self, ip: TargetIp<'a>) -> Step<TargetFrontend<'a>> {
        let holder = ip.observed.and_then(|ip| self.input.network.frontend_of(ip.resource));
        let is_replaced = ip.observed.map_or(Ok(false), |ip| self.must_replace(ip, holder))?;
        let elsewhere = holder.filter(|frontend| frontend.balancer != self.balancer);
        elsewhere.map_or(Ok(()), |frontend| self.may_move(frontend))?;
        if !is_replaced && elsewhere.is_none() {
            return self.with_ip(ip);
        }
        let trial =
            public_ip::trial(self.input, self.service, self.desired, self.family, self.balancer);
        let moving_ip = ip.observed.filter(|ip| ip.is_managed() && !is_replaced);
        Ok(TargetFrontend {
            is_trial: true,
            moving_ip,
            moving_from: elsewhere,
            ..self.with_ip(trial)?
        })
    }

    pub fn private(&mut self, source: &AddressSource) -> Step<TargetFrontend<'a>> {
        let (network, service) = (self.input.network, self.service.service);
        let pin = if let AddressSource::Address { address, field } = source {
            Some((*address, field))
        } else {
            None
        };
        let is_own = |it: &IpAddr| {
            Family::of(*it) == self.family && !self.service.claim.additional_addresses.contains(it)
        };
        let private =
            self.service.rules().filter_map(|(_, at)| at.address.filter(|_| at.ip().is_none()));
        let confirmed =
            private.filter(|_| self.service.is_status_behind() && !self.service.claim.is_changing);
        let status = self.input.last_reported(service);
        let reported = confirmed.chain(status.iter().copied()).find(is_own);
        // Without the annotation a frontend stays in its subnet, even if `subnetName` has changed.
        let in_place = match pin {
            Some((address, _)) => network.frontend_at(address),
            None => self
                .named(&self.usual_name())
                .filter(|it| reported.is_none() || it.address == reported),
        };
        let is_right = |it: &&ObservedFrontend<'_>| {
            let it = (it.balancer == self.balancer).then_some(&it.resource.properties);
            it.and_then(|it| Some((it.subnet.as_ref()?, Family::of_version(&it.version))))
                .is_some_and(|(subnet, family)| {
                    family == self.family
                        && self.desired.subnet.as_ref().is_none_or(|it| it == subnet.id.name())
                })
        };
        if let Some(frontend) = in_place.filter(is_right) {
            return self.existing(frontend, None);
        }

        let (subnet, ranges) = self.subnet()?;
        let is_inside = |address: &IpAddr| ranges.iter().any(|range| range.contains(address));
        let address = match pin {
            Some((address, field)) if !is_inside(&address) => {
                return refuse(format!("{field}: {address} is not in subnet {}", subnet.name()));
            }
            Some((address, _)) => Some(address),
            // Its clients know the address in its status, so it keeps that one where it can.
            None => reported.filter(|it| is_inside(it) && self.may_keep(*it)),
        };
        match address.map(|address| (address, network.frontend_at(address))) {
            Some((_, Some(frontend))) if frontend.balancer == self.balancer => {
                self.existing(frontend, None)
            }
            Some((_, Some(frontend))) => {
                self.may_move(frontend)?;
                Ok(TargetFrontend {
                    is_trial: true,
                    moving_from: Some(frontend),
                    ..self.dynamic(subnet)?
                })
            }
            Some((address, None)) => self.new_private(subnet, Some(address)),
            None => self.dynamic(subnet),
        }
    }

    fn with_ip(&mut self, ip: TargetIp<'a>) -> Step<TargetFrontend<'a>> {
        let holder = ip.observed.and_then(|ip| self.input.network.frontend_of(ip.resource));
        match holder {
            Some(frontend) => self.existing(frontend, Some(ip)),
            None => {
                let public_ip = Some(Link::to(ip.id.clone()));
                let address = ip.observed.and_then(|ip| ip.address);
                self.new_frontend(
                    FrontendProperties { public_ip, ..Default::default() },
                    address,
                    Some(ip),
                )
            }
        }
    }

    /// Any address in the subnet: one that it has there already, or a new one.
    fn dynamic(&mut self, subnet: ResourceId) -> Step<TargetFrontend<'a>> {
        let own = self.service.frontends().find(|frontend| {
            let it = &frontend.resource.properties;
            frontend.balancer == self.balancer
                && frontend.namesake.as_ref() == Some(self.service.id())
                && Family::of_version(&it.version) == self.family
                && it.subnet.as_ref().is_some_and(|link| link.id == subnet)
        });
        match own {
            Some(frontend) => self.existing(frontend, None),
            None => self.new_private(subnet, None),
        }
    }

    fn new_private(
        &mut self,
        subnet: ResourceId,
        address: Option<IpAddr>,
    ) -> Step<TargetFrontend<'a>> {
        let properties = FrontendProperties {
            subnet: Some(Link::to(subnet)),
            private_address: address.map(|address| address.to_string()),
            version: (self.family == Family::V6).then(|| self.family.as_str().into()),
            allocation: Some(if address.is_some() { "Static" } else { "Dynamic" }.into()),
            ..Default::default()
        };
        self.new_frontend(properties, address, None)
    }

    fn new_frontend(
        &mut self,
        properties: FrontendProperties,
        address: Option<IpAddr>,
        ip: Option<TargetIp<'a>>,
    ) -> Step<TargetFrontend<'a>> {
        let (id, usual) = (self.service.id(), self.usual_name());
        address.map_or(Ok(()), |address| self.taken.may_reserve(id, address, self.balancer))?;
        let mut names = [usual.clone()].into_iter().chain(names::spare_frontends(id, self.family));
        let reserved_name =
            names.find(|name| self.named(name).is_none()).unwrap_or_else(|| usual.clone());
        let is_shared = address.is_some_and(|address| self.taken.is_shared(address));
        let name = if !is_shared && self.may_swap_names() { usual } else { reserved_name.clone() };
        let mut definition = Frontend::new(name.clone(), properties);
        if ip.is_none() {
            definition.zones = zones(self.view)?;
        }
        let is_held = self.holds_by_ip(&ip);
        let (observed, definition, moving_ip) = (None, Some(definition), None);
        Ok(TargetFrontend {
            name,
            reserved_name,
            observed,
            definition,
            ip,
            address,
            is_held,
            is_trial: false,
            moving_ip,
            moving_from: None,
        })
    }

    /// A frontend takes its usual name in the write that gives it the Service's rules, and at no other time.
    fn existing(
        &mut self,
        frontend: &'a ObservedFrontend<'a>,
        ip: Option<TargetIp<'a>>,
    ) -> Step<TargetFrontend<'a>> {
        let (id, usual) = (self.service.id(), self.usual_name());
        let is_pinned =
            self.desired.addresses.get(&self.family).is_some_and(|it| it.field().is_some());
        let mut renames = *frontend.name() != usual
            && !(frontend.has_rule_of(id) && names::is_spare_frontend(id, frontend.name()))
            && (frontend.namesake.as_ref() == Some(id) || !is_pinned)
            && self.may_take(frontend)
            && self.may_swap_names();
        if renames {
            // A private link service cannot follow its frontend to another name.
            read_private_links(self.view, self.service)?;
            renames = self.input.network.private_link_on(self.balancer, frontend.name()).is_none();
        }
        let is_being_dropped =
            frontend.address.is_some_and(|it| self.input.is_being_dropped(self.balancer, it));
        let state = self.observed_balancer().map(ObservedBalancer::state);
        let was_confirmed =
            frontend.address.is_some_and(|it| self.service.service.reported.contains(&it));
        let is_confirmed =
            state == Some(State::Succeeded) || (was_confirmed && state != Some(State::Deleting));
        Ok(TargetFrontend {
            name: if renames { usual } else { frontend.name().clone() },
            reserved_name: frontend.name().clone(),
            observed: Some(frontend),
            definition: renames.then(|| frontend.resource.clone()),
            address: frontend.address,
            is_held: frontend.address.is_some()
                && (self.holds_by_ip(&ip) || (is_confirmed && !is_being_dropped)),
            ip,
            is_trial: false,
            moving_ip: None,
            moving_from: None,
        })
    }

    fn holds_by_ip(&self, ip: &Option<TargetIp<'a>>) -> bool {
        ip.as_ref().and_then(|ip| ip.observed).is_some_and(|ip| {
            ip.holds_its_address()
                && ip.address.is_some()
                && ip.state() != State::Deleting
                && !self.input.is_being_deleted(ip.id())
        })
    }

    /// Whether the usual name is free, or on a frontend that the Service is leaving. After a refusal
    /// the names stay, in case the swap is what Azure objects to.
    fn may_swap_names(&self) -> bool {
        let strike = || self.input.memory.quarantine.strike(self.service.id(), self.balancer);
        self.named(&self.usual_name()).is_none_or(|it| self.may_take(it) && strike().is_none())
    }

    /// Whether the Service may rename or remove the frontend without touching anyone else.
    fn may_take(&self, frontend: &ObservedFrontend<'_>) -> bool {
        let is_claimed = |address| {
            self.service.claim.addresses.contains(&address) && !self.taken.is_shared(address)
        };
        frontend.namesake.is_some()
            && frontend.user_besides(self.service.id()).is_none()
            && frontend.address.is_none_or(is_claimed)
    }

    fn may_keep(&self, address: IpAddr) -> bool {
        let id = self.service.id();
        match self.input.network.frontend_at(address) {
            Some(frontend) => frontend.namesake.as_ref() == Some(id) || self.may_take(frontend),
            None => !self.input.memory.lost_addresses.contains(&(id.clone(), address)),
        }
    }

    /// Passes if the frontend on the old load balancer can go, and so free its address.
    fn may_move(&mut self, frontend: &ObservedFrontend<'a>) -> Step<()> {
        read_private_links(self.view, self.service)?;
        let network = self.input.network;
        let link =
            network.private_link_on(frontend.balancer, frontend.name()).filter(|it| !it.is_ours);
        let user = frontend.user_besides(self.service.id()).or(link.map(|it| &it.resource.name));
        let neighbour =
            frontend.address.and_then(|it| self.taken.neighbour_at(it, self.service.id()));
        let obstacle = match (user, neighbour) {
            (Some(user), _) => format!("{user} uses it"),
            _ if self.may_take(frontend) => return Ok(()),
            (None, Some(neighbour)) => format!("Service {} shares it", neighbour.key),
            (None, None) => format!("frontend {} has it", frontend.name()),
        };
        refuse_move(self.input, self.view, self.service.id(), frontend, self.balancer, &obstacle)
    }

    /// Azure does not change IP tags in place unless the subscription allows it.
    fn must_replace(
        &mut self,
        ip: &ObservedIp<'_>,
        holder: Option<&ObservedFrontend<'_>>,
    ) -> Step<bool> {
        let wanted = self.desired.ip_tags.as_ref().filter(|_| !self.input.config.mutate_ip_tags);
        let is_own = || ip.services.contains(&self.service.service.key);
        if wanted.is_none_or(|wanted| has_ip_tags(ip.resource, wanted)) || !is_own() {
            return Ok(false);
        }
        let key = IP_TAGS.key();
        if ip.services.len() > 1 || holder.is_some_and(|frontend| !self.may_take(frontend)) {
            let message =
                format!("{key}: not applied, since others use public IP {}", ip.id().name());
            self.notices.push(Notice { reason: "InvalidAnnotation", message });
            return Ok(false);
        }
        match self.desired.addresses.get(&self.family).and_then(AddressSource::field) {
            Some(pin) => refuse(format!(
                "{key}: other IP tags need a new public IP, but {pin} asks for this one"
            )),
            None => Ok(true),
        }
    }

    fn subnet(&mut self) -> Step<(ResourceId, Vec<IpNet>)> {
        let field = if self.desired.subnet.is_some() { SUBNET.key() } else { "subnetName".into() };
        let subnet = subnet(self.view, self.desired.subnet.as_ref(), &field)?;
        let ranges =
            subnet.properties.all_prefixes().filter_map(|range| range.parse::<IpNet>().ok());
        let ranges: Vec<_> =
            ranges.filter(|range| Family::of(range.addr()) == self.family).collect();
        if ranges.is_empty() {
            let why = format!("{field}: subnet {} has no {} range", subnet.id.name(), self.family);
            let scope = Scope::Subnet(subnet.id.clone());
            return self.view.refuse_if_confirmed(&scope, self.family.as_str(), why);
        }
        Ok((subnet.id.clone(), ranges))
    }

    fn usual_name(&self) -> Name {
        names::frontend(self.service.id(), self.desired, self.family)
    }

    fn observed_balancer(&self) -> Option<&'a ObservedBalancer<'a>> {
        self.input.network.balancer(self.balancer)
    }

    fn named(&self, name: &Name) -> Option<&'a ObservedFrontend<'a>> {
        self.observed_balancer()?.frontend(name)
    }
}

/// A load balancer that cannot be deleted keeps one frontend, which must not be one whose address is to move.
pub fn check_a_frontend_stays(
    input: Input<'_>,
    view: &mut View<'_>,
    service: &ServiceId,
    target: &Target<'_>,
) -> Step<()> {
    let is_needed = |it: &ObservedBalancer<'_>| {
        it.frontends.iter().all(|it| target.awaits_address_of(it)) && !is_deletable(input, it)
    };
    let mut moving = target.frontends().filter_map(|it| it.moving_from);
    match moving.find(|it| input.network.balancer(it.balancer).is_some_and(is_needed)) {
        Some(last) => refuse_move(input, view, service, last, &target.balancer, "it is the last"),
        None => Ok(()),
    }
}

fn refuse_move(
    input: Input<'_>,
    view: &mut View<'_>,
    service: &ServiceId,
    frontend: &ObservedFrontend<'_>,
    to: &ResourceId,
    obstacle: &str,
) -> Step<()> {
    let (to, from) = (to.name(), frontend.balancer.name());
    let why = format!("its address cannot move to load balancer {to} while {obstacle} on {from}");
    view.refuse_if_confirmed(&input.balancer_scope(), service.as_str(), why)
}

/// The zones of a new address.
pub fn zones(view: &mut View<'_>) -> Step<List<String>> {
    let has_zones = view.config.sku == Sku::Standard && view.config.has_zones();
    let zones = if has_zones { view.zones()? } else { &[] };
    Ok(if zones.is_empty() { List::default() } else { zones.iter().cloned().collect() })
}

/// The subnet of that name in the cluster's network, or the Nodes' subnet. `field` is what named it.
pub fn subnet<'a>(view: &mut View<'a>, name: Option<&Name>, field: &str) -> Step<&'a Subnet> {
    let (Some(vnet), Some(name)) = (&view.config.vnet, name.or(view.config.subnet_name.as_ref()))
    else {
        return refuse("vnetName and subnetName must be set in the cloud configuration");
    };
    let id = vnet.child("subnets", name);
    let scope = Scope::Subnet(id.clone());
    let why = || format!("{field}: there is no subnet {name} in virtual network {}", vnet.name());
    view.get(&scope, &id)?.map_or_else(|| view.refuse_if_confirmed(&scope, name, why()), Ok)
}

/// Passes once the private link services that could be the Service's are known. A cluster that uses
/// none may lack the right to list them.
pub fn read_private_links(view: &mut View<'_>, service: &ObservedService<'_>) -> Step<()> {
    let named = [&view.config.private_link_group, &service.service.asked().private_link_group];
    let claimed = service.claim.resources_of(Kind::PRIVATE_LINK).map(ResourceId::group);
    let scopes = named.into_iter().cloned().chain(claimed).map(Scope::PrivateLinks);
    scopes.map(|scope| view.read_unless_denied(&scope)).fold(Ok(()), Step::and)
}

/// Azure has no load balancer without a frontend, so all that is on one goes with the last.
pub fn is_deletable(input: Input<'_>, balancer: &ObservedBalancer<'_>) -> bool {
    let (all, ledger) = (&balancer.resource.properties, &input.memory.ledger);
    let is_our_pool = |name: &Name| {
        let id = names::pool_id(balancer.id(), name);
        names::is_cluster_pool(input.settings, name)
            || ledger.services.values().any(|it| it.resources.contains(&id))
    };
    let is_our_probe =
        |name: &Name| name == names::SHARED_PROBE || ServiceId::in_name(name).is_some();
    !input.config.pre_configured.covers(names::is_internal(balancer.id()))
        && (balancer.is_ours || !all.pools.is_empty())
        && all.pools.iter().all(|pool| is_our_pool(&pool.name))
        && all.probes.iter().all(|probe| is_our_probe(&probe.name))
}
