//! The processes, each of which can be killed and starts again with nothing in memory, and the kubelets.

mod kubelets;
mod nodes;
mod scaling;
mod services;
mod volumes;

use std::time::Duration;

use reconcile::Policy;
use tokio::time::sleep;

pub use self::kubelets::run as kubelets;
pub use self::scaling::Resize;
pub use self::volumes::Volumes;
use crate::line;
use crate::world::World;

/// A loop that plans more often than this in one life is spinning.
const MOST_PLANS: u32 = 20_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Process {
    Controller,
    DiskDriver,
    Autoscaler,
}

impl Process {
    pub const ALL: [Self; 3] = [Self::Controller, Self::DiskDriver, Self::Autoscaler];
    pub const BY_LIKELIHOOD: [Self; 6] = [
        Self::Controller,
        Self::Controller,
        Self::Controller,
        Self::Controller,
        Self::DiskDriver,
        Self::Autoscaler,
    ];

    pub async fn supervise(self, world: World) {
        loop {
            let mut death = world.state().wires.start(self);
            let interlude = if self == Self::Controller { open_ledgers(&world) } else { None };
            let connecting = line::connect(&world, self, death.clone());
            let life = async {
                if let Ok(arm) = connecting.await {
                    world.state().set_unfinished(&format!("{self:?}"), None);
                    self.live(&world, arm).await;
                }
            };
            let down = tokio::select! {
                biased;
                Ok(down) = death.wait_for(Option::is_some) => down.unwrap_or_default(),
                () = sleep(interlude.unwrap_or_default()), if interlude.is_some() => Duration::ZERO,
                () = life => Duration::from_secs(1),
            };
            {
                let state = &mut *world.state();
                state.counts.kills += 1;
                state.checker.note(|| format!("{self:?} is killed"));
                state.set_unfinished(&format!("{self:?}"), Some("it is down".into()));
            }
            sleep(down).await;
        }
    }

    async fn live(self, world: &World, arm: arm::Client) {
        match self {
            Self::Controller => {
                tokio::join!(biased; services::run(world, arm.clone()), nodes::run(world, arm));
            }
            Self::DiskDriver => volumes::run(world, arm).await,
            Self::Autoscaler => scaling::run(world, arm).await,
        }
    }
}

/// Returns how long this life of the controller lasts, if it has to do without its ledgers.
fn open_ledgers(world: &World) -> Option<Duration> {
    if world.state().leases.begin_life() {
        let azure = world.sim.dump();
        world.state().checker.ledger_lost(&azure);
    }
    world.state().leases.interlude()
}

fn policy(world: &World) -> Policy {
    let mut policy = Policy::default();
    if world.state().wires.sabotage == Some(line::Sabotage::ReleaseTheBrake) {
        policy.brake_percent = 100;
    }
    policy.orphan_grace = Some(Duration::from_secs(30));
    policy
}
