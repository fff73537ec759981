//! The calls of `externalgrpc`. None waits past its deadline, and none drops work by giving up.

use std::sync::Arc;

use scaling_plan::{GPU_LABEL, OrderId};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};
use tonic::{Request, Response, Status};
use tracing::warn;

use crate::attempt::{Verdict, deadline};
use crate::error::{Error, Result};
use crate::provider::Handle;
use crate::wire::cloud_provider_server::CloudProvider;
use crate::wire::{self, Nothing};
use crate::{Provider, convert, options};

const GPU_TYPES: [&str; 4] = ["a100", "k80", "p100", "v100"];

type Answer<T> = std::result::Result<Response<T>, Status>;

impl Provider {
    /// Runs `work` to its end, and returns its output if that comes by the deadline.
    async fn within<T: Send + 'static>(
        &self,
        deadline: Instant,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Option<T> {
        let (sender, receiver) = oneshot::channel();
        self.0.spawn(async move { drop(sender.send(work.await)) });
        timeout_at(deadline, receiver).await.ok()?.ok()
    }

    /// Gives the first reading a moment, and returns the call's deadline.
    async fn arrive(&self) -> Instant {
        let deadline = deadline();
        let has_read_once = &self.0.readers.has_read_once;
        if timeout_at(deadline, has_read_once.wait()).await.is_err() {
            // Or one group that hangs would slow every call.
            has_read_once.set(()).ok();
        }
        deadline
    }

    async fn find(&self, id: &str) -> Result<(Arc<Handle>, Instant)> {
        let deadline = self.arrive().await;
        Ok((self.0.handle(id)?, deadline))
    }

    async fn increase(&self, wire::Resize { delta, id }: wire::Resize) -> Result<()> {
        let (handle, deadline) = self.find(&id).await?;
        let order = OrderId(fastrand::u32(..));
        handle.group().order(order, delta)?;
        let (verdict, answer) = Verdict::until(deadline);
        self.0.spawn(self.0.clone().grow(handle, order, verdict));
        answer.await
    }

    async fn decrease(&self, wire::Resize { delta, id }: wire::Resize) -> Result<()> {
        let (handle, deadline) = self.find(&id).await?;
        if delta < 0 {
            self.look_again(&handle, deadline).await;
        }
        Ok(handle.group().decrease(delta)?)
    }

    async fn delete(&self, wire::Removal { nodes, id }: wire::Removal) -> Result<()> {
        let (handle, deadline) = self.find(&id).await?;
        let nodes: Vec<_> = nodes.into_iter().map(convert::node).collect();
        if !handle.group().lists(&nodes) {
            self.look_again(&handle, deadline).await;
        }
        let (machines, leavers) = {
            let mut group = handle.group();
            let machines = group.doom(&nodes, apply::now())?;
            let leavers = group.hold_for_drain(&nodes, &machines);
            (machines, leavers)
        };
        if machines.is_empty() {
            return Ok(());
        }
        let ((verdict, answer), shared) = (Verdict::until(deadline), self.0.clone());
        self.0.spawn(async move {
            shared.await_drain(leavers).await;
            handle.group().end_drain(&machines);
            if handle.is_pool {
                shared.retire(handle, machines, verdict).await;
            } else {
                shared.shrink(handle, machines, verdict).await;
            }
        });
        answer.await
    }

    async fn look_again(&self, handle: &Arc<Handle>, deadline: Instant) {
        let (shared, handle) = (self.0.clone(), handle.clone());
        self.within(deadline, async move { shared.read_afresh(&handle).await }).await;
    }
}

fn done(call: &str, result: Result<()>) -> Answer<Nothing> {
    result.inspect_err(|error| warn!(call, %error, "refused"))?;
    Ok(Response::new(Nothing {}))
}

#[tonic::async_trait]
impl CloudProvider for Provider {
    /// Leaves out a group that has not been read: its errors would end the caller's whole loop.
    async fn node_groups(&self, _: Request<Nothing>) -> Answer<wire::Groups> {
        self.arrive().await;
        let groups = self.0.handles().into_iter().filter_map(|handle| {
            let group = handle.group();
            group.target().is_ok().then(|| convert::group(&group.spec))
        });
        Ok(Response::new(wire::Groups { groups: groups.collect() }))
    }

    async fn node_group_for_node(
        &self,
        query: Request<wire::NodeQuery>,
    ) -> Answer<wire::GroupOfNode> {
        self.arrive().await;
        let node = convert::node(query.into_inner().node.unwrap_or_default());
        let group = self.0.handles().into_iter().find_map(|handle| {
            let mut group = handle.group();
            group.claim(&node, apply::now()).then(|| convert::group(&group.spec))
        });
        Ok(Response::new(wire::GroupOfNode { group: Some(group.unwrap_or_default()) }))
    }

    async fn gpu_label(&self, _: Request<Nothing>) -> Answer<wire::GpuLabel> {
        Ok(Response::new(wire::GpuLabel { label: GPU_LABEL.into() }))
    }

    async fn get_available_gpu_types(&self, _: Request<Nothing>) -> Answer<wire::GpuTypes> {
        let types = GPU_TYPES.map(|model| (format!("nvidia-tesla-{model}"), Nothing {}));
        Ok(Response::new(wire::GpuTypes { types: types.into() }))
    }

    /// The caller is stopping. What it asked for goes on.
    async fn cleanup(&self, _: Request<Nothing>) -> Answer<Nothing> {
        Ok(Response::new(Nothing {}))
    }

    async fn refresh(&self, _: Request<Nothing>) -> Answer<Nothing> {
        self.within(deadline(), self.0.clone().refresh()).await;
        Ok(Response::new(Nothing {}))
    }

    async fn node_group_target_size(
        &self,
        query: Request<wire::GroupQuery>,
    ) -> Answer<wire::TargetSize> {
        let (handle, _) = self.find(&query.get_ref().id).await?;
        let size = handle.group().target().map_err(Error::from)?;
        Ok(Response::new(wire::TargetSize { size: convert::size(size) }))
    }

    async fn node_group_increase_size(&self, resize: Request<wire::Resize>) -> Answer<Nothing> {
        done("NodeGroupIncreaseSize", self.increase(resize.into_inner()).await)
    }

    async fn node_group_delete_nodes(&self, removal: Request<wire::Removal>) -> Answer<Nothing> {
        done("NodeGroupDeleteNodes", self.delete(removal.into_inner()).await)
    }

    async fn node_group_decrease_target_size(
        &self,
        resize: Request<wire::Resize>,
    ) -> Answer<Nothing> {
        done("NodeGroupDecreaseTargetSize", self.decrease(resize.into_inner()).await)
    }

    async fn node_group_nodes(&self, query: Request<wire::GroupQuery>) -> Answer<wire::Instances> {
        let (handle, _) = self.find(&query.get_ref().id).await?;
        let instances = handle.group().instances(apply::now()).map_err(Error::from)?;
        let instances = instances.into_iter().map(convert::instance).collect();
        Ok(Response::new(wire::Instances { instances }))
    }

    /// The caller passes over a group that answers Unimplemented. Any other error ends its loop.
    async fn node_group_template_node_info(
        &self,
        query: Request<wire::GroupQuery>,
    ) -> Answer<wire::Template> {
        let (handle, deadline) = self.find(&query.get_ref().id).await?;
        let lacking = |why: String| {
            warn!(group = %handle.name, why, "no template node");
            Status::unimplemented(format!("node group {} has no template node: {why}", handle.name))
        };
        let shape = handle.group().shape().cloned();
        let shape = shape.ok_or_else(|| lacking("nothing shows what its machines are".into()))?;
        let size = self.within(deadline, self.0.clone().size_of(shape.clone())).await.flatten();
        let predict = self.0.config.scaling.predict_labels;
        let node = shape.node(&handle.name, size.as_ref(), predict, fastrand::u32(..));
        Ok(Response::new(convert::template(node.map_err(lacking)?)))
    }

    async fn node_group_get_options(
        &self,
        query: Request<wire::OptionsQuery>,
    ) -> Answer<wire::GroupOptions> {
        let wire::OptionsQuery { id, defaults } = query.into_inner();
        let (handle, _) = self.find(&id).await?;
        let options =
            defaults.and_then(|defaults| options::of_group(defaults, handle.group().shape()));
        Ok(Response::new(wire::GroupOptions { options }))
    }
}
