//! Compiles a graph of plain operations into a few fused kernels, for inference.
//!
//! ```
//! # #[cfg(feature = "cpu")] {
//! use attn_kit::fusion::{Engine, Graph};
//! use attn_kit::{DType, View, registry};
//!
//! let graph = Graph::new();
//! let x = graph.input("x", DType::F32, (graph.dim("rows", 512)?, 2))?;
//! let y = (x / (x.sqr()?.mean_keepdim(-1)? + 1e-6)?.sqrt()?)?;
//!
//! let mut compiled = Engine::new(registry::named("cpu")?)?.compile(&graph, &[y])?;
//! assert_eq!(compiled.explain().groups()[0].pattern(), "rms_norm");
//!
//! let outputs = compiled.call(&[View::from_slice(&[3.0_f32, -3.0], &[1, 2])?])?;
//! assert!((outputs[0].to_f32().wait()?[1] + 1.0).abs() < 1e-6);
//! # }
//! # Ok::<(), attn_kit::fusion::Error>(())
//! ```

mod attention;
mod canonical;
mod cost;
mod dim;
mod engine;
mod error;
mod evaluate;
mod explain;
mod form;
mod fuser;
mod graph;
mod group;
mod naming;
mod node;
mod pattern;
mod rates;
mod report;
mod run;
mod totals;

pub use dim::{Dim, Shape};
pub use engine::Engine;
pub use error::{Error, Result};
pub use graph::{Graph, Operand, Value};
pub use pattern::{Match, Pattern};
pub use rates::Rates;
pub use report::{Explanation, GroupReport, Refusal};
pub use run::Compiled;
pub use totals::{PatternTotals, Totals};
