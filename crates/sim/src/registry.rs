//! Container registries: the exchange of tokens, and the login of a client that pulls. They hold no image.

use std::collections::HashMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::Method;
use serde_json::json;

use crate::azure::Azure;
use crate::exchange::{Form, Reply, Request};

/// Every name before this is a registry. The client must find it at the simulator's address.
pub const DOMAIN: &str = "registry.invalid";
const TOKEN_USER: &str = "00000000-0000-0000-0000-000000000000";

/// The registry that each refresh token and each access token is for.
#[derive(Default)]
pub struct Grants {
    refresh: HashMap<String, String>,
    access: HashMap<String, String>,
}

/// What the cloud's metadata calls `acrLoginServer`.
pub fn suffix(origin: &str) -> String {
    let port = origin.rsplit_once(':').and_then(|(_, port)| port.parse::<u16>().ok());
    port.map_or(DOMAIN.to_owned(), |port| format!("{DOMAIN}:{port}"))
}

pub fn is_addressed(request: &Request) -> bool {
    request.origin.ends_with(&format!(".{}", suffix(&request.origin)))
}

fn failure(status: u16, code: &str, message: &str) -> Reply {
    Reply::json(status, json!({"errors": [{"code": code, "message": message}]}))
}

fn grant(tokens: &mut HashMap<String, String>, field: &str, host: &str) -> Reply {
    let token = format!("sim-registry-{:032x}", fastrand::u128(..));
    tokens.insert(token.clone(), host.into());
    Reply::ok(json!({field: token}))
}

impl Azure {
    pub fn registry(&mut self, request: &Request) -> Reply {
        let (origin, form) = (&request.origin, Form::parse(&request.body));
        let host = origin.split_once("://").map_or("", |(_, host)| host);
        let authorization = |scheme| request.header("authorization")?.strip_prefix(scheme);
        let is_granted =
            |tokens: &HashMap<_, _>, token: &str| tokens.get(token).is_some_and(|it| it == host);
        let refused = || failure(401, "UNAUTHORIZED", "The credential is not accepted.");
        match (&request.method, &request.route()[..]) {
            (&Method::POST, ["oauth2", "exchange"]) => {
                let token = form.get("access_token").unwrap_or_default();
                let is_valid = form.has("grant_type", "access_token")
                    && form.has("service", host)
                    && self.tokens.principal(token, self.clock.now()).is_ok();
                if is_valid {
                    grant(&mut self.grants.refresh, "refresh_token", host)
                } else {
                    refused()
                }
            }
            (_, ["oauth2", "token"]) => {
                let basic = authorization("Basic ").and_then(|it| BASE64_STANDARD.decode(it).ok());
                let basic = String::from_utf8(basic.unwrap_or_default()).unwrap_or_default();
                let is_valid = match form
                    .get("username")
                    .zip(form.get("password"))
                    .or(basic.split_once(':'))
                {
                    Some((TOKEN_USER, token)) => is_granted(&self.grants.refresh, token),
                    Some((_, secret)) => self.settings.accepts_secret(secret),
                    None => false,
                };
                if is_valid {
                    grant(&mut self.grants.access, "access_token", host)
                } else {
                    refused()
                }
            }
            _ if authorization("Bearer ").is_some_and(|it| is_granted(&self.grants.access, it)) => {
                failure(404, "MANIFEST_UNKNOWN", "The registry has no such image.")
            }
            _ => {
                let challenge = format!(r#"Bearer realm="{origin}/oauth2/token",service="{host}""#);
                refused().header("www-authenticate", Some(challenge))
            }
        }
    }
}
