//! What someone changes in Azure by hand: repaired, reported, or left alone.

use reconcile::{Drift, Policy};
use serde_json::{Value, json};
use sim::CallKind;
use sim::cluster::{Cluster, network_id};

use crate::rig::*;

pub const GROUP: &str = "networkSecurityGroups/nsg";
pub const BALANCER: &str = "loadBalancers/kubernetes";
const PERIOD: u32 = 60;

pub fn policy(drift: Drift) -> Policy {
    let mut policy = Policy::default();
    policy.drift = drift;
    policy
}

pub async fn serving(drift: Drift, services: impl IntoIterator<Item = Value>) -> Rig {
    let mut rig = Rig::new().await;
    rig.set_policy(policy(drift)).await;
    services.into_iter().for_each(|service| rig.apply(service));
    rig.settle().await;
    rig.sim.clear_calls();
    rig
}

fn guarded() -> Value {
    service("web", &[80], &[(RANGES, "192.0.2.0/24"), (DENY, "true")])
}

fn drift(rig: &Rig, name: &str) -> Vec<String> {
    rig.plan.services[&rig.id(name)].drift.iter().cloned().collect()
}

/// An edit, and the resource that it is reported in.
type Edit = (fn(&Rig), &'static str);

const EDITS: [Edit; 5] = [
    (|rig| rig.edit(GROUP, "securityRules", Vec::clear), GROUP),
    (|rig| rig.edit(GROUP, "securityRules", |rules| rules.truncate(1)), GROUP),
    (
        |rig| {
            let widen = |rule: &mut Value| rule["properties"]["sourceAddressPrefix"] = json!("*");
            rig.edit(GROUP, "securityRules", |rules| rules.iter_mut().for_each(widen));
        },
        GROUP,
    ),
    (|rig| rig.edit(BALANCER, "loadBalancingRules", Vec::clear), BALANCER),
    (|rig| rig.edit(BALANCER, "probes", |it| it[0]["properties"]["port"] = json!(1)), BALANCER),
];

#[tokio::test(start_paused = true)]
async fn an_edit_is_named_and_put_back_within_a_period() {
    for (edit, resource) in EDITS {
        let mut rig = serving(Drift::Repair, [guarded()]).await;
        let before = (rig.openings(), rig.ports("web", "kubernetes"));
        // An edit in the instant of a read is found in the instant of the deadline.
        rig.run_for(SECOND).await;
        edit(&rig);
        assert!(rig.run_until(PERIOD * SECOND, |rig| !drift(rig, "web").is_empty()).await);
        assert_eq!(drift(&rig, "web"), [resource]);
        rig.run_for(5 * SECOND).await;
        assert_eq!((rig.openings(), rig.ports("web", "kubernetes")), before);
        assert!(rig.is_ready("web") && drift(&rig, "web").is_empty());
        rig.assert_quiet().await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_edit_stands_when_repair_is_off_or_paused() {
    let mut paused = guarded();
    paused["metadata"]["annotations"][services_plan::annotation::PAUSE_DRIFT_REPAIR] =
        json!("true");
    let cases = [(Drift::Report, guarded()), (Drift::Off, guarded()), (Drift::Repair, paused)];
    for ((mode, web), (edit, resource)) in cases.iter().flat_map(|it| EDITS.map(|edit| (it, edit)))
    {
        let mut rig = serving(*mode, [web.clone()]).await;
        edit(&rig);
        rig.run_for(2 * PERIOD * SECOND).await;
        rig.restart().await;
        rig.settle().await;
        assert_eq!(rig.writes(), Vec::<String>::new(), "{mode:?}");
        assert_eq!(drift(&rig, "web"), Vec::from_iter((*mode != Drift::Off).then_some(resource)));
    }
}

#[tokio::test(start_paused = true)]
async fn under_report_a_neighbour_is_served_and_an_edit_or_deletion_is_applied() {
    let mut rig = serving(Drift::Report, [guarded()]).await;
    rig.edit(BALANCER, "loadBalancingRules", Vec::clear);
    rig.apply(service("other", &[443], &[]));
    rig.settle().await;
    assert_eq!(rig.ports("other", "kubernetes"), [443]);
    assert!(rig.ports("web", "kubernetes").is_empty());
    rig.apply(service("web", &[81], &[]));
    rig.settle().await;
    assert_eq!(rig.ports("web", "kubernetes"), [81]);
    rig.edit(GROUP, "securityRules", Vec::clear);
    rig.run_for(2 * PERIOD * SECOND).await;
    rig.assert_leaks_nothing().await;
}

#[tokio::test(start_paused = true)]
async fn an_edit_made_while_no_controller_ran_is_no_drift() {
    let mut rig = serving(Drift::Report, [service("web", &[80], &[])]).await;
    rig.apply(guarded());
    rig.restart().await;
    rig.settle().await;
    assert!(!rig.is_open_beyond_443() && drift(&rig, "web").is_empty(), "{:?}", rig.openings());
}

#[tokio::test(start_paused = true)]
async fn a_new_node_is_no_drift_and_is_opened_for_a_drifted_service_too() {
    let cluster = Cluster::new().scale_set("pool", 3);
    let mut nodes = cluster.nodes();
    let late = nodes.split_off(1);
    let mut rig = Rig::from_parts(cluster.resources(), nodes, json!({})).await;
    rig.set_policy(policy(Drift::Report)).await;
    rig.apply(service("web", &[80], &[NO_FLOAT]));
    rig.settle().await;
    rig.set_node(late[0].clone());
    assert!(!rig.run_until(PERIOD * SECOND, |rig| !drift(rig, "web").is_empty()).await);
    assert_eq!(rig.openings().len(), 2);

    rig.edit(BALANCER, "probes", |it| it[0]["properties"]["port"] = json!(1));
    rig.run_for(PERIOD * SECOND).await;
    rig.set_node(late[1].clone());
    rig.settle().await;
    assert_eq!((rig.openings().len(), drift(&rig, "web")), (3, vec![BALANCER.into()]));
}

#[tokio::test(start_paused = true)]
async fn a_period_costs_three_reads_however_many_services_there_are() {
    let services = (0..40).map(|number| service(&format!("s{number}"), &[80], &[]));
    let mut rig = serving(Drift::Repair, services).await;
    // A list that was read just now is due at the very end of the third period.
    rig.run_for(3 * PERIOD * SECOND + SECOND / 2).await;
    let reads = rig.sim.calls().into_iter().filter(|call| call.kind == CallKind::Read);
    assert_eq!(reads.count(), 3 * 3);
}

#[tokio::test(start_paused = true)]
async fn a_deleted_load_balancer_and_address_are_made_again() {
    let mut rig = serving(Drift::Repair, [service("web", &[80], &[])]).await;
    let address = network_id(&format!("publicIPAddresses/{}", rig.names("publicIPAddresses")[0]));
    assert!(rig.sim.remove(&network_id(BALANCER)) && rig.sim.remove(&address));
    rig.run_for((PERIOD + 10) * SECOND).await;
    assert_eq!(rig.ports("web", "kubernetes"), [80]);
    assert_eq!(rig.openings(), [format!("Allow Internet > {}:80", rig.address("web"))]);
}

#[tokio::test(start_paused = true)]
async fn an_address_that_changes_group_is_not_leaked_by_a_kill() {
    let mut rig = Rig::with_ip_group().await;
    rig.is_fragile = true;
    rig.apply(service("web", &[80], &[]));
    rig.settle().await;
    assert_eq!(rig.names("publicIPAddresses").len(), 2, "{:#?}", rig.summary());
    rig.assert_leaks_nothing().await;
}

#[tokio::test(start_paused = true)]
async fn under_report_an_edit_of_the_shared_probe_stands() {
    let keys = json!({"clusterServiceLoadBalancerHealthProbeMode": "shared"});
    let mut rig = Rig::of(&Cluster::new().scale_set("pool", 1), keys).await;
    rig.set_policy(policy(Drift::Report)).await;
    ["a", "b"].into_iter().for_each(|name| rig.apply(service(name, &[80], &[])));
    rig.settle().await;
    rig.edit(BALANCER, "probes", |it| it[0]["properties"]["port"] = json!(1));
    rig.assert_quiet().await;
    assert_eq!([drift(&rig, "a"), drift(&rig, "b")], [[BALANCER], [BALANCER]]);
}

#[tokio::test(start_paused = true)]
async fn under_report_a_neighbours_deny_rule_goes_with_it() {
    let shared = [(INTERNAL, "true"), (IPV4, "10.224.0.50")];
    let denying = [&shared[..], &[(RANGES, "10.1.0.0/16"), (DENY, "true")]].concat();
    let services = [service("a", &[80], &shared), service("b", &[81], &denying)];
    let mut rig = serving(Drift::Report, services).await;
    rig.delete("b");
    rig.settle().await;
    assert_eq!((rig.openings(), drift(&rig, "a")), (vec![], vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_new_node_of_a_paused_service_is_denied_like_the_others() {
    let cluster = Cluster::new().scale_set("pool", 2);
    let mut nodes = cluster.nodes();
    let late = nodes.pop().unwrap();
    let mut rig = Rig::from_parts(cluster.resources(), nodes, json!({})).await;
    rig.set_policy(policy(Drift::Report)).await;
    rig.apply(service("web", &[80], &[NO_FLOAT, (RANGES, "192.0.2.0/24"), (DENY, "true")]));
    rig.settle().await;
    rig.edit(BALANCER, "probes", |it| it[0]["properties"]["port"] = json!(1));
    rig.run_for(2 * PERIOD * SECOND).await;
    rig.set_node(late);
    rig.settle().await;
    let address = rig.node_address("pool000001");
    assert_eq!(rig.openings().iter().filter(|it| it.contains(&address)).count(), 3);
}

#[tokio::test(start_paused = true)]
async fn an_edit_is_applied_to_a_service_that_had_drifted_before_the_takeover() {
    for mode in [Drift::Report, Drift::Off] {
        let mut rig = serving(mode, [service("web", &[80], &[])]).await;
        rig.edit(BALANCER, "probes", |it| it[0]["properties"]["port"] = json!(1));
        rig.set_conditions("web", json!([]));
        rig.ledger.clear();
        rig.assert_quiet().await;
        rig.apply(service("web", &[80], &[(RANGES, "192.0.2.0/24")]));
        rig.settle().await;
        assert_eq!(rig.openings(), ["Allow 192.0.2.0/24 > 198.18.0.4:80"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_restriction_that_is_put_back_before_the_status_shows_its_removal_is_no_drift() {
    let mut rig = serving(Drift::Report, [service("web", &[80], &GUARDED)]).await;
    let openings = rig.openings();
    rig.loses_patches = true;
    rig.apply(service("web", &[80], &[]));
    rig.settle().await;
    assert_ne!(rig.openings(), openings);
    rig.loses_patches = false;
    rig.apply(service("web", &[80], &GUARDED));
    rig.settle().await;
    assert_eq!(rig.openings(), openings);
}

#[tokio::test(start_paused = true)]
async fn what_a_refused_edit_and_its_undoing_change_is_no_drift() {
    let (web, bad) = (service("web", &[80], &[]), service("web", &[80], &[BAD]));
    let local = with(bad, "spec", "externalTrafficPolicy", "Local".into());
    let local = with(local, "spec", "healthCheckNodePort", 32000.into());
    for edit in [service("web", &[80], &[(INTERNAL, "yes")]), local] {
        let mut rig = serving(Drift::Repair, [web.clone()]).await;
        for version in [edit, web.clone()] {
            rig.sim.clear_calls();
            rig.apply(version);
            assert!(!rig.run_until(60 * SECOND, |rig| !drift(rig, "web").is_empty()).await);
            assert_eq!(rig.writes().len(), 1);
        }
        assert!(rig.is_ready("web"));
    }
}
