//! Every annotation, declared once. Parsing, error texts and `docs/annotations.md` come from here.

use std::fmt::Write;
use std::marker::PhantomData;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use azure::Name;
use ipnet::IpNet;

use super::value::{
    Commas, DnsLabel, Pair, PrefixId, ProbeProtocol, ServiceTag, Sifted, Spaces, Value, Within,
};

pub const PREFIX: &str = "service.beta.kubernetes.io/";

/// Unless it is `false`, it leaves what was changed in Azure by hand, as `--drift=report` does for all.
pub const PAUSE_DRIFT_REPAIR: &str = "lazuli/pause-drift-repair";

/// Stands for a Service port's number in a name.
pub const PORT: &str = "{N}";

/// The annotations whose entries all go into one security rule.
pub const LISTS_OF_RANGES: [&str; 2] = [ALLOWED_RANGES.declared.name, SOURCE_RANGES.declared.name];
/// Those of which each entry opens every port once more.
pub const LISTS_OF_FLOWS: [&str; 2] = [ALLOWED_TAGS.declared.name, ADDITIONAL_IPS.declared.name];

/// An annotation's declaration, whatever its type.
pub struct Declared {
    pub name: &'static str,
    pub describe: fn() -> String,
    pub default: Option<&'static str>,
    pub help: &'static str,
    /// It keeps traffic away, so a Service is never served as if a garbled one were not there.
    pub restricts: bool,
}

pub(crate) struct Annotation<T> {
    pub declared: Declared,
    port: Option<u16>,
    value: PhantomData<T>,
}

impl<T> Annotation<T> {
    pub fn of_port(self, port: u16) -> Self {
        Self { port: Some(port), ..self }
    }

    pub fn key(&self) -> String {
        let key = format!("{PREFIX}{}", self.declared.name);
        self.port.map(|port| key.replace(PORT, &port.to_string())).unwrap_or(key)
    }
}

macro_rules! annotations {
    (@default) => { None };
    (@default $default:literal) => { Some($default) };
    (@mark) => { false };
    (@mark restricts) => { true };
    ($($section:literal {
        $($(#[$mark:ident])? $id:ident: $type:ty = $name:literal $(or $default:literal)?, $help:literal;)*
    })*) => {
        $($(pub(crate) const $id: Annotation<$type> = Annotation {
            declared: Declared {
                name: $name,
                describe: <$type>::describe,
                default: annotations!(@default $($default)?),
                help: $help,
                restricts: annotations!(@mark $($mark)?),
            },
            port: None,
            value: PhantomData,
        };)*)*

        /// The annotations under the headings of the reference page.
        pub const SECTIONS: &[(&str, &[Declared])] = &[$(($section, &[$($id.declared),*])),*];
    };
}

annotations! {
    "Addresses" {
        #[restricts]
        INTERNAL: bool = "azure-load-balancer-internal" or "false",
            "A private address on the internal load balancer. Changing it moves the Service and releases its managed public IP.";
        #[restricts]
        SUBNET: Name = "azure-load-balancer-internal-subnet",
            "The subnet of an internal Service, instead of `subnetName`. Without `azure-load-balancer-internal` the Service is refused.";
        IPV4: Ipv4Addr = "azure-load-balancer-ipv4",
            "A fixed address, ahead of `spec.loadBalancerIP`. For a public Service it must belong to an existing public IP. Services with the same address share a frontend.";
        IPV6: Ipv6Addr = "azure-load-balancer-ipv6",
            "The same for IPv6.";
        IP_NAME: Name = "azure-pip-name",
            "An existing public IP by name, ahead of a prefix and a fixed address.";
        IP_NAME_V6: Name = "azure-pip-name-ipv6",
            "The same for IPv6. An IPv6-only Service may use either key.";
        IP_PREFIX: PrefixId = "azure-pip-prefix-id",
            "The prefix to take a new public IP from, ahead of a fixed address. Standard SKU only.";
        IP_PREFIX_V6: PrefixId = "azure-pip-prefix-id-ipv6",
            "The same for IPv6. An IPv6-only Service may use either key.";
        IP_GROUP: Name = "azure-load-balancer-resource-group",
            "The resource group of the public IP, not of the load balancer.";
        DNS_LABEL: DnsLabel = "azure-dns-label-name",
            "The public IP's DNS label. An empty value clears it; removing the annotation leaves it.";
        TAGS: Sifted<Pair> = "azure-pip-tags",
            "Tags for a managed public IP, over those of the configuration.";
        IP_TAGS: Sifted<Pair> = "azure-pip-ip-tags",
            "IP tags, as `type=tag`. A change gives an unshared managed IP **a new address**, unless `enableIPTagMutationForExistingPublicIP` is set.";
        ADDITIONAL_IPS: Commas<IpAddr> = "azure-additional-public-ips",
            "Addresses to add to the status and to the security rules, and to nothing else.";
    }
    "Choice of load balancer" {
        MODE: Commas<Name> = "azure-load-balancer-mode",
            "Basic SKU only: `__auto__`, or the availability sets or scale sets that may serve it.";
        CONFIGURATIONS: Commas<Name> = "azure-load-balancer-configurations",
            "The entries of `multipleStandardLoadBalancerConfigurations` that may serve it. Not together with a fixed address or IP name.";
    }
    "Rules" {
        IDLE_MINUTES: Within<4, 100> = "azure-load-balancer-tcp-idle-timeout" or "4",
            "Minutes until an idle connection is dropped.";
        NO_TCP_RESET: bool = "azure-load-balancer-disable-tcp-reset" or "false",
            "Drop idle connections without a TCP reset.";
        HA_PORTS: bool = "azure-load-balancer-enable-high-availability-ports" or "false",
            "One rule for every port and protocol. Internal Services on the Standard SKU only.";
        NO_FLOATING_IP: bool = "azure-disable-load-balancer-floating-ip" or "false",
            "Send traffic to the Nodes' own addresses and node ports. The security rules then name those.";
        #[restricts]
        PORT_NO_RULE: bool = "port_{N}_no_lb_rule" or "false",
            "No rule and no probe for this port. The security group still opens it.";
    }
    "Access" {
        #[restricts]
        ALLOWED_RANGES: Sifted<IpNet> = "azure-allowed-ip-ranges",
            "The sources to admit, instead of the Internet. Not together with `spec.loadBalancerSourceRanges`. An invalid entry is skipped and adds the deny rule.";
        #[restricts]
        SOURCE_RANGES: Sifted<IpNet> = "load-balancer-source-ranges",
            "The same; the two lists are united.";
        #[restricts]
        ALLOWED_TAGS: Sifted<ServiceTag> = "azure-allowed-service-tags",
            "The service tags to admit, instead of the Internet.";
        #[restricts]
        DENY_OTHERS: bool = "azure-deny-all-except-load-balancer-source-ranges" or "false",
            "With source ranges or service tags: add a rule that denies all other sources, the virtual network included. With floating IP off it covers the Service's node ports only, and health probes stay admitted.";
        #[restricts]
        NO_SECURITY_RULES: bool = "azure-disable-load-balancer-nsg-rule" or "false",
            "Keep the Service out of the security group. Azure then enforces none of the settings above, and a Warning says so.";
    }
    "Health probes" {
        PROBE_PROTOCOL: ProbeProtocol = "azure-load-balancer-health-probe-protocol" or "tcp",
            "For ports without an `appProtocol`. Any other value, and `https` on the Basic SKU, gives TCP.";
        PROBE_PATH: String = "azure-load-balancer-health-probe-request-path" or "/",
            "The path of HTTP and HTTPS probes.";
        PROBE_INTERVAL: Within<5, 59> = "azure-load-balancer-health-probe-interval" or "5",
            "Seconds between probes. Interval times count must be below 120.";
        PROBE_COUNT: Within<2, 23> = "azure-load-balancer-health-probe-num-of-probe" or "2",
            "The results in a row that change a Node's health.";
        PORT_NO_PROBE: bool = "port_{N}_no_probe_rule" or "false",
            "A rule without a probe for this port.";
        PORT_PROBE_PORT: String = "port_{N}_health-probe_port",
            "The port to probe. The name or number of a Service port means its node port; any other number is taken as it is. It also replaces the probe of a Local Service.";
        PORT_PROBE_PROTOCOL: ProbeProtocol = "port_{N}_health-probe_protocol",
            "This port's probe protocol, ahead of its `appProtocol`.";
        PORT_PROBE_PATH: String = "port_{N}_health-probe_request-path",
            "This port's probe path.";
        PORT_PROBE_INTERVAL: Within<5, 59> = "port_{N}_health-probe_interval",
            "This port's probe interval.";
        PORT_PROBE_COUNT: Within<2, 23> = "port_{N}_health-probe_num-of-probe",
            "This port's probe count.";
    }
    "Private Link" {
        LINK: bool = "azure-pls-create" or "false",
            "A private link service on the IPv4 frontend. The Service must be internal or have floating IP off, and the pools must be of NICs. It is deleted with the frontend, not with this annotation.";
        LINK_NAME: Name = "azure-pls-name",
            "Its name, instead of `pls-{frontend}`. It cannot change later.";
        LINK_GROUP: Name = "azure-pls-resource-group",
            "Its resource group, instead of `privateLinkServiceResourceGroup`.";
        LINK_SUBNET: Name = "azure-pls-ip-configuration-subnet",
            "The subnet of its NAT addresses, instead of the Service's. That subnet's `privateLinkServiceNetworkPolicies` is disabled.";
        LINK_ADDRESS_COUNT: Within<1, 8> = "azure-pls-ip-configuration-ip-address-count" or "1",
            "The number of NAT addresses, static ones included.";
        LINK_ADDRESSES: Spaces<Ipv4Addr> = "azure-pls-ip-configuration-ip-address",
            "Static NAT addresses. The first is the primary one.";
        LINK_FQDNS: Spaces<String> = "azure-pls-fqdns",
            "Its domain names.";
        LINK_VISIBILITY: Spaces<String> = "azure-pls-visibility",
            "The subscriptions that may see it, or `*` for all.";
        LINK_AUTO_APPROVAL: Spaces<String> = "azure-pls-auto-approval",
            "The subscriptions whose connections are approved without asking.";
        LINK_PROXY_PROTOCOL: bool = "azure-pls-proxy-protocol" or "false",
            "Send the TCP PROXY header. A Local Service is then probed on its node ports.";
    }
}

/// Known to the in-tree provider only.
pub const LEGACY_SHARED_RULE: &str = "azure-shared-securityrule";

pub fn all() -> impl Iterator<Item = &'static Declared> {
    SECTIONS.iter().flat_map(|(_, declared)| *declared)
}

/// The tables of `docs/annotations.md`.
pub fn reference() -> String {
    let mut page = String::new();
    for (section, annotations) in SECTIONS {
        write!(
            page,
            "\n## {section}\n\n| Annotation | Value | Default | Effect |\n|---|---|---|---|\n"
        )
        .ok();
        for Declared { name, describe, default, help, .. } in *annotations {
            let default = default.map(|default| format!("`{default}`")).unwrap_or_default();
            writeln!(page, "| `{name}` | {} | {default} | {help} |", describe()).ok();
        }
    }
    page
}
