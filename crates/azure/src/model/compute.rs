use serde::Deserialize;
use serde_json::{Value, json};

use super::{Child, InterfaceProperties, Link, List, Rest, Tags};
use crate::{Name, ResourceId};

/// A Compute resource: only the fields in use, since a PUT merges.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Compute<P: Default> {
    pub id: ResourceId,
    pub name: Name,
    pub etag: Option<String>,
    #[serde(rename = "extendedLocation")]
    pub extended_location: Option<Value>,
    pub location: String,
    pub zones: List<String>,
    pub sku: Option<super::Sku>,
    pub tags: Option<Tags>,
    pub properties: P,
}

/// The properties of a Compute resource that Lazuli changes in part.
pub trait Writable: Default {
    fn hardware_profile(&self) -> Option<&Value>;
}

impl<P: Writable> Compute<P> {
    /// The body of a PUT that changes only these properties.
    ///
    /// Compute merges a PUT, but Resource Manager and Azure Policy first judge the body as if it
    /// were the whole resource. It therefore repeats the place, the size and the tags as they were
    /// read. Without the tags, a policy that adds one would also erase the others.
    pub fn partial_put(&self, changes: impl IntoIterator<Item = (&'static str, Value)>) -> Value {
        let mut properties: Rest =
            changes.into_iter().map(|(name, it)| (name.into(), it)).collect();
        let hardware = self.properties.hardware_profile().cloned();
        properties.extend(hardware.map(|it| ("hardwareProfile".into(), it)));
        // An instance has the tags of its scale set, and takes none of its own.
        let tags = self.tags.as_ref().filter(|_| self.id.parent().is_none());
        let fields = [
            ("location", (!self.location.is_empty()).then(|| json!(self.location))),
            ("extendedLocation", self.extended_location.clone()),
            ("tags", tags.map(|tags| json!(tags))),
            ("properties", (!properties.is_empty()).then(|| properties.into())),
        ];
        fields.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }
}

impl Writable for VmProperties {
    fn hardware_profile(&self) -> Option<&Value> {
        self.hardware_profile.as_ref()
    }
}

impl Writable for ScaleSetProperties {
    fn hardware_profile(&self) -> Option<&Value> {
        None
    }
}

/// A plain VM, a member of a flexible scale set, or an instance of a uniform one.
pub type Vm = Compute<VmProperties>;
pub type ScaleSet = Compute<ScaleSetProperties>;
pub type AvailabilitySet = Compute<AvailabilitySetProperties>;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct AvailabilitySetProperties {
    #[serde(rename = "provisioningState")]
    pub state: Option<Name>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VmProperties {
    #[serde(rename = "provisioningState")]
    pub state: Option<Name>,
    pub vm_id: Option<String>,
    pub hardware_profile: Option<Value>,
    pub os_profile: Option<OsProfile>,
    pub storage_profile: Option<StorageProfile>,
    pub network_profile: Option<AttachedInterfaces>,
    /// Instances of a uniform scale set only.
    pub network_profile_configuration: Option<NetworkTemplate>,
    pub availability_set: Option<Link>,
    pub virtual_machine_scale_set: Option<Link>,
    pub instance_view: Option<InstanceView>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct OsProfile {
    pub computer_name: Option<Name>,
    pub computer_name_prefix: Option<Name>,
    pub windows_configuration: Option<Present>,
}

/// An object of which only the presence matters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub struct Present {}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StorageProfile {
    pub os_disk: Option<OsDisk>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct OsDisk {
    pub os_type: Option<Name>,
    #[serde(rename = "diskSizeGB")]
    pub size_gib: Option<u32>,
    pub managed_disk: Option<ManagedOsDisk>,
    pub vhd: Option<OsBlob>,
    /// It is ephemeral.
    pub diff_disk_settings: Option<Present>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ManagedOsDisk {
    pub id: Option<ResourceId>,
    pub storage_account_type: Option<Name>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct OsBlob {
    pub uri: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AttachedInterfaces {
    pub network_interfaces: List<AttachedInterface>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct AttachedInterface {
    pub id: ResourceId,
    pub properties: Option<Primary>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Primary {
    pub primary: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct InstanceView {
    pub platform_fault_domain: Option<u32>,
    pub statuses: List<Status>,
    pub extensions: List<ExtensionView>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ExtensionView {
    pub name: Name,
    pub statuses: List<Status>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Status {
    pub code: Name,
    pub level: Option<Name>,
    pub message: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ScaleSetProperties {
    #[serde(rename = "provisioningState")]
    pub state: Option<Name>,
    pub orchestration_mode: Option<Name>,
    pub host_group: Option<Present>,
    pub virtual_machine_profile: Option<VmTemplate>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VmTemplate {
    pub priority: Option<Name>,
    pub os_profile: Option<OsProfile>,
    pub storage_profile: Option<StorageTemplate>,
    pub network_profile: Option<NetworkTemplate>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StorageTemplate {
    pub image_reference: Option<Link>,
    pub os_disk: Option<OsDisk>,
}

model! {
    /// The NICs of a scale set's model or of one instance. It is sent back whole.
    NetworkTemplate {
        interfaces: List<Child<InterfaceProperties>> = "networkInterfaceConfigurations",
    }
}

/// The position of the primary element. A lone one counts without being marked.
pub fn primary_position<T>(items: &[T], is_marked: impl Fn(&T) -> Option<bool>) -> Option<usize> {
    if items.len() == 1 {
        Some(0)
    } else {
        items.iter().position(|item| is_marked(item) == Some(true))
    }
}

impl VmProperties {
    /// The list that shows a flexible scale set's instance views may show nothing else, so the
    /// view's status `ProvisioningState/STATE[/CODE]` stands in for the property.
    pub fn provisioning_state(&self) -> Option<Name> {
        let mut statuses = self.instance_view.iter().flat_map(|view| view.statuses.iter());
        self.state.clone().or_else(|| {
            let status = statuses.find(|it| it.code.has_prefix("ProvisioningState/"))?;
            status.code.split('/').nth(1).map(Name::from)
        })
    }

    pub fn primary_interface(&self) -> Option<&ResourceId> {
        let attached = &self.network_profile.as_ref()?.network_interfaces;
        let position = primary_position(attached, |nic| nic.properties.as_ref()?.primary)?;
        attached.get(position).map(|nic| &nic.id)
    }

    pub fn computer_name(&self) -> Option<&Name> {
        self.os_profile.as_ref()?.computer_name.as_ref()
    }

    /// Whether the instance view shows the machine stopped or on its way there.
    pub fn is_off(&self) -> bool {
        const OFF: [&str; 4] = [
            "PowerState/stopped",
            "PowerState/stopping",
            "PowerState/deallocated",
            "PowerState/deallocating",
        ];
        let mut statuses = self.instance_view.iter().flat_map(|view| view.statuses.iter());
        statuses.any(|status| OFF.iter().any(|code| status.code == *code))
    }
}

impl ScaleSetProperties {
    pub fn network(&self) -> Option<&NetworkTemplate> {
        self.virtual_machine_profile.as_ref()?.network_profile.as_ref()
    }

    pub fn is_flexible(&self) -> bool {
        self.orchestration_mode.as_ref().is_some_and(|mode| mode == "Flexible")
    }

    pub fn computer_name_prefix(&self) -> Option<&Name> {
        self.virtual_machine_profile.as_ref()?.os_profile.as_ref()?.computer_name_prefix.as_ref()
    }

    pub fn image(&self) -> Option<&ResourceId> {
        let storage = self.virtual_machine_profile.as_ref()?.storage_profile.as_ref()?;
        storage.image_reference.as_ref().map(|image| &image.id)
    }
}
