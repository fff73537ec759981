//! Which machine a Node without an Azure provider ID is, when a name can stand for several.

use azure::model::ScaleSet;
use azure::{ResourceId, Unreadable};
use k8s_openapi::api::core::v1::Node;

use crate::provider::Provider;

/// The base-36 digits that follow a scale set's prefix in an instance's host name.
const INSTANCE_DIGITS: usize = 6;

/// What ties a Node to a machine without a provider ID.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SystemUuid {
    uuid: Option<u128>,
    /// A Node with another provider's ID may be no Azure machine, so only its UUID can make it one.
    must_match: bool,
}

/// All that goes by one name in a resource group.
#[derive(Debug, Default)]
pub struct Namesakes {
    /// The instance that the name stands for in each scale set with its prefix. It need not exist.
    pub instances: Vec<ResourceId>,
    /// The VMs and instances that exist, each with its `vmId`.
    pub machines: Vec<(ResourceId, Option<String>)>,
    unreadable: Vec<ResourceId>,
}

impl SystemUuid {
    pub fn of(node: &Node) -> Self {
        let info = node.status.as_ref().and_then(|status| status.node_info.as_ref());
        Self {
            uuid: info.and_then(|info| parse_uuid(&info.system_uuid)),
            must_match: Provider::of(node) == Provider::Other,
        }
    }

    /// Whether the machine is not the Node's, although it has the Node's name.
    pub fn rules_out(&self, vm_id: Option<&str>) -> bool {
        self.must_match && self.matches(vm_id) != Some(true)
    }

    /// `None` unless both are known. Some firmware shows the first three fields byte-swapped.
    fn matches(&self, vm_id: Option<&str>) -> Option<bool> {
        let (own, theirs) = (self.uuid?, parse_uuid(vm_id?)?);
        let mut swapped = theirs.to_be_bytes();
        [0..4, 4..6, 6..8].into_iter().for_each(|field| swapped[field].reverse());
        Some(own == theirs || own.to_be_bytes() == swapped)
    }
}

fn parse_uuid(text: &str) -> Option<u128> {
    u128::from_str_radix(&text.trim().replace('-', ""), 16).ok().filter(|uuid| *uuid != 0)
}

impl Namesakes {
    /// Takes note of a scale set or VM that cannot be read, if the name could stand for it.
    pub fn add_unreadable(&mut self, item: &Unreadable, name: &str) {
        let is_set = item.id.is(azure::Kind::SCALE_SET);
        let sought = if is_set { split(name).map(|(prefix, _)| prefix) } else { Some(name) };
        if sought.is_some_and(|it| item.has_string(it)) {
            self.unreadable.push(item.id.clone());
        }
    }

    /// The machine whose `vmId` the kubelet reports.
    pub fn proven(&self, uuid: &SystemUuid) -> Option<&ResourceId> {
        let mut machines = self.machines.iter();
        machines.find(|(_, vm_id)| uuid.matches(vm_id.as_deref()) == Some(true)).map(|it| &it.0)
    }

    /// Whether the kubelet reports a `vmId` that none of the machines has.
    pub fn are_all_others(&self, uuid: &SystemUuid) -> bool {
        let is_other =
            |(_, vm_id): &(_, Option<String>)| uuid.matches(vm_id.as_deref()) == Some(false);
        !self.machines.is_empty() && self.machines.iter().all(is_other)
    }

    /// The Node's machine, or why none may be taken for it.
    pub fn choose(&self, name: &str, uuid: &SystemUuid) -> Result<Option<&ResourceId>, String> {
        match (self.proven(uuid), &self.machines[..]) {
            (Some(id), _) => return Ok(Some(id)),
            _ if !self.unreadable.is_empty() => {}
            (None, []) => return Ok(None),
            _ if uuid.must_match => return Ok(None),
            // Where two sets share a prefix, the Node's own instance may be the one that is gone.
            (None, [(id, _)]) if self.instances.len() < 2 || !self.instances.contains(id) => {
                return Ok(Some(id));
            }
            _ => {}
        }
        let all: Vec<_> = self.all().map(ResourceId::short).collect();
        Err(format!(
            "{name} could be {}, and its system UUID settles nothing; give it a provider ID",
            all.join(" or ")
        ))
    }

    pub fn all(&self) -> impl Iterator<Item = &ResourceId> {
        let vms = self.machines.iter().map(|(id, _)| id).filter(|id| !self.instances.contains(id));
        self.instances.iter().chain(vms).chain(&self.unreadable)
    }
}

/// The instance of a uniform scale set that would have this host name.
pub fn instance_named(set: &ScaleSet, host_name: &str) -> Option<ResourceId> {
    let (prefix, instance) = split(host_name)?;
    let is_its_own =
        !set.properties.is_flexible() && set.properties.computer_name_prefix()? == prefix;
    is_its_own.then(|| set.id.child("virtualMachines", &instance.to_string()))
}

fn split(host_name: &str) -> Option<(&str, u64)> {
    let (prefix, digits) =
        host_name.split_at_checked(host_name.len().checked_sub(INSTANCE_DIGITS)?)?;
    Some((prefix, u64::from_str_radix(digits, 36).ok().filter(|_| !digits.starts_with('+'))?))
}
