//! What HTTP and gRPC share: admission, the deadline, and the call into the guard.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, Request};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use edic_guard::api::{ActReply, ActRequest, ClassifyReply, ClassifyRequest, IdentifyReply, JudgeRequest};
use edic_guard::{Guard, Info};
use serde::Serialize;
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;

use crate::access::Credentials;
use crate::config::Capacity;
use crate::failure::{Code, Failure};
use crate::model::Model;
use crate::telemetry::metrics;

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

pub struct Service {
    pub model: Model,
    pub credentials: watch::Sender<Credentials>,
    pub capacity: Capacity,
    places: Semaphore,
}

impl Service {
    pub fn new(model: Model, credentials: Credentials, capacity: Capacity) -> Self {
        let places = Semaphore::new(capacity.max_concurrent_requests as usize);
        Self { model, credentials: watch::Sender::new(credentials), capacity, places }
    }

    pub fn authorize(&self, headers: &HeaderMap) -> Result<(), Failure> {
        self.credentials.borrow().authorize(headers)
    }

    pub fn in_progress(&self) -> usize {
        self.capacity.max_concurrent_requests as usize - self.places.available_permits()
    }

    /// Checks the key and takes a place, and only then reads the body. The work is dropped at the deadline.
    pub async fn admit(&self, request: Request, next: Next, deadline: Option<Duration>) -> Result<Response, Failure> {
        self.authorize(request.headers())?;
        let Capacity { max_concurrent_requests: most, request_timeout, .. } = self.capacity;
        let full = |_| Failure::new(Code::Overloaded, format!("max_concurrent_requests is {most}, and all are in use"));
        let _place = self.places.try_acquire().map_err(full)?;
        let deadline = request_timeout.min(deadline.unwrap_or(Duration::MAX));
        let late = |_| Failure::new(Code::DeadlineExceeded, format!("the request was not done within {deadline:?}"));
        let work = async { Ok(next.run(self.with_body(request).await?).await) };
        timeout(deadline, work).await.map_err(late)?
    }

    /// Answers an admitted request.
    pub async fn answer(&self, call: Call) -> Result<Reply, Failure> {
        let guard = self.guard().await?;
        let reply = match call {
            Call::Identify(request) => guard.identify(request).await.map(Reply::Identify),
            Call::Classify(request) => guard.classify(request).await.map(Reply::Classify),
            Call::Act(request) => guard.act(request).await.map(Reply::Act),
            Call::Judge(_) => Err(edic_guard::Error::Unsupported { feature: "`judge`", role: "judge" }),
        };
        let reply = reply.map_err(Failure::from);
        match &reply {
            Ok(reply) => metrics::reply(reply),
            // The other failures' messages can quote the request, so they are not logged.
            Err(Failure { code: Code::Internal, message }) => {
                tracing::error!("{message}");
                self.model.report_fault();
            }
            Err(_) => {}
        }
        reply
    }

    pub async fn info(&self) -> Result<Info, Failure> {
        let (mut info, capacity) = (self.guard().await?.info().clone(), self.capacity);
        info.limits.extend([
            ("body_bytes", capacity.max_body_bytes),
            ("max_concurrent_requests", capacity.max_concurrent_requests as usize),
            ("request_seconds", capacity.request_timeout.as_secs() as usize),
        ]);
        Ok(info)
    }

    async fn guard(&self) -> Result<Arc<Guard>, Failure> {
        self.model.guard().await.ok_or_else(|| Failure::new(Code::NotReady, "the model fails its self-test"))
    }

    /// The request, with all of its body in memory.
    async fn with_body(&self, request: Request) -> Result<Request, Failure> {
        let Capacity { max_body_bytes, body_timeout, .. } = self.capacity;
        let (head, body) = request.into_parts();
        let mut limited = Request::new(body);
        DefaultBodyLimit::max(max_body_bytes).apply(&mut limited);
        match timeout(body_timeout, Bytes::from_request(limited, &())).await {
            Ok(Ok(body)) => Ok(Request::from_parts(head, body.into())),
            Ok(Err(rejection)) if rejection.status() == StatusCode::PAYLOAD_TOO_LARGE => {
                Err(Failure::new(Code::TooLarge, format!("the body is past body_bytes, {max_body_bytes}")))
            }
            Ok(Err(rejection)) => Err(Failure::new(Code::MalformedRequest, rejection.body_text())),
            Err(_) => Err(Failure::new(Code::Timeout, format!("the body did not arrive within {body_timeout:?}"))),
        }
    }
}
