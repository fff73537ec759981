//! What one read of Azure covers, and what it brings back.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::model::{
    AvailabilitySet, Interface, LoadBalancer, PrivateLink, PublicIp, RouteTable, ScaleSet,
    SecurityGroup, State, Subnet, Vm,
};
use crate::{Kind, ResourceGroup, ResourceId, Unreadable};

/// The unit of reading: one list, or one resource where a list would need wider rights.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Balancers(ResourceGroup),
    PublicIps(ResourceGroup),
    PrivateLinks(ResourceGroup),
    SecurityGroup(ResourceId),
    Subnet(ResourceId),
    RouteTable(ResourceId),
    AvailabilitySets(ResourceGroup),
    ScaleSets(ResourceGroup),
    /// The instances of one uniform scale set.
    Instances(ResourceId),
    /// The NICs of one uniform scale set.
    InstanceInterfaces(ResourceId),
    /// The public IPs on those NICs.
    InstancePublicIps(ResourceId),
    /// The VMs of one flexible scale set, with their instance views.
    Members(ResourceId),
    /// One VM or instance, with its instance view.
    Machine(ResourceId),
    Vms(ResourceGroup),
    Interfaces(ResourceGroup),
    /// The availability zones of the cluster's region.
    Zones,
}

impl Scope {
    /// The scope that holds a VM or an instance.
    pub fn of_machine(id: &ResourceId) -> Self {
        id.parent().map_or_else(|| Self::Vms(id.group()), Self::Instances)
    }

    pub fn holds_machines(&self) -> bool {
        matches!(
            self,
            Self::ScaleSets(_)
                | Self::Instances(_)
                | Self::Vms(_)
                | Self::Interfaces(_)
                | Self::AvailabilitySets(_)
                | Self::InstanceInterfaces(_)
                | Self::InstancePublicIps(_)
                | Self::Members(_)
                | Self::Machine(_)
        )
    }

    /// Where to read it; `None` for what is not a resource or a list of them.
    pub fn path(&self) -> Option<String> {
        Some(match self {
            Self::Balancers(group) => group.collection(Kind::LOAD_BALANCER),
            Self::PublicIps(group) => group.collection(Kind::PUBLIC_IP),
            Self::PrivateLinks(group) => group.collection(Kind::PRIVATE_LINK),
            Self::ScaleSets(group) => group.collection(Kind::SCALE_SET),
            Self::Vms(group) => group.collection(Kind::VM),
            Self::Interfaces(group) => group.collection(Kind::INTERFACE),
            Self::Instances(set) => format!("{set}/virtualMachines"),
            Self::InstanceInterfaces(set) => format!("{set}/networkInterfaces"),
            Self::InstancePublicIps(set) => format!("{set}/publicIPAddresses"),
            Self::Members(set) => set.group().collection(Kind::VM),
            Self::AvailabilitySets(group) => group.collection(Kind::AVAILABILITY_SET),
            Self::RouteTable(id) | Self::Machine(id) => id.to_string(),
            Self::SecurityGroup(id) | Self::Subnet(id) => id.to_string(),
            Self::Zones => return None,
        })
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Balancers(group) => {
                write!(f, "the load balancers of resource group {}", group.name)
            }
            Self::PublicIps(group) => write!(f, "the public IPs of resource group {}", group.name),
            Self::PrivateLinks(group) => {
                write!(f, "the private link services of resource group {}", group.name)
            }
            Self::ScaleSets(group) => write!(f, "the scale sets of resource group {}", group.name),
            Self::Vms(group) => write!(f, "the VMs of resource group {}", group.name),
            Self::Interfaces(group) => write!(f, "the NICs of resource group {}", group.name),
            Self::Instances(set) => write!(f, "the instances of scale set {}", set.name()),
            Self::InstanceInterfaces(set) => write!(f, "the NICs of scale set {}", set.name()),
            Self::InstancePublicIps(set) => write!(f, "the public IPs of scale set {}", set.name()),
            Self::Members(set) => write!(f, "the VMs of scale set {}", set.name()),
            Self::Machine(id) => f.write_str(id.short()),
            Self::AvailabilitySets(group) => {
                write!(f, "the availability sets of resource group {}", group.name)
            }
            Self::RouteTable(id) => write!(f, "route table {}", id.name()),
            Self::SecurityGroup(id) => write!(f, "security group {}", id.name()),
            Self::Subnet(id) => write!(f, "subnet {}", id.name()),
            Self::Zones => f.write_str("the region's zones"),
        }
    }
}

/// The resources of one scope. A resource that is not in it did not exist when it was read.
pub type Listing = BTreeMap<ResourceId, Resource>;

/// A model that a [`Resource`] can hold. As an [`Arc`] it also tells one read from another.
pub trait Model {
    fn within(resource: &Resource) -> Option<&Self>;
}

macro_rules! resources {
    ($($model:ident),*) => {
        #[derive(Clone, Debug, PartialEq)]
        pub enum Resource {
            $($model(Arc<$model>),)*
            /// It exists, and nothing may be concluded from its absence among the others.
            Unreadable(Box<Unreadable>),
        }

        impl Resource {
            pub fn id(&self) -> &ResourceId {
                match self { $(Self::$model(inner) => &inner.id,)* Self::Unreadable(it) => &it.id }
            }

            pub fn etag(&self) -> Option<&str> {
                match self { $(Self::$model(inner) => inner.etag.as_deref(),)* Self::Unreadable(_) => None }
            }

            pub fn state(&self) -> State {
                match self {
                    $(Self::$model(inner) => State::of(&inner.properties.state),)*
                    Self::Unreadable(_) => State::Changing,
                }
            }

            pub fn unreadable(&self) -> Option<&Unreadable> {
                if let Self::Unreadable(it) = self { Some(it) } else { None }
            }
        }

        $(
            impl From<$model> for Resource {
                fn from(inner: $model) -> Self {
                    Self::$model(Arc::new(inner))
                }
            }

            impl Model for $model {
                fn within(resource: &Resource) -> Option<&Self> {
                    Arc::<Self>::within(resource).map(Arc::as_ref)
                }
            }

            impl Model for Arc<$model> {
                fn within(resource: &Resource) -> Option<&Self> {
                    match resource {
                        Resource::$model(inner) => Some(inner),
                        _ => None,
                    }
                }
            }
        )*
    };
}

resources!(
    LoadBalancer,
    PublicIp,
    PrivateLink,
    SecurityGroup,
    Subnet,
    ScaleSet,
    Vm,
    Interface,
    RouteTable,
    AvailabilitySet
);
