//! One write for each load balancer, with the changes of every Service on it.

mod build;
mod tidy;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use azure::config::Sku;
use azure::model::{self, LoadBalancer, State};
use azure::{ResourceId, Scope};

use super::built::Balancer;
use super::case::{Case, Stance};
use super::frontend::Anchor;
use super::pools::Attachments;
use super::security::Guard;
use super::target::Target;
use super::{Round, public_ip};
use crate::write::new_resource;
use crate::{Action, ServiceId, Write, tags};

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
            Stance::Keep => false,
            Stance::Remove => true,
            Stance::Serve(target) if target.balancer == *self.id => true,
            Stance::Serve(target) => {
                let is_sound = self
                    .round
                    .balancer(&target.balancer)
                    .is_some_and(|new| new.state() == State::Succeeded);
                target.moves() || (target.is_built && is_sound && self.guard.admits(case.id()))
            }
        }
    }

    fn finish(mut self, attachments: &mut Attachments<'_, 'a>) {
        let (round, scope) = (self.round, self.round.balancer_scope());
        let state = self.built.map_or(State::Succeeded, Balancer::state);
        self.await_addresses(state);
        let is_ours = state != State::Succeeded && round.is_named_as_ours(self.id);
        // What it no longer shows may have been theirs.
        let may_be_leaving = |case: &&Case<'a>| match &case.stance {
            Stance::Keep => false,
            Stance::Remove => true,
            Stance::Serve(target) => {
                let additional = &case.service.footprint.additional;
                let is_kept = |address| {
                    target.addresses().any(|it| it == address) || additional.contains(&address)
                };
                // A predecessor may have sent that write, and stopped before it reported the address.
                let is_taken_over = !case.service.was_served()
                    && !case.service.reported.is_empty()
                    && !round.memory.edited.contains(case.id());
                !case.former_addresses(round).all(is_kept) || (is_taken_over && state.is_busy())
            }
        };
        let leaving = || self.cases.iter().filter(|_| is_ours).filter(may_be_leaving);
        let is_in_use = || self.cases.iter().any(|case| case.holding_on(self.id).is_some());
        // Deny entries stay while it is Failed.
        let is_awaited = || is_ours && self.cases.iter().any(|case| !case.is_kept());
        let mut is_due = state == State::Failed && (is_in_use() || is_awaited());
        if !self.served.is_empty()
            && !self.resource.properties.frontends.is_empty()
            && let Some(tags) = tags::configured(&self.resource.tags, round.config)
        {
            self.resource.to_mut().tags = Some(tags);
            is_due = true;
        }
        if state != State::Succeeded {
            // What it shows is not confirmed, neither what is there nor what is gone.
            for case in self.served.iter().map(|(case, _)| *case).chain(leaving()) {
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
            Ok(mut write) => {
                write.effect.addresses = self.dropped_addresses();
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

    fn dropped_addresses(&self) -> BTreeSet<IpAddr> {
        let Some(built) = self.built else { return BTreeSet::new() };
        let staying: BTreeSet<_> =
            self.resource.properties.frontends.iter().filter_map(Anchor::of).collect();
        let dropped = built
            .resource
            .properties
            .frontends
            .iter()
            .filter(|it| Anchor::of(it).is_some_and(|it| !staying.contains(&it)));
        dropped.filter_map(|it| public_ip::given_up(self.round, built.seat(&it.name)?)).collect()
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
