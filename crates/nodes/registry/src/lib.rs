//! The kubelet's credential provider for Azure Container Registry.
//!
//! A credential is only ever made for a [`arm::registry::Registry`] of the configured cloud, and is listed under that one host.

mod mirror;
mod protocol;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use arm::HttpTransport;
use arm::registry::{Puller, Registries, TOKEN_USER, Workload};
use azure::Config;
use azure::config::{Application, Credential, Proof, Secret};

pub use self::mirror::Mirror;
pub use self::protocol::{Request, Response};

const CLIENT_ID: &str = "kubernetes.azure.com/acr-client-id";
const TENANT_ID: &str = "kubernetes.azure.com/acr-tenant-id";

pub struct Provider {
    pub config: Config,
    pub mirrors: Vec<Mirror>,
    pub bindings: Option<Bindings>,
}

/// Identity bindings: the API server takes a pod's token, under a server name of its own.
pub struct Bindings {
    pub server_name: String,
    /// The API server's address or name.
    pub server: String,
    pub authority: PathBuf,
    pub default_client_id: Option<String>,
}

impl Provider {
    pub async fn answer(&self, request: &Request) -> Result<Response> {
        let mirror = self.mirrors.iter().find(|it| it.serves(&request.image));
        let host = mirror::host_of(mirror.map_or(&request.image, |it| &it.target));
        let registries = Registries::connect(&self.config, Arc::new(HttpTransport::new()?)).await?;
        let Some(registry) = registries.at(host) else { return Ok(Response::empty()) };
        // A mirror holds the cluster's own images, whichever pod asks.
        let puller = if mirror.is_some() { Puller::Node } else { self.puller(request).await? };
        let (user, password) = match (&puller, &self.config.credential) {
            (Puller::Node, None) => return Ok(Response::empty()),
            // A registry takes the secret itself, and so serves an application of another tenant too.
            (
                Puller::Node,
                Some(Credential::Application(Application {
                    client_id,
                    proof: Proof::Secret(secret),
                    ..
                })),
            ) if mirror.is_none() => (client_id.as_str(), secret.clone()),
            _ => (TOKEN_USER, registries.password(&registry, puller).await?),
        };
        let mut response = Response::granting(&registry, mirror, user, &password);
        if self.mirrors.iter().any(|it| it.divides(mirror::host_of(&request.image))) {
            response.keep_for_this_image_only();
        }
        Ok(response)
    }

    /// A pod that brings a token never gets the Node's identity in its place.
    async fn puller(&self, request: &Request) -> Result<Puller> {
        let annotation =
            |key| request.service_account_annotations.get(key).filter(|it| !it.is_empty());
        let lacks = |key| format!("the pod's ServiceAccount has no annotation {key}");
        let token = match (request.service_account_token.as_str(), &self.bindings) {
            ("", None) => return Ok(Puller::Node),
            ("", Some(_)) => bail!("identity bindings need the pod's ServiceAccount token"),
            (token, _) => Secret::new(token),
        };
        let default = self.bindings.as_ref().and_then(|it| it.default_client_id.as_ref());
        let client_id = annotation(CLIENT_ID).or(default).with_context(|| lacks(CLIENT_ID))?;
        let workload = |tenant: &str| Workload {
            tenant: tenant.into(),
            client_id: client_id.as_str().into(),
            token,
        };
        let Some(Bindings { server_name, server, authority, .. }) = &self.bindings else {
            return Ok(Puller::Workload(workload(
                annotation(TENANT_ID).with_context(|| lacks(TENANT_ID))?,
            )));
        };
        let url = url::Url::parse(&format!("https://{server_name}")).context("--ib-sni-name")?;
        let addresses =
            tokio::net::lookup_host((server.as_str(), 0)).await.context("--ib-apiserver-ip")?;
        let pem =
            std::fs::read_to_string(authority).with_context(|| authority.display().to_string())?;
        let transport = HttpTransport::pinned(
            &pem,
            url.host_str().unwrap_or_default(),
            &Vec::from_iter(addresses),
        )?;
        Ok(Puller::Bound(workload(""), url.into(), Arc::new(transport)))
    }
}
