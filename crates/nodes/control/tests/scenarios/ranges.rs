use std::collections::BTreeSet;

use serde_json::{Value, json};
use sim::cluster::{Cluster, compute_id};
use sim::{Effect, Fault};
use testkit::nodes::pod_ranges;

use super::Rig;

fn bare(name: &str) -> Value {
    json!({"metadata": {"name": name}, "spec": {"providerID": "other://"}})
}

fn ranges(rig: &Rig) -> Vec<String> {
    rig.nodes.values().map(|node| pod_ranges(node).join(" ")).collect()
}

#[tokio::test(start_paused = true)]
async fn ranges_skip_what_is_taken_and_a_freed_one_is_reused_last() {
    let mut rig = Rig::with(&Cluster::new(), json!({}), &["fd00::/56", "10.0.0.0/22"], |it| {
        it.ranges.as_mut().unwrap().withheld = vec!["10.0.1.128/25".parse().unwrap()];
    })
    .await;
    rig.add(["a", "b"].map(bare));
    rig.run(1).await;
    assert_eq!(ranges(&rig), ["fd00::/64 10.0.0.0/24", "fd00:0:0:1::/64 10.0.2.0/24"]);

    rig.nodes.remove("a");
    rig.add(["c", "d", "e"].map(bare));
    rig.run(1).await;
    assert_eq!(
        ranges(&rig)[1..],
        ["fd00:0:0:2::/64 10.0.3.0/24", "fd00:0:0:3::/64 10.0.0.0/24", ""]
    );
    assert_eq!(rig.warning("e"), Some("10.0.0.0/22 has no free /24"));

    rig.nodes.remove("b");
    rig.restart().await;
    rig.run(1).await;
    assert_eq!(pod_ranges(rig.node("e")), ["fd00::/64", "10.0.2.0/24"]);
}

#[tokio::test(start_paused = true)]
async fn a_range_whose_patch_may_yet_land_goes_to_no_other_node() {
    let mut rig =
        Rig::with(&Cluster::new(), json!({}), &["10.0.0.0/23"], |it| it.routes = None).await;
    rig.unreachable.insert("z".into());
    rig.add([bare("z")]);
    rig.run(0).await;
    rig.add(["a", "b"].map(bare));
    rig.run(60).await;
    assert_eq!(ranges(&rig), ["10.0.1.0/24", "", ""]);
    rig.unreachable.clear();
    rig.run(1).await;
    assert_eq!(ranges(&rig), ["10.0.1.0/24", "", "10.0.0.0/24"]);
}

#[tokio::test(start_paused = true)]
async fn no_range_is_handed_out_while_an_earlier_patch_could_land() {
    let mut rig =
        Rig::with(&Cluster::new(), json!({}), &["10.240.0.0/14"], |it| it.routes = None).await;
    let host = |name| {
        nodes_plan::Host::parse(
            &serde_json::from_value(json!({"metadata": {"name": name, "uid": name}})).unwrap(),
        )
    };
    let hosts = ["old", "new"].map(|name| (name.to_owned(), host(name))).into();
    let mut cluster =
        nodes_plan::Cluster { hosts, selected: None, contested: BTreeSet::from(["old".into()]) };
    let edits = rig.reconciler.plan(&cluster, rig.time()).edits;
    assert!(edits.len() == 1 && edits["old"].fences && edits["old"].pod_ranges.is_none());
    cluster.contested.clear();
    let edits = rig.reconciler.plan(&cluster, rig.time()).edits;
    assert_eq!(edits.values().filter(|edit| edit.pod_ranges.is_some()).count(), 2);
}

#[tokio::test(start_paused = true)]
async fn the_cloud_allocator_takes_sizes_from_the_sets_tags() {
    let cluster = Cluster::new()
        .scale_set("a", 1)
        .flexible_scale_set("b", 1)
        .availability_set("c", 1)
        .scale_set("d", 1)
        .scale_set("e", 1)
        .dual_stack();
    let mut rig = Rig::with(&cluster, json!({}), &["10.0.0.0/16", "fd00::/48"], |it| {
        it.ranges.as_mut().unwrap().reads_tags = true
    })
    .await;
    let tag = |rig: &Rig, set: &str, tags: Value| {
        rig.sim.edit(&compute_id(set), |set| set["tags"] = tags)
    };
    tag(
        &rig,
        "virtualMachineScaleSets/a",
        json!({"kubernetesNodeCIDRMaskIPV4": "26", "kubernetesNodeCIDRMaskIPV6": "60"}),
    );
    tag(&rig, "virtualMachineScaleSets/b", json!({"kubernetesnodecidrmaskipv4": "22"}));
    tag(&rig, "availabilitySets/c", json!({"kubernetesNodeCIDRMaskIPV4": "25"}));
    tag(&rig, "virtualMachineScaleSets/e", json!({"kubernetesNodeCIDRMaskIPV4": "8"}));
    rig.add(cluster.joining_nodes());
    rig.run(5).await;
    let masks = |rig: &Rig| -> Vec<String> {
        rig.nodes
            .values()
            .map(|it| pod_ranges(it).iter().map(|range| &range[range.len() - 3..]).collect())
            .collect()
    };
    assert_eq!(masks(&rig), ["/26/60", "/22/64", "/25/64", "/24/64", ""]);
    assert!(rig.warning("e000000").unwrap().contains("kubernetesNodeCIDRMaskIPV4"));

    tag(&rig, "virtualMachineScaleSets/e", json!({"kubernetesNodeCIDRMaskIPV4": "23"}));
    rig.run(65).await;
    assert_eq!(masks(&rig)[4], "/23/64");
    let all: Vec<ipnet::IpNet> =
        rig.nodes.values().flat_map(pod_ranges).map(|it| it.parse().unwrap()).collect();
    assert!(all.iter().all(|range| all.iter().filter(|other| other.contains(range)).count() == 1));
}

#[tokio::test(start_paused = true)]
async fn a_planned_range_that_another_node_brings_along_is_not_handed_out() {
    let mut rig =
        Rig::with(&Cluster::new(), json!({}), &["10.0.0.0/22"], |it| it.routes = None).await;
    rig.unreachable.insert("a".into());
    rig.add([bare("a")]);
    rig.run(0).await;
    rig.add([bare("restored")]);
    rig.node("restored")["spec"]["podCIDRs"] = json!(["10.0.0.128/25"]);
    rig.run(10).await;
    rig.unreachable.clear();
    rig.run(1).await;
    assert_eq!(ranges(&rig), ["10.0.1.0/24", "10.0.0.128/25"]);
}

fn forbid_route_table(rig: &Rig) {
    rig.sim.inject(Fault::new(Effect::reply(403, "AuthorizationFailed")).path("routeTables"));
}

#[tokio::test(start_paused = true)]
async fn no_range_is_handed_out_until_the_route_table_has_been_read() {
    let cluster = Cluster::new().scale_set("pool", 2);
    let mut rig = Rig::with(&cluster, json!({}), &["10.0.0.0/22"], |_| {}).await;
    forbid_route_table(&rig);
    rig.add(cluster.nodes());
    rig.node("pool000001")["metadata"]["labels"]["kubernetes.azure.com/managed"] = json!("false");
    rig.run(30).await;
    assert_eq!(ranges(&rig), ["", ""]);
    for name in ["pool000000", "pool000001"] {
        let warning = rig.warning(name).unwrap();
        assert!(
            warning.contains("no pod range") && warning.contains("AuthorizationFailed"),
            "{warning}"
        );
    }

    rig.sim.clear_faults();
    rig.run(70).await;
    assert_eq!(ranges(&rig), ["10.0.0.0/24", "10.0.1.0/24"]);
}

#[tokio::test(start_paused = true)]
async fn nodes_that_are_to_get_no_range_hear_nothing_of_the_route_table() {
    let cluster = Cluster::new().scale_set("pool", 1);
    let mut rig = Rig::with(&cluster, json!({}), &["10.0.0.0/22"], |it| it.ranges = None).await;
    forbid_route_table(&rig);
    rig.add(cluster.nodes());
    rig.add([bare("other")]);
    rig.run(30).await;
    assert!(rig.warnings.is_empty(), "{:?}", rig.warnings);
}

#[tokio::test(start_paused = true)]
async fn a_range_whose_route_is_still_being_written_goes_to_no_other_node() {
    let cluster = Cluster::new().scale_set("pool", 2);
    let mut rig = Rig::with(&cluster, json!({}), &["10.0.0.0/24"], |_| {}).await;
    rig.run(1).await;
    let slow = Fault::new(Effect::SlowReply(crate::SECOND * 20));
    rig.sim.inject(slow.method(http::Method::PUT).path("routeTables"));
    rig.add(cluster.nodes().into_iter().take(1));
    rig.run(5).await;
    assert_eq!(ranges(&rig), ["10.0.0.0/24"]);

    rig.nodes.clear();
    rig.add(cluster.nodes().into_iter().skip(1));
    rig.run(5).await;
    assert_eq!(ranges(&rig), [""]);

    rig.sim.clear_faults();
    rig.run(120).await;
    assert_eq!(rig.routes(), ["pool000001____1000024 10.0.0.0/24 10.224.10.5"]);
}
