//! What is known of Azure, and when to read it again. It does no I/O and has no clock.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use arm::ErrorKind;
use azure::{Listing, ResourceId, Scope};
use reconcile::{Effect, FailedRead, FreshRead, Observed, Precondition, Reads, Write, backoff};

use crate::errors::{is_outdated, is_refusal, may_have_landed, problem};
use crate::lag::Superseded;

const NETWORK_PERIOD: Duration = Duration::from_secs(60);
/// Listing a scale set's instances draws on a small budget of its own.
const MACHINE_PERIOD: Duration = Duration::from_secs(5 * 60);
const ZONE_PERIOD: Duration = Duration::from_secs(30 * 60);
/// The least time between two lists for fresh reads, so that a burst of them shares one list.
const FRESH_READ_SPACING: Duration = Duration::from_millis(500);
const FIRST_RECHECK: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const LONGEST_LAG_WAIT: Duration = Duration::from_secs(4);
/// The longest that a finished write's read waits for a few other writes in its scope.
const USUAL_LINGER: Duration = Duration::from_secs(2);
/// ARM's bucket of writes refills at this pace.
const WRITE_SPACING: Duration = Duration::from_millis(100);
/// Up to this many written resources are read one by one; more, with one list.
const MOST_SINGLE_READS: usize = 1;

#[derive(Default)]
pub struct Inventory {
    pub observed: Observed,
    scopes: BTreeMap<Scope, Schedule>,
    /// The rechecks so far, and when the next is due.
    fresh_reads: BTreeMap<FreshRead, (u32, Instant)>,
    writes: BTreeMap<ResourceId, SentWrite>,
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

struct SentWrite {
    sent: Instant,
    has_ended: bool,
    /// The ETags that reads have shown while it was under way.
    halfway: BTreeSet<String>,
}

pub struct Read {
    pub scope: Scope,
    /// The resources to read; all of the scope if `None`.
    pub only: Option<Vec<ResourceId>>,
    /// Nothing is waiting for it.
    pub is_routine: bool,
    /// The writes that had ended, and the fresh reads that were asked for, when it started.
    finished: BTreeSet<ResourceId>,
    fresh_reads: Vec<FreshRead>,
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
        self.fresh_reads.retain(|fresh, _| reads.fresh.contains(fresh));
        self.observed.confirmed.retain(|fresh| reads.fresh.contains(fresh));
        for fresh in &reads.fresh {
            let listed = self.scopes.get(&fresh.scope).and_then(|schedule| schedule.listed);
            self.fresh_reads
                .entry(fresh.clone())
                .or_insert((0, listed.map_or(now, |listed| listed + FRESH_READ_SPACING)));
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
        let sent = SentWrite { sent: now, has_ended: false, halfway: BTreeSet::new() };
        self.writes.insert(write.resource.clone(), sent);
        self.observed.pending.insert(write.resource.clone(), write.effect.clone());
    }

    pub fn write_done(
        &mut self,
        resource: &ResourceId,
        result: &arm::Result<()>,
        now: Instant,
    ) -> Option<Effect> {
        let effect = self.observed.pending.get(resource)?.clone();
        let write = self.writes.get_mut(resource)?;
        write.has_ended = true;
        // Writes sent together end together, and one list then shows them all.
        let half = (now - write.sent) / 2;
        let others = self.writes_in(&effect.scope).filter(|(_, write)| !write.has_ended).count();
        // A list waits half as long as the write did, so a long queue costs few lists. It does not outwait the queue.
        let queue = WRITE_SPACING.saturating_mul(others.try_into().unwrap_or(u32::MAX));
        let linger = if others == 0 { Duration::ZERO } else { half.min(queue.max(USUAL_LINGER)) };
        let schedule =
            self.scopes.entry(effect.scope.clone()).or_insert_with(|| Schedule::new(now));
        earlier(&mut schedule.confirm_at, now + linger);

        // A machine's update that fails often leaves its ETag as it was.
        let has_moved = result.as_ref().err().is_none_or(|error| {
            is_outdated(error) || (may_have_landed(error) && !effect.scope.holds_machines())
        });
        if let Some(known) = self.observed.listings.get(&effect.scope).filter(|_| has_moved) {
            self.superseded.add(&effect.scope, resource, known, now);
        }
        // After a deletion that failed, a list without the resource may be from before it was made.
        if effect.deletes && result.is_ok() {
            self.superseded.expect_absence(&effect.scope, resource);
        }

        // Azure may have said no because of something that we have not seen yet.
        let is_refused = result.as_ref().is_err_and(is_refusal);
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
        let for_fresh_reads = self.fresh_reads.iter().filter_map(|(fresh, (_, due))| {
            let schedule = self.scopes.get(&fresh.scope).filter(|schedule| !schedule.is_reading)?;
            Some(schedule.not_before.max(*due))
        });
        self.scopes
            .iter()
            .filter_map(|(scope, schedule)| schedule.due(scope))
            .chain(for_fresh_reads)
            .min()
    }

    pub fn due_reads(&mut self, now: Instant) -> Vec<Read> {
        for (fresh, (_, due)) in self.fresh_reads.iter().filter(|(_, (_, due))| *due <= now) {
            if let Some(schedule) =
                self.scopes.get_mut(&fresh.scope).filter(|schedule| !schedule.is_reading)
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
        let is_written = self.writes_in(&scope).next().is_some();
        let finished = self.writes_in(&scope).filter(|(_, write)| write.has_ended);
        let finished: BTreeSet<_> = finished.map(|(id, _)| id.clone()).collect();
        let schedule = self.scopes.get_mut(&scope)?;
        if !schedule.is_wanted && !is_written {
            self.forget(&scope);
            return None;
        }
        let is_routine = schedule.list_at.is_none() && finished.is_empty();
        let is_whole = schedule.list_at.is_some()
            || schedule.refresh_at(&scope).is_none_or(|due| due <= now)
            || finished.len() > MOST_SINGLE_READS;
        (schedule.is_reading, schedule.confirm_at) = (true, None);
        if is_whole {
            (schedule.list_at, schedule.listed) = (None, Some(now));
        }
        let fresh_reads = self
            .fresh_reads
            .keys()
            .filter(|fresh| is_whole && fresh.scope == scope)
            .cloned()
            .collect();
        Some(Read {
            only: (!is_whole).then(|| finished.iter().cloned().collect()),
            is_routine,
            finished,
            fresh_reads,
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
                    .failed_reads
                    .insert(read.scope, FailedRead { problem: problem(&error), denied });
                return;
            }
        };
        schedule.failures = 0;
        let speaks_for = |id: &ResourceId| {
            read.finished.contains(id) || (read.only.is_none() && !self.writes.contains_key(id))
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
        self.observed.failed_reads.remove(&read.scope);
        for fresh in &read.fresh_reads {
            if let Some((rechecks, due)) = self.fresh_reads.get_mut(fresh) {
                *rechecks += 1;
                *due = now + backoff(FIRST_RECHECK, *rechecks, LONGEST_WAIT);
                self.observed.confirmed.insert(fresh.clone());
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
            self.writes_in(&read.scope).map(|(id, _)| id).filter(|id| !read.finished.contains(id));
        for id in &Vec::from_iter(unfinished.cloned()) {
            if let Some((write, seen)) = self.writes.get_mut(id).zip(found.remove(id)) {
                write.halfway.extend(seen.etag().map(String::from));
            }
            found.extend(known.remove_entry(id));
        }
        for id in &read.finished {
            self.observed.pending.remove(id);
            if let Some(write) = self.writes.remove(id) {
                self.superseded.add_passed(&read.scope, id, write.halfway, &found, now);
            }
            known.remove(id);
        }
        if read.only.is_some() {
            known.append(&mut found);
            found = known;
        }
        self.observed.listings.insert(read.scope, found);
    }

    fn writes_in<'s>(
        &'s self,
        scope: &'s Scope,
    ) -> impl Iterator<Item = (&'s ResourceId, &'s SentWrite)> {
        let pending =
            self.observed.pending.iter().filter(move |(_, effect)| effect.scope == *scope);
        pending.filter_map(|(id, _)| self.writes.get_key_value(id))
    }

    fn forget(&mut self, scope: &Scope) {
        self.scopes.remove(scope);
        self.observed.listings.remove(scope);
        self.observed.failed_reads.remove(scope);
    }
}
