use super::{Child, Link, List, Tracked};
use crate::Name;

pub type SecurityGroup = Tracked<SecurityGroupProperties>;
pub type SecurityRule = Child<SecurityRuleProperties>;

model! {
    SecurityGroupProperties {
        state: Option<Name> = "provisioningState",
        rules: List<SecurityRule> = "securityRules",
    }

    /// Each of source, destination and port has a field for one value and a field for several.
    SecurityRuleProperties {
        access: Name = "access",
        direction: Name = "direction",
        priority: Option<u32> = "priority",
        protocol: Name = "protocol",
        source: Option<String> = "sourceAddressPrefix",
        sources: List<String> = "sourceAddressPrefixes",
        source_port: Option<String> = "sourcePortRange",
        source_ports: List<String> = "sourcePortRanges",
        destination: Option<String> = "destinationAddressPrefix",
        destinations: List<String> = "destinationAddressPrefixes",
        destination_groups: List<Link> = "destinationApplicationSecurityGroups",
        port: Option<String> = "destinationPortRange",
        ports: List<String> = "destinationPortRanges",
    }
}

impl SecurityRuleProperties {
    pub fn denies(&self) -> bool {
        self.access == "Deny"
    }

    pub fn all_sources(&self) -> impl Iterator<Item = &str> {
        either(&self.source, &self.sources)
    }

    pub fn all_source_ports(&self) -> impl Iterator<Item = &str> {
        either(&self.source_port, &self.source_ports)
    }

    pub fn all_destinations(&self) -> impl Iterator<Item = &str> {
        either(&self.destination, &self.destinations)
    }

    pub fn all_ports(&self) -> impl Iterator<Item = &str> {
        either(&self.port, &self.ports)
    }

    pub fn set_sources(&mut self, sources: Vec<String>) {
        (self.source, self.sources) = one_or_several(sources);
    }

    pub fn set_destinations(&mut self, destinations: Vec<String>) {
        (self.destination, self.destinations) = one_or_several(destinations);
    }
}

fn either<'a>(one: &'a Option<String>, several: &'a [String]) -> impl Iterator<Item = &'a str> {
    one.iter().chain(several).map(String::as_str).filter(|value| !value.is_empty())
}

fn one_or_several(mut values: Vec<String>) -> (Option<String>, List<String>) {
    if values.len() == 1 {
        (values.pop(), List::default())
    } else {
        (None, values.into_iter().collect())
    }
}
