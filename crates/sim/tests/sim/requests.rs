use std::time::Duration;

use lazuli_sim::cluster::{Cluster, compute_id, network_id};
use serde_json::{Value, json};
use tokio::time::advance;

use crate::support::*;

#[tokio::test]
async fn refuses_malformed_requests() {
    let arm = Arm::new();
    let nsg = network_id("networkSecurityGroups/nsg");
    arm.get(&format!("{nsg}?api-version=")).await.refused(400, "MissingApiVersionParameter");
    arm.get(&format!("{nsg}?api-version=latest")).await.refused(400, "InvalidApiVersionParameter");
    arm.get(&format!("{nsg}?api-version=2018-11-01")).await.accepted();
    arm.get(&format!("{}?api-version=2025-05-01", scale_set()))
        .await
        .refused(400, "NoRegisteredProviderFound");
    arm.get(&network_id("teapots")).await.refused(404, "InvalidResourceType");
    arm.get(&nsg.replace("-000000000001", "-000000000002"))
        .await
        .refused(404, "ResourceGroupNotFound");
    arm.put(&nsg, &json!([])).await.refused(400, "InvalidRequestContent");
    arm.put(&nsg, &json!({})).await.refused(400, "LocationRequired");
    arm.put(&nsg, &json!({"location": "westus"})).await.refused(409, "InvalidResourceLocation");
    arm.put(&ip(&"a".repeat(81)), &standard_ip()).await.refused(400, "InvalidResourceName");
    let tagged = |tags: Value| json!({"location": "eastus", "tags": tags});
    arm.put(&nsg, &tagged((0..51).map(|n| (n.to_string(), "")).collect()))
        .await
        .refused(400, "InvalidTag");
    arm.put(&nsg, &tagged(json!({"a": "x".repeat(257)})))
        .await
        .refused(400, "InvalidTagValueLength");
    arm.sim.configure(|settings| settings.limits.request_bytes = 10);
    arm.put(&nsg, &tagged(json!({}))).await.refused(413, "RequestEntityTooLarge");
}

fn pointers(path: String, value: &Value, all: &mut Vec<String>) {
    match value {
        Value::Object(fields) => {
            fields.iter().for_each(|(key, field)| pointers(format!("{path}/{key}"), field, all))
        }
        Value::Array(items) => {
            items.iter().take(1).for_each(|item| pointers(format!("{path}/0"), item, all))
        }
        _ => {}
    }
    all.push(path);
}

#[tokio::test]
async fn any_field_of_any_type_is_answered_and_a_refusal_changes_nothing() {
    let arm = Arm::of(&Cluster::new().scale_set("pool1", 1).availability_set("as1", 1));
    arm.create_balancer("web").await;
    arm.put(&lb("inner"), &internal_balancer("inner", None)).await.accepted();
    let resources = arm.sim.dump();
    for resource in &resources {
        let (id, mut paths) = (resource["id"].as_str().unwrap(), Vec::new());
        pointers(String::new(), resource, &mut paths);
        for (path, odd) in paths
            .iter()
            .flat_map(|path| [json!(-1), json!("é/"), json!([[]])].map(|odd| (path, odd)))
        {
            let (mut body, before) = (resource.clone(), arm.sim.get(id));
            *body.pointer_mut(path).unwrap() = odd;
            let status = arm.put(id, &body).await.status;
            assert!(
                status < 300 || (status < 500 && arm.sim.get(id) == before),
                "{id} {path}: {status}"
            );
            // Seeded bodies skip every check, and must be as safe to show.
            if arm.sim.seed([body]).is_ok() {
                assert!(arm.sim.get(id).is_some());
            }
            arm.sim.seed([resource.clone()]).unwrap();
        }
    }
}

#[tokio::test]
async fn names_match_in_any_case_and_unknown_fields_survive() {
    let arm = Arm::new();
    arm.put(&ip("Web").replace("/rg/", "/RG/"), &with(standard_ip(), json!({"novelty": 1})))
        .await
        .accepted();
    arm.send("PATCH", &ip("WEB"), &[], &json!({"tags": {"a": "b"}})).await.accepted();
    let body = arm.get(&ip("web").to_lowercase()).await.accepted().body;
    assert_eq!(
        json!([body["id"], body["tags"], body["properties"]["novelty"]]),
        json!([ip("Web"), {"a": "b"}, 1])
    );
}

#[tokio::test]
async fn paging_neither_skips_nor_repeats_when_items_go() {
    let arm = Arm::of(&Cluster::new().scale_set("pool1", 5));
    arm.sim.configure(|settings| settings.page_size = 2);
    let (mut next, mut pages) =
        (Some(format!("{}/virtualMachines?$expand=instanceView", scale_set())), Vec::new());
    while let Some(url) = next {
        let page = arm.get(&url).await.accepted().body;
        assert!(page["value"][0]["properties"]["instanceView"].is_object());
        assert!(arm.sim.remove(page["value"][0]["id"].as_str().unwrap()));
        pages.push(
            list(&page["value"]).iter().map(|item| item["instanceId"].clone()).collect::<Value>(),
        );
        next = page["nextLink"].as_str().map(String::from);
    }
    assert_eq!(json!(pages), json!([["0", "1"], ["2", "3"], ["4"]]));
}

#[tokio::test]
async fn an_outside_edit_moves_the_etag() {
    let arm = Arm::new();
    let read = arm.get(&instance(0)).await;
    assert!(
        arm.sim.edit(&instance(0), |vm| vm["properties"]["provisioningState"] = json!("Failed"))
    );
    assert_eq!(
        arm.prop(&instance(0), "instanceView")["statuses"][0]["code"],
        "ProvisioningState/failed"
    );
    arm.send("PUT", &instance(0), &[("if-match", read.header("etag"))], &json!({}))
        .await
        .refused(412, "PreconditionFailed");
}

#[tokio::test(start_paused = true)]
async fn buckets_empty_and_refill() {
    let arm = Arm::new();
    arm.sim.configure(|settings| settings.throttle = true);
    let nsg = network_id("networkSecurityGroups/nsg");
    for left in (0..250).rev() {
        assert_eq!(
            arm.get(&nsg).await.accepted().header("x-ms-ratelimit-remaining-subscription-reads"),
            left.to_string()
        );
    }
    let throttled = arm.get(&nsg).await;
    throttled.refused(429, "SubscriptionRequestsThrottled");
    assert_eq!(throttled.header("retry-after"), "1");
    arm.create_ip("writes-have-their-own").await;

    advance(Duration::from_secs(10)).await;
    let vm = compute_id("virtualMachines/as1-0");
    for _ in 0..36 {
        arm.get(&vm).await.accepted();
    }
    let throttled = arm.get(&vm).await;
    assert!(throttled.refused(429, "OperationNotAllowed").contains("TooManyRequests"));
    assert!(
        throttled
            .header("x-ms-ratelimit-remaining-resource")
            .starts_with("Microsoft.Compute/LowCostGetResource;0,")
    );
    arm.get(&compute_id("virtualMachines/as1-1")).await.accepted();
    advance(Duration::from_secs(throttled.header("retry-after").parse().unwrap())).await;
    arm.get(&vm).await.accepted();
}
