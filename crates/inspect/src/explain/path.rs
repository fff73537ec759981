//! One port of one family, from the address to the pool.

use std::net::IpAddr;

use azure::model::{Pool, Rule};
use k8s_openapi::api::core::v1::ServicePort;
use reconcile::Family;
use services_plan::annotation::PREFIX;

use super::asked::{Asked, Clients};
use super::gate::Gates;
use super::network::{Backend, Front};
use super::{Facts, Note, Path, Stage, Step, Verdict, tags};
use crate::words::{count, some_of};

pub const REPAIR: &str = "The controller puts it back unless the Service is refused, or its drift repair is off or paused. See lazuli plan.";

pub struct Tracer<'a> {
    pub facts: &'a Facts<'a>,
    pub asked: &'a Asked<'a>,
    pub family: Family,
    pub port: &'a ServicePort,
    pub steps: Vec<Step>,
    pub notes: &'a mut Vec<Note>,
}

/// What the load balancer does with a packet that has met a rule.
pub struct Forwarding<'a> {
    pub front: Front<'a>,
    pub address: IpAddr,
    pub rule: &'a Rule,
    pub floats: bool,
    pub port: u16,
    pub backends: &'a [Backend],
    pub gates: &'a Gates<'a>,
}

impl<'a> Tracer<'a> {
    pub fn trace(mut self) -> Path {
        self.follow();
        let verdicts = || self.steps.iter().map(|step| step.verdict);
        let worst = verdicts().max().unwrap_or(Verdict::Unknown);
        let is_off = verdicts().any(|verdict| verdict == Verdict::Off);
        Path {
            port: self.number(),
            protocol: self.protocol().to_owned(),
            family: self.family.as_str(),
            verdict: if is_off { Verdict::Off } else { worst },
            steps: self.steps,
        }
    }

    pub fn protocol(&self) -> &'a str {
        self.port.protocol.as_deref().unwrap_or("TCP")
    }

    pub fn number(&self) -> u16 {
        self.port.port.try_into().unwrap_or_default()
    }

    pub fn step(&mut self, stage: Stage, verdict: Verdict, text: String) -> &mut Step {
        self.steps.push_mut(Step { stage, verdict, text, remedy: None, rules: Vec::new() })
    }

    /// Whose packets to follow: the one source asked about, or those that the Service is for.
    pub fn clients(&self, front: Front<'_>) -> Vec<Clients> {
        match self.facts.from {
            Some(address) => vec![Clients::Address(address)],
            None => (self.asked.named_clients(self.family))
                .unwrap_or_else(|| vec![Clients::anyone(front.is_public())]),
        }
    }

    /// Ends where there is nothing left to follow.
    fn follow(&mut self) -> Option<()> {
        let (front, address) = self.front()?;
        let rule = self.rule(front)?;
        let floats = rule.properties.floating_ip == Some(true);
        let port = rule.properties.backend_port.filter(|port| *port != 0).unwrap_or(self.number());
        let how = match floats {
            true => format!("keeps the destination {address}, port {port} (floating IP)"),
            false => format!("sends to port {port} of each member's own address (no floating IP)"),
        };
        let whose = if rule.name.has_prefix(self.asked.id.as_str()) {
            ""
        } else {
            ", which is not this Service's,"
        };
        self.step(Stage::Rule, Verdict::Open, format!("{}{whose} {how}", rule.name));

        let backends = &self.pool(front, rule)?;
        let gates = &Gates::new(backends, self.facts.network);
        let forwarding = Forwarding { front, address, rule, floats, port, backends, gates };
        let in_rotation = self.probe(&forwarding);
        let reached = self.security(&forwarding, &in_rotation);
        self.node(&forwarding);
        self.endpoints(&forwarding, &in_rotation);
        self.hop(&forwarding, &reached);
        self.look_for_traps(&forwarding);
        Some(())
    }

    fn front(&mut self) -> Option<(Front<'a>, IpAddr)> {
        let (network, family) = (self.facts.network, self.family);
        let mut reported = self.asked.addresses();
        reported.retain(|address| Family::of(*address) == family);
        let Some(front) = network.front_of(self.asked, family) else {
            let text = match reported.first() {
                Some(address) => format!("no frontend of a load balancer has {address}"),
                None => format!("the Service has no {family} address and no frontend"),
            };
            self.step(Stage::Address, Verdict::Broken, text).remedy(REPAIR);
            return None;
        };
        let it = &front.frontend.properties;
        let origin = match (&it.public_ip, &it.subnet) {
            (Some(ip), _) => format!("public IP {}", ip.id.name()),
            (None, subnet) => format!("subnet {}", subnet.as_ref().map_or("", |it| it.id.name())),
        };
        let Some(address) = front.address else {
            let is_unread =
                it.public_ip.as_ref().is_some_and(|ip| !network.public_ips.contains_key(&ip.id));
            match is_unread {
                true => self.step(
                    Stage::Address,
                    Verdict::Unknown,
                    format!("{origin} could not be read"),
                ),
                false => self.step(
                    Stage::Address,
                    Verdict::Broken,
                    format!("{origin} has given no address"),
                ),
            };
            return None;
        };
        let is_from_public = self.facts.from.map(|from| tags::public().contains(from));
        let (verdict, remark) = match reported.first() {
            None => (Verdict::Broken, ", is not in the Service's status yet".to_owned()),
            Some(other) if !reported.contains(&address) => {
                (Verdict::Broken, format!(", is not the {other} of the Service's status"))
            }
            Some(_) if is_from_public == Some(true) && !front.is_public() => {
                (Verdict::Unknown, ", is private: the Internet has no route to it".to_owned())
            }
            Some(_) => (Verdict::Open, String::new()),
        };
        self.step(Stage::Address, verdict, format!("{address}, from {origin}{remark}"));

        let (name, balancer) = (&front.frontend.name, front.balancer.id.name());
        self.step(Stage::Frontend, Verdict::Open, format!("{name} on load balancer {balancer}"));
        Some((front, address))
    }

    fn rule(&mut self, front: Front<'a>) -> Option<&'a Rule> {
        let (number, protocol) = (self.number(), self.protocol());
        let takes = |rule: &&Rule| {
            let it = &rule.properties;
            front.frontend.name == it.frontend_name()
                && (it.protocol == "All" || it.protocol == protocol)
                && (it.frontend_port == Some(number) || it.frontend_port == Some(0))
        };
        let found = front.balancer.properties.rules.iter().find(takes);
        let opt_out = format!("port_{number}_no_lb_rule");
        if found.is_none() && self.asked.is_on(&opt_out) {
            self.step(Stage::Rule, Verdict::Off, format!("none, as {PREFIX}{opt_out} asks"));
        } else if found.is_none() {
            let text = format!("the frontend has no rule for {number}/{protocol}");
            self.step(Stage::Rule, Verdict::Broken, text).remedy(REPAIR);
        }
        found
    }

    fn pool(&mut self, front: Front<'a>, rule: &Rule) -> Option<Vec<Backend>> {
        let links = || rule.properties.pool.iter().chain(rule.properties.pools.iter());
        let is_named = |pool: &&Pool| links().any(|link| pool.name == link.id.name());
        let pools: Vec<_> = front.balancer.properties.pools.iter().filter(is_named).collect();
        let mut backends = self.facts.network.backends(&pools, self.facts.nodes);
        backends.retain(|it| it.seat.as_ref().is_none_or(|(_, it)| Family::of(*it) == self.family));
        let name = some_of(pools.iter().map(|pool| &pool.name));
        if pools.is_empty() {
            self.step(Stage::Pool, Verdict::Broken, "the rule has no pool".into()).remedy(REPAIR);
        } else if backends.is_empty() {
            let text = format!("{name} has no {} member", self.family);
            self.step(Stage::Pool, Verdict::Broken, text).remedy(
                "Machines join after the address is reported. Control plane Nodes, and those labelled \
                 node.kubernetes.io/exclude-from-external-load-balancers, stay out.",
            );
        } else {
            let members = some_of(backends.iter().map(|it| &it.name));
            let text = format!("{name} has {}: {members}", count(backends.len(), "member"));
            self.step(Stage::Pool, Verdict::Open, text);
        }
        Some(backends).filter(|backends| !backends.is_empty())
    }
}
