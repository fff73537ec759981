//! Azure Container Registry: a token of Entra ID's is exchanged for a password to one registry.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use azure::config::Secret;
use azure::{Config, Name};

use crate::auth::{Applicant, Evidence, Login, Token};
use crate::cloud::Endpoints;
use crate::endpoint::Endpoint;
use crate::reply::text;
use crate::wire::{Request, Wire};
use crate::{Error, Result, Transport};

/// The user name that goes with an exchanged token.
pub const TOKEN_USER: &str = "00000000-0000-0000-0000-000000000000";
const AUDIENCE: &str = "https://containerregistry.azure.net";
const CHALLENGE_TIMEOUT: Duration = Duration::from_secs(10);

/// The login server of one of the cloud's registries. No other host can have this type.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Registry(String);

impl Registry {
    /// `NAME.SUFFIX`, or a replica's `NAME.REGION.geo.SUFFIX`.
    fn parse(host: &str, suffix: &str) -> Option<Self> {
        let host = host.to_ascii_lowercase();
        let own = host.strip_suffix(&suffix.to_ascii_lowercase())?.strip_suffix('.')?;
        let is_label = |label: &str| {
            label
                .split('-')
                .all(|it| !it.is_empty() && it.bytes().all(|it| it.is_ascii_alphanumeric()))
        };
        let is_registry = match own.split('.').collect::<Vec<_>>()[..] {
            [name] => is_label(name),
            [name, region, "geo"] => is_label(name) && is_label(region),
            _ => false,
        };
        (is_registry && !suffix.is_empty()).then_some(Self(host))
    }
}

impl fmt::Display for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A pod's ServiceAccount, as an application that trusts its token.
pub struct Workload {
    pub tenant: Name,
    pub client_id: Name,
    pub token: Secret,
}

/// Who asks for the password.
pub enum Puller {
    /// The identity of `azure.json`.
    Node,
    Workload(Workload),
    /// A workload whose token is taken at this URL, in place of the cloud's login.
    Bound(Workload, String, Arc<dyn Transport>),
}

pub struct Registries<'a> {
    config: &'a Config,
    endpoints: Endpoints,
    wire: Wire,
}

impl<'a> Registries<'a> {
    pub async fn connect(config: &'a Config, transport: Arc<dyn Transport>) -> Result<Self> {
        let wire = Wire::new(transport, config.user_agent.as_deref())?;
        Ok(Self { endpoints: Endpoints::resolve(config, &wire).await?, config, wire })
    }

    /// `None` unless the host is a registry of the configured cloud.
    pub fn at(&self, host: &str) -> Option<Registry> {
        let Some(suffix) = &self.endpoints.registry_suffix else {
            tracing::warn!(
                "the cloud names no suffix for registries, so no host gets a credential"
            );
            return None;
        };
        Registry::parse(host, suffix)
    }

    /// The password of [`TOKEN_USER`]. Azure says that it lasts three hours.
    pub async fn password(&self, registry: &Registry, puller: Puller) -> Result<Secret> {
        let token = self.log_in(puller).await?;
        let exchanged = self.exchange(registry, token.expose()).await;
        exchanged.map_err(|error| error.hiding(token.expose()).during(registry.to_string()))
    }

    async fn log_in(&self, puller: Puller) -> Result<Token> {
        let applicant = |Workload { tenant, client_id, token }| Applicant {
            login: self.endpoints.login.clone(),
            tenant,
            client_id,
            evidence: Evidence::Assertion(token),
        };
        match puller {
            Puller::Node => {
                let logins = Login::to_both_tenants(self.config, None, &self.endpoints, &self.wire);
                logins.await?.0.token_for(AUDIENCE).await
            }
            Puller::Workload(it) => applicant(it).token_for(AUDIENCE, &self.wire).await,
            Puller::Bound(it, url, transport) => {
                let wire = Wire::new(transport, self.config.user_agent.as_deref())?;
                applicant(it)
                    .token_at(Endpoint::secure(&url)?.base().clone(), AUDIENCE, &wire)
                    .await
            }
        }
    }

    /// The challenge also names a realm. The token goes to the registry itself, whatever that says.
    async fn exchange(&self, Registry(host): &Registry, token: &str) -> Result<Secret> {
        let registry = Endpoint::secure(&format!("https://{host}"))?;
        let challenge =
            self.wire.send(Request::get(registry.link("/v2/")?), CHALLENGE_TIMEOUT).await?;
        let service =
            challenge.header("www-authenticate").and_then(|it| it.split_once("service=\""));
        let service = service.and_then(|(_, rest)| rest.split('"').next()).unwrap_or(host);
        let form = [("grant_type", "access_token"), ("service", service), ("access_token", token)];
        let reply =
            self.wire.fetch(&Request::form(registry.url("oauth2/exchange", &[])?, &form)).await?;
        let password = text(&reply.json_or_null(), "refresh_token").map(Secret::new);
        password.ok_or_else(|| Error::unavailable("the reply has no refresh_token"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_clouds_own_login_servers_are_registries() {
        for host in ["shop.azurecr.io", "Shop-e7ggejfu.AzureCR.io", "shop.eastus.geo.azurecr.io"] {
            assert_eq!(Registry::parse(host, "azurecr.io"), Some(Registry(host.to_lowercase())));
        }
        for host in [
            "azurecr.io",
            ".azurecr.io",
            "shopazurecr.io",
            "shop.azurecr.cn",
            "shop.azurecr.io.example.test",
            "shop.azurecr.io.",
            "shop.azurecr.io:8443",
            "example.test:1.azurecr.io",
            "example.test@shop.azurecr.io",
            "example#.azurecr.io",
            "example\\.azurecr.io",
            "*.azurecr.io",
            "shop.eastus.data.azurecr.io",
            "shop.\u{430}zurecr.io",
            "\u{212a}8s.azurecr.io",
        ] {
            assert_eq!(Registry::parse(host, "azurecr.io"), None, "{host}");
        }
        assert_eq!(Registry::parse("example.", ""), None);
    }
}
