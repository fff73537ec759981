//! A Service's ports as load balancer rules and their health probes.

use std::collections::BTreeSet;

use azure::Config;
use azure::config::{KUBE_PROXY_HEALTH_PORT, ProbeMode, Sku};
use k8s_openapi::api::core::v1 as core;

use super::annotation::{self as a, Annotation};
use super::port::{Port, Protocol, port_number};
use super::reader::{Reader, quoted, too_long};
use super::value::{ProbeProtocol, Value};

const HEALTH_PATH: &str = "/healthz";
/// The seconds between probes, and the results in a row that count.
const SHARED_TIMING: (u32, u32) = (5, 2);
/// No load balancer takes more rules.
pub const MOST_PORTS: usize = 1500;
/// Azure wants a verdict on a machine in less than this.
const VERDICT_SECONDS: u32 = 120;

/// One rule for each of the Service's families.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listener {
    pub port: Port,
    /// High-availability ports: the rule takes everything, and `port` only names it.
    pub all_ports: bool,
    pub probe: Option<ProbeSpec>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProbeSpec {
    pub name: ProbeName,
    pub protocol: &'static str,
    pub port: u16,
    pub path: Option<String>,
    pub interval_seconds: u32,
    pub threshold: u32,
}

impl ProbeSpec {
    /// A record may have outlived its node port, and then only kube-proxy itself is left to probe.
    pub fn of_kube_proxy(timing: (u32, u32)) -> Self {
        Self::http(ProbeName::AfterPort, KUBE_PROXY_HEALTH_PORT, HEALTH_PATH, timing)
    }

    fn http(
        name: ProbeName,
        port: u16,
        path: &str,
        (interval_seconds, threshold): (u32, u32),
    ) -> Self {
        Self { name, protocol: "Http", port, path: Some(path.into()), interval_seconds, threshold }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeName {
    AfterRule,
    /// The Service's one probe of kube-proxy, named after its port.
    AfterPort,
    /// The one probe of the whole load balancer.
    Shared,
}

pub struct Listeners<'r, 'a> {
    pub spec: &'r core::ServiceSpec,
    pub reader: &'r mut Reader<'a>,
    pub config: &'r Config,
    pub is_internal: bool,
    pub is_local: bool,
    /// A private link service sends the PROXY header, which kube-proxy's health port cannot read.
    pub is_proxied: bool,
}

impl Listeners<'_, '_> {
    /// Also returns the ports that are to have no rule.
    pub fn read(&mut self) -> (Vec<Listener>, BTreeSet<u16>) {
        let declared = self.spec.ports.iter().flatten();
        let ports: Vec<_> = declared.filter_map(|it| Some((Port::of(it)?, it))).collect();
        let Some((first, _)) = ports.first() else {
            self.reader.reject("spec.ports: a load balancer needs at least one port".into());
            return Default::default();
        };
        if ports.len() > MOST_PORTS {
            self.reader.reject(too_long("spec.ports", MOST_PORTS));
            return Default::default();
        }
        let takes_any_protocol = self.is_internal && self.config.sku == Sku::Standard;
        let common = self.common_probe();
        if takes_any_protocol && self.reader.is_on(&a::HA_PORTS) {
            let own = || ports.iter().find_map(|(port, it)| self.probe(*port, it, &None));
            let listener = Listener { port: *first, all_ports: true, probe: common.or_else(own) };
            return (vec![listener], BTreeSet::new());
        }
        let (mut listeners, mut without_rule) = (Vec::new(), BTreeSet::new());
        for &(port @ Port { number, .. }, declared) in &ports {
            if self.reader.is_on(&a::PORT_NO_RULE.of_port(number)) {
                without_rule.insert(number);
                continue;
            }
            if port.protocol == Protocol::Sctp && !takes_any_protocol {
                self.reader.reject(format!(
                    "spec.ports: SCTP port {number} needs an internal Standard load balancer"
                ));
            }
            let is_probed = !self.reader.is_on(&a::PORT_NO_PROBE.of_port(number));
            let probe = is_probed.then(|| self.probe(port, declared, &common)).flatten();
            listeners.push(Listener { port, all_ports: false, probe });
        }
        (listeners, without_rule)
    }

    /// The probe of kube-proxy that serves all ports, if there is one.
    fn common_probe(&mut self) -> Option<ProbeSpec> {
        match &self.config.probe_mode {
            _ if self.is_local => {
                let port = port_number(self.spec.health_check_node_port);
                let port = port.filter(|_| !self.is_proxied)?;
                Some(ProbeSpec::http(ProbeName::AfterPort, port, HEALTH_PATH, self.timing(port)))
            }
            ProbeMode::Shared { port, path } => {
                Some(ProbeSpec::http(ProbeName::Shared, *port, path, SHARED_TIMING))
            }
            ProbeMode::ServiceNodePort => None,
        }
    }

    fn probe(
        &mut self,
        port: Port,
        declared: &core::ServicePort,
        common: &Option<ProbeSpec>,
    ) -> Option<ProbeSpec> {
        let is_shared = common.as_ref().is_some_and(|probe| probe.name == ProbeName::Shared);
        if is_shared || port.protocol != Protocol::Tcp {
            return common.clone();
        }
        let (number, chosen) = (port.number, a::PORT_PROBE_PORT.of_port(port.number));
        let port = match self.reader.get(&chosen) {
            Some(text) => self.chosen_port(&chosen.key(), &text),
            None if common.is_some() => return common.clone(),
            None => node_port(port, self.reader),
        };
        let Some(port) = port else { return Some(ProbeSpec::of_kube_proxy(self.timing(number))) };
        let app_protocol = (declared.app_protocol.as_deref())
            .map(|name| ProbeProtocol::parse(name.trim()).unwrap_or(ProbeProtocol::Tcp));
        let protocol = (self.reader.get_or_warn(&a::PORT_PROBE_PROTOCOL.of_port(number), "tcp"))
            .or(app_protocol)
            .or_else(|| self.reader.get_or_warn(&a::PROBE_PROTOCOL, "tcp"));
        let protocol = match protocol {
            Some(ProbeProtocol::Http) => "Http",
            Some(ProbeProtocol::Https) if self.config.sku == Sku::Standard => "Https",
            _ => "Tcp",
        };
        let path = (protocol != "Tcp")
            .then(|| self.setting(a::PORT_PROBE_PATH.of_port(number), a::PROBE_PATH).0)
            .flatten();
        let (name, (interval_seconds, threshold)) = (ProbeName::AfterRule, self.timing(number));
        Some(ProbeSpec { name, protocol, port, path, interval_seconds, threshold })
    }

    fn chosen_port(&mut self, key: &str, chosen: &str) -> Option<u16> {
        let number = chosen.parse::<u16>().ok();
        let is_chosen = |port: &&core::ServicePort| match number {
            Some(number) => port.port == i32::from(number),
            None => port.name.as_ref().is_some_and(|name| name.eq_ignore_ascii_case(chosen)),
        };
        if let Some(port) = self.spec.ports.iter().flatten().find(is_chosen).and_then(Port::of) {
            return node_port(port, self.reader);
        }
        let number = number.filter(|number| *number != 0);
        if number.is_none() {
            self.reader.reject(match chosen.parse::<i64>() {
                Ok(port) => format!("{key}: port {port} is out of range; it must be 1 to 65535"),
                Err(_) => format!(
                    "{key}: {} is neither a port number nor the name of a Service port",
                    quoted(chosen)
                ),
            });
        }
        number
    }

    fn timing(&mut self, port: u16) -> (u32, u32) {
        let interval = self.setting(a::PORT_PROBE_INTERVAL.of_port(port), a::PROBE_INTERVAL);
        let count = self.setting(a::PORT_PROBE_COUNT.of_port(port), a::PROBE_COUNT);
        let (seconds, times) = (interval.0.map_or(0, |it| it.0), count.0.map_or(0, |it| it.0));
        if seconds * times >= VERDICT_SECONDS {
            self.reader.reject(format!(
                "{} times {}: {seconds} times {times} is not below {VERDICT_SECONDS}",
                interval.1, count.1
            ));
        }
        (seconds, times)
    }

    /// The port's own value or else the Service's, and the key that gave it.
    fn setting<T: Value>(
        &mut self,
        for_port: Annotation<T>,
        for_service: Annotation<T>,
    ) -> (Option<T>, String) {
        match self.reader.get(&for_port) {
            None => (self.reader.get(&for_service), for_service.key()),
            own => (own, for_port.key()),
        }
    }
}

/// The node port, without which the Service is refused. Its last applied settings go on as far as they can.
pub fn node_port(port: Port, reader: &mut Reader<'_>) -> Option<u16> {
    if port.node_port.is_none() && !reader.is_of_record {
        reader.reject(format!(
            "spec.ports: port {} has no nodePort for the load balancer to use; see spec.allocateLoadBalancerNodePorts",
            port.number
        ));
    }
    port.node_port
}
