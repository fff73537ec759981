//! An in-memory transport that logs every request and answers from a script.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use azure::{Config, ResourceId};
use bytes::Bytes;
use http::{HeaderMap, HeaderName, Method, Request, Response};
use lazuli_arm::{Client, Options, Transport, TransportFuture};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use url::{Url, form_urlencoded};

pub const SECRET: &str = "hunter2~&+=";
pub const POLL: &str = "https://arm.test/subscriptions/sub/providers/Microsoft.Network/locations/eastus/operations/1?api-version=1&s=SIGNED%2B&h=x";

#[derive(Clone, Debug)]
pub struct Seen {
    pub at: Duration,
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Seen {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn form(&self) -> BTreeMap<String, String> {
        form_urlencoded::parse(&self.body).into_owned().collect()
    }

    pub fn query(&self, name: &str) -> Option<String> {
        self.url.query_pairs().find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
    }

    pub fn is_login(&self) -> bool {
        self.url.path().ends_with("/token")
    }

    pub fn is_arm(&self) -> bool {
        self.url.path().starts_with("/subscriptions/")
    }
}

#[derive(Clone, Default)]
pub struct Answer {
    /// Zero for a connection that breaks.
    status: u16,
    headers: HeaderMap,
    body: Bytes,
    delay: Duration,
}

pub fn answer(status: u16, body: Value) -> Answer {
    let body = if body.is_null() { Bytes::new() } else { body.to_string().into() };
    Answer { status, body, ..Answer::default() }
}

pub fn ok() -> Answer {
    answer(200, json!({}))
}

pub fn broken() -> Answer {
    Answer::default()
}

pub fn refusal(status: u16, code: &str) -> Answer {
    answer(status, json!({"error": {"code": code, "message": "no"}}))
}

pub fn resource(status: u16, state: &str) -> Answer {
    answer(status, json!({"properties": {"provisioningState": state}}))
}

pub fn started() -> Answer {
    resource(201, "Updating").header("azure-asyncoperation", POLL)
}

pub fn status(word: &str) -> Answer {
    answer(200, json!({"status": word}))
}

pub fn token(value: &str) -> Answer {
    answer(200, json!({"access_token": value, "expires_in": 3600}))
}

impl Answer {
    pub fn header(mut self, name: &str, value: impl ToString) -> Self {
        self.headers
            .append(name.parse::<HeaderName>().unwrap(), value.to_string().parse().unwrap());
        self
    }

    pub fn after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }
}

type Script = Box<dyn FnMut(&Seen) -> Option<Answer> + Send>;

pub struct Fake {
    started: Instant,
    seen: Mutex<Vec<Seen>>,
    script: Mutex<Script>,
}

impl Fake {
    /// The script sees every request. What it passes on gets the answer of a healthy cloud.
    pub fn new(script: impl FnMut(&Seen) -> Option<Answer> + Send + 'static) -> Arc<Self> {
        let script = Mutex::new(Box::new(script) as Script);
        Arc::new(Self { started: Instant::now(), seen: Mutex::default(), script })
    }

    pub fn healthy() -> Arc<Self> {
        Self::new(|_| None)
    }

    pub fn arm(mut script: impl FnMut(&Seen) -> Answer + Send + 'static) -> Arc<Self> {
        Self::new(move |seen| seen.is_arm().then(|| script(seen)))
    }

    /// ARM gives these answers in turn, and the last one from then on.
    pub fn replies(answers: impl IntoIterator<Item = Answer>) -> Arc<Self> {
        let mut answers: VecDeque<_> = answers.into_iter().collect();
        Self::arm(move |_| match answers.len() {
            1 => answers[0].clone(),
            _ => answers.pop_front().unwrap(),
        })
    }

    pub fn seen(&self, wanted: impl Fn(&Seen) -> bool) -> Vec<Seen> {
        self.seen.lock().unwrap().iter().filter(|seen| wanted(seen)).cloned().collect()
    }

    pub fn calls(&self) -> Vec<Seen> {
        self.seen(Seen::is_arm)
    }

    pub fn logins(&self) -> Vec<Seen> {
        self.seen(Seen::is_login)
    }

    pub fn millis(&self) -> Vec<u128> {
        self.calls().iter().map(|call| call.at.as_millis()).collect()
    }

    pub fn options(self: &Arc<Self>) -> Options {
        Options { transport: Some(self.clone()), ..Options::default() }
    }

    pub async fn client(self: &Arc<Self>) -> Client {
        self.connect(json!({})).await.unwrap()
    }

    pub async fn connect(self: &Arc<Self>, keys: Value) -> lazuli_arm::Result<Client> {
        Client::connect(&config(keys), self.options()).await
    }

    fn healthy_answer(&self, seen: &Seen) -> Answer {
        if seen.is_login() {
            token(&format!("token-{}", self.logins().len()))
        } else if seen.url.path() == "/metadata/endpoints" {
            let login = json!({"loginEndpoint": "https://login.test/", "audiences": ["https://audience.test/"]});
            answer(200, json!([{"name": "AzureCloud", "authentication": login}]))
        } else {
            ok()
        }
    }
}

impl Transport for Fake {
    fn send(&self, request: Request<Bytes>) -> TransportFuture<'_> {
        let (head, body) = request.into_parts();
        let (at, url) = (self.started.elapsed(), head.uri.to_string().parse().unwrap());
        let seen = Seen { at, method: head.method, url, headers: head.headers, body };
        self.seen.lock().unwrap().push(seen.clone());
        let scripted = self.script.lock().unwrap()(&seen);
        let answer = scripted.unwrap_or_else(|| self.healthy_answer(&seen));
        Box::pin(async move {
            if !answer.delay.is_zero() {
                sleep(answer.delay).await;
            }
            if answer.status == 0 {
                return Err("connection reset".into());
            }
            let mut response = Response::builder().status(answer.status).body(answer.body)?;
            *response.headers_mut() = answer.headers;
            Ok(response)
        })
    }
}

pub fn config(keys: Value) -> Config {
    config_in(keys, &[])
}

pub fn config_in(keys: Value, env: &[(&str, &str)]) -> Config {
    let file = json!({
        "resourceManagerEndpoint": "https://arm.test",
        "instanceMetadataEndpoint": "http://metadata.test",
        "tenantId": "tenant",
        "aadClientId": "client",
        "aadClientSecret": SECRET,
        "subscriptionId": "sub",
        "resourceGroup": "rg",
        "location": "eastus",
    });
    parse(file, keys, env)
}

pub fn parse(mut file: Value, keys: Value, env: &[(&str, &str)]) -> Config {
    file.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    let env = |name: &str| env.iter().find(|(key, _)| *key == name).map(|(_, v)| v.to_string());
    Config::parse(file.to_string().as_bytes(), &env).unwrap().config
}

/// Unchecked, like an ID that Azure sent.
pub fn id(path: &str) -> ResourceId {
    serde_json::from_value(json!(path)).unwrap()
}

pub fn network(path: &str) -> ResourceId {
    id(&format!("/subscriptions/sub/resourceGroups/rg/providers/Microsoft.Network/{path}"))
}

pub fn compute(path: &str) -> ResourceId {
    id(&format!("/subscriptions/sub/resourceGroups/rg/providers/Microsoft.Compute/{path}"))
}

pub fn balancer() -> ResourceId {
    network("loadBalancers/lb")
}

pub async fn get(client: &Client) -> lazuli_arm::Result<Value> {
    client.get(&balancer()).await
}

pub async fn put(client: &Client) -> lazuli_arm::Result<()> {
    put_at(client, balancer()).await
}

pub async fn put_at(client: &Client, id: ResourceId) -> lazuli_arm::Result<()> {
    client.put(&id, &json!({}), lazuli_arm::Condition::Always).await
}

pub async fn delete(client: &Client) -> lazuli_arm::Result<()> {
    client.delete(&balancer(), lazuli_arm::Condition::Always).await
}

pub fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}
