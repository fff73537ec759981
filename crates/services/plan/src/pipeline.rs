//! One plan: the stages in their order.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;

use azure::ResourceId;
use reconcile::{Drift, Observed, Problem, ServiceId, View, Write};

use crate::adopt::{absent_services, adopt};
use crate::advance::{Phase, advance};
use crate::assign::assign;
use crate::cluster::Cluster;
use crate::conclude::{conclude, unechoed, unplanned};
use crate::diff::diff;
use crate::input::Input;
use crate::lint::lint;
use crate::memory::Memory;
use crate::observe::Network;
use crate::orphan_search;
use crate::output::{Lessons, Plan};
use crate::pools::memberships;
use crate::render::render;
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
        Err(blocked) => {
            let reports =
                cluster.services.iter().map(|(id, it)| (id.clone(), unplanned(it, &blocked)));
            return Plan {
                services: reports.collect(),
                reads: view.into_reads(),
                ..Plan::default()
            };
        }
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
    let shared = network.balancers.iter().map(|it| it.id()).chain(&config.security_group);
    let inherited = services.iter().filter(|it| {
        (memory.is_restored || memory.inherited.contains(it.id()))
            && it.claim.is_changing
            && it.target().is_none_or(|it| it.is_built)
    });
    let mut lessons = Lessons {
        inherited: inherited.map(|it| it.id().clone()).collect(),
        never_confirmed: shared.filter(|it| input.was_never_confirmed(it)).cloned().collect(),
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
    let found = (take(&mut diff.findings), &diff.edited_addresses);
    (lessons.claims, plan.services) =
        conclude(input, &view, services, &progress, &pools, &rendered, found);
    let claimants = count_claimants(input, services);
    lessons.settled = find_settled(input, (services, &pools, &diff), (&plan, &lessons), &claimants);
    if !reuse.is_borne_out(&lessons.settled, &claimants) {
        return run_stages(paused, &SettledServices::new(), settings, cluster, observed, memory);
    }
    reuse.complete(input, &mut plan, &mut lessons);
    lessons.unechoed = unechoed(input, &plan.services);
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
                let problem = withheld(&write, &why);
                plan.hold_back(&write, &problem);
                plan.withheld.push(problem);
            }
        }
    }
    Plan { reads: view.into_reads(), lessons: Some(lessons), ..plan }
}

fn withheld(write: &Write, why: &str) -> Problem {
    let resource = write.resource.short();
    let message = format!("a fault in Lazuli: the write to {resource} is withheld, since {why}");
    Problem { code: Some("WriteWithheld".into()), ..message.into() }
}
