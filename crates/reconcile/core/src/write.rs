//! One request to Azure, and what later plans must know of it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use azure::model::Tracked;
use azure::{Config, ResourceId, Scope};
use serde::Serialize;
use serde_json::{Value, json};

use crate::service_id::ServiceId;

#[derive(Clone, Debug, PartialEq)]
pub struct Write {
    /// The resource that it changes. A resource takes one write at a time.
    pub resource: ResourceId,
    /// Where it is sent: the resource, or a child of it.
    pub target: ResourceId,
    pub action: Action,
    pub precondition: Precondition,
    pub effect: Effect,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Put(Value),
    Delete,
    Post(&'static str, Value),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Precondition {
    Etag(String),
    Absent,
    /// Azure gave no ETag, or the call takes none.
    None,
}

/// What later plans must know of a write until a read shows its result.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Effect {
    /// The scope that shows the result.
    pub scope: Scope,
    pub deletes: bool,
    /// The Services whose changes it carries. If Azure refuses it, one of them may be to blame.
    pub services: BTreeSet<ServiceId>,
    /// Other Services that cannot be ready without it, and so are told if it fails.
    pub awaited_by: BTreeSet<ServiceId>,
    /// The load balancers that cannot be written for one of those Services before it has ended.
    pub leads_to: BTreeSet<ResourceId>,
    /// The Nodes whose pool membership it changes.
    pub nodes: Vec<String>,
    /// The Nodes whose admin state it changes, each with whether to `Down`.
    pub drained: BTreeMap<String, bool>,
    /// The keys that the ledger gains only if it is sent.
    pub records: Vec<String>,
    /// It goes ahead of other writes to its resource, and of all that wait for the budget.
    pub is_urgent: bool,
    /// The backend pools that gain a member, and those that lose one.
    pub joined_pools: BTreeSet<ResourceId>,
    pub left_pools: BTreeSet<ResourceId>,
    /// The destinations whose security rules it changes, whose frontends it drops, or that it puts in a pool.
    pub addresses: BTreeSet<IpAddr>,
    /// A digest of the users' tags that it sets.
    pub tags: Option<u64>,
    /// Other scopes whose ETags or back-references Azure moves along with it.
    pub disturbs: BTreeSet<Scope>,
}

impl Write {
    pub fn new(scope: Scope, id: &ResourceId, etag: &Option<String>, action: Action) -> Self {
        Self {
            resource: id.clone(),
            target: id.clone(),
            precondition: etag.clone().map_or(Precondition::None, Precondition::Etag),
            effect: Effect {
                scope,
                deletes: action == Action::Delete,
                services: BTreeSet::new(),
                awaited_by: BTreeSet::new(),
                leads_to: BTreeSet::new(),
                nodes: Vec::new(),
                drained: BTreeMap::new(),
                records: Vec::new(),
                is_urgent: false,
                joined_pools: BTreeSet::new(),
                left_pools: BTreeSet::new(),
                addresses: BTreeSet::new(),
                tags: None,
                disturbs: BTreeSet::new(),
            },
            action,
        }
    }

    /// Replaces a resource that `exists`, or else creates it.
    pub fn put<P: Default + PartialEq + Serialize>(
        scope: Scope,
        resource: &Tracked<P>,
        exists: bool,
    ) -> Self {
        let write = Self::new(scope, &resource.id, &resource.etag, Action::Put(json!(resource)));
        if exists { write } else { Self { precondition: Precondition::Absent, ..write } }
    }

    #[must_use]
    pub fn at(self, target: ResourceId) -> Self {
        Self { target, ..self }
    }

    #[must_use]
    pub fn disturbing(mut self, scopes: impl IntoIterator<Item = Scope>) -> Self {
        self.effect.disturbs.extend(scopes);
        self
    }
}

/// A resource yet to be created, in the cluster's region or edge zone.
pub fn new_resource<P: Default + PartialEq>(id: &ResourceId, config: &Config) -> Tracked<P> {
    Tracked {
        id: id.clone(),
        name: id.name().into(),
        location: Some(config.location.to_string()),
        extended_location: config
            .edge_zone
            .as_ref()
            .map(|zone| json!({"name": zone.name, "type": "EdgeZone"})),
        ..Tracked::default()
    }
}
