//! Clients for the Kubernetes API.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use http::header::USER_AGENT;
use http::{HeaderValue, Method, Request, Uri};
use k8s_openapi::api::core::v1::Node;
use kube::api::{Api, ListParams};
use kube::client::Body;
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use kube::{Client, Config};
use tokio::time::{Instant, sleep, timeout};
use tower::BoxError;
use tracing::info;

use super::connection::{Connection, is_watch};
use super::gate::Gate;
use super::pace::{Pace, Rate};

/// With neither a kubeconfig nor a master, the pod's ServiceAccount is used.
#[derive(Clone, Debug, PartialEq)]
pub struct KubeSettings {
    pub kubeconfig: Option<PathBuf>,
    /// Overrides the kubeconfig's server.
    pub master: Option<Uri>,
    pub rate: Option<Rate>,
}

pub async fn connect(settings: &KubeSettings) -> Result<Connection> {
    open(config(settings).await?)
}

/// A connection that shows no credential, not even a client certificate.
pub async fn connect_anonymously(settings: &KubeSettings) -> Result<Connection> {
    let mut config = config(settings).await?;
    config.auth_info = Default::default();
    open(config)
}

async fn config(settings: &KubeSettings) -> Result<Config> {
    let mut config = match (&settings.kubeconfig, &settings.master) {
        (Some(path), _) => {
            from_file(path).await.with_context(|| format!("--kubeconfig {}", path.display()))?
        }
        (None, Some(master)) => Config::new(master.clone()),
        (None, None) => Config::incluster()
            .context("not in a pod, and neither --kubeconfig nor --master is set")?,
    };
    if let Some(master) = &settings.master {
        config.cluster_url = master.clone();
    }
    Ok(config)
}

/// A client that sends nothing but GET.
pub fn read_only_client(config: Config) -> Result<Client> {
    Ok(client(open(config)?, None, Gate::closed()))
}

fn open(mut config: Config) -> Result<Connection> {
    config.headers.push((
        USER_AGENT,
        HeaderValue::from_static(concat!("lazuli/", env!("CARGO_PKG_VERSION"))),
    ));
    Connection::new(config)
}

/// A paced client, for a process that takes part in no election.
pub async fn kube_client(settings: &KubeSettings) -> Result<Client> {
    Ok(client(connect(settings).await?, settings.rate, Gate::always_open()))
}

async fn from_file(path: &Path) -> Result<Config> {
    let kubeconfig = Kubeconfig::read_from(path).map_err(without_quotation)?;
    Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default())
        .await
        .map_err(without_quotation)
}

/// After its first line a parse error quotes the file, which holds credentials.
pub fn without_quotation(error: KubeconfigError) -> anyhow::Error {
    anyhow!("{}", error.to_string().lines().next().unwrap_or(""))
}

/// Fails if the API server calls the selector malformed. Any other trouble is left to the watches, which retry.
pub async fn check_node_selector(client: &Client, selector: &str) -> Result<()> {
    let (nodes, one) =
        (Api::<Node>::all(client.clone()), ListParams::default().labels(selector).limit(1));
    match timeout(Duration::from_secs(5), nodes.list_metadata(&one)).await {
        Ok(Err(kube::Error::Api(status))) if status.code == 400 => {
            bail!("--node-filter-requirements: {}", status.message)
        }
        _ => Ok(()),
    }
}

/// A client that no rate limit holds up and that may always write.
pub fn direct_client(connection: Connection) -> Client {
    client(connection, None, Gate::always_open())
}

/// A client whose every attempt keeps to `rate`, and is a write only while `gate` is open.
pub fn client(connection: Connection, rate: Option<Rate>, gate: Gate) -> Client {
    if let Some(Rate { per_second, burst }) = rate {
        info!(qps = per_second, burst, "pacing requests to the API server");
    }
    let pace = rate.map(|rate| Arc::new(Mutex::new(Pace::new(rate, Instant::now()))));
    let namespace = connection.default_namespace();
    let service = tower::service_fn(move |request: Request<Body>| {
        let (connection, gate) = (connection.clone(), gate.clone());
        // Watches are not paced, as in client-go.
        let pace = pace.clone().filter(|_| !is_watch(request.uri()));
        let is_write = request.method() != Method::GET;
        async move {
            let admit = || async {
                if let Some(pace) = &pace {
                    let wait =
                        pace.lock().unwrap_or_else(PoisonError::into_inner).reserve(Instant::now());
                    sleep(wait).await;
                }
                let pass = || gate.pass().filter(|_| gate.is_open());
                let pass = || pass().ok_or(BoxError::from("this process is not the leader"));
                is_write.then(pass).transpose()
            };
            connection.send(request, admit).await
        }
    });
    Client::new(service, namespace)
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::future::pending;

    use futures::{StreamExt, stream};
    use http_body_util::StreamBody;
    use hyper::body::{Bytes, Frame};

    use super::*;

    #[derive(Clone, Copy)]
    enum Answer {
        Never,
        /// The head of a reply, and a body that never ends.
        Unfinished,
        After(u64),
        /// With a `Retry-After` of a day.
        Status(u16),
    }

    /// The pool of connections that each request came by.
    type Requests = Arc<Mutex<Vec<usize>>>;

    /// A server that gives these answers in turn, and then the last one for ever.
    fn server(answers: &'static [Answer]) -> (Connection, Requests) {
        let (requests, pools) = (Requests::default(), Mutex::new(0..));
        let seen = requests.clone();
        let open = move || {
            let (seen, pool) = (seen.clone(), pools.lock().unwrap().next().unwrap());
            let serve = move |_| {
                let mut seen = seen.lock().unwrap();
                let answer = answers[seen.len().min(answers.len() - 1)];
                seen.push(pool);
                async move {
                    let reply = http::Response::builder();
                    let nothing = stream::empty::<Result<Frame<Bytes>, Infallible>>().boxed();
                    let (reply, body) = match answer {
                        Answer::Never => pending().await,
                        Answer::Unfinished => (reply, stream::pending().boxed()),
                        Answer::After(seconds) => {
                            sleep(Duration::from_secs(seconds)).await;
                            (reply, nothing)
                        }
                        Answer::Status(code) => {
                            (reply.status(code).header("retry-after", "86400"), nothing)
                        }
                    };
                    reply.body(StreamBody::new(body))
                }
            };
            Ok(Client::new(tower::service_fn(serve), "default"))
        };
        (Connection::opened_by(open).unwrap(), requests)
    }

    fn restrained(rate: Option<Rate>, gate: Gate) -> Client {
        client(server(&[Answer::After(0)]).0, rate, gate)
    }

    /// Whether one write succeeds, the seconds that it takes, and its requests.
    async fn write_to(answers: &'static [Answer], gate: Gate) -> (bool, u64, Vec<usize>) {
        let ((connection, requests), start) = (server(answers), Instant::now());
        let result = send(&client(connection, None, gate), Method::PUT, "/api/v1/nodes/a").await;
        (result.is_ok(), start.elapsed().as_secs(), requests.lock().unwrap().clone())
    }

    #[tokio::test(start_paused = true)]
    async fn a_reply_that_never_starts_or_never_ends_is_asked_for_again_on_new_connections() {
        let answers = &[Answer::Never, Answer::Unfinished, Answer::After(0)];
        assert_eq!(write_to(answers, Gate::always_open()).await, (true, 40, vec![0, 1, 2]));
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_server_gets_its_own_minute_and_a_silent_one_fails_the_call() {
        assert!(write_to(&[Answer::After(60)], Gate::always_open()).await.0);
        let silent = write_to(&[Answer::Never], Gate::always_open()).await;
        assert_eq!(silent, (false, 105, vec![0, 1, 2]));
    }

    #[tokio::test(start_paused = true)]
    async fn a_busy_server_is_asked_again_for_a_while_and_a_refusal_stands() {
        let busy = write_to(&[Answer::Status(429)], Gate::always_open()).await;
        assert_eq!(busy, (false, 100, vec![0; 11]));
        let refused = write_to(&[Answer::Status(409)], Gate::always_open()).await;
        assert_eq!(refused, (false, 0, vec![0]));
    }

    #[tokio::test(start_paused = true)]
    async fn a_write_is_not_repeated_after_the_lease() {
        let gate = Gate::closed();
        gate.open_until(Instant::now() + Duration::from_secs(5));
        let answers = &[Answer::Status(503), Answer::After(0)];
        assert_eq!(write_to(answers, gate).await, (false, 10, vec![0]));
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_watch_ends_within_a_minute_and_the_next_has_new_connections() {
        let (connection, requests) = server(&[Answer::Unfinished]);
        let client = direct_client(connection);
        for _ in 0..2 {
            let watch = send(&client, Method::GET, "/api/v1/nodes?&watch=true");
            timeout(Duration::from_secs(59), watch).await.unwrap().unwrap();
        }
        assert_eq!(*requests.lock().unwrap(), [0, 1]);
    }

    async fn send(client: &Client, method: Method, uri: &str) -> kube::Result<String> {
        client
            .request_text(Request::builder().method(method).uri(uri).body(Vec::new()).unwrap())
            .await
    }

    #[tokio::test(start_paused = true)]
    async fn requests_keep_to_the_rate_but_watches_do_not_wait() {
        let client = restrained(Some(Rate { per_second: 1.0, burst: 2 }), Gate::always_open());
        let start = Instant::now();
        for _ in 0..5 {
            send(&client, Method::PATCH, "/api/v1/nodes/a").await.unwrap();
            send(&client, Method::GET, "/api/v1/nodes?&watch=true").await.unwrap();
        }
        assert_eq!(start.elapsed().as_secs(), 3);
    }

    #[tokio::test(start_paused = true)]
    async fn a_write_whose_turn_comes_after_the_lease_is_not_sent() {
        let gate = Gate::closed();
        gate.open_until(Instant::now() + Duration::from_secs(5));
        let client = restrained(Some(Rate { per_second: 0.1, burst: 1 }), gate);
        send(&client, Method::PATCH, "/api/v1/nodes/a").await.unwrap();
        let refusal = send(&client, Method::PATCH, "/api/v1/nodes/a").await.unwrap_err();
        assert!(refusal.to_string().contains("not the leader"), "{refusal}");
        send(&client, Method::GET, "/api/v1/nodes/a").await.unwrap();
    }
}
