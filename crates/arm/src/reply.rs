//! Reading an HTTP reply.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Error, Result};

/// ARM's longest window is an hour, so a longer wait is a mistake.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);

pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Reply {
    pub fn success(self) -> Result<Self> {
        if self.status.is_success() { Ok(self) } else { Err(Error::from_reply(&self)) }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok().map(str::trim).filter(|value| !value.is_empty())
    }

    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.body)
            .map_err(|error| Error::unavailable(format!("cannot read the reply: {error}")))
    }

    pub fn json_or_null(&self) -> Value {
        self.json().unwrap_or_default()
    }

    pub fn retry_after(&self) -> Option<Duration> {
        let millis = |name| self.header(name)?.parse().ok().map(Duration::from_millis);
        let standard = || {
            let value = self.header("retry-after")?;
            let date = || DateTimeParser::new().parse_timestamp(value).ok().map(time_until);
            value.parse().ok().map(Duration::from_secs).or_else(date)
        };
        let wait = millis("retry-after-ms").or_else(|| millis("x-ms-retry-after-ms"));
        wait.or_else(standard).map(|wait| wait.min(MAX_RETRY_AFTER))
    }
}

/// Zero for a moment in the past.
pub fn time_until(moment: Timestamp) -> Duration {
    moment.duration_since(Timestamp::now()).try_into().unwrap_or_default()
}

/// A member found without case: Network has sent both `error` and `Error`.
pub fn field<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    let mut members = object.as_object()?.iter();
    members.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
}

pub fn text<'a>(object: &'a Value, name: &str) -> Option<&'a str> {
    field(object, name)?.as_str().filter(|text| !text.is_empty())
}
