//! Knowing a read that lags behind what Azure has already told us.
//!
//! ETags guard a write against a stale read, but nothing guards a conclusion: that a Service is
//! ready, or that nothing of it is left.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use azure::{Listing, ResourceId, Scope};

/// After this long a read is believed, since a resource can come back to an earlier state.
const LONGEST_LAG: Duration = Duration::from_secs(10);

/// An ETag, or `None` for a resource that does not exist.
type Version = Option<String>;

/// The versions that resources are known to have left, and since when.
#[derive(Default)]
pub struct Superseded(BTreeMap<Scope, BTreeMap<(ResourceId, Version), Instant>>);

/// `None` if Azure gives the resource no ETag.
fn version<'l>(listing: &'l Listing, id: &ResourceId) -> Option<Option<&'l str>> {
    listing.get(id).map_or(Some(None), |resource| resource.etag().map(Some))
}

impl Superseded {
    /// The resource is no longer as `known` has it.
    pub fn add(&mut self, scope: &Scope, id: &ResourceId, known: &Listing, now: Instant) {
        if let Some(version) = version(known, id) {
            self.insert(scope, id, version.map(String::from), now);
        }
    }

    /// Reads have caught a write to the resource halfway, with these ETags. It has ended as `after` has it.
    pub fn add_passed(
        &mut self,
        scope: &Scope,
        id: &ResourceId,
        etags: BTreeSet<String>,
        after: &Listing,
        now: Instant,
    ) {
        for etag in etags.into_iter().filter(|it| version(after, id) != Some(Some(it))) {
            self.insert(scope, id, Some(etag), now);
        }
    }

    fn insert(&mut self, scope: &Scope, id: &ResourceId, version: Version, now: Instant) {
        self.0.entry(scope.clone()).or_default().insert((id.clone(), version), now);
    }

    /// Notes what a read has changed. Machines are many, and only our own writes to them count.
    pub fn learn(&mut self, scope: &Scope, before: &Listing, after: &Listing, now: Instant) {
        let are_few = !scope.holds_machines() || matches!(scope, Scope::ScaleSets(_));
        for id in before.keys().chain(after.keys()).filter(|_| are_few) {
            if version(before, id) != version(after, id) {
                self.add(scope, id, before, now);
            }
        }
    }

    /// Azure has deleted the resource, so it is missing again.
    pub fn expect_absence(&mut self, scope: &Scope, id: &ResourceId) {
        self.0.get_mut(scope).map(|versions| versions.remove(&(id.clone(), None)));
    }

    /// Whether `found` has such a version of a resource that it speaks for.
    pub fn is_in(
        &mut self,
        scope: &Scope,
        found: &Listing,
        speaks_for: impl Fn(&ResourceId) -> bool,
        started: Instant,
    ) -> bool {
        self.0.retain(|_, versions| {
            versions.retain(|_, since| started.saturating_duration_since(*since) < LONGEST_LAG);
            !versions.is_empty()
        });
        let mut versions = self.0.get(scope).into_iter().flat_map(BTreeMap::keys);
        versions.any(|(id, old)| speaks_for(id) && version(found, id) == Some(old.as_deref()))
    }
}
