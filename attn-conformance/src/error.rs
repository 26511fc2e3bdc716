use std::path::{Path, PathBuf};

/// The result of every fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a case could not be read, run or accepted.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// attn-api or the backend refused the problem, or failed on it.
    #[error(transparent)]
    Api(#[from] attn_api::Error),
    /// A file or folder could not be read or written.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// The system's reason.
        cause: std::io::Error,
    },
    /// A file does not describe a problem that can be run.
    #[error("{}: {reason}", path.display())]
    #[non_exhaustive]
    InvalidFile {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// A case has an option that case files lack. The text names it.
    #[error("a case file cannot hold {0}")]
    #[non_exhaustive]
    Unsavable(&'static str),
    /// Results were compared with a case that holds none.
    #[error("the case holds no expected values (`out`, `lse` or a gradient), or only empty ones")]
    NothingExpected,
    /// A result is wrong. The text says where, and by how much.
    #[error("{0}")]
    #[non_exhaustive]
    Mismatch(String),
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl Fn(std::io::Error) -> Self {
        move |cause| Self::Io { path: path.into(), cause }
    }
}
