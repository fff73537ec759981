//! Starts a guest for each VM that runs in the simulator, and stops it when the VM stops or goes.

use std::collections::BTreeMap;
use std::fs;
use std::net::IpAddr;
use std::process::Command;

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use testkit::{ApiServer, Process};

use super::disks::{self, Controller};
use super::fabric::Fabric;
use crate::folder::Folder;
use crate::guest;
use crate::plane::{Link, Machine, Model};

/// Further VMs exist only in the simulator, so that a large scale-up cannot exhaust the host.
const MOST: u8 = 16;

struct Guest {
    link: Link,
    addresses: Vec<IpAddr>,
    process: Process,
    disks: Controller,
}

pub struct Machines {
    folder: Folder,
    guests: BTreeMap<String, Guest>,
}

impl Machines {
    pub fn new(folder: &Folder) -> Self {
        Self { folder: folder.clone(), guests: BTreeMap::new() }
    }

    /// Starts the guests that are missing. Returns the machines that run and are to go on running.
    pub fn start<'a>(
        &mut self,
        model: &'a Model,
        fabric: &Fabric,
        api: &ApiServer,
    ) -> Result<Vec<(Link, &'a Machine)>> {
        let mut running = Vec::new();
        for machine in model.machines.iter().filter(|it| it.is_running) {
            if let Some(link) = self.vacancy_for(machine) {
                println!("Starting {} at {:?}", machine.name, machine.addresses);
                let guest = self.boot(machine, link, fabric, api);
                let guest = guest.with_context(|| format!("starting {}", machine.name))?;
                self.guests.insert(machine.name.clone(), guest);
            }
            if let Some(guest) = self.guests.get_mut(&machine.name).filter(|it| it.is(machine)) {
                guest.process.ensure_running()?;
                running.push((guest.link, machine));
            }
        }
        Ok(running)
    }

    /// A stopped machine keeps its files. A deleted one does not.
    pub fn stop_others(&mut self, model: &Model, fabric: &Fabric) -> Result<()> {
        let named = |name: &str| model.machines.iter().find(|it| it.name == name);
        let stays = |name: &str, guest: &Guest| named(name).is_some_and(|it| guest.is(it));
        for (name, guest) in self.guests.extract_if(.., |name, guest| !stays(name, guest)) {
            println!("Stopping {name}");
            drop(guest.process);
            guest::cgroups(&self.folder, &name)?.remove()?;
            fabric.unplug(guest.link, &guest.addresses)?;
            unmount(self.folder.machines().join(name).join("dev"), UnmountFlags::DETACH)?;
        }
        for entry in fs::read_dir(self.folder.machines())? {
            let entry = entry?;
            if entry.file_name().to_str().and_then(named).is_none() {
                fs::remove_dir_all(entry.path())?;
            }
        }
        Ok(())
    }

    pub fn sync_disks(&mut self, model: &Model) -> Result<()> {
        for machine in &model.machines {
            if let Some(guest) = self.guests.get_mut(&machine.name) {
                guest.disks.sync(&machine.disks, &model.disks)?;
            }
        }
        disks::remove_deleted(&self.folder.disks(), &model.disks)
    }

    /// The link for a machine that has no guest, once an earlier one with its name or address has been stopped.
    fn vacancy_for(&self, machine: &Machine) -> Option<Link> {
        let mut addresses = self.guests.values().flat_map(|it| &it.addresses);
        let is_taken = self.guests.contains_key(&machine.name)
            || addresses.any(|it| machine.addresses.contains(it));
        let is_free = |link: &Link| self.guests.values().all(|it| it.link != *link);
        (1..=MOST).map(Link).find(is_free).filter(|_| !is_taken)
    }

    fn boot(
        &self,
        machine: &Machine,
        link: Link,
        fabric: &Fabric,
        api: &ApiServer,
    ) -> Result<Guest> {
        let root = guest::install(&self.folder, machine, api)?;
        // Mounted on this side, so that the cloud can add disks while the guest runs.
        mount("dev", root.join("dev"), "tmpfs", MountFlags::NOSUID, c"mode=755")?;
        let disks = Controller::new(self.folder.disks(), root)?;
        guest::cgroups(&self.folder, &machine.name)?.create()?;
        let mut command = Command::new("nsenter");
        command.arg(format!("--net={}", fabric.plug(link, &machine.addresses)?.display()));
        command.args(["unshare", "--mount", "--pid", "--uts", "--ipc", "--fork", "--kill-child"]);
        command.args(self.folder.role("boot")).arg(&machine.name);
        let process =
            Process::spawn(&mut command, &self.folder.log(&format!("vm-{}", machine.name)))?;
        Ok(Guest { link, addresses: machine.addresses.clone(), process, disks })
    }
}

impl Guest {
    /// A machine whose addresses have changed is started anew.
    fn is(&self, machine: &Machine) -> bool {
        machine.is_running && self.addresses == machine.addresses
    }
}
