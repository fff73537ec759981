//! The second hop, from the member that took a packet to a Pod on another Node.
//!
//! With `externalTrafficPolicy: Cluster`, kube-proxy sends most packets on, with the member's address as their
//! source. The security groups of the Pod's Node then see them again, addressed to the Pod and its own port.

use std::collections::HashMap;

use services_trace::addresses::Addresses;
use services_trace::gate::{Target, judge};
use services_trace::{Backend, Forwarding};

use super::path::Tracer;
use super::{Stage, Verdict};
use crate::words::some_of;

impl Tracer<'_> {
    /// Adds a step only if the hop from one of `senders` is not open.
    pub fn hop(&mut self, forwarding: &Forwarding<'_>, senders: &[&Backend]) {
        if self.asked.is_local() {
            return;
        }
        let addresses = senders.iter().filter_map(|it| it.gate());
        let senders = Addresses::of(addresses.map(|(_, address)| address.into()));
        let hosts = forwarding.backends.iter();
        let hosts: HashMap<_, _> = hosts.filter_map(|it| Some((&*it.name, it.gate()?))).collect();

        let (mut is_somewhere_open, mut closed) = (false, Vec::new());
        for (pod, node) in self.asked.destinations(self.azure.family, self.port) {
            // Azure never sees the address of a Pod on an overlay, which is outside the virtual network.
            let host = node.and_then(|node| hosts.get(node));
            let host = host.filter(|(gate, _)| gate.tags.virtual_network.surely.contains(pod.ip()));
            let Some(&(gate, own)) = host else {
                is_somewhere_open = true;
                continue;
            };
            let (protocol, port) = (self.azure.protocol, pod.port());
            let target = Target { protocol, floating: None, port, unguarded: Verdict::Open };
            let others = senders.without(&Addresses::of([own.into()]));
            let passage = gate.pass(&others, None, target, pod.ip());
            is_somewhere_open |= senders.contains(own) || !passage.admitted.is_empty();
            if !passage.denied.is_empty() {
                closed.push((judge(&passage, false), pod, passage.rules));
            }
        }

        let Some((worst, _, rules)) = closed.iter().max_by_key(|(verdict, ..)| *verdict) else {
            return;
        };
        let (verdict, fate) = match worst {
            Verdict::Unknown => (Verdict::Unknown, "may or may not admit"),
            _ if is_somewhere_open => (Verdict::Partial, "denies"),
            _ => (Verdict::Broken, "denies"),
        };
        let pods = some_of(closed.iter().map(|(_, pod, _)| pod));
        let text = format!("a security group {fate} what other Nodes pass on to {pods}");
        let step = self.azure.step(Stage::Hop, verdict, text);
        step.rules = rules.clone();
        step.remedy("Admit the Nodes to the Pods' addresses and ports, or set externalTrafficPolicy to Local.");
    }
}
