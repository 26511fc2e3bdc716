//! What a case needs for training: dropout, arriving gradients, and the tensors that get one.

use std::sync::Arc;

use attn_api::expr::{Coords, F32, Slot};
use rand::SeedableRng;
use rand::rngs::SmallRng;

use super::{ScoreChange, normal};
use crate::reference::Dropout;
use crate::{Case, HostTensor, Position, Result};

const TABLE_GRADIENTS: [&str; 2] = ["d_table_0", "d_table_1"];

/// A tensor that has a gradient.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Trained {
    Q,
    K,
    V,
    Bias,
    Sinks,
    Table(usize),
}

impl Trained {
    /// The name of its gradient.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Q => "dq",
            Self::K => "dk",
            Self::V => "dv",
            Self::Bias => "d_bias",
            Self::Sinks => "d_sinks",
            Self::Table(table) => TABLE_GRADIENTS[table],
        }
    }
}

pub(crate) fn no_d_out() -> attn_api::Error {
    let reason = "the case has none, and so no backward pass".into();
    attn_api::Error::InvalidTensor { tensor: "d_out", reason }
}

impl Case {
    /// See [`Attention::dropout`](attn_api::Attention::dropout).
    pub fn dropout(mut self, rate: f32, seed: u64) -> Self {
        self.options.dropout = Some(Dropout { rate, seed });
        self
    }

    /// Adds a backward pass, with a seeded standard normal [`d_out`](Self::d_out).
    pub fn random_d_out(self, seed: u64) -> Result<Self> {
        // Not the stream that `Case::random` makes of the same seed, or `d_out` would equal `q`.
        let rng = &mut SmallRng::seed_from_u64(!seed);
        let d_out = normal(self.out_dtype, &self.out_shape(), 1.0, rng)?;
        Ok(self.d_out(d_out))
    }

    /// Whether the case has a backward pass.
    #[doc(hidden)]
    pub fn has_backward(&self) -> bool {
        self.options.d_out.is_some()
    }

    /// Asks for the gradients of `q`, `k` and `v` alone.
    pub(crate) fn with_frozen_options(mut self) -> Self {
        self.has_frozen_options = true;
        self
    }

    /// Binds a trainable tensor to `slot`.
    pub(crate) fn table(mut self, slot: &Slot<f32>, table: HostTensor) -> Self {
        self.traced = self.traced.bind(slot, &table);
        self.tables.push((*slot, table));
        self
    }

    /// Adds a score change that reads one entry of the `table`-th [table](Self::table). `plain`
    /// takes the score and the entry at the row-major `place`.
    pub(crate) fn score_reading(
        mut self,
        traced: impl for<'t> FnOnce(F32<'t>, Coords<'t>) -> F32<'t>,
        table: usize,
        place: impl Fn(Position) -> usize + Send + Sync + 'static,
        plain: fn(f64, f64) -> f64,
    ) -> Self {
        self.traced = self.traced.score(traced);
        let apply = Arc::new(move |score, entry, _| plain(score, entry));
        self.score_changes.push(ScoreChange { apply, reads: Some((table, Arc::new(place))) });
        self
    }

    pub(super) fn check_arriving_gradients(&self) -> attn_api::Result<()> {
        let (options, shape) = (&self.options, self.out_shape());
        if options.d_lse.is_some() && !self.has_backward() {
            return Err(no_d_out());
        }
        let arriving =
            [("d_out", &options.d_out, &shape[..]), ("d_lse", &options.d_lse, &shape[..3])];
        for (tensor, gradient, shape) in arriving {
            if let Some(gradient) = gradient.as_ref().filter(|given| given.shape() != shape) {
                let reason = format!("its shape is {:?}, but must be {shape:?}", gradient.shape());
                return Err(attn_api::Error::InvalidTensor { tensor, reason });
            }
        }
        Ok(())
    }

    /// The tensors whose gradients the backward pass gives, `q`, `k` and `v` first.
    pub(crate) fn trained(&self) -> Vec<(Trained, &HostTensor)> {
        let mut trained = vec![(Trained::Q, &self.q), (Trained::K, &self.k), (Trained::V, &self.v)];
        if !self.has_frozen_options {
            trained.extend(self.options.bias.iter().map(|bias| (Trained::Bias, bias)));
            trained.extend(self.options.sinks.iter().map(|sinks| (Trained::Sinks, sinks)));
            let tables = self.tables.iter().enumerate();
            trained.extend(tables.map(|(index, (_, table))| (Trained::Table(index), table)));
        }
        trained
    }
}
