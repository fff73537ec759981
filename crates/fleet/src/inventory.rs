//! What is known of Azure, and when to read it again. It does no I/O and has no clock.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use arm::ErrorKind;
use azure::model::State;
use azure::{Listing, ResourceId, Scope};
use plan::{Doubt, Effect, Observed, Precondition, Reads, Trouble, Write};

use crate::backoff;
use crate::lag::Superseded;

const NETWORK_PERIOD: Duration = Duration::from_secs(60);
/// Listing a scale set's instances draws on a small budget of its own.
const MACHINE_PERIOD: Duration = Duration::from_secs(5 * 60);
const ZONE_PERIOD: Duration = Duration::from_secs(30 * 60);
/// The least time between two lists for doubts, so that a burst of them shares reads.
const DOUBT_SPACING: Duration = Duration::from_millis(500);
const FIRST_RECHECK: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const LONGEST_LAG_WAIT: Duration = Duration::from_secs(4);
/// The longest that a finished write's read waits for other writes in its scope.
const LONGEST_LINGER: Duration = Duration::from_secs(2);
/// Up to this many written resources are read one by one; more, with one list.
const MOST_SINGLE_READS: usize = 1;

#[derive(Default)]
pub struct Inventory {
    pub observed: Observed,
    scopes: BTreeMap<Scope, Schedule>,
    /// The rechecks so far, and when the next is due.
    doubts: BTreeMap<Doubt, (u32, Instant)>,
    flights: BTreeMap<ResourceId, Flight>,
    superseded: Superseded,
}

struct Schedule {
    is_wanted: bool,
    is_reading: bool,
    /// Its ETags have probably moved.
    is_suspect: bool,
    /// A list that something is waiting for.
    list_at: Option<Instant>,
    /// A read of what was just written.
    confirm_at: Option<Instant>,
    listed: Option<Instant>,
    /// Replaces the usual time between two lists.
    period: Option<Duration>,
    failures: u32,
    /// The reads in a row that did not show our last write yet.
    lags: u32,
    not_before: Instant,
}

struct Flight {
    sent: Instant,
    end: Option<End>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    Succeeded,
    /// Someone else wrote first, so whatever has changed is their doing.
    Preempted,
    Failed,
}

pub struct Read {
    pub scope: Scope,
    /// The resources to read; all of the scope if `None`.
    pub only: Option<Vec<ResourceId>>,
    /// Nothing is waiting for it.
    pub is_routine: bool,
    /// The writes that had ended, and the doubts that were raised, when it started.
    landed: BTreeSet<ResourceId>,
    doubts: Vec<Doubt>,
    started: Instant,
}

pub enum Reading {
    Resources(Listing),
    Zones(Vec<String>),
}

fn earlier(slot: &mut Option<Instant>, time: Instant) {
    *slot = Some(slot.map_or(time, |set| set.min(time)));
}

impl Schedule {
    fn new(now: Instant) -> Self {
        Self {
            is_wanted: false,
            is_reading: false,
            is_suspect: false,
            list_at: Some(now),
            confirm_at: None,
            listed: None,
            period: None,
            failures: 0,
            lags: 0,
            not_before: now,
        }
    }

    fn refresh_at(&self, scope: &Scope) -> Option<Instant> {
        let period = match scope {
            Scope::Zones => ZONE_PERIOD,
            _ if scope.holds_machines() => MACHINE_PERIOD,
            _ => NETWORK_PERIOD,
        };
        self.listed.map(|listed| listed + self.period.unwrap_or(period))
    }

    fn due(&self, scope: &Scope) -> Option<Instant> {
        let times = [self.list_at, self.confirm_at, self.refresh_at(scope)];
        times
            .into_iter()
            .flatten()
            .min()
            .map(|due| due.max(self.not_before))
            .filter(|_| !self.is_reading)
    }
}

impl Inventory {
    pub fn follow(&mut self, reads: &Reads, now: Instant) {
        for scope in &reads.scopes {
            self.scopes.entry(scope.clone()).or_insert_with(|| Schedule::new(now));
        }
        self.scopes
            .iter_mut()
            .for_each(|(scope, schedule)| schedule.is_wanted = reads.scopes.contains(scope));
        self.doubts.retain(|doubt, _| reads.doubts.contains(doubt));
        self.observed.confirmed.retain(|doubt| reads.doubts.contains(doubt));
        for doubt in &reads.doubts {
            let listed = self.scopes.get(&doubt.scope).and_then(|schedule| schedule.listed);
            self.doubts
                .entry(doubt.clone())
                .or_insert((0, listed.map_or(now, |listed| listed + DOUBT_SPACING)));
        }
    }

    /// Whether the write's ETag is likely to hold. If not, its scope is read first.
    pub fn is_fresh_for(&mut self, write: &Write, now: Instant) -> bool {
        let Some(schedule) = self.scopes.get_mut(&write.effect.scope) else { return true };
        let is_stale = schedule.is_suspect && matches!(write.precondition, Precondition::Etag(_));
        if is_stale && !schedule.is_reading {
            earlier(&mut schedule.list_at, now);
        }
        !is_stale
    }

    pub fn read_every(&mut self, scope: &Scope, period: Duration) {
        if let Some(schedule) = self.scopes.get_mut(scope) {
            schedule.period = Some(period);
        }
    }

    pub fn distrust(&mut self) {
        self.scopes.values_mut().for_each(|schedule| schedule.is_suspect = true);
    }

    pub fn sent(&mut self, write: &Write, now: Instant) {
        self.flights.insert(write.resource.clone(), Flight { sent: now, end: None });
        if write.effect.deletes {
            self.superseded.expect_absence(&write.effect.scope, &write.resource);
        }
        self.observed.pending.insert(write.resource.clone(), write.effect.clone());
    }

    pub fn landed(
        &mut self,
        resource: &ResourceId,
        result: &arm::Result<()>,
        now: Instant,
    ) -> Option<Effect> {
        let effect = self.observed.pending.get(resource)?.clone();
        let flight = self.flights.get_mut(resource)?;
        flight.end = Some(match result {
            Ok(()) => End::Succeeded,
            Err(error) if error.status().is_some_and(|it| it.as_u16() == 412) => End::Preempted,
            Err(_) => End::Failed,
        });
        // Writes sent together end together, and one list then shows them all.
        let linger = ((now - flight.sent) / 2).min(LONGEST_LINGER);
        let is_last = !self.flights_in(&effect.scope).any(|(_, flight)| flight.end.is_none());
        let schedule =
            self.scopes.entry(effect.scope.clone()).or_insert_with(|| Schedule::new(now));
        earlier(&mut schedule.confirm_at, if is_last { now } else { now + linger });

        let may_have_moved = result.as_ref().map_or_else(
            |error| error.status().is_none_or(|it| it.as_u16() == 412 || it.is_server_error()),
            |()| true,
        );
        // A machine's update that fails often leaves its ETag as it was.
        let has_moved = if effect.scope.holds_machines() { result.is_ok() } else { may_have_moved };
        if let Some(known) = self.observed.listings.get(&effect.scope).filter(|_| has_moved) {
            self.superseded.add(&effect.scope, resource, known, now);
        }

        // Azure may have said no because of something that we have not seen yet.
        let is_refused = result.as_ref().is_err_and(crate::is_refusal);
        for (scope, schedule) in &mut self.scopes {
            schedule.is_suspect |= effect.disturbs.contains(scope);
            let may_explain = *scope != Scope::Zones && (effect.deletes || !scope.holds_machines());
            if is_refused && may_explain && !effect.scope.holds_machines() {
                earlier(&mut schedule.list_at, now);
            }
        }
        Some(effect)
    }

    pub fn next_read(&self) -> Option<Instant> {
        let for_doubts = self.doubts.iter().filter_map(|(doubt, (_, due))| {
            let schedule = self.scopes.get(&doubt.scope).filter(|schedule| !schedule.is_reading)?;
            Some(schedule.not_before.max(*due))
        });
        self.scopes
            .iter()
            .filter_map(|(scope, schedule)| schedule.due(scope))
            .chain(for_doubts)
            .min()
    }

    pub fn due_reads(&mut self, now: Instant) -> Vec<Read> {
        for (doubt, (_, due)) in self.doubts.iter().filter(|(_, (_, due))| *due <= now) {
            if let Some(schedule) =
                self.scopes.get_mut(&doubt.scope).filter(|schedule| !schedule.is_reading)
            {
                earlier(&mut schedule.list_at, *due);
            }
        }
        let due = self
            .scopes
            .iter()
            .filter(|(scope, schedule)| schedule.due(scope).is_some_and(|due| due <= now));
        let due: Vec<Scope> = due.map(|(scope, _)| scope.clone()).collect();
        due.into_iter().filter_map(|scope| self.start_read(scope, now)).collect()
    }

    fn start_read(&mut self, scope: Scope, now: Instant) -> Option<Read> {
        let is_written = self.flights_in(&scope).next().is_some();
        let landed = self.flights_in(&scope).filter(|(_, flight)| flight.end.is_some());
        let landed: BTreeSet<_> = landed.map(|(id, _)| id.clone()).collect();
        let schedule = self.scopes.get_mut(&scope)?;
        if !schedule.is_wanted && !is_written {
            self.forget(&scope);
            return None;
        }
        let is_routine = schedule.list_at.is_none() && landed.is_empty();
        let is_whole = schedule.list_at.is_some()
            || schedule.refresh_at(&scope).is_none_or(|due| due <= now)
            || landed.len() > MOST_SINGLE_READS;
        (schedule.is_reading, schedule.confirm_at) = (true, None);
        if is_whole {
            (schedule.list_at, schedule.listed) = (None, Some(now));
        }
        let doubts =
            self.doubts.keys().filter(|doubt| is_whole && doubt.scope == scope).cloned().collect();
        Some(Read {
            only: (!is_whole).then(|| landed.iter().cloned().collect()),
            is_routine,
            landed,
            doubts,
            started: now,
            scope,
        })
    }

    pub fn read_done(&mut self, read: Read, result: arm::Result<Reading>, now: Instant) {
        let Some(schedule) = self.scopes.get_mut(&read.scope) else { return };
        schedule.is_reading = false;
        let reading = match result {
            Ok(reading) => reading,
            Err(error) => {
                schedule.failures += 1;
                schedule.not_before = now + backoff(FIRST_RETRY, schedule.failures, LONGEST_WAIT);
                earlier(&mut schedule.list_at, now);
                let denied = matches!(error.kind(), ErrorKind::Denied | ErrorKind::Refused)
                    && error.status().is_some();
                self.observed
                    .troubles
                    .insert(read.scope, Trouble { message: error.to_string(), denied });
                return;
            }
        };
        schedule.failures = 0;
        let speaks_for = |id: &ResourceId| {
            read.landed.contains(id) || (read.only.is_none() && !self.flights.contains_key(id))
        };
        if let Reading::Resources(found) = &reading
            && self.superseded.is_in(&read.scope, found, speaks_for, read.started)
        {
            tracing::debug!(scope = %read.scope, "a read lags behind");
            // Lists of machines have a small budget, and a write may leave a machine's ETag as it was.
            let is_sparing = read.scope.holds_machines();
            schedule.lags = if is_sparing { schedule.lags + 1 } else { 0 };
            schedule.not_before = now + backoff(FIRST_RETRY, schedule.lags, LONGEST_LAG_WAIT);
            let is_single = is_sparing && read.only.is_some();
            let again = if is_single { &mut schedule.confirm_at } else { &mut schedule.list_at };
            return earlier(again, now);
        }
        schedule.lags = 0;
        // Even if a write ended meanwhile: under a stream of them no read would ever count.
        schedule.is_suspect &= read.only.is_some();
        self.observed.troubles.remove(&read.scope);
        for doubt in &read.doubts {
            if let Some((rechecks, due)) = self.doubts.get_mut(doubt) {
                *rechecks += 1;
                *due = now + backoff(FIRST_RECHECK, *rechecks, LONGEST_WAIT);
                self.observed.confirmed.insert(doubt.clone());
            }
        }
        match reading {
            Reading::Zones(zones) => self.observed.zones = Some(zones),
            Reading::Resources(found) => self.store(read, found, now),
        }
    }

    fn store(&mut self, read: Read, mut found: Listing, now: Instant) {
        let is_first = !self.observed.listings.contains_key(&read.scope);
        let mut known = self.observed.listings.remove(&read.scope).unwrap_or_default();
        if read.only.is_none() && !is_first {
            self.superseded.learn(&read.scope, &known, &found, now);
        }
        // The read may have caught these halfway.
        let unfinished =
            self.flights_in(&read.scope).map(|(id, _)| id).filter(|id| !read.landed.contains(id));
        for id in unfinished {
            found.remove(id);
            found.extend(known.remove_entry(id));
        }
        for id in &read.landed {
            let (effect, before) = (self.observed.pending.remove(id), known.remove(id));
            let has_failed = self.flights.remove(id).is_some_and(|it| it.end == Some(End::Failed));
            if has_failed && found.get(id).is_some_and(|it| it.state() == State::Failed) {
                let before = before.filter(|before| before.state() == State::Succeeded);
                self.observed.before_failure.extend(before.map(|it| (id.clone(), it)));
                let addresses = effect.into_iter().flat_map(|effect| effect.addresses);
                self.observed.attempted.entry(id.clone()).or_default().extend(addresses);
            }
        }
        if read.only.is_some() {
            known.append(&mut found);
            found = known;
        }
        let elsewhere = &self.observed.listings;
        self.observed.before_failure.retain(|id, _| match found.get(id) {
            Some(resource) => resource.state() != State::Succeeded,
            None => elsewhere.values().any(|listing| listing.contains_key(id)),
        });
        self.observed.attempted.retain(|id, _| self.observed.before_failure.contains_key(id));
        self.observed.listings.insert(read.scope, found);
    }

    fn flights_in<'s>(
        &'s self,
        scope: &'s Scope,
    ) -> impl Iterator<Item = (&'s ResourceId, &'s Flight)> {
        let pending =
            self.observed.pending.iter().filter(move |(_, effect)| effect.scope == *scope);
        pending.filter_map(|(id, _)| self.flights.get_key_value(id))
    }

    fn forget(&mut self, scope: &Scope) {
        self.scopes.remove(scope);
        self.observed.listings.remove(scope);
        self.observed.troubles.remove(scope);
    }
}
