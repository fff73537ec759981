//! Finding `azure.json`: in a Secret, else in `$AZURE_CREDENTIAL_FILE`, else at its usual path.

use std::path::PathBuf;

use anyhow::{Context, Result};
use azure::Config;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use runtime::process::{Source, read_file};
use tracing::{info, warn};

use super::flags::Cloud;
use super::tolerate;

const USUAL_PATH: &str = "/etc/kubernetes/azure.json";
const KEY: &str = "cloud-config";

/// `None` if there is none, and the flags allow that. A node goes on to the file if the Secret fails it.
pub async fn load(
    flags: &Cloud,
    kube: Option<&kube::Client>,
    is_node: bool,
) -> Result<Option<(Config, Source)>> {
    let (namespace, name) = (&flags.cloud_config_secret_namespace, &flags.cloud_config_secret_name);
    let in_secret = match kube.filter(|_| !namespace.is_empty() && !name.is_empty()) {
        Some(kube) => {
            let read = read_secret(Api::namespaced(kube.clone(), namespace), name);
            let read = async {
                read.await.with_context(|| format!("cannot read the Secret {namespace}/{name}"))
            };
            tolerate(is_node, read).await?
        }
        None => None,
    };
    let named = std::env::var_os("AZURE_CREDENTIAL_FILE").filter(|path| !path.is_empty());
    let path = named.map_or(USUAL_PATH.into(), PathBuf::from);
    let (text, source) = match in_secret {
        Some(text) => (
            Ok(text),
            Source::Secret { namespace: namespace.clone(), name: name.clone(), key: KEY.into() },
        ),
        None if flags.allow_empty_cloud_config && !path.exists() => {
            warn!("{} does not exist: the Controller service is off", path.display());
            return Ok(None);
        }
        None => (read_file(&path), Source::File(path)),
    };
    let mut config = source.load(text)?;
    info!("loaded {source}");
    config.vm_type = flags.vm_type.unwrap_or(config.vm_type);
    config.user_agent = user_agent(flags, config.user_agent.take());
    Ok(Some((config, source)))
}

/// A failed read is an error, since the Secret may exist and differ from the file.
async fn read_secret(secrets: Api<Secret>, name: &str) -> Result<Option<Vec<u8>>> {
    let secret = match secrets.get_opt(name).await {
        // A driver that is meant to use the file need not have the right to read Secrets.
        Err(kube::Error::Api(status)) if status.is_forbidden() => {
            warn!("cannot read the Secret {name}: {}", status.message);
            None
        }
        secret => secret?,
    };
    Ok(secret.and_then(|secret| secret.data?.remove(KEY)).map(|value| value.0))
}

fn user_agent(flags: &Cloud, configured: Option<String>) -> Option<String> {
    let custom = Some(flags.custom_user_agent.trim()).filter(|text| !text.is_empty());
    let base = custom.map(str::to_owned).or(configured);
    match flags.user_agent_suffix.trim() {
        "" => base,
        suffix => Some(format!(
            "{} {suffix}",
            base.as_deref().unwrap_or(concat!("lazuli/", env!("CARGO_PKG_VERSION")))
        )),
    }
}
