use std::sync::Arc;

use lazuli_arm::{Client, Condition, ErrorKind, Options};
use serde_json::{Value, json};

use crate::fake::*;

fn accepted() -> Answer {
    answer(202, Value::Null)
}

/// A write that takes this long. With `hint`, every reply says `Retry-After`.
fn lasting(millis: u128, hint: Option<u32>) -> Arc<Fake> {
    Fake::arm(move |seen| {
        let answer = match (seen.method.as_str(), seen.at.as_millis() >= millis) {
            ("PUT", _) => started(),
            (_, false) => status("InProgress"),
            (_, true) => status("Succeeded"),
        };
        hint.into_iter().fold(answer, |answer, hint| answer.header("retry-after", hint))
    })
}

#[tokio::test(start_paused = true)]
async fn a_put_is_followed_to_its_end_and_no_further() {
    let located = || accepted().header("location", POLL);
    let resource_url = format!("https://arm.test{}?api-version=2025-05-01", balancer());
    let cases = [
        (vec![ok()], ""),
        (vec![resource(201, "Succeeded").header("azure-asyncoperation", POLL)], ""),
        (vec![started(), status("Running"), status("succeeded")], POLL),
        (vec![started().header("location", "/unused"), status("Completed")], POLL),
        (vec![located(), accepted(), answer(204, Value::Null)], POLL),
        (
            vec![resource(200, "Updating"), resource(200, "Updating"), resource(200, "Succeeded")],
            &resource_url,
        ),
    ];
    for (answers, polled) in cases {
        let count = answers.len();
        let fake = Fake::replies(answers);
        put(&fake.client().await).await.unwrap();
        let calls = fake.calls();
        assert_eq!(calls.len(), count);
        assert!(calls[1..].iter().all(|call| call.method == "GET" && call.url.as_str() == polled));
    }
}

#[tokio::test(start_paused = true)]
async fn a_delete_ends_when_the_resource_is_gone() {
    for answers in [
        vec![answer(204, Value::Null)],
        vec![refusal(404, "ResourceGroupNotFound")],
        vec![ok().header("azure-asyncoperation", POLL), status("InProgress"), status("Succeeded")],
        vec![accepted(), resource(200, "Succeeded"), refusal(404, "ResourceNotFound")],
    ] {
        let count = answers.len();
        let fake = Fake::replies(answers);
        delete(&fake.client().await).await.unwrap();
        assert_eq!(fake.calls().len(), count);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_operation_is_not_a_finished_delete() {
    for header in ["azure-asyncoperation", "location"] {
        for poll in [refusal(404, "NotFound"), refusal(403, "AuthorizationFailed"), broken()] {
            let fake = Fake::replies([accepted().header(header, POLL), poll]);
            let error = delete(&fake.client().await).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn polling_outlasts_a_short_outage_without_writing_again() {
    let outage = std::iter::repeat_n(broken(), 6);
    let fake = Fake::replies([started()].into_iter().chain(outage).chain([status("Succeeded")]));
    put(&fake.client().await).await.unwrap();
    assert_eq!(fake.seen(|seen| seen.method == "PUT").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_operation_that_ends_badly_is_classified_by_its_code() {
    let ended = |status, code| answer(200, json!({"status": status, "error": {"code": code}}));
    let cases = [
        (vec![started(), ended("Failed", "AllocationFailed")], ErrorKind::Refused),
        (vec![started(), ended("Failed", "NotFound")], ErrorKind::Refused),
        (vec![started(), ended("Failed", "InternalServerError")], ErrorKind::Unavailable),
        (vec![started(), ended("Failed", "RetryableError")], ErrorKind::Locked),
        (vec![started(), ended("Failed", "OperationPreempted")], ErrorKind::Conflict),
        (vec![started(), ended("Canceled", "Canceled")], ErrorKind::Conflict),
        (vec![accepted().header("location", POLL), refusal(400, "Bad")], ErrorKind::Refused),
        (vec![resource(200, "Updating"), resource(200, "Failed")], ErrorKind::Refused),
        (vec![resource(200, "Failed")], ErrorKind::Refused),
    ];
    for (answers, kind) in cases {
        let error = put(&Fake::replies(answers).client().await).await.unwrap_err();
        assert_eq!(error.kind(), kind, "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn polls_start_soon_and_thin_out() {
    let cases: [(_, _, &[u128]); 5] = [
        (0, None, &[0, 30]),
        (1000, Some(1), &[0, 1000]),
        (100, Some(10), &[0, 10_000]),
        (10_000, None, &[0, 30, 300, 1050, 2500, 5050, 10_050]),
        (10_000, Some(1), &[0, 1000, 2000, 3000, 5050, 10_050]),
    ];
    for (duration, hint, expected) in cases {
        let fake = lasting(duration, hint);
        put(&fake.client().await).await.unwrap();
        assert_eq!(fake.millis(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_minimum_retry_after_stretches_short_hints() {
    let fake = lasting(1000, Some(1));
    put(&fake.connect(json!({"enableMinimumRetryAfter": true})).await.unwrap()).await.unwrap();
    assert_eq!(fake.millis(), [0, 5000]);
}

#[tokio::test(start_paused = true)]
async fn an_endless_operation_meets_its_deadline() {
    let fake = lasting(u128::MAX, None);
    let options = Options { operation_timeout: seconds(120), ..fake.options() };
    let client = Client::connect(&config(json!({})), options).await.unwrap();
    let start = tokio::time::Instant::now();
    assert_eq!(put(&client).await.unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(start.elapsed(), seconds(120));
}

#[tokio::test(start_paused = true)]
async fn conditions_become_headers_of_the_write_alone() {
    let fake = Fake::replies([started(), status("Succeeded"), ok()]);
    let client = fake.client().await;
    for condition in [Condition::IfMatch("W/\"1\"".into()), Condition::IfAbsent, Condition::Always]
    {
        client.put(&balancer(), &json!({"a": 1}), condition).await.unwrap();
    }
    let calls = fake.calls();
    let sent: Vec<_> =
        calls.iter().map(|c| (c.header("if-match"), c.header("if-none-match"))).collect();
    assert_eq!(sent, [(Some("W/\"1\""), None), (None, None), (None, Some("*")), (None, None)]);
    assert_eq!(calls[0].body, r#"{"a":1}"#);
}

#[tokio::test(start_paused = true)]
async fn an_action_returns_its_output() {
    let output = json!({"keys": [1]});
    let finished = json!({"status": "Succeeded", "properties": {"output": output}});
    for answers in [
        vec![answer(200, output.clone())],
        vec![accepted().header("location", POLL), answer(200, output.clone())],
        vec![accepted().header("azure-asyncoperation", POLL), answer(200, finished)],
    ] {
        let fake = Fake::replies(answers);
        assert_eq!(fake.client().await.post(&balancer(), "act", &()).await.unwrap(), output);
        let call = &fake.calls()[0];
        assert!(call.url.path().ends_with("/lb/act") && call.body.is_empty());
    }
}
