//! Seeing what a controller does to Kubernetes objects.

use std::fmt::Debug;

use anyhow::{Context, Result};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;

/// How many objects are created or deleted at a time.
pub const REQUESTS_AT_ONCE: usize = 20;

pub struct Changes<K>(BoxStream<'static, watcher::Result<Event<K>>>);

impl<K: Resource + Clone + DeserializeOwned + Debug + Send + 'static> Changes<K> {
    /// The changes from now on.
    pub async fn follow(api: Api<K>) -> Result<Self> {
        let mut events = watcher(api, watcher::Config::default()).boxed();
        while !matches!(events.try_next().await?, Some(Event::InitDone) | None) {}
        Ok(Self(events))
    }

    /// The next object that changed, and whether it is gone. It is safe to cancel.
    pub async fn next(&mut self) -> Result<(K, bool)> {
        loop {
            match self.0.try_next().await?.context("the watch ended")? {
                Event::Apply(object) | Event::InitApply(object) => return Ok((object, false)),
                Event::Delete(object) => return Ok((object, true)),
                Event::Init | Event::InitDone => {}
            }
        }
    }
}
