//! The ways in which Azure runs out of machines: quota, sizes that are not offered, and full hosts.

use serde_json::{Value, json};

use super::machine::VIEW;
use super::{Write, scale_set, scaling, virtual_machine};
use crate::Settings;
use crate::exchange::{Outcome, Refusal};
use crate::id::Id;
use crate::index::Role;
use crate::json::Json;
use crate::store::{CREATING, Store};

/// `place` is anything in the subscription.
pub fn check_quota(store: &Store, settings: &Settings, place: &Id, added: usize) -> Outcome {
    let used = store.index.referrers(&place.subscription(), Role::Machine).len();
    let limit = settings.limits.machines;
    if used + added > limit {
        let message = format!(
            "The quota would be exceeded. Current Limit: {limit}, Current Usage: {used}, Additional Required: {added}."
        );
        return Err(Refusal::new(409, "OperationNotAllowed", message));
    }
    Ok(())
}

pub fn check_size(settings: &Settings, size: &str) -> Outcome {
    if settings.restricted_sizes.iter().any(|it| it.eq_ignore_ascii_case(size)) {
        let message = format!("The size {size} is not available in this location.");
        return Err(Refusal::new(409, "SkuNotAvailable", message));
    }
    Ok(())
}

/// Refuses a write that adds machines of a restricted size. For one that is sold out, returns how it will fail.
pub fn shortage(write: &Write, body: &Value) -> Outcome<Option<Refusal>> {
    let capacity = |set: &Value| set["sku"]["capacity"].as_u64().unwrap_or(0);
    let size = match super::of(write.id).name() {
        virtual_machine::TYPE if write.old.is_none() => &body.prop("hardwareProfile")["vmSize"],
        scale_set::TYPE if capacity(body) > capacity(write.old_body()) => &body["sku"]["name"],
        _ => return Ok(None),
    };
    check_size(write.settings, size.text())?;
    let message = format!("The region has too little capacity for size {}.", size.text());
    let is_sold_out = write.settings.sold_out_sizes.iter().any(|it| size.is(it));
    Ok(is_sold_out.then(|| Refusal::new(409, "AllocationFailed", message)))
}

/// Puts a failed operation's error into the instance views of the machines that it was making.
pub fn show_failure(store: &mut Store, id: &Id, error: &Value) {
    let machines = scaling::members(store, id).into_iter().chain(store.get(id));
    let new = machines.filter(|it| it.state == CREATING && !it.body.prop(VIEW).is_null());
    for (id, mut body) in new.map(|it| (it.id.clone(), it.body.clone())).collect::<Vec<_>>() {
        let code = error["code"].text();
        let mut statuses = vec![json!({
            "code": format!("ProvisioningState/failed/{code}"),
            "level": "Error",
            "message": error["message"],
        })];
        // A machine that found no host has no power state.
        if !code.contains("Allocation") {
            statuses.extend_from_slice(body.prop(VIEW)["statuses"].items());
        }
        body.props().slot(VIEW).set("statuses", statuses);
        store.amend(&id, body);
    }
}
