//! Carrying out a scale-up.

use std::sync::{Arc, Mutex};

use arm::{Condition, ErrorKind, Operation};
use azure::model::Deployment;
use azure::{Kind, ResourceId};
use futures::{StreamExt, stream};
use scaling_plan::{OrderId, PoolTemplate, Refused, deployment_name, outdated_deployments};
use serde_json::{Map, Value};
use tokio::sync::OnceCell;
use tokio::time::{Instant, timeout_at};
use tracing::{info, warn};

use crate::attempt::{Attempts, LONGEST_DELETION_WAIT, Verdict};
use crate::error::{Error, Result};
use crate::lock;
use crate::provider::{Handle, Shared};

/// Where AKS Engine leaves the parameters of the cluster's deployment.
const PARAMETERS_FILE: &str = "/var/lib/azure/azuredeploy.parameters.json";
const PRUNED_AT_ONCE: usize = 10;

/// What all agent pools share.
#[derive(Default)]
pub struct Deployer {
    template: OnceCell<PoolTemplate>,
    outdated: Mutex<Vec<ResourceId>>,
    pruning: tokio::sync::Mutex<()>,
}

impl Shared {
    pub async fn grow(self: Arc<Self>, handle: Arc<Handle>, order: OrderId, mut verdict: Verdict) {
        let (mut attempts, mut is_retry) = (Attempts::default(), false);
        let asked = Instant::now();
        let mut deletion = None;
        let operation = loop {
            if deletion.is_none() {
                deletion =
                    timeout_at(asked + LONGEST_DELETION_WAIT, handle.deletion.lock()).await.ok();
            }
            let sent = self.send_order(&handle, order, asked, is_retry).await;
            // A deletion would lower the capacity, and so hide whether a write without a reply has landed.
            let is_in_doubt = sent.is_err() && handle.group().is_in_doubt(order);
            deletion.take_if(|_| !is_in_doubt || asked.elapsed() > LONGEST_DELETION_WAIT);
            match sent {
                Ok(operation) => break operation,
                Err(error) if attempts.pause_after(&error).await => is_retry = true,
                Err(error) => return abandon(&handle, order, error, verdict),
            }
        };
        verdict.give(Ok(()));
        let outcome = match operation {
            Some(operation) => operation.finish().await.map(drop),
            None => Ok(()),
        };
        if let Err(error) = &outcome {
            warn!(group = %handle.name, %error, "a scale-up did not end well");
        }
        let failure = outcome.err().filter(is_failure).map(|error| Error::from(error).failure());
        handle.group().end_order(order, self.ticket(), failure);
        // If this fails, the next refresh reads.
        self.read_afresh(&handle).await.ok();
    }

    /// Azure may drop old deployments from the history, so the template is taken at the start.
    pub async fn fetch_template_early(self: Arc<Self>) {
        if let Err(error) = tokio::try_join!(self.template(), self.parameters()) {
            warn!(%error, "agent pools cannot grow yet");
        }
    }

    pub fn note_history(&self, deployments: &[Deployment]) {
        let kept = self.config.scaling.deployments_kept;
        let prunable: Vec<_> = self.handles().iter().flat_map(|it| it.group().prunable()).collect();
        *lock(&self.deployer.outdated) =
            outdated_deployments(deployments, kept, &self.source(), &prunable);
    }

    /// A resource group holds 800 deployments, and then refuses more.
    pub async fn prune_history(self: Arc<Self>) {
        let Ok(_alone) = self.deployer.pruning.try_lock() else { return };
        let outdated = std::mem::take(&mut *lock(&self.deployer.outdated));
        let arm = &self.arm;
        let prune = stream::iter(outdated).for_each_concurrent(PRUNED_AT_ONCE, |id| async move {
            if let Err(error) = arm.delete(&id, Condition::Always).await {
                warn!(%error, "cannot prune the deployment history");
            }
        });
        prune.await;
    }

    /// `None` if nothing is left to send.
    async fn send_order(
        self: &Arc<Self>,
        handle: &Handle,
        order: OrderId,
        asked: Instant,
        is_retry: bool,
    ) -> Result<Option<Operation>> {
        let _turn = handle.turn.lock().await;
        self.read_afresh(handle).await?;
        if handle.is_pool {
            self.deploy(handle, order, is_retry).await
        } else {
            self.resize(handle, order, asked).await
        }
    }

    async fn resize(
        &self,
        handle: &Handle,
        order: OrderId,
        asked: Instant,
    ) -> Result<Option<Operation>> {
        let (set, capacity) = {
            let mut group = handle.group();
            // An earlier attempt may have landed without its reply.
            if group.is_met(order) {
                return Ok(None);
            }
            // Nothing else would stop a capacity that is too low from deleting machines.
            if group.doubts_capacity() && !group.has_floor() {
                let why =
                    "the scale set's capacity is in doubt, and its instances could not be counted";
                return Err(arm::Error::new(ErrorKind::Locked, why).into());
            }
            if group.is_shrinking() && asked.elapsed() < LONGEST_DELETION_WAIT {
                let why = "instances of the scale set are being deleted";
                return Err(arm::Error::new(ErrorKind::Locked, why).into());
            }
            let Some(capacity) = group.plan_capacity(order)? else { return Ok(None) };
            (group.set().cloned().ok_or_else(|| Refused::Unread(handle.name.clone()))?, capacity)
        };
        let condition = set.etag.clone().map_or(Condition::Always, Condition::IfMatch);
        let operation = self.arm.start_put(&set.id, &set.resize_body(capacity), condition).await?;
        info!(group = %handle.name, capacity, "growing a scale set");
        Ok(Some(operation))
    }

    async fn deploy(
        self: &Arc<Self>,
        handle: &Handle,
        order: OrderId,
        is_retry: bool,
    ) -> Result<Option<Operation>> {
        self.spawn(self.clone().prune_history());
        // The name is the order's, so an attempt that landed without its reply is found again.
        let name = deployment_name(order.0, &self.source(), &handle.name);
        let id = self.config.group.resource(Kind::DEPLOYMENT, &name);
        if is_retry && let Some(operation) = arm::if_present(self.arm.rejoin(&id).await)? {
            return Ok(Some(operation));
        }
        let (template, parameters) = tokio::try_join!(self.template(), self.parameters())?;
        let Some(indexes) = handle.group().plan_indexes(order)? else { return Ok(None) };
        let body = template.growth(parameters, &handle.name, &indexes).map_err(Error::Setup)?;
        let operation = self.arm.start_put(&id, &body, Condition::Always).await?;
        info!(group = %handle.name, ?indexes, deployment = id.name(), "growing an agent pool");
        Ok(Some(operation))
    }

    async fn template(&self) -> Result<&PoolTemplate> {
        let export = || async {
            let name = self.source();
            let id = self.config.group.resource(Kind::DEPLOYMENT, &name);
            PoolTemplate::normalise(self.arm.post(&id, "exportTemplate", &()).await?)
                .map_err(|why| Error::Setup(format!("cannot use deployment {name}: {why}")))
        };
        self.deployer.template.get_or_try_init(export).await
    }

    async fn parameters(&self) -> Result<Map<String, Value>> {
        let unusable = |why: &dyn std::fmt::Display| {
            Error::Setup(format!(
                "without deploymentParameters, {PARAMETERS_FILE} is needed: {why}"
            ))
        };
        let parameters = match &self.config.scaling.deployment_parameters {
            Some(inline) => serde_json::from_str(inline.expose()).ok(),
            None => {
                let text = tokio::fs::read(PARAMETERS_FILE).await.map_err(|it| unusable(&it))?;
                let file = serde_json::from_slice::<Value>(&text).map_err(|it| unusable(&it))?;
                file["parameters"].as_object().cloned()
            }
        };
        parameters.ok_or_else(|| unusable(&"it has no parameters"))
    }
}

/// A shortage always shows as failed instances. Anything else does if it comes too late for the call.
fn abandon(handle: &Handle, order: OrderId, error: Error, mut verdict: Verdict) {
    warn!(group = %handle.name, %error, "cannot scale up");
    let (mut group, failure) = (handle.group(), error.failure());
    let is_told = !failure.is_out_of_resources && verdict.give(Err(error));
    group.drop_order(order, Some(failure).filter(|_| !is_told));
}

/// An operation that a later one took over, or that could not be followed, may yet make its machines.
fn is_failure(error: &arm::Error) -> bool {
    match error.kind() {
        ErrorKind::Conflict => false,
        ErrorKind::Unavailable => error.status().is_none() && error.code().is_some(),
        _ => true,
    }
}
