//! What only one Service can have: a port of a frontend or of the Nodes, a DNS label, a pool's name, a new address.

use std::collections::BTreeMap;
use std::net::IpAddr;

use azure::model::State;
use azure::{Name, ResourceId};
use foldhash::HashMap;
use reconcile::{ServiceId, Step, View, refuse, wait};

use super::target::{Target, TargetAddress, TargetIp};
use crate::adopt::ObservedService;
use crate::input::Input;
use crate::names;
use crate::observe::{ObservedBalancer, ObservedFrontend, frontend_port, node_port};
use crate::parse::annotation::{ADDITIONAL_IPS, DNS_LABEL};
use crate::parse::{DesiredService, Ports, Protocol, Service};
use crate::tags::DNS_HOLDER;

/// What the Services have or ask for, and what older Services have taken in this plan.
pub struct Taken<'a> {
    input: Input<'a>,
    services: &'a [ObservedService<'a>],
    /// The Services that claim or pin each address.
    users: HashMap<IpAddr, Vec<&'a ObservedService<'a>>>,
    /// The absent Services whose node ports have passed to others.
    former_users: Vec<&'a ObservedService<'a>>,
    /// The addresses that this plan puts on a new frontend, with its load balancer.
    reserved: HashMap<IpAddr, ResourceId>,
    ports: HashMap<(IpAddr, Protocol, u16), &'a Service>,
    /// The user's own IP has no tag to say who holds its label, so the oldest Service does.
    dns_labels: BTreeMap<ResourceId, (&'a Service, &'a Option<Name>)>,
    local_pools: HashMap<Name, &'a Service>,
}

impl<'a> Taken<'a> {
    pub fn new(input: Input<'a>, services: &'a [ObservedService<'a>]) -> Self {
        let mut users: HashMap<_, Vec<&ObservedService<'_>>> = HashMap::default();
        for it in services.iter().filter(|it| !it.is_absent) {
            let is_served = !it.service.is_leaving && it.service.problem.is_none();
            let sources = it.service.asked().addresses.values().filter(|_| is_served);
            let pinned = sources.filter_map(|source| input.pinned_address(source));
            let pinned = pinned.filter(|address| !it.claim.addresses.contains(address));
            for address in it.claim.addresses.iter().copied().chain(pinned) {
                users.entry(address).or_default().push(it);
            }
        }
        let (reserved, ports, dns_labels, local_pools) = Default::default();
        let former_users = services.iter().filter(|it| !it.passed_on_ports.is_empty()).collect();
        Self { input, services, users, former_users, reserved, ports, dns_labels, local_pools }
    }

    pub fn is_shared(&self, address: IpAddr) -> bool {
        self.users.get(&address).is_some_and(|users| users.len() > 1)
    }

    /// Another Service that claims or pins the address.
    pub fn neighbour_at(&self, address: IpAddr, service: &ServiceId) -> Option<&'a Service> {
        self.users.get(&address)?.iter().map(|it| it.service).find(|it| it.id != *service)
    }

    /// Of the Services that ask for an address without a frontend, the oldest that can makes one.
    pub fn may_reserve(
        &self,
        service: &ServiceId,
        address: IpAddr,
        balancer: &ResourceId,
    ) -> Step<()> {
        if self.reserved.contains_key(&address) {
            return wait("another Service is taking the same address");
        }
        if self.is_shared(address) {
            self.input.admit(service, balancer)?;
            self.input.admit_to_security_group(service)?;
            self.input
                .network
                .ips
                .at(address)
                .try_for_each(|ip| self.input.admit(service, ip.id()))?;
        }
        Ok(())
    }

    /// The load balancer that has an address which the Service is pinned to. The Service follows it there.
    pub fn pinned_on(
        &self,
        service: &ObservedService<'a>,
        desired: &DesiredService,
    ) -> Option<ResourceId> {
        desired.addresses.values().find_map(|source| {
            let address = self.input.pinned_address(source)?;
            let is_usable = |it: &&ObservedFrontend<'_>| {
                it.is_on_our_balancer || service.parts_on(it.balancer).is_some()
            };
            let frontend = self.input.network.frontend_at(address).filter(is_usable);
            frontend.map(|it| it.balancer).or(self.reserved.get(&address)).cloned()
        })
    }

    /// Where a Service opens a port without a rule of its own, it must neither widen nor narrow who
    /// reaches another Service there.
    fn check_ports_without_rules(
        &self,
        service: &ObservedService<'a>,
        target: &Target<'a>,
    ) -> Step<()> {
        let desired = target.desired();
        let additional = desired.additional_addresses.iter().map(|it| (*it, true));
        let own = target.frontends().filter_map(|it| Some((it.address?, false)));
        let own = own.filter(|_| desired.floating_ip && !desired.ports_without_rule.is_empty());
        for (address, is_additional) in additional.chain(own) {
            let mut ports = desired.frontend_ports();
            ports.retain(|(_, port)| is_additional || desired.ports_without_rule.contains(port));
            let others = self.users.get(&address).into_iter().flatten();
            let mut others = others.filter(|it| it.id() != service.id());
            if let Some((other, clash)) =
                others.find_map(|it| Some((it, clash(desired, &ports, it)?)))
            {
                let field = if is_additional { ADDITIONAL_IPS.key() } else { "spec.ports".into() };
                let other = &other.service.key;
                return refuse(format!(
                    "{field}: {address} is the address of Service {other}, which {clash}"
                ));
            }
        }
        Ok(())
    }

    /// An entry on the Nodes also opens a departed Service's rule to the same port, so that rule goes first.
    fn check_node_ports(&self, desired: &DesiredService) -> Step<()> {
        let input = self.input;
        for other in &self.former_users {
            let ports = &other.passed_on_ports & &desired.opened_node_ports();
            let Some((_, number)) = ports.first() else { continue };
            let leads_there = |rule| node_port(rule).is_some_and(|it| ports.contains(&it));
            // A load balancer omits a rule before it has let go of it.
            let may_hide_it = |it: &ObservedBalancer<'_>| {
                other.pending.contains(&it.id())
                    || (it.state() != State::Succeeded
                        && other.claim.resources.contains(it.id())
                        && input.may_show_failed_change(it.id(), other.id()))
            };
            if other.rules().any(|(rule, _)| leads_there(rule))
                || input.network.balancers.iter().any(may_hide_it)
            {
                let key = &other.claim.key;
                return wait(format!(
                    "removing the rule that the deleted Service {key} has to node port {number}"
                ));
            }
        }
        Ok(())
    }

    pub fn check(
        &self,
        view: &mut View<'a>,
        service: &ObservedService<'a>,
        target: &Target<'a>,
    ) -> Step<()> {
        self.check_ports_without_rules(service, target)?;
        if !target.is_built {
            self.check_node_ports(target.desired())?;
        }
        for address in &target.addresses {
            address
                .frontend
                .ip
                .iter()
                .try_for_each(|ip| self.check_dns_label(service.service, ip))?;
            self.check_pool(service, target, &address.pool)?;
            if !target.is_built {
                self.check_ports(view, service, target, address)?;
            }
        }
        Ok(())
    }

    pub fn take(&mut self, service: &ObservedService<'a>, target: &Target<'a>) {
        for TargetAddress { frontend, pool, rules, .. } in &target.addresses {
            if let Some((ip, label)) = frontend.ip.as_ref().and_then(|ip| Some((ip, ip.dns_label?)))
            {
                self.dns_labels.entry(ip.id.clone()).or_insert((service.service, label));
            }
            if !names::is_cluster_pool(self.input.settings, pool) {
                self.local_pools.insert(pool.clone(), service.service);
            }
            // The ports of a target that is built show in its frontend's rules.
            if let Some(address) = frontend.address.filter(|_| !target.is_built) {
                self.reserved.extend(
                    frontend.observed.is_none().then(|| (address, target.balancer.clone())),
                );
                let ports = rules
                    .iter()
                    .map(frontend_port)
                    .map(|(protocol, port)| (address, protocol, port));
                self.ports.extend(ports.map(|port| (port, service.service)));
            }
        }
    }

    /// A Service that is left as it is keeps the DNS labels that it has.
    pub fn keep(&mut self, service: &ObservedService<'a>) {
        let ips = service.frontends().filter_map(|it| self.input.network.ips.get(it.ip()?));
        // A managed IP has a tag for that.
        for ip in ips.filter(|ip| !ip.is_managed()) {
            let mut labels = service.service.versions().filter_map(|it| it.dns_label.as_ref());
            if let Some(label) = labels.find(|it| it.as_ref() == ip.dns_label()) {
                self.dns_labels.entry(ip.id().clone()).or_insert((service.service, label));
            }
        }
    }

    fn check_dns_label(&self, service: &Service, ip: &TargetIp<'_>) -> Step<()> {
        let Some(label) = ip.dns_label else { return Ok(()) };
        // A holder that is leaving hands the label over, or the IP would go with it.
        let is_leaving = |key: &str| {
            self.services.iter().any(|it| it.service.is_leaving && it.service.key == key)
        };
        let tagged = ip.observed.and_then(|ip| DNS_HOLDER.on(ip.resource));
        let tagged = tagged.filter(|it| service.key != *it && !is_leaving(it));
        let older =
            self.dns_labels.get(&ip.id).filter(|(_, theirs)| *theirs != label || ip.is_managed());
        match tagged.or(older.map(|(older, _)| older.key.as_str())) {
            Some(holder) => {
                let (key, name) = (DNS_LABEL.key(), ip.id.name());
                refuse(format!("{key}: Service {holder} holds the DNS label of public IP {name}"))
            }
            None => Ok(()),
        }
    }

    fn check_pool(
        &self,
        service: &ObservedService<'a>,
        target: &Target<'a>,
        pool: &Name,
    ) -> Step<()> {
        if !target.desired().is_local || self.input.config.balancers.is_empty() {
            return Ok(());
        }
        let unbuilt = self.input.network.balancer(&target.balancer).filter(|_| !target.is_built);
        let is_used_by_others = unbuilt.is_some_and(|balancer| {
            let all = &balancer.resource.properties;
            let mut others =
                all.rules.iter().filter(|rule| !rule.name.has_prefix(service.id().as_str()));
            others.any(|rule| pool == rule.properties.pool_name()) || all.has_other_use_for(pool)
        });
        if is_used_by_others
            || self.local_pools.contains_key(pool)
            || names::is_cluster_pool(self.input.settings, pool)
        {
            return refuse(format!(
                "spec.externalTrafficPolicy: its own backend pool would be named {pool}, which is taken"
            ));
        }
        Ok(())
    }

    fn check_ports(
        &self,
        view: &mut View<'a>,
        service: &ObservedService<'a>,
        target: &Target<'a>,
        wanted: &TargetAddress<'a>,
    ) -> Step<()> {
        let (Some(frontend), Some(address)) = (wanted.frontend.observed, wanted.frontend.address)
        else {
            return Ok(());
        };
        let observed: HashMap<_, _> =
            frontend.rules.iter().map(|rule| (frontend_port(rule), &rule.name)).collect();
        let balancer =
            self.input.network.balancer(&target.balancer).map(|it| &it.resource.properties);
        let nat_user = |(protocol, number)| {
            let mut nat = balancer.into_iter().flat_map(|all| all.nat()).filter(|nat| {
                let it = &nat.properties;
                it.frontend.as_ref().is_some_and(|link| frontend.name() == link.id.name())
                    && Protocol::parse(&it.protocol) == protocol
                    && it.takes_port(number)
            });
            nat.next().map(|nat| &nat.name)
        };
        for port @ (protocol, number) in wanted.rules.iter().map(frontend_port) {
            let taken_by = |user: &str| {
                let (protocol, frontend) = (protocol.in_balancer_rules(), frontend.name());
                format!(
                    "spec.ports: {protocol} port {number} of frontend {frontend} is taken by {user}"
                )
            };
            let Some(user) = observed.get(&port).copied().or_else(|| nat_user(port)) else {
                if let Some(other) = self.ports.get(&(address, protocol, number)) {
                    return refuse(taken_by(&format!("Service {}", other.key)));
                }
                // A rule that is being written would take traffic that only this Service admits.
                let may_have_it = |other: &&&ObservedService<'_>| {
                    other.id() != service.id()
                        && other.rules_known.is_err()
                        && other.claim.ports.contains(&port)
                };
                match self.users.get(&address).into_iter().flatten().find(may_have_it) {
                    Some(other) => return wait(taken_by(&other.service.key)),
                    None => continue,
                }
            };
            if user.has_prefix(service.id().as_str()) {
                continue;
            }
            let owner = self.services.iter().find(|it| user.has_prefix(it.id().as_str()));
            match owner.map(|it| (it.service, it.is_absent)) {
                Some((other, _)) if other.is_leaving => return wait(taken_by(&other.key)),
                Some((other, false)) => return refuse(taken_by(&format!("Service {}", other.key))),
                _ => {
                    return view.refuse_if_confirmed(
                        &self.input.balancer_scope(),
                        user,
                        taken_by(user),
                    );
                }
            }
        }
        Ok(())
    }
}

/// Why the `other` Service cannot have these ports of its address opened as `desired` asks, if it cannot.
fn clash(
    desired: &DesiredService,
    ports: &Ports,
    other: &ObservedService<'_>,
) -> Option<&'static str> {
    let (service, asked) = (other.service, other.service.asked());
    let mut there = service.versions().filter(|it| !it.frontend_ports().is_disjoint(ports));
    let objection = |theirs: &DesiredService| match &theirs.access {
        it if it.is_restricted && *it != desired.access => Some("restricts that port"),
        it if desired.access.denies_others && !it.needs_rules() => {
            Some("admits others on that port")
        }
        _ => None,
    };
    // Valid settings for that address and port replace the last applied ones, or two edits would wait for
    // each other.
    let stays = |it: &DesiredService| {
        (it.is_internal, &it.addresses) == (asked.is_internal, &asked.addresses)
    };
    let known = match service.problem.is_none() && service.versions().all(stays) {
        true => there.next().and_then(objection),
        false => there.find_map(objection),
    };
    // A refused Service without a record goes on with settings that only Azure shows.
    let is_unknown = service.problem.is_some()
        && service.applied.is_none()
        && other.rules().any(|(rule, _)| ports.contains(&frontend_port(rule)));
    known.or(is_unknown.then_some("may restrict that port"))
}
