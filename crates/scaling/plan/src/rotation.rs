//! Whether a load balancer still sends new connections to machines that are about to be deleted.

use azure::ResourceId;
use azure::model::{AdminState, LoadBalancer, Pool, PoolMember, State};
use reconcile::ServiceId;

pub struct Leaver {
    pub machine: ResourceId,
    /// Its Node's name, which is also its name in a pool of addresses.
    pub node: String,
    /// A VM's NICs. An instance's lie within its own ID.
    pub interfaces: Vec<ResourceId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rotation {
    /// The cluster has no Service with a load balancer.
    NoService,
    /// Each member that can be drained is, or has left.
    Out,
    In,
}

impl Rotation {
    pub fn of(leavers: &[Leaver], balancers: &[LoadBalancer]) -> Self {
        let in_balancer = |balancer: &LoadBalancer| {
            let all = &balancer.properties;
            let of_services = all.rules.iter().filter(|it| ServiceId::in_name(&it.name).is_some());
            of_services.clone().next()?;
            let can_drain = |pool: &&Pool| {
                of_services.clone().any(|it| pool.name == it.properties.pool_name())
                    && all.honours_admin_state(&pool.name)
                    && !balancer.is_basic()
            };
            let members =
                all.pools.iter().filter(can_drain).flat_map(|it| it.properties.members.iter());
            // A write that is still running shows what it asks for.
            let is_in_effect = State::of(&all.state) == State::Succeeded;
            let mut own = members.filter(|it| leavers.iter().any(|leaver| leaver.is(it)));
            let is_out =
                own.all(|it| is_in_effect && it.properties.admin_state() == AdminState::Down);
            Some(if is_out { Self::Out } else { Self::In })
        };
        balancers.iter().filter_map(in_balancer).max().unwrap_or(Self::NoService)
    }
}

impl Leaver {
    fn is(&self, member: &PoolMember) -> bool {
        let mut own = self.interfaces.iter().chain([&self.machine]);
        match &member.properties.interface {
            Some(link) => own.any(|it| link.id.is_inside(it)),
            None => member.name == *self.node,
        }
    }
}
