use lazuli_arm::{Client, Metrics, Options};
use prometheus_client::registry::Registry;
use serde_json::json;

use crate::fake::*;

async fn measured(fake: &std::sync::Arc<Fake>, calls: impl AsyncFnOnce(Client)) -> String {
    let (metrics, mut registry, mut text) =
        (Metrics::default(), Registry::default(), String::new());
    metrics.register(&mut registry);
    let options = Options { metrics, ..fake.options() };
    calls(Client::connect(&config(json!({})), options).await.unwrap()).await;
    prometheus_client::encoding::text::encode(&mut text, &registry).unwrap();
    text
}

#[tokio::test(start_paused = true)]
async fn metrics_count_latency_errors_holds_and_throttling() {
    let low = ok().header("x-ms-ratelimit-remaining-subscription-global-writes", 0);
    let fake = Fake::replies([refusal(429, "TooManyRequests"), low.after(seconds(2)), ok()]);
    let text = measured(&fake, async |client| {
        put(&client).await.unwrap();
        put(&client).await.unwrap();
    })
    .await;
    let labels =
        r#"subscription_id="sub",resource_group="rg",resource="loadbalancers",method="PUT""#;
    for line in [
        format!("arm_request_duration_seconds_count{{{labels}}} 3"),
        format!("arm_request_duration_seconds_sum{{{labels}}} 2.0"),
        format!("arm_operation_duration_seconds_count{{{labels}}} 2"),
        r#"arm_budget_remaining{subscription_id="sub",bucket="writes"} 0"#.into(),
        format!("arm_request_throttle_counter_total{{{labels}}} 1"),
        format!("arm_request_rate_limit_counter_total{{{labels}}} 2"),
        format!(
            r#"arm_request_errors_counter_total{{{labels},status_code="429",error_code="TooManyRequests"}} 1"#
        ),
    ] {
        assert!(text.lines().any(|found| found == line), "{line} is not in\n{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn endless_names_make_a_bounded_number_of_series() {
    let text = measured(&Fake::healthy(), async |client| {
        for n in 0..700 {
            let path = balancer().as_str().replace("/rg/", &format!("/\"{n}/"));
            client.get::<serde_json::Value>(&id(&path)).await.unwrap();
        }
    })
    .await;
    assert_eq!(text.matches("arm_request_duration_seconds_count").count(), 501);
}

#[tokio::test(start_paused = true)]
async fn logs_name_the_pacing_and_hold_no_secret() {
    // Global, because tracing remembers across threads that nobody listened to an event.
    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG);
    subscriber.with_writer(std::sync::Mutex::new(log.reopen().unwrap())).init();

    let echo = json!({"error": "invalid_client", "error_description": format!("not {SECRET}")});
    let busy = json!({"error": {"code": "Busy", "message": format!("See {POLL} for more")}});
    let mut errors = String::new();
    for fake in [
        Fake::new(move |seen| seen.is_login().then(|| answer(401, echo.clone()))),
        Fake::new(|seen| seen.is_login().then(|| answer(200, json!({"access_token": "token-1"})))),
        Fake::replies([answer(409, busy)]),
        Fake::replies([started(), broken()]),
    ] {
        let client = fake.connect(json!({"putVMSSVMBatchSize": 17})).await.unwrap();
        let error = put(&client).await.unwrap_err();
        errors += &format!("{error} {error:?}\n");
    }
    let text = std::fs::read_to_string(&log).unwrap() + &errors;
    assert!(
        text.contains(r#"key="putVMSSVMBatchSize" value="17""#) && text.contains("/operations/1")
    );
    for secret in ["hunter2", "token-1", "SIGNED"] {
        assert!(!text.contains(secret), "{secret} is in the log or in {errors}");
    }
}
