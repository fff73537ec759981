//! Keys that real files hold and that mean nothing here.

use super::Result;
use super::table::Table;

/// Lazuli keeps no timed caches and has no fixed batching delay.
const SECONDS: &[&str] = &[
    "availabilitySetsCacheTTLInSeconds",
    "loadBalancerBackendPoolUpdateIntervalInSeconds",
    "loadBalancerCacheTTLInSeconds",
    "nonVmssUniformNodesCacheTTLInSeconds",
    "nsgCacheTTLInSeconds",
    "plsCacheTTLInSeconds",
    "publicIPCacheTTLInSeconds",
    "routeTableCacheTTLInSeconds",
    "routeUpdateIntervalInSeconds",
    "routeUpdateWaitingInSeconds",
    "vmCacheTTLInSeconds",
    "vmssFlexCacheTTLInSeconds",
    "vmssFlexVMCacheTTLInSeconds",
];

/// Keys of older upstream releases, and keys that installers write for other programs.
const UNREAD: &[&str] = &[
    "attachDetachDiskRateLimit",
    "availabilitySetNodesCacheTTLInSeconds",
    "availabilitySetRateLimit",
    "cloudProviderBackoffMode",
    "containerServiceRateLimit",
    "deploymentRateLimit",
    "diskRateLimit",
    "enableMultipleStandardLoadBalancers",
    "interfaceRateLimit",
    "loadBalancerRateLimit",
    "nodePoolsWithoutDedicatedSLB",
    "privateDNSRateLimit",
    "privateDNSZoneGroupRateLimit",
    "privateEndpointRateLimit",
    "privateLinkServiceRateLimit",
    "providerKeyName",
    "providerKeyVersion",
    "providerVaultName",
    "publicIPAddressRateLimit",
    "routeRateLimit",
    "routeTableRateLimit",
    "securityGroupRateLimit",
    "snapshotRateLimit",
    "storageAccountRateLimit",
    "subnetsRateLimit",
    "virtualMachineRateLimit",
    "virtualMachineScaleSetRateLimit",
    "virtualMachineSizesRateLimit",
    "virtualNetworkRateLimit",
];

pub(super) fn accept(file: &Table<'_>) -> Result<()> {
    UNREAD.iter().for_each(|key| file.accept(key));
    for key in SECONDS {
        file.seconds(key)?;
    }
    file.flag("disableAPICallCache")?;
    file.text("identitySystem")?;
    file.choice("cloudConfigType", &[("file", ()), ("secret", ()), ("merge", ())])?;
    Ok(())
}
