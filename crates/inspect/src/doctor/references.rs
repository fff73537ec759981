//! Whether what the configuration names exists, and is wired to the Nodes' subnet.

use azure::config::VmType;
use azure::model::{RouteTable, ScaleSet, SecurityGroup, Subnet};
use azure::{Kind, ResourceId, Scope};

use super::stock::Stock;
use super::{Check, Finding, Level};

fn finding(level: Level, text: String, remedy: &str) -> Option<Finding> {
    Some(Check::Resources.finds(level, text, remedy))
}

fn missing(level: Level, id: &ResourceId, keys: &str) -> Option<Finding> {
    let text = format!("{} does not exist in resource group {}", id.short(), id.group().name);
    finding(level, text, &format!("Create it, or correct {keys}."))
}

impl Stock<'_> {
    pub fn network_references(&self) -> Vec<Finding> {
        [self.subnet(), self.security_group(), self.route_table()].into_iter().flatten().collect()
    }

    pub fn primary_scale_set(&self) -> Option<Finding> {
        let config = &self.settings.config;
        let name =
            config.primary_scale_set.as_ref().filter(|_| config.vm_type != VmType::Standard)?;
        let id = config.group.resource(Kind::SCALE_SET, name);
        match self.get::<ScaleSet>(&Scope::ScaleSets(id.group()), &id)? {
            Some(_) => None,
            None => missing(Level::Warning, &id, "primaryScaleSetName"),
        }
    }

    fn subnet(&self) -> Option<Finding> {
        let Some(id) = self.settings.config.subnet() else {
            let text = "no subnet is configured, which internal Services need".into();
            return finding(Level::Warning, text, "Set vnetName and subnetName.");
        };
        match self.get::<Subnet>(&Scope::Subnet(id.clone()), &id)? {
            Some(_) => None,
            None => missing(Level::Problem, &id, "vnetName, vnetResourceGroup and subnetName"),
        }
    }

    fn security_group(&self) -> Option<Finding> {
        let config = &self.settings.config;
        let Some(id) = &config.security_group else {
            let text = "no security group is configured, which public Services need".into();
            return finding(Level::Warning, text, "Set securityGroupName.");
        };
        let Some(group) = self.get::<SecurityGroup>(&Scope::SecurityGroup(id.clone()), id)? else {
            return missing(Level::Problem, id, "securityGroupName and securityGroupResourceGroup");
        };
        if let Some(region) =
            group.location.as_ref().filter(|it| config.location != *it.replace(' ', ""))
        {
            let text =
                format!("location is {}, and {} is in {region}", config.location, id.short());
            return finding(Level::Problem, text, "Set location to the cluster's region.");
        }
        let has_users =
            |field| group.properties.rest.get(field).is_some_and(|it| it.get(0).is_some());
        // A scale set with no instance has no NIC to show it.
        let templates = self.all::<ScaleSet>().filter_map(|set| set.properties.network());
        let mut nics = templates.flat_map(|it| it.interfaces.iter());
        let is_on_nics = has_users("networkInterfaces")
            || nics.any(|it| links(&it.properties.rest, "networkSecurityGroup", id));
        if is_on_nics || self.subnet_has("networkSecurityGroup", id)? {
            return None;
        }
        let text = format!(
            "{} is on neither the Nodes' subnet nor a NIC, so its rules do nothing",
            id.short()
        );
        finding(Level::Problem, text, "Attach it to the subnet, or correct securityGroupName.")
    }

    fn route_table(&self) -> Option<Finding> {
        let id = self.settings.config.route_table.as_ref()?;
        let Some(table) = self.get::<RouteTable>(&Scope::RouteTable(id.clone()), id)? else {
            return missing(Level::Warning, id, "routeTableName and routeTableResourceGroup");
        };
        if table.properties.routes.is_empty() || self.subnet_has("routeTable", id)? {
            return None;
        }
        let text =
            format!("{} is not on the Nodes' subnet, so its routes do nothing there", id.short());
        finding(Level::Warning, text, "Attach it to the subnet, or correct routeTableName.")
    }

    /// `None` if there is no subnet to ask.
    fn subnet_has(&self, field: &str, id: &ResourceId) -> Option<bool> {
        let subnet = self.settings.config.subnet()?;
        let subnet = self.get::<Subnet>(&Scope::Subnet(subnet.clone()), &subnet)??;
        Some(links(&subnet.properties.rest, field, id))
    }
}

fn links(rest: &azure::model::Rest, field: &str, id: &ResourceId) -> bool {
    crate::explain::linked(rest, field).as_ref() == Some(id)
}
