//! What one version of a Service asks of Azure.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use azure::config::Sku;
use azure::model::Tags;
use azure::{Config, Kind, Name, ResourceGroup, ResourceId};
use k8s_openapi::api::core::v1 as core;
use reconcile::Family;

use super::access::Access;
use super::annotation::{self as a, Annotation};
use super::listener::{Listener, Listeners, MOST_PORTS, ProbeSpec, node_port};
use super::port::{Port, Ports, Protocol};
use super::private_link::DesiredPrivateLink;
use super::reader::{Reader, invalid};
use super::value::{Pair, Sifted, Value};
use crate::tags::Marker;

const SPEC_ADDRESS: &str = "spec.loadBalancerIP";
const ANY_SET: &str = "__auto__";

#[derive(Clone, Debug, PartialEq)]
pub struct DesiredService {
    pub is_internal: bool,
    pub subnet: Option<Name>,
    /// Where each family's address comes from.
    pub addresses: BTreeMap<Family, AddressSource>,
    pub additional_addresses: Vec<IpAddr>,
    pub access: Access,
    /// The security group opens all of these, also those that have no listener.
    pub ports: Vec<Port>,
    pub listeners: Vec<Listener>,
    pub ports_without_rule: BTreeSet<u16>,
    pub floating_ip: bool,
    pub is_local: bool,
    pub client_affinity: bool,
    pub rule_idle_minutes: u32,
    pub tcp_reset: bool,
    pub ip_group: ResourceGroup,
    /// `Some(None)` clears the label; `None` leaves it.
    pub dns_label: Option<Option<Name>>,
    /// The resource tags of a managed public IP.
    pub tags: Tags,
    /// `None` also if an entry is malformed. A typing mistake must not cost an address.
    pub ip_tags: Option<BTreeMap<String, String>>,
    /// The well-formed entries, which a new IP gets in any case.
    pub new_ip_tags: BTreeMap<String, String>,
    pub mode: Mode,
    pub configurations: Vec<Name>,
    pub private_link: Option<DesiredPrivateLink>,
    pub private_link_group: ResourceGroup,
    pub has_legacy_shared_rule: bool,
}

/// A pinned address comes with the field that pins it, for messages.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AddressSource {
    Any,
    Prefix(ResourceId),
    Address { address: IpAddr, field: String },
    PublicIp { id: ResourceId, field: String },
}

/// The machine sets that may serve a Service on the Basic SKU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mode {
    Primary,
    Any,
    Among(Vec<Name>),
}

impl DesiredService {
    /// If `reader` has a problem afterwards, only its restrictions and the resource groups count.
    pub fn read(spec: &core::ServiceSpec, reader: &mut Reader<'_>, config: &Config) -> Self {
        let group = |annotation, default: &ResourceGroup| ResourceGroup {
            subscription: default.subscription.clone(),
            name: reader.peek(annotation).unwrap_or_else(|| default.name.clone()),
        };
        let ip_group = group(&a::IP_GROUP, &config.public_ip_group);
        let private_link_group = group(&a::LINK_GROUP, &config.private_link_group);
        let is_internal = reader.is_on(&a::INTERNAL);
        let is_local = is_local(spec);
        let private_link = DesiredPrivateLink::read(reader);
        let is_proxied = private_link.as_ref().is_some_and(|link| link.proxy_protocol);
        let ports: Vec<_> =
            spec.ports.iter().flatten().filter_map(Port::of).take(MOST_PORTS).collect();
        let mut listeners = Listeners { spec, reader, config, is_internal, is_local, is_proxied };
        let (listeners, ports_without_rule) = listeners.read();
        let mut desired = Self {
            is_internal,
            subnet: is_internal.then(|| reader.get(&a::SUBNET)).flatten(),
            addresses: address_sources(spec, is_internal, &ip_group, reader),
            additional_addresses: reader.get(&a::ADDITIONAL_IPS).map_or(Vec::new(), |it| it.0),
            access: Access::read(spec, reader),
            ports,
            listeners,
            ports_without_rule,
            floating_ip: !reader.is_on(&a::NO_FLOATING_IP),
            is_local,
            client_affinity: spec.session_affinity.as_deref() == Some("ClientIP"),
            rule_idle_minutes: reader.get(&a::IDLE_MINUTES).map_or(0, |minutes| minutes.0),
            tcp_reset: config.sku == Sku::Standard && !reader.is_on(&a::NO_TCP_RESET),
            ip_group,
            dns_label: None,
            tags: Tags::new(),
            ip_tags: None,
            new_ip_tags: BTreeMap::new(),
            mode: if config.sku == Sku::Basic { mode(reader) } else { Mode::Primary },
            configurations: Vec::new(),
            private_link,
            private_link_group,
            has_legacy_shared_rule: reader.has_legacy_shared_rule(),
        };
        if !is_internal {
            desired.read_public_ip(reader);
        }
        if !config.balancers.is_empty() {
            desired.configurations = reader.get(&a::CONFIGURATIONS).map_or(Vec::new(), |it| it.0);
        }
        desired.check_combinations(reader);
        desired
    }

    pub fn is_dual_stack(&self) -> bool {
        self.addresses.len() > 1
    }

    /// Whether its packets reach the Nodes with the frontend's address. Azure has no floating IP for
    /// internal IPv6 frontends, and upstream always uses it with high-availability ports.
    pub fn floats(&self, family: Family) -> bool {
        let takes_all_ports = self.listeners.first().is_some_and(|it| it.all_ports);
        !(self.is_internal && family == Family::V6) && (self.floating_ip || takes_all_ports)
    }

    /// Whether its rules in some family send packets to the Nodes' own addresses.
    fn leads_to_node_ports(&self) -> bool {
        !self.addresses.keys().all(|family| self.floats(*family))
    }

    pub fn frontend_ports(&self) -> Ports {
        self.ports.iter().map(|port| (port.protocol, port.number)).collect()
    }

    pub fn node_ports(&self) -> Ports {
        self.ports.iter().filter_map(|port| Some((port.protocol, port.node_port?))).collect()
    }

    /// Those that may have entries on the Nodes. With floating IP off they do, even for a rule that floats.
    pub fn opened_node_ports(&self) -> Ports {
        if !self.floating_ip || self.leads_to_node_ports() {
            self.node_ports()
        } else {
            Ports::new()
        }
    }

    /// Kubernetes may give any other node port to another Service, which our traffic must not reach.
    pub fn has_node_port(&self, (protocol, number): (Protocol, u16)) -> bool {
        self.ports.iter().any(|it| it.protocol == protocol && it.node_port == Some(number))
    }

    /// The most that a public address of the Service may admit. An internal one's admits only named sources.
    pub fn public_access(&self) -> Access {
        let mut access = self.access.clone();
        access.is_restricted |= self.is_internal;
        access
    }

    /// Takes from the last applied settings all that the `present` ones restrict.
    pub fn narrow(&mut self, present: &Self) {
        let limit = if self.is_internal { present.access.clone() } else { present.public_access() };
        self.access = self.access.narrowed_by(&limit);
        self.listeners.retain(|it| !present.ports_without_rule.contains(&it.port.number));
        if self.leads_to_node_ports() {
            let is_held =
                |it: &Port| it.node_port.map(|number| present.has_node_port((it.protocol, number)));
            // A port without a rule needs no node port.
            self.ports.retain(|it| is_held(it) != Some(false));
            self.listeners.retain(|it| it.all_ports || is_held(&it.port) == Some(true));
        }
    }

    /// A rule whose port stays may be probed at the node port of one that has gone. Returns whether a probe had to move.
    pub fn leave_removed_ports(&mut self, present: &Self) -> bool {
        let (released, staying) =
            (&self.node_ports() - &present.node_ports(), present.frontend_ports());
        let listeners = self
            .listeners
            .iter_mut()
            .filter(|it| it.all_ports || staying.contains(&(it.port.protocol, it.port.number)));
        let probes = listeners.filter_map(|it| it.probe.as_mut());
        let mut has_moved = false;
        for probe in probes.filter(|it| released.contains(&(Protocol::Tcp, it.port))) {
            *probe = ProbeSpec::of_kube_proxy((probe.interval_seconds, probe.threshold));
            has_moved = true;
        }
        has_moved
    }

    fn read_public_ip(&mut self, reader: &mut Reader<'_>) {
        reader.get(&a::IP_GROUP);
        self.dns_label = reader.get(&a::DNS_LABEL).map(|label| label.0);
        for Pair(key, value) in pairs(reader, &a::TAGS).into_iter().flat_map(|pairs| pairs.valid) {
            let key = Name::from(key);
            if Marker::is_reserved(&key) {
                let message = format!("{}: the tag {key} marks ownership; skipped", a::TAGS.key());
                reader.warn("InvalidAnnotation", message);
            } else {
                self.tags.insert(key, value);
            }
        }
        if let Some(Sifted { valid, invalid }) = pairs(reader, &a::IP_TAGS) {
            self.new_ip_tags = valid.into_iter().map(|Pair(kind, tag)| (kind, tag)).collect();
            self.ip_tags = invalid.is_empty().then(|| self.new_ip_tags.clone());
        }
    }

    fn check_combinations(&self, reader: &mut Reader<'_>) {
        if self.leads_to_node_ports() {
            for listener in self.listeners.iter().filter(|listener| !listener.all_ports) {
                node_port(listener.port, reader);
            }
        }
        let pin = self.addresses.values().find_map(AddressSource::field);
        if let Some(pin) = pin.filter(|_| !self.configurations.is_empty()) {
            let key = a::CONFIGURATIONS.key();
            reader.reject(format!(
                "{key}: cannot be set together with {pin}, which decides the load balancer"
            ));
        }
        let mut require = |is_so: bool, what: &str| {
            if self.private_link.is_some() && !is_so {
                reader.reject(format!("{}: {what}", a::LINK.key()));
            }
        };
        let has_ipv4 = self.addresses.contains_key(&Family::V4);
        require(has_ipv4, "a private link service needs an IPv4 address");
        let is_reachable = self.is_internal || !self.floating_ip;
        require(is_reachable, "the Service must be internal or have floating IP off");
    }
}

impl AddressSource {
    /// Whether it names this public IP or this address.
    pub fn pins(&self, ip: Option<&ResourceId>, at: Option<IpAddr>) -> bool {
        match self {
            Self::Address { address, .. } => at == Some(*address),
            Self::PublicIp { id, .. } => ip == Some(id),
            Self::Any | Self::Prefix(_) => false,
        }
    }

    /// The field that pins the Service to one address, if any does.
    pub fn field(&self) -> Option<&str> {
        match self {
            Self::Address { field, .. } | Self::PublicIp { field, .. } => Some(field),
            Self::Any | Self::Prefix(_) => None,
        }
    }
}

pub fn is_local(spec: &core::ServiceSpec) -> bool {
    spec.external_traffic_policy.as_deref() == Some("Local")
}

fn address_sources(
    spec: &core::ServiceSpec,
    is_internal: bool,
    ip_group: &ResourceGroup,
    reader: &mut Reader<'_>,
) -> BTreeMap<Family, AddressSource> {
    let is_named = |it: &Family| spec.ip_families.iter().flatten().any(|name| name == it.as_str());
    let mut families: Vec<Family> = Family::BOTH.into_iter().filter(is_named).collect();
    if families.is_empty() {
        families.push(Family::V4);
    }
    let mut source = |family| {
        // An IPv6-only Service may use the plain keys.
        let applies = [family == Family::V6, family == Family::V4 || families.len() == 1];
        let applies = applies.map(|it| it && !is_internal);
        if let Some((name, field)) = first_set(reader, applies, [a::IP_NAME_V6, a::IP_NAME]) {
            let id = ip_group.resource(Kind::PUBLIC_IP, &name);
            return AddressSource::PublicIp { id, field };
        }
        match first_set(reader, applies, [a::IP_PREFIX_V6, a::IP_PREFIX]) {
            Some((prefix, _)) => AddressSource::Prefix(prefix.0),
            None => fixed_address(spec, family, is_internal, reader).unwrap_or(AddressSource::Any),
        }
    };
    families.iter().map(|family| (*family, source(*family))).collect()
}

fn first_set<T: Value>(
    reader: &mut Reader<'_>,
    applies: [bool; 2],
    annotations: [Annotation<T>; 2],
) -> Option<(T, String)> {
    let mut candidates = annotations.iter().zip(applies).filter(|(_, applies)| *applies);
    candidates.find_map(|(annotation, _)| Some((reader.get(annotation)?, annotation.key())))
}

fn fixed_address(
    spec: &core::ServiceSpec,
    family: Family,
    is_internal: bool,
    reader: &mut Reader<'_>,
) -> Option<AddressSource> {
    let annotated = match family {
        Family::V4 => reader.get(&a::IPV4).map(|address| (address.into(), a::IPV4.key())),
        Family::V6 => reader.get(&a::IPV6).map(|address| (address.into(), a::IPV6.key())),
    };
    let (address, field) = annotated.or_else(|| {
        let text = spec.load_balancer_ip.as_deref().map(str::trim).filter(|it| !it.is_empty())?;
        let address = text.parse::<IpAddr>().ok();
        if address.is_none() {
            reader.reject(invalid::<IpAddr>(SPEC_ADDRESS, text));
        }
        Some((address.filter(|address| Family::of(*address) == family)?, SPEC_ADDRESS.to_owned()))
    })?;
    if !is_internal && !can_be_public(address) {
        let internal = a::INTERNAL.key();
        reader.reject(format!(
            "{field}: {address} is not a public address; a private one needs {internal}"
        ));
    }
    Some(AddressSource::Address { address, field })
}

fn can_be_public(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => {
            // Carrier-grade NAT, and Azure's own host address.
            let reserved = matches!(v4.octets(), [100, 64..=127, ..] | [168, 63, 129, 16]);
            !(v4.is_private() || v4.is_loopback() || v4.is_link_local() || reserved)
        }
        IpAddr::V6(v6) => !(v6.is_unique_local() || v6.is_loopback() || v6.is_unicast_link_local()),
    }
}

fn pairs(reader: &mut Reader<'_>, annotation: &Annotation<Sifted<Pair>>) -> Option<Sifted<Pair>> {
    let mut pairs = reader.get(annotation)?;
    pairs.invalid.retain(|pair| !pair.is_empty());
    if !pairs.invalid.is_empty() {
        let problem = invalid::<Pair>(&annotation.key(), &pairs.invalid.join(", "));
        reader.warn("InvalidAnnotation", format!("{problem}; skipped"));
    }
    Some(pairs)
}

fn mode(reader: &mut Reader<'_>) -> Mode {
    match reader.get(&a::MODE).map_or(Vec::new(), |list| list.0) {
        sets if sets.is_empty() => Mode::Primary,
        sets if sets.iter().any(|set| set == ANY_SET) => Mode::Any,
        sets => Mode::Among(sets),
    }
}
