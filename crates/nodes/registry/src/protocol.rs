//! The kubelet's exec protocol: one JSON request on standard input, and one reply on standard output.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Result, anyhow, ensure};
use arm::registry::Registry;
use azure::config::Secret;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::mirror::Mirror;

const VERSION: &str = "credentialprovider.kubelet.k8s.io/v1";
/// An object's annotations take 256 KiB at most.
const LONGEST_REQUEST: u64 = 1 << 20;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Request {
    api_version: String,
    kind: String,
    pub(crate) image: String,
    pub(crate) service_account_token: String,
    pub(crate) service_account_annotations: BTreeMap<String, String>,
}

impl Request {
    pub fn read(input: impl Read) -> Result<Self> {
        // The parser's own message may quote the token.
        let request: Self =
            serde_json::from_reader(input.take(LONGEST_REQUEST)).map_err(|error| {
                anyhow!(
                    "standard input is no request of at most 1 MiB: see its column {}",
                    error.column()
                )
            })?;
        ensure!(
            request.api_version == VERSION && request.kind == "CredentialProviderRequest",
            "the request must be a CredentialProviderRequest of {VERSION}"
        );
        ensure!(!request.image.is_empty(), "the request names no image");
        Ok(request)
    }
}

pub struct Response(Value);

impl Response {
    pub(crate) fn empty() -> Self {
        Self::new("0s", BTreeMap::new())
    }

    pub(crate) fn granting(
        registry: &Registry,
        mirror: Option<&Mirror>,
        user: &str,
        password: &Secret,
    ) -> Self {
        let login = json!({"username": user, "password": password.expose()});
        let host = registry.to_string();
        // The kubelet tries every entry that matches, so this lets it pull what is open to anyone.
        let anonymous = host
            .split_once('.')
            .map(|(_, domain)| (format!("*.{domain}"), json!({"username": "", "password": ""})));
        let keys = mirror.map(|it| it.source.clone()).into_iter().chain([host]);
        Self::new("1h0m0s", keys.map(|key| (key, login.clone())).chain(anonymous).collect())
    }

    fn new(duration: &str, auth: BTreeMap<String, Value>) -> Self {
        Self(json!({
            "apiVersion": VERSION,
            "kind": "CredentialProviderResponse",
            "cacheKeyType": "Registry",
            "cacheDuration": duration,
            "auth": auth,
        }))
    }

    pub(crate) fn keep_for_this_image_only(&mut self) {
        self.0["cacheKeyType"] = json!("Image");
    }

    /// It holds the password.
    pub fn expose(&self) -> String {
        format!("{}\n", self.0)
    }
}
