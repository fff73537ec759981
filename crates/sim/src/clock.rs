//! Time. It all derives from tokio's clock, so that pausing that clock pauses the simulator.

use std::time::{Duration, SystemTime};

use time::OffsetDateTime;
use tokio::time::Instant;

pub struct Clock {
    start: Instant,
    unix_start: Duration,
}

impl Clock {
    pub fn new() -> Self {
        Self {
            start: Instant::now(),
            unix_start: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
        }
    }

    /// The time since the simulator started.
    pub fn now(&self) -> Duration {
        self.start.elapsed()
    }

    pub fn unix_seconds(&self, at: Duration) -> u64 {
        self.unix_start.saturating_add(at).as_secs()
    }

    /// The RFC 3339 form.
    pub fn timestamp(&self, at: Duration) -> String {
        let seconds = i64::try_from(self.unix_seconds(at)).unwrap_or(i64::MAX);
        let time =
            OffsetDateTime::from_unix_timestamp(seconds).unwrap_or(OffsetDateTime::UNIX_EPOCH);
        let (hour, minute, second) = time.to_hms();
        format!("{}T{hour:02}:{minute:02}:{second:02}Z", time.date())
    }
}
