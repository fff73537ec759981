//! The instance metadata service, which tells a machine about itself and needs no credentials.

use std::net::IpAddr;
use std::sync::Arc;

use azure::model::ScheduledEvent;
use azure::{Name, ResourceId};
use http::{Method, StatusCode};
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};

use crate::endpoint::Endpoint;
use crate::wire::{Request, Wire};
use crate::{HttpTransport, Result, Transport};

const EVENTS: (&str, &str) = ("metadata/scheduledevents", "2020-07-01");

#[derive(Clone)]
pub struct Metadata {
    endpoint: Endpoint,
    wire: Wire,
}

impl Metadata {
    /// `endpoint` is what precedes `/metadata/`. No proxy is ever used.
    pub fn new(endpoint: &str) -> Result<Self> {
        let secure = Endpoint::new(endpoint).is_ok_and(|url| url.base().scheme() == "https");
        // Plain HTTP must work on an image that has no certificates.
        let transport = if secure { HttpTransport::new() } else { HttpTransport::trusting("") };
        Self::with_transport(endpoint, Arc::new(transport?))
    }

    pub fn with_transport(endpoint: &str, transport: Arc<dyn Transport>) -> Result<Self> {
        let endpoint =
            Endpoint::new(endpoint).map_err(|e| e.during("instance metadata endpoint"))?;
        Ok(Self { endpoint, wire: Wire::new(transport, None)? })
    }

    pub async fn instance(&self) -> Result<Instance> {
        self.read("metadata/instance", "2021-10-01").await
    }

    /// `None` if the machine is behind no Standard load balancer.
    pub async fn load_balancer(&self) -> Result<Option<LoadBalancer>> {
        #[derive(Deserialize)]
        struct Reply {
            loadbalancer: Option<LoadBalancer>,
        }
        match self.read::<Reply>("metadata/loadbalancer", "2020-10-01").await {
            Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => Ok(None),
            reply => Ok(reply?.loadbalancer),
        }
    }

    /// The events of this machine and of its neighbours. The first call turns the service on.
    pub async fn scheduled_events(&self) -> Result<Vec<ScheduledEvent>> {
        #[derive(Deserialize)]
        struct Reply {
            #[serde(rename = "Events")]
            events: Vec<ScheduledEvent>,
        }
        Ok(self.read::<Reply>(EVENTS.0, EVENTS.1).await?.events)
    }

    /// Lets the event start now, on every machine that it names.
    pub async fn approve_event(&self, id: &str) -> Result<()> {
        let url = self.endpoint.url(EVENTS.0, &[("api-version", EVENTS.1)])?;
        let body = serde_json::json!({"StartRequests": [{"EventId": id}]}).to_string();
        let mut request = Request::metadata(url).body("application/json", body.into());
        request.method = Method::POST;
        self.wire.fetch(&request).await.map(drop).map_err(|error| error.during(EVENTS.0))
    }

    async fn read<T: DeserializeOwned>(&self, path: &str, version: &str) -> Result<T> {
        let url = self.endpoint.url(path, &[("api-version", version), ("format", "json")])?;
        let reply = self.wire.fetch_retrying(&Request::metadata(url), &[StatusCode::GONE]).await;
        reply.and_then(|reply| reply.json()).map_err(|error| error.during(path))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Instance {
    pub compute: Compute,
    #[serde(default)]
    pub network: Network,
}

/// What the service does not know is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Compute {
    pub name: Name,
    pub resource_id: ResourceId,
    pub subscription_id: Name,
    pub resource_group_name: Name,
    pub vm_scale_set_name: Name,
    pub az_environment: Name,
    pub location: Name,
    pub zone: String,
    pub vm_size: Name,
    pub os_type: Name,
    pub platform_fault_domain: String,
    pub platform_sub_fault_domain: String,
    pub tags_list: Vec<Tag>,
    pub storage_profile: Storage,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Storage {
    pub data_disks: Vec<DataDisk>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DataDisk {
    pub name: Name,
    pub create_option: Name,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Tag {
    pub name: Name,
    pub value: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Network {
    #[serde(rename = "interface")]
    pub interfaces: Vec<Interface>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Interface {
    pub ipv4: Family,
    pub ipv6: Family,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Family {
    #[serde(rename = "ipAddress")]
    pub addresses: Vec<Address>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Address {
    #[serde(rename = "privateIpAddress", deserialize_with = "address")]
    pub private: Option<IpAddr>,
    #[serde(rename = "publicIpAddress", alias = "frontendIpAddress", deserialize_with = "address")]
    pub public: Option<IpAddr>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct LoadBalancer {
    /// The machine's own public addresses, each with the private one that it leads to.
    #[serde(rename = "publicIpAddresses")]
    pub addresses: Vec<Address>,
}

/// A missing address is empty text, and IPv6 may come in brackets.
fn address<'de, D: Deserializer<'de>>(input: D) -> std::result::Result<Option<IpAddr>, D::Error> {
    match Option::<String>::deserialize(input)?.unwrap_or_default().trim_matches(['[', ']']) {
        "" => Ok(None),
        text => text.parse().map(Some).map_err(D::Error::custom),
    }
}
