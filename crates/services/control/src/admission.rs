//! Answers the API server's AdmissionReviews of Services.

use azure::Config;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::serde::Deserialize;
use serde_json::{Value, json};
use services_plan::{Review, review};

/// The reply to a review, or `None` if `body` is none. What cannot be judged is allowed.
pub fn admit(body: &[u8], config: Option<&Config>) -> Option<String> {
    let body: Value = serde_json::from_slice(body).ok()?;
    let request = &body["request"];
    let uid = request["uid"].as_str()?;
    let Review { refusals, warnings } = match config {
        Some(config) => judge(request, config).unwrap_or_default(),
        None => {
            let warning = "the Service was not checked, since the webhook cannot use azure.json";
            Review { refusals: Vec::new(), warnings: vec![warning.into()] }
        }
    };
    // The API server drops a warning that has a control character.
    let warnings: Vec<_> = warnings.iter().map(|it| it.replace(char::is_control, " ")).collect();
    let mut response = json!({"uid": uid, "allowed": refusals.is_empty(), "warnings": warnings});
    if !refusals.is_empty() {
        let message = refusals.join("; ").replace(char::is_control, " ");
        let (namespace, name) = (request["namespace"].as_str(), request["name"].as_str());
        tracing::info!(namespace, name, "refused a Service: {message}");
        response["status"] = json!({"code": 400, "reason": "BadRequest", "message": message});
    }
    let (version, kind) = ("admission.k8s.io/v1", "AdmissionReview");
    Some(json!({"apiVersion": version, "kind": kind, "response": response}).to_string())
}

/// A deletion has no object, and the controller must always be able to write a status.
fn judge(request: &Value, config: &Config) -> Option<Review> {
    if config.disabled || request["subResource"].as_str().is_some_and(|it| !it.is_empty()) {
        return None;
    }
    let old = Option::<Service>::deserialize(&request["oldObject"]).ok()?;
    Some(review(old.as_ref(), &Service::deserialize(&request["object"]).ok()?, config))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_no_edit_of_a_service_is_allowed_and_what_is_no_review_gets_no_answer() {
        let config = testkit::config(json!({}));
        let allows = |request: Value| {
            let reply = admit(json!({"request": request}).to_string().as_bytes(), Some(&config))?;
            serde_json::from_str::<Value>(&reply).ok()?["response"]["allowed"].as_bool()
        };
        let portless =
            json!({"apiVersion": "v1", "kind": "Service", "spec": {"type": "LoadBalancer"}});
        assert_eq!(allows(json!({"uid": "1", "object": portless})), Some(false));
        for request in [
            json!({"uid": "1", "object": portless, "subResource": "status"}),
            json!({"uid": "1", "object": null, "oldObject": portless}),
            json!({"uid": "1", "object": portless, "oldObject": 7}),
            json!({"uid": "1", "object": {"apiVersion": "v1", "kind": "Pod"}}),
        ] {
            assert_eq!(allows(request.clone()), Some(true), "{request}");
        }
        assert_eq!((allows(json!([])), admit(b"{", Some(&config))), (None, None));
    }
}
