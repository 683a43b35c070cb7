//! Why a call failed, and whether to try it again.

use std::io;

use sortie_protocol::batch::BatchError;
use sortie_protocol::wire::WireError;
use sortie_protocol::{ApiError, ErrorCode, StrBytes};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{address}: {cause}")]
    Network { address: String, cause: io::Error },
    #[error(transparent)]
    Refused(#[from] ApiError),
    #[error(transparent)]
    Wire(#[from] WireError),
    #[error(transparent)]
    Batch(#[from] BatchError),
    #[error("the broker {0}")]
    Protocol(String),
}

impl Error {
    /// Turns a response's error code, and its message if it has one, into a result.
    pub fn check(code: i16, message: Option<&StrBytes>) -> Result<(), Self> {
        let Some(code) = ErrorCode::try_from_code(code) else { return Ok(()) };
        Err(ApiError::new(code, message.map_or_else(|| code.to_string(), StrBytes::to_string)).into())
    }

    /// The broker's code, if it answered with one.
    pub fn code(&self) -> Option<ErrorCode> {
        match self {
            Self::Refused(error) => Some(error.code()),
            _ => None,
        }
    }

    pub fn is_retriable(&self) -> bool {
        matches!(self, Self::Network { .. }) || self.code().is_some_and(sortie_protocol::is_retried)
    }

    pub fn missing(what: &str) -> Self {
        Self::Protocol(format!("left {what} out of its answer"))
    }
}
