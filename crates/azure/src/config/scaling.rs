//! The keys and variables of cluster-autoscaler's Azure provider.

use std::time::Duration;

use super::cloud::variable;
use super::document::{Entry, Node, Scalar};
use super::table::Table;
use super::{Env, Result, Secret};
use crate::Name;

#[derive(Clone, Debug, PartialEq)]
pub struct Scaling {
    /// The deployment whose template makes the VMs of agent pools.
    pub deployment: Option<Name>,
    /// Its parameters, as a JSON object. They hold the cluster's keys.
    pub deployment_parameters: Option<Secret>,
    pub deployments_kept: usize,
    /// How long a list of scale sets, or of agent pools' VMs, is used.
    pub group_period: Duration,
    pub instance_period: Duration,
    /// The most that is taken off `instance_period` at random.
    pub instance_jitter: Duration,
    pub spot_period: Duration,
    pub force_delete: bool,
    pub report_extension_failures: bool,
    pub report_stopped_failures: bool,
    pub predict_labels: bool,
}

/// Switches for choices that Lazuli does not need.
const WITHOUT_EFFECT: [&str; 4] =
    ["enableVmssFlex", "enableVMSSEtag", "enableDynamicInstanceList", "strictCacheUpdates"];

impl Scaling {
    pub(super) fn read(file: &Table<'_>) -> Result<Self> {
        for key in WITHOUT_EFFECT {
            file.flag(key)?;
        }
        if file.is_on("enableVMsAgentPool")? {
            file.warn("enableVMsAgentPool", "pools of the AKS API are not supported; ignored");
        }
        let period = |key, older_key, default| -> Result<Duration> {
            let (value, older) = (file.seconds(key)?, file.seconds(older_key)?);
            Ok(older.or(value).unwrap_or(Duration::from_secs(default)))
        };
        let group_period = period("vmssCacheTTLInSeconds", "vmssCacheTTL", 60)?;
        Ok(Self {
            deployment: file.name("deployment")?,
            deployment_parameters: file
                .object("deploymentParameters")?
                .map(|parameters| Secret::new(parameters.to_string())),
            deployments_kept: file.count("maxDeploymentsCount")?.map_or(10, |n| n as usize),
            group_period,
            instance_period: period(
                "vmssVirtualMachinesCacheTTLInSeconds",
                "vmssVmsCacheTTL",
                300,
            )?,
            instance_jitter: file.seconds("vmssVmsCacheJitter")?.unwrap_or_default(),
            spot_period: file.seconds("getVmssSizeRefreshPeriod")?.unwrap_or(group_period),
            force_delete: file.is_on("enableForceDelete")?,
            report_extension_failures: file.is_on("enableDetailedCSEMessage")?,
            report_stopped_failures: file.is_on("enableFastDeleteOnFailedProvisioning")?,
            predict_labels: file.flag("enableLabelPredictionsOnTemplate")?.unwrap_or(true),
        })
    }
}

/// Variables that hold text, and the keys that they replace.
const TEXTS: &[(&str, &str)] = &[
    ("ARM_CLOUD", "cloud"),
    ("LOCATION", "location"),
    ("ARM_RESOURCE_GROUP", "resourceGroup"),
    ("ARM_SUBSCRIPTION_ID", "subscriptionId"),
    ("ARM_TENANT_ID", "tenantId"),
    ("ARM_CLIENT_ID", "aadClientId"),
    ("ARM_CLIENT_SECRET", "aadClientSecret"),
    ("ARM_CLIENT_CERT_PATH", "aadClientCertPath"),
    ("ARM_CLIENT_CERT_PASSWORD", "aadClientCertPassword"),
    ("ARM_USER_ASSIGNED_IDENTITY_ID", "userAssignedIdentityID"),
    ("ARM_VM_TYPE", "vmType"),
    ("ARM_DEPLOYMENT", "deployment"),
];

/// The same for numbers and switches. Of two variables for one key, the later wins.
const VALUES: &[(&str, &str)] = &[
    ("ARM_USE_MANAGED_IDENTITY_EXTENSION", "useManagedIdentityExtension"),
    ("ARM_USE_FEDERATED_WORKLOAD_IDENTITY_EXTENSION", "useFederatedWorkloadIdentityExtension"),
    ("ARM_USE_WORKLOAD_IDENTITY_EXTENSION", "useFederatedWorkloadIdentityExtension"),
    ("AZURE_MAX_DEPLOYMENT_COUNT", "maxDeploymentsCount"),
    ("AZURE_VMSS_CACHE_TTL_IN_SECONDS", "vmssCacheTTL"),
    ("AZURE_VMSS_CACHE_TTL", "vmssCacheTTL"),
    ("AZURE_VMSS_VMS_CACHE_TTL_IN_SECONDS", "vmssVmsCacheTTL"),
    ("AZURE_VMSS_VMS_CACHE_TTL", "vmssVmsCacheTTL"),
    ("AZURE_VMSS_VMS_CACHE_JITTER", "vmssVmsCacheJitter"),
    ("AZURE_GET_VMSS_SIZE_REFRESH_PERIOD", "getVmssSizeRefreshPeriod"),
    ("AZURE_ENABLE_FORCE_DELETE", "enableForceDelete"),
    ("AZURE_ENABLE_DETAILED_CSE_MESSAGE", "enableDetailedCSEMessage"),
    ("AZURE_ENABLE_FAST_DELETE_ON_FAILED_PROVISIONING", "enableFastDeleteOnFailedProvisioning"),
    ("AZURE_ENABLE_LABEL_PREDICTIONS_ON_TEMPLATE", "enableLabelPredictionsOnTemplate"),
    ("AZURE_ENABLE_VMS_AGENT_POOLS", "enableVMsAgentPool"),
    ("ENABLE_BACKOFF", "cloudProviderBackoff"),
    ("BACKOFF_RETRIES", "cloudProviderBackoffRetries"),
    ("BACKOFF_EXPONENT", "cloudProviderBackoffExponent"),
    ("BACKOFF_DURATION", "cloudProviderBackoffDuration"),
    ("BACKOFF_JITTER", "cloudProviderBackoffJitter"),
    ("CLOUD_PROVIDER_RATE_LIMIT", "cloudProviderRateLimit"),
    ("RATE_LIMIT_READ_QPS", "cloudProviderRateLimitQPS"),
    ("RATE_LIMIT_READ_BUCKETS", "cloudProviderRateLimitBucket"),
    ("RATE_LIMIT_WRITE_QPS", "cloudProviderRateLimitQPSWrite"),
    ("RATE_LIMIT_WRITE_BUCKETS", "cloudProviderRateLimitBucketWrite"),
];

/// Puts each variable that is set in the place of its key.
pub(super) fn overlay(entries: &mut Vec<Entry>, env: Env<'_>) {
    for (variables, quoted) in [(TEXTS, true), (VALUES, false)] {
        for (name, key) in variables {
            let Some(text) = variable(env, name).filter(|text| !text.trim().is_empty()) else {
                continue;
            };
            entries.retain(|entry| !entry.key.text.eq_ignore_ascii_case(key));
            entries.push(Entry {
                key: Scalar { text: (*key).to_owned(), quoted: true },
                value: Node::Scalar(Scalar { text: text.trim().to_owned(), quoted }),
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::Config;
    use crate::config::VmType;

    #[test]
    fn the_autoscalers_keys_are_known_and_its_parameters_stay_secret() {
        let parameters =
            json!({"key": {"value": "hunter2"}, "n": {"value": 3}, "t": {"value": "3"}});
        let file = json!({
            "subscriptionId": "s", "resourceGroup": "rg", "location": "eastus",
            "deployment": "first", "deploymentParameters": parameters, "maxDeploymentsCount": 0,
            "vmssCacheTTL": 7, "enableVMSSEtag": true, "strictCacheUpdates": true,
            "enableVmssFlex": true, "useWorkloadIdentityExtension": false,
        });
        let parsed = Config::parse(file.to_string().as_bytes(), &|_| None).unwrap();
        assert_eq!(parsed.warnings, [""; 0]);
        assert!(!format!("{parsed:?}").contains("hunter2"));
        let scaling = parsed.config.scaling;
        let kept: Value =
            serde_json::from_str(scaling.deployment_parameters.unwrap().expose()).unwrap();
        assert_eq!(kept, parameters);
        assert_eq!((scaling.deployments_kept, scaling.spot_period.as_secs()), (10, 7));
    }

    #[test]
    fn variables_override_the_file_and_can_stand_in_for_it() {
        let env = |name: &str| {
            let value = match name {
                "ARM_SUBSCRIPTION_ID" => "007",
                "ARM_RESOURCE_GROUP" => "other",
                "ARM_VM_TYPE" => "standard",
                "AZURE_VMSS_CACHE_TTL" => "5",
                "ARM_DEPLOYMENT" => " ",
                _ => return None,
            };
            Some(value.to_owned())
        };
        let file = b"resourceGroup: rg\ndeployment: first\nvmssCacheTTLInSeconds: 90";
        let config = Config::parse_for_autoscaler(Some(file), &env).unwrap().config;
        assert_eq!((config.group.name.as_str(), config.vm_type), ("other", VmType::Standard));
        assert_eq!(config.scaling.group_period.as_secs(), 5);
        assert_eq!(config.scaling.deployment, Some("first".into()));
        let alone = Config::parse_for_autoscaler(None, &env).unwrap().config;
        assert_eq!(alone.group.subscription, "007");
    }
}
