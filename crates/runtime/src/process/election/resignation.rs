//! Giving the Lease up, so that the next candidate need not wait for it to run out.

use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{Api, PostParams};

/// A renewal that was under way can make one attempt fail.
const ATTEMPTS: u32 = 3;

pub struct Resignation {
    pub(super) leases: Api<Lease>,
    pub(super) name: String,
    pub(super) identity: String,
}

impl Resignation {
    /// Returns whether the Lease was this process's. The caller has stopped writing and renewing.
    pub async fn release(&self) -> kube::Result<bool> {
        let mut attempts = 0;
        loop {
            attempts += 1;
            let mut lease = self.leases.get_opt(&self.name).await?.unwrap_or_default();
            let spec = lease.spec.get_or_insert_default();
            if spec.holder_identity.as_ref() != Some(&self.identity) {
                return Ok(false);
            }
            // Every client-go takes a Lease without a holder at once.
            (spec.holder_identity, spec.lease_duration_seconds) = (Some(String::new()), Some(1));
            match self.leases.replace(&self.name, &PostParams::default(), &lease).await {
                Err(kube::Error::Api(status)) if status.code == 409 && attempts < ATTEMPTS => {}
                result => return result.map(|_| true),
            }
        }
    }
}
