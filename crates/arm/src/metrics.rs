//! Metrics for each kind of request, under the names that upstream exports.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::Method;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::budget::Class;
use crate::target::Target;
use crate::{Error, ErrorKind, lock};

/// Users name resource groups and Azure names error codes, so neither set has an end.
const MAX_LABEL_SETS: usize = 500;

type Labels = Vec<(&'static str, String)>;
type Histograms = Family<Labels, Histogram, fn() -> Histogram>;

/// Clones share their values, so one set can outlive many clients.
#[derive(Clone)]
pub struct Metrics {
    requests: Histograms,
    operations: Histograms,
    errors: Family<Labels, Counter>,
    held: Family<Labels, Counter>,
    throttled: Family<Labels, Counter>,
    remaining: Family<Labels, Gauge>,
    label_sets: Arc<Mutex<HashSet<Labels>>>,
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            requests: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(0.025, 2.0, 12))
            }),
            operations: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(0.25, 2.0, 13))
            }),
            errors: Family::default(),
            held: Family::default(),
            throttled: Family::default(),
            remaining: Family::default(),
            label_sets: Arc::default(),
        }
    }
}

impl Metrics {
    pub fn register(&self, registry: &mut Registry) {
        let Self { requests, operations, errors, held, throttled, remaining, .. } = self.clone();
        registry.register("arm_request_duration_seconds", "Time for one HTTP exchange", requests);
        registry.register("arm_operation_duration_seconds", "Time until a write ended", operations);
        registry.register("arm_request_errors_counter", "Failed requests and operations", errors);
        registry.register("arm_request_rate_limit_counter", "Requests held by the budget", held);
        registry.register("arm_request_throttle_counter", "Requests throttled by Azure", throttled);
        registry.register("arm_budget_remaining", "Requests left, as ARM last said", remaining);
    }

    pub(crate) fn of(&self, method: &Method, target: &Target) -> Recorder<'_> {
        let labels = vec![
            ("subscription_id", label(&target.subscription)),
            ("resource_group", label(&target.group)),
            ("resource", label(&target.types)),
            ("method", method.to_string()),
        ];
        Recorder { metrics: self, labels: self.bounded(labels) }
    }

    fn bounded(&self, labels: Labels) -> Labels {
        let mut seen = lock(&self.label_sets);
        if seen.len() < MAX_LABEL_SETS {
            seen.insert(labels.clone());
        }
        if seen.contains(&labels) {
            return labels;
        }
        labels.into_iter().map(|(name, _)| (name, "other".to_owned())).collect()
    }
}

pub(crate) struct Recorder<'a> {
    metrics: &'a Metrics,
    labels: Labels,
}

impl Recorder<'_> {
    pub fn request(&self, took: Duration) {
        self.metrics.requests.get_or_create(&self.labels).observe(took.as_secs_f64());
    }

    pub fn operation(&self, took: Duration) {
        self.metrics.operations.get_or_create(&self.labels).observe(took.as_secs_f64());
    }

    pub fn held(&self) {
        self.metrics.held.get_or_create(&self.labels).inc();
    }

    pub fn remaining(&self, class: Class, count: u32) {
        let subscription = self.labels.iter().take(1).cloned();
        let labels = subscription.chain([("bucket", class.plural().to_owned())]).collect();
        self.metrics.remaining.get_or_create(&labels).set(count.into());
    }

    pub fn error(&self, error: &Error) {
        if error.kind() == ErrorKind::Throttled {
            self.metrics.throttled.get_or_create(&self.labels).inc();
        }
        let status = error.status().map(|status| status.as_str().to_owned());
        let mut labels = self.labels.clone();
        labels.push(("status_code", status.unwrap_or_default()));
        labels.push(("error_code", label(error.code().unwrap_or_default())));
        self.metrics.errors.get_or_create(&self.metrics.bounded(labels)).inc();
    }
}

fn label(text: &str) -> String {
    text.chars().filter(|c| c.is_alphanumeric() || "-_./()".contains(*c)).take(90).collect()
}
