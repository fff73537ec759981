//! An access token, from the JSON that carries it.

use std::time::Duration;

use http::HeaderValue;
use jiff::Timestamp;
use serde_json::Value;
use tokio::time::Instant;

use crate::reply::{text, time_until};
use crate::{Error, Result};

const RENEW_EARLY: Duration = Duration::from_secs(5 * 60);
const LONGEST_LIFE: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone)]
pub struct Token {
    /// `Bearer` and the token, marked as sensitive.
    pub bearer: HeaderValue,
    pub renew_at: Instant,
    pub expires_at: Instant,
}

impl Token {
    /// Errors never quote `body`.
    pub fn from_json(body: &Value) -> Result<Self> {
        let lacks = |what| Error::unavailable(format!("the reply has no valid {what}"));
        let bearer = text(body, "access_token").map(|token| format!("Bearer {token}").parse());
        let Some(Ok::<HeaderValue, _>(mut bearer)) = bearer else {
            return Err(lacks("access_token"));
        };
        bearer.set_sensitive(true);
        let life = lifetime(body).ok_or_else(|| lacks("expiry"))?.min(LONGEST_LIFE);
        let expires_at = Instant::now() + life;
        Ok(Self { bearer, renew_at: expires_at - RENEW_EARLY.min(life / 2), expires_at })
    }

    /// The token alone, for a service that takes it in a form.
    pub fn expose(&self) -> &str {
        self.bearer.to_str().unwrap_or_default().trim_start_matches("Bearer ")
    }
}

/// Entra ID sends numbers, instance metadata sends them as text, and Key Vault holds a date.
fn lifetime(body: &Value) -> Option<Duration> {
    let number = |key| body.get(key)?.as_u64().or_else(|| text(body, key)?.parse().ok());
    number("expires_in").map(Duration::from_secs).or_else(|| {
        let expiry = match number("expires_on") {
            Some(seconds) => Timestamp::from_second(seconds.try_into().ok()?),
            None => text(body, "expires_on")?.parse(),
        };
        expiry.ok().map(time_until)
    })
}
