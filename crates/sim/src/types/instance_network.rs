//! The NICs and public IPs under a uniform scale set. They are read-only, and have an API version of their own.

use serde_json::Value;

use super::interface::{self, CONFIGURATIONS};
use super::{BackReference, ResourceType, addresses, children, public_ip, scale_set};
use crate::id::Id;
use crate::index::Holds;
use crate::json::Json;
use crate::store::Store;

/// What cloud-provider-azure sends to Azure Stack Hub. To Azure it sends 2018-10-01.
pub const VERSION: &str = "2018-11-01";

pub fn is_set_wide_list(path: &Id) -> bool {
    ["networkInterfaces", "publicIPAddresses"]
        .iter()
        .any(|list| list.eq_ignore_ascii_case(path.name()))
        && !path.is_resource()
        && path.collection().type_name().eq_ignore_ascii_case(scale_set::TYPE)
}

/// The NICs or public IPs of all of a set's instances.
pub fn of_set(store: &Store, set: &Id, list: &str) -> Option<Vec<Id>> {
    let kinds: [&dyn ResourceType; 2] = [&InstanceInterface, &InstancePublicIp];
    let suffix = format!("/{}", list.to_ascii_lowercase());
    let name = kinds
        .iter()
        .map(|kind| kind.name())
        .find(|name| name.to_ascii_lowercase().ends_with(&suffix))?;
    Some(
        store
            .under(set)
            .filter(|entry| entry.kind.name() == name)
            .map(|entry| entry.id.clone())
            .collect(),
    )
}

pub struct InstanceInterface;

impl ResourceType for InstanceInterface {
    fn name(&self) -> &'static str {
        "Microsoft.Compute/virtualMachineScaleSets/virtualMachines/networkInterfaces"
    }

    fn newest_version(&self) -> &'static str {
        VERSION
    }

    fn is_writable(&self) -> bool {
        false
    }

    fn children(&self) -> &'static [&'static str] {
        &[CONFIGURATIONS]
    }

    fn back_references(&self) -> &'static [BackReference] {
        interface::BACK_REFERENCES
    }

    fn holds(&self, _id: &Id, body: &Value) -> Holds {
        let mut holds = Holds::default();
        children(body, CONFIGURATIONS)
            .for_each(|(id, configuration)| addresses::hold(&mut holds, &id, configuration));
        holds
    }
}

pub struct InstancePublicIp;

impl ResourceType for InstancePublicIp {
    fn name(&self) -> &'static str {
        "Microsoft.Compute/virtualMachineScaleSets/virtualMachines/networkInterfaces/ipConfigurations/publicIPAddresses"
    }

    fn newest_version(&self) -> &'static str {
        VERSION
    }

    fn is_writable(&self) -> bool {
        false
    }

    fn back_references(&self) -> &'static [BackReference] {
        public_ip::PublicIp.back_references()
    }

    fn holds(&self, id: &Id, body: &Value) -> Holds {
        let mut holds = Holds::default();
        holds.claim(public_ip::space(), body.prop("ipAddress").text(), id);
        holds
    }
}
