//! A Node, as far as load balancing cares.

use std::net::IpAddr;

use azure::config::PoolType;
use azure::{Config, Name, ResourceId};
use k8s_openapi::api::core::v1 as core;
use reconcile::leaving::{SCALE_DOWN_TAINT, is_leaving};
use reconcile::provider::{GROUP_LABEL, MANAGED_LABEL};
use reconcile::{Blocked, Family, Labels, Notice, Problem, Provider, Step, SystemUuid, View};
use smallvec::SmallVec;

const EXCLUDE: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const CONTROL_PLANE: [&str; 2] =
    ["node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master"];
const LEGACY_ROLE: &str = "kubernetes.io/role";

/// What load balancing needs of a Node. A heartbeat changes none of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub name: String,
    pub provider: Provider,
    /// They are kept in place, since a plan goes through all Nodes several times.
    pub addresses: SmallVec<[IpAddr; 2]>,
    pub control_plane: bool,
    /// Its machine is about to stop or go.
    pub is_leaving: bool,
    pub(crate) is_ready: bool,
    /// The uniform scale set that its provider ID names.
    scale_set: Option<Name>,
    pub(crate) system_uuid: SystemUuid,
    pub(crate) membership: Membership,
    /// Only the labels that a configured node selector reads.
    pub(crate) labels: Labels,
}

/// A Node's place in the backend pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Membership {
    Joins,
    /// Never added, and left in where it already is: an installer may have put it there.
    AsIs,
    /// It is being removed. It is never added, and leaves a pool that cannot drain it.
    Draining,
    Leaves,
}

impl Node {
    pub fn parse(node: &core::Node, config: &Config) -> Self {
        let label = |key: &str| node.metadata.labels.as_ref()?.get(key);
        let spec = node.spec.as_ref();
        let control_plane = CONTROL_PLANE.iter().any(|key| label(key).is_some())
            || label(LEGACY_ROLE).is_some_and(|role| role == "master");
        let is_elsewhere = label(MANAGED_LABEL)
            .is_some_and(|managed| managed.eq_ignore_ascii_case("false"))
            || label(GROUP_LABEL).is_some_and(|group| config.group.name != **group);
        // Upstream honours the value `false` for pools of addresses only.
        let by_address = config.pool_type == PoolType::NodeIp;
        let excluded = label(EXCLUDE)
            .is_some_and(|value| !(by_address && value.eq_ignore_ascii_case("false")));
        let mut taints = spec.iter().flat_map(|spec| spec.taints.iter().flatten());
        let is_scaled_down = taints.any(|taint| taint.key == SCALE_DOWN_TAINT);
        let is_deleted = node.metadata.deletion_timestamp.is_some();
        let mut conditions = node.status.iter().flat_map(|it| it.conditions.iter().flatten());
        let is_kept_out = control_plane && config.exclude_control_plane;
        let membership = match config.pool_type {
            // Karpenter sets the label on a Node that it deletes, to the same end as a drain.
            _ if excluded && is_deleted && !is_elsewhere && !is_kept_out => Membership::Draining,
            _ if excluded => Membership::Leaves,
            PoolType::NodeIp if is_kept_out => Membership::Leaves,
            PoolType::NodeIp if is_scaled_down || is_deleted => Membership::Draining,
            PoolType::NodeIp if is_elsewhere => Membership::AsIs,
            _ if is_elsewhere => Membership::Leaves,
            _ if is_scaled_down || is_deleted || is_kept_out => Membership::AsIs,
            _ => Membership::Joins,
        };
        let selectors =
            config.balancers.iter().filter_map(|balancer| balancer.node_selector.as_ref());
        let selected = selectors.flat_map(|selector| &selector.requirements);
        let provider = Provider::of(node);
        Self {
            name: node.metadata.name.clone().unwrap_or_default(),
            scale_set: provider.machine().and_then(|id| Some(id.parent_name()?.into())),
            provider,
            addresses: (node.status.iter().flat_map(|status| status.addresses.iter().flatten()))
                .filter(|address| address.type_ == "InternalIP")
                .filter_map(|address| address.address.parse().ok())
                .collect(),
            control_plane,
            is_leaving: is_leaving(node),
            is_ready: conditions.any(|it| it.type_ == "Ready" && it.status == "True"),
            system_uuid: SystemUuid::of(node),
            membership,
            labels: selected
                .filter_map(|wanted| Some((wanted.key.clone(), label(&wanted.key)?.clone())))
                .collect(),
        }
    }

    pub fn machine(&self) -> Option<&ResourceId> {
        self.provider.machine()
    }

    /// The ID of its VM or instance, which need not exist. Without Azure's provider ID it goes by name.
    pub(crate) fn find_machine(&self, view: &mut View<'_>) -> Step<Option<ResourceId>> {
        match &self.provider {
            Provider::Azure(id) => Ok(Some(id.clone())),
            _ => view.find_machine(&self.name, &self.system_uuid),
        }
    }

    /// For a Node that could be one of several machines: those, and what to tell its owner.
    pub(crate) fn ambiguity(&self, view: &mut View<'_>) -> Option<(Vec<ResourceId>, String)> {
        if self.machine().is_some() {
            return None;
        }
        let found = view.namesakes(&view.config.group, &self.name, &self.system_uuid).ok()?;
        let why = found.choose(&self.name, &self.system_uuid).err()?;
        Some((found.all().cloned().collect(), why))
    }

    /// The name of its scale set or availability set.
    pub(crate) fn set_name(&self, view: &mut View<'_>) -> Step<Option<Name>> {
        if self.scale_set.is_some() {
            return Ok(self.scale_set.clone());
        }
        let Some(id) = self.find_machine(view)? else { return Ok(None) };
        if let Some(set) = id.parent_name() {
            return Ok(Some(set.into()));
        }
        Ok(view.machine(&id)?.and_then(reconcile::brake::set_of).map(|set| set.name().into()))
    }

    pub(crate) fn address(&self, family: Family) -> Option<IpAddr> {
        self.addresses.iter().copied().find(|address| Family::of(*address) == family)
    }
}

/// Some Nodes, sorted by whether their machines can be read.
#[derive(Default)]
pub struct NodeSets<'a> {
    /// Each with the name of its scale set or availability set.
    pub known: Vec<(&'a Node, Option<Name>)>,
    pub unreadable: Vec<(&'a Node, Problem)>,
}

impl<'a> NodeSets<'a> {
    /// A machine that cannot be read holds up no other Node. It fails if none can.
    pub fn read(view: &mut View<'_>, nodes: impl Iterator<Item = &'a Node>) -> Step<Self> {
        let mut it = Self::default();
        for node in nodes {
            match node.set_name(view) {
                Ok(set) => it.known.push((node, set)),
                Err(Blocked::Refuse(problem)) => it.unreadable.push((node, problem)),
                Err(waiting) => return Err(waiting),
            }
        }
        match it.unreadable.first().filter(|_| it.known.is_empty()) {
            Some((_, problem)) => Err(Blocked::Refuse(problem.clone())),
            None => Ok(it),
        }
    }

    pub fn unplaced(&self) -> Vec<&'a Node> {
        self.unreadable.iter().map(|(node, _)| *node).collect()
    }

    pub fn notices(&self) -> impl Iterator<Item = (String, Notice)> {
        self.unreadable.iter().map(|(node, problem)| {
            let message = format!("it joins no load balancer: {problem}");
            (node.name.clone(), Notice { reason: "FailedToFindLoadBalancerForNode", message })
        })
    }
}
