use std::net::IpAddr;

use super::{Child, Link, List, Tracked};
use crate::Name;

pub type PublicIp = Tracked<PublicIpProperties>;
pub type Subnet = Tracked<SubnetProperties>;
pub type Interface = Tracked<InterfaceProperties>;
pub type IpConfiguration = Child<IpConfigurationProperties>;
pub type PrivateLink = Tracked<PrivateLinkProperties>;
pub type RouteTable = Tracked<RouteTableProperties>;
pub type Route = Child<RouteProperties>;

model! {
    PublicIpProperties {
        state: Option<Name> = "provisioningState",
        address: Option<String> = "ipAddress",
        version: Option<Name> = "publicIPAddressVersion",
        allocation: Option<Name> = "publicIPAllocationMethod",
        prefix: Option<Link> = "publicIPPrefix",
        dns: Option<DnsSettings> = "dnsSettings",
        ip_tags: List<IpTag> = "ipTags",
        /// Read-only: the frontend or NIC that holds this address.
        holder: Option<Link> = "ipConfiguration",
        nat_gateway: Option<Link> = "natGateway",
    }

    DnsSettings {
        label: Option<Name> = "domainNameLabel",
        fqdn: Option<String> = "fqdn",
    }

    IpTag {
        kind: String = "ipTagType",
        tag: String = "tag",
    }

    SubnetProperties {
        state: Option<Name> = "provisioningState",
        prefix: Option<String> = "addressPrefix",
        prefixes: List<String> = "addressPrefixes",
        private_link_policies: Option<Name> = "privateLinkServiceNetworkPolicies",
    }

    InterfaceProperties {
        state: Option<Name> = "provisioningState",
        primary: Option<bool> = "primary",
        machine: Option<Link> = "virtualMachine",
        ip_configurations: List<IpConfiguration> = "ipConfigurations",
    }

    /// An address of a NIC, of a scale set's NIC template, or of a private link service.
    IpConfigurationProperties {
        primary: Option<bool> = "primary",
        address: Option<String> = "privateIPAddress",
        version: Option<Name> = "privateIPAddressVersion",
        allocation: Option<Name> = "privateIPAllocationMethod",
        subnet: Option<Link> = "subnet",
        public_ip: Option<Link> = "publicIPAddress",
        pools: List<Link> = "loadBalancerBackendAddressPools",
    }

    PrivateLinkProperties {
        state: Option<Name> = "provisioningState",
        frontends: List<Link> = "loadBalancerFrontendIpConfigurations",
        ip_configurations: List<IpConfiguration> = "ipConfigurations",
        connections: List<Link> = "privateEndpointConnections",
        proxy_protocol: Option<bool> = "enableProxyProtocol",
        fqdns: List<String> = "fqdns",
        visibility: Option<Subscriptions> = "visibility",
        auto_approval: Option<Subscriptions> = "autoApproval",
    }

    RouteTableProperties {
        state: Option<Name> = "provisioningState",
        routes: List<Route> = "routes",
    }

    RouteProperties {
        /// A range, or a service tag.
        prefix: Option<String> = "addressPrefix",
        hop_type: Option<Name> = "nextHopType",
        hop: Option<String> = "nextHopIpAddress",
    }

    Subscriptions {
        subscriptions: List<String> = "subscriptions",
    }
}

/// Whether an address version field says IPv6. Azure leaves it out for IPv4.
pub fn is_ipv6(version: &Option<Name>) -> bool {
    version.as_ref().is_some_and(|version| version == "IPv6")
}

impl PublicIpProperties {
    pub fn address(&self) -> Option<IpAddr> {
        self.address.as_ref()?.parse().ok()
    }
}

impl SubnetProperties {
    pub fn all_prefixes(&self) -> impl Iterator<Item = &str> {
        self.prefix.iter().chain(self.prefixes.iter()).map(String::as_str)
    }
}

impl IpConfigurationProperties {
    pub fn address(&self) -> Option<IpAddr> {
        self.address.as_ref()?.parse().ok()
    }
}
