//! Dropping what no rule needs any more.

use std::collections::BTreeSet;
use std::net::IpAddr;

use azure::Name;
use azure::model::{self, Pool};
use foldhash::HashSet;

use super::Draft;
use crate::planner::built::{Balancer, Holding, Seat};
use crate::planner::case::Case;
use crate::planner::frontend::Anchor;
use crate::planner::{names, private_link, public_ip};
use crate::{Family, ServiceId};

impl<'a> Draft<'_, 'a> {
    /// Drops the probes, pools and frontends that the remaining rules do not need.
    pub(super) fn drop_unused(&mut self) {
        let Some(built) = self.built else { return };
        let rules = &self.resource.properties.rules;
        let named = |name: fn(&model::RuleProperties) -> &str| -> HashSet<Name> {
            rules.iter().map(|rule| name(&rule.properties).into()).collect()
        };
        let probes = named(model::RuleProperties::probe_name);
        let mut pools = named(model::RuleProperties::pool_name);
        let mut frontends = named(model::RuleProperties::frontend_name);
        for half in self.served.iter().flat_map(|(_, target)| &target.halves) {
            pools.insert(half.pool.clone());
            frontends.insert(half.frontend.name.clone());
        }

        for case in self.cases {
            let holding = case.holding_on(self.id);
            // Without a holding it could only have left a frontend that has no rules.
            if holding.is_none() && !built.has_idle_seat {
                continue;
            }
            if !self.may_tidy(case) {
                if holding.is_some() && !case.is_kept() {
                    case.wait("building it on its new load balancer");
                }
                continue;
            }
            for probe in holding
                .iter()
                .flat_map(|holding| &holding.probes)
                .filter(|probe| !probes.contains(&probe.name))
            {
                if self.may_change(case) {
                    self.edit(case).probes.edit().retain(|it| it.name != probe.name);
                }
            }
            for pool in holding.map(|holding| self.local_pools(case, holding)).unwrap_or_default() {
                if !pools.contains(&pool) && self.may_change(case) {
                    self.edit(case).pools.edit().retain(|it| it.name != pool);
                }
            }
            // An old frontend, and what hangs on it, waits until the new one is confirmed.
            if case.target().is_some_and(|target| !target.is_built && !target.moves()) {
                continue;
            }
            for seat in self.traced_seats(case, built) {
                let name = &seat.frontend.name;
                if !frontends.contains(name) && self.may_drop(case, seat) && self.may_change(case) {
                    self.edit(case).frontends.edit().retain(|it| it.name != *name);
                }
            }
        }
        let shared = Name::from(names::SHARED_PROBE);
        if !self.changed.is_empty() && !probes.contains(&shared) {
            self.resource.to_mut().properties.probes.edit().retain(|probe| probe.name != shared);
        }
    }

    /// The Service's own pools. The name alone proves nothing: `egress/pool` does not own `egress-pool`.
    fn local_pools(&self, case: &Case<'a>, holding: &Holding<'a>) -> Vec<Name> {
        let parts = &self.resource.properties;
        let is_its = |pool: &Name| {
            let is_cluster_pool = Family::BOTH
                .iter()
                .any(|family| names::cluster_pool(self.round.settings, *family) == *pool);
            let is_used = holding.rules.iter().any(|rule| pool == rule.properties.pool_name());
            let awaits_rules = holding.rules.is_empty() && !self.round.config.balancers.is_empty();
            (is_used || awaits_rules) && !is_cluster_pool && !parts.has_other_use_for(pool)
        };
        let named = Family::BOTH.map(|family| names::local_pool(case.service, family));
        named.into_iter().filter(|pool| parts.pool(pool).is_some() && is_its(pool)).collect()
    }

    /// Its frontends, and those that it shared and has already taken its rules off.
    fn traced_seats(&self, case: &Case<'a>, built: &'a Balancer<'a>) -> Vec<&'a Seat<'a>> {
        let mut seats =
            case.holding_on(self.id).map(|holding| holding.seats.clone()).unwrap_or_default();
        let footprint = &case.service.footprint;
        let pins = footprint.pinned_addresses.iter().copied();
        let is_current = |address: &IpAddr| {
            case.target().is_some_and(|it| it.addresses().any(|now| now == *address))
        };
        let left: BTreeSet<IpAddr> =
            case.former_addresses(self.round).chain(pins).filter(|it| !is_current(it)).collect();
        if left.is_empty() && case.target().is_some() {
            return seats;
        }
        let anchors = left.iter().flat_map(|address| Anchor::all_at(self.round, *address));
        for anchor in anchors.chain(footprint.pinned_ips.iter().cloned().map(Anchor::Ip)) {
            let held = anchor
                .holder(self.round)
                .filter(|(host, seat)| host.id() == built.id() && seat.rules.is_empty());
            seats.extend(
                held.filter(|_| self.round.is_named_as_ours(self.id)).map(|(_, seat)| seat),
            );
        }
        seats
    }

    fn may_drop(&self, case: &Case<'a>, seat: &Seat<'a>) -> bool {
        let (round, name) = (self.round, &seat.frontend.name);
        let parts = &self.resource.properties;
        // Any other name is the user's, even if a Service was pinned to its address.
        let Some(namesake) = ServiceId::in_name(name) else { return false };
        // Dropped for another Service already: this one waits for that write too.
        if parts.frontend(name).is_none() {
            return true;
        }
        let bound = public_ip::behind(round, seat)
            .map(|ip| public_ip::bound_services(round, ip))
            .unwrap_or_default();
        let keeps_it = |other: &Case<'a>| {
            other.is_kept()
                && *other.id() == namesake
                && (bound.is_empty() || bound.contains(&other.service.key))
        };
        if self.cases.iter().any(keeps_it) {
            return false;
        }
        let stays = |why: &str| {
            case.warn(
                "DeletingFrontendIPConfiguration",
                format!("frontend {name} stays, since {why}"),
            );
            false
        };
        if let Some(user) = seat.other_user {
            return stays(&format!("{user} uses it"));
        }
        if public_ip::given_up(round, seat).is_some_and(|address| !self.guard.is_unlisted(address))
        {
            case.wait("closing its address");
            return false;
        }
        let frontend = names::frontend_id(self.id, name);
        match private_link::foreign_on(round, case, &frontend) {
            Some(link) => {
                return stays(&format!("private link service {link} is not this cluster's"));
            }
            None if case.pass(private_link::detach(round, case, &frontend)).is_none() => {
                return false;
            }
            None => {}
        }
        if parts.frontends.len() > 1 {
            return true;
        }
        // Azure has no load balancer with pools but no frontend.
        if self.served.iter().any(|(_, target)| !target.moves()) {
            case.wait("another Service is about to join its load balancer");
            return false;
        }
        self.is_deletable()
            || stays("it is the last of a load balancer that is not Lazuli's to delete")
    }

    fn is_deletable(&self) -> bool {
        let is_cluster_pool = |pool: &Pool| {
            Family::BOTH.iter().any(|it| names::cluster_pool(self.round.settings, *it) == pool.name)
        };
        // One whose set has lost its Nodes, or that an earlier configuration named.
        let was_ours = self.resource.properties.pools.iter().all(is_cluster_pool);
        !self.round.config.pre_configured.covers(names::is_internal(self.id))
            && (was_ours || self.round.is_named_as_ours(self.id))
    }
}
