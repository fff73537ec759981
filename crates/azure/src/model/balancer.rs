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
