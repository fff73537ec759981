use std::sync::mpsc;
use std::time::Duration;

use lazuli_sim::cluster::compute_id;
use serde_json::{Value, json};
use tokio::time::advance;

use crate::support::*;

const WRITE: Duration = Duration::from_secs(10);

fn slow_down(arm: &Arm) {
    arm.sim.configure(|settings| {
        (settings.write_duration, settings.retry_after) = (WRITE, Some(Duration::from_secs(2)))
    });
}

#[tokio::test(start_paused = true)]
async fn the_first_reply_is_not_the_result() {
    let arm = Arm::new();
    slow_down(&arm);
    let first = arm.create_ip("web").await;
    assert_eq!((first.status, first.header("retry-after")), (201, "2"));
    assert_eq!(first.body["properties"]["ipAddress"], Value::Null);
    assert_eq!(arm.poll(&first).await["status"], "InProgress");
    assert!(!arm.sim.is_idle());
    assert!(
        arm.put(&ip("web"), &standard_ip())
            .await
            .refused(429, "RetryableError")
            .contains("RetryableErrorDueToAnotherOperation")
    );
    assert!(
        arm.put(&lb("web"), &balancer("web"))
            .await
            .refused(429, "RetryableError")
            .contains("ReferencedResourceNotProvisioned")
    );

    advance(WRITE).await;
    assert!(arm.sim.is_idle());
    assert_eq!(arm.poll(&first).await, json!({"status": "Succeeded"}));
    let stale = [("if-match", first.body["etag"].as_str().unwrap())];
    arm.send("PUT", &ip("web"), &stale, &standard_ip()).await.refused(412, "PreconditionFailed");
    arm.send("DELETE", &ip("web"), &stale, &Value::Null).await.refused(412, "PreconditionFailed");
    arm.send("PUT", &ip("new"), &stale, &standard_ip()).await.refused(412, "PreconditionFailed");
    arm.send("PUT", &ip("web"), &[("if-none-match", "*")], &standard_ip())
        .await
        .refused(412, "PreconditionFailed");
    let current = arm.get(&ip("web")).await;
    arm.send("PUT", &ip("web"), &[("if-match", current.header("etag"))], &standard_ip())
        .await
        .accepted();
    arm.get(first.header("azure-asyncoperation").split("&h=").next().unwrap())
        .await
        .refused(400, "InvalidAsyncOperationUri");
}

#[tokio::test(start_paused = true)]
async fn what_a_write_lets_go_of_stays_held_until_it_ends() {
    let arm = Arm::new();
    arm.create_balancer("web").await;
    arm.set_pools(&instance(0), &[pool("web")]).await.accepted();
    slow_down(&arm);
    arm.set_pools(&instance(0), &[]).await.accepted();
    arm.delete(&lb("web")).await.refused(400, "LoadBalancerInUseByVirtualMachineScaleSet");
    advance(WRITE).await;

    let deleting = arm.delete(&lb("web")).await.accepted();
    assert_eq!(arm.get(deleting.header("location")).await.status, 202);
    assert_eq!(arm.prop(&lb("web"), "provisioningState"), "Deleting");
    arm.delete(&ip("web")).await.refused(400, "PublicIPAddressCannotBeDeleted");
    arm.set_pools(&instance(0), &[pool("web")]).await.refused(429, "RetryableError");
    advance(WRITE).await;
    assert_eq!(arm.get(deleting.header("location")).await.status, 200);
    arm.delete(&ip("web")).await.accepted();
}

#[tokio::test(start_paused = true)]
async fn each_provider_locks_in_its_own_way() {
    let arm = Arm::new();
    slow_down(&arm);
    let running = arm.change(&subnet("ilb"), |_| {}).await.accepted();
    let error =
        arm.change(&subnet("nodes"), |_| {}).await.refused(409, "AnotherOperationInProgress");
    assert!(error.contains(running.header("azure-asyncoperation")));

    let (vm, tag) =
        (compute_id("virtualMachines/as1-0"), |body: &mut Value| body["tags"] = json!({"a": "b"}));
    let update = arm.change(&vm, tag).await.accepted();
    arm.change(&vm, tag).await.refused(409, "ConflictingConcurrentWriteNotAllowed");
    arm.delete(&vm).await.accepted();
    assert_eq!(arm.poll(&update).await["error"]["code"], "OperationPreempted");
    arm.change(&vm, tag).await.refused(409, "OperationNotAllowed");
}

#[tokio::test(start_paused = true)]
async fn a_later_write_can_cancel_an_earlier_one() {
    let arm = Arm::new();
    arm.create_balancer("web").await;
    slow_down(&arm);
    arm.sim.configure(|settings| settings.supersede = true);
    let earlier = arm.put(&lb("web/backendAddressPools/extra"), &json!({})).await.accepted();
    let later = arm.put(&lb("web"), &balancer("web")).await.accepted();
    let outcome = arm.poll(&earlier).await;
    assert_eq!(outcome["status"], "Canceled");
    assert_eq!(
        outcome["error"]["details"][0]["code"],
        "CanceledAndSupersededDueToAnotherOperation"
    );
    advance(WRITE).await;
    assert_eq!(arm.poll(&later).await["status"], "Succeeded");
    assert_eq!(arm.sim.get(&lb("web/backendAddressPools/extra")), None);
}

#[tokio::test(start_paused = true)]
async fn an_observer_sees_only_what_has_ended() {
    let arm = Arm::new();
    slow_down(&arm);
    arm.sim.configure(|settings| settings.durations = [("loadBalancers".into(), WRITE / 2)].into());
    let (sender, seen) = mpsc::channel();
    arm.sim.on_write(move |id, state| {
        sender.send((id.to_owned(), state.get(&ip("web")).is_some())).unwrap()
    });
    arm.create_ip("web").await;
    arm.put(&lb("inner"), &internal_balancer("inner", None)).await.accepted();
    advance(WRITE).await;
    assert!(arm.sim.is_idle());
    assert_eq!(seen.try_iter().collect::<Vec<_>>(), [(lb("inner"), false), (ip("web"), true)]);
}
