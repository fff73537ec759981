//! Scheduled events. They are only announced: whoever schedules one also stops or removes the machine.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::clock::Clock;
use crate::exchange::Reply;
use crate::json::Json;

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ScheduledEvent {
    /// `Preempt`, `Terminate`, `Reboot`, `Redeploy` or `Freeze`.
    #[serde(rename = "type")]
    pub kind: String,
    /// The machines' names, such as `pool_0`.
    pub resources: Vec<String>,
    pub notice_seconds: u32,
    pub duration_seconds: Option<u32>,
}

/// Every machine sees every event, as within one placement group.
#[derive(Default)]
pub struct Events {
    incarnation: u64,
    /// Each with its ID and its start.
    listed: Vec<(ScheduledEvent, String, Duration)>,
}

impl Events {
    pub fn schedule(&mut self, event: ScheduledEvent, now: Duration) {
        let start = now + Duration::from_secs(event.notice_seconds.into());
        self.listed.push((event, crate::store::as_guid(fastrand::u128(..)), start));
        self.incarnation += 1;
    }

    pub fn end_all(&mut self) {
        self.incarnation += 1 + self.listed.len() as u64;
        self.listed.clear();
    }

    pub fn document(&self, clock: &Clock) -> Value {
        let has_started = |start: &Duration| *start <= clock.now();
        let show = |(event, id, start): &(ScheduledEvent, String, Duration)| {
            json!({
                "EventId": id,
                "EventStatus": if has_started(start) { "Started" } else { "Scheduled" },
                "EventType": event.kind,
                "ResourceType": "VirtualMachine",
                "Resources": event.resources,
                "NotBefore": if has_started(start) { String::new() } else { http_date(clock.unix_seconds(*start)) },
                "Description": "",
                "EventSource": "Platform",
                "DurationInSeconds": event.duration_seconds.map_or(-1, i64::from),
            })
        };
        let started = self.listed.iter().filter(|(.., start)| has_started(start)).count();
        let events: Value = self.listed.iter().map(show).collect();
        json!({"DocumentIncarnation": self.incarnation + started as u64, "Events": events})
    }

    /// An approval starts the event for all of its machines.
    pub fn approve(&mut self, body: &[u8], now: Duration) -> Reply {
        let body: Value = serde_json::from_slice(body).unwrap_or_default();
        let asked = body["StartRequests"].items();
        let is_asked = |id: &str| asked.iter().any(|it| it["EventId"].is(id));
        let mut found = self.listed.iter_mut().filter(|(_, id, _)| is_asked(id)).peekable();
        if found.peek().is_none() {
            return Reply::json(400, json!({"error": "Bad request. No such event"}));
        }
        found.for_each(|(.., start)| *start = now.min(*start));
        Reply::empty(200)
    }
}

/// Like `Mon, 11 Apr 2022 22:26:58 GMT`.
fn http_date(unix_seconds: u64) -> String {
    let at = time::OffsetDateTime::UNIX_EPOCH + Duration::from_secs(unix_seconds);
    let (weekday, month, (hour, minute, second)) =
        (at.weekday().to_string(), at.month().to_string(), at.to_hms());
    format!(
        "{weekday:.3}, {:02} {month:.3} {} {hour:02}:{minute:02}:{second:02} GMT",
        at.day(),
        at.year()
    )
}
