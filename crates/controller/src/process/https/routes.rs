use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderValue, Response, StatusCode};
use prometheus_client::encoding::text::encode;
use prometheus_client::registry::Registry;

use super::access::Access;
use crate::process::readiness::Readiness;

const PLAIN: &str = "text/plain; charset=utf-8";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub struct Routes {
    pub access: Access,
    pub registry: Registry,
    pub readiness: Readiness,
}

impl Routes {
    pub async fn answer(&self, request: &Parts) -> Response<String> {
        if let Err(refusal) = self.access.check(request).await {
            return bare(refusal);
        }
        match request.uri.path() {
            "/healthz" => reply(StatusCode::OK, PLAIN, "ok".into()),
            "/readyz" if self.readiness.is_ready() => reply(StatusCode::OK, PLAIN, "ok".into()),
            "/readyz" => bare(StatusCode::SERVICE_UNAVAILABLE),
            "/metrics" | "/metrics/v2" => {
                let mut text = String::new();
                match encode(&mut text, &self.registry) {
                    Ok(()) => reply(StatusCode::OK, OPEN_METRICS, text),
                    Err(_) => bare(StatusCode::INTERNAL_SERVER_ERROR),
                }
            }
            _ => bare(StatusCode::NOT_FOUND),
        }
    }
}

fn bare(status: StatusCode) -> Response<String> {
    reply(status, PLAIN, format!("{status}\n"))
}

fn reply(status: StatusCode, content_type: &'static str, body: String) -> Response<String> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-cache, private"));
    response
}
