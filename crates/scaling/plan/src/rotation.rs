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
    /// None is in a Service's pool that can be drained.
    Absent,
    Down,
    In,
}

impl Rotation {
    pub fn of(leavers: &[Leaver], balancers: &[LoadBalancer]) -> Self {
        let in_balancer = |balancer: &LoadBalancer| {
            let all = &balancer.properties;
            let is_a_services = |pool: &&Pool| {
                let mut rules =
                    all.rules.iter().filter(|it| pool.name == it.properties.pool_name());
                rules.any(|it| ServiceId::in_name(&it.name).is_some())
                    && all.honours_admin_state(&pool.name)
            };
            let members =
                all.pools.iter().filter(is_a_services).flat_map(|it| it.properties.members.iter());
            // A write that is still running shows what it asks for.
            let is_in_effect = State::of(&all.state) == State::Succeeded;
            let state = |it: &PoolMember| match it.properties.admin_state() {
                AdminState::Down if is_in_effect => Self::Down,
                _ => Self::In,
            };
            members.filter(|it| leavers.iter().any(|leaver| leaver.is(it))).map(state).max()
        };
        balancers
            .iter()
            .filter(|it| !it.is_basic())
            .filter_map(in_balancer)
            .max()
            .unwrap_or(Self::Absent)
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
