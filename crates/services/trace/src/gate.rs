//! The security groups in front of a pool's members.

use std::net::IpAddr;

use azure::ResourceId;
use azure::model::{Route, SecurityGroup};

use crate::addresses::Addresses;
use crate::security::{Filter, Packets, Passage};
use crate::step::Verdict;
use crate::tags::Tags;

/// What guards the members in one place. A packet meets the subnet's group, then the NIC's.
pub struct Gate {
    pub tags: Tags,
    /// Each group with what it is attached to.
    pub groups: Vec<(ResourceId, String)>,
    pub routes: Vec<Route>,
    filters: Vec<Filter>,
}

/// Where packets are addressed once the load balancer has passed them on.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub protocol: &'a str,
    /// The frontend's address, with floating IP. Without, it is each member's own.
    pub floating: Option<IpAddr>,
    pub port: u16,
    /// The verdict where there is no security group.
    pub unguarded: Verdict,
}

impl Gate {
    /// Each group comes with what it is attached to.
    pub fn new<'g>(
        tags: Tags,
        groups: impl IntoIterator<Item = (&'g SecurityGroup, String)>,
        routes: &[Route],
    ) -> Self {
        let both = |(group, place): (&SecurityGroup, _)| {
            ((group.id.clone(), place), Filter::new(group, &tags))
        };
        let (groups, filters) = groups.into_iter().map(both).unzip();
        Self { tags, groups, routes: routes.to_vec(), filters }
    }

    /// Two members for which this is the same get the same verdict on all packets.
    pub(crate) fn rules_for(&self, member: IpAddr) -> Vec<Vec<(usize, bool)>> {
        self.filters.iter().map(|filter| filter.rules_for(member)).collect()
    }

    pub fn pass(
        &self,
        sources: &Addresses,
        tag: Option<&str>,
        target: Target<'_>,
        member: IpAddr,
    ) -> Passage {
        let Target { protocol, floating, port, unguarded } = target;
        if self.filters.is_empty() {
            let unless =
                |verdict| if unguarded == verdict { Addresses::default() } else { sources.clone() };
            return Passage {
                admitted: unless(Verdict::Broken),
                denied: unless(Verdict::Open),
                rules: Vec::new(),
            };
        }
        self.filters.iter().fold(Passage::admitting(sources), |so_far, filter| {
            let destination = floating.unwrap_or(member);
            let next = filter.pass(&Packets {
                sources: &so_far.admitted,
                tag,
                protocol,
                destination,
                port,
            });
            so_far.then(next)
        })
    }
}

pub fn judge(Passage { admitted, denied, .. }: &Passage, is_of_unresolved_tag: bool) -> Verdict {
    match (admitted.is_empty(), denied.is_empty()) {
        (false, true) => Verdict::Open,
        (true, false) => Verdict::Broken,
        _ if is_of_unresolved_tag => Verdict::Unknown,
        _ if admitted.without(denied).is_empty() || denied.without(admitted).is_empty() => {
            Verdict::Unknown
        }
        _ => Verdict::Partial,
    }
}
