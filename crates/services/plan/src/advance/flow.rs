//! The traffic that a Service asks for, and whether the security group has the entries for it.

use std::net::IpAddr;

use reconcile::{Family, Step, refuse};

use crate::assign::{Assignment, Target, TargetFrontend};
use crate::input::Input;
use crate::names;
use crate::observe::ObservedGroup;
use crate::parse::Ports;
use crate::pools::Pools;
use crate::security_rule::Shape;

/// Traffic to some ports of some addresses, and the security rules that it needs.
pub struct Flow {
    /// They are sorted, since each of thousands of Nodes is looked up here.
    pub addresses: Vec<IpAddr>,
    pub is_on_nodes: bool,
    pub ports: Ports,
    pub shapes: Vec<Shape>,
}

impl Flow {
    fn only_guarded(mut self) -> Self {
        self.shapes.retain(Shape::is_guard);
        self
    }

    pub fn reaches(&self, address: IpAddr) -> bool {
        self.addresses.binary_search(&address).is_ok()
    }

    pub fn entries(&self) -> impl Iterator<Item = (&Shape, IpAddr)> {
        let addresses = |family| self.addresses.iter().filter(move |it| Family::of(**it) == family);
        self.shapes
            .iter()
            .flat_map(move |shape| addresses(shape.family).map(move |it| (shape, *it)))
    }
}

/// The flows that upstream would open, and those where the packets really go if they must be denied there.
pub fn flows<'a>(
    input: Input<'a>,
    service: &Assignment<'a>,
    target: &Target<'a>,
    pools: &Pools<'a>,
) -> Step<Vec<Flow>> {
    let desired = target.desired();
    let access = &desired.access;
    let flow = |mut addresses: Vec<IpAddr>, is_on_nodes, ports: Ports| {
        addresses.sort_unstable();
        let families = Family::BOTH
            .into_iter()
            .filter(|it| addresses.iter().any(|address| Family::of(*address) == *it));
        let shapes = families.flat_map(|family| {
            let denying = access.denies_others.then(|| Shape::denying(family, &ports, is_on_nodes));
            Shape::allowing(access, family, &ports).into_iter().chain(denying.into_iter().flatten())
        });
        Flow { shapes: shapes.collect(), addresses, is_on_nodes, ports }
    };
    let denies_at = |family, floats| access.denies_others && desired.floats(family) == floats;
    let on_frontend =
        |address: &IpAddr| desired.floating_ip || denies_at(Family::of(*address), true);
    let is_trial =
        |address: &IpAddr| target.frontends().any(|it| it.is_trial && it.address == Some(*address));
    let (trials, own) = target.held_addresses().filter(on_frontend).partition(is_trial);
    // Nobody is told of a trial address, so it is not opened.
    let trials = flow(trials, false, desired.frontend_ports()).only_guarded();
    let mut flows = vec![trials, flow(own, false, desired.frontend_ports())];
    if !desired.additional_addresses.is_empty() {
        let ports =
            if desired.floating_ip { desired.frontend_ports() } else { desired.node_ports() };
        let additional = |ports| flow(desired.additional_addresses.clone(), false, ports);
        flows.push(additional(ports));
        // Upstream opens the node ports there, but clients are told the Service's.
        if !desired.floating_ip && access.denies_others {
            flows.push(additional(desired.frontend_ports()).only_guarded());
        }
    }
    // Like upstream, it opens the Nodes in the other family's pool too.
    let goes_to_nodes = |it: &Family| {
        !desired.floating_ip || (desired.addresses.contains_key(it) && denies_at(*it, false))
    };
    if Family::BOTH.iter().any(goes_to_nodes) {
        let own = Family::BOTH
            .map(|family| names::pool(input.settings, service.service(), desired, family));
        let backends = pools.backends(own.iter().map(|name| (&target.balancer, &**name)));
        let mut backends =
            if access.needs_rules() { backends? } else { backends.unwrap_or_default() };
        if let Some(problem) = backends.unread.filter(|_| access.denies_others) {
            return refuse(problem);
        }
        for addresses in [&mut backends.serving, &mut backends.leaving] {
            addresses.retain(|address| goes_to_nodes(&Family::of(*address)));
        }
        if access.denies_others {
            flows.push(flow(backends.leaving, true, desired.node_ports()).only_guarded());
        }
        flows.push(flow(backends.serving, true, desired.node_ports()));
    }
    Ok(flows)
}

/// Whether no source beyond those that the Service names could reach the rules of its target.
pub fn is_restricted_in_time(input: Input<'_>, target: &Target<'_>, flows: &[Flow]) -> bool {
    let access = &target.desired().access;
    let Some(group) = input.network.group().filter(|_| access.is_restricted) else { return true };
    let ports = target.desired().frontend_ports();
    let is_narrow = |address: IpAddr, ports: &Ports| {
        !group.is_changing(address) && !group.admits_more_than(access, address, ports)
    };
    // A new private address has no entries, but a public one may have any from its past.
    let is_safe = |it: &TargetFrontend<'_>| match it.address {
        _ if access.denies_others && !it.is_held => false,
        Some(address) => is_narrow(address, &ports),
        None => it.ip.is_none(),
    };
    group.in_effect.is_ok()
        && target.frontends().all(is_safe)
        && flows.iter().all(|flow| flow.addresses.iter().all(|it| is_narrow(*it, &flow.ports)))
        && are_in_place(input, flows, Shape::is_guard)
}

pub fn are_in_place(input: Input<'_>, flows: &[Flow], matters: impl Fn(&Shape) -> bool) -> bool {
    let mut entries = flows.iter().flat_map(Flow::entries).filter(|(shape, _)| matters(shape));
    let group = input.network.group().filter(|group| group.in_effect.is_ok());
    entries.all(|(shape, address)| group.is_some_and(|it| it.keeps_having(shape, address)))
}

pub fn is_changing(group: &ObservedGroup<'_>, flows: &[Flow]) -> bool {
    flows.iter().flat_map(|flow| &flow.addresses).any(|address| group.is_changing(*address))
}
