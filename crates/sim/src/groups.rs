//! Resource groups.

use http::Method;
use serde_json::{Value, json};

use crate::azure::Azure;
use crate::exchange::{Outcome, Refusal, Reply, Request};
use crate::id::Id;
use crate::json::Json;
use crate::operations::Work;
use crate::store::{SUCCEEDED, Store};
use crate::types::checks;

pub fn body(id: &Id, location: &str) -> Value {
    json!({
        "id": format!("/subscriptions/{}/resourceGroups/{}", id.subscription().name(), id.name()),
        "name": id.name(),
        "type": "Microsoft.Resources/resourceGroups",
        "location": location,
        "properties": {"provisioningState": SUCCEEDED},
    })
}

/// The group that `id` is or lies in.
pub fn find<'a>(store: &'a Store, id: &Id) -> Outcome<&'a Value> {
    let group = id.group();
    let missing = || format!("Resource group '{}' could not be found.", group.name());
    store.groups.get(&group).ok_or_else(|| Refusal::new(404, "ResourceGroupNotFound", missing()))
}

pub fn of_subscription<'a>(store: &'a Store, subscription: &'a Id) -> impl Iterator<Item = &'a Id> {
    store.groups.keys().filter(|group| group.is_under(subscription))
}

pub fn remove(store: &mut Store, id: &Id) {
    store.groups.remove(id);
    store.remove(id);
}

impl Azure {
    pub fn group(&mut self, request: &Request) -> Outcome<Reply> {
        let id = &request.path;
        match request.method {
            Method::GET => Ok(Reply::ok(find(&self.store, id)?.clone())),
            Method::PUT => {
                let sent = request.json()?;
                let allowed =
                    |character: char| character.is_alphanumeric() || "_-.()".contains(character);
                if id.name().chars().count() > 90
                    || !id.name().chars().all(allowed)
                    || id.name().ends_with('.')
                {
                    return Err(Refusal::new(
                        400,
                        "InvalidResourceGroup",
                        format!("'{}' is not a group name.", id.name()),
                    ));
                }
                checks::tags(&sent, &self.settings.limits)?;
                let mut group = body(id, &checks::location(id, &sent, self.store.groups.get(id))?);
                group.copy_from(&sent, &["tags"]);
                let existed = self.store.groups.insert(id.clone(), group.clone()).is_some();
                Ok(Reply::json(if existed { 200 } else { 201 }, group))
            }
            Method::DELETE => {
                find(&self.store, id)?;
                let pace = self.pace(request, "resourceGroups");
                let operation = self.start(id, Work::DeleteGroup, pace, "");
                let location = self.operations.result_url(request, &operation);
                Ok(Reply::empty(202)
                    .header("location", location)
                    .retry_after(self.settings.retry_after))
            }
            _ => Err(request.not_allowed()),
        }
    }
}
