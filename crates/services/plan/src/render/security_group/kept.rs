//! What stays of the observed entries that no Service asks for.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use azure::model::State;
use azure::{Kind, Name};
use reconcile::Family;

use super::deciders::{Deciders, Say};
use super::grants::Grants;
use crate::advance::Keeps;
use crate::assign::Target;
use crate::observe::{ObservedRule, admits_more_than};
use crate::parse::{Access, Ports, Service};
use crate::pools::Standing;
use crate::security_rule::{Form, Shape, Verdict};

/// What goes back to Azure as it was read.
#[derive(Default)]
pub struct Left<'a> {
    /// For each observed rule, others' addresses and those of a rule edited by hand.
    pub addresses: Vec<BTreeSet<IpAddr>>,
    /// The rules that a paused Service leaves as someone has edited them, so that their names are taken.
    pub edited_rules: BTreeSet<&'a Name>,
}

enum Fate {
    Left,
    /// Each of these Services keeps some of its ports. The other ports close.
    Kept(BTreeMap<usize, Ports>),
    Closed,
}

pub fn keep<'a>(deciders: &Deciders<'a>, grants: &mut Grants<'_, 'a>) -> Left<'a> {
    let Deciders { input, group, services, .. } = *deciders;
    // A load balancer that is being written, or has failed, omits the rules that it is losing.
    let may_hide_rules = input.network.balancers.iter().any(|it| match it.state() {
        State::Failed => services.iter().any(|service| service.depends_on(input, it.id())),
        state => it.is_ours && state.is_busy(),
    });
    let mut left = Left::default();
    for rule in &group.rules {
        let keeping = Keeping { deciders, rule, may_hide_rules };
        let shape = rule.shape.as_ref().filter(|_| rule.is_as_written);
        let granted = shape.and_then(|it| grants.entries.get(it));
        let (mut untouched, mut kept) = (BTreeSet::new(), BTreeMap::<_, Vec<_>>::new());
        for &address in
            rule.addresses.iter().filter(|it| !granted.is_some_and(|all| all.contains(it)))
        {
            match keeping.fate(address) {
                Fate::Left => drop(untouched.insert(address)),
                Fate::Kept(all) => {
                    all.into_iter().for_each(|it| kept.entry(it).or_default().push(address))
                }
                Fate::Closed => {}
            }
        }
        for ((service, ports), addresses) in kept {
            untouched.extend(keeping.keep_for(
                grants,
                &mut left.edited_rules,
                service,
                &ports,
                addresses,
            ));
        }
        left.addresses.push(untouched);
    }
    left
}

struct Keeping<'d, 'a> {
    deciders: &'d Deciders<'a>,
    rule: &'a ObservedRule<'a>,
    may_hide_rules: bool,
}

impl<'a> Keeping<'_, 'a> {
    fn fate(&self, address: IpAddr) -> Fate {
        let (Deciders { services, ownership, roles, .. }, rule) = (self.deciders, self.rule);
        if !rule.is_ours || !ownership.owns(rule, address) {
            return Fate::Left;
        }
        if ownership.is_node(address) && !self.is_needed_on_node(address) {
            return Fate::Closed;
        }
        let ports = self.ports_at(address);
        if self.may_guard_a_hidden_rule(address, &ports) {
            return Fate::Left;
        }
        // A stale claim may not know its denial, and a rule that is going loses nothing by a neighbour's.
        let may_keep = |it: &usize| {
            let mut staying = services[*it].target().into_iter().flat_map(Target::held_addresses);
            let is_going = services[*it].service().is_leaving
                || (roles[*it].keeps == Keeps::Denials && staying.all(|it| it != address));
            !rule.denies_all() || services[*it].claim.denies_addresses || is_going
        };
        let (mut by_keeper, is_guard) = (BTreeMap::<_, Ports>::new(), rule.is_guard());
        for port in ports {
            if let Some(keeper) = self.deciders.keeper(address, port, is_guard).filter(may_keep) {
                by_keeper.entry(keeper).or_default().insert(port);
            }
        }
        Fate::Kept(by_keeper)
    }

    fn is_needed_on_node(&self, address: IpAddr) -> bool {
        let (Deciders { input, pools, ownership, .. }, rule) = (self.deciders, self.rule);
        // Nobody looks after the pool of a Service that is gone or going, nor that of a rule which is still being
        // written, so any Node may be in it.
        let is_unwatched = || {
            let mut claimers =
                rule.ports().into_iter().flatten().flat_map(|it| ownership.at_port(address, it));
            claimers.any(|(_, it)| {
                let has_rules_coming =
                    it.observed.pending.iter().any(|id| id.is(Kind::LOAD_BALANCER));
                it.observed.is_absent || it.service().is_leaving || has_rules_coming
            })
        };
        // Without a ledger, an allow entry is the only record of its sources.
        let outlasts_backend = rule.is_guard() || input.memory.lacks_ledger;
        let least = if outlasts_backend { Standing::Leaving } else { Standing::Backend };
        !rule.denies_all()
            && (pools.addresses.is_at_least(address, least) || (rule.is_guard() && is_unwatched()))
    }

    /// The ports of an address that the rule may be for.
    fn ports_at(&self, address: IpAddr) -> Ports {
        let Deciders { services, ownership, .. } = self.deciders;
        let claimed = || {
            let on_nodes = services.iter().filter(|_| ownership.is_node(address));
            let at_address = ownership.at_address(address).flat_map(|(_, it)| &it.claim.ports);
            at_address.chain(on_nodes.flat_map(|it| &it.claim.node_ports)).copied().collect()
        };
        self.rule.ports().map_or_else(claimed, Iterator::collect)
    }

    /// Without the ledger no claim names a load-balancing rule that Azure omits.
    fn may_guard_a_hidden_rule(&self, address: IpAddr, ports: &Ports) -> bool {
        let (Deciders { input, ownership, .. }, rule) = (self.deciders, self.rule);
        let is_unclaimed = |port: &_| ownership.at_port(address, *port).next().is_none();
        let is_unsettled = || {
            let balancer = input
                .network
                .frontend_at(address)
                .and_then(|it| input.network.balancer(it.balancer));
            balancer.is_some_and(|it| it.state() != State::Succeeded)
        };
        rule.is_guard()
            && self.may_hide_rules
            && (ports.iter().any(is_unclaimed) || (rule.denies_all() && is_unsettled()))
    }

    /// Keeps the rule's entries for one Service, narrowed by its present restrictions. Returns those that stay as they are.
    fn keep_for(
        &self,
        grants: &mut Grants<'_, 'a>,
        edited_rules: &mut BTreeSet<&'a Name>,
        position: usize,
        ports: &Ports,
        mut addresses: Vec<IpAddr>,
    ) -> Vec<IpAddr> {
        let (Deciders { input, group, services, pools, roles, .. }, rule) =
            (self.deciders, self.rule);
        let (service, say) = (&services[position], roles[position].say);
        let Some(family) = addresses.first().copied().map(Family::of) else { return addresses };
        let limit = service.limit(*input);
        let is_too_wide = say > Say::Frozen && admits_more_than(rule.resource, &limit, family);
        // Narrowing writes a new allow entry, and an address without a rule has no use for one.
        addresses.retain(|it| !is_too_wide || self.deciders.may_be_in_use(service, *it, ports));
        let stays_edited = !rule.is_as_written && !is_too_wide;
        let narrowed = |access: &Access, ports: &Ports| {
            Shape::allowing(&access.narrowed_by(&limit), family, ports)
        };
        let shapes = |ports: &Ports| match &rule.shape {
            _ if is_too_wide && say < Say::Full => Vec::new(),
            _ if is_too_wide && !rule.is_as_written => self
                .access_before_edit(service.service(), family)
                .map_or(Vec::new(), |it| narrowed(&it, ports)),
            Some(_) if is_too_wide => narrowed(&self.shown_access(), ports),
            Some(_) if stays_edited && !rule.is_guard() => self
                .asked_part_of_edit(service.service(), ports)
                .map_or(Vec::new(), |it| narrowed(&it, ports)),
            Some(shape) => Shape::for_ports(&shape.verdict.for_some_ports(), family, ports),
            None => Vec::new(),
        };

        let is_on_nodes =
            addresses.iter().any(|it| pools.addresses.is_at_least(*it, Standing::Backend));
        let untouched = if stays_edited { std::mem::take(&mut addresses) } else { Vec::new() };
        if stays_edited && is_on_nodes && say == Say::Frozen {
            edited_rules.insert(&rule.resource.name);
        }
        let may_open = !service.service().is_leaving
            && !service.observed.is_absent
            && input.admit(service.id(), group.id()).is_ok();
        let mut kept = vec![(ports.clone(), addresses)];
        // A new Node gets what the others have, but of an edit by hand only what was asked for.
        if is_on_nodes && (may_open || shapes(ports).iter().all(Shape::is_guard)) {
            let mut new = self.deciders.nodes_behind(service);
            new.retain(|it| !rule.addresses.contains(it) && !self.has_edited_twin(*it, ports));
            kept.extend(self.deciders.kept_by(position, new, ports, rule.is_guard()));
        }
        for (ports, addresses) in kept {
            for shape in shapes(&ports) {
                grants.grant(position, &shape, &addresses);
                if shape.verdict == Verdict::Deny && !self.deciders.is_left_alone(position) {
                    grants.admit_probes(position, &shape, &addresses);
                }
            }
        }
        untouched
    }

    fn shown_access(&self) -> Access {
        Access::of_rule(self.rule.resource.properties.all_sources())
    }

    /// What the edited rule admits, and so does every version of the Service that opens these node ports.
    /// A later version may admit more, but only at other ports or addresses.
    fn asked_part_of_edit(&self, service: &Service, ports: &Ports) -> Option<Access> {
        let mut asking =
            service.versions().filter(|it| !it.opened_node_ports().is_disjoint(ports)).peekable();
        asking.peek()?;
        Some(asking.fold(self.shown_access(), |all, it| all.narrowed_by(&it.access)))
    }

    /// Only its name tells what a rule admitted before someone edited it. The name for the Internet needs no record.
    fn access_before_edit(&self, service: &Service, family: Family) -> Option<Access> {
        let (resource, listed) =
            (self.rule.resource, self.rule.ports().into_iter().flatten().collect());
        let known = service.versions().map(|it| it.access.clone());
        known.chain([Access::internet()]).find(|access| {
            let shapes = Shape::allowing(access, family, &listed);
            shapes.iter().any(|it| it.name(Form::of(resource)) == resource.name)
        })
    }

    /// Whether the address is in a rule of this kind for these ports that someone has edited.
    fn has_edited_twin(&self, address: IpAddr, ports: &Ports) -> bool {
        let kind = |it: &ObservedRule<'_>| (it.denies(), it.is_guard());
        let mut rules = self.deciders.group.rules_at(address);
        rules.any(|it| !it.is_as_written && kind(it) == kind(self.rule) && it.concerns(ports))
    }
}
