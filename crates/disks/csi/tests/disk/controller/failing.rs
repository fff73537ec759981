//! Attaches that Azure fails, loses or never ends.

use http::Method;
use lazuli_disks_csi::controller::Options;
use serde_json::json;
use sim::{Effect, Fault};
use tokio::time::{Instant, sleep, timeout};
use tonic::Code;

use super::rig::*;

/// Matches a write that keeps the disk, and not one that takes it away: fields go in alphabetical order.
fn fail_while_kept(rig: &Rig, name: &str, message: &str) {
    for end in ["}", r#","toBeDetached":false"#] {
        rig.fail_writes("AttachFailed", message, &format!(r#""name":"{name}"{end}"#), usize::MAX);
    }
}

async fn only_one_fails(rig: &Rig, disks: &[String], culprit: usize) {
    let results = rig.attach_all(disks).await;
    let luns = rig.luns(&instance(0));
    for (at, (disk, result)) in disks.iter().zip(results).enumerate() {
        assert_eq!(result.as_ref().ok(), luns.get(disk), "{disk}: {result:?}");
        assert_eq!(result.is_err(), at == culprit, "{disk}: {result:?}");
    }
    assert_eq!(rig.get(&instance(0))["properties"]["provisioningState"], "Succeeded");
}

#[tokio::test(start_paused = true)]
async fn the_disk_that_an_error_names_is_rolled_back_alone() {
    let rig = Rig::new().await;
    fail_while_kept(&rig, "disk-3", "Cannot attach 'disk-3'.");
    only_one_fails(&rig, &rig.disks(8), 3).await;
    assert_eq!(rig.writes().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_culprit_without_a_name_is_found_by_halving() {
    for culprit in 0..8 {
        let rig = Rig::new().await;
        fail_while_kept(&rig, &format!("disk-{culprit}"), "It failed.");
        only_one_fails(&rig, &rig.disks(8), culprit).await;
        let forced = rig.forced();
        assert!(forced.len() <= 12 && !forced.contains(&true), "{culprit}: {forced:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_disk_in_another_zone_fails_alone() {
    let rig = Rig::new().await;
    let mut disks = rig.disks(3);
    disks.push(rig.disk_with(&disk_id("far"), |disk| disk["zones"] = json!(["2"])));
    only_one_fails(&rig, &disks, 3).await;
}

#[tokio::test(start_paused = true)]
async fn a_rollback_that_fails_is_reported_after_the_first_error() {
    let rig = Rig::new().await;
    rig.fail_writes("First", "", "", 1);
    rig.fail_writes("Second", &"long ".repeat(500), "", 2);
    let message = refused(rig.attach(&rig.disk("data"), NODE).await, Code::Unavailable);
    assert!(
        message.find("First").unwrap() < message.find("Second").unwrap() && message.len() <= 990
    );
}

#[tokio::test(start_paused = true)]
async fn a_failed_machine_is_repaired_and_a_disk_in_use_is_never_rolled_back() {
    let rig = Rig::new().await;
    let disk = rig.disk("data");
    set_entries(&rig.sim, &instance(0), json!([entry(&disk, 2)]));
    set_state(&rig.sim, &instance(0), "Failed");
    rig.fail_writes("VMExtensionProvisioningError", "Cannot attach 'data'.", "", 1);
    refused(rig.attach(&disk, NODE).await, Code::Internal);
    assert_eq!(rig.attach(&disk, NODE).await.unwrap(), 2);
    let list = put_of(entry(&disk, 2));
    assert_eq!(rig.writes(), [list.clone(), list]);
}

#[tokio::test(start_paused = true)]
async fn the_entry_of_a_deleted_disk_is_dropped() {
    let rig = Rig::new().await;
    let (kept, new) = (rig.disk("kept"), rig.disk("new"));
    set_entries(&rig.sim, &instance(0), json!([entry(&disk_id("deleted"), 0), entry(&kept, 1)]));
    assert_eq!(rig.attach(&new, NODE).await.unwrap(), 2);
    assert_eq!(rig.luns(&instance(0)), [(kept, 1), (new, 2)].into());
}

#[tokio::test(start_paused = true)]
async fn a_lost_reply_or_a_preempted_write_attaches_once() {
    for effect in [Effect::LoseReply, Effect::fail_operation("OperationPreempted")] {
        let rig = Rig::new().await;
        let disk = rig.disk("data");
        rig.sim.inject(Fault::new(effect).method(Method::PUT).times(1));
        assert_eq!(rig.attach(&disk, NODE).await.unwrap(), 0);
        assert!(rig.sim.is_idle());
        assert_eq!(rig.luns(&instance(0)), [(disk, 0)].into());
        assert_eq!(rig.get(&instance(0))["properties"]["provisioningState"], "Succeeded");
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_that_leaves_no_trace_is_not_reported() {
    let rig = Rig::new().await;
    rig.sim.inject(Fault::new(Effect::reply(200, "")).method(Method::PUT));
    refused(rig.attach(&rig.disk("data"), NODE).await, Code::Unavailable);
}

#[tokio::test(start_paused = true)]
async fn an_attach_that_never_ends_gives_no_lun_and_holds_up_no_other_machine() {
    let rig = Rig::new().await;
    let (stuck, other, start) = (rig.disk("stuck"), rig.disk("other"), Instant::now());
    rig.sim.inject(Fault::new(Effect::SlowOperation(SECOND * 9999)).path("/virtualMachines/0"));
    let elsewhere =
        async { rig.attach(&other, OTHER_NODE).await.map(|_| start.elapsed().as_secs()) };
    let (stuck, elsewhere) = tokio::join!(rig.attach(&stuck, NODE), elsewhere);
    refused(stuck, Code::Unavailable);
    assert_eq!((elsewhere.unwrap(), rig.writes().len()), (1, 2));
    assert!(start.elapsed() < SECOND * 600);
}

#[tokio::test(start_paused = true)]
async fn a_new_process_waits_for_the_write_of_the_old_one() {
    let old = Rig::new().await;
    let (disk, start) = (old.disk("data"), Instant::now());
    old.sim.inject(Fault::new(Effect::SlowOperation(SECOND * 20)).times(1));
    assert!(timeout(SECOND, old.attach(&disk, NODE)).await.is_err());
    let new = Rig::on(old.sim.clone(), Options::default(), None, |_| {}).await;
    assert_eq!(new.attach(&disk, NODE).await.unwrap(), 0);
    assert!(start.elapsed() >= SECOND * 20 && new.writes().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_detach_comes_after_the_attach_that_its_caller_gave_up() {
    let rig = Rig::new().await;
    let disk = rig.disk("data");
    rig.sim.inject(Fault::new(Effect::SlowReply(SECOND * 10)).path("/disks/").times(1));
    assert!(timeout(SECOND, rig.attach(&disk, NODE)).await.is_err());
    rig.detach(&disk, NODE).await.unwrap();
    sleep(SECOND * 60).await;
    assert_eq!((rig.entries(&instance(0)).len(), rig.writes().len()), (0, 2));
}

#[tokio::test(start_paused = true)]
async fn rollbacks_that_are_all_refused_end_after_a_few_writes() {
    let rig = Rig::new().await;
    rig.fail_writes("First", "", "", 1);
    rig.sim.inject(
        sim::Fault::new(sim::Effect::reply(409, "ScopeLocked")).body("toBeDetached\":true"),
    );
    rig.fail_writes("Again", "", "", 8);
    let results = rig.attach_all(&rig.disks(3)).await;
    assert!(results.iter().all(Result::is_err), "{results:?}");
    let writes = rig.writes().len();
    assert!(writes < 20, "{writes} writes");
}
