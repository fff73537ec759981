//! Carries out one write.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use arm::{Client, Condition};
use azure::{ResourceId, Scope};
use plan::{Action, Precondition, Write};
use tokio::sync::Semaphore;

/// An instance's update moves its scale set's ETag, so a write to the model must arrive first.
const MODEL_HEAD_START: Duration = Duration::from_millis(200);

pub struct Writer {
    arm: Client,
    /// `putVMSSVMBatchSize`.
    instance_batch: Option<usize>,
    batches: BTreeMap<ResourceId, Weak<Semaphore>>,
    /// When the instances of a scale set whose model was just sent may follow.
    head_starts: BTreeMap<ResourceId, Instant>,
}

impl Writer {
    pub fn new(arm: Client, instance_batch: Option<usize>) -> Self {
        Self { arm, instance_batch, batches: BTreeMap::new(), head_starts: BTreeMap::new() }
    }

    pub fn send(&mut self, write: Write) -> impl Future<Output = arm::Result<()>> + use<> {
        let (arm, batch) = (self.arm.clone(), self.batch(&write.effect.scope));
        let head_start = self.head_start(&write);
        async move {
            if head_start.is_some() {
                crate::sleep_until(head_start).await;
            }
            let _turn = match &batch {
                Some(batch) => batch.acquire().await.ok(),
                None => None,
            };
            let condition = match write.precondition {
                Precondition::Etag(etag) => Condition::IfMatch(etag),
                Precondition::Absent => Condition::IfAbsent,
                Precondition::None => Condition::Always,
            };
            let (target, services) = (&write.target, write.effect.services.len());
            let started = crate::now();
            let (verb, result) = match &write.action {
                Action::Put(body) => ("put", arm.put(target, body, condition).await),
                Action::Delete => ("delete", arm.delete(target, condition).await),
                Action::Post(action, body) => {
                    (*action, arm.post(target, action, body).await.map(drop))
                }
            };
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

    fn head_start(&mut self, write: &Write) -> Option<Instant> {
        let now = crate::now();
        self.head_starts.retain(|_, until| *until > now);
        if matches!(write.effect.scope, Scope::ScaleSets(_)) {
            self.head_starts.insert(write.resource.clone(), now + MODEL_HEAD_START);
        }
        self.head_starts.get(&write.resource.parent()?).copied()
    }

    fn batch(&mut self, scope: &Scope) -> Option<Arc<Semaphore>> {
        let (Scope::Instances(set), Some(size)) = (scope, self.instance_batch) else { return None };
        self.batches.retain(|_, batch| batch.strong_count() > 0);
        let batch = self.batches.get(set).and_then(Weak::upgrade);
        let batch =
            batch.unwrap_or_else(|| Arc::new(Semaphore::new(size.min(Semaphore::MAX_PERMITS))));
        self.batches.insert(set.clone(), Arc::downgrade(&batch));
        Some(batch)
    }
}
