//! One bad Service spares the rest: finding who made Azure refuse a merged write, and setting it aside.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use azure::ResourceId;

use crate::ServiceId;

const FIRST_BACKOFF: Duration = Duration::from_secs(5);
const LONGEST_BACKOFF: Duration = Duration::from_secs(300);
/// Azure may be slow to free an address, so it is asked for this often.
const TRIES_FOR_AN_ADDRESS: u32 = 3;

/// The Services whose changes are left out of a resource's writes.
#[derive(Clone, Debug, Default)]
pub struct Holds {
    strikes: BTreeMap<ServiceId, BTreeMap<ResourceId, Strike>>,
    /// Left out only while the other half of the suspects is tried.
    deferred: BTreeMap<ResourceId, BTreeSet<ServiceId>>,
}

#[derive(Clone, Debug)]
struct Strike {
    why: String,
    /// How often it was refused on its own.
    count: u32,
    /// `None` once the Service may try again.
    until: Option<Instant>,
}

/// Azure's no to a write.
pub struct Refusal<'a> {
    pub resource: &'a ResourceId,
    /// The Services in the write.
    pub suspects: Vec<ServiceId>,
    pub message: &'a str,
    /// The resource is full or refuses everyone, so those who would add to it need not each find out.
    pub is_general: bool,
}

impl Holds {
    /// Narrows the suspects down. `shrinks` tells the Services that only give things up.
    pub fn refused(
        &mut self,
        refusal: Refusal<'_>,
        shrinks: impl Fn(&ServiceId) -> bool,
        now: Instant,
    ) {
        let Refusal { resource, mut suspects, message, is_general } = refusal;
        suspects.sort_by_key(|service| (!shrinks(service), self.count(service, resource)));
        let text = message.to_ascii_lowercase();
        let some = |test: &dyn Fn(&ServiceId) -> bool| -> Vec<ServiceId> {
            suspects.iter().filter(|service| test(service)).cloned().collect()
        };
        let named = some(&|service| text.contains(service.as_str()));
        let repeating = some(&|service| self.strike(service, resource).is_some());
        let innocent = some(&|service| self.strike(service, resource).is_none());

        let culprit = match (&suspects[..], &named[..]) {
            ([only], _) => Some(only),
            (_, [named]) if !is_general => Some(named),
            _ => None,
        };
        if let Some(culprit) = culprit {
            let count = self.count(culprit, resource);
            let backoff = FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(count));
            let why = format!("Azure refused the change to {}: {message}", resource.short());
            let until = Some(now + backoff.min(LONGEST_BACKOFF));
            let others = self.deferred.remove(resource).into_iter().flatten();
            let crowded_out = others.filter(|service| is_general && !shrinks(service));
            for service in crowded_out.chain([culprit.clone()]) {
                let count = self.count(&service, resource) + u32::from(service == *culprit);
                let strike = Strike { why: why.clone(), count, until };
                self.strikes.entry(service).or_default().insert(resource.clone(), strike);
            }
            return;
        }
        // The likelier half waits, so that the others are served first.
        let wait = if !named.is_empty() && named.len() < suspects.len() && !is_general {
            named
        } else if !repeating.is_empty() && !innocent.is_empty() {
            repeating
        } else {
            suspects.split_off(suspects.len() / 2)
        };
        self.deferred.entry(resource.clone()).or_default().extend(wait);
    }

    /// A write went through: its Services are cleared, and the deferred ones have their turn.
    pub fn accepted(&mut self, resource: &ResourceId, services: &BTreeSet<ServiceId>) {
        self.deferred.remove(resource);
        for service in services {
            if let Some(strikes) = self.strikes.get_mut(service) {
                strikes.retain(|id, strike| id != resource || strike.until.is_some());
            }
        }
    }

    /// Ends the trials on resources that nothing is being written to. Returns whether any ended.
    pub fn end_idle_trials(&mut self, is_idle: impl Fn(&ResourceId) -> bool) -> bool {
        let count = self.deferred.len();
        self.deferred.retain(|resource, _| !is_idle(resource));
        self.deferred.len() != count
    }

    /// Lets those try again whose time has come. Returns whether there were any.
    pub fn expire(&mut self, now: Instant) -> bool {
        let strikes = self.strikes.values_mut().flat_map(BTreeMap::values_mut);
        strikes.filter_map(|strike| strike.until.take_if(|until| *until <= now)).count() > 0
    }

    pub fn next_expiry(&self) -> Option<Instant> {
        self.strikes.values().flat_map(BTreeMap::values).filter_map(|strike| strike.until).min()
    }

    /// A Service that was edited, served or deleted starts afresh.
    pub fn forget(&mut self, service: &ServiceId) {
        self.strikes.remove(service);
    }

    /// Why the Service is set aside on `resource`, if it is.
    pub(crate) fn refusal(&self, service: &ServiceId, resource: &ResourceId) -> Option<&str> {
        let strike = self.strike(service, resource)?;
        strike.until.map(|_| strike.why.as_str())
    }

    pub(crate) fn leaves_out(&self, service: &ServiceId, resource: &ResourceId) -> bool {
        self.is_deferred(service, resource) || self.refusal(service, resource).is_some()
    }

    pub(crate) fn is_deferred(&self, service: &ServiceId, resource: &ResourceId) -> bool {
        self.deferred.get(resource).is_some_and(|deferred| deferred.contains(service))
    }

    /// Whether Azure has refused the Service's present settings for `resource` before.
    pub(crate) fn has_strike(&self, service: &ServiceId, resource: &ResourceId) -> bool {
        self.strike(service, resource).is_some()
    }

    /// Whether Azure keeps refusing the Service's change to `resource`, and names the address as it does.
    pub(crate) fn blames_address(
        &self,
        service: &ServiceId,
        resource: &ResourceId,
        address: IpAddr,
    ) -> bool {
        self.strike(service, resource).is_some_and(|strike| {
            let mut words = strike.why.split_whitespace();
            strike.count >= TRIES_FOR_AN_ADDRESS
                && words.any(|it| it.trim_matches([',', '.', '\'', '"']).parse() == Ok(address))
        })
    }

    fn strike(&self, service: &ServiceId, resource: &ResourceId) -> Option<&Strike> {
        self.strikes.get(service)?.get(resource)
    }

    fn count(&self, service: &ServiceId, resource: &ResourceId) -> u32 {
        self.strike(service, resource).map_or(0, |strike| strike.count)
    }
}
