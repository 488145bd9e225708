//! The HTTP port: probes, metrics and the status page.

mod door;
mod listener;
mod metrics;
mod readiness;
mod status;

use std::sync::Arc;

use hyper::header::{self, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, StatusCode};
pub(crate) use listener::start;
use tokio::task::spawn_blocking;

use self::door::Visitor;
use crate::Node;

type Response = hyper::Response<String>;

/// A path, its media type, and its content.
const PAGE: [(&str, &str, &str); 4] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/page.css", "text/css; charset=utf-8", include_str!("page/page.css")),
    ("/page.js", "text/javascript; charset=utf-8", include_str!("page/page.js")),
    ("/icon.svg", "image/svg+xml", include_str!("page/icon.svg")),
];

/// Trusted types, with no policy allowed, leave a script no way to turn text into markup.
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

async fn respond(node: Arc<Node>, visitor: &Visitor, request: Parts) -> Response {
    if ![Method::GET, Method::HEAD].contains(&request.method) {
        let refusal = text(StatusCode::METHOD_NOT_ALLOWED, "this port is read-only");
        return with_header(refusal, header::ALLOW, "GET, HEAD");
    }
    let path = request.uri.path();
    match path {
        "/healthz" => return text(StatusCode::OK, "ok"),
        "/readyz" => {
            return match readiness::check(&node) {
                Ok(()) => text(StatusCode::OK, "ready"),
                Err(why) => text(StatusCode::SERVICE_UNAVAILABLE, &format!("not ready: {why}")),
            };
        }
        _ => {}
    }
    if let Some(refusal) = door::refusal(&node, visitor, &request.headers) {
        return refusal;
    }
    match (path, PAGE.iter().find(|(known, ..)| *known == path)) {
        (_, Some((_, media_type, content))) => document(media_type, (*content).into()),
        // This takes locks that commands take too, so the probes' thread must not run it.
        ("/metrics", _) => match spawn_blocking(move || metrics::render(&node)).await {
            Ok(metrics) => document("text/plain; version=0.0.4; charset=utf-8", metrics),
            Err(error) => text(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()),
        },
        ("/status.json", _) => document("application/json", status::of(&node).await.to_string()),
        _ => text(StatusCode::NOT_FOUND, "the paths are /, /metrics, /healthz and /readyz"),
    }
}

fn document(media_type: &'static str, content: String) -> Response {
    let headers = [
        (header::CONTENT_TYPE, media_type),
        (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
        (header::REFERRER_POLICY, "no-referrer"),
        (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
    ];
    let add = |response, (name, value)| with_header(response, name, value);
    headers.into_iter().fold(Response::new(content), add)
}

fn text(status: StatusCode, line: &str) -> Response {
    let mut response = document("text/plain; charset=utf-8", format!("{line}\n"));
    *response.status_mut() = status;
    response
}

fn with_header(mut response: Response, name: HeaderName, value: &'static str) -> Response {
    response.headers_mut().insert(name, HeaderValue::from_static(value));
    response
}
