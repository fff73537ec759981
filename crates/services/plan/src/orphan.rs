//! What a Service that is gone has left in Azure.

use std::fmt;
use std::net::IpAddr;

use azure::{Name, ResourceId};
use reconcile::ServiceId;

/// Something that its name, its tags or the ledger give to a Service which Kubernetes does not have.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Orphan {
    pub kind: OrphanKind,
    pub id: ResourceId,
    pub address: Option<IpAddr>,
    /// The Service that it is named after.
    pub service: Option<ServiceId>,
    /// The Services that it is tagged with, as `namespace/name`.
    pub keys: Vec<Name>,
    /// Nothing shows that its Service was this cluster's, so it is reported and never removed.
    pub may_be_another_clusters: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum OrphanKind {
    Frontend,
    Rule,
    Probe,
    /// A Local Service's own backend pool.
    Pool,
    PublicIp,
    /// A security rule of the in-tree provider.
    SecurityRule,
}

impl OrphanKind {
    pub const ALL: [Self; 6] =
        [Self::Frontend, Self::Rule, Self::Probe, Self::Pool, Self::PublicIp, Self::SecurityRule];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Frontend => "frontend",
            Self::Rule => "rule",
            Self::Probe => "probe",
            Self::Pool => "pool",
            Self::PublicIp => "public_ip",
            Self::SecurityRule => "security_rule",
        }
    }
}

impl Orphan {
    pub(crate) fn new(kind: OrphanKind, id: ResourceId, service: Option<ServiceId>) -> Self {
        Self { kind, id, service, address: None, keys: Vec::new(), may_be_another_clusters: false }
    }
}

impl fmt::Display for Orphan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.id.short())?;
        self.address.iter().try_for_each(|address| write!(f, " ({address})"))?;
        self.keys.iter().try_for_each(|key| write!(f, ", once of Service {key}"))?;
        f.write_str(if self.may_be_another_clusters {
            ", unless it is another cluster's"
        } else {
            ""
        })
    }
}
