//! Assign: each Service gets a load balancer, and a frontend and an address in each family.
//!
//! A Service whose settings are refused is assigned its last applied ones. From here on it is a
//! Service like any other.

mod cluster_name;
mod conflicts;
mod fallback;
mod frontend;
mod placement;
mod public_ip;
mod rules;
mod target;

use std::collections::BTreeSet;
use std::net::IpAddr;

use azure::model::State;
use azure::{Kind, ResourceId, Scope, Unreadable};
use reconcile::{Blocked, Notice, ServiceId, Step, View, refuse, wait};

use self::cluster_name::NameCheck;
use self::conflicts::Taken;
pub use self::fallback::leaves_last_applied;
use self::frontend::FrontendResolver;
pub use self::frontend::{is_deletable, read_private_links, subnet, zones};
use self::placement::Placement;
pub use self::rules::{same_probe, same_rule};
pub use self::target::{Target, TargetAddress, TargetFrontend, TargetIp, set_dns_label};
use crate::adopt::ObservedService;
use crate::input::Input;
use crate::ledger::Claim;
use crate::names;
use crate::observe::{ObservedBalancer, ObservedIp, floats, ip_scope};
use crate::parse::{Access, AddressSource, Applied, Condition, DesiredService, Revision, Service};

pub struct Assignment<'a> {
    pub observed: &'a ObservedService<'a>,
    pub intent: Intent<'a>,
    /// Why the intent is not what its owner asks for, or is not the whole of it.
    pub blocked: Option<Blocked>,
    pub notices: Vec<Notice>,
    /// All that it has, and all that the intent may give it.
    pub claim: Claim,
}

pub enum Intent<'a> {
    Serve(Target<'a>),
    /// Leave what it has, except to narrow who can reach it and to release an address that it has left.
    Keep,
    /// Leave what it has, even where that admits more than it asks for. Someone wants their edit to stand.
    Pause,
    /// Take back what a failed write gave a Service that was never served.
    Withdraw,
    Remove,
}

pub struct Assigned<'a> {
    pub services: Vec<Assignment<'a>>,
    /// The namespaces whose labels were needed.
    pub namespaces: BTreeSet<String>,
}

impl<'a> Assignment<'a> {
    pub fn service(&self) -> &'a Service {
        self.observed.service
    }

    pub fn id(&self) -> &'a ServiceId {
        self.observed.id()
    }

    pub fn target(&self) -> Option<&Target<'a>> {
        if let Intent::Serve(target) = &self.intent { Some(target) } else { None }
    }

    pub fn is_refused(&self) -> bool {
        matches!(self.blocked, Some(Blocked::Refuse(_)))
    }

    /// Whether it is refused, and goes on with what Azure shows for want of last applied settings.
    pub fn is_refused_without_settings(&self) -> bool {
        matches!(self.intent, Intent::Keep) && self.is_refused()
    }

    /// What a Service that is gone has left counts only if some of it is to be removed.
    pub fn depends_on(&self, input: Input<'a>, balancer: &ResourceId) -> bool {
        let is_removed = self.service().is_leaving
            || input.memory.policy.orphan_grace.is_some()
            || !self.observed.passed_on_ports.is_empty();
        self.claim.resources.contains(balancer) && (!self.observed.is_absent || is_removed)
    }

    /// Whether it has claimed the address, and may have more use for it than to remove its own entries there.
    pub fn may_use(&self, input: Input<'_>, address: IpAddr) -> bool {
        // A stale claim may have an address that Azure has since given to another Service's IP.
        let mut ips = input.network.ips.at(address);
        let is_anothers =
            |ip: &ObservedIp<'_>| ip.is_managed() && !ip.services.contains(&self.claim.key);
        self.claim.addresses.contains(&address)
            && !(self.observed.is_absent || self.has_left(address) || ips.any(is_anothers))
    }

    /// Whether it is refused without settings to go by, and both its status and its rules show that it has moved away.
    fn has_left(&self, address: IpAddr) -> bool {
        let (observed, reported) = (self.observed, &self.service().reported);
        self.is_refused_without_settings()
            && observed.rules_known.is_ok()
            && !(reported.is_empty() || reported.contains(&address))
            && observed.rules().all(|(_, at)| at.address.is_some_and(|it| it != address))
    }

    /// Whether it also has a frontend at an address of its status, so that the one which it has left can go.
    pub fn gives_up(&self, input: Input<'_>, address: IpAddr) -> bool {
        let (service, mut frontends) = (self.service(), self.observed.frontends());
        self.has_left(address)
            && input.repairs_drift_of(service)
            && frontends.any(|at| at.address.is_some_and(|it| service.reported.contains(&it)))
    }

    /// The pools that were made for it alone and that Azure shows, each with its load balancer.
    pub fn own_pools(
        &self,
        input: Input<'a>,
    ) -> impl Iterator<Item = (&ResourceId, &'a ObservedBalancer<'a>)> {
        self.claim.resources.iter().filter_map(move |id| {
            let balancer = input.network.balancer(&id.parent()?)?;
            let is_own = !names::is_cluster_pool(input.settings, id.name());
            (is_own && balancer.pool(id.name()).is_some()).then_some((id, balancer))
        })
    }

    /// Whether what a failed write left on the load balancer is to be taken back.
    pub fn is_withdrawn_from(&self, input: Input<'a>, balancer: &ResourceId) -> bool {
        matches!(self.intent, Intent::Withdraw)
            && input.network.balancer(balancer).is_some_and(|it| it.state() == State::Failed)
    }

    /// Whether its rules on the load balancer must deny other sources, whatever the security group shows.
    /// No entry can show what a rule with an empty pool was to admit, and denying there takes no traffic.
    pub fn denies_on(&self, balancer: &ResourceId, has_empty_pool: bool) -> bool {
        let is_asked = self.service().asked().access.denies_others;
        let is_recorded = self.claim.admitted.as_ref().is_some_and(|(_, it)| it.denies_others);
        match &self.intent {
            Intent::Serve(it) if it.is_built_on(balancer) => it.desired().access.denies_others,
            Intent::Serve(it) => is_asked || has_empty_pool || it.desired().access.denies_others,
            _ if is_recorded && (self.observed.is_absent || self.service().is_leaving) => true,
            Intent::Pause => has_empty_pool && self.observed.is_absent,
            Intent::Remove => has_empty_pool && (is_asked || self.claim.denies),
            Intent::Keep | Intent::Withdraw => is_asked || (has_empty_pool && self.claim.denies),
        }
    }

    /// What its old entries may admit. A public Service that cannot become internal does not stay open.
    pub fn limit(&self, input: Input<'a>) -> Access {
        let by_azure = self.target().and_then(|it| input.admit(self.id(), &it.balancer).err());
        let is_refused = self.is_refused() || matches!(by_azure, Some(Blocked::Refuse(_)));
        let is_public = self.observed.rules().any(|(_, frontend)| frontend.ip().is_some());
        let asked = self.service().asked();
        let access = &self.target().map_or(asked, Target::desired).access;
        if is_refused && is_public {
            access.narrowed_by(&asked.public_access())
        } else {
            access.clone()
        }
    }

    /// Whether Azure once confirmed its target.
    pub fn was_confirmed(&self) -> bool {
        self.target().is_some() && !self.claim.is_changing
    }

    /// Whether any difference is drift. A refused edit may amend the confirmed settings, and so does its undoing.
    pub fn is_unedited(&self) -> bool {
        let is_edited =
            |it: &Applied| if self.is_refused() { it.is_amended } else { it.is_narrowed };
        self.was_confirmed() && !self.service().applied.as_ref().is_some_and(is_edited)
    }

    /// Whether it was confirmed, and its status says that it is ready at its target's addresses.
    pub fn was_ready(&self) -> bool {
        let service = self.service();
        let mut addresses = self.target().into_iter().flat_map(Target::held_addresses);
        self.was_confirmed()
            && service.condition(Condition::READY).is_none_or(|it| it.is_true)
            && addresses.all(|it| service.reported.contains(&it))
    }
}

/// `paused` has the Services whose drift is left as it is. Older Services come first, and win conflicts.
pub fn assign<'a>(
    input: Input<'a>,
    view: &mut View<'a>,
    services: &'a [ObservedService<'a>],
    paused: &BTreeSet<ServiceId>,
) -> Assigned<'a> {
    let mut assigner = Assigner {
        input,
        name_check: NameCheck::new(input, services),
        placement: Placement::new(input),
        taken: Taken::new(input, services),
        view,
        notices: Vec::new(),
    };
    let assign = |observed: &'a ObservedService<'a>| {
        let (intent, blocked) = match observed.service {
            service if observed.is_absent && !service.is_leaving => (Intent::Pause, None),
            service if service.is_leaving => assigner.leave(observed),
            service if !service.has_finalizer => {
                (Intent::Keep, wait::<()>("adding the finalizer").err())
            }
            service if paused.contains(&service.id) => (Intent::Pause, None),
            _ => assigner.serve(observed),
        };
        let mut claim = observed.claim.clone();
        claim.is_changing |= observed.service.is_leaving;
        if let Intent::Serve(target) = &intent {
            assigner.taken.take(observed, target);
            assigner.placement.count(observed, target);
            target.claim(input, &mut claim);
            // Its denial also guards its old rules, which may lead to an address where its new ones do not.
            claim.denies_addresses |= target.desired().access.denies_others
                && observed.rules().any(|(rule, _)| floats(rule));
            claim.is_changing |= !target.is_last_confirmed(observed);
        } else if !observed.service.is_leaving {
            assigner.taken.keep(observed);
        }
        let notices = std::mem::take(&mut assigner.notices);
        Assignment { observed, intent, blocked, notices, claim }
    };
    let services = services.iter().map(assign).collect();
    Assigned { services, namespaces: assigner.placement.namespaces }
}

struct Assigner<'v, 'a> {
    input: Input<'a>,
    view: &'v mut View<'a>,
    name_check: NameCheck<'a>,
    placement: Placement<'a>,
    taken: Taken<'a>,
    /// Those for the Service at hand.
    notices: Vec<Notice>,
}

impl<'a> Assigner<'_, 'a> {
    /// | The present settings | The Service gets |
    /// |---|---|
    /// | Can be served | Those |
    /// | Wait for something | What it has |
    /// | Are refused, or failed in Azure | The last applied ones where they still stand, or else what it has |
    /// | Failed in Azure, and are its first | Nothing: they are withdrawn |
    fn serve(&mut self, it: &'a ObservedService<'a>) -> (Intent<'a>, Option<Blocked>) {
        let service = it.service;
        let present = match &service.problem {
            Some(problem) => refuse(problem),
            None => self.resolve(it, &service.present, None),
        };
        let (blocked, applied) = match (fallback::must_go_back(self.input, it, &present), present) {
            (Some(blocked), _) if service.reported.is_empty() && it.claim.confirmed.is_none() => {
                return (Intent::Withdraw, Some(blocked));
            }
            (Some(blocked), _) => (blocked, fallback::after_failed_write(self.input, it)),
            (None, Ok(target)) => return (Intent::Serve(target), None),
            (None, Err(waiting @ Blocked::Wait(_))) => (waiting, None),
            (None, Err(refused)) => (refused, fallback::after_refusal(self.input, it)),
        };
        let fallback = applied.and_then(|applied| self.go_back(it, applied));
        (fallback.map_or(Intent::Keep, Intent::Serve), Some(blocked))
    }

    /// If its address cannot return to the load balancer that it had, its settings do so where it is.
    fn go_back(&mut self, it: &'a ObservedService<'a>, applied: &'a Applied) -> Option<Target<'a>> {
        let group = &self.input.config.load_balancer_group;
        let recorded = group.resource(Kind::LOAD_BALANCER, &applied.balancer);
        let is_alike = |id: &&ResourceId| {
            **id != recorded && names::is_internal(id) == names::is_internal(&recorded)
        };
        let present = it.parts.iter().map(|parts| parts.balancer.id()).find(is_alike);
        match self.resolve(it, &applied.revision, Some(&recorded)) {
            Err(Blocked::Refuse(_)) => self.resolve(it, &applied.revision, Some(present?)).ok(),
            resolved => resolved.ok(),
        }
    }

    fn resolve(
        &mut self,
        it: &'a ObservedService<'a>,
        revision: &'a Revision,
        placed_on: Option<&ResourceId>,
    ) -> Step<Target<'a>> {
        let (input, desired) = (self.input, &*revision.desired);
        self.read_public_ips(it, desired)?;
        if !desired.is_internal && desired.ip_group != input.config.public_ip_group {
            self.view.read(&Scope::PublicIps(desired.ip_group.clone()))?;
        }
        self.name_check.of_service(it)?;
        self.check_security_group(desired)?;
        let mut ips = Vec::new();
        for (family, source) in desired.addresses.iter().filter(|_| !desired.is_internal) {
            ips.push(public_ip::choose(input, self.view, it, desired, *family, source)?);
        }
        let pinned_on = self.taken.pinned_on(it, desired);
        let balancer = match placed_on {
            Some(balancer) => pinned_on.unwrap_or_else(|| balancer.clone()),
            None => self.placement.choose(self.view, it, desired, pinned_on.as_ref())?,
        };
        placement::check_sku(input, self.view, &balancer)?;
        self.name_check.of_balancer(it, &balancer)?;

        let (mut ips, mut addresses) = (ips.into_iter(), Vec::new());
        for (&family, source) in &desired.addresses {
            let (view, taken, notices) = (&mut *self.view, &self.taken, &mut self.notices);
            let balancer = &balancer;
            let mut resolver = FrontendResolver {
                input,
                view,
                taken,
                notices,
                service: it,
                desired,
                balancer,
                family,
            };
            let frontend = match ips.next() {
                Some(ip) => resolver.public(ip)?,
                None => resolver.private(source)?,
            };
            let pool = names::pool(input.settings, it.service, desired, family);
            let (rules, probes) = rules::wire(
                input.config,
                it.id(),
                desired,
                family,
                balancer,
                &frontend.name,
                &pool,
            );
            addresses.push(TargetAddress { family, frontend, pool, rules, probes });
        }
        let target = Target::new(input, it, revision, balancer, addresses);
        frontend::check_a_frontend_stays(input, self.view, it.id(), &target)?;
        self.taken.check(self.view, it, &target)?;
        Ok(target)
    }

    /// "Nothing is left" must come from reads made after the Service was deleted.
    fn leave(&mut self, it: &'a ObservedService<'a>) -> (Intent<'a>, Option<Blocked>) {
        let (input, asked) = (self.input, it.service.asked());
        self.notices.extend(self.name_check.leaked_ips(it));
        let mut scopes = BTreeSet::from([input.balancer_scope()]);
        scopes.insert(Scope::PublicIps(input.config.public_ip_group.clone()));
        scopes.extend(it.ip_scopes_in_use(input));
        scopes.extend(input.config.security_group.clone().map(Scope::SecurityGroup));
        // A resource group that an annotation names wrongly must not make the Service undeletable.
        for scope in &other_ip_scopes(it, asked) - &scopes {
            match input.observed.failed_reads.get(&scope).filter(|read| read.denied) {
                Some(read) => {
                    let message = format!("cannot look through {scope}: {}", read.problem);
                    self.notices.push(Notice { reason: "DeletePublicIPAddress", message });
                }
                None => drop(scopes.insert(scope)),
            }
        }
        let mut unconfirmed = None;
        for blocked in
            scopes.iter().filter_map(|scope| self.view.confirm(scope, it.id().as_str()).err())
        {
            blocked.add_to(&mut unconfirmed);
        }
        // Known from the start, the private link services let the rules and the frontend go in one write.
        let links = if it.parts.is_empty() { Ok(()) } else { read_private_links(self.view, it) };
        match (self.read_public_ips(it, asked), links) {
            (Err(blocked), _) | (_, Err(blocked @ Blocked::Wait(_))) => {
                (Intent::Keep, Some(blocked))
            }
            _ => (Intent::Remove, unconfirmed),
        }
    }

    /// Passes once every public IP that may be the Service's is known. A list that we may not read
    /// holds nothing up, unless a frontend leads there.
    fn read_public_ips(&mut self, it: &ObservedService<'a>, desired: &DesiredService) -> Step<()> {
        let view = &mut *self.view;
        let in_use = it.ip_scopes_in_use(self.input).map(|it| view.read(&it));
        let known = in_use.fold(Ok(()), Step::and);
        let others = other_ip_scopes(it, desired);
        others.iter().map(|it| view.read_unless_denied(it)).fold(known, Step::and)?;
        view.rule_out(|scope, item| {
            matches!(scope, Scope::PublicIps(_) | Scope::PrivateLinks(_))
                && may_be_of(item, it.service, desired)
        })
    }

    fn check_security_group(&mut self, desired: &DesiredService) -> Step<()> {
        match (&self.input.config.security_group, &self.input.network.security_group) {
            _ if !desired.access.needs_rules() => Ok(()),
            (None, _) => refuse("securityGroupName must be set in the cloud configuration"),
            (Some(id), Ok(None)) => {
                let (name, group) = (id.name(), id.group().name);
                let why = format!(
                    "securityGroupName: there is no security group {name} in resource group {group}"
                );
                self.view.refuse_if_confirmed(&Scope::SecurityGroup(id.clone()), id.as_str(), why)
            }
            (Some(_), read) => read.as_ref().map(drop).map_err(Clone::clone),
        }
    }
}

/// The lists of public IPs that its settings or its claim name.
fn other_ip_scopes(it: &ObservedService<'_>, desired: &DesiredService) -> BTreeSet<Scope> {
    let claimed = it.claim.resources_of(Kind::PUBLIC_IP).map(ip_scope);
    claimed.chain([Scope::PublicIps(desired.ip_group.clone())]).collect()
}

/// Whatever Lazuli builds or uses has the Service's ID in a name, or its key in a tag, or is pinned.
fn may_be_of(item: &Unreadable, service: &Service, desired: &DesiredService) -> bool {
    item.mentions(service.id.as_str())
        || ['"', ','].iter().any(|end| item.mentions(&format!("{}{end}", service.key)))
        || desired.addresses.values().any(|source| match source {
            AddressSource::Address { address, .. } => item.has_string(&address.to_string()),
            other => other.pins(Some(&item.id), None),
        })
}
