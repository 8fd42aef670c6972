//! Gives each call to the guard an id, a span, a line in the log and its count, however it ends.

use std::time::Instant;

use anyhow::Result;
use axum::extract::{Request, State};
use axum::http::HeaderValue;
use axum::middleware::Next;
use axum::response::Response;
use opentelemetry::KeyValue;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span as _, SpanKind, Status, Tracer as _, TracerProvider};
use opentelemetry_http::HeaderExtractor;
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
pub use opentelemetry_sdk::trace::SdkTracer as Tracer;
use opentelemetry_sdk::trace::{SdkTracerProvider, Span};
use tracing::Instrument;

use super::metrics;
use crate::{grpc, litellm};

const ROUTES: [&str; 6] = ["identify", "classify", "act", "judge", "info", "litellm"];
const REQUEST_ID: &str = "x-request-id";
const MAX_ID_BYTES: usize = 128;
/// nginx's status for a caller that left before its reply.
const CALLER_LEFT: u16 = 499;

/// With no endpoint, spans are not sent anywhere, and only their ids are used.
pub fn provider(endpoint: Option<&str>) -> Result<SdkTracerProvider> {
    let name = std::env::var("OTEL_SERVICE_NAME").unwrap_or_else(|_| "edic".into());
    let builder = SdkTracerProvider::builder().with_resource(Resource::builder().with_service_name(name).build());
    let Some(endpoint) = endpoint else { return Ok(builder.build()) };
    Ok(builder.with_batch_exporter(SpanExporter::builder().with_http().with_endpoint(endpoint).build()?).build())
}

pub fn tracer(provider: &SdkTracerProvider) -> Tracer {
    provider.tracer("edic")
}

/// A request in progress. It is recorded when it is dropped, which is also what happens when its caller leaves.
struct Record {
    protocol: &'static str,
    route: &'static str,
    status: u16,
    started: Instant,
    span: Span,
    log: tracing::Span,
}

impl Drop for Record {
    fn drop(&mut self) {
        let (Self { protocol, route, status, .. }, elapsed) = (&*self, self.started.elapsed());
        let status = if std::thread::panicking() { 500 } else { *status };
        let milliseconds = elapsed.as_micros() as f64 / 1000.0;
        metrics::request(protocol, route, status, elapsed);
        self.log.in_scope(|| tracing::info!(protocol, route, status, milliseconds, "request"));
        self.span.set_attribute(KeyValue::new("http.response.status_code", i64::from(status)));
        if status >= 500 {
            self.span.set_status(Status::error(""));
        }
    }
}

pub async fn observe(State(tracer): State<Tracer>, request: Request, next: Next) -> Response {
    let (protocol, prefix) = if grpc::is_grpc(&request) { ("grpc", "/edic.v1.Guard/") } else { ("http", "/v1/") };
    let path = request.uri().path();
    let Some(name) = path.strip_prefix(prefix).or((path == litellm::ROUTE).then_some("litellm")) else {
        return next.run(request).await;
    };
    let route = ROUTES.into_iter().find(|route| route.eq_ignore_ascii_case(name)).unwrap_or("other");

    let parent = TraceContextPropagator::new().extract(&HeaderExtractor(request.headers()));
    let mut span = tracer.span_builder(route).with_kind(SpanKind::Server).start_with_context(&tracer, &parent);
    let sent = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok());
    let sent = sent.filter(|id| (1..=MAX_ID_BYTES).contains(&id.len()));
    let request_id = sent.map_or_else(|| span.span_context().span_id().to_string(), String::from);
    span.set_attribute(KeyValue::new("edic.protocol", protocol));
    span.set_attribute(KeyValue::new("edic.request_id", request_id.clone()));
    let log = tracing::error_span!("request", request_id, trace_id = %span.span_context().trace_id());

    let mut record = Record { protocol, route, status: CALLER_LEFT, started: Instant::now(), span, log: log.clone() };
    let mut response = next.run(request).instrument(log).await;
    record.status = grpc::failure_status(response.headers()).unwrap_or(response.status().as_u16());
    let request_id = HeaderValue::try_from(request_id).expect("it came from a header, or is hex");
    response.headers_mut().insert(REQUEST_ID, request_id);
    response
}
