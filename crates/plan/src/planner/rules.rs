//! The load-balancing rules and probes that a Service wants, and whether built ones are the same.

use azure::config::Config;
use azure::model::{Link, List, Probe, ProbeProperties, Rule, RuleProperties};
use azure::{Name, ResourceId};

use super::names;
use crate::service::{Listener, ProbeName, Protocol, Spec};
use crate::{Family, Service};

const ALL_PORTS: u16 = 0;
const DEFAULT_IDLE_MINUTES: u32 = 4;
const DEFAULT_DISTRIBUTION: &str = "Default";

/// Where one family's rules go.
pub struct Wiring<'r> {
    pub config: &'r Config,
    pub service: &'r Service,
    pub spec: &'r Spec,
    pub family: Family,
    pub balancer: &'r ResourceId,
    pub frontend: &'r Name,
    pub pool: &'r Name,
}

impl Wiring<'_> {
    pub fn rules_and_probes(&self) -> (Vec<Rule>, Vec<Probe>) {
        let mut probes: Vec<Probe> = Vec::new();
        let rules = self.spec.listeners.iter().map(|listener| {
            let name = self.name(listener.port.protocol, listener.port.number);
            let probe = self.probe(listener, &name);
            let link =
                probe.as_ref().map(|probe| Link::to(self.balancer.child("probes", &probe.name)));
            probes
                .extend(probe.filter(|probe| !probes.iter().any(|known| known.name == probe.name)));
            Rule::new(name, RuleProperties { probe: link, ..self.rule(listener) })
        });
        (rules.collect(), probes)
    }

    fn name(&self, protocol: Protocol, port: u16) -> Name {
        names::rule(&self.service.id, self.spec, protocol, port, self.family)
    }

    fn rule(&self, &Listener { port, all_ports, .. }: &Listener) -> RuleProperties {
        let floats =
            self.spec.can_float(self.family) && (self.service.footprint.floating_ip || all_ports);
        let (protocol, frontend_port, backend_port) = match () {
            () if all_ports => ("All", ALL_PORTS, Some(ALL_PORTS)),
            () if floats => (port.protocol.in_balancer_rules(), port.number, Some(port.number)),
            () => (port.protocol.in_balancer_rules(), port.number, port.node_port),
        };
        RuleProperties {
            protocol: protocol.into(),
            frontend: Some(Link::to(names::frontend_id(self.balancer, self.frontend))),
            frontend_port: Some(frontend_port),
            pool: Some(Link::to(names::pool_id(self.balancer, self.pool))),
            backend_port,
            floating_ip: Some(floats),
            tcp_reset: Some(self.spec.tcp_reset && (all_ports || port.protocol == Protocol::Tcp)),
            no_outbound_snat: Some(self.config.disable_outbound_snat),
            idle_minutes: Some(self.spec.idle_minutes),
            distribution: Some(
                if self.spec.client_affinity { "SourceIP" } else { DEFAULT_DISTRIBUTION }.into(),
            ),
            ..Default::default()
        }
    }

    fn probe(&self, listener: &Listener, rule: &Name) -> Option<Probe> {
        let probe = listener.probe.as_ref()?;
        let name = match probe.name {
            ProbeName::AfterRule => rule.clone(),
            ProbeName::AfterPort => self.name(Protocol::Tcp, probe.port),
            ProbeName::Shared => names::SHARED_PROBE.into(),
        };
        let properties = ProbeProperties {
            protocol: probe.protocol.into(),
            port: Some(probe.port),
            path: probe.path.clone(),
            interval_seconds: Some(probe.interval_seconds),
            threshold: Some(probe.threshold),
            ..Default::default()
        };
        Some(Probe::new(name, properties))
    }
}

pub fn takes_all_ports(rule: &Rule) -> bool {
    rule.properties.frontend_port == Some(ALL_PORTS)
}

/// Compares what we set, reading a missing field as Azure's default.
pub fn same_rule(built: &Rule, wanted: &Rule) -> bool {
    let (a, b) = (&built.properties, &wanted.properties);
    let switches = |it: &RuleProperties| {
        [it.floating_ip, it.tcp_reset, it.no_outbound_snat].map(|on| on == Some(true))
    };
    let numbers = |it: &RuleProperties| {
        (it.frontend_port, it.backend_port, it.idle_minutes.unwrap_or(DEFAULT_IDLE_MINUTES))
    };
    fn words(it: &RuleProperties) -> [&str; 5] {
        let distribution = it.distribution.as_deref().unwrap_or(DEFAULT_DISTRIBUTION);
        [&it.protocol, distribution, it.frontend_name(), it.pool_name(), it.probe_name()]
    }
    built.name == wanted.name
        && (switches(a), numbers(a)) == (switches(b), numbers(b))
        && words(a).iter().zip(words(b)).all(|(a, b)| a.eq_ignore_ascii_case(b))
}

pub fn same_probe(built: &Probe, wanted: &Probe, config: &Config) -> bool {
    let (a, b) = (&built.properties, &wanted.properties);
    let path = |it: &ProbeProperties| it.path.clone().unwrap_or_default();
    built.name == wanted.name
        && (&a.protocol, a.port, a.interval_seconds, path(a)) == (&b.protocol, b.port, b.interval_seconds, path(b))
        // Azure Stack Hub's API version has no threshold.
        && (a.threshold == b.threshold || config.azure_stack)
}

/// Sets what we manage on a built rule, and leaves the rest of it.
pub fn update_rule(built: &mut Rule, wanted: &Rule) {
    let rest = std::mem::take(&mut built.properties.rest);
    built.properties = RuleProperties { rest, pools: List::default(), ..wanted.properties.clone() };
}

pub fn update_probe(built: &mut Probe, wanted: &Probe) {
    let rest = std::mem::take(&mut built.properties.rest);
    built.properties = ProbeProperties { rest, ..wanted.properties.clone() };
}
