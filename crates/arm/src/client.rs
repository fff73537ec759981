//! Reads and writes.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use azure::config::Cloud;
use azure::{Config, Listed, ResourceId};
use http::header::{IF_MATCH, IF_NONE_MATCH};
use http::{HeaderValue, Method};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};
use url::Url;

use crate::auth::{Auth, CredentialSource};
use crate::budget::{Budget, Priority};
use crate::cloud::Endpoints;
use crate::endpoint::Endpoint;
use crate::operation::{self, Monitor, Progress, Start};
use crate::pipeline::Pipeline;
use crate::reply::Reply;
use crate::target::{Dialect, Target};
use crate::wire::{Request, Wire};
use crate::{Error, ErrorKind, HttpTransport, Metrics, Result, Transport};

const MAX_PAGES: usize = 10_000;
/// Each of them has had its own retries.
const MAX_FAILED_POLLS: u32 = 3;

/// Whether this process may write now.
pub type WriteGate = Arc<dyn Fn() -> bool + Send + Sync>;

#[derive(Clone)]
pub struct Options {
    pub metrics: Metrics,
    /// Asked right before each write leaves, retries included.
    pub write_gate: Option<WriteGate>,
    /// Replaces the network, for login and metadata too.
    pub transport: Option<Arc<dyn Transport>>,
    /// Asked before each login, so that a rotated secret needs no restart.
    pub credential_source: Option<CredentialSource>,
    /// How long to follow an accepted write before its outcome counts as unknown.
    pub operation_timeout: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            metrics: Metrics::default(),
            write_gate: None,
            transport: None,
            credential_source: None,
            operation_timeout: Duration::from_secs(15 * 60),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Condition {
    /// The resource still has this ETag.
    IfMatch(String),
    /// The resource does not exist.
    IfAbsent,
    Always,
}

/// Clones share one budget, one set of tokens and one pool of connections.
///
/// A write returns when Azure's operation has ended, and does not read the result. Dropping its
/// future stops the waiting, not the operation.
#[derive(Clone)]
pub struct Client {
    shared: Arc<Shared>,
    priority: Priority,
}

struct Shared {
    arm: Endpoint,
    dialect: Dialect,
    pipeline: Pipeline,
    operation_timeout: Duration,
    minimum_retry_after: Option<Duration>,
}

impl Client {
    /// Finds the cloud's endpoints. The first login waits for the first request.
    pub async fn connect(config: &Config, options: Options) -> Result<Self> {
        let Options { metrics, write_gate, transport, credential_source, operation_timeout } =
            options;
        let transport = match transport {
            Some(transport) => transport,
            None => Arc::new(HttpTransport::new()?),
        };
        let wire = Wire::new(transport, config.user_agent.as_deref())?;
        let endpoints = Endpoints::resolve(config, &wire).await?;
        let auth = Auth::new(config, credential_source, &endpoints, &wire).await?;
        tracing::info!(arm = %endpoints.arm, login = %endpoints.login, "Azure endpoints");
        for (key, value) in config.pacing.in_force() {
            tracing::info!(key, value, "pacing setting in force");
        }
        let hourly =
            matches!(config.cloud, Cloud::China | Cloud::UsGovernment) || config.azure_stack;
        let (budget, backoff) = (Budget::new(&config.pacing, hourly), config.pacing.backoff);
        let shared = Shared {
            arm: endpoints.arm,
            dialect: Dialect::of(config),
            pipeline: Pipeline { wire, auth, budget, backoff, metrics, write_gate },
            operation_timeout,
            minimum_retry_after: config.pacing.minimum_retry_after,
        };
        Ok(Self { shared: Arc::new(shared), priority: Priority::Normal })
    }

    /// A handle whose reads leave a reserve in each bucket and let other requests go first.
    pub fn background(&self) -> Self {
        Self { shared: self.shared.clone(), priority: Priority::Background }
    }

    /// A handle whose requests go ahead of all that wait for the budget.
    pub fn urgent(&self) -> Self {
        Self { shared: self.shared.clone(), priority: Priority::Urgent }
    }

    /// Only reads are ever in the background.
    fn write_priority(&self) -> Priority {
        if self.priority == Priority::Urgent { Priority::Urgent } else { Priority::Normal }
    }

    pub async fn get<T: DeserializeOwned>(&self, id: &ResourceId) -> Result<T> {
        self.get_at(id.as_str(), &[]).await
    }

    /// `path` and `query` are plain text. An `api-version` in `query` replaces the usual one.
    pub async fn get_at<T: DeserializeOwned>(
        &self,
        path: &str,
        query: &[(&str, &str)],
    ) -> Result<T> {
        let read = async { self.read(self.url(path, query)?).await?.json() };
        read.await.map_err(during(&Method::GET, path))
    }

    /// Every page or an error, never a part of the list. An item that is no `T` spoils no other.
    pub async fn list<T: DeserializeOwned>(
        &self,
        path: &str,
        query: &[(&str, &str)],
    ) -> Result<Listed<T>> {
        self.read_pages(path, query).await.map_err(during(&Method::GET, path))
    }

    pub async fn put(
        &self,
        id: &ResourceId,
        body: &impl Serialize,
        condition: Condition,
    ) -> Result<()> {
        self.write(Method::PUT, id.as_str(), json(body)?, condition).await.map(drop)
    }

    /// Like [`Client::put`], but only the body's text is kept while the write waits and runs.
    pub fn put_owned(
        &self,
        id: ResourceId,
        body: &Value,
        condition: Condition,
    ) -> impl Future<Output = Result<()>> + use<> {
        let (client, body) = (self.clone(), json(body));
        async move { client.write(Method::PUT, id.as_str(), body?, condition).await.map(drop) }
    }

    pub async fn patch(
        &self,
        id: &ResourceId,
        body: &impl Serialize,
        condition: Condition,
    ) -> Result<()> {
        self.write(Method::PATCH, id.as_str(), json(body)?, condition).await.map(drop)
    }

    /// A resource that is already gone counts as deleted.
    pub async fn delete(&self, id: &ResourceId, condition: Condition) -> Result<()> {
        match self.write(Method::DELETE, id.as_str(), None, condition).await {
            Err(error) if error.kind() != ErrorKind::Missing => Err(error),
            _ => Ok(()),
        }
    }

    /// Runs an action and returns its output, or null. Pass `&()` for no body.
    ///
    /// Unlike other writes, it is not sent again after an attempt whose outcome is unknown.
    pub async fn post(
        &self,
        id: &ResourceId,
        action: &str,
        body: &impl Serialize,
    ) -> Result<Value> {
        self.write(Method::POST, &format!("{id}/{action}"), json(body)?, Condition::Always).await
    }

    /// Like [`Client::put`], but returns as soon as Azure has accepted the write.
    pub async fn start_put(
        &self,
        id: &ResourceId,
        body: &impl Serialize,
        condition: Condition,
    ) -> Result<Operation> {
        self.start(Method::PUT, id.as_str(), &[], json(body)?, condition).await
    }

    /// Likewise for [`Client::post`].
    pub async fn start_post(
        &self,
        id: &ResourceId,
        action: &str,
        query: &[(&str, &str)],
        body: &impl Serialize,
    ) -> Result<Operation> {
        let path = format!("{id}/{action}");
        self.start(Method::POST, &path, query, json(body)?, Condition::Always).await
    }

    /// Likewise for [`Client::delete`], except that a missing resource may be an error.
    pub async fn start_delete(&self, id: &ResourceId) -> Result<Operation> {
        self.start(Method::DELETE, id.as_str(), &[], None, Condition::Always).await
    }

    /// Follows a PUT whose reply was lost, by the state of its resource.
    pub async fn rejoin(&self, id: &ResourceId) -> Result<Operation> {
        self.start(Method::GET, id.as_str(), &[], None, Condition::Always).await
    }

    pub(crate) fn pipeline(&self) -> &Pipeline {
        &self.shared.pipeline
    }

    fn url(&self, path: &str, query: &[(&str, &str)]) -> Result<Url> {
        let mut query = query.to_vec();
        if !query.iter().any(|(name, _)| *name == "api-version") {
            let version = Target::of(path).api_version(self.shared.dialect);
            let unknown = || Error::refused("no API version is known for this resource type");
            query.push(("api-version", version.ok_or_else(unknown)?));
        }
        self.shared.arm.url(path, &query)
    }

    async fn read(&self, url: Url) -> Result<Reply> {
        self.shared.pipeline.send(&Request::get(url), self.priority).await
    }

    async fn read_pages<T: DeserializeOwned>(
        &self,
        path: &str,
        query: &[(&str, &str)],
    ) -> Result<Listed<T>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Page<T> {
            value: Vec<T>,
            next_link: Option<String>,
        }
        let mut listed = Listed::default();
        let mut followed = HashSet::new();
        let mut reply = self.read(self.url(path, query)?).await?;
        loop {
            let next_link = match reply.json::<Page<T>>() {
                Ok(page) => {
                    listed.items.extend(page.value);
                    page.next_link
                }
                // Plain values take several times the memory, so only such a page is read as those.
                Err(_) => {
                    let page: Page<Value> = reply.json()?;
                    page.value.iter().for_each(|item| listed.push(item));
                    page.next_link
                }
            };
            let Some(link) = next_link.filter(|link| !link.is_empty()) else {
                listed.unreadable.iter().for_each(|item| tracing::warn!(path, "{item}"));
                return Ok(listed);
            };
            let url = self.shared.arm.link(&link)?;
            if !followed.insert(link) || followed.len() >= MAX_PAGES {
                return Err(Error::unavailable("the pages never end"));
            }
            reply = self.read(url).await.map_err(|error| match error.kind() {
                // An expired link is no evidence that the collection is gone.
                ErrorKind::Missing => error.with_kind(ErrorKind::Unavailable),
                _ => error,
            })?;
        }
    }

    async fn write(
        &self,
        method: Method,
        path: &str,
        body: Option<Vec<u8>>,
        condition: Condition,
    ) -> Result<Value> {
        self.start(method, path, &[], body, condition).await?.finish().await
    }

    async fn start(
        &self,
        method: Method,
        path: &str,
        query: &[(&str, &str)],
        body: Option<Vec<u8>>,
        condition: Condition,
    ) -> Result<Operation> {
        let start = async {
            let mut request =
                condition.apply(Request::new(method.clone(), self.url(path, query)?))?;
            if let Some(body) = body {
                request = request.body("application/json", body.into());
            }
            let started = Instant::now();
            let reply = self.shared.pipeline.send(&request, self.write_priority()).await?;
            Ok(Operation { client: self.clone(), path: path.to_owned(), request, reply, started })
        };
        start.await.map_err(during(&method, path))
    }

    async fn finish(&self, request: Request, reply: Reply) -> Result<Value> {
        let (monitor, url) = match operation::start(&request.method, &reply)? {
            Start::Done(output) => return Ok(output),
            Start::Poll(monitor, Some(link)) => (monitor, self.shared.arm.link(link)?),
            Start::Poll(monitor, None) => (monitor, request.url.clone()),
        };
        let (hint, limit) = (reply.retry_after(), self.shared.operation_timeout);
        // Both bodies can be megabytes, and the wait can be minutes.
        drop((request, reply));
        timeout(limit, self.poll(monitor, Request::get(url), hint)).await.unwrap_or_else(|_| {
            Err(Error::unavailable(format!("the operation is still running after {limit:?}")))
        })
    }

    async fn poll(
        &self,
        monitor: Monitor,
        request: Request,
        mut hint: Option<Duration>,
    ) -> Result<Value> {
        let accepted = Instant::now();
        let mut failures = 0;
        loop {
            let wait = hint.max(hint.and(self.shared.minimum_retry_after));
            sleep(operation::poll_delay(accepted.elapsed(), wait)).await;
            let poll = self.shared.pipeline.send(&request, self.write_priority()).await;
            match operation::progress(monitor, &poll) {
                Progress::Running => failures = 0,
                Progress::Done(output) => return Ok(output),
                Progress::Failed(error) => return Err(error),
                Progress::Unknown(_) if failures + 1 < MAX_FAILED_POLLS => failures += 1,
                Progress::Unknown(error) => {
                    let unknown = error.with_kind(ErrorKind::Unavailable);
                    return Err(unknown.during("cannot follow the operation"));
                }
            }
            hint = poll.map_or_else(|error| error.retry_after(), |reply| reply.retry_after());
        }
    }
}

/// A write that Azure has accepted.
#[must_use]
pub struct Operation {
    client: Client,
    path: String,
    request: Request,
    reply: Reply,
    started: Instant,
}

impl Operation {
    /// Waits for its end, and returns an action's output.
    pub async fn finish(self) -> Result<Value> {
        let Self { client, path, request, reply, started } = self;
        let method = request.method.clone();
        let outcome = client.finish(request, reply).await;
        let recorder = client.shared.pipeline.metrics.of(&method, &Target::of(&path));
        recorder.operation(started.elapsed());
        outcome.inspect_err(|error| recorder.error(error)).map_err(during(&method, &path))
    }
}

impl Condition {
    fn apply(self, request: Request) -> Result<Request> {
        Ok(match self {
            Self::IfMatch(etag) => request.header(IF_MATCH, etag.parse().map_err(Error::refused)?),
            Self::IfAbsent => request.header(IF_NONE_MATCH, HeaderValue::from_static("*")),
            Self::Always => request,
        })
    }
}

fn json(body: &impl Serialize) -> Result<Option<Vec<u8>>> {
    let bytes = serde_json::to_vec(body).map_err(Error::refused)?;
    Ok((bytes != b"null").then_some(bytes))
}

/// Names the request in an error, without the subscription, group and provider.
fn during<'a>(method: &'a Method, path: &'a str) -> impl Fn(Error) -> Error + 'a {
    move |error| error.during(format!("{method} {}", path.splitn(8, '/').nth(7).unwrap_or(path)))
}
