//! Promise 10 on the wire: a process heeds Azure's pauses, and waits for no reply without a deadline.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use http::header::RETRY_AFTER;
use http::{Method, Response, StatusCode};
use tokio::time::Instant;

/// The manual gives a request this long.
const DEADLINE: Duration = Duration::from_secs(70);

/// ARM counts these apart for each subscription.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Bucket {
    Reads,
    Writes,
    Deletes,
}

impl Bucket {
    fn of(method: &Method) -> Self {
        match *method {
            Method::GET | Method::HEAD => Self::Reads,
            Method::DELETE => Self::Deletes,
            _ => Self::Writes,
        }
    }
}

/// What Azure has told one life of a process: when each bucket's pause began, and when it ends.
#[derive(Default)]
pub struct Pacing(BTreeMap<Bucket, (Instant, Instant)>);

impl Pacing {
    /// Why the request should not have been sent, if it should not.
    pub fn judge_request(&self, method: &Method) -> Option<String> {
        let (bucket, now) = (Bucket::of(method), Instant::now());
        // A request that leaves as the reply arrives has crossed it on the wire.
        let (_, end) = self.0.get(&bucket).filter(|(start, end)| *start < now && now < *end)?;
        Some(format!("was sent while its {bucket:?} were paused for another {:?}", *end - now))
    }

    /// Takes up a reply, and says why nobody should have been waiting for it any more.
    pub fn judge_reply(
        &mut self,
        method: &Method,
        sent: Instant,
        reply: &Response<Bytes>,
    ) -> Option<String> {
        let now = Instant::now();
        if let Some(pause) = pause_of_arm(reply) {
            let (_, end) = self.0.get(&Bucket::of(method)).copied().unwrap_or((now, now));
            self.0.insert(Bucket::of(method), (now, end.max(now + pause)));
        }
        (now - sent > DEADLINE).then(|| format!("was awaited for {:?}", now - sent))
    }
}

/// A provider's own limit names its policy in the details, and pauses only the calls that count against that.
fn pause_of_arm(reply: &Response<Bytes>) -> Option<Duration> {
    let is_throttled = reply.status() == StatusCode::TOO_MANY_REQUESTS;
    let seconds = reply.headers().get(RETRY_AFTER).filter(|_| is_throttled)?;
    let body: serde_json::Value = serde_json::from_slice(reply.body()).ok()?;
    let is_of_a_provider = body["error"]["details"][0]["target"].is_string();
    Some(Duration::from_secs(seconds.to_str().ok()?.parse().ok()?)).filter(|_| !is_of_a_provider)
}
