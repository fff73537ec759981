//! One write for each pool, with all the admin states that change in it.

use azure::model::AdminState;
use reconcile::{Action, Write};
use serde_json::json;

use super::balancer::without_read_only_lists;
use super::findings::Differ;
use super::machines::MachineEdits;
use crate::names;
use crate::pools::StateChange;

pub fn diff(differ: &mut Differ<'_, '_>, changes: &[StateChange<'_>], machines: &MachineEdits<'_>) {
    for StateChange { balancer, pool, members, records } in changes {
        let (scope, id, state) = (differ.input.balancer_scope(), balancer.id(), balancer.state());
        let view = &mut *differ.view;
        let is_free =
            view.at_rest(&scope, id, state).and_then(|()| view.in_effect(&scope, id, state));
        if is_free.is_err() || machines.is_emptying(id) {
            continue;
        }
        let mut body = (*pool).clone();
        without_read_only_lists(&mut body);
        let has_network = body.properties.network.is_some();
        for (position, member) in body.properties.members.edit().iter_mut().enumerate() {
            members.get(&position).inspect(|(state, _)| member.properties.set_admin_state(*state));
            // Azure takes the network from the pool or from its members, not from both.
            member.properties.network.take_if(|_| has_network);
        }
        let write = Write::new(scope, id, &balancer.resource.etag, Action::Put(json!(body)));
        let mut write = write.at(names::pool_id(id, &pool.name));
        (write.effect.is_urgent, write.effect.records) = (true, records.clone());
        for (state, node) in members.values().filter_map(|(state, node)| Some((state, (*node)?))) {
            write.effect.nodes.push(node.name.clone());
            write.effect.drained.insert(node.name.clone(), *state == AdminState::Down);
        }
        differ.diff.writes.push(write);
    }
}
