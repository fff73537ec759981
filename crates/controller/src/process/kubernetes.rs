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

pub async fn connect(settings: &KubeSettings) -> Result<Client> {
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
    client(config)
}

/// A client that sends nothing but GET.
pub fn read_only_client(config: Config) -> Result<Client> {
    Ok(restrain(client(config)?, None, Gate::closed()))
}

fn client(mut config: Config) -> Result<Client> {
    config.headers.push((
        USER_AGENT,
        HeaderValue::from_static(concat!("lazuli/", env!("CARGO_PKG_VERSION"))),
    ));
    config.try_into().context("cannot set up the Kubernetes client")
}

/// A paced client, for a process that takes part in no election.
pub async fn kube_client(settings: &KubeSettings) -> Result<Client> {
    Ok(restrain(connect(settings).await?, settings.rate, Gate::always_open()))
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

/// The controllers' client: it keeps to `rate`, and writes only while `gate` is open.
pub fn restrain(client: Client, rate: Option<Rate>, gate: Gate) -> Client {
    if let Some(Rate { per_second, burst }) = rate {
        info!(qps = per_second, burst, "pacing requests to the API server");
    }
    let pace = rate.map(|rate| Arc::new(Mutex::new(Pace::new(rate, Instant::now()))));
    let namespace = client.default_namespace().to_owned();
    let service = tower::service_fn(move |request: Request<Body>| {
        let (client, pace, gate) = (client.clone(), pace.clone(), gate.clone());
        async move {
            if let Some(pace) = pace.filter(|_| !is_watch(request.uri())) {
                let wait =
                    pace.lock().unwrap_or_else(PoisonError::into_inner).reserve(Instant::now());
                sleep(wait).await;
            }
            if request.method() != Method::GET && !gate.is_open() {
                return Err(BoxError::from("this process is not the leader"));
            }
            Ok(client.send(request).await?)
        }
    });
    Client::new(service, namespace)
}

/// Watches are not paced, as in client-go.
fn is_watch(uri: &Uri) -> bool {
    uri.query().is_some_and(|query| query.split('&').any(|pair| pair == "watch=true"))
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use super::*;

    fn restrained(rate: Option<Rate>, gate: Gate) -> Client {
        let answer =
            tower::service_fn(async |_| Ok::<_, Infallible>(http::Response::new(Body::empty())));
        restrain(Client::new(answer, "default"), rate, gate)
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
