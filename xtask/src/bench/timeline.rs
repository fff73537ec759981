//! The order and times of a trial's writes, which show where it lost time against its floor.

use sim::{Call, CallKind};

/// A longer pause between two writes of one kind starts a new line.
const PAUSE_SECONDS: f64 = 0.5;

struct Burst {
    kind: String,
    count: usize,
    first: f64,
    last: f64,
}

/// One line for each burst of like writes. The seconds count from the first call.
pub fn describe(calls: &[Call]) -> String {
    let mut bursts: Vec<Burst> = Vec::new();
    for call in calls.iter().filter(|call| call.kind == CallKind::Write) {
        let at = call.time.saturating_sub(calls[0].time).as_secs_f64();
        let collection = call.path.rsplit('/').nth(1).unwrap_or_default();
        let refusal = call.error_code.as_ref().map(|code| format!(", {code}")).unwrap_or_default();
        let kind = format!("{} {collection}{refusal}", call.method);
        match bursts.iter_mut().rfind(|it| it.kind == kind && at - it.last <= PAUSE_SECONDS) {
            Some(burst) => (burst.count, burst.last) = (burst.count + 1, at),
            None => bursts.push(Burst { kind, count: 1, first: at, last: at }),
        }
    }
    let line = |Burst { kind, count, first, last }: &Burst| {
        format!("  {first:6.2} to {last:6.2} s  {count:4} {kind}\n")
    };
    bursts.iter().map(line).collect()
}
