//! The Nodes' addresses, as Kubernetes and the ledger give them.

use std::collections::BTreeSet;
use std::net::IpAddr;

use azure::ResourceId;
use foldhash::{HashMap, HashSet};
use reconcile::View;

use crate::input::Input;

pub struct Roster<'a> {
    /// The addresses of the Nodes that are there.
    pub present: HashSet<IpAddr>,
    /// The machines of the Nodes that show no address, as one that registers again does at first.
    pub silent: HashSet<ResourceId>,
    /// The addresses that the ledger has for a machine, and that no Node shows.
    pub former: HashMap<&'a ResourceId, Vec<IpAddr>>,
    /// Those of the machines whose Nodes went before this process started. The ledger may lack others.
    pub unwatched: BTreeSet<ResourceId>,
}

impl<'a> Roster<'a> {
    pub fn new(input: Input<'a>, view: &mut View<'a>) -> Self {
        let nodes = input.cluster.nodes.values();
        let present: HashSet<_> = nodes.clone().flat_map(|it| &it.addresses).copied().collect();
        let mut former: HashMap<_, Vec<_>> = HashMap::default();
        let gone = input.memory.ledger.nodes.iter().filter(|(it, _)| !present.contains(*it));
        for (address, machine) in gone.filter_map(|(it, machine)| Some((it, machine.as_ref()?))) {
            former.entry(machine).or_default().push(*address);
        }
        let silent = nodes.filter(|node| node.addresses.is_empty());
        let silent: HashSet<_> = silent.filter_map(|node| node.find_machine(view).ok()?).collect();
        let is_unwatched =
            |id: &&ResourceId| input.memory.is_restored || input.memory.unwatched.contains(*id);
        let unwatched = former.keys().copied().filter(is_unwatched).cloned().collect();
        Self { present, silent, former, unwatched }
    }
}
