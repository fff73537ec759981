use super::world::*;
use crate::pools::{Fill, PoolMembership};

fn of_pool<T>(world: &World, look: impl FnOnce(&PoolMembership<'_>) -> T) -> T {
    world.stages(|it| look(it.pools.all.values().next().unwrap()))
}

#[test]
fn a_pool_takes_members_only_once_a_rule_uses_it_and_is_full_only_once_they_show() {
    let mut world = World::new();
    world.apply("1", &[80], &[]);
    let mut seen = Vec::new();
    for _ in 0..10 {
        seen.push(of_pool(&world, |it| (it.takes_members, it.fill)));
        world.step();
    }
    seen.dedup();
    assert_eq!(seen, [(false, Fill::Coming), (true, Fill::Coming), (true, Fill::Confirmed)]);
}

#[test]
fn a_member_whose_node_has_gone_is_leaving_until_azure_no_longer_lists_it() {
    let mut world = World::serving(&[80], &[NO_FLOAT]);
    let backends = |world: &World| {
        of_pool(world, |it| {
            it.backends.as_ref().map(|it| (it.serving.clone(), it.leaving.clone())).unwrap()
        })
    };
    let (_, gone) = world.cluster.nodes.pop_last().unwrap();
    let staying = world.cluster.nodes.values().next().unwrap().addresses.to_vec();
    assert_eq!(backends(&world), (staying.clone(), gone.addresses.to_vec()));
    world.settle();
    assert_eq!(backends(&world), (staying, Vec::new()));
}
