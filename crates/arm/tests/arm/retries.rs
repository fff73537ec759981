use std::sync::Arc;

use lazuli_arm::{Client, ErrorKind, Options};
use serde_json::json;

use crate::fake::*;

#[tokio::test(start_paused = true)]
async fn outages_are_retried_with_growing_jittered_delays() {
    let mut first_delays = std::collections::BTreeSet::new();
    for _ in 0..10 {
        let fake = Fake::replies([broken(), refusal(500, "InternalServerError"), ok()]);
        put(&fake.client().await).await.unwrap();
        let at = fake.millis();
        assert!((500..=751).contains(&at[1]) && (1000..=1501).contains(&(at[2] - at[1])), "{at:?}");
        first_delays.insert(at[1]);
    }
    assert!(first_delays.len() > 1);
}

#[tokio::test(start_paused = true)]
async fn each_kind_has_its_number_of_attempts() {
    for (answer, attempts) in [
        (refusal(400, "Bad"), 1),
        (refusal(412, "PreconditionFailed"), 1),
        (refusal(403, "AuthorizationFailed"), 1),
        (refusal(503, "Busy"), 4),
        (ok().after(seconds(3600)), 4),
        (refusal(429, "RetryableError"), 4),
        (refusal(429, "RetryableError").header("retry-after", 11), 2),
        (refusal(429, "SubscriptionRequestsThrottled"), 7),
    ] {
        let fake = Fake::replies([answer]);
        let error = put(&fake.client().await).await.unwrap_err();
        assert_eq!(fake.calls().len(), attempts, "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_action_is_repeated_only_if_it_surely_did_not_run() {
    let fake = Fake::replies([refusal(429, "TooManyRequests"), broken(), ok()]);
    let error = fake.client().await.post(&balancer(), "act", &()).await.unwrap_err();
    assert_eq!((error.kind(), fake.calls().len()), (ErrorKind::Unavailable, 2));
}

#[tokio::test(start_paused = true)]
async fn the_backoff_keys_take_effect() {
    let fake = Fake::replies([broken()]);
    let keys = json!({
        "cloudProviderBackoff": true,
        "cloudProviderBackoffRetries": 2,
        "cloudProviderBackoffDuration": 5,
        "cloudProviderBackoffExponent": 3,
        "cloudProviderBackoffJitter": 1e-12,
    });
    get(&fake.connect(keys).await.unwrap()).await.unwrap_err();
    assert_eq!(fake.millis(), [0, 5000, 20_000]);
}

#[tokio::test(start_paused = true)]
async fn the_write_gate_stops_retries_but_not_reads() {
    let fake = Fake::replies([broken(), ok()]);
    let watched = fake.clone();
    let gate = Arc::new(move || watched.calls().is_empty());
    let options = Options { write_gate: Some(gate), ..fake.options() };
    let client = Client::connect(&config(json!({})), options).await.unwrap();
    assert_eq!(put(&client).await.unwrap_err().kind(), ErrorKind::Fenced);
    assert_eq!(delete(&client).await.unwrap_err().kind(), ErrorKind::Fenced);
    get(&client).await.unwrap();
    assert_eq!(fake.calls().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn the_write_gate_is_asked_after_the_waiting() {
    let fake = Fake::new(|seen| seen.is_login().then(|| token("t").after(seconds(5))));
    let lease_ends = tokio::time::Instant::now() + seconds(2);
    let gate = Arc::new(move || tokio::time::Instant::now() < lease_ends);
    let options = Options { write_gate: Some(gate), ..fake.options() };
    let client = Client::connect(&config(json!({})), options).await.unwrap();
    assert_eq!(put(&client).await.unwrap_err().kind(), ErrorKind::Fenced);
    assert!(fake.calls().is_empty());
}
