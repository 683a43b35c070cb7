//! Errors as clients see them.

use std::borrow::Cow;

pub use kafka_protocol::ResponseError as ErrorCode;
use serde::{Deserialize, Serialize};

/// Kafka's code for a failure, and the cause in words for the responses that have room for them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    code: i16,
    pub message: Cow<'static, str>,
}

impl ApiError {
    pub fn new(code: ErrorCode, message: impl Into<Cow<'static, str>>) -> Self {
        Self { code: code.code(), message: message.into() }
    }

    pub fn code(&self) -> ErrorCode {
        ErrorCode::try_from_code(self.code).unwrap_or(ErrorCode::UnknownServerError)
    }
}

impl From<ApiError> for ErrorCode {
    fn from(error: ApiError) -> Self {
        error.code()
    }
}

/// Whether clients send a request again after this error. The codec's own table leaves one out.
pub fn is_retried(code: ErrorCode) -> bool {
    code.is_retriable() || code == ErrorCode::ConcurrentTransactions
}
