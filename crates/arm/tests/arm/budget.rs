use std::sync::Arc;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use lazuli_arm::{Client, ErrorKind};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::fake::*;

fn instance(number: usize) -> azure::ResourceId {
    compute(&format!("virtualMachineScaleSets/set/virtualMachines/{number}"))
}

fn throttled(seconds: u32) -> Answer {
    refusal(429, "SubscriptionRequestsThrottled").header("retry-after", seconds)
}

fn throttled_by_compute(policy: &str) -> Answer {
    let details = json!([{"code": "TooManyRequests", "target": policy}]);
    let error = json!({"code": "OperationNotAllowed", "details": details});
    answer(429, json!({"error": error})).header("retry-after", 30)
}

async fn timed<T>(call: impl Future<Output = lazuli_arm::Result<T>>) -> Duration {
    let start = Instant::now();
    call.await.unwrap();
    start.elapsed()
}

/// A client with one write under way that got this answer a second ago.
async fn after_refusal_of(id: azure::ResourceId, answer: Answer) -> (Arc<Fake>, Client) {
    let fake = Fake::replies([answer, ok()]);
    let client = fake.client().await;
    let writer = client.clone();
    tokio::spawn(async move { put_at(&writer, id).await });
    sleep(seconds(1)).await;
    (fake, client)
}

#[tokio::test(start_paused = true)]
async fn a_hundred_writes_and_their_polls_go_out_at_once() {
    let fake = Fake::arm(|seen| match seen.method.as_str() {
        "PUT" => started().header("retry-after", 1),
        _ => status("Succeeded"),
    });
    let client = fake.client().await;
    let writes = (0..100).map(|n| put_at(&client, network(&format!("publicIPAddresses/{n}"))));
    try_join_all(writes).await.unwrap();
    assert_eq!(fake.millis(), [[0; 100], [1000; 100]].concat());
}

#[tokio::test(start_paused = true)]
async fn writes_beyond_the_bucket_go_at_its_refill_rate() {
    let fake = Fake::healthy();
    let client = fake.client().await;
    try_join_all((0..300).map(|_| put(&client))).await.unwrap();
    let at = fake.millis();
    assert!(at.iter().enumerate().all(|(sent, at)| sent < 200 + *at as usize / 100));
    assert!(at[299] < 12_500, "{}", at[299]);
    assert_eq!(timed(get(&client)).await + timed(delete(&client)).await, seconds(0));
}

#[tokio::test(start_paused = true)]
async fn a_429_pauses_every_caller_of_that_bucket_and_no_other() {
    let (_, client) = after_refusal_of(balancer(), throttled(30)).await;
    let elsewhere = id(&balancer().as_str().replace("/sub/", "/other/"));
    assert_eq!(timed(get(&client)).await + timed(delete(&client)).await, seconds(0));
    assert_eq!(timed(put_at(&client, elsewhere)).await, seconds(0));
    assert_eq!(timed(put_at(&client, instance(0))).await, seconds(29));
}

#[tokio::test(start_paused = true)]
async fn a_locked_resource_pauses_nobody_else() {
    let locked = refusal(429, "RetryableError").header("retry-after", 10);
    let (_, client) = after_refusal_of(balancer(), locked).await;
    assert_eq!(timed(put_at(&client, network("routeTables/r"))).await, seconds(0));
}

#[tokio::test(start_paused = true)]
async fn computes_429_pauses_only_the_bucket_that_it_names() {
    let answer = throttled_by_compute("UpdateVMScaleSetVMResource");
    let (_, client) = after_refusal_of(instance(0), answer).await;
    assert_eq!(timed(put_at(&client, instance(1))).await, seconds(0));
    assert_eq!(timed(put_at(&client, instance(0))).await, seconds(29));

    let answer = throttled_by_compute("UpdateVMScaleSetVMSubscriptionMaximum");
    let (_, client) = after_refusal_of(instance(0), answer).await;
    assert_eq!(timed(put(&client)).await, seconds(0));
    assert_eq!(timed(put_at(&client, instance(1))).await, seconds(29));
}

#[tokio::test(start_paused = true)]
async fn during_a_long_pause_calls_fail_without_being_sent() {
    let (fake, client) = after_refusal_of(balancer(), throttled(1200)).await;
    let error = put(&client).await.unwrap_err();
    assert_eq!((error.kind(), error.retry_after()), (ErrorKind::Throttled, Some(seconds(1199))));
    assert_eq!(fake.calls().len(), 1);
    sleep(seconds(1199)).await;
    put(&client).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn one_machine_is_paced_by_its_own_bucket() {
    let client = Fake::healthy().client().await;
    for _ in 0..12 {
        assert_eq!(timed(put_at(&client, instance(0))).await, seconds(0));
    }
    let (same, other) =
        tokio::join!(timed(put_at(&client, instance(0))), timed(put_at(&client, instance(1))));
    assert_eq!((same.as_secs(), other), (15, seconds(0)));
}

#[tokio::test(start_paused = true)]
async fn computes_header_corrects_a_bucket() {
    for (policies, wait) in [
        (
            "Microsoft.Compute/UpdateVMResource;0,Microsoft.Compute/UpdateVMSubscriptionMaximum;1400",
            15,
        ),
        ("Microsoft.Compute/UpdateVMResource;11,Microsoft.Compute/VmssQueuedVMOperations;0", 0),
    ] {
        let fake = Fake::replies([ok().header("x-ms-ratelimit-remaining-resource", policies)]);
        let client = fake.client().await;
        put_at(&client, instance(0)).await.unwrap();
        assert_eq!(timed(put_at(&client, instance(0))).await.as_secs(), wait);
    }
}

#[tokio::test(start_paused = true)]
async fn a_burst_beside_a_greedy_client_stays_clear_of_429s() {
    for latency in [0, 100, 2000].map(Duration::from_millis) {
        // The other client takes two thirds of the refill.
        let (mut left, mut last) = (200.0_f64, Duration::ZERO);
        let fake = Fake::arm(move |seen| {
            left = (left + (seen.at - last).as_secs_f64() * 10.0 / 3.0).min(200.0);
            last = seen.at;
            if left < 1.0 {
                return throttled(1).after(latency);
            }
            left -= 1.0;
            ok().header("x-ms-ratelimit-remaining-subscription-writes", left.floor()).after(latency)
        });
        let client = fake.client().await;
        try_join_all((0..500).map(|_| put(&client))).await.unwrap();
        let at = fake.millis();
        assert!(at.len() < 505, "{} calls at {latency:?}", at.len());
        assert!(at[499] < 105_000, "the bucket allows 90 s, and it took {} ms", at[499]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_burst_after_a_silence_first_learns_what_others_have_left() {
    let latency = Duration::from_millis(300);
    // After each silence the other client has left a third of the bucket.
    let (mut left, mut last) = (66.0_f64, Duration::ZERO);
    let fake = Fake::arm(move |seen| {
        left = (left + (seen.at - last).as_secs_f64() * 10.0 / 3.0).min(66.0);
        last = seen.at;
        if left < 1.0 {
            return throttled(1).after(latency);
        }
        left -= 1.0;
        ok().header("x-ms-ratelimit-remaining-subscription-writes", left.floor()).after(latency)
    });
    let client = fake.client().await;
    for bursts in 1..=2 {
        try_join_all((0..150).map(|_| put(&client))).await.unwrap();
        assert_eq!(fake.millis().len(), 150 * bursts, "some were throttled and sent again");
        sleep(seconds(60)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn requests_without_a_reply_hold_up_a_burst_only_briefly() {
    let fake = Fake::arm(|_| ok().after(seconds(60)));
    let client = fake.client().await;
    try_join_all((0..40).map(|_| put(&client))).await.unwrap();
    assert_eq!(fake.millis(), [[0; 20], [3000; 20]].concat());
}

#[tokio::test(start_paused = true)]
async fn a_large_scale_set_does_not_delay_a_load_balancer() {
    let client = Fake::healthy().client().await;
    let updater = client.clone();
    tokio::spawn(async move { join_all((0..1000).map(|n| put_at(&updater, instance(n)))).await });
    sleep(seconds(5)).await;
    assert!(timed(put(&client)).await < Duration::from_millis(250));
}

#[tokio::test(start_paused = true)]
async fn background_reads_leave_room_and_still_finish() {
    let client = Fake::healthy().client().await;
    let background = client.background();
    let sweep =
        tokio::spawn(async move { try_join_all((0..1000).map(|_| get(&background))).await });
    sleep(seconds(5)).await;
    assert!(!sweep.is_finished());
    assert_eq!(timed(try_join_all((0..90).map(|_| get(&client)))).await, seconds(0));
    assert_eq!(sweep.await.unwrap().unwrap().len(), 1000);
}

#[tokio::test(start_paused = true)]
async fn an_urgent_write_passes_all_that_wait() {
    let client = Fake::healthy().client().await;
    let urgent = client.urgent();
    let crowd = tokio::spawn(async move { try_join_all((0..1000).map(|_| put(&client))).await });
    sleep(seconds(5)).await;
    assert!(timed(put(&urgent)).await < Duration::from_millis(500));
    assert!(!crowd.is_finished());
    assert_eq!(crowd.await.unwrap().unwrap().len(), 1000);
}

#[tokio::test(start_paused = true)]
async fn the_rate_limit_keys_take_effect() {
    let fake = Fake::healthy();
    let keys = json!({
        "cloudProviderRateLimit": true,
        "cloudProviderRateLimitQPS": 2,
        "cloudProviderRateLimitBucket": 3,
        "cloudProviderRateLimitQPSWrite": 0.5,
    });
    let client = fake.connect(keys).await.unwrap();
    try_join_all((0..5).map(|_| get(&client))).await.unwrap();
    put(&client).await.unwrap();
    delete(&client).await.unwrap();
    assert_eq!(fake.millis(), [0, 0, 0, 500, 1000, 1000, 3000]);
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_wait_spends_nothing() {
    let keys = json!({"cloudProviderRateLimit": true, "cloudProviderRateLimitQPS": 1});
    let client = Fake::healthy().connect(keys).await.unwrap();
    let crowd = join_all((0..50).map(|_| get(&client)));
    tokio::time::timeout(Duration::from_millis(500), crowd).await.unwrap_err();
    assert_eq!(timed(get(&client)).await, Duration::from_millis(500));
}
