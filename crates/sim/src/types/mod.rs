//! The resource types. Each is one module with one [`ResourceType`], listed in [`ALL`].

pub mod addresses;
mod availability_set;
pub mod capacity;
pub mod checks;
pub mod deployment;
mod disk;
mod instance_network;
pub mod interface;
pub mod load_balancer;
pub mod load_balancer_rules;
mod machine;
mod machine_disks;
pub mod membership;
pub mod nic_members;
pub mod pools;
pub mod private_link_service;
mod public_ip;
mod public_ip_prefix;
mod route_table;
pub mod scale_set;
mod scale_set_instance;
pub mod scaling;
mod security_group;
pub mod storage_account;
pub mod virtual_machine;
mod virtual_network;

use std::time::Duration;

use serde_json::Value;

use crate::Settings;
use crate::exchange::{Outcome, Refusal, Reply, Request, refuse};
use crate::id::Id;
use crate::index::{Holds, Link, Role};
use crate::json::Json;
use crate::store::{DELETING, Entry, FAILED, SUCCEEDED, Store};
use crate::throttle::{Access, ComputePolicies};

pub const ALL: &[&dyn ResourceType] = &[
    &scale_set_instance::ScaleSetInstance,
    &instance_network::InstanceInterface,
    &instance_network::InstancePublicIp,
    &load_balancer::LoadBalancer,
    &public_ip::PublicIp,
    &public_ip_prefix::PublicIpPrefix,
    &security_group::SecurityGroup,
    &virtual_network::VirtualNetwork,
    &interface::Interface,
    &route_table::RouteTable,
    &private_link_service::PrivateLinkService,
    &availability_set::AvailabilitySet,
    &virtual_machine::VirtualMachine,
    &scale_set::ScaleSet,
    &deployment::Deployment,
    &storage_account::StorageAccount,
    &disk::Disk,
    &disk::Snapshot,
];

/// The conventions that a type follows.
#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    /// Weak GUID ETags; a PUT replaces.
    Network,
    /// Counter ETags; a PUT merges.
    Compute,
    /// No ETag; a PUT merges, and is answered with 202.
    Disk,
    /// No ETag and no provisioning state.
    Plain,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    Create,
    Update,
    Nothing,
}

/// How a PUT is answered. The instant forms give way to `Operation` when writes are set to take time or to fail.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    /// A poll URL, and a resource that is not ready.
    Operation,
    /// No poll URL: the client reads the resource until it is ready.
    Unannounced,
    /// A poll URL, although the resource is ready.
    EndedOperation,
    Synchronous,
}

impl Form {
    pub fn is_instant(self) -> bool {
        matches!(self, Self::EndedOperation | Self::Synchronous)
    }
}

pub struct EtagMoves {
    pub at_start: bool,
    pub at_end: bool,
}

/// A read-only field that lists what refers to a resource or to one of its children.
pub struct BackReference {
    /// The child collection, or empty for the resource itself.
    pub collection: &'static str,
    pub field: &'static str,
    pub roles: &'static [Role],
    pub single: bool,
}

impl BackReference {
    const fn many(collection: &'static str, field: &'static str, roles: &'static [Role]) -> Self {
        Self { collection, field, roles, single: false }
    }

    const fn one(collection: &'static str, field: &'static str, roles: &'static [Role]) -> Self {
        Self { collection, field, roles, single: true }
    }
}

/// What sets one resource type apart. The defaults describe a Network resource with nothing special.
pub trait ResourceType: Sync {
    /// The full name, such as `Microsoft.Network/loadBalancers`.
    fn name(&self) -> &'static str;

    fn style(&self) -> Style {
        Style::Network
    }

    fn newest_version(&self) -> &'static str {
        if self.name().starts_with("Microsoft.Compute") { "2025-04-01" } else { "2025-05-01" }
    }

    fn longest_name(&self) -> usize {
        if self.style() == Style::Compute { 64 } else { 80 }
    }

    fn is_writable(&self) -> bool {
        true
    }

    /// The lists in `properties` whose items are resources with IDs of their own.
    fn children(&self) -> &'static [&'static str] {
        &[]
    }

    /// The children that also take a PUT or DELETE by themselves.
    fn writable_children(&self) -> &'static [&'static str] {
        &[]
    }

    /// What can be read at a path below the resource and is no child.
    fn views(&self) -> &'static [&'static str] {
        &[]
    }

    /// Answers the GET of a view, which is a field of `properties` unless the type says otherwise.
    fn view(&self, store: &Store, entry: &Entry, name: &str, _request: &Request) -> Outcome<Value> {
        Ok(crate::render::resource(store, entry).prop(name).clone())
    }

    fn back_references(&self) -> &'static [BackReference] {
        &[]
    }

    fn policies(&self, _access: Access) -> Option<ComputePolicies> {
        None
    }

    /// The references and addresses in a stored body.
    fn holds(&self, _id: &Id, _body: &Value) -> Holds {
        Holds::default()
    }

    /// Adjusts a body that is about to be shown.
    fn show(&self, _store: &Store, _entry: &Entry, _body: &mut Value) {}

    /// Adjusts an embedded child that is about to be shown.
    fn show_child(&self, _store: &Store, _collection: &str, _child: &mut Value) {}

    /// Takes out of a shown body what the request did not ask for.
    fn narrow(&self, _request: &Request, _body: &mut Value) {}

    /// Applies a list request's filter.
    fn select(&self, _store: &Store, _request: &Request, ids: Vec<Id>) -> Outcome<Vec<Id>> {
        Ok(ids)
    }

    /// The members of a list below a resource that are not its direct children.
    fn gather(&self, _store: &Store, _id: &Id, _list: &str) -> Option<Vec<Id>> {
        None
    }

    /// Refuses a request for its path alone.
    fn check_path(&self, _store: &Store, _request: &Request) -> Outcome {
        Ok(())
    }

    /// Validates the body of a write and fills in what the server does.
    fn accept(&self, _write: &Write, _body: &mut Value) -> Outcome {
        Ok(())
    }

    /// Fills in a child that was written by itself.
    fn fill_child(&self, _child: &mut Value) {}

    fn check_delete(&self, _store: &Store, _entry: &Entry) -> Outcome {
        Ok(())
    }

    fn form(&self, _write: &Write, _body: &Value, change: Change) -> Form {
        if change == Change::Nothing && self.style() == Style::Network {
            Form::EndedOperation
        } else {
            Form::Operation
        }
    }

    /// The status of an instant DELETE.
    fn delete_status(&self, _body: &Value) -> u16 {
        202
    }

    fn moves_etag(&self, change: Change) -> EtagMoves {
        match self.style() {
            Style::Compute => EtagMoves { at_start: change == Change::Update, at_end: false },
            _ => EtagMoves { at_start: true, at_end: true },
        }
    }

    /// The refusal of a write while another operation runs.
    fn locked(&self, entry: &Entry, _poll_url: &str, remaining: Duration) -> Refusal {
        let id = &entry.id;
        match self.style() {
            Style::Compute | Style::Disk if entry.state == DELETING => {
                machine::marked_for_deletion(id)
            }
            Style::Compute | Style::Disk => Refusal::new(
                409,
                "ConflictingConcurrentWriteNotAllowed",
                format!("Another write to {id} is running."),
            ),
            _ => Refusal::retryable(
                "RetryableErrorDueToAnotherOperation",
                format!(
                    "Another operation is updating {id}. Retry in {} seconds.",
                    remaining.as_secs_f64().ceil()
                ),
            ),
        }
    }

    /// Acts on other resources when a PUT starts.
    fn begun(&self, _store: &mut Store, _id: &Id, _timestamp: &str) {}

    /// Acts on other resources when a write ends and the resource still exists.
    fn ended(&self, _store: &mut Store, _id: &Id, _before: Option<&Value>, _succeeded: bool) {}

    fn removed(&self, _store: &mut Store, _entry: &Entry) {}

    /// Reacts to a link to this resource, or to a child of it, that a write made or dropped.
    fn referrer_changed(&self, _store: &mut Store, _settings: &Settings, _link: &Link) {}

    /// Serves a POST.
    fn act(&self, _store: &mut Store, _id: &Id, request: &Request) -> Outcome<Reply> {
        Err(request.not_allowed())
    }

    /// The child collection of this name, as Azure spells it.
    fn child_collection(&self, name: &str) -> Option<&'static str> {
        self.children().iter().find(|collection| collection.eq_ignore_ascii_case(name)).copied()
    }
}

/// A type that is not simulated. Seeded resources of it can be read.
struct Unknown;

impl ResourceType for Unknown {
    fn name(&self) -> &'static str {
        ""
    }

    fn style(&self) -> Style {
        Style::Plain
    }

    fn is_writable(&self) -> bool {
        false
    }
}

fn find(id: &Id) -> Option<&'static dyn ResourceType> {
    let name = id.type_name();
    ALL.iter().find(|kind| kind.name().eq_ignore_ascii_case(&name)).copied()
}

/// The type of a resource or collection.
pub fn of(id: &Id) -> &'static dyn ResourceType {
    find(id).unwrap_or(&Unknown)
}

/// The resource whose child, view or action a path names.
fn owner(path: &Id) -> Id {
    if path.is_resource() { path.parent() } else { path.collection() }
}

pub fn newest_version(path: &Id) -> Option<&'static str> {
    if instance_network::is_set_wide_list(path) {
        return Some(instance_network::VERSION);
    }
    find(path).or_else(|| find(&owner(path))).map(ResourceType::newest_version)
}

pub fn check_known(store: &Store, request: &Request) -> Outcome {
    let path = &request.path;
    let collection = if path.is_resource() { path.collection() } else { path.clone() };
    let owner = of(&owner(path));
    let known = find(path).is_some()
        || owner.child_collection(collection.name()).is_some()
        || owner.views().iter().any(|view| view.eq_ignore_ascii_case(path.name()))
        || instance_network::is_set_wide_list(path)
        || path.key().ends_with("/providers/microsoft.authorization/locks")
        || (request.method == http::Method::POST && owner.is_writable())
        || store.list(&collection).next().is_some();
    if known {
        return Ok(());
    }
    Err(Refusal::new(
        404,
        "InvalidResourceType",
        format!("The resource type '{}' is not simulated.", path.type_name()),
    ))
}

/// Removes a resource, with the consequences for others.
pub fn remove(store: &mut Store, settings: &Settings, id: &Id) {
    if let Some(entry) = store.remove(id) {
        entry.kind.removed(store, &entry);
        tell_targets(store, settings, &entry.holds.links);
    }
}

/// Tells the resources that one has begun or ceased to name since it had the body `before`.
pub fn tell_changed_targets(
    store: &mut Store,
    settings: &Settings,
    id: &Id,
    before: Option<&Value>,
) {
    let changed = store.get(id).map(|entry| entry.links_changed_since(before));
    tell_targets(store, settings, &changed.unwrap_or_default());
}

fn tell_targets(store: &mut Store, settings: &Settings, links: &[Link]) {
    for link in links {
        if let Some(kind) = store.get(&link.target.top()).map(|entry| entry.kind) {
            kind.referrer_changed(store, settings, link);
        }
    }
}

/// Replaces, adds or, with `None`, removes an embedded child.
pub fn replace_child(body: &mut Value, collection: &str, name: &str, child: Option<Value>) {
    let mut children = body.prop(collection).items().to_vec();
    let at = children.iter().position(|child| child["name"].is(name));
    children.splice(at.map_or(children.len()..children.len(), |at| at..at + 1), child);
    body.props().set(collection, children);
}

/// The children of a stored body, with their IDs.
fn children<'a>(
    body: &'a Value,
    collection: &str,
) -> impl Iterator<Item = (Id, &'a Value)> + use<'a> {
    body.prop(collection).items().iter().filter_map(|child| Some((child.id()?, child)))
}

/// A write under examination.
pub struct Write<'a> {
    pub store: &'a Store,
    pub settings: &'a Settings,
    pub id: &'a Id,
    pub old: Option<&'a Entry>,
    /// Whether the request named one child, and the rest of the body is the stored one.
    pub through_child: bool,
    pub timestamp: &'a str,
}

impl<'a> Write<'a> {
    /// The stored body, or null.
    pub fn old_body(&self) -> &'a Value {
        self.old.map_or(&Value::Null, |old| &old.body)
    }

    /// Whether to fill in defaults that only complete the picture. A seeded resource stays as sparse as it came.
    fn fills_details(&self) -> bool {
        self.old.is_none_or(|old| !old.seeded)
    }

    /// What a reference names. It must exist and be of the given type.
    fn resolve(
        &self,
        source: &Id,
        target: &Id,
        type_name: &str,
    ) -> Outcome<(&'a Entry, &'a Value)> {
        match self.store.find(target) {
            Some(found) if target.type_name().eq_ignore_ascii_case(type_name) => Ok(found),
            _ => Err(checks::dangling(source, target)),
        }
    }

    /// As [`Write::resolve`], and it must be provisioned.
    fn resolve_ready(&self, source: &Id, target: &Id, type_name: &str) -> Outcome<&'a Value> {
        let (entry, body) = self.resolve(source, target, type_name)?;
        check_ready(source, entry).map(|()| body)
    }
}

fn check_ready(source: &Id, target: &Entry) -> Outcome {
    const CODE: &str = "ReferencedResourceNotProvisioned";
    let Entry { id, state, .. } = target;
    let message = || {
        format!(
            "Cannot proceed, because resource {id} used by resource {source} is in {state} state."
        )
    };
    match state.as_str() {
        SUCCEEDED => Ok(()),
        FAILED => refuse!(CODE, "{}", message()),
        _ => Err(Refusal::retryable(CODE, message())),
    }
}
