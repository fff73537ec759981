//! A simulated Azure Resource Manager.

mod calls;
pub mod cluster;
mod faults;
mod server;
mod settings;

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use serde_json::Value;

pub use calls::{Call, CallKind};
pub use faults::{Effect, Fault};
pub use server::Server;
pub use settings::{Limits, Settings};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot seed {id}: {reason}")]
    Seed { id: String, reason: String },
    #[error("cannot listen on {address}")]
    Listen { address: SocketAddr, source: std::io::Error },
    #[error("cannot generate a certificate")]
    Certificate(#[from] rcgen::Error),
    #[error("cannot set up TLS")]
    Tls(#[from] rustls::Error),
}

/// Marks, as an extension, a 504 from [`Sim::handle`] that stands for no reply at all.
#[derive(Clone, Copy, Debug)]
pub struct LostReply;

/// The resources at the moment a write ended.
pub struct Snapshot<'a>(&'a BTreeMap<String, Value>);

impl Snapshot<'_> {
    pub fn get(&self, id: &str) -> Option<Value> {
        self.0.get(&id.to_lowercase()).cloned()
    }

    pub fn dump(&self) -> Vec<Value> {
        self.0.values().cloned().collect()
    }
}

type Observer = Box<dyn FnMut(&str, &Snapshot) + Send>;

#[derive(Default)]
struct State {
    settings: Settings,
    resources: BTreeMap<String, Value>,
    faults: Vec<Fault>,
    calls: Vec<Call>,
    observers: Vec<Observer>,
}

/// One simulated Azure. So far it only holds resources: every request is answered 501.
#[derive(Clone)]
pub struct Sim(Arc<Mutex<State>>);

impl Sim {
    pub fn new(settings: Settings) -> Self {
        Self(Arc::new(Mutex::new(State { settings, ..State::default() })))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn settings(&self) -> Settings {
        self.lock().settings.clone()
    }

    pub async fn handle(&self, _request: Request<Bytes>) -> Response<Bytes> {
        let mut response = Response::new(Bytes::new());
        *response.status_mut() = StatusCode::NOT_IMPLEMENTED;
        response
    }

    pub fn seed(&self, resources: impl IntoIterator<Item = Value>) -> Result<()> {
        for resource in resources {
            let missing = || Error::Seed { id: "a resource".into(), reason: "it has no ID".into() };
            let id = resource["id"].as_str().ok_or_else(missing)?.to_lowercase();
            self.lock().resources.insert(id, resource);
        }
        Ok(())
    }

    /// Returns whether the resource existed.
    pub fn remove(&self, id: &str) -> bool {
        self.lock().resources.remove(&id.to_lowercase()).is_some()
    }

    pub fn get(&self, id: &str) -> Option<Value> {
        Snapshot(&self.lock().resources).get(id)
    }

    pub fn dump(&self) -> Vec<Value> {
        Snapshot(&self.lock().resources).dump()
    }

    /// Returns whether the resource exists.
    pub fn edit(&self, id: &str, edit: impl FnOnce(&mut Value)) -> bool {
        self.lock().resources.get_mut(&id.to_lowercase()).map(edit).is_some()
    }

    pub fn calls(&self) -> Vec<Call> {
        self.lock().calls.clone()
    }

    pub fn clear_calls(&self) {
        self.lock().calls.clear();
    }

    pub fn is_idle(&self) -> bool {
        true
    }

    /// Calls `observer` with the written resource's ID and the state, each time a write ends.
    pub fn on_write(&self, observer: impl FnMut(&str, &Snapshot) + Send + 'static) {
        self.lock().observers.push(Box::new(observer));
    }

    pub fn inject(&self, fault: Fault) {
        self.lock().faults.push(fault);
    }

    pub fn clear_faults(&self) {
        self.lock().faults.clear();
    }

    /// Serves ARM and login over TLS at `address`, and instance metadata on a free loopback port.
    pub async fn serve(&self, address: SocketAddr) -> Result<Server> {
        self.serve_with_imds(address, (Ipv4Addr::LOCALHOST, 0).into()).await
    }

    pub async fn serve_with_imds(
        &self,
        address: SocketAddr,
        imds_address: SocketAddr,
    ) -> Result<Server> {
        Server::start(self, address, imds_address).await
    }
}
