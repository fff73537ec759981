//! Which load balancer serves a Service.

use std::collections::{BTreeMap, BTreeSet};

use azure::config::{BalancerConfig, Sku};
use azure::{Kind, Name, ResourceId};
use reconcile::{Blocked, Step, View, refuse, wait};

use super::target::Target;
use crate::adopt::ObservedService;
use crate::input::Input;
use crate::names;
use crate::node::{Membership, NodeSets};
use crate::parse::annotation::{CONFIGURATIONS, MODE};
use crate::parse::{DesiredService, Mode};

pub struct Placement<'a> {
    input: Input<'a>,
    /// The namespaces whose labels a selector needed.
    pub namespaces: BTreeSet<String>,
    /// The rules that this plan adds, so that a burst of Services is spread.
    added: BTreeMap<ResourceId, usize>,
    /// The public and the internal load balancer of each entry in the configuration.
    twins: Vec<(&'a BalancerConfig, [ResourceId; 2])>,
}

/// The load balancers that a Service has something on or is about to. The one with its address comes
/// first, and then one with a frontend of its own, so that no address moves without need.
fn balancers_of<'a>(service: &ObservedService<'a>) -> impl Iterator<Item = &'a ResourceId> {
    let is_reported = |address| service.service.reported.contains(&address);
    let serving = service.frontends().filter(move |it| it.address.is_some_and(is_reported));
    let own = service.frontends().filter(|it| it.namesake.as_ref() == Some(service.id()));
    let pending = service.pending.iter().copied().filter(|id| id.is(Kind::LOAD_BALANCER));
    let others = service.parts.iter().map(|parts| parts.balancer.id()).chain(pending);
    serving.chain(own).map(|frontend| frontend.balancer).chain(others)
}

/// A Basic load balancer in a cluster that is configured as Standard is only ever emptied.
pub fn check_sku(input: Input<'_>, view: &mut View<'_>, balancer: &ResourceId) -> Step<()> {
    if !input.is_of_retired_sku(balancer) {
        return Ok(());
    }
    let why = format!(
        "load balancer {} is of the Basic SKU, but loadBalancerSku is standard. Replacing it would drop \
         its traffic, so Lazuli does not: set loadBalancerSku to basic, or upgrade or delete it yourself",
        balancer.name()
    );
    view.refuse_if_confirmed(&input.balancer_scope(), balancer.as_str(), why)
}

impl<'a> Placement<'a> {
    pub fn new(input: Input<'a>) -> Self {
        let ids =
            |name| [false, true].map(|internal| names::balancer(input.settings, name, internal));
        let twins = input.config.balancers.iter().map(|entry| (entry, ids(&entry.name))).collect();
        Self { input, namespaces: BTreeSet::new(), added: BTreeMap::new(), twins }
    }

    /// `pinned_on` is the load balancer that already has an address that the Service is pinned to.
    pub fn choose(
        &mut self,
        view: &mut View<'a>,
        service: &ObservedService<'a>,
        desired: &DesiredService,
        pinned_on: Option<&ResourceId>,
    ) -> Step<ResourceId> {
        match self.input.config.sku {
            Sku::Basic => self.by_machine_set(view, service, desired, pinned_on),
            Sku::Standard if self.twins.is_empty() => {
                Ok(self.named(&names::default_balancer(self.input.settings), desired))
            }
            Sku::Standard => self.by_configuration(service, desired, pinned_on),
        }
    }

    pub fn count(&mut self, service: &ObservedService<'a>, target: &Target<'a>) {
        if service.parts_on(&target.balancer).is_none() {
            *self.added.entry(target.balancer.clone()).or_default() += target.rules().count();
        }
    }

    fn named(&self, stem: &str, desired: &DesiredService) -> ResourceId {
        names::balancer(self.input.settings, stem, desired.is_internal)
    }

    /// `None` for a load balancer that neither exists nor is planned.
    fn rules_on(&self, balancer: &ResourceId) -> Option<usize> {
        let built = self
            .input
            .network
            .balancer(balancer)
            .map(|found| found.resource.properties.rules.len());
        built
            .into_iter()
            .chain(self.added.get(balancer).copied())
            .reduce(|built, added| built + added)
    }

    fn by_configuration(
        &mut self,
        service: &ObservedService<'a>,
        desired: &DesiredService,
        pinned_on: Option<&ResourceId>,
    ) -> Step<ResourceId> {
        let entries = self.eligible(service, desired)?;
        let twins = self
            .twins
            .iter()
            .filter(|(entry, _)| entries.iter().any(|it| std::ptr::eq(*it, *entry)));
        let eligible: Vec<_> =
            twins.map(|(_, ids)| ids[usize::from(desired.is_internal)].clone()).collect();
        if let Some(host) = pinned_on {
            if !eligible.contains(host) {
                return refuse(format!(
                    "its address is on load balancer {}, which may not serve it",
                    host.name()
                ));
            }
            return Ok(host.clone());
        }
        let current = balancers_of(service).find(|id| eligible.contains(id));
        let empty = || eligible.iter().find(|id| self.rules_on(id) == Some(0));
        // One that does not exist yet sorts first.
        let least_used = || eligible.iter().min_by_key(|id| self.rules_on(id));
        current.or_else(empty).or_else(least_used).cloned().ok_or_else(|| {
            Blocked::Refuse(
                "no entry of multipleStandardLoadBalancerConfigurations may serve it: each is closed by \
                 allowServicePlacement or has a selector that does not match"
                    .into(),
            )
        })
    }

    fn eligible(
        &mut self,
        service: &ObservedService<'a>,
        desired: &DesiredService,
    ) -> Step<Vec<&'a BalancerConfig>> {
        let is_named = |entry: &&BalancerConfig| {
            desired.configurations.is_empty() || desired.configurations.contains(&entry.name)
        };
        let named: Vec<_> = self.input.config.balancers.iter().filter(is_named).collect();
        if named.is_empty() {
            let key = CONFIGURATIONS.key();
            return refuse(format!(
                "{key}: names no entry of multipleStandardLoadBalancerConfigurations"
            ));
        }
        let mut eligible = Vec::new();
        for entry in named {
            let is_open = entry.allow_service_placement
                || balancers_of(service).any(|id| names::stem(id) == entry.name);
            if is_open && self.selects(entry, service)? {
                eligible.push(entry);
            }
        }
        let has_selector = |entry: &&BalancerConfig| {
            entry.service_selector.is_some() || entry.namespace_selector.is_some()
        };
        if eligible.iter().any(has_selector) {
            eligible.retain(has_selector);
        }
        Ok(eligible)
    }

    fn selects(&mut self, entry: &BalancerConfig, service: &ObservedService<'a>) -> Step<bool> {
        if entry
            .service_selector
            .as_ref()
            .is_some_and(|selector| !selector.matches(&service.service.labels))
        {
            return Ok(false);
        }
        let Some(selector) = &entry.namespace_selector else { return Ok(true) };
        let namespace = &service.service.namespace;
        self.namespaces.insert(namespace.clone());
        match self.input.cluster.namespaces.get(namespace) {
            Some(Ok(labels)) => Ok(selector.matches(labels)),
            Some(Err(why)) => refuse(format!(
                "cannot read namespace {namespace} for serviceNamespaceSelector: {why}"
            )),
            None => wait(format!("reading namespace {namespace}")),
        }
    }

    fn by_machine_set(
        &self,
        view: &mut View<'a>,
        service: &ObservedService<'a>,
        desired: &DesiredService,
        pinned_on: Option<&ResourceId>,
    ) -> Step<ResourceId> {
        let of_set = |set: &Name| match self.input.config.primary_vm_set() {
            Some(primary) if primary == set => {
                self.named(&names::default_balancer(self.input.settings), desired)
            }
            _ => self.named(&set.to_lowercase(), desired),
        };
        let is_allowed = |id: &&ResourceId| match &desired.mode {
            Mode::Among(sets) => sets.iter().any(|set| of_set(set) == **id),
            Mode::Primary | Mode::Any => names::is_internal(id) == desired.is_internal,
        };
        if let Some(current) = pinned_on.into_iter().chain(balancers_of(service)).find(is_allowed) {
            return Ok(current.clone());
        }
        let candidates: Vec<_> = match &desired.mode {
            Mode::Primary => {
                vec![self.named(&names::default_balancer(self.input.settings), desired)]
            }
            Mode::Any => self.worker_sets(view)?.iter().map(of_set).collect(),
            Mode::Among(sets) => {
                let known = self.worker_sets(view)?;
                if let Some(unknown) = sets.iter().find(|set| !known.contains(set)) {
                    return refuse(format!(
                        "{}: {unknown} is not a set with worker Nodes in it",
                        MODE.key()
                    ));
                }
                known.iter().filter(|set| sets.contains(set)).map(of_set).collect()
            }
        };
        let Some(chosen) = candidates.into_iter().min_by_key(|id| self.rules_on(id)) else {
            return refuse(format!(
                "{}: no availability set or scale set has worker Nodes in it",
                MODE.key()
            ));
        };
        let most = self.input.config.max_rules;
        if self.rules_on(&chosen).is_some_and(|rules| rules >= most) {
            return refuse(format!(
                "every load balancer that may serve it has maximumLoadBalancerRuleCount ({most}) rules"
            ));
        }
        Ok(chosen)
    }

    fn worker_sets(&self, view: &mut View<'a>) -> Step<BTreeSet<Name>> {
        let nodes = self.input.cluster.nodes.values();
        let workers = nodes.filter(|it| !it.control_plane && it.membership != Membership::Leaves);
        Ok(NodeSets::read(view, workers)?.known.into_iter().filter_map(|(_, set)| set).collect())
    }
}
