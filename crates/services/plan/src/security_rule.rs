//! Our security rules: their names, and everything about them but their destinations.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use azure::Name;
use azure::model::{List, SecurityRule};
use md5::{Digest, Md5};
use reconcile::Family;

use crate::parse::{Access, PROBES, Ports, Protocol, Sources};

pub const PREFIX: &str = "k8s-azure-lb";
pub const OUR_PRIORITIES: RangeInclusive<u32> = 500..=4096;
/// The size of the widest range in a compact rule, and so of the widest that we take for ours.
pub const RANGE_BITS: u8 = 8;
pub const ANY: &str = "*";

/// Services with the same shape share one rule. An *entry* is one destination of one rule.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    pub verdict: Verdict,
    pub family: Family,
    pub protocol: Protocol,
    pub ports: BTreeSet<u16>,
}

/// Every match on it names each kind, so that a new one cannot pass for another. [`Shape::of`] must read it back.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Allow(Sources),
    Deny,
    /// Every protocol and port, whatever the shape lists.
    DenyAll,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// As upstream writes it.
    Plain,
    /// One rule has all the ports that its destinations open to the same sources, and lists
    /// neighbouring addresses as ranges.
    Compact,
}

impl Verdict {
    /// The verdict that does the same for listed ports.
    pub fn for_some_ports(&self) -> Self {
        match self {
            Self::Allow(_) | Self::Deny => self.clone(),
            Self::DenyAll => Self::Deny,
        }
    }
}

impl Form {
    pub fn of(rule: &SecurityRule) -> Self {
        let rest = rule.name.strip_prefix(PREFIX).unwrap_or_default();
        if rest.starts_with(Self::Compact.mark()) { Self::Compact } else { Self::Plain }
    }

    fn mark(self) -> &'static str {
        if self == Self::Compact { "_compact_" } else { "_" }
    }
}

impl Shape {
    pub fn deny_all(family: Family) -> Self {
        Self { verdict: Verdict::DenyAll, family, protocol: Protocol::Sctp, ports: BTreeSet::new() }
    }

    /// One shape for each protocol among the ports.
    pub fn for_ports(verdict: &Verdict, family: Family, ports: &Ports) -> Vec<Self> {
        let mut shapes: Vec<Self> = Vec::new();
        for &(protocol, port) in ports {
            match shapes.last_mut().filter(|last| last.protocol == protocol) {
                Some(last) => drop(last.ports.insert(port)),
                None => {
                    let verdict = verdict.clone();
                    shapes.push(Self { verdict, family, protocol, ports: [port].into() });
                }
            }
        }
        shapes
    }

    pub fn allowing(access: &Access, family: Family, ports: &Ports) -> Vec<Self> {
        let shapes = |sources| Self::for_ports(&Verdict::Allow(sources), family, ports);
        access.sources(family).flat_map(shapes).collect()
    }

    pub fn denying(family: Family, ports: &Ports, is_on_nodes: bool) -> Vec<Self> {
        let denials = Self::for_ports(&Verdict::Deny, family, ports);
        let probes = denials.iter().filter(|_| is_on_nodes).filter_map(Self::for_probes);
        denials.iter().cloned().chain(probes).collect()
    }

    /// On a Node the health probes arrive at the very TCP ports that are denied, so they are admitted by name.
    pub fn for_probes(&self) -> Option<Self> {
        let verdict = Verdict::Allow([PROBES.into()].into());
        (self.protocol == Protocol::Tcp).then(|| Self { verdict, ..self.clone() })
    }

    /// `None` for a rule that no shape describes.
    pub fn of(rule: &SecurityRule, family: Family) -> Option<Self> {
        let it = &rule.properties;
        let protocol = Protocol::parse(&it.protocol);
        let is_usual = it.direction == "Inbound"
            && it.all_source_ports().eq([ANY])
            && it.protocol == protocol.in_security_rules()
            && (!it.denies() || it.all_sources().eq([ANY]));
        if is_usual && it.denies() && it.protocol == ANY && it.all_ports().eq([ANY]) {
            return Some(Self::deny_all(family));
        }
        let mut sources: Vec<_> = it.all_sources().collect();
        sources.sort_unstable();
        let allow = || Verdict::Allow(sources.into_iter().map(Name::from).collect());
        let verdict = if it.denies() { Verdict::Deny } else { allow() };
        let ports = it.all_ports().map(|port| port.parse().ok()).collect::<Option<_>>()?;
        is_usual.then_some(Self { verdict, family, protocol, ports })
    }

    /// Whether it restricts: it denies, or it lets the health probes past a denial.
    pub fn is_guard(&self) -> bool {
        match &self.verdict {
            Verdict::Allow(sources) => **sources == [PROBES],
            Verdict::Deny | Verdict::DenyAll => true,
        }
    }

    /// Whether a rule of this shape does for `port` what one of the `other` shape would.
    pub fn covers(&self, other: &Self, port: u16) -> bool {
        match self.verdict {
            Verdict::DenyAll => match other.verdict {
                Verdict::Allow(_) => false,
                Verdict::Deny | Verdict::DenyAll => true,
            },
            Verdict::Allow(_) | Verdict::Deny => {
                self.protocol == other.protocol
                    && self.ports.contains(&port)
                    && self.verdict == other.verdict
            }
        }
    }

    pub fn all_ports(&self) -> impl Iterator<Item = (Protocol, u16)> {
        self.ports.iter().map(|port| (self.protocol, *port))
    }

    pub fn name(&self, form: Form) -> Name {
        let (word, sources) = match &self.verdict {
            Verdict::DenyAll => {
                return format!("{PREFIX}{}deny-all_{}", form.mark(), self.family).into();
            }
            Verdict::Deny => ("deny", vec![ANY]),
            Verdict::Allow(sources) => ("allow", sources.iter().map(Name::as_str).collect()),
        };
        let (sources, ports) = (sources.join(","), self.port_texts().join(","));
        let digest =
            Md5::digest(format!("{}_{sources}_{ports}", self.protocol.in_security_rules()));
        format!("{PREFIX}{}{word}_{}_{digest:x}", form.mark(), self.family).into()
    }

    /// Allow rules fill our range from its start and deny rules from its end, so allow comes first.
    pub fn priority(&self, taken: &BTreeSet<u32>) -> Option<u32> {
        let range = *OUR_PRIORITIES.start()..*OUR_PRIORITIES.end();
        let mut free = range.filter(|priority| !taken.contains(priority));
        match self.verdict {
            Verdict::Allow(_) => free.next(),
            Verdict::Deny | Verdict::DenyAll => free.next_back(),
        }
    }

    pub fn impose(&self, rule: &mut SecurityRule) {
        let it = &mut rule.properties;
        it.direction = "Inbound".into();
        it.protocol = self.protocol.in_security_rules().into();
        (it.source_port, it.source_ports) = (Some(ANY.into()), List::default());
        (it.port, it.ports) = match self.verdict {
            Verdict::DenyAll => (Some(ANY.into()), List::default()),
            Verdict::Allow(_) | Verdict::Deny => (None, self.port_texts().into_iter().collect()),
        };
        let (access, sources) = match &self.verdict {
            Verdict::Allow(sources) => ("Allow", sources.iter().map(Name::to_string).collect()),
            Verdict::Deny | Verdict::DenyAll => ("Deny", vec![ANY.into()]),
        };
        it.access = access.into();
        it.set_sources(sources);
    }

    /// Sorted as text, as upstream's names need them.
    fn port_texts(&self) -> Vec<String> {
        let mut ports: Vec<_> = self.ports.iter().map(u16::to_string).collect();
        ports.sort();
        ports
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shape_has_upstreams_name_and_reads_back_from_its_rule() {
        let ports = [(Protocol::Tcp, 80), (Protocol::Tcp, 443)].into();
        let allow = Shape::allowing(&Access::of_rule(["Internet"].into_iter()), Family::V4, &ports);
        let name = allow[0].name(Form::Plain);
        assert_eq!(name, "k8s-azure-lb_allow_IPv4_556f7044ec033071ec0dfcf7cd85bc93");
        let shapes =
            [allow, Shape::denying(Family::V4, &ports, true), vec![Shape::deny_all(Family::V4)]];
        for shape in shapes.concat() {
            let mut rule = SecurityRule::default();
            shape.impose(&mut rule);
            assert_eq!(Shape::of(&rule, Family::V4), Some(shape));
        }
    }
}
