//! A managed identity cannot log in to a second tenant, so someone else keeps a token in Key Vault.

use azure::config::VaultSecret;
use serde_json::Value;
use url::Url;

use super::{ManagedLogin, Token};
use crate::cloud::Endpoints;
use crate::endpoint::Endpoint;
use crate::reply::text;
use crate::wire::{Request, Wire};
use crate::{Error, Result};

pub struct VaultLogin {
    secret: VaultSecret,
    identity: ManagedLogin,
    arm: Endpoint,
    wire: Wire,
}

impl VaultLogin {
    pub fn new(
        secret: &VaultSecret,
        identity: &ManagedLogin,
        endpoints: &Endpoints,
        wire: &Wire,
    ) -> Self {
        let (secret, identity) = (secret.clone(), identity.clone());
        Self { secret, identity, arm: endpoints.arm.clone(), wire: wire.clone() }
    }

    pub async fn token(&self) -> Result<Token> {
        self.read_token().await.map_err(|error| error.during("auxiliaryTokenProvider"))
    }

    async fn read_token(&self) -> Result<Token> {
        let url = self.arm.url(self.secret.vault.as_str(), &[("api-version", "2024-11-01")])?;
        let resource = self.get(url, self.identity.token().await?).await?;
        let address = text(&resource["properties"], "vaultUri");
        let vault =
            Endpoint::secure(address.ok_or_else(|| Error::denied("the vault has no URI"))?)?;

        let url = vault.url(&format!("secrets/{}", self.secret.name), &[("api-version", "7.4")])?;
        let secret = self.get(url, self.identity.token_for(&audience(vault.base())).await?).await?;
        let stored = text(&secret, "value").and_then(|value| serde_json::from_str(value).ok());
        let token = Token::from_json(&stored.unwrap_or_default()).map_err(|_| {
            Error::denied("the secret is not JSON with access_token and expires_on")
        })?;
        if token.expires_at <= tokio::time::Instant::now() {
            return Err(Error::denied("the token in the secret has expired"));
        }
        Ok(token)
    }

    async fn get(&self, url: Url, token: Token) -> Result<Value> {
        Ok(self.wire.fetch(&Request::get(url).authorized(token.bearer)).await?.json_or_null())
    }
}

/// A vault at `NAME.SUFFIX` takes tokens for `https://SUFFIX`.
fn audience(vault: &Url) -> String {
    let suffix = vault.domain().and_then(|host| host.split_once('.')).map(|(_, suffix)| suffix);
    format!("https://{}", suffix.unwrap_or(vault.authority()))
}
