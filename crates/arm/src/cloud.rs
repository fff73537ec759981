//! Where a cloud's ARM and login are.

use std::path::Path;

use azure::Config;
use azure::config::Cloud;
use serde_json::Value;

use crate::endpoint::Endpoint;
use crate::reply::{field, text};
use crate::wire::{Request, Wire};
use crate::{Error, Result};

pub struct Endpoints {
    pub arm: Endpoint,
    pub login: Endpoint,
    /// What a token for ARM is asked for.
    pub audience: String,
    /// What the host names of the cloud's container registries end in, without a leading dot.
    pub registry_suffix: Option<String>,
}

/// What one source says about a cloud.
#[derive(Default)]
struct Description {
    /// The URL and the audience, which only make sense together.
    arm: Option<(String, String)>,
    login: Option<String>,
    registry_suffix: Option<String>,
}

impl Endpoints {
    /// The environment file wins over the endpoint's metadata, and that over what is built in.
    pub async fn resolve(config: &Config, wire: &Wire) -> Result<Self> {
        let mut known = Description::default();
        if let Cloud::Stack { environment_file: Some(path) } = &config.cloud {
            let context = format!("AZURE_ENVIRONMENT_FILEPATH {}", path.display());
            known = from_file(path).await.map_err(|error| error.during(context))?;
        }
        if let Some(endpoint) = &config.resource_manager_endpoint
            && (known.arm.is_none() || known.login.is_none())
        {
            let described = from_endpoint(endpoint, &config.cloud, wire).await;
            known = known.or(described.map_err(|error| error.during("resourceManagerEndpoint"))?);
        } else {
            known = known.or(built_in(&config.cloud));
        }
        let lacks = |what| Error::refused(format!("cloud: nothing gives its {what}"));
        let (arm, audience) =
            known.arm.ok_or_else(|| lacks("resourceManagerEndpoint and tokenAudience"))?;
        let login = known.login.ok_or_else(|| lacks("login endpoint"))?;
        Ok(Self {
            arm: Endpoint::secure(&arm)
                .map_err(|error| error.during("the cloud's ARM endpoint"))?,
            login: Endpoint::secure(&login)
                .map_err(|error| error.during("the cloud's login endpoint"))?,
            audience,
            registry_suffix: known.registry_suffix.map(|it| it.trim_start_matches('.').to_owned()),
        })
    }
}

impl Description {
    fn or(self, other: Self) -> Self {
        Self {
            arm: self.arm.or(other.arm),
            login: self.login.or(other.login),
            registry_suffix: self.registry_suffix.or(other.registry_suffix),
        }
    }
}

fn built_in(cloud: &Cloud) -> Description {
    let (arm, login, audience, registry) = match cloud {
        Cloud::Unnamed | Cloud::Public => ("azure.com", "microsoftonline.com", "windows.net", "io"),
        Cloud::China => ("chinacloudapi.cn", "chinacloudapi.cn", "chinacloudapi.cn", "cn"),
        Cloud::UsGovernment => {
            ("usgovcloudapi.net", "microsoftonline.us", "usgovcloudapi.net", "us")
        }
        Cloud::Stack { .. } | Cloud::Other(_) => return Description::default(),
    };
    let audience = format!("https://management.core.{audience}/");
    Description {
        arm: Some((format!("https://management.{arm}"), audience)),
        login: Some(format!("https://login.{login}")),
        registry_suffix: Some(format!("azurecr.{registry}")),
    }
}

async fn from_file(path: &Path) -> Result<Description> {
    let content = tokio::fs::read_to_string(path).await.map_err(Error::refused)?;
    let file: Value =
        serde_json::from_str(content.trim_start_matches('\u{feff}')).map_err(Error::refused)?;
    let value = |key| text(&file, key).map(str::to_owned);
    Ok(Description {
        arm: value("resourceManagerEndpoint").zip(value("tokenAudience")),
        login: value("activeDirectoryEndpoint"),
        registry_suffix: value("containerRegistryDNSSuffix"),
    })
}

async fn from_endpoint(endpoint: &str, cloud: &Cloud, wire: &Wire) -> Result<Description> {
    let query = [("api-version", "2019-05-01")];
    let url = Endpoint::secure(endpoint)?.url("metadata/endpoints", &query)?;
    let entries = match wire.fetch(&Request::get(url)).await?.json()? {
        Value::Array(entries) => entries,
        entry => vec![entry],
    };
    let entry = choose(&entries, cloud).ok_or_else(|| {
        let names: Vec<_> = entries.iter().filter_map(|entry| text(entry, "name")).collect();
        Error::refused(format!("the key cloud names none of the clouds it describes: {names:?}"))
    })?;
    let authentication = field(entry, "authentication").unwrap_or(&Value::Null);
    let audience = field(authentication, "audiences").and_then(|all| all.get(0)?.as_str());
    // Azure Stack Hub leaves its own address out.
    let arm = text(entry, "resourceManager").unwrap_or(endpoint);
    Ok(Description {
        arm: audience.map(|audience| (arm.to_owned(), audience.to_owned())),
        login: text(authentication, "loginEndpoint").map(str::to_owned),
        registry_suffix: field(entry, "suffixes")
            .and_then(|all| text(all, "acrLoginServer"))
            .map(str::to_owned),
    })
}

fn choose<'a>(entries: &'a [Value], cloud: &Cloud) -> Option<&'a Value> {
    let is_named = |entry: &&Value| text(entry, "name").map(Cloud::named).as_ref() == Some(cloud);
    // A Hub calls itself by a name of its own.
    let any_will_do = matches!(cloud, Cloud::Unnamed | Cloud::Stack { .. });
    entries.iter().find(is_named).or(entries.first().filter(|_| any_will_do))
}
