//! What a plan changes for clients: who gains a way in, who loses one, and which addresses go.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;

use reconcile::{Family, ServiceId};
use serde::{Deserialize, Serialize};
use services_plan::Outcome;

use super::guard::Guard;
use super::links;
use super::reach::{Moment, Reach};
use super::rehearsal::Rehearsal;
use super::sources::Sources;
use crate::words::some_of;
use services_trace::tags::{INTERNET, VIRTUAL_NETWORK};

/// Packets from some sources to one port of a Service.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Flow {
    /// `namespace/name`.
    pub service: String,
    pub address: String,
    /// Whether the address is a public one.
    pub public: bool,
    pub protocol: String,
    pub port: u16,
    /// Ranges and service tags, or who may use a private link service.
    pub sources: Vec<String>,
    /// The parts of `sources` for which nothing changes.
    pub except: Vec<String>,
}

/// An address at which a Service is no longer found.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LostAddress {
    pub service: String,
    pub address: String,
    /// No public IP or frontend keeps it, so Azure may give it to someone else.
    pub released: bool,
}

pub struct Traffic {
    pub exposes: Vec<Flow>,
    pub closes: Vec<Flow>,
    pub lost_addresses: Vec<LostAddress>,
    /// The security group at the end.
    pub guard: Guard,
}

impl Traffic {
    pub fn of(rehearsal: &Rehearsal) -> Self {
        let replica = &rehearsal.replica;
        let listed = replica.observed.listings.values().flat_map(|listing| listing.values());
        let resources: BTreeMap<_, _> = listed.map(|it| (it.id(), it)).collect();
        let mut start = Moment { resources: resources.clone(), proxies: &rehearsal.proxies_before };
        for (id, touch) in &replica.touched {
            match &touch.before {
                Some(resource) => start.resources.insert(id, resource),
                None => start.resources.remove(id),
            };
        }
        let end = Moment { resources, proxies: &rehearsal.proxies };
        let groups = [&start, &end].into_iter().filter_map(Moment::security_group);
        let sources = Sources::new(rehearsal.virtual_network.as_ref(), groups);
        let [before, after] = [&start, &end].map(|it| it.reach(rehearsal, &sources));
        Self {
            exposes: [
                only_in(&after, &before, &sources, rehearsal),
                links::only_in([&end, &start], &after, rehearsal),
            ]
            .concat(),
            closes: [
                only_in(&before, &after, &sources, rehearsal),
                links::only_in([&start, &end], &before, rehearsal),
            ]
            .concat(),
            lost_addresses: lost_addresses([&before, &after], &end.addresses(), rehearsal),
            guard: after.guard,
        }
    }
}

fn only_in(one: &Reach, other: &Reach, sources: &Sources, rehearsal: &Rehearsal) -> Vec<Flow> {
    let mut flows = Vec::new();
    // Naming ranges is slow, and the ports of a Service come in a row and mostly share theirs.
    let mut last_named = None;
    for (listener, admitted) in &one.listeners {
        let only =
            other.listeners.get(listener).map_or(admitted.clone(), |it| admitted.without(it));
        let service = rehearsal.start.services.get(&listener.service);
        let Some(service) = service.filter(|_| !only.is_empty()) else { continue };
        let key = (only, listener.is_public, Family::of(listener.address));
        let names = match last_named.take() {
            Some((last, names)) if last == key => names,
            _ => sources.name(&key.0, key.1, key.2),
        };
        let [sources, except] = names.clone();
        last_named = Some((key, names));
        flows.push(Flow {
            service: service.key.to_string(),
            address: listener.address.to_string(),
            public: listener.is_public,
            protocol: listener.protocol.clone(),
            port: listener.port,
            sources,
            except,
        });
    }
    // What the whole Internet gains or loses comes first, since a summary shows only the first few.
    flows.sort_by_cached_key(|it| (!it.is_of_internet(), it.service.clone()));
    flows
}

fn lost_addresses(
    reaches: [&Reach; 2],
    held: &BTreeSet<IpAddr>,
    rehearsal: &Rehearsal,
) -> Vec<LostAddress> {
    let [before, after] = reaches.map(|reach| -> BTreeSet<(&ServiceId, IpAddr)> {
        reach.listeners.keys().map(|it| (&it.service, it.address)).collect()
    });
    let services = &rehearsal.start.services;
    let reported = services.values().flat_map(|it| it.reported.iter().map(|at| (&it.id, *at)));
    let mut lost = Vec::new();
    for (id, address) in &(&before | &reported.collect()) - &after {
        let Some((service, report)) = services.get(id).zip(rehearsal.report(id)) else { continue };
        let kept = report.addresses().unwrap_or(&service.reported);
        if report.outcome == Outcome::Released || !kept.contains(&address) {
            let (service, released) = (service.key.to_string(), !held.contains(&address));
            lost.push(LostAddress { service, address: address.to_string(), released });
        }
    }
    lost.sort_by(|a, b| a.service.cmp(&b.service));
    lost
}

impl Flow {
    pub fn is_of_internet(&self) -> bool {
        self.sources.iter().any(|it| it == INTERNET)
    }
}

impl fmt::Display for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { service, address, protocol, port, .. } = self;
        let sources = some_of(self.sources.iter().map(|source| match source.as_str() {
            INTERNET => "the Internet",
            VIRTUAL_NETWORK => "the virtual network",
            other => other,
        }));
        write!(f, "Service {service} at {address}, {protocol} port {port}, from {sources}")?;
        match self.except.is_empty() {
            true => Ok(()),
            false => write!(f, " outside {}", some_of(&self.except)),
        }
    }
}

impl fmt::Display for LostAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fate = if self.released { "goes back to Azure" } else { "stays reserved" };
        write!(f, "Service {} loses {}, which {fate}", self.service, self.address)
    }
}
