//! The difference between two versions of one resource.

use std::collections::BTreeSet;

use azure::{Kind, Resource, ResourceId};
use serde::{Deserialize, Serialize};

use super::facts::{Facts, Fields, PARTS, Values, default_of};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Create,
    Update,
    /// Deleted, and then made again.
    Replace,
    Delete,
    /// Made, and then deleted again.
    Temporary,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Change {
    pub action: Action,
    pub kind: String,
    pub name: String,
    pub resource_group: String,
    pub id: String,
    /// `Service NAMESPACE/NAME`, `Node NAME` or `azure.json`.
    pub causes: BTreeSet<String>,
    pub fields: Vec<Field>,
    pub parts: Vec<Part>,
}

/// A frontend, pool, rule, probe, route or the like.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub action: Action,
    pub kind: String,
    pub name: String,
    pub causes: BTreeSet<String>,
    pub fields: Vec<Field>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Field {
    pub name: String,
    /// What a list keeps is in neither `removed` nor `added`.
    pub is_list: bool,
    pub removed: Vec<String>,
    pub added: Vec<String>,
}

pub const PUBLIC_IP: &str = "public IP";
pub const PRIVATE_LINK: &str = "private link service";
pub const INSTANCE: &str = "instance";
pub const NIC: &str = "NIC";
pub const SCALE_SET: &str = "scale set";

/// In the order in which traffic meets them.
const KINDS: [(Kind, &str); 8] = [
    (Kind::PUBLIC_IP, PUBLIC_IP),
    (Kind::PRIVATE_LINK, PRIVATE_LINK),
    (Kind::LOAD_BALANCER, "load balancer"),
    (Kind::VIRTUAL_NETWORK, "subnet"),
    (Kind::SECURITY_GROUP, "security group"),
    (Kind::ROUTE_TABLE, "route table"),
    (Kind::SCALE_SET, SCALE_SET),
    (Kind::INTERFACE, NIC),
];

impl Action {
    pub const ALL: [Self; 5] =
        [Self::Create, Self::Update, Self::Replace, Self::Delete, Self::Temporary];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Create => "create",
            Self::Update => "update",
            Self::Replace => "replace",
            Self::Delete => "delete",
            Self::Temporary => "temporary",
        }
    }

    fn between<T>(before: Option<T>, after: Option<T>) -> Self {
        match (before, after) {
            (None, Some(_)) => Self::Create,
            (Some(_), Some(_)) => Self::Update,
            (Some(_), None) => Self::Delete,
            (None, None) => Self::Temporary,
        }
    }
}

impl Change {
    /// It has no causes yet.
    pub fn between(id: &ResourceId, before: Option<&Resource>, after: Option<&Resource>) -> Self {
        let action = Action::between(before, after);
        let [before, after] = [before, after].map(|it| it.map(Facts::of).unwrap_or_default());
        let (none, keys): (_, BTreeSet<_>) =
            (Fields::new(), before.parts.keys().chain(after.parts.keys()).collect());
        let part = |key @ (position, name): &(usize, azure::Name)| {
            let (before, after) = (before.parts.get(key), after.parts.get(key));
            let action = Action::between(before, after);
            (before != after).then(|| Part {
                action,
                kind: PARTS[*position].1.into(),
                name: name.to_string(),
                causes: BTreeSet::new(),
                fields: fields(action, before.unwrap_or(&none), after.unwrap_or(&none)),
            })
        };
        let (kind, name) = match (KINDS.get(rank(id)), id.parent()) {
            (Some((_, SCALE_SET)), Some(set)) => {
                (INSTANCE, format!("{}/{}", set.name(), id.name()))
            }
            (kind, _) => (kind.map_or("resource", |(_, kind)| kind), id.name().into()),
        };
        Self {
            action,
            kind: kind.into(),
            name,
            resource_group: id.group().name.to_string(),
            id: id.to_string(),
            causes: BTreeSet::new(),
            parts: keys.into_iter().filter_map(part).collect(),
            fields: fields(action, &before.fields, &after.fields),
        }
    }

    pub(super) fn is_machine(&self) -> bool {
        [SCALE_SET, INSTANCE, NIC].contains(&self.kind.as_str())
    }
}

/// Where a resource comes in the output.
pub fn rank(id: &ResourceId) -> usize {
    KINDS.iter().position(|(kind, _)| id.is_under(*kind)).unwrap_or(KINDS.len())
}

pub fn field<'f>(fields: &'f [Field], name: &str) -> Option<&'f Field> {
    fields.iter().find(|field| field.name == name)
}

fn fields(action: Action, before: &Fields, after: &Fields) -> Vec<Field> {
    let none = Values::default();
    let field = |name: &String| {
        let [old, new] = [before, after].map(|it| it.get(name).unwrap_or(&none));
        let is_list = old.is_list || new.is_list;
        let only_in = |these: &Values, those: &Values| -> Vec<String> {
            let is_switch = those.items.contains("true") && !name.starts_with("tags.");
            match default_of(name).or(is_switch.then_some("false")) {
                Some(default) if these.items.is_empty() && action == Action::Update => {
                    vec![default.into()]
                }
                _ => these.items.difference(&those.items).cloned().collect(),
            }
        };
        (old.items != new.items).then(|| Field {
            name: name.clone(),
            is_list,
            removed: only_in(old, new),
            added: only_in(new, old),
        })
    };
    before
        .keys()
        .chain(after.keys())
        .collect::<BTreeSet<_>>()
        .into_iter()
        .filter_map(field)
        .collect()
}
