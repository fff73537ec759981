//! One bad item spares the rest: finding whose change made Azure refuse a merged write, and setting it aside.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use azure::ResourceId;

use crate::backoff::backoff;
use crate::problem::{Problem, Step, refuse, wait};

const FIRST_BACKOFF: Duration = Duration::from_secs(5);
const LONGEST_BACKOFF: Duration = Duration::from_secs(300);

/// The items whose changes are left out of a resource's writes.
#[derive(Clone, Debug)]
pub struct Quarantine<Item> {
    strikes: BTreeMap<Item, BTreeMap<ResourceId, Strike>>,
    /// The halves that are left out while the other suspects are tried. The last one is next.
    deferred: BTreeMap<ResourceId, Vec<BTreeSet<Item>>>,
}

/// Azure's refusal of one item's change to one resource.
#[derive(Clone, Debug)]
pub struct Strike {
    pub problem: Problem,
    /// How often the change was refused on its own.
    pub count: u32,
    /// `None` once the item may try again.
    until: Option<Instant>,
}

/// Azure's no to a write.
pub struct Refusal<'a, Item> {
    pub resource: &'a ResourceId,
    /// The items in the write.
    pub suspects: Vec<Item>,
    pub problem: &'a Problem,
    /// The resource is full or refuses everyone, so those who would add to it need not each find out.
    pub is_general: bool,
}

impl<Item> Default for Quarantine<Item> {
    fn default() -> Self {
        Self { strikes: BTreeMap::new(), deferred: BTreeMap::new() }
    }
}

impl<Item: Ord + Clone + ToString> Quarantine<Item> {
    /// Narrows the suspects down. `shrinks` tells the items that only give things up.
    pub fn refused(
        &mut self,
        refusal: Refusal<'_, Item>,
        shrinks: impl Fn(&Item) -> bool,
        now: Instant,
    ) {
        let Refusal { resource, mut suspects, problem, is_general } = refusal;
        suspects.sort_by_key(|item| (!shrinks(item), self.count(item, resource)));
        let some = |test: &dyn Fn(&Item) -> bool| -> Vec<Item> {
            suspects.iter().filter(|item| test(item)).cloned().collect()
        };
        let named = some(&|item| !is_general && problem.mentions(&item.to_string()));
        let repeating = some(&|item| self.strike(item, resource).is_some());
        if let ([culprit], _) | (_, [culprit]) = (&suspects[..], &named[..]) {
            let failures = self.count(culprit, resource) + 1;
            let until = Some(now + backoff(FIRST_BACKOFF, failures, LONGEST_BACKOFF));
            let others = self.deferred.remove(resource).into_iter().flatten().flatten();
            let crowded_out = others.filter(|item| is_general && !shrinks(item));
            for item in crowded_out.chain([culprit.clone()]) {
                let count = self.count(&item, resource) + u32::from(item == *culprit);
                let strike = Strike { problem: problem.clone(), count, until };
                self.strikes.entry(item).or_default().insert(resource.clone(), strike);
            }
            return;
        }
        // The likelier part waits, so that the others are served first.
        let is_a_part = |part: &Vec<Item>| (1..suspects.len()).contains(&part.len());
        let likelier = [named, repeating].into_iter().find(is_a_part);
        let deferred = likelier.unwrap_or_else(|| suspects.split_off(suspects.len() / 2));
        self.deferred.entry(resource.clone()).or_default().push(deferred.into_iter().collect());
    }

    /// A write went through: its items are cleared, and the half that was deferred last has its turn.
    pub fn accepted(&mut self, resource: &ResourceId, items: &BTreeSet<Item>) {
        // A write that carried nobody's change, such as a repair, clears no suspect.
        if let Some(halves) = self.deferred.get_mut(resource).filter(|_| !items.is_empty()) {
            halves.pop();
        }
        self.deferred.retain(|_, halves| !halves.is_empty());
        for item in items {
            if let Some(strikes) = self.strikes.get_mut(item) {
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

    /// Lets those try again whose time has come.
    pub fn expire(&mut self, now: Instant) {
        for strike in self.strikes.values_mut().flat_map(BTreeMap::values_mut) {
            strike.until.take_if(|until| *until <= now);
        }
    }

    pub fn next_expiry(&self) -> Option<Instant> {
        self.strikes.values().flat_map(BTreeMap::values).filter_map(|strike| strike.until).min()
    }

    /// An item that was edited or deleted starts afresh.
    pub fn forget(&mut self, item: &Item) {
        self.strikes.remove(item);
    }

    /// Passes unless the item's change to `resource` is set aside.
    pub fn admit(&self, item: &Item, resource: &ResourceId) -> Step<()> {
        if let Some(strike) = self.strike(item, resource).filter(|it| it.until.is_some()) {
            let action = format!("Azure refused the change to {}", resource.short());
            return refuse(strike.problem.during(action));
        }
        if self.deferred.get(resource).into_iter().flatten().any(|half| half.contains(item)) {
            return wait(format!("finding out which change to {} Azure refuses", resource.short()));
        }
        Ok(())
    }

    /// Azure's latest refusal of the item's change, also after the item may try again.
    pub fn strike(&self, item: &Item, resource: &ResourceId) -> Option<&Strike> {
        self.strikes.get(item)?.get(resource)
    }

    /// Whether any change of the item's was refused, or waits for its turn.
    pub fn concerns(&self, item: &Item) -> bool {
        self.strikes.get(item).is_some_and(|strikes| !strikes.is_empty())
            || self.deferred.values().flatten().any(|half| half.contains(item))
    }

    fn count(&self, item: &Item, resource: &ResourceId) -> u32 {
        self.strike(item, resource).map_or(0, |strike| strike.count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::problem::Blocked;

    /// Sends merged writes until none is left. Returns how many it took, and who was refused.
    fn isolate(items: u32, culprit: u32, quoted: &str) -> (usize, Vec<u32>) {
        let (resource, now) = (ResourceId::default(), Instant::now());
        let problem = Problem { quoted: quoted.into(), ..Problem::default() };
        let mut quarantine = Quarantine::default();
        let (mut waiting, mut writes) = (BTreeSet::from_iter(100..100 + items), 0);
        loop {
            let is_admitted = |item: &u32| quarantine.admit(item, &resource).is_ok();
            let batch: BTreeSet<_> = waiting.iter().copied().filter(is_admitted).collect();
            if batch.contains(&culprit) {
                let suspects = batch.into_iter().collect();
                let refusal =
                    Refusal { resource: &resource, suspects, problem: &problem, is_general: false };
                quarantine.refused(refusal, |_| false, now);
            } else if !batch.is_empty() {
                quarantine.accepted(&resource, &batch);
                waiting.retain(|item| !batch.contains(item));
            } else {
                let is_refused =
                    |it: &u32| matches!(quarantine.admit(it, &resource), Err(Blocked::Refuse(_)));
                assert!(waiting.iter().all(is_refused));
                return (writes, waiting.into_iter().collect());
            }
            writes += 1;
        }
    }

    #[test]
    fn halving_finds_any_culprit_in_twice_the_logarithm() {
        for culprit in 100..164 {
            let (writes, refused) = isolate(64, culprit, "");
            assert!(writes <= 2 * 6 + 2 && refused == [culprit], "{writes} {refused:?}");
        }
    }

    #[test]
    fn a_culprit_that_azure_names_costs_one_refusal() {
        assert_eq!(isolate(64, 117, "rule 117 is wrong"), (2, vec![117]));
    }
}
