//! Which Services a plan leaves out, because they are settled and their inputs have not changed.
//!
//! To the stages a Service that is left out is another cluster's, so what it has stays as it is. That is
//! right only for one that shares no address and opens no Node. One Service of each class is still
//! planned, as a witness of what the class has in common. If its result changes, nothing is reused.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use reconcile::{ServiceId, View};

use crate::adopt::PartsByService;
use crate::assign::{Assignment, TargetAddress};
use crate::diff::Diff;
use crate::input::Input;
use crate::names;
use crate::observe::{ObservedIp, Parts};
use crate::output::{Lessons, Plan};
use crate::parse::Service;
use crate::pools::{Fill, Pools};
use crate::report::Outcome;
use crate::security_rule::Form;
use crate::settled::{Class, OwnInputs, Settled, SettledServices, Version};

#[derive(Default)]
pub struct Reuse<'a> {
    left_out: BTreeMap<&'a ServiceId, &'a Arc<Settled>>,
    witnesses: Vec<(&'a ServiceId, &'a Arc<Settled>)>,
}

impl<'a> Reuse<'a> {
    pub fn find(
        input: Input<'a>,
        view: &View<'a>,
        parts: &PartsByService<'a>,
        settled: impl Iterator<Item = (&'a ServiceId, &'a Arc<Settled>)>,
    ) -> Self {
        let mut reuse = Self::default();
        let written: HashSet<_> =
            input.observed.pending.values().flat_map(|effect| &effect.services).collect();
        // An item that cannot be read may be any Service's.
        for (id, before) in settled.filter(|_| view.unreadable().is_empty()) {
            let service = input.cluster.services.get(id).filter(|_| !written.contains(id));
            let now = service.and_then(|it| own_inputs(input, it, parts.get(id)?));
            if now.as_ref() != Some(&before.inputs) {
                continue;
            }
            if reuse.witnesses.iter().any(|(_, it)| it.class == before.class) {
                reuse.left_out.insert(id, before);
            } else {
                reuse.witnesses.push((id, before));
            }
        }
        reuse
    }

    pub fn leaves_out(&self, service: &ServiceId) -> bool {
        self.left_out.contains_key(service)
    }

    /// Whether the plan of the other Services is what it would have been with these in it.
    pub fn is_borne_out(&self, settled: &SettledServices, claimants: &Claimants) -> bool {
        let mut addresses = self.left_out.values().flat_map(|it| &it.inputs.entries);
        self.left_out.is_empty()
            || (self.witnesses.iter().all(|(id, before)| settled.get(*id) == Some(before))
                && addresses.all(|(address, _)| !claimants.contains_key(address)))
    }

    /// Adds the reports and claims of the Services that were left out.
    pub fn complete(self, input: Input<'a>, plan: &mut Plan, lessons: &mut Lessons) {
        plan.reused = self.left_out.len();
        let claims = Arc::make_mut(&mut lessons.claims);
        for (id, settled) in self.left_out {
            plan.services.insert(id.clone(), settled.report.clone());
            claims.extend(input.memory.ledger.services.get(id).map(|it| (id.clone(), it.clone())));
            lessons.settled.insert(id.clone(), settled.clone());
            for pool in &settled.class.pools {
                plan.pool_users.get_mut(pool).map(|users| users.insert(id.clone()));
            }
        }
    }
}

/// `None` while anything is under way for the Service, or if others of its inputs than these may matter.
fn own_inputs(input: Input<'_>, service: &Arc<Service>, parts: &[Parts<'_>]) -> Option<OwnInputs> {
    let ([parts], network, pending) = (parts, input.network, &input.observed.pending) else {
        return None;
    };
    let (balancer, group) = (parts.balancer, network.group());
    if input.memory.quarantine.concerns(&service.id)
        || group.is_some_and(|it| !it.legacy_rules.is_empty())
    {
        return None;
    }
    let (mut ips, mut entries) = (Vec::from_iter(network.ips.tagged_with(&service.key)), vec![]);
    for frontend in &parts.frontends {
        let address = frontend.address?;
        if let Some(ip) = frontend.ip().filter(|id| ips.iter().all(|it| it.id() != *id)) {
            ips.push(network.ips.get(ip)?);
        }
        if network.private_link_on(balancer.id(), frontend.name()).is_some()
            || group.is_some_and(|it| it.is_changing(address))
            || input.is_being_dropped(balancer.id(), address)
        {
            return None;
        }
        let names = group.iter().flat_map(|it| it.rules_at(address)).map(|it| {
            // Any other name depends on the rest of the group.
            let usual = it.is_as_written && !it.resource.name.ends_with('_');
            (it.is_ours && usual && Form::of(it.resource) == Form::Plain)
                .then(|| it.resource.name.clone())
        });
        entries.push((address, names.collect::<Option<_>>()?));
    }
    let version = |ip: &ObservedIp<'_>| {
        (ip.services.len() < 2 && !pending.contains_key(ip.id())).then(|| Version::of(ip.resource))
    };
    Some(OwnInputs {
        service: Version::of(service),
        balancer: Version::of(balancer.resource),
        ips: ips.into_iter().map(version).collect::<Option<_>>()?,
        entries,
    })
}

/// How many of the planned Services have each address, had it, or ask for it.
pub type Claimants = HashMap<IpAddr, usize>;

pub fn count_claimants(input: Input<'_>, services: &[Assignment<'_>]) -> Claimants {
    let mut claimants = Claimants::default();
    for it in services {
        let named = it.claim.all_addresses().chain(input.addresses_named_by(it.service()));
        BTreeSet::from_iter(named)
            .into_iter()
            .for_each(|address| *claimants.entry(address).or_default() += 1);
    }
    claimants
}

/// The planned Services that a later plan may leave out.
pub fn find_settled<'a>(
    input: Input<'a>,
    (services, pools, diff): (&[Assignment<'a>], &Pools<'a>, &Diff),
    (plan, lessons): (&Plan, &Lessons),
    claimants: &Claimants,
) -> SettledServices {
    let reads_namespaces = input.config.balancers.iter().any(|it| it.namespace_selector.is_some());
    if reads_namespaces || diff.has_compact_rules {
        return SettledServices::new();
    }
    let settled = |it: &Assignment<'a>| {
        let (id, target, report) = (it.id(), it.target()?, plan.services.get(it.id())?);
        let (desired, claim) = (target.desired(), lessons.claims.get(id)?);
        let is_done = matches!(report.outcome, Outcome::Ready(_))
            && it.was_ready()
            && target.is_last_applied(it.service())
            && input.memory.ledger.services.get(id) == Some(claim);
        let has_no_other_inputs = claim.resources.len() == 1
            && claim.addresses.len() == target.addresses.len()
            && claim.node_ports.is_empty()
            && claim.additional_addresses.is_empty()
            && !desired.is_local
            && desired.private_link.is_none()
            && desired.ip_group == input.config.public_ip_group;
        let pool_if_alone = |TargetAddress { family, frontend, pool, .. }: &TargetAddress<'a>| {
            let is_alone = frontend.name == names::frontend(id, desired, *family)
                && frontend.observed?.user_besides(id).is_none()
                && claimants.get(&frontend.address?) == Some(&1)
                && !diff.edited_addresses.contains(&frontend.address?)
                && !frontend.ip.as_ref().is_some_and(|ip| lessons.has_tags.contains_key(&ip.id));
            let pool = pools.get(&target.balancer, pool)?;
            (is_alone && pool.fill == Fill::Confirmed).then(|| pool.id.clone())
        };
        (is_done && has_no_other_inputs).then_some(())?;
        let pools = target.addresses.iter().map(pool_if_alone).collect::<Option<_>>()?;
        let settled = Settled {
            inputs: own_inputs(input, input.cluster.services.get(id)?, &it.observed.parts)?,
            class: Class { pools, has_entries: claim.has_entries },
            report: report.clone(),
        };
        Some((id.clone(), settled.into()))
    };
    services.iter().filter_map(settled).collect()
}
