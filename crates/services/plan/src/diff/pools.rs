//! The writes that bring Nodes into backend pools and out of them.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use azure::config::PoolType;
use azure::model::{Interface, Link, Pool, State, Vm};
use azure::{Kind, ResourceId, Scope};
use foldhash::HashMap;
use reconcile::{
    Action, Blocked, Family, Notice, Precondition, ServiceId, Step, Write, brake, refuse, wait,
};
use serde_json::json;

use super::findings::Differ;
use super::machines::{MachineEdits, read_members, read_models};
use crate::adopt::backend_port;
use crate::assign::{Assignment, Target, read_private_links};
use crate::node::Node;
use crate::observe::{ObservedBalancer, ObservedRule};
use crate::parse::Ports;
use crate::pools::{Fill, Member, NodeAddresses, PoolMembership, Pools};
use crate::security_rule::{Shape, Verdict};

const HELD: &str = "many Nodes vanished while their machines run, so the brake keeps them in the \
                    backend pool; see --brake-percent";

pub fn diff<'a>(
    differ: &mut Differ<'_, 'a>,
    pools: &'a Pools<'a>,
    machines: &mut MachineEdits<'a>,
) {
    let has_no_nodes = differ.input.cluster.joining_nodes().next().is_none();
    let no_nodes = has_no_nodes
        .then(|| ("UnAvailableLoadBalancer", "there is no Node to send its traffic to".into()));
    let held = (pools.departures.verdict.held() > 0).then(|| (brake::REASON, HELD.to_owned()));
    for pool in pools.all.values().filter(|pool| !pool.is_pre_configured) {
        let filled = pool.observed.map_or(Ok(()), |(balancer, observed)| {
            let nodes = &pools.addresses;
            let mut filler = Filler { differ, machines, nodes, pool, balancer, observed };
            match filler.differ.input.config.pool_type {
                _ if !filler.is_open() => Ok(()),
                PoolType::NodeIp => filler.by_address(),
                PoolType::NodeIpConfiguration => filler.by_interface(),
            }
        });
        let failure = match pool.is_read.clone().and(filled) {
            Err(Blocked::Refuse(problem)) => Some(("UpdateLoadBalancerFailed", problem.message)),
            _ => None,
        };
        for (reason, message) in failure.iter().chain(&no_nodes).take(1).chain(&held) {
            pool.users.iter().for_each(|user| differ.warn(*user, reason, message.clone()));
        }
    }
    for leaver in &pools.departures.leavers {
        machines.edit(leaver.member, leaver.node).leave.extend(leaver.pools.iter().cloned());
    }
    for balancer in &differ.input.network.balancers {
        if !machines.is_emptying(balancer.id()) {
            reapply_failed_nics(differ, balancer, machines);
        }
    }
}

struct Filler<'f, 'v, 'a> {
    differ: &'f mut Differ<'v, 'a>,
    machines: &'f mut MachineEdits<'a>,
    pool: &'a PoolMembership<'a>,
    nodes: &'a NodeAddresses,
    balancer: &'a ObservedBalancer<'a>,
    observed: &'a Pool,
}

impl<'a> Filler<'_, '_, 'a> {
    fn is_open(&self) -> bool {
        let id = self.balancer.id();
        let is_being_deleted =
            self.differ.input.observed.pending.get(id).is_some_and(|it| it.deletes);
        !(is_being_deleted
            || self.machines.is_emptying(id)
            || self.balancer.state() == State::Deleting)
    }

    /// The Services that wait for the pool's first member.
    fn waiting(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        let waiting =
            if self.pool.fill < Fill::Confirmed { self.pool.users.clone() } else { Vec::new() };
        waiting.into_iter()
    }

    /// Tells whether the deny entries of the pool's rules are in place on a machine's addresses.
    fn is_guarded(&self) -> impl Fn(&[IpAddr]) -> bool + use<'a> {
        let input = self.differ.input;
        let (group, family) = (input.network.group(), self.pool.family);
        // `None` leaves it to the entries that other Nodes have.
        let denies = |it: &Assignment<'_>| {
            let is_built = it.target().is_some_and(|it| it.is_built_on(&self.pool.balancer));
            let may_deny = || {
                input.hides_entries_for_now()
                    || it.claim.denies
                    || it.service().versions().any(|it| it.access.denies_others)
            };
            // A security group that cannot be read does not show those.
            let denies = it.denies_on(&self.pool.balancer, self.pool.fill < Fill::Changing)
                || (!is_built && input.network.security_group.is_err() && may_deny());
            (denies || is_built).then_some(denies)
        };
        let users = self.differ.services.iter();
        let is_being_written =
            |it: &&Assignment<'_>| it.observed.pending.contains(&self.balancer.id());
        let coming = users
            .clone()
            .filter(is_being_written)
            .filter_map(Assignment::target)
            .flat_map(Target::rules);
        let denying: HashMap<_, _> = users.filter_map(|it| Some((it.id(), denies(it)?))).collect();
        let on_nodes = group.iter().flat_map(|it| &it.rules).filter(|it| {
            it.is_ours
                && it.denies()
                && it
                    .addresses
                    .iter()
                    .any(|it| Family::of(*it) == family && self.nodes.standing(*it).is_some())
        });
        let denied: Ports = on_nodes.filter_map(ObservedRule::ports).flatten().collect();
        let rules = self.balancer.resource.properties.rules.iter().chain(coming).filter(|it| {
            self.observed.name == it.properties.pool_name()
                && it.properties.floating_ip != Some(true)
        });
        let ports = rules.filter_map(|rule| {
            let asks = ServiceId::in_name(&rule.name).and_then(|it| denying.get(&it).copied());
            backend_port(rule).filter(|port| asks.unwrap_or_else(|| denied.contains(port)))
        });
        // The write under way may have the rules of settings that have since been edited.
        let written =
            self.differ.services.iter().filter(is_being_written).filter(|it| it.claim.denies);
        let ports = ports.chain(written.flat_map(|it| &it.claim.node_ports).copied());
        // A port has one set of entries, and the Service that asks for it decides.
        let asked =
            self.differ.progress.iter().flat_map(|it| &it.flows).filter(|it| it.is_on_nodes);
        let open =
            asked.filter(|it| !it.addresses.is_empty() && !it.shapes.iter().any(Shape::is_guard));
        let open: Ports = open.flat_map(|it| &it.ports).copied().collect();
        let shapes = Shape::for_ports(
            &Verdict::Deny,
            family,
            &ports.filter(|it| !open.contains(it)).collect(),
        );
        let group = group.filter(|it| it.in_effect.is_ok());
        move |addresses| {
            let addresses = addresses.iter().filter(|it| Family::of(**it) == family);
            let has = |shape| {
                addresses.clone().all(|it| {
                    group.is_some_and(|group| group.has(shape, *it) && !group.is_changing(*it))
                })
            };
            shapes.is_empty() || (addresses.clone().next().is_some() && shapes.iter().all(has))
        }
    }

    fn by_interface(&mut self) -> Step<()> {
        // NICs cannot join a pool that lists addresses.
        if !self.pool.listed.is_empty() {
            let mut body = self.observed.clone();
            (body.properties.members, body.properties.network) = ([].into_iter().collect(), None);
            return self.write(Action::Put(json!(body)), |write| {
                write.effect.left_pools.extend([write.target.clone()])
            });
        }
        if self.pool.joins.is_empty() || !self.pool.takes_members {
            return Ok(());
        }
        let (waiting, is_guarded) = (self.waiting(), self.is_guarded());
        for join in self.pool.joins.iter().filter(|it| is_guarded(&it.node.addresses)) {
            let edit = self.machines.edit(join.member, Some(join.node));
            edit.join.insert((join.slot, self.pool.id.clone()));
            edit.awaited_by.extend(waiting.clone());
        }
        Ok(())
    }

    /// Members change by a write to the pool, because what a write to the load balancer does to them is not documented.
    fn by_address(&mut self) -> Step<()> {
        let (pool, config) = (self.pool, self.differ.input.config);
        let (has_addresses, has_nics) = (!pool.listed.is_empty(), pool.has_nics());
        if has_nics && !has_addresses {
            self.check_no_private_link()?;
        }
        let view = &mut *self.differ.view;
        read_models(view).ok();
        read_members(view, self.observed)?;
        if has_nics && !has_addresses && config.migrate_to_ip_pools {
            let action = Action::Post("migrateToIpBased", json!({"pools": [self.observed.name]}));
            return self.write(action, |write| {
                (write.target, write.precondition) = (write.resource.clone(), Precondition::None)
            });
        }
        // Taking machines out while Azure turns them into addresses would lose them. Afterwards they may still name the pool.
        if config.migrate_to_ip_pools {
            view.at_rest(
                &self.differ.input.balancer_scope(),
                self.balancer.id(),
                self.balancer.state(),
            )?;
        }
        let waiting = self.waiting();
        let view = &mut *self.differ.view;
        let is_clear = self.machines.evict(view, |named| *named == pool.id, waiting);
        if has_nics {
            if is_clear {
                view.watch(&self.differ.input.balancer_scope(), &pool.id);
            }
            return wait(format!("taking the NICs out of {}", pool.id.short()));
        }
        let new = pool.members.iter().filter(|(_, it)| matches!(it, Cow::Owned(_)));
        let mut new: Vec<_> =
            new.filter(|_| pool.takes_members).map(|(address, _)| *address).collect();
        if !new.is_empty() && !self.is_guarded()(&new) {
            // Nodes that wait for their deny entries hold up a removal only if no other Node stays.
            let wanted = pool.nodes.iter().flatten().filter_map(|it| it.address(pool.family));
            if wanted.count() <= new.len() {
                return wait("restricting the Nodes before they take traffic");
            }
            new.clear();
        }
        let members =
            pool.members.iter().filter(|(_, it)| !new.is_empty() || matches!(it, Cow::Borrowed(_)));
        if new.is_empty() && members.clone().count() == pool.listed.len() {
            return Ok(());
        }
        let Some(vnet) = &config.vnet else {
            return refuse("vnetName must be set in the cloud configuration");
        };
        let mut body = self.observed.clone();
        body.properties.network.get_or_insert_with(|| Link::to(vnet.clone()));
        body.properties.members = members.map(|(_, it)| it.clone().into_owned()).collect();
        // Azure takes the network from the pool or from its members, not from both.
        body.properties
            .members
            .edit()
            .iter_mut()
            .for_each(|member| member.properties.network = None);
        let names = |pool: &Pool| -> BTreeMap<_, _> {
            pool.properties
                .members
                .iter()
                .map(|it| (it.properties.address(), it.name.to_string()))
                .collect()
        };
        let (before, after) = (names(self.observed), names(&body));
        self.write(Action::Put(json!(body)), |write| {
            let effect = &mut write.effect;
            effect.addresses.extend(new);
            for (these, others, pools) in [
                (&before, &after, &mut effect.left_pools),
                (&after, &before, &mut effect.joined_pools),
            ] {
                for (_, name) in these.iter().filter(|(address, _)| !others.contains_key(address)) {
                    effect.nodes.push(name.clone());
                    pools.insert(pool.id.clone());
                }
            }
        })
    }

    /// Azure refuses addresses to a load balancer with a private link service, so its NICs must stay.
    fn check_no_private_link(&mut self) -> Step<()> {
        for user in &self.pool.users {
            read_private_links(self.differ.view, self.differ.services[*user].observed)?;
        }
        let links = self.differ.input.network.private_links.iter().map(|it| it.resource);
        let mut own = links.filter(|link| {
            link.properties.frontends.iter().any(|it| it.id.is_inside(self.balancer.id()))
        });
        own.next().map_or(Ok(()), |link| {
            refuse(format!(
                "{} keeps its NICs, and Nodes neither join nor leave it: Azure has no pools of \
                 addresses beside {}",
                self.pool.id.short(),
                link.id.short()
            ))
        })
    }

    fn write(&mut self, action: Action, adjust: impl FnOnce(&mut Write)) -> Step<()> {
        let (scope, id, state) =
            (self.differ.input.balancer_scope(), self.balancer.id(), self.balancer.state());
        self.differ.view.at_rest(&scope, id, state)?;
        self.differ.view.in_effect(&scope, id, state)?;
        let mut write =
            Write::new(scope, id, &self.balancer.resource.etag, action).at(self.pool.id.clone());
        write
            .effect
            .awaited_by
            .extend(self.waiting().map(|it| self.differ.services[it].id().clone()));
        adjust(&mut write);
        self.differ.diff.writes.push(write);
        Ok(())
    }
}

/// A Failed NIC in any pool makes Azure refuse every write to that load balancer, until the NIC is sent again.
fn reapply_failed_nics<'a>(
    differ: &mut Differ<'_, 'a>,
    balancer: &'a ObservedBalancer<'a>,
    machines: &mut MachineEdits<'a>,
) {
    let (input, id) = (differ.input, balancer.id());
    let mut users = differ.services.iter().filter(|it| it.depends_on(input, id)).peekable();
    if users.peek().is_none() {
        return;
    }
    // The NICs' list can be minutes old.
    let mut strikes = users.filter_map(|it| input.memory.quarantine.strike(it.id(), id));
    if strikes.any(|strike| strike.problem.mentions("/networkInterfaces/")) {
        let links = balancer
            .resource
            .properties
            .pools
            .iter()
            .flat_map(|it| it.properties.interfaces.iter());
        let groups = links.filter(|it| it.id.is_under(Kind::INTERFACE)).map(|it| it.id.group());
        for group in groups.collect::<BTreeSet<_>>() {
            differ.view.watch(&Scope::Interfaces(group), id);
        }
    }
    let nics = differ.view.all::<Interface>(|scope| matches!(scope, Scope::Interfaces(_)));
    let failed = nics.map(Member::Nic).filter(|nic| nic.state() == State::Failed);
    for nic in failed.filter(|nic| nic.pools().any(|pool| pool.is_inside(id))) {
        if let Some(node) = node_with(differ, nic.id()) {
            let message = format!(
                "{} is Failed and blocks {}; it is being applied again",
                nic.id().short(),
                id.short()
            );
            differ
                .diff
                .node_notices
                .insert((node.name.clone(), Notice { reason: "ReapplyingFailedNIC", message }));
            machines.edit(nic, Some(node));
        }
    }
}

fn node_with<'a>(differ: &mut Differ<'_, 'a>, nic: &ResourceId) -> Option<&'a Node> {
    let has_it = |vm: &Vm| {
        let mut links = vm.properties.network_profile.iter().flat_map(|it| &*it.network_interfaces);
        links.any(|link| link.id == *nic)
    };
    let (input, view) = (differ.input, &mut *differ.view);
    input.cluster.nodes.values().find(|node| {
        let id = node.find_machine(view).ok().flatten();
        let id = id.filter(|id| id.is(Kind::VM) && id.is_in(&input.config.group));
        id.is_some_and(|id| view.machine(&id).is_ok_and(|vm| vm.is_some_and(has_it)))
    })
}
