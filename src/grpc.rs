//! The gRPC service, with health and reflection.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::middleware::{Next, from_fn_with_state};
use edic_guard::api;
use serde::de::DeserializeOwned;
use tonic::service::Routes;
use tonic::{Request, Response, Status};
use tonic_health::ServingStatus;

use crate::failure::{Code, Failure};
use crate::service::{Call, Service};
use proto::guard_server::{Guard, GuardServer, SERVICE_NAME};

mod proto {
    tonic::include_proto!("edic.v1");
    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
}

/// gRPC has fewer codes than HTTP, so a failure also carries its HTTP status.
const HTTP_STATUS: &str = "edic-http-status";
const MAX_OPEN_MESSAGE_BYTES: usize = 4096;

type Answer<T> = Result<Response<T>, Status>;

pub async fn router(service: Arc<Service>) -> anyhow::Result<axum::Router> {
    let (reporter, health) = tonic_health::server::health_reporter();
    let report = async move |is_ready| {
        for name in ["", SERVICE_NAME] {
            let status = if is_ready { ServingStatus::Serving } else { ServingStatus::NotServing };
            reporter.set_service_status(name, status).await;
        }
    };
    report(false).await;
    let mut state = service.model.state();
    tokio::spawn(async move {
        while state.changed().await.is_ok() {
            let is_ready = state.borrow_and_update().unready().is_none();
            report(is_ready).await;
        }
    });
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let guard = GuardServer::new(Adapter(service.clone())).max_decoding_message_size(service.capacity.max_body_bytes);
    let routes = Routes::new(guard)
        .add_service(health.max_decoding_message_size(MAX_OPEN_MESSAGE_BYTES))
        .add_service(reflection().build_v1()?.max_decoding_message_size(MAX_OPEN_MESSAGE_BYTES));
    Ok(routes
        .add_service(reflection().build_v1alpha()?.max_decoding_message_size(MAX_OPEN_MESSAGE_BYTES))
        .into_axum_router()
        .layer(from_fn_with_state(service, admit)))
}

/// Admits calls to the guard before tonic reads and decodes them.
async fn admit(service: State<Arc<Service>>, request: axum::extract::Request, next: Next) -> axum::response::Response {
    if !request.uri().path().starts_with(&format!("/{SERVICE_NAME}/")) {
        // Health and reflection need no key, so an unfinished message must not hold its connection open.
        let reply = tokio::time::timeout(service.capacity.body_timeout, next.run(request)).await;
        return reply.unwrap_or_else(|_| Status::deadline_exceeded("the message did not arrive").into_http());
    }
    let deadline = request.headers().get("grpc-timeout").and_then(|value| timeout(value.to_str().ok()?));
    service.admit(request, next, deadline).await.unwrap_or_else(|failure| Status::from(failure).into_http())
}

/// A `grpc-timeout` header, which tonic reads only in a server of its own.
fn timeout(header: &str) -> Option<Duration> {
    const UNITS: [(char, Duration); 6] = [
        ('H', Duration::from_hours(1)),
        ('M', Duration::from_mins(1)),
        ('S', Duration::from_secs(1)),
        ('m', Duration::from_millis(1)),
        ('u', Duration::from_micros(1)),
        ('n', Duration::from_nanos(1)),
    ];
    UNITS.into_iter().find_map(|(letter, unit)| unit.checked_mul(header.strip_suffix(letter)?.parse().ok()?))
}

pub fn is_grpc(request: &axum::extract::Request) -> bool {
    request.headers().get("content-type").is_some_and(|value| value.as_bytes().starts_with(b"application/grpc"))
}

/// The HTTP status that a failed call stands for. tonic's own failures are about messages that it could not decode.
pub fn failure_status(headers: &axum::http::HeaderMap) -> Option<u16> {
    headers.get("grpc-status")?;
    Some(headers.get(HTTP_STATUS).and_then(|status| status.to_str().ok()?.parse().ok()).unwrap_or(400))
}

impl From<Failure> for Status {
    fn from(failure: Failure) -> Self {
        let (http, grpc) = failure.code.statuses();
        let mut status = Self::new(grpc, failure.message);
        status.metadata_mut().insert(HTTP_STATUS, http.as_u16().into());
        status
    }
}

struct Adapter(Arc<Service>);

impl Adapter {
    async fn handle<I, O: DeserializeOwned>(
        &self,
        request: Request<I>,
        call: fn(I) -> Result<Call, Failure>,
    ) -> Answer<O> {
        let reply = self.0.answer(call(request.into_inner())?).await?;
        // A message has the fields of its JSON reply, so serde maps one onto the other.
        let message = serde_json::to_value(reply).and_then(serde_json::from_value);
        message.map(Response::new).map_err(|error| Status::internal(error.to_string()))
    }
}

#[tonic::async_trait]
impl Guard for Adapter {
    async fn identify(&self, request: Request<proto::ClassifyRequest>) -> Answer<proto::IdentifyReply> {
        self.handle(request, |message| classify_request(message).map(Call::Identify)).await
    }

    async fn classify(&self, request: Request<proto::ClassifyRequest>) -> Answer<proto::ClassifyReply> {
        self.handle(request, |message| classify_request(message).map(Call::Classify)).await
    }

    async fn act(&self, request: Request<proto::ActRequest>) -> Answer<proto::ActReply> {
        self.handle(request, |message| act_request(message).map(Call::Act)).await
    }

    async fn judge(&self, request: Request<proto::JudgeRequest>) -> Answer<proto::JudgeReply> {
        let call = |proto::JudgeRequest { query, documents, instruction, response, explain }| {
            Ok(Call::Judge(api::JudgeRequest { query, documents, instruction, response, explain }))
        };
        self.handle(request, call).await
    }
}

fn classify_request(message: proto::ClassifyRequest) -> Result<api::ClassifyRequest, Failure> {
    let proto::ClassifyRequest { query, documents, format, preset, threshold, include_context, method } = message;
    let (format, preset, method) = (choice("format", format)?, choice("preset", preset)?, choice("method", method)?);
    Ok(api::ClassifyRequest { query, documents, format, preset, threshold, include_context, method })
}

fn act_request(message: proto::ActRequest) -> Result<api::ActRequest, Failure> {
    Ok(api::ActRequest {
        query: message.query,
        documents: message.documents,
        format: choice("format", message.format)?,
        preset: choice("preset", message.preset)?,
        threshold: message.threshold,
        include_context: message.include_context,
        method: choice("method", message.method)?,
        trigger: message.trigger,
        judge: message.judge,
        candidates: message.candidates,
        max_tokens: message.max_tokens,
        temperature: message.temperature,
        seed: message.seed,
    })
}

fn choice<T: DeserializeOwned>(field: &str, name: Option<String>) -> Result<Option<T>, Failure> {
    serde_json::from_value(name.into()).map_err(|error| Failure::new(Code::InvalidRequest, format!("{field}: {error}")))
}
