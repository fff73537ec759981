//! What Kubernetes says of the Service: its ports, its sources and its endpoints.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointPort, EndpointSlice};
use reconcile::{Family, ServiceId};
use services_plan::annotation::PREFIX;
use services_plan::{Listening, is_ready};
use services_trace::addresses::{Addresses, range};

pub struct Asked<'a> {
    pub service: &'a Service,
    pub spec: &'a ServiceSpec,
    pub id: ServiceId,
    pub slices: &'a [EndpointSlice],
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

    /// What it asks for now, whether or not that is refused.
    pub fn listening(&self, config: &azure::Config) -> Listening {
        let ports = self.ports().iter();
        let ports: Vec<_> =
            ports.filter_map(|it| Some((protocol(it), it.port.try_into().ok()?))).collect();
        let has_no_rule = |number: &u16| self.is_on(&format!("port_{number}_no_lb_rule"));
        Listening {
            id: self.id.clone(),
            addresses: self.addresses(),
            ports_without_rule: ports.iter().map(|it| it.1).filter(has_no_rule).collect(),
            ports,
            sources: services_plan::Service::parse(self.service, config)
                .and_then(|it| it.sources()),
            has_own_rules: self.is_on("azure-disable-load-balancer-nsg-rule"),
        }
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

pub fn protocol(port: &ServicePort) -> &'static str {
    let is_named = |name: &&str| port.protocol.as_deref() == Some(*name);
    ["UDP", "SCTP"].into_iter().find(is_named).unwrap_or("TCP")
}

fn port_in<'a>(slice: &'a EndpointSlice, port: &ServicePort) -> Option<&'a EndpointPort> {
    let name = port.name.as_deref().unwrap_or_default();
    slice.ports.iter().flatten().find(|it| it.name.as_deref().unwrap_or_default() == name)
}
