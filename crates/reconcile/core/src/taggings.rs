//! Writing the users' tags without a fight. A policy may rewrite or refuse them at every write.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use azure::ResourceId;
use azure::model::Tags;
use md5::{Digest, Md5};

use crate::backoff::backoff;
use crate::write::Effect;

const FIRST_RETRY: Duration = Duration::from_secs(60);
const LONGEST_RETRY: Duration = Duration::from_secs(24 * 60 * 60);
/// A new process waits about an hour before it sets tags that did not stick.
const RESTORED_TRIES: u32 = 7;

/// The resources on which our tags did not stick, with a digest of those tags.
pub type OverriddenTags = BTreeMap<ResourceId, u64>;

#[derive(Clone, Debug, Default)]
pub struct Taggings(BTreeMap<ResourceId, Tagging>);

/// Our latest writes of one set of tags to one resource.
#[derive(Clone, Debug)]
struct Tagging {
    digest: u64,
    tries: u32,
    /// `None` once they may be written again.
    until: Option<Instant>,
    is_overridden: bool,
}

impl Taggings {
    pub fn restored(record: &OverriddenTags, now: Instant) -> Self {
        let until = Some(now + backoff(FIRST_RETRY, RESTORED_TRIES, LONGEST_RETRY));
        let tagging =
            |digest| Tagging { digest, tries: RESTORED_TRIES, until, is_overridden: true };
        Self(record.iter().map(|(id, digest)| (id.clone(), tagging(*digest))).collect())
    }

    pub fn record(&self) -> OverriddenTags {
        let overridden = self.0.iter().filter(|(_, tagging)| tagging.is_overridden);
        overridden.map(|(id, tagging)| (id.clone(), tagging.digest)).collect()
    }

    /// The digest for [`Effect::tags`], if these tags may be written now.
    pub fn admit(&self, resource: &ResourceId, wanted: &Tags) -> Option<u64> {
        let sum = Md5::digest(serde_json::to_string(wanted).unwrap_or_default());
        let digest = sum.iter().take(8).fold(0, |digest, byte| digest << 8 | u64::from(*byte));
        let is_due = |it: &Tagging| it.digest != digest || it.until.is_none();
        self.0.get(resource).is_none_or(is_due).then_some(digest)
    }

    /// Takes up Azure's answer to a write that it accepted, or refused for what it says.
    pub fn tried(&mut self, resource: &ResourceId, effect: &Effect, now: Instant) {
        let Some(digest) = effect.tags else { return };
        let before = self.0.get(resource).filter(|it| it.digest == digest);
        let tries = before.map_or(0, |it| it.tries) + 1;
        let until = Some(now + backoff(FIRST_RETRY, tries, LONGEST_RETRY));
        let is_overridden = before.is_some_and(|it| it.is_overridden);
        self.0.insert(resource.clone(), Tagging { digest, tries, until, is_overridden });
    }

    pub fn forget(&mut self, resource: &ResourceId) {
        self.0.remove(resource);
    }

    /// Whether it is worth telling [`Taggings::learn`] that the resource has its tags.
    pub fn is_overridden(&self, resource: &ResourceId) -> bool {
        self.0.get(resource).is_some_and(|tagging| tagging.is_overridden)
    }

    /// Takes up which resources a plan found with their tags, and which without.
    pub fn learn(&mut self, has_tags: &BTreeMap<ResourceId, bool>, now: Instant) {
        self.0.retain(|id, tagging| {
            // A plan does not look at a resource that is being written.
            tagging.is_overridden = has_tags.get(id).map_or(tagging.is_overridden, |has| !has);
            let was_due = tagging.until.is_none();
            tagging.until.take_if(|until| *until <= now);
            tagging.is_overridden || !was_due
        });
    }
}
