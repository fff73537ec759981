//! One port of one family, from the address to the pool.

use std::net::IpAddr;

use azure::Config;
use azure::model::{Pool, Rule};
use reconcile::Family;
use reconcile::words::{count, some_of};
use services_plan::Listening;
use services_plan::annotation::PREFIX;

use crate::clients::Clients;
use crate::network::{Backend, Front, Network};
use crate::step::{Cause, Path, Stage, Step, Verdict};
use crate::tags;

pub const REPAIR: &str = "The controller puts it back unless the Service is refused, or its drift repair is off or paused. See lazuli plan.";

pub struct Tracer<'a> {
    pub config: &'a Config,
    network: &'a Network<'a>,
    pub service: &'a Listening,
    /// The one source to answer for, in place of all that the Service is meant for.
    pub from: Option<IpAddr>,
    pub family: Family,
    pub protocol: &'a str,
    pub number: u16,
    steps: Vec<Step>,
}

/// What the load balancer does with a packet that has met a rule.
pub struct Forwarding<'a> {
    pub front: Front<'a>,
    pub address: IpAddr,
    pub rule: &'a Rule,
    pub floats: bool,
    pub port: u16,
    pub backends: Vec<&'a Backend>,
}

impl<'a> Tracer<'a> {
    pub fn new(
        config: &'a Config,
        network: &'a Network<'a>,
        service: &'a Listening,
        from: Option<IpAddr>,
        family: Family,
        (protocol, number): (&'a str, u16),
    ) -> Self {
        Self { config, network, service, from, family, protocol, number, steps: Vec::new() }
    }

    pub fn finish(self) -> Path {
        let verdicts = || self.steps.iter().map(|step| step.verdict);
        let worst = verdicts().max().unwrap_or(Verdict::Unknown);
        let is_off = verdicts().any(|verdict| verdict == Verdict::Off);
        Path {
            port: self.number,
            protocol: self.protocol.to_owned(),
            family: self.family.as_str(),
            verdict: if is_off { Verdict::Off } else { worst },
            steps: self.steps,
        }
    }

    pub fn step(&mut self, stage: Stage, verdict: Verdict, text: String) -> &mut Step {
        self.steps.push_mut(Step {
            stage,
            verdict,
            text,
            remedy: None,
            rules: Vec::new(),
            cause: None,
        })
    }

    /// Whose packets to follow: the one source asked about, or those that the Service is for.
    pub fn clients(&self, front: Front<'_>) -> Vec<Clients> {
        match self.from {
            Some(address) => vec![Clients::Address(address)],
            None => Clients::named_by(self.service, self.family)
                .unwrap_or_else(|| vec![Clients::anyone(front.is_public())]),
        }
    }

    /// The steps on the load balancer. `None` where there is nothing left to follow.
    pub fn forward(&mut self) -> Option<Forwarding<'a>> {
        let (front, address) = self.front()?;
        let rule = self.rule(front)?;
        let floats = rule.properties.floating_ip == Some(true);
        let port = rule.properties.backend_port.filter(|port| *port != 0).unwrap_or(self.number);
        let how = match floats {
            true => format!("keeps the destination {address}, port {port} (floating IP)"),
            false => format!("sends to port {port} of each member's own address (no floating IP)"),
        };
        let whose = if rule.name.has_prefix(self.service.id.as_str()) {
            ""
        } else {
            ", which is not this Service's,"
        };
        self.step(Stage::Rule, Verdict::Open, format!("{}{whose} {how}", rule.name));

        let backends = self.pool(front, rule)?;
        Some(Forwarding { front, address, rule, floats, port, backends })
    }

    fn front(&mut self) -> Option<(Front<'a>, IpAddr)> {
        let (network, family) = (self.network, self.family);
        let mut reported = self.service.addresses.clone();
        reported.retain(|address| Family::of(*address) == family);
        let Some(front) = network.front_of(self.service, family) else {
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
            match front.is_unread {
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
        let is_from_public = self.from.map(|from| tags::public().contains(from));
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
        let (number, protocol) = (self.number, self.protocol);
        let takes = |rule: &&Rule| {
            let it = &rule.properties;
            (it.frontend_port == Some(number) || it.frontend_port == Some(0))
                && (it.protocol == "All" || it.protocol == protocol)
                && front.frontend.name == it.frontend_name()
        };
        let found = front.balancer.properties.rules.iter().find(takes);
        if found.is_none() && self.service.ports_without_rule.contains(&number) {
            let text = format!("none, as {PREFIX}port_{number}_no_lb_rule asks");
            self.step(Stage::Rule, Verdict::Off, text);
        } else if found.is_none() {
            let text = format!("the frontend has no rule for {number}/{protocol}");
            self.step(Stage::Rule, Verdict::Broken, text).remedy(REPAIR);
        }
        found
    }

    fn pool(&mut self, front: Front<'a>, rule: &Rule) -> Option<Vec<&'a Backend>> {
        let links = || rule.properties.pool.iter().chain(rule.properties.pools.iter());
        let is_named = |pool: &&Pool| links().any(|link| pool.name == link.id.name());
        let pools: Vec<_> = front.balancer.properties.pools.iter().filter(is_named).collect();
        let (network, family) = (self.network, self.family);
        let backends = pools.iter().flat_map(|pool| network.members(front.balancer, pool));
        let backends: Vec<_> =
            backends.filter(|it| it.address.is_none_or(|it| Family::of(it) == family)).collect();
        let name = some_of(pools.iter().map(|pool| &pool.name));
        if pools.is_empty() {
            self.step(Stage::Pool, Verdict::Broken, "the rule has no pool".into())
                .remedy(REPAIR)
                .cause = Some(Cause::EmptyPool(None));
        } else if backends.is_empty() {
            let text = format!("{name} has no {} member", self.family);
            let step = self.step(Stage::Pool, Verdict::Broken, text);
            step.cause = Some(Cause::EmptyPool(links().next().map(|link| link.id.clone())));
            step.remedy(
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
