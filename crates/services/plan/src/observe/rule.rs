//! Where a load-balancing rule takes traffic from, and where it leads.

use std::net::IpAddr;

use azure::model::Rule;

use super::balancer::ObservedFrontend;
use crate::parse::Protocol;

/// The address that a rule's packets have when they reach a Node, and so the one that a security rule must name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Destination {
    /// Each Node's own.
    Nodes,
    Frontend(IpAddr),
}

/// `None` while the frontend's address is needed and not known.
pub fn destination(rule: &Rule, frontend: &ObservedFrontend<'_>) -> Option<Destination> {
    if floats(rule) {
        frontend.address.map(Destination::Frontend)
    } else {
        Some(Destination::Nodes)
    }
}

pub fn floats(rule: &Rule) -> bool {
    rule.properties.floating_ip == Some(true)
}

/// The port that clients use. A rule for all ports has 0.
pub fn frontend_port(rule: &Rule) -> (Protocol, u16) {
    (Protocol::parse(&rule.properties.protocol), rule.properties.frontend_port.unwrap_or_default())
}

/// That port, unless the rule is for all ports.
pub fn single_frontend_port(rule: &Rule) -> Option<(Protocol, u16)> {
    Some(frontend_port(rule)).filter(|(_, port)| *port != 0)
}

/// The port at which its packets arrive. A rule for all ports has none.
pub fn backend_port(rule: &Rule) -> Option<(Protocol, u16)> {
    let port = rule.properties.backend_port.filter(|port| *port != 0)?;
    Some((Protocol::parse(&rule.properties.protocol), port))
}

/// That port, if the packets arrive at the Nodes' own addresses.
pub fn node_port(rule: &Rule) -> Option<(Protocol, u16)> {
    backend_port(rule).filter(|_| !floats(rule))
}
