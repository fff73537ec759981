//! Promises 3 to 5 at each state of Azure: no traffic that nobody asked for, and none lost that is owed.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::picture::{Effect, Entry, Flow, Owner, Picture, can_reach};
use super::services::Record;
use super::terms::Terms;
use super::{Checker, Promise};
use crate::ask::CLIENTS;
use crate::traffic::{Frontend, Packet};
use crate::world::BALANCERS;

impl Checker {
    /// Notes the addresses whose rules someone else has changed.
    pub(super) fn note_tampering(&mut self, before: &Picture) {
        let rules = |it: &Picture| -> BTreeSet<_> {
            let frontends = it.network.frontends.iter();
            frontends
                .flat_map(|it| it.rules.iter().map(|rule| (it.address, rule.name.clone())))
                .collect()
        };
        let flows =
            before.flows.symmetric_difference(&self.now.flows).map(|it| it.packet.destination);
        let entries =
            before.entries.symmetric_difference(&self.now.entries).map(|it| it.destination);
        let unruled = (&rules(before) - &rules(&self.now)).into_iter().map(|(address, _)| address);
        let tampered: BTreeSet<_> = flows.chain(entries).chain(unruled).collect();
        let is_on_nodes = tampered.iter().any(|it| self.now.machine_at(*it).is_some());
        let lost_denials =
            before.entries.difference(&self.now.entries).filter(|it| it.effect == Effect::Denies);
        let widened: BTreeSet<_> =
            self.now.entries.difference(&before.entries).chain(lost_denials).collect();
        for record in self.services.values_mut() {
            if is_on_nodes || record.settled.iter().flatten().any(|it| tampered.contains(it)) {
                record.forget_upstreams_settings();
            }
            record.widen_unrecorded(&widened, &self.now.network);
        }
        self.tampered.extend(tampered);
    }

    /// Azure tells nobody of an edit, so its addresses are not judged until Lazuli has put them right.
    fn is_tampered(&self, flow: &Flow) -> bool {
        flow.backend.iter().chain([&flow.packet.destination]).any(|it| self.tampered.contains(it))
    }

    pub(super) fn is_beyond_control(&self, flow: &Flow) -> bool {
        // Azure puts a new instance in its scale set's pools before anyone can know its address and deny it.
        let is_newborn = flow.backend.is_some_and(|it| self.machines.is_newborn(it))
            && self.now.network.is_inside(flow.packet.source)
            && !self.now.flows.contains(&Flow { backend: None, ..*flow });
        let is_to_nothing = flow.backend.is_some_and(|it| self.now.machine_at(it).is_none());
        is_newborn || is_to_nothing || self.is_tampered(flow)
    }

    pub(super) fn check_traffic(&mut self, before: &Picture) {
        for (owner, record) in &mut self.services {
            record.had_empty_pool |=
                self.now.rules_of(*owner).any(|(_, it)| !it.floats && it.backends.is_empty());
        }
        if let Some((promise, what)) = self.widening(before).or_else(|| self.loss(before)) {
            self.broken(promise, what);
        }
    }

    fn widening(&self, before: &Picture) -> Option<(Promise, String)> {
        let now = &self.now;
        let flow = (now.flows.difference(&before.flows))
            .find(|flow| !self.is_allowed(flow) && !self.is_beyond_control(flow));
        let entry = now.entries.difference(&before.entries).find(|entry| {
            let Effect::Admits(client) = entry.effect else { return false };
            // No packet from outside the virtual network arrives at an internal frontend.
            let is_harmless = |it: &Terms| {
                it.allowed.has(client) || (it.ask.is_internal() && !now.network.is_inside(client))
            };
            let has_reason = |record: &Record| {
                record.versions.iter().any(|it| is_at_port(record, it, entry) && is_harmless(it))
            };
            !self.tampered.contains(&entry.destination) && !self.services.values().any(has_reason)
        });
        let released = before.held.difference(&now.held).find(|address| {
            now.entries
                .iter()
                .any(|it| it.destination == **address && matches!(it.effect, Effect::Admits(_)))
        });
        let what = flow.map(|flow| format!("nobody asked for {flow:?}"));
        let what = what.or(entry.map(|entry| format!("nobody asked for {entry:?}")));
        Some((
            Promise::NeverWider,
            what.or(released.map(|it| format!("{it} was released while open")))?,
        ))
    }

    fn loss(&self, before: &Picture) -> Option<(Promise, String)> {
        let promise = |record: &Record| match record.latest.is_bad {
            true => Promise::BadEditBreaksNothing,
            false => Promise::SparesTheRest,
        };
        for (owner, record) in &self.services {
            let Some(addresses) = &record.settled else { continue };
            if let Some(address) = addresses.iter().find(|it| !self.now.held.contains(it)) {
                return Some((
                    promise(record),
                    format!("{address} was taken from a settled Service"),
                ));
            }
            let unprobed = self.unprobed(*owner, &self.now).filter(|it| {
                let was_probed = self.unprobed(*owner, before).is_none();
                was_probed && !self.machines.may_have_left(*it) && !self.tampered.contains(it)
            });
            if let Some(backend) = unprobed {
                return Some((
                    promise(record),
                    format!("the probe of a{owner:08x} no longer reaches {backend}"),
                ));
            }
        }
        before.flows.difference(&self.now.flows).find_map(|flow| {
            let record = self.services.get(&flow.owner).filter(|it| it.settled.is_some())?;
            let is_owed = |terms: &Terms| {
                terms.owed.has(flow.packet.source)
                    && (terms.ask.floats || flow.backend.is_some())
                    && terms.covers(record.number, flow, &before.network)
            };
            // A restriction whose sources Azure rejects closes.
            let present = Terms::of(record.latest, &before.network);
            let may_close = self.has_refused_entries
                && record.versions.iter().any(|it| it.narrowed_by(&present).owed != it.owed);
            if may_close || self.is_tampered(flow) || !record.versions.iter().all(is_owed) {
                return None;
            }
            let frontend =
                before.network.frontends.iter().find(|it| it.address == flow.packet.destination)?;
            let broken = match flow.backend {
                Some(it)
                    if !self.is_backend(
                        record,
                        record.goal.as_ref().or(record.versions.first())?,
                        frontend,
                        it,
                    ) =>
                {
                    return None;
                }
                // A pool with only UDP rules has no probe, and so cannot drain.
                Some(it) if self.machines.is_marked(it) && flow.packet.protocol == "Udp" => {
                    return None;
                }
                Some(it) if self.machines.is_braked(it) => Promise::DeleteOnEvidence,
                Some(it) if self.machines.may_have_left(it) || self.machines.is_newborn(it) => {
                    return None;
                }
                _ => promise(record),
            };
            Some((broken, format!("a settled Service lost {flow:?}")))
        })
    }

    /// A backend of the Service that its health probe cannot reach.
    fn unprobed(&self, owner: Owner, azure: &Picture) -> Option<IpAddr> {
        azure.rules_of(owner).find_map(|(_, rule)| {
            let mut machines =
                rule.backends.iter().copied().filter(|it| azure.machine_at(*it).is_some());
            machines.find(|it| !azure.network.admits_probe(rule, *it))
        })
    }

    /// Whether the machine with this address must be behind the frontend.
    fn is_backend(
        &self,
        record: &Record,
        terms: &Terms,
        frontend: &Frontend,
        address: IpAddr,
    ) -> bool {
        let Some((name, _)) = self.now.machine_at(address) else { return false };
        if !self.setting.has_several_balancers {
            return true;
        }
        if terms.ask.is_local {
            return self.machines.is_steady_endpoint(record.number, name);
        }
        BALANCERS
            .iter()
            .any(|(balancer, set)| frontend.balancer.starts_with(balancer) && name.contains(set))
    }

    /// What the addresses lack of the terms. With `is_final` every machine counts, and nothing is excused.
    pub(super) fn lack(
        &self,
        owner: Owner,
        terms: &Terms,
        addresses: &[IpAddr],
        is_final: bool,
    ) -> Option<String> {
        let (record, ask, network) = (&self.services[&owner], &terms.ask, &self.now.network);
        if addresses.len() != 1 + usize::from(ask.is_dual_stack) {
            return Some(format!("its addresses are {addresses:?}"));
        }
        if terms.is_withdrawn {
            return self
                .now
                .rules_of(owner)
                .next()
                .map(|(_, it)| format!("{} leads to a node port that it lost", it.name));
        }
        let (protocol, port) = (ask.protocol(), ask.ports(record.number).0);
        for &destination in addresses.iter().filter(|it| is_final || !self.tampered.contains(it)) {
            let mut rules = self.now.rules_of(owner);
            let Some((frontend, rule)) =
                rules.find(|(it, rule)| it.address == destination && rule.port == port)
            else {
                return Some(format!("{destination}:{port} has no rule"));
            };
            if rule.backends.is_empty() {
                if !is_final && self.was_just_emptied(&frontend.balancer) {
                    continue;
                }
                return Some(format!("the pool behind {destination} is empty"));
            }
            // The way back of a refused Service may be barred, since a load balancer's last frontend must stay.
            let cannot_return = || {
                record.latest.is_bad
                    && self
                        .parts()
                        .iter()
                        .any(|it| it.is_needed_by_others && it.address == Some(destination))
            };
            let is_misplaced = ask.balancer.is_some_and(|it| {
                !frontend.balancer.starts_with(BALANCERS[it].0) && !cannot_return()
            }) || ask.pinned_address().is_some_and(|it| it != destination)
                || ask.is_internal() == frontend.is_public;
            if is_misplaced
                || (rule.floats, rule.backend_port) != (ask.floats, ask.backend_port(record.number))
            {
                return Some(format!(
                    "{} on {} at {destination} is not as asked",
                    rule.name, frontend.balancer
                ));
            }
            let machines = self.now.machines.values().flat_map(|it| it.addresses.iter().copied());
            let mut backends: Vec<_> =
                machines.filter(|it| it.is_ipv4() == destination.is_ipv4()).collect();
            backends.retain(|it| self.is_backend(record, terms, frontend, *it));
            if is_final
                && self.setting.has_several_balancers
                && ask.is_local
                && backends != rule.backends
            {
                return Some(format!(
                    "its pool has {:?}, and its endpoints are on {backends:?}",
                    rule.backends
                ));
            }
            let sources = CLIENTS
                .iter()
                .filter(|it| terms.owed.has(**it) && can_reach(network, **it, destination));
            for &source in sources {
                let packet = Packet { source, destination, protocol, port };
                let flow = |backend| Flow { owner, packet, backend };
                let arrives = |it: &IpAddr| self.now.flows.contains(&flow(Some(*it)));
                // Before the end one machine is enough, since others may be joining or leaving.
                let is_in_doubt =
                    |it: &IpAddr| self.tampered.contains(it) || self.machines.may_have_left(*it);
                if !rule.backends.iter().any(|it| arrives(it) || (!is_final && is_in_doubt(it))) {
                    return Some(format!("{packet:?} reaches no machine"));
                }
                if let Some(backend) = backends.iter().find(|it| is_final && !arrives(it)) {
                    return Some(format!("{packet:?} does not reach {backend}"));
                }
            }
        }
        let unprobed =
            self.unprobed(owner, &self.now).filter(|it| is_final || !self.tampered.contains(it));
        unprobed.map(|backend| format!("its probe does not reach {backend}"))
    }

    pub(super) fn is_allowed(&self, flow: &Flow) -> bool {
        let Some(record) = self.services.get(&flow.owner) else { return false };
        let (number, network) = (record.number, &self.now.network);
        let covering = record.versions.iter().filter(|it| it.covers(number, flow, network));
        // A security rule cannot tell two load-balancing rules with one destination and port apart. So an old
        // rule, or that of a force-deleted Service, admits whomever the port's next user does.
        let heirs =
            self.services.values().filter(|it| it.number == number).flat_map(|it| &it.versions);
        covering.into_iter().any(|old| {
            let has_its_port = |new: &Terms| {
                let is_pinned =
                    old.ask.floats && new.ask.floats && new.ask.pinned_address().is_some();
                old.shares_node_port_with(new) || (is_pinned && new.covers(number, flow, network))
            };
            let source = flow.packet.source;
            old.allowed.has(source)
                || heirs.clone().any(|new| has_its_port(new) && new.allowed.has(source))
        })
    }
}

pub fn is_at_port(record: &Record, terms: &Terms, entry: &Entry) -> bool {
    (terms.ask.protocol(), terms.ask.backend_port(record.number)) == (entry.protocol, entry.port)
}
