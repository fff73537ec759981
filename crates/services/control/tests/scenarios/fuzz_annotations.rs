//! Damaged annotations, through the parser alone and through the planner to the simulator.

use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};
use services_plan::Service;
use services_plan::annotation::{self, Declared};
use testkit::fuzz::{Tally, check, damaged};

use crate::rig::*;

const PREFIX_ID: &str =
    "/subscriptions/s/resourceGroups/rg/providers/Microsoft.Network/publicIPPrefixes/block";
const NO_SECURITY_RULES: &str = "azure-disable-load-balancer-nsg-rule";

/// Valid values, told from the description, so that a new annotation of a known type is covered too.
fn samples(declared: &Declared) -> &'static [&'static str] {
    let by_description: [(&str, &[&str]); 13] = [
        ("`true`", &["true", "false"]),
        ("CIDR", &["203.0.113.0/24", "192.0.2.0/25, 2001:db8::/32"]),
        ("service tag", &["AzureFrontDoor.Backend", "VirtualNetwork,AzureCloud"]),
        ("IPv4", &["10.224.0.50", "198.18.0.4"]),
        ("IPv6", &["fd00:224::50"]),
        ("IP address", &["198.19.5.5,2001:db8::5"]),
        ("number", &["5", "8"]),
        ("resource ID", &[PREFIX_ID]),
        ("key=value", &["team=web,cost=1"]),
        ("`http`", &["http", "https"]),
        ("name", &["nodes", "ilb", "rg", "__auto__"]),
        ("DNS label", &["shop", "80"]),
        ("text", &["/healthz", "80", "shop"]),
    ];
    let description = (declared.describe)();
    let found = by_description.into_iter().find(|(word, _)| description.contains(word));
    found.unwrap_or_else(|| panic!("add samples of {description}")).1
}

fn damaged_annotation() -> impl Strategy<Value = (String, String)> {
    let declared: Vec<_> =
        annotation::all().map(|it| (it.name.replace("{N}", "80"), samples(it))).collect();
    select(declared).prop_flat_map(|(key, samples)| {
        (prop_oneof![1 => damaged(&[&key]), 9 => Just(key)], damaged(samples))
    })
}

fn damaged_service() -> impl Strategy<Value = Value> {
    let annotations = prop::collection::vec(damaged_annotation(), 1..=4);
    // These decide which of the others are read.
    let switches = prop::array::uniform3(prop::bool::weighted(0.25));
    let spec = prop_oneof![
        1 => damaged(&["198.18.0.4"]).prop_map(|it| json!({"loadBalancerIP": it})),
        1 => damaged(&["192.0.2.0/24"]).prop_map(|it| json!({"loadBalancerSourceRanges": [it]})),
        1 => Just(json!({"externalTrafficPolicy": "Local"})),
        5 => Just(json!({})),
    ];
    let protocol = prop::option::weighted(0.125, damaged(&["http"]));
    (annotations, switches, spec, protocol).prop_map(|(annotations, switches, spec, protocol)| {
        let mut pairs: Vec<_> = annotations.iter().map(|(key, value)| (&**key, &**value)).collect();
        let switches = [INTERNAL, "azure-pls-create", NO_FLOAT.0].into_iter().zip(switches);
        pairs.extend(switches.filter(|(_, is_on)| *is_on).map(|(key, _)| (key, "true")));
        let mut service = service("web", &[80, 443], &pairs);
        service["spec"].as_object_mut().unwrap().extend(spec.as_object().unwrap().clone());
        service["spec"]["ports"][0]["appProtocol"] = protocol.into();
        service
    })
}

fn names_its_ranges(service: &Value) -> bool {
    let has = |name: &str| {
        !service["metadata"]["annotations"][format!("{}{name}", annotation::PREFIX)].is_null()
    };
    let in_spec = !service["spec"]["loadBalancerSourceRanges"].is_null();
    (has(RANGES) || has("load-balancer-source-ranges") || in_spec)
        && !has("azure-allowed-service-tags")
        && !has(NO_SECURITY_RULES)
}

#[test]
fn every_service_is_read_and_can_leave() {
    let configs = [json!({}), json!({"loadBalancerSku": "basic"})].map(|it| settings(it).config);
    check(3000, (select(configs.to_vec()), damaged_service()), |(config, service)| {
        let parse = |service: &Value| {
            Service::parse(&serde_json::from_value(service.clone()).unwrap(), &config).unwrap()
        };
        let service = with(service, "metadata", "uid", "0a1b".into());
        assert!(!parse(&service).is_leaving);
        let deleted = with(service, "metadata", "deletionTimestamp", "2030-01-01T00:00:00Z".into());
        assert!(parse(&deleted).is_leaving);
    });
}

#[test]
fn any_edit_settles_opens_nothing_unasked_spares_a_neighbour_and_can_be_deleted() {
    let tally = Tally::default();
    check(60, [damaged_service(), damaged_service()], |edits| {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap()
            .block_on(try_edits(edits, &tally));
    });
}

async fn try_edits(edits: [Value; 2], tally: &Tally) {
    let mut rig = Rig::new().await;
    rig.apply(service("neighbour", &[8080], &[]));
    rig.settle().await;
    let theirs = rig.openings();
    for edit in edits {
        rig.apply(edit.clone());
        rig.settle_within(900 * SECOND).await;
        tally.count(rig.is_ready("web").then_some(()));
        let (kept, ours): (Vec<_>, Vec<_>) =
            rig.openings().into_iter().partition(|it| theirs.contains(it));
        assert!(rig.is_ready("neighbour") && kept == theirs, "{:#?}", rig.summary());
        // A refused Service keeps its old opening if its ranges cover the Internet.
        let is_open = ours.iter().any(|it| it.starts_with("Allow Internet"));
        let admits_all = edit.to_string().contains("/0");
        assert!(!is_open || !names_its_ranges(&edit) || admits_all, "{:#?}", rig.summary());
    }
    rig.assert_leaks_nothing().await;
}
