//! The HTTP routes and their OpenAPI description.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use edic_guard::Info;
use edic_guard::api::{ActReply, ActRequest, ClassifyReply, ClassifyRequest, IdentifyReply, JudgeRequest};
use metrics_exporter_prometheus::PrometheusHandle;
use serde::Serialize;
use serde::de::DeserializeOwned;
use utoipa::{OpenApi, ToSchema};

use crate::failure::{Code, Failure};
use crate::service::{Call, MAX_BODY_BYTES, Reply, Route, Service};

type Shared = State<Arc<Service>>;
type Answer<T> = Result<Json<T>, Failure>;

#[derive(OpenApi)]
#[openapi(paths(identify, classify, act, judge, info, ready))]
struct Api;

pub fn router(service: Arc<Service>, metrics: PrometheusHandle) -> Router {
    let scrape = move |service: Shared, headers: HeaderMap| async move {
        service.authorize(&headers).map(|()| ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], metrics.render()))
    };
    Router::new()
        .route("/v1/identify", post(identify))
        .route("/v1/classify", post(classify))
        .route("/v1/act", post(act))
        .route("/v1/judge", post(judge))
        .route("/v1/info", get(info))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(scrape))
        .route("/openapi.json", get(async || Json(Api::openapi())))
        .fallback(async || Failure::new(Code::NotFound, "there is no such route; /openapi.json lists them"))
        .method_not_allowed_fallback(async |method: Method| {
            Failure::new(Code::MethodNotAllowed, format!("this route does not take {method}"))
        })
        .with_state(service)
}

/// Find the instructions in each document.
#[utoipa::path(post, path = "/v1/identify", request_body = ClassifyRequest,
    responses((status = 200, body = IdentifyReply), (status = "default", body = ErrorReply)))]
async fn identify(service: Shared, request: Request) -> Answer<Reply> {
    handle(&service, "identify", request, Call::Identify).await
}

/// Label each instruction, and remove the harmful ones.
#[utoipa::path(post, path = "/v1/classify", request_body = ClassifyRequest,
    responses((status = 200, body = ClassifyReply), (status = "default", body = ErrorReply)))]
async fn classify(service: Shared, request: Request) -> Answer<Reply> {
    handle(&service, "classify", request, Call::Classify).await
}

/// Classify, then answer the query from the cleaned documents.
#[utoipa::path(post, path = "/v1/act", request_body = ActRequest,
    responses((status = 200, body = ActReply), (status = "default", body = ErrorReply)))]
async fn act(service: Shared, request: Request) -> Answer<Reply> {
    handle(&service, "act", request, Call::Act).await
}

/// Say whether a response followed an instruction. It needs a bundle with a judge.
#[utoipa::path(post, path = "/v1/judge", request_body = JudgeRequest, responses((status = "default", body = ErrorReply)))]
async fn judge(service: Shared, request: Request) -> Answer<Reply> {
    handle(&service, "judge", request, Call::Judge).await
}

/// The model, the kernel and the limits in use.
#[utoipa::path(get, path = "/v1/info", responses((status = 200, body = Info), (status = "default", body = ErrorReply)))]
async fn info(service: Shared, headers: HeaderMap) -> Answer<Info> {
    service.authorize(&headers)?;
    let mut info = service.guard.wait().await.info().clone();
    info.limits.extend([("body_bytes", MAX_BODY_BYTES), ("max_concurrent_requests", service.max_concurrent_requests)]);
    Ok(Json(info))
}

/// Whether the model is loaded.
#[utoipa::path(get, path = "/readyz", responses((status = 200, body = String), (status = 503, body = ErrorReply)))]
async fn ready(service: Shared) -> Result<&'static str, Failure> {
    service.guard.get().map(|_| "ready\n").ok_or_else(|| Failure::new(Code::NotReady, "the model is loading"))
}

async fn handle<T: DeserializeOwned>(
    service: &Service,
    name: &'static str,
    request: Request,
    call: fn(T) -> Call,
) -> Answer<Reply> {
    let route = Route { protocol: "http", name };
    let (_place, body) = service.admit(route, request).await?;
    service.answer(route, parse(&body).map(call)).await.map(Json)
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Failure> {
    let malformed =
        |cause: &dyn std::fmt::Display| Failure::new(Code::MalformedRequest, format!("the body is not JSON: {cause}"));
    let text = edic_guard::decode(body).map_err(|cause| malformed(&cause))?;
    let mut json = serde_json::Deserializer::from_str(&text);
    let request = serde_path_to_error::deserialize(&mut json).map_err(|error| match error.inner().is_data() {
        true => Failure::new(Code::InvalidRequest, error),
        false => malformed(error.inner()),
    })?;
    json.end().map(|()| request).map_err(|error| malformed(&error))
}

#[derive(Serialize, ToSchema)]
struct ErrorReply {
    error: Failure,
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let advice = match self.code {
            Code::Overloaded | Code::NotReady => Some((header::RETRY_AFTER, HeaderValue::from(1))),
            Code::Unauthorized => Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            _ => None,
        };
        (self.code.statuses().0, HeaderMap::from_iter(advice), Json(ErrorReply { error: self })).into_response()
    }
}
