//! Makes a plan's edits, one at a time for each Node, and tells of its notices.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use apply::now;
use k8s_openapi::api::core::v1::{Node, ObjectReference};
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::{Api, Client, ResourceExt};
use nodes_plan::{Cluster, Edit, Host, Plan};
use reconcile::Notice;
use reconcile::backoff;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tracing::{info, warn};

use crate::store::NodeStore;
use runtime::events::Events;

const EDITS_AT_ONCE: usize = 16;
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
/// An edit that the watch never shows, perhaps because a webhook undid it, is made again after this.
const LONGEST_ECHO: Duration = Duration::from_secs(10);
/// The API server drops an Event after an hour, so a lasting problem is told again before then.
const REPEAT_AFTER: Duration = Duration::from_secs(30 * 60);

pub struct Editor {
    api: Api<Node>,
    /// It makes the edits that only tell of a route.
    routes_api: Api<Node>,
    /// `None` for a process without the right to write Events.
    events: Option<Events>,
    attempts: BTreeMap<String, Attempt>,
    warned: BTreeMap<(String, Notice), Instant>,
    tasks: JoinSet<(Job, kube::Result<()>)>,
    turns: Arc<Semaphore>,
}

struct Attempt {
    state: State,
    failures: u32,
}

enum State {
    Sending,
    /// The watch has yet to get past these versions.
    Sent {
        versions: Vec<String>,
        until: Instant,
    },
    RetryAt(Instant),
}

struct Job {
    uid: String,
    name: String,
    edit: Edit,
    /// The version that the edit was planned from, then the one that its first patch made.
    versions: Vec<String>,
}

impl Editor {
    pub fn new(client: Client, events: Option<Events>) -> Self {
        Self {
            api: Api::all(client.clone()),
            routes_api: Api::all(client),
            events,
            attempts: BTreeMap::new(),
            warned: BTreeMap::new(),
            tasks: JoinSet::new(),
            turns: Arc::new(Semaphore::new(EDITS_AT_ONCE)),
        }
    }

    pub fn routing_as(self, client: Client) -> Self {
        Self { routes_api: Api::all(client), ..self }
    }

    /// `plan` must be that of the store as it is now.
    pub fn send(&mut self, store: &NodeStore, plan: &Plan) {
        self.attempts
            .retain(|uid, it| matches!(it.state, State::Sending) || plan.edits.contains_key(uid));
        for (uid, edit) in &plan.edits {
            let Some((host, version)) = store.get(uid) else { continue };
            let attempt = self.attempts.get(uid);
            if attempt.is_some_and(|attempt| attempt.state.holds_back(version)) {
                continue;
            }
            let failures = attempt.map_or(0, |attempt| attempt.failures);
            self.attempts.insert(uid.clone(), Attempt { state: State::Sending, failures });
            let (name, versions) = (host.name.clone(), vec![version.to_owned()]);
            let mut job = Job { uid: uid.clone(), name, edit: edit.clone(), versions };
            let is_of_routes = *edit == Edit { network: edit.network, ..Edit::default() };
            let api = if is_of_routes { &self.routes_api } else { &self.api };
            let (api, turns) = (api.clone(), self.turns.clone());
            self.tasks.spawn(async move {
                let _turn = turns.acquire().await;
                let result = job.run(&api).await;
                (job, result)
            });
        }
    }

    pub fn warn(&mut self, cluster: &Cluster, plan: &Plan) {
        self.warned.retain(|_, told| now() - *told < REPEAT_AFTER);
        for key @ (uid, notice) in &plan.notices {
            if let Some(Host { name, .. }) =
                cluster.hosts.get(uid).filter(|_| !self.warned.contains_key(key))
            {
                self.tell(uid, name, notice.reason, &notice.message);
                self.warned.insert(key.clone(), now());
            }
        }
    }

    /// Whether edits are going well that will soon call for more routes.
    pub fn is_preparing_routes(&self, plan: &Plan) -> bool {
        let is_sound = |uid| self.attempts.get(uid).is_some_and(|attempt| attempt.failures == 0);
        plan.edits.iter().any(|(uid, edit)| edit.leads_to_route() && is_sound(uid))
    }

    /// Returns when it is time to send again, with the Nodes whose edits were refused. It is safe to cancel.
    pub async fn changed(&mut self) -> Vec<String> {
        let due = self.attempts.values().filter_map(|attempt| match attempt.state {
            State::Sending => None,
            State::Sent { until, .. } | State::RetryAt(until) => Some(until),
        });
        let first = tokio::select! {
            Some(first) = self.tasks.join_next() => first,
            () = apply::sleep_until(due.min()) => return Vec::new(),
        };
        let rest: Vec<_> = std::iter::from_fn(|| self.tasks.try_join_next()).collect();
        let done = [first].into_iter().chain(rest).flatten();
        done.filter_map(|(job, result)| self.finish(job, result)).collect()
    }

    fn finish(
        &mut self,
        Job { uid, name, edit, versions }: Job,
        result: kube::Result<()>,
    ) -> Option<String> {
        let code = match &result {
            Err(kube::Error::Api(status)) => Some(status.code),
            _ => None,
        };
        let mut attempt =
            Attempt { state: State::Sent { versions, until: now() + LONGEST_ECHO }, failures: 0 };
        match result {
            Ok(()) => self.report(&uid, &name, &edit),
            // The Node has changed or gone, and the watch is about to say so.
            Err(_) if matches!(code, Some(404 | 409)) => {}
            Err(error) => {
                let failures = self.attempts.get(&uid).map_or(0, |it| it.failures) + 1;
                let state = State::RetryAt(now() + backoff(FIRST_RETRY, failures, LONGEST_RETRY));
                attempt = Attempt { state, failures };
                let reason = if edit.deletes { "DeletingNodeFailed" } else { "UpdatingNodeFailed" };
                self.tell(&uid, &name, reason, &error.to_string());
            }
        }
        self.attempts.insert(uid.clone(), attempt);
        matches!(code, Some(400 | 403 | 422)).then_some(uid)
    }

    fn report(&self, uid: &str, node: &str, edit: &Edit) {
        if !edit.deletes {
            let Edit { initialises, pod_ranges: ranges, network, .. } = edit;
            let (addresses, taints) = (edit.addresses.is_some(), edit.taints.is_some());
            return info!(
                node,
                initialises,
                addresses,
                taints,
                ?ranges,
                ?network,
                "updated a Node"
            );
        }
        info!(node, "deleted a Node whose machine is gone");
        if let Some(events) = &self.events {
            events.normal(
                &reference(uid, node),
                "DeletingNode",
                "Its machine no longer exists in Azure",
            );
        }
    }

    fn tell(&self, uid: &str, node: &str, reason: &'static str, message: &str) {
        match &self.events {
            Some(events) => events.warning(&reference(uid, node), reason, message),
            None => warn!(node, reason, "{message}"),
        }
    }
}

impl State {
    fn holds_back(&self, version: &str) -> bool {
        match self {
            Self::Sending => true,
            Self::Sent { versions, until } => {
                now() < *until && versions.iter().any(|it| it == version)
            }
            Self::RetryAt(at) => now() < *at,
        }
    }
}

impl Job {
    async fn run(&mut self, api: &Api<Node>) -> kube::Result<()> {
        let mut version = self.versions.concat();
        if self.edit.deletes {
            let preconditions =
                Preconditions { uid: Some(self.uid.clone()), resource_version: Some(version) };
            let only_if = DeleteParams::default().preconditions(preconditions);
            return api.delete(&self.name, &only_if).await.map(drop);
        }
        let params = PatchParams::default();
        if let Some(mut patch) = self.edit.status_patch(Timestamp::now()) {
            patch["metadata"]["resourceVersion"] = version.into();
            let patched = api.patch_status(&self.name, &params, &Patch::Strategic(patch)).await?;
            version = patched.resource_version().unwrap_or_default();
        }
        if let Some(mut patch) = self.edit.patch(&version) {
            self.versions.push(version.clone());
            patch["metadata"]["resourceVersion"] = version.into();
            api.patch(&self.name, &params, &Patch::Merge(patch)).await?;
        }
        Ok(())
    }
}

fn reference(uid: &str, name: &str) -> ObjectReference {
    ObjectReference {
        api_version: Some("v1".into()),
        kind: Some("Node".into()),
        name: Some(name.into()),
        uid: Some(uid.into()),
        ..ObjectReference::default()
    }
}
