//! Turns the driver's and the compiler's failures into attn-kit's errors.

use attn_api::{Error, Result};
use cudarc::driver::DriverError;
use cudarc::driver::sys::CUresult;

use crate::NAME;

pub(crate) fn failure(reason: impl Into<String>) -> Error {
    Error::Device { backend: NAME.into(), reason: reason.into() }
}

pub(crate) fn unavailable(reason: impl Into<String>) -> Error {
    Error::Unavailable { backend: NAME.into(), reason: reason.into() }
}

pub(crate) fn describe(error: DriverError) -> String {
    match error.error_string() {
        Ok(text) => format!("{} ({:?})", text.to_string_lossy(), error.0),
        Err(_) => format!("{:?}", error.0),
    }
}

pub(crate) trait DriverResult<T> {
    fn while_doing(self, action: &str) -> Result<T>;
    fn while_allocating(self, bytes: usize) -> Result<T>;
}

impl<T> DriverResult<T> for Result<T, DriverError> {
    fn while_doing(self, action: &str) -> Result<T> {
        self.map_err(|error| failure(format!("{action}: {}", describe(error))))
    }

    fn while_allocating(self, bytes: usize) -> Result<T> {
        match self {
            Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {
                Err(Error::OutOfMemory { bytes, is_on_device: true })
            }
            other => other.while_doing("allocating memory"),
        }
    }
}
