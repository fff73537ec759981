//! Keeps one token fresh, with at most one login under way.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::HeaderValue;
use tokio::time::Instant;

use super::{Login, Token};
use crate::{Error, Result, lock};

/// How long a failed login answers for everyone, so that a burst of requests is not a burst of logins.
const FAILURE_LIFE: Duration = Duration::from_secs(5);

pub struct Cache {
    login: Login,
    token: Mutex<Option<Token>>,
    /// Locked during a login. It holds the last failure.
    attempt: Arc<tokio::sync::Mutex<Option<Failure>>>,
}

struct Failure {
    error: Error,
    until: Instant,
}

impl Cache {
    pub(super) fn new(login: Login) -> Arc<Self> {
        Arc::new(Self { login, token: Mutex::default(), attempt: Arc::default() })
    }

    /// Waits only if there is no valid token. One that is about to expire is renewed on the side.
    pub async fn bearer(self: &Arc<Self>) -> Result<HeaderValue> {
        if let Some(token) = self.valid() {
            if token.renew_at <= Instant::now()
                && let Ok(mut attempt) = self.attempt.clone().try_lock_owned()
            {
                let cache = self.clone();
                tokio::spawn(async move { cache.log_in(&mut attempt).await });
            }
            return Ok(token.bearer);
        }
        let mut attempt = self.attempt.lock().await;
        match self.valid() {
            Some(token) => Ok(token.bearer),
            None => self.log_in(&mut attempt).await,
        }
    }

    /// Forgets this token, but not a newer one.
    pub fn discard(&self, bearer: &HeaderValue) {
        lock(&self.token).take_if(|token| token.bearer == bearer);
    }

    fn valid(&self) -> Option<Token> {
        lock(&self.token).clone().filter(|token| Instant::now() < token.expires_at)
    }

    async fn log_in(&self, failure: &mut Option<Failure>) -> Result<HeaderValue> {
        if let Some(recent) = failure.as_ref().filter(|failure| Instant::now() < failure.until) {
            return Err(recent.error.clone());
        }
        match self.login.token().await {
            Ok(token) => Ok(lock(&self.token).insert(token).bearer.clone()),
            Err(error) => {
                tracing::warn!(%error, "cannot log in");
                *failure =
                    Some(Failure { error: error.clone(), until: Instant::now() + FAILURE_LIFE });
                Err(error)
            }
        }
    }
}
