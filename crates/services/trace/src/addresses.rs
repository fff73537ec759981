//! Sets of addresses, so that one pass over the rules answers for a whole range.

use std::net::IpAddr;

use ipnet::IpNet;
use reconcile::Family;

/// Where IPv4 lies on the one number line: `::ffff:0:0/96`.
const V4: (u128, u128) = (0xffff << 32, 0xffff_ffff_ffff);

/// Inclusive spans that are sorted and do not touch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Addresses(Vec<(u128, u128)>);

/// A range, or a lone address.
pub fn range(text: &str) -> Option<IpNet> {
    text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))
}

fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().to_bits(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

impl Addresses {
    pub fn all() -> Self {
        Self(vec![(0, u128::MAX)])
    }

    pub fn family(family: Family) -> Self {
        let v4 = Self(vec![V4]);
        if family == Family::V4 { v4 } else { v4.complement() }
    }

    pub fn of(ranges: impl IntoIterator<Item = IpNet>) -> Self {
        let (v4, v6): (Vec<_>, Vec<_>) = ranges.into_iter().partition(|it| it.addr().is_ipv4());
        let spans = |ranges: Vec<IpNet>| {
            Self::merged(ranges.iter().map(|it| (number(it.network()), number(it.broadcast()))))
        };
        spans(v6).without(&Self(vec![V4])).or(&spans(v4))
    }

    /// Passes over what is not a range.
    pub fn parse<'a>(texts: impl IntoIterator<Item = &'a str>) -> Self {
        Self::of(texts.into_iter().filter_map(range))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        let number = number(address);
        let span = self.0.get(self.0.partition_point(|(_, last)| *last < number));
        span.is_some_and(|(first, _)| *first <= number)
    }

    pub fn or(&self, other: &Self) -> Self {
        Self::merged(self.0.iter().chain(&other.0).copied())
    }

    pub fn and(&self, other: &Self) -> Self {
        self.without(&other.complement())
    }

    pub fn without(&self, other: &Self) -> Self {
        self.complement().or(other).complement()
    }

    fn complement(&self) -> Self {
        let (mut gaps, mut next) = (Vec::new(), Some(0));
        for &(first, last) in &self.0 {
            gaps.extend(next.filter(|next| *next < first).map(|next| (next, first - 1)));
            next = last.checked_add(1);
        }
        gaps.extend(next.map(|next| (next, u128::MAX)));
        Self(gaps)
    }

    fn merged(spans: impl Iterator<Item = (u128, u128)>) -> Self {
        let mut spans: Vec<_> = spans.collect();
        spans.sort_unstable();
        spans.dedup_by(|later, earlier| {
            let touches = later.0 <= earlier.1.saturating_add(1);
            if touches {
                earlier.1 = earlier.1.max(later.1);
            }
            touches
        });
        Self(spans)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn halves_make_a_whole_and_families_never_mix() {
        let whole = Addresses::parse(["10.0.0.0/24"]);
        assert_eq!(Addresses::parse(["10.0.0.128/25", "10.0.0.0/25", "10.0.0.7"]), whole);
        let rest = whole.without(&Addresses::parse(["10.0.0.7"]));
        let holds = |last: u8| rest.contains([10, 0, 0, last].into());
        assert_eq!([0, 6, 7, 8, 255].map(holds), [true, true, false, true, true]);
        assert!(whole.and(&Addresses::parse(["::/0"])).is_empty());
        assert_eq!(Addresses::parse(["0.0.0.0/0", "::/0"]), Addresses::all());
    }
}
