//! What bursts, streams and slow writes cost, in calls and in simulated seconds.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::try_join_all;
use lazuli_services_control::Reconciler;
use serde_json::{Value, json};
use sim::CallKind::{self, Poll, Read, Write};
use sim::Effect;
use sim::cluster::{Cluster, network_id};
use tokio::time::{Instant, sleep};

use crate::rig::*;

const TWO_THIRDS: f64 = 2.0 / 3.0;

/// One Service is served, and Azure's buckets are full again.
async fn serving_one(cluster: &Cluster, keys: Value) -> Rig {
    let mut rig = Rig::of(cluster, keys).await;
    rig.apply(service("old", &[80], &[]));
    rig.settle().await;
    rig.run_for(20 * SECOND).await;
    rig.sim.clear_calls();
    rig
}

async fn small() -> Rig {
    serving_one(&Cluster::new().scale_set("pool", 3), json!({})).await
}

fn names(count: usize) -> impl Iterator<Item = String> {
    (0..count).map(|number| format!("new-{number}"))
}

/// The whole seconds that it takes to settle, and the writes and reads since the last time.
async fn cost(rig: &mut Rig) -> (u64, usize, usize) {
    let start = Instant::now();
    rig.settle().await;
    let cost = (start.elapsed().as_secs(), calls(rig, Write), calls(rig, Read));
    assert_eq!(throttled(rig), 0);
    rig.sim.clear_calls();
    cost
}

fn calls(rig: &Rig, kind: CallKind) -> usize {
    rig.sim.calls().iter().filter(|call| call.kind == kind).count()
}

fn throttled(rig: &Rig) -> usize {
    rig.sim.calls().iter().filter(|call| call.status == 429).count()
}

#[tokio::test(start_paused = true)]
async fn one_service_and_a_hundred_take_the_same_two_rounds() {
    for count in [1, 100] {
        let mut rig = small().await;
        names(count).for_each(|name| rig.apply(service(&name, &[80], &[])));
        let (seconds, writes, reads) = cost(&mut rig).await;
        assert_eq!((seconds, writes), (2, count + 2));
        assert!(reads <= 5, "{reads} reads");
        rig.run_for(10 * SECOND).await;
        names(count).for_each(|name| rig.delete(&name));
        let (seconds, writes, reads) = cost(&mut rig).await;
        assert_eq!((seconds, writes), (2, count + 2));
        assert!(reads <= 12, "{reads} reads");
    }
}

#[tokio::test(start_paused = true)]
async fn a_hundred_machines_join_in_one_round_and_are_read_by_list() {
    let mut rig = Rig::of(&Cluster::new().scale_set("pool", 100), json!({})).await;
    rig.apply(service("web", &[80], &[]));
    let (seconds, writes, reads) = cost(&mut rig).await;
    assert_eq!(rig.members("kubernetes", "kubernetes").len(), 100);
    assert_eq!((seconds, writes), (4, 104));
    assert!(reads <= 15, "{reads} reads");
}

#[tokio::test(start_paused = true)]
async fn machines_that_queue_for_the_budget_are_listed_less_and_less_often() {
    let mut rig = Rig::of(&Cluster::new().scale_set("pool", 600), json!({})).await;
    rig.apply(service("web", &[80], &[]));
    assert!(rig.run_until(10 * SECOND, |rig| rig.is_ready("web")).await);
    rig.settle().await;
    assert_eq!(rig.members("kubernetes", "kubernetes").len(), 600);
    let reads = rig.sim.calls().into_iter().filter(|it| it.kind == Read);
    let lists = reads.filter(|it| it.path.ends_with("/virtualMachines")).count();
    assert!(lists <= 12, "{lists} lists");
}

#[tokio::test(start_paused = true)]
async fn a_restart_reads_each_list_once_whatever_the_size() {
    let by_address = json!({"loadBalancerBackendPoolConfigurationType": "nodeIP"});
    let mut rig = serving_one(&Cluster::new().scale_set("pool", 200), by_address).await;
    names(30).for_each(|name| rig.apply(service(&name, &[80], &[])));
    cost(&mut rig).await;
    rig.restart().await;
    let (seconds, writes, _) = cost(&mut rig).await;
    assert_eq!((seconds, writes), (0, 0));
    rig.restart().await;
    rig.run_for(30 * SECOND).await;
    let mut paths: Vec<_> =
        rig.sim.calls().into_iter().filter(|it| it.kind == Read).map(|it| it.path).collect();
    let reads = paths.len();
    paths.sort();
    paths.dedup();
    assert!(reads == paths.len() && reads <= 5, "{reads} reads of {paths:#?}");
}

#[tokio::test(start_paused = true)]
async fn a_steady_stream_starves_nothing() {
    let mut rig = small().await;
    let (mut waiting, mut coming) = (BTreeMap::new(), names(60));
    for _ in 0..100 {
        if let Some(name) = coming.next() {
            rig.apply(service(&name, &[80], &[]));
            waiting.insert(name, Instant::now());
        }
        rig.run_for(SECOND / 5).await;
        waiting.retain(|name, _| rig.address(name).is_empty());
        assert!(waiting.values().all(|since| since.elapsed() < 4 * SECOND), "{waiting:#?}");
    }
    assert!(waiting.is_empty() && throttled(&rig) == 0);
}

#[tokio::test(start_paused = true)]
async fn a_write_of_ten_seconds_costs_five_polls() {
    let mut rig = small().await;
    rig.sim.configure(|settings| settings.write_duration = 10 * SECOND);
    names(10).for_each(|name| rig.apply(service(&name, &[80], &[])));
    assert!(rig.run_until(22 * SECOND, Rig::is_settled).await);
    assert_eq!((calls(&rig, Write), calls(&rig, Poll)), (12, 12 * 5));
}

#[tokio::test(start_paused = true)]
async fn a_burst_beside_a_rival_completes_without_a_429() {
    let mut rig = small().await;
    // An instant reply would show the rival before the second request has left.
    rig.sim.inject(sim::Fault::new(sim::Effect::SlowReply(Duration::from_millis(200))));
    tokio::spawn(rig.sim.clone().compete("client", TWO_THIRDS));
    sleep(SECOND).await;
    names(100).for_each(|name| rig.apply(service(&name, &[80], &[])));
    let (seconds, ..) = cost(&mut rig).await;
    assert!(names(100).all(|name| rig.is_ready(&name)));
    // The rival leaves 66 writes at once, and 10 in every 3 s.
    assert!((11..30).contains(&seconds), "{seconds} s");
}

#[tokio::test(start_paused = true)]
async fn beside_a_rival_a_new_service_is_served_ahead_of_background_reads() {
    let cluster = Cluster::new().scale_set("pool", 3);
    let mut rig = Rig::of(&cluster, json!({})).await;
    let arm = client(&rig.sim, &rig.settings.config).await;
    rig.reconciler =
        Reconciler::new(rig.settings.clone(), arm.clone(), Default::default(), &rig.ledger);
    cluster.nodes().into_iter().for_each(|node| rig.set_node(node));
    rig.apply(service("old", &[80], &[]));
    rig.settle().await;

    tokio::spawn(rig.sim.clone().compete("client", TWO_THIRDS));
    let sweep = tokio::spawn(async move {
        let (arm, path) = (arm.background(), network_id("routeTables/routes"));
        try_join_all((0..500).map(|_| arm.get_at::<Value>(&path, &[]))).await
    });
    rig.run_for(20 * SECOND).await;
    rig.apply(service("new", &[80], &[]));
    assert_eq!(cost(&mut rig).await.0, 2);
    assert!(!sweep.is_finished());
    assert_eq!(sweep.await.unwrap().unwrap().len(), 500);
}

#[tokio::test(start_paused = true)]
async fn a_write_that_leaves_an_instances_etag_costs_no_list() {
    let mut rig = Rig::of(&Cluster::new().scale_set("pool", 1), json!({})).await;
    rig.sim.inject(put(Effect::reply(200, "Unchanged"), "/virtualMachines/").times(1));
    rig.apply(service("web", &[80], &[]));
    rig.run_for(30 * SECOND).await;
    assert_eq!(rig.members("kubernetes", "kubernetes").len(), 1);
    let calls = rig.sim.calls();
    let lists = calls.iter().filter(|it| it.path.ends_with("/pool/virtualMachines")).count();
    assert!(lists <= 2, "{lists} lists");
}

/// A new process, on an Azure as slow as users report it.
async fn at_azures_pace() -> Rig {
    let mut rig = small().await;
    let durations = [("publicIPAddresses", 3), ("networkSecurityGroups", 5), ("loadBalancers", 20)];
    rig.sim.configure(|it| {
        it.durations = durations.map(|(kind, seconds)| (kind.into(), seconds * SECOND)).into()
    });
    rig.restart().await;
    rig.settle().await;
    rig
}

/// The seconds until all are ready, and the writes to the load balancer. They are created 10 ms apart.
async fn burst(
    rig: &mut Rig,
    round: usize,
    count: usize,
    annotations: &[(&str, &str)],
) -> (u64, usize) {
    rig.sim.clear_calls();
    let (start, names) =
        (Instant::now(), Vec::from_iter(names(count).map(|it| format!("{it}-{round}"))));
    for name in &names {
        rig.apply(service(name, &[80], annotations));
        rig.run_for(SECOND / 100).await;
    }
    assert!(rig.run_until(90 * SECOND, |rig| names.iter().all(|it| rig.is_ready(it))).await);
    let writes = rig.writes().iter().filter(|it| it.contains("loadBalancers/")).count();
    (start.elapsed().as_secs(), writes)
}

#[tokio::test(start_paused = true)]
async fn at_azures_pace_a_burst_takes_one_write_to_the_load_balancer_and_a_lone_service_no_wait() {
    for (count, annotations, most) in
        [(1, &[][..], 23), (1, &GUARDED, 29), (100, &[], 24), (100, &GUARDED, 30)]
    {
        let mut rig = at_azures_pace().await;
        // The first round has only the public IPs' pace to go by.
        for round in 0..2 {
            let (seconds, writes) = burst(&mut rig, round, count, annotations).await;
            assert!(
                seconds <= most && writes == 1,
                "{count} {annotations:?}: {seconds} s, {writes} writes"
            );
            rig.run_for(300 * SECOND).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn at_azures_pace_deletions_in_a_row_take_one_write_to_the_load_balancer() {
    for (count, most) in [(1, 23), (30, 25)] {
        let mut rig = at_azures_pace().await;
        // The second round is a new process's, which knows no pace.
        for round in 0..2 {
            burst(&mut rig, round, count, &[]).await;
            if round == 1 {
                rig.restart().await;
            }
            rig.run_for(300 * SECOND).await;
            rig.sim.clear_calls();
            let start = Instant::now();
            let names = Vec::from_iter(names(count).map(|it| format!("{it}-{round}")));
            for name in &names {
                rig.delete(name);
                rig.run_for(SECOND / 100).await;
            }
            assert!(rig.run_until(90 * SECOND, |rig| !names.iter().any(|it| rig.has(it))).await);
            let writes = rig.writes().iter().filter(|it| it.contains("loadBalancers/")).count();
            let seconds = start.elapsed().as_secs();
            assert!(seconds <= most && writes == 1, "{count}: {seconds} s, {writes} writes");
            rig.run_for(300 * SECOND).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn at_azures_pace_a_burst_that_queues_for_the_budget_takes_one_write_too() {
    let mut rig = at_azures_pace().await;
    rig.run_for(20 * SECOND).await;
    tokio::spawn(rig.sim.clone().compete("client", TWO_THIRDS));
    sleep(SECOND).await;
    let (seconds, writes) = burst(&mut rig, 0, 100, &[]).await;
    assert!(seconds <= 40 && writes == 1, "{seconds} s, {writes} writes");
}

#[tokio::test(start_paused = true)]
async fn at_azures_pace_no_service_of_a_stream_waits_for_more_than_two_writes() {
    let mut rig = at_azures_pace().await;
    let (mut waiting, mut coming) = (BTreeMap::new(), names(100));
    for _ in 0..200 {
        if let Some(name) = coming.next() {
            rig.apply(service(&name, &[80], &[]));
            waiting.insert(name, Instant::now());
        }
        rig.run_for(SECOND / 2).await;
        waiting.retain(|name, _| rig.address(name).is_empty());
        assert!(waiting.values().all(|since| since.elapsed() < 47 * SECOND), "{waiting:#?}");
    }
    assert!(waiting.is_empty());
}

#[tokio::test(start_paused = true)]
async fn one_stuck_write_does_not_make_a_later_deletion_wait_long() {
    let mut rig = small().await;
    rig.sim.inject(put(Effect::SlowOperation(600 * SECOND), "/loadBalancers/").times(1));
    rig.apply(service("web", &[80], &[]));
    rig.run_for(1200 * SECOND).await;
    assert!(rig.is_ready("web"));
    // Two refused Services are edited in turn, so the burst never ends.
    rig.delete("web");
    for turn in 0..30 {
        rig.apply(service(["a", "b"][turn % 2], &[1000 + turn as u16], &[BAD]));
        rig.run_for(SECOND / 2).await;
    }
    assert!(!rig.has("web"));
}

#[tokio::test(start_paused = true)]
async fn no_write_waits_for_a_public_ip_that_hangs() {
    let mut rig = at_azures_pace().await;
    rig.sim.inject(put(Effect::SlowOperation(600 * SECOND), "/publicIPAddresses/").times(1));
    rig.apply(service("stuck", &[80], &[]));
    rig.run_for(SECOND / 100).await;
    let (seconds, _) = burst(&mut rig, 0, 1, &[]).await;
    assert!(seconds <= 25, "{seconds}");
    rig.run_for(60 * SECOND).await;
    assert!(burst(&mut rig, 1, 1, &[]).await.0 <= 25);
}
