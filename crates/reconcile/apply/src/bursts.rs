//! The first few of a burst of new resources go ahead, so that a lock on their group costs only their writes.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use azure::Scope;

const SCOUTS: usize = 4;
/// Azure refuses a locked scope at once, but takes seconds to finish a write. So the rest wait for no success.
const HEAD_START: Duration = Duration::from_millis(200);
/// A creation after this long without one starts a new burst.
const LULL: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct Bursts(BTreeMap<Scope, Burst>);

#[derive(Clone)]
struct Burst {
    started: Instant,
    latest: Instant,
    count: usize,
}

impl Bursts {
    /// When one more resource may be created in the scope, if not now.
    pub fn held_until(&self, scope: &Scope, now: Instant) -> Option<Instant> {
        let burst = self.0.get(scope).filter(|it| it.count >= SCOUTS)?;
        Some(burst.started + HEAD_START).filter(|until| *until > now)
    }

    pub fn count(&mut self, scope: &Scope, now: Instant) {
        self.0.retain(|_, burst| now - burst.latest < LULL);
        let burst =
            self.0.entry(scope.clone()).or_insert(Burst { started: now, latest: now, count: 0 });
        (burst.latest, burst.count) = (now, burst.count + 1);
    }
}
