//! What must hold once all is calm, and once every Service is gone.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use serde_json::Value;

use super::Checker;
use super::flows::is_at_port;
use super::picture::{Effect, Entry, Owner, Part, entries};
use super::services::Record;
use super::terms::Terms;
use crate::json::{of_type, text};
use crate::ledgers::Ledgers;
use crate::meddling::OTHER_CLUSTERS_ADDRESS;
use crate::traffic::Network;

/// An orphan that has been reported for this long is not going to be removed.
const ORPHAN_PATIENCE: Duration = Duration::from_secs(10 * 60);

/// What Azure had when a ledger was lost. It may stay as an orphan.
#[derive(Default)]
pub struct Untracked {
    entries: BTreeSet<(IpAddr, u16)>,
    parts: BTreeSet<String>,
    /// When each of the parts was first reported as an orphan.
    reported: BTreeMap<String, Duration>,
}

impl Checker {
    /// `azure` shows the writes that are still running too.
    pub fn ledger_lost(&mut self, azure: &[Value]) {
        self.note(|| "the controller starts without its latest ledgers".into());
        let coming = entries(&Network::of(azure));
        let all = coming.iter().chain(&self.now.entries);
        self.untracked.entries.extend(all.map(|it| (it.destination, it.port)));
        let lasting = &coming & &self.now.entries;
        self.services.values_mut().for_each(|it| it.lose_ledger(&lasting));
        self.untracked.parts.extend(Part::all(azure, &BTreeSet::new()).into_iter().map(|it| it.id));
    }

    pub(super) fn parts(&self) -> Vec<Part> {
        Part::all(&self.mirror.resources, &self.untracked.parts)
    }

    /// How Azure differs from what the Services ask for.
    pub fn unserved(&self) -> Option<String> {
        let parts = self.parts();
        let mut records = self.services.iter().filter(|(_, it)| !it.is_leaving);
        let fault = records
            .find_map(|(owner, it)| Some(format!("a{owner:08x}: {}", self.fault_of(*owner, it)?)));
        fault.or_else(|| self.stray_entry()).or_else(|| {
            parts.iter().find(|it| self.is_stray(it)).map(|it| format!("{} is left", it.id))
        })
    }

    /// Notes that the controller reports an orphan. Returns whether it must still be removed.
    pub fn reported_orphan(&mut self, name: &str) -> bool {
        let (ending, now) = (format!("/{}", name.to_ascii_lowercase()), self.elapsed());
        let mut parts = self.parts();
        parts.retain(|it| it.id.ends_with(&ending));
        for part in parts.iter().filter(|it| self.untracked.parts.contains(&it.id)) {
            self.untracked.reported.entry(part.id.clone()).or_insert(now);
        }
        !parts.iter().any(|it| self.may_stay(it))
    }

    fn may_stay(&self, part: &Part) -> bool {
        // Nothing but the ledger leads to another resource group, so nobody can report what is there.
        let is_out_of_sight = !part.id.starts_with("rg/")
            && self.untracked.parts.contains(&part.id)
            && !self.untracked.reported.contains_key(&part.id);
        let is_reported = self.untracked.reported.iter().any(|(id, since)| {
            id.starts_with(&part.id) && self.elapsed() > *since + ORPHAN_PATIENCE
        });
        part.is_needed_by_others || is_out_of_sight || is_reported
    }

    /// What the autoscaler has left of an agent pool's machine, or of its own deployments.
    pub fn scaling_leftover(&self) -> Option<String> {
        let names =
            |collection| of_type(&self.mirror.resources, collection).map(|it| text(&it["name"]));
        let has_machine = |name: &str| {
            name.rsplit_once('-').is_some_and(|(it, _)| self.now.machines.contains_key(it))
        };
        let parts = names("networkInterfaces").chain(names("disks"));
        let mut left = parts
            .filter(|it| it.starts_with("k8s-") && !has_machine(it))
            .chain(names("deployments").filter(|it| it.starts_with("lazuli-delete")));
        left.next().map(|name| format!("the autoscaler left {name}"))
    }

    /// What is left once there are no Services and no volumes.
    pub fn leftover(&self, ledgers: &Ledgers) -> Option<String> {
        let disk = || self.now.disk_sizes.keys().find(|id| id.contains("/pvc-")).cloned();
        let mut records = ledgers.services.iter().chain(&ledgers.nodes);
        let record = records.find(|(key, value)| !self.is_record_needed(key, value));
        self.unserved()
            .or_else(disk)
            .or(record.map(|(key, value)| format!("the ledger keeps {key} = {value}")))
    }

    /// A record must be about something that is still there.
    fn is_record_needed(&self, key: &str, value: &str) -> bool {
        let (_, subject) = key.split_once(':').unwrap_or_default();
        let mut ids = self.mirror.resources.iter().filter_map(|it| it["id"].as_str());
        let is_its_orphan = |part: &Part| self.may_stay(part) && part.id.contains(subject);
        // The brake's count runs for an hour.
        value.contains("counted")
            || subject.parse().is_ok_and(|it| self.now.machine_at(it).is_some())
            || ids.any(|id| id.eq_ignore_ascii_case(subject))
            || self.parts().iter().any(is_its_orphan)
    }

    /// A refused Service that was never applied may keep any of its versions, narrowed by its restrictions.
    fn final_terms(&self, record: &Record) -> Vec<Terms> {
        let present = Terms::of(record.latest, &self.now.network);
        match record.goal {
            _ if record.is_leaving => Vec::new(),
            Some(goal) => vec![goal],
            None => record.versions.iter().map(|it| it.narrowed_by(&present)).collect(),
        }
    }

    fn fault_of(&self, owner: Owner, record: &Record) -> Option<String> {
        let all = self.final_terms(record);
        let extra = self.now.flows.iter().filter(|flow| flow.owner == owner).find(|flow| {
            let is_reported =
                record.settled.as_ref().is_none_or(|it| it.contains(&flow.packet.destination));
            let allows = |it: &Terms| {
                // Versions that share a node port share its entries.
                let admits = |other: &Terms| {
                    (other == it || other.shares_node_port_with(it))
                        && other.allowed.has(flow.packet.source)
                };
                it.covers(record.number, flow, &self.now.network) && all.iter().any(admits)
            };
            !is_reported || !all.iter().any(allows)
        });
        if let Some(flow) = extra {
            return Some(format!("nobody asks for {flow:?}"));
        }
        match (&record.goal?, &record.settled) {
            (goal, Some(addresses)) => self.lack(owner, goal, addresses, true),
            (_, None) => Some("it has no address for its last applied settings".into()),
        }
    }

    fn stray_entry(&self) -> Option<String> {
        let theirs: IpAddr = OTHER_CLUSTERS_ADDRESS.parse().unwrap();
        let is_asked_for = |entry: &Entry| {
            let is_node = self.now.machine_at(entry.destination).is_some();
            self.services.values().any(|record| {
                let has_address = record
                    .settled
                    .as_ref()
                    .map_or(self.now.held.contains(&entry.destination), |it| {
                        it.contains(&entry.destination)
                    });
                let is_there = |it: &Terms| if it.ask.floats { has_address } else { is_node };
                self.final_terms(record)
                    .iter()
                    .any(|it| is_there(it) && asks_for(record, it, entry))
            })
        };
        let mut ours = self.now.entries.iter().filter(|it| it.destination != theirs);
        let is_untracked = |it: &Entry| {
            // A denial of all ports becomes one of each when a neighbour needs the others open.
            let ports = [it.port].into_iter().chain((it.effect == Effect::Denies).then_some(0));
            ports.into_iter().any(|port| self.untracked.entries.contains(&(it.destination, port)))
        };
        let stray = ours.find(|it| !is_untracked(it) && !is_asked_for(it));
        stray.map(|entry| format!("nobody asks for {entry:?}"))
    }

    fn is_stray(&self, part: &Part) -> bool {
        if self.may_stay(part) {
            return false;
        }
        let mut living = self.services.values().filter(|it| !it.is_leaving);
        // A shared frontend keeps the name of its first Service.
        if part.id.contains("/frontendipconfigurations/") || part.address.is_some() {
            let is_used = |it: &Record| match (&it.settled, part.address) {
                (Some(addresses), Some(address)) => addresses.contains(&address),
                _ => true,
            };
            return !living.any(is_used);
        }
        // A public IP is a Service's by its tag, so a namesake that has not settled keeps it, address or not.
        let inherits = |it: &Record| {
            it.settled.is_none() && part.tagged_with.contains(&format!("default/s{}", it.number))
        };
        match self.services.get(&part.owner()).filter(|it| !it.is_leaving) {
            Some(_) => false,
            None if living.clone().any(inherits) => false,
            None if part.owner() == 0 || part.id.contains("/privatelinkservices/") => {
                living.next().is_none()
            }
            None => true,
        }
    }
}

/// Whether the terms call for such an entry, on whichever address.
fn asks_for(record: &Record, terms: &Terms, entry: &Entry) -> bool {
    let has_port = is_at_port(record, terms, entry) && !terms.is_withdrawn;
    match entry.effect {
        Effect::Admits(client) => {
            // Without settings to go back to, a new denial spares what the default rules admitted so far.
            let was_open = record.goal.is_none()
                && terms.ask.is_internal()
                && terms.denies_others
                && record.latest.names(client);
            has_port && terms.needs_entries() && (terms.owed.has(client) || was_open)
        }
        // With no settings to go back to, a port that any version may have denied may stay closed.
        _ if has_port && record.goal.is_none() => {
            record.had_empty_pool || record.versions.iter().any(|it| it.denies_others)
        }
        Effect::AdmitsProbes => terms.denies_others,
        Effect::Denies => terms.denies_others && (has_port || entry.port == 0),
    }
}
