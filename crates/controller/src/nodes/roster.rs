//! The Nodes as the watch last showed them.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use plan::nodes::{Cluster, Host};
use tokio::sync::mpsc::UnboundedReceiver;

use crate::watch::Change;

pub struct Seen {
    host: Host,
    version: String,
}

pub enum Sighting {
    Nodes(Change<Box<Seen>>),
    /// The Nodes that match `--node-filter-requirements`.
    Selected(Change<Box<Seen>>),
}

pub struct Roster {
    sightings: UnboundedReceiver<Sighting>,
    cluster: Cluster,
    /// Kept apart from the hosts, so that a heartbeat is no news.
    versions: BTreeMap<String, String>,
    is_listed: bool,
}

impl Seen {
    pub fn parse(node: &Node) -> Box<Self> {
        Box::new(Self {
            host: Host::parse(node),
            version: node.resource_version().unwrap_or_default(),
        })
    }
}

impl Roster {
    pub fn new(sightings: UnboundedReceiver<Sighting>, is_filtered: bool) -> Self {
        let cluster = Cluster { selected: is_filtered.then(BTreeSet::new), ..Cluster::default() };
        Self { sightings, cluster, versions: BTreeMap::new(), is_listed: false }
    }

    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    pub fn get(&self, uid: &str) -> Option<(&Host, &str)> {
        Some((self.cluster.hosts.get(uid)?, self.versions.get(uid)?))
    }

    /// Returns once the list is complete. Before that, a missing Node would pass for a deleted one.
    pub async fn synced(&mut self) {
        while !self.is_listed {
            self.changed().await;
        }
    }

    /// Waits for a sighting, and returns whether a plan may have changed. It is safe to cancel.
    pub async fn changed(&mut self) -> bool {
        match self.sightings.recv().await {
            Some(sighting) => self.absorb(sighting),
            None => std::future::pending().await,
        }
    }

    /// The same for the sightings that are already there.
    pub fn catch_up(&mut self) -> bool {
        let mut is_news = false;
        while let Ok(sighting) = self.sightings.try_recv() {
            is_news |= self.absorb(sighting);
        }
        is_news
    }

    /// The API server refuses our patches to these Nodes, so they hold up no other Node's range.
    pub fn concede(&mut self, uids: &[String]) -> bool {
        uids.iter().filter(|uid| self.cluster.contested.remove(*uid)).count() > 0
    }

    fn absorb(&mut self, sighting: Sighting) -> bool {
        match sighting {
            Sighting::Nodes(change) => self.absorb_nodes(change),
            Sighting::Selected(change) => {
                let selected = self.cluster.selected.get_or_insert_default();
                let changes = change.against(selected.iter()).into_iter();
                changes.fold(false, |is_news, (uid, seen)| {
                    is_news
                        | if seen.is_some() { selected.insert(uid) } else { selected.remove(&uid) }
                })
            }
        }
    }

    fn absorb_nodes(&mut self, change: Change<Box<Seen>>) -> bool {
        let is_first_list = !std::mem::replace(&mut self.is_listed, true);
        let Cluster { hosts, contested, .. } = &mut self.cluster;
        let mut is_news = is_first_list;
        for (uid, seen) in change.against(self.versions.keys()) {
            let Some(Seen { host, version }) = seen.map(|seen| *seen) else {
                is_news |= hosts.remove(&uid).is_some();
                self.versions.remove(&uid);
                contested.remove(&uid);
                continue;
            };
            // An earlier controller's patch names this version or an older one, and dies with it.
            if is_first_list && host.pod_ranges.is_none() {
                contested.insert(uid.clone());
            } else if self.versions.get(&uid) != Some(&version) {
                is_news |= contested.remove(&uid);
            }
            is_news |= hosts.get(&uid) != Some(&host);
            self.versions.insert(uid.clone(), version);
            hosts.insert(uid, host);
        }
        is_news
    }
}
