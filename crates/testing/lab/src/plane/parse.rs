//! From ARM's JSON to the [`Model`]. Seeded resources are unchecked, so what cannot be read is left out.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use ipnet::IpNet;
use serde_json::Value;

use super::model::{
    Affinity, BalancingRule, Disk, Machine, Member, Model, Ports, Probe, ProbeProtocol, Protocol,
    Route, SecurityRule, Side,
};
use crate::addresses::{INTERNET, PROBE_SOURCES};

/// The lists whose items other resources refer to by ID.
const CHILDREN: [&str; 5] =
    ["ipConfigurations", "backendAddressPools", "frontendIPConfigurations", "probes", "subnets"];

/// The properties of each resource and child, by its ID in lower case.
struct Resources<'a>(BTreeMap<String, &'a Value>);

impl Model {
    pub fn parse(resources: &[Value]) -> Self {
        let resources = Resources::new(resources);
        let mut model = Self::default();
        let mut pools = BTreeMap::<_, Vec<_>>::new();
        for (_, vm) in resources.of_type("virtualmachines") {
            let nic = resources.follow(primary(&vm["networkProfile"]["networkInterfaces"]));
            let subnet =
                resources.follow(&primary(&nic["ipConfigurations"])["properties"]["subnet"]);
            let machine = machine(vm, nic, subnet);
            if let Some(new) =
                machine.filter(|it| model.machines.iter().all(|old| !it.clashes(old)))
            {
                model.machines.push(new);
            }
            let routes = items(&resources.follow(&subnet["routeTable"])["routes"]);
            model.routes.extend(routes.filter_map(|it| route(&it["properties"])));
            for (pool, address) in memberships(vm, nic) {
                pools.entry(pool).or_default().push(Member { address, forced_up: None });
            }
        }
        for (id, disk) in resources.of_type("disks") {
            model.disks.extend(disk["diskSizeGB"].as_u64().map(|size| (id.clone(), size)));
        }
        for (_, balancer) in resources.of_type("loadbalancers") {
            let frontends = items(&balancer["frontendIPConfigurations"]);
            model.frontends.extend(frontends.filter_map(|it| resources.address(&it["properties"])));
            let rules = items(&balancer["loadBalancingRules"]);
            model.rules.extend(rules.filter_map(|it| resources.rule(&it["properties"], &pools)));
        }
        let tags = Tags::new(&resources, &model.routes);
        for (id, group) in resources.of_type("networksecuritygroups") {
            model.security_groups.insert(id.clone(), security_rules(group, &tags));
        }
        model
    }
}

impl Machine {
    fn clashes(&self, other: &Self) -> bool {
        self.name == other.name || self.addresses.iter().any(|it| other.addresses.contains(it))
    }
}

impl<'a> Resources<'a> {
    fn new(resources: &'a [Value]) -> Self {
        let children =
            |it: &'a Value| CHILDREN.iter().flat_map(|list| items(&it["properties"][list]));
        let all = resources.iter().chain(resources.iter().flat_map(children));
        Self(all.filter_map(|it| Some((id(it)?, &it["properties"]))).collect())
    }

    fn of_type(&self, name: &str) -> impl Iterator<Item = (&String, &'a Value)> {
        let all = self.0.iter().map(|(id, properties)| (id, *properties));
        all.filter(move |(id, _)| id.rsplit('/').nth(1) == Some(name))
    }

    fn follow(&self, reference: &Value) -> &'a Value {
        id(reference).and_then(|id| self.0.get(&id).copied()).unwrap_or(&Value::Null)
    }

    fn address(&self, frontend: &Value) -> Option<IpAddr> {
        address(&frontend["privateIPAddress"])
            .or_else(|| address(&self.follow(&frontend["publicIPAddress"])["ipAddress"]))
    }

    fn rule(&self, rule: &Value, by_nic: &BTreeMap<String, Vec<Member>>) -> Option<BalancingRule> {
        let configuration = self.follow(&rule["frontendIPConfiguration"]);
        let frontend = self.address(configuration)?;
        let pools = match &rule["backendAddressPool"] {
            Value::Null => items(&rule["backendAddressPools"]).collect(),
            only => vec![only],
        };
        let members_of = |pool: &Value| {
            let listed = items(&self.follow(pool)["loadBalancerBackendAddresses"]);
            // A pool that has addresses has no other members, whichever NICs still name it.
            let listed: Vec<_> = listed.map(|it| &it["properties"]).collect();
            let by_address = listed.iter().filter_map(|it| member(it, &it["ipAddress"]));
            let by_address: Vec<_> = by_address.collect();
            if !by_address.is_empty() {
                return Some(by_address);
            }
            // The NICs decide who is a member. The pool's own list only adds their admin states.
            let nic = |it: &&Value| {
                member(it, &self.follow(&it["networkInterfaceIPConfiguration"])["privateIPAddress"])
            };
            let states: Vec<_> = listed.iter().filter_map(nic).collect();
            let with_state = |it: &Member| {
                *states.iter().find(|shown| shown.address == it.address).unwrap_or(it)
            };
            Some(by_nic.get(&id(pool)?)?.iter().map(with_state).collect())
        };
        let members = pools.into_iter().filter_map(members_of).flatten();
        let ports = match word(&rule["protocol"]).as_str() {
            "all" => None,
            name => Some(Ports {
                protocol: protocol(name)?,
                frontend: port(&rule["frontendPort"])?,
                backend: port(&rule["backendPort"]).or_else(|| port(&rule["frontendPort"]))?,
            }),
        };
        Some(BalancingRule {
            frontend,
            is_public: configuration["publicIPAddress"].is_object(),
            ports,
            has_floating_ip: rule["enableFloatingIP"] == true,
            affinity: match word(&rule["loadDistribution"]).as_str() {
                "sourceip" => Affinity::Source,
                "sourceipprotocol" => Affinity::SourceAndProtocol,
                _ => Affinity::Connection,
            },
            probe: probe(self.follow(&rule["probe"])),
            members: members.filter(|it| it.address.is_ipv6() == frontend.is_ipv6()).collect(),
        })
    }
}

fn machine(vm: &Value, nic: &Value, subnet: &Value) -> Option<Machine> {
    // The name becomes that of a folder, a cgroup and a network namespace.
    let name = word(&vm["osProfile"]["computerName"]);
    let is_label = (1..64).contains(&name.len())
        && !name.starts_with('-')
        && name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-');
    let configurations = items(&nic["ipConfigurations"]);
    let addresses: Vec<_> =
        configurations.filter_map(|it| address(&it["properties"]["privateIPAddress"])).collect();
    let has_power =
        items(&vm["instanceView"]["statuses"]).any(|it| word(&it["code"]) == "powerstate/running");
    let disk = |it: &Value| {
        let lun = u8::try_from(it["lun"].as_u64()?).ok().filter(|lun| *lun < 64)?;
        Some(Disk { lun, id: id(&it["managedDisk"])? })
    };
    (is_label && addresses.iter().any(IpAddr::is_ipv4)).then(|| Machine {
        name,
        is_running: has_power && word(&vm["provisioningState"]) != "creating",
        addresses,
        security_groups: [subnet, nic]
            .iter()
            .filter_map(|it| id(&it["networkSecurityGroup"]))
            .collect(),
        disks: items(&vm["storageProfile"]["dataDisks"]).filter_map(disk).collect(),
    })
}

/// Each pool that the NIC is in, with the address. A scale set's instance lists the pools in place of its NIC.
fn memberships(vm: &Value, nic: &Value) -> Vec<(String, IpAddr)> {
    let profile = primary(&vm["networkProfileConfiguration"]["networkInterfaceConfigurations"]);
    let mut found = Vec::new();
    for configuration in items(&nic["ipConfigurations"]) {
        let Some(address) = address(&configuration["properties"]["privateIPAddress"]) else {
            continue;
        };
        let twins = items(&profile["properties"]["ipConfigurations"])
            .filter(|it| word(&it["name"]) == word(&configuration["name"]));
        let pools = twins.chain([configuration]);
        let pools =
            pools.flat_map(|it| items(&it["properties"]["loadBalancerBackendAddressPools"]));
        found.extend(pools.filter_map(|pool| Some((id(pool)?, address))));
    }
    found
}

fn member(member: &Value, at: &Value) -> Option<Member> {
    let forced_up = match word(&member["adminState"]).as_str() {
        "up" => Some(true),
        "down" => Some(false),
        _ => None,
    };
    Some(Member { address: address(at)?, forced_up })
}

fn probe(probe: &Value) -> Option<Probe> {
    let seconds = probe["intervalInSeconds"].as_u64().unwrap_or(15).clamp(5, i32::MAX as u64);
    Some(Probe {
        protocol: match word(&probe["protocol"]).as_str() {
            "tcp" => ProbeProtocol::Tcp,
            "http" => ProbeProtocol::Http,
            "https" => ProbeProtocol::Https,
            _ => return None,
        },
        port: port(&probe["port"])?,
        path: probe["requestPath"].as_str().unwrap_or_default().to_owned(),
        interval: Duration::from_secs(seconds),
        threshold: probe["probeThreshold"].as_u64().unwrap_or(1),
    })
}

/// Routes to a gateway or to the Internet lead nowhere in the lab, and are left out.
fn route(route: &Value) -> Option<Route> {
    let next_hop = match word(&route["nextHopType"]).as_str() {
        "virtualappliance" => Some(address(&route["nextHopIpAddress"])?),
        "none" => None,
        _ => return None,
    };
    Some(Route { prefix: prefix(route["addressPrefix"].as_str()?)?, next_hop })
}

struct Tags {
    virtual_network: Vec<IpNet>,
}

impl Tags {
    /// By Azure's documentation `VirtualNetwork` also holds the prefixes of routes, and the probes' source.
    fn new(resources: &Resources, routes: &BTreeSet<Route>) -> Self {
        let networks = resources.of_type("virtualnetworks");
        let spaces = networks.flat_map(|(_, it)| items(&it["addressSpace"]["addressPrefixes"]));
        let spaces = spaces.filter_map(|it| prefix(it.as_str()?));
        let others = routes.iter().map(|it| it.prefix).chain(PROBE_SOURCES.map(IpNet::from));
        Self { virtual_network: spaces.chain(others).collect() }
    }

    /// No address of the lab belongs to any other service tag.
    fn resolve(&self, text: &str) -> Vec<IpNet> {
        let all = |texts: &[&str]| texts.iter().filter_map(|it| prefix(it)).collect();
        match text.to_ascii_lowercase().as_str() {
            "*" => all(&["0.0.0.0/0", "::/0"]),
            "virtualnetwork" => self.virtual_network.clone(),
            "azureloadbalancer" => PROBE_SOURCES.map(IpNet::from).into(),
            "internet" => all(&INTERNET),
            _ => all(&[text]),
        }
    }
}

fn security_rules(group: &Value, tags: &Tags) -> Vec<SecurityRule> {
    let mut own: Vec<_> = items(&group["securityRules"]).map(|it| &it["properties"]).collect();
    own.sort_by_key(|rule| rule["priority"].as_u64());
    let defaults = [
        (true, true, "VirtualNetwork", "VirtualNetwork"),
        (true, true, "AzureLoadBalancer", "*"),
        (true, false, "*", "*"),
        (false, true, "VirtualNetwork", "VirtualNetwork"),
        (false, true, "*", "Internet"),
        (false, false, "*", "*"),
    ];
    let side = |tag| Side { prefixes: tags.resolve(tag), ports: None };
    let defaults = defaults.map(|(is_inbound, allows, from, to)| SecurityRule {
        is_inbound,
        allows,
        protocol: None,
        source: side(from),
        destination: side(to),
    });
    own.into_iter().filter_map(|rule| security_rule(rule, tags)).chain(defaults).collect()
}

fn security_rule(rule: &Value, tags: &Tags) -> Option<SecurityRule> {
    let texts = |one: String, many: String| {
        [&rule[one]]
            .into_iter()
            .chain(items(&rule[many]))
            .filter_map(Value::as_str)
            .collect::<Vec<_>>()
    };
    let side = |name: &str| {
        let prefixes = texts(format!("{name}AddressPrefix"), format!("{name}AddressPrefixes"));
        let ports = texts(format!("{name}PortRange"), format!("{name}PortRanges"));
        Side {
            prefixes: prefixes.into_iter().flat_map(|it| tags.resolve(it)).collect(),
            ports: (!ports.contains(&"*"))
                .then(|| ports.into_iter().filter_map(port_range).collect()),
        }
    };
    Some(SecurityRule {
        is_inbound: word(&rule["direction"]) == "inbound",
        allows: word(&rule["access"]) == "allow",
        protocol: match word(&rule["protocol"]).as_str() {
            "*" => None,
            name => Some(protocol(name)?),
        },
        source: side("source"),
        destination: side("destination"),
    })
}

fn protocol(name: &str) -> Option<Protocol> {
    Some(match name {
        "tcp" => Protocol::Tcp,
        "udp" => Protocol::Udp,
        "icmp" => Protocol::Icmp,
        "esp" => Protocol::Esp,
        "ah" => Protocol::Ah,
        _ => return None,
    })
}

fn port_range(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.trim().parse().ok()?..=last.trim().parse().ok()?).filter(|it| !it.is_empty())
}

fn prefix(text: &str) -> Option<IpNet> {
    let prefix = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    prefix.ok().as_ref().map(IpNet::trunc)
}

/// The item of a list that is marked as primary, or else the first.
fn primary(list: &Value) -> &Value {
    items(list).find(|it| it["properties"]["primary"] == true).unwrap_or(&list[0])
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn id(resource: &Value) -> Option<String> {
    resource["id"].as_str().map(str::to_ascii_lowercase)
}

fn word(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_ascii_lowercase()
}

fn address(value: &Value) -> Option<IpAddr> {
    value.as_str()?.parse().ok()
}

fn port(value: &Value) -> Option<u16> {
    value.as_u64()?.try_into().ok()
}
