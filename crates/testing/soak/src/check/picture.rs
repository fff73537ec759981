//! The facts of one state of Azure that the promises speak of.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;

use crate::ask::CLIENTS;
use crate::json::{address, id, items, of_type, parts, text};
use crate::meddling::THEIRS;
use crate::traffic::{Frontend, Network, Packet, Place, Rule, Verdict};

/// The start of a Service's UID.
pub type Owner = u32;

/// Traffic that gets through.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Flow {
    /// The Service whose rule takes it.
    pub owner: Owner,
    pub packet: Packet,
    /// `None` stands for any machine that is or will be behind a floating rule.
    pub backend: Option<IpAddr>,
}

/// One destination and port of one of the cluster's security rules.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    pub destination: IpAddr,
    pub protocol: &'static str,
    /// 0 for all ports.
    pub port: u16,
    pub effect: Effect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    Admits(IpAddr),
    AdmitsProbes,
    Denies,
}

/// Something that the cluster has in Azure for its Services.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Part {
    /// In lower case, from the resource group on.
    pub id: String,
    /// That of a public IP or a frontend.
    pub address: Option<IpAddr>,
    /// The Services that a public IP is tagged with, as `namespace/name`.
    pub tagged_with: Vec<String>,
    /// Azure has no load balancer without a frontend, so the last one stays for someone's probe or pool, with its IP.
    pub is_needed_by_others: bool,
}

#[derive(Default)]
pub struct Picture {
    pub network: Network,
    pub flows: BTreeSet<Flow>,
    pub entries: BTreeSet<Entry>,
    /// The addresses of public IPs and frontends.
    pub held: BTreeSet<IpAddr>,
    /// The cluster's machines, by host name.
    pub machines: BTreeMap<String, Machine>,
    pub disk_sizes: BTreeMap<String, i64>,
    /// The cluster's routes: the next hop of each range.
    pub routes: BTreeMap<String, IpAddr>,
}

pub struct Machine {
    pub id: String,
    pub addresses: Vec<IpAddr>,
    pub luns: Vec<(u64, String)>,
}

impl Picture {
    pub fn of(azure: &[Value]) -> Self {
        let network = Network::of(azure);
        let ours = |it: &&Value| !is_theirs(it);
        let public = of_type(azure, "publicIPAddresses")
            .filter_map(|ip| address(&ip["properties"]["ipAddress"]));
        let routes = of_type(azure, "routeTables").flat_map(|it| parts(it, "routes")).filter(ours);
        let size = |disk: &Value| Some((id(disk), disk["properties"]["diskSizeGB"].as_i64()?));
        let nics: Vec<_> = of_type(azure, "networkInterfaces").collect();
        Self {
            flows: flows(&network),
            entries: entries(&network),
            held: public.chain(network.frontends.iter().map(|it| it.address)).collect(),
            machines: of_type(azure, "virtualMachines")
                .filter(ours)
                .map(|vm| Machine::of(vm, &nics))
                .collect(),
            disk_sizes: of_type(azure, "disks").filter(ours).filter_map(size).collect(),
            routes: routes
                .map(|route| &route["properties"])
                .filter_map(|it| {
                    Some((text(&it["addressPrefix"]).into(), address(&it["nextHopIpAddress"])?))
                })
                .collect(),
            network,
        }
    }

    /// The load-balancing rules of a Service, each with its frontend.
    pub fn rules_of(&self, owner: Owner) -> impl Iterator<Item = (&Frontend, &Rule)> {
        let frontends = self.network.frontends.iter();
        let rules = frontends.flat_map(|it| it.rules.iter().map(move |rule| (it, rule)));
        rules.filter(move |(_, rule)| owner_in(&rule.name) == owner)
    }

    pub fn machine_at(&self, address: IpAddr) -> Option<(&String, &Machine)> {
        self.machines.iter().find(|(_, it)| it.addresses.contains(&address))
    }
}

impl Part {
    /// `untracked` has the parts that were there when a ledger was lost.
    pub fn all(azure: &[Value], untracked: &BTreeSet<String>) -> Vec<Self> {
        let mut needed = Vec::new();
        let mut all: Vec<&Value> = Vec::new();
        for balancer in of_type(azure, "loadBalancers") {
            let frontends: Vec<_> = parts(balancer, "frontendIPConfigurations").collect();
            // Only a rule or the ledger tells that a Local Service's pool is ours.
            let is_disowned = |pool: &&Value| {
                let mut rules = parts(balancer, "loadBalancingRules");
                untracked.contains(&short_id(pool))
                    && !rules.any(|it| id(&it["properties"]["backendAddressPool"]) == id(pool))
            };
            let disowned: Vec<_> =
                parts(balancer, "backendAddressPools").filter(is_disowned).collect();
            needed.extend(disowned.iter().map(|it| id(it)));
            let has_their_part = parts(balancer, "probes").any(is_theirs) || !disowned.is_empty();
            if let ([last], true) = (&frontends[..], has_their_part) {
                needed.extend([id(last), id(&last["properties"]["publicIPAddress"])]);
            }
            all.extend(
                (!has_their_part && !frontends.iter().any(|it| is_theirs(it))).then_some(balancer),
            );
            all.extend(frontends);
            all.extend(parts(balancer, "loadBalancingRules").chain(parts(balancer, "probes")));
            all.extend(
                parts(balancer, "backendAddressPools")
                    .filter(|it| text(&it["name"]).starts_with("default-")),
            );
        }
        all.extend(
            of_type(azure, "publicIPAddresses").chain(of_type(azure, "privateLinkServices")),
        );
        let part = |it: &Value| Self {
            id: short_id(it),
            address: address(&it["properties"]["ipAddress"])
                .or_else(|| address(&it["properties"]["privateIPAddress"])),
            tagged_with: text(&it["tags"]["k8s-azure-service"])
                .split(',')
                .map(Into::into)
                .collect(),
            is_needed_by_others: needed.contains(&id(it)),
        };
        let rules =
            of_type(azure, "networkSecurityGroups").flat_map(|it| parts(it, "securityRules"));
        let legacy = rules.map(|it| text(&it["name"])).filter(|name| owner_in(name) != 0);
        let legacy = legacy.map(|name| Self {
            id: format!("rg/securityrules/{}", name.to_ascii_lowercase()),
            address: None,
            tagged_with: Vec::new(),
            is_needed_by_others: false,
        });
        all.into_iter().filter(|it| !is_theirs(it)).map(part).chain(legacy).collect()
    }

    pub fn owner(&self) -> Owner {
        owner_in(self.id.rsplit('/').next().unwrap_or_default())
    }
}

impl Machine {
    fn of(vm: &Value, nics: &[&Value]) -> (String, Self) {
        let it = &vm["properties"];
        let links = items(&it["networkProfile"]["networkInterfaces"]);
        let is_its = |nic: &&&Value| {
            links.clone().any(|it| text(&it["id"]).eq_ignore_ascii_case(text(&nic["id"])))
        };
        let addresses = (nics.iter().filter(is_its))
            .flat_map(|nic| parts(nic, "ipConfigurations"))
            .filter_map(|it| address(&it["properties"]["privateIPAddress"]));
        let luns = items(&it["storageProfile"]["dataDisks"])
            .filter_map(|disk| Some((disk["lun"].as_u64()?, id(&disk["managedDisk"]))));
        let machine = Self {
            id: text(&vm["id"]).into(),
            addresses: addresses.collect(),
            luns: luns.collect(),
        };
        (text(&it["osProfile"]["computerName"]).to_ascii_lowercase(), machine)
    }
}

fn short_id(part: &Value) -> String {
    id(part).splitn(5, '/').last().unwrap_or_default().replace("/providers/microsoft.network", "")
}

pub fn is_theirs(part: &Value) -> bool {
    text(&part["name"]).starts_with(THEIRS)
}

/// The clients that can send to an address at all.
pub fn can_reach(network: &Network, client: IpAddr, address: IpAddr) -> bool {
    client.is_ipv4() == address.is_ipv4() && network.is_inside(client) == network.is_inside(address)
}

/// The start of the UID in a name that is made from one, such as `a0000002c…`.
pub fn owner_in(name: &str) -> Owner {
    let start = name.split('-').find(|it| it.len() == 32).and_then(|it| it.get(1..9));
    start.and_then(|it| Owner::from_str_radix(it, 16).ok()).unwrap_or_default()
}

fn flows(network: &Network) -> BTreeSet<Flow> {
    let mut flows = BTreeSet::new();
    for frontend in &network.frontends {
        let destination = frontend.address;
        for rule in &frontend.rules {
            let (owner, protocol) = (owner_in(&rule.name), protocol(&rule.protocol));
            for &source in CLIENTS.iter().filter(|it| can_reach(network, **it, destination)) {
                let packet = Packet { source, destination, protocol, port: rule.port };
                let Verdict::Routed { floating, backends, .. } = network.follow(packet) else {
                    continue;
                };
                let backends = backends.into_iter().map(|(backend, it)| (Some(backend), it));
                let all = floating.map(|it| (None, it)).into_iter().chain(backends);
                let admitted = all.filter(|(_, it)| it.admits);
                flows.extend(admitted.map(|(backend, _)| Flow { owner, packet, backend }));
            }
        }
    }
    flows
}

fn protocol(name: &str) -> &'static str {
    if name.eq_ignore_ascii_case("Udp") { "Udp" } else { "Tcp" }
}

pub fn entries(network: &Network) -> BTreeSet<Entry> {
    let mut entries = BTreeSet::new();
    for rule in network.security_rules.iter().filter(|it| !it.name.starts_with(THEIRS)) {
        let holds = |client: &&IpAddr| rule.sources.iter().any(|it| network.holds(it, **client));
        let mut effects: Vec<_> =
            CLIENTS.iter().filter(holds).map(|it| Effect::Admits(*it)).collect();
        if !rule.allows {
            effects = vec![Effect::Denies];
        } else if effects.is_empty() {
            effects = vec![Effect::AdmitsProbes];
        }
        let ports =
            rule.ports.iter().flat_map(|it| if *it.start() == 0 { 0..=0 } else { it.clone() });
        let ranges = rule.destinations.iter().filter_map(|it| match it {
            Place::Range(range) => Some(range),
            Place::Tag(_) => None,
        });
        for destination in ranges.flat_map(addresses_in) {
            let applies = |effect: &&Effect| !matches!(effect, Effect::Admits(it) if it.is_ipv4() != destination.is_ipv4());
            for &effect in effects.iter().filter(applies) {
                let protocol = protocol(&rule.protocol);
                entries.extend(ports.clone().map(|port| Entry {
                    destination,
                    protocol,
                    port,
                    effect,
                }));
            }
        }
    }
    entries
}

/// A compact rule has ranges. One that is far too wide shows in its first addresses.
fn addresses_in(range: &IpNet) -> impl Iterator<Item = IpAddr> {
    range.subnets(range.max_prefix_len()).into_iter().flatten().map(|it| it.addr()).take(256)
}
