//! Error responses: a status, and `{"error": KIND, "message": ...}`.

use hyper::StatusCode;
use hyper::header::{ALLOW, HeaderName, HeaderValue, WWW_AUTHENTICATE};
use ringkv_wire::RowError;
use ringkv_wire::message::{Failure, FailureKind};

use super::{Response, respond_json};

#[derive(Debug)]
pub(super) struct Problem {
    status: StatusCode,
    kind: &'static str,
    message: String,
    header: Option<(HeaderName, &'static str)>,
}

impl Problem {
    fn new(status: StatusCode, kind: &'static str, message: impl Into<String>) -> Self {
        Self { status, kind, message: message.into(), header: None }
    }

    pub(super) fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid", message)
    }

    pub(super) fn unauthenticated(message: String) -> Self {
        let problem = Self::new(StatusCode::UNAUTHORIZED, "unauthenticated", message);
        Self { header: Some((WWW_AUTHENTICATE, "Bearer")), ..problem }
    }

    pub(super) fn forbidden(message: &str) -> Self {
        Self::new(StatusCode::FORBIDDEN, "forbidden", message)
    }

    pub(super) fn not_found(message: &str) -> Self {
        Self::new(StatusCode::NOT_FOUND, "not_found", message)
    }

    pub(super) fn superseded() -> Self {
        let message = "the row has a newer version than this timestamp, so nothing changed";
        Self::new(StatusCode::CONFLICT, "superseded", message)
    }

    pub(super) fn method_not_allowed(allow: &'static str) -> Self {
        let problem = Self::invalid(format!("this route takes {allow}"));
        Self { status: StatusCode::METHOD_NOT_ALLOWED, header: Some((ALLOW, allow)), ..problem }
    }

    pub(super) fn into_response(self) -> Response {
        let body = serde_json::json!({ "error": self.kind, "message": self.message });
        let mut response = respond_json(self.status, &body);
        response
            .headers_mut()
            .extend(self.header.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}

impl From<Failure> for Problem {
    fn from(Failure { kind, message }: Failure) -> Self {
        match kind {
            FailureKind::Invalid | FailureKind::UnknownTable => Self::invalid(message),
            FailureKind::Unavailable | FailureKind::Misrouted | FailureKind::Overloaded => {
                Self::new(StatusCode::SERVICE_UNAVAILABLE, "refused", message)
            }
            FailureKind::Forbidden => Self::forbidden(&message),
            FailureKind::Unknown => Self::new(StatusCode::GATEWAY_TIMEOUT, "unknown", message),
        }
    }
}

impl From<RowError> for Problem {
    fn from(error: RowError) -> Self {
        match error {
            RowError::ValueTooLarge | RowError::BatchSize => {
                Self::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", error.to_string())
            }
            _ => Self::invalid(error.to_string()),
        }
    }
}
