//! All that a Service should have on its load balancer.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::net::IpAddr;

use azure::config::Sku;
use azure::model::{self, DnsSettings, Frontend, IpTag, Probe, PublicIp, Rule};
use azure::{Config, Name, ResourceId};
use foldhash::HashMap;
use reconcile::Family;

use super::rules::{same_probe, same_rule};
use crate::adopt::ObservedService;
use crate::input::Input;
use crate::ledger::Claim;
use crate::names;
use crate::observe::{ObservedFrontend, ObservedIp};
use crate::parse::{DesiredService, Revision, Service};
use crate::tags::{CLUSTER, DNS_HOLDER, Marker, SERVICES};

pub struct Target<'a> {
    pub revision: &'a Revision,
    pub balancer: ResourceId,
    /// One for each family.
    pub addresses: Vec<TargetAddress<'a>>,
    /// The load balancer shows all of it, and no other rule or probe of this Service.
    pub is_built: bool,
}

pub struct TargetAddress<'a> {
    pub family: Family,
    pub frontend: TargetFrontend<'a>,
    pub pool: Name,
    pub rules: Vec<Rule>,
    pub probes: Vec<Probe>,
}

pub struct TargetFrontend<'a> {
    /// Its name once it has the rules. The frontend that has this name until then gets `reserved_name`.
    pub name: Name,
    pub reserved_name: Name,
    pub observed: Option<&'a ObservedFrontend<'a>>,
    /// What to write, unless it is there under its `name`.
    pub definition: Option<Frontend>,
    pub ip: Option<TargetIp<'a>>,
    /// `None` until Azure has chosen it.
    pub address: Option<IpAddr>,
    /// Azure has confirmed that the address is ours, so it may be opened.
    pub is_held: bool,
    /// The Service's own address is still on another load balancer, or is to be replaced. This one
    /// proves that Azure takes the change before that address is given up.
    pub is_trial: bool,
    /// The managed public IP that waits for the end of the trial.
    pub moving_ip: Option<&'a ObservedIp<'a>>,
    /// The frontend on another load balancer that has to go for the trial to end.
    pub moving_from: Option<&'a ObservedFrontend<'a>>,
}

pub struct TargetIp<'a> {
    pub id: ResourceId,
    pub observed: Option<&'a ObservedIp<'a>>,
    pub prefix: Option<&'a ResourceId>,
    /// `Some(None)` clears the label; `None` leaves it.
    pub dns_label: Option<&'a Option<Name>>,
    /// The Service's former IP still has the label, and only one IP can.
    pub awaits_label: bool,
    /// The IP tags to set, if Azure lets them be set.
    pub ip_tags: Option<&'a BTreeMap<String, String>>,
    /// It exists, and [`TargetIp::complete`] would change nothing.
    pub is_complete: bool,
}

impl<'a> Target<'a> {
    pub(super) fn new(
        input: Input<'a>,
        service: &ObservedService<'a>,
        revision: &'a Revision,
        balancer: ResourceId,
        addresses: Vec<TargetAddress<'a>>,
    ) -> Self {
        let target = Self { revision, balancer, addresses, is_built: false };
        Self { is_built: target.is_shown(input, service), ..target }
    }

    pub fn desired(&self) -> &'a DesiredService {
        &self.revision.desired
    }

    pub fn frontends(&self) -> impl Iterator<Item = &TargetFrontend<'a>> {
        self.addresses.iter().map(|address| &address.frontend)
    }

    pub fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.addresses.iter().flat_map(|address| &address.rules)
    }

    pub fn probes(&self) -> impl Iterator<Item = &Probe> {
        self.addresses.iter().flat_map(|address| &address.probes)
    }

    /// Its addresses that may be opened.
    pub fn held_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.frontends().flat_map(|it| {
            it.address
                .filter(|_| it.is_held)
                .into_iter()
                .chain(it.moving_ip.filter(|ip| ip.holds_its_address()).and_then(|ip| ip.address))
        })
    }

    pub fn is_built_on(&self, balancer: &ResourceId) -> bool {
        self.is_built && self.balancer == *balancer
    }

    pub fn uses(&self, frontend: &ObservedFrontend<'_>) -> bool {
        self.frontends().any(|it| it.observed.is_some_and(|it| it.is(frontend)))
    }

    pub fn awaits_address_of(&self, frontend: &ObservedFrontend<'_>) -> bool {
        self.frontends().any(|it| it.moving_from.is_some_and(|it| it.is(frontend)))
    }

    pub fn uses_ip(&self, id: &ResourceId) -> bool {
        self.frontends().any(|it| {
            it.ip.as_ref().is_some_and(|ip| ip.id == *id)
                || it.moving_ip.is_some_and(|ip| ip.id() == id)
        })
    }

    pub fn is_last_applied(&self, service: &Service) -> bool {
        service.was_served_with(self.revision)
            && service.applied.as_ref().is_none_or(|it| {
                it.balancer == self.balancer.name() && !it.is_narrower_than(self.desired())
            })
    }

    /// Its held addresses, and then the additional ones.
    pub fn status_addresses(&self) -> Vec<IpAddr> {
        let mut addresses: Vec<_> = self.held_addresses().collect();
        for address in &self.desired().additional_addresses {
            addresses.extend((!addresses.contains(address)).then_some(*address));
        }
        addresses
    }

    /// Whether it is what Azure confirmed last. The status says so, unless it lags or has no record.
    pub(super) fn is_last_confirmed(&self, it: &ObservedService<'_>) -> bool {
        if it.is_status_behind() {
            return it.is_ahead_of_status() && it.parts_on(&self.balancer).is_some();
        }
        let digest = it.service.recorded_digest().or(it.claim.confirmed.as_deref());
        digest == Some(&self.revision.digest) && self.is_last_applied(it.service)
    }

    /// Adds all that writing this target may give the Service.
    pub fn claim(&self, input: Input<'a>, claim: &mut Claim) {
        let desired = self.desired();
        claim.add_ports_of(desired);
        claim.addresses.extend(self.held_addresses());
        claim.additional_addresses.extend(&desired.additional_addresses);
        claim.has_entries |= desired.access.needs_rules();
        claim.denies |= desired.access.denies_others;
        claim.denies_addresses |= desired.access.denies_others
            && (desired.floating_ip
                || Family::BOTH.iter().any(|it| desired.floats(*it))
                || !desired.additional_addresses.is_empty());
        claim.resources.insert(self.balancer.clone());
        let ips = self.frontends().filter_map(|it| it.ip.as_ref()).filter(|ip| ip.is_managed());
        claim.resources.extend(ips.map(|ip| &ip.id).filter(|id| !input.is_at_home(id)).cloned());
        let observed = input.network.balancer(&self.balancer).filter(|_| !self.is_built);
        let pools = self.addresses.iter().map(|address| &address.pool).filter(|_| !self.is_built);
        let new_pools = pools.filter(|pool| observed.is_none_or(|it| it.pool(pool).is_none()));
        claim.resources.extend(new_pools.map(|pool| names::pool_id(&self.balancer, pool)));
    }

    fn is_shown(&self, input: Input<'a>, service: &ObservedService<'a>) -> bool {
        let Some(balancer) = input.network.balancer(&self.balancer) else { return false };
        let all = &balancer.resource.properties;
        let (rules, probes) = match service.parts_on(&self.balancer) {
            Some(parts) => (&parts.rules[..], &parts.probes[..]),
            None => Default::default(),
        };
        let rules: HashMap<_, _> = rules.iter().map(|(rule, _)| (&rule.name, *rule)).collect();
        let mut probes: HashMap<_, _> = probes.iter().map(|probe| (&probe.name, *probe)).collect();
        let shared = || all.probes.iter().find(|probe| probe.name == names::SHARED_PROBE);
        let mut has_probe = |wanted: &Probe| {
            let shown = if wanted.name == names::SHARED_PROBE {
                shared()
            } else {
                probes.remove(&wanted.name)
            };
            shown.is_some_and(|shown| same_probe(shown, wanted, input.config))
        };
        let is_in_use =
            |name: &&Name| all.rules.iter().any(|rule| **name == rule.properties.probe_name());
        self.addresses.iter().all(|it| {
            it.frontend.definition.is_none()
                && (it.rules.is_empty() || all.pool(&it.pool).is_some())
        }) && rules.len() == self.rules().count()
            && self
                .rules()
                .all(|wanted| rules.get(&wanted.name).is_some_and(|it| same_rule(it, wanted)))
            && self.probes().all(&mut has_probe)
            && probes.keys().all(is_in_use)
    }
}

impl TargetIp<'_> {
    pub fn is_managed(&self) -> bool {
        self.observed.is_none_or(ObservedIp::is_managed)
    }

    pub(super) fn judged(self, key: &Name, config: &Config) -> Self {
        let is_complete = self.observed.is_some_and(|observed| {
            let mut ip = Cow::Borrowed(&**observed.resource);
            self.complete(&mut ip, key, config);
            matches!(ip, Cow::Borrowed(_))
        });
        Self { is_complete, ..self }
    }

    /// Gives the IP what the Service cannot do without. It stays borrowed if it has all that.
    pub fn complete(&self, ip: &mut Cow<'_, PublicIp>, key: &Name, config: &Config) {
        if config.sku == Sku::Standard && (ip.sku.is_none() || ip.is_basic()) {
            ip.to_mut().sku = Some(model::Sku::named("Standard"));
        }
        let dns_label = self.dns_label.filter(|_| !self.awaits_label);
        if let Some(label) = dns_label {
            set_dns_label(ip, label);
        }
        // The user's own IP is never tagged.
        if !self.is_managed() {
            return;
        }
        if let Some(wanted) = self.ip_tags.filter(|wanted| !has_ip_tags(ip, wanted)) {
            let tag = |(kind, tag): (&String, &String)| IpTag {
                kind: kind.clone(),
                tag: tag.clone(),
                ..IpTag::default()
            };
            ip.to_mut().properties.ip_tags = wanted.iter().map(tag).collect();
        }
        let listed = SERVICES.on(ip).unwrap_or_default();
        let services = match listed.split(',').any(|it| key == it.trim()) {
            true => listed.to_owned(),
            false => format!("{listed},{key}").trim_start_matches(',').to_owned(),
        };
        let has_label = dns_label.is_some_and(Option::is_some);
        let holder = DNS_HOLDER.on(ip).or(has_label.then_some(key)).map(str::to_owned);
        // The in-tree provider's tags are copied to the present keys.
        let markers: [(Marker, _); 3] = [
            (SERVICES, Some(services)),
            (CLUSTER, CLUSTER.on(ip).map(str::to_owned)),
            (DNS_HOLDER, holder),
        ];
        for (marker, value) in markers {
            if let Some(value) =
                value.filter(|value| ip.tag(marker.key).map(str::trim) != Some(value))
            {
                marker.set(ip.to_mut().tags.get_or_insert_default(), &value);
            }
        }
    }
}

pub fn set_dns_label(ip: &mut Cow<'_, PublicIp>, label: &Option<Name>) {
    if ip.properties.dns.as_ref().and_then(|dns| dns.label.as_ref()) != label.as_ref() {
        let settings = ip.properties.dns.clone().unwrap_or_default();
        let with = |label| DnsSettings { label: Some(label), fqdn: None, ..settings };
        ip.to_mut().properties.dns = label.clone().map(with);
    }
}

pub(super) fn has_ip_tags(ip: &PublicIp, wanted: &BTreeMap<String, String>) -> bool {
    let present = &ip.properties.ip_tags;
    present.len() == wanted.len() && present.iter().all(|it| wanted.get(&it.kind) == Some(&it.tag))
}
