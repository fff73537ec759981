//! The wait before a Node's machine is deleted: for the controller to drain it, and for its connections to end.

use std::sync::Arc;
use std::time::Duration;

use azure::model::{LoadBalancer, Vm};
use azure::{Kind, ResourceId, Scope};
use scaling_plan::{Leaver, Rotation};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use crate::provider::Shared;

const READ_EVERY: Duration = Duration::from_secs(2);

/// With both at zero nothing is read, and nothing waits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Drain {
    /// The longest wait for Azure to show a machine's pool members as Down.
    pub timeout: Duration,
    /// The wait after that.
    pub period: Duration,
}

/// The load balancers as last read, so that all deletions that wait share one read.
#[derive(Default)]
pub struct Balancers(Mutex<Option<(Instant, Arc<[LoadBalancer]>)>>);

impl Shared {
    /// It always returns, whatever becomes of the drain.
    pub async fn await_drain(&self, leavers: Vec<Leaver>) {
        if leavers.is_empty() || self.drain == Drain::default() {
            return;
        }
        let nodes = Vec::from_iter(leavers.iter().map(|it| it.node.as_str())).join(", ");
        match timeout(self.drain.timeout, self.out_of_rotation(leavers)).await {
            Ok(Ok(false)) => return,
            Ok(Ok(true)) => {
                info!(nodes, period = ?self.drain.period, "drained: waiting for connections to end")
            }
            Ok(Err(error)) => {
                warn!(nodes, %error, "cannot see the drain, which takes Microsoft.Network/loadBalancers/read");
            }
            Err(_) if self.drain.timeout.is_zero() => {}
            Err(_) => {
                return warn!(nodes, "not drained within --drain-timeout: deleting all the same");
            }
        }
        sleep(self.drain.period).await;
    }

    /// Returns whether they can have connections. Only a missing right is an error.
    async fn out_of_rotation(&self, mut leavers: Vec<Leaver>) -> arm::Result<bool> {
        loop {
            match self.rotation(&mut leavers).await {
                Ok(Rotation::NoService) => return Ok(false),
                Ok(Rotation::Out) => return Ok(true),
                Ok(Rotation::In) => {}
                Err(error) if error.kind() == arm::ErrorKind::Denied => return Err(error),
                Err(error) => warn!(%error, "cannot read the state of the drain"),
            }
            sleep(READ_EVERY).await;
        }
    }

    async fn rotation(&self, leavers: &mut [Leaver]) -> arm::Result<Rotation> {
        let balancers = self.balancers().await?;
        let is_unread = |it: &&mut Leaver| it.machine.is(Kind::VM) && it.interfaces.is_empty();
        for leaver in leavers.iter_mut().filter(is_unread).filter(|_| !balancers.is_empty()) {
            let vm = arm::if_present(self.arm.get::<Vm>(&leaver.machine).await)?;
            leaver.interfaces = vm.iter().flat_map(interfaces).collect();
        }
        Ok(Rotation::of(leavers, &balancers))
    }

    async fn balancers(&self) -> arm::Result<Arc<[LoadBalancer]>> {
        let mut last = self.balancers.0.lock().await;
        if let Some((_, balancers)) = last.as_ref().filter(|(at, _)| at.elapsed() < READ_EVERY) {
            return Ok(balancers.clone());
        }
        let path = Scope::Balancers(self.config.load_balancer_group.clone()).path();
        let (started, path) = (Instant::now(), path.unwrap_or_default());
        let listed = self.arm.list::<LoadBalancer>(&path, &[]).await?;
        Ok(last.insert((started, listed.items.into())).1.clone())
    }
}

fn interfaces(vm: &Vm) -> impl Iterator<Item = ResourceId> {
    let links = vm.properties.network_profile.iter().flat_map(|it| &*it.network_interfaces);
    links.map(|link| link.id.clone())
}
