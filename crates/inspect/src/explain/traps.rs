//! What is built as asked, and still surprises people.

use azure::model::State;
use services_plan::annotation::PREFIX;
use services_trace::addresses::range;
use services_trace::gate::Gate;
use services_trace::{Backend, Clients, Forwarding, Match};

use super::Note;
use super::path::Tracer;
use crate::words::some_of;

const PROBE_PATH: &str = "azure-load-balancer-health-probe-request-path";
const DENY_OTHERS: &str = "azure-deny-all-except-load-balancer-source-ranges";

impl Tracer<'_> {
    pub fn look_for_traps(&mut self, forwarding: &Forwarding<'_>) {
        let found = [
            self.probe_of_root(forwarding),
            self.wider_than_named(forwarding),
            self.unattached_group(forwarding),
            self.second_group(forwarding),
            asymmetric_route(forwarding),
            failed_balancer(forwarding),
        ];
        self.notes.extend(found.into_iter().flatten());
    }

    fn probe_of_root(&self, forwarding: &Forwarding<'_>) -> Option<Note> {
        let (probe, number) = (&forwarding.probe()?.properties, self.azure.number);
        let own_path = format!("port_{number}_health-probe_request-path");
        let is_chosen =
            [PROBE_PATH, &own_path].iter().any(|it| self.asked.annotation(it).is_some());
        if probe.path.as_deref() != Some("/") || is_chosen {
            return None;
        }
        let cause = self.port.app_protocol.as_ref().filter(|name| probe.protocol == name.trim());
        let cause =
            cause.map_or("its probe protocol".into(), |name| format!("appProtocol: {name}"));
        let text = format!(
            "On port {number}, {cause} turns the probe into a GET of /. Unless that answers 200, every \
             Node counts as down. An ingress controller usually answers 404."
        );
        Some(Note::new("probe-of-root", text).remedy(format!(
            "Set {PREFIX}{PROBE_PATH} to a path that answers 200, or {PREFIX}port_{number}_health-probe_protocol to tcp."
        )))
    }

    fn wider_than_named(&self, forwarding: &Forwarding<'_>) -> Option<Note> {
        let (named, family) =
            (Clients::named_by(self.azure.service, self.azure.family)?, self.azure.family);
        let anyone = Clients::anyone(forwarding.front.is_public());
        let mut seats = forwarding.backends.iter().filter_map(|it| it.gate());
        let passage = seats.find_map(|(gate, member)| {
            let resolved = named.iter().map(|it| it.resolve(&gate.tags, family));
            let known = resolved.filter(|(_, unresolved)| unresolved.is_none());
            let others =
                known.fold(anyone.resolve(&gate.tags, family).0, |left, it| left.without(&it.0));
            let passage = gate.pass(&others, None, forwarding.target(self.azure.protocol), member);
            (!passage.admitted.without(&passage.denied).is_empty()).then_some(passage)
        })?;
        let mut rules = passage.rules.iter();
        let rule = rules.find(|it| it.allows && matches!(it.matches, Match::Some | Match::All));
        let cause = rule.map_or("the lack of a security group".into(), |it| {
            format!("{} in {}", it.name, it.group)
        });
        let rest = match self.asked.proxy_admits().filter(|_| forwarding.floats) {
            Some(_) => "Only kube-proxy keeps them out.",
            None => "Nothing else keeps them out.",
        };
        let text = format!(
            "The Service names its sources, but {cause} admits others from {anyone}. {rest}"
        );
        let remedy = match rule {
            Some(rule) if rule.name == "AllowVnetInBound" => {
                format!("Set {PREFIX}{DENY_OTHERS} to \"true\".")
            }
            Some(rule) => format!("Narrow {}.", rule.name),
            None => "Attach the security group of azure.json to the Nodes' subnet.".into(),
        };
        Some(Note::new("wider-than-named", text).remedy(remedy))
    }

    fn unattached_group(&self, forwarding: &Forwarding<'_>) -> Option<Note> {
        let own = self.azure.config.security_group.as_ref()?;
        let lacks_it = |member: &&&Backend| {
            member.gate().is_some_and(|(gate, _)| gate.groups.iter().all(|(id, _)| id != own))
        };
        let bare = some_of(forwarding.backends.iter().filter(lacks_it).map(|it| &it.name));
        (!bare.is_empty()).then(|| {
            let name = own.name();
            let text = format!("Lazuli writes its rules to {name}, which is on neither the subnet nor the NIC of {bare}.");
            Note::new("unattached-group", text).remedy("Attach it, or correct securityGroupName in azure.json.")
        })
    }

    fn second_group(&self, forwarding: &Forwarding<'_>) -> Option<Note> {
        let mut groups = gates(forwarding).flat_map(|gate| &gate.groups);
        let (id, place) =
            groups.find(|(id, _)| Some(id) != self.azure.config.security_group.as_ref())?;
        let text = format!(
            "Packets must also pass {} on {place}, to which Lazuli adds no rule.",
            id.name()
        );
        Some(Note::new("second-group", text))
    }
}

/// What guards the members. Neighbours in the same place give it once.
fn gates<'f>(forwarding: &Forwarding<'f>) -> impl Iterator<Item = &'f Gate> {
    let mut gates: Vec<_> =
        forwarding.backends.iter().filter_map(|it| Some(it.gate()?.0)).collect();
    gates.dedup_by_key(|gate| std::ptr::from_ref(*gate));
    gates.into_iter()
}

fn asymmetric_route(forwarding: &Forwarding<'_>) -> Option<Note> {
    let mut routes = gates(forwarding).flat_map(|gate| &gate.routes);
    let route = routes.find(|route| {
        let prefix = route.properties.prefix.as_deref().and_then(range);
        prefix.is_some_and(|it| it.prefix_len() == 0 && it.contains(&forwarding.address))
            && route.properties.hop_type.as_ref().is_some_and(|hop| hop != "Internet")
    });
    let name = &route.filter(|_| forwarding.front.is_public())?.name;
    let text = format!(
        "The default route {name} sends the Nodes' replies elsewhere than back through the load balancer. A firewall drops such replies."
    );
    Some(
        Note::new("asymmetric-route", text)
            .remedy("Bring the traffic in through that firewall, to an internal Service."),
    )
}

fn failed_balancer(forwarding: &Forwarding<'_>) -> Option<Note> {
    let balancer = forwarding.front.balancer;
    (State::of(&balancer.properties.state) == State::Failed).then(|| {
        let text = format!(
            "Load balancer {} is Failed, so what it shows may not be in effect.",
            balancer.id.name()
        );
        Note::new("failed-balancer", text).remedy("Run lazuli doctor.")
    })
}
