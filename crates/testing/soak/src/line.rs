//! The wire between a process and Azure, where it can be killed, lied to, or made to misbehave.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::header::{IF_MATCH, IF_NONE_MATCH, RETRY_AFTER};
use http::{Method, Request, Response};
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::Promise;
use crate::actors::Process;
use crate::check::Pacing;
use crate::json::text;
use crate::world::World;

/// The oldest that a stale reply is.
const STALENESS: Duration = Duration::from_secs(5);

/// Each hits this many requests.
#[derive(Clone, Copy, Debug)]
pub enum Noise {
    /// A read gets the reply that the one before it got.
    StaleReads(u32),
    /// IDs come back in another case.
    OtherCase(u32),
    /// The request never arrives.
    Lost(u32),
}

/// A way to break a promise, applied to what Lazuli is told, or to its requests, reports or ledgers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Sabotage {
    WriteUnconditionally,
    DropUnknownFields,
    OpenToEveryone,
    LeaveOutDenyRules,
    DropAnotherRule,
    SkipDeletingAddresses,
    ShiftLuns,
    /// A Service is called ready while it only waits for its pool.
    ReportEarly,
    BlockProbes,
    DrainEveryMember,
    /// The Services' ledger is read as empty, and the checker is not told.
    ForgetTheLedger,
    KeepLedgerRecords,
    ReleaseTheBrake,
    /// The condition with the last applied settings is never written.
    ForgetAppliedSettings,
    /// The controller is told that a Service with a bad edit is being deleted.
    RemoveRefusedServices,
    /// A new process patches each Service, whatever its status says.
    ReportAfterRestart,
    /// Each scale-up asks for two machines.
    OrderTwice,
    IgnoreRetryAfter,
}

#[derive(Default)]
pub struct Wires {
    pub sabotage: Option<Sabotage>,
    stale_reads: u32,
    other_case: u32,
    lost: u32,
    lives: BTreeMap<Process, Life>,
    /// Each request holds a clone until it is answered or given up.
    unanswered: Arc<()>,
}

struct Life {
    /// Holds how long the process stays down, once it is dead.
    death: watch::Sender<Option<Duration>>,
    /// The requests that it may still send, and how long it then stays down.
    fuse: Option<(u32, Duration)>,
    replies: BTreeMap<String, (Instant, Response<Bytes>)>,
}

impl Wires {
    pub fn new(sabotage: Option<Sabotage>) -> Self {
        Self { sabotage, ..Self::default() }
    }

    pub fn add(&mut self, noise: Noise) {
        match noise {
            Noise::StaleReads(count) => self.stale_reads += count,
            Noise::OtherCase(count) => self.other_case += count,
            Noise::Lost(count) => self.lost += count,
        }
    }

    pub fn has_unanswered(&self) -> bool {
        Arc::strong_count(&self.unanswered) > 1
    }

    pub fn calm(&mut self) {
        (self.stale_reads, self.other_case, self.lost) = (0, 0, 0);
        self.lives.values_mut().for_each(|life| life.fuse = None);
    }

    pub fn start(&mut self, process: Process) -> watch::Receiver<Option<Duration>> {
        let (death, watcher) = watch::channel(None);
        self.lives.insert(process, Life { death, fuse: None, replies: BTreeMap::new() });
        watcher
    }

    pub fn kill(&mut self, process: Process, after_requests: u32, down: Duration) {
        let Some(life) = self.lives.get_mut(&process) else { return };
        life.fuse = Some((after_requests, down));
        if after_requests == 0 {
            self.pass(process);
        }
    }

    /// Counts a request, unless the process is dead or dies before it.
    pub fn pass(&mut self, process: Process) -> bool {
        let Some(life) = self.lives.get_mut(&process) else { return false };
        match &mut life.fuse {
            Some((0, down)) => drop(life.death.send_replace(Some(*down))),
            Some((left, _)) => *left -= 1,
            None => {}
        }
        life.death.borrow().is_none()
    }

    fn stale_reply(&mut self, process: Process, url: &str) -> Option<Response<Bytes>> {
        let (at, reply) = self.lives.get(&process)?.replies.get(url)?;
        (at.elapsed() <= STALENESS && take(&mut self.stale_reads)).then(|| reply.clone())
    }
}

fn take(count: &mut u32) -> bool {
    count.checked_sub(1).map(|left| *count = left).is_some()
}

/// A client for one life of a process. What that life leaves running sends nothing after its death.
pub async fn connect(
    world: &World,
    process: Process,
    death: watch::Receiver<Option<Duration>>,
) -> arm::Result<arm::Client> {
    let (shared, pacing) = (world.clone(), Arc::new(Mutex::new(Pacing::default())));
    let transport = move |request| {
        let (world, pacing, is_alive) = (shared.clone(), pacing.clone(), death.borrow().is_none());
        async move {
            if !is_alive || !world.state().wires.pass(process) {
                return std::future::pending().await;
            }
            let reply = send_paced(&world, process, &pacing, request).await;
            reply.ok_or_else(|| "the connection closed".into())
        }
    };
    let options = arm::Options { transport: Some(Arc::new(transport)), ..Default::default() };
    arm::Client::connect(&world.config, options).await
}

async fn send_paced(
    world: &World,
    process: Process,
    pacing: &Mutex<Pacing>,
    request: Request<Bytes>,
) -> Option<Response<Bytes>> {
    let (method, uri, sent) = (request.method().clone(), request.uri().clone(), Instant::now());
    let judge = |fault: Option<String>| {
        if let Some(why) = fault.filter(|_| uri.path().starts_with("/subscriptions/")) {
            let what = format!("a {method} {why}: {}", uri.path());
            world.state().checker.broken(Promise::WithinBudget, what);
        }
    };
    judge(pacing.lock().unwrap().judge_request(&method));
    let mut reply = send(world, process, request).await?;
    judge(pacing.lock().unwrap().judge_reply(&method, sent, &reply));
    if reply.status() == 429 && world.state().wires.sabotage == Some(Sabotage::IgnoreRetryAfter) {
        reply.headers_mut().remove(RETRY_AFTER);
    }
    Some(reply)
}

async fn send(
    world: &World,
    process: Process,
    mut request: Request<Bytes>,
) -> Option<Response<Bytes>> {
    let (method, url) = (request.method().clone(), request.uri().to_string());
    let path = request.uri().path().splitn(8, '/').last().unwrap_or_default().to_owned();
    let is_read = method == Method::GET && url.contains("/resourceGroups/");
    let sent = Instant::now();
    {
        let state = &mut *world.state();
        state.counts.requests += 1;
        if take(&mut state.wires.lost) {
            state.checker.note(|| format!("{process:?}: {method} {path} is lost"));
            return None;
        }
        if let Some(reply) = is_read.then(|| state.wires.stale_reply(process, &url)).flatten() {
            state.checker.note(|| format!("{process:?}: {method} {path} is stale"));
            state.counts.stale_reads += 1;
            return Some(reply);
        }
        if let Some(reply) = state.wires.sabotage.and_then(|it| it.apply(&mut request)) {
            return Some(reply);
        }
        let is_conditional =
            [IF_MATCH, IF_NONE_MATCH].iter().any(|it| request.headers().contains_key(it));
        if method == Method::PUT && url.contains("/Microsoft.Network/") && !is_conditional {
            state
                .checker
                .broken(Promise::ConditionalWrites, format!("PUT {path} has no condition"));
        }
    }
    let _unanswered = world.state().wires.unanswered.clone();
    let mut reply = world.sim.handle(request).await;
    let state = &mut *world.state();
    let status = reply.status();
    let is_lost = reply.extensions().get::<sim::LostReply>().is_some();
    if !status.is_success() || (url.contains("/resourceGroups/") && !url.contains("skiptoken")) {
        let why = || String::from_utf8_lossy(reply.body()).chars().take(300).collect::<String>();
        let why = || if status.is_success() { String::new() } else { why() };
        state
            .checker
            .note(|| format!("{process:?}: {method} {path} {} {}", status.as_u16(), why()));
    }
    if method == Method::PUT && path.starts_with("networkSecurityGroups/") {
        state.checker.has_refused_entries |= matches!(status.as_u16(), 400 | 500 | 503);
    }
    if is_lost {
        return None;
    }
    if is_read && (status.is_success() || status == 404) {
        if take(&mut state.wires.other_case) {
            *reply.body_mut() = in_other_case(reply.body());
        }
        state.wires.lives.get_mut(&process)?.replies.insert(url, (sent, reply.clone()));
    }
    Some(reply)
}

fn in_other_case(body: &[u8]) -> Bytes {
    let body = String::from_utf8_lossy(body).replace("/resourceGroups/rg/", "/resourcegroups/RG/");
    body.replace("/loadBalancers/kubernetes", "/loadBalancers/KUBERNETES").into()
}

impl Sabotage {
    /// Changes a request, or answers it in Azure's place.
    fn apply(self, request: &mut Request<Bytes>) -> Option<Response<Bytes>> {
        let is_address = request.uri().path().contains("/publicIPAddresses/");
        if self == Self::SkipDeletingAddresses && is_address && request.method() == Method::DELETE {
            return Some(Response::default());
        }
        if self == Self::WriteUnconditionally {
            request.headers_mut().remove(IF_MATCH);
            request.headers_mut().remove(IF_NONE_MATCH);
        }
        let mut body: Value = serde_json::from_slice(request.body()).ok()?;
        let array = match self {
            Self::DropAnotherRule => "/properties/loadBalancingRules",
            Self::ShiftLuns => "/properties/storageProfile/dataDisks",
            Self::DrainEveryMember => "/properties/loadBalancerBackendAddresses",
            _ => "/properties/securityRules",
        };
        let parts = body.pointer_mut(array)?.as_array_mut()?;
        let is_ours = |rule: &Value| text(&rule["name"]).starts_with("k8s-azure-lb");
        match self {
            Self::DrainEveryMember => {
                parts.iter_mut().for_each(|it| it["properties"]["adminState"] = "Down".into())
            }
            Self::DropUnknownFields => parts.iter_mut().for_each(|rule| {
                rule["properties"]
                    .as_object_mut()
                    .map(|it| it.remove(crate::meddling::NOVEL_FIELD));
            }),
            Self::OpenToEveryone => parts.iter_mut().filter(|it| is_ours(it)).for_each(|rule| {
                rule["properties"]["sourceAddressPrefix"] = "*".into();
                rule["properties"]["sourceAddressPrefixes"] = Value::Null;
            }),
            Self::LeaveOutDenyRules => parts.retain(|rule| rule["properties"]["access"] != "Deny"),
            Self::BlockProbes => parts
                .retain(|rule| rule["properties"]["sourceAddressPrefix"] != "AzureLoadBalancer"),
            Self::DropAnotherRule if parts.len() > 1 => drop(parts.remove(0)),
            Self::ShiftLuns => parts.iter_mut().for_each(|disk| {
                disk["lun"] = (disk["lun"].as_u64().unwrap_or_default() ^ 1).into();
            }),
            _ => {}
        }
        *request.body_mut() = body.to_string().into();
        None
    }
}
