//! The loop that plans whenever Kubernetes or Azure has news.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use nodes_plan::{Plan, RangeSettings, Settings, Style};
use reconcile::Policy;
use runtime::events::Events;
use runtime::process::watchdog::Loop;
use runtime::{Context, LeaseStore, LedgerLeases, Options};
use tokio::sync::mpsc::UnboundedReceiver;

use crate::editor::Editor;
use crate::reconciler::{Periods, Reconciler};
use crate::store::{NodeChange, NodeStore};

/// The longest that the route table's write waits for Nodes that are just being made ready for it.
const LONGEST_GATHERING: Duration = Duration::from_secs(5);

/// What the Node planner runs with; `None` if all its controllers are off.
pub fn settings(options: &Options, config: Arc<azure::Config>) -> Option<Settings> {
    options.manages_nodes().then(|| Settings {
        config,
        initialise: (options.cloud_node || options.windows_node).then_some(Style {
            wait_routes: false,
            beta_labels: true,
            windows_only: !options.cloud_node,
        }),
        lifecycle: options.node_lifecycle,
        routes: options.routes.then(|| options.cluster_cidrs.clone()),
        ranges: options.node_ipam.then(|| RangeSettings {
            cluster: options.cluster_cidrs.clone(),
            withheld: options.service_cidrs.clone(),
            mask_ipv4: options.mask_ipv4,
            mask_ipv6: options.mask_ipv6,
            reads_tags: options.cloud_allocator,
        }),
    })
}

/// Runs the enabled Node controllers until the future is dropped.
pub async fn run(context: Context, policy: Policy, updates: UnboundedReceiver<NodeChange>) {
    let ledger = context.options.routes.then(|| LedgerLeases::NODES.store(&context.leases));
    let Context { accounts, arm, config, options, metrics, ready, .. } = context;
    let Some(settings) = settings(&options, config) else { return };
    let periods = Periods {
        routes: options.route_period,
        lifecycle: options.node_monitor_period,
        addresses: options.node_status_period,
    };
    let (events, event_writer) = Events::new(accounts.nodes.clone(), "cloud-node-controller");
    let reconciler = Reconciler::new(settings, periods, arm, metrics).with_policy(policy);
    let store = NodeStore::new(updates, options.node_selector.is_some());
    let editor = Editor::new(accounts.nodes, Some(events)).routing_as(accounts.routes);
    // With the Service controller on, that one says when the process is ready.
    let ready = (!options.services).then_some(&*ready);
    tokio::select! {
        () = event_writer => {}
        () = serve(reconciler, store, editor, ledger, ready) => {}
    }
}

pub(crate) async fn serve(
    mut reconciler: Reconciler,
    mut store: NodeStore,
    mut editor: Editor,
    mut ledger: Option<LeaseStore>,
    ready: Option<&AtomicBool>,
) {
    if let Some(ledger) = &mut ledger {
        reconciler.restore(ledger.load().await);
    }
    store.synced().await;
    ready.inspect(|ready| ready.store(true, Ordering::Relaxed));
    tracing::info!(nodes = store.cluster().hosts.len(), "serving Nodes");

    let (mut plan, mut is_outdated) = (Plan::default(), true);
    let mut gathering_until = None;
    let mut turns = Loop::new("the Node loop");
    loop {
        if std::mem::take(&mut is_outdated) {
            plan = reconciler.plan(store.cluster(), Timestamp::now());
            editor.warn(store.cluster(), &plan);
        }
        editor.send(&store, &plan);
        // The ledger comes before the write that adds or drops a route.
        if let Some(ledger) = &mut ledger {
            ledger.save(reconciler.ledger_changes()).await;
        }
        gathering_until = plan
            .write
            .as_ref()
            .map(|_| gathering_until.unwrap_or(apply::now() + LONGEST_GATHERING));
        let gathers = gathering_until.is_some_and(|until| apply::now() < until)
            && editor.is_preparing_routes(&plan);
        if let Some(write) = plan.write.take_if(|_| !gathers) {
            reconciler.send(&write);
            gathering_until = None;
        }
        let _waiting = turns.wait().await;
        tokio::select! {
            is_news = store.changed() => is_outdated = is_news,
            () = reconciler.changed() => is_outdated = true,
            refused = editor.changed() => is_outdated = store.concede(&refused),
            () = apply::sleep_until(gathering_until) => {}
            () = apply::sleep_until(ledger.as_ref().and_then(LeaseStore::next_retry)) => {}
        }
        is_outdated |= store.catch_up();
    }
}
