//! The verdict of the security groups on the same packets, for each member of a pool.

use reconcile::Family;

use crate::clients::Clients;
use crate::gate::{Gate, Target, judge};
use crate::network::Backend;
use crate::security::Passage;
use crate::step::Verdict;

/// The members on which the same rules give the same verdict.
pub struct Ruling<'a> {
    pub verdict: Verdict,
    /// `None` if something on the way could not be read.
    pub gate: Option<&'a Gate>,
    pub passage: Passage,
    pub members: Vec<&'a Backend>,
}

pub fn rule_on<'a>(
    clients: &Clients,
    family: Family,
    target: Target<'_>,
    members: &[&'a Backend],
) -> Vec<Ruling<'a>> {
    let mut rulings: Vec<Ruling<'a>> = Vec::new();
    // The position of each class's ruling, so that the rules are applied to one member of it.
    let mut by_class: Vec<Option<usize>> = Vec::new();
    for &member in members {
        if by_class.len() <= member.class {
            by_class.resize(member.class + 1, None);
        }
        let at = *by_class[member.class]
            .get_or_insert_with(|| find_or_add(&mut rulings, clients, family, target, member));
        rulings[at].members.push(member);
    }
    rulings
}

/// The position of the ruling that holds for this member.
fn find_or_add<'a>(
    rulings: &mut Vec<Ruling<'a>>,
    clients: &Clients,
    family: Family,
    target: Target<'_>,
    member: &'a Backend,
) -> usize {
    let gate = member.gate().map(|(gate, _)| gate);
    let is_here = |it: &Ruling<'_>| it.gate.map(std::ptr::from_ref) == gate.map(std::ptr::from_ref);
    // With floating IP, a member's own address plays no part.
    if let Some(at) = rulings.iter().position(|it| target.floating.is_some() && is_here(it)) {
        return at;
    }
    let unread = (Verdict::Unknown, Passage::default());
    let (verdict, passage) = member.gate().map_or(unread, |(gate, address)| {
        let (sources, tag) = clients.resolve(&gate.tags, family);
        let passage = gate.pass(&sources, tag, target, address);
        (judge(&passage, tag.is_some()), passage)
    });
    let is_alike = |it: &Ruling<'_>| it.verdict == verdict && it.passage.rules == passage.rules;
    rulings.iter().position(|it| is_here(it) && is_alike(it)).unwrap_or_else(|| {
        rulings.push(Ruling { verdict, gate, passage, members: Vec::new() });
        rulings.len() - 1
    })
}

/// Whether the packets are denied on every member whose security groups are known.
pub fn is_denied_everywhere(rulings: &[Ruling<'_>]) -> bool {
    rulings.iter().all(|it| it.gate.is_none() || it.verdict == Verdict::Broken)
}
