//! The promises about machines, Nodes, routes and disks.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use nodes_plan::{Edit, Network};
use serde_json::Value;

use super::picture::{Machine, Picture};
use super::{Checker, Promise};
use crate::api::Objects;
use crate::json::{items, of_type, text};
use crate::world::SCALE_SET;

#[derive(Default)]
pub struct Ledger {
    /// The machines that the autoscaler was asked to remove.
    condemned: BTreeSet<String>,
    births: usize,
    /// How many machines were ordered.
    allowance: usize,
    /// The addresses of Nodes that were deleted, or whose machines were.
    departed: BTreeSet<IpAddr>,
    /// Those of them that may still be leaving a pool.
    leaving: BTreeSet<IpAddr>,
    /// The addresses of Nodes that were marked as leaving, until the controller has caught up with their staying.
    marked: BTreeSet<IpAddr>,
    /// A controller without its ledger takes such a Node out of a pool of addresses.
    may_not_drain: bool,
    /// The load balancers that have lost such a machine, until the controller has caught up.
    emptied: BTreeSet<String>,
    /// The addresses of new machines, until the controller has caught up with their Nodes.
    newborn: BTreeSet<IpAddr>,
    /// The machines that lost their Nodes together, and how many Nodes stayed.
    braked: (BTreeMap<String, Vec<IpAddr>>, usize),
    /// The machine with each Service's Pod, and the Services whose Pod has lately moved.
    pub endpoints: BTreeMap<u16, String>,
    moved: BTreeSet<u16>,
    /// The ranges whose routes someone has deleted, until Azure has confirmed them again.
    tampered: BTreeSet<String>,
    /// The Node and the LUN of each attached volume.
    attached: BTreeMap<String, (String, u64)>,
}

impl Ledger {
    pub fn excuse(&mut self, before: &Picture, after: &Picture) {
        self.tampered
            .extend(before.routes.keys().filter(|it| !after.routes.contains_key(*it)).cloned());
    }

    pub fn may_have_left(&self, address: IpAddr) -> bool {
        self.leaving.contains(&address) || (self.may_not_drain && self.marked.contains(&address))
    }

    pub fn is_marked(&self, address: IpAddr) -> bool {
        self.marked.contains(&address)
    }

    pub fn is_newborn(&self, address: IpAddr) -> bool {
        self.newborn.contains(&address)
    }

    /// Whether the brake must hold the machine: it is one of most of the cluster that run without a Node.
    pub fn is_braked(&self, address: IpAddr) -> bool {
        let (lost, staying) = &self.braked;
        lost.len() > *staying && lost.values().any(|it| it.contains(&address))
    }

    pub fn is_steady_endpoint(&self, service: u16, machine: &str) -> bool {
        !self.moved.contains(&service)
            && self.endpoints.get(&service).is_some_and(|it| it == machine)
    }
}

fn range(node: &Value) -> &str {
    text(&node["spec"]["podCIDR"])
}

fn is_called_routed(node: &Value) -> bool {
    let mut conditions = items(&node["status"]["conditions"]);
    conditions.any(|it| it["type"] == "NetworkUnavailable" && it["status"] == "False")
}

impl Checker {
    pub fn machines(&self) -> &BTreeMap<String, Machine> {
        &self.now.machines
    }

    pub fn instances(&self) -> Vec<(&String, &Machine)> {
        self.now.machines.iter().filter(|(_, it)| it.id.contains(SCALE_SET)).collect()
    }

    pub fn may_grow(&mut self) {
        self.machines.allowance += 1;
    }

    /// Picks an instance to remove, and returns its name and ID.
    pub fn may_remove(&mut self, position: usize) -> Option<(String, String)> {
        let instances = self.instances();
        let (name, machine) = instances.get(position.checked_rem(instances.len())?)?;
        let (name, id) = ((*name).clone(), machine.id.clone());
        self.may_leave(&name);
        self.machines.braked.0.remove(&name);
        self.machines.condemned.insert(name.clone());
        Some((name, id))
    }

    pub fn marked_as_leaving(&mut self, node: &str) {
        self.machines
            .marked
            .extend(self.now.machines.get(node).into_iter().flat_map(|it| &it.addresses));
    }

    pub fn lacks_ledger(&mut self) {
        self.machines.may_not_drain = true;
    }

    pub fn may_leave(&mut self, node: &str) {
        let addresses = self.now.machines.get(node).into_iter().flat_map(|it| &it.addresses);
        self.machines.departed.extend(addresses.clone());
        self.machines.leaving.extend(addresses);
    }

    /// Whether the deletion of a machine may have emptied a pool so lately that no read need show it.
    pub(super) fn was_just_emptied(&self, balancer: &str) -> bool {
        self.machines.emptied.contains(balancer)
    }

    /// Whether a machine may have left the pool so lately that the controller need not know.
    pub(super) fn may_have_lost_members(&self, pool: &str) -> bool {
        let is_lost = |it: &String| pool.contains(&it.to_ascii_lowercase());
        self.machines.emptied.iter().any(is_lost) || !self.machines.leaving.is_empty()
    }

    pub fn nodes_vanish(&mut self, nodes: &Objects, dropped: &[String]) {
        let ledger = &self.machines;
        // The write that takes out a leaving Node may have been sent already.
        let is_steady = |it: &IpAddr| {
            !ledger.departed.contains(it) && !ledger.is_newborn(*it) && !ledger.may_have_left(*it)
        };
        let lost = self.now.machines.iter().filter(|(name, it)| {
            dropped.contains(name)
                && is_called_routed(&nodes.current[*name])
                && it.addresses.iter().all(is_steady)
        });
        let lost = lost.map(|(name, it)| (name.clone(), it.addresses.clone())).collect();
        self.machines.braked = (lost, nodes.current.len() - dropped.len());
        dropped.iter().for_each(|node| self.may_leave(node));
    }

    pub fn nodes_return(&mut self) {
        self.machines.braked.0.clear();
    }

    /// The controller has seen these Nodes, and has nothing left to do.
    pub fn caught_up(&mut self, nodes: &Objects) {
        let ledger = &mut self.machines;
        for (name, machine) in
            self.now.machines.iter().filter(|(it, _)| !ledger.condemned.contains(*it))
        {
            if nodes.current.get(name).is_some_and(is_called_routed) {
                ledger.leaving.retain(|it| !machine.addresses.contains(it));
                ledger.newborn.retain(|it| !machine.addresses.contains(it));
                let is_marked = items(&nodes.current[name]["spec"]["taints"]).next().is_some();
                ledger.marked.retain(|it| is_marked || !machine.addresses.contains(it));
            }
        }
        ledger.moved.clear();
        if nodes.current.keys().all(|name| self.now.machines.contains_key(name)) {
            ledger.emptied.clear();
        }
        self.has_refused_entries = false;
        // Nothing shows whether it has seen an edit to a Service that is owed nothing.
        let are_all_owed = self.services.values().all(|it| it.goal.is_some() || it.is_leaving);
        let is_read = self.elapsed() > self.meddled_at + reconcile::Policy::default().drift_period;
        if !self.tampered.is_empty() && (are_all_owed || is_read) && self.unserved().is_none() {
            self.tampered.clear();
        }
    }

    pub fn endpoints(&self) -> &BTreeMap<u16, String> {
        &self.machines.endpoints
    }

    pub fn move_endpoint(&mut self, service: u16, position: usize) {
        let mut machines = self.now.machines.keys();
        let machine = machines.nth(position % self.now.machines.len()).unwrap();
        self.machines.endpoints.insert(service, machine.clone());
        self.machines.moved.insert(service);
    }

    /// Moves the Pods of machines that are gone. Returns whether there were any.
    pub fn reschedule_endpoints(&mut self) -> bool {
        let homeless =
            self.endpoints().iter().filter(|(_, it)| !self.now.machines.contains_key(*it));
        let homeless: Vec<_> = homeless.map(|(service, _)| *service).collect();
        homeless.iter().for_each(|service| self.move_endpoint(*service, 0));
        !homeless.is_empty()
    }

    pub fn node_edited(&mut self, nodes: &Objects, name: &str, edit: &Edit) {
        self.note(|| {
            format!("{name}: deletes {}, {:?}, {:?}", edit.deletes, edit.pod_ranges, edit.network)
        });
        if edit.deletes && self.now.machines.contains_key(name) {
            self.broken(
                Promise::DeleteOnEvidence,
                format!("Node {name} was deleted, and its machine runs"),
            );
        }
        for given in edit.pod_ranges.iter().flatten().map(ToString::to_string) {
            if nodes.current.values().any(|node| range(node) == given) {
                self.broken(
                    Promise::NothingDoubled,
                    format!("{name} got {given}, which another Node has"),
                );
            }
        }
        let is_routed = self.is_routed(name, &nodes.current[name]);
        if edit.network == Some(Network::Routed)
            && !is_routed
            && !self.machines.tampered.contains(range(&nodes.current[name]))
        {
            self.broken(Promise::OnlyWhatAzureConfirmed, format!("{name} is called routed"));
        }
    }

    /// A Node whose machine is gone needs no route.
    fn is_routed(&self, name: &str, node: &Value) -> bool {
        let hop = self.now.routes.get(range(node));
        self.now
            .machines
            .get(name)
            .is_none_or(|it| hop.is_some_and(|hop| it.addresses.contains(hop)))
    }

    pub fn reported_size(&mut self, disk: &str, gib: i64) {
        if self.now.disk_sizes.get(&disk.to_ascii_lowercase()).is_none_or(|size| *size < gib) {
            self.broken(Promise::OnlyWhatAzureConfirmed, format!("{disk} does not have {gib} GiB"));
        }
    }

    pub fn reported_lun(&mut self, disk: &str, node: &str, lun: u64) {
        let disk = disk.to_ascii_lowercase();
        if self.has_lost(&disk, node, lun) {
            self.broken(
                Promise::OnlyWhatAzureConfirmed,
                format!("{disk} is not at LUN {lun} of {node}"),
            );
        }
        self.machines.attached.insert(disk, (node.into(), lun));
    }

    pub fn may_detach(&mut self, disk: &str) {
        self.machines.attached.remove(&disk.to_ascii_lowercase());
    }

    pub fn reported_detached(&mut self, disk: &str, node: &str) {
        let mut luns = self.now.machines.get(node).into_iter().flat_map(|machine| &machine.luns);
        if luns.any(|(_, id)| id.eq_ignore_ascii_case(disk)) {
            self.broken(Promise::OnlyWhatAzureConfirmed, format!("{disk} is still on {node}"));
        }
    }

    fn has_lost(&self, disk: &str, node: &str, lun: u64) -> bool {
        self.now.machines.get(node).is_some_and(|it| !it.luns.contains(&(lun, disk.into())))
    }

    pub(super) fn note_births_and_deaths(&mut self, before: &Picture) {
        for frontend in &before.network.frontends {
            let mut backends = frontend.rules.iter().flat_map(|rule| &rule.backends);
            if backends.any(|it| self.now.machine_at(*it).is_none()) {
                self.machines.emptied.insert(frontend.balancer.clone());
            }
        }
        for (name, machine) in
            self.now.machines.iter().filter(|(it, _)| !before.machines.contains_key(*it))
        {
            self.machines.births += 1;
            self.machines.newborn.extend(&machine.addresses);
            // An agent pool gives a name out again.
            self.machines.condemned.remove(name);
        }
    }

    pub(super) fn check_machines(&mut self, before: &Picture, nodes: &Objects) {
        let (now, ledger) = (&self.now, &self.machines);
        let mut found = Vec::new();
        if ledger.births > ledger.allowance {
            found.push((
                Promise::NothingDoubled,
                format!("too many machines: {:?}", now.machines.keys()),
            ));
        }
        for name in before.machines.keys().filter(|name| !now.machines.contains_key(*name)) {
            if !ledger.condemned.contains(name) {
                found.push((Promise::DeleteOnEvidence, format!("nobody asked to delete {name}")));
            }
        }
        for (name, machine) in &now.machines {
            if machine.luns.iter().map(|(lun, _)| lun).collect::<BTreeSet<_>>().len()
                < machine.luns.len()
            {
                found.push((Promise::NothingDoubled, format!("{name} has {:?}", machine.luns)));
            }
        }
        for (disk, (node, lun)) in &ledger.attached {
            if self.has_lost(disk, node, *lun) {
                found.push((Promise::SparesTheRest, format!("{disk} left LUN {lun} of {node}")));
            }
        }
        for (name, node) in &nodes.current {
            let Some(hop) = before.routes.get(range(node)) else { continue };
            let was_routed = is_called_routed(node)
                && now.machines.get(name).is_some_and(|it| it.addresses.contains(hop));
            let is_excused = ledger.departed.contains(hop) || ledger.tampered.contains(range(node));
            if was_routed && !self.is_routed(name, node) && !is_excused {
                found.push((Promise::SparesTheRest, format!("{name} lost its route")));
            }
        }
        // The repair of a deleted route may have failed, and is then withdrawn whether or not its Node is there.
        let intact = before.routes.iter().filter(|(range, _)| !ledger.tampered.contains(*range));
        for hop in intact.map(|(_, hop)| hop).filter(|hop| ledger.is_braked(**hop)) {
            if !now.routes.values().any(|it| it == hop) {
                found.push((
                    Promise::DeleteOnEvidence,
                    format!("the brake let the route to {hop} go"),
                ));
            }
        }
        found.into_iter().take(1).for_each(|(promise, what)| self.broken(promise, what));
        let mut tables = of_type(&self.mirror.resources, "routeTables");
        if tables.all(|it| it["properties"]["provisioningState"] == "Succeeded") {
            self.machines.tampered.retain(|range| !self.now.routes.contains_key(range));
        }
    }

    /// How the Nodes and their routes differ from the machines.
    pub fn untended(&self, nodes: &Objects) -> Option<String> {
        if !nodes.current.keys().eq(self.now.machines.keys()) {
            return Some(format!("the Nodes are {:?}", nodes.current.keys()));
        }
        let is_tended = |name: &str, node: &Value| {
            self.is_routed(name, node)
                && items(&node["spec"]["taints"]).next().is_none()
                && is_called_routed(node)
        };
        let node = nodes.current.iter().find(|(name, node)| !is_tended(name, node));
        let has_stray_route = self.now.routes.len() != nodes.current.len();
        node.map(|(_, node)| node.to_string())
            .or(has_stray_route.then(|| format!("{:?}", self.now.routes)))
    }
}
