//! Management locks on resource groups. They are seeded, and stand before the resource provider.

use http::Method;

use crate::exchange::{Outcome, Refusal, Request};
use crate::json::Json;
use crate::store::Store;

/// Refuses a request that a lock on its group forbids.
pub fn enforce(store: &Store, request: &Request) -> Outcome {
    if request.is_read() {
        return Ok(());
    }
    let group = request.path.group();
    let locks = group.child("providers", "Microsoft.Authorization/locks");
    let mut levels = store.list(&locks).filter_map(|id| Some(store.get(id)?.body.prop("level")));
    let is_deletion = request.method == Method::DELETE;
    if !levels.any(|level| level.is("ReadOnly") || (is_deletion && level.is("CanNotDelete"))) {
        return Ok(());
    }
    let message = format!("The scope '{}' cannot be changed: '{group}' is locked.", request.path);
    Err(Refusal::new(409, "ScopeLocked", message))
}
