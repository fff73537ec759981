//! Which members of a pool get the admin state `Down`, because their Nodes are leaving.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use azure::ResourceId;
use azure::config::Sku;
use azure::model::{AdminState, Pool, PoolMember};
use foldhash::{HashMap, HashSet};
use reconcile::{Blocked, Notice, Step, View};

use super::by_interface::machine_of;
use super::member::Member;
use super::membership::{Fill, PoolMembership};
use crate::assign::Assignment;
use crate::input::Input;
use crate::names;
use crate::node::{Membership, Node};
use crate::observe::ObservedBalancer;

#[derive(Default)]
pub struct Drains<'a> {
    pub changes: Vec<StateChange<'a>>,
    /// The ledger's keys of the members that we have set Down, or may have.
    pub recorded: BTreeSet<String>,
    pub notices: BTreeSet<(String, Notice)>,
}

/// The members of one pool whose admin state is to change, by their positions.
pub struct StateChange<'a> {
    pub balancer: &'a ObservedBalancer<'a>,
    pub pool: &'a Pool,
    pub members: BTreeMap<usize, (AdminState, Option<&'a Node>)>,
    /// The keys that the ledger gains with this write.
    pub records: Vec<String>,
}

/// What a pool lists a Node as.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Listed {
    Address(IpAddr),
    /// An instance, or a VM's NIC.
    Machine(ResourceId),
}

struct Seat<'a> {
    position: usize,
    key: String,
    node: Option<&'a Node>,
    state: AdminState,
    is_recorded: bool,
}

/// Whether Azure honours an admin state in this pool, and it is ours to set.
pub fn is_possible(input: Input<'_>, pool: &PoolMembership<'_>) -> bool {
    is_offered(input, pool) && !input.memory.lacks_ledger
}

fn is_offered(input: Input<'_>, pool: &PoolMembership<'_>) -> bool {
    let takes_states = |(balancer, it): (&ObservedBalancer<'_>, &Pool)| {
        balancer.resource.properties.honours_admin_state(&it.name)
    };
    input.memory.policy.drains
        && input.config.sku == Sku::Standard
        && !input.config.azure_stack
        && !pool.is_pre_configured
        && pool.observed.is_some_and(takes_states)
}

pub fn find<'a>(
    input: Input<'a>,
    view: &mut View<'a>,
    services: &[Assignment<'a>],
    used: &BTreeMap<ResourceId, PoolMembership<'a>>,
) -> Drains<'a> {
    let mut drains = Drains::default();
    let ours = &input.memory.ledger.drained;
    if ours.is_empty() && !input.cluster.nodes.values().any(|it| it.is_leaving) {
        return drains;
    }
    let (nodes, are_known) = nodes_as_listed(input, view, used);
    // A pool that has lost its last Service may still have members that we set Down.
    for balancer in &input.network.balancers {
        let is_at_rest = !view.is_pending(balancer.id()) && !balancer.state().is_busy();
        for pool in balancer.resource.properties.pools.iter() {
            let seat = |(position, member): (usize, &PoolMember)| {
                let listed = Listed::of(member)?;
                let key = format!("{}/{}/{listed}", balancer.id().name(), pool.name);
                let (key, node) = (key.to_ascii_lowercase(), nodes.get(&listed).copied());
                let state = member.properties.admin_state();
                Some(Seat { position, is_recorded: ours.contains(&key), key, node, state })
            };
            let seats: Vec<_> =
                pool.properties.members.iter().enumerate().filter_map(seat).collect();
            let used = used.get(&names::pool_id(balancer.id(), &pool.name));
            // The members that would go on serving may be on their way out.
            let may_shrink = used.is_some_and(|it| it.has_nics() && it.fill < Fill::Confirmed);
            let down = match used {
                Some(used) if is_offered(input, used) => {
                    let pool = UsedPool { input, services, used, seats: &seats };
                    are_known.clone().and_then(|()| pool.down(&mut drains.notices)).ok()
                }
                _ => Some(BTreeSet::new()),
            };
            let scope = input.balancer_scope();
            let mut is_fresh = |why| {
                view.confirm(&scope, &format!("{why} {}/{}", balancer.id(), pool.name)).is_ok()
            };
            let mut change =
                StateChange { balancer, pool, members: BTreeMap::new(), records: Vec::new() };
            for seat in seats.into_iter().filter(Seat::is_ours) {
                let is_down = seat.state == AdminState::Down;
                // Until enough is known to decide, each member stays as it is.
                let goes_down = down.as_ref().map_or(is_down, |it| it.contains(&seat.position));
                // A write whose end we did not see may have landed.
                let is_kept =
                    seat.is_recorded && (is_down || !is_at_rest || !is_fresh("the record of"));
                match (is_down, goes_down) {
                    (true, false) => {
                        change.members.insert(seat.position, (AdminState::None, seat.node));
                    }
                    // An operator may have set it Down since the last read, and it would then pass for ours.
                    (false, true) if !may_shrink && is_fresh("the drain of") => {
                        change.members.insert(seat.position, (AdminState::Down, seat.node));
                        change.records.extend((!is_kept).then(|| seat.key.clone()));
                    }
                    _ => {}
                }
                drains.recorded.extend(is_kept.then_some(seat.key));
            }
            drains.changes.extend((!change.members.is_empty()).then_some(change));
        }
    }
    drains
}

/// The second part passes unless a list of machines is yet to be read.
fn nodes_as_listed<'a>(
    input: Input<'a>,
    view: &mut View<'a>,
    used: &BTreeMap<ResourceId, PoolMembership<'a>>,
) -> (HashMap<Listed, &'a Node>, Step<()>) {
    let (mut nodes, mut are_known) = (HashMap::default(), Ok(()));
    let has_nics = used.values().any(PoolMembership::has_nics);
    // A new Node may have the address of one that is gone in all but name, and comes last to win.
    let (going, staying): (Vec<_>, Vec<_>) =
        input.cluster.nodes.values().partition(|it| it.is_leaving);
    for node in going.into_iter().chain(staying) {
        nodes.extend(node.addresses.iter().map(|it| (Listed::Address(*it), node)));
        if !has_nics || node.machine().is_some_and(|it| !it.is_in(&input.config.group)) {
            continue;
        }
        match machine_of(view, node)
            .and_then(|vm| vm.map_or(Ok(None), |vm| Member::of_machine(view, vm)))
        {
            Ok(member) => nodes.extend(member.map(|it| (Listed::Machine(it.id().clone()), node))),
            Err(wait @ Blocked::Wait(_)) => are_known = Err(wait),
            Err(Blocked::Refuse(_)) => {}
        }
    }
    (nodes, are_known)
}

struct UsedPool<'p, 'a> {
    input: Input<'a>,
    services: &'p [Assignment<'a>],
    used: &'p PoolMembership<'a>,
    seats: &'p [Seat<'a>],
}

impl UsedPool<'_, '_> {
    /// The positions of the members that should be Down by our doing.
    fn down(&self, notices: &mut BTreeSet<(String, Notice)>) -> Step<BTreeSet<usize>> {
        let wanted: HashSet<_> = self.used.nodes.clone()?.into_iter().map(|it| &*it.name).collect();
        let others = self.seats.iter().filter(|it| it.is_ours() || it.state != AdminState::Down);
        let stays = |it: &&Node| wanted.contains(&*it.name) || it.membership == Membership::AsIs;
        let serving = others
            .filter_map(|it| it.node)
            .filter(|it| it.is_ready && !it.is_leaving)
            .filter(stays);
        let serving: HashSet<_> = serving.map(|it| &*it.name).collect();
        let at_risk = self.local_services_without(&serving);
        let mut down = BTreeSet::new();
        for seat in self.seats.iter().filter(|it| it.is_ours()) {
            // A Node is often deleted before its machine.
            if !seat.node.map_or(seat.is_recorded, |it| it.is_leaving) {
                continue;
            }
            let Some(why) = self.why_spared(seat, &serving, &at_risk) else {
                down.insert(seat.position);
                continue;
            };
            let message =
                format!("it is leaving, but is not drained from {}: {why}", self.used.id.short());
            let told = seat.node.filter(|it| it.is_ready).map(|it| it.name.clone());
            notices.extend(told.map(|name| (name, Notice { reason: "NotDrained", message })));
        }
        Ok(down)
    }

    /// The pool's `Local` Services that have no ready endpoint on any of these Nodes, as far as is known.
    fn local_services_without(&self, serving: &HashSet<&str>) -> Vec<&str> {
        let users = self.used.users.iter().map(|it| &self.services[*it]);
        let is_local = |it: &&Assignment<'_>| {
            it.service().is_local() || it.target().is_some_and(|it| it.desired().is_local)
        };
        let is_served = |key: &&str| {
            let ready = self.input.cluster.ready_endpoints.as_ref().and_then(|it| it.get(*key));
            ready.is_some_and(|nodes| nodes.iter().any(|it| serving.contains(&**it)))
        };
        users
            .filter(is_local)
            .map(|it| it.service().key.as_str())
            .filter(|it| !is_served(it))
            .collect()
    }

    fn why_spared(
        &self,
        seat: &Seat<'_>,
        serving: &HashSet<&str>,
        at_risk: &[&str],
    ) -> Option<String> {
        let cluster = self.input.cluster;
        let hosts = |key: &&&str| {
            cluster
                .endpoints
                .get(**key)
                .zip(seat.node)
                .is_some_and(|(all, it)| all.contains(&it.name))
        };
        if self.input.memory.lacks_ledger && seat.state != AdminState::Down {
            Some("the controller cannot get, create and update its ledger's Leases, and so could not undo it".into())
        } else if serving.is_empty() {
            Some("no other member serves".into())
        } else if cluster.ready_endpoints.is_some() {
            at_risk
                .iter()
                .find(hosts)
                .map(|it| format!("no other member has a ready endpoint of {it}"))
        } else {
            // A process that has just started has no reason yet to undo what an earlier one decided.
            let unknown = at_risk.first().filter(|_| seat.state != AdminState::Down);
            unknown.map(|it| {
                format!(
                    "the endpoints of {it} are unknown, since EndpointSlices have not been listed"
                )
            })
        }
    }
}

impl Seat<'_> {
    /// Any other state is an operator's.
    fn is_ours(&self) -> bool {
        self.state == AdminState::None || (self.state == AdminState::Down && self.is_recorded)
    }
}

impl Listed {
    fn of(member: &PoolMember) -> Option<Self> {
        let machine = || Member::id_behind(&member.properties.interface.as_ref()?.id);
        member.properties.address().map(Self::Address).or_else(|| machine().map(Self::Machine))
    }
}

impl std::fmt::Display for Listed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Machine(id) => f.write_str(id.short()),
        }
    }
}
