//! The scenarios about node groups.

use anyhow::{Result, ensure};
use serde_json::json;
use sim::cluster::{Cluster, compute_id};
use testkit::autoscaler::{Caller, node};
use testkit::eventually;

use super::trial::Trial;

const INSTANCES: usize = 100;

/// From the start of `lazuli autoscaler` to the end of its first loop, or else the `repeats` that follow it.
pub async fn refresh(trial: &mut Trial<'_>, groups: usize, repeats: usize) -> Result<()> {
    let world = trial.world;
    let names: Vec<_> = (0..groups).map(|number| format!("set{number}")).collect();
    let cluster = names.iter().fold(Cluster::new(), |all, name| all.scale_set(name, INSTANCES));
    world.sim.seed(cluster.resources())?;
    // A loaded machine can take longer than the usual minute over the repeats.
    world.edit_cloud_config(|config| config["vmssCacheTTL"] = json!(300))?;
    let flags: Vec<_> = names.iter().map(|name| format!("--nodes=0:200:{name}")).collect();
    let flags: Vec<_> = flags.iter().map(String::as_str).collect();

    trial.start_clock().await?;
    let (process, port) = world.start_autoscaler(trial.binary, &flags).await?;
    trial.adopt(process);
    let mut caller = Caller::new(port, None)?;
    eventually("every group", async || {
        ensure!(caller.groups().await?.len() == groups, "some are unread");
        Ok(())
    })
    .await?;
    one_loop(&mut caller).await?;
    if repeats > 0 {
        trial.start_clock().await?;
    }
    for _ in 0..repeats {
        one_loop(&mut caller).await?;
    }
    trial.stop_clock();
    Ok(())
}

/// The calls of one loop of cluster-autoscaler, which asks about every Node.
async fn one_loop(caller: &mut Caller) -> Result<()> {
    for group in caller.groups().await? {
        let (size, running) = (caller.size(&group).await?, caller.running(&group).await?);
        ensure!((size, running.len()) == (INSTANCES as i32, INSTANCES), "{group} has size {size}");
        let set = compute_id(&format!("virtualMachineScaleSets/{group}"));
        let questions = (0..INSTANCES).map(|number| {
            let (mut caller, id) =
                (caller.clone(), format!("azure://{set}/virtualMachines/{number}"));
            async move { caller.group_of(node("node", &id)).await }
        });
        let answers = futures::future::try_join_all(questions).await?;
        ensure!(answers.iter().all(|answer| *answer == group), "{group} disowns a Node");
    }
    Ok(())
}
