//! What only `doctor` reads of Kubernetes. Each part needs a right that it can do without.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::api::storage::v1::VolumeAttachment;
use k8s_openapi::jiff::Timestamp;
use kube::api::ListParams;
use kube::{Api, Client};
use tokio::time::{Instant, sleep};

use super::Objects;
use super::objects::list;
use crate::terminal::causes;

/// A standby takes a free Lease within its retry period, and an expired one within its duration.
const USUAL_DURATION: Duration = Duration::from_secs(15);
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const POLL_PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct Vitals {
    pub election: Result<Election, Unread>,
    pub attachments: Result<Vec<VolumeAttachment>, Unread>,
    /// Whether the objects have the Services' EndpointSlices.
    pub slices: Result<(), Unread>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Election {
    /// There is no Lease.
    NeverHeld,
    Held {
        holder: String,
    },
    /// The holder has stopped renewing the Lease, and nobody has taken it.
    Expired {
        holder: String,
        renewed: Option<Timestamp>,
    },
    Free,
}

#[derive(Clone, Debug)]
pub enum Unread {
    Forbidden,
    Failed(String),
}

impl Vitals {
    /// `lease` is the name of the leader's. It also adds the slices in `namespace`, or in all, to `objects`.
    pub async fn read(
        kube: &Client,
        leases: &Api<Lease>,
        lease: &str,
        objects: &mut Objects,
        namespace: Option<&str>,
    ) -> Self {
        let (election, attachments, slices) = tokio::join!(
            watch_election(leases, lease),
            list(Api::all(kube.clone()), ListParams::default(), |_| {}),
            objects.list_all_slices(kube, namespace),
        );
        Self {
            election: election.map_err(Unread::from),
            attachments: attachments.map_err(Unread::from),
            slices: slices.map_err(Unread::from),
        }
    }
}

impl From<anyhow::Error> for Unread {
    fn from(error: anyhow::Error) -> Self {
        match error.downcast_ref() {
            Some(kube::Error::Api(status)) if status.code == 403 => Self::Forbidden,
            _ => Self::Failed(causes(&error)),
        }
    }
}

/// A Lease that looks abandoned is watched for a while: the lead may be changing hands, or a clock may be wrong.
async fn watch_election(leases: &Api<Lease>, name: &str) -> anyhow::Result<Election> {
    let read =
        async || anyhow::Ok(leases.get_opt(name).await?.map(|it| it.spec.unwrap_or_default()));
    let Some(first) = read().await? else { return Ok(Election::NeverHeld) };
    let election = Election::of(&first, Timestamp::now());
    let deadline = Instant::now() + duration_of(&first).min(LONGEST_WAIT);
    while !matches!(election, Election::Held { .. }) && Instant::now() < deadline {
        sleep(POLL_PERIOD).await;
        let changed = read().await?.filter(|next| *next != first);
        if let Some(holder) = changed.as_ref().and_then(holder_of) {
            return Ok(Election::Held { holder });
        }
    }
    Ok(election)
}

impl Election {
    fn of(lease: &LeaseSpec, now: Timestamp) -> Self {
        let Some(holder) = holder_of(lease) else { return Self::Free };
        let renewed = lease.renew_time.as_ref().map(|time| time.0);
        // A time in the future proves no more than an old one.
        match renewed.is_some_and(|it| now.duration_since(it).unsigned_abs() <= duration_of(lease))
        {
            true => Self::Held { holder },
            false => Self::Expired { holder, renewed },
        }
    }
}

fn holder_of(lease: &LeaseSpec) -> Option<String> {
    lease.holder_identity.clone().filter(|holder| !holder.is_empty())
}

/// Upstream's leader leaves one second here when it steps down.
fn duration_of(lease: &LeaseSpec) -> Duration {
    let seconds = lease.lease_duration_seconds.and_then(|it| it.try_into().ok());
    seconds.map_or(USUAL_DURATION, Duration::from_secs).max(USUAL_DURATION)
}
