//! Errors, in the shape of OpenAI's.

use crate::error::{Error, ErrorKind};
use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::json;
use std::fmt::Display;

pub type Answer<T = Response> = Result<T, Refusal>;

#[derive(Debug)]
pub struct Refusal {
    status: StatusCode,
    code: &'static str,
    message: String,
    /// The field at fault.
    param: Option<String>,
}

impl Refusal {
    pub fn new(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        Self { status, code, message: message.to_string(), param: None }
    }

    pub fn bad_request(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, code_of(ErrorKind::BadInput), message)
    }

    pub fn bad_field(key: &str, problem: impl Display) -> Self {
        Self { param: Some(key.into()), ..Self::bad_request(format!("{key}: {problem}")) }
    }

    pub fn not_found(message: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, "not_found", message)
    }

    pub fn too_large(message: impl Display) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", message)
    }

    pub fn busy(message: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "busy", message)
    }

    pub fn of_disk(cause: std::io::Error) -> Self {
        Error::failed("the server cannot use its folder").caused_by(cause).remedy("free some space there").into()
    }

    pub fn with_message(self, change: impl FnOnce(String) -> String) -> Self {
        Self { message: change(self.message), ..self }
    }

    pub fn to_json(&self) -> serde_json::Value {
        let kind = if self.status.is_server_error() { "server_error" } else { "invalid_request_error" };
        json!({ "error": { "message": self.message, "type": kind, "param": self.param, "code": self.code } })
    }
}

/// The `code` of an error, here and in a failed video.
pub fn code_of(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::BadInput => "invalid_request",
        ErrorKind::DoesNotFit => "does_not_fit",
        ErrorKind::Interrupted | ErrorKind::Failed => "failed",
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::BadInput | ErrorKind::DoesNotFit => StatusCode::BAD_REQUEST,
            ErrorKind::Interrupted | ErrorKind::Failed => StatusCode::INTERNAL_SERVER_ERROR,
        };
        let flag = error.place().and_then(|place| place.strip_prefix("--")?.split(' ').next());
        Self { param: flag.map(|flag| flag.replace('-', "_")), ..Self::new(status, code_of(error.kind()), &error) }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        // OpenAI's SDK would otherwise send the whole upload twice more, and only then report a full queue.
        let should_retry = if self.status == StatusCode::SERVICE_UNAVAILABLE { "true" } else { "false" };
        (self.status, [("x-should-retry", should_retry)], Json(self.to_json())).into_response()
    }
}
