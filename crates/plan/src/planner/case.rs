//! One Service within one plan.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::net::IpAddr;

use azure::{Kind, Name, ResourceGroup, ResourceId, Scope};
use foldhash::HashMap;

use super::built::{self, Balancer, Holding, Seat};
use super::frontend::Anchor;
use super::security::Guard;
use super::target::Target;
use super::{Outcome, Report, Round, public_ip};
use crate::observed::{Setback, Step};
use crate::{Notice, Service, ServiceId};

pub struct Case<'a> {
    pub service: &'a Service,
    pub holdings: Vec<Holding<'a>>,
    pub stance: Stance<'a>,
    /// The resources with an unconfirmed write on its behalf.
    pub pending: Vec<&'a ResourceId>,
    /// It has drifted, and is kept exactly as it is.
    pub is_paused: bool,
    /// Azure once confirmed what it now asks for, so any difference is drift.
    pub was_served: bool,
    /// The addresses that a failed write gave it, and that its holdings therefore leave out.
    unconfirmed: Vec<IpAddr>,
    /// The addresses that its status has lost, and that have not gone to anyone else since.
    recorded: Vec<IpAddr>,
    drift: RefCell<BTreeSet<String>>,
    setback: RefCell<Option<Setback>>,
    notices: RefCell<Vec<Notice>>,
}

pub enum Stance<'a> {
    /// Leave what it has, except to narrow who can reach it.
    Keep,
    Serve(Target<'a>),
    Remove,
}

impl<'a> Case<'a> {
    /// The cluster's Services, oldest first.
    pub(super) fn all(round: &Round<'a>, stand_ins: &'a [Service]) -> Vec<Self> {
        let mut holdings: Vec<_> =
            round.balancers.iter().map(|balancer| balancer.holdings()).collect();
        let mut pending: HashMap<&ServiceId, Vec<&ResourceId>> = HashMap::default();
        for (id, effect) in &round.view.observed.pending {
            effect.services.iter().for_each(|service| pending.entry(service).or_default().push(id));
        }
        let mut services: Vec<&Service> =
            round.cluster.services.values().chain(stand_ins).collect();
        services.sort_by_key(|service| (service.created, &service.key));
        let mut unconfirmed = built::unconfirmed_addresses(round);
        let case = |service: &'a Service| Self {
            service,
            holdings: holdings
                .iter_mut()
                .filter_map(|holdings| holdings.remove(&service.id))
                .collect(),
            stance: Stance::Keep,
            pending: pending.remove(&service.id).unwrap_or_default(),
            is_paused: round.paused.contains(&service.id),
            was_served: service.was_served() && !round.memory.edited.contains(&service.id),
            unconfirmed: unconfirmed.remove(&service.id).unwrap_or_default(),
            recorded: (service.wiped_addresses())
                .filter(|it| !round.is_taken_by_another(*it))
                .collect(),
            drift: RefCell::default(),
            setback: RefCell::default(),
            notices: RefCell::new(service.notices.clone()),
        };
        services.into_iter().map(case).collect()
    }

    pub fn id(&self) -> &'a ServiceId {
        &self.service.id
    }

    pub fn target(&self) -> Option<&Target<'a>> {
        match &self.stance {
            Stance::Serve(target) => Some(target),
            Stance::Keep | Stance::Remove => None,
        }
    }

    pub fn is_kept(&self) -> bool {
        matches!(self.stance, Stance::Keep)
    }

    pub fn holding_on(&self, balancer: &ResourceId) -> Option<&Holding<'a>> {
        self.holdings.iter().find(|holding| holding.balancer.id() == balancer)
    }

    /// The load balancers that it has something on, or is about to.
    pub fn balancers(&self) -> impl Iterator<Item = &'a ResourceId> {
        let pending = self.pending.iter().copied().filter(|id| id.is(Kind::LOAD_BALANCER));
        self.holdings.iter().map(|holding| holding.balancer.id()).chain(pending)
    }

    /// The addresses of the frontends that it has or is getting.
    pub(super) fn addresses(&self, round: &Round<'_>) -> impl Iterator<Item = IpAddr> {
        let seats = self.holdings.iter().flat_map(|holding| &holding.seats);
        let built = seats.filter_map(|seat| public_ip::address_of(round, seat));
        built.chain(self.target().into_iter().flat_map(Target::addresses))
    }

    /// The addresses in its status, and those that it has had since without getting that far.
    pub(super) fn former_addresses(
        &self,
        round: &Round<'a>,
    ) -> impl Iterator<Item = IpAddr> + use<'a> {
        let remembered = round.memory.addresses.get(self.id()).into_iter().flatten();
        let known = self.service.reported.iter().chain(remembered).copied();
        known.chain(self.unconfirmed.clone()).chain(self.recorded.clone())
    }

    /// The addresses that it has had or, if it is leaving, is pinned to, on frontends that have no rule and
    /// no Service. Those go with it, since it may have been their last user.
    pub(super) fn inherited_addresses(&self, round: &Round<'a>) -> Vec<IpAddr> {
        if !round.balancers.iter().any(|it| it.has_idle_seat) {
            return Vec::new();
        }
        let footprint = &self.service.footprint;
        let former = self.former_addresses(round).filter(|it| !footprint.additional.contains(it));
        let former = former.flat_map(|it| Anchor::all_at(round, it));
        let pins = footprint.pinned_addresses.iter().flat_map(|it| Anchor::all_at(round, *it));
        let pins = pins.chain(footprint.pinned_ips.iter().cloned().map(Anchor::Ip));
        let anchors = former.chain(pins.filter(|_| matches!(self.stance, Stance::Remove)));
        let is_abandoned = |(host, seat): &(&Balancer<'_>, &Seat<'_>)| {
            let namesake = ServiceId::in_name(&seat.frontend.name);
            namesake.is_some_and(|it| !round.cluster.services.contains_key(&it))
                && seat.rules.is_empty()
                && seat.other_user.is_none()
                && round.is_named_as_ours(host.id())
        };
        let seats = anchors.filter_map(|it| it.holder(round)).filter(is_abandoned);
        seats.filter_map(|(_, seat)| public_ip::address_of(round, seat)).collect()
    }

    /// The cluster's list of public IPs, and those that its frontends draw on.
    pub(super) fn ip_scopes_in_use(&self, round: &Round<'_>) -> BTreeSet<Scope> {
        let groups = self.groups_in_use().chain([round.config.public_ip_group.clone()]);
        groups.map(Scope::PublicIps).collect()
    }

    fn groups_in_use(&self) -> impl Iterator<Item = ResourceGroup> {
        let seats = self.holdings.iter().flat_map(|holding| &holding.seats);
        (seats.filter(|seat| seat.home_ip.is_none()))
            .filter_map(|seat| Some(seat.frontend.properties.public_ip.as_ref()?.id.group()))
    }

    /// The lists in which its public IPs may be.
    pub(super) fn ip_scopes(&self, round: &Round<'_>) -> BTreeSet<Scope> {
        let mut scopes = self.ip_scopes_in_use(round);
        scopes.insert(Scope::PublicIps(self.service.footprint.ip_group.clone()));
        scopes
    }

    /// The lists in which an earlier version of it may have left one.
    pub(super) fn former_ip_scopes(&self, round: &Round<'_>) -> impl Iterator<Item = Scope> {
        let subscription = &round.config.public_ip_group.subscription;
        let group = |name| ResourceGroup { subscription: subscription.clone(), name };
        self.service.recorded_groups().into_iter().map(group).map(Scope::PublicIps)
    }

    /// The groups to record. A former one is forgotten once the Service is ready, and so has let go of its IPs there.
    fn groups(&self, round: &Round<'_>, is_done: bool) -> BTreeSet<Name> {
        let former = (!is_done).then(|| self.former_ip_scopes(round)).into_iter().flatten();
        let present = self.groups_in_use().chain([self.service.footprint.ip_group.clone()]);
        let name = |scope| match scope {
            Scope::PublicIps(group) if group != round.config.public_ip_group => Some(group.name),
            _ => None,
        };
        present.map(Scope::PublicIps).chain(former).filter_map(name).collect()
    }

    /// The addresses to record. A former one is forgotten once its deny entry has gone, or is a neighbour's.
    fn guarded(&self, round: &Round<'a>, guard: &Guard, outcome: &Outcome) -> Vec<IpAddr> {
        let mut addresses: Vec<_> = match outcome {
            Outcome::Ready(addresses) if !self.is_paused => addresses.clone(),
            _ => self.addresses(round).chain(self.former_addresses(round)).collect(),
        };
        let footprint = &self.service.footprint;
        let wants_entry = footprint.access.denies_others && footprint.floating_ip;
        // An entry that someone has deleted is about to come back.
        let is_due = |address| wants_entry && self.addresses(round).any(|it| it == address);
        let stays = |address| {
            self.service.recorded_addresses().any(|it| it == address)
                && (guard.is_unknown || is_due(address))
        };
        let mut seen = BTreeSet::new();
        addresses.retain(|it| (guard.denies(*it) || stays(*it)) && seen.insert(*it));
        addresses
    }

    /// Notes that Azure does not have, in this resource, what the Service asks for.
    pub fn differs_in(&self, resource: &ResourceId) {
        if self.was_served {
            self.drift.borrow_mut().insert(resource.short().into());
        }
    }

    /// Marks the Service as not done. The first refusal is what its owner hears of.
    pub fn set_back(&self, setback: Setback) {
        let mut known = self.setback.borrow_mut();
        if matches!((&*known, &setback), (None, _) | (Some(Setback::Wait(_)), Setback::Refuse(_))) {
            *known = Some(setback);
        }
    }

    pub fn wait(&self, why: &str) {
        self.set_back(Setback::Wait(why.to_owned()));
    }

    /// The value of a step that passed; a setback goes to the Service.
    pub fn pass<T>(&self, step: Step<T>) -> Option<T> {
        step.map_err(|setback| self.set_back(setback)).ok()
    }

    /// Whether no step so far owes it anything.
    pub fn is_clear(&self) -> bool {
        !self.is_set_back() && self.pending.is_empty()
    }

    pub fn is_set_back(&self) -> bool {
        self.setback.borrow().is_some()
    }

    pub fn warn(&self, reason: &'static str, message: String) {
        self.notices.borrow_mut().push(Notice { reason, message });
    }

    /// Passes unless its change to `resource` is set aside.
    pub(super) fn may_change(&self, round: &Round<'_>, resource: &ResourceId) -> Step<()> {
        let holds = &round.memory.holds;
        match holds.refusal(self.id(), resource) {
            Some(why) => Err(Setback::Refuse(why.to_owned())),
            None if holds.is_deferred(self.id(), resource) => Err(Setback::Wait(format!(
                "finding out which change to {} Azure refuses",
                resource.short()
            ))),
            None => Ok(()),
        }
    }

    pub(super) fn report(&self, round: &Round<'a>, guard: &Guard) -> Report {
        for id in &self.pending {
            let effect = round.view.observed.pending.get(id);
            effect
                .into_iter()
                .for_each(|effect| self.set_back(round.view.awaiting(&effect.scope, id)));
        }
        let outcome = match (self.setback.take(), &self.stance) {
            _ if !self.service.has_finalizer && !self.service.is_leaving() => {
                Outcome::NeedsFinalizer
            }
            _ if self.is_paused => Outcome::Ready(self.service.reported.clone()),
            (Some(Setback::Refuse(why)), _) => Outcome::Refused(why),
            (Some(Setback::Wait(why)), _) => Outcome::Waiting(why),
            (None, Stance::Serve(target)) => {
                let mut addresses: Vec<_> = target.addresses().collect();
                for address in &self.service.footprint.additional {
                    if !addresses.contains(address) {
                        addresses.push(*address);
                    }
                }
                Outcome::Ready(addresses)
            }
            (None, _) if self.service.is_leaving() => Outcome::Released,
            (None, _) => Outcome::Waiting("replacing its public IP".into()),
        };
        let is_done = matches!(outcome, Outcome::Ready(_) | Outcome::Released);
        let addresses = self.addresses(round).chain(self.unconfirmed.iter().copied());
        let addresses = if is_done { Vec::new() } else { addresses.collect() };
        let groups = self.groups(round, is_done && !self.is_paused);
        let guarded = self.guarded(round, guard, &outcome);
        let (notices, drift) = (self.notices.take(), self.drift.take());
        Report { outcome, notices, code: None, drift, groups, guarded, addresses }
    }
}
