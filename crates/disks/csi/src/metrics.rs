//! A log line and metrics for each call that changes something, under upstream's names.

use std::sync::{Arc, OnceLock};

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use tokio::time::Instant;
use tonic::{Code, Status};

const BUCKETS: [f64; 15] =
    [0.1, 0.2, 0.5, 1.0, 5.0, 10.0, 15.0, 20.0, 30.0, 40.0, 50.0, 60.0, 100.0, 200.0, 300.0];
const OPERATIONS: [(&str, &str); 13] = [
    ("CreateVolume", "controller_create_volume"),
    ("DeleteVolume", "controller_delete_volume"),
    ("ControllerPublishVolume", "controller_publish_volume"),
    ("ControllerUnpublishVolume", "controller_unpublish_volume"),
    ("ControllerExpandVolume", "controller_expand_volume"),
    ("ControllerModifyVolume", "controller_modify_volume"),
    ("CreateSnapshot", "controller_create_snapshot"),
    ("DeleteSnapshot", "controller_delete_snapshot"),
    ("NodeStageVolume", "node_stage_volume"),
    ("NodeUnstageVolume", "node_unstage_volume"),
    ("NodePublishVolume", "node_publish_volume"),
    ("NodeUnpublishVolume", "node_unpublish_volume"),
    ("NodeExpandVolume", "node_expand_volume"),
];

type Labels = Vec<(&'static str, String)>;
type Histograms = Family<Labels, Histogram, fn() -> Histogram>;

/// Clones share their values.
#[derive(Clone)]
pub struct Metrics {
    durations: Histograms,
    durations_by_sku: Histograms,
    total: Family<Labels, Counter>,
}

/// What only a call's handler knows. It travels in the request's extensions.
#[derive(Default)]
pub(crate) struct Detail {
    /// A suffix for the operation's name, such as `_from_snapshot`.
    pub variant: OnceLock<&'static str>,
    pub sku: OnceLock<String>,
}

impl Detail {
    pub fn of<T>(request: &tonic::Request<T>) -> Arc<Self> {
        request.extensions().get().cloned().unwrap_or_default()
    }
}

impl Default for Metrics {
    fn default() -> Self {
        let histograms = || Histograms::new_with_constructor(|| Histogram::new(BUCKETS));
        Self { durations: histograms(), durations_by_sku: histograms(), total: Family::default() }
    }
}

impl Metrics {
    pub fn register(&self, registry: &mut Registry) {
        let Self { durations, durations_by_sku, total } = self.clone();
        let registry = registry.sub_registry_with_prefix("azuredisk_csi_driver");
        registry.register("operation_duration_seconds", "Time for a CSI call", durations);
        registry.register(
            "operation_duration_seconds_labeled",
            "Time for a CSI call, by the disk's SKU",
            durations_by_sku,
        );
        registry.register("operations", "CSI calls that change something", total);
    }

    fn record(&self, operation: &str, detail: &Detail, is_success: bool, seconds: f64) {
        let operation = format!("{operation}{}", detail.variant.get().unwrap_or(&""));
        let mut labels = vec![("operation", operation), ("success", is_success.to_string())];
        self.total.get_or_create(&labels).inc();
        self.durations.get_or_create(&labels).observe(seconds);
        if let Some(sku) = detail.sku.get() {
            labels.push(("storage_account_type", sku.replace(|c: char| !c.is_alphanumeric(), "_")));
            self.durations_by_sku.get_or_create(&labels).observe(seconds);
        }
    }
}

pub(crate) async fn observe(
    State(metrics): State<Metrics>,
    mut request: Request,
    next: Next,
) -> Response {
    let method = request.uri().path().rsplit('/').next().unwrap_or_default().to_owned();
    let (detail, started) = (Arc::<Detail>::default(), Instant::now());
    request.extensions_mut().insert(detail.clone());
    let response = next.run(request).await;
    // A unary call that fails has its status in the headers.
    let failure =
        Status::from_header_map(response.headers()).filter(|status| status.code() != Code::Ok);
    let ms = started.elapsed().as_millis() as u64;
    match &failure {
        Some(status) => tracing::warn!(method, code = ?status.code(), ms, "{}", status.message()),
        None => tracing::debug!(method, ms, "answered"),
    }
    if let Some((_, operation)) = OPERATIONS.iter().find(|(name, _)| *name == method) {
        metrics.record(operation, &detail, failure.is_none(), started.elapsed().as_secs_f64());
    }
    response
}
