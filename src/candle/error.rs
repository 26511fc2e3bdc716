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

/// An error from elsewhere in attn-kit as one of candle's, which prints the same words and keeps its
/// type for [`cause`].
pub fn wrap(error: Error) -> candle_core::Error {
    let wrapped = Box::new(Refusal(error));
    candle_core::Error::WrappedContext { wrapped, context: "in attn-kit".into() }
}

/// The typed error inside one that this module returned, under any context that was added since.
///
/// It is `None` for candle's own errors, and after `candle_core::Error::wrap`, which keeps only
/// words, where this module's [`wrap`] keeps the type too.
pub fn cause(error: &candle_core::Error) -> Option<&Error> {
    use candle_core::Error::{Context, WithBacktrace, WithPath, WrappedContext};
    match error {
        Context { inner, .. } | WithPath { inner, .. } | WithBacktrace { inner, .. } => {
            cause(inner)
        }
        WrappedContext { wrapped, .. } => match wrapped.downcast_ref() {
            Some(Refusal(error)) => Some(error),
            None => wrapped.downcast_ref().or_else(|| cause(wrapped.downcast_ref()?)),
        },
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use candle_core::Context;

    use super::*;

    #[test]
    fn a_wrapped_error_prints_its_own_words() {
        let typed = Error::OutOfMemory { bytes: 7, is_on_device: false };
        assert!(wrap(typed.clone()).to_string().contains(&typed.to_string()));
    }

    #[test]
    fn the_cause_is_found_under_any_context() {
        let typed = Error::OutOfMemory { bytes: 7, is_on_device: false };
        let under_contexts = |error: candle_core::Error| {
            Err::<(), _>(error.context("layer 3").with_path("model")).context("step 9").unwrap_err()
        };
        let from_elsewhere = Err::<(), _>(typed.clone()).context("a table").unwrap_err();
        for error in [wrap(typed.clone()), from_elsewhere] {
            assert_eq!(cause(&error), Some(&typed));
            assert_eq!(cause(&under_contexts(error)), Some(&typed));
        }
        assert_eq!(cause(&under_contexts(candle_core::Error::msg("candle's own"))), None);
    }
}
