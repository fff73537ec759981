//! The Node controllers' reconciler, between the watch and the edits that it asks for.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use k8s_openapi::serde::Deserialize;
use nodes_control::{Periods, Reconciler};
use nodes_plan::{Cluster, Edit, Host, RangeSettings, Settings, Style};
use serde_json::Value;
use tokio::time::Instant;

use super::{MOST_PLANS, Process};
use crate::json::{items, merge, text};
use crate::world::{State, World};

const PERIODS: Periods = Periods {
    routes: Duration::from_secs(60),
    lifecycle: Duration::from_secs(5),
    addresses: Duration::from_secs(300),
};

pub async fn run(world: &World, arm: arm::Client) {
    let ranges = vec!["10.240.0.0/21".parse().unwrap()];
    let settings = Settings {
        config: world.config.clone(),
        initialise: Some(Style::default()),
        lifecycle: true,
        routes: Some(ranges.clone()),
        ranges: Some(RangeSettings {
            cluster: ranges,
            withheld: Vec::new(),
            mask_ipv4: 24,
            mask_ipv6: 64,
            reads_tags: false,
        }),
    };
    let mut reconciler = Reconciler::new(settings, PERIODS, arm, Default::default())
        .with_policy(super::policy(world));
    reconciler.restore(world.state().leases.load().nodes);
    let (mut cluster, mut seen, mut cursor) = (Cluster::default(), BTreeMap::new(), None);
    let (mut news, mut is_outdated) = (world.news(), true);
    for _ in 0..MOST_PLANS {
        news.mark_unchanged();
        let changes = {
            let state = world.state();
            let is_stale = cursor.is_some() && state.watch_is_stale_until > Instant::now();
            if is_stale { Vec::new() } else { state.nodes.watch(&mut cursor) }
        };
        is_outdated |= !changes.is_empty();
        for (uid, node) in changes {
            cluster.hosts.remove(&uid);
            let parse = |node: &Value| Host::parse(&Deserialize::deserialize(node).unwrap());
            cluster.hosts.extend(node.as_ref().map(|node| (uid.clone(), parse(node))));
            seen.insert(uid, node.unwrap_or_default());
        }
        if is_outdated {
            let time = Timestamp::UNIX_EPOCH + world.state().checker.elapsed();
            let plan = reconciler.plan(&cluster, time);
            world.state().store_ledger(|it| &mut it.nodes, reconciler.ledger_changes());
            plan.write.iter().for_each(|write| reconciler.send(write));
            let state = &mut *world.state();
            for (uid, edit) in &plan.edits {
                if state.nodes.is_current(&seen[uid]) && state.may_send(Process::Controller) {
                    make(state, text(&seen[uid]["metadata"]["name"]), edit, time);
                    world.ring();
                }
            }
            let write = reconciler.is_writing().then(|| "the route table".to_owned());
            let edit = plan.edits.first_key_value().map(|edit| format!("{edit:?}"));
            state.set_unfinished("the Node controllers", write.or(edit));
        }
        is_outdated = tokio::select! {
            biased;
            () = world.watch(&mut news) => false,
            () = reconciler.changed() => true,
        };
    }
    unreachable!("the Node controllers spin");
}

fn make(state: &mut State, name: &str, edit: &Edit, time: Timestamp) {
    state.checker.node_edited(&state.nodes, name, edit);
    if edit.deletes {
        return state.nodes.remove(name);
    }
    state.nodes.edit(name, |node| {
        let status = edit.status_patch(time).unwrap_or_default();
        for condition in items(&status["status"]["conditions"]) {
            super::kubelets::set_condition(node, condition.clone());
        }
        if let Some(addresses) = &edit.addresses {
            node["status"]["addresses"] = serde_json::json!(addresses);
        }
        let version = text(&node["metadata"]["resourceVersion"]).to_owned();
        edit.patch(&version).iter().for_each(|patch| merge(node, patch));
    });
}
