//! The metrics that every Go component of Kubernetes has, and that dashboards therefore expect.

use std::sync::LazyLock;

use http::{Method, StatusCode};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use rustix::process::{Resource, getrlimit};

static REQUESTS: LazyLock<Family<[(&str, String); 3], Counter>> = LazyLock::new(Family::default);

pub fn register(registry: &mut Registry) {
    registry.register("rest_client_requests", "Requests to the API server", REQUESTS.clone());
    registry.register_collector(Box::new(Descriptors));
}

/// `status` is `None` if no reply came.
pub(super) fn count_request(host: &str, method: &Method, status: Option<StatusCode>) {
    let code = status.as_ref().map_or("<error>", StatusCode::as_str);
    let labels = [("code", code.into()), ("host", host.into()), ("method", method.to_string())];
    REQUESTS.get_or_create(&labels).inc();
}

#[derive(Debug)]
struct Descriptors;

impl Collector for Descriptors {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        let open = std::fs::read_dir("/proc/self/fd").ok().map(|all| all.count() as u64);
        for (name, help, value) in [
            ("process_open_fds", "Open file descriptors", open),
            ("process_max_fds", "The most that may be open", getrlimit(Resource::Nofile).current),
        ] {
            let Some(gauge) = value.map(ConstGauge::new) else { continue };
            gauge.encode(encoder.encode_descriptor(name, help, None, gauge.metric_type())?)?;
        }
        Ok(())
    }
}
