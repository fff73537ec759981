//! One plan: the stages in their order, and the report that they add up to.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;

use azure::{Kind, ResourceId};
use reconcile::{Blocked, Drift, Observed, Problem, ServiceId, View};

use crate::adopt::{absent_services, adopt};
use crate::advance::{Phase, Progress, advance};
use crate::assign::{Assignment, Intent, assign};
use crate::cluster::Cluster;
use crate::diff::{Finding, diff};
use crate::input::Input;
use crate::ledger::Claim;
use crate::lint::lint;
use crate::memory::Memory;
use crate::names;
use crate::observe::{Network, ObservedIp, ip_scope};
use crate::orphan_search;
use crate::output::{Lessons, Plan};
use crate::parse::{Access, Service};
use crate::pools::{Pools, memberships};
use crate::render::render;
use crate::report::{Confirmed, Outcome, Report};
use crate::reuse::{Reuse, count_claimants, find_settled};
use crate::settings::Settings;
use crate::settled::SettledServices;

pub fn plan(settings: &Settings, cluster: &Cluster, observed: &Observed, memory: &Memory) -> Plan {
    let plan_but_for = |paused| {
        let reusing = |settled| run_stages(paused, settled, settings, cluster, observed, memory);
        let (plan, nothing) = (reusing(&memory.settled), SettledServices::new());
        // So every test of a development build also shows that reuse changes no plan.
        if plan.reused > 0 {
            debug_assert_eq!(plan, Plan { reused: plan.reused, ..reusing(&nothing) });
        }
        plan
    };
    let none = BTreeSet::new();
    let repairing = plan_but_for(&none);
    let is_paused = |id: &&ServiceId| {
        memory.policy.drift != Drift::Repair
            || cluster.services.get(id).is_some_and(|it| it.pauses_drift_repair)
    };
    let drifted = repairing.services.iter().filter(|(_, report)| !report.drift.is_empty());
    let paused: BTreeSet<_> =
        drifted.clone().map(|(id, _)| id).filter(is_paused).cloned().collect();
    if paused.is_empty() {
        return repairing;
    }
    // Drift shows only in a plan that repairs it, so one that leaves it takes a second pass.
    let mut plan = plan_but_for(&paused);
    for (id, found) in drifted.filter(|_| memory.policy.drift != Drift::Off) {
        plan.services.entry(id.clone()).and_modify(|report| report.drift = found.drift.clone());
    }
    plan.reads.scopes.extend(repairing.reads.scopes.iter().cloned());
    plan.reads.fresh.extend(repairing.reads.fresh.iter().cloned());
    plan.namespaces.extend(repairing.namespaces.iter().cloned());
    plan
}

fn run_stages(
    paused: &BTreeSet<ServiceId>,
    settled: &SettledServices,
    settings: &Settings,
    cluster: &Cluster,
    observed: &Observed,
    memory: &Memory,
) -> Plan {
    let config = &*settings.config;
    let mut view = View::new(observed, config);
    let network = match Network::observe(&mut view, settings, cluster, &memory.ledger) {
        Ok(network) => network,
        Err(blocked) => return without_azure(cluster, view, &blocked),
    };
    let input = Input { settings, config, cluster, memory, observed, network: &network };
    let parts = network.parts_by_service();
    let absent = absent_services(input, &parts);
    let unpaused = settled.iter().filter(|(id, _)| !paused.contains(id));
    let reuse = Reuse::find(input, &view, &parts, unpaused);
    let present = cluster.services.iter().filter(|(id, _)| !reuse.leaves_out(id));
    let adopted = adopt(input, &mut view, parts, present.map(|(_, it)| &**it), &absent);

    let assigned = assign(input, &mut view, &adopted, paused);
    let services = &assigned.services[..];
    let pools = memberships(input, &mut view, services);
    let progress = advance(input, &mut view, services, &pools);
    let rendered = render(input, &mut view, services, &progress, &pools);
    let mut diff = diff(input, &mut view, services, &progress, &pools, &rendered);

    let mut plan = Plan {
        orphans: orphan_search::find(input, &mut view, services),
        namespaces: assigned.namespaces.clone(),
        node_notices: &pools.node_notices | &diff.node_notices,
        ..Plan::default()
    };
    let mut lessons = Lessons {
        nodes: pools.addresses.recorded.clone(),
        drained: pools.drains.recorded.clone(),
        verdict: pools.departures.verdict.clone(),
        strays: pools.departures.strays.clone(),
        unwatched: pools.unwatched.clone(),
        has_tags: take(&mut diff.has_tags),
        ..Lessons::default()
    };
    for (id, pool) in &pools.all {
        plan.pool_users
            .insert(id.clone(), pool.users.iter().map(|it| services[*it].id().clone()).collect());
        lessons.members.insert(id.clone(), pool.known_members.clone());
    }
    let (mut claims, mut reports) = (Vec::new(), Vec::new());
    for (position, finding) in take(&mut diff.findings).into_iter().enumerate() {
        let (service, progress) = (&services[position], &progress[position]);
        let unfinished = unfinished(&view, service, progress, &finding);
        let group = rendered.security_group.as_ref();
        let admitted = group.and_then(|it| it.admitted.get(&position));
        let mut claim =
            next_claim(input, service, &pools, &finding, admitted, unfinished.is_none());
        // What we take from a Service ourselves must not pass for drift later.
        let is_narrowed = finding.is_written && matches!(service.intent, Intent::Keep);
        if is_narrowed || group.is_some_and(|it| it.losing_last_node.contains(&position)) {
            claim.iter_mut().for_each(|claim| claim.is_changing = true);
        }
        claims.extend(claim.map(|claim| (service.id().clone(), claim.into())));
        if !service.observed.is_absent {
            reports.push((service.id().clone(), report(service, unfinished, finding)));
        }
    }
    (lessons.claims, plan.services) =
        (BTreeMap::from_iter(claims).into(), BTreeMap::from_iter(reports));
    let claimants = count_claimants(input, services);
    lessons.settled = find_settled(input, (services, &pools, &diff), (&plan, &lessons), &claimants);
    if !reuse.is_borne_out(&lessons.settled, &claimants) {
        return run_stages(paused, &SettledServices::new(), settings, cluster, observed, memory);
    }
    reuse.complete(input, &mut plan, &mut lessons);
    let may_exist = |id: &ResourceId| {
        observed.listings.values().any(|listing| listing.contains_key(id))
            || config.security_group.as_ref() == Some(id)
            || lessons.claims.values().any(|claim| claim.resources.contains(id))
    };
    lessons.once_untagged =
        memory.ledger.overridden_tags.keys().filter(|id| !may_exist(id)).cloned().collect();
    lessons.drained.extend(diff.writes.iter().flat_map(|it| it.effect.records.iter().cloned()));
    let unserved = services.iter().zip(&progress).filter(|(_, it)| it.phase < Phase::Serving);
    let awaited: BTreeMap<_, _> =
        unserved.filter_map(|(it, _)| Some((it.id(), &it.target()?.balancer))).collect();
    for mut write in diff.writes {
        let balancers = write.effect.services.iter().filter_map(|it| awaited.get(it));
        write.effect.leads_to =
            balancers.filter(|it| ***it != write.resource).map(|it| (*it).clone()).collect();
        match lint(&write, cluster, observed) {
            Ok(()) => plan.writes.push(write),
            Err(why) => {
                let message = format!(
                    "a fault in Lazuli: the write to {} is withheld, since {why}",
                    write.resource.short()
                );
                plan.hold_back(
                    &write,
                    &Problem { code: Some("WriteWithheld".into()), ..message.into() },
                );
            }
        }
    }
    Plan { reads: view.into_reads(), lessons: Some(lessons), ..plan }
}

fn without_azure(cluster: &Cluster, view: View<'_>, blocked: &Blocked) -> Plan {
    let report = |service: &Service| Report {
        outcome: blocked_outcome(service, blocked.clone()),
        notices: service.notices.clone(),
        drift: BTreeSet::new(),
        confirmed: None,
    };
    let services = cluster.services.iter().map(|(id, it)| (id.clone(), report(it))).collect();
    Plan { services, reads: view.into_reads(), ..Plan::default() }
}

/// What keeps Azure from having just what the Service's intent says.
fn unfinished(
    view: &View<'_>,
    service: &Assignment<'_>,
    progress: &Progress<'_>,
    finding: &Finding,
) -> Option<Blocked> {
    let pending =
        service.observed.pending.iter().filter_map(|id| Some((view.observed.pending.get(id)?, id)));
    let pending = pending.map(|(effect, id)| view.awaiting(&effect.scope, id));
    let mut unfinished = None;
    for blocked in progress.blocked.iter().chain(&finding.blocked).cloned().chain(pending) {
        blocked.add_to(&mut unfinished);
    }
    unfinished
}

fn report(service: &Assignment<'_>, unfinished: Option<Blocked>, finding: Finding) -> Report {
    let it = service.service();
    let confirmed = service.target().filter(|_| unfinished.is_none()).map(|target| {
        let mut addresses: Vec<_> = target.held_addresses().collect();
        for address in &target.desired().additional_addresses {
            addresses.extend((!addresses.contains(address)).then_some(*address));
        }
        Confirmed {
            revision: target.revision.clone(),
            balancer: target.balancer.name().into(),
            addresses,
        }
    });
    let mut blocked = service.blocked.clone();
    unfinished.into_iter().for_each(|it| it.add_to(&mut blocked));
    let outcome = match (blocked, &confirmed) {
        _ if matches!(service.intent, Intent::Pause) => Outcome::Ready(it.reported.clone()),
        (Some(blocked), _) => blocked_outcome(it, blocked),
        (None, Some(confirmed)) => Outcome::Ready(confirmed.addresses.clone()),
        (None, None) => Outcome::Released,
    };
    let notices = [&it.notices[..], &service.notices, &finding.notices].concat();
    Report { outcome, notices, drift: finding.drift, confirmed }
}

fn blocked_outcome(service: &Service, blocked: Blocked) -> Outcome {
    match blocked {
        _ if !service.has_finalizer && !service.is_leaving => Outcome::NeedsFinalizer,
        Blocked::Wait(what) => Outcome::Waiting(what),
        Blocked::Refuse(problem) => Outcome::Refused(problem),
    }
}

/// A claim grows before the writes that need it, and shrinks only once Azure has confirmed them all.
fn next_claim<'a>(
    input: Input<'a>,
    service: &Assignment<'a>,
    pools: &Pools<'a>,
    finding: &Finding,
    admitted: Option<&Option<Access>>,
    is_finished: bool,
) -> Option<Claim> {
    let observed = service.observed;
    let mut claim = match &service.intent {
        _ if !observed.is_claimed => return None,
        Intent::Remove if is_finished && service.blocked.is_none() => return None,
        Intent::Pause
            if observed.is_absent && is_finished && !has_orphans(input, service, pools) =>
        {
            return None;
        }
        Intent::Serve(target) if is_finished => {
            let mut claim = Claim {
                key: service.claim.key.clone(),
                confirmed: Some(target.revision.digest.clone()),
                moved_from: service
                    .claim
                    .moved_from
                    .clone()
                    .filter(|_| !target.is_last_applied(observed.service)),
                ..observed.shown_claim(input)
            };
            target.claim(input, &mut claim);
            // A pool that was made for the Service is filled to the end, even if pools are pre-configured.
            let stays = |id| pools.all.get(id).is_some_and(|pool| !pool.joins.is_empty());
            claim.resources.extend(service.claim.resources.iter().filter(|id| stays(id)).cloned());
            claim
        }
        _ => service.claim.clone(),
    };
    if finding.is_written
        && service.target().is_some_and(|it| !it.is_last_applied(observed.service))
    {
        claim.moved_from = observed.service.recorded_digest().map(String::from);
    }
    let is_kept = !matches!(service.intent, Intent::Serve(_) | Intent::Remove);
    claim.admitted = match admitted {
        Some(it) => it.clone().map(|it| (observed.service.present.digest.clone(), it)),
        None => claim.admitted.filter(|_| is_kept),
    };
    claim.resources.extend(finding.resources.iter().cloned());
    Some(claim)
}

/// Whether a Service that Kubernetes no longer has may have left something in Azure.
fn has_orphans(input: Input<'_>, service: &Assignment<'_>, pools: &Pools<'_>) -> bool {
    let (observed, network) = (service.observed, input.network);
    let may_exist =
        |ip| network.ips.get(ip).is_some() || !input.observed.listings.contains_key(&ip_scope(ip));
    // A successor of the same name has the same tag.
    let is_its = |ip: &ObservedIp<'_>| {
        network.frontend_of(ip.resource).is_none_or(|it| it.namesake.as_ref() == Some(service.id()))
    };
    let is_own_pool = |id: &ResourceId| {
        let balancer = id.parent().and_then(|it| network.balancer(&it));
        !names::is_cluster_pool(input.settings, id.name())
            && balancer.is_some_and(|it| it.pool(id.name()).is_some())
    };
    observed.parts.iter().any(|it| !it.rules.is_empty() || !it.probes.is_empty())
        || observed.frontends().any(|frontend| frontend.user_besides(service.id()).is_none())
        || network.ips.tagged_with(&service.service().key).any(is_its)
        || service.claim.resources_of(Kind::PUBLIC_IP).any(may_exist)
        || service.claim.resources.iter().any(is_own_pool)
        || observed.rules_known.is_err()
        || network.shows_entries().is_err()
        || (!service.claim.node_ports.is_empty() && pools.addresses.is_whole.is_err())
}
