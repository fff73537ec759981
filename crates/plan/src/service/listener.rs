//! A Service's ports as load balancer rules and their health probes.

use azure::Config;
use azure::config::{ProbeMode, Sku};
use k8s_openapi::api::core::v1 as core;

use super::annotation::{self as a, Annotation};
use super::reader::{Reader, quoted};
use super::value::{ProbeProtocol, Value};

const HEALTH_PATH: &str = "/healthz";
const SHARED_INTERVAL_SECONDS: u32 = 5;
const SHARED_THRESHOLD: u32 = 2;
/// Azure wants a verdict on a machine in less than this.
const VERDICT_SECONDS: u32 = 120;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

impl Protocol {
    pub fn in_names(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        }
    }

    pub fn in_balancer_rules(self) -> &'static str {
        match self {
            Self::Tcp => "Tcp",
            Self::Udp => "Udp",
            Self::Sctp => "All",
        }
    }

    pub fn in_security_rules(self) -> &'static str {
        if self == Self::Sctp { "*" } else { self.in_balancer_rules() }
    }

    /// Reads any of the three spellings.
    pub fn parse(text: &str) -> Self {
        let named = [Self::Tcp, Self::Udp]
            .into_iter()
            .find(|known| text.eq_ignore_ascii_case(known.in_names()));
        named.unwrap_or(Self::Sctp)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Port {
    pub protocol: Protocol,
    pub number: u16,
    pub node_port: Option<u16>,
}

impl Port {
    pub(super) fn of(port: &core::ServicePort) -> Option<Self> {
        Some(Self {
            protocol: port.protocol.as_deref().map_or(Protocol::Tcp, Protocol::parse),
            number: port_number(Some(port.port))?,
            node_port: port_number(port.node_port),
        })
    }
}

fn port_number(number: Option<i32>) -> Option<u16> {
    u16::try_from(number?).ok().filter(|number| *number != 0)
}

/// One rule for each of the Service's families.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Listener {
    pub port: Port,
    /// High-availability ports: the rule takes everything, and `port` only names it.
    pub all_ports: bool,
    pub probe: Option<ProbeSpec>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ProbeSpec {
    pub name: ProbeName,
    pub protocol: &'static str,
    pub port: u16,
    pub path: Option<String>,
    pub interval_seconds: u32,
    pub threshold: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ProbeName {
    AfterRule,
    /// The one probe of a Local Service, named after its port.
    AfterPort,
    /// The one probe of the whole load balancer.
    Shared,
}

pub(super) struct Listeners<'a> {
    pub spec: &'a core::ServiceSpec,
    pub reader: &'a Reader<'a>,
    pub config: &'a Config,
    pub internal: bool,
    pub local: bool,
    /// A private link service sends the PROXY header, which kube-proxy's health port cannot read.
    pub proxied: bool,
}

impl Listeners<'_> {
    pub fn read(&self) -> Vec<Listener> {
        let reader = self.reader;
        let declared = self.spec.ports.iter().flatten();
        let ports: Vec<_> =
            declared.filter_map(|declared| Some((Port::of(declared)?, declared))).collect();
        let Some((first, _)) = ports.first() else {
            reader.reject("spec.ports: a load balancer needs at least one port".into());
            return Vec::new();
        };
        let takes_any_protocol = self.internal && self.config.sku == Sku::Standard;
        let common = self.common_probe();
        if takes_any_protocol && reader.at(&a::HA_PORTS).is_on() {
            let probe = common.or_else(|| {
                ports.iter().find_map(|(port, declared)| self.probe(*port, declared, &None))
            });
            return vec![Listener { port: *first, all_ports: true, probe }];
        }
        let wanted =
            ports.iter().filter(|(port, _)| !reader.at_port(&a::PORT_NO_RULE, port.number).is_on());
        let listener = |&(port, declared): &(Port, &core::ServicePort)| {
            if port.protocol == Protocol::Sctp && !takes_any_protocol {
                let number = port.number;
                reader.reject(format!(
                    "spec.ports: SCTP port {number} needs an internal Standard load balancer"
                ));
            }
            let is_probed = !reader.at_port(&a::PORT_NO_PROBE, port.number).is_on();
            Listener {
                port,
                all_ports: false,
                probe: is_probed.then(|| self.probe(port, declared, &common)).flatten(),
            }
        };
        wanted.map(listener).collect()
    }

    /// The probe of kube-proxy that serves all ports, if there is one.
    fn common_probe(&self) -> Option<ProbeSpec> {
        let (name, port, path, (interval_seconds, threshold)) = match &self.config.probe_mode {
            _ if self.local => {
                let port =
                    port_number(self.spec.health_check_node_port).filter(|_| !self.proxied)?;
                (ProbeName::AfterPort, port, HEALTH_PATH, self.timing(port))
            }
            ProbeMode::Shared { port, path } => (
                ProbeName::Shared,
                *port,
                path.as_str(),
                (SHARED_INTERVAL_SECONDS, SHARED_THRESHOLD),
            ),
            ProbeMode::ServiceNodePort => return None,
        };
        Some(ProbeSpec {
            name,
            protocol: "Http",
            port,
            path: Some(path.to_owned()),
            interval_seconds,
            threshold,
        })
    }

    fn probe(
        &self,
        port: Port,
        declared: &core::ServicePort,
        common: &Option<ProbeSpec>,
    ) -> Option<ProbeSpec> {
        let is_shared = common.as_ref().is_some_and(|probe| probe.name == ProbeName::Shared);
        if is_shared || port.protocol != Protocol::Tcp {
            return common.clone();
        }
        let entry = self.reader.at_port(&a::PORT_PROBE_PORT, port.number);
        let target = match entry.get() {
            Some(chosen) => self.chosen_port(&entry.key, &chosen)?,
            None if common.is_some() => return common.clone(),
            None => node_port(port, self.reader)?,
        };
        let app_protocol = declared.app_protocol.as_deref().map(str::trim);
        let protocol = (self.reader.at_port(&a::PORT_PROBE_PROTOCOL, port.number))
            .get_or_warn(ProbeProtocol::Tcp, "tcp")
            .or_else(|| {
                app_protocol.map(|name| ProbeProtocol::parse(name).unwrap_or(ProbeProtocol::Tcp))
            })
            .or_else(|| self.reader.at(&a::PROBE_PROTOCOL).get_or_warn(ProbeProtocol::Tcp, "tcp"));
        let path = || self.setting(&a::PORT_PROBE_PATH, &a::PROBE_PATH, port.number);
        let (protocol, path) = match protocol {
            Some(ProbeProtocol::Http) => ("Http", path()),
            Some(ProbeProtocol::Https) if self.config.sku == Sku::Standard => ("Https", path()),
            _ => ("Tcp", None),
        };
        let (interval_seconds, threshold) = self.timing(port.number);
        Some(ProbeSpec {
            name: ProbeName::AfterRule,
            protocol,
            port: target,
            path,
            interval_seconds,
            threshold,
        })
    }

    fn chosen_port(&self, key: &str, chosen: &str) -> Option<u16> {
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
            let chosen = quoted(chosen);
            self.reader.reject(format!(
                "{key}: {chosen} is neither a port number nor the name of a Service port"
            ));
        }
        number
    }

    fn timing(&self, port: u16) -> (u32, u32) {
        let interval = self
            .setting(&a::PORT_PROBE_INTERVAL, &a::PROBE_INTERVAL, port)
            .map_or(0, |seconds| seconds.0);
        let count =
            self.setting(&a::PORT_PROBE_COUNT, &a::PROBE_COUNT, port).map_or(0, |count| count.0);
        if interval * count >= VERDICT_SECONDS {
            let keys = [
                self.key_in_force(&a::PORT_PROBE_INTERVAL, &a::PROBE_INTERVAL, port),
                self.key_in_force(&a::PORT_PROBE_COUNT, &a::PROBE_COUNT, port),
            ];
            let keys = keys.join(" times ");
            self.reader
                .reject(format!("{keys}: {interval} times {count} is not below {VERDICT_SECONDS}"));
        }
        (interval, count)
    }

    fn setting<T: Value>(
        &self,
        for_port: &Annotation<T>,
        for_service: &Annotation<T>,
        port: u16,
    ) -> Option<T> {
        self.reader.at_port(for_port, port).get().or_else(|| self.reader.at(for_service).get())
    }

    fn key_in_force<T: Value>(
        &self,
        for_port: &Annotation<T>,
        for_service: &Annotation<T>,
        port: u16,
    ) -> String {
        let entry = self.reader.at_port(for_port, port);
        if entry.text().is_some() { entry.key } else { self.reader.at(for_service).key }
    }
}

/// The node port, without which the Service is refused.
pub(super) fn node_port(port: Port, reader: &Reader<'_>) -> Option<u16> {
    if port.node_port.is_none() {
        reader.reject(format!(
            "spec.ports: port {} has no nodePort for the load balancer to use; see spec.allocateLoadBalancerNodePorts",
            port.number
        ));
    }
    port.node_port
}
