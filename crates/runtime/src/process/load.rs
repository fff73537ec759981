//! From the text of `azure.json` to a configuration, for every command.

use std::sync::Arc;

use anyhow::{Context, Error, Result};
use azure::config::{ConfigError, Env};
use azure::{Config, Parsed};
use tracing::warn;

use super::source::{Source, Version};

impl Source {
    /// Reads a version of this source with the process's environment. An error names the source.
    pub fn parse(&self, version: Version) -> Result<Parsed> {
        self.parse_with(version, Config::parse)
    }

    /// The same with another of [`Config`]'s parsers.
    pub fn parse_with(
        &self,
        version: Version,
        parser: impl FnOnce(&[u8], Env<'_>) -> Result<Parsed, ConfigError>,
    ) -> Result<Parsed> {
        let parsed = version.map_err(Error::msg).and_then(|text| Ok(parser(&text, &environment)?));
        parsed.with_context(|| format!("cannot use {self}"))
    }

    /// Reads the credential anew for each login. A Secret needs `client`.
    pub fn credentials(
        &self,
        client: Option<kube::Client>,
        parser: fn(&[u8], Env<'_>) -> Result<Parsed, ConfigError>,
    ) -> arm::CredentialSource {
        let source = self.clone();
        Arc::new(move || {
            let (source, client) = (source.clone(), client.clone());
            Box::pin(async move {
                let parsed = source.parse_with(source.read(client).await, parser);
                let unread = |error: &Error| warn!("logging in as at the start: {error:#}");
                parsed.inspect_err(unread).ok()?.config.credential
            })
        })
    }

    /// [`Source::parse`] for a process that logs the warnings.
    pub fn load(&self, version: Version) -> Result<Config> {
        Ok(log_warnings(self, self.parse(version)?))
    }
}

pub fn environment(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

pub fn log_warnings(source: impl std::fmt::Display, Parsed { config, warnings }: Parsed) -> Config {
    warnings.iter().for_each(|warning| warn!("{source}: {warning}"));
    config
}
