//! What is ours in Azure where no name or tag says so.
//!
//! A plan returns the ledger that its writes need, and the caller stores that before it sends them.
//! The ledger only ever adds to what Azure shows: without it a plan may leave an orphan, but it
//! removes and opens nothing that it would not otherwise. It gives back only [`Claim::admitted`].

use std::borrow::Borrow;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::net::IpAddr;
use std::sync::Arc;

use azure::{Kind, Name, ResourceId};
use reconcile::brake::BrakeRecord;
use reconcile::{OverriddenTags, ServiceId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::parse::{Access, DesiredService, Ports, Service};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ledger {
    pub(crate) services: Claims,
    pub(crate) nodes: NodeRecords,
    /// The pool members that we have set Down, as `{load balancer}/{pool}/{member}`.
    pub(crate) drained: BTreeSet<String>,
    pub(crate) brake: BrakeRecord,
    pub(crate) overridden_tags: OverriddenTags,
}

// These two are large, so a plan and the ledger share them.
pub type Claims = Arc<BTreeMap<ServiceId, Arc<Claim>>>;
/// The addresses of Nodes, each with its machine, until no pool or security rule has them.
pub type NodeRecords = Arc<BTreeMap<IpAddr, Option<ResourceId>>>;

/// A record's key, and its new value or `None` to remove it.
pub type LedgerChange = (String, Option<String>);

/// All that a Service has or may have in Azure. It grows until the Service is confirmed, and then
/// shrinks to what the Service has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Claim {
    /// `namespace/name`.
    pub key: Name,
    /// Addresses that were ours when they were claimed: on a frontend, or of a managed public IP.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub addresses: BTreeSet<IpAddr>,
    /// Addresses that it only names.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub additional_addresses: BTreeSet<IpAddr>,
    /// Its ports on those addresses.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub ports: Ports,
    /// Its ports on the Nodes, if traffic goes to their own addresses.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub node_ports: Ports,
    /// Its load balancers, the pools that were made for it, its public IPs outside the cluster's
    /// group, its private link service and the subnet of that.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub resources: BTreeSet<ResourceId>,
    /// It may have entries in the security group, and deny entries among them.
    pub has_entries: bool,
    pub denies: bool,
    /// Those may be on its addresses, and not just on the Nodes.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub denies_addresses: bool,
    /// Azure has not confirmed its latest settings, so a difference is no drift.
    pub is_changing: bool,
    /// The digest of the settings that Azure last confirmed, even if its status does not show that yet.
    /// For an adopted Service that has an address, it is what the status suggests.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub confirmed: Option<String>,
    /// The digest of the last applied settings that our writes have moved it away from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub moved_from: Option<String>,
    /// Whom its entries on the Nodes last admitted, while they cannot show it or it has no settings to go by.
    /// The digest is that of its latest settings, by which a new process tells that it has missed an edit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub admitted: Option<(String, Access)>,
}

impl Claim {
    pub fn all_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses.union(&self.additional_addresses).copied()
    }

    /// Claims the ports that these settings open.
    pub(crate) fn add_ports_of(&mut self, desired: &DesiredService) {
        self.ports.extend(desired.frontend_ports());
        self.node_ports.extend(desired.opened_node_ports());
        // Upstream opens the node ports, and not the Service's, on additional addresses too.
        if !desired.floating_ip && !desired.additional_addresses.is_empty() {
            self.ports.extend(desired.node_ports());
        }
    }

    /// Whether our writes have left the settings that the Service's status records.
    pub(crate) fn has_moved_from_record_of(&self, service: &Service) -> bool {
        self.moved_from.as_deref().is_some_and(|it| service.recorded_digest() == Some(it))
    }

    pub fn resources_of(&self, kind: Kind) -> impl Iterator<Item = &ResourceId> {
        self.resources.iter().filter(move |id| id.is(kind))
    }
}

const SERVICE: &str = "service";
const NODE: &str = "node";
const DOWN: &str = "down";
const BRAKE: &str = "brake";
const TAGS: &str = "tags";

impl Ledger {
    /// A record that cannot be read counts as lost.
    pub fn from_records(records: &BTreeMap<String, String>) -> Self {
        fn section<K: Ord, V: DeserializeOwned>(
            records: &BTreeMap<String, String>,
            section: &str,
            parse: impl Fn(&str) -> Option<K>,
        ) -> BTreeMap<K, V> {
            let read = |(key, value): (&String, &String)| {
                let key = key.strip_prefix(section)?.strip_prefix(':')?;
                Some((parse(key)?, serde_json::from_str(value).ok()?))
            };
            records.iter().filter_map(read).collect()
        }
        let claims = section(records, SERVICE, |id| id.strip_prefix('a').map(ServiceId::from_uid));
        Self {
            services: Arc::new(claims.into_iter().map(|(id, it)| (id, Arc::new(it))).collect()),
            nodes: section(records, NODE, |address| address.parse().ok()).into(),
            drained: section::<_, bool>(records, DOWN, |it| Some(it.to_owned()))
                .into_keys()
                .collect(),
            brake: section(records, BRAKE, |trace| trace.parse().ok()),
            overridden_tags: section(records, TAGS, |id| id.parse().ok()),
        }
    }

    /// What turns the records of `before` into those of this ledger.
    pub fn changes_since(&self, before: &Self) -> Vec<LedgerChange> {
        fn section<K: Ord + Display, V: PartialEq + Borrow<Stored>, Stored: Serialize>(
            section: &str,
            before: &BTreeMap<K, V>,
            after: &BTreeMap<K, V>,
        ) -> Vec<LedgerChange> {
            if std::ptr::eq(before, after) || before == after {
                return Vec::new();
            }
            let gone = before.keys().filter(|key| !after.contains_key(key));
            let new = after.iter().filter(|(key, value)| before.get(key) != Some(value));
            // Azure spells one ID in several ways, and it must stay one record.
            let key = |key: &K| format!("{section}:{key}").to_ascii_lowercase();
            let new = new.map(|(it, value)| (key(it), serde_json::to_string(value.borrow()).ok()));
            gone.map(|it| (key(it), None)).chain(new).collect()
        }
        let drained = |it: &Self| it.drained.iter().map(|key| (key.clone(), true)).collect();
        let sections = [
            section(DOWN, &drained(before), &drained(self)),
            section::<_, _, Claim>(SERVICE, &before.services, &self.services),
            section(NODE, &before.nodes, &self.nodes),
            section(BRAKE, &before.brake, &self.brake),
            section(TAGS, &before.overridden_tags, &self.overridden_tags),
        ];
        sections.concat()
    }

    /// The addresses that are or were the Service's.
    pub fn addresses_of(&self, service: &ServiceId) -> impl Iterator<Item = IpAddr> {
        self.services.get(service).into_iter().flat_map(|claim| claim.addresses.iter().copied())
    }
}
