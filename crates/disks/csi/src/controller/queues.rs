//! One queue of attaches and detaches for each machine.
//!
//! A machine with requests has a task, which reads it, writes all that is waiting with the ETag of
//! that read, and reads it again. Nothing about a machine is kept once its requests are answered.
//! A write takes many seconds, so the task first waits a little for requests that are on their way.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use apply::{SizeCatalog, WITH_INSTANCE_VIEW, now};
use arm::{Condition, ErrorKind, if_present};
use azure::model::{Disk, DiskHost};
use azure::{Config, ResourceId};
use disks_plan::{Answer, Batch, Failure, Handle, Rules, Want, WriteResult};
use reconcile::backoff;
use serde_json::Value;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::arrivals::{Arrival, Arrivals};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// A machine may be read 12 times a minute.
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
/// A request that is slow on its way keeps the others of its Node no longer than this.
const LONGEST_GATHERING: Duration = Duration::from_secs(2);

type Ticket = oneshot::Sender<Answer<arm::Error>>;
type Request = (Ticket, Handle, Want);
type Read = arm::Result<Option<DiskHost>>;

/// Clones share the queues.
#[derive(Clone)]
pub struct DiskQueues(Arc<Shared>);

struct Shared {
    arm: arm::Client,
    rules: Rules,
    sizes: SizeCatalog,
    arrivals: Arrivals,
    /// A machine is in here exactly while it has a task.
    waiting: Mutex<BTreeMap<ResourceId, Vec<Request>>>,
}

impl DiskQueues {
    pub fn new(arm: arm::Client, config: &Config, rules: Rules) -> Self {
        let (subscription, location) = (config.group.subscription.clone(), config.location.clone());
        let sizes = SizeCatalog::new(arm.clone(), subscription, location);
        let (arrivals, waiting) = Default::default();
        Self(Arc::new(Shared { arm, rules, sizes, arrivals, waiting }))
    }

    /// Has the queue of the Node's machine expect a request, until that is submitted or dropped.
    pub fn announce(&self, node: &str) -> Arrival {
        self.0.arrivals.announce(node)
    }

    /// Returns what Azure has confirmed. Dropping the future does not withdraw the request.
    pub async fn submit(
        &self,
        machine: &ResourceId,
        disk: Handle,
        want: Want,
        arrival: Option<Arrival>,
    ) -> Answer<arm::Error> {
        let (ticket, answer) = oneshot::channel();
        let start = || {
            let node = arrival.as_ref().map(|it| it.node().to_owned());
            tokio::spawn(self.0.clone().serve(machine.clone(), node));
            Vec::new()
        };
        self.0.waiting().entry(machine.clone()).or_insert_with(start).push((ticket, disk, want));
        drop(arrival);
        answer.await.unwrap_or(Err(Failure::Unconfirmed))
    }
}

impl Shared {
    fn waiting(&self) -> MutexGuard<'_, BTreeMap<ResourceId, Vec<Request>>> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn serve(self: Arc<Self>, machine: ResourceId, node: Option<String>) {
        let (mut batch, mut idle_rounds) = (Batch::new(self.rules), 0);
        loop {
            let sizes = self.sizes.get().await;
            let query = if batch.needs_power_state(now()) { WITH_INSTANCE_VIEW } else { &[] };
            let read = match node.as_ref().filter(|_| batch.is_empty()) {
                Some(node) => self.gather_and_read(&machine, node).await,
                None => self.read(&machine, query).await,
            };
            let arrived = self.waiting().get_mut(&machine).map(std::mem::take);
            for (ticket, disk, want) in arrived.into_iter().flatten() {
                batch.add(ticket, disk, want, now());
            }
            let mut has_advanced = false;
            match read {
                Ok(Some(host)) => {
                    let limit = host.size().and_then(|size| sizes.get(&size)?.max_data_disks);
                    let step = batch.next(&host, limit, now());
                    deliver(step.answers);
                    if let Some(body) = step.write {
                        let result = self.write(&machine, &host, body, &mut batch).await;
                        has_advanced = !matches!(result, WriteResult::Unsure(_));
                        batch.write_done(result);
                    }
                }
                Ok(None) => deliver(batch.unread(&Failure::MachineGone, now())),
                Err(error) => deliver(batch.unread(&Failure::Azure(error), now())),
            }
            if batch.is_empty() && self.retire(&machine) {
                return;
            }
            idle_rounds = if has_advanced || batch.is_empty() { 0 } else { idle_rounds + 1 };
            if idle_rounds > 0 {
                sleep(backoff(FIRST_PAUSE, idle_rounds, LONGEST_PAUSE)).await;
            }
        }
    }

    async fn read(&self, machine: &ResourceId, query: &[(&str, &str)]) -> Read {
        if_present(self.arm.get_at(machine.as_str(), query).await)
    }

    /// The read comes after the waiting, so that no request is answered from an old one.
    async fn gather_and_read(&self, machine: &ResourceId, node: &str) -> Read {
        let deadline = Instant::now() + LONGEST_GATHERING;
        let gather = || timeout_at(deadline, self.arrivals.complete(node));
        let is_complete = gather().await.is_ok();
        let read = self.read(machine, &[]).await;
        // The first request of a burst looks lone, and the rest come while its machine is read.
        if is_complete && matches!(read, Ok(Some(_))) && self.arrivals.are_expected(node) {
            let _ = gather().await;
            return self.read(machine, &[]).await;
        }
        read
    }

    fn retire(&self, machine: &ResourceId) -> bool {
        let mut waiting = self.waiting();
        waiting.get(machine).is_none_or(Vec::is_empty) && {
            waiting.remove(machine);
            true
        }
    }

    async fn write(
        &self,
        machine: &ResourceId,
        host: &DiskHost,
        body: Value,
        batch: &mut Batch<Ticket, arm::Error>,
    ) -> WriteResult<arm::Error> {
        let condition = host.etag.clone().map_or(Condition::Always, Condition::IfMatch);
        let (resource, started) = (machine.short(), now());
        let error =
            match timeout(self.rules.detach_timeout, self.arm.put(machine, &body, condition)).await
            {
                Ok(Ok(())) => {
                    let ms = (now() - started).as_millis() as u64;
                    tracing::info!(resource, ms, "wrote the data disks");
                    return WriteResult::Done;
                }
                Ok(Err(error)) => error,
                Err(_) => {
                    tracing::warn!(resource, "the write of the data disks is overdue");
                    return WriteResult::Unsure(Failure::Unconfirmed);
                }
            };
        tracing::warn!(resource, %error, "cannot write the data disks");
        let is_from_operation = error.status().is_none() && error.code().is_some();
        let is_about_missing = error.kind() == ErrorKind::Missing || error.has_code("NotFound");
        if is_about_missing && self.find_gone_disks(host, batch).await {
            return WriteResult::Unsure(Failure::Azure(error));
        }
        match error.kind() {
            ErrorKind::Throttled | ErrorKind::Denied | ErrorKind::Fenced => {
                WriteResult::Barred(error)
            }
            ErrorKind::Refused | ErrorKind::Unavailable if is_from_operation => {
                WriteResult::Failed(error)
            }
            ErrorKind::Refused | ErrorKind::Missing => WriteResult::Refused(error),
            ErrorKind::Conflict | ErrorKind::Locked | ErrorKind::Unavailable => {
                WriteResult::Unsure(Failure::Azure(error))
            }
        }
    }

    /// The entry of a deleted disk fails every write to its machine. Returns whether one was found.
    async fn find_gone_disks(
        &self,
        host: &DiskHost,
        batch: &mut Batch<Ticket, arm::Error>,
    ) -> bool {
        // An instance's own disks, which come from the scale set's model, cannot be read.
        let attached =
            host.data_disks().iter().filter(|entry| entry.create_option == Some("Attach".into()));
        let mut has_found = false;
        for id in attached.filter_map(|entry| entry.managed_id()) {
            if let Ok(None) = if_present(self.arm.get::<Disk>(id).await) {
                tracing::warn!(disk = %id, "dropping the entry of a disk that does not exist");
                has_found |= batch.disk_is_gone(id.clone());
            }
        }
        has_found
    }
}

fn deliver(answers: Vec<(Ticket, Answer<arm::Error>)>) {
    for (ticket, answer) in answers {
        // The caller may have stopped waiting.
        let _ = ticket.send(answer);
    }
}
