//! Plans, applies the plan to a copy, and plans again, until nothing is left to do.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use azure::{ResourceId, Scope};
use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;
use reconcile::{Observed, Reads, ServiceId};
use serde_json::Value;
use services_plan::{Cluster, Memory, Node, Outcome, Plan, Report, Service, Settings};

use super::hosts::{Edited, Hosts};
use super::reach::Proxy;
use super::replica::Replica;
use super::{Request, Unassigned, status};
use crate::survey::{Azure, Objects};

/// A change takes a handful, and one more for each private endpoint connection that goes.
const MOST_ROUNDS: usize = 500;
/// Longer than the controller leaves a machine without a Node in a pool.
const GRACE: Duration = Duration::from_secs(20 * 60);
/// Longer than the brake makes a removal wait, which starts only after that.
const PATIENCE: Duration = Duration::from_secs(60);

/// Where a rehearsal's reads go.
pub trait Source {
    /// Adds a listing or a failed read for each scope.
    async fn fill(&mut self, scopes: Vec<Scope>, observed: &mut Observed);

    /// No scope covers it, since no planner needs it.
    async fn virtual_network(&self, _id: &ResourceId) -> Option<Value> {
        None
    }
}

impl Source for Azure {
    async fn virtual_network(&self, id: &ResourceId) -> Option<Value> {
        self.arm().get(id).await.ok()
    }

    async fn fill(&mut self, scopes: Vec<Scope>, observed: &mut Observed) {
        self.read_scopes(scopes.clone()).await;
        let read = self.observed();
        observed.zones.clone_from(&read.zones);
        for scope in scopes {
            observed
                .listings
                .extend(read.listings.get(&scope).map(|it| (scope.clone(), it.clone())));
            observed
                .failed_reads
                .extend(read.failed_reads.get(&scope).map(|it| (scope.clone(), it.clone())));
        }
    }
}

pub struct Rehearsal {
    pub settings: Settings,
    /// As it was before the first round.
    pub start: Cluster,
    pub replica: Replica,
    pub hosts: Option<Hosts>,
    pub unassigned: Unassigned,
    /// The last plans.
    pub plan: Plan,
    pub node_plan: nodes_plan::Plan,
    pub released: BTreeMap<ServiceId, Report>,
    /// Each address that the ledger has had for a Service, in any round.
    pub claimed: BTreeMap<ServiceId, BTreeSet<IpAddr>>,
    pub ledger_failure: Option<String>,
    pub proxies_before: BTreeMap<ServiceId, Proxy>,
    pub proxies: BTreeMap<ServiceId, Proxy>,
    /// It is read only if traffic may change.
    pub virtual_network: Option<Value>,
    /// What the Services in `cluster` are parsed from.
    objects: BTreeMap<ServiceId, core::Service>,
    cluster: Cluster,
    memory: Memory,
    asked: BTreeSet<Scope>,
    now: Instant,
}

impl Rehearsal {
    pub async fn play(request: Request, source: &mut impl Source) -> Result<Self> {
        let grace = GRACE.max(request.policy.orphan_grace.unwrap_or_default());
        let mut pauses = [grace, PATIENCE, PATIENCE].into_iter();
        let serves = request.services;
        let mut it = Self::new(request);
        for _ in 0..MOST_ROUNDS {
            let observed = &it.replica.observed;
            if serves {
                it.plan = services_plan::plan(&it.settings, &it.cluster, observed, &it.memory);
            }
            it.node_plan = it
                .hosts
                .iter()
                .map(|hosts| hosts.plan(observed, it.now))
                .next()
                .unwrap_or_default();
            if it.read(source).await? || it.act()? {
                continue;
            }
            let Some(later) = pauses.next().and_then(|pause| it.now.checked_add(pause)) else {
                let is_quiet = it.replica.touched.is_empty() && it.proxies == it.proxies_before;
                if let Some(id) = it.settings.config.vnet.as_ref().filter(|_| serves && !is_quiet) {
                    it.virtual_network = source.virtual_network(id).await;
                }
                return Ok(it);
            };
            it.now = later;
            it.memory.learn(&it.plan, later);
        }
        let writes = it.plan.writes.iter().chain(&it.node_plan.write);
        let resources: Vec<_> = writes.map(|write| write.resource.short()).collect();
        bail!("the plan does not settle: it keeps changing {}", resources.join(", "))
    }

    fn new(request: Request) -> Self {
        let Request { settings, policy, services, nodes, selected, objects, unassigned, proxies } =
            request;
        let mut cluster = objects.cluster(&settings.config);
        cluster.services.retain(|_, _| services);
        let is_left_out = |node: &&_| {
            selected
                .as_ref()
                .is_some_and(|it| !it.contains(&ResourceExt::uid(*node).unwrap_or_default()))
        };
        for node in objects.nodes.iter().filter(is_left_out) {
            cluster.nodes.remove(&node.name_any());
        }
        let Objects { services, nodes: hosts, ledgers, .. } = objects;
        let by_id = |it: core::Service| Some((ServiceId::from_uid(&it.uid()?), it));
        Self {
            hosts: nodes.map(|nodes| Hosts::new(nodes, policy, hosts, selected, &ledgers)),
            memory: ledgers.service_memory(policy),
            ledger_failure: ledgers.failure,
            claimed: BTreeMap::new(),
            proxies_before: proxies,
            proxies: Proxy::of_each(&services),
            virtual_network: None,
            objects: services.into_iter().filter_map(by_id).collect(),
            start: cluster.clone(),
            replica: Replica::default(),
            plan: Plan::default(),
            node_plan: Default::default(),
            released: BTreeMap::new(),
            asked: BTreeSet::new(),
            now: apply::now(),
            settings,
            unassigned,
            cluster,
        }
    }

    /// Returns whether the plans wanted anything that they did not have.
    async fn read(&mut self, source: &mut impl Source) -> Result<bool> {
        let reads: [&Reads; 2] = [&self.plan.reads, &self.node_plan.reads];
        let scopes = reads.iter().flat_map(|reads| &reads.scopes);
        let unread: Vec<_> =
            scopes.filter(|it| self.asked.insert((*it).clone())).cloned().collect();
        let observed = &mut self.replica.observed;
        let mut is_news = !unread.is_empty();
        if is_news {
            source.fill(unread, observed).await;
        }
        // The controller goes on without these, and refuses the Services that need them.
        let is_optional = |scope: &Scope| match scope {
            Scope::PrivateLinks(_) => true,
            Scope::PublicIps(group) => *group != self.settings.config.public_ip_group,
            _ => false,
        };
        let failed =
            observed.failed_reads.iter().filter(|(scope, it)| !(it.denied && is_optional(scope)));
        let failed: Vec<_> = failed.map(|(scope, it)| it.problem_with(scope).message).collect();
        ensure!(failed.is_empty(), "{}", failed.join("; "));
        // Every listing here counts as a fresh read.
        for fresh in reads.iter().flat_map(|reads| &reads.fresh) {
            is_news |= !observed.failed_reads.contains_key(&fresh.scope)
                && observed.confirmed.insert(fresh.clone());
        }
        Ok(is_news)
    }

    /// Does what the plans ask. Returns whether that was anything.
    fn act(&mut self) -> Result<bool> {
        self.memory.learn(&self.plan, self.now);
        for id in self.cluster.services.keys() {
            let addresses = self.memory.ledger().addresses_of(id);
            self.claimed.entry(id.clone()).or_default().extend(addresses);
        }
        let mut written = BTreeSet::new();
        for write in self.plan.writes.iter().chain(&self.node_plan.write) {
            if written.insert(&write.resource) {
                let services =
                    || write.effect.services.iter().filter_map(|id| self.start.services.get(id));
                let owner = |name: &str| {
                    let namesake = services().find(|it| name.contains(it.id.as_str()));
                    namesake.or(services().next()).map_or(name, |it| &it.key).to_owned()
                };
                self.replica.apply(write, &mut self.unassigned, owner)?;
            }
        }
        Ok(!written.is_empty() | self.patch_services() | self.patch_nodes())
    }

    fn patch_services(&mut self) -> bool {
        let mut is_news = false;
        for (id, report) in &self.plan.services {
            let (Some(service), Some(object)) =
                (self.cluster.services.get_mut(id), self.objects.get_mut(id))
            else {
                continue;
            };
            if report.outcome == Outcome::Released {
                self.cluster.services.remove(id);
                self.memory.forget(id);
                self.released.insert(id.clone(), report.clone());
                is_news = true;
            } else if status::patch(object, service, report)
                && let Some(patched) = Service::parse(object, &self.settings.config)
            {
                is_news |= patched != **service;
                *service = patched.into();
            }
        }
        is_news
    }

    fn patch_nodes(&mut self) -> bool {
        let Some(hosts) = &mut self.hosts else { return false };
        hosts.learn(&self.node_plan);
        let mut is_news = false;
        for (uid, edit) in &self.node_plan.edits {
            let (name, node) = match hosts.edit(uid, edit) {
                None => continue,
                Some(Edited::Changed(node)) => {
                    (node.name_any(), Some(Node::parse(node, &self.settings.config)))
                }
                Some(Edited::Deleted(node)) => (node.name_any(), None),
            };
            is_news = true;
            if self.cluster.nodes.remove(&name).is_some() {
                self.cluster.nodes.extend(node.map(|node| (name, node)));
            }
        }
        is_news
    }

    /// The Nodes at the start and at the end.
    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.start.nodes.values().chain(self.cluster.nodes.values())
    }

    pub fn report(&self, service: &ServiceId) -> Option<&Report> {
        self.released.get(service).or(self.plan.services.get(service))
    }
}
