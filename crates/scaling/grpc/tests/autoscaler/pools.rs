use http::Method;
use lazuli_scaling_grpc::wire::InstanceState::Running;
use serde_json::{Value, json};
use sim::cluster::{Cluster, OsDisks, network_id};
use sim::{Effect, Sim};
use tonic::Code;

use crate::rig::*;

/// The `Offset` and `Count` of each scale-up in the history, in order of offset.
fn ranges(rig: &Rig, pool: &str) -> Vec<(i64, i64)> {
    let range = |id: &String| {
        let deployment = rig.sim.get(id).unwrap();
        let value =
            |suffix| &deployment["properties"]["parameters"][format!("{pool}{suffix}")]["value"];
        (value("Offset").as_i64().unwrap(), value("Count").as_i64().unwrap())
    };
    let mut ranges: Vec<_> = rig.ids("cluster-autoscaler-").iter().map(range).collect();
    ranges.sort();
    ranges
}

fn fill_history(sim: &Sim, count: usize) {
    let entry = |number: usize| {
        let timestamp = format!("2021-01-01T00:{:02}:{:02}Z", number / 60, number % 60);
        let state = if number.is_multiple_of(2) { "Succeeded" } else { "Failed" };
        let properties = json!({"timestamp": timestamp, "provisioningState": state});
        json!({"id": deployment_id(&format!("cluster-autoscaler-old{number}")), "properties": properties})
    };
    sim.seed((0..count).map(entry)).unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_pool_grows_above_its_highest_index_and_leaves_rules_and_routes_alone() {
    let rig = Rig::pool(4, OsDisks::Managed).await;
    rig.sim.remove(&vm_id("pool", 1));
    let network = ["networkSecurityGroups/nsg", "routeTables/routes"].map(network_id);
    let before = network.clone().map(|id| rig.sim.get(&id));
    rig.grow("pool", 2).await.unwrap();
    rig.run_for(90).await;
    assert_eq!((rig.indexes("pool"), ranges(&rig, "pool")), (vec![0, 2, 3, 4, 5], vec![(4, 6)]));
    assert_eq!((rig.size("pool").await, rig.count("pool", Running).await), (5, 5));
    assert_eq!(network.map(|id| rig.sim.get(&id)), before);
}

#[tokio::test(start_paused = true)]
async fn a_vm_with_other_tags_is_passed_over_and_the_newer_tag_wins() {
    let rig = Rig::pool(4, OsDisks::Managed).await;
    let tags =
        [json!({"a": "b"}), json!(null), json!({"poolName": "pool", "aks-managed-poolName": "x"})];
    let rig = rig
        .restart(|sim| {
            for (index, tags) in tags.into_iter().enumerate() {
                sim.edit(&vm_id("pool", index), |vm| vm["tags"] = tags);
            }
        })
        .await;
    assert_eq!(rig.size("pool").await, 1);
    assert_eq!(rig.group_of(node(&vm_id("pool", 0))).await, "");
    assert_refused(
        rig.delete("pool", [node(&vm_id("pool", 2))]).await,
        Code::InvalidArgument,
        "-2)",
    );
}

#[tokio::test(start_paused = true)]
async fn an_empty_pool_has_size_zero_and_grows_from_offset_zero() {
    let rig = Rig::pool(0, OsDisks::Managed).await;
    assert_eq!((rig.size("pool").await, rig.instances("pool").await.len()), (0, 0));
    rig.grow("pool", 3).await.unwrap();
    rig.run_for(90).await;
    assert_eq!((rig.indexes("pool"), ranges(&rig, "pool")), (vec![0, 1, 2], vec![(0, 3)]));
}

#[tokio::test(start_paused = true)]
async fn a_vm_without_an_os_type_still_has_its_index() {
    let rig = Rig::pool(3, OsDisks::Managed).await;
    rig.sim.edit(&vm_id("pool", 2), |vm| vm["properties"]["storageProfile"] = Value::Null);
    rig.grow("pool", 1).await.unwrap();
    assert_eq!(ranges(&rig, "pool"), [(3, 4)]);
}

#[tokio::test(start_paused = true)]
async fn growing_one_pool_brings_back_nothing_of_another() {
    let cluster =
        Cluster::new().agent_pool("a", 3, OsDisks::Managed).agent_pool("b", 1, OsDisks::Blobs);
    let rig = Rig::start(azure(&cluster), cluster.agent_pool_config(), &["1:9:a", "1:9:b"]).await;
    rig.delete("a", [node(&vm_id("a", 0))]).await.unwrap();
    rig.run_for(60).await;
    let (a, b) = tokio::join!(rig.grow("a", 1), rig.grow("b", 2));
    a.and(b).unwrap();
    rig.run_for(90).await;
    rig.delete("a", [node(&vm_id("a", 3))]).await.unwrap();
    rig.run_for(60).await;
    rig.grow("b", 1).await.unwrap();
    rig.run_for(90).await;
    assert_eq!((rig.indexes("a"), rig.indexes("b")), (vec![1, 2], vec![0, 1, 2, 3]));
}

#[tokio::test(start_paused = true)]
async fn a_slow_deployment_holds_up_no_call_and_its_vms_count_across_a_restart() {
    let rig = Rig::pool(1, OsDisks::Managed).await;
    rig.sim.configure(|it| _ = it.durations.insert("networkInterfaces".into(), seconds(600)));
    rig.grow("pool", 2).await.unwrap();
    rig.run_for(60).await;
    assert_eq!((rig.size("pool").await, rig.indexes("pool")), (3, vec![0]));
    let rig = rig.restart(|_| {}).await;
    assert_eq!(rig.size("pool").await, 3);
    rig.grow("pool", 1).await.unwrap();
    assert_eq!((rig.size("pool").await, ranges(&rig, "pool")), (4, vec![(1, 3), (3, 4)]));
    rig.run_for(700).await;
    assert_eq!((rig.size("pool").await, rig.indexes("pool")), (4, vec![0, 1, 2, 3]));
}

#[tokio::test(start_paused = true)]
async fn a_lost_reply_does_not_double_a_deployment() {
    let rig = Rig::pool(1, OsDisks::Managed).await;
    rig.sim.inject(fault(Effect::LoseReply, Method::PUT, "cluster-autoscaler-").times(1));
    rig.grow("pool", 2).await.unwrap();
    rig.run_for(120).await;
    assert_eq!((rig.size("pool").await, ranges(&rig, "pool")), (3, vec![(1, 3)]));
}

#[tokio::test(start_paused = true)]
async fn a_deployment_that_fails_midway_shows_what_it_made_and_what_it_did_not() {
    let rig = Rig::pool(1, OsDisks::Managed).await;
    let full = Effect::fail_operation("AllocationFailed");
    rig.sim.inject(fault(full, Method::PUT, "virtualMachines/k8s-pool-11290731-2"));
    rig.sim.inject(fault(Effect::fail_operation("InternalServerError"), Method::PUT, "-3-nic"));
    rig.grow("pool", 3).await.unwrap();
    rig.run_for(90).await;
    let failed = rig.failed("pool").await;
    assert_eq!((rig.size("pool").await, rig.count("pool", Running).await, failed.len()), (4, 2, 2));
    assert_eq!((&failed[0].0, failed[0].1.class), (&node(&vm_id("pool", 2)).provider_id, 1));

    rig.delete("pool", failed.iter().map(|(id, _)| stand_in(id, "create-error"))).await.unwrap();
    assert_eq!(rig.size("pool").await, 2);
    rig.run_for(60).await;
    assert_eq!((rig.indexes("pool"), rig.ids("11290731-2")), (vec![0, 1], vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_full_history_is_pruned_down_to_the_newest() {
    let rig = Rig::pool(1, OsDisks::Managed).await;
    rig.sim.seed([json!({"id": deployment_id("someone-elses")})]).unwrap();
    fill_history(&rig.sim, 798);
    rig.grow("pool", 1).await.unwrap();
    rig.run_for(300).await;
    assert_eq!(rig.indexes("pool"), [0, 1]);
    let kept = rig.ids("cluster-autoscaler-old");
    assert_eq!(
        kept,
        (788..798)
            .map(|it| deployment_id(&format!("cluster-autoscaler-old{it}")))
            .collect::<Vec<_>>()
    );
    assert_eq!(rig.ids("/deployments/").len(), 13);
}

#[tokio::test(start_paused = true)]
async fn a_history_that_cannot_be_pruned_stops_no_scale_up() {
    let rig = Rig::pool(1, OsDisks::Managed).await;
    fill_history(&rig.sim, 20);
    rig.sim.inject(fault(
        Effect::reply(403, "AuthorizationFailed"),
        Method::DELETE,
        "/deployments/",
    ));
    rig.grow("pool", 1).await.unwrap();
    rig.run_for(90).await;
    assert_eq!(rig.indexes("pool"), [0, 1]);
}

#[tokio::test(start_paused = true)]
async fn an_export_without_a_template_is_reported_and_deletion_still_works() {
    let rig = Rig::pool(2, OsDisks::Managed).await;
    let empty =
        |sim: &Sim| assert!(sim.edit(&deployment_id("cluster"), |it| it["properties"] = json!({})));
    let rig = rig.restart(empty).await;
    assert_refused(rig.grow("pool", 1).await, Code::FailedPrecondition, "deployment cluster");
    assert_eq!(rig.size("pool").await, 2);
    rig.delete("pool", [node(&vm_id("pool", 1))]).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn three_of_four_may_not_go_with_a_minimum_of_two_and_two_leave_the_size_at_once() {
    let cluster = Cluster::new().agent_pool("pool", 4, OsDisks::Managed);
    let rig = Rig::start(azure(&cluster), cluster.agent_pool_config(), &["2:9:pool"]).await;
    let first = |count| (0..count).map(|index| node(&vm_id("pool", index)));
    assert_refused(rig.delete("pool", first(3)).await, Code::FailedPrecondition, "minimum is 2");
    assert_eq!((rig.size("pool").await, rig.writes().len()), (4, 0));
    rig.delete("pool", first(2)).await.unwrap();
    assert_eq!((rig.size("pool").await, rig.indexes("pool").len()), (2, 4));
    rig.delete("pool", first(2)).await.unwrap();
    assert_refused(rig.delete("pool", first(3)).await, Code::FailedPrecondition, "minimum is 2");
}

#[tokio::test(start_paused = true)]
async fn a_decrease_takes_only_a_negative_delta_and_only_vms_that_have_not_come() {
    let rig = Rig::pool(2, OsDisks::Managed).await;
    for delta in [1, 0] {
        assert_refused(
            rig.decrease("pool", delta).await,
            Code::InvalidArgument,
            "pool cannot shrink",
        );
    }
    rig.sim.configure(|it| _ = it.durations.insert("networkInterfaces".into(), seconds(600)));
    rig.grow("pool", 2).await.unwrap();
    assert_refused(rig.decrease("pool", -3).await, Code::FailedPrecondition, "2 machines");
    rig.decrease("pool", -2).await.unwrap();
    rig.run_for(30).await;
    assert_eq!(rig.size("pool").await, 2);
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_lost_its_tag_is_not_overwritten() {
    for untagged in [2..3, 0..3] {
        let rig = Rig::pool(3, OsDisks::Managed).await;
        for index in untagged {
            rig.sim.edit(&vm_id("pool", index), |vm| vm["tags"] = json!({}));
        }
        rig.grow("pool", 1).await.unwrap();
        assert_eq!(ranges(&rig, "pool"), [(3, 4)]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_name_is_used_again_only_once_its_node_is_gone_and_hides_no_failure() {
    for (seconds, index) in [(90, 2), (400, 1)] {
        let rig = Rig::pool(2, OsDisks::Managed).await;
        let last = vm_id("pool", 1);
        rig.group_of(node(&last)).await;
        rig.delete("pool", [node(&last)]).await.unwrap();
        rig.run_for(seconds).await;
        rig.sim.configure(|it| it.sold_out_sizes = vec![sim::cluster::SIZE.into()]);
        rig.grow("pool", 1).await.unwrap();
        rig.run_for(60).await;
        let [(id, error)] = &rig.failed("pool").await[..] else { panic!("expected one") };
        assert_eq!((id, error.class), (&node(&vm_id("pool", index)).provider_id, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_deployment_whose_reply_was_lost_is_followed_to_its_failure() {
    let rig = Rig::pool(1, OsDisks::Managed).await;
    rig.sim.inject(fault(Effect::LoseReply, Method::PUT, "cluster-autoscaler-").times(1));
    rig.sim.inject(fault(Effect::fail_operation("SubnetIsFull"), Method::PUT, "-1-nic"));
    rig.grow("pool", 1).await.unwrap();
    rig.run_for(60).await;
    let [(_, error)] = &rig.failed("pool").await[..] else { panic!("expected one") };
    assert_eq!((&*error.code, error.class), ("SubnetIsFull", 1));
}
