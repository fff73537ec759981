//! Changes made from outside ARM: at once, with no checks and no defaults.

use serde_json::{Value, json};

use crate::id::Id;
use crate::json::Json;
use crate::store::{SUCCEEDED, Store};
use crate::{Error, Result, Settings, cluster, groups, render, types};

/// Seeds all of the resources, or none.
pub fn seed(store: &mut Store, resources: Vec<Value>) -> Result<()> {
    let ids = resources.iter().map(checked_id).collect::<Result<Vec<_>>>()?;
    for (id, body) in ids.iter().zip(resources) {
        let location = body["location"].as_str().unwrap_or(cluster::LOCATION);
        store.groups.entry(id.group()).or_insert_with(|| groups::body(&id.group(), location));
        let replaces = store.get(id).is_some();
        let etag = body["etag"].as_str().map(String::from);
        let (body, state) = stored_form(id, body);
        let entry = store.insert(id, body, &state);
        entry.seeded = true;
        entry.provisioned = true;
        match etag {
            _ if replaces => store.touch(id),
            Some(etag) => entry.etag = etag,
            None => {}
        }
    }
    Ok(())
}

fn checked_id(resource: &Value) -> Result<Id> {
    let failed = |id: &str, reason: &str| Error::Seed { id: id.into(), reason: reason.into() };
    let id = resource.id().ok_or_else(|| failed("a resource", "it has no id"))?;
    if !id.is_resource() {
        return Err(failed(id.as_str(), "it is not the ID of a resource in a resource group"));
    }
    if types::of(&id.parent()).child_collection(id.collection().name()).is_some() {
        return Err(failed(id.as_str(), "it belongs inside its parent's properties"));
    }
    Ok(id)
}

fn stored_form(id: &Id, mut body: Value) -> (Value, String) {
    let kind = types::of(id);
    let state = body.prop("provisioningState").as_str().unwrap_or(SUCCEEDED).to_owned();
    render::strip(kind, &mut body, true);
    body.set("id", id.as_str());
    body.fill(&json!({"name": id.name(), "type": id.type_name()}));
    for collection in kind.children() {
        for child in body.items_at(&["properties", collection]) {
            child.set("id", id.child(collection, child["name"].text()).as_str());
        }
    }
    (body, state)
}

pub fn edit(store: &mut Store, id: &Id, edit: impl FnOnce(&mut Value)) -> bool {
    let Some((entry, _)) = store.find(id) else { return false };
    let (owner, mut body) = (entry.id.clone(), render::resource(store, entry));
    match entry.kind.child_collection(id.collection().name()).filter(|_| owner != *id) {
        None => edit(&mut body),
        Some(collection) => {
            let children = body.items_at(&["properties", collection]);
            children.iter_mut().find(|child| child["name"].is(id.name())).map(edit);
        }
    }
    let (body, state) = stored_form(&owner, body);
    store.insert(&owner, body, &state);
    store.touch(&owner);
    true
}

pub fn remove(store: &mut Store, settings: &Settings, id: &Id) -> bool {
    if store.groups.contains_key(id) {
        groups::remove(store, id);
        return true;
    }
    let Some((entry, _)) = store.find(id) else { return false };
    match entry.kind.child_collection(id.collection().name()).filter(|_| entry.id != *id) {
        None => types::remove(store, settings, id),
        Some(collection) => store
            .update(&id.parent(), |body| types::replace_child(body, collection, id.name(), None)),
    }
    true
}
