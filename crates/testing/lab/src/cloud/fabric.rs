//! The cloud's network namespace. As in Azure there is no shared segment: every packet passes through here.
//!
//! It has links only to namespaces that it made itself, and no default route.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use ipnet::IpNet;
use rustix::mount::{MountFlags, mount};
use testkit::output;

use crate::Network;
use crate::addresses::{GATEWAYS, PLATFORM, PROBE_SOURCES, in_family_of};
use crate::folder::Folder;
use crate::plane::{Link, Machine, Route};

/// Each belongs to one network namespace, so the host's stay as they are.
const IPV4_SETTINGS: [&str; 4] = [
    "net.ipv4.ip_forward=1",
    "net.ipv4.conf.all.rp_filter=0",
    "net.ipv4.conf.default.rp_filter=0",
    "net.ipv4.conf.all.send_redirects=0",
];
const IPV6_SETTINGS: [&str; 4] = [
    "net.ipv6.conf.all.forwarding=1",
    "net.ipv6.conf.all.accept_dad=0",
    "net.ipv6.conf.default.accept_dad=0",
    "net.ipv6.ip_nonlocal_bind=1",
];
/// A route of Azure's never replaces one of the lab's own, which have lower metrics.
const METRIC: u32 = 2000;

pub struct Fabric {
    folder: PathBuf,
    dual_stack: bool,
    /// The `ip route` arguments in force, by prefix.
    routes: BTreeMap<IpNet, String>,
    tables: BTreeMap<&'static str, String>,
}

impl Fabric {
    pub fn new(folder: &Folder, dual_stack: bool) -> Result<Self> {
        // `ip netns` keeps its names here. The new mount also hides the sockets of the host's daemons.
        mount("run", "/run", "tmpfs", MountFlags::empty(), None).context("mounting /run")?;
        let (routes, tables) = Default::default();
        let fabric = Self { folder: folder.path().to_owned(), dual_stack, routes, tables };
        output(Command::new("sysctl").args(fabric.kernel_settings()))?;
        ip("link set lo up")?;
        for address in fabric.in_use(PROBE_SOURCES).chain([PLATFORM]) {
            ip(&format!("address add {address} dev lo"))?;
        }
        for network in Network::BOTH {
            let ranges = network.ranges().iter().map(|it| it.parse());
            let mut ranges = ranges.collect::<Result<Vec<IpNet>, _>>()?;
            ranges.retain(|it| dual_stack || it.addr().is_ipv4());
            let name = network.name();
            fabric.connect(name, &Vec::from_iter(ranges.iter().map(IpNet::addr)))?;
            for range in ranges {
                let (prefix, client) = (range.trunc(), range.addr());
                ip(&format!("-netns {name} route add local {prefix} dev lo"))?;
                ip(&format!("route add {prefix} via {client} dev {name} onlink"))?;
            }
        }
        Ok(fabric)
    }

    /// Makes a machine's network namespace, and returns its path.
    pub fn plug(&self, link: Link, addresses: &[IpAddr]) -> Result<PathBuf> {
        let (name, number) = (link.interface(), link.0);
        let addresses: Vec<_> = self.in_use(addresses.iter().copied()).collect();
        self.connect(&name, &addresses)?;
        for (flag, address) in first_of_each_family(&addresses) {
            ip(&format!(
                "{flag} route add default via {address} dev {name} onlink table {number}"
            ))?;
            ip(&format!("{flag} rule add fwmark {number} table {number}"))?;
        }
        Ok(PathBuf::from("/run/netns").join(name))
    }

    pub fn unplug(&self, link: Link, addresses: &[IpAddr]) -> Result<()> {
        let (name, number) = (link.interface(), link.0);
        let addresses: Vec<_> = self.in_use(addresses.iter().copied()).collect();
        for (flag, _) in first_of_each_family(&addresses) {
            ip(&format!("{flag} rule delete fwmark {number} table {number}"))?;
        }
        ip(&format!("link delete {name}"))?;
        ip(&format!("netns delete {name}"))
    }

    /// A route whose next hop is no running machine drops its packets.
    pub fn route(&mut self, routes: &BTreeSet<Route>, machines: &[(Link, &Machine)]) -> Result<()> {
        let arguments = |&Route { prefix, next_hop }: &Route| {
            let hop = next_hop.filter(|it| it.is_ipv6() == prefix.addr().is_ipv6());
            let owner = |hop| machines.iter().find(|(_, it)| it.addresses.contains(&hop));
            match hop.and_then(|hop| Some((hop, owner(hop)?.0.interface()))) {
                Some((hop, link)) => {
                    format!("{prefix} via {hop} dev {link} onlink metric {METRIC}")
                }
                None => format!("blackhole {prefix} metric {METRIC}"),
            }
        };
        let usable = routes.iter().filter(|it| self.dual_stack || it.prefix.addr().is_ipv4());
        let wanted: BTreeMap<_, _> = usable.map(|it| (it.prefix, arguments(it))).collect();
        for (_, old) in self.routes.iter().filter(|(prefix, _)| !wanted.contains_key(prefix)) {
            ip(&format!("route delete {old}"))?;
        }
        for (_, new) in wanted.iter().filter(|(prefix, new)| self.routes.get(prefix) != Some(new)) {
            ip(&format!("route replace {new}"))?;
        }
        self.routes = wanted;
        Ok(())
    }

    /// Puts an nftables table in force, and returns whether it has changed. Its file stays, for people to read.
    pub fn load(&mut self, name: &'static str, table: String) -> Result<bool> {
        if self.tables.get(name) == Some(&table) {
            return Ok(false);
        }
        let file = self.folder.join(format!("{name}.nft"));
        fs::write(&file, &table)?;
        output(Command::new("nft").arg("--file").arg(file))?;
        self.tables.insert(name, table);
        Ok(true)
    }

    /// Makes a namespace whose `eth0` has these addresses, and leads to the link of the same name here.
    fn connect(&self, name: &str, addresses: &[IpAddr]) -> Result<()> {
        ip(&format!("netns add {name}"))?;
        let enter = ["netns", "exec", name, "sysctl"];
        output(Command::new("ip").args(enter).args(self.kernel_settings()))?;
        ip(&format!("link add {name} up type veth peer name eth0 netns {name}"))?;
        let inside = |arguments: &str| ip(&format!("-netns {name} {arguments}"));
        inside("link set lo up")?;
        inside("link set eth0 up")?;
        for address in addresses {
            inside(&format!("address add {address} dev eth0"))?;
            ip(&format!("route add {address} dev {name}"))?;
        }
        for (flag, address) in first_of_each_family(addresses) {
            let gateway = in_family_of(address, GATEWAYS);
            ip(&format!("address add {gateway} dev {name}"))?;
            inside(&format!("{flag} route add default via {gateway} dev eth0 onlink"))?;
        }
        Ok(())
    }

    fn in_use(&self, addresses: impl IntoIterator<Item = IpAddr>) -> impl Iterator<Item = IpAddr> {
        addresses.into_iter().filter(|it| self.dual_stack || it.is_ipv4())
    }

    fn kernel_settings(&self) -> impl Iterator<Item = &str> {
        IPV4_SETTINGS.into_iter().chain(IPV6_SETTINGS.into_iter().filter(|_| self.dual_stack))
    }
}

/// Each with the flag that tells `ip` its family.
fn first_of_each_family(addresses: &[IpAddr]) -> impl Iterator<Item = (&str, IpAddr)> {
    let first = |(flag, ipv6)| Some((flag, *addresses.iter().find(|it| it.is_ipv6() == ipv6)?));
    [("-4", false), ("-6", true)].into_iter().filter_map(first)
}

/// The arguments are made of the lab's own names, of addresses and of numbers, so spaces only separate them.
fn ip(arguments: &str) -> Result<()> {
    output(Command::new("ip").args(arguments.split(' '))).map(drop)
}
