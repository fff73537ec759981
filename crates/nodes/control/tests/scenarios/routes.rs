use std::sync::{Arc, Mutex};

use http::Method;
use serde_json::{Value, json};
use sim::cluster::{Cluster, compute_id, network_id};
use sim::{CallKind, Effect, Fault};
use testkit::nodes::{addresses, is_routed, network};

use super::{Rig, table_id};
use crate::items;

const UNROUTED: Option<&str> = Some("True NoRouteCreated");

fn route(name: &str, range: &str, hop: &str) -> Value {
    json!({"name": name, "properties": {"addressPrefix": range, "nextHopType": "VirtualAppliance", "nextHopIpAddress": hop}})
}

fn add_routes(rig: &Rig, routes: impl IntoIterator<Item = Value>) {
    rig.sim
        .edit(&table_id(), |it| it["properties"]["routes"].as_array_mut().unwrap().extend(routes));
}

fn with_range(mut node: Value, range: &str) -> Value {
    node["spec"]["podCIDRs"] = json!([range]);
    node
}

fn routed(rig: &Rig) -> usize {
    rig.nodes.values().filter(|node| is_routed(node)).count()
}

#[tokio::test(start_paused = true)]
async fn three_hundred_nodes_of_all_kinds_take_a_few_calls_and_then_none_but_reads() {
    let cluster =
        Cluster::new().scale_set("a", 100).scale_set("b", 100).flexible_scale_set("c", 100);
    let mut rig = Rig::new(&cluster).await;
    rig.add(cluster.joining_nodes());
    rig.run(4).await;
    assert_eq!((routed(&rig), rig.routes().len()), (300, 300));
    assert!(
        rig.count(CallKind::Write) <= 2 && rig.count(CallKind::Read) <= 20,
        "{:?}",
        rig.sim.calls()
    );
    assert!(rig.warnings.is_empty(), "{:?}", rig.warnings);

    let before = rig.nodes.clone();
    rig.sim.clear_calls();
    rig.restart().await;
    rig.run(20).await;
    assert_eq!(rig.count(CallKind::Write), 0);
    assert!(rig.nodes == before);
}

#[tokio::test(start_paused = true)]
async fn a_node_takes_only_its_own_route_along() {
    let mut rig = Rig::settled(&Cluster::new().availability_set("node", 11)).await;
    let mut foreign = route("firewall", "0.0.0.0/0", "10.224.0.9");
    foreign["properties"]["novel"] = json!(1);
    let sink = json!({"name": "sink", "properties": {"addressPrefix": "10.243.0.0/16", "nextHopType": "None"}});
    let others = [
        ("all-pods", "10.240.0.0/14"),
        ("tag", "AzureCloud"),
        ("other____10990024", "10.99.0.0/24"),
    ];
    add_routes(&rig, others.map(|(name, range)| route(name, range, "10.224.0.9")));
    add_routes(&rig, [foreign, sink]);
    let mut expected = rig.routes();
    expected.retain(|route| !route.starts_with("node-1____"));
    assert_eq!(expected.len(), 15);

    rig.nodes.remove("node-1");
    rig.run(5).await;
    assert_eq!(rig.routes(), expected);
    assert_eq!(
        rig.sim.get(&format!("{}/routes/firewall", table_id())).unwrap()["properties"]["novel"],
        1
    );
}

#[tokio::test(start_paused = true)]
async fn legacy_and_misnamed_routes_are_adopted_with_no_gap() {
    let cluster = Cluster::new().availability_set("node", 2);
    let mut rig = Rig::new(&cluster).await;
    add_routes(
        &rig,
        [
            route("node-0", "10.240.0.0/24", "10.224.10.4"),
            route("by-hand", "10.240.1.0/24", "10.224.10.5"),
            route("long-gone", "10.240.2.0/24", "10.224.10.6"),
        ],
    );
    let states = Arc::new(Mutex::new(Vec::new()));
    let seen = states.clone();
    rig.sim.on_write(move |id, azure| seen.lock().unwrap().push(azure.get(id).unwrap()));
    rig.sim.inject(Fault::new(Effect::SlowReply(crate::SECOND * 3)).path("networkInterfaces"));
    rig.add(
        cluster
            .nodes()
            .into_iter()
            .zip(["10.240.0.0/24", "10.240.1.0/24"])
            .map(|(node, range)| with_range(node, range)),
    );
    rig.run(13).await;

    assert_eq!(
        rig.routes(),
        ["node-0 10.240.0.0/24 10.224.10.4", "node-1____102401024 10.240.1.0/24 10.224.10.5"]
    );
    let states = states.lock().unwrap();
    assert!(
        !states.is_empty()
            && states.iter().all(|it| items(&it["properties"]["routes"]).count() == 2)
    );
    assert_eq!(routed(&rig), 2);
}

#[tokio::test(start_paused = true)]
async fn the_next_hop_follows_the_nic_and_not_the_nodes_word() {
    let cluster = Cluster::new().availability_set("node", 1);
    let mut rig =
        Rig::with(&cluster, json!({}), &["10.240.0.0/14"], |it| it.initialise = None).await;
    rig.add(cluster.nodes());
    rig.run(5).await;
    let report = |rig: &mut Rig, address: &str| {
        rig.node("node-0")["status"]["addresses"][0]["address"] = json!(address)
    };
    let move_to = |rig: &Rig, address: &str| {
        rig.sim.edit(&network_id("networkInterfaces/node-0-nic"), |nic| {
            nic["properties"]["ipConfigurations"][0]["properties"]["privateIPAddress"] =
                json!(address)
        })
    };
    let hop = |rig: &Rig| rig.routes().concat().rsplit(' ').next().unwrap().to_owned();

    report(&mut rig, "10.224.66.6");
    rig.run(5).await;
    assert_eq!(hop(&rig), "10.224.10.4");

    move_to(&rig, "10.224.7.7");
    report(&mut rig, "10.224.7.7");
    rig.run(3).await;
    assert_eq!(hop(&rig), "10.224.7.7");

    move_to(&rig, "10.224.8.8");
    rig.run(310).await;
    assert_eq!(hop(&rig), "10.224.8.8");

    rig.sim.edit(&table_id(), |it| {
        it["properties"]["routes"][0]["properties"]["nextHopIpAddress"] = json!("10.224.1.1")
    });
    rig.run(13).await;
    assert_eq!(hop(&rig), "10.224.8.8");
}

#[tokio::test(start_paused = true)]
async fn the_network_is_available_only_once_azure_has_confirmed_the_route() {
    let failures = [
        Effect::reply(403, "AuthorizationFailed"),
        Effect::reply(400, "RequestDisallowedByPolicy"),
        Effect::reply(503, "ServiceUnavailable"),
        Effect::fail_operation("InternalServerError"),
        Effect::fail_operation("Odd"),
    ];
    for failure in failures {
        let cluster = Cluster::new().scale_set("pool", 2);
        let mut rig = Rig::new(&cluster).await;
        rig.add(cluster.nodes().into_iter().take(1));
        rig.run(5).await;
        rig.sim.inject(Fault::new(failure.clone()).method(Method::PUT).body("pool000001"));
        rig.add(cluster.nodes().into_iter().skip(1));
        for _ in 0..120 {
            rig.run(1).await;
            assert!(
                is_routed(rig.node("pool000000")) && !is_routed(rig.node("pool000001")),
                "{failure:?}"
            );
        }
        assert_eq!(network(rig.node("pool000001")).as_deref(), UNROUTED, "{failure:?}");
        assert!(rig.warning("pool000001").is_some() && rig.warning("pool000000").is_none());
        assert!(rig.count(CallKind::Write) < 40, "{failure:?}: {}", rig.count(CallKind::Write));

        rig.sim.clear_faults();
        rig.run(310).await;
        assert_eq!(routed(&rig), 2, "{failure:?}");
        assert_eq!(
            rig.sim.get(&table_id()).unwrap()["properties"]["provisioningState"],
            "Succeeded"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn one_route_that_azure_will_not_take_spares_the_rest() {
    let policy = Effect::reply(403, "RequestDisallowedByPolicy");
    for failure in [Effect::reply(400, "Odd"), Effect::fail_operation("Odd"), policy] {
        let cluster = Cluster::new().availability_set("node", 21);
        let mut rig = Rig::new(&cluster).await;
        rig.sim.inject(Fault::new(failure).method(Method::PUT).body("node-7____"));
        rig.add(cluster.nodes().into_iter().take(20));
        rig.run(30).await;
        assert_eq!((routed(&rig), rig.warnings.len()), (19, 1), "{:?}", rig.warnings);
        assert_eq!(network(rig.node("node-7")).as_deref(), UNROUTED);

        rig.run(600).await;
        rig.add(cluster.nodes().into_iter().skip(20));
        rig.run(5).await;
        assert_eq!((routed(&rig), rig.warnings.len()), (20, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn at_the_tables_limit_what_fits_is_served_and_the_rest_are_warned() {
    let cluster = Cluster::new().scale_set("pool", 40).dual_stack();
    let mut rig = Rig::with(&cluster, json!({}), &["10.240.0.0/14", "fd00:240::/56"], |_| {}).await;
    rig.sim.configure(|settings| settings.limits.routes = 51);
    rig.add(cluster.nodes());
    rig.run(10).await;
    assert_eq!((routed(&rig), rig.routes().len()), (25, 50));
    for (name, node) in rig.nodes.iter().filter(|(_, node)| !is_routed(node)) {
        assert_eq!(network(node).as_deref(), UNROUTED);
        assert!(rig.warning(name).unwrap().contains("RouteCountLimitReached"));
    }
    rig.run(3600).await;
    assert!(rig.count(CallKind::Write) < 50, "{}", rig.count(CallKind::Write));

    rig.nodes.retain(|name, _| !["pool000000", "pool000001"].contains(&name.as_str()));
    rig.run(10).await;
    assert_eq!(routed(&rig), 25);
}

#[tokio::test(start_paused = true)]
async fn nodes_that_cannot_be_routed_are_told_why_and_others_are_left_alone() {
    let cluster = Cluster::new().availability_set("node", 5);
    let mut rig =
        Rig::with(&cluster, json!({}), &["10.240.0.0/14", "fd00::/56"], |it| it.ranges = None)
            .await;
    let sink = json!({"name": "sink", "properties": {"addressPrefix": "10.240.3.0/24", "nextHopType": "None"}});
    add_routes(&rig, [sink, route("to-the-office", "10.240.9.0/24", "10.224.0.9")]);
    let ranges = ["10.240.0.0/24", "10.240.0.0/24", "fd00::/64", "10.240.3.0/24", "10.240.4.0/24"];
    let mut nodes: Vec<_> = cluster
        .nodes()
        .into_iter()
        .zip(ranges)
        .map(|(node, range)| with_range(node, range))
        .collect();
    nodes[4]["metadata"]["name"] = json!("x".repeat(100));
    rig.add(nodes);
    rig.add([
        with_range(json!({"metadata": {"name": "office", "labels": {"kubernetes.azure.com/managed": "false"}}}), "10.240.9.0/24"),
        with_range(json!({"metadata": {"name": "elsewhere"}, "spec": {"providerID": "aws:///i-1"}}), "10.240.8.0/24"),
    ]);
    rig.run(10).await;

    assert_eq!(
        rig.warnings.iter().collect::<Vec<_>>(),
        [
            "node-1: 10.240.0.0/24 is also the range of Node node-0",
            "node-2: the machine's primary NIC has no IPv6 address",
            "node-3: 10.240.3.0/24 has the route sink, which is not ours",
        ]
    );
    assert_eq!((routed(&rig), rig.routes().len()), (2, 4));
    assert_eq!((network(rig.node("office")), network(rig.node("elsewhere"))), (None, None));
}

#[tokio::test(start_paused = true)]
async fn routes_outlast_failed_reads_and_a_missing_table_is_made_and_tagged() {
    let cluster = Cluster::new().scale_set("pool", 2);
    let mut rig = Rig::with(&cluster, json!({"tags": "team=a"}), &["10.240.0.0/14"], |_| {}).await;
    rig.sim.remove(&table_id());
    rig.run(5).await;
    assert!(rig.sim.get(&table_id()).is_none());
    rig.add(cluster.nodes());
    rig.run(5).await;
    assert_eq!(
        (routed(&rig), &rig.sim.get(&table_id()).unwrap()["tags"]),
        (2, &json!({"team": "a"}))
    );

    rig.sim.clear_calls();
    rig.sim.inject(Fault::new(Effect::reply(403, "AuthorizationFailed")).path("networkInterfaces"));
    rig.restart().await;
    rig.run(600).await;
    assert_eq!((routed(&rig), rig.count(CallKind::Write)), (2, 0));
}

#[tokio::test(start_paused = true)]
async fn a_vm_with_a_new_nic_is_not_taken_for_the_one_that_it_left_behind() {
    for initialise in [None, Some(Default::default())] {
        let cluster = Cluster::new().availability_set("node", 1);
        let mut rig =
            Rig::with(&cluster, json!({}), &["10.240.0.0/14"], |it| it.initialise = initialise)
                .await;
        rig.add(cluster.nodes());
        rig.run(10).await;

        let id = network_id("networkInterfaces/new");
        let configuration = json!({"name": "c", "properties": {"privateIPAddress": "10.224.7.7"}});
        rig.sim
            .seed([json!({"id": id, "properties": {"ipConfigurations": [configuration]}})])
            .unwrap();
        rig.sim.edit(&compute_id("virtualMachines/node-0"), |vm| {
            vm["properties"]["networkProfile"]["networkInterfaces"] = json!([{"id": id}])
        });
        rig.node("node-0")["status"]["addresses"] =
            json!([{"type": "InternalIP", "address": "10.224.7.7"}]);
        rig.run(5).await;
        assert_eq!(rig.routes(), ["node-0____102400024 10.240.0.0/24 10.224.7.7"]);
        assert!(addresses(rig.node("node-0")).contains(&"InternalIP 10.224.7.7".into()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_read_does_not_mark_another_providers_node() {
    let mut rig = Rig::new(&Cluster::new()).await;
    rig.sim.inject(Fault::new(Effect::reply(403, "AuthorizationFailed")).path("virtualMachine"));
    rig.add([json!({"metadata": {"name": "elsewhere"}, "spec": {"providerID": "aws:///i-1"}})]);
    rig.run(60).await;
    assert_eq!(network(rig.node("elsewhere")), None);
    assert_eq!(rig.warning("elsewhere"), None);
}

#[tokio::test(start_paused = true)]
async fn a_bad_route_is_set_aside_though_a_cni_calls_the_network_available() {
    let cluster = Cluster::new().availability_set("node", 4);
    let mut rig = Rig::new(&cluster).await;
    rig.sim
        .inject(Fault::new(Effect::fail_operation("Odd")).method(Method::PUT).body("node-2____"));
    rig.add(cluster.nodes());
    let up = json!({"type": "NetworkUnavailable", "status": "False", "reason": "CalicoIsUp"});
    rig.nodes.values_mut().for_each(|node| super::set_condition(node, up.clone()));
    rig.run(30).await;
    assert!(rig.warning("node-2").is_some() && rig.warnings.len() == 1, "{:?}", rig.warnings);
    let mut states = Vec::new();
    for _ in 0..10 {
        rig.run(1).await;
        let state = rig.sim.get(&table_id()).unwrap()["properties"]["provisioningState"].clone();
        states.push((state, rig.routes().len()));
    }
    assert!(states.contains(&(json!("Succeeded"), 3)), "{states:?}");
}

#[tokio::test(start_paused = true)]
async fn a_range_outside_the_clusters_loses_its_route_with_its_node() {
    let cluster = Cluster::new().availability_set("node", 2);
    let mut rig = Rig::new(&cluster).await;
    let outside = |rig: &Rig| rig.routes().iter().filter(|it| it.contains("10.99.0.0/24")).count();
    // The other Node stays, or the brake would hold the route.
    rig.add([with_range(cluster.nodes().remove(0), "10.99.0.0/24"), cluster.nodes().remove(1)]);
    rig.run(5).await;
    assert_eq!((outside(&rig), rig.routes().len()), (1, 2));
    rig.nodes.remove("node-0");
    rig.run(5).await;
    assert_eq!((outside(&rig), rig.routes().len()), (0, 1));
}
