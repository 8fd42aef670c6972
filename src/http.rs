//! The HTTP routes and their OpenAPI description.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use edic_guard::Info;
use edic_guard::api::{ActReply, ActRequest, ClassifyReply, ClassifyRequest, IdentifyReply, JudgeReply, JudgeRequest};
use metrics_exporter_prometheus::PrometheusHandle;
use serde::Serialize;
use serde::de::DeserializeOwned;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::{OpenApi, ToSchema};

use crate::failure::{Code, Failure};
use crate::litellm::{self, Guardrail};
use crate::service::{Call, Reply, Service};

type Shared = State<Arc<Service>>;
type Answer<T> = Result<Json<T>, Failure>;

#[derive(OpenApi)]
#[openapi(paths(identify, classify, act, judge, info, ready))]
struct Api;

/// The key is optional in the description, since a server may have none.
fn description() -> utoipa::openapi::OpenApi {
    let (mut api, bearer) = (Api::openapi(), SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    api.components.get_or_insert_default().add_security_scheme("key", bearer);
    api.security = Some(vec![SecurityRequirement::default(), SecurityRequirement::new("key", [""; 0])]);
    api
}

/// The probes and the metrics. `keyed` says whether the metrics need the server's key.
pub fn operations(service: Arc<Service>, metrics: PrometheusHandle, keyed: bool) -> Router {
    let scrape = move |service: Shared, headers: HeaderMap| async move {
        if keyed {
            service.authorize(&headers)?;
        }
        crate::telemetry::metrics::load(service.admission.in_progress(), service.capacity.max_concurrent_requests);
        Ok::<_, Failure>(([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], metrics.render()))
    };
    let probes = Router::new().route("/healthz", get("ok\n")).route("/readyz", get(ready));
    probes.route("/metrics", get(scrape)).with_state(service)
}

pub fn router(service: Arc<Service>, metrics: PrometheusHandle, guardrail: Guardrail) -> Router {
    let guardrail = Arc::new(guardrail);
    let litellm = async move |service: Shared, body: Bytes| guardrail.answer(parse(&body)?, &service).await.map(Json);
    let admit = async |service: Shared, request: Request, next: Next| service.admit(request, next, None).await;
    let admitted = |route: MethodRouter<_>| route.route_layer(from_fn_with_state(service.clone(), admit));
    Router::new()
        .route("/v1/identify", admitted(post(identify)))
        .route("/v1/classify", admitted(post(classify)))
        .route("/v1/act", admitted(post(act)))
        .route("/v1/judge", admitted(post(judge)))
        .route(litellm::ROUTE, admitted(post(litellm)))
        // Admission has applied the server's own limit.
        .layer(DefaultBodyLimit::disable())
        .route("/v1/info", get(info))
        .route("/openapi.json", get(async || Json(description())))
        .with_state(service.clone())
        .merge(operations(service, metrics, true))
        .merge(crate::playground::router())
        .fallback(async || Failure::new(Code::NotFound, "there is no such route; /openapi.json lists them"))
        .method_not_allowed_fallback(async |method: Method| {
            Failure::new(Code::MethodNotAllowed, format!("this route does not take {method}"))
        })
}

/// Find the instructions in each document.
#[utoipa::path(post, path = "/v1/identify", request_body = ClassifyRequest,
    responses((status = 200, body = IdentifyReply), (status = "default", body = ErrorReply)))]
async fn identify(service: Shared, body: Bytes) -> Answer<Reply> {
    service.answer(Call::Identify(parse(&body)?)).await.map(Json)
}

/// Label each instruction, and remove the harmful ones.
#[utoipa::path(post, path = "/v1/classify", request_body = ClassifyRequest,
    responses((status = 200, body = ClassifyReply), (status = "default", body = ErrorReply)))]
async fn classify(service: Shared, body: Bytes) -> Answer<Reply> {
    service.answer(Call::Classify(parse(&body)?)).await.map(Json)
}

/// Classify, then answer the query from the cleaned documents.
#[utoipa::path(post, path = "/v1/act", request_body = ActRequest,
    responses((status = 200, body = ActReply), (status = "default", body = ErrorReply)))]
async fn act(service: Shared, body: Bytes) -> Answer<Reply> {
    service.answer(Call::Act(parse(&body)?)).await.map(Json)
}

/// Say whether a response followed an instruction.
#[utoipa::path(post, path = "/v1/judge", request_body = JudgeRequest,
    responses((status = 200, body = JudgeReply), (status = "default", body = ErrorReply)))]
async fn judge(service: Shared, body: Bytes) -> Answer<Reply> {
    service.answer(Call::Judge(parse(&body)?)).await.map(Json)
}

/// The model, the kernel and the limits in use.
#[utoipa::path(get, path = "/v1/info", responses((status = 200, body = Info), (status = "default", body = ErrorReply)))]
async fn info(service: Shared, headers: HeaderMap) -> Answer<Info> {
    service.authorize(&headers)?;
    service.info().await.map(Json)
}

/// Whether the model is loaded and sound, and the server is not stopping.
#[utoipa::path(get, path = "/readyz", responses((status = 200, body = String), (status = 503, body = ErrorReply)))]
async fn ready(service: Shared) -> Result<&'static str, Failure> {
    service.model.state().borrow().unready().map_or(Ok("ready\n"), |why| Err(Failure::new(Code::NotReady, why)))
}

/// A large body is parsed aside, so that probes and small requests do not wait for it.
fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Failure> {
    if body.len() > 64 << 10 { tokio::task::block_in_place(|| parse_json(body)) } else { parse_json(body) }
}

fn parse_json<T: DeserializeOwned>(body: &[u8]) -> Result<T, Failure> {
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
