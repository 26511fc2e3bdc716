/// The result of every fallible call in attn-kit.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused or failed. A refused call writes nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An option has a value with no meaning, or does not fit the tensors.
    #[error("invalid {option}: {reason}")]
    InvalidOption {
        /// The option's name.
        option: &'static str,
        /// What is wrong with it.
        reason: String,
    },
    /// A tensor's shape, type or strides do not fit its role.
    #[error("invalid tensor `{tensor}`: {reason}")]
    InvalidTensor {
        /// The tensor's role, such as `k`.
        tensor: &'static str,
        /// What is wrong with it.
        reason: String,
    },
    /// A shape, strides and offset do not describe elements inside their memory.
    #[error("invalid layout: {reason}")]
    InvalidLayout {
        /// What is wrong with it.
        reason: String,
    },
    /// A size is past one of the [limits](crate::limits).
    #[error("{what} is {value}, past the limit of {limit}")]
    LimitExceeded {
        /// What was counted.
        what: &'static str,
        /// The count.
        value: usize,
        /// The largest count allowed.
        limit: usize,
    },
    /// The problem is valid, but this backend cannot run it.
    #[error("backend `{backend}` does not support {what}")]
    Unsupported {
        /// The backend's name.
        backend: String,
        /// The feature or value, with the backend's limit.
        what: String,
    },
    /// The backend can run the problem, but not as the [`Hints`](crate::Hints) ask.
    #[error("backend `{backend}` cannot follow the hints: {reason}")]
    UnusableHint {
        /// The backend's name.
        backend: String,
        /// Which hint, and why.
        reason: String,
    },
    /// A tensor lives in memory that the backend cannot reach. Nothing is copied unasked.
    #[error("tensor `{tensor}` is not in the memory of backend `{backend}`")]
    WrongDevice {
        /// The tensor's role.
        tensor: &'static str,
        /// The backend's name.
        backend: String,
    },
    /// A run differs from its plan in more than addresses and scalars.
    #[error("the call differs from its plan in {what}; make a new plan")]
    #[non_exhaustive]
    PlanMismatch {
        /// The first difference found.
        what: String,
    },
    /// The backend's device, driver or compiler is missing.
    #[error("backend `{backend}` is unavailable: {reason}")]
    Unavailable {
        /// The backend's name.
        backend: String,
        /// What is missing, and the remedy.
        reason: String,
    },
    /// No registered backend has this name.
    #[error("no backend is named `{name}`; this build has: {}", known.join(", "))]
    #[non_exhaustive]
    UnknownBackend {
        /// The name asked for.
        name: String,
        /// The registered names.
        known: Vec<&'static str>,
    },
    /// Automatic choice found nothing.
    #[error("no backend can run this{}", list_reasons(reasons))]
    #[non_exhaustive]
    NoBackend {
        /// Each registered backend's refusal.
        reasons: Vec<Error>,
    },
    /// Host or device memory is exhausted.
    #[error("out of memory while allocating {bytes} bytes on the {}", if *is_on_device { "device" } else { "host" })]
    OutOfMemory {
        /// The size of the failed request.
        bytes: usize,
        /// Whether it was for a GPU's memory, and not the host's.
        is_on_device: bool,
    },
    /// A [`KvCache`](crate::KvCache) has too few free pages. No sequence has changed.
    #[error("the cache is full: the step needs {needed} pages, but {free} are free")]
    #[non_exhaustive]
    CacheFull {
        /// The pages that the step needs.
        needed: usize,
        /// The pages that no sequence holds.
        free: usize,
    },
    /// The device, its driver or its compiler reported a failure.
    #[error("backend `{backend}` failed: {reason}")]
    Device {
        /// The backend's name.
        backend: String,
        /// The failure.
        reason: String,
    },
}

fn list_reasons(reasons: &[Error]) -> String {
    if reasons.is_empty() {
        return ": none is linked into this program".into();
    }
    reasons.iter().map(|reason| format!("\n  {reason}")).collect()
}

impl Error {
    pub(crate) fn option(option: &'static str, reason: impl Into<String>) -> Self {
        Self::InvalidOption { option, reason: reason.into() }
    }

    pub(crate) fn tensor(tensor: &'static str, reason: impl Into<String>) -> Self {
        Self::InvalidTensor { tensor, reason: reason.into() }
    }

    pub(crate) fn lacking(backend: &str, feature: crate::Feature) -> Self {
        Self::Unsupported { backend: backend.into(), what: feature.to_string() }
    }

    pub(crate) fn layout(reason: impl Into<String>) -> Self {
        Self::InvalidLayout { reason: reason.into() }
    }
}
