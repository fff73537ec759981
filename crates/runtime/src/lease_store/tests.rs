use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use http::{Method, Request, Response};
use kube::client::Body;
use serde_json::{Value, json};

use super::*;

/// The API server's part for Leases, in memory.
#[derive(Default)]
struct Server {
    leases: BTreeMap<String, Value>,
    calls: Vec<Method>,
    forbids: bool,
    hangs: bool,
}

impl Server {
    fn answer(&mut self, method: &Method, path: &str, mut sent: Value) -> (u16, Value) {
        let no =
            |code, reason| (code, json!({"status": "Failure", "code": code, "reason": reason}));
        self.calls.push(method.clone());
        let name =
            sent["metadata"]["name"].as_str().or(path.rsplit('/').next()).unwrap().to_owned();
        let version = |lease: &Value| lease["metadata"]["resourceVersion"].clone();
        match (method, self.leases.get(&name)) {
            _ if self.forbids => no(403, "Forbidden"),
            (&Method::GET, Some(lease)) => (200, lease.clone()),
            (&Method::GET | &Method::PUT, None) => no(404, "NotFound"),
            (_, Some(lease)) if version(lease) != version(&sent) => no(409, "Conflict"),
            _ if sent.to_string().len() > 256 << 10 => no(422, "Invalid"),
            _ => {
                sent["metadata"]["resourceVersion"] = self.calls.len().to_string().into();
                self.leases.insert(name, sent.clone());
                (200, sent)
            }
        }
    }
}

fn store(server: &Arc<Mutex<Server>>, shards: usize) -> LeaseStore {
    let server = server.clone();
    let service = tower::service_fn(move |request: Request<Body>| {
        let server = server.clone();
        async move {
            let (head, body) = request.into_parts();
            let sent = serde_json::from_slice(&body.collect_bytes().await.unwrap());
            if server.lock().unwrap().hangs {
                std::future::pending::<()>().await;
            }
            let (status, body) = server.lock().unwrap().answer(
                &head.method,
                head.uri.path(),
                sent.unwrap_or_default(),
            );
            let body = Body::from(body.to_string().into_bytes());
            Ok::<_, Infallible>(Response::builder().status(status).body(body).unwrap())
        }
    });
    LeaseStore::on(Api::default_namespaced(kube::Client::new(service, "ns")), "ledger", shards)
}

fn set(key: &str) -> Vec<(String, Option<String>)> {
    vec![(key.into(), Some("value".into()))]
}

async fn keys(server: &Arc<Mutex<Server>>, shards: usize) -> Vec<String> {
    store(server, shards).load().await.into_keys().collect()
}

#[test]
fn a_key_stays_in_its_shard() {
    assert_eq!(["", "a", "foobar"].map(|key| shard_of(key, 1 << 16)), [0x811c, 0xe40c, 0xbf9c]);
}

#[tokio::test(start_paused = true)]
async fn only_a_shard_that_changes_is_written() {
    let server = Arc::default();
    let mut it = store(&server, 16);
    assert!(it.load().await.is_empty());
    server.lock().unwrap().calls.clear();
    for changes in [vec![("b".into(), None)], set("a/ä"), set("a/ä")] {
        it.save(changes).await;
    }
    assert_eq!(server.lock().unwrap().calls, [Method::POST]);
    assert_eq!(keys(&server, 16).await, ["a/ä"]);
    it.save(vec![("a/ä".into(), None)]).await;
    assert!(keys(&server, 16).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_unread_changed_or_deleted_lease_is_merged() {
    let server = Arc::default();
    let (mut first, mut second) = (store(&server, 1), store(&server, 1));
    first.save(set("a")).await;
    second.save(set("b")).await;
    first.save(set("c")).await;
    assert_eq!(keys(&server, 1).await, ["a", "b", "c"]);
    server.lock().unwrap().leases.clear();
    first.save(set("d")).await;
    assert_eq!(keys(&server, 1).await, ["a", "b", "c", "d"]);
}

#[tokio::test(start_paused = true)]
async fn a_store_that_is_forbidden_or_silent_backs_off_and_keeps_its_changes() {
    for hangs in [false, true] {
        let server = Arc::new(Mutex::new(Server { hangs, forbids: true, ..Server::default() }));
        let (mut it, start) = (store(&server, 16), Instant::now());
        for number in 0..100 {
            it.save(set(&number.to_string())).await;
        }
        assert!(start.elapsed() <= LONGEST_SAVE && server.lock().unwrap().calls.len() <= 1);
        *server.lock().unwrap() = Server::default();
        tokio::time::sleep_until(it.next_retry().unwrap().into()).await;
        it.save(Vec::new()).await;
        assert_eq!((keys(&server, 16).await.len(), it.next_retry()), (100, None));
    }
}

#[tokio::test(start_paused = true)]
async fn a_shard_that_is_too_large_holds_up_no_other() {
    let server = Arc::default();
    let mut it = store(&server, 1000);
    it.save(vec![("a".into(), Some("x".repeat(300_000)))]).await;
    it.save(set("foobar")).await;
    assert_eq!(keys(&server, 1000).await, ["foobar"]);
}

#[tokio::test(start_paused = true)]
async fn a_deleted_or_damaged_lease_is_restored_although_nothing_changes() {
    let server = Arc::<Mutex<Server>>::default();
    let mut it = store(&server, 1);
    it.save(set("a")).await;
    type Mishap = fn(&mut Server);
    let mishaps: [(Mishap, &[Method]); 3] = [
        (|_| {}, &[Method::GET]),
        (|it| it.leases.clear(), &[Method::GET, Method::POST]),
        (
            |it| {
                let lease = it.leases.get_mut("ledger-0").unwrap();
                lease["metadata"]["annotations"][shard::ANNOTATION] = "{".into();
            },
            &[Method::GET, Method::PUT],
        ),
    ];
    for (mishap, calls) in mishaps {
        mishap(&mut server.lock().unwrap());
        server.lock().unwrap().calls.clear();
        tokio::time::sleep(CHECK_PERIOD).await;
        it.save(Vec::new()).await;
        it.save(Vec::new()).await;
        assert_eq!(server.lock().unwrap().calls, calls);
        assert_eq!(keys(&server, 1).await, ["a"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_to_a_damaged_lease_puts_its_entries_back() {
    let server = Arc::<Mutex<Server>>::default();
    let mut it = store(&server, 1);
    it.save(set("a")).await;
    server.lock().unwrap().leases.get_mut("ledger-0").unwrap()["metadata"] =
        serde_json::json!({"name": "ledger-0", "resourceVersion": "99"});
    it.save(set("b")).await;
    assert_eq!(keys(&server, 1).await, ["a", "b"]);
}
