//! Network security groups.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::{Value, json};

use super::{BackReference, ResourceType, Write, checks};
use crate::exchange::{Outcome, refuse};
use crate::id::Id;
use crate::index::Role;
use crate::json::Json;
use crate::store::{Entry, Store};

pub const TYPE: &str = "Microsoft.Network/networkSecurityGroups";
const RULES: &str = "securityRules";
const DEFAULT_RULES: &str = "defaultSecurityRules";

/// Name, priority, source and destination. The name tells the access and the direction.
const DEFAULTS: [(&str, u16, &str, &str); 6] = [
    ("AllowVnetInBound", 65000, "VirtualNetwork", "VirtualNetwork"),
    ("AllowAzureLoadBalancerInBound", 65001, "AzureLoadBalancer", "*"),
    ("DenyAllInBound", 65500, "*", "*"),
    ("AllowVnetOutBound", 65000, "VirtualNetwork", "VirtualNetwork"),
    ("AllowInternetOutBound", 65001, "*", "Internet"),
    ("DenyAllOutBound", 65500, "*", "*"),
];

pub struct SecurityGroup;

impl ResourceType for SecurityGroup {
    fn name(&self) -> &'static str {
        TYPE
    }

    fn children(&self) -> &'static [&'static str] {
        &[RULES, DEFAULT_RULES]
    }

    fn writable_children(&self) -> &'static [&'static str] {
        &[RULES]
    }

    fn back_references(&self) -> &'static [BackReference] {
        const {
            &[
                BackReference::many("", "subnets", &[Role::Subnet]),
                BackReference::many("", "networkInterfaces", &[Role::Nic]),
            ]
        }
    }

    fn accept(&self, write: &Write, body: &mut Value) -> Outcome {
        let (id, limits) = (write.id, &write.settings.limits);
        body.props().fill(&json!({RULES: []}));
        match write.old {
            Some(old) => body.props().copy_from(&old.body["properties"], &[DEFAULT_RULES]),
            None => body.props().set(DEFAULT_RULES, DEFAULTS.map(|rule| default_rule(id, rule))),
        }
        checks::count(
            id,
            "rules",
            body.prop(RULES).items().len(),
            limits.security_rules,
            "SecurityRuleCountLimitReached",
        )?;
        let (mut priorities, mut sources, mut destinations) = (BTreeMap::new(), 0, 0);
        for rule in body.items_at(&["properties", RULES]) {
            rule.props().fill(&empty_lists());
            checks::word(rule, "protocol", &["Tcp", "Udp", "Icmp", "Esp", "Ah", "*"])?;
            checks::word(rule, "access", &["Allow", "Deny"])?;
            let direction = checks::word(rule, "direction", &["Inbound", "Outbound"])?;
            let priority =
                checks::number(rule, "priority", 100..=4096, "SecurityRuleInvalidPriority")?;
            let rule_id = Id::new(rule["id"].text());
            if let Some(other) = priorities.insert((direction, priority), rule_id.clone()) {
                refuse!(
                    "SecurityRuleConflict",
                    "Rules {rule_id} and {other} have the same priority and direction."
                );
            }
            if rule.prop("description").text().chars().count() > 140 {
                refuse!(
                    "SecurityRuleDescriptionTooLong",
                    "The description of rule {rule_id} is over 140 characters."
                );
            }
            let (from, to) =
                (check_side(&rule_id, rule, "source")?, check_side(&rule_id, rule, "destination")?);
            let mut families = from.iter().chain(&to).map(|network| network.addr().is_ipv6());
            if families.next().is_some_and(|first| families.any(|family| family != first)) {
                refuse!(
                    "SecurityRuleMixesIpVersions",
                    "Rule {rule_id} has both IPv4 and IPv6 prefixes."
                );
            }
            sources += from.len();
            destinations += to.len();
        }
        const CODE: &str = "SecurityRuleAddressPrefixCountLimitReached";
        checks::count(id, "source prefixes", sources, limits.security_prefixes, CODE)?;
        checks::count(id, "destination prefixes", destinations, limits.security_prefixes, CODE)
    }

    fn check_delete(&self, store: &Store, entry: &Entry) -> Outcome {
        if let Some(user) = store.index.first_referrer(&entry.id, &[Role::Subnet, Role::Nic]) {
            refuse!(
                "InUseNetworkSecurityGroupCannotBeDeleted",
                "Security group {} is in use by {user}.",
                entry.id
            );
        }
        Ok(())
    }
}

fn empty_lists() -> Value {
    json!({"sourcePortRanges": [], "destinationPortRanges": [], "sourceAddressPrefixes": [], "destinationAddressPrefixes": []})
}

fn default_rule(
    group: &Id,
    (name, priority, source, destination): (&str, u16, &str, &str),
) -> Value {
    let access = if name.starts_with("Allow") { "Allow" } else { "Deny" };
    let mut properties = json!({
        "description": format!("{access} traffic from {source} to {destination}"),
        "access": access,
        "direction": if name.ends_with("InBound") { "Inbound" } else { "Outbound" },
        "priority": priority,
        "protocol": "*",
        "sourcePortRange": "*",
        "destinationPortRange": "*",
        "sourceAddressPrefix": source,
        "destinationAddressPrefix": destination,
    });
    properties.fill(&empty_lists());
    let id = group.child(DEFAULT_RULES, name);
    json!({"name": name, "id": id.as_str(), "type": format!("{TYPE}/{DEFAULT_RULES}"), "properties": properties})
}

/// The values of a field that has a singular and a plural form, and whether they came from the plural.
fn values<'a>(id: &Id, rule: &'a Value, one: &str, several: &str) -> Outcome<(Vec<&'a str>, bool)> {
    match (rule.prop(one).text(), rule.prop(several).items()) {
        ("", list) => Ok((list.iter().map(Json::text).collect(), true)),
        (single, []) => Ok((vec![single], false)),
        _ => refuse!(
            "SecurityRuleParameterSpecifiedTwice",
            "Rule {id} has both {one} and {several}."
        ),
    }
}

/// Checks the ports and addresses of a rule's source or destination, and returns its networks.
fn check_side(id: &Id, rule: &Value, side: &str) -> Outcome<Vec<IpNet>> {
    let (ports, _) = values(id, rule, &format!("{side}PortRange"), &format!("{side}PortRanges"))?;
    let (prefixes, plural) =
        values(id, rule, &format!("{side}AddressPrefix"), &format!("{side}AddressPrefixes"))?;
    let by_group = !rule.prop(&format!("{side}ApplicationSecurityGroups")).items().is_empty();
    if ports.is_empty() || prefixes.is_empty() != by_group {
        refuse!(
            "SecurityRuleParametersMissing",
            "Rule {id} needs {side} ports, and either prefixes or application security groups."
        );
    }
    if let Some(port) = ports.iter().find(|port| !is_port_range(port)) {
        refuse!("SecurityRuleInvalidPortRange", "Rule {id} has the invalid port range '{port}'.");
    }
    let mut networks = Vec::new();
    for prefix in prefixes {
        match prefix.parse::<IpNet>().or_else(|_| prefix.parse::<IpAddr>().map(IpNet::from)) {
            Ok(network) if network == network.trunc() => networks.push(network),
            Err(_) if is_tag(prefix) && !plural => {}
            Err(_) if is_tag(prefix) => {
                refuse!(
                    "SecurityRuleParameterContainsUnsupportedValue",
                    "Rule {id} has '{prefix}' in a list, which takes only addresses."
                )
            }
            _ => refuse!(
                "SecurityRuleInvalidAddressPrefix",
                "Rule {id} has the invalid address prefix '{prefix}'."
            ),
        }
    }
    networks.sort();
    if let Some([outer, inner]) =
        networks.array_windows().find(|[outer, inner]| outer.contains(inner))
    {
        refuse!(
            "OverlappingSubnetsNotPermittedInSecurityRule",
            "Rule {id} has the overlapping prefixes {outer} and {inner}."
        );
    }
    Ok(networks)
}

fn is_port_range(text: &str) -> bool {
    let (low, high) = text.split_once('-').unwrap_or((text, text));
    text == "*"
        || matches!((low.parse::<u16>(), high.parse::<u16>()), (Ok(low), Ok(high)) if low <= high)
}

/// Whether the text has the form of a service tag, such as `Internet` or `Storage.EastUS`.
fn is_tag(text: &str) -> bool {
    let allowed = |character: char| character.is_ascii_alphanumeric() || "._-".contains(character);
    text == "*"
        || (text.starts_with(|first: char| first.is_ascii_alphabetic())
            && text.chars().all(allowed))
}
