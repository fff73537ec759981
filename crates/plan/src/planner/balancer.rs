//! One write for each load balancer, with the changes of every Service on it.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;

use azure::config::Sku;
use azure::model::{self, Child, List, LoadBalancer, Pool, State};
use azure::{Name, ResourceId, Scope};

use super::built::{Balancer, Holding, Seat};
use super::case::{Case, Stance};
use super::frontend::Anchor;
use super::pools::Attachments;
use super::security::Guard;
use super::target::Target;
use super::{Round, names, private_link, public_ip, rules};
use crate::observed::{Setback, Step};
use crate::write::new_resource;
use crate::{Action, Family, ServiceId, Write, tags};

pub(super) fn plan<'a>(
    round: &Round<'a>,
    cases: &[Case<'a>],
    guard: &Guard,
    attachments: &mut Attachments<'_, 'a>,
) {
    let targeted = cases.iter().filter_map(|case| Some(&case.target()?.balancer));
    let ids: BTreeSet<&ResourceId> =
        round.balancers.iter().map(Balancer::id).chain(targeted).collect();
    for id in ids {
        let built = round.balancer(id);
        let resource = built.map_or_else(
            || Cow::Owned(new_balancer(round, id)),
            |built| Cow::Borrowed(built.resource),
        );
        let served = cases
            .iter()
            .filter_map(|case| Some((case, case.target().filter(|it| it.balancer == *id)?)))
            .collect();
        let mut draft =
            Draft { round, cases, guard, id, built, served, resource, changed: BTreeMap::new() };
        draft.set_rules();
        draft.drop_unused();
        draft.finish(attachments);
    }
}

fn new_balancer(round: &Round<'_>, id: &ResourceId) -> LoadBalancer {
    let sku =
        model::Sku::named(if round.config.sku == Sku::Standard { "Standard" } else { "Basic" });
    LoadBalancer { sku: Some(sku), ..new_resource(id, round.config) }
}

struct Draft<'r, 'a> {
    round: &'r Round<'a>,
    cases: &'r [Case<'a>],
    guard: &'r Guard,
    id: &'r ResourceId,
    built: Option<&'a Balancer<'a>>,
    /// The Services that belong on this load balancer.
    served: Vec<(&'r Case<'a>, &'r Target<'a>)>,
    resource: Cow<'a, LoadBalancer>,
    changed: BTreeMap<&'a ServiceId, &'r Case<'a>>,
}

impl<'r, 'a> Draft<'r, 'a> {
    fn edit(&mut self, case: &'r Case<'a>) -> &mut model::BalancerProperties {
        self.changed.insert(case.id(), case);
        &mut self.resource.to_mut().properties
    }

    fn may_change(&self, case: &Case<'a>) -> bool {
        case.pass(case.may_change(self.round, self.id)).is_some()
    }

    /// A Service gives up what it had only once it has what it asks for instead.
    fn may_tidy(&self, case: &Case<'a>) -> bool {
        match &case.stance {
            Stance::Keep { .. } => false,
            Stance::Remove => true,
            Stance::Serve(target) if target.balancer == *self.id => true,
            Stance::Serve(target) => {
                let is_sound = self
                    .round
                    .balancer(&target.balancer)
                    .is_some_and(|new| new.state() == State::Succeeded);
                target.moves() || (target.is_built && is_sound)
            }
        }
    }

    fn set_rules(&mut self) {
        for case in self.cases {
            match (
                case.target().filter(|target| target.balancer == *self.id),
                case.holding_on(self.id),
            ) {
                (Some(target), _) if target.is_built => {}
                (Some(target), _) => {
                    if self.may_change(case) && case.pass(self.make_room(case, target)).is_some() {
                        self.build(case, target);
                    }
                }
                (None, Some(holding))
                    if !holding.rules.is_empty()
                        && self.may_tidy(case)
                        && self.may_change(case) =>
                {
                    self.edit(case)
                        .rules
                        .edit()
                        .retain(|rule| !rule.name.has_prefix(case.id().as_str()));
                }
                (None, _) => {}
            }
        }
    }

    /// Passes once the frontends that the Service replaces may go.
    fn make_room(&self, case: &Case<'a>, target: &Target<'a>) -> Step<()> {
        if target.moves() {
            return Err(Setback::Wait("leaving its old load balancer".into()));
        }
        // A refused change is tried again without closing the old address first, or each try would interrupt it.
        let is_retry = self.round.memory.holds.has_strike(case.id(), self.id);
        for half in &target.halves {
            for seat in &half.frontend.displaces {
                if seat.frontend.name != half.frontend.name {
                    private_link::detach(
                        self.round,
                        case,
                        &names::frontend_id(self.id, &seat.frontend.name),
                    )?;
                }
                let address = self
                    .given_up(seat)
                    .filter(|address| !target.addresses().any(|kept| kept == *address));
                if !is_retry && address.is_some_and(|address| !self.guard.is_closed(address)) {
                    return Err(Setback::Wait("closing its old address".into()));
                }
            }
        }
        Ok(())
    }

    /// The address that could no longer be traced to us once the frontend is gone.
    fn given_up(&self, seat: &Seat<'_>) -> Option<IpAddr> {
        let is_tagged = public_ip::behind(self.round, seat)
            .is_some_and(|ip| !public_ip::bound_services(self.round, ip).is_empty());
        public_ip::address_of(self.round, seat).filter(|_| !is_tagged)
    }

    fn build(&mut self, case: &'r Case<'a>, target: &Target<'a>) {
        let is_own = |name: &Name| name.has_prefix(case.id().as_str());
        for seat in target.halves.iter().flat_map(|half| &half.frontend.displaces) {
            let parts = self.edit(case);
            parts.frontends.edit().retain(|frontend| frontend.name != seat.frontend.name);
            parts.rules.edit().retain(|rule| seat.frontend.name != rule.properties.frontend_name());
        }
        for half in &target.halves {
            if let Some(frontend) = &half.frontend.create {
                put(&mut self.edit(case).frontends, frontend, |_, _| {});
            }
            if self.resource.properties.pool(&half.pool).is_none() {
                self.edit(case).pools.edit().push(Pool::new(half.pool.clone(), Default::default()));
            }
        }
        if !self.guard.protects(case.id()) {
            return case.wait("restricting its address before it takes traffic");
        }
        let parts = &self.resource.properties;
        let is_stale =
            |name: &Name| is_own(name) && !target.rules().any(|wanted| wanted.name == *name);
        let config = self.round.config;
        let new_rules: Vec<_> = target
            .rules()
            .filter(|wanted| !parts.rules.iter().any(|it| rules::same_rule(it, wanted)))
            .collect();
        let new_probes: Vec<_> = target
            .probes()
            .filter(|wanted| !parts.probes.iter().any(|it| rules::same_probe(it, wanted, config)))
            .collect();
        if !new_rules.is_empty()
            || !new_probes.is_empty()
            || parts.rules.iter().any(|rule| is_stale(&rule.name))
        {
            let parts = self.edit(case);
            parts.rules.edit().retain(|rule| !is_stale(&rule.name));
            new_rules.into_iter().for_each(|rule| put(&mut parts.rules, rule, rules::update_rule));
            new_probes
                .into_iter()
                .for_each(|probe| put(&mut parts.probes, probe, rules::update_probe));
        }
    }

    /// Drops the probes, pools and frontends that the remaining rules do not need.
    fn drop_unused(&mut self) {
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
        let known = public_ip::all_known(self.round);
        let ips = known.filter(|ip| ip.properties.address().is_some_and(|it| left.contains(&it)));
        let ips = ips.map(|ip| &ip.id).chain(&footprint.pinned_ips).cloned();
        for anchor in ips.map(Anchor::Ip).chain(left.iter().copied().map(Anchor::Private)) {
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
        if self.given_up(seat).is_some_and(|address| !self.guard.is_unlisted(address)) {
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
        let is_bound = |other: &Case<'a>| matches!(&other.stance, Stance::Keep { bound_for: Some(id) } if id == self.id);
        if !self.served.is_empty() || self.cases.iter().any(is_bound) {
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

    fn finish(mut self, attachments: &mut Attachments<'_, 'a>) {
        let (round, scope) = (self.round, self.round.balancer_scope());
        let state = self.built.map_or(State::Succeeded, Balancer::state);
        self.await_addresses(state);
        let is_in_use = self.cases.iter().any(|case| case.holding_on(self.id).is_some());
        let mut is_due = state == State::Failed && is_in_use;
        if !self.served.is_empty()
            && !self.resource.properties.frontends.is_empty()
            && let Some(tags) = tags::configured(&self.resource.tags, round.config)
        {
            self.resource.to_mut().tags = Some(tags);
            is_due = true;
        }
        if state != State::Succeeded {
            // What it shows is not confirmed, neither what is there nor what is gone.
            let leaving = self.cases.iter().filter(|case| {
                matches!(case.stance, Stance::Remove) && round.is_named_as_ours(self.id)
            });
            let leaving = leaving.filter(|_| state.is_busy());
            for case in self.served.iter().map(|(case, _)| *case).chain(leaving) {
                case.set_back(
                    round
                        .view
                        .at_rest(&scope, self.id, state)
                        .err()
                        .unwrap_or_else(|| round.view.awaiting(&scope, self.id)),
                );
            }
        }
        if self.changed.is_empty() && !is_due {
            return;
        }
        let write = round.view.at_rest(&scope, self.id, state).and_then(|()| {
            if !self.resource.properties.frontends.is_empty() {
                return Ok(Write::put(scope.clone(), &self.resource, self.built.is_some()));
            }
            attachments.empty_balancer(&self.resource)?;
            Ok(Write::new(scope.clone(), self.id, &self.resource.etag, Action::Delete))
        });
        match write {
            Ok(write) => {
                round.write(write.disturbing(self.moved_ips()), self.changed.into_values())
            }
            Err(setback) => self.changed.values().for_each(|case| case.set_back(setback.clone())),
        }
    }

    /// A dynamic public IP gets its address only once it is on a frontend.
    fn await_addresses(&self, state: State) {
        for (case, target) in
            self.served.iter().filter(|(_, target)| target.is_built && state == State::Succeeded)
        {
            for half in target.halves.iter().filter(|half| half.frontend.address.is_none()) {
                match &half.ip {
                    Some(ip) => self.round.view.watch(&Scope::PublicIps(ip.id.group()), &ip.id),
                    None => self.round.view.watch(&self.round.balancer_scope(), self.id),
                }
                case.wait("Azure has not given it an address yet");
            }
        }
    }

    /// Azure moves the ETag of a public IP that joins or leaves a frontend.
    fn moved_ips(&self) -> BTreeSet<Scope> {
        fn ips(balancer: &LoadBalancer) -> BTreeSet<&ResourceId> {
            balancer
                .properties
                .frontends
                .iter()
                .filter_map(|it| Some(&it.properties.public_ip.as_ref()?.id))
                .collect()
        }
        let before = self.built.map(|built| ips(built.resource)).unwrap_or_default();
        before
            .symmetric_difference(&ips(&self.resource))
            .map(|ip| Scope::PublicIps(ip.group()))
            .collect()
    }
}

/// Adds a child, or updates the one of its name.
fn put<P: Clone + Default + PartialEq>(
    children: &mut List<Child<P>>,
    wanted: &Child<P>,
    update: fn(&mut Child<P>, &Child<P>),
) {
    match children.edit().iter_mut().find(|child| child.name == wanted.name) {
        Some(child) => update(child, wanted),
        None => children.edit().push(wanted.clone()),
    }
}
