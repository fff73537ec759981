//! GET of resources and lists.

use serde_json::{Value, json};
use url::form_urlencoded::Serializer;

use crate::azure::Azure;
use crate::exchange::{Outcome, Refusal, Reply, Request};
use crate::id::Id;
use crate::json::Json;
use crate::store::Store;
use crate::types::{self, Style, nic_members};
use crate::{groups, render};

const CURSOR: &str = "$skiptoken";

/// The 404 for a resource that does not exist, which depends on how much of its path does.
pub fn not_found(store: &Store, id: &Id) -> Refusal {
    let top = id.top();
    if store.get(&top).is_some() {
        return Refusal::network(404, "NotFound", format!("Resource {id} not found."));
    }
    if types::deployment::is(&top) {
        let message = format!("Deployment '{}' could not be found.", top.name());
        return Refusal::new(404, "DeploymentNotFound", message);
    }
    if top != *id && types::of(&top).style() == Style::Compute {
        let message = format!("The parent resource '{}' of {id} could not be found.", top.name());
        return Refusal::new(404, "ParentResourceNotFound", message);
    }
    let (kind, name, group) = (top.type_name(), top.name(), id.group());
    let message = format!(
        "The Resource '{kind}/{name}' under resource group '{}' was not found.",
        group.name()
    );
    Refusal::new(404, "ResourceNotFound", message)
}

impl Azure {
    /// A resource or child as a client is sent it.
    pub fn shown(&self, id: &Id) -> Option<Value> {
        let mut body = render::get(&self.store, id)?;
        if self.settings.lists_nics_twice {
            nic_members::show(id, &mut body);
        }
        Some(body)
    }

    pub fn read(&self, request: &Request) -> Outcome<Reply> {
        let id = &request.path;
        let mut body = self.shown(id).ok_or_else(|| not_found(&self.store, id))?;
        types::of(id).narrow(request, &mut body);
        let etag = body["etag"].as_str().map(String::from);
        Ok(Reply::ok(body).header("etag", etag))
    }

    /// A collection in a group, or a view of a resource such as `instanceView`.
    pub fn list(&self, request: &Request) -> Outcome<Reply> {
        let (store, path) = (&self.store, &request.path);
        let owner = path.collection();
        if !owner.is_resource() {
            return self.page(request, store.list(path).cloned().collect());
        }
        let kind = types::of(&owner);
        let is_view = kind.views().iter().find(|view| view.eq_ignore_ascii_case(path.name()));
        let (entry, body) = store
            .find(&owner)
            .ok_or_else(|| not_found(store, if is_view.is_some() { &owner } else { path }))?;
        if let Some(view) = is_view {
            return kind.view(store, entry, view, request).map(Reply::ok);
        }
        let ids = match kind.child_collection(path.name()) {
            Some(collection) => body.prop(collection).ids(),
            None => kind
                .gather(store, &owner, path.name())
                .unwrap_or_else(|| store.list(path).cloned().collect()),
        };
        self.page(request, ids)
    }

    pub fn list_subscription(&self, request: &Request) -> Outcome<Reply> {
        let (subscription, type_name) = (request.path.subscription(), request.path.type_name());
        let groups = groups::of_subscription(&self.store, &subscription);
        self.page(
            request,
            groups
                .flat_map(|group| self.store.list(&group.child("providers", &type_name)))
                .cloned()
                .collect(),
        )
    }

    pub fn list_groups(&self, request: &Request) -> Reply {
        let subscription = request.path.subscription();
        let ids = groups::of_subscription(&self.store, &subscription).cloned().collect();
        self.paginate(request, ids, |id| self.store.groups.get(id).cloned())
    }

    fn page(&self, request: &Request, ids: Vec<Id>) -> Outcome<Reply> {
        let kind = types::of(&request.path);
        let shouts = request.route().get(2) == Some(&"providers")
            && kind.name().starts_with("Microsoft.Compute");
        Ok(self.paginate(request, kind.select(&self.store, request, ids)?, |id| {
            let mut body = self.shown(id)?;
            kind.narrow(request, &mut body);
            if shouts {
                // Compute upper-cases the group in subscription-wide lists.
                let group = id.group();
                let upper = group.collection().join(&group.name().to_ascii_uppercase());
                body.set("id", id.as_str().replacen(group.as_str(), upper.as_str(), 1));
            }
            Some(body)
        }))
    }

    /// The cursor is the last ID shown, so that changes between pages neither skip nor repeat an item.
    fn paginate(
        &self,
        request: &Request,
        mut ids: Vec<Id>,
        show: impl Fn(&Id) -> Option<Value>,
    ) -> Reply {
        if let Some(cursor) = request.query.get(CURSOR) {
            ids.retain(|id| id.key() > cursor);
        }
        ids.sort();
        let (page, rest) = ids.split_at(self.settings.page_size.max(1).min(ids.len()));
        let mut body = json!({});
        body.set("value", page.iter().filter_map(show).collect::<Value>());
        if let Some(last) = page.last().filter(|_| !rest.is_empty()) {
            let kept = request.query.0.iter().filter(|(key, _)| !key.eq_ignore_ascii_case(CURSOR));
            let query = Serializer::new(String::new())
                .extend_pairs(kept)
                .append_pair(CURSOR, last.key())
                .finish();
            body.set("nextLink", format!("{}{}?{query}", request.origin, request.uri.path()));
        }
        Reply::ok(body)
    }
}
