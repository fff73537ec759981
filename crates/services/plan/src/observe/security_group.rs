//! The security group, as entries of the rules that have our names.

use std::collections::BTreeSet;
use std::net::IpAddr;

use azure::model::{SecurityGroup, SecurityRule, State};
use azure::{ResourceId, Scope};
use foldhash::HashMap;
use ipnet::IpNet;
use reconcile::{Family, ServiceId, Step, View};

use crate::cluster::Cluster;
use crate::parse::{Access, Ports, Protocol, Service};
use crate::security_rule::{ANY, Form, OUR_PRIORITIES, PREFIX, RANGE_BITS, Shape, Verdict};

pub struct ObservedGroup<'a> {
    pub resource: &'a SecurityGroup,
    /// Passes if what it shows is in effect.
    pub in_effect: Step<()>,
    /// The rules with our prefix.
    pub rules: Vec<ObservedRule<'a>>,
    /// The in-tree provider's rules.
    pub legacy_rules: Vec<LegacyRule<'a>>,
    /// The destinations that a write under way is changing.
    pub changing: Option<&'a BTreeSet<IpAddr>>,
    by_address: HashMap<IpAddr, Vec<usize>>,
}

pub struct ObservedRule<'a> {
    pub resource: &'a SecurityRule,
    /// Moved out of our priorities, a rule is the user's.
    pub is_ours: bool,
    /// What it says, if a shape can say that.
    pub shape: Option<Shape>,
    /// Its name fits its shape, so nobody has edited it by hand.
    pub is_as_written: bool,
    pub addresses: BTreeSet<IpAddr>,
    /// The destinations that we cannot have written.
    pub other_destinations: Vec<&'a str>,
}

impl<'a> ObservedGroup<'a> {
    pub(super) fn read(
        view: &mut View<'a>,
        cluster: &Cluster,
        is_the_clusters: impl Fn(&ServiceId) -> bool,
    ) -> Step<Option<Self>> {
        let Some(id) = &view.config.security_group else { return Ok(None) };
        let scope = Scope::SecurityGroup(id.clone());
        let Some(resource) = view.get::<SecurityGroup>(&scope, id)? else { return Ok(None) };
        let all = || resource.properties.rules.iter();
        let rules: Vec<_> =
            all().filter(|it| it.name.starts_with(PREFIX)).map(ObservedRule::new).collect();
        let mut by_address: HashMap<_, Vec<_>> = HashMap::default();
        for (position, rule) in rules.iter().enumerate() {
            rule.addresses.iter().for_each(|it| by_address.entry(*it).or_default().push(position));
        }
        Ok(Some(Self {
            resource,
            in_effect: view.in_effect(&scope, id, State::of(&resource.properties.state)),
            rules,
            legacy_rules: all()
                .filter_map(|rule| LegacyRule::new(rule, cluster, &is_the_clusters))
                .collect(),
            changing: view.observed.pending.get(id).map(|effect| &effect.addresses),
            by_address,
        }))
    }

    pub fn id(&self) -> &'a ResourceId {
        &self.resource.id
    }

    pub fn state(&self) -> State {
        State::of(&self.resource.properties.state)
    }

    pub fn rules_at(&self, address: IpAddr) -> impl Iterator<Item = &ObservedRule<'a>> + Clone {
        self.by_address.get(&address).into_iter().flatten().filter_map(|it| self.rules.get(*it))
    }

    pub fn is_changing(&self, address: IpAddr) -> bool {
        self.changing.is_some_and(|addresses| addresses.contains(&address))
    }

    /// Whether a rule of ours names the address, or may once a write has ended.
    pub fn lists(&self, address: IpAddr) -> bool {
        let names_it = |rule: &LegacyRule<'_>| {
            rule.resource.properties.all_destinations().any(|it| it.parse() == Ok(address))
        };
        self.rules_at(address).any(|rule| rule.is_ours)
            || self.is_changing(address)
            || self.legacy_rules.iter().any(names_it)
    }

    /// The in-tree provider's rules for the Service that name no address, and so do not close with one.
    pub fn open_ended_rules_of(
        &self,
        service: &ServiceId,
    ) -> impl Iterator<Item = &'a SecurityRule> {
        let own = self.legacy_rules.iter().filter(move |it| it.owner.as_ref() == Some(service));
        own.map(|it| it.resource).filter(|it| is_open_ended(it))
    }

    /// Whether the rules on the address do all that a rule of this shape would.
    pub fn has(&self, wanted: &Shape, address: IpAddr) -> bool {
        let shapes = self.rules_at(address).filter_map(|rule| rule.shape.as_ref());
        wanted.ports.iter().all(|port| shapes.clone().any(|shape| shape.covers(wanted, *port)))
    }

    /// The same, if no write under way may change that.
    pub fn keeps_having(&self, wanted: &Shape, address: IpAddr) -> bool {
        self.has(wanted, address) && !self.is_changing(address)
    }

    /// The allow rules of ours for one of these ports of the address.
    fn allow_rules_at(
        &self,
        address: IpAddr,
        ports: &Ports,
    ) -> impl Iterator<Item = &ObservedRule<'a>> {
        self.rules_at(address).filter(|it| it.is_ours && !it.denies() && it.concerns(ports))
    }

    /// Whether a rule of ours or of the in-tree provider admits more than `access` to these ports.
    pub fn admits_more_than(&self, access: &Access, address: IpAddr, ports: &Ports) -> bool {
        let legacy =
            self.legacy_rules.iter().filter(|it| it.covers(address, ports)).map(|it| it.resource);
        let mut rules = self.allow_rules_at(address, ports).map(|it| it.resource).chain(legacy);
        rules.any(|rule| admits_more_than(rule, access, Family::of(address)))
    }
}

impl<'a> ObservedRule<'a> {
    fn new(resource: &'a SecurityRule) -> Self {
        let form = Form::of(resource);
        let widest = if form == Form::Compact { RANGE_BITS } else { 0 };
        let (mut addresses, mut other_destinations) = (BTreeSet::new(), Vec::new());
        for text in resource.properties.all_destinations() {
            let range = || text.parse::<IpNet>().ok().filter(|_| form == Form::Compact);
            let range = text.parse::<IpAddr>().map(IpNet::from).ok().or_else(range);
            match range.filter(|it| it.max_prefix_len() - it.prefix_len() <= widest) {
                Some(range) => {
                    let singles = range.subnets(range.max_prefix_len()).into_iter().flatten();
                    addresses.extend(singles.map(|single| single.addr()));
                }
                None => other_destinations.push(text),
            }
        }
        let shape = addresses.first().and_then(|first| Shape::of(resource, Family::of(*first)));
        let name = resource.name.trim_end_matches('_');
        Self {
            resource,
            is_ours: resource.properties.priority.is_some_and(|it| OUR_PRIORITIES.contains(&it)),
            is_as_written: shape.as_ref().is_some_and(|shape| shape.name(form) == name),
            shape,
            addresses,
            other_destinations,
        }
    }

    pub fn denies(&self) -> bool {
        self.resource.properties.denies()
    }

    pub fn is_guard(&self) -> bool {
        self.denies() || self.shape.as_ref().is_some_and(Shape::is_guard)
    }

    /// Whether it is ours, and admits clients to one of these ports.
    pub fn opens(&self, ports: &Ports) -> bool {
        self.is_ours && !self.is_guard() && self.concerns(ports)
    }

    pub fn denies_all(&self) -> bool {
        self.shape.as_ref().is_some_and(|shape| shape.verdict == Verdict::DenyAll)
    }

    /// The ports that it lists. `None` if it may be for any.
    pub fn ports(&self) -> Option<impl Iterator<Item = (Protocol, u16)>> {
        self.shape.as_ref().filter(|_| !self.denies_all()).map(Shape::all_ports)
    }

    pub fn concerns(&self, ports: &Ports) -> bool {
        self.ports().is_none_or(|mut listed| listed.any(|port| ports.contains(&port)))
    }
}

pub fn admits_more_than(rule: &SecurityRule, access: &Access, family: Family) -> bool {
    !rule.properties.denies() && !rule.properties.all_sources().all(|it| access.admits(it, family))
}

fn is_open_ended(rule: &SecurityRule) -> bool {
    rule.properties.all_destinations().any(|it| it == ANY)
}

/// The in-tree provider named its rules `{Service}-TCP-80-Internet` and `shared-TCP-80-Internet`.
pub struct LegacyRule<'a> {
    pub resource: &'a SecurityRule,
    /// `None` for a shared rule.
    pub owner: Option<ServiceId>,
    pub port: (Protocol, u16),
}

impl<'a> LegacyRule<'a> {
    fn new(
        resource: &'a SecurityRule,
        cluster: &Cluster,
        is_the_clusters: impl Fn(&ServiceId) -> bool,
    ) -> Option<Self> {
        let parts: Vec<&str> = resource.name.split('-').collect();
        let owner = ServiceId::in_name(parts.first()?);
        let port = parts.windows(3).find_map(|it| match it {
            [protocol @ ("TCP" | "UDP" | "SCTP"), port, _] => {
                Some((Protocol::parse(protocol), port.parse().ok()?))
            }
            _ => None,
        })?;
        let shares_it = |it: &Service| {
            it.asked().has_legacy_shared_rule && it.asked().frontend_ports().contains(&port)
        };
        // A rule for any destination is the cluster's only if one of its Services is behind it.
        let is_ours = match &owner {
            Some(owner) => !is_open_ended(resource) || is_the_clusters(owner),
            None => {
                parts.first() == Some(&"shared")
                    && (!is_open_ended(resource)
                        || cluster.services.values().any(|it| shares_it(it)))
            }
        };
        is_ours.then_some(Self { resource, owner, port })
    }

    /// The oldest have the destination `*`.
    pub fn covers(&self, address: IpAddr, ports: &Ports) -> bool {
        let mut destinations = self.resource.properties.all_destinations();
        ports.contains(&self.port) && destinations.any(|it| it == ANY || it.parse() == Ok(address))
    }
}
