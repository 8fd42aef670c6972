//! What HTTP and gRPC share: the key check, admission, the call into the guard, and its metrics.

use std::time::{Duration, Instant};

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, Request};
use axum::http::{HeaderMap, StatusCode, header};
use edic_guard::Guard;
use edic_guard::api::{ActReply, ActRequest, ClassifyReply, ClassifyRequest, IdentifyReply, JudgeRequest};
use serde::Serialize;
use subtle::ConstantTimeEq;
use tokio::sync::{Semaphore, SemaphorePermit, SetOnce};

use crate::config::Serve;
use crate::failure::{Code, Failure};
use crate::telemetry;

/// The most bytes in a request as it is sent. Escapes make that several times its text.
pub const MAX_BODY_BYTES: usize = 16 << 20;
/// A stalled upload gives up its place after this long.
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

pub enum Call {
    Identify(ClassifyRequest),
    Classify(ClassifyRequest),
    Act(ActRequest),
    Judge(#[expect(dead_code, reason = "no bundle has a judge to read it")] JudgeRequest),
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Reply {
    Identify(IdentifyReply),
    Classify(ClassifyReply),
    Act(ActReply),
}

/// The labels of a request's metrics.
#[derive(Clone, Copy)]
pub struct Route {
    pub protocol: &'static str,
    pub name: &'static str,
}

pub struct Service {
    /// Set once the model is loaded. Requests that come earlier wait for it.
    pub guard: SetOnce<Guard>,
    pub max_concurrent_requests: usize,
    key: Option<String>,
    places: Semaphore,
}

impl Service {
    pub fn new(options: &Serve) -> Self {
        let max_concurrent_requests = options.max_concurrent_requests as usize;
        let places = Semaphore::new(max_concurrent_requests);
        Self { guard: SetOnce::new(), max_concurrent_requests, key: options.api_key.clone(), places }
    }

    pub fn authorize(&self, headers: &HeaderMap) -> Result<(), Failure> {
        let Some(key) = &self.key else { return Ok(()) };
        let sent =
            headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked("bearer ".len()));
        match sent {
            Some((scheme, sent)) if scheme.eq_ignore_ascii_case(b"bearer ") && sent.ct_eq(key.as_bytes()).into() => {
                Ok(())
            }
            _ => Err(Failure::new(Code::Unauthorized, "send the server's key as `Authorization: Bearer KEY`")),
        }
    }

    /// Checks the key and takes a place, and only then reads the body. The place is held until it is dropped.
    pub async fn admit(&self, route: Route, request: Request) -> Result<(SemaphorePermit<'_>, Bytes), Failure> {
        let (started, allowed) = (Instant::now(), self.authorize(request.headers()));
        let admitted = async {
            allowed?;
            let place = self.places.try_acquire().map_err(|_| {
                let message =
                    format!("max_concurrent_requests is {}, and all are in use", self.max_concurrent_requests);
                Failure::new(Code::Overloaded, message)
            })?;
            Ok((place, read_body(request).await?))
        };
        admitted.await.inspect_err(|failure| telemetry::record(route, Err(failure), started.elapsed()))
    }

    /// Answers an admitted request, which its protocol has turned into `call`.
    pub async fn answer(&self, route: Route, call: Result<Call, Failure>) -> Result<Reply, Failure> {
        let started = Instant::now();
        let result = async { self.run(call?).await }.await;
        telemetry::record(route, result.as_ref(), started.elapsed());
        result
    }

    async fn run(&self, call: Call) -> Result<Reply, Failure> {
        let guard = self.guard.wait().await;
        Ok(match call {
            Call::Identify(request) => Reply::Identify(guard.identify(request).await?),
            Call::Classify(request) => Reply::Classify(guard.classify(request).await?),
            Call::Act(request) => Reply::Act(guard.act(request).await?),
            Call::Judge(_) => Err(edic_guard::Error::Unsupported { feature: "`judge`", role: "judge" })?,
        })
    }
}

async fn read_body(mut request: Request) -> Result<Bytes, Failure> {
    DefaultBodyLimit::max(MAX_BODY_BYTES).apply(&mut request);
    match tokio::time::timeout(BODY_TIMEOUT, Bytes::from_request(request, &())).await {
        Ok(Ok(body)) => Ok(body),
        Ok(Err(rejection)) if rejection.status() == StatusCode::PAYLOAD_TOO_LARGE => {
            Err(Failure::new(Code::TooLarge, format!("the body is past body_bytes, {MAX_BODY_BYTES}")))
        }
        Ok(Err(rejection)) => Err(Failure::new(Code::MalformedRequest, rejection.body_text())),
        Err(_) => Err(Failure::new(Code::Timeout, format!("the body did not arrive within {BODY_TIMEOUT:?}"))),
    }
}
