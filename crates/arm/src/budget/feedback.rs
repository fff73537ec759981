//! What a reply says about Azure's buckets.

use super::limits::{Class, Layer};
use crate::Error;
use crate::reply::Reply;

/// What is left of ARM's own bucket for the subscription.
pub fn remaining_in_subscription(reply: &Reply, class: Class) -> Option<u32> {
    remaining(reply, Layer::Subscription, class)
}

pub fn remaining(reply: &Reply, layer: Layer, class: Class) -> Option<u32> {
    if layer == Layer::Subscription {
        let count = |scope| {
            let name = format!("x-ms-ratelimit-remaining-{scope}-{}", class.plural());
            reply.header(&name)?.parse().ok()
        };
        return ["subscription", "subscription-global"].into_iter().filter_map(count).min();
    }
    let headers = reply.headers.get_all("x-ms-ratelimit-remaining-resource").iter();
    headers
        .filter_map(|header| header.to_str().ok())
        .flat_map(|header| header.split(','))
        .filter_map(|entry| entry.split_once(';'))
        .filter(|(policy, _)| layer_of_policy(policy.trim()) == Some(layer))
        .filter_map(|(_, count)| count.trim().parse().ok())
        .min()
}

/// The layer that sent a 429. One that does not say is taken to be ARM itself.
pub fn throttling_layer(error: &Error) -> Layer {
    let mut details = error.causes().filter(|cause| cause.code == "TooManyRequests");
    match details.find_map(|cause| cause.target.as_deref()) {
        Some(policy) => layer_of_policy(policy).unwrap_or(Layer::Provider),
        None => Layer::Subscription,
    }
}

/// Compute lists other counters too, and `VmssQueuedVMOperations` is 0 when all is well.
fn layer_of_policy(policy: &str) -> Option<Layer> {
    if policy.ends_with("Resource") {
        Some(Layer::Resource)
    } else {
        policy.ends_with("SubscriptionMaximum").then_some(Layer::Provider)
    }
}
