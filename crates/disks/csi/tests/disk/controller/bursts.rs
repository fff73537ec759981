//! What attaches and detaches cost when they are asked for together.

use std::time::Duration;

use axum::Router;
use axum::extract::Path;
use axum::routing::get;
use futures::future::join_all;
use http::Method;
use lazuli_disks_csi::controller::Options;
use serde_json::json;
use sim::{CallKind, Effect, Fault};
use tokio::time::{Instant, sleep};
use tonic::Code;

use super::rig::*;

const WRITE: Duration = Duration::from_secs(10);
const READ: Duration = Duration::from_millis(50);

/// Its Nodes have provider IDs, and its API server answers in this process, so the clock can be paused.
async fn start() -> Rig {
    let node = async |Path(name): Path<String>| {
        sleep(READ / 10).await;
        let mut nodes = cluster().nodes().into_iter();
        nodes.find(|it| it["metadata"]["name"] == name).unwrap().to_string()
    };
    let kube = kube::Client::new(Router::new().route("/api/v1/nodes/{name}", get(node)), "default");
    let options = Options { avoid_recorded_luns: false, ..Options::default() };
    let rig = Rig::on(simulator(), options, Some(kube), |_| {}).await;
    rig.sim.configure(|settings| settings.write_duration = WRITE);
    rig
}

fn slow_reads(rig: &Rig, path: &str, delay: Duration) {
    rig.sim.inject(Fault::new(Effect::SlowReply(delay)).method(Method::GET).path(path));
}

/// The lists of disks, the reads of one disk, and the reads of one machine.
fn reads(rig: &Rig) -> [usize; 3] {
    let calls = rig.sim.calls();
    let paths = || calls.iter().filter(|it| it.kind == CallKind::Read).map(|it| &it.path);
    [
        paths().filter(|it| it.ends_with("/disks")).count(),
        paths().filter(|it| it.contains("/disks/")).count(),
        paths().filter(|it| it.contains("/virtualMachines/")).count(),
    ]
}

/// Spreads the disks over the ten Nodes, with one request every `pace`.
async fn attach_evenly(rig: &Rig, disks: &[String], pace: Duration) {
    let attach = async |(number, disk): (usize, &String)| {
        sleep(pace * number as u32).await;
        let lun = rig.attach(disk, &format!("pool00000{}", number % 10)).await.unwrap();
        assert_eq!(rig.luns(&instance(number % 10))[disk], lun);
    };
    join_all(disks.iter().enumerate().map(attach)).await;
}

#[tokio::test(start_paused = true)]
async fn a_lone_attach_waits_for_nothing_but_its_own_calls() {
    let rig = start().await;
    rig.attach(&rig.disk("data"), NODE).await.unwrap();
    let calls = rig.sim.calls();
    let time_of = |kind| calls.iter().find(|it| it.kind == kind).unwrap().time;
    assert_eq!(time_of(CallKind::Write) - time_of(CallKind::Read), READ / 10);
    assert_eq!(reads(&rig), [0, 1, 2]);
}

#[tokio::test(start_paused = true)]
async fn eighty_attaches_take_one_list_and_one_write_of_each_machine() {
    // At the slower pace, the second request for the first Node comes while its machine is read.
    for (pace, machine_reads) in [(Duration::ZERO, 20), (READ / 7, 21)] {
        let (rig, start) = (start().await, Instant::now());
        slow_reads(&rig, "/disks", READ);
        slow_reads(&rig, "/virtualMachines/", READ);
        attach_evenly(&rig, &rig.disks(80), pace).await;
        assert_eq!((reads(&rig), rig.writes().len()), ([1, 1, machine_reads], 10), "{pace:?}");
        assert!(start.elapsed() < WRITE * 5 / 4, "{:?}", start.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn a_few_attaches_share_a_write_but_no_list_and_so_do_their_detaches() {
    let rig = start().await;
    let disks = rig.disks(8);
    assert!(rig.attach_all(&disks).await.iter().all(Result::is_ok));
    assert_eq!((reads(&rig), rig.writes().len()), ([0, 8, 2], 1));
    assert!(join_all(disks.iter().map(|it| rig.detach(it, NODE))).await.iter().all(Result::is_ok));
    assert_eq!(rig.writes().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_disk_that_is_slow_to_read_keeps_its_node_briefly_and_no_other_at_all() {
    let (rig, start) = (start().await, Instant::now());
    let [slow, beside, elsewhere] = ["slow", "beside", "elsewhere"].map(|name| rig.disk(name));
    slow_reads(&rig, "/disks/slow", SECOND * 20);
    let seconds =
        async |disk, node| rig.attach(disk, node).await.map(|_| start.elapsed().as_secs());
    let taken = tokio::try_join!(
        seconds(&slow, NODE),
        seconds(&beside, NODE),
        seconds(&elsewhere, OTHER_NODE)
    );
    assert_eq!(taken.unwrap(), (30, 12, 10));
}

#[tokio::test(start_paused = true)]
async fn a_disk_that_the_list_lacks_or_shows_attached_is_read_by_itself() {
    let rig = start().await;
    let (disks, attached, absent) = (rig.disks(20), rig.disk("attached"), disk_id("absent"));
    set_entries(&rig.sim, &instance(0), json!([entry(&attached, 5)]));
    let others = async {
        sleep(READ / 10).await;
        tokio::join!(rig.attach(&attached, NODE), rig.attach(&absent, NODE))
    };
    let ((), (attached, absent)) =
        tokio::join!(attach_evenly(&rig, &disks, Duration::ZERO), others);
    refused(absent, Code::NotFound);
    assert_eq!((attached.unwrap(), reads(&rig), rig.writes().len()), (5, [1, 3, 20], 10));
}

#[tokio::test(start_paused = true)]
async fn a_list_that_is_denied_or_slow_fails_no_attach_and_is_not_tried_again_soon() {
    for effect in [Effect::reply(403, "AuthorizationFailed"), Effect::SlowReply(SECOND * 20)] {
        let rig = start().await;
        let disks = rig.disks(40);
        let meddle = async {
            // By now the first request has read its disk, and the list has yet to start.
            sleep(READ / 5).await;
            rig.sim.inject(Fault::new(effect).path("/disks").times(1));
        };
        tokio::join!(attach_evenly(&rig, &disks[..20], Duration::ZERO), meddle);
        rig.sim.clear_calls();
        attach_evenly(&rig, &disks[20..], Duration::ZERO).await;
        assert_eq!(reads(&rig), [0, 20, 20]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_group_that_is_far_larger_than_its_bursts_is_not_listed_again_soon() {
    let rig = start().await;
    let disks = rig.disks(500);
    attach_evenly(&rig, &disks[..10], Duration::ZERO).await;
    assert_eq!(reads(&rig)[1], 1);
    rig.sim.clear_calls();
    attach_evenly(&rig, &disks[10..20], Duration::ZERO).await;
    assert_eq!(reads(&rig), [0, 10, 20]);
}
