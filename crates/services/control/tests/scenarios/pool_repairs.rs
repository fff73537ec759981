//! Machines that were taken out of a pool, block a load balancer, or cannot join.

use serde_json::{Value, json};
use sim::cluster::{Cluster, compute_id, network_id};

use crate::rig::*;

const POOLS: &str = "loadBalancerBackendAddressPools";

/// Changes the IP configurations of a NIC, an instance or a model.
fn edit_configurations(rig: &Rig, id: &str, edit: impl Fn(&mut Vec<Value>)) {
    fn visit(value: &mut Value, edit: &dyn Fn(&mut Vec<Value>)) {
        match value {
            Value::Object(fields) => match fields.get_mut("ipConfigurations") {
                Some(Value::Array(list)) => edit(list),
                _ => fields.values_mut().for_each(|it| visit(it, edit)),
            },
            Value::Array(items) => items.iter_mut().for_each(|it| visit(it, edit)),
            _ => {}
        }
    }
    assert!(rig.sim.edit(id, |resource| visit(resource, &edit)));
}

fn told(rig: &Rig, reason: &str) -> Vec<String> {
    let notices = rig.plan.node_notices.iter().filter(|(_, notice)| notice.reason == reason);
    notices.map(|(node, _)| node.clone()).collect()
}

fn members(rig: &Rig) -> Vec<String> {
    rig.members("kubernetes", "kubernetes")
}

async fn serving() -> Rig {
    let cluster = Cluster::new().scale_set("pool", 2).availability_set("as", 2);
    let mut rig = Rig::of(&cluster, json!({})).await;
    rig.apply(service("web", &[80], &[]));
    rig.settle().await;
    rig
}

fn take_out(rig: &Rig, id: &str) {
    edit_configurations(rig, id, |list| list[0]["properties"][POOLS] = json!([]));
    assert_eq!(members(rig).len(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_machine_taken_out_by_hand_is_back_within_a_period_at_no_cost_in_between() {
    let holders = [
        ("pool000001", compute_id("virtualMachineScaleSets/pool/virtualMachines/1")),
        ("as-0", network_id("networkInterfaces/as-0-nic")),
    ];
    for (node, id) in holders {
        for wait in [0, 70] {
            let mut rig = serving().await;
            rig.run_for(wait * SECOND).await;
            take_out(&rig, &id);
            assert!(rig.run_until(61 * SECOND, |it| told(it, "DriftRepaired") == [node]).await);
            rig.settle().await;
            assert_eq!(members(&rig).len(), 4);

            rig.sim.clear_calls();
            rig.run_for(150 * SECOND).await;
            let paths: Vec<_> = rig.sim.calls().into_iter().map(|call| call.path).collect();
            assert!(
                !paths.iter().any(|it| it.contains("/virtualM") || it.contains("/networkI")),
                "{paths:#?}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn with_drift_only_reported_the_machine_stays_out() {
    let mut rig = serving().await;
    let mut policy = reconcile::Policy::default();
    policy.drift = reconcile::Drift::Report;
    rig.set_policy(policy).await;
    rig.settle().await;
    take_out(&rig, &network_id("networkInterfaces/as-0-nic"));
    rig.run_for(600 * SECOND).await;
    assert_eq!((members(&rig).len(), told(&rig, "DriftDetected")), (3, vec!["as-0".into()]));
}

#[tokio::test(start_paused = true)]
async fn a_failed_nic_is_applied_again_only_if_it_is_a_nodes() {
    for has_node in [true, false] {
        let mut rig = serving().await;
        if !has_node {
            rig.unknow_node("as-0");
            rig.assert_quiet().await;
        }
        rig.sim.edit(&network_id("networkInterfaces/as-0-nic"), |nic| {
            nic["properties"]["provisioningState"] = "Failed".into()
        });
        rig.sim.clear_calls();
        rig.apply(service("other", &[81], &[]));
        rig.run_for(20 * SECOND).await;
        assert_eq!(rig.is_ready("other"), has_node, "{:#?}", rig.summary());
        let writes = rig.writes();
        assert!(writes.iter().any(|it| it.contains("ReferencedResourceNotProvisioned")));
        assert_eq!(
            writes.iter().filter(|it| it.contains("as-0-nic")).count(),
            usize::from(has_node)
        );
        assert_eq!(members(&rig).len(), 4);
    }
}

#[tokio::test(start_paused = true)]
async fn a_model_an_instance_and_a_nic_without_ipv6_are_left_out_of_the_ipv6_pool_only() {
    let cluster = Cluster::new().dual_stack().scale_set("dual", 1).scale_set("old", 1);
    let mut rig = Rig::of(&cluster.availability_set("as", 2), json!({})).await;
    let model = |name: &str| compute_id(&format!("virtualMachineScaleSets/{name}"));
    let instance = format!("{}/virtualMachines/0", model("old"));
    for id in [model("old"), instance, network_id("networkInterfaces/as-0-nic")] {
        edit_configurations(&rig, &id, |list| list.truncate(1));
    }
    rig.apply(with(service("web", &[80], &[]), "spec", "ipFamilies", json!(["IPv4", "IPv6"])));
    rig.settle().await;

    assert!(rig.is_ready("web"));
    assert_eq!(members(&rig), ["dual/0", "old/0", "as-0-nic", "as-1-nic"]);
    assert_eq!(rig.members("kubernetes", "kubernetes-IPv6"), ["dual/0", "as-1-nic"]);
    let pools = |name| {
        let model = rig.sim.get(&model(name)).unwrap().to_string();
        ["Pools/kubernetes\"", "Pools/kubernetes-IPv6\""].map(|pool| model.contains(pool))
    };
    assert_eq!((pools("dual"), pools("old")), ([true, true], [true, false]));
    assert_eq!(told(&rig, "UpdateLoadBalancerFailed"), ["as-0", "old000000"]);
    rig.assert_quiet().await;
}

#[tokio::test(start_paused = true)]
async fn a_nic_that_our_write_left_failed_joins_the_next_pool() {
    let mut rig = Rig::of(&Cluster::new().availability_set("as", 1), json!({})).await;
    let nic = network_id("networkInterfaces/as-0-nic");
    rig.sim.edit(&nic, |nic| nic["properties"]["provisioningState"] = json!("Failed"));
    rig.apply(service("web", &[80], &[]));
    rig.settle().await;
    assert_eq!(rig.members("kubernetes", "kubernetes"), ["as-0-nic"]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_nic_and_a_failed_load_balancer_do_not_wait_for_each_other() {
    let cluster = Cluster::new().dual_stack().availability_set("as", 2);
    let mut rig = Rig::of(&cluster, json!({})).await;
    rig.apply(with(service("web", &[80], &[]), "spec", "ipFamilies", json!(["IPv4", "IPv6"])));
    rig.settle().await;
    let nic = network_id("networkInterfaces/as-0-nic");
    edit_configurations(&rig, &nic, |list| list[0]["properties"][POOLS] = json!([]));
    for id in [nic, network_id("loadBalancers/kubernetes")] {
        rig.sim.edit(&id, |it| it["properties"]["provisioningState"] = json!("Failed"));
    }
    rig.run_for(600 * SECOND).await;
    assert_eq!(rig.get("loadBalancers/kubernetes")["properties"]["provisioningState"], "Succeeded");
    assert_eq!(members(&rig), ["as-0-nic", "as-1-nic"]);
}
