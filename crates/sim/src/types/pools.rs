//! Backend pools, from the load balancer's side.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde_json::{Value, json};

use super::load_balancer::{self, POOLS, RULES};
use super::load_balancer_rules::{FRONTEND, pools_of};
use super::{Write, checks, children, membership, virtual_network};
use crate::Limits;
use crate::exchange::{Outcome, refuse};
use crate::id::Id;
use crate::index::Role;
use crate::json::{Json, reference};
use crate::store::{FAILED, Store};

pub const ADDRESSES: &str = "loadBalancerBackendAddresses";
pub const NIC_BASED_ONLY: &str = "ModificationOfNICIpConfigBackendPoolNotSupported";
const MACHINES: [Role; 2] = [Role::NicMember, Role::InstanceMember];

/// The members that are given by address.
pub fn ip_members(pool: &Value) -> impl Iterator<Item = &Value> {
    pool.prop(ADDRESSES)
        .items()
        .iter()
        .filter(|member| member.prop("networkInterfaceIPConfiguration").is_null())
}

pub fn size(store: &Store, id: &Id, pool: &Value) -> usize {
    ip_members(pool).count()
        + MACHINES.iter().map(|role| store.index.referrers(id, *role).len()).sum::<usize>()
}

pub fn accept(write: &Write, body: &mut Value) -> Outcome {
    let basic = load_balancer::is_basic(body);
    for pool in body.items_at(&["properties", POOLS]) {
        let id = Id::new(pool["id"].text());
        pool.props().shrink(&["virtualNetwork"]);
        check_addresses(write, &id, pool, basic)?;
        for nic in write
            .store
            .index
            .referrers(&id, Role::NicMember)
            .values()
            .filter_map(|nic| write.store.get(nic))
        {
            if nic.state == FAILED {
                super::check_ready(&id, nic)?;
            }
        }
    }
    check_load(write.store, &write.settings.limits, body, &BTreeMap::new())?;
    membership::check_members_of(write, body)
}

fn check_addresses(write: &Write, id: &Id, pool: &Value, basic: bool) -> Outcome {
    let index = &write.store.index;
    let mut named = pool
        .prop(ADDRESSES)
        .items()
        .iter()
        .filter_map(|member| member.prop("networkInterfaceIPConfiguration").id());
    let adds_nic =
        named.any(|nic| MACHINES.iter().all(|role| !index.referrers(id, *role).contains_key(&nic)));
    let by_address = ip_members(pool).next().is_some();
    if adds_nic || (by_address && index.first_referrer(id, &MACHINES).is_some()) {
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

/// Turns NIC-based pools into IP-based ones with the same members.
pub fn migrate(store: &mut Store, id: &Id, request: &Value) -> Outcome<Value> {
    let Some(entry) = store.get(id).filter(|entry| !load_balancer::is_basic(&entry.body)) else {
        refuse!("IpBasedPoolsRequireStandardSku", "Load balancer {id} is not of the Standard SKU.");
    };
    let pools: Vec<_> = match request["pools"].items() {
        [] => entry.body.prop(POOLS).ids(),
        names => names.iter().map(|name| id.child(POOLS, name.text())).collect(),
    };
    if let Some(missing) = pools.iter().find(|pool| store.find(pool).is_none()) {
        return Err(checks::dangling(id, missing));
    }
    for pool in &pools {
        let members = MACHINES.iter().flat_map(|role| store.index.referrers(pool, *role));
        let members: Vec<_> = members.filter_map(|(member, _)| as_address(store, member)).collect();
        membership::evict(store, pool, &membership::ROLES);
        if members.is_empty() {
            continue;
        }
        store.update(id, |body| {
            if let Some(stored) = body
                .items_at(&["properties", POOLS])
                .iter_mut()
                .find(|stored| stored["name"].is(pool.name()))
            {
                stored.props().set(ADDRESSES, members);
            }
        });
    }
    Ok(json!({"migratedPools": pools.iter().map(Id::name).collect::<Vec<_>>()}))
}

fn as_address(store: &Store, member: &Id) -> Option<Value> {
    let (_, configuration) = store.find(member)?;
    let network = configuration.prop("subnet").id()?.parent();
    let properties = json!({"ipAddress": configuration.prop("privateIPAddress"), "virtualNetwork": reference(&network)});
    Some(json!({"name": store.guid(), "properties": properties}))
}
