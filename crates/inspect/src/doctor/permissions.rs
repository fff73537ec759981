//! Which actions are needed where, and whether Azure's lists of permissions hold them.

use std::collections::{BTreeMap, BTreeSet};

use azure::config::{PoolType, VmType};
use azure::{Config, ResourceGroup, ResourceId, Scope};
use serde::Deserialize;

use super::{Check, Finding, Level, Role};
use crate::words::{count, some_of};

/// One role's grant, as Microsoft.Authorization lists it.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Permission {
    actions: Option<Vec<String>>,
    not_actions: Option<Vec<String>>,
}

/// The caller's permissions. Those on a resource include those on its group.
#[derive(Default)]
pub struct Grants {
    pub on_groups: BTreeMap<ResourceGroup, arm::Result<Vec<Permission>>>,
    pub on_resources: BTreeMap<ResourceId, Vec<Permission>>,
}

/// What the cluster uses, beyond what its configuration says.
pub struct Uses<'a> {
    pub config: &'a Config,
    /// What the planner reads, which shows the groups that annotations name.
    pub scopes: &'a BTreeSet<Scope>,
    pub machines: &'a BTreeSet<ResourceId>,
}

pub struct Need {
    action: &'static str,
    pub group: ResourceGroup,
    /// The one resource that it concerns. A role on that alone will do.
    pub resource: Option<ResourceId>,
    /// What it is for, if the cluster may well do without.
    only_for: Option<&'static str>,
}

impl Permission {
    /// `notActions` only narrow their own role: another role may still grant the action.
    fn allows(&self, action: &str) -> bool {
        let names = |list: &Option<Vec<String>>| list.iter().flatten().any(|it| fits(it, action));
        names(&self.actions) && !names(&self.not_actions)
    }
}

/// Case plays no part, and `*` stands for any text.
fn fits(pattern: &str, action: &str) -> bool {
    let (pattern, action) = (pattern.to_ascii_lowercase(), action.to_ascii_lowercase());
    let mut pieces = pattern.split('*');
    let Some(rest) = pieces.next().and_then(|first| action.strip_prefix(first)) else {
        return false;
    };
    let Some(last) = pieces.next_back() else { return rest.is_empty() };
    let rest = pieces.try_fold(rest, |rest, piece| Some(rest.split_once(piece)?.1));
    rest.is_some_and(|rest| rest.ends_with(last))
}

impl Uses<'_> {
    pub fn needs(&self, roles: &[Role]) -> Vec<Need> {
        let actions: BTreeSet<_> = roles.iter().flat_map(|role| role.actions()).collect();
        let mut needs = Vec::new();
        for action in actions {
            let only_for = self.purpose(action, roles);
            let places = self.places(action).into_iter();
            needs.extend(places.map(|(group, resource)| Need {
                action,
                group,
                resource,
                only_for,
            }));
        }
        needs
    }

    fn places(&self, action: &str) -> BTreeSet<(ResourceGroup, Option<ResourceId>)> {
        let config = self.config;
        let one =
            |id: Option<ResourceId>| id.map(|id| (id.group(), Some(id))).into_iter().collect();
        let groups = |usual: &ResourceGroup, others: &mut dyn Iterator<Item = ResourceGroup>| {
            others.chain([usual.clone()]).map(|group| (group, None)).collect()
        };
        let read = |pick: fn(&Scope) -> Option<&ResourceGroup>| {
            self.scopes.iter().filter_map(pick).cloned()
        };
        match action.split('/').skip(1).collect::<Vec<_>>()[..] {
            ["loadBalancers", ..] => groups(&config.load_balancer_group, &mut std::iter::empty()),
            ["publicIPAddresses" | "publicIPPrefixes", ..] => {
                let mut named =
                    read(|it| if let Scope::PublicIps(group) = it { Some(group) } else { None });
                groups(&config.public_ip_group, &mut named)
            }
            ["privateLinkServices", ..] => {
                let mut named =
                    read(|it| if let Scope::PrivateLinks(group) = it { Some(group) } else { None });
                groups(&config.private_link_group, &mut named)
            }
            ["networkSecurityGroups", ..] => one(config.security_group.clone()),
            ["routeTables", ..] => one(config.route_table.clone()),
            ["virtualNetworks", "subnets", ..] => one(config.subnet().or(config.vnet.clone())),
            ["virtualNetworks", ..] => one(config.vnet.clone()),
            ["virtualMachines" | "virtualMachineScaleSets" | "networkInterfaces", ..] => {
                groups(&config.group, &mut self.machines.iter().map(ResourceId::group))
            }
            _ => groups(&config.group, &mut std::iter::empty()),
        }
    }

    fn purpose(&self, action: &str, roles: &[Role]) -> Option<&'static str> {
        let config = self.config;
        let has_instances = self.machines.iter().any(|id| id.parent().is_some());
        let has_plain_vms =
            self.machines.iter().any(|id| id.parent().is_none()) || config.vm_type != VmType::Vmss;
        let has_sets = has_instances || config.vm_type != VmType::Standard;
        let has_links = self.scopes.iter().any(|scope| matches!(scope, Scope::PrivateLinks(_)));
        let has_pools = config.scaling.deployment.is_some() && roles.contains(&Role::Autoscaler);
        let by_address = config.pool_type == PoolType::NodeIp;
        let unless = |is_used: bool, purpose| (!is_used).then_some(purpose);
        match action.split('/').skip(1).collect::<Vec<_>>()[..] {
            ["privateLinkServices", "read"] => unless(has_links, "private link services"),
            ["privateLinkServices", ..]
            | [_, "subnets", "write"]
            | [_, "frontendIPConfigurations", ..] => Some("private link services"),
            ["routeTables", "join", _] | ["natGateways", ..] => Some("private link services"),
            ["routeTables", ..] => Some("routes"),
            ["publicIPPrefixes", ..] => Some("public IP prefixes"),
            [_, "migrateToIpBased", _] => unless(config.migrate_to_ip_pools, "pools of addresses"),
            [_, "backendAddressPools", "write"] | [_, "joinLoadBalancer", _] => {
                unless(by_address, "pools of addresses")
            }
            ["applicationSecurityGroups" | "applicationGateways", ..]
            | ["loadBalancers", "inboundNatPools" | "inboundNatRules" | "probes", ..]
            | ["networkSecurityGroups", "join", _] => Some("resources that link to these"),
            ["virtualMachineScaleSets", ..] => unless(has_sets, "scale sets"),
            ["deployments" | "storageAccounts", ..] | ["subscriptions", "operationresults", _] => {
                unless(has_pools, "agent pools")
            }
            ["networkInterfaces" | "availabilitySets", ..]
            | ["virtualMachines", "write" | "delete"] => {
                unless(has_plain_vms, "VMs outside uniform scale sets")
            }
            ["virtualNetworks", "read"] => {
                unless(roles.contains(&Role::Reader), "doctor's check of traffic")
            }
            ["locks", _] => Some("doctor's check of locks"),
            ["locations", "usages", _] => Some("doctor's check of quotas"),
            ["diskEncryptionSets", ..] => Some("disk encryption sets"),
            _ => None,
        }
    }
}

impl Grants {
    /// For a read that `doctor` can do without. A refused one would count against the identity in Azure's logs.
    pub fn hold(&self, group: &ResourceGroup, action: &str) -> bool {
        self.on_groups.get(group).into_iter().flatten().flatten().any(|it| it.allows(action))
    }

    /// `None` if Azure did not say.
    fn allow(&self, need: &Need) -> Option<bool> {
        let on_group = self.on_groups.get(&need.group).and_then(|it| it.as_ref().ok());
        let on_resource = need.resource.as_ref().and_then(|id| self.on_resources.get(id));
        on_group.or(on_resource)?;
        Some(on_group.into_iter().chain(on_resource).flatten().any(|it| it.allows(need.action)))
    }
}

pub fn judge(needs: &[Need], grants: &Grants, roles: &[Role]) -> Vec<Finding> {
    let mut findings = Vec::new();
    let role =
        roles.iter().map(|role| format!("\"Lazuli {role}\"")).collect::<Vec<_>>().join(" and ");
    for (group, listed) in &grants.on_groups {
        let name = &group.name;
        let assign = format!(
            "Assign the role {role} on /subscriptions/{}/resourceGroups/{name}.",
            group.subscription
        );
        let here = || needs.iter().filter(|need| need.group == *group);
        if let Err(error) = listed
            && here().any(|need| grants.allow(need).is_none())
        {
            findings.push(unlisted(name, error, &assign));
        }
        let lacking: Vec<_> = here().filter(|need| grants.allow(need) == Some(false)).collect();
        let (needed, optional): (Vec<&Need>, _) =
            lacking.into_iter().partition(|it| it.only_for.is_none());
        if !needed.is_empty() {
            let text = format!(
                "in resource group {name} the identity lacks {}",
                count(needed.len(), "action")
            );
            findings.push(
                Check::Permissions
                    .finds(Level::Problem, text, &assign)
                    .about(needed.iter().map(|it| it.action)),
            );
        }
        if !optional.is_empty() {
            let text = format!(
                "in resource group {name} it lacks {} that only some clusters need",
                count(optional.len(), "action")
            );
            let items = optional
                .iter()
                .map(|it| format!("{} (for {})", it.action, it.only_for.unwrap_or_default()));
            findings.push(Check::Permissions.finds(Level::Warning, text, &assign).about(items));
        }
    }
    let listed = grants.on_groups.iter().filter(|(_, listed)| listed.is_ok());
    let groups = some_of(listed.map(|(group, _)| &group.name));
    if !groups.is_empty() && findings.iter().all(|it| it.check != Check::Permissions) {
        findings.push(
            Check::Permissions.ok(format!("all of the role {role}, in resource group {groups}")),
        );
    }
    findings
}

fn unlisted(group: &str, error: &arm::Error, assign: &str) -> Finding {
    let check = Check::Permissions;
    match error.kind() {
        _ if error.has_code("ResourceGroupNotFound") => Check::Resources.finds(
            Level::Problem,
            format!("resource group {group} does not exist"),
            "Create it, or correct the key or annotation that names it.",
        ),
        arm::ErrorKind::Denied => {
            let text = format!(
                "the identity may not list its permissions in resource group {group}: it has no role there, or none with Microsoft.Authorization/permissions/read"
            );
            check.finds(Level::Problem, text, assign)
        }
        _ => check.interrupted(format!("resource group {group}: {error}")),
    }
}

#[cfg(test)]
mod tests {
    use super::fits;

    #[test]
    fn a_star_stands_for_any_text_and_nothing_else_does() {
        let action = "Microsoft.Network/loadBalancers/backendAddressPools/join/action";
        for pattern in
            ["*", "microsoft.network/*", "*/action", "Microsoft.*/LOADBALANCERS/*/join/*", action]
        {
            assert!(fits(pattern, action), "{pattern}");
        }
        for pattern in [
            "",
            "*/read",
            "Microsoft.Network/loadBalancers",
            "Microsoft.Compute/*",
            "*/action*action",
        ] {
            assert!(!fits(pattern, action), "{pattern}");
        }
    }
}
