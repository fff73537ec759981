//! A burst of attaches shares one list of its resource group, in place of a read of each disk.
//!
//! The list starts after every request that it answers, so it is no older than their own reads would be.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use azure::model::Disk;
use azure::{Kind, ResourceGroup, ResourceId};
use disks_plan::holders;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until, timeout};

/// A request belongs to a burst if it comes this soon after the one before.
const GAP: Duration = Duration::from_millis(25);
const LONGEST_BURST: Duration = Duration::from_secs(1);
/// Azure allows far fewer lists of disks than reads, so a small burst gets no list.
const FEWEST_FOR_A_LIST: usize = 8;
/// A list that is longer than this for each request costs more than the reads that it saves.
const MOST_LISTED_PER_REQUEST: usize = 50;
const LONGEST_LIST: Duration = Duration::from_secs(2);
/// How long a group goes without lists after one that failed or was too long.
const REST: Duration = Duration::from_secs(30 * 60);

/// Clones share the bursts.
#[derive(Clone)]
pub struct Bursts {
    arm: arm::Client,
    groups: Arc<Mutex<BTreeMap<ResourceGroup, Group>>>,
}

#[derive(Default)]
struct Group {
    /// When the burst ends, unless another request comes.
    burst_end: Option<Instant>,
    rest_end: Option<Instant>,
    waiting: Vec<(ResourceId, oneshot::Sender<Disk>)>,
}

impl Bursts {
    pub fn new(arm: arm::Client) -> Self {
        Self { arm, groups: Arc::default() }
    }

    /// The disk, if a list shows it free. Otherwise the caller reads the disk itself, since a list is
    /// evidence neither that a disk is gone nor for taking it from a machine.
    pub async fn free_disk(&self, id: &ResourceId) -> Option<Disk> {
        self.join(id)?.await.ok().filter(|disk| holders(disk).is_empty())
    }

    /// `None` for a lone request, which must not wait.
    fn join(&self, id: &ResourceId) -> Option<oneshot::Receiver<Disk>> {
        let (mut groups, now) = (self.groups(), Instant::now());
        groups.retain(|_, it| !it.waiting.is_empty() || it.burst_end.max(it.rest_end) > Some(now));
        let group = groups.entry(id.group()).or_default();
        let is_in_burst = group.burst_end.replace(now + GAP) > Some(now);
        if !is_in_burst || group.rest_end > Some(now) {
            return None;
        }
        if group.waiting.is_empty() {
            tokio::spawn(self.clone().serve(id.group()));
        }
        let (ticket, answer) = oneshot::channel();
        group.waiting.push((id.clone(), ticket));
        Some(answer)
    }

    async fn serve(self, group: ResourceGroup) {
        let deadline = Instant::now() + LONGEST_BURST;
        let burst_end = || Some(self.groups().get(&group)?.burst_end?.min(deadline));
        while let Some(end) = burst_end().filter(|end| *end > Instant::now()) {
            sleep_until(end).await;
        }
        let waiting = self.groups().get_mut(&group).map(|it| std::mem::take(&mut it.waiting));
        let Some(waiting) = waiting.filter(|it| it.len() >= FEWEST_FOR_A_LIST) else { return };
        let listed = self.list(&group).await;
        if listed.as_ref().is_none_or(|it| it.len() > waiting.len() * MOST_LISTED_PER_REQUEST) {
            self.groups().entry(group).or_default().rest_end = Some(Instant::now() + REST);
        }
        let mut listed = listed.unwrap_or_default();
        for (id, ticket) in waiting {
            if let Some(disk) = listed.remove(&id) {
                let _ = ticket.send(disk);
            }
        }
    }

    async fn list(&self, group: &ResourceGroup) -> Option<BTreeMap<ResourceId, Disk>> {
        let path = group.collection(Kind::DISK);
        let error = match timeout(LONGEST_LIST, self.arm.list::<Disk>(&path, &[])).await {
            Ok(Ok(listed)) => {
                return Some(listed.items.into_iter().map(|it| (it.id.clone(), it)).collect());
            }
            Ok(Err(error)) => error.to_string(),
            Err(error) => error.to_string(),
        };
        tracing::info!(path, error, "cannot list the disks, so each attach reads its own");
        None
    }

    fn groups(&self) -> MutexGuard<'_, BTreeMap<ResourceGroup, Group>> {
        self.groups.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
