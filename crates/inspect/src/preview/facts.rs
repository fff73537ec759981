//! A resource as flat, comparable text, under Azure's own field names.
//!
//! It goes by the JSON, not by a list of the fields that the planner sets, so that a new one cannot change unseen.

use std::collections::{BTreeMap, BTreeSet};

use azure::model::InterfaceProperties;
use azure::{Name, Resource, ResourceId};
use serde_json::{Value, json};

pub const FRONTEND: &str = "frontend";
pub const POOL: &str = "pool";
pub const RULE: &str = "rule";
pub const SECURITY_RULE: &str = "security rule";
pub const ROUTE: &str = "route";
pub const CONNECTION: &str = "private endpoint connection";

/// The arrays whose elements are shown one by one, in this order.
pub const PARTS: [(&str, &str); 8] = [
    ("frontendIPConfigurations", FRONTEND),
    ("backendAddressPools", POOL),
    ("loadBalancingRules", RULE),
    ("probes", "probe"),
    ("securityRules", SECURITY_RULE),
    ("routes", ROUTE),
    ("ipConfigurations", "NAT address"),
    ("privateEndpointConnections", CONNECTION),
];

pub const POOLS: &str = "loadBalancerBackendAddressPools";
pub const MEMBERS: &str = "loadBalancerBackendAddresses";
pub const DESTINATIONS: &str = "destinationAddressPrefixes";

/// What follows from other things, or says again what the name does.
const DERIVED: [&str; 8] =
    ["id", "name", "type", "etag", "location", "resourceGuid", "fqdn", "ipConfiguration"];
/// The same within a part: who refers to it, and a rule's second spelling of its pool.
const DERIVED_IN_PARTS: [&str; 6] = [
    "backendIPConfigurations",
    "loadBalancingRules",
    "inboundNatRules",
    "inboundNatPools",
    "outboundRules",
    "backendAddressPools",
];
/// Azure takes one value in the first field, or several in the second.
const PLURALS: [(&str, &str); 4] = [
    ("sourceAddressPrefix", "sourceAddressPrefixes"),
    ("sourcePortRange", "sourcePortRanges"),
    ("destinationAddressPrefix", DESTINATIONS),
    ("destinationPortRange", "destinationPortRanges"),
];
/// What a missing field means, besides `false`.
const DEFAULTS: [(&str, &str); 6] = [
    ("privateIPAddressVersion", "IPv4"),
    ("privateIPAllocationMethod", "Dynamic"),
    ("provisioningState", "Succeeded"),
    ("idleTimeoutInMinutes", "4"),
    ("loadDistribution", "Default"),
    ("sourcePortRanges", "*"),
];

#[derive(Debug, Default, PartialEq)]
pub struct Values {
    pub is_list: bool,
    pub items: BTreeSet<String>,
}

/// Without those at their defaults.
pub type Fields = BTreeMap<String, Values>;

#[derive(Debug, Default)]
pub struct Facts {
    pub fields: Fields,
    /// By their position in [`PARTS`], and their name.
    pub parts: BTreeMap<(usize, Name), Fields>,
}

pub fn default_of(field: &str) -> Option<&'static str> {
    DEFAULTS.iter().find(|(name, _)| *name == field).map(|(_, default)| *default)
}

/// The pools that a scale set's model, an instance or a NIC names.
pub fn pools_of(resource: &Resource) -> BTreeSet<ResourceId> {
    let (template, own) = match resource {
        Resource::ScaleSet(set) => (set.properties.network(), None),
        Resource::Vm(vm) => (vm.properties.network_profile_configuration.as_ref(), None),
        Resource::Interface(nic) => (None, Some(&nic.properties)),
        _ => (None, None),
    };
    let nics = template.into_iter().flat_map(|it| it.interfaces.iter().map(|nic| &nic.properties));
    let configurations =
        nics.chain(own).flat_map(|nic: &InterfaceProperties| nic.ip_configurations.iter());
    configurations.flat_map(|it| it.properties.pools.iter()).map(|link| link.id.clone()).collect()
}

impl Facts {
    pub fn of(resource: &Resource) -> Self {
        let mut body = match resource {
            Resource::LoadBalancer(it) => json!(&**it),
            Resource::PublicIp(it) => json!(&**it),
            Resource::PrivateLink(it) => json!(&**it),
            Resource::SecurityGroup(it) => json!(&**it),
            Resource::Subnet(it) => json!(&**it),
            Resource::RouteTable(it) => json!(&**it),
            // Of a machine, Lazuli changes only this.
            _ => {
                json!({POOLS: pools_of(resource).iter().map(|id| json!({"id": id})).collect::<Value>()})
            }
        };
        let (mut facts, owner) = (Self::default(), resource.id());
        for (position, (array, _)) in PARTS.iter().enumerate() {
            let children = body["properties"][array].take();
            for child in children.as_array().into_iter().flatten() {
                let mut walk = Walk { owner, is_part: true, fields: Fields::new() };
                walk.object("", child);
                let name = child["name"].as_str().unwrap_or_default();
                facts.parts.insert((position, name.into()), walk.fields);
            }
        }
        let mut walk = Walk { owner, is_part: false, fields: Fields::new() };
        for (key, value) in body["tags"].take().as_object().into_iter().flatten() {
            walk.add(format!("tags.{key}"), false, value.as_str().unwrap_or_default().into());
        }
        walk.object("", &body);
        Self { fields: walk.fields, ..facts }
    }
}

struct Walk<'a> {
    owner: &'a ResourceId,
    is_part: bool,
    fields: Fields,
}

impl Walk<'_> {
    fn object(&mut self, prefix: &str, object: &Value) {
        for (key, value) in object.as_object().into_iter().flatten() {
            let is_derived = (DERIVED.contains(&key.as_str())
                && (prefix.is_empty() || key == "fqdn"))
                || (self.is_part && DERIVED_IN_PARTS.contains(&key.as_str()));
            let plural = PLURALS.iter().find(|(one, _)| one == key).map(|(_, several)| *several);
            let path = format!("{prefix}{}", plural.unwrap_or(key));
            match value {
                _ if is_derived => {}
                Value::Null | Value::Bool(false) => {}
                Value::Object(_) if key == "properties" => self.object(prefix, value),
                Value::Object(fields) if !fields.contains_key("id") => {
                    self.object(&(path + "."), value)
                }
                Value::Array(members) if key == MEMBERS => {
                    members
                        .iter()
                        .filter_map(member)
                        .for_each(|it| self.add(path.clone(), true, it));
                }
                Value::Array(items) => {
                    items.iter().for_each(|item| self.add(path.clone(), true, self.text(item)));
                }
                _ => self.add(path, plural.is_some(), self.text(value)),
            }
        }
    }

    fn add(&mut self, field: String, is_list: bool, text: String) {
        if default_of(&field) != Some(&text) && !(is_list && text.is_empty()) {
            let values = self.fields.entry(field).or_default();
            values.is_list = is_list;
            values.items.insert(text);
        }
    }

    /// A reference is as short as it can be without being mistaken.
    fn text(&self, value: &Value) -> String {
        match (value, value["id"].as_str().and_then(|id| id.parse::<ResourceId>().ok())) {
            (_, Some(id)) if id.is_inside(self.owner) => id.name().into(),
            (_, Some(id)) if id.group() == self.owner.group() => id.short().into(),
            (_, Some(id)) => format!("{} in {}", id.short(), id.group().name),
            (Value::String(text), None) => text.clone(),
            (other, None) => other.to_string(),
        }
    }
}

/// `None` for a NIC, which Azure lists here too.
fn member(member: &Value) -> Option<String> {
    let address = member["properties"]["ipAddress"].as_str()?;
    Some(format!("{address} ({})", member["name"].as_str()?))
}

/// The Node in what [`member`] wrote.
pub fn member_name(text: &str) -> Option<&str> {
    text.split_once(" (")?.1.strip_suffix(')')
}
