//! Whether to try again, and when.

use std::time::Duration;

use azure::config::Backoff;

use crate::{Error, ErrorKind};

/// A call that is told to wait longer fails instead, so that its caller can report why.
pub const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// A plan goes stale while its resource is locked, so the caller gets it back soon.
const LONGEST_LOCKED_WAIT: Duration = Duration::from_secs(15);

/// The retries of one call.
#[derive(Default)]
pub struct Retries {
    settings: Backoff,
    made: u32,
    locked_for: Duration,
}

impl Retries {
    pub fn new(settings: Backoff) -> Self {
        Self { settings, ..Self::default() }
    }

    /// The wait before the next attempt, or `None` to give up. `random` is between 0 and 1.
    pub fn next_delay(&mut self, error: &Error, random: f64) -> Option<Duration> {
        let usual_retries = match error.kind() {
            ErrorKind::Throttled => 6,
            ErrorKind::Unavailable | ErrorKind::Locked => 3,
            _ => return None,
        };
        let hint = error.retry_after().unwrap_or_default();
        if self.made >= self.settings.retries.unwrap_or(usual_retries) || hint > LONGEST_WAIT {
            return None;
        }
        let delay = self.backoff(random).max(hint);
        if error.kind() == ErrorKind::Locked {
            self.locked_for += delay;
            if self.locked_for > LONGEST_LOCKED_WAIT {
                return None;
            }
        }
        self.made += 1;
        Some(delay)
    }

    fn backoff(&self, random: f64) -> Duration {
        let Backoff { first_delay, exponent, jitter, .. } = self.settings;
        let first = first_delay.unwrap_or(Duration::from_millis(500));
        let grown = first.as_secs_f64() * exponent.unwrap_or(2.0).powf(self.made.into());
        let capped = grown.min(first.max(LONGEST_WAIT).as_secs_f64());
        let jittered = capped * (1.0 + jitter.unwrap_or(0.5) * random);
        Duration::try_from_secs_f64(jittered).unwrap_or(LONGEST_WAIT)
    }
}
