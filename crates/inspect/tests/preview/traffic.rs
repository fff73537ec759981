//! How a reader is told what changes for traffic.

use lazuli_inspect::preview::{Flow, Preview, Verdict};
use serde_json::{Value, json};
use sim::cluster::network_id;

use crate::rig::{Rig, text};
use crate::scenes::{INTERNAL, assert_shows, service, serving};

const RANGES: &str = "azure-allowed-ip-ranges";

fn with_spec_ranges(mut service: Value, range: &str) -> Value {
    service["spec"]["loadBalancerSourceRanges"] = json!([range]);
    service
}

async fn preview_of(rig: &Rig, mut service: Value) -> Preview {
    (service["apiVersion"], service["kind"]) = (json!("v1"), json!("Service"));
    rig.try_preview(&service.to_string()).await.unwrap()
}

fn sources(flows: &[Flow]) -> Vec<String> {
    flows.iter().map(|it| format!("{} but {}", it.sources.join(" "), it.except.join(" "))).collect()
}

#[tokio::test(start_paused = true)]
async fn removing_the_source_ranges_exposes_and_destroys_nothing() {
    let open = service("web", &[443], &[]);
    for restricted in [
        service("web", &[443], &[(RANGES, "203.0.113.0/24")]),
        with_spec_ranges(open.clone(), "203.0.113.0/24"),
    ] {
        let preview = preview_of(&serving(&[restricted]).await, open.clone()).await;
        let expected = json!([{
            "service": "default/web", "address": "198.18.0.4", "public": true, "protocol": "TCP", "port": 443,
            "sources": ["Internet"], "except": ["203.0.113.0/24"],
        }]);
        assert_eq!(json!(preview)["exposes"], expected);
        assert!(preview.closes.is_empty() && preview.destructive.is_empty(), "{}", text(&preview));
        assert_shows(
            &preview,
            &[
                "Becomes reachable:\n  Service default/web at 198.18.0.4, TCP port 443, from the Internet outside 203.0.113.0/24\n",
                "Traffic: 1 port opened (1 to the Internet), 0 closed, 0 addresses lost.\n",
            ],
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_internal_service_is_exposed_when_kube_proxy_stops_filtering() {
    let open = service("db", &[80], &[INTERNAL]);
    let rig = serving(&[with_spec_ranges(open.clone(), "10.224.5.0/24")]).await;
    let preview = preview_of(&rig, open).await;
    assert_eq!(sources(&preview.exposes), ["VirtualNetwork but 10.224.5.0/24"]);
    assert!(preview.closes.is_empty() && preview.destructive.is_empty(), "{}", text(&preview));
}

#[tokio::test(start_paused = true)]
async fn only_the_difference_between_two_lists_of_sources_is_named() {
    let tagged = |ranges, tag| {
        service("web", &[80], &[(RANGES, ranges), ("azure-allowed-service-tags", tag)])
    };
    let rig = serving(&[tagged("203.0.113.0/25,198.51.100.0/24", "ApiManagement")]).await;
    let preview = preview_of(&rig, tagged("203.0.113.0/24", "AzureFrontDoor.Backend")).await;
    assert_eq!(sources(&preview.exposes), ["AzureFrontDoor.Backend 203.0.113.128/25 but "]);
    assert_eq!(sources(&preview.closes), ["ApiManagement 198.51.100.0/24 but "]);
}

#[tokio::test(start_paused = true)]
async fn a_deletion_closes_every_port_and_releases_only_an_address_that_is_ours() {
    let mut rig = Rig::new(json!({}));
    let properties = json!({"ipAddress": "198.19.0.9", "publicIPAllocationMethod": "Static", "publicIPAddressVersion": "IPv4"});
    let id = network_id("publicIPAddresses/own");
    rig.sim.seed([json!({"id": id, "location": "eastus", "sku": {"name": "Standard"}, "properties": properties})]).unwrap();
    rig.set_services(&[
        service("web", &[80, 443], &[]),
        service("pinned", &[80], &[("azure-pip-name", "own")]),
    ]);
    rig.run_services().await;
    let preview = rig.try_preview_with("", &["web", "pinned"]).await.unwrap();
    assert_eq!((preview.verdict, preview.exposes.len()), (Verdict::Changes, 0));
    assert_eq!(sources(&preview.closes), ["Internet but "; 3]);
    assert_shows(
        &preview,
        &[
            "default/pinned loses 198.19.0.9, which stays reserved",
            "default/web loses 198.18.0.4, which goes back to Azure",
        ],
    );
    let error = rig.try_preview_with("", &["typo"]).await.unwrap_err();
    assert_eq!(error.to_string(), "there is no Service default/typo");
}

#[tokio::test(start_paused = true)]
async fn a_large_plan_opens_with_a_summary_and_a_small_one_does_not() {
    let mut rig = serving(&[service("web", &[80], &[])]).await;
    let small = text(&preview_of(&rig, service("web", &[80, 81], &[])).await);
    assert!(small.starts_with("~ load balancer") && !small.contains("In full"), "{small}");

    rig.set_services(&[service("web", &Vec::from_iter(80..93), &[])]);
    let large = text(&rig.preview().await);
    let (summary, details) = large.split_once("In full:").unwrap();
    assert!(summary.starts_with("Traffic: 12 ports opened (12 to the Internet)"), "{large}");
    assert!(
        summary.contains("In Azure: 2 to update.") && summary.contains("and 7 more"),
        "{large}"
    );
    assert_eq!(details.matches("from the Internet").count(), 12);
}

#[tokio::test(start_paused = true)]
async fn a_private_link_service_exposes_to_whoever_may_use_it() {
    let link = ("azure-pls-create", "true");
    let [plain, linked] = [&[INTERNAL][..], &[INTERNAL, link]].map(|it| service("db", &[80], it));
    let wide = service("db", &[80], &[INTERNAL, link, ("azure-pls-visibility", "*")]);
    let mut rig = serving(&[plain]).await;
    let preview = preview_of(&rig, linked.clone()).await;
    assert_eq!(sources(&preview.exposes), ["PrivateLink but "]);
    rig.set_services(&[linked]);
    rig.run_services().await;
    let preview = preview_of(&rig, wide).await;
    assert_eq!(sources(&preview.exposes), ["PrivateLink.Visible.* but "]);
}

#[tokio::test(start_paused = true)]
async fn what_stays_of_the_live_service_depends_on_who_deploys_it() {
    let applied = json!({"metadata": {"name": "web"}, "spec": {"ports": [{"port": 80}]}});
    let mut live = service("web", &[80], &[(RANGES, "203.0.113.0/24")]);
    live["metadata"]["annotations"]["kubectl.kubernetes.io/last-applied-configuration"] =
        applied.to_string().into();
    let mut manifest = service("web", &[22, 80], &[]);
    manifest["spec"]["type"] = Value::Null;
    let preview = preview_of(&serving(&[live.clone()]).await, manifest).await;
    assert_eq!(
        (sources(&preview.exposes), preview.exposes[0].port),
        (vec!["203.0.113.0/24 but ".into()], 22)
    );

    live["metadata"]["managedFields"] = json!([{"manager": "helm", "operation": "Update"}]);
    let preview = preview_of(&serving(&[live]).await, service("web", &[80], &[])).await;
    assert_eq!(sources(&preview.exposes), ["Internet but 203.0.113.0/24"]);
}
