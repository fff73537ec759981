//! The autoscaler's provider, called as cluster-autoscaler calls it: once, with five seconds' patience.

use std::time::Duration;

use scaling_grpc::wire::cloud_provider_server::CloudProvider;
use scaling_grpc::wire::{self, Nothing};
use scaling_grpc::{Drain, Provider, Selection};
use tokio::time::{Instant, timeout, timeout_at};
use tonic::Request;

use crate::line::Sabotage;
use crate::world::{SCALE_SET, World};

const PATIENCE: Duration = Duration::from_secs(5);
const DRAIN: Drain = Drain { timeout: Duration::from_secs(10), period: Duration::from_secs(2) };
const PERIOD: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug)]
pub enum Resize {
    Grow,
    /// Remove the instance at this position.
    Shrink(usize),
}

pub async fn run(world: &World, arm: arm::Client) {
    let named = vec![format!("1:5:{SCALE_SET}").parse().unwrap()];
    let selection = Selection { named, ..Default::default() };
    let drain = if world.setting.has_leaving_nodes { DRAIN } else { Drain::default() };
    let provider = Provider::start(arm, world.config.clone(), selection, drain).unwrap();
    let mut news = world.news();
    loop {
        timeout(PATIENCE, provider.refresh(Request::new(Nothing {}))).await.ok();
        timeout(PATIENCE, drop_unmade(&provider)).await.ok();
        let size = timeout(PATIENCE, provider.node_group_target_size(query())).await;
        let size = size.ok().and_then(Result::ok).map(|it| it.into_inner().size as usize);
        // A deletion and a scale-up that are both being tried again leave the size as it was.
        let is_deleting = timeout(PATIENCE, is_deleting(&provider)).await.unwrap_or(true);
        {
            let state = &mut *world.state();
            let built = state.checker.instances().len();
            let wrong = (size != Some(built) || is_deleting)
                .then(|| format!("{size:?} for {built} instances"));
            state.set_unfinished("the autoscaler", wrong);
        }
        let next = Instant::now() + PERIOD;
        loop {
            let resize = world.state().resizes.pop();
            match resize {
                Some(resize) => {
                    world.state().set_unfinished("the autoscaler", Some("a resize".into()));
                    timeout(PATIENCE, ask(world, &provider, resize)).await.unwrap_or(())
                }
                None if timeout_at(next, news.changed()).await.is_err() => break,
                None => {}
            }
        }
    }
}

fn query() -> Request<wire::GroupQuery> {
    Request::new(wire::GroupQuery { id: SCALE_SET.into() })
}

async fn is_deleting(provider: &Provider) -> bool {
    let listed = provider.node_group_nodes(query()).await.map(|it| it.into_inner().instances);
    let mut statuses = listed.into_iter().flatten().filter_map(|it| it.status);
    statuses.any(|it| it.state() == wire::InstanceState::Deleting)
}

/// cluster-autoscaler deletes the instances that stand for a failed scale-up.
async fn drop_unmade(provider: &Provider) -> Option<()> {
    let instances = provider.node_group_nodes(query()).await.ok()?.into_inner().instances;
    for wire::Instance { id, .. } in instances.into_iter().filter(|it| !it.id.starts_with("azure:"))
    {
        let reason = ("k8s.io/cluster-autoscaler/fake-node-reason".into(), "create-error".into());
        let node = wire::Node { name: id.clone(), provider_id: id, annotations: [reason].into() };
        let removal = wire::Removal { id: SCALE_SET.into(), nodes: vec![node] };
        provider.node_group_delete_nodes(Request::new(removal)).await.ok()?;
    }
    Some(())
}

async fn ask(world: &World, provider: &Provider, resize: Resize) {
    let id = SCALE_SET.to_owned();
    let answer = match resize {
        Resize::Grow => {
            world.state().checker.may_grow();
            let delta =
                if world.state().wires.sabotage == Some(Sabotage::OrderTwice) { 2 } else { 1 };
            provider.node_group_increase_size(Request::new(wire::Resize { id, delta })).await
        }
        Resize::Shrink(position) => {
            let Some((name, machine)) = world.state().checker.may_remove(position) else { return };
            if world.setting.has_leaving_nodes {
                world.state().mark_leaving(&name, PERIOD);
                world.ring();
            }
            let node = wire::Node {
                provider_id: format!("azure://{machine}"),
                name,
                ..Default::default()
            };
            let removal = wire::Removal { id, nodes: vec![node] };
            provider.node_group_delete_nodes(Request::new(removal)).await
        }
    };
    world.state().checker.note(|| format!("{resize:?}: {:?}", answer.map(drop)));
}
