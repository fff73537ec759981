//! What a reader is shown, and what the records leave out.

use http::Method;
use lazuli_inspect::preview::{Action, Preview, State, Verdict};
use serde_json::{Value, json};
use services_plan::annotation::PREFIX;
use sim::cluster::{compute_id, network_id};
use sim::{Effect, Fault};

use crate::rig::{Rig, text};

pub const INTERNAL: (&str, &str) = ("azure-load-balancer-internal", "true");
const WEB: &str =
    "apiVersion: v1\nkind: Service\nmetadata: {name: web}\nspec:\n  type: LoadBalancer\n";

pub fn service(name: &str, ports: &[u16], annotations: &[(&str, &str)]) -> Value {
    let number = name.bytes().map(u16::from).sum::<u16>();
    let port = |port: &u16| json!({"name": format!("p{port}"), "protocol": "TCP", "port": port, "nodePort": 30000 + number + port});
    let annotations: Value =
        annotations.iter().map(|(key, it)| (format!("{PREFIX}{key}"), *it)).collect();
    let uid = format!("{number:08x}-aaaa-4bbb-8ccc-dddddddddddd");
    json!({
        "metadata": {"name": name, "namespace": "default", "uid": uid, "annotations": annotations},
        "spec": {"type": "LoadBalancer", "ports": ports.iter().map(port).collect::<Value>()},
    })
}

pub async fn serving(services: &[Value]) -> Rig {
    let mut rig = Rig::new(json!({}));
    rig.set_services(services);
    rig.predict("the start").await;
    rig
}

fn losses(preview: &Preview) -> Vec<String> {
    let causes =
        |it: &lazuli_inspect::preview::Remark| Vec::from_iter(it.causes.clone()).join(", ");
    preview.destructive.iter().map(|it| format!("{} ({})", it.message, causes(it))).collect()
}

#[track_caller]
pub fn assert_shows(preview: &Preview, expected: &[&str]) {
    let shown = text(preview);
    expected.iter().for_each(|part| assert!(shown.contains(part), "no {part:?} in\n{shown}"));
}

#[tokio::test(start_paused = true)]
async fn what_is_not_assigned_yet_is_shown_as_such() {
    let manifest = WEB.replace("{name: web}", &format!("{{name: web, annotations: {{{PREFIX}azure-disable-load-balancer-floating-ip: 'true'}}}}"));
    let manifest = manifest + "  externalTrafficPolicy: Local\n  ports: [{port: 80}]";
    let preview = Rig::new(json!({})).try_preview(&manifest).await.unwrap();
    assert_shows(
        &preview,
        &[
            "+ public IP kubernetes-<ID of default/web> (for Service default/web)",
            "ipAddress=<new public address of default/web>",
            "backendPort=<node port of default/web:80>",
            "+ probe <ID of default/web>-TCP-<health check port of default/web>",
            "+ security rule k8s-azure-lb_allow_IPv4_<digest>",
            "~ instances pool/0, pool/1 (for Service default/web, Node pool000000, Node pool000001)",
        ],
    );
    assert_eq!((preview.verdict, losses(&preview)), (Verdict::Changes, Vec::new()));
}

#[tokio::test(start_paused = true)]
async fn a_port_that_is_added_destroys_nothing_and_one_that_is_dropped_does() {
    let other = service("other", &[80], &[]);
    let mut rig = serving(&[service("web", &[80], &[]), other.clone()]).await;
    let address = testkit::addresses(&rig.objects.services[0]).remove(0);
    rig.set_services(&[service("web", &[80, 443], &[]), other.clone()]);
    let preview = rig.predict("one more port").await;
    assert_eq!(losses(&preview), Vec::<String>::new());
    assert!(!text(&preview).contains("default/other"));

    rig.set_services(&[service("web", &[443], &[]), other]);
    assert_eq!(
        losses(&rig.predict("one port fewer").await),
        [
            "loses the rule for Tcp port 80 (Service default/web)".into(),
            format!("no longer allows Internet to TCP port 80 of {address} (Service default/web)"),
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn an_edited_manifest_keeps_the_services_names_address_and_node_ports() {
    let rig = serving(&[service("web", &[80], &[])]).await;
    let same = format!("{WEB}  ports: [{{name: other, port: 80}}]");
    assert_eq!(rig.try_preview(&same).await.unwrap().verdict, Verdict::Unchanged);

    let preview = rig
        .try_preview(&format!("{WEB}  sessionAffinity: ClientIP\n  ports: [{{port: 80}}]"))
        .await
        .unwrap();
    assert_shows(&preview, &["loadDistribution: Default -> SourceIP", "In Azure: 1 to update."]);
    let renumbered =
        rig.try_preview(&format!("{WEB}  ports: [{{name: p80, port: 81}}]")).await.unwrap();
    assert!(!text(&renumbered).contains('<'), "{}", text(&renumbered));

    let retyped = rig.try_preview(&same.replace("LoadBalancer", "ClusterIP")).await.unwrap();
    assert_shows(
        &retyped,
        &[
            "releases the address 198.18.0.4",
            "Service default/web is released",
            "each of instance pool/0, instance pool/1 leaves pool",
        ],
    );
}

#[tokio::test(start_paused = true)]
async fn a_replaced_address_and_its_trial_are_shown() {
    let mut rig = serving(&[service("web", &[80], &[])]).await;
    rig.set_services(&[service(
        "web",
        &[80],
        &[("azure-pip-ip-tags", "RoutingPreference=Internet")],
    )]);
    let preview = rig.preview().await;
    let actions: Vec<_> = preview.changes.iter().take(2).map(|change| change.action).collect();
    assert_eq!(actions, [Action::Replace, Action::Temporary]);
    assert_shows(
        &preview,
        &[
            "ipAddress: 198.18.0.4 -> <new public address of default/web>",
            "releases the address 198.18.0.4",
        ],
    );
}

#[tokio::test(start_paused = true)]
async fn a_change_of_pool_type_is_played_to_its_end() {
    for migrates in [false, true] {
        let mut rig = serving(&[service("web", &[80], &[INTERNAL])]).await;
        let keys = json!({"loadBalancerBackendPoolConfigurationType": "nodeIP", "enableMigrateToIPBasedBackendPoolAPI": migrates});
        rig.settings = crate::rig::settings(keys);
        let preview = if migrates { rig.preview().await } else { rig.predict("addresses").await };
        assert_shows(&preview, &["+10.224.10.4 (pool000000)"]);
        assert_eq!(preview.destructive.is_empty(), migrates, "{}", text(&preview));
    }
}

#[tokio::test(start_paused = true)]
async fn an_edit_by_hand_is_shown_being_put_back() {
    let mut rig = serving(&[service("web", &[80], &[])]).await;
    rig.sim.edit(&network_id("loadBalancers/kubernetes"), |it| {
        it["properties"]["loadBalancingRules"][0]["properties"]["enableFloatingIP"] = false.into();
    });
    assert_shows(&rig.predict("drift").await, &["enableFloatingIP: false -> true"]);
}

#[tokio::test(start_paused = true)]
async fn a_read_that_fails_is_an_error_and_never_an_empty_plan() {
    let rig = serving(&[service("web", &[80], &[])]).await;
    for path in ["loadBalancers", "publicIPAddresses", "networkSecurityGroups", "virtualMachines"] {
        for (status, code) in [(403, "AuthorizationFailed"), (500, "InternalServerError")] {
            rig.sim.inject(Fault::new(Effect::reply(status, code)).method(Method::GET).path(path));
            let error = rig.try_preview("").await.unwrap_err().to_string();
            assert!(error.starts_with("cannot read") && error.contains(code), "{error}");
            rig.sim.clear_faults();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_operation_under_way_keeps_the_plan_from_being_empty() {
    let rig = serving(&[service("web", &[80], &[])]).await;
    rig.sim.edit(&network_id("loadBalancers/kubernetes"), |it| {
        it["properties"]["provisioningState"] = "Updating".into()
    });
    let preview = rig.preview().await;
    assert_eq!((preview.verdict, preview.count(State::Waiting)), (Verdict::Changes, 1));
    assert_shows(&preview, &["another operation is running"]);
}

#[tokio::test(start_paused = true)]
async fn nodes_get_ranges_and_routes_and_one_without_a_machine_goes() {
    let mut rig = Rig::new(json!({}));
    rig.route("10.244.0.0/16");
    let nodes = rig.nodes.as_mut().unwrap();
    nodes.lifecycle = true;
    nodes.ranges = Some(nodes_plan::RangeSettings {
        cluster: nodes.routes.clone().unwrap(),
        withheld: Vec::new(),
        mask_ipv4: 24,
        mask_ipv6: 64,
        reads_tags: false,
    });
    rig.sim.remove(&compute_id("virtualMachineScaleSets/pool/virtualMachines/1"));
    rig.objects.nodes[1].status.as_mut().unwrap().conditions = None;
    assert_shows(
        &rig.preview().await,
        &[
            "+ route pool000000____102440024",
            "Node pool000000 gets the pod range 10.244.0.0/24",
            "Node pool000001 is deleted, since its machine is gone",
        ],
    );
}

#[tokio::test(start_paused = true)]
async fn text_from_the_cluster_reaches_the_terminal_harmless() {
    let hostile = "x\u{1b}[2J\u{9b}\u{202e}\ry";
    let mut rig = Rig::new(json!({}));
    let tags = format!("k={hostile}");
    rig.set_services(&[
        service("web", &[80], &[("azure-pip-tags", &tags), (&format!("azure-{hostile}"), "1")]),
        service("bad", &[80], &[("azure-load-balancer-tcp-idle-timeout", hostile)]),
    ]);
    let preview = rig.preview().await;
    assert_eq!(preview.verdict, Verdict::Refused);
    for shown in [text(&preview), lazuli_inspect::terminal::json(&preview).unwrap()] {
        assert!(shown.contains("x\\u001b[2J\\u009b\\u202e"), "{shown}");
        assert!(shown.chars().all(|it| it == '\n' || (' '..='~').contains(&it)), "{shown:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn removals_that_wait_are_shown_and_those_that_the_brake_holds_are_not() {
    for (kept, leaving) in [(15, 6), (5, 0)] {
        let mut rig = Rig::with_nodes(21, json!({}));
        rig.route("10.244.0.0/16");
        for (number, node) in rig.objects.nodes.iter_mut().enumerate() {
            node.spec.as_mut().unwrap().pod_cidrs = Some(vec![format!("10.244.{number}.0/24")]);
        }
        rig.set_services(&[service("web", &[80], &[])]);
        rig.predict("the start").await;
        rig.objects.nodes.truncate(kept);
        let preview = rig.predict("Nodes have gone").await;
        let count = |what| losses(&preview).iter().filter(|loss| loss.contains(what)).count();
        assert_eq!((count("has no Node"), count("loses the route")), (leaving, leaving));
        assert_eq!(preview.warnings.is_empty(), leaving > 0, "{}", text(&preview));
    }
}
