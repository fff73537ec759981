//! The requests that have begun, and have yet to reach the queue of their Node's machine.

use std::collections::BTreeMap;

use tokio::sync::watch;

/// How many requests are on their way, by the name of their Node. Clones share the counts.
#[derive(Clone, Default)]
pub struct Arrivals(watch::Sender<BTreeMap<String, usize>>);

/// One request, which counts until this is dropped.
pub struct Arrival {
    arrivals: Arrivals,
    node: String,
}

impl Arrivals {
    pub fn announce(&self, node: &str) -> Arrival {
        self.0.send_if_modified(|counts| {
            *counts.entry(node.to_owned()).or_default() += 1;
            // Those who wait care only for a Node's last arrival.
            false
        });
        Arrival { arrivals: self.clone(), node: node.to_owned() }
    }

    pub fn are_expected(&self, node: &str) -> bool {
        self.0.borrow().contains_key(node)
    }

    /// Ends once no request for the Node is on its way.
    pub async fn complete(&self, node: &str) {
        // Waiting fails only without a sender, and `self` is one.
        let _ = self.0.subscribe().wait_for(|counts| !counts.contains_key(node)).await;
    }
}

impl Arrival {
    pub fn node(&self) -> &str {
        &self.node
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        self.arrivals.0.send_if_modified(|counts| {
            let Some(count) = counts.get_mut(&self.node) else { return false };
            *count -= 1;
            *count == 0 && counts.remove(&self.node).is_some()
        });
    }
}
