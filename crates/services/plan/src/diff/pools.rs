//! The writes that bring Nodes into backend pools and out of them.

use std::borrow::Cow;
use std::collections::BTreeMap;

use azure::config::PoolType;
use azure::model::{Link, Pool, State};
use reconcile::{Action, Blocked, Precondition, Step, Write, brake, refuse, wait};
use serde_json::json;

use super::failed_nics;
use super::findings::Differ;
use super::guard::Guard;
use super::machines::{MachineEdits, read_members, read_models};
use crate::assign::read_private_links;
use crate::observe::ObservedBalancer;
use crate::pools::{Fill, Join, Member, NodeAddresses, PoolMembership, Pools};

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
            failed_nics::reapply(differ, balancer, machines);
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
        !(self.differ.input.is_being_deleted(id)
            || self.machines.is_emptying(id)
            || self.balancer.state() == State::Deleting)
    }

    /// The Services that wait for the pool's first member.
    fn waiting(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        let waiting =
            if self.pool.fill < Fill::Confirmed { self.pool.users.clone() } else { Vec::new() };
        waiting.into_iter()
    }

    fn guard(&self) -> Guard<'a> {
        Guard::new(self.differ, self.nodes, self.pool, self.balancer, self.observed)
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
        let (waiting, guard) = (self.waiting(), self.guard());
        let is_guarded = |it: &&Join<'_>| {
            let mut addresses = it.node.addresses.clone();
            addresses.extend(it.member.address(self.pool.family));
            guard.is_in_place_on(&addresses)
        };
        // Azure takes no new NIC into a Failed load balancer, whose repair may need that NIC sent as it is.
        let is_failed = self.balancer.state() == State::Failed;
        let is_taken = |it: &&Join<'_>| !(is_failed && matches!(it.member, Member::Nic(_)));
        for join in self.pool.joins.iter().filter(is_taken).filter(is_guarded) {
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
        if !new.is_empty() && !self.guard().is_in_place_on(&new) {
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
