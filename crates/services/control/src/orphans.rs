//! Tells the log and the metrics of what belongs to Services that no longer exist.

use std::collections::BTreeSet;

use azure::ResourceId;
use reconcile::Policy;
use runtime::Metrics;
use services_plan::{Orphan, OrphanKind};

#[derive(Default)]
pub struct Orphans {
    known: BTreeSet<ResourceId>,
}

impl Orphans {
    pub fn report(&mut self, found: &BTreeSet<Orphan>, policy: &Policy, metrics: &Metrics) {
        for kind in OrphanKind::ALL {
            metrics.orphans(kind.as_str(), found.iter().filter(|it| it.kind == kind).count());
        }
        for orphan in found.iter().filter(|orphan| !self.known.contains(&orphan.id)) {
            let fate = match policy.orphan_grace {
                _ if orphan.may_be_another_clusters => "it is never removed".into(),
                Some(grace) => format!("it is removed in {} s", grace.as_secs()),
                None => "it stays unless --remove-orphans is set".into(),
            };
            tracing::warn!(kind = orphan.kind.as_str(), "found an orphan: {orphan}; {fate}");
        }
        let ids: BTreeSet<_> = found.iter().map(|orphan| orphan.id.clone()).collect();
        for id in self.known.difference(&ids) {
            tracing::info!(resource = id.short(), "an orphan is gone");
        }
        self.known = ids;
    }
}
