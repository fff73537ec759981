//! Role assignments: the action behind each request, and the actions that a body's links need.

use std::collections::{BTreeMap, BTreeSet};

use http::Method;
use serde_json::{Value, json};

use crate::azure::Azure;
use crate::exchange::{Outcome, Refusal, Reply, Request};
use crate::id::Id;
use crate::json::Json;
use crate::{Sim, groups, types};

const LIST: &str = "/providers/microsoft.authorization/permissions";

/// A field that links to another resource, the end of the types in which it is no mere
/// back-reference, and the action that the writer needs on that resource.
#[rustfmt::skip]
const LINKS: [(&str, &str, &str); 21] = [
    ("publicIPAddress", "", "Network/publicIPAddresses/join/action"),
    ("publicIPPrefix", "", "Network/publicIPPrefixes/join/action"),
    ("subnet", "", "Network/virtualNetworks/subnets/join/action"),
    ("virtualNetwork", "", "Network/virtualNetworks/joinLoadBalancer/action"),
    ("networkSecurityGroup", "", "Network/networkSecurityGroups/join/action"),
    ("routeTable", "", "Network/routeTables/join/action"),
    ("natGateway", "/subnets", "Network/natGateways/join/action"),
    ("loadBalancerBackendAddressPools", "", "Network/loadBalancers/backendAddressPools/join/action"),
    ("loadBalancerInboundNatRules", "", "Network/loadBalancers/inboundNatRules/join/action"),
    ("loadBalancerInboundNatPools", "", "Network/loadBalancers/inboundNatPools/join/action"),
    ("loadBalancerFrontendIpConfigurations", "", "Network/loadBalancers/frontendIPConfigurations/join/action"),
    ("healthProbe", "", "Network/loadBalancers/probes/join/action"),
    ("applicationGatewayBackendAddressPools", "", "Network/applicationGateways/backendAddressPools/join/action"),
    ("applicationSecurityGroups", "", "Network/applicationSecurityGroups/joinIpConfiguration/action"),
    ("sourceApplicationSecurityGroups", "", "Network/applicationSecurityGroups/joinNetworkSecurityRule/action"),
    ("destinationApplicationSecurityGroups", "", "Network/applicationSecurityGroups/joinNetworkSecurityRule/action"),
    ("networkInterfaces", "compute/virtualmachines", "Network/networkInterfaces/join/action"),
    ("managedDisk", "", "Compute/disks/write"),
    ("sourceResourceId", "", "Compute/disks/beginGetAccess/action"),
    ("diskEncryptionSetId", "", "Compute/diskEncryptionSets/read"),
    ("diskEncryptionSet", "", "Compute/diskEncryptionSets/read"),
];

/// The actions that a principal's requests have needed, in lower case.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub allowed: BTreeSet<String>,
    pub refused: BTreeSet<String>,
}

struct Assignment {
    scope: Id,
    actions: Value,
    not_actions: Value,
}

#[derive(Default)]
struct Principal {
    assignments: Vec<Assignment>,
    usage: Usage,
}

/// A principal that was never assigned a role may do anything.
#[derive(Default)]
pub struct Permissions {
    principals: BTreeMap<String, Principal>,
    /// Who started each deployment, whose resources are written with their rights.
    deployers: BTreeMap<Id, String>,
}

impl Sim {
    /// Gives a client ID a role, as `az role definition create` takes it, on a subscription, group or resource.
    /// From then on that client may do only what its roles allow.
    pub fn assign_role(&self, principal: &str, scope: &str, role: &Value) {
        let (actions, not_actions) = (role["Actions"].clone(), role["NotActions"].clone());
        let principals = &mut self.lock().permissions.principals;
        let assignment = Assignment { scope: Id::new(scope), actions, not_actions };
        principals.entry(principal.into()).or_default().assignments.push(assignment);
    }

    pub fn role_usage(&self, principal: &str) -> Usage {
        let principals = &self.lock().permissions.principals;
        principals.get(principal).map(|it| it.usage.clone()).unwrap_or_default()
    }
}

impl Azure {
    /// Refuses what the principal may not do, and answers a request for its permissions.
    pub fn authorize(&mut self, request: &Request, principal: &str) -> Outcome<Option<Reply>> {
        let permissions = &mut self.permissions;
        if let Some(scope) = request.path.key().strip_suffix(LIST).filter(|_| request.is_read()) {
            let scope = Id::new(scope);
            let Some(known) = permissions.principals.get_mut(principal) else {
                groups::find(&self.store, &scope)?;
                return Ok(Some(listing(vec![permission(&json!(["*"]), &Value::Null)])));
            };
            known.demand(principal, "Microsoft.Authorization/permissions/read", &scope)?;
            groups::find(&self.store, &scope)?;
            let held = known.assignments.iter().filter(|it| it.covers(&scope));
            let held = held.map(|it| permission(&it.actions, &it.not_actions));
            return Ok(Some(listing(held.collect())));
        }
        permissions.check(request, principal)?;
        if request.method == Method::PUT && types::deployment::is(&request.path) {
            permissions.deployers.insert(request.path.clone(), principal.into());
        }
        Ok(None)
    }
}

impl Permissions {
    pub fn check_deployed(&mut self, deployment: &Id, request: &Request) -> Outcome {
        let principal = self.deployers.get(deployment).cloned().unwrap_or_default();
        self.check(request, &principal)
    }

    fn check(&mut self, request: &Request, name: &str) -> Outcome {
        let Some(principal) = self.principals.get_mut(name) else { return Ok(()) };
        let (action, scope) = (action_of(request), &request.path);
        principal.demand(name, &action, scope)?;
        if !matches!(request.method, Method::PUT | Method::PATCH) || types::deployment::is(scope) {
            return Ok(());
        }
        let mut links = BTreeSet::new();
        let written = scope.type_name().to_ascii_lowercase();
        collect_links(&request.json().unwrap_or_default(), &written, &mut links);
        for (needed, linked) in links {
            let needed = format!("Microsoft.{needed}");
            if !principal.may(&needed, &linked) {
                let message = format!(
                    "The client '{name}' may perform '{action}' on '{scope}', but not the action \
                     '{needed}' on the linked scope '{linked}'."
                );
                return Err(Refusal::new(403, "LinkedAuthorizationFailed", message));
            }
        }
        Ok(())
    }
}

impl Principal {
    fn may(&mut self, action: &str, scope: &Id) -> bool {
        let action = action.to_ascii_lowercase();
        let names = |patterns: &Value| {
            patterns.items().iter().any(|it| matches(&it.text().to_ascii_lowercase(), &action))
        };
        let mut held = self.assignments.iter().filter(|it| it.covers(scope));
        let is_allowed = held.any(|it| names(&it.actions) && !names(&it.not_actions));
        let Usage { allowed, refused } = &mut self.usage;
        if is_allowed { allowed } else { refused }.insert(action);
        is_allowed
    }

    fn demand(&mut self, name: &str, action: &str, scope: &Id) -> Outcome {
        if self.may(action, scope) {
            return Ok(());
        }
        let message =
            format!("The client '{name}' may not perform the action '{action}' on '{scope}'.");
        Err(Refusal::new(403, "AuthorizationFailed", message))
    }
}

impl Assignment {
    /// Operations, zones and sizes lie in no group, and a role on any group reaches them.
    fn covers(&self, scope: &Id) -> bool {
        let is_groupless = !scope.key().contains("/resourcegroups/");
        *scope == self.scope
            || scope.is_under(&self.scope)
            || (is_groupless
                && self.scope == self.scope.group()
                && scope.is_under(&self.scope.subscription()))
    }
}

fn permission(actions: &Value, not_actions: &Value) -> Value {
    json!({"actions": actions.items(), "notActions": not_actions.items(), "dataActions": [], "notDataActions": []})
}

fn listing(permissions: Vec<Value>) -> Reply {
    Reply::ok(json!({"value": permissions}))
}

fn action_of(request: &Request) -> String {
    let verb = match request.method {
        Method::GET => "read",
        Method::DELETE => "delete",
        Method::POST => "action",
        _ => "write",
    };
    match request.route()[..] {
        ["subscriptions", _, collection] | ["subscriptions", _, collection, _] => {
            format!("Microsoft.Resources/subscriptions/{collection}/{verb}")
        }
        _ => format!("{}/{verb}", request.path.type_name()),
    }
}

fn collect_links(value: &Value, written: &str, links: &mut BTreeSet<(&'static str, Id)>) {
    value.items().iter().for_each(|item| collect_links(item, written, links));
    for (key, field) in value.as_object().into_iter().flatten().filter(|(key, _)| *key != "tags") {
        let link = LINKS.iter().find(|(name, within, _)| name == key && written.ends_with(within));
        if let Some((_, _, action)) = link {
            let ids = field.ids().into_iter().chain(field.as_str().map(Id::new));
            links.extend(ids.map(|id| (*action, id)));
        }
        collect_links(field, written, links);
    }
}

/// A `*` stands for any text, slashes included.
fn matches(pattern: &str, action: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == action };
    let Some(tail) = action.strip_prefix(start) else { return false };
    (0..=tail.len()).any(|at| tail.get(at..).is_some_and(|end| matches(rest, end)))
}
