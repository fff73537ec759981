//! The steps at the security groups: first the probe's packets, then the clients'.

use azure::model::Probe;
use reconcile::Family;
use reconcile::words::some_of;
use services_plan::annotation::PREFIX;

use crate::clients::Clients;
use crate::gate::Target;
use crate::network::Backend;
use crate::path::{Forwarding, REPAIR, Tracer};
use crate::ruling::{Ruling, is_denied_everywhere, rule_on};
use crate::security::Match;
use crate::step::{Cause, Path, Stage, Verdict};
use crate::tags;

pub const NO_SOURCE: &str =
    "the settings in effect admit no source, so the Service is closed to everyone";
const NO_RULES: &str = "azure-disable-load-balancer-nsg-rule";

impl<'a> Forwarding<'a> {
    pub fn probe(&self) -> Option<&'a Probe> {
        let name = self.rule.properties.probe_name();
        self.front.balancer.properties.probes.iter().find(|probe| probe.name == name)
    }

    pub fn target<'p>(&self, protocol: &'p str) -> Target<'p> {
        let is_closed = self.front.is_public() && !self.front.balancer.is_basic();
        Target {
            protocol,
            floating: self.floats.then_some(self.address),
            port: self.port,
            unguarded: if is_closed { Verdict::Broken } else { Verdict::Open },
        }
    }
}

impl Tracer<'_> {
    /// All steps that Azure decides.
    pub fn to_the_nodes(mut self) -> Path {
        if let Some(forwarding) = self.forward() {
            let in_rotation = self.probe(&forwarding);
            self.security(&forwarding, &in_rotation);
        }
        self.finish()
    }

    /// Returns the members that may be in rotation, or all if none is.
    pub fn probe<'f>(&mut self, forwarding: &Forwarding<'f>) -> Vec<&'f Backend> {
        let all = forwarding.backends.clone();
        let Some(Probe { properties: probe, .. }) = forwarding.probe() else {
            self.step(
                Stage::Probe,
                Verdict::Open,
                "none: every member gets traffic, well or not".into(),
            );
            return all;
        };
        let port = probe.port.unwrap_or_default();
        let request = probe.path.as_ref().map(|path| format!(" GET {path}")).unwrap_or_default();
        let what = format!("{}{request} on port {port}", probe.protocol.to_uppercase());
        // Azure's docs make a security group a condition for IPv6 probes, and do not say more.
        let unguarded = if self.family == Family::V4 { Verdict::Open } else { Verdict::Unknown };
        let target = Target { protocol: "Tcp", floating: None, port, unguarded };
        let source = Clients::Address(tags::probe_source(self.family));
        let rulings = rule_on(&source, self.family, target, &all);
        let best = rulings.iter().map(|it| it.verdict).min().unwrap_or(Verdict::Unknown);
        for ruling in &rulings {
            let deciders = ruling.passage.rules.iter().filter(|rule| rule.matches == Match::All);
            let fate = match (ruling.verdict, ruling.gate) {
                (_, None) => {
                    "cannot be followed: a NIC, subnet or security group could not be read".into()
                }
                (Verdict::Open, Some(gate)) if gate.groups.is_empty() => {
                    "meets no security group".into()
                }
                (Verdict::Open, _) => {
                    format!("is admitted by {}", some_of(deciders.map(|it| &it.name)))
                }
                (Verdict::Broken, _) => "is denied, so no traffic is sent there".into(),
                _ => "may or may not be admitted".into(),
            };
            // A member that fails its probe costs nothing while another passes.
            let step = self.step(
                Stage::Probe,
                best,
                format!("{what} {fate}{}", only_on(ruling, &rulings)),
            );
            if ruling.verdict != Verdict::Open {
                step.rules = ruling.passage.rules.clone();
            }
            if ruling.verdict == Verdict::Broken {
                step.remedy(
                    "Allow the service tag AzureLoadBalancer ahead of the rule that denies it.",
                );
                let rule = ruling.passage.last_denial().filter(|_| is_denied_everywhere(&rulings));
                step.cause = rule.map(|rule| Cause::ProbeDenied { rule: rule.clone(), port });
            }
        }
        let passing =
            rulings.iter().filter(|it| it.verdict != Verdict::Broken || best == Verdict::Broken);
        passing.flat_map(|it| it.members.iter().copied()).collect()
    }

    /// Returns the members that some client's packets may reach.
    pub fn security<'f>(
        &mut self,
        forwarding: &Forwarding<'f>,
        in_rotation: &[&'f Backend],
    ) -> Vec<&'f Backend> {
        let (family, front) = (self.family, forwarding.front);
        if let Some(from) =
            self.from.filter(|it| front.is_public() && !tags::public().contains(*it))
        {
            let text = format!("{from} is private, and would arrive from some public address");
            self.step(Stage::Security, Verdict::Unknown, text).remedy("Ask about that address.");
            return in_rotation.to_vec();
        }
        let clients = self.clients(front);
        let names_none = self.service.sources.as_ref().is_some_and(Vec::is_empty);
        if clients.is_empty() && names_none && front.is_public() && !self.service.has_own_rules {
            let step = self.step(Stage::Security, Verdict::Broken, NO_SOURCE.into());
            step.remedy("Correct what its Warning names.").cause = Some(Cause::NoValidSource);
        } else if clients.is_empty() {
            self.step(
                Stage::Security,
                Verdict::Off,
                format!("the Service names no valid {family} source"),
            );
        }
        let mut reached = Vec::new();
        for clients in &clients {
            let target = forwarding.target(self.protocol);
            let rulings = rule_on(clients, family, target, in_rotation);
            let is_somewhere_open = rulings.iter().any(|it| it.verdict != Verdict::Broken);
            for ruling in &rulings {
                let text = format!("{}{}", say(ruling, clients), only_on(ruling, &rulings));
                let verdict = match ruling.verdict {
                    Verdict::Broken if is_somewhere_open => Verdict::Partial,
                    verdict => verdict,
                };
                let remedy = self.remedy(ruling, clients);
                let step = self.step(Stage::Security, verdict, text);
                (step.rules, step.remedy) = (ruling.passage.rules.clone(), remedy);
                step.cause = cause(ruling, clients, is_denied_everywhere(&rulings));
            }
            let open = rulings.into_iter().filter(|it| it.verdict != Verdict::Broken);
            reached.extend(open.flat_map(|it| it.members));
        }
        reached
    }

    fn remedy(&self, ruling: &Ruling<'_>, clients: &Clients) -> Option<String> {
        let gate =
            ruling.gate.filter(|_| matches!(ruling.verdict, Verdict::Broken | Verdict::Partial))?;
        let Some(denial) = ruling.passage.denial() else {
            return Some("Attach the security group of azure.json to the Nodes' subnet.".into());
        };
        let (name, group) = (&denial.name, &denial.group);
        let is_managed = |id: &azure::ResourceId| Some(id) == self.config.security_group.as_ref();
        let is_unnamed = |address| {
            let named = Clients::named_by(self.service, self.family);
            named.is_some_and(|named| {
                !named.iter().any(|it| matches!(it.resolve(&gate.tags, self.family), (all, None) if all.contains(address)))
            })
        };
        Some(match clients {
            _ if !gate.groups.iter().any(|(id, _)| id.name() == group && is_managed(id)) => {
                format!("Lazuli does not manage {group}. Add a rule to it ahead of {name}.")
            }
            _ if self.service.has_own_rules => {
                format!("{PREFIX}{NO_RULES} leaves the rules to you. Add one ahead of {name}.")
            }
            Clients::Address(address) if is_unnamed(*address) => {
                format!("{address} is not among the Service's source ranges. Add it there.")
            }
            _ if !denial.is_foreign() => {
                format!("No rule admits it. {REPAIR}")
            }
            _ => format!("{name} is not Lazuli's. Narrow it, or move it behind Lazuli's rules."),
        })
    }
}

/// Lazuli's own rules lag behind a member that comes or goes, so they count only if they deny on all.
fn cause(ruling: &Ruling<'_>, clients: &Clients, is_everywhere: bool) -> Option<Cause> {
    let rule = ruling.passage.last_denial().filter(|_| ruling.verdict == Verdict::Broken)?;
    (is_everywhere || rule.is_foreign()).then(|| Cause::Denied {
        rule: rule.clone(),
        clients: clients.clone(),
        is_everywhere,
    })
}

fn say(ruling: &Ruling<'_>, clients: &Clients) -> String {
    let Some(gate) = ruling.gate else {
        return "a NIC, subnet or security group could not be read".into();
    };
    let groups = gate.groups.iter().map(|(id, place)| format!("{} on {place}", id.name()));
    let groups = groups.collect::<Vec<_>>().join(", then ");
    match ruling.verdict {
        Verdict::Open if groups.is_empty() => "no security group is on the subnet or the NIC".into(),
        Verdict::Broken if groups.is_empty() => {
            "no security group is on the subnet or the NIC, and a Standard public address is closed without one".into()
        }
        Verdict::Open => format!("{groups}: admits {clients}"),
        Verdict::Broken => format!("{groups}: denies {clients}"),
        Verdict::Partial => format!("{groups}: denies part of {clients}"),
        _ => format!("{groups}: may or may not admit {clients}"),
    }
}

fn only_on(ruling: &Ruling<'_>, all: &[Ruling<'_>]) -> String {
    match all.len() {
        1 => String::new(),
        _ => format!(" (on {})", some_of(ruling.members.iter().map(|it| &it.name))),
    }
}
