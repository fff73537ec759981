//! The client-credentials login to Entra ID or AD FS. Files are read anew for each login, which is
//! how their rotation is picked up.

use std::path::{Path, PathBuf};

use azure::Name;
use azure::config::{Application, Credential, Proof, Secret};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::StatusCode;
use serde_json::Value;
use url::Url;

use super::certificate::{Certificate, Scheme};
use super::{CredentialSource, Token};
use crate::endpoint::Endpoint;
use crate::reply::text;
use crate::wire::{Request, Wire};
use crate::{Error, Result};

const JWT_BEARER: &str = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";

/// Where an application's identity comes from.
#[derive(Clone)]
pub enum Origin {
    /// As configured at the start, or as the source has it by now.
    Configured(Application, Option<CredentialSource>),
    DataPlane(PathBuf),
}

pub struct ApplicationLogin {
    pub origin: Origin,
    /// The tenant to log in to, if it is not the application's own.
    pub tenant: Option<Name>,
    pub login: Endpoint,
    pub wire: Wire,
}

/// All that one login takes.
pub struct Applicant {
    pub login: Endpoint,
    pub tenant: Name,
    pub client_id: Name,
    pub evidence: Evidence,
}

pub enum Evidence {
    Secret(Secret),
    /// A token of an issuer that the application trusts.
    Assertion(Secret),
    Certificate(Box<Certificate>),
}

impl ApplicationLogin {
    pub async fn token_for(&self, audience: &str) -> Result<Token> {
        let applicant = self.applicant().await?;
        let context = format!("login as {} to tenant {}", applicant.client_id, applicant.tenant);
        applicant.token_for(audience, &self.wire).await.map_err(|error| error.during(context))
    }

    /// Reads the files that the login needs.
    pub async fn applicant(&self) -> Result<Applicant> {
        let applicant = match &self.origin {
            Origin::DataPlane(path) => from_data_plane(path).await.map_err(|error| {
                error.during(format!("aadMSIDataPlaneIdentityPath {}", path.display()))
            })?,
            Origin::Configured(first, source) => {
                let latest = if let Some(source) = source { source().await } else { None };
                let Application { tenant, client_id, proof } = match latest {
                    Some(Credential::Application(latest)) => latest,
                    _ => first.clone(),
                };
                let evidence = match proof {
                    Proof::Secret(secret) => Evidence::Secret(secret),
                    Proof::TokenFile(path) => Evidence::Assertion(federated_token(&path).await?),
                    Proof::Certificate { path, password } => {
                        Evidence::Certificate(certificate(&path, &password).await?.into())
                    }
                };
                Applicant { login: self.login.clone(), tenant, client_id, evidence }
            }
        };
        Ok(Applicant { tenant: self.tenant.clone().unwrap_or(applicant.tenant), ..applicant })
    }
}

impl Applicant {
    pub async fn token_for(&self, audience: &str, wire: &Wire) -> Result<Token> {
        self.token_at(self.token_url(wire).await?, audience, wire).await
    }

    pub async fn token_at(&self, url: Url, audience: &str, wire: &Wire) -> Result<Token> {
        let secret = match &self.evidence {
            Evidence::Secret(it) | Evidence::Assertion(it) => it.expose().to_owned(),
            Evidence::Certificate(it) => {
                let scheme = if self.is_adfs() { Scheme::Adfs } else { Scheme::Entra };
                it.assertion(&self.client_id, url.as_str(), scheme)?
            }
        };
        // An audience that ends in a slash keeps it: the slash is part of its name.
        let scope = format!("{audience}/.default");
        let mut form = vec![
            ("grant_type", "client_credentials"),
            ("client_id", &self.client_id),
            ("scope", &scope),
        ];
        match self.evidence {
            Evidence::Secret(_) => form.push(("client_secret", &secret)),
            _ => {
                form.extend([("client_assertion_type", JWT_BEARER), ("client_assertion", &secret)])
            }
        }
        let reply = wire.fetch(&Request::form(url, &form)).await;
        Token::from_json(&reply.map_err(|error| error.hiding(&secret))?.json_or_null())
    }

    fn is_adfs(&self) -> bool {
        self.tenant == "adfs"
    }

    async fn token_url(&self, wire: &Wire) -> Result<Url> {
        if self.tenant.contains('/') {
            return Err(Error::denied("a tenant has no `/`"));
        }
        if !self.is_adfs() {
            return self.login.url(&format!("{}/oauth2/v2.0/token", self.tenant), &[]);
        }
        // From the root, since Azure Stack Hub's login endpoint may already end in `/adfs`.
        let discovery = self.login.link("/adfs/.well-known/openid-configuration")?;
        let published = match wire.fetch(&Request::get(discovery)).await {
            Err(error) if error.status() != Some(StatusCode::NOT_FOUND) => return Err(error),
            reply => reply.map(|reply| reply.json_or_null()).unwrap_or_default(),
        };
        self.login.link(text(&published, "token_endpoint").unwrap_or("/adfs/oauth2/token"))
    }
}

/// When the client certificate in a file stops being valid.
pub async fn certificate_expiry(path: &Path, password: &Option<Secret>) -> Result<jiff::Timestamp> {
    certificate(path, password).await?.expiry()
}

async fn federated_token(path: &Path) -> Result<Secret> {
    let token = match tokio::fs::read_to_string(path).await {
        Ok(text) if text.trim().is_empty() => Err(Error::denied("the file is empty")),
        text => text.map(|text| Secret::new(text.trim())).map_err(Error::denied),
    };
    token.map_err(|error| error.during(format!("aadFederatedTokenFile {}", path.display())))
}

async fn certificate(path: &Path, password: &Option<Secret>) -> Result<Certificate> {
    let password = password.as_ref().map_or("", Secret::expose);
    let bytes = tokio::fs::read(path).await.map_err(Error::denied);
    let certificate = bytes.and_then(|bytes| Certificate::parse(&bytes, password));
    certificate.map_err(|error| error.during(format!("aadClientCertPath {}", path.display())))
}

/// The file names a regional login endpoint, and its "secret" is a certificate with its key.
async fn from_data_plane(path: &Path) -> Result<Applicant> {
    let content = tokio::fs::read_to_string(path).await.map_err(Error::denied)?;
    let file: Value =
        serde_json::from_str(content.trim_start_matches('\u{feff}')).map_err(Error::denied)?;
    let field = |key| text(&file, key).ok_or_else(|| Error::denied(format!("it has no {key}")));
    let bytes = STANDARD.decode(field("client_secret")?);
    let bytes = bytes.map_err(|_| Error::denied("its client_secret is not base64"))?;
    Ok(Applicant {
        login: Endpoint::secure(field("authentication_endpoint")?)?,
        tenant: field("tenant_id")?.into(),
        client_id: field("client_id")?.into(),
        evidence: Evidence::Certificate(Certificate::parse(&bytes, "")?.into()),
    })
}
