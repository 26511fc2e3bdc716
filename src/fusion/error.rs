/// The result of building, compiling or running a graph.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a graph or a call of one was refused, or failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An operation does not take the shapes, types or options that it was given.
    #[error("node {node}: {reason}")]
    #[non_exhaustive]
    Node {
        /// The node's number and operation, such as `#12 matmul`.
        node: String,
        /// What does not fit.
        reason: String,
    },
    /// A tensor of a call does not fit the graph.
    #[error("{tensor}: {reason}")]
    #[non_exhaustive]
    Tensor {
        /// Which input or output.
        tensor: String,
        /// What does not fit.
        reason: String,
    },
    /// An input is tracked for gradients, which a compiled graph would drop.
    #[error("input `{name}` is trainable, but a fused graph is for inference; `detach` it")]
    #[non_exhaustive]
    Trainable {
        /// The input's name.
        name: String,
    },
    /// The graph or the call is wrong as a whole.
    #[error("invalid graph: {reason}")]
    #[non_exhaustive]
    Graph {
        /// What is wrong.
        reason: String,
    },
    /// The backend refused or failed, or a limit was passed.
    #[error(transparent)]
    Api(#[from] attn_api::Error),
}

impl Error {
    pub(super) fn graph(reason: impl Into<String>) -> Self {
        Self::Graph { reason: reason.into() }
    }
}
