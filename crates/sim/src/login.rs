//! Discovery, the token endpoint, and the check of tokens.

use std::collections::HashMap;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use http::Method;
use serde_json::{Value, json};

use crate::azure::Azure;
use crate::exchange::{Form, Outcome, Refusal, Reply, Request};
use crate::json::Json;

/// A client that does not find its cloud's name falls back to the real hosts, so every name is listed.
const CLOUDS: [&str; 7] = [
    "AzureCloud",
    "AzurePublicCloud",
    "AzureChinaCloud",
    "AzureUSGovernment",
    "AzureUSGovernmentCloud",
    "AzureGermanCloud",
    "AzureStackCloud",
];

const JWT_BEARER: &str = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";

/// Each token's principal and expiry.
#[derive(Default)]
pub struct Tokens(HashMap<String, (String, Duration)>);

impl Tokens {
    pub fn revoke_all(&mut self) {
        self.0.clear();
    }

    /// Returns the caller's principal.
    pub fn authenticate(&self, request: &Request, now: Duration) -> Outcome<&str> {
        let header = request.header("authorization").and_then(|header| header.split_once(' '));
        let Some((_, token)) = header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("Bearer"))
        else {
            return Err(Refusal::new(
                401,
                "AuthenticationFailed",
                "The request has no bearer token.",
            ));
        };
        self.principal(token, now)
    }

    pub fn principal(&self, token: &str, now: Duration) -> Outcome<&str> {
        match self.0.get(token) {
            Some((principal, expiry)) if now < *expiry => Ok(principal),
            Some(_) => Err(Refusal::new(
                401,
                "ExpiredAuthenticationToken",
                "The access token has expired.",
            )),
            None => {
                Err(Refusal::new(401, "InvalidAuthenticationToken", "The access token is invalid."))
            }
        }
    }
}

impl Azure {
    pub fn issue_token(&mut self, principal: &str) -> String {
        let token = format!("sim-{:032x}", fastrand::u128(..));
        let expiry = self.clock.now().saturating_add(self.settings.token_lifetime);
        self.tokens.0.insert(token.clone(), (principal.into(), expiry));
        token
    }

    pub fn login(&mut self, request: &Request) -> Reply {
        let origin = &request.origin;
        match (&request.method, &request.route()[..]) {
            (&Method::GET, ["metadata", "endpoints"]) => {
                Reply::ok(CLOUDS.iter().map(|name| cloud(origin, name)).collect())
            }
            (&Method::GET, ["common", "discovery", "instance"]) => {
                Reply::ok(instance_discovery(request))
            }
            (_, [tenant, ..]) if *tenant != "adfs" && !is_guid(tenant) => failure(
                400,
                "invalid_request",
                900023,
                &format!("The tenant '{tenant}' is neither a GUID nor adfs."),
            ),
            (&Method::GET, [tenant, .., "openid-configuration"]) => {
                let version = if *tenant == "adfs" { "" } else { "/v2.0" };
                Reply::ok(json!({
                    "issuer": format!("{origin}/{tenant}{version}"),
                    "authorization_endpoint": format!("{origin}/{tenant}/oauth2{version}/authorize"),
                    "token_endpoint": format!("{origin}/{tenant}/oauth2{version}/token"),
                }))
            }
            (&Method::POST, [_, "oauth2", "token"] | [_, "oauth2", "v2.0", "token"]) => {
                let form = Form::parse(&request.body);
                match self.check_credentials(request, &form) {
                    Ok(client) => {
                        let (token, seconds) =
                            (self.issue_token(client), self.settings.token_lifetime.as_secs());
                        Reply::ok(
                            json!({"token_type": "Bearer", "expires_in": seconds, "access_token": token}),
                        )
                    }
                    Err(reply) => reply,
                }
            }
            _ => request.no_route().into(),
        }
    }

    /// Returns the client ID.
    fn check_credentials<'a>(&self, request: &Request, form: &'a Form) -> Result<&'a str, Reply> {
        let missing =
            |field| failure(400, "invalid_request", 900144, &format!("The body lacks '{field}'."));
        if form.get("grant_type").ok_or_else(|| missing("grant_type"))? != "client_credentials" {
            return Err(failure(
                400,
                "unsupported_grant_type",
                70003,
                "Only client_credentials is supported.",
            ));
        }
        let client = form.get("client_id").ok_or_else(|| missing("client_id"))?;
        if form.get("resource").is_none() {
            let mut scopes = form.get("scope").ok_or_else(|| missing("scope"))?.split(' ');
            if !scopes.any(|scope| scope.ends_with("/.default")) {
                return Err(failure(
                    400,
                    "invalid_scope",
                    1002012,
                    "The scope must end in /.default.",
                ));
            }
        }
        match (form.get("client_secret"), form.get("client_assertion")) {
            (Some(secret), None) if self.settings.accepts_secret(secret) => Ok(client),
            (Some(_), None) => {
                Err(failure(401, "invalid_client", 7000215, "The client secret is wrong."))
            }
            (None, Some(_)) if form.get("client_assertion_type") != Some(JWT_BEARER) => {
                Err(missing("client_assertion_type"))
            }
            (None, Some(assertion)) => {
                check_assertion(assertion, client, request).map(|()| client).map_err(|flaw| {
                    failure(401, "invalid_client", 50027, &format!("The client assertion {flaw}."))
                })
            }
            _ => Err(failure(
                401,
                "invalid_client",
                7000218,
                "Send one of client_secret and client_assertion.",
            )),
        }
    }
}

fn cloud(origin: &str, name: &str) -> Value {
    json!({
        "name": name,
        "resourceManager": format!("{origin}/"),
        "authentication": {"loginEndpoint": format!("{origin}/"), "audiences": [format!("{origin}/")]},
        "suffixes": {"storage": "storage.invalid", "acrLoginServer": crate::registry::suffix(origin)},
    })
}

fn instance_discovery(request: &Request) -> Value {
    let authorize = request.query.get("authorization_endpoint").unwrap_or_default();
    let tenant = authorize.split('/').nth(3).unwrap_or("common");
    let endpoint = format!("{}/{tenant}/v2.0/.well-known/openid-configuration", request.origin);
    json!({"tenant_discovery_endpoint": endpoint, "api-version": "1.1", "metadata": []})
}

fn is_guid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.chars().all(|digit| digit == '-' || digit.is_ascii_hexdigit())
}

fn failure(status: u16, error: &str, code: u32, description: &str) -> Reply {
    let description = format!("AADSTS{code}: {description}");
    Reply::json(
        status,
        json!({"error": error, "error_description": description, "error_codes": [code]}),
    )
}

/// Checks the shape of a federated token or a certificate's JWT. There is no key to verify a signature with.
fn check_assertion(assertion: &str, client: &str, request: &Request) -> Result<(), &'static str> {
    let decode = |part: &str| {
        serde_json::from_slice::<Value>(&BASE64_URL_SAFE_NO_PAD.decode(part).ok()?).ok()
    };
    let [header, claims, signature] = assertion.trim().split('.').collect::<Vec<_>>()[..] else {
        return Err("is not a JWT of three parts");
    };
    let (Some(header), Some(claims)) = (decode(header), decode(claims)) else {
        return Err("has a part that is not base64url JSON");
    };
    if signature.is_empty() || header["alg"].text().is_empty() || header["alg"].is("none") {
        return Err("is not signed");
    }
    if ["iss", "sub", "aud", "exp"].iter().any(|claim| claims[claim].is_null()) {
        return Err("lacks one of iss, sub, aud and exp");
    }
    if header["x5t"].is_null() && header["x5t#S256"].is_null() {
        return Ok(());
    }
    let adfs = request.route().first() == Some(&"adfs");
    let audience = claims["aud"].items().first().unwrap_or(&claims["aud"]);
    if !claims["iss"].is(client) || !claims["sub"].is(client) {
        Err("must name the client as iss and sub")
    } else if !audience.text().to_ascii_lowercase().ends_with(request.path.key()) {
        Err("must name the token endpoint as aud")
    } else if claims["jti"].is_null() {
        Err("lacks jti")
    } else if adfs && (header["alg"] != "RS256" || header["x5t"].is_null()) {
        Err("must use RS256 and x5t for AD FS")
    } else {
        Ok(())
    }
}
