use std::time::Duration;

use http::Method;
use lazuli_sim::{CallKind, Effect, Fault};
use serde_json::{Value, json};
use tokio::time::{Instant, advance};

use crate::support::*;

#[tokio::test]
async fn a_fault_hits_only_what_it_matches_and_only_so_often() {
    let arm = Arm::new();
    let fault = Fault::new(Effect::throttle(Duration::from_secs(7)))
        .method(Method::PUT)
        .path("/PUBLICIPADDRESSES/");
    arm.sim.inject(fault.body("Standard").times(1));
    arm.put(&ip("basic"), &json!({"location": "eastus"})).await.accepted();
    let hit = arm.put(&ip("web"), &standard_ip()).await;
    hit.refused(429, "SubscriptionRequestsThrottled");
    assert_eq!((hit.header("retry-after"), arm.sim.get(&ip("web"))), ("7", None));
    let created = arm.create_ip("web").await;
    arm.poll(&created).await;

    let calls: Vec<_> = arm.sim.calls().iter().map(|call| (call.kind, call.status)).collect();
    assert_eq!(
        calls,
        [
            (CallKind::Write, 201),
            (CallKind::Write, 429),
            (CallKind::Write, 201),
            (CallKind::Poll, 200)
        ]
    );
}

#[tokio::test]
async fn a_failed_operation_leaves_the_resource_failed_until_it_is_put_again() {
    let arm = Arm::new();
    arm.sim.inject(
        Fault::new(Effect::fail_operation("InternalServerError")).path("/publicIPAddresses/"),
    );
    let outcome = arm.poll(&arm.create_ip("web").await).await;
    assert_eq!([&outcome["status"], &outcome["error"]["code"]], ["Failed", "InternalServerError"]);
    assert_eq!(
        [arm.prop(&ip("web"), "provisioningState"), arm.prop(&ip("web"), "ipAddress")],
        [json!("Failed"), Value::Null]
    );
    assert!(
        arm.put(&lb("web"), &balancer("web"))
            .await
            .refused(400, "ReferencedResourceNotProvisioned")
            .contains(&ip("web"))
    );

    arm.sim.clear_faults();
    arm.create_balancer("web").await;
    arm.sim.inject(Fault::new(Effect::fail_operation("InternalServerError")).times(1));
    arm.set_pools(&nic("as1-0"), &[pool("web")]).await.accepted();
    arm.put(&lb("web"), &balancer("web")).await.refused(400, "ReferencedResourceNotProvisioned");
}

#[tokio::test(start_paused = true)]
async fn replies_can_be_lost_or_slow_and_operations_slow() {
    let (arm, minute) = (Arm::new(), Duration::from_secs(60));
    arm.sim.inject(Fault::new(Effect::LoseReply).times(1));
    arm.put(&ip("lost"), &standard_ip()).await.refused(504, "GatewayTimeout");
    assert_eq!(arm.prop(&ip("lost"), "provisioningState"), "Succeeded");

    arm.sim.inject(Fault::new(Effect::SlowReply(minute)).times(1));
    arm.sim.inject(Fault::new(Effect::SlowOperation(minute * 2)).times(1));
    let start = Instant::now();
    arm.create_ip("slow").await;
    assert_eq!((start.elapsed(), arm.sim.is_idle()), (minute, false));
    advance(minute).await;
    assert!(arm.sim.is_idle());
}

#[tokio::test]
async fn the_control_routes_seed_inject_and_report() {
    let arm = Arm::empty(unthrottled());
    let control = async |method, path: &str, body: Value| {
        raw(&arm.sim, method, &format!("/sim/{path}"), &[], body.to_string()).await
    };
    control("POST", "seed", json!([{"id": ip("mine")}, {"id": "nonsense"}]))
        .await
        .refused(400, "InvalidRequestContent");
    assert!(arm.sim.dump().is_empty());
    control("POST", "seed", json!([{"id": ip("mine")}])).await.accepted();
    assert_eq!(control("GET", "state", Value::Null).await.body["resources"][0]["name"], "mine");

    control(
        "POST",
        "faults",
        json!({"method": "get", "effect": {"reply": {"status": 503, "code": "Down"}}}),
    )
    .await
    .accepted();
    arm.get(&ip("mine")).await.refused(503, "Down");
    assert_eq!(control("GET", "calls", Value::Null).await.body[0]["errorCode"], "Down");
    control("DELETE", "faults", Value::Null).await.accepted();
    control("DELETE", &format!("state{}", ip("mine")), Value::Null).await.accepted();
    arm.get(&ip("mine")).await.refused(404, "ResourceNotFound");
}
