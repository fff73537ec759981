//! Limits that the user puts on top of Azure's own. Each binds only when it is written out.

use std::time::Duration;

use super::Result;
use super::table::Table;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pacing {
    pub reads: Option<RateLimit>,
    /// Deletes count as writes.
    pub writes: Option<RateLimit>,
    pub backoff: Backoff,
    /// `putVMSSVMBatchSize`: the most instances of one scale set to update at once.
    pub instance_batch: Option<usize>,
    /// `enableMinimumRetryAfter`: the shortest `Retry-After` that a poll obeys.
    pub minimum_retry_after: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RateLimit {
    pub per_second: f64,
    pub burst: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Backoff {
    pub retries: Option<u32>,
    pub first_delay: Option<Duration>,
    pub exponent: Option<f64>,
    pub jitter: Option<f64>,
}

const RATE_SWITCH: &str = "cloudProviderRateLimit";
const READ_KEYS: [&str; 2] = ["cloudProviderRateLimitQPS", "cloudProviderRateLimitBucket"];
const WRITE_KEYS: [&str; 2] =
    ["cloudProviderRateLimitQPSWrite", "cloudProviderRateLimitBucketWrite"];
const BACKOFF_SWITCH: &str = "cloudProviderBackoff";
const RETRIES: &str = "cloudProviderBackoffRetries";
const DURATION: &str = "cloudProviderBackoffDuration";
const EXPONENT: &str = "cloudProviderBackoffExponent";
const JITTER: &str = "cloudProviderBackoffJitter";
const BATCH: &str = "putVMSSVMBatchSize";
const MINIMUM_RETRY_AFTER: &str = "enableMinimumRetryAfter";

impl Pacing {
    /// The settings that bind, as keys and values.
    pub fn in_force(&self) -> Vec<(&'static str, String)> {
        let Backoff { retries, first_delay, exponent, jitter } = self.backoff;
        let limit = |[rate, burst]: [&'static str; 2], limit: Option<RateLimit>| {
            [(rate, limit.map(|l| l.per_second)), (burst, limit.map(|l| l.burst.into()))]
        };
        let others = [
            (RETRIES, retries.map(f64::from)),
            (DURATION, first_delay.map(|delay| delay.as_secs_f64())),
            (EXPONENT, exponent),
            (JITTER, jitter),
            (BATCH, self.instance_batch.map(|size| size as f64)),
        ];
        (limit(READ_KEYS, self.reads).into_iter())
            .chain(limit(WRITE_KEYS, self.writes))
            .chain(others)
            .filter_map(|(key, value)| Some((key, value?.to_string())))
            .chain(self.minimum_retry_after.map(|_| (MINIMUM_RETRY_AFTER, "true".to_owned())))
            .collect()
    }

    pub(super) fn read(file: &Table<'_>) -> Result<Self> {
        let limits = (RateLimit::read(file, READ_KEYS)?, RateLimit::read(file, WRITE_KEYS)?);
        let (reads, writes) = switched(file, RATE_SWITCH, limits)?;
        Ok(Self {
            reads,
            writes,
            backoff: switched(file, BACKOFF_SWITCH, Backoff::read(file)?)?,
            instance_batch: file.count(BATCH)?.map(|size| size as usize),
            minimum_retry_after: file.is_on(MINIMUM_RETRY_AFTER)?.then_some(Duration::from_secs(5)),
        })
    }
}

impl RateLimit {
    fn read(file: &Table<'_>, [rate, bucket]: [&'static str; 2]) -> Result<Option<Self>> {
        let burst = file.count(bucket)?;
        let Some(per_second) = file.number(rate)? else {
            if burst.is_some() {
                file.warn(bucket, format!("needs {rate}; ignored"));
            }
            return Ok(None);
        };
        if per_second < 0.001 {
            return Err(file.error(rate, "must be at least 0.001"));
        }
        Ok(Some(Self { per_second, burst: burst.unwrap_or(per_second.ceil() as u32) }))
    }
}

impl Backoff {
    fn read(file: &Table<'_>) -> Result<Self> {
        let exponent = file.number(EXPONENT)?;
        if exponent.is_some_and(|exponent| exponent < 1.0) {
            return Err(file.error(EXPONENT, "must be at least 1"));
        }
        Ok(Self {
            retries: file.count(RETRIES)?,
            first_delay: file.seconds(DURATION)?,
            exponent,
            jitter: file.number(JITTER)?,
        })
    }
}

/// `values` if `switch` is on, and none of them otherwise.
fn switched<T: Default + PartialEq>(
    file: &Table<'_>,
    switch: &'static str,
    values: T,
) -> Result<T> {
    match file.flag(switch)? {
        Some(true) => return Ok(values),
        None if values != T::default() => {
            file.warn(switch, format!("is not set, so the other {switch}* keys are ignored"));
        }
        _ => {}
    }
    Ok(T::default())
}
