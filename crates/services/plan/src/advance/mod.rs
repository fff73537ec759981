//! Advance: each address of a Service gets its phase, from what Azure has confirmed so far.
//!
//! | Phase | Frontend | Rules | Allow entries | Deny entries | It ends when a read shows |
//! |---|---|---|---|---|---|
//! | [`Reserved`](Phase::Reserved) | yes | no | no | no | that the address is ours |
//! | [`Guarded`](Phase::Guarded) | yes | no | yes | yes | its entries |
//! | [`Serving`](Phase::Serving) | yes | yes | yes | yes | that the Service's next address serves |
//! | [`Closing`](Phase::Closing) | yes | no | no | while a rule may stand | no entry |
//! | [`Released`](Phase::Released) | no | no | no | no | |
//!
//! So we have entries only on addresses that we hold, and a restriction is in place before a rule
//! takes traffic. Two short cuts keep both true. A managed public IP holds its address by itself, so
//! it needs a frontend only while it serves. And an address starts at `Serving` if there is nothing
//! to restrict and no traffic to interrupt.

mod closed;
mod flow;

use std::net::IpAddr;

use azure::Scope;
use azure::model::{Rule, State};
use foldhash::{HashMap, HashSet};
use reconcile::{Blocked, Step, View, refuse, wait};

pub use self::closed::{is_closed, is_unlisted};
use self::flow::{Flow, flows, is_changing};
pub use self::flow::{are_in_place, is_restricted_in_time};
use crate::adopt::ObservedService;
use crate::assign::{Assignment, Intent, Target, TargetFrontend, same_rule};
use crate::input::Input;
use crate::observe::{ObservedFrontend, ip_scope};
use crate::pools::{Fill, Pools};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Reserved,
    Guarded,
    Serving,
    Closing,
    Released,
}

pub struct Progress<'a> {
    /// The phase of its target's addresses. They advance together, since one write moves all its rules.
    pub phase: Phase,
    /// Azure would take all of them on the load balancer.
    pub may_attach: bool,
    /// The frontends that it has and that are not its target's, with their phases.
    pub former: Vec<(&'a ObservedFrontend<'a>, Phase)>,
    /// Whatever it has besides its target is to go now.
    pub is_retiring: bool,
    /// Its target has its addresses, rules and machines, and it has no rule on another load balancer.
    pub is_only_at_target: bool,
    /// The traffic that its target asks for, on addresses that we hold.
    pub flows: Vec<Flow>,
    /// Which of its other entries stay.
    pub keeps: Keeps,
    pub blocked: Option<Blocked>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keeps {
    Nothing,
    Denials,
    Everything,
}

pub fn advance<'a>(
    input: Input<'a>,
    view: &mut View<'a>,
    services: &'a [Assignment<'a>],
    pools: &Pools<'a>,
) -> Vec<Progress<'a>> {
    let mut all: Vec<_> = services.iter().map(|it| progress(input, view, it, pools)).collect();
    let is_giving_up =
        |progress: &Progress<'_>| progress.former.iter().any(|(_, it)| *it > Phase::Serving);
    if all.iter().any(is_giving_up) {
        leave_shared_frontends(input, services, &mut all);
    }
    all
}

fn progress<'a>(
    input: Input<'a>,
    view: &mut View<'a>,
    service: &'a Assignment<'a>,
    pools: &Pools<'a>,
) -> Progress<'a> {
    let observed = service.observed;
    let mut it = Progress {
        phase: Phase::Reserved,
        may_attach: false,
        former: Vec::new(),
        is_retiring: false,
        is_only_at_target: false,
        flows: Vec::new(),
        keeps: Keeps::Everything,
        blocked: None,
    };
    match &service.intent {
        Intent::Keep | Intent::Pause => {
            let left = observed
                .frontends()
                .filter(|it| it.address.is_some_and(|at| service.gives_up(input, at)));
            let closed = left.filter(|it| is_closed(input, &service.claim, it));
            it.former.extend(closed.map(|it| (it, Phase::Released)));
            return it;
        }
        Intent::Withdraw => {}
        Intent::Remove => {
            it.is_retiring = true;
            it.keeps =
                if observed.is_known_to_have_no_rule() { Keeps::Nothing } else { Keeps::Denials };
        }
        Intent::Serve(target) => it.pursue(input, view, service, target, pools),
    }
    it.block_on(observed.rules_known.clone());
    if !service.claim.node_ports.is_empty() {
        it.block_on(pools.addresses.is_whole.clone());
    }
    // While the group is being written or has failed, it does not show which entries are in force.
    if service.claim.has_entries {
        // The last applied settings of a refused Service may have been narrowed since Azure confirmed them.
        if !service.was_confirmed() || service.is_refused() {
            it.block_on(input.admit_to_security_group(service.id()));
        }
        it.block_on(input.network.shows_entries());
    }

    let claimed =
        service.claim.addresses.iter().filter_map(|address| input.network.frontend_at(*address));
    for frontend in
        observed.frontends().chain(claimed.filter(|frontend| frontend.is_on_our_balancer))
    {
        if service.target().is_some_and(|target| target.uses(frontend))
            || it.former.iter().any(|(it, _)| it.is(frontend))
        {
            continue;
        }
        let phase = match () {
            () if !it.is_retiring && !service.is_withdrawn_from(input, frontend.balancer) => {
                Phase::Serving
            }
            () if is_closed(input, &service.claim, frontend) => Phase::Released,
            () => {
                it.block_on(input.network.shows_entries());
                Phase::Closing
            }
        };
        it.former.push((frontend, phase));
    }
    it
}

/// A frontend that another Service still uses or wants is no longer this one's to close.
fn leave_shared_frontends<'a>(
    input: Input<'a>,
    services: &'a [Assignment<'a>],
    all: &mut [Progress<'a>],
) {
    let mut in_use: HashSet<IpAddr> = HashSet::default();
    for (service, progress) in services.iter().zip(&*all) {
        let targeted = service.target().into_iter().flat_map(Target::frontends);
        in_use.extend(targeted.filter_map(|it| it.observed?.address));
        let has_nothing =
            service.observed.parts.is_empty() && service.service().reported.is_empty();
        let gives_up = progress.is_retiring || matches!(service.intent, Intent::Withdraw);
        if !(gives_up || has_nothing) {
            in_use.extend(service.claim.addresses.iter().filter(|it| service.may_use(input, **it)));
        }
    }
    for progress in all {
        progress.former.retain(|(frontend, phase)| {
            *phase == Phase::Serving || frontend.address.is_none_or(|it| !in_use.contains(&it))
        });
    }
}

impl<'a> Progress<'a> {
    fn block_on(&mut self, step: Step<()>) {
        step.err().into_iter().for_each(|blocked| blocked.add_to(&mut self.blocked));
    }

    fn pursue(
        &mut self,
        input: Input<'a>,
        view: &mut View<'a>,
        service: &'a Assignment<'a>,
        target: &'a Target<'a>,
        pools: &Pools<'a>,
    ) {
        let observed = service.observed;
        match flows(input, service, target, pools) {
            Ok(flows) => self.flows = flows,
            Err(blocked) => return self.block_on(Err(blocked)),
        }
        let is_held = target.frontends().all(|frontend| frontend.is_held);
        let needs_rules = target.desired().access.needs_rules();
        let has_rules_elsewhere =
            observed.rules().any(|(_, frontend)| *frontend.balancer != target.balancer);
        let is_open = (target.is_built && !has_rules_elsewhere)
            || ((is_held || !needs_rules) && are_in_place(input, &self.flows, |_| true));
        let may_serve = match () {
            () if target.is_built => Ok(()),
            // An address must be seen closed before it is released, so no rule leaves one until that can be seen.
            () if input.network.security_group.is_err()
                && observed.rules().any(|(_, at)| !target.uses(at)) =>
            {
                input.network.shows_entries()
            }
            () if !is_restricted_in_time(input, target, &self.flows) => {
                wait("restricting its address before it takes traffic")
            }
            () if !is_open && replaces_rules(observed, target) => {
                wait("opening its new ports before the old rules go")
            }
            () => Ok(()),
        };
        let may_attach = target
            .frontends()
            .map(|it| may_attach(input, view, service, target, it))
            .fold(Ok(()), Step::and);
        self.phase = match (&may_attach, &may_serve) {
            (Ok(()), Ok(())) => Phase::Serving,
            _ if is_held => Phase::Guarded,
            _ => Phase::Reserved,
        };
        self.may_attach = may_attach.is_ok();
        self.block_on(may_attach.and(may_serve));

        if !target.is_built || observed.rules_known.is_err() {
            return self.block_on(Err(view.awaiting(&input.balancer_scope(), &target.balancer)));
        }
        // A dynamic public IP gets its address only once it is on a frontend.
        for frontend in target.frontends().filter(|frontend| frontend.address.is_none()) {
            match &frontend.ip {
                Some(ip) => view.watch(&ip_scope(&ip.id), &ip.id),
                None => view.watch(&input.balancer_scope(), &target.balancer),
            }
            self.block_on(wait("Azure has not given it an address yet"));
        }
        let fill = fill(service, target, pools);
        // Nothing may be able to join the new pool before the old load balancer has let go of the machines.
        let has_arrived = is_open && matches!(fill, Ok(Fill::Confirmed | Fill::Empty));
        self.is_retiring = is_held && (has_arrived || !has_rules_elsewhere);
        self.keeps = match (has_rules_elsewhere, self.is_retiring) {
            (false, true) => Keeps::Nothing,
            (true, true) => Keeps::Denials,
            (_, false) => Keeps::Everything,
        };
        self.is_only_at_target = is_held
            && !has_rules_elsewhere
            && matches!(fill, Ok(Fill::Confirmed))
            && target.frontends().all(|it| !it.is_trial && it.address.is_some());
        self.block_on(fill.and_then(|fill| match fill {
            Fill::Confirmed => Ok(()),
            Fill::Changing | Fill::Coming => wait("putting machines in its backend pool"),
            Fill::Empty => refuse("there is no Node to send its traffic to"),
        }));
        if !self.is_retiring || target.frontends().any(|frontend| frontend.is_trial) {
            self.block_on(wait("moving to its new address"));
        }
        // A write that was planned for another Service may be taking away entries that this one relies on.
        let group = input.network.group().filter(|_| service.claim.is_changing);
        if let Some(group) = group.filter(|it| is_changing(it, &self.flows)) {
            self.block_on(
                Err(view.awaiting(&Scope::SecurityGroup(group.id().clone()), group.id())),
            );
        }
    }
}

/// Whether building the target takes away or changes a rule that the Service has on that load balancer.
fn replaces_rules(service: &ObservedService<'_>, target: &Target<'_>) -> bool {
    let mut own = service.parts_on(&target.balancer).into_iter().flat_map(|parts| &parts.rules);
    let wanted: HashMap<_, _> = target.rules().map(|rule| (&rule.name, rule)).collect();
    let is_kept = |rule: &Rule| wanted.get(&rule.name).is_some_and(|it| same_rule(rule, it));
    let swaps = target.frontends().any(|it| it.name != it.reserved_name);
    own.any(|(rule, _)| swaps || !is_kept(rule))
}

/// The worst of the pools that its rules lead to.
fn fill(service: &Assignment<'_>, target: &Target<'_>, pools: &Pools<'_>) -> Step<Fill> {
    let with_rules = target.addresses.iter().filter(|address| !address.rules.is_empty());
    let was_ready = service.was_ready();
    let mut worst = Fill::Confirmed;
    for address in with_rules {
        let Some(pool) = pools.get(&target.balancer, &address.pool) else {
            return Ok(Fill::Coming);
        };
        worst = worst.min(match pool.fill {
            Fill::Changing if was_ready => Fill::Confirmed,
            // A machine that is yet to be read may be on its way out.
            Fill::Confirmed if !was_ready && matches!(pool.is_read, Err(Blocked::Wait(_))) => {
                Fill::Changing
            }
            Fill::Empty => pool.is_read.clone().map(|()| Fill::Empty)?,
            fill => fill,
        });
    }
    Ok(worst)
}

/// Passes once Azure would take the address on the Service's load balancer.
fn may_attach<'a>(
    input: Input<'a>,
    view: &mut View<'a>,
    service: &Assignment<'a>,
    target: &Target<'a>,
    frontend: &TargetFrontend<'a>,
) -> Step<()> {
    let is_new = frontend.observed.is_none();
    // A load balancer that is being written already omits an address that it has yet to let go of.
    let others = input.network.balancers.iter().filter(|it| is_new && *it.id() != target.balancer);
    for other in
        others.filter(|it| it.state().is_busy() && service.claim.resources.contains(it.id()))
    {
        view.at_rest(&input.balancer_scope(), other.id(), other.state())?;
    }
    let Some(ip) = &frontend.ip else { return Ok(()) };
    let Some(observed) = ip.observed else { return Err(view.awaiting(&ip_scope(&ip.id), &ip.id)) };
    if !ip.is_complete || observed.state() == State::Failed {
        return Err(view.awaiting(&ip_scope(&ip.id), &ip.id));
    }
    if is_new || service.claim.is_changing {
        view.at_rest(&ip_scope(&ip.id), &ip.id, observed.state())?;
    }
    Ok(())
}
