//! The second list of a pool's NIC members. It follows from the NICs, so only admin states are stored.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::{Value, json};

use super::Write;
use super::load_balancer::{self, POOLS};
use super::pools::{
    ADDRESSES, ADMIN_STATE, CONFIGURATIONS, MACHINES, NIC, NIC_BASED_ONLY, POOL_TYPE, is_by_address,
};
use crate::exchange::{Outcome, refuse};
use crate::id::Id;
use crate::index::Link;
use crate::json::Json;
use crate::store::Store;

/// Adds the list to a shown load balancer or pool. Other resources stay as they are.
pub fn show(id: &Id, body: &mut Value) {
    let type_name = id.type_name();
    if type_name.eq_ignore_ascii_case(load_balancer::TYPE) {
        body.items_at(&["properties", POOLS]).iter_mut().for_each(show_in);
    } else if type_name.eq_ignore_ascii_case(POOL_TYPE) {
        show_in(body);
    }
}

fn show_in(pool: &mut Value) {
    let nics = pool.prop(CONFIGURATIONS).items();
    if nics.is_empty() || is_by_address(pool) {
        return;
    }
    let states: BTreeMap<_, _> = listed(pool).collect();
    let member = |nic: &Value| {
        let name = member_name(nic["id"].text());
        let mut member = json!({
            "name": name,
            "id": format!("{}/{ADDRESSES}/{name}", pool["id"].text()),
            "etag": pool["etag"],
            "type": format!("{POOL_TYPE}/{ADDRESSES}"),
            "properties": {"provisioningState": pool.prop("provisioningState"), NIC: nic},
        });
        if let Some(stored) = nic.id().and_then(|nic| states.get(&nic)) {
            member.props().copy_from(&stored["properties"], &[ADMIN_STATE]);
        }
        member
    };
    let members: Value = nics.iter().map(member).collect();
    pool.props().set(ADDRESSES, members);
}

/// The entries that name an IP configuration, with its ID.
fn listed(pool: &Value) -> impl Iterator<Item = (Id, &Value)> {
    pool.prop(ADDRESSES).items().iter().filter_map(|member| Some((member.prop(NIC).id()?, member)))
}

/// A GUID that follows from the IP configuration's ID, so that every read gives the same.
fn member_name(configuration: &str) -> String {
    let mut hasher = DefaultHasher::new();
    configuration.hash(&mut hasher);
    crate::store::as_guid(fastrand::Rng::with_seed(hasher.finish()).u128(..))
}

fn is_member(store: &Store, pool: &Id, nic: &Id) -> bool {
    MACHINES.iter().any(|role| store.index.referrers(pool, *role).contains_key(nic))
}

/// Refuses a list that would change the members, and keeps only the entries that have an admin state.
pub fn accept(write: &Write, id: &Id, pool: &mut Value, old: Option<&Value>) -> Outcome {
    let sent = listed(pool).count();
    if sent == 0 {
        return Ok(());
    }
    let members: usize =
        MACHINES.iter().map(|role| write.store.index.referrers(id, *role).len()).sum();
    // The stored list, which has only some members, comes along with a write to another pool.
    let is_partial = sent < members && !(write.through_child && old == Some(pool));
    if listed(pool).any(|(nic, _)| !is_member(write.store, id, &nic))
        || (is_partial && write.settings.refuses_partial_nic_lists)
    {
        refuse!(
            NIC_BASED_ONLY,
            "Pool {id} is NIC-based: its members change only through their NICs."
        );
    }
    let stored = |member: &Value| match (member.prop(NIC), member.prop(ADMIN_STATE)) {
        (Value::Null, _) => Some(member.clone()),
        (_, state) if state.is_null() || state.is("None") => None,
        (nic, state) => Some(json!({"properties": {NIC: nic, ADMIN_STATE: state}})),
    };
    let kept: Vec<_> = pool.prop(ADDRESSES).items().iter().filter_map(stored).collect();
    if kept.is_empty() && old.is_none_or(|old| old.prop(ADDRESSES).is_null()) {
        pool.props().unset(ADDRESSES);
    } else {
        pool.props().set(ADDRESSES, kept);
    }
    Ok(())
}

/// A member's admin state leaves the pool with it.
pub fn forget_leaver(store: &mut Store, Link { source, target, .. }: &Link) {
    let Some((balancer, pool)) = store.find(target) else { return };
    if listed(pool).all(|(nic, _)| nic != *source) || is_member(store, target, source) {
        return;
    }
    let (id, mut body, mut pool) = (balancer.id.clone(), balancer.body.clone(), pool.clone());
    if let Value::Array(members) = pool.props().slot(ADDRESSES) {
        members.retain(|member| member.prop(NIC).id().as_ref() != Some(source));
    }
    super::replace_child(&mut body, POOLS, target.name(), Some(pool));
    store.amend(&id, body);
}
