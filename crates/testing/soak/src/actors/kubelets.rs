//! A running machine registers its Node, and the Node of one that is gone stops being ready.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::json::items;
use crate::world::{State, World};

const PERIOD: Duration = Duration::from_secs(7);

pub async fn run(world: World) {
    loop {
        let is_azure_idle = world.sim.is_idle();
        if is_azure_idle {
            world.state().take_stock();
        }
        if report(&mut world.state()) {
            world.ring();
        }
        sleep(PERIOD).await;
    }
}

/// Returns whether a Node or an endpoint changed.
fn report(state: &mut State) -> bool {
    let has_moved = state.checker.reschedule_endpoints() | state.lift_marks();
    if state.kubelets_are_silent_until > Instant::now() {
        return has_moved;
    }
    state.checker.nodes_return();
    let (machines, nodes) = (state.checker.machines(), &mut state.nodes);
    let is_ready = |node: &Value| {
        items(&node["status"]["conditions"])
            .any(|it| it["type"] == "Ready" && it["status"] == "True")
    };
    let silent =
        nodes.current.iter().filter(|(name, it)| is_ready(it) && !machines.contains_key(*name));
    let silent: Vec<String> = silent.map(|(name, _)| name.clone()).collect();
    for name in &silent {
        nodes.edit(name, |node| set_condition(node, json!({"type": "Ready", "status": "Unknown"})));
    }
    // A VM's Node without a provider ID gives Lazuli no evidence, so an operator deletes it.
    let is_nameless = |(name, it): &(&String, &Value)| {
        name.starts_with("k8s-")
            && it["spec"]["providerID"].is_null()
            && !machines.contains_key(*name)
    };
    let nameless: Vec<_> =
        nodes.current.iter().filter(is_nameless).map(|(name, _)| name.clone()).collect();
    nameless.iter().for_each(|name| nodes.remove(name));
    let new: Vec<_> = machines.keys().filter(|name| !nodes.current.contains_key(*name)).collect();
    for name in &new {
        let taint = "node.cloudprovider.kubernetes.io/uninitialized";
        nodes.store(json!({
            "metadata": {"name": name},
            "spec": {"taints": [{"key": taint, "value": "true", "effect": "NoSchedule"}]},
            "status": {
                "conditions": [{"type": "Ready", "status": "True"}],
                "addresses": [{"type": "Hostname", "address": name}],
            },
        }));
    }
    has_moved || !(silent.is_empty() && new.is_empty() && nameless.is_empty())
}

impl State {
    pub fn mark_leaving(&mut self, name: &str, time: Duration) {
        self.set_mark(name, true);
        self.checker.marked_as_leaving(name);
        self.leaving.insert(name.into(), Instant::now() + time);
    }

    /// Returns whether any Node's time was over.
    fn lift_marks(&mut self) -> bool {
        let over: Vec<_> =
            self.leaving.extract_if(.., |_, until| *until <= Instant::now()).collect();
        over.iter().for_each(|(name, _)| self.set_mark(name, false));
        !over.is_empty()
    }

    fn set_mark(&mut self, name: &str, is_leaving: bool) {
        let mark = json!({"key": reconcile::leaving::SCALE_DOWN_TAINT, "effect": "NoSchedule"});
        self.nodes.edit(name, |node| {
            let others = items(&node["spec"]["taints"]).filter(|it| **it != mark).cloned();
            node["spec"]["taints"] = others.chain(is_leaving.then(|| mark.clone())).collect();
        });
    }
}

pub fn set_condition(node: &mut Value, condition: Value) {
    let others = items(&node["status"]["conditions"]).filter(|it| it["type"] != condition["type"]);
    node["status"]["conditions"] = others.chain([&condition]).cloned().collect();
}
