//! How much the manifests of one command may hold together, so that reading and planning them ends soon.

use std::collections::BTreeMap;
use std::fmt;

const MIB: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Limit {
    FolderEntries,
    Bytes,
    Documents,
    /// Keys, scalars, lists and mappings, with aliases expanded.
    Values,
    /// The text of the keys and scalars, with aliases expanded.
    Text,
    /// The parser keeps a copy of a value for each anchor around it.
    AnchoredValues,
    AnchoredText,
    Depth,
    /// The same as `Values` and `Text`, within the objects that are planned.
    PlannedValues,
    PlannedText,
    /// Each IP family of a Service counts toward this and `Ports`.
    LoadBalancers,
    Ports,
    Annotations,
    ListEntries,
    /// A plan tells for each port which sources reach it.
    PortsTimesRanges,
    /// Service tags and additional addresses. Each pair is looked up among all security rules.
    PortsTimesTags,
}

impl Limit {
    pub const fn most(self) -> usize {
        match self {
            Self::FolderEntries | Self::Documents => 100_000,
            Self::Bytes | Self::Text => 192 * MIB,
            Self::Values => 6_000_000,
            Self::AnchoredValues | Self::PlannedValues => 1_000_000,
            Self::AnchoredText | Self::PlannedText => 32 * MIB,
            Self::Depth => 128,
            Self::LoadBalancers => 4000,
            Self::Ports | Self::PortsTimesTags => 20_000,
            Self::Annotations => 50_000,
            Self::ListEntries => 200_000,
            Self::PortsTimesRanges => 1_000_000,
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (most, mib) = (self.most(), self.most() / MIB);
        match self {
            Self::FolderEntries => write!(f, "{most} entries in their folders"),
            Self::Bytes => write!(f, "{mib} MiB"),
            Self::Documents => write!(f, "{most} documents"),
            Self::Values => write!(f, "{most} keys and values, with aliases expanded"),
            Self::Text => write!(f, "{mib} MiB of text, with aliases expanded"),
            Self::AnchoredValues => write!(f, "{most} keys and values under anchors"),
            Self::AnchoredText => write!(f, "{mib} MiB of text under anchors"),
            Self::Depth => write!(f, "{most} levels of nesting"),
            Self::PlannedValues => write!(f, "{most} keys and values in Services and Namespaces"),
            Self::PlannedText => write!(f, "{mib} MiB of text in Services and Namespaces"),
            Self::LoadBalancers => write!(f, "{most} load-balanced addresses"),
            Self::Ports => write!(f, "{most} load-balanced ports"),
            Self::ListEntries => write!(f, "{most} source ranges and entries of annotations"),
            Self::Annotations => write!(f, "{most} annotations on Services of type LoadBalancer"),
            Self::PortsTimesTags => {
                write!(f, "{most} pairs of a port and a service tag or additional address")
            }
            Self::PortsTimesRanges => write!(f, "{most} pairs of a port and a source range"),
        }
    }
}

/// The error for manifests that pass a limit.
#[derive(Debug, PartialEq, Eq)]
pub struct TooLarge(pub Limit);

impl fmt::Display for TooLarge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the manifests are too large: they have more than {}", self.0)
    }
}

impl std::error::Error for TooLarge {}

/// How much of each limit is used.
#[derive(Debug, Default)]
pub struct Tally(BTreeMap<Limit, usize>);

impl Tally {
    pub fn left(&self, limit: Limit) -> usize {
        limit.most().saturating_sub(self.0.get(&limit).copied().unwrap_or_default())
    }

    pub fn add(&mut self, limit: Limit, count: usize) -> Result<(), TooLarge> {
        if count > self.left(limit) {
            return Err(TooLarge(limit));
        }
        *self.0.entry(limit).or_default() += count;
        Ok(())
    }
}
