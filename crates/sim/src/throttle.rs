//! Azure's request buckets: ARM's own, then the provider's.

use std::collections::BTreeMap;
use std::time::Duration;

use http::Method;
use serde_json::json;

use crate::azure::Azure;
use crate::exchange::{Outcome, Refusal, Request};
use crate::{CallKind, cluster, types};

/// A token bucket's name and dimensions.
#[derive(Clone, Copy)]
pub struct Policy {
    name: &'static str,
    pub size: f64,
    pub per_second: f64,
}

impl Policy {
    pub const fn per_second(name: &'static str, size: u32, refill: u32) -> Self {
        Self { name, size: size as f64, per_second: refill as f64 }
    }

    pub const fn per_minute(name: &'static str, size: u32, refill: u32) -> Self {
        Self { name, size: size as f64, per_second: refill as f64 / 60.0 }
    }
}

/// A Compute call's buckets: one for its resource, if any, and one for the subscription.
pub type ComputePolicies = (Option<Policy>, Policy);

/// The buckets of a write to a VM, a scale set or an instance. Only the subscription's `size` differs.
pub fn machine_write(own: &'static str, shared: &'static str, size: u32) -> ComputePolicies {
    (Some(Policy::per_minute(own, 12, 4)), Policy::per_minute(shared, size, size / 3))
}

const ARM_READS: [Policy; 2] = [
    Policy::per_second("x-ms-ratelimit-remaining-subscription-reads", 250, 25),
    Policy::per_second("x-ms-ratelimit-remaining-subscription-global-reads", 3750, 375),
];
const ARM_WRITES: [Policy; 2] = [
    Policy::per_second("x-ms-ratelimit-remaining-subscription-writes", 200, 10),
    Policy::per_second("x-ms-ratelimit-remaining-subscription-global-writes", 3000, 150),
];
const ARM_DELETES: [Policy; 2] = [
    Policy::per_second("x-ms-ratelimit-remaining-subscription-deletes", 200, 10),
    Policy::per_second("x-ms-ratelimit-remaining-subscription-global-deletes", 3000, 150),
];
const NETWORK_READS: Policy = Policy::per_minute("NetworkReads", 10_000, 2000);
const NETWORK_WRITES: Policy = Policy::per_minute("NetworkWrites", 1000, 200);
const COMPUTE_POLLS: ComputePolicies = (
    Some(Policy::per_minute("GetOperationResource", 45, 15)),
    Policy::per_minute("GetOperationSubscriptionMaximum", 15_000, 5000),
);

/// The buckets of ARM and Network that all callers with this identity share in the cluster's subscription.
pub fn shared_buckets(principal: &str) -> [(Policy, String); 5] {
    let subscription = format!("/subscriptions/{}", cluster::SUBSCRIPTION);
    let arm = |[own, _]: [Policy; 2]| (own, own_scope(&subscription, principal));
    let network = |policy| (policy, subscription.clone());
    [
        arm(ARM_READS),
        arm(ARM_WRITES),
        arm(ARM_DELETES),
        network(NETWORK_READS),
        network(NETWORK_WRITES),
    ]
}

fn own_scope(subscription: &str, principal: &str) -> String {
    format!("{subscription} {principal}")
}

/// The tokens in each bucket, and when they were counted.
#[derive(Default)]
pub struct Buckets(BTreeMap<(&'static str, String), (f64, Duration)>);

impl Buckets {
    /// Takes a token from every bucket, or from none: then it returns the empty one and the wait for its next token.
    pub fn take(
        &mut self,
        buckets: &[(Policy, String)],
        now: Duration,
    ) -> Result<(), (Policy, Duration)> {
        let levels: Vec<_> = buckets.iter().map(|bucket| self.level(bucket, now)).collect();
        if let Some(((policy, _), level)) =
            buckets.iter().zip(&levels).find(|(_, level)| **level < 1.0)
        {
            return Err((*policy, Duration::from_secs_f64((1.0 - level) / policy.per_second)));
        }
        for ((policy, scope), level) in buckets.iter().zip(levels) {
            self.0.insert((policy.name, scope.clone()), (level - 1.0, now));
        }
        Ok(())
    }

    fn level(&self, (policy, scope): &(Policy, String), now: Duration) -> f64 {
        // Without the margin, rounding would refuse a client that waited exactly as long as it was told.
        let refilled = |(level, at): &(f64, Duration)| {
            level + now.saturating_sub(*at).as_secs_f64() * policy.per_second + 1e-9
        };
        self.0.get(&(policy.name, scope.clone())).map_or(policy.size, refilled).min(policy.size)
    }
}

type Headers = Vec<(&'static str, String)>;

impl Azure {
    /// Charges a request, and returns the headers that tell what is left.
    pub fn throttle(
        &mut self,
        request: &Request,
        principal: &str,
        kind: CallKind,
    ) -> (Headers, Outcome) {
        let [own, global] = match request.method {
            Method::GET => ARM_READS,
            Method::DELETE => ARM_DELETES,
            _ => ARM_WRITES,
        };
        if !self.settings.throttle {
            let room = self.settings.reported_room.map(|room| (own.name, room.to_string()));
            return (room.into_iter().collect(), Ok(()));
        }
        let (now, subscription) = (self.clock.now(), request.path.subscription().key().to_owned());
        let arm = [(own, own_scope(&subscription, principal)), (global, subscription.clone())];
        let mut admitted = self.buckets.take(&arm, now).map_err(|(_, wait)| {
            let message = format!(
                "Too many requests for {subscription}. Try again in {} seconds.",
                wait.as_secs_f64().ceil()
            );
            Refusal::new(429, "SubscriptionRequestsThrottled", message).retry_after(Some(wait))
        });
        let left = |buckets: &Buckets, bucket| buckets.level(bucket, now).floor().to_string();
        let mut headers: Headers =
            arm.iter().map(|bucket| (bucket.0.name, left(&self.buckets, bucket))).collect();
        if admitted.is_err() {
            return (headers, admitted);
        }

        if let Some((resource, shared)) = self.compute_policies(request, kind) {
            let scope = if request.path.is_resource() || kind == CallKind::Poll {
                request.path.clone()
            } else {
                request.path.collection()
            };
            let buckets: Vec<_> = resource
                .map(|policy| (policy, scope.key().to_owned()))
                .into_iter()
                .chain([(shared, subscription)])
                .collect();
            admitted = self
                .buckets
                .take(&buckets, now)
                .map_err(|(policy, wait)| self.compute_refusal(policy, wait));
            let counts = buckets.iter().map(|bucket| {
                format!(
                    "Microsoft.Compute/{};{}",
                    bucket.0.name,
                    self.buckets.level(bucket, now).floor()
                )
            });
            headers
                .push(("x-ms-ratelimit-remaining-resource", counts.collect::<Vec<_>>().join(",")));
        } else if request.path.key().contains("/providers/microsoft.network/") {
            let policy = if request.is_read() { NETWORK_READS } else { NETWORK_WRITES };
            admitted = self.buckets.take(&[(policy, subscription)], now).map_err(|(_, wait)| {
                Refusal::network(429, "TooManyRequests", "Too many requests to Microsoft.Network.")
                    .retry_after(Some(wait))
            });
        }
        (headers, admitted)
    }

    fn compute_policies(&self, request: &Request, kind: CallKind) -> Option<ComputePolicies> {
        if kind == CallKind::Poll {
            return request.route().contains(&"microsoft.compute").then_some(COMPUTE_POLLS);
        }
        let is_view = request.path.key().ends_with("/instanceview");
        let is_action = request.method == Method::POST;
        let id =
            if is_view || is_action { request.path.collection() } else { request.path.clone() };
        let access = match request.method {
            Method::GET if id.is_resource() => Access::Get,
            Method::GET => Access::List,
            Method::DELETE => Access::Delete,
            _ if matches!(request.route().last(), Some(&("delete" | "deallocate"))) => {
                Access::Delete
            }
            _ if self.store.get(&id).is_some() => Access::Update,
            _ => Access::Create,
        };
        types::of(&id).policies(access)
    }

    fn compute_refusal(&self, policy: Policy, wait: Duration) -> Refusal {
        let now = self.clock.now();
        let window = json!({
            "operationGroup": policy.name,
            "startTime": self.clock.timestamp(now),
            "endTime": self.clock.timestamp(now + wait),
            "allowedRequestCount": policy.size as u64,
            "measuredRequestCount": policy.size as u64 + 1,
        });
        Refusal::new(429, "OperationNotAllowed", "Too many requests were received for this subscription.")
            .detail(json!({"code": "TooManyRequests", "target": policy.name, "message": window.to_string()}))
            .retry_after(Some(wait))
    }
}

#[derive(Clone, Copy)]
pub enum Access {
    Get,
    List,
    Create,
    Update,
    Delete,
}
