use std::net::IpAddr;

use super::{Child, Link, List, Tracked};
use crate::Name;

pub type LoadBalancer = Tracked<BalancerProperties>;
pub type Frontend = Child<FrontendProperties>;
pub type Rule = Child<RuleProperties>;
pub type Probe = Child<ProbeProperties>;
pub type Pool = Child<PoolProperties>;
pub type PoolMember = Child<PoolMemberProperties>;

model! {
    BalancerProperties {
        state: Option<Name> = "provisioningState",
        frontends: List<Frontend> = "frontendIPConfigurations",
        pools: List<Pool> = "backendAddressPools",
        rules: List<Rule> = "loadBalancingRules",
        probes: List<Probe> = "probes",
        nat_rules: List<Child<NatProperties>> = "inboundNatRules",
        nat_pools: List<Child<NatProperties>> = "inboundNatPools",
        outbound_rules: List<Child<OutboundProperties>> = "outboundRules",
    }

    FrontendProperties {
        public_ip: Option<Link> = "publicIPAddress",
        subnet: Option<Link> = "subnet",
        private_address: Option<String> = "privateIPAddress",
        version: Option<Name> = "privateIPAddressVersion",
        allocation: Option<Name> = "privateIPAllocationMethod",
    }

    RuleProperties {
        protocol: Name = "protocol",
        frontend: Option<Link> = "frontendIPConfiguration",
        frontend_port: Option<u16> = "frontendPort",
        /// Azure fills in both pool fields, and refuses a rule in which they disagree.
        pool: Option<Link> = "backendAddressPool",
        pools: List<Link> = "backendAddressPools",
        backend_port: Option<u16> = "backendPort",
        probe: Option<Link> = "probe",
        floating_ip: Option<bool> = "enableFloatingIP",
        tcp_reset: Option<bool> = "enableTcpReset",
        no_outbound_snat: Option<bool> = "disableOutboundSnat",
        idle_minutes: Option<u32> = "idleTimeoutInMinutes",
        distribution: Option<Name> = "loadDistribution",
    }

    ProbeProperties {
        protocol: Name = "protocol",
        port: Option<u16> = "port",
        path: Option<String> = "requestPath",
        interval_seconds: Option<u32> = "intervalInSeconds",
        threshold: Option<u32> = "probeThreshold",
    }

    PoolProperties {
        /// Read-only: the IP configurations of NICs that name this pool.
        interfaces: List<Link> = "backendIPConfigurations",
        /// Azure also lists NIC members here, without an address.
        members: List<PoolMember> = "loadBalancerBackendAddresses",
        network: Option<Link> = "virtualNetwork",
    }

    PoolMemberProperties {
        address: Option<String> = "ipAddress",
        network: Option<Link> = "virtualNetwork",
        /// Read-only: the IP configuration of a NIC member.
        interface: Option<Link> = "networkInterfaceIPConfiguration",
        admin_state: Option<Name> = "adminState",
    }

    /// An inbound NAT rule or NAT pool.
    NatProperties {
        protocol: Name = "protocol",
        frontend: Option<Link> = "frontendIPConfiguration",
        pool: Option<Link> = "backendAddressPool",
        port: Option<u16> = "frontendPort",
        first_port: Option<u16> = "frontendPortRangeStart",
        last_port: Option<u16> = "frontendPortRangeEnd",
    }

    OutboundProperties {
        frontends: List<Link> = "frontendIPConfigurations",
        pool: Option<Link> = "backendAddressPool",
    }
}

impl BalancerProperties {
    pub fn frontend(&self, name: &str) -> Option<&Frontend> {
        self.frontends.iter().find(|frontend| frontend.name == name)
    }

    pub fn pool(&self, name: &str) -> Option<&Pool> {
        self.pools.iter().find(|pool| pool.name == name)
    }

    pub fn nat(&self) -> impl Iterator<Item = &Child<NatProperties>> {
        self.nat_rules.iter().chain(self.nat_pools.iter())
    }

    /// An admin state needs a rule with a probe, and does not go with inbound NAT rules.
    pub fn honours_admin_state(&self, pool: &Name) -> bool {
        let mut rules = self.rules.iter().map(|rule| &rule.properties);
        rules.any(|rule| pool == rule.pool_name() && rule.probe.is_some())
            && !self.nat().flat_map(|nat| &nat.properties.pool).any(|link| pool == link.id.name())
    }

    /// Whether a NAT rule or an outbound rule names the pool.
    pub fn has_other_use_for(&self, pool: &Name) -> bool {
        let outbound = self.outbound_rules.iter().map(|rule| &rule.properties.pool);
        self.nat()
            .map(|nat| &nat.properties.pool)
            .chain(outbound)
            .flatten()
            .any(|link| pool == link.id.name())
    }
}

impl FrontendProperties {
    pub fn private_address(&self) -> Option<IpAddr> {
        self.private_address.as_ref()?.parse().ok()
    }
}

impl RuleProperties {
    pub fn frontend_name(&self) -> &str {
        self.frontend.as_ref().map_or("", |link| link.id.name())
    }

    pub fn pool_name(&self) -> &str {
        self.pool.as_ref().or(self.pools.first()).map_or("", |link| link.id.name())
    }

    pub fn probe_name(&self) -> &str {
        self.probe.as_ref().map_or("", |link| link.id.name())
    }
}

impl PoolMemberProperties {
    pub fn address(&self) -> Option<IpAddr> {
        self.address.as_ref()?.parse().ok()
    }

    pub fn admin_state(&self) -> AdminState {
        match self.admin_state.as_ref().filter(|it| !it.is_empty() && **it != *"None") {
            None => AdminState::None,
            Some(state) if *state == *"Down" => AdminState::Down,
            Some(_) => AdminState::Up,
        }
    }

    pub fn set_admin_state(&mut self, state: AdminState) {
        self.admin_state = Some(format!("{state:?}").into());
    }
}

/// What overrides the health probe for one member of a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AdminState {
    None,
    /// It gets no new connections, and keeps those that it has.
    Down,
    /// Any other state counts as this one.
    Up,
}

impl NatProperties {
    pub fn takes_port(&self, port: u16) -> bool {
        self.port == Some(port)
            || self
                .first_port
                .zip(self.last_port)
                .is_some_and(|(first, last)| (first..=last).contains(&port))
    }
}
