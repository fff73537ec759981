//! The last steps, from the Node to a Pod.

use azure::config::{KUBE_PROXY_HEALTH_PORT, ProbeMode};
use services_plan::is_ready;
use services_trace::addresses::Addresses;
use services_trace::{Backend, Clients, Forwarding, REPAIR};

use super::path::Tracer;
use super::{Stage, Verdict};
use crate::words::{count, some_of};

impl Tracer<'_> {
    /// Whether the probe passes only on Nodes that have an endpoint.
    fn probe_finds_hosts(&self, forwarding: &Forwarding<'_>) -> bool {
        let port = forwarding.probe().and_then(|probe| probe.properties.port);
        self.asked.is_local() && port.is_some_and(|port| self.is_own_port(port))
    }

    fn is_own_port(&self, port: u16) -> bool {
        let served = self
            .asked
            .ports()
            .iter()
            .filter(|it| it.protocol.as_deref().is_none_or(|it| it == "TCP"));
        let mut ports =
            served.map(|it| it.node_port).chain([self.asked.spec.health_check_node_port]);
        ports.any(|it| it == Some(port.into()))
    }

    /// The members that get traffic; all of them if none does.
    pub fn hosts_if_probed<'f>(
        &self,
        forwarding: &Forwarding<'_>,
        members: &[&'f Backend],
    ) -> Vec<&'f Backend> {
        let hosts = self.asked.hosts(self.azure.family, self.port);
        let chosen: Vec<_> =
            members.iter().copied().filter(|it| hosts.contains(&*it.name)).collect();
        if self.probe_finds_hosts(forwarding) && !chosen.is_empty() {
            chosen
        } else {
            members.to_vec()
        }
    }

    pub fn node(&mut self, forwarding: &Forwarding<'_>) {
        let &Forwarding { floats, port, address, .. } = forwarding;
        let served = if floats { Some(self.port.port) } else { self.port.node_port };
        let at =
            if floats { format!("port {port} of {address}") } else { format!("node port {port}") };
        if served != Some(port.into()) {
            let text = format!("kube-proxy does not serve this port at {at}");
            self.azure.step(Stage::Node, Verdict::Broken, text).remedy(REPAIR);
            return;
        }
        // kube-proxy filters what is sent to the load balancer's address, and not the node port.
        let admitted = self.asked.proxy_admits().filter(|_| floats);
        let is_dropped = |it: &Addresses| self.azure.from.is_some_and(|from| !it.contains(from));
        let tag = self
            .azure
            .clients(forwarding.front)
            .into_iter()
            .find(|it| matches!(it, Clients::Tag(_)));
        let is_shared = |port| {
            port == KUBE_PROXY_HEALTH_PORT
                || matches!(self.azure.config.probe_mode, ProbeMode::Shared { port: shared, .. } if shared == port)
        };
        let probed = forwarding.probe().and_then(|probe| probe.properties.port);
        let foreign = probed.filter(|port| !self.is_own_port(*port) && !is_shared(*port));
        let (verdict, text) = match (admitted, tag, foreign) {
            (Some(admitted), ..) if is_dropped(&admitted) => (
                Verdict::Broken,
                "kube-proxy drops what is not in spec.loadBalancerSourceRanges".into(),
            ),
            (Some(_), Some(tag), _) => (
                Verdict::Partial,
                format!("kube-proxy drops {tag} outside spec.loadBalancerSourceRanges"),
            ),
            (.., Some(port)) => (
                Verdict::Unknown,
                format!(
                    "the probed port {port} is not this Service's: something else on the Node must answer"
                ),
            ),
            _ => (Verdict::Open, format!("kube-proxy serves {at}")),
        };
        self.azure.step(Stage::Node, verdict, text);
    }

    pub fn endpoints(&mut self, forwarding: &Forwarding<'_>, in_rotation: &[&Backend]) {
        let (asked, family) = (self.asked, self.azure.family);
        let all = asked.endpoints(family, Some(self.port));
        let ready = all.iter().filter(|it| is_ready(it)).count();
        if ready == 0 {
            let (text, remedy) = self.why_none_is_ready(all.len());
            let probe = match self.probe_finds_hosts(forwarding) {
                true => "; with externalTrafficPolicy Local, every Node fails the probe",
                false => "",
            };
            self.azure.step(Stage::Endpoints, Verdict::Broken, text + probe).remedy(remedy);
            return;
        }
        let text = format!("{ready} of {} ready", count(all.len(), "endpoint"));
        let hosts = asked.hosts(family, self.port);
        let serving = in_rotation.iter().filter(|it| hosts.contains(&*it.name)).count();
        let local = format!("{text}, on {}; externalTrafficPolicy is Local", some_of(&hosts));
        if !asked.is_local() {
            self.azure.step(Stage::Endpoints, Verdict::Open, text);
        } else if serving == 0 && in_rotation.iter().any(|it| it.address.is_none()) {
            self.azure.step(Stage::Endpoints, Verdict::Unknown, local);
        } else if serving == 0 {
            self.azure
                .step(
                    Stage::Endpoints,
                    Verdict::Broken,
                    format!("{local}, and none of these Nodes gets traffic"),
                )
                .remedy("Run the Pods on Nodes that are in the pool, or use the policy Cluster.");
        } else if serving < in_rotation.len() && !self.probe_finds_hosts(forwarding) {
            self.azure
                .step(
                    Stage::Endpoints,
                    Verdict::Partial,
                    format!("{local}, and the other Nodes drop their share"),
                )
                .remedy("Let the rule probe spec.healthCheckNodePort, which it does by default.");
        } else {
            self.azure.step(Stage::Endpoints, Verdict::Open, local);
        }
    }

    fn why_none_is_ready(&self, endpoints: usize) -> (String, &'static str) {
        let selector = self.asked.spec.selector.iter().flatten();
        let selector: Vec<_> = selector.map(|(key, value)| format!("{key}={value}")).collect();
        if endpoints > 0 {
            (
                format!("0 of {} ready", count(endpoints, "endpoint")),
                "Look at the Pods' readiness probes.",
            )
        } else if !self.asked.endpoints(self.azure.family, None).is_empty() {
            (
                "no endpoint has this port".into(),
                "A named targetPort must be the name of a container's port.",
            )
        } else if selector.is_empty() {
            (
                "none, and the Service has no selector".into(),
                "Give it a selector, or an EndpointSlice.",
            )
        } else {
            let text = format!(
                "no Pod with an {} address matches {}",
                self.azure.family,
                selector.join(",")
            );
            (text, "Start the Pods, or correct the selector.")
        }
    }
}
