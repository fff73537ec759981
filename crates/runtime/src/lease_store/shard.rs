//! One Lease of a store, and the changes that have yet to reach it.

use std::collections::BTreeMap;

use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, ResourceExt};
use serde_json::json;

/// Holds all entries as one JSON object, since few strings are valid as an annotation's key.
pub const ANNOTATION: &str = "lazuli/entries";
/// How often a lost race is read and tried again within one save.
const RETRIES: u32 = 2;

pub struct Shard {
    name: String,
    /// `None` if it has to be read first. One without a resource version does not exist yet.
    lease: Option<Lease>,
    saved: BTreeMap<String, String>,
    unsaved: BTreeMap<String, Option<String>>,
}

impl Shard {
    pub fn new(name: String) -> Self {
        Self { name, lease: None, saved: BTreeMap::new(), unsaved: BTreeMap::new() }
    }

    pub fn set(&mut self, key: String, value: Option<String>) {
        self.unsaved.insert(key, value);
    }

    /// Takes the saved entries for lost. They are still true, so the next write puts back any that the Lease lacks.
    pub fn doubt(&mut self) {
        for (key, value) in std::mem::take(&mut self.saved) {
            self.unsaved.entry(key).or_insert(Some(value));
        }
        self.lease = None;
    }

    pub fn has_unsaved(&self) -> bool {
        !self.unsaved.is_empty()
    }

    /// The saved entries with the unsaved changes.
    pub fn entries(&self) -> BTreeMap<String, String> {
        let kept = self.saved.iter().filter(|(key, _)| !self.unsaved.contains_key(*key));
        let set = self.unsaved.iter().filter_map(|(key, value)| Some((key, value.as_ref()?)));
        kept.chain(set).map(|(key, value)| (key.clone(), value.clone())).collect()
    }

    pub async fn read(&mut self, api: &Api<Lease>) -> kube::Result<()> {
        self.lease = Some(self.fetch(api).await?);
        Ok(())
    }

    /// Writes only over the version that was read. It is safe to cancel.
    pub async fn write(&mut self, api: &Api<Lease>) -> kube::Result<()> {
        let mut retries = 0..RETRIES;
        loop {
            match self.write_once(api).await {
                Err(kube::Error::Api(status))
                    if matches!(status.code, 404 | 409) && retries.next().is_some() => {}
                result => return result,
            }
        }
    }

    async fn write_once(&mut self, api: &Api<Lease>) -> kube::Result<()> {
        // A write that fails or is cancelled may still land, so the next one starts with a read.
        let mut lease = match self.lease.take() {
            Some(lease) => lease,
            None => self.fetch(api).await?,
        };
        let (entries, params) = (self.entries(), PostParams::default());
        if entries != self.saved {
            lease.annotations_mut().insert(ANNOTATION.into(), json!(entries).to_string());
            lease = match lease.metadata.resource_version {
                Some(_) => api.replace(&self.name, &params, &lease).await?,
                None => api.create(&params, &lease).await?,
            };
        }
        lease.annotations_mut().remove(ANNOTATION);
        (self.lease, self.saved) = (Some(lease), entries);
        self.unsaved.clear();
        Ok(())
    }

    /// Reads the entries, and returns the rest of the Lease.
    async fn fetch(&mut self, api: &Api<Lease>) -> kube::Result<Lease> {
        let found = api.get_opt(&self.name).await?;
        // Someone may have deleted or damaged the Lease since it was last read.
        self.doubt();
        let Some(mut lease) = found else {
            let metadata = ObjectMeta { name: Some(self.name.clone()), ..ObjectMeta::default() };
            return Ok(Lease { metadata, spec: None });
        };
        let text = lease.annotations_mut().remove(ANNOTATION).unwrap_or_else(|| "{}".into());
        self.saved = serde_json::from_str(&text).unwrap_or_else(|error| {
            tracing::warn!(lease = self.name, %error, "ignoring the Lease's {ANNOTATION}");
            BTreeMap::new()
        });
        Ok(lease)
    }
}
