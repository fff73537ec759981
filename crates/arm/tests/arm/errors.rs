use lazuli_arm::ErrorKind::*;
use serde_json::{Value, json};

use crate::fake::*;

async fn error_for(answer: Answer) -> lazuli_arm::Error {
    put(&Fake::replies([answer]).client().await).await.unwrap_err()
}

#[tokio::test(start_paused = true)]
async fn kinds_follow_status_and_code() {
    for (status, code, kind) in [
        (429, "SubscriptionRequestsThrottled", Throttled),
        (429, "OperationNotAllowed", Throttled),
        (429, "RetryableError", Locked),
        (409, "AnotherOperationInProgress", Locked),
        (409, "Conflict", Conflict),
        (409, "ConflictingConcurrentWriteNotAllowed", Conflict),
        (412, "PreconditionFailed", Conflict),
        (409, "OperationNotAllowed", Refused),
        (400, "InvalidResourceReference", Refused),
        (404, "ResourceNotFound", Missing),
        (404, "ParentResourceNotFound", Missing),
        (404, "SubscriptionNotFound", Denied),
        (404, "InvalidResourceType", Refused),
        (401, "ExpiredAuthenticationToken", Denied),
        (403, "AuthorizationFailed", Denied),
        (503, "ServiceUnavailable", Unavailable),
    ] {
        let misleading = json!({"code": code, "message": "TooManyRequests NotFound Conflict"});
        let error = error_for(answer(status, json!({"error": misleading}))).await;
        assert_eq!((error.kind(), error.code()), (kind, Some(code)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_404_that_is_not_azures_is_no_evidence() {
    assert_eq!(error_for(answer(404, Value::Null)).await.kind(), Unavailable);
}

#[tokio::test(start_paused = true)]
async fn details_are_found_in_any_case_and_inside_messages() {
    let embedded = json!({"error": {"code": "QuotaExceeded", "message": "cores"}}).to_string();
    let details = json!([{"Code": "Inner", "Message": "two\nlines", "Target": "rule"}, {"message": embedded}]);
    let body = json!({"Error": {"Code": "Outer", "Message": "refused", "Details": details}});
    let error = error_for(answer(400, body)).await;
    assert!(error.has_code("inner") && error.has_code("QuotaExceeded") && !error.has_code("x"));
    let start = "PUT loadBalancers/lb: HTTP 400: Outer: refused; Inner (rule): two lines; ";
    assert!(error.to_string().starts_with(start), "{error}");
}

#[tokio::test(start_paused = true)]
async fn every_form_of_retry_after_is_read() {
    let wait =
        async |name, value| error_for(refusal(400, "No").header(name, value)).await.retry_after();
    assert_eq!(wait("retry-after", "7").await, Some(seconds(7)));
    assert_eq!(wait("x-ms-retry-after-ms", "2000").await, Some(seconds(2)));
    assert_eq!(wait("retry-after", "Wed, 21 Oct 2015 07:28:00 GMT").await, Some(seconds(0)));
    assert_eq!(wait("retry-after", "18446744073709551615").await, Some(seconds(3600)));
    assert_eq!(wait("retry-after", "soon").await, None);
}
