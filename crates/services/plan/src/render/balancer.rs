//! Each Service's frontends, rules, probes and pools on each load balancer.

use std::collections::BTreeMap;

use azure::model::{Frontend, FrontendProperties, Probe, Rule};
use azure::{Name, ResourceId};
use reconcile::Family;

use crate::advance::{Phase, Progress, is_closed};
use crate::assign::{Assignment, Target, TargetFrontend};
use crate::input::Input;
use crate::names;
use crate::observe::{ObservedBalancer, ObservedFrontend};

/// What one Service should have on one load balancer. What is not named here stays as it is.
#[derive(Default)]
pub struct BalancerPart<'a> {
    pub service: usize,
    /// All its rules and probes. `None` leaves those that it has.
    pub rules: Option<(Vec<&'a Rule>, Vec<&'a Probe>)>,
    /// These replace the frontends of their names, and those in `renamed`.
    pub frontends: Vec<Frontend>,
    pub renamed: Vec<&'a Name>,
    pub pools: Vec<&'a Name>,
    /// These go unless a rule still uses them.
    pub released_frontends: Vec<&'a ObservedFrontend<'a>>,
    pub released_pools: Vec<Name>,
}

pub fn render<'a>(
    input: Input<'a>,
    services: &'a [Assignment<'a>],
    progress: &'a [Progress<'a>],
) -> BTreeMap<&'a ResourceId, Vec<BalancerPart<'a>>> {
    let mut all: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (position, (service, progress)) in services.iter().zip(progress).enumerate() {
        let target = service.target();
        let claimed =
            input.network.balancers.iter().filter(|it| service.claim.resources.contains(it.id()));
        let former = progress.former.iter().map(|(frontend, _)| frontend.balancer);
        let mut ids: Vec<_> = claimed
            .map(ObservedBalancer::id)
            .chain(former)
            .chain(target.map(|it| &it.balancer))
            .collect();
        ids.sort();
        ids.dedup();
        for id in ids {
            let mut part = BalancerPart { service: position, ..Default::default() };
            let here = target.filter(|target| target.balancer == *id);
            if let Some(target) = here.filter(|target| !target.is_built) {
                part.build(input, service, target, progress);
            } else if progress.is_retiring || service.is_withdrawn_from(input, id) {
                part.retire(service, id, here, progress);
            } else if service.is_refused_without_settings() {
                part.narrow(service, id);
                let former = progress.former.iter().map(|(frontend, _)| *frontend);
                part.released_frontends.extend(former.filter(|it| it.balancer == id));
            } else if service.observed.is_absent {
                part.narrow(service, id);
            }
            if progress.is_retiring || part.rules.is_some() {
                part.release_pools(service, id, here);
            }
            if !part.is_empty() {
                all.entry(id).or_default().push(part);
            }
        }
    }
    all
}

impl<'a> BalancerPart<'a> {
    fn is_empty(&self) -> bool {
        self.rules.is_none()
            && self.frontends.is_empty()
            && self.released_frontends.is_empty()
            && self.released_pools.is_empty()
    }

    fn build(
        &mut self,
        input: Input<'a>,
        service: &Assignment<'a>,
        target: &'a Target<'a>,
        progress: &Progress<'a>,
    ) {
        let balancer = input.network.balancer(&target.balancer);
        let named = |name: &Name| balancer.and_then(|balancer| balancer.frontend(name));
        if progress.phase != Phase::Serving {
            let unheld = target
                .frontends()
                .filter(|it| progress.may_attach && !it.is_held && it.observed.is_none());
            let reserve = |it: &TargetFrontend<'_>| {
                Some(Frontend { name: it.reserved_name.clone(), ..it.definition.clone()? })
            };
            return self.frontends.extend(unheld.filter_map(reserve));
        }
        self.rules = Some((target.rules().collect(), target.probes().collect()));
        self.pools.extend(target.addresses.iter().map(|address| &address.pool));
        for frontend in target.frontends() {
            let Some(definition) = &frontend.definition else { continue };
            self.renamed.extend(frontend.observed.map(ObservedFrontend::name));
            self.frontends.push(moved(definition, &frontend.name, named(&frontend.name)));
            // The address that loses this name stays on a frontend until it is closed.
            // This very plan may give it entries, to deny others at its old rules.
            let may_be_listed = |old: &ObservedFrontend<'_>| {
                !is_closed(input, &service.claim, old)
                    || (!old.ip_holds_address
                        && old.has_rule_of(service.id())
                        && service.denies_on(old.balancer, false))
            };
            let displaced =
                named(&frontend.name).filter(|old| !target.uses(old) && may_be_listed(old));
            let parked = |old: &ObservedFrontend<'_>| {
                moved(old.resource, &frontend.reserved_name, frontend.observed)
            };
            self.frontends.extend(displaced.map(parked));
        }
    }

    fn narrow(&mut self, service: &Assignment<'a>, balancer: &ResourceId) {
        let Some(parts) = service.observed.parts_on(balancer) else { return };
        let allowed =
            parts.rules.iter().map(|(rule, _)| *rule).filter(|it| !service.observed.forbids(it));
        // The probes that those rules use stay with them.
        self.rules = Some((allowed.collect(), Vec::new()))
            .filter(|(rules, _): &(Vec<_>, _)| rules.len() < parts.rules.len());
    }

    fn retire(
        &mut self,
        service: &Assignment<'a>,
        balancer: &ResourceId,
        here: Option<&Target<'a>>,
        progress: &Progress<'a>,
    ) {
        let parts = service.observed.parts_on(balancer).filter(|_| here.is_none());
        if parts.is_some_and(|parts| !(parts.rules.is_empty() && parts.probes.is_empty())) {
            self.rules = Some(Default::default());
        }
        // The last may have to stay, so those whose addresses are wanted elsewhere go first.
        let is_awaited = |it| service.target().is_some_and(|target| target.awaits_address_of(it));
        let former = progress.former.iter().filter(|(it, _)| it.balancer == balancer);
        let has_awaited = former.clone().any(|(it, _)| is_awaited(it));
        let released =
            former.filter(|(it, phase)| *phase == Phase::Released && is_awaited(it) == has_awaited);
        self.released_frontends.extend(released.map(|(frontend, _)| *frontend));
    }

    /// A Local Service's own pool goes with its last rule, which alone shows whose it is.
    fn release_pools(
        &mut self,
        service: &Assignment<'a>,
        balancer: &ResourceId,
        here: Option<&Target<'a>>,
    ) {
        let has_pool = service.claim.resources.iter().any(|id| id.is_inside(balancer));
        let local_pools = Family::BOTH
            .into_iter()
            .filter(|_| has_pool)
            .map(|it| names::local_pool(&service.claim.key, it));
        self.released_pools.extend(local_pools.filter(|pool| {
            service.claim.resources.contains(&names::pool_id(balancer, pool))
                && here.is_none_or(|it| it.rules().all(|rule| pool != rule.properties.pool_name()))
        }));
    }
}

/// The frontend called `name` with the address of `from`. What else the `namesake` has stays, its
/// zones above all, which Azure does not let change.
fn moved(from: &Frontend, name: &Name, namesake: Option<&ObservedFrontend<'_>>) -> Frontend {
    let mut properties = from.properties.clone();
    // Only a static address can be asked for under another name.
    if properties.subnet.is_some() && properties.private_address.is_some() {
        properties.allocation = Some("Static".into());
    }
    match namesake.map(|it| it.resource) {
        Some(namesake) => {
            let properties =
                FrontendProperties { rest: namesake.properties.rest.clone(), ..properties };
            Frontend { properties, ..namesake.clone() }
        }
        None => Frontend { zones: from.zones.clone(), ..Frontend::new(name.clone(), properties) },
    }
}
