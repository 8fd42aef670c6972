//! What HTTP and gRPC share: admission, the deadline, and the call into the guard.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use axum::http::HeaderMap;
use axum::middleware::Next;
use axum::response::Response;
use edic_guard::api::{ActReply, ActRequest, ClassifyReply, ClassifyRequest, IdentifyReply, JudgeReply, JudgeRequest};
use edic_guard::{Guard, Info};
use serde::Serialize;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::access::Credentials;
use crate::admission::Admission;
use crate::config::Capacity;
use crate::failure::{Code, Failure};
use crate::model::Model;
use crate::telemetry::metrics;

pub enum Call {
    Identify(ClassifyRequest),
    Classify(ClassifyRequest),
    Act(ActRequest),
    Judge(JudgeRequest),
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Reply {
    Identify(IdentifyReply),
    Classify(ClassifyReply),
    Act(ActReply),
    Judge(JudgeReply),
}

pub struct Service {
    pub model: Model,
    pub credentials: watch::Sender<Credentials>,
    pub capacity: Capacity,
    pub admission: Admission,
}

impl Service {
    pub fn new(model: Model, credentials: Credentials, capacity: Capacity) -> Self {
        Self { model, credentials: watch::Sender::new(credentials), capacity, admission: Admission::new(capacity) }
    }

    pub fn authorize(&self, headers: &HeaderMap) -> Result<(), Failure> {
        self.credentials.borrow().authorize(headers)
    }

    /// Runs the request if it is admitted. Its work is dropped at the deadline.
    pub async fn admit(&self, request: Request, next: Next, deadline: Option<Duration>) -> Result<Response, Failure> {
        let (head, body) = request.into_parts();
        let work = async {
            let (_place, body) = self.admission.enter(self.authorize(&head.headers), body).await?;
            Ok(next.run(Request::from_parts(head, body.into())).await)
        };
        let deadline = self.capacity.request_timeout.min(deadline.unwrap_or(Duration::MAX));
        let late = |_| Failure::new(Code::DeadlineExceeded, format!("the request was not done within {deadline:?}"));
        timeout(deadline, work).await.map_err(late)?
    }

    /// Answers an admitted request.
    pub async fn answer(&self, call: Call) -> Result<Reply, Failure> {
        let guard = self.guard().await?;
        let reply = match call {
            Call::Identify(request) => guard.identify(request).await.map(Reply::Identify),
            Call::Classify(request) => guard.classify(request).await.map(Reply::Classify),
            Call::Act(request) => guard.act(request).await.map(Reply::Act),
            Call::Judge(request) => guard.judge(request).await.map(Reply::Judge),
        };
        let reply = reply.map_err(Failure::from);
        match &reply {
            Ok(reply) => metrics::reply(reply),
            // The other failures' messages can quote the request, so they are not logged.
            Err(Failure { code: Code::Internal, message }) => {
                tracing::error!("{message}");
                self.model.report_fault();
            }
            Err(Failure { code: Code::ResponderFailed, message }) => tracing::warn!("{message}"),
            Err(_) => {}
        }
        reply
    }

    /// As [`Self::answer`], for a caller in this process.
    pub async fn classify(&self, request: ClassifyRequest) -> Result<ClassifyReply, Failure> {
        let Reply::Classify(reply) = self.answer(Call::Classify(request)).await? else {
            unreachable!("it was a classify")
        };
        Ok(reply)
    }

    pub async fn info(&self) -> Result<Info, Failure> {
        let (mut info, capacity) = (self.guard().await?.info().clone(), self.capacity);
        info.limits.extend([
            ("body_bytes", capacity.max_body_bytes),
            ("max_concurrent_requests", capacity.max_concurrent_requests as usize),
            ("max_concurrent_bytes", capacity.concurrent_bytes()),
            ("request_seconds", capacity.request_timeout.as_secs() as usize),
        ]);
        Ok(info)
    }

    async fn guard(&self) -> Result<Arc<Guard>, Failure> {
        self.model.guard().await.ok_or_else(|| Failure::new(Code::NotReady, "the model fails its self-test"))
    }
}
