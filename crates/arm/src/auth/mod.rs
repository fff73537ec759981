//! Logging in, and choosing the tokens that a request carries.

mod application;
mod cache;
mod certificate;
mod managed;
mod token;
mod vault;

use std::sync::Arc;

use azure::config::{Application, Credential};
use azure::{Config, Name};
use http::{HeaderName, HeaderValue};

use self::application::ApplicationLogin;
use self::cache::Cache;
use self::managed::ManagedLogin;
use self::token::Token;
use self::vault::VaultLogin;
use crate::cloud::Endpoints;
use crate::wire::{Request, Wire};
use crate::{Error, ErrorKind, Result};

const AUXILIARY: HeaderName = HeaderName::from_static("x-ms-authorization-auxiliary");

pub struct Auth {
    cluster: Arc<Cache>,
    /// The second tenant, if there is one.
    network: Option<Arc<Cache>>,
    /// The subscription that belongs to the second tenant.
    network_subscription: Option<Name>,
}

enum Login {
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
    pub async fn new(config: &Config, endpoints: &Endpoints, wire: &Wire) -> Result<Self> {
        let (cluster, network) = match &config.credential {
            Some(Credential::Application(application)) => {
                application::check_files(&application.proof).await?;
                let login = |tenant: &Name| {
                    let application = Application { tenant: tenant.clone(), ..application.clone() };
                    Login::Application(ApplicationLogin::new(application, endpoints, wire))
                };
                (login(&application.tenant), config.network_tenant.as_ref().map(login))
            }
            Some(Credential::Managed { identity, network_token }) => {
                let managed = ManagedLogin::new(identity, config, endpoints, wire)?;
                let vault = network_token.as_ref().map(|secret| {
                    Login::Vault(Box::new(VaultLogin::new(secret, &managed, endpoints, wire)))
                });
                (Login::Managed(managed), vault)
            }
            None => {
                return Err(Error::denied(
                    "no credential: set aadClientSecret, aadClientCertPath, \
                     useManagedIdentityExtension or useFederatedWorkloadIdentityExtension",
                ));
            }
        };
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
    async fn token(&self) -> Result<Token> {
        let token = match self {
            Self::Application(login) => login.token().await,
            Self::Managed(login) => login.token().await,
            Self::Vault(login) => login.token().await,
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
