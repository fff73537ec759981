//! An HTTPS listener that answers JSON with JSON, as an admission webhook does.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::Result;
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;

use super::routes::{PLAIN, bare, reply};
use super::{HttpsSettings, Port};
use crate::process::listener;

/// The API server takes objects of 3 MiB, and a review has two.
const LARGEST_BODY: usize = 7 * 1024 * 1024;

/// Serves `/healthz`, and posts to `path`, to anyone. `answer` gives `None` for a body that it cannot read.
pub async fn serve_posts(
    settings: HttpsSettings,
    path: &'static str,
    answer: impl Fn(&[u8]) -> Option<String> + Send + Sync + 'static,
) -> Result<Infallible> {
    let answer = Arc::new(answer);
    let converse = move |stream| {
        let answer = answer.clone();
        async move { listener::answer_request(stream, |it| respond(it, path, &*answer)).await }
    };
    Port::bind(&settings)?.serve(converse).await
}

async fn respond(
    request: Request<Incoming>,
    path: &str,
    answer: impl Fn(&[u8]) -> Option<String>,
) -> Response<String> {
    match request.uri().path() {
        "/healthz" => return reply(StatusCode::OK, PLAIN, "ok".into()),
        other if other != path => return bare(StatusCode::NOT_FOUND),
        _ if request.method() != Method::POST => return bare(StatusCode::METHOD_NOT_ALLOWED),
        _ => {}
    }
    let body = Limited::new(request.into_body(), LARGEST_BODY).collect().await;
    match body.ok().and_then(|body| answer(&body.to_bytes())) {
        Some(json) => reply(StatusCode::OK, "application/json", json),
        None => bare(StatusCode::BAD_REQUEST),
    }
}
