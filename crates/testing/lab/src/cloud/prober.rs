//! Sends the load balancers' health probes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use reqwest::StatusCode;
use tokio::net::TcpSocket;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};

use crate::addresses::{PROBE_SOURCES, in_family_of};
use crate::plane::{Health, Probe, ProbeProtocol, Reply, Target};

/// Azure waits for a reply until the next probe is due, and no longer than this.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Default)]
struct Verdict {
    health: Health,
    /// When the probe behind it was sent.
    sent_at: Option<SystemTime>,
}

/// Each target has a task, which ends when its receiver is dropped.
#[derive(Default)]
pub struct Prober(BTreeMap<Target, watch::Receiver<Verdict>>);

impl Prober {
    pub fn follow(&mut self, targets: BTreeSet<Target>) {
        self.0.retain(|target, _| targets.contains(target));
        for target in targets {
            self.0.entry(target).or_insert_with_key(|target| {
                let (sender, receiver) = watch::channel(Verdict::default());
                tokio::spawn(keep_probing(target.clone(), sender));
                receiver
            });
        }
    }

    pub fn is_healthy(&self, target: &Target) -> bool {
        self.0.get(target).is_some_and(|verdict| verdict.borrow().health.is_up)
    }

    /// Whether every verdict is firm, and comes from a probe that was sent after `moment`.
    pub fn has_caught_up(&self, moment: SystemTime) -> bool {
        let mut verdicts = self.0.values().map(|verdict| *verdict.borrow());
        verdicts.all(|it| it.sent_at > Some(moment) && !it.health.is_in_doubt())
    }
}

async fn keep_probing(target: Target, verdicts: watch::Sender<Verdict>) {
    let Probe { interval, threshold, .. } = target.probe;
    let mut health = Health::default();
    while !verdicts.is_closed() {
        let (sent_at, next) = (Some(SystemTime::now()), Instant::now() + interval);
        let reply = match timeout(interval.min(LONGEST_WAIT), probe(&target)).await {
            Ok(Ok(true)) => Reply::Good,
            Ok(_) => Reply::Bad,
            Err(_) => Reply::Silence,
        };
        let was_up = health.is_up;
        health = health.after(reply, threshold);
        if health.is_up != was_up {
            let state = if health.is_up { "up" } else { "down" };
            println!("{} is {state} on port {}", target.address, target.probe.port);
        }
        verdicts.send_replace(Verdict { health, sent_at });
        sleep_until(next).await;
    }
}

async fn probe(Target { address, probe }: &Target) -> Result<bool> {
    let (source, peer) =
        (in_family_of(*address, PROBE_SOURCES), SocketAddr::new(*address, probe.port));
    let scheme = match probe.protocol {
        ProbeProtocol::Http => "http",
        ProbeProtocol::Https => "https",
        ProbeProtocol::Tcp => {
            let socket = if address.is_ipv6() { TcpSocket::new_v6() } else { TcpSocket::new_v4() }?;
            socket.bind(SocketAddr::new(source, 0))?;
            return Ok(socket.connect(peer).await.is_ok());
        }
    };
    // Azure's probes check no certificate and follow no redirect.
    let client = reqwest::Client::builder()
        .no_proxy()
        .local_address(source)
        .tls_danger_accept_invalid_certs(true)
        .redirect(reqwest::redirect::Policy::none())
        .build()?;
    let url = format!("{scheme}://{peer}/{}", probe.path.trim_start_matches('/'));
    Ok(client.get(url).send().await?.status() == StatusCode::OK)
}
