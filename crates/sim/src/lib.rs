//! A simulated Azure Resource Manager (ARM), with login and instance metadata.
//!
//! It works on plain JSON and shares no model with Lazuli's client, so one mistake cannot hide in both. Use it in
//! process through [`Sim::handle`], or on a socket through [`Sim::serve`]. `docs/simulator.md` lists its behaviour.

mod actions;
mod agent_pools;
mod azure;
mod blobs;
mod calls;
mod clock;
pub mod cluster;
mod control;
mod deployments;
mod events;
mod exchange;
mod faults;
mod groups;
mod id;
mod imds;
mod index;
mod json;
mod locks;
mod login;
mod migration;
mod operations;
mod outbound;
mod permissions;
mod policy;
mod providers;
mod reads;
mod registry;
mod render;
mod rival;
mod seeding;
mod server;
mod settings;
mod skus;
mod store;
mod throttle;
mod types;
mod usages;
mod writes;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use serde_json::Value;

use azure::Azure;
pub use calls::{Call, CallKind};
pub use events::ScheduledEvent;
pub use faults::{Effect, Fault};
use id::Id;
pub use permissions::Usage;
pub use registry::DOMAIN as REGISTRY_DOMAIN;
pub use server::Server;
pub use settings::{Leftovers, Limits, Settings};
pub use skus::Size;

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

/// What is in effect at the moment a write ends: a resource with a running operation shows as it was before it.
pub struct Snapshot<'a>(&'a store::Store);

impl Snapshot<'_> {
    pub fn get(&self, id: &str) -> Option<Value> {
        render::settled(self.0, self.0.get(&Id::new(id))?)
    }

    pub fn dump(&self) -> Vec<Value> {
        self.0.entries().filter_map(|entry| render::settled(self.0, entry)).collect()
    }

    /// Each resource's ID, and a number that moves when it changes. Its back-references may change without that.
    pub fn revisions(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.entries().map(|entry| (entry.id.as_str(), entry.revision))
    }
}

/// One simulated Azure. Clones share it.
#[derive(Clone)]
pub struct Sim(Arc<Mutex<Azure>>);

impl Sim {
    pub fn new(settings: Settings) -> Self {
        Self(Arc::new(Mutex::new(Azure::new(settings))))
    }

    fn lock(&self) -> MutexGuard<'_, Azure> {
        // Only a caller's closure can panic under the lock, and those run between changes.
        let mut azure = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        azure.advance();
        azure
    }

    pub fn settings(&self) -> Settings {
        self.lock().settings.clone()
    }

    /// Changes the settings for the requests that follow.
    pub fn configure(&self, change: impl FnOnce(&mut Settings)) {
        change(&mut self.lock().settings);
    }

    /// Answers one request. Links in the reply use the scheme and host that the request named.
    pub async fn handle(&self, request: http::Request<Bytes>) -> http::Response<Bytes> {
        let (response, delay) = self.lock().answer(&exchange::Request::new(request));
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        response
    }

    /// A valid access token, without logging in.
    pub fn token(&self) -> String {
        self.lock().issue_token("local")
    }

    /// Invalidates every token issued so far.
    pub fn revoke_tokens(&self) {
        self.lock().tokens.revoke_all();
    }

    /// Puts resources in unchecked and without defaults, replacing those with the same IDs and creating their groups.
    /// Back-references are not taken from them: they always follow from the other resources.
    pub fn seed(&self, resources: impl IntoIterator<Item = Value>) -> Result<()> {
        let resources = resources.into_iter().collect();
        seeding::seed(&mut self.lock().store, resources)
    }

    /// Removes a group, resource or child at once, with all below it. Returns whether it existed.
    pub fn remove(&self, id: &str) -> bool {
        let azure = &mut *self.lock();
        seeding::remove(&mut azure.store, &azure.settings, &Id::new(id))
    }

    /// Evicts a spot machine: by its policy it is deleted or deallocated. Returns whether it is one.
    pub fn evict(&self, id: &str) -> bool {
        let azure = &mut *self.lock();
        actions::evict(&mut azure.store, &azure.settings, &Id::new(id)).is_ok()
    }

    /// A resource or child as GET shows it, a machine with its instance view.
    pub fn get(&self, id: &str) -> Option<Value> {
        self.lock().shown(&Id::new(id))
    }

    /// Whether a VM or instance can reach the Internet over IPv4, or `None` if it does not exist.
    pub fn has_outbound_access(&self, machine: &str) -> Option<bool> {
        let azure = self.lock();
        outbound::has_access(&azure.store, &azure.settings, &Id::new(machine))
    }

    /// Every resource as [`Sim::get`] shows it, ordered by ID. To stay cheap it lists a pool's NIC members only once.
    pub fn dump(&self) -> Vec<Value> {
        let store = &self.lock().store;
        store.entries().map(|entry| render::resource(store, entry)).collect()
    }

    /// Every resource as the last write that ended left it. See [`Snapshot`].
    pub fn settled(&self) -> Vec<Value> {
        Snapshot(&self.lock().store).dump()
    }

    /// Shows `look` what is in effect. `look` must not call the simulator.
    pub fn inspect<T>(&self, look: impl FnOnce(&Snapshot) -> T) -> T {
        look(&Snapshot(&self.lock().store))
    }

    /// Changes a resource or child as someone else would, unchecked, and moves its ETag. Returns whether it exists.
    /// `edit` must not call the simulator.
    pub fn edit(&self, id: &str, edit: impl FnOnce(&mut Value)) -> bool {
        seeding::edit(&mut self.lock().store, &Id::new(id), edit)
    }

    pub fn calls(&self) -> Vec<Call> {
        self.lock().calls.iter().cloned().collect()
    }

    pub fn call_count(&self) -> usize {
        self.lock().calls.len()
    }

    pub fn clear_calls(&self) {
        self.lock().calls.clear();
    }

    /// Whether no operation is running.
    pub fn is_idle(&self) -> bool {
        self.lock().operations.is_idle()
    }

    /// Calls `observer` with the written resource's ID and the state, for each write that ends, in order.
    ///
    /// Operations end when the simulator is next used, so call [`Sim::is_idle`] before judging what was observed.
    /// `observer` must not call the simulator. Behind a [`Server`] its panic only closes a connection: collect
    /// findings instead.
    pub fn on_write(&self, observer: impl FnMut(&str, &Snapshot) + Send + 'static) {
        self.lock().observers.push(Box::new(observer));
    }

    pub fn inject(&self, fault: Fault) {
        self.lock().faults.add(fault);
    }

    pub fn clear_faults(&self) {
        self.lock().faults.clear();
    }

    /// Instance metadata lists the event until [`Sim::end_events`].
    pub fn schedule(&self, event: ScheduledEvent) {
        let mut azure = self.lock();
        let now = azure.clock.now();
        azure.events.schedule(event, now);
    }

    pub fn end_events(&self) {
        self.lock().events.end_all();
    }

    /// Serves ARM, login and `/sim/` over TLS at `address`, and instance metadata on a free loopback port.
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
