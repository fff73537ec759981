//! Carries out one write.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::time::{Duration, Instant};

use arm::{Client, Condition};
use azure::{ResourceId, Scope};
use reconcile::{Action, Precondition, Write};

use crate::bursts::Bursts;
use crate::keyed_lock::KeyedLock;

/// An instance's update moves its scale set's ETag, so a write to the model must arrive first.
const MODEL_HEAD_START: Duration = Duration::from_millis(200);

type Call = Pin<Box<dyn Future<Output = arm::Result<()>> + Send>>;

pub struct Writer {
    arm: Client,
    /// Lets `putVMSSVMBatchSize` instances of each scale set be written at once.
    batches: Option<KeyedLock<ResourceId>>,
    /// When the instances of a scale set whose model was just sent may follow.
    head_starts: BTreeMap<ResourceId, Instant>,
    bursts: Bursts,
}

impl Writer {
    pub fn new(arm: Client, instance_batch: Option<usize>) -> Self {
        Self {
            arm,
            batches: instance_batch.map(KeyedLock::shared_by),
            head_starts: BTreeMap::new(),
            bursts: Bursts::default(),
        }
    }

    pub fn send(&mut self, write: &Write) -> impl Future<Output = arm::Result<()>> + use<> {
        let batch = match (&write.effect.scope, &self.batches) {
            (Scope::Instances(set), Some(batches)) => Some(batches.lock(set.clone())),
            _ => None,
        };
        let head_start = self.head_start(write);
        let (target, services) = (write.target.clone(), write.effect.services.len());
        let (verb, mut call) = self.call(write);
        if write.precondition == Precondition::Absent {
            call = Box::pin(self.bursts.create(&write.effect.scope, call));
        }
        async move {
            if head_start.is_some() {
                crate::sleep_until(head_start).await;
            }
            let _turn = match batch {
                Some(batch) => Some(batch.await),
                None => None,
            };
            let started = crate::now();
            let result = call.await;
            let (resource, ms) = (target.short(), (crate::now() - started).as_millis() as u64);
            match &result {
                Ok(()) => tracing::info!(verb, resource, services, ms, "wrote to Azure"),
                Err(error) => {
                    tracing::warn!(verb, resource, services, %error, "cannot write to Azure")
                }
            }
            result
        }
    }

    fn call(&self, write: &Write) -> (&'static str, Call) {
        let arm = if write.effect.is_urgent { self.arm.urgent() } else { self.arm.clone() };
        let target = write.target.clone();
        let condition = match &write.precondition {
            Precondition::Etag(etag) => Condition::IfMatch(etag.clone()),
            Precondition::Absent => Condition::IfAbsent,
            Precondition::None => Condition::Always,
        };
        match write.action {
            Action::Put(ref body) => ("put", Box::pin(arm.put_owned(target, body, condition))),
            Action::Delete => {
                ("delete", Box::pin(async move { arm.delete(&target, condition).await }))
            }
            Action::Post(action, ref body) => {
                let body = body.clone();
                (action, Box::pin(async move { arm.post(&target, action, &body).await.map(drop) }))
            }
        }
    }

    fn head_start(&mut self, write: &Write) -> Option<Instant> {
        let now = crate::now();
        self.head_starts.retain(|_, until| *until > now);
        if matches!(write.effect.scope, Scope::ScaleSets(_)) {
            self.head_starts.insert(write.resource.clone(), now + MODEL_HEAD_START);
        }
        self.head_starts.get(&write.resource.parent()?).copied()
    }
}
