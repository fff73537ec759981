use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Name;

/// A top-level resource type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Kind {
    pub provider: &'static str,
    pub collection: &'static str,
}

impl Kind {
    pub const LOAD_BALANCER: Self = Self::network("loadBalancers");
    pub const PUBLIC_IP: Self = Self::network("publicIPAddresses");
    pub const PUBLIC_IP_PREFIX: Self = Self::network("publicIPPrefixes");
    pub const SECURITY_GROUP: Self = Self::network("networkSecurityGroups");
    pub const VIRTUAL_NETWORK: Self = Self::network("virtualNetworks");
    pub const INTERFACE: Self = Self::network("networkInterfaces");
    pub const PRIVATE_LINK: Self = Self::network("privateLinkServices");
    pub const ROUTE_TABLE: Self = Self::network("routeTables");
    pub const DEPLOYMENT: Self =
        Self { provider: "Microsoft.Resources", collection: "deployments" };
    pub const STORAGE_ACCOUNT: Self =
        Self { provider: "Microsoft.Storage", collection: "storageAccounts" };
    pub const VM: Self = Self::compute("virtualMachines");
    pub const SCALE_SET: Self = Self::compute("virtualMachineScaleSets");
    pub const AVAILABILITY_SET: Self = Self::compute("availabilitySets");
    pub const DISK: Self = Self::compute("disks");
    pub const SNAPSHOT: Self = Self::compute("snapshots");

    const fn network(collection: &'static str) -> Self {
        Self { provider: "Microsoft.Network", collection }
    }

    const fn compute(collection: &'static str) -> Self {
        Self { provider: "Microsoft.Compute", collection }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ResourceGroup {
    pub subscription: Name,
    pub name: Name,
}

impl ResourceGroup {
    /// The path that lists this group's resources of one kind.
    pub fn collection(&self, kind: Kind) -> String {
        self.segments(kind).join("/")
    }

    pub fn resource(&self, kind: Kind, name: &str) -> ResourceId {
        ResourceId([&self.collection(kind), name].join("/").into())
    }

    fn segments(&self, Kind { provider, collection }: Kind) -> [&str; TOP_LEVEL_SEGMENTS - 1] {
        let Self { subscription, name } = self;
        [
            "",
            "subscriptions",
            subscription,
            "resourceGroups",
            name,
            "providers",
            provider,
            collection,
        ]
    }
}

/// The path of a resource, compared without case.
///
/// [`FromStr`] checks the shape and is for users' text. Deserializing takes whatever Azure sent,
/// so that one odd reference cannot make a whole resource unreadable.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ResourceId(Name);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0:?} is not of the form /subscriptions/ID/resourceGroups/GROUP/providers/PROVIDER/TYPE/NAME"
)]
pub struct InvalidId(String);

/// Segments of a top-level ID, the empty one before the first slash included.
const TOP_LEVEL_SEGMENTS: usize = 9;

impl ResourceId {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The last segment.
    pub fn name(&self) -> &str {
        split_last(&self.0).1
    }

    pub fn group(&self) -> ResourceGroup {
        let [.., subscription, _, name] = self.first_segments::<5>();
        ResourceGroup { subscription: subscription.into(), name: name.into() }
    }

    pub fn is_in(&self, group: &ResourceGroup) -> bool {
        let [.., subscription, _, name] = self.first_segments::<5>();
        group.name == name && group.subscription == subscription
    }

    /// Whether this is a top-level resource of `kind`.
    pub fn is(&self, kind: Kind) -> bool {
        self.is_under(kind) && count_segments(&self.0) == TOP_LEVEL_SEGMENTS
    }

    /// Whether this is a resource of `kind` or one of its descendants.
    pub fn is_under(&self, kind: Kind) -> bool {
        let [.., provider, collection] = self.first_segments::<8>();
        provider.eq_ignore_ascii_case(kind.provider)
            && collection.eq_ignore_ascii_case(kind.collection)
    }

    pub fn child(&self, collection: &str, name: &str) -> Self {
        Self([self.as_str(), collection, name].join("/").into())
    }

    /// The resource that holds this one; `None` at the top level.
    pub fn parent(&self) -> Option<Self> {
        self.parent_path().map(|parent| Self(parent.into()))
    }

    /// The name of [`ResourceId::parent`].
    pub fn parent_name(&self) -> Option<&str> {
        self.parent_path().map(|parent| split_last(parent).1)
    }

    pub fn is_inside(&self, ancestor: &Self) -> bool {
        self.0.as_bytes().get(ancestor.0.len()) == Some(&b'/') && self.0.has_prefix(&ancestor.0)
    }

    /// The ID without subscription, group and provider, for people: `loadBalancers/kubernetes`.
    pub fn short(&self) -> &str {
        self.0.splitn(TOP_LEVEL_SEGMENTS - 1, '/').last().unwrap_or_default()
    }

    /// What a new Node of this machine gets: the subscription and the group are in lower case.
    pub fn provider_id(&self) -> String {
        let segments = self.0.split('/').enumerate();
        let segments = segments
            .map(|(at, it)| if matches!(at, 2 | 4) { it.to_lowercase() } else { it.into() });
        format!("azure://{}", segments.collect::<Vec<_>>().join("/"))
    }

    fn parent_path(&self) -> Option<&str> {
        Some(split_last(split_last(&self.0).0).0)
            .filter(|it| count_segments(it) >= TOP_LEVEL_SEGMENTS)
    }

    /// Those that it lacks are empty.
    fn first_segments<const N: usize>(&self) -> [&str; N] {
        let mut rest = self.as_str();
        std::array::from_fn(|_| {
            let end = rest.bytes().position(|byte| byte == b'/').unwrap_or(rest.len());
            let segment = &rest[..end];
            rest = rest.get(end + 1..).unwrap_or_default();
            segment
        })
    }
}

// A plan takes IDs apart tens of thousands of times, and on short segments `str::split` is slow.
fn split_last(path: &str) -> (&str, &str) {
    path.bytes()
        .rposition(|byte| byte == b'/')
        .map_or(("", path), |at| (&path[..at], &path[at + 1..]))
}

fn count_segments(path: &str) -> usize {
    path.bytes().filter(|byte| *byte == b'/').count() + 1
}

impl FromStr for ResourceId {
    type Err = InvalidId;

    fn from_str(text: &str) -> Result<Self, InvalidId> {
        let id = Self(text.into());
        let (count, segments) = (count_segments(text), id.first_segments::<6>());
        let keywords = [(0, ""), (1, "subscriptions"), (3, "resourceGroups"), (5, "providers")];
        let well_formed = count >= TOP_LEVEL_SEGMENTS
            && count % 2 == 1
            && keywords.iter().all(|(at, word)| segments[*at].eq_ignore_ascii_case(word))
            && text.split('/').skip(1).all(|part| !matches!(part, "" | "." | ".."))
            && !text.contains(char::is_control);
        if well_formed { Ok(id) } else { Err(InvalidId(text.to_owned())) }
    }
}

impl fmt::Display for ResourceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for ResourceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BALANCER: &str =
        "/subscriptions/s/resourceGroups/rg/providers/Microsoft.Network/loadBalancers/lb";

    #[test]
    fn parts_are_found_whatever_the_case() {
        let balancer: ResourceId = BALANCER.to_uppercase().parse().unwrap();
        let pool = BALANCER.parse::<ResourceId>().unwrap().child("backendAddressPools", "p");
        assert!(balancer.is(Kind::LOAD_BALANCER) && !pool.is(Kind::LOAD_BALANCER));
        assert_eq!(pool.parent(), Some(balancer.clone()));
        assert_eq!(balancer.parent(), None);
        assert_eq!((pool.parent_name(), balancer.parent_name()), (Some("lb"), None));
        assert_eq!(pool.short(), "loadBalancers/lb/backendAddressPools/p");
        assert_eq!(balancer.group().resource(Kind::LOAD_BALANCER, "lb"), balancer);
    }

    #[test]
    fn a_longer_name_is_not_a_child() {
        let balancer: ResourceId = BALANCER.parse().unwrap();
        let twin: ResourceId = format!("{BALANCER}-internal").parse().unwrap();
        assert!(!twin.child("probes", "p").is_inside(&balancer));
        assert!(twin.child("probes", "p").is_inside(&twin));
    }

    #[test]
    fn malformed_ids_are_refused() {
        for text in
            ["", "lb", &BALANCER[1..], &format!("{BALANCER}/probes"), &format!("{BALANCER}/../..")]
        {
            assert!(text.parse::<ResourceId>().is_err(), "{text}");
        }
    }
}
