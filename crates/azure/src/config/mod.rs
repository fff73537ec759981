//! `azure.json`, parsed once into values with their defaults resolved.

mod balancer;
mod cloud;
mod credential;
mod document;
mod ignored;
mod pacing;
mod scaling;
mod selector;
mod table;
mod tags;
#[cfg(test)]
mod tests;
mod yaml;

use std::collections::BTreeSet;
use std::time::Duration;

pub use balancer::{
    BalancerConfig, KUBE_PROXY_HEALTH_PORT, PoolType, PreConfigured, ProbeMode, Sku,
};
pub use cloud::{Cloud, instance_metadata_endpoint};
pub use credential::{Application, Credential, ManagedIdentity, Proof, Secret, VaultSecret};
pub use pacing::{Backoff, Pacing, RateLimit};
pub use scaling::Scaling;
pub use selector::{LabelSelector, Operator, Requirement};

use self::credential::LOGIN_KEYS;
use self::table::{Notes, Table};
use crate::{Kind, Name, ResourceGroup, ResourceId};

/// The largest file accepted, which is also the most that a Kubernetes Secret can hold.
pub const MAX_BYTES: usize = 1024 * 1024;

/// Looks up an environment variable.
pub type Env<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// `disableCloudProvider`: nothing should run, and the required keys may be empty.
    pub disabled: bool,

    pub cloud: Cloud,
    pub resource_manager_endpoint: Option<String>,
    pub instance_metadata_endpoint: String,
    /// Azure Stack Hub's old API versions apply.
    pub azure_stack: bool,
    pub user_agent: Option<String>,
    pub credential: Option<Credential>,
    /// The tenant of the network subscription, if it is not the cluster's.
    pub network_tenant: Option<Name>,
    pub pacing: Pacing,

    /// In lower case and without spaces: `eastus`.
    pub location: Name,
    pub edge_zone: Option<EdgeZone>,
    /// Where the machines live.
    pub group: ResourceGroup,
    pub load_balancer_group: ResourceGroup,
    pub public_ip_group: ResourceGroup,
    pub private_link_group: ResourceGroup,
    pub vnet: Option<ResourceId>,
    pub subnet_name: Option<Name>,
    pub security_group: Option<ResourceId>,
    pub route_table: Option<ResourceId>,
    /// `tags` and `tagsMap`, merged.
    pub tags: crate::model::Tags,
    /// Prefixes of the tag keys to keep. With none, no tag is ever removed.
    pub system_tags: Vec<Name>,

    pub vm_type: VmType,
    pub primary_availability_set: Option<Name>,
    pub primary_scale_set: Option<Name>,
    pub disable_availability_set_nodes: bool,
    pub enable_vmss_flex_nodes: bool,
    pub use_instance_metadata: bool,
    pub list_instances_without_view: bool,
    /// A Node younger than this is not deleted when its machine is missing.
    pub missing_instance_grace: Duration,

    pub sku: Sku,
    /// Without one, the load balancer is named after the cluster.
    pub load_balancer_name: Option<Name>,
    pub pool_type: PoolType,
    pub pre_configured: PreConfigured,
    pub probe_mode: ProbeMode,
    /// Only ever set with the Standard SKU.
    pub exclude_control_plane: bool,
    pub disable_outbound_snat: bool,
    pub max_rules: usize,
    pub migrate_to_ip_pools: bool,
    pub mutate_ip_tags: bool,
    /// `multipleStandardLoadBalancerConfigurations`; empty with the Basic SKU.
    pub balancers: Vec<BalancerConfig>,

    pub scaling: Scaling,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EdgeZone {
    pub name: Name,
    pub kind: Name,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VmType {
    /// Plain VMs and availability sets.
    Standard,
    Vmss,
    VmssFlex,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Parsed {
    pub config: Config,
    pub warnings: Vec<String>,
}

/// Why a file was refused. It never holds a secret or a line of the file.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConfigError {
    #[error("{0}")]
    File(String),
    #[error("line {line}, column {column}{}: {cause}", near(.last_key))]
    Syntax { line: usize, column: usize, last_key: Option<&'static str>, cause: String },
    #[error("{key}: {cause}")]
    Key { key: String, cause: String },
}

fn near(key: &Option<&str>) -> String {
    key.map(|key| format!(", after the key {key}")).unwrap_or_default()
}

/// The keys that a program cannot do without.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Required {
    Nothing,
    /// The autoscaler creates nothing that does not say itself where it is.
    Group,
    GroupAndLocation,
}

type Result<T, E = ConfigError> = std::result::Result<T, E>;

impl Config {
    /// Reads JSON or YAML. `env` supplies the variables that override keys.
    pub fn parse(bytes: &[u8], env: Env<'_>) -> Result<Parsed> {
        let notes = Notes::default();
        let entries = document::parse(bytes, &Self::keys()?)?;
        let config = Self::from_entries(&entries, env, &notes, Required::GroupAndLocation)?;
        Ok(Parsed { config, warnings: notes.warnings.take() })
    }

    /// As cluster-autoscaler reads it: many more variables override keys, and they may replace the file.
    pub fn parse_for_autoscaler(bytes: Option<&[u8]>, env: Env<'_>) -> Result<Parsed> {
        let (notes, keys) = (Notes::default(), Self::keys()?);
        let mut entries = bytes.map_or(Ok(Vec::new()), |bytes| document::parse(bytes, &keys))?;
        scaling::overlay(&mut entries, env);
        let config = Self::from_entries(&entries, env, &notes, Required::Group)?;
        Ok(Parsed { config, warnings: notes.warnings.take() })
    }

    /// Reads only who logs in, and where. No other key can stop a program that needs no other.
    pub fn parse_login(bytes: &[u8], env: Env<'_>) -> Result<Parsed> {
        Self::parse_login_without(&[], bytes, env)
    }

    /// The login of a program that runs outside any pod, and so has no workload identity.
    pub fn parse_host_login(bytes: &[u8], env: Env<'_>) -> Result<Parsed> {
        let keys = ["useFederatedWorkloadIdentityExtension", "useWorkloadIdentityExtension"];
        Self::parse_login_without(&keys, bytes, env)
    }

    fn parse_login_without(left_out: &[&str], bytes: &[u8], env: Env<'_>) -> Result<Parsed> {
        let (notes, mut entries) = (Notes::default(), document::parse(bytes, &Self::keys()?)?);
        let keys = LOGIN_KEYS.iter().filter(|it| !left_out.contains(it));
        let is_for_login = |key: &str| keys.clone().any(|it| it.eq_ignore_ascii_case(key));
        entries.retain(|entry| is_for_login(&entry.key.text));
        let config = Self::from_entries(&entries, env, &notes, Required::Nothing)?;
        Ok(Parsed { config, warnings: notes.warnings.take() })
    }

    /// The subscription of load balancers, public IPs, security groups, subnets and route tables.
    pub fn network_subscription(&self) -> &Name {
        &self.public_ip_group.subscription
    }

    /// The subnet of the nodes, if both of its keys are set.
    pub fn subnet(&self) -> Option<ResourceId> {
        Some(self.vnet.as_ref()?.child("subnets", self.subnet_name.as_ref()?))
    }

    /// The machine set behind the default Basic load balancer.
    pub fn primary_vm_set(&self) -> Option<&Name> {
        match self.vm_type {
            VmType::Standard => self.primary_availability_set.as_ref(),
            VmType::Vmss | VmType::VmssFlex => self.primary_scale_set.as_ref(),
        }
    }

    /// Whether new addresses may be spread over availability zones.
    pub fn has_zones(&self) -> bool {
        !self.azure_stack && self.edge_zone.is_none()
    }

    /// The top-level keys, which are those that reading the smallest valid file asks for.
    fn keys() -> Result<BTreeSet<&'static str>> {
        let notes = Notes::default();
        let smallest = document::parse(b"disableCloudProvider: true", &BTreeSet::new())?;
        Self::from_entries(&smallest, &|_| None, &notes, Required::GroupAndLocation)?;
        Ok(notes.known.take().into_values().flatten().collect())
    }

    fn from_entries(
        entries: &[document::Entry],
        env: Env<'_>,
        notes: &Notes,
        required: Required,
    ) -> Result<Self> {
        let file = Table::root(entries, notes);
        let config = Self::read(&file, env, required)?;
        ignored::accept(&file)?;
        file.warn_of_unknown_keys();
        Ok(config)
    }

    fn read(file: &Table<'_>, env: Env<'_>, required: Required) -> Result<Self> {
        let disabled = file.is_on("disableCloudProvider")?;
        let name = |key, from| match file.name(key)? {
            None if !disabled && required >= from => Err(file.missing(key, "is required")),
            name => Ok(name.unwrap_or_default()),
        };
        let subscription = name("subscriptionId", Required::Group)?;
        let group = ResourceGroup {
            subscription: subscription.clone(),
            name: name("resourceGroup", Required::Group)?.to_lowercase().into(),
        };
        let location = name("location", Required::GroupAndLocation)?;
        let location = location.to_lowercase().replace(char::is_whitespace, "");
        let network = file.name("networkResourceSubscriptionID")?.unwrap_or(subscription);
        let group_at = |subscription: &Name, key| -> Result<ResourceGroup> {
            let name = file.name(key)?.unwrap_or_else(|| group.name.clone());
            Ok(ResourceGroup { subscription: subscription.clone(), name })
        };
        let network_resource = |kind, name_key, group_key| -> Result<Option<ResourceId>> {
            let group = group_at(&network, group_key)?;
            Ok(file.name(name_key)?.map(|name| group.resource(kind, &name)))
        };

        let resource_manager_endpoint = cloud::endpoint(file, "resourceManagerEndpoint")?;
        let cloud = Cloud::read(file, env, resource_manager_endpoint.is_some())?;
        let (credential, network_tenant) = credential::read(file, env)?;
        let vm_type = vm_type(file)?;
        let sku = Sku::read(file)?;
        let pool_type = PoolType::read(file)?;
        Ok(Self {
            disabled,
            azure_stack: !file.is_on("disableAzureStackCloud")?
                && matches!(cloud, Cloud::Stack { .. }),
            cloud,
            resource_manager_endpoint,
            instance_metadata_endpoint: cloud::metadata_endpoint(file, env)?,
            user_agent: cloud::user_agent(file)?,
            credential,
            network_tenant,
            pacing: Pacing::read(file)?,

            location: location.into(),
            edge_zone: edge_zone(file)?,
            load_balancer_group: group_at(&network, "loadBalancerResourceGroup")?,
            public_ip_group: ResourceGroup { subscription: network.clone(), ..group.clone() },
            private_link_group: group_at(&group.subscription, "privateLinkServiceResourceGroup")?,
            vnet: network_resource(Kind::VIRTUAL_NETWORK, "vnetName", "vnetResourceGroup")?,
            subnet_name: file.name("subnetName")?,
            security_group: network_resource(
                Kind::SECURITY_GROUP,
                "securityGroupName",
                "securityGroupResourceGroup",
            )?,
            route_table: network_resource(
                Kind::ROUTE_TABLE,
                "routeTableName",
                "routeTableResourceGroup",
            )?,
            group,
            tags: tags::merged(file)?.into(),
            system_tags: tags::system(file)?,

            vm_type,
            primary_availability_set: file.name("primaryAvailabilitySetName")?,
            primary_scale_set: file.name("primaryScaleSetName")?,
            disable_availability_set_nodes: file.is_on_given(
                "disableAvailabilitySetNodes",
                vm_type == VmType::Vmss,
                "needs vmType vmss",
            )?,
            enable_vmss_flex_nodes: file.is_on("enableVmssFlexNodes")?,
            use_instance_metadata: file.is_on("useInstanceMetadata")?,
            list_instances_without_view: file
                .is_on("listVmssVirtualMachinesWithoutInstanceView")?,
            missing_instance_grace: file
                .seconds("nodeInstanceNotFoundGracePeriodInSeconds")?
                .unwrap_or_default(),

            sku,
            load_balancer_name: file.name("loadBalancerName")?,
            pool_type,
            pre_configured: PreConfigured::read(file)?,
            probe_mode: ProbeMode::read(file)?,
            exclude_control_plane: file.flag("excludeMasterFromStandardLB")?.unwrap_or(true)
                && sku == Sku::Standard,
            disable_outbound_snat: file.is_on_given(
                "disableOutboundSNAT",
                sku == Sku::Standard,
                "needs loadBalancerSku standard",
            )?,
            max_rules: file.count("maximumLoadBalancerRuleCount")?.map_or(250, |n| n as usize),
            migrate_to_ip_pools: file.is_on("enableMigrateToIPBasedBackendPoolAPI")?,
            mutate_ip_tags: file.is_on("enableIPTagMutationForExistingPublicIP")?,
            balancers: BalancerConfig::read_all(file, sku, pool_type)?,

            scaling: Scaling::read(file)?,
        })
    }
}

fn vm_type(file: &Table<'_>) -> Result<VmType> {
    let choices =
        [("vmss", VmType::Vmss), ("vmssflex", VmType::VmssFlex), ("standard", VmType::Standard)];
    Ok(file.choice("vmType", &choices)?.unwrap_or(VmType::Vmss))
}

fn edge_zone(file: &Table<'_>) -> Result<Option<EdgeZone>> {
    match (file.name("extendedLocationName")?, file.name("extendedLocationType")?) {
        (Some(name), Some(kind)) => return Ok(Some(EdgeZone { name, kind })),
        (Some(_), None) => file.warn("extendedLocationName", "needs extendedLocationType; ignored"),
        (None, Some(_)) => file.warn("extendedLocationType", "needs extendedLocationName; ignored"),
        (None, None) => {}
    }
    Ok(None)
}
