//! Storage accounts, as far as unmanaged disks need them. `crate::blobs` serves their data.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::digest;
use serde_json::{Value, json};

use super::{ResourceType, Style};
use crate::exchange::{Outcome, Reply, Request};
use crate::id::Id;
use crate::index::{Holds, Role};
use crate::json::Json;
use crate::store::{Entry, Store};

pub const TYPE: &str = "Microsoft.Storage/storageAccounts";

/// The host in the URIs of an account's blobs. It resolves nowhere.
pub fn host(account: &str) -> String {
    format!("{account}.blob.sim.invalid")
}

pub fn named<'a>(store: &'a Store, account: &str) -> Option<&'a Id> {
    store.index.first_referrer(&Id::new(&host(account)), &[Role::DnsName])
}

pub fn key(account: &Id) -> digest::Digest {
    digest::digest(&digest::SHA512, account.key().as_bytes())
}

fn set_endpoint(body: &mut Value, url: String) {
    body.props().slot("primaryEndpoints").set("blob", url);
}

pub struct StorageAccount;

impl ResourceType for StorageAccount {
    fn name(&self) -> &'static str {
        TYPE
    }

    fn style(&self) -> Style {
        Style::Plain
    }

    fn newest_version(&self) -> &'static str {
        "2025-01-01"
    }

    fn longest_name(&self) -> usize {
        24
    }

    fn holds(&self, id: &Id, _body: &Value) -> Holds {
        let mut holds = Holds::default();
        holds.link(Role::DnsName, id, Id::new(&host(id.name())));
        holds
    }

    fn show(&self, _store: &Store, entry: &Entry, body: &mut Value) {
        body.props().set("provisioningState", entry.state.as_str());
        set_endpoint(body, format!("https://{}/", host(entry.id.name())));
    }

    /// A client is sent to the simulator itself.
    fn narrow(&self, request: &Request, body: &mut Value) {
        set_endpoint(body, format!("{}/blob/{}/", request.origin, body["name"].text()));
    }

    fn act(&self, _store: &mut Store, id: &Id, request: &Request) -> Outcome<Reply> {
        if request.route().last() != Some(&"listkeys") {
            return Err(request.not_allowed());
        }
        let key =
            json!({"keyName": "key1", "value": STANDARD.encode(key(id)), "permissions": "FULL"});
        Ok(Reply::ok(json!({"keys": [key]})))
    }
}
