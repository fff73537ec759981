//! How every request reaches the API server: with a deadline, and again if it fails on the way.
//!
//! Repeating a write is safe because each one names its object's version, creates a fixed name, or sets fixed values.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use http::header::RETRY_AFTER;
use http::{Request, Response, StatusCode, Uri};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::Bytes;
use kube::client::Body;
use kube::{Client, Config};
use tokio::time::{sleep, timeout};
use tower::BoxError;
use tracing::{debug, warn};

use super::vitals::count_request;

/// The time for a whole reply, by how many attempts went unanswered before. The last outlasts the API server's own 60 s.
const DEADLINES: [Duration; 3] =
    [Duration::from_secs(10), Duration::from_secs(30), Duration::from_secs(65)];
/// A busy server is alive, so it gets more attempts than one that does not answer.
const BUSY_RETRIES: u32 = 10;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// The API server is asked to end each watch after this. It sends a bookmark first, so the next watch needs no list.
const WATCH_LENGTH: Duration = Duration::from_secs(45);
/// A watch that outlives its length by this much has lost its connection.
const WATCH_GRACE: Duration = Duration::from_secs(5);

type Reply = Response<UnsyncBoxBody<Bytes, kube::Error>>;

/// Clones share one pool of connections.
#[derive(Clone)]
pub struct Connection {
    open: Arc<dyn Fn() -> kube::Result<Client> + Send + Sync>,
    pool: Arc<Mutex<Arc<Client>>>,
    /// The server's name and port, for the metrics.
    host: Arc<str>,
}

impl Connection {
    pub fn new(mut config: Config) -> Result<Self> {
        // The retries of `kube` can last for hours, and would pass neither the rate limit nor the leader's check.
        config.default_retry = false;
        let host = config.cluster_url.authority().map_or("", |it| it.as_str());
        let host = host.rsplit('@').next().unwrap_or_default().into();
        let opened = Self::opened_by(move || config.clone().try_into());
        Ok(Self { host, ..opened.context("cannot set up the Kubernetes client")? })
    }

    pub(super) fn opened_by(
        open: impl Fn() -> kube::Result<Client> + Send + Sync + 'static,
    ) -> kube::Result<Self> {
        Ok(Self {
            pool: Arc::new(Mutex::new(Arc::new(open()?))),
            open: Arc::new(open),
            host: "".into(),
        })
    }

    pub fn default_namespace(&self) -> String {
        self.pool().default_namespace().to_owned()
    }

    /// `admit` runs before each attempt, outside its deadline. Its value lives as long as the attempt, and its error ends the call.
    pub async fn send<Pass, Admission: Future<Output = Result<Pass, BoxError>>>(
        &self,
        request: Request<Body>,
        admit: impl Fn() -> Admission,
    ) -> Result<Reply, BoxError> {
        let (mut head, body) = request.into_parts();
        if is_watch(&head.uri) {
            head.uri = with_watch_length(&head.uri)?;
        }
        let (body, mut retries) = (body.collect_bytes().await?, Retries::default());
        loop {
            let pass = admit().await?;
            let request = Request::from_parts(head.clone(), Body::from(body.clone()));
            let result = self.attempt(request, retries.deadline()).await;
            drop(pass);
            count_request(&self.host, &head.method, result.as_ref().ok().map(Response::status));
            let Some(pause) = retries.pause_after(result.as_ref().ok()) else { return result };
            debug!(method = %head.method, path = head.uri.path(), ?pause, "repeating a request");
            sleep(pause).await;
        }
    }

    async fn attempt(&self, request: Request<Body>, limit: Duration) -> Result<Reply, BoxError> {
        let (client, uri) = (self.pool().clone(), request.uri().clone());
        let exchange = async {
            let (head, body) = client.send(request).await?.into_parts();
            let body = if is_watch(&uri) && head.status.is_success() {
                self.until_overdue(body, client.clone(), uri.clone())
            } else {
                Body::from(body.collect_bytes().await?).boxed_unsync()
            };
            Ok(Response::from_parts(head, body))
        };
        timeout(limit, exchange).await.unwrap_or_else(|_| {
            let problem = format!("the API server did not answer within {limit:?}");
            warn!(path = uri.path(), "{problem}");
            self.replace_pool(&client);
            Err(problem.into())
        })
    }

    /// Ends a watch as the server should have, so that the watcher resumes from the last version that it saw.
    fn until_overdue(
        &self,
        events: Body,
        client: Arc<Client>,
        uri: Uri,
    ) -> UnsyncBoxBody<Bytes, kube::Error> {
        let (connection, deadline) = (self.clone(), sleep(WATCH_LENGTH + WATCH_GRACE));
        let overdue = async move {
            deadline.await;
            warn!(path = uri.path(), "a watch has lost its connection: resuming it");
            connection.replace_pool(&client);
        };
        StreamBody::new(BodyStream::new(events).take_until(overdue)).boxed_unsync()
    }

    /// Whatever silenced one connection has probably silenced the idle ones too, and each would cost a deadline.
    fn replace_pool(&self, silent: &Arc<Client>) {
        let mut pool = self.pool();
        if Arc::ptr_eq(&pool, silent) {
            match (self.open)() {
                Ok(client) => *pool = Arc::new(client),
                Err(error) => warn!(%error, "cannot set up a new Kubernetes client"),
            }
        }
    }

    fn pool(&self) -> MutexGuard<'_, Arc<Client>> {
        self.pool.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The failed attempts of one call.
#[derive(Default)]
struct Retries {
    unanswered: usize,
    busy: u32,
}

impl Retries {
    fn deadline(&self) -> Duration {
        DEADLINES[self.unanswered.min(DEADLINES.len() - 1)]
    }

    /// How long to wait before another attempt, or `None` if the call ends with this one.
    fn pause_after<B>(&mut self, reply: Option<&Response<B>>) -> Option<Duration> {
        let Some(reply) = reply else {
            self.unanswered += 1;
            return (self.unanswered < DEADLINES.len()).then_some(FIRST_PAUSE);
        };
        let is_busy = matches!(
            reply.status(),
            StatusCode::TOO_MANY_REQUESTS
                | StatusCode::SERVICE_UNAVAILABLE
                | StatusCode::GATEWAY_TIMEOUT
        );
        if !is_busy || self.busy == BUSY_RETRIES {
            return None;
        }
        self.busy += 1;
        let asked = reply.headers().get(RETRY_AFTER).and_then(|it| it.to_str().ok()?.parse().ok());
        let asked = Duration::from_secs(asked.unwrap_or(0)).min(LONGEST_PAUSE);
        Some(reconcile::backoff(FIRST_PAUSE, self.busy, LONGEST_PAUSE).max(asked))
    }
}

pub fn is_watch(uri: &Uri) -> bool {
    uri.query().is_some_and(|query| query.split('&').any(|pair| pair == "watch=true"))
}

fn with_watch_length(uri: &Uri) -> Result<Uri, BoxError> {
    let pairs = uri.query().unwrap_or_default().split('&');
    let others = Vec::from_iter(pairs.filter(|pair| !pair.starts_with("timeoutSeconds=")));
    let seconds = WATCH_LENGTH.as_secs();
    Ok(format!("{}?{}&timeoutSeconds={seconds}", uri.path(), others.join("&")).parse()?)
}
