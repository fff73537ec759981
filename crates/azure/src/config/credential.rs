//! How to log in. The first method that is configured wins, in upstream's order.

use std::fmt;
use std::path::PathBuf;

use super::cloud::variable;
use super::table::{Table, segment};
use super::{Env, Result};
use crate::{Kind, Name, ResourceGroup, ResourceId};

const VAULT: Kind = Kind { provider: "Microsoft.KeyVault", collection: "vaults" };

/// The keys that say who logs in, and where.
pub(super) const LOGIN_KEYS: [&str; 17] = [
    "aadClientCertPassword",
    "aadClientCertPath",
    "aadClientId",
    "aadClientSecret",
    "aadFederatedTokenFile",
    "aadMSIDataPlaneIdentityPath",
    "cloud",
    "disableAzureStackCloud",
    "instanceMetadataEndpoint",
    "resourceManagerEndpoint",
    "tenantId",
    "useFederatedWorkloadIdentityExtension",
    "useInstanceMetadata",
    "useManagedIdentityExtension",
    "useWorkloadIdentityExtension",
    "userAgent",
    "userAssignedIdentityID",
];

/// Text that `Debug` hides.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Credential {
    Application(Application),
    Managed {
        identity: ManagedIdentity,
        /// Where the network tenant's token is kept. Set exactly when there is such a tenant.
        network_token: Option<VaultSecret>,
    },
    /// The file in which the managed identity data plane keeps an identity and its certificate.
    DataPlane(PathBuf),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Application {
    pub tenant: Name,
    pub client_id: Name,
    pub proof: Proof,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Proof {
    /// Workload identity.
    TokenFile(PathBuf),
    Secret(Secret),
    Certificate {
        path: PathBuf,
        password: Option<Secret>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ManagedIdentity {
    System,
    ClientId(String),
    ResourceId(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VaultSecret {
    pub vault: ResourceId,
    pub name: Name,
}

/// The credential, and the network tenant if it differs from the cluster's.
pub(super) fn read(file: &Table<'_>, env: Env<'_>) -> Result<(Option<Credential>, Option<Name>)> {
    let overridden = |key, name| -> Result<Option<Name>> {
        let in_file = file.name(key)?;
        let in_env = variable(env, name).map(|text| segment(text.trim()));
        Ok(in_env.transpose().map_err(|cause| file.error(name, cause))?.or(in_file))
    };
    let tenant = overridden("tenantId", "AZURE_TENANT_ID")?;
    let client_id = overridden("aadClientId", "AZURE_CLIENT_ID")?;
    let network_tenant =
        file.name("networkResourceTenantID")?.filter(|other| Some(other) != tenant.as_ref());
    let token_file = token_file(file, env)?;
    let managed = managed_identity(file)?;
    let vault = file.table("auxiliaryTokenProvider")?.map(|t| vault_secret(&t)).transpose()?;
    let secret = file.verbatim("aadClientSecret")?.map(str::to_owned);
    let secret = variable(env, "AZURE_CLIENT_SECRET").or(secret).map(Secret);
    let password = file.verbatim("aadClientCertPassword")?.map(Secret::new);
    let certificate = file.text("aadClientCertPath")?;
    let data_plane = file.text("aadMSIDataPlaneIdentityPath")?;

    let proof = if let Some(path) = token_file {
        Proof::TokenFile(path)
    } else if let Some(identity) = managed {
        let cause = "is required for a managed identity with networkResourceTenantID";
        let network_token = (network_tenant.as_ref())
            .map(|_| vault.flatten().ok_or_else(|| file.missing("auxiliaryTokenProvider", cause)))
            .transpose()?;
        return Ok((Some(Credential::Managed { identity, network_token }), network_tenant));
    } else if let Some(secret) = secret {
        Proof::Secret(secret)
    } else if let Some(path) = certificate {
        Proof::Certificate { path: path.into(), password }
    } else if let Some(path) = data_plane {
        return Ok((Some(Credential::DataPlane(path.into())), network_tenant));
    } else {
        return Ok((None, network_tenant));
    };
    let required = |key, name| file.missing(key, &format!("is required to log in (or set {name})"));
    let application = Application {
        tenant: tenant.ok_or_else(|| required("tenantId", "AZURE_TENANT_ID"))?,
        client_id: client_id.ok_or_else(|| required("aadClientId", "AZURE_CLIENT_ID"))?,
        proof,
    };
    Ok((Some(Credential::Application(application)), network_tenant))
}

fn token_file(file: &Table<'_>, env: Env<'_>) -> Result<Option<PathBuf>> {
    let wanted = file.is_on("useFederatedWorkloadIdentityExtension")?
        | file.is_on("useWorkloadIdentityExtension")?;
    let in_file = file.text("aadFederatedTokenFile")?.filter(|_| wanted).map(str::to_owned);
    match variable(env, "AZURE_FEDERATED_TOKEN_FILE").or(in_file) {
        None if wanted => Err(file.missing(
            "aadFederatedTokenFile",
            "is required for workload identity (or set AZURE_FEDERATED_TOKEN_FILE)",
        )),
        path => Ok(path.map(PathBuf::from)),
    }
}

fn managed_identity(file: &Table<'_>) -> Result<Option<ManagedIdentity>> {
    let identity = match file.text("userAssignedIdentityID")? {
        None => ManagedIdentity::System,
        Some(id) if id.to_ascii_lowercase().contains("/subscriptions/") => {
            ManagedIdentity::ResourceId(id.to_owned())
        }
        Some(id) => ManagedIdentity::ClientId(id.to_owned()),
    };
    Ok(file.is_on("useManagedIdentityExtension")?.then_some(identity))
}

/// `None` for an object with nothing in it, as templates leave behind.
fn vault_secret(table: &Table<'_>) -> Result<Option<VaultSecret>> {
    let keys = ["subscriptionID", "resourceGroup", "vaultName", "secretName"];
    let values = keys.iter().map(|key| table.name(key)).collect::<Result<Vec<_>>>()?;
    table.warn_of_unknown_keys();
    if values.iter().all(Option::is_none) {
        return Ok(None);
    }
    let [subscription, group, vault, name] =
        keys.map(|key| table.name(key)?.ok_or_else(|| table.missing(key, "is required")));
    let group = ResourceGroup { subscription: subscription?, name: group? };
    Ok(Some(VaultSecret { vault: group.resource(VAULT, &vault?), name: name? }))
}
