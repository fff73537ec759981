//! Giving each Service its frontends, rules and probes.

use azure::Name;
use azure::model::{Child, List, Pool, Rule};

use super::Draft;
use crate::observed::{Setback, Step};
use crate::planner::case::Case;
use crate::planner::target::Target;
use crate::planner::{names, private_link, public_ip, rules};

impl<'r, 'a> Draft<'r, 'a> {
    pub(super) fn set_rules(&mut self) {
        for case in self.cases {
            match (
                case.target().filter(|target| target.balancer == *self.id),
                case.holding_on(self.id),
            ) {
                (Some(target), _) if target.is_built => {}
                (Some(target), _) => {
                    // Also where another Service's change to the shared probe would put it right.
                    case.differs_in(self.id);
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
    fn make_room(&mut self, case: &'r Case<'a>, target: &Target<'a>) -> Step<()> {
        if target.moves() {
            return Err(Setback::Wait("leaving its old load balancer".into()));
        }
        for half in &target.halves {
            for seat in &half.frontend.displaces {
                if seat.frontend.name != half.frontend.name {
                    private_link::detach(
                        self.round,
                        case,
                        &names::frontend_id(self.id, &seat.frontend.name),
                    )?;
                }
                let address = public_ip::given_up(self.round, seat)
                    .filter(|address| !target.addresses().any(|kept| kept == *address));
                if address.is_some_and(|address| !self.guard.is_closed(address)) {
                    return Err(Setback::Wait("closing its old address".into()));
                }
                // Its deny entry outlives its rules, and after the swap only the status would lead there.
                let is_lost =
                    |it| !self.guard.is_unlisted(it) && !case.service.reported.contains(&it);
                if address.is_some_and(is_lost) {
                    if !seat.rules.is_empty() {
                        let rules = self.edit(case).rules.edit();
                        rules.retain(|rule| seat.frontend.name != rule.properties.frontend_name());
                    }
                    return Err(Setback::Wait("closing its old address".into()));
                }
            }
        }
        Ok(())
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
        let built = case.holding_on(self.id).into_iter().flat_map(|holding| &holding.rules);
        let is_replaced =
            |rule: &Rule| !target.rules().any(|wanted| rules::same_rule(rule, wanted));
        let is_displaced = target.halves.iter().any(|half| !half.frontend.displaces.is_empty());
        if !is_displaced && !self.guard.admits(case.id()) && built.copied().any(is_replaced) {
            return case.wait("opening its new ports before the old rules go");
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
