//! An error as a client sees it, and its status in each protocol.

use axum::http::StatusCode;
use serde::Serialize;
use utoipa::ToSchema;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    MalformedRequest,
    Unauthorized,
    NotFound,
    MethodNotAllowed,
    Timeout,
    TooLarge,
    InvalidRequest,
    Unsupported,
    Overloaded,
    Internal,
    ResponderFailed,
    NotReady,
    DeadlineExceeded,
}

impl Code {
    pub fn statuses(self) -> (StatusCode, tonic::Code) {
        use tonic::Code as Grpc;
        match self {
            Self::MalformedRequest => (StatusCode::BAD_REQUEST, Grpc::InvalidArgument),
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, Grpc::Unauthenticated),
            Self::NotFound => (StatusCode::NOT_FOUND, Grpc::Unimplemented),
            Self::MethodNotAllowed => (StatusCode::METHOD_NOT_ALLOWED, Grpc::Unimplemented),
            Self::Timeout => (StatusCode::REQUEST_TIMEOUT, Grpc::DeadlineExceeded),
            Self::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, Grpc::OutOfRange),
            Self::InvalidRequest => (StatusCode::UNPROCESSABLE_ENTITY, Grpc::InvalidArgument),
            Self::Unsupported => (StatusCode::UNPROCESSABLE_ENTITY, Grpc::FailedPrecondition),
            Self::Overloaded => (StatusCode::TOO_MANY_REQUESTS, Grpc::ResourceExhausted),
            Self::Internal => (StatusCode::INTERNAL_SERVER_ERROR, Grpc::Internal),
            Self::DeadlineExceeded => (StatusCode::GATEWAY_TIMEOUT, Grpc::DeadlineExceeded),
            Self::ResponderFailed => (StatusCode::BAD_GATEWAY, Grpc::Unavailable),
            Self::NotReady => (StatusCode::SERVICE_UNAVAILABLE, Grpc::Unavailable),
        }
    }
}

#[derive(Debug, Serialize, ToSchema)]
pub struct Failure {
    pub code: Code,
    pub message: String,
}

impl Failure {
    pub fn new(code: Code, message: impl ToString) -> Self {
        Self { code, message: message.to_string() }
    }
}

impl From<edic_guard::Error> for Failure {
    fn from(error: edic_guard::Error) -> Self {
        let code = match error {
            edic_guard::Error::Invalid(_) => Code::InvalidRequest,
            edic_guard::Error::Unsupported { .. } => Code::Unsupported,
            edic_guard::Error::Responder(_) => Code::ResponderFailed,
            _ => Code::Internal,
        };
        Self::new(code, error)
    }
}
