//! One write for each load balancer, with the changes of every Service on it.

use std::collections::{BTreeMap, BTreeSet};

use azure::config::Sku;
use azure::model::{
    self, AdminState, BalancerProperties, Child, LoadBalancer, Pool, PoolMember, Probe,
    ProbeProperties, Rule, RuleProperties, State,
};
use azure::{Name, ResourceId, Scope};
use foldhash::HashSet;
use reconcile::{Action, Blocked, ServiceId, Step, Write, new_resource};

use super::findings::{Changed, Differ, Subject};
use super::machines::MachineEdits;
use super::private_link;
use crate::advance::Phase;
use crate::assign::{Assignment, is_deletable, same_probe, same_rule};
use crate::names;
use crate::observe::{ObservedBalancer, ObservedFrontend};
use crate::render::BalancerPart;

pub fn diff<'a>(
    differ: &mut Differ<'_, 'a>,
    rendered: &'a BTreeMap<&'a ResourceId, Vec<BalancerPart<'a>>>,
    machines: &mut MachineEdits<'a>,
) {
    let network = differ.input.network;
    let ids: BTreeSet<_> = network
        .balancers
        .iter()
        .map(ObservedBalancer::id)
        .chain(rendered.keys().copied())
        .collect();
    for id in ids {
        let parts = rendered.get(id).map_or(&[][..], Vec::as_slice);
        diff_one(differ, id, parts, machines);
    }
    for (service, progress) in differ.progress.iter().enumerate() {
        // The last user of a frontend sees it closed.
        let id = differ.services[service].id();
        let is_its =
            |it: &ObservedFrontend<'_>| it.namesake.is_some() && it.user_besides(id).is_none();
        if progress
            .former
            .iter()
            .any(|(frontend, phase)| *phase == Phase::Closing && is_its(frontend))
        {
            differ.block(service, Blocked::Wait("closing its address".into()));
        }
    }
}

fn diff_one<'a>(
    differ: &mut Differ<'_, 'a>,
    id: &'a ResourceId,
    parts: &'a [BalancerPart<'a>],
    machines: &mut MachineEdits<'a>,
) {
    let (input, services) = (differ.input, differ.services);
    let observed = input.network.balancer(id);
    let state = observed.map_or(State::Succeeded, ObservedBalancer::state);
    let is_affected = |service: &Assignment<'_>| service.claim.resources.contains(id);
    let is_served =
        |service: &Assignment<'_>| service.target().is_some_and(|it| it.balancer == *id);
    let present_tags = observed.and_then(|it| it.resource.tags.clone());
    let tags = services
        .iter()
        .any(is_served)
        .then(|| differ.retag_shared(id, &present_tags, observed.is_some()))
        .flatten();
    let needs_repair = state == State::Failed && services.iter().any(|it| it.depends_on(input, id));
    if parts.is_empty() && !needs_repair && (tags.is_none() || observed.is_none()) {
        return;
    }

    let sku =
        model::Sku::named(if input.config.sku == Sku::Standard { "Standard" } else { "Basic" });
    let new = || LoadBalancer { sku: Some(sku), ..new_resource(id, input.config) };
    let mut draft = Draft {
        differ,
        observed,
        body: observed.map_or_else(new, |it| sendable(it.resource)),
        changed: Changed::new(),
    };
    // A Service in quarantine has no say, except to take back what a failed write left.
    let parts: Vec<_> = parts
        .iter()
        .filter(|it| draft.differ.admits(it.service, id) || state == State::Failed)
        .collect();
    draft.set_rules(&parts);
    draft.drop_unused(&parts);
    let Draft { mut body, changed, .. } = draft;
    let is_empty = body.properties.frontends.is_empty();
    if changed.is_empty() && (is_empty || (!needs_repair && tags.is_none())) {
        return;
    }

    let scope = input.balancer_scope();
    differ.write(Subject { scope: scope.clone(), id, state }, &changed, is_affected, |differ| {
        let mut write = match observed.filter(|_| is_empty) {
            Some(observed) => {
                machines.empty_balancer(differ, observed.resource, changed.keys().copied())?;
                Write::new(scope, id, &body.etag, Action::Delete)
            }
            None => {
                // A list of NICs goes along with its admin states, and is refused if a machine has come or gone.
                let mut members =
                    body.properties.pools.iter().flat_map(|it| it.properties.members.iter());
                if members.any(|it| it.properties.interface.is_some()) {
                    differ.view.confirm(&scope, &format!("the NICs of {id} at {:?}", body.etag))?;
                }
                let (tags, digest) = tags.unzip();
                body.tags = tags.or(body.tags.take());
                let mut write = Write::put(scope, &body, observed.is_some());
                write.effect.tags = digest;
                write
            }
        };
        note_moved_addresses(observed, &body, &mut write);
        Ok(write)
    });
}

/// Azure lists each NIC of a pool twice, at about 1 kB a NIC, and would not take a large pool back.
/// Those lists are read-only, except for an admin state that someone has set.
fn sendable(observed: &LoadBalancer) -> LoadBalancer {
    let mut body = observed.clone();
    let all = &mut body.properties;
    // Each child also lists the rules that use it, which would name those that the write removes.
    let frontends = all.frontends.edit().iter_mut().map(|it| &mut it.properties.rest);
    let probes = all.probes.edit().iter_mut().map(|it| &mut it.properties.rest);
    for fields in frontends.chain(probes) {
        fields.remove("loadBalancingRules");
    }
    for pool in all.pools.edit() {
        let is_written = |PoolMember { properties: it, .. }: &PoolMember| {
            it.address.is_some() || it.admin_state() != AdminState::None
        };
        // Azure may take a list with only some of the NICs for a change of members.
        if !pool.properties.members.is_empty() && !pool.properties.members.iter().any(is_written) {
            pool.properties.members.edit().clear();
        }
        without_read_only_lists(pool);
    }
    body
}

pub fn without_read_only_lists(pool: &mut Pool) {
    pool.properties.rest.remove("loadBalancingRules");
    pool.properties.interfaces = Default::default();
    if !pool.properties.members.is_empty() {
        for member in pool.properties.members.edit() {
            member.rest.retain(|field, _| !matches!(field.as_str(), "id" | "etag" | "type"));
        }
    }
}

/// Notes the addresses that lose their frontends, and the public IPs whose ETags Azure moves with the write.
fn note_moved_addresses(
    observed: Option<&ObservedBalancer<'_>>,
    body: &LoadBalancer,
    write: &mut Write,
) {
    let after = || body.properties.frontends.iter().map(|frontend| &frontend.properties);
    let before = || observed.into_iter().flat_map(|balancer| &balancer.frontends);
    let ips: BTreeSet<_> = after().filter_map(|it| Some(&it.public_ip.as_ref()?.id)).collect();
    let private: HashSet<_> = after().filter_map(|it| it.private_address()).collect();
    let stays = |it: &&ObservedFrontend<'_>| {
        it.ip().map_or(it.address.is_some_and(|it| private.contains(&it)), |ip| ips.contains(ip))
    };
    write.effect.addresses = before().filter(|it| !stays(it)).filter_map(|it| it.address).collect();
    let moved = &ips ^ &before().filter_map(ObservedFrontend::ip).collect();
    write.effect.disturbs.extend(moved.into_iter().map(|ip| Scope::PublicIps(ip.group())));
}

struct Draft<'d, 'v, 'a> {
    differ: &'d mut Differ<'v, 'a>,
    observed: Option<&'a ObservedBalancer<'a>>,
    body: LoadBalancer,
    changed: Changed,
}

impl<'a> Draft<'_, '_, 'a> {
    fn set_rules(&mut self, parts: &[&'a BalancerPart<'a>]) {
        let (services, config) = (self.differ.services, self.differ.input.config);
        let all = &mut self.body.properties;
        let replaced: HashSet<&Name> = parts
            .iter()
            .flat_map(|it| it.frontends.iter().map(|it| &it.name).chain(it.renamed.iter().copied()))
            .collect();
        all.frontends.edit().retain(|frontend| !replaced.contains(&frontend.name));
        let owners: HashSet<&ServiceId> = parts
            .iter()
            .filter(|it| it.rules.is_some())
            .map(|it| services[it.service].id())
            .collect();
        let is_replaced =
            |name: &Name| ServiceId::in_name(name).is_some_and(|id| owners.contains(&id));
        let mut rules = take(all.rules.edit(), is_replaced);
        let mut probes =
            take(all.probes.edit(), |name| is_replaced(name) || name == names::SHARED_PROBE);
        let mut placed = HashSet::default();
        for part in parts {
            all.frontends.edit().extend(part.frontends.iter().cloned());
            for pool in part.pools.iter().filter(|pool| placed.insert(**pool)) {
                if all.pool(pool).is_none() {
                    all.pools.edit().push(Pool::new((*pool).clone(), Default::default()));
                }
            }
            let (wanted_rules, wanted_probes) = part.rules.clone().unwrap_or_default();
            let rule = |wanted: &Rule| match rules.remove(&wanted.name) {
                Some(old) if same_rule(&old, wanted) => old,
                Some(old) => Rule {
                    properties: RuleProperties {
                        rest: old.properties.rest,
                        ..wanted.properties.clone()
                    },
                    ..old
                },
                None => wanted.clone(),
            };
            all.rules.edit().extend(wanted_rules.iter().copied().map(rule));
            let probe = |wanted: &&Probe| match probes.remove(&wanted.name) {
                Some(old) if same_probe(&old, wanted, config) => old,
                Some(old) => Probe {
                    properties: ProbeProperties {
                        rest: old.properties.rest,
                        ..wanted.properties.clone()
                    },
                    ..old
                },
                None => (*wanted).clone(),
            };
            let wanted_probes: Vec<_> = wanted_probes
                .iter()
                .copied()
                .filter(|it| it.name != names::SHARED_PROBE || placed.insert(&it.name))
                .collect();
            all.probes.edit().extend(wanted_probes.iter().map(probe));
        }
        // A probe that nobody wants stays for as long as a rule uses it.
        let used = named_by_rules(all, RuleProperties::probe_name);
        let (kept, dropped): (Vec<_>, Vec<_>) =
            probes.into_values().partition(|probe| used.contains(&probe.name));
        all.probes.edit().extend(kept);
        for part in parts {
            let id = services[part.service].id().as_str();
            let is_building = part.rules.as_ref().is_some_and(|_| !part.pools.is_empty())
                || !part.frontends.is_empty();
            let loses = || {
                rules
                    .keys()
                    .chain(dropped.iter().map(|it| &it.name))
                    .any(|name| name.has_prefix(id))
            };
            if is_building || (part.rules.is_some() && loses()) {
                self.changed.insert(part.service, true);
            }
        }
    }

    fn drop_unused(&mut self, parts: &[&'a BalancerPart<'a>]) {
        let frontends = named_by_rules(&self.body.properties, RuleProperties::frontend_name);
        let pools = named_by_rules(&self.body.properties, RuleProperties::pool_name);
        for part in parts {
            for name in part.released_pools.iter().filter(|it| !pools.contains(it)) {
                let all = &mut self.body.properties;
                if all.pool(name).is_some() && !all.has_other_use_for(name) {
                    all.pools.edit().retain(|pool| pool.name != *name);
                    self.changed.insert(part.service, true);
                }
            }
            for frontend in part
                .released_frontends
                .iter()
                .filter(|it| it.namesake.is_some() && !frontends.contains(it.name()))
            {
                let stays = self.why_stays(part.service, frontend);
                match self.differ.pass(part.service, stays) {
                    Some(Some(why)) => {
                        let message = format!("frontend {} stays, since {why}", frontend.name());
                        self.differ.warn(part.service, "DeletingFrontendIPConfiguration", message);
                    }
                    Some(None) => {
                        self.body
                            .properties
                            .frontends
                            .edit()
                            .retain(|it| it.name != *frontend.name());
                        self.changed.entry(part.service).or_default();
                    }
                    None => {}
                }
            }
        }
    }

    /// `None` if the frontend may go now.
    fn why_stays(
        &mut self,
        service: usize,
        frontend: &ObservedFrontend<'a>,
    ) -> Step<Option<String>> {
        // Our private link service goes even if its frontend stays.
        let foreign = private_link::detach(self.differ, service, frontend)?;
        if let Some(user) = frontend.other_user {
            return Ok(Some(format!("{user} uses it")));
        }
        let is_last =
            matches!(&self.body.properties.frontends[..], [last] if last.name == *frontend.name());
        if is_last && !self.observed.is_some_and(|it| is_deletable(self.differ.input, it)) {
            return Ok(Some("it is the last of a load balancer that is not Lazuli's alone".into()));
        }
        Ok(foreign.map(|link| format!("private link service {link} is not this cluster's")))
    }
}

/// Takes children out of a list. They come back in the order of their names.
fn take<P: Default + PartialEq>(
    children: &mut Vec<Child<P>>,
    is_taken: impl Fn(&Name) -> bool,
) -> BTreeMap<Name, Child<P>> {
    children.extract_if(.., |child| is_taken(&child.name)).map(|it| (it.name.clone(), it)).collect()
}

fn named_by_rules(all: &BalancerProperties, name: fn(&RuleProperties) -> &str) -> HashSet<Name> {
    all.rules.iter().map(|rule| name(&rule.properties).into()).collect()
}
