use lazuli_inspect::explain::Verdict::*;
use lazuli_inspect::explain::{Explanation, Verdict};
use lazuli_inspect::terminal::Page;
use serde_json::{Value, json};
use sim::cluster::{Cluster, network_id};
use sim::{Effect, Fault};

use crate::rig::*;

const OUTSIDE: Option<&str> = Some("203.0.113.7");

fn text(explanation: &Explanation) -> String {
    let mut page = Page::default();
    explanation.render(&mut page);
    page.as_str().to_owned()
}

#[track_caller]
fn check(explanation: Explanation, verdict: Verdict, phrases: &[&str]) -> Vec<&'static str> {
    let text = text(&explanation);
    assert_eq!(explanation.verdict, verdict, "{text}");
    for phrase in phrases {
        assert!(text.contains(phrase), "{phrase:?} is not in\n{text}");
    }
    explanation.notes.iter().map(|note| note.code).collect()
}

async fn serving(annotations: &[(&str, &str)], spec: Value) -> Rig {
    let mut rig = Rig::new();
    rig.add("web", annotations, spec);
    rig.serve().await;
    rig
}

fn local() -> Value {
    json!({"externalTrafficPolicy": "Local", "healthCheckNodePort": 32000})
}

#[tokio::test(start_paused = true)]
async fn a_plain_service_is_open_with_floating_ip_on_or_off() {
    let on = serving(&[], json!({})).await.explain("web", None).await;
    let phrases =
        ["(floating IP)", "pool000000, pool000001", "nsg on subnet nodes: admits the Internet"];
    assert_eq!(check(on, Open, &phrases), [""; 0]);

    let rig = serving(&[NO_FLOAT], json!({})).await;
    check(rig.explain("web", None).await, Open, &["port 30000 of each member's own address"]);
    rig.add_rule(security_rule("not-80", 100, "Deny", "*", "*", "80"));
    check(rig.explain("web", None).await, Open, &[]);
    rig.add_rule(security_rule("one-node", 101, "Deny", "Internet", "10.224.10.5", "30000-32767"));
    check(
        rig.explain("web", None).await,
        Partial,
        &["denies the Internet (on pool000001)", "one-node is not Lazuli's"],
    );
}

#[tokio::test(start_paused = true)]
async fn the_hop_to_a_pod_on_another_node_meets_the_security_group_again() {
    let with_pod = async |address: &str, spec: Value| {
        let mut rig = serving(&[NO_FLOAT], spec).await;
        let endpoints = json!([{"addresses": [address], "nodeName": "pool000001"}]);
        let slice =
            json!({"addressType": "IPv4", "endpoints": endpoints, "ports": [{"port": 8080}]});
        rig.objects
            .slices
            .insert("default/web".into(), vec![serde_json::from_value(slice).unwrap()]);
        let route = json!({"name": "pods", "properties": {
            "addressPrefix": "10.244.1.0/24", "nextHopType": "VirtualAppliance", "nextHopIpAddress": "10.224.10.5",
        }});
        rig.edit("routeTables/routes", "routes", |routes| *routes = json!([route]));
        check(rig.explain("web", OUTSIDE).await, Open, &[]);
        rig.add_rule(security_rule("not-8080", 100, "Deny", "VirtualNetwork", "*", "8080"));
        rig
    };

    let rig = with_pod("10.244.1.2", json!({})).await;
    let phrases = ["denies what other Nodes pass on to 10.244.1.2:8080", "(not-8080): matches"];
    check(rig.explain("web", OUTSIDE).await, Partial, &phrases);
    rig.add_rule(security_rule("not-the-host", 101, "Deny", "Internet", "10.224.10.5", "*"));
    check(rig.explain("web", OUTSIDE).await, Broken, &["at the hop between Nodes"]);

    check(with_pod("10.244.1.2", local()).await.explain("web", OUTSIDE).await, Open, &[]);
    let on_an_overlay = with_pod("192.168.1.2", json!({})).await;
    check(on_an_overlay.explain("web", OUTSIDE).await, Open, &[]);
}

#[tokio::test(start_paused = true)]
async fn rules_count_in_priority_order_and_for_parts_of_a_range() {
    let rig = serving(&[(RANGES, "203.0.113.0/24")], json!({})).await;
    rig.add_rule(security_rule("too-late", 4000, "Deny", "*", "*", "1-1000"));
    check(rig.explain("web", None).await, Open, &["admits 203.0.113.0/24"]);
    check(
        rig.explain("web", Some("198.51.100.1")).await,
        Broken,
        &["no match", "not among the Service's source ranges"],
    );
    rig.add_rule(security_rule("low", 200, "Deny", "203.0.113.0/25", "*", "*"));
    check(rig.explain("web", None).await, Partial, &["(low): matches some"]);
    check(rig.explain("web", Some("203.0.113.200")).await, Open, &[]);
    rig.add_rule(security_rule("high", 201, "Deny", "203.0.113.128/25", "*", "70-90"));
    check(rig.explain("web", None).await, Broken, &["at the security group"]);
    check(rig.explain("web", Some("2001:db8::1")).await, Broken, &["it has no IPv6 address"]);
    check(
        rig.explain("web", Some("10.224.0.9")).await,
        Unknown,
        &["would arrive from some public address"],
    );
}

#[tokio::test(start_paused = true)]
async fn what_cannot_be_resolved_is_unknown_unless_it_makes_no_difference() {
    let rig = serving(&[], json!({})).await;
    rig.add_rule(security_rule("friends", 100, "Allow", "AzureFrontDoor.Backend", "*", "80"));
    check(rig.explain("web", OUTSIDE).await, Open, &["AzureFrontDoor.Backend cannot be resolved"]);
    rig.add_rule(security_rule("foes", 101, "Deny", "AzureCloud", "*", "80"));
    check(rig.explain("web", OUTSIDE).await, Unknown, &["AzureCloud cannot be resolved"]);

    let rig = serving(&[("azure-allowed-service-tags", "AzureCloud")], json!({})).await;
    check(rig.explain("web", None).await, Open, &["admits the service tag AzureCloud"]);
    check(rig.explain("web", OUTSIDE).await, Unknown, &[]);

    let rig = serving(&[INTERNAL], json!({})).await;
    let mut rule = security_rule("by-group", 100, "Deny", "", "*", "80");
    rule["properties"]["sourceApplicationSecurityGroups"] =
        json!([{"id": network_id("applicationSecurityGroups/batch")}]);
    rig.add_rule(rule);
    check(
        rig.explain("web", Some("10.224.0.9")).await,
        Unknown,
        &["application security group batch cannot be resolved"],
    );

    let rig = serving(&[], json!({})).await;
    let mut rule = security_rule("low-ports", 100, "Deny", "Internet", "*", "80");
    rule["properties"]["sourcePortRange"] = json!("0-1023");
    rig.add_rule(rule);
    check(rig.explain("web", OUTSIDE).await, Unknown, &["depends on the client's port"]);
}

#[tokio::test(start_paused = true)]
async fn the_virtual_network_holds_its_peers_and_routes_and_may_hold_what_is_behind_a_gateway() {
    let rig = serving(&[INTERNAL], json!({})).await;
    let (peer, pod, office) = (Some("172.20.0.1"), Some("10.244.1.5"), Some("192.168.0.1"));
    let verdicts = async || {
        rig.explain_each("web", &[peer, pod, office])
            .await
            .iter()
            .map(|it| it.verdict)
            .collect::<Vec<_>>()
    };
    assert_eq!(verdicts().await, [Broken; 3]);
    let peering = |gateways: bool| {
        let space = json!({"addressPrefixes": ["172.20.0.0/16"]});
        let it = json!({"peeringState": "Connected", "remoteAddressSpace": space, "useRemoteGateways": gateways});
        rig.edit("virtualNetworks/vnet", "virtualNetworkPeerings", |all| {
            *all = json!([{"properties": it}])
        });
    };
    peering(false);
    rig.edit("routeTables/routes", "routes", |all| {
        *all = json!([{"name": "n", "properties": {"addressPrefix": "10.244.1.0/24"}}])
    });
    assert_eq!(verdicts().await, [Open, Open, Broken]);
    peering(true);
    assert_eq!(verdicts().await, [Open, Open, Unknown]);
}

#[tokio::test(start_paused = true)]
async fn a_rule_that_denies_the_probe_breaks_a_service_whose_clients_are_admitted() {
    let rig = serving(&[], json!({})).await;
    rig.add_rule(security_rule("deny-the-rest", 4000, "Deny", "*", "*", "*"));
    check(
        rig.explain("web", None).await,
        Broken,
        &["at the probe", "(deny-the-rest): matches", "admits the Internet"],
    );
    rig.add_rule(security_rule("probes", 3999, "Allow", "AzureLoadBalancer", "10.224.10.4", "*"));
    check(
        rig.explain("web", None).await,
        Open,
        &["admitted by probes (on pool000000)", "sent there (on pool000001)"],
    );
}

#[tokio::test(start_paused = true)]
async fn a_group_that_is_not_attached_and_a_second_one_are_named() {
    let mut rig = Rig::of(&Cluster::new().availability_set("set", 1), json!({}));
    rig.add("web", &[], json!({}));
    rig.add("db", &[INTERNAL], json!({}));
    rig.serve().await;
    let other = network_id("networkSecurityGroups/other");
    rig.sim.seed([json!({"id": other, "properties": {"securityRules": []}})]).unwrap();
    let on_nic =
        |link| rig.edit("networkInterfaces/set-0-nic", "networkSecurityGroup", |it| *it = link);
    on_nic(json!({"id": other}));
    let phrases = [
        "then other on the NIC: denies",
        "(other/DenyAllInBound): matches",
        "does not manage other",
    ];
    assert_eq!(check(rig.explain("web", None).await, Broken, &phrases), ["second-group"]);

    on_nic(Value::Null);
    rig.edit(SUBNET, "networkSecurityGroup", |it| *it = Value::Null);
    assert_eq!(
        check(rig.explain("web", None).await, Broken, &["closed without one"]),
        ["unattached-group"]
    );
    check(rig.explain("db", None).await, Open, &["no security group is on"]);
    on_nic(json!({"id": network_id(NSG)}));
    assert_eq!(check(rig.explain("web", None).await, Open, &["nsg on the NIC: admits"]), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_read_that_fails_leaves_its_step_unknown() {
    for path in ["/networkSecurityGroups/", "/networkInterfaces", "/subnets/", "/publicIPAddresses"]
    {
        let rig = serving(&[], json!({})).await;
        rig.sim.inject(Fault::new(Effect::reply(403, "AuthorizationFailed")).path(path));
        check(
            rig.explain("web", None).await,
            Unknown,
            &["could not be read", "AuthorizationFailed"],
        );
    }
}

#[tokio::test(start_paused = true)]
async fn endpoints_decide_the_last_step() {
    let mut rig = serving(&[], local()).await;
    rig.set_endpoints("web", &[("pool000001", true), ("pool000000", false)]);
    check(
        rig.explain("web", None).await,
        Open,
        &["GET /healthz on port 32000", "1 of 2 endpoints ready, on pool000001"],
    );
    rig.set_endpoints("web", &[("master", true)]);
    check(rig.explain("web", None).await, Broken, &["none of these Nodes gets traffic"]);
    rig.set_endpoints("web", &[("pool000001", false)]);
    check(
        rig.explain("web", None).await,
        Broken,
        &["every Node fails the probe", "readiness probes"],
    );
    rig.set_endpoints("web", &[]);
    check(rig.explain("web", None).await, Broken, &["matches app=web"]);

    let mut rig = serving(&[("port_80_no_probe_rule", "true")], local()).await;
    rig.set_endpoints("web", &[("pool000001", true)]);
    check(rig.explain("web", None).await, Partial, &["the other Nodes drop their share"]);

    let rig = serving(&[], json!({"ports": [{"name": "http", "port": 80}]})).await;
    check(rig.explain("web", None).await, Broken, &["no endpoint has this port"]);
}

#[tokio::test(start_paused = true)]
async fn the_common_traps_are_noted_only_where_they_apply() {
    let notes = async |annotations: &[_], spec: &Value, phrases: &[_]| {
        check(serving(annotations, spec.clone()).await.explain("web", None).await, Open, phrases)
    };
    let http = &json!({"ports": [{"port": 80, "appProtocol": "http"}]});
    assert_eq!(
        notes(&[], http, &["appProtocol: http turns the probe into a GET of /"]).await,
        ["probe-of-root"]
    );
    let path = ("azure-load-balancer-health-probe-request-path", "/healthz");
    assert_eq!(notes(&[path], http, &["HTTP GET /healthz"]).await, [""; 0]);

    let (plain, ranges) = (&json!({}), (RANGES, "10.224.5.0/24"));
    let phrases = ["AllowVnetInBound in nsg admits others", "Nothing else keeps them out"];
    assert_eq!(notes(&[INTERNAL, ranges], plain, &phrases).await, ["wider-than-named"]);
    let deny = ("azure-deny-all-except-load-balancer-source-ranges", "true");
    assert_eq!(notes(&[INTERNAL, ranges, deny], plain, &[]).await, [""; 0]);
    let rig = serving(&[INTERNAL], json!({"loadBalancerSourceRanges": [ranges.1]})).await;
    check(
        rig.explain("web", Some("10.224.9.9")).await,
        Broken,
        &["at the node", "Only kube-proxy keeps them out"],
    );

    let rig = serving(&[], json!({})).await;
    let route = json!({"name": "out", "properties": {"addressPrefix": "0.0.0.0/0", "nextHopType": "VirtualAppliance"}});
    rig.edit("routeTables/routes", "routes", |all| *all = json!([route]));
    assert_eq!(check(rig.explain("web", None).await, Open, &[]), ["asymmetric-route"]);

    let two = json!({"ports": [{"port": 80}, {"port": 81}]});
    notes(&[("port_81_no_lb_rule", "true")], &two, &["off      rule"]).await;
}

#[tokio::test(start_paused = true)]
async fn a_service_without_an_address_is_told_why() {
    let mut rig = Rig::new();
    rig.add("web", &[], json!({}));
    rig.add("pinned", &[("azure-pip-name", "absent")], json!({}));
    rig.add("slip", &[(INTERNAL.0, "yes")], json!({}));
    rig.add("classy", &[], json!({"loadBalancerClass": "example.com/other"}));
    rig.add("inner", &[], json!({"type": "ClusterIP"}));
    check(rig.explain("web", None).await, Pending, &["next step is writing publicIPAddresses/"]);
    check(rig.explain("pinned", None).await, Pending, &["it is refused", "absent"]);
    check(rig.explain("slip", None).await, Pending, &["it is refused", INTERNAL.0]);
    check(rig.explain("classy", None).await, Foreign, &["example.com/other"]);
    check(rig.explain("inner", None).await, Foreign, &["its type is ClusterIP"]);
    rig.objects.services.iter_mut().for_each(|service| service.metadata.finalizers = None);
    check(rig.explain("pinned", None).await, Pending, &["it is refused"]);
    check(rig.explain("web", None).await, Pending, &["no controller has taken it up"]);
}

#[tokio::test(start_paused = true)]
async fn a_hand_edit_shows_where_it_cuts_the_path() {
    let rig = serving(&[], json!({})).await;
    rig.edit(BALANCER, "loadBalancingRules", |rules| {
        rules[0]["properties"]["backendPort"] = json!(8080)
    });
    assert_eq!(
        check(rig.explain("web", None).await, Broken, &["does not serve this port at port 8080"]),
        ["differs"]
    );
    rig.edit(BALANCER, "loadBalancingRules", |rules| *rules = json!([]));
    check(rig.explain("web", None).await, Broken, &["at the rule"]);
    rig.sim.remove(&network_id(BALANCER));
    check(rig.explain("web", None).await, Broken, &["no frontend of a load balancer has 198."]);
}
