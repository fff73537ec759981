//! The lab's addresses. They exist only in its namespaces, and none is one of Azure's own.
//!
//! Machines and frontends have the addresses that the simulator gives them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

/// Where machines and clients find what Azure and a managed control plane would serve.
pub const PLATFORM: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 99, 0, 1));
pub const API_SERVER: SocketAddr = SocketAddr::new(PLATFORM, 6443);
pub const RESOURCE_MANAGER: SocketAddr = SocketAddr::new(PLATFORM, 8443);
pub const INSTANCE_METADATA: SocketAddr = SocketAddr::new(PLATFORM, 8080);
/// The one name that machines can resolve. The simulator serves it on the port of [`RESOURCE_MANAGER`].
pub const CONTAINER_REGISTRY: &str = "lab.registry.invalid";

/// The sources of health probes, for which the service tag `AzureLoadBalancer` stands.
pub const PROBE_SOURCES: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(10, 99, 0, 2)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0x99, 0, 0, 0, 0, 0, 2)),
];

/// The next hop of every machine and client.
pub(crate) const GATEWAYS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(10, 224, 0, 1)),
    IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1)),
];

/// What the service tag `Internet` stands for: the clients there, and the simulator's public IPs.
pub(crate) const INTERNET: [&str; 4] =
    ["198.18.0.0/15", "198.51.100.0/24", "203.0.113.0/24", "2001:db8::/32"];

/// IPv4 first, in each of these.
pub(crate) const POD_RANGES: [&str; 2] = ["10.244.0.0/16", "fd00:244::/56"];
pub(crate) const SERVICE_RANGES: [&str; 2] = ["10.0.0.0/16", "fd00:10::/108"];
/// The cluster IP of the Service `kubernetes`.
pub(crate) const KUBERNETES_SERVICE: &str = "10.0.0.1";

/// The one of a pair of addresses that is in the family of `other`.
pub(crate) fn in_family_of(other: IpAddr, pair: [IpAddr; 2]) -> IpAddr {
    pair[usize::from(other.is_ipv6())]
}

/// The base URL of a machine's instance metadata.
pub(crate) fn metadata_url(machine: &str) -> String {
    format!("http://{INSTANCE_METADATA}/imds/{machine}")
}
