//! The tags that mark what is ours, and the merging of users' tags.

use azure::model::{Tags, Tracked};
use azure::{Config, Name};

/// A tag of ours, with the key that the in-tree provider used for it.
#[derive(Clone, Copy)]
pub(crate) struct Marker {
    pub key: &'static str,
    pub legacy_key: Option<&'static str>,
}

pub(crate) const SERVICES: Marker =
    Marker { key: "k8s-azure-service", legacy_key: Some("service") };
pub(crate) const CLUSTER: Marker =
    Marker { key: "k8s-azure-cluster-name", legacy_key: Some("kubernetes-cluster-name") };
pub(crate) const DNS_HOLDER: Marker =
    Marker { key: "k8s-azure-dns-label-service", legacy_key: Some("kubernetes-dns-label-service") };
pub(crate) const LINK_OWNER: Marker = Marker { key: "k8s-azure-owner-service", legacy_key: None };

impl Marker {
    pub fn on<P: Default + PartialEq>(self, resource: &Tracked<P>) -> Option<&str> {
        let value = resource.tag(self.key).or_else(|| resource.tag(self.legacy_key?))?;
        Some(value.trim()).filter(|value| !value.is_empty())
    }

    pub fn set(self, tags: &mut Tags, value: &str) {
        tags.insert(self.key.into(), value.to_owned());
    }

    pub fn remove(self, tags: &mut Tags) {
        tags.retain(|key, _| key != self.key && self.legacy_key.is_none_or(|legacy| key != legacy));
    }

    /// Whether a user's tag would pass for one of ours.
    pub fn is_reserved(key: &Name) -> bool {
        [SERVICES, CLUSTER, DNS_HOLDER, LINK_OWNER].iter().any(|marker| key == marker.key)
    }
}

/// The tags that a resource should have, or `None` if it has them. Values match without case.
///
/// Other tags stay unless `keep` lists prefixes, in which case only those with one do.
pub(crate) fn merged(current: &Option<Tags>, wanted: &Tags, keep: &[Name]) -> Option<Tags> {
    let mut tags = current.clone().unwrap_or_default();
    let count = tags.len();
    if !keep.is_empty() {
        tags.retain(|key, _| {
            wanted.contains_key(key) || keep.iter().any(|prefix| key.has_prefix(prefix))
        });
    }
    let mut changed = tags.len() != count;
    for (key, value) in wanted {
        if !tags.get(key).is_some_and(|present| present.eq_ignore_ascii_case(value)) {
            tags.insert(key.clone(), value.clone());
            changed = true;
        }
    }
    changed.then_some(tags)
}

/// The same for a resource that the Services share, which is left alone unless tags are configured.
pub(crate) fn configured(current: &Option<Tags>, config: &Config) -> Option<Tags> {
    if config.tags.is_empty() { None } else { merged(current, &config.tags, &config.system_tags) }
}
