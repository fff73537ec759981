//! The parts of Azure's resources that decide where packets go and what machines there are.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use ipnet::IpNet;

/// All IDs are in lower case.
#[derive(Debug, Default, PartialEq)]
pub struct Model {
    pub machines: Vec<Machine>,
    /// Every managed disk's size in GiB, by ID.
    pub disks: BTreeMap<String, u64>,
    pub frontends: BTreeSet<IpAddr>,
    pub rules: Vec<BalancingRule>,
    /// Each group's rules in the order of priority, Azure's defaults last.
    pub security_groups: BTreeMap<String, Vec<SecurityRule>>,
    /// Those of the tables on the machines' subnets.
    pub routes: BTreeSet<Route>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Machine {
    /// The host name, which is a DNS label.
    pub name: String,
    pub is_running: bool,
    /// Those of the primary NIC.
    pub addresses: Vec<IpAddr>,
    /// The subnet's and the NIC's. A packet must pass both.
    pub security_groups: Vec<String>,
    pub disks: Vec<Disk>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Disk {
    pub lun: u8,
    pub id: String,
}

#[derive(Debug, PartialEq)]
pub struct BalancingRule {
    pub frontend: IpAddr,
    pub is_public: bool,
    /// `None` stands for every protocol and port, which Azure calls HA ports.
    pub ports: Option<Ports>,
    pub has_floating_ip: bool,
    pub affinity: Affinity,
    pub probe: Option<Probe>,
    /// Those in the frontend's family.
    pub members: Vec<Member>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ports {
    pub protocol: Protocol,
    pub frontend: u16,
    pub backend: u16,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Tcp,
    Udp,
    Icmp,
    Esp,
    Ah,
}

/// What of a connection picks its member.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Affinity {
    Connection,
    Source,
    SourceAndProtocol,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Member {
    pub address: IpAddr,
    /// The admin state, which overrides the probe.
    pub forced_up: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Probe {
    pub protocol: ProbeProtocol,
    pub port: u16,
    pub path: String,
    pub interval: Duration,
    /// How many probes in a row must go unanswered.
    pub threshold: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ProbeProtocol {
    Tcp,
    Http,
    Https,
}

/// One member under one probe.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    pub address: IpAddr,
    pub probe: Probe,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SecurityRule {
    pub is_inbound: bool,
    pub allows: bool,
    /// `None` stands for any.
    pub protocol: Option<Protocol>,
    pub source: Side,
    pub destination: Side,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Side {
    /// With service tags resolved.
    pub prefixes: Vec<IpNet>,
    /// `None` stands for any, and covers protocols without ports.
    pub ports: Option<Vec<RangeInclusive<u16>>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    pub prefix: IpNet,
    /// `None` drops the packets.
    pub next_hop: Option<IpAddr>,
}

impl Model {
    pub fn probe_targets(&self) -> BTreeSet<Target> {
        let members =
            self.rules.iter().flat_map(|rule| rule.members.iter().map(move |it| (rule, it)));
        members.filter_map(|(rule, member)| rule.target(member)).collect()
    }
}

impl BalancingRule {
    fn target(&self, member: &Member) -> Option<Target> {
        Some(Target { address: member.address, probe: self.probe.clone()? })
    }

    /// The members that take new connections. Without a probe all do, whatever their admin state.
    pub fn serving(&self, is_healthy: impl Fn(&Target) -> bool) -> impl Iterator<Item = IpAddr> {
        let serves = move |member: &&Member| {
            self.target(member).is_none_or(|it| member.forced_up.unwrap_or_else(|| is_healthy(&it)))
        };
        self.members.iter().filter(serves).map(|member| member.address)
    }
}
