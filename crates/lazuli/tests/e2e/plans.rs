//! What is no reason to plan the cluster again.

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Service;
use kube::api::{Api, Patch};
use serde_json::json;
use testkit::{World, eventually, load_balancer};

use crate::LAZULI;

const TIMES: usize = 30;
/// For the plans that trail the first Service, and those after routine reads.
const SLACK: usize = 12;

#[tokio::test]
async fn heartbeats_and_our_own_status_writes_start_no_plan() -> Result<()> {
    let world = World::start().await?;
    let (api, controller) = (&world.api, world.start_controller(LAZULI, &[]).await?);
    let plans = async || anyhow::Ok(controller.metric(api, "lazuli_plans_total").await? as usize);
    api.apply_service(load_balancer("web", 80)).await?;
    api.wait_for_address("web").await?;
    eventually("the machines to join", async || {
        ensure!(world.writes().len() >= 7 && world.sim.is_idle(), "they have not");
        Ok(())
    })
    .await?;

    // Each wiped status is news. The write that restores it, and the heartbeat, are not.
    let before = plans().await?;
    let services = Api::<Service>::namespaced(api.client(), "default");
    let wipe = Patch::Merge(json!({"status": {"loadBalancer": {"ingress": null}}}));
    for _ in 0..TIMES {
        services.patch_status("web", &Default::default(), &wipe).await?;
        api.wait_for_address("web").await?;
        api.heartbeat("pool000000").await?;
    }
    let made = plans().await? - before;
    assert!((TIMES..TIMES + SLACK).contains(&made), "{made} plans");
    Ok(())
}
