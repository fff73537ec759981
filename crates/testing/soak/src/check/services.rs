//! What each Service has asked for, and what Lazuli reports of it.
//!
//! Between an edit and the report that it is done, Azure may show any version of the Service since the last report.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde_json::Value;

use super::flows::is_at_port;
use super::picture::{Effect, Entry, Owner};
use super::terms::Terms;
use super::{Checker, Promise};
use crate::api::uid;
use crate::ask::Ask;
use crate::json::{address, items};
use crate::traffic::{Frontend, Network};

pub type Records = BTreeMap<Owner, Record>;

pub struct Record {
    pub number: u16,
    pub latest: Ask,
    /// The versions that Azure may show.
    pub versions: Vec<Terms>,
    /// What Azure must come to show. A refused Service that was never applied is owed nothing.
    pub goal: Option<Terms>,
    applied: Option<Terms>,
    /// What Lazuli last applied, and so has in the Service's condition.
    recorded: Option<Terms>,
    /// The ledger may say that an edit after the recorded one is half done.
    is_in_doubt: bool,
    /// The reported addresses, for as long as no edit may change them.
    pub settled: Option<Vec<IpAddr>>,
    pub is_leaving: bool,
    /// A rule to the Nodes has had no machine, and so no entry to tell what it admits, since it last settled.
    pub had_empty_pool: bool,
    /// Azure makes its move impossible, so it is refused with valid settings.
    is_stuck: bool,
}

/// What the controller says of a Service that has addresses.
pub struct Status<'a> {
    pub addresses: &'a [IpAddr],
    pub is_ready: bool,
    /// The Service did not say so already.
    pub is_new: bool,
    pub is_upstream: bool,
}

fn owner(service: &Value) -> Owner {
    Owner::from_str_radix(&uid(service)[..8], 16).unwrap()
}

impl Record {
    /// Upstream keeps no record of what it applied, so those settings are lost once Azure is changed.
    pub fn forget_upstreams_settings(&mut self) {
        if self.applied.is_some() && self.applied != self.recorded {
            self.forget_applied();
        }
    }

    /// With no settings to go back to, a rule that someone has widened keeps what the Service admits now.
    pub fn widen_unrecorded(&mut self, widened: &BTreeSet<&Entry>, network: &Network) {
        let is_hit = |it: &&Terms| {
            widened
                .iter()
                .any(|entry| is_at_port(self, it, entry) || (entry.port == 0 && it.denies_others))
        };
        let hit = self.versions.iter().filter(|_| self.applied.is_none() || self.settled.is_none());
        let present = Terms::of(self.latest, network);
        let open: Vec<_> = hit.filter(is_hit).map(|it| it.widened(network)).collect();
        self.versions.extend(open.iter().flat_map(|it| [*it, it.narrowed_by(&present)]));
    }

    /// Without the ledger, an edit that is half done looks like one that upstream has applied. And
    /// whom upstream admitted on the Nodes shows only in entries, which go with a pool's last Node.
    pub fn lose_ledger(&mut self, lasting: &BTreeSet<Entry>) {
        let shows = |terms: Terms| {
            let mut allowing = lasting.iter().filter(|it| matches!(it.effect, Effect::Admits(_)));
            allowing.any(|entry| is_at_port(self, &terms, entry))
        };
        if self.had_empty_pool && !self.applied.is_some_and(shows) {
            self.forget_upstreams_settings();
        }
        if self.settled.is_none() {
            self.is_in_doubt = true;
            self.forget_applied();
        }
    }

    /// If it is refused, it may go on with what Azure shows or with what its condition records.
    fn forget_applied(&mut self) {
        self.applied = None;
        self.versions.extend(self.recorded.filter(|it| !self.versions.contains(it)));
        if self.latest.is_bad {
            self.goal = None;
        }
    }
}

impl Checker {
    pub fn asked(&mut self, service: &Value, number: u16, ask: Ask) {
        if self.setting.has_several_balancers && !self.machines.endpoints.contains_key(&number) {
            self.move_endpoint(number, number.into());
        }
        let new = || Record {
            number,
            latest: ask,
            versions: Vec::new(),
            goal: None,
            applied: None,
            recorded: None,
            is_in_doubt: false,
            settled: None,
            is_leaving: false,
            had_empty_pool: false,
            is_stuck: false,
        };
        let record = self.services.entry(owner(service)).or_insert_with(new);
        let terms = Terms::of(ask, &self.now.network);
        // Only a rule that is not the recorded one shows that upstream has applied other settings.
        let rule = |it: Option<Terms>| it.map(|it| (it.ask.port, it.ask.is_udp, it.ask.floats));
        let is_alike = record.recorded.is_some()
            && (record.is_in_doubt
                || rule(record.recorded) == rule(record.applied)
                || record.applied.is_some_and(|it| it.narrowed_by(&terms).is_withdrawn));
        // Nor does any record say how far an earlier bad edit has narrowed them.
        if ask.is_bad && (is_alike || record.latest.is_bad) {
            record.latest = ask;
            record.forget_upstreams_settings();
        }
        let narrowed: Vec<_> = record.versions.iter().map(|it| it.narrowed_by(&terms)).collect();
        for version in narrowed.into_iter().chain((!ask.is_bad).then_some(terms)) {
            if !record.versions.contains(&version) {
                record.versions.push(version);
            }
        }
        (record.latest, record.is_stuck) = (ask, false);
        record.is_leaving = !service["metadata"]["deletionTimestamp"].is_null();
        if ask.is_bad {
            record.goal = record.applied.map(|it| it.narrowed_by(&terms));
            return;
        }
        record.goal = Some(terms);
        if record.applied != Some(terms) {
            record.settled = None;
            record.forget_upstreams_settings();
        }
    }

    /// Takes up whether a Service is refused for valid settings, and returns whether that is justified:
    /// its address cannot leave a load balancer on which a neighbour uses it, or someone's probe needs a frontend.
    pub fn refused(&mut self, service: &Value, is_refused: bool) -> bool {
        let owner = owner(service);
        // A neighbour that has settled without a rule must keep its address all the same.
        let neighbours = self.services.iter().filter(|(it, _)| **it != owner);
        let kept: BTreeSet<_> =
            neighbours.flat_map(|(_, it)| it.settled.iter().flatten()).collect();
        let is_shared = |it: &Frontend| {
            let own = self.now.rules_of(owner).filter(|(at, _)| at.address == it.address);
            it.rules.len() > own.count() || kept.contains(&it.address)
        };
        let is_named_after_it = |address| {
            self.parts().iter().any(|it| it.owner() == owner && it.address == Some(address))
        };
        let is_its = |it: &&Frontend| {
            let mut shown = items(&service["status"]["loadBalancer"]["ingress"]);
            shown.any(|shown| address(&shown["ip"]) == Some(it.address))
                || self.now.rules_of(owner).any(|(at, _)| at.address == it.address)
                || (it.rules.is_empty() && is_named_after_it(it.address))
        };
        let all = || self.now.network.frontends.iter();
        // A load balancer with a part of someone else's is no part of ours.
        let is_needed = |it: &Frontend| {
            all().filter(|other| other.balancer == it.balancer).all(|other| is_its(&other))
                && !self.parts().iter().any(|part| part.id.ends_with(&format!("/{}", it.balancer)))
        };
        let has_left_one =
            || self.parts().iter().any(|it| it.is_needed_by_others && it.owner() == owner);
        let is_stuck = is_refused
            && (all().filter(is_its).any(|it| is_shared(it) || is_needed(it)) || has_left_one());
        let Some(record) = self.services.get_mut(&owner) else { return false };
        if is_stuck != record.is_stuck && !record.latest.is_bad && !record.is_leaving {
            let present = Terms::of(record.latest, &self.now.network);
            record.goal = if is_stuck {
                record.applied.map(|it| it.narrowed_by(&present))
            } else {
                Some(present)
            };
            record.versions.push(present);
            (record.is_stuck, record.settled) = (is_stuck, None);
        }
        is_stuck
    }

    pub fn latest_ask(&self, service: &Value) -> Option<Ask> {
        Some(self.services.get(&owner(service))?.latest)
    }

    /// The settings, the number and the address of a settled Service that admits the whole Internet.
    pub fn open_to_all(&self, service: &Value) -> Option<(Ask, u16, IpAddr)> {
        let record = self.services.get(&owner(service))?;
        let ([terms], [address]) = (&record.versions[..], record.settled.as_deref()?) else {
            return None;
        };
        let is_open = *terms == Terms::of(terms.ask, &self.now.network) && !terms.ask.is_internal();
        (is_open && terms.ask.floats).then_some((terms.ask, record.number, *address))
    }

    pub fn addresses_with_empty_pool(&self, service: &Value) -> Vec<IpAddr> {
        let rules = self.now.rules_of(owner(service));
        rules.filter(|(_, rule)| rule.backends.is_empty()).map(|(it, _)| it.address).collect()
    }

    pub fn may_remove_service(&mut self, service: &Value) {
        if let Some(record) = self.services.get_mut(&owner(service)) {
            // A Service that is retyped and typed back may have lost anything in between.
            (record.settled, record.applied, record.goal) = (None, None, None);
            record.is_leaving = true;
        }
    }

    pub fn reported(&mut self, service: &Value, status: &Status<'_>) {
        let owner = owner(service);
        if let Some((promise, what)) = self.judge_report(owner, status) {
            self.broken(promise, format!("a{owner:08x} {what}"));
        }
    }

    fn judge_report(&mut self, owner: Owner, status: &Status<'_>) -> Option<(Promise, String)> {
        let record = self.services.get_mut(&owner).unwrap();
        let addresses = status.addresses;
        if let Some(before) = record.settled.as_ref().filter(|it| *it != addresses) {
            return Some((
                Promise::SparesTheRest,
                format!("moved from {before:?} to {addresses:?}"),
            ));
        }
        if status.is_ready && record.latest.is_bad {
            return Some((
                Promise::OnlyWhatAzureConfirmed,
                "is ready with an invalid setting".into(),
            ));
        }
        let is_news = record.settled.is_none() || record.versions.len() > 1;
        let present = Terms::of(record.latest, &self.now.network);
        let terms = match status.is_ready {
            true => present,
            // Azure too may refuse an edit, and the Service then goes on as it was last applied.
            false => record.applied?.narrowed_by(&present),
        };
        // Upstream may not have seen an edit by hand yet, and then reports what is no longer so.
        let is_outdated =
            status.is_upstream && addresses.iter().any(|it| self.tampered.contains(it));
        record.applied = Some(terms).filter(|it| !is_outdated || record.recorded == Some(*it));
        record.is_in_doubt &= status.is_upstream;
        record.recorded = if status.is_upstream { record.recorded } else { Some(terms) };
        let is_goal = record.goal == Some(terms)
            && (status.is_ready || record.latest.is_bad || record.is_stuck);
        if is_goal && !is_outdated {
            (record.versions, record.had_empty_pool) = (vec![terms], false);
        }
        if is_goal {
            record.settled = Some(addresses.into());
        }
        if !(status.is_new || is_news && is_goal) {
            return None;
        }
        if let Some(what) = self.lack(owner, &terms, addresses, false) {
            return Some((Promise::OnlyWhatAzureConfirmed, format!("is reported, but {what}")));
        }
        let mut flows = self.now.flows.iter().filter(|flow| flow.owner == owner);
        let extra = flows.find(|flow| !self.is_allowed(flow) && !self.is_beyond_control(flow))?;
        Some((Promise::NeverWider, format!("is reported with {extra:?}")))
    }

    pub fn released(&mut self, service: &Value) {
        let owner = owner(service);
        let rule = self.now.rules_of(owner).next().map(|(_, rule)| rule.name.clone());
        if let Some(rule) = rule {
            self.broken(Promise::OnlyWhatAzureConfirmed, format!("released with the rule {rule}"));
        }
        self.services.remove(&owner);
    }
}
