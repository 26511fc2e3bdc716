//! Profiles: a model's [head tables](HeadTable), by label and by step, in a JSON file.
//!
//! A label names a kind of input, and a step is a denoising step or any other count of yours.
//!
//! ```
//! use attn_kit::heads::{HeadMode, HeadTable};
//! use attn_kit::profile::Profile;
//!
//! let careful = HeadTable::full(2, 4)?;
//! let quick = careful.clone().with(1, 3, HeadMode::window(4, 256))?;
//! let profile = Profile::new(2, 4)?.with("portrait", ..10, careful)?.with("portrait", 10.., quick)?;
//! let second_layer = profile.table("portrait", 25)?.row(1)?;
//! assert_eq!(second_layer[3].to_string(), "4+256");
//! # Ok::<(), attn_kit::profile::Error>(())
//! ```

mod file;
mod predictor;
#[cfg(test)]
mod tests;

use std::ops::{Bound, Range, RangeBounds};
use std::path::PathBuf;

use attn_sparse::heads::HeadTable;
pub use predictor::Predictor;

/// The result of this module's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a profile could not be built, read, written or used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The system refused to read or write the file.
    #[error("cannot {action} the profile {}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// `read` or `write`.
        action: &'static str,
        /// The file.
        path: PathBuf,
        /// The system's error.
        cause: std::io::Error,
    },
    /// The file is not a profile, or contradicts itself.
    #[error("{} is not a valid profile: {reason}", path.display())]
    #[non_exhaustive]
    InvalidFile {
        /// The file.
        path: PathBuf,
        /// What is wrong, and where.
        reason: String,
    },
    /// A later release wrote the file.
    #[error("{} is a profile of version {version}, but this attn-kit reads up to {}; update it", path.display(), file::VERSION)]
    #[non_exhaustive]
    Newer {
        /// The file.
        path: PathBuf,
        /// Its version.
        version: u64,
    },
    /// The file is for a model of another shape.
    #[error("{} is a profile for {} layers of {} heads, but the model has {} layers of {}", path.display(), found[0], found[1], wanted[0], wanted[1])]
    #[non_exhaustive]
    OtherShape {
        /// The file.
        path: PathBuf,
        /// The layers and heads that it has.
        found: [usize; 2],
        /// Those of the model.
        wanted: [usize; 2],
    },
    /// A label, step, table or embedding does not fit.
    #[error(transparent)]
    Api(#[from] attn_api::Error),
}

fn invalid<T>(option: &'static str, reason: impl Into<String>) -> Result<T> {
    Err(attn_api::Error::InvalidOption { option, reason: reason.into() }.into())
}

/// The head tables of one model, and perhaps a [`Predictor`] of their labels.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    shape: [usize; 2],
    /// By label and then by step.
    entries: Vec<Entry>,
    predictor: Option<Predictor>,
}

#[derive(Clone, Debug, PartialEq)]
struct Entry {
    label: String,
    /// An open end is `usize::MAX`.
    steps: Range<usize>,
    table: HeadTable,
}

impl Profile {
    /// An empty profile, for a model with this many layers and query heads.
    pub fn new(layers: usize, heads: usize) -> Result<Self> {
        if layers == 0 || heads == 0 {
            return invalid("profile", format!("{layers} layers of {heads} heads hold no head"));
        }
        Ok(Self { shape: [layers, heads], entries: Vec::new(), predictor: None })
    }

    /// Adds the table of a label for some steps, or with `..` for all. A label's steps may not overlap.
    pub fn with(
        mut self,
        label: &str,
        steps: impl RangeBounds<usize>,
        table: HeadTable,
    ) -> Result<Self> {
        let (own, [layers, heads]) = ([table.layers(), table.heads()], self.shape);
        if own != self.shape {
            let own = format!("`{label}` is given {} layers of {} heads", own[0], own[1]);
            let reason = format!("{own}, but the profile has {layers} layers of {heads}");
            return invalid("head table", reason);
        }
        let edge = |bound: Bound<&usize>, open, is_end: bool| match bound {
            Bound::Included(&step) => step.saturating_add(is_end.into()),
            Bound::Excluded(&step) => step.saturating_add((!is_end).into()),
            Bound::Unbounded => open,
        };
        let steps = edge(steps.start_bound(), 0, false)..edge(steps.end_bound(), usize::MAX, true);
        if steps.is_empty() {
            return invalid(
                "steps",
                format!(
                    "`{label}` is given none: they end before step {}, their first",
                    steps.start
                ),
            );
        }
        let place = self.entries_up_to(label, steps.end - 1);
        if let Some(other) =
            self.entries[..place].last().filter(|e| e.label == label && e.steps.end > steps.start)
        {
            let step = other.steps.start.max(steps.start);
            return invalid("steps", format!("`{label}` has two tables for step {step}"));
        }
        self.entries.insert(place, Entry { label: label.into(), steps, table });
        Ok(self)
    }

    fn entries_up_to(&self, label: &str, step: usize) -> usize {
        self.entries.partition_point(|entry| (&*entry.label, entry.steps.start) <= (label, step))
    }

    fn has_label(&self, label: &str) -> bool {
        self.entries.binary_search_by(|entry| (*entry.label).cmp(label)).is_ok()
    }

    /// Adds a predictor, each of whose labels must have a table.
    pub fn with_predictor(self, predictor: Predictor) -> Result<Self> {
        if let Some(label) = predictor.labels().iter().find(|label| !self.has_label(label)) {
            return invalid("predictor", format!("its label `{label}` has no table"));
        }
        Ok(Self { predictor: Some(predictor), ..self })
    }

    /// The model's layers.
    pub fn layers(&self) -> usize {
        self.shape[0]
    }

    /// The query heads of one layer.
    pub fn heads(&self) -> usize {
        self.shape[1]
    }

    /// The labels, in order.
    pub fn labels(&self) -> impl Iterator<Item = &str> {
        self.entries.chunk_by(|a, b| a.label == b.label).map(|entries| &*entries[0].label)
    }

    /// The predictor.
    pub fn predictor(&self) -> Option<&Predictor> {
        self.predictor.as_ref()
    }

    /// The table of a label at a step.
    pub fn table(&self, label: &str, step: usize) -> Result<&HeadTable> {
        match self.entries[..self.entries_up_to(label, step)].last() {
            Some(entry) if entry.label == label && step < entry.steps.end => Ok(&entry.table),
            _ if self.has_label(label) => {
                invalid("step", format!("`{label}` has no table for step {step}"))
            }
            _ => {
                let known: Vec<_> = self.labels().collect();
                invalid("label", format!("`{label}` is not among the profile's {known:?}"))
            }
        }
    }

    /// The table of the label that the predictor gives a prompt's embedding.
    pub fn table_for(&self, embedding: &[f32], step: usize) -> Result<&HeadTable> {
        match &self.predictor {
            Some(predictor) => self.table(predictor.predict(embedding)?, step),
            None => invalid("profile", "it has no predictor"),
        }
    }
}
