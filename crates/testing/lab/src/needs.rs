//! What the lab asks of the machine.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::cgroups::Cgroups;
use crate::guest::CNI_PLUGINS;

/// Each program, and the package that has it on Debian and Ubuntu.
const PROGRAMS: [(&str, &str); 11] = [
    ("conntrack", "conntrack"),
    ("containerd", "containerd"),
    ("ctr", "containerd"),
    ("ip", "iproute2"),
    ("iptables", "iptables"),
    ("losetup", "mount"),
    ("nft", "nftables"),
    ("nsenter", "util-linux"),
    ("runc", "runc"),
    ("sysctl", "procps"),
    ("unshare", "util-linux"),
];

/// Fails, naming all that is missing, unless the lab can run.
pub fn check_needs() -> Result<()> {
    let is_installed =
        |name: &str| crate::PATH.split(':').any(|folder| Path::new(folder).join(name).is_file());
    let missing = PROGRAMS.iter().filter(|(program, _)| !is_installed(program));
    let mut packages: BTreeSet<_> = missing.map(|(_, package)| *package).collect();
    if !Path::new(CNI_PLUGINS).join("ptp").is_file() {
        packages.insert("containernetworking-plugins");
    }

    let mut needs = Vec::new();
    if !rustix::process::geteuid().is_root() {
        needs.push(
            "root, for namespaces, cgroups and loop devices: docs/lab.md has the command with sudo"
                .to_owned(),
        );
    }
    if let Err(error) = Cgroups::nearest() {
        needs.push(format!(
            "cgroups of its own, which a host with systemd gives and a container may not: {error:#}"
        ));
    }
    if !packages.is_empty() {
        needs
            .push(format!("more programs: apt-get install {}", Vec::from_iter(packages).join(" ")));
    }
    ensure!(needs.is_empty(), "the lab needs\n  {}", needs.join("\n  "));
    Ok(())
}
