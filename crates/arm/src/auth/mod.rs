//! Logging in, and choosing the tokens that a request carries.

mod application;
mod cache;
mod certificate;
mod managed;
mod token;
mod vault;

use std::pin::Pin;
use std::sync::Arc;

use azure::config::Credential;
use azure::{Config, Name};
use http::{HeaderName, HeaderValue};

pub use self::application::{Applicant, Evidence, certificate_expiry};
use self::application::{ApplicationLogin, Origin};
use self::cache::Cache;
use self::managed::ManagedLogin;
pub use self::token::Token;
use self::vault::VaultLogin;
use crate::cloud::Endpoints;
use crate::wire::{Request, Wire};
use crate::{Error, ErrorKind, Result};

/// Reads the configured credential anew, or gives `None` if it cannot.
pub type CredentialSource =
    Arc<dyn Fn() -> Pin<Box<dyn Future<Output = Option<Credential>> + Send>> + Send + Sync>;

const AUXILIARY: HeaderName = HeaderName::from_static("x-ms-authorization-auxiliary");

pub struct Auth {
    cluster: Arc<Cache>,
    /// The second tenant, if there is one.
    network: Option<Arc<Cache>>,
    /// The subscription that belongs to the second tenant.
    network_subscription: Option<Name>,
}

pub struct Login {
    method: Method,
    /// ARM's audience.
    audience: String,
}

enum Method {
    Application(ApplicationLogin),
    Managed(ManagedLogin),
    Vault(Box<VaultLogin>),
}

/// The token of the subscription's tenant, and that of the other tenant for linked resources.
pub struct Tokens<'a> {
    main: (&'a Cache, HeaderValue),
    auxiliary: Option<(&'a Cache, HeaderValue)>,
}

impl Auth {
    pub async fn new(
        config: &Config,
        source: Option<CredentialSource>,
        endpoints: &Endpoints,
        wire: &Wire,
    ) -> Result<Self> {
        let (cluster, network) = Login::to_both_tenants(config, source, endpoints, wire).await?;
        let network_subscription = Some(config.network_subscription().clone())
            .filter(|subscription| *subscription != config.group.subscription);
        Ok(Self {
            cluster: Cache::new(cluster),
            network: network.map(Cache::new),
            network_subscription,
        })
    }

    pub async fn tokens(&self, subscription: &str) -> Result<Tokens<'_>> {
        let cluster = (&*self.cluster, self.cluster.bearer().await?);
        let Some(cache) = &self.network else {
            return Ok(Tokens { main: cluster, auxiliary: None });
        };
        let network = (&**cache, cache.bearer().await?);
        Ok(if self.network_subscription.as_ref().is_some_and(|name| name == subscription) {
            Tokens { main: network, auxiliary: Some(cluster) }
        } else {
            Tokens { main: cluster, auxiliary: Some(network) }
        })
    }
}

impl Tokens<'_> {
    pub fn sign(&self, request: Request) -> Request {
        let request = request.authorized(self.main.1.clone());
        match &self.auxiliary {
            Some((_, bearer)) => request.header(AUXILIARY, bearer.clone()),
            None => request,
        }
    }

    /// ARM has turned them down.
    pub fn discard(self) {
        for (cache, bearer) in std::iter::once(self.main).chain(self.auxiliary) {
            cache.discard(&bearer);
        }
    }
}

impl Login {
    /// The login to the cluster's tenant, and to the network's if that is another.
    pub async fn to_both_tenants(
        config: &Config,
        source: Option<CredentialSource>,
        endpoints: &Endpoints,
        wire: &Wire,
    ) -> Result<(Self, Option<Self>)> {
        let login = |method| Self { method, audience: endpoints.audience.clone() };
        let origin = match &config.credential {
            Some(Credential::Application(it)) => Origin::Configured(it.clone(), source),
            Some(Credential::DataPlane(path)) => Origin::DataPlane(path.clone()),
            Some(Credential::Managed { identity, network_token }) => {
                let managed = ManagedLogin::new(identity, config, endpoints, wire)?;
                let vault = network_token.as_ref().map(|secret| {
                    Method::Vault(Box::new(VaultLogin::new(secret, &managed, endpoints, wire)))
                });
                return Ok((login(Method::Managed(managed)), vault.map(login)));
            }
            None => {
                return Err(Error::denied(
                    "no credential: set aadClientSecret, aadClientCertPath, \
                     useManagedIdentityExtension or useFederatedWorkloadIdentityExtension",
                ));
            }
        };
        let to = |tenant| ApplicationLogin {
            origin: origin.clone(),
            tenant,
            login: endpoints.login.clone(),
            wire: wire.clone(),
        };
        // A wrong path or password shows at the start, and not at the first request.
        to(None).applicant().await?;
        let to = |tenant| login(Method::Application(to(tenant)));
        Ok((to(None), config.network_tenant.clone().map(|tenant| to(Some(tenant)))))
    }

    async fn token(&self) -> Result<Token> {
        self.token_for(&self.audience).await
    }

    pub async fn token_for(&self, audience: &str) -> Result<Token> {
        let token = match &self.method {
            Method::Application(login) => login.token_for(audience).await,
            Method::Managed(login) => login.token_for(audience).await,
            Method::Vault(login) => login.token().await,
        };
        // A caller must not take the login's 400 or 404 for ARM's verdict on its own request.
        token.map_err(|error| match error.kind() {
            ErrorKind::Unavailable | ErrorKind::Throttled => {
                error.with_kind(ErrorKind::Unavailable)
            }
            _ => error.with_kind(ErrorKind::Denied),
        })
    }
}
