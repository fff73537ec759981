//! Pod ranges. The Nodes themselves are the record of what is taken.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use azure::model::{AvailabilitySet, ScaleSet, Tags};
use azure::{Name, ResourceId, Scope};
use ipnet::IpNet;

use reconcile::{Blocked, Family, Provider, Step, refuse, wait};

use crate::host::Host;
use crate::memory::Allocations;
use crate::plan::Plan;
use crate::round::Round;

const NO_RANGE: &str = "CIDRNotAvailable";

#[derive(Clone, Debug)]
pub struct RangeSettings {
    /// At most one of each family. A Node gets a part of each, in this order.
    pub cluster: Vec<IpNet>,
    pub withheld: Vec<IpNet>,
    pub mask_ipv4: u8,
    pub mask_ipv6: u8,
    /// The cloud allocator: a tag on a Node's set may override the masks.
    pub reads_tags: bool,
}

pub(crate) fn plan(round: &mut Round, settings: &RangeSettings, plan: &mut Plan) {
    let waiting: Vec<_> = round.hosts.iter().filter(|host| host.pod_ranges.is_none()).collect();
    // Which range a late patch holds is unknown, so none is handed out until all are void.
    let contested = waiting.iter().filter(|host| round.cluster.contested.contains(&host.uid));
    let fenced = contested.map(|host| plan.edit(host, |edit| edit.fences = true)).count();
    if fenced > 0 || waiting.is_empty() {
        return;
    }
    match &plan.unread_table {
        Some(Blocked::Refuse(why)) => {
            let why = format!("no pod range is known to be free of a route: {}", why.message);
            return waiting.iter().for_each(|host| plan.warn(host, NO_RANGE, why.clone()));
        }
        Some(Blocked::Wait(_)) => return,
        None => {}
    }
    let Allocations { promised, next } = &round.memory.allocations;
    let cluster = round.cluster;
    let held = || cluster.hosts.values().flat_map(Host::ranges);
    let taken = || held().chain(promised.values().flatten()).chain(&settings.withheld);
    // A Node can register with a range, such as one that is restored from a backup.
    let in_use: Vec<_> = settings.cluster.iter().map(|it| Space::new(*it, held(), None)).collect();
    let is_in_use = |range| in_use.iter().any(|space| space.has_taken_from(range));
    // Pods may still run in a range whose route is left, so it is kept for a Node of the same name.
    let left = plan.orphaned.as_ref().map(|(it, _)| it.ranges.clone()).unwrap_or_default();
    let mut former: BTreeMap<&Name, Vec<IpNet>> = BTreeMap::new();
    for whole in &settings.cluster {
        let others = Space::new(*whole, taken(), None);
        for (range, node) in
            left.iter().filter(|(it, _)| whole.contains(*it) && !others.has_taken_from(it))
        {
            let ranges = former.entry(node).or_default();
            if !ranges.iter().any(|it| whole.contains(it)) {
                ranges.push(*range);
            }
        }
    }
    former.retain(|_, ranges| ranges.len() == settings.cluster.len());
    // A write under way may be adding a departed Node's route, which the table does not show yet.
    let may_hide_routes = plan.orphaned.as_ref().is_some_and(|(it, _)| !it.is_at_rest);
    let memory = round.memory;
    let hidden = || memory.route_owners.ranges().filter(|_| may_hide_routes);
    let taken = || taken().chain(left.keys()).chain(hidden());
    let mut spaces: Vec<_> = (settings.cluster.iter())
        .map(|whole| Space::new(*whole, taken(), next.get(&Family::of(whole.addr())).copied()))
        .collect();
    for host in waiting {
        let ranges = match promised.get(&host.uid) {
            Some(ranges) if !ranges.iter().any(is_in_use) => Ok(ranges.clone()),
            _ => match former.remove(&Name::from(host.name.as_str())) {
                Some(ranges) => Ok(ranges),
                None => allocate(round, settings, host, &mut spaces),
            },
        };
        match ranges {
            Ok(ranges) => plan.edit(host, |edit| edit.pod_ranges = Some(ranges)),
            Err(blocked) => plan.report_blocked(host, NO_RANGE, blocked),
        }
    }
    plan.next_ranges = spaces.iter().map(|it| (Family::of(it.whole.addr()), it.next)).collect();
}

/// One range of every family, or none at all.
fn allocate(
    round: &mut Round,
    settings: &RangeSettings,
    host: &Host,
    spaces: &mut [Space],
) -> Step<Vec<IpNet>> {
    let tags = if settings.reads_tags { set_tags(round, host)? } else { None };
    let mut ranges = Vec::new();
    for space in spaces.iter() {
        let (key, usual) = match Family::of(space.whole.addr()) {
            Family::V4 => ("kubernetesNodeCIDRMaskIPV4", settings.mask_ipv4),
            Family::V6 => ("kubernetesNodeCIDRMaskIPV6", settings.mask_ipv6),
        };
        let fits =
            |mask: &u8| (space.whole.prefix_len()..=space.whole.max_prefix_len()).contains(mask);
        let tagged =
            tags.as_ref().and_then(|(scope, tags)| Some((scope, tags.get(&Name::from(key))?)));
        let mask = match tagged {
            Some((scope, text)) => match text.trim().parse().ok().filter(fits) {
                Some(mask) => mask,
                None => {
                    let why =
                        format!("the tag {key} is {text:?}, which does not fit {}", space.whole);
                    return round.view.refuse_if_confirmed(scope, key, why);
                }
            },
            None => usual,
        };
        match Some(mask).filter(fits).and_then(|mask| space.find(mask)) {
            Some(range) => ranges.push(range),
            None => return refuse(format!("{} has no free /{mask}", space.whole)),
        }
    }
    spaces.iter_mut().zip(&ranges).for_each(|(space, range)| space.take(range));
    Ok(ranges)
}

/// The tags of a Node's scale set or availability set, and where they were read.
fn set_tags<'a>(round: &mut Round<'a>, host: &Host) -> Step<Option<(Scope, &'a Tags)>> {
    let id = match &host.provider {
        Provider::Azure(id) if host.is_managed => id,
        Provider::Unset if host.is_managed => {
            return wait("it has no provider ID");
        }
        _ => return Ok(None),
    };
    let of_scale_set = |round: &mut Round<'a>, set: &ResourceId| {
        let scope = Scope::ScaleSets(set.group());
        let found = round.existing::<ScaleSet>(&scope, set)?;
        Ok(found.tags.as_ref().map(|tags| (scope, tags)))
    };
    if let Some(set) = id.parent() {
        return of_scale_set(round, &set);
    }
    let vm = &round.vm(id)?.properties;
    match (&vm.virtual_machine_scale_set, &vm.availability_set) {
        (Some(set), _) => of_scale_set(round, &set.id),
        (None, Some(set)) => {
            let scope = Scope::AvailabilitySets(set.id.group());
            let found = round.existing::<AvailabilitySet>(&scope, &set.id)?;
            Ok(found.tags.as_ref().map(|tags| (scope, tags)))
        }
        (None, None) => Ok(None),
    }
}

/// One of the cluster's ranges, with addresses as numbers.
struct Space {
    whole: IpNet,
    /// The first and the last address of each taken part. No two overlap.
    taken: BTreeMap<u128, u128>,
    next: u128,
}

fn bounds(range: &IpNet) -> (u128, u128) {
    match range {
        IpNet::V4(it) => (it.network().to_bits().into(), it.broadcast().to_bits().into()),
        IpNet::V6(it) => (it.network().to_bits(), it.broadcast().to_bits()),
    }
}

impl Space {
    fn new<'r>(whole: IpNet, taken: impl Iterator<Item = &'r IpNet>, next: Option<u128>) -> Self {
        let overlapping = taken.filter(|it| whole.contains(*it) || it.contains(&whole));
        let taken = IpNet::aggregate(&overlapping.copied().collect()).iter().map(bounds).collect();
        Self { whole, taken, next: next.unwrap_or(bounds(&whole).0) }
    }

    fn find(&self, mask: u8) -> Option<IpNet> {
        let hosts = u128::MAX.unbounded_shr(u32::from(128 - self.whole.max_prefix_len() + mask));
        let first =
            self.gap(self.next, hosts).or_else(|| self.gap(bounds(&self.whole).0, hosts))?;
        let address = match self.whole {
            IpNet::V4(_) => IpAddr::from(Ipv4Addr::from_bits(first.try_into().ok()?)),
            IpNet::V6(_) => IpAddr::from(Ipv6Addr::from_bits(first)),
        };
        IpNet::new(address, mask).ok()
    }

    /// The start of the first free block at or after `from`. `hosts` has the block's host bits set.
    fn gap(&self, mut from: u128, hosts: u128) -> Option<u128> {
        loop {
            let first = from.checked_add(hosts)? & !hosts;
            if first | hosts > bounds(&self.whole).1 {
                return None;
            }
            match self.taken.range(..=first | hosts).next_back() {
                Some((_, last)) if *last >= first => from = last.checked_add(1)?,
                _ => return Some(first),
            }
        }
    }

    fn has_taken_from(&self, range: &IpNet) -> bool {
        let (first, last) = bounds(range);
        self.whole.contains(range)
            && self.taken.range(..=last).next_back().is_some_and(|(_, end)| *end >= first)
    }

    fn take(&mut self, range: &IpNet) {
        let (first, last) = bounds(range);
        self.taken.insert(first, last);
        self.next = last.saturating_add(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take_all(whole: &str, taken: &[&str], masks: &[u8]) -> Vec<String> {
        let taken: Vec<IpNet> = taken.iter().map(|range| range.parse().unwrap()).collect();
        let mut space = Space::new(whole.parse().unwrap(), taken.iter(), None);
        let mut next = |mask: &u8| space.find(*mask).inspect(|range| space.take(range));
        masks.iter().map(|mask| next(mask).map_or("none".into(), |it| it.to_string())).collect()
    }

    #[test]
    fn mixed_sizes_are_aligned_and_gaps_are_filled_last() {
        assert_eq!(
            take_all("10.0.0.0/22", &["10.0.2.7/32", "fd00::/8"], &[25, 24, 24, 24, 25, 25, 25]),
            [
                "10.0.0.0/25",
                "10.0.1.0/24",
                "10.0.3.0/24",
                "none",
                "10.0.0.128/25",
                "10.0.2.128/25",
                "none"
            ]
        );
    }

    #[test]
    fn the_edges_of_the_address_space_hold() {
        assert_eq!(take_all("10.0.0.0/16", &["10.0.0.0/8", "10.0.0.0/24"], &[24]), ["none"]);
        assert_eq!(take_all("::/0", &[], &[0, 128]), ["::/0", "none"]);
        assert_eq!(take_all("::/0", &[], &[1, 1, 1]), ["::/1", "8000::/1", "none"]);
        assert_eq!(take_all("255.255.255.255/32", &[], &[32, 32]), ["255.255.255.255/32", "none"]);
        assert_eq!(take_all("fd00::/8", &["fd00::/9"], &[120]), ["fd80::/120"]);
    }
}
