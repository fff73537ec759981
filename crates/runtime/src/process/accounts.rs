//! `--use-service-account-credentials`: each controller writes under the account that upstream's has.

use std::sync::Arc;
use std::time::Duration;

use http::header::AUTHORIZATION;
use http::{HeaderValue, Request, StatusCode};
use k8s_openapi::api::authentication::v1::{TokenRequest, TokenRequestSpec};
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::api::{ObjectMeta, PostParams};
use kube::client::Body;
use kube::{Api, Client};
use tokio::sync::Mutex;
use tokio::time::Instant;
use tower::BoxError;

const NAMESPACE: &str = "kube-system";
const TOKEN_LIFE: Duration = Duration::from_secs(3600);
/// An API server may shorten a token's life, though not below this.
const SHORTEST_LIFE: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct Accounts {
    pub services: Client,
    pub nodes: Client,
    pub routes: Client,
    /// It takes the Lease that is shared with AKS, and reads namespaces.
    pub provider: Client,
}

impl Accounts {
    pub(super) fn all_as(client: &Client) -> Self {
        Self::named(|_| client.clone())
    }

    /// `issuer` makes the accounts and their tokens, when they are first needed. `anonymous` sends the requests.
    pub(super) fn of_their_own(issuer: &Client, anonymous: &Client) -> Self {
        Self::named(|name| {
            let (api, token) = (Api::namespaced(issuer.clone(), NAMESPACE), Mutex::default());
            let account = Arc::new(Account { name, api, token, anonymous: anonymous.clone() });
            Client::new(tower::service_fn(move |request| account.clone().send(request)), NAMESPACE)
        })
    }

    fn named(client: impl Fn(&'static str) -> Client) -> Self {
        Self {
            services: client("service-controller"),
            nodes: client("node-controller"),
            routes: client("route-controller"),
            provider: client("azure-cloud-provider"),
        }
    }
}

struct Account {
    name: &'static str,
    api: Api<ServiceAccount>,
    /// With the time to renew it.
    token: Mutex<Option<(HeaderValue, Instant)>>,
    anonymous: Client,
}

impl Account {
    async fn send(
        self: Arc<Self>,
        mut request: Request<Body>,
    ) -> Result<http::Response<Body>, BoxError> {
        let failed = |error| format!("cannot act as {NAMESPACE}/{}: {error}", self.name);
        request.headers_mut().insert(AUTHORIZATION, self.bearer().await.map_err(failed)?);
        let reply = self.anonymous.send(request).await?;
        // A token dies with its account, which someone may have deleted.
        if reply.status() == StatusCode::UNAUTHORIZED {
            self.token.lock().await.take();
        }
        Ok(reply)
    }

    async fn bearer(&self) -> Result<HeaderValue, BoxError> {
        let mut token = self.token.lock().await;
        if let Some((bearer, _)) = token.as_ref().filter(|(_, due)| Instant::now() < *due) {
            return Ok(bearer.clone());
        }
        Ok(token.insert(self.issue().await?).0.clone())
    }

    async fn issue(&self) -> Result<(HeaderValue, Instant), BoxError> {
        let (params, asked_at) = (PostParams::default(), Instant::now());
        if self.api.get_opt(self.name).await?.is_none() {
            let metadata = ObjectMeta { name: Some(self.name.into()), ..ObjectMeta::default() };
            match self.api.create(&params, &ServiceAccount { metadata, ..Default::default() }).await
            {
                Err(kube::Error::Api(status)) if status.code == 409 => {}
                created => drop(created?),
            }
        }
        let expiration_seconds = Some(TOKEN_LIFE.as_secs().cast_signed());
        let spec = TokenRequestSpec { expiration_seconds, ..Default::default() };
        let request = TokenRequest { spec, ..Default::default() };
        let reply = self.api.create_token_request(self.name, &params, &request).await?;
        let token: Option<String> = reply.status.and_then(|status| status.token.into());
        let mut bearer: HeaderValue =
            format!("Bearer {}", token.ok_or("no token came")?).parse()?;
        bearer.set_sensitive(true);
        let granted = reply.spec.expiration_seconds.and_then(|it| it.try_into().ok());
        let life = granted.map_or(SHORTEST_LIFE, Duration::from_secs).min(TOKEN_LIFE);
        Ok((bearer, asked_at + life * 4 / 5))
    }
}
