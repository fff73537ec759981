//! A small map of strings that outlives the process, kept in an annotation on each of a few Leases.
//!
//! It needs only the rights to get, create and update Leases, which upstream's manifests grant.
//! It never fails its caller: what cannot be saved is kept, and goes with a later save.

mod shard;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use futures::future::join_all;
use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;
use reconcile::backoff;
use tokio::time::{Instant, timeout};
use tracing::{info, warn};

use self::shard::Shard;

const LONGEST_LOAD: Duration = Duration::from_secs(5);
const TRIES_TO_LOAD: u32 = 5;
const LONGEST_SAVE: Duration = Duration::from_secs(2);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const CHECK_PERIOD: Duration = Duration::from_secs(300);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// A store's Leases: `{prefix}-0` to `{prefix}-{shards - 1}`. The chart's Role lists them.
#[derive(Clone, Copy, Debug)]
pub struct LedgerLeases {
    prefix: &'static str,
    shards: usize,
}

impl LedgerLeases {
    pub const SERVICES: Self = Self { prefix: "lazuli-services-ledger", shards: 16 };
    /// A Lease holds 256 KiB, and the brake may name each of 5,000 machines.
    pub const NODES: Self = Self { prefix: "lazuli-nodes-ledger", shards: 8 };

    pub fn store(self, api: &Api<Lease>) -> LeaseStore {
        LeaseStore::on(api.clone(), self.prefix, self.shards)
    }
}

pub struct LeaseStore {
    api: Api<Lease>,
    prefix: String,
    shards: Vec<(Shard, Pause)>,
    /// Holds back every shard, after a save in which none could be written.
    pause: Pause,
    has_warned: bool,
    /// When the Leases were last compared with what was saved. Nothing tells the store of a deleted one.
    checked: Instant,
}

#[derive(Default)]
struct Pause {
    failures: u32,
    until: Option<Instant>,
}

pub enum Failure {
    Api(kube::Error),
    TimedOut,
}

impl LeaseStore {
    pub fn on(api: Api<Lease>, prefix: &str, shards: usize) -> Self {
        let shard = |number| (Shard::new(format!("{prefix}-{number}")), Pause::default());
        let shards = (0..shards.max(1)).map(shard).collect();
        let (pause, checked) = (Pause::default(), Instant::now());
        Self { api, prefix: prefix.into(), shards, pause, has_warned: false, checked }
    }

    /// The entries of the shards that can be read. A missing Lease is an empty shard.
    pub async fn load(&mut self) -> BTreeMap<String, String> {
        let mut tries = 0;
        loop {
            let (entries, failure) = self.read().await;
            let Some(failure) = failure else { return entries };
            tries += 1;
            // A slow moment of the API server must not cost what the brake holds.
            if tries == TRIES_TO_LOAD || failure.is_forbidden() {
                self.warn_once("read", &failure);
                return entries;
            }
            tokio::time::sleep(FIRST_PAUSE).await;
        }
    }

    /// Like [`LeaseStore::load`], but it returns the first failure and does not log it.
    pub async fn read(&mut self) -> (BTreeMap<String, String>, Option<Failure>) {
        let reads = self.shards.iter_mut().map(|(it, _)| within(LONGEST_LOAD, it.read(&self.api)));
        let failure = join_all(reads).await.into_iter().find_map(Result::err);
        (self.shards.iter().flat_map(|(shard, _)| shard.entries()).collect(), failure)
    }

    /// Sets each key, or removes it for `None`, and writes all that is unsaved unless it is
    /// backing off. It is safe to cancel.
    pub async fn save(&mut self, changes: Vec<(String, Option<String>)>) {
        for (key, value) in changes {
            let number = shard_of(&key, self.shards.len());
            self.shards[number].0.set(key, value);
        }
        if self.checked.elapsed() >= CHECK_PERIOD {
            self.shards.iter_mut().for_each(|(shard, _)| shard.doubt());
            self.checked = Instant::now();
        }
        let due = self.shards.iter_mut().filter(|(shard, pause)| {
            shard.has_unsaved() && pause.is_over() && self.pause.is_over()
        });
        let writes = due.map(|(shard, pause)| async {
            let result = within(LONGEST_SAVE, shard.write(&self.api)).await;
            pause.note(result.is_ok());
            result
        });
        let results = join_all(writes).await;
        if results.is_empty() {
            return;
        }
        self.pause
            .note(results.iter().any(|it| it.as_ref().err().is_none_or(Failure::is_about_content)));
        if let Some(failure) = results.into_iter().find_map(Result::err) {
            self.warn_once("write", &failure);
        } else if self.next_retry().is_none() && std::mem::take(&mut self.has_warned) {
            info!(leases = self.prefix, "the ledger is saved again");
        }
    }

    /// Whether a load or a save has failed, and no save has caught up since.
    pub fn is_failing(&self) -> bool {
        self.has_warned
    }

    /// When to call [`LeaseStore::save`] again, if any change is unsaved.
    pub fn next_retry(&self) -> Option<std::time::Instant> {
        let unsaved = self.shards.iter().filter(|(shard, _)| shard.has_unsaved());
        let due = unsaved.map(|(_, pause)| pause.until.max(self.pause.until)).min()?;
        Some(due.unwrap_or_else(Instant::now).into_std())
    }

    fn warn_once(&mut self, verb: &str, failure: &Failure) {
        if !std::mem::replace(&mut self.has_warned, true) {
            let error = failure.to_string();
            warn!(leases = self.prefix, error, "cannot {verb} the ledger: going on without it");
        }
    }
}

impl Pause {
    fn is_over(&self) -> bool {
        self.until.is_none_or(|until| until <= Instant::now())
    }

    fn note(&mut self, has_succeeded: bool) {
        self.failures = if has_succeeded { 0 } else { self.failures.saturating_add(1) };
        let wait = backoff(FIRST_PAUSE, self.failures, LONGEST_PAUSE);
        self.until = (!has_succeeded).then(|| Instant::now() + wait);
    }
}

impl Failure {
    fn is_forbidden(&self) -> bool {
        matches!(self, Self::Api(kube::Error::Api(status)) if status.code == 403)
    }

    /// A shard that is too large says nothing about the others.
    fn is_about_content(&self) -> bool {
        matches!(self, Self::Api(kube::Error::Api(status)) if matches!(status.code, 413 | 422))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Api(kube::Error::Api(status)) => f.write_str(&status.message),
            Self::Api(error) => error.fmt(f),
            Self::TimedOut => f.write_str("the API server did not answer in time"),
        }
    }
}

async fn within(
    limit: Duration,
    call: impl Future<Output = kube::Result<()>>,
) -> Result<(), Failure> {
    timeout(limit, call).await.map_err(|_| Failure::TimedOut)?.map_err(Failure::Api)
}

/// FNV-1a. Every release must look for a key in the same shard, which the standard hasher does not promise.
fn shard_of(key: &str, shards: usize) -> usize {
    let step = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    // The low bits of the hash depend only on the low bits of each byte.
    (key.bytes().fold(0x811c_9dc5, step) >> 16) as usize % shards
}
