//! What a new reading of Azure changes about a group.

use std::time::{Duration, Instant};

use azure::model::State;

use super::Group;
use crate::order::Ticket;
use crate::{Members, Pool, Set};

const LONGEST_LAG: Duration = Duration::from_secs(60);

impl Group {
    /// `None` for a scale set that does not exist.
    pub fn observe_set(&mut self, ticket: Ticket, set: Option<Set>) {
        if ticket < self.set_read {
            return;
        }
        let capacity = |set: &Option<Set>| set.as_ref().and_then(|set| set.capacity);
        if capacity(&set) != capacity(&self.set) {
            self.forget_write_offs();
            self.is_stale |= self.members_read < Some(ticket);
        }
        (self.set, self.set_read) = (set, ticket);
        self.settle_orders();
    }

    pub fn observe_members(&mut self, ticket: Ticket, mut members: Members, now: Instant) {
        if Some(ticket) < self.members_read {
            return;
        }
        // A list that lags may bring back an instance, whose ID Azure never gives out again.
        self.deleted.retain(|_, at| now.saturating_duration_since(*at) < LONGEST_LAG);
        members.retain(|id, _| !self.deleted.contains_key(id));
        let gone = self.doomed.keys().filter(|id| !self.is_pool && !members.contains_key(id));
        self.deleted.extend(gone.map(|id| (id.clone(), now)));
        self.doomed.retain(|id, _| members.contains_key(id));
        self.unsent.retain(|id| members.contains_key(id));
        self.blamed.retain(|id, _| members.get(id).is_some_and(|it| it.state == State::Failed));
        self.sightings.retain(|id, seen| members.contains_key(id) || seen.is_recent(now));
        (self.members, self.members_read, self.is_stale) = (members, Some(ticket), false);
        self.settle_orders();
    }

    pub fn observe_pool(&mut self, ticket: Ticket, pool: Pool, now: Instant) {
        if Some(ticket) < self.members_read {
            return;
        }
        self.pool_shape = pool.shape.or(self.pool_shape.take());
        (self.coming, self.leaving, self.set_read) = (pool.coming, pool.leaving, ticket);
        self.free_index = pool.free_index;
        self.cleaned.retain(|id| pool.failed_scale_ups.contains_key(id));
        self.failed_scale_ups = pool.failed_scale_ups;
        self.observe_members(ticket, pool.members, now);
    }
}
