//! A load balancer's rules and probes.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::load_balancer::{
    self, FRONTENDS, NAT_RULES, OUTBOUND_RULES, POOLS, PROBES, RULE_KINDS, RULES,
};
use super::{Write, checks, children};
use crate::exchange::{Outcome, refuse};
use crate::id::Id;
use crate::json::{Json, reference};

pub const FRONTEND: &str = "frontendIPConfiguration";
const POOL: &str = "backendAddressPool";

/// The fields by which a rule refers to its siblings, and the collection that each must point into.
pub const REFERENCES: [(&str, &str); 5] = [
    (FRONTEND, FRONTENDS),
    (FRONTENDS, FRONTENDS),
    (POOL, POOLS),
    (POOLS, POOLS),
    ("probe", PROBES),
];

pub fn pools_of(rule: &Value) -> Vec<Id> {
    rule.prop(POOL).id().map_or_else(|| rule.prop(POOLS).ids(), |pool| vec![pool])
}

/// The protocol and port that a rule occupies on its backends. With floating IP it shares them.
pub fn backend_port(rule: &Value) -> Option<(&str, i64)> {
    let port =
        rule.prop("backendPort").as_i64().filter(|_| rule.prop("enableFloatingIP") != true)?;
    Some((rule.prop("protocol").text(), port))
}

pub fn accept(write: &Write, body: &mut Value) -> Outcome {
    let basic = load_balancer::is_basic(body);
    let takes_ha_ports = !basic && load_balancer::is_internal(body) == Some(true);
    body.items_at(&["properties", PROBES])
        .iter_mut()
        .try_for_each(|probe| accept_probe(probe, basic))?;
    let defaults = json!({
        "idleTimeoutInMinutes": 4,
        "loadDistribution": "Default",
        "enableFloatingIP": false,
        "enableTcpReset": false,
        "disableOutboundSnat": false,
    });
    for rule in body.items_at(&["properties", RULES]) {
        rule.props().fill(&defaults);
        accept_rule(write, rule, takes_ha_ports)?;
    }
    check_references(body)?;
    check_clashes(body)
}

fn accept_probe(probe: &mut Value, basic: bool) -> Outcome {
    probe.props().fill(&json!({"intervalInSeconds": 15, "numberOfProbes": 2, "probeThreshold": 1}));
    let protocol = checks::word(
        probe,
        "protocol",
        if basic { &["Tcp", "Http"] } else { &["Tcp", "Http", "Https"] },
    )?;
    checks::number(probe, "port", 1..=65535, "PortValueIsOutOfRange")?;
    checks::number(probe, "intervalInSeconds", 5..=i32::MAX.into(), "ProbeIntervalIsOutOfRange")?;
    checks::number(probe, "probeThreshold", 1..=i32::MAX.into(), "ProbeThresholdIsOutOfRange")?;
    let id = probe["id"].text();
    match (protocol, probe.prop("requestPath").text()) {
        ("Tcp", "") => Ok(()),
        ("Tcp", _) => refuse!(
            "ProbeRequestPathIsNotNull",
            "Probe {id} uses TCP and cannot have a request path."
        ),
        (_, "") => refuse!(
            "ProbeRequestPathIsRequired",
            "Probe {id} uses {protocol} and needs a request path."
        ),
        _ => Ok(()),
    }
}

fn accept_rule(write: &Write, rule: &mut Value, takes_ha_ports: bool) -> Outcome {
    let protocol = checks::word(rule, "protocol", &["Tcp", "Udp", "All"])?;
    checks::word(rule, "loadDistribution", &["Default", "SourceIP", "SourceIPProtocol"])?;
    let idle = 4..=write.settings.limits.rule_idle_minutes;
    checks::number(rule, "idleTimeoutInMinutes", idle, "LoadBalancerRuleIdleTimeoutIsOutOfRange")?;
    let ha_ports = protocol == "All";
    checks::number(
        rule,
        "frontendPort",
        if ha_ports { 0..=0 } else { 1..=65534 },
        "PortValueIsOutOfRange",
    )?;
    checks::number(
        rule,
        "backendPort",
        if ha_ports { 0..=0 } else { 1..=65535 },
        "PortValueIsOutOfRange",
    )?;
    let id = Id::new(rule["id"].text());
    if ha_ports && !takes_ha_ports {
        refuse!(
            "HaPortsRuleNotAllowed",
            "Rule {id} uses HA ports, which need an internal Standard load balancer."
        );
    }
    if rule.prop(FRONTEND).is_null() {
        refuse!(
            "LoadBalancingRuleMustReferenceFrontendIPConfiguration",
            "Rule {id} names no frontend."
        );
    }
    match (rule.prop(POOL).id(), &rule.prop(POOLS).ids()[..]) {
        (Some(pool), []) => rule.props().set(POOLS, json!([reference(&pool)])),
        (None, [pool]) => rule.props().set(POOL, reference(pool)),
        (Some(pool), [twin]) if pool == *twin => {}
        (Some(_), _) => refuse!(
            "LoadBalancingRuleBackendAdressPoolAndBackendAddressPoolsCannotBeSetAtTheSameTimeWithDifferentValue",
            "Rule {id} names different pools in {POOL} and {POOLS}."
        ),
        (None, _) => {}
    }
    Ok(())
}

fn check_references(body: &mut Value) -> Outcome {
    let existing = REFERENCES
        .map(|(_, collection)| body.prop(collection).ids().into_iter().collect::<BTreeSet<_>>());
    for (collection, _) in RULE_KINDS {
        for rule in body.items_at(&["properties", collection]) {
            rule.props().shrink(&REFERENCES.map(|(field, _)| field));
            for ((field, _), existing) in REFERENCES.iter().zip(&existing) {
                if let Some(missing) =
                    rule.prop(field).ids().iter().find(|target| !existing.contains(target))
                {
                    return Err(checks::dangling(&Id::new(rule["id"].text()), missing));
                }
            }
        }
    }
    Ok(())
}

fn check_clashes(body: &Value) -> Outcome {
    let mut frontend_ports = BTreeMap::new();
    for (id, rule) in children(body, RULES).chain(children(body, NAT_RULES)) {
        let (Some(frontend), Some(port)) =
            (rule.prop(FRONTEND).id(), rule.prop("frontendPort").as_i64())
        else {
            continue;
        };
        if let Some(other) =
            frontend_ports.insert((frontend, rule.prop("protocol").text(), port), id.clone())
        {
            refuse!(
                "RulesUseSameFrontendPortAndProtocol",
                "Rules {other} and {id} use the same frontend, protocol and port {port}."
            );
        }
    }
    let outbound: BTreeSet<_> =
        children(body, OUTBOUND_RULES).flat_map(|(_, rule)| rule.prop(FRONTENDS).ids()).collect();
    let mut backend_ports = BTreeMap::new();
    for (id, rule) in children(body, RULES) {
        if rule.prop("disableOutboundSnat") != true
            && rule.prop(FRONTEND).id().is_some_and(|used| outbound.contains(&used))
        {
            refuse!(
                "LoadBalancingRuleMustDisableSNATSinceSameFrontendIPConfigurationIsReferencedByOutboundRule",
                "Rule {id} must disable outbound SNAT, because an outbound rule uses its frontend."
            );
        }
        let Some((protocol, port)) = backend_port(rule) else { continue };
        for pool in pools_of(rule) {
            if let Some(other) = backend_ports.insert((pool, protocol, port), id.clone()) {
                refuse!(
                    "RulesUseSameBackendPortProtocolAndPool",
                    "Rules {other} and {id} have floating IP off and use the same pool, protocol and backend port {port}."
                );
            }
        }
    }
    Ok(())
}
