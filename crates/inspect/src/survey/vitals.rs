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

/// How long a Lease is watched for a renewal. It is also the usual duration of one.
const WAIT: Duration = Duration::from_secs(15);
const POLL_PERIOD: Duration = Duration::from_millis(500);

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

/// Only a renewal proves a leader: a Lease outlasts its holder, the lead may be changing hands, and clocks differ.
async fn watch_election(leases: &Api<Lease>, name: &str) -> anyhow::Result<Election> {
    let read =
        async || anyhow::Ok(leases.get_opt(name).await?.map(|it| it.spec.unwrap_or_default()));
    let Some(mut last) = read().await? else { return Ok(Election::NeverHeld) };
    let deadline = Instant::now() + WAIT;
    while Instant::now() < deadline {
        sleep(POLL_PERIOD).await;
        let next = read().await?.unwrap_or_default();
        match holder_of(&next).filter(|_| next != last) {
            Some(holder) => return Ok(Election::Held { holder }),
            None => last = next,
        }
    }
    Ok(Election::unrenewed(&last, Timestamp::now()))
}

impl Election {
    /// A Lease that lasts longer than it was watched is judged by the clock.
    fn unrenewed(lease: &LeaseSpec, now: Timestamp) -> Self {
        let Some(holder) = holder_of(lease) else { return Self::Free };
        let renewed = lease.renew_time.as_ref().map(|time| time.0);
        let seconds = lease.lease_duration_seconds.and_then(|it| it.try_into().ok());
        let lasts = Duration::from_secs(seconds.unwrap_or_default());
        let age = renewed.map(|time| now.duration_since(time).unsigned_abs());
        match lasts > WAIT && age.is_some_and(|age| age <= lasts) {
            true => Self::Held { holder },
            false => Self::Expired { holder, renewed },
        }
    }
}

fn holder_of(lease: &LeaseSpec) -> Option<String> {
    lease.holder_identity.clone().filter(|holder| !holder.is_empty())
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn without_a_renewal_only_a_long_lease_can_still_be_held() {
        let judge = |holder: &str, seconds: i32| {
            let lease = json!({
                "holderIdentity": holder, "leaseDurationSeconds": seconds, "renewTime": "2030-01-01T00:00:00.000000Z",
            });
            Election::unrenewed(
                &from_value(lease).unwrap(),
                "2030-01-01T00:01:00Z".parse().unwrap(),
            )
        };
        assert_eq!(judge("a", 137), Election::Held { holder: "a".into() });
        assert_eq!(judge("", 137), Election::Free);
        assert!([-1, 15, 59].iter().all(|it| matches!(judge("a", *it), Election::Expired { .. })));
    }
}
