//! attn-kit's errors inside candle's.

use std::fmt;

use attn_api::Error;

/// candle prints a wrapped error with `Debug`, so this one gives its message there too.
struct Refusal(Error);

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl std::error::Error for Refusal {}

pub(super) fn refusal(error: Error) -> candle_core::Error {
    let wrapped = Box::new(Refusal(error));
    candle_core::Error::WrappedContext { wrapped, context: "in attn-kit".into() }
}

/// The typed error inside one that [`Forward`](super::Forward) returned, or `None` if the error is
/// candle's own.
pub fn cause(error: &candle_core::Error) -> Option<&Error> {
    let candle_core::Error::WrappedContext { wrapped, .. } = error else { return None };
    wrapped.downcast_ref().map(|Refusal(error)| error)
}
