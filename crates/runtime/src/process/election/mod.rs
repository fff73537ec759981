//! Leader election on a Lease that client-go processes may share.
//!
//! Every write is a create or an update with the version just read, so of two candidates one fails. Rivals count
//! the lease's duration from when they saw it change; the leader counts the shorter renew deadline from before it
//! sent that change. So the leader stops first, whatever the clocks say.

mod candidate;
mod resignation;

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, PostParams};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::{debug, info, warn};

use self::candidate::{Candidate, Move};
pub use self::resignation::Resignation;
use super::gate::Gate;

/// The durations shrink in this order: `lease_duration`, `renew_deadline`, `retry_period`.
#[derive(Clone, Debug, PartialEq)]
pub struct ElectionSettings {
    pub namespace: String,
    pub name: String,
    pub lease_duration: Duration,
    pub renew_deadline: Duration,
    pub retry_period: Duration,
}

pub struct Elector {
    leases: Api<Lease>,
    settings: ElectionSettings,
    candidate: Candidate,
    gate: Gate,
    /// When the right to write ends, unless it is renewed.
    deadline: Instant,
    leading: Gauge,
}

enum Attempt {
    Held,
    HeldBy(String),
}

impl Elector {
    pub fn new(
        client: kube::Client,
        settings: ElectionSettings,
        gate: Gate,
        registry: &mut Registry,
    ) -> Self {
        let status = Family::<[(&str, String); 1], Gauge>::default();
        let leading = status.get_or_create(&[("name", settings.name.clone())]).clone();
        registry.register(
            "leader_election_master_status",
            "1 on the leader, 0 on a standby",
            status,
        );
        Self {
            leases: Api::namespaced(client, &settings.namespace),
            candidate: Candidate::new(identity(), settings.lease_duration),
            settings,
            gate,
            deadline: Instant::now(),
            leading,
        }
    }

    pub fn resignation(&self) -> Resignation {
        let (name, identity) = (self.settings.name.clone(), self.candidate.identity().into());
        Resignation { leases: self.leases.clone(), name, identity }
    }

    /// Returns once this process leads.
    pub async fn acquire(&mut self) {
        let lease = format!("{}/{}", self.settings.namespace, self.settings.name);
        info!(lease, identity = self.candidate.identity(), "waiting for the lease");
        let mut known_leader = None;
        loop {
            match self.attempt().await {
                Ok(Attempt::Held) => break,
                Ok(Attempt::HeldBy(leader)) if known_leader.as_ref() == Some(&leader) => {
                    debug!(leader, "standing by")
                }
                Ok(Attempt::HeldBy(leader)) => {
                    info!(leader = known_leader.insert(leader).as_str(), "standing by")
                }
                Err(error) => warn!("cannot acquire the lease: {error:#}"),
            }
            // The jitter keeps standbys from racing each time.
            sleep(self.settings.retry_period.mul_f64(1.0 - fastrand::f64() / 5.0)).await;
        }
        self.leading.set(1);
        info!(lease, "became the leader");
    }

    /// Renews the lease until that fails for good.
    pub async fn hold(mut self) -> Result<Infallible> {
        let cause = loop {
            match timeout_at(self.deadline, self.renew()).await {
                Ok(Attempt::Held) => {}
                Ok(Attempt::HeldBy(rival)) => break format!("{rival} holds it"),
                Err(_) => {
                    break format!("it was not renewed within {:?}", self.settings.renew_deadline);
                }
            }
        };
        self.gate.close();
        self.leading.set(0);
        Err(anyhow!("lost the lease: {cause}"))
    }

    async fn renew(&mut self) -> Attempt {
        loop {
            sleep(self.settings.retry_period).await;
            match self.attempt().await {
                Ok(attempt) => return attempt,
                Err(error) => warn!("cannot renew the lease: {error:#}"),
            }
        }
    }

    async fn attempt(&mut self) -> Result<Attempt> {
        // Short enough that one dead connection leaves time for another try.
        let limit = (self.settings.renew_deadline / 2).max(Duration::from_secs(1));
        timeout(limit, self.compare_and_swap()).await.context("the API server did not answer")?
    }

    async fn compare_and_swap(&mut self) -> Result<Attempt> {
        let (name, params) = (&self.settings.name, PostParams::default());
        let found = self.leases.get_opt(name).await.map_err(brief)?;
        let now = Instant::now();
        let exists = found.is_some();
        let mut lease = found.unwrap_or_default();
        let record = exists.then(|| lease.spec.take().unwrap_or_default());
        match self.candidate.decide(record, now, Timestamp::now()) {
            Move::Wait { holder } => return Ok(Attempt::HeldBy(holder)),
            Move::Write(record) => lease.spec = Some(record),
        }
        lease.metadata.name = Some(name.clone());
        if exists {
            self.leases.replace(name, &params, &lease).await.map_err(brief)?;
        } else {
            self.leases.create(&params, &lease).await.map_err(brief)?;
        }
        self.deadline = now + self.settings.renew_deadline;
        self.gate.open_until(self.deadline);
        Ok(Attempt::Held)
    }
}

/// The API server's own message, without the dump of its reply that `kube` adds.
fn brief(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow!(status.message),
        other => other.into(),
    }
}

/// `{hostname}_{uuid}`, as upstream's. The second part tells two processes on one host apart.
fn identity() -> String {
    let (host, id) = (rustix::system::uname(), format!("{:032x}", fastrand::u128(..)));
    let uuid = [&id[..8], &id[8..12], &id[12..16], &id[16..20], &id[20..]].join("-");
    format!("{}_{uuid}", host.nodename().to_string_lossy())
}
