//! Tokens for the machine's managed identity, from the instance metadata service.

use azure::Config;
use azure::config::ManagedIdentity;
use http::StatusCode;

use super::Token;
use crate::Result;
use crate::cloud::Endpoints;
use crate::endpoint::Endpoint;
use crate::wire::{Request, Wire};

/// What the service answers while it is being updated.
const UPDATING: [StatusCode; 2] = [StatusCode::NOT_FOUND, StatusCode::GONE];

#[derive(Clone)]
pub struct ManagedLogin {
    identity: ManagedIdentity,
    metadata: Endpoint,
    audience: String,
    wire: Wire,
}

impl ManagedLogin {
    pub fn new(
        identity: &ManagedIdentity,
        config: &Config,
        endpoints: &Endpoints,
        wire: &Wire,
    ) -> Result<Self> {
        Ok(Self {
            identity: identity.clone(),
            metadata: Endpoint::new(&config.instance_metadata_endpoint)
                .map_err(|error| error.during("instanceMetadataEndpoint"))?,
            audience: endpoints.audience.clone(),
            wire: wire.clone(),
        })
    }

    pub async fn token(&self) -> Result<Token> {
        self.token_for(&self.audience).await
    }

    pub async fn token_for(&self, audience: &str) -> Result<Token> {
        let mut query = vec![("api-version", "2018-02-01"), ("resource", audience)];
        match &self.identity {
            ManagedIdentity::System => {}
            ManagedIdentity::ClientId(id) => query.push(("client_id", id)),
            ManagedIdentity::ResourceId(id) => query.push(("msi_res_id", id)),
        }
        let request =
            Request::metadata(self.metadata.url("metadata/identity/oauth2/token", &query)?);
        let reply = self.wire.fetch_retrying(&request, &UPDATING).await;
        let token = reply.and_then(|reply| Token::from_json(&reply.json_or_null()));
        token.map_err(|error| error.during("login with the managed identity"))
    }
}
