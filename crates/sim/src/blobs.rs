//! The blobs behind unmanaged disks. They are kept as resources below their account.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::Method;
use ring::hmac;
use serde_json::{Value, json};

use crate::azure::Azure;
use crate::exchange::{Reply, Request};
use crate::id::Id;
use crate::index::Role;
use crate::json::Json;
use crate::store::{SUCCEEDED, Store};
use crate::types::storage_account;

/// The headers that Shared Key signs by position.
const STANDARD_HEADERS: [&str; 11] = [
    "content-encoding",
    "content-language",
    "content-length",
    "content-md5",
    "content-type",
    "date",
    "if-modified-since",
    "if-match",
    "if-none-match",
    "if-unmodified-since",
    "range",
];

/// `path` is the container, a slash and the blob's name.
pub fn resource(account: &Id, path: &str) -> Value {
    let (container, name) = path.split_once('/').unwrap_or((path, "-"));
    let container = account.join("blobServices/default").child("containers", container);
    let id = container.child("blobs", &name.replace('/', "%2F"));
    let uri = format!("https://{}/{path}", storage_account::host(account.name()));
    json!({"id": id.as_str(), "name": name, "properties": {"uri": uri}})
}

/// Makes the blob of a VM's unmanaged OS disk, if its account exists.
pub fn make_os_disk(store: &mut Store, vm: &Id) {
    let blob = store.get(vm).and_then(|vm| {
        let uri = vm.body.prop("storageProfile")["osDisk"]["vhd"]["uri"].as_str()?;
        let (host, path) = uri.strip_prefix("https://")?.split_once('/')?;
        let blob = resource(storage_account::named(store, host.split('.').next()?)?, path);
        Some((blob.id()?, blob))
    });
    if let Some((id, blob)) = blob {
        store.insert(&id, blob, SUCCEEDED);
    }
}

fn refuse(status: u16, code: &str) -> Reply {
    Reply::empty(status).header("x-ms-error-code", Some(code.into()))
}

impl Azure {
    /// Serves `/blob/ACCOUNT/CONTAINER/NAME`.
    pub fn blob(&mut self, request: &Request) -> Reply {
        let parts: Vec<_> = request.path.as_str().splitn(4, '/').collect();
        let [_, _, account, path] = parts[..] else { return refuse(400, "InvalidUri") };
        let account = storage_account::named(&self.store, account);
        let Some(account) = account.filter(|account| is_signed(request, account)) else {
            return refuse(403, "AuthenticationFailed");
        };
        let Some(entry) = resource(account, path).id().and_then(|id| self.store.get(&id)) else {
            return refuse(404, "BlobNotFound");
        };
        let (id, uri) = (entry.id.clone(), Id::new(entry.body.prop("uri").text()));
        if request.method != Method::DELETE {
            return refuse(405, "UnsupportedHttpVerb");
        }
        if self.store.index.first_referrer(&uri, &[Role::Disk]).is_some() {
            return refuse(412, "LeaseIdMissing");
        }
        self.store.remove(&id);
        self.notify(&id);
        Reply::empty(202)
    }
}

fn is_signed(request: &Request, account: &Id) -> bool {
    let mut lines = vec![request.method.to_string()];
    lines.extend(STANDARD_HEADERS.map(|name| match request.header(name).unwrap_or_default() {
        "0" if name == "content-length" => String::new(),
        value => value.to_owned(),
    }));
    let mut own: Vec<_> = request.header_names().filter(|name| name.starts_with("x-ms-")).collect();
    own.sort_unstable();
    lines.extend(
        own.iter().map(|name| format!("{name}:{}", request.header(name).unwrap_or_default())),
    );
    lines.push(format!("/{}{}", account.name(), request.uri.path()));
    let mut query: Vec<_> =
        request.query.0.iter().map(|(name, value)| format!("{name}:{value}")).collect();
    query.sort();
    lines.extend(query);

    let key = hmac::Key::new(hmac::HMAC_SHA256, storage_account::key(account).as_ref());
    let signature = STANDARD.encode(hmac::sign(&key, lines.join("\n").as_bytes()));
    own.contains(&"x-ms-date")
        && own.contains(&"x-ms-version")
        && request.header("authorization")
            == Some(&format!("SharedKey {}:{signature}", account.name()))
}
