use k8s_openapi::api::core::v1 as core;
use serde_json::{Value, json};

use crate::annotation::PREFIX;
use crate::{Review, review};

const INTERNAL: (&str, &str) = ("azure-load-balancer-internal", "true");
const RANGES: &str = "azure-allowed-ip-ranges";
const BAD: (&str, &str) = ("azure-load-balancer-tcp-idle-timeout", "1");
const WORSE: (&str, &str) = ("azure-load-balancer-ipv4", "nowhere");

type Annotations<'a> = &'a [(&'a str, &'a str)];

fn service(annotations: Annotations<'_>, edit: impl FnOnce(&mut Value)) -> core::Service {
    let annotations: Value =
        annotations.iter().map(|(k, v)| (format!("{PREFIX}{k}"), *v)).collect();
    let mut service = json!({
        "metadata": {"name": "web", "annotations": annotations},
        "spec": {"type": "LoadBalancer", "ports": [{"port": 80, "nodePort": 30080}]},
        "status": {"loadBalancer": {"ingress": [{"ip": "198.18.0.4"}]}},
    });
    edit(&mut service);
    serde_json::from_value(service).unwrap()
}

fn edit(old: Annotations<'_>, new: Annotations<'_>, edit: impl FnOnce(&mut Value)) -> Review {
    review(Some(&service(old, |_| {})), &service(new, edit), &testkit::config(json!({})))
}

#[test]
fn only_a_problem_that_the_edit_brings_is_refused() {
    let refusals = |old, new| edit(old, new, |_| {}).refusals.len();
    assert_eq!(refusals(&[], &[BAD]), 1);
    assert_eq!(refusals(&[BAD], &[BAD]), 0);
    assert_eq!(refusals(&[BAD], &[BAD, WORSE]), 1);
    assert_eq!(refusals(&[BAD, WORSE], &[WORSE]), 0);
    let deleted =
        |it: &mut Value| it["metadata"]["deletionTimestamp"] = json!("2030-01-01T00:00:00Z");
    assert_eq!(edit(&[], &[BAD], deleted), Review::default());

    let config = testkit::config(json!({}));
    let (bad, unserved) =
        (service(&[BAD], |_| {}), service(&[BAD], |it| it["spec"]["type"] = json!("NodePort")));
    assert_eq!(review(Some(&unserved), &bad, &config).refusals.len(), 1);
    assert_eq!(review(Some(&bad), &unserved, &config).refusals.len(), 0);
    let foreign =
        service(&[BAD], |it| it["spec"]["loadBalancerClass"] = json!("example.com/other"));
    assert_eq!(review(None, &foreign, &config), Review::default());
}

#[test]
fn an_edit_that_admits_more_or_costs_an_address_is_warned_of_and_no_other() {
    let (narrow, wide) = ((RANGES, "203.0.113.0/25"), (RANGES, "203.0.113.0/24"));
    let deny = ("azure-deny-all-except-load-balancer-source-ranges", "true");
    let link = ("azure-pls-create", "true");
    let pin = |address| ("azure-load-balancer-ipv4", address);
    let (internet, lost) = ("becomes reachable from the Internet", "loses its address 198.18.0.4");
    let cases: [(Annotations<'_>, Annotations<'_>, &[&str]); 16] = [
        (&[], &[], &[]),
        (&[INTERNAL], &[INTERNAL, link], &["becomes reachable through a private link service"]),
        (
            &[INTERNAL, link],
            &[INTERNAL, link, ("azure-pls-visibility", "*")],
            &["becomes reachable from more subscriptions"],
        ),
        (&[INTERNAL, link, ("azure-pls-visibility", "*")], &[INTERNAL, link], &[]),
        (&[], &[narrow], &[]),
        (&[wide], &[narrow], &[]),
        (&[narrow], &[wide], &["becomes reachable from 203.0.113.0/24"]),
        (&[narrow], &[], &[internet]),
        (&[narrow, deny], &[narrow], &["no longer denies other sources in the virtual network"]),
        (&[INTERNAL, narrow], &[INTERNAL], &["becomes reachable from the whole virtual network"]),
        (&[INTERNAL], &[], &[internet, lost]),
        (&[], &[INTERNAL], &[lost]),
        (&[("azure-disable-load-balancer-nsg-rule", "true")], &[], &[internet]),
        (&[], &[pin("198.18.0.4")], &[]),
        (&[], &[pin("198.18.0.5")], &[lost]),
        (&[], &[("azure-pip-name", "mine")], &["may lose its address 198.18.0.4"]),
    ];
    for (old, new, expected) in cases {
        let expected: Vec<_> = expected.iter().map(|it| format!("the Service {it}")).collect();
        assert_eq!(edit(old, new, |_| {}).warnings, expected, "{old:?} to {new:?}");
    }
    let other_port = edit(&[], &[], |it| it["spec"]["ports"][0]["port"] = json!(22));
    assert_eq!(other_port.warnings, [format!("port 22/TCP {internet}")]);
    let retyped = edit(&[], &[], |it| it["spec"]["type"] = json!("ClusterIP"));
    assert_eq!(retyped.warnings, [format!("the Service {lost}")]);
}
