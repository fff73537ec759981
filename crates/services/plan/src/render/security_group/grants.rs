//! The entries that the Services get, and which Services lack one.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use foldhash::HashSet;
use reconcile::Family;

use super::deciders::{Deciders, Say};
use crate::advance::Keeps;
use crate::assign::Assignment;
use crate::observe::{Destination, ObservedRule, floats};
use crate::pools::Fill;
use crate::security_rule::{Shape, Verdict};

pub struct Grants<'d, 'a> {
    deciders: &'d Deciders<'a>,
    /// The addresses on which a Service relies on Azure's default rules, which a deny-all entry would override.
    open_by_default: HashSet<IpAddr>,
    pub entries: BTreeMap<Shape, BTreeSet<IpAddr>>,
    pub lacking: BTreeMap<usize, bool>,
}

impl<'d, 'a> Grants<'d, 'a> {
    pub fn new(deciders: &'d Deciders<'a>) -> Self {
        let (entries, lacking) = Default::default();
        Self { deciders, open_by_default: open_by_default(deciders), entries, lacking }
    }

    pub fn grant_asked(&mut self, service: usize) {
        let Deciders { group, progress, roles, .. } = self.deciders;
        let say = roles[service].say;
        for flow in &progress[service].flows {
            for shape in &flow.shapes {
                if say == Say::Full || (say == Say::Closes && shape.is_guard()) {
                    self.grant(service, shape, &flow.addresses);
                } else if !flow.entries().all(|(shape, address)| group.has(shape, address)) {
                    self.lacking.entry(service).or_default();
                }
            }
        }
    }

    /// Adds the entries for those of the addresses that are of the shape's family.
    pub fn grant(&mut self, service: usize, shape: &Shape, addresses: &[IpAddr]) {
        let Deciders { group, ownership, .. } = self.deciders;
        let (mut all, mut whole, mut lacks) = (Vec::new(), Vec::new(), None);
        let is_granted =
            |it: &IpAddr| Family::of(*it) == shape.family && !self.gives_way(service, *it);
        for address in addresses.iter().copied().filter(is_granted) {
            let is_node = ownership.is_node(address);
            if shape.verdict == Verdict::Deny && !is_node && self.may_deny_every_port(address) {
                whole.push(address);
            } else {
                all.push(address);
            }
            if !group.has(shape, address) {
                lacks = Some(lacks == Some(true) || !is_node);
            }
        }
        if let Some(is_off_the_nodes) = lacks {
            let is_drift = is_off_the_nodes || self.is_gone_from_all_nodes(service, shape);
            *self.lacking.entry(service).or_default() |= is_drift;
        }
        if !whole.is_empty() {
            self.entries.entry(Shape::deny_all(shape.family)).or_default().extend(whole);
        }
        match self.entries.get_mut(shape) {
            Some(granted) => granted.extend(all),
            None if all.is_empty() => {}
            None => drop(self.entries.insert(shape.clone(), all.into_iter().collect())),
        }
    }

    /// A denial on a Node comes with its probes, since the node port may have passed to a Service that is probed there.
    pub fn admit_probes(&mut self, service: usize, denial: &Shape, addresses: &[IpAddr]) {
        let mut nodes = addresses.to_vec();
        nodes.retain(|it| self.deciders.ownership.is_node(*it));
        denial.for_probes().iter().for_each(|shape| self.grant(service, shape, &nodes));
    }

    /// Upstream denies every port of any address, and such an entry stays. The other ports of an additional
    /// address are its owner's, so we add none there.
    fn may_deny_every_port(&self, address: IpAddr) -> bool {
        let Deciders { group, ownership, .. } = self.deciders;
        !self.open_by_default.contains(&address)
            && (ownership.holders(address).next().is_some()
                || group.rules_at(address).any(ObservedRule::denies_all))
    }

    /// Whether no rule has the shape although the Service's pool has had members. A new Node cannot explain that.
    fn is_gone_from_all_nodes(&self, service: usize, shape: &Shape) -> bool {
        let mut shapes = self.deciders.group.rules.iter().filter_map(|it| it.shape.as_ref());
        let mut pools =
            self.deciders.pools.all.values().filter(|pool| pool.users.contains(&service));
        !shapes.any(|it| {
            it.family == shape.family && shape.ports.iter().any(|port| it.covers(shape, *port))
        }) && pools.any(|pool| pool.fill == Fill::Confirmed)
    }

    /// A Service that only names an address must not keep its holders from closing and releasing it.
    fn gives_way(&self, service: usize, address: IpAddr) -> bool {
        let Deciders { services, progress, ownership, .. } = self.deciders;
        let claim = &services[service].claim;
        let is_done = |(position, it): (usize, &Assignment<'_>)| {
            progress[position].is_retiring
                && it.target().is_none_or(|target| target.held_addresses().all(|it| it != address))
        };
        claim.additional_addresses.contains(&address)
            && !claim.addresses.contains(&address)
            && ownership.holders(address).next().is_some()
            && ownership.holders(address).all(is_done)
    }
}

fn open_by_default(deciders: &Deciders<'_>) -> HashSet<IpAddr> {
    let mut addresses = HashSet::default();
    for (service, role) in deciders.services.iter().zip(&deciders.roles) {
        if let Some(target) = service.target().filter(|it| !it.desired().access.needs_rules()) {
            addresses.extend(target.held_addresses());
        }
        if role.keeps != Keeps::Everything || service.observed.is_absent {
            continue;
        }
        let applied = service.service().applied.as_ref().map(|it| &*it.revision.desired);
        let was_open = !applied.unwrap_or(service.service().asked()).access.needs_rules();
        // One that only waits for a read counts as it did before, with or without a rule.
        addresses.extend(service.service().reported.iter().filter(|_| was_open));
        for (rule, frontend) in service.observed.rules() {
            let has_no_entry = |at: IpAddr| {
                !deciders
                    .has_entry(Destination::Frontend(at), &service.observed.backend_ports(rule))
            };
            let is_private = floats(rule) && frontend.ip().is_none();
            addresses.extend(
                frontend.address.filter(|at| was_open || (is_private && has_no_entry(*at))),
            );
        }
    }
    addresses
}
