//! Which load balancer serves a Service.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};

use azure::config::{BalancerConfig, Sku};
use azure::{Name, ResourceId};

use super::case::Case;
use super::{Round, names};
use crate::node::Membership;
use crate::observed::{Setback, Step, refuse};
use crate::service::annotation::{CONFIGURATIONS, MODE};
use crate::service::{Mode, Spec};

pub struct Placer<'r, 'a> {
    round: &'r Round<'a>,
    /// The rules that this plan adds, so that a burst of Services is spread.
    added: BTreeMap<ResourceId, usize>,
    agent_sets: OnceCell<Step<BTreeSet<Name>>>,
    /// The public and the internal load balancer of each entry in the configuration.
    twins: Vec<(&'a BalancerConfig, [ResourceId; 2])>,
}

impl<'r, 'a> Placer<'r, 'a> {
    pub(super) fn new(round: &'r Round<'a>) -> Self {
        let ids =
            |name| [false, true].map(|internal| names::balancer(round.settings, name, internal));
        let twins = round.config.balancers.iter().map(|entry| (entry, ids(&entry.name))).collect();
        Self { round, added: BTreeMap::new(), agent_sets: OnceCell::new(), twins }
    }

    /// `pinned_on` is the load balancer that already has an address that the Service is pinned to.
    pub fn choose(
        &self,
        case: &Case<'a>,
        spec: &Spec,
        pinned_on: Option<&ResourceId>,
    ) -> Step<ResourceId> {
        let round = self.round;
        let chosen = match round.config.sku {
            Sku::Basic => self.by_machine_set(case, spec, pinned_on)?,
            Sku::Standard if round.config.balancers.is_empty() => {
                self.named(&names::default_balancer(round.settings), spec)
            }
            Sku::Standard => self.by_configuration(case, spec, pinned_on)?,
        };
        if round.is_of_retired_sku(&chosen) {
            let why = format!(
                "load balancer {} is of the Basic SKU, but loadBalancerSku is standard. Replacing it would drop \
                 its traffic, so Lazuli does not: set loadBalancerSku to basic, or upgrade or delete it yourself",
                chosen.name()
            );
            return Err(round.view.refuse_if_confirmed(
                &round.balancer_scope(),
                chosen.as_str(),
                why,
            ));
        }
        Ok(chosen)
    }

    pub fn count(&mut self, balancer: &ResourceId, rules: usize) {
        *self.added.entry(balancer.clone()).or_default() += rules;
    }

    fn named(&self, stem: &str, spec: &Spec) -> ResourceId {
        names::balancer(self.round.settings, stem, spec.internal)
    }

    /// `None` for a load balancer that neither exists nor is planned.
    fn rules_on(&self, balancer: &ResourceId) -> Option<usize> {
        let built =
            self.round.balancer(balancer).map(|found| found.resource.properties.rules.len());
        built
            .into_iter()
            .chain(self.added.get(balancer).copied())
            .reduce(|built, added| built + added)
    }

    fn by_configuration(
        &self,
        case: &Case<'a>,
        spec: &Spec,
        pinned_on: Option<&ResourceId>,
    ) -> Step<ResourceId> {
        let entries = self.eligible(case, spec)?;
        let twins = self
            .twins
            .iter()
            .filter(|(entry, _)| entries.iter().any(|it| std::ptr::eq(*it, *entry)));
        let eligible: Vec<_> =
            twins.map(|(_, ids)| ids[usize::from(spec.internal)].clone()).collect();
        if let Some(host) = pinned_on {
            if !eligible.contains(host) {
                return refuse(format!(
                    "its address is on load balancer {}, which may not serve it",
                    host.name()
                ));
            }
            return Ok(host.clone());
        }
        let current = case.balancers().find(|id| eligible.contains(id));
        let empty = || eligible.iter().find(|id| self.rules_on(id) == Some(0));
        // One that does not exist yet sorts first.
        let least_used = || eligible.iter().min_by_key(|id| self.rules_on(id));
        current.or_else(empty).or_else(least_used).cloned().ok_or_else(|| {
            Setback::Refuse(
                "no entry of multipleStandardLoadBalancerConfigurations may serve it: each is closed by \
                 allowServicePlacement or has a selector that does not match"
                    .into(),
            )
        })
    }

    fn eligible(&self, case: &Case<'a>, spec: &Spec) -> Step<Vec<&'a BalancerConfig>> {
        let is_named = |entry: &&BalancerConfig| {
            spec.configurations.is_empty() || spec.configurations.contains(&entry.name)
        };
        let named: Vec<_> = self.round.config.balancers.iter().filter(is_named).collect();
        if named.is_empty() {
            let key = CONFIGURATIONS.key();
            return refuse(format!(
                "{key}: names no entry of multipleStandardLoadBalancerConfigurations"
            ));
        }
        let mut eligible = Vec::new();
        for entry in named {
            let is_open = entry.allow_service_placement
                || case.balancers().any(|id| names::stem(id) == entry.name);
            if is_open && self.selects(entry, case)? {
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

    fn selects(&self, entry: &BalancerConfig, case: &Case<'a>) -> Step<bool> {
        if entry
            .service_selector
            .as_ref()
            .is_some_and(|selector| !selector.matches(&case.service.labels))
        {
            return Ok(false);
        }
        let Some(selector) = &entry.namespace_selector else { return Ok(true) };
        let namespace = &case.service.namespace;
        self.round.plan.borrow_mut().namespaces.insert(namespace.clone());
        match self.round.cluster.namespaces.get(namespace) {
            Some(Ok(labels)) => Ok(selector.matches(labels)),
            Some(Err(why)) => refuse(format!(
                "cannot read namespace {namespace} for serviceNamespaceSelector: {why}"
            )),
            None => Err(Setback::Wait(format!("reading namespace {namespace}"))),
        }
    }

    fn by_machine_set(
        &self,
        case: &Case<'a>,
        spec: &Spec,
        pinned_on: Option<&ResourceId>,
    ) -> Step<ResourceId> {
        let of_set = |set: &Name| match self.round.config.primary_vm_set() {
            Some(primary) if primary == set => {
                self.named(&names::default_balancer(self.round.settings), spec)
            }
            _ => self.named(&set.to_lowercase(), spec),
        };
        let is_allowed = |id: &&ResourceId| match &spec.mode {
            Mode::Among(sets) => sets.iter().any(|set| of_set(set) == **id),
            Mode::Primary | Mode::Any => names::is_internal(id) == spec.internal,
        };
        if let Some(current) = pinned_on.into_iter().chain(case.balancers()).find(is_allowed) {
            return Ok(current.clone());
        }
        let candidates: Vec<_> = match &spec.mode {
            Mode::Primary => vec![self.named(&names::default_balancer(self.round.settings), spec)],
            Mode::Any => self.agent_sets()?.iter().map(of_set).collect(),
            Mode::Among(sets) => {
                let known = self.agent_sets()?;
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
        let most = self.round.config.max_rules;
        if self.rules_on(&chosen).is_some_and(|rules| rules >= most) {
            return refuse(format!(
                "every load balancer that may serve it has maximumLoadBalancerRuleCount ({most}) rules"
            ));
        }
        Ok(chosen)
    }

    fn agent_sets(&self) -> Step<&BTreeSet<Name>> {
        let sets = self.agent_sets.get_or_init(|| {
            let nodes = self.round.cluster.nodes.values();
            let workers =
                nodes.filter(|node| !node.control_plane && node.membership != Membership::Leaves);
            workers.filter_map(|node| self.round.machines.set_name(node).transpose()).collect()
        });
        sets.as_ref().map_err(Clone::clone)
    }
}
