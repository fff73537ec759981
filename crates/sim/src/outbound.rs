//! Whether a machine can reach the Internet over IPv4. No traffic flows here, so a test has to ask.

use serde_json::Value;

use crate::Settings;
use crate::id::Id;
use crate::json::Json;
use crate::store::Store;
use crate::types::interface::CONFIGURATIONS;
use crate::types::load_balancer::{self, OUTBOUND_RULES, RULES};
use crate::types::load_balancer_rules::pools_of;
use crate::types::membership;

/// `None` if the machine or its first NIC does not exist.
pub fn has_access(store: &Store, settings: &Settings, machine: &Id) -> Option<bool> {
    let machine = store.get(machine)?;
    let nic = store.get(&machine.body.prop("networkProfile")["networkInterfaces"][0].id()?)?;
    let configuration = &nic.body.prop(CONFIGURATIONS)[0];
    let (_, subnet) = store.find(&configuration.prop("subnet").id()?)?;
    if !configuration.prop("publicIPAddress").is_null()
        || !subnet.prop("natGateway").is_null()
        || is_routed_to_appliance(store, subnet)
    {
        return Some(true);
    }
    // An instance names its pools itself, and a VM through its NIC.
    let links = machine.holds.links.iter().chain(&nic.holds.links);
    let pools = links.filter(|link| membership::ROLES.contains(&link.role));
    let mut has_default = *subnet.prop("defaultOutboundAccess") != false;
    for pool in pools.map(|link| &link.target) {
        let Some((balancer, _)) = store.find(pool) else { continue };
        let is_public = load_balancer::is_internal(&balancer.body) == Some(false);
        if is_public && translates(&balancer.body, pool) {
            return Some(true);
        }
        has_default &= load_balancer::is_basic(&balancer.body)
            || (is_public && settings.public_pools_keep_default_outbound);
    }
    Some(has_default)
}

fn translates(balancer: &Value, pool: &Id) -> bool {
    let rules = balancer.prop(RULES).items().iter();
    let rules = rules.filter(|rule| *rule.prop("disableOutboundSnat") != true);
    rules.chain(balancer.prop(OUTBOUND_RULES).items()).any(|rule| pools_of(rule).contains(pool))
}

fn is_routed_to_appliance(store: &Store, subnet: &Value) -> bool {
    let table = subnet.prop("routeTable").id().and_then(|table| store.get(&table));
    table.iter().flat_map(|table| table.body.prop("routes").items()).any(|route| {
        route.prop("addressPrefix").is("0.0.0.0/0")
            && route.prop("nextHopType").is("VirtualAppliance")
    })
}
