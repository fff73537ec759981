//! The load-balancing rules and probes that a Service wants, and whether observed ones are the same.

use azure::model::{Link, Probe, ProbeProperties, Rule, RuleProperties};
use azure::{Config, Name, ResourceId};
use reconcile::{Family, ServiceId};

use crate::names;
use crate::parse::{DesiredService, Listener, ProbeName, Protocol};

const ALL_PORTS: u16 = 0;
const DEFAULT_IDLE_MINUTES: u32 = 4;
const DEFAULT_DISTRIBUTION: &str = "Default";

/// The rules and probes of one family, which lead from `frontend` to `pool`.
pub fn wire(
    config: &Config,
    service: &ServiceId,
    desired: &DesiredService,
    family: Family,
    balancer: &ResourceId,
    frontend: &Name,
    pool: &Name,
) -> (Vec<Rule>, Vec<Probe>) {
    let name = |protocol, port| names::rule(service, desired, protocol, port, family);
    let (frontend, pool) = (names::frontend_id(balancer, frontend), names::pool_id(balancer, pool));
    let (mut rules, mut probes) = (Vec::new(), Vec::<Probe>::new());
    for &Listener { port, all_ports, ref probe } in &desired.listeners {
        let rule_name = name(port.protocol, port.number);
        let probe = probe.as_ref().map(|probe| {
            let name = match probe.name {
                ProbeName::AfterRule => rule_name.clone(),
                ProbeName::AfterPort => name(Protocol::Tcp, probe.port),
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
            Probe::new(name, properties)
        });
        let floats = desired.floats(family);
        let (protocol, frontend_port, backend_port) = match () {
            () if all_ports => ("All", ALL_PORTS, Some(ALL_PORTS)),
            () if floats => (port.protocol.in_balancer_rules(), port.number, Some(port.number)),
            () => (port.protocol.in_balancer_rules(), port.number, port.node_port),
        };
        let distribution = if desired.client_affinity { "SourceIP" } else { DEFAULT_DISTRIBUTION };
        let properties = RuleProperties {
            protocol: protocol.into(),
            frontend: Some(Link::to(frontend.clone())),
            frontend_port: Some(frontend_port),
            pool: Some(Link::to(pool.clone())),
            backend_port,
            probe: probe.as_ref().map(|probe| Link::to(balancer.child("probes", &probe.name))),
            floating_ip: Some(floats),
            tcp_reset: Some(desired.tcp_reset && (all_ports || port.protocol == Protocol::Tcp)),
            no_outbound_snat: Some(config.disable_outbound_snat),
            idle_minutes: Some(desired.rule_idle_minutes),
            distribution: Some(distribution.into()),
            ..Default::default()
        };
        rules.push(Rule::new(rule_name, properties));
        probes.extend(probe.filter(|probe| !probes.iter().any(|known| known.name == probe.name)));
    }
    (rules, probes)
}

/// Compares what we set, reading a missing field as Azure's default.
pub fn same_rule(observed: &Rule, wanted: &Rule) -> bool {
    let (a, b) = (&observed.properties, &wanted.properties);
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
    observed.name == wanted.name
        && (switches(a), numbers(a)) == (switches(b), numbers(b))
        && words(a).iter().zip(words(b)).all(|(a, b)| a.eq_ignore_ascii_case(b))
}

pub fn same_probe(observed: &Probe, wanted: &Probe, config: &Config) -> bool {
    let (a, b) = (&observed.properties, &wanted.properties);
    let path = |it: &ProbeProperties| it.path.clone().unwrap_or_default();
    observed.name == wanted.name
        && (&a.protocol, a.port, a.interval_seconds, path(a)) == (&b.protocol, b.port, b.interval_seconds, path(b))
        // Azure Stack Hub's API version has no threshold.
        && (a.threshold == b.threshold || config.azure_stack)
}
