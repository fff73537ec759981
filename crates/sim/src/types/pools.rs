//! Backend pools, from the load balancer's side.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde_json::Value;

use super::load_balancer::{self, POOLS, RULES};
use super::load_balancer_rules::{FRONTEND, pools_of};
use super::{
    Write, checks, children, membership, nic_members, private_link_service, virtual_network,
};
use crate::Limits;
use crate::exchange::{Outcome, refuse};
use crate::id::Id;
use crate::index::Role;
use crate::json::Json;
use crate::store::{DELETING, FAILED, Store};

pub const ADDRESSES: &str = "loadBalancerBackendAddresses";
pub const NIC_BASED_ONLY: &str = "ModificationOfNICIpConfigBackendPoolNotSupported";
pub const CONFIGURATIONS: &str = "backendIPConfigurations";
pub const ADMIN_STATE: &str = "adminState";
pub const NIC: &str = "networkInterfaceIPConfiguration";
pub const POOL_TYPE: &str = "Microsoft.Network/loadBalancers/backendAddressPools";
pub const MACHINES: [Role; 2] = [Role::NicMember, Role::InstanceMember];

/// The members that are given by address.
pub fn ip_members(pool: &Value) -> impl Iterator<Item = &Value> {
    pool.prop(ADDRESSES).items().iter().filter(|member| member.prop(NIC).is_null())
}

pub fn is_by_address(pool: &Value) -> bool {
    ip_members(pool).next().is_some()
}

/// Whether any pool of a load balancer has members by address.
pub fn has_addresses(balancer: &Value) -> bool {
    balancer.prop(POOLS).items().iter().any(is_by_address)
}

/// Instances that a migration left naming the pool are not counted beside their addresses.
pub fn size(store: &Store, id: &Id, pool: &Value) -> usize {
    match ip_members(pool).count() {
        0 => MACHINES.iter().map(|role| store.index.referrers(id, *role).len()).sum(),
        addresses => addresses,
    }
}

pub fn accept(write: &Write, body: &mut Value) -> Outcome {
    let basic = load_balancer::is_basic(body);
    for pool in body.items_at(&["properties", POOLS]) {
        let id = Id::new(pool["id"].text());
        pool.props().shrink(&["virtualNetwork"]);
        let old = write.old_body().prop(POOLS).named(id.name());
        check_addresses(write, &id, pool, old, basic)?;
        for member in pool.items_at(&["properties", ADDRESSES]) {
            if !member.prop(ADMIN_STATE).is_null() {
                checks::word(member, ADMIN_STATE, &["Up", "Down", "None"])?;
            }
        }
        nic_members::accept(write, &id, pool, old)?;
        for nic in write
            .store
            .index
            .referrers(&id, Role::NicMember)
            .values()
            .filter_map(|nic| write.store.get(nic))
        {
            if nic.state == FAILED || nic.state == DELETING {
                super::check_ready(&id, nic)?;
            }
        }
    }
    if has_addresses(body) {
        private_link_service::check_none_on(write.store, body)?;
    }
    check_load(write.store, &write.settings.limits, body, &BTreeMap::new())?;
    membership::check_members_of(write, body)
}

fn check_addresses(
    write: &Write,
    id: &Id,
    pool: &Value,
    old: Option<&Value>,
    basic: bool,
) -> Outcome {
    let index = &write.store.index;
    let by_address = is_by_address(pool);
    // A migrated pool takes addresses although instances may still name it.
    let changes_kind = by_address && !old.is_some_and(is_by_address);
    if changes_kind && index.first_referrer(id, &MACHINES).is_some() {
        refuse!(
            NIC_BASED_ONLY,
            "Pool {id} is NIC-based: its members change only through their NICs."
        );
    }
    if by_address && basic {
        refuse!(
            "IpBasedPoolsRequireStandardSku",
            "Pool {id} has members by address, which needs the Standard SKU."
        );
    }
    let pool_network = pool.prop("virtualNetwork").id();
    if let Some(network) = &pool_network {
        write.resolve(id, network, virtual_network::TYPE)?;
    }
    let (mut names, mut addresses) = (BTreeSet::new(), BTreeSet::new());
    for member in ip_members(pool) {
        let (name, text) = (member["name"].text(), member.prop("ipAddress").text());
        let Ok(address) = text.parse::<IpAddr>() else {
            refuse!(
                "InvalidIPAddressFormat",
                "Member '{name}' of pool {id} has the invalid address '{text}'."
            );
        };
        if !addresses.insert(address)
            || !(name.is_empty() || names.insert(name.to_ascii_lowercase()))
        {
            refuse!(
                "DuplicateBackendAddress",
                "Pool {id} has the name or address of member '{name}' twice."
            );
        }
        match member.prop("virtualNetwork").id() {
            Some(network) => drop(write.resolve(id, &network, virtual_network::TYPE)?),
            None if pool_network.is_some() || !member.prop("subnet").is_null() => {}
            None => refuse!(
                "BackendAddressNeedsVirtualNetwork",
                "Neither pool {id} nor its member '{name}' names a virtual network."
            ),
        }
    }
    Ok(())
}

/// Checks the limits on pool sizes and on members times rules, with `joining` more members in some pools.
pub fn check_load(
    store: &Store,
    limits: &Limits,
    body: &Value,
    joining: &BTreeMap<Id, usize>,
) -> Outcome {
    const CODE: &str = "LoadBalancerBackendIPConfigurationCountLimitReached";
    let largest =
        if load_balancer::is_basic(body) { limits.basic_pool_members } else { limits.pool_members };
    let mut sizes = BTreeMap::new();
    for (id, pool) in children(body, POOLS) {
        let size = size(store, &id, pool) + joining.get(&id).unwrap_or(&0);
        checks::count(&id, "members", size, largest, "BackendAddressPoolMemberCountLimitReached")?;
        sizes.insert(id, size);
    }
    let rules = body.prop(RULES).items();
    let at_most = rules.len() * sizes.values().sum::<usize>();
    if at_most <= limits.backends_per_frontend.min(limits.backends_per_load_balancer) {
        return Ok(());
    }
    let mut per_frontend = BTreeMap::<_, usize>::new();
    for rule in rules {
        let members: usize = pools_of(rule).iter().filter_map(|pool| sizes.get(pool)).sum();
        *per_frontend.entry(Id::new(rule.prop(FRONTEND)["id"].text())).or_default() += members;
    }
    for (frontend, count) in &per_frontend {
        checks::count(
            frontend,
            "pool members times rules",
            *count,
            limits.backends_per_frontend,
            CODE,
        )?;
    }
    let (id, total) = (Id::new(body["id"].text()), per_frontend.values().sum());
    checks::count(&id, "pool members times rules", total, limits.backends_per_load_balancer, CODE)
}
