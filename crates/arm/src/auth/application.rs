//! The client-credentials login to Entra ID or AD FS. Files are read anew for each login, which is
//! how their rotation is picked up.

use std::path::Path;

use azure::config::{Application, Proof, Secret};
use http::StatusCode;
use url::Url;

use super::Token;
use super::certificate::{Certificate, Scheme};
use crate::cloud::Endpoints;
use crate::endpoint::Endpoint;
use crate::reply::text;
use crate::wire::{Request, Wire};
use crate::{Error, Result};

const JWT_BEARER: &str = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";

pub struct ApplicationLogin {
    application: Application,
    login: Endpoint,
    scope: String,
    wire: Wire,
}

impl ApplicationLogin {
    pub fn new(application: Application, endpoints: &Endpoints, wire: &Wire) -> Self {
        // An audience that ends in a slash keeps it: the slash is part of its name.
        let scope = format!("{}/.default", endpoints.audience);
        Self { application, login: endpoints.login.clone(), scope, wire: wire.clone() }
    }

    pub async fn token(&self) -> Result<Token> {
        let Application { client_id, tenant, .. } = &self.application;
        let context = format!("login as {client_id} to tenant {tenant}");
        self.request_token().await.map_err(|error| error.during(context))
    }

    async fn request_token(&self) -> Result<Token> {
        let Application { client_id, proof, .. } = &self.application;
        let url = self.token_url().await?;
        let secret = match proof {
            Proof::Secret(secret) => secret.expose().to_owned(),
            Proof::TokenFile(path) => federated_token(path).await?,
            Proof::Certificate { path, password } => {
                let scheme = if self.is_adfs() { Scheme::Adfs } else { Scheme::Entra };
                certificate(path, password).await?.assertion(client_id, url.as_str(), scheme)?
            }
        };
        let mut form = vec![
            ("grant_type", "client_credentials"),
            ("client_id", client_id),
            ("scope", &self.scope),
        ];
        match proof {
            Proof::Secret(_) => form.push(("client_secret", &secret)),
            _ => {
                form.extend([("client_assertion_type", JWT_BEARER), ("client_assertion", &secret)])
            }
        }
        let reply = self.wire.fetch(&Request::form(url, &form)).await;
        Token::from_json(&reply.map_err(|error| error.hiding(&secret))?.json_or_null())
    }

    fn is_adfs(&self) -> bool {
        self.application.tenant == "adfs"
    }

    async fn token_url(&self) -> Result<Url> {
        if !self.is_adfs() {
            return self.login.url(&format!("{}/oauth2/v2.0/token", self.application.tenant), &[]);
        }
        // From the root, since Azure Stack Hub's login endpoint may already end in `/adfs`.
        let discovery = self.login.link("/adfs/.well-known/openid-configuration")?;
        let published = match self.wire.fetch(&Request::get(discovery)).await {
            Err(error) if error.status() != Some(StatusCode::NOT_FOUND) => return Err(error),
            reply => reply.map(|reply| reply.json_or_null()).unwrap_or_default(),
        };
        self.login.link(text(&published, "token_endpoint").unwrap_or("/adfs/oauth2/token"))
    }
}

/// Finds a wrong path or password at the start rather than at the first request.
pub async fn check_files(proof: &Proof) -> Result<()> {
    match proof {
        Proof::Secret(_) => Ok(()),
        Proof::TokenFile(path) => federated_token(path).await.map(drop),
        Proof::Certificate { path, password } => certificate(path, password).await.map(drop),
    }
}

async fn federated_token(path: &Path) -> Result<String> {
    let token = match tokio::fs::read_to_string(path).await {
        Ok(text) if text.trim().is_empty() => Err(Error::denied("the file is empty")),
        text => text.map(|text| text.trim().to_owned()).map_err(Error::denied),
    };
    token.map_err(|error| error.during(format!("aadFederatedTokenFile {}", path.display())))
}

async fn certificate(path: &Path, password: &Option<Secret>) -> Result<Certificate> {
    let password = password.as_ref().map_or("", Secret::expose);
    let bytes = tokio::fs::read(path).await.map_err(Error::denied);
    let certificate = bytes.and_then(|bytes| Certificate::parse(&bytes, password));
    certificate.map_err(|error| error.during(format!("aadClientCertPath {}", path.display())))
}
