//! What Kubernetes says of the Service: its ports, its sources and its endpoints.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointPort, EndpointSlice};
use reconcile::{Family, ServiceId};
use services_plan::annotation::PREFIX;

use super::addresses::{Addresses, range};
use super::tags::{INTERNET, Tags, VIRTUAL_NETWORK, public};
use crate::words::some_of;

pub struct Asked<'a> {
    pub service: &'a Service,
    pub spec: &'a ServiceSpec,
    pub id: ServiceId,
    pub slices: &'a [EndpointSlice],
}

/// Whose packets are followed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Clients {
    Address(IpAddr),
    Ranges(Vec<IpNet>),
    Tag(String),
}

impl<'a> Asked<'a> {
    pub fn new(service: &'a Service, slices: &'a [EndpointSlice]) -> Option<Self> {
        let id = ServiceId::from_uid(service.metadata.uid.as_deref()?);
        Some(Self { service, spec: service.spec.as_ref()?, id, slices })
    }

    pub fn annotation(&self, name: &str) -> Option<&'a str> {
        Some(self.service.metadata.annotations.as_ref()?.get(&format!("{PREFIX}{name}"))?)
    }

    pub fn is_on(&self, name: &str) -> bool {
        self.annotation(name).is_some_and(|value| value.trim().eq_ignore_ascii_case("true"))
    }

    pub fn is_local(&self) -> bool {
        self.spec.external_traffic_policy.as_deref() == Some("Local")
    }

    pub fn ports(&self) -> &'a [ServicePort] {
        self.spec.ports.as_deref().unwrap_or_default()
    }

    pub fn families(&self) -> Vec<Family> {
        let named = self.spec.ip_families.as_deref().unwrap_or_default();
        let is_named = |family: &Family| named.iter().any(|name| name == family.as_str());
        if named.is_empty() {
            vec![Family::V4]
        } else {
            Family::BOTH.into_iter().filter(is_named).collect()
        }
    }

    /// The addresses in its status.
    pub fn addresses(&self) -> Vec<IpAddr> {
        let balancer = self.service.status.iter().flat_map(|status| &status.load_balancer);
        let ingress = balancer.flat_map(|balancer| balancer.ingress.iter().flatten());
        ingress.filter_map(|ingress| ingress.ip.as_ref()?.parse().ok()).collect()
    }

    /// The one list of sources that kube-proxy enforces.
    pub fn spec_ranges(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.spec.load_balancer_source_ranges.iter().flatten().map(|text| text.trim())
    }

    /// The sources that it names in one family; `None` if it names none in any.
    pub fn named_clients(&self, family: Family) -> Option<Vec<Clients>> {
        let listed = |name| {
            let entries = self.annotation(name).into_iter().flat_map(|list| list.split(','));
            entries.map(str::trim).filter(|entry| !entry.is_empty())
        };
        let annotated =
            listed("azure-allowed-ip-ranges").chain(listed("load-balancer-source-ranges"));
        let ranges: Vec<_> = self.spec_ranges().chain(annotated).collect();
        let mut clients: Vec<_> =
            listed("azure-allowed-service-tags").map(|tag| Clients::Tag(tag.into())).collect();
        if ranges.is_empty() && clients.is_empty() {
            return None;
        }
        let ranges = ranges.into_iter().filter_map(range);
        let ranges: Vec<_> = ranges.filter(|it| Family::of(it.addr()) == family).collect();
        if !ranges.is_empty() {
            clients.insert(0, Clients::Ranges(ranges));
        }
        Some(clients)
    }

    pub fn proxy_admits(&self) -> Option<Addresses> {
        self.spec_ranges().next().map(|_| Addresses::of(self.spec_ranges().filter_map(range)))
    }

    /// The endpoints of one family: for one port, or for any.
    pub fn endpoints(&self, family: Family, port: Option<&ServicePort>) -> Vec<&'a Endpoint> {
        let serves = |slice: &&EndpointSlice| port.is_none_or(|it| port_in(slice, it).is_some());
        self.slices_of(family).filter(serves).flat_map(|slice| &slice.endpoints).collect()
    }

    /// Where kube-proxy sends the port's packets: each ready endpoint's address and port, with its Node.
    pub fn destinations(
        &self,
        family: Family,
        port: &ServicePort,
    ) -> Vec<(SocketAddr, Option<&'a str>)> {
        let destination = |slice, endpoint: &'a Endpoint| {
            let number = port_in(slice, port)?.port?.try_into().ok()?;
            let address = SocketAddr::new(endpoint.addresses.first()?.parse().ok()?, number);
            is_ready(endpoint).then_some((address, endpoint.node_name.as_deref()))
        };
        let all = self
            .slices_of(family)
            .flat_map(|it| it.endpoints.iter().map(move |endpoint| (it, endpoint)));
        all.filter_map(|(slice, endpoint)| destination(slice, endpoint)).collect()
    }

    fn slices_of(&self, family: Family) -> impl Iterator<Item = &'a EndpointSlice> + use<'a> {
        self.slices.iter().filter(move |slice| slice.address_type == family.as_str())
    }

    /// The Nodes that have a ready endpoint for the port.
    pub fn hosts(&self, family: Family, port: &ServicePort) -> BTreeSet<&'a str> {
        let ready = self.endpoints(family, Some(port)).into_iter().filter(|it| is_ready(it));
        ready.filter_map(|endpoint| endpoint.node_name.as_deref()).collect()
    }
}

fn port_in<'a>(slice: &'a EndpointSlice, port: &ServicePort) -> Option<&'a EndpointPort> {
    let name = port.name.as_deref().unwrap_or_default();
    slice.ports.iter().flatten().find(|it| it.name.as_deref().unwrap_or_default() == name)
}

/// Kubernetes reads a missing condition as ready.
pub fn is_ready(endpoint: &Endpoint) -> bool {
    endpoint.conditions.as_ref().and_then(|it| it.ready) != Some(false)
}

impl Clients {
    /// Everyone who can reach a frontend of this kind.
    pub fn anyone(is_public: bool) -> Self {
        Self::Tag(if is_public { INTERNET } else { VIRTUAL_NETWORK }.into())
    }

    /// Their addresses; for a tag that cannot be resolved, where they lie and the tag.
    pub fn resolve(&self, tags: &Tags, family: Family) -> (Addresses, Option<&str>) {
        let (addresses, tag) = match self {
            Self::Address(address) => (Addresses::of([(*address).into()]), None),
            Self::Ranges(ranges) => (Addresses::of(ranges.iter().copied()), None),
            Self::Tag(tag) => match tags.resolve(tag) {
                // No client has the probes' address.
                Some(members) if tag == VIRTUAL_NETWORK => {
                    let probes = Addresses::of([super::tags::probe_source(family).into()]);
                    (members.surely.without(&probes), None)
                }
                Some(members) => (members.surely, None),
                None => (public().without(&tags.virtual_network.surely), Some(tag.as_str())),
            },
        };
        (addresses.and(&Addresses::family(family)), tag)
    }
}

impl fmt::Display for Clients {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Ranges(ranges) => f.write_str(&some_of(ranges)),
            Self::Tag(tag) if tag == INTERNET => f.write_str("the Internet"),
            Self::Tag(tag) if tag == VIRTUAL_NETWORK => f.write_str("the virtual network"),
            Self::Tag(tag) => write!(f, "the service tag {tag}"),
        }
    }
}
