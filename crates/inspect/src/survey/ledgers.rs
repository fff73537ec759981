//! What the controller has stored on its Leases.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;
use nodes_plan::Health;
use reconcile::Policy;
use runtime::LedgerLeases;
use services_plan::{Ledger, Memory};

/// The records that could be read. A plan can do without them, as the controller can.
#[derive(Clone, Debug, Default)]
pub struct Ledgers {
    pub services: BTreeMap<String, String>,
    pub nodes: nodes_plan::Ledger,
    /// Why some Lease could not be read. One that does not exist is no failure.
    pub failure: Option<String>,
}

impl Ledgers {
    pub async fn read(leases: &Api<Lease>) -> Self {
        let read = async |ledger: LedgerLeases| ledger.store(leases).read().await;
        let ((services, first), (nodes, second)) =
            tokio::join!(read(LedgerLeases::SERVICES), read(LedgerLeases::NODES));
        Self { services, nodes, failure: first.or(second).map(|it| it.to_string()) }
    }

    /// What a Service controller knows when it starts.
    pub fn service_memory(&self, policy: Policy) -> Memory {
        Memory::new(policy, Ledger::from_records(&self.services), apply::now())
    }

    /// What the Node controllers know once they have looked at every Node that is not ready.
    pub fn node_memory(&self, policy: Policy, cluster: &nodes_plan::Cluster) -> nodes_plan::Memory {
        let mut memory = nodes_plan::Memory::default();
        memory.policy = policy;
        memory.restore(&self.nodes, apply::now());
        let unready = cluster.hosts.values().filter(|host| host.health != Health::Ready);
        memory.suspects = unready.map(|host| host.uid.clone()).collect();
        memory
    }

    /// The machines or addresses for which the brake holds pool members, and those for which it holds routes.
    pub fn held(&self) -> [BTreeSet<&str>; 2] {
        [&self.services, &self.nodes].map(|records| {
            // The Services' records are JSON, and the Nodes' are bare words.
            let held = records.iter().filter(|(_, fate)| fate.trim_matches('"') == "held");
            held.filter_map(|(key, _)| key.strip_prefix("brake:")).collect()
        })
    }
}
