//! Reads the machine's scheduled events, and tells its Node. It shares no queue with other work.

use std::time::Duration;

use anyhow::{Context, Result};
use arm::Metadata;
use azure::Name;
use azure::model::ScheduledEvent;
use futures::future::join_all;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::jiff::Timestamp;
use kube::api::{EvictParams, ListParams, Patch, PatchParams};
use kube::{Api, Client, Resource, ResourceExt};
use nodes_plan::maintenance::{
    Announcement, approvable, condition_patch, is_to_evict, taint_patch,
};
use runtime::events::Events;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

/// As Azure advises, since a spot machine has only 30 s.
const READ_EVERY: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How often the Node and its pods are looked at again while an event stands.
const CHECK_EVERY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    pub reads: bool,
    pub evicts: bool,
    /// How long after the Node shows an event it is approved, if ever.
    pub approves_after: Option<Duration>,
}

#[derive(Default, PartialEq)]
struct Reading {
    machine: Name,
    events: Vec<ScheduledEvent>,
}

struct Herald {
    settings: Settings,
    name: String,
    client: Client,
    metadata: Metadata,
    events: Events,
    /// The reason that the Node shows, and since when.
    shown: Option<(&'static str, Instant)>,
}

/// Runs for ever. Even if it reads nothing, it takes back what an earlier process has put on the Node.
pub async fn serve(settings: Settings, name: String, client: Client, metadata: Metadata) {
    let (publish, readings) = watch::channel((!settings.reads).then(Reading::default));
    let (events, writer) = Events::new(client.clone(), "cloud-node-manager");
    let herald = Herald { settings, name, client, metadata: metadata.clone(), events, shown: None };
    let reading = async {
        if settings.reads {
            keep_reading(&metadata, &publish).await;
        }
    };
    tokio::join!(reading, herald.follow(readings), writer);
}

/// A failed read changes nothing, so it neither drains a Node nor ends a drain.
async fn keep_reading(metadata: &Metadata, publish: &watch::Sender<Option<Reading>>) {
    let (mut known, mut failures) = (None::<Name>, 0);
    loop {
        let read = async {
            let events = metadata.scheduled_events().await?;
            if known.is_none() && !events.is_empty() {
                known = Some(metadata.instance().await?.compute.name).filter(|it| !it.is_empty());
            }
            arm::Result::Ok(Reading { machine: known.clone().unwrap_or_default(), events })
        };
        match read.await {
            Ok(reading) => {
                failures = 0;
                publish.send_if_modified(|last| last.replace(reading) != *last);
            }
            Err(error) if failures == 0 => {
                warn!(%error, "cannot read scheduled events");
                failures = 1;
            }
            Err(_) => failures += 1,
        }
        sleep(reconcile::backoff(READ_EVERY, failures.max(1), LONGEST_PAUSE)).await;
    }
}

impl Herald {
    async fn follow(mut self, mut readings: watch::Receiver<Option<Reading>>) {
        let mut failures = 0;
        loop {
            let latest = readings
                .borrow_and_update()
                .as_ref()
                .map(|it| (it.machine.clone(), it.events.clone()));
            let outcome = match &latest {
                Some((machine, events)) => self.act_on(machine, events).await,
                None => Ok(()),
            };
            failures = if outcome.is_ok() { 0 } else { failures + 1 };
            let pause = match outcome {
                Ok(()) if self.shown.is_some() => CHECK_EVERY,
                Ok(()) => Duration::MAX,
                Err(error) => {
                    warn!("cannot act on scheduled events: {error:#}");
                    reconcile::backoff(READ_EVERY / 4, failures, LONGEST_PAUSE)
                }
            };
            drop(timeout(pause, readings.changed()).await);
        }
    }

    async fn act_on(&mut self, machine: &Name, events: &[ScheduledEvent]) -> Result<()> {
        let (nodes, params, now) =
            (Api::<Node>::all(self.client.clone()), PatchParams::default(), Timestamp::now());
        let wanted = Announcement::of(events, machine, now);
        // The agent needs no right to get Nodes.
        let listed = nodes
            .list(&ListParams::default().fields(&format!("metadata.name={}", self.name)))
            .await?;
        let mut node = match listed.items.into_iter().next() {
            None if wanted.is_none() => return Ok(()),
            node => node.context("the Node has not registered")?,
        };
        if let Some(patch) = condition_patch(&node, wanted.as_ref(), now) {
            node = nodes.patch_status(&self.name, &params, &Patch::Strategic(patch)).await?;
            match &wanted {
                Some(it) => self.events.warning(&node.object_ref(&()), it.reason, &it.message),
                None => info!("the machine has no scheduled event any more"),
            }
        }
        let since =
            |reason| self.shown.filter(|(it, _)| *it == reason).unwrap_or((reason, Instant::now()));
        self.shown = wanted.as_ref().map(|it| since(it.reason));

        let evicts = self.settings.evicts && wanted.is_some_and(|it| it.drains());
        if let Some(patch) = taint_patch(&node, evicts) {
            nodes.patch(&self.name, &params, &Patch::Merge(patch)).await?;
        }
        let is_empty = !evicts || self.evict().await? == 0;
        let is_due = self
            .shown
            .zip(self.settings.approves_after)
            .is_some_and(|((_, since), wait)| since.elapsed() >= wait);
        for id in approvable(events, machine, now).into_iter().filter(|_| is_empty && is_due) {
            self.metadata.approve_event(id).await?;
            info!(event = id, "approved a scheduled event");
        }
        Ok(())
    }

    /// Returns how many pods are still to go.
    async fn evict(&self) -> Result<usize> {
        let on_node = ListParams::default().fields(&format!("spec.nodeName={}", self.name));
        let mut pods = Api::<Pod>::all(self.client.clone()).list(&on_node).await?.items;
        pods.retain(is_to_evict);
        let evict = async |pod: &Pod| {
            let api =
                Api::<Pod>::namespaced(self.client.clone(), &pod.namespace().unwrap_or_default());
            // A disruption budget answers 429, which the client would go on asking.
            let (name, params) = (pod.name_any(), EvictParams::default());
            match timeout(CHECK_EVERY, api.evict(&name, &params)).await {
                Ok(Err(kube::Error::Api(status))) if matches!(status.code, 404 | 429) => Ok(()),
                Ok(result) => {
                    result.map(|_| info!(namespace = pod.namespace(), pod = name, "evicted a pod"))
                }
                Err(_) => Ok(()),
            }
        };
        let running = pods.iter().filter(|it| it.metadata.deletion_timestamp.is_none());
        join_all(running.map(evict)).await.into_iter().collect::<kube::Result<()>>()?;
        Ok(pods.len())
    }
}
