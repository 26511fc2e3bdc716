use std::f64::consts::TAU;
use std::sync::LazyLock;

use attn_api::internal::check_room;
use attn_api::{DType, Layout, limits};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::{Case, HostTensor, Result};

/// The sizes of a problem.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    sizes: [usize; 6],
    value_size: usize,
}

impl Shape {
    /// `[B, Hq, Hkv, Lq, Lk, D]`, with `Dv = D`. A ragged batch has `B = 1` and its total lengths.
    pub fn new(sizes: [usize; 6]) -> Self {
        Self { sizes, value_size: sizes[5] }
    }

    /// Sets `Dv`.
    #[must_use]
    pub fn with_value_size(self, value_size: usize) -> Self {
        Self { value_size, ..self }
    }

    /// The shapes of `q`, `k` and `v`.
    pub(crate) fn tensors(self) -> [[usize; 4]; 3] {
        let [batch, q_heads, kv_heads, q_len, kv_len, head_size] = self.sizes;
        [
            [batch, q_heads, q_len, head_size],
            [batch, kv_heads, kv_len, head_size],
            [batch, kv_heads, kv_len, self.value_size],
        ]
    }
}

impl From<[usize; 6]> for Shape {
    fn from(sizes: [usize; 6]) -> Self {
        Self::new(sizes)
    }
}

impl Case {
    /// Plain attention on seeded standard normal inputs. fp8 inputs fill their type's range, and
    /// come with a scale for each head that brings them back to about 1.
    pub fn random(shape: impl Into<Shape>, dtype: DType, seed: u64) -> Result<Self> {
        let shapes = shape.into().tensors();
        shapes.iter().try_for_each(|&shape| check_size(dtype, shape))?;
        let elements = shapes.iter().map(|shape| shape.iter().product());
        check_room(elements.fold(0, usize::saturating_add), dtype.size())?;
        let rng = &mut SmallRng::seed_from_u64(seed);
        let spread = if dtype == DType::F8E4M3 { 32.0 } else { 1.0 };
        let [q, k, v] = shapes.map(|shape| normal(dtype, &shape, spread, rng));
        let case = Self::new(q?, k?, v?);
        if dtype != DType::F8E4M3 {
            return Ok(case);
        }
        let [q, k, v] = shapes.map(|[_, heads, ..]| {
            HostTensor::generate(DType::F32, &[heads], |_| rng.random_range(0.6..1.4) / spread)
        });
        Ok(case.input_scales([q?, k?, v?]))
    }
}

/// Refuses what attn-api would refuse later, before gigabytes are filled for it.
pub(super) fn check_size(dtype: DType, shape: [usize; 4]) -> attn_api::Result<()> {
    Layout::new(dtype, &shape)?;
    let sizes = [
        ("the number of sequences", shape[0], limits::MAX_SEQUENCES),
        ("the number of heads", shape[1], limits::MAX_HEADS),
        ("the number of positions", shape[2], limits::MAX_LENGTH),
    ];
    match sizes.into_iter().find(|(_, value, limit)| value > limit) {
        Some((what, value, limit)) => Err(attn_api::Error::LimitExceeded { what, value, limit }),
        None => Ok(()),
    }
}

/// Normal values with a standard deviation of `spread`.
pub(crate) fn normal(
    dtype: DType,
    shape: &[usize],
    spread: f32,
    rng: &mut SmallRng,
) -> Result<HostTensor> {
    // Drawing from a pool is several times faster than a transform for each element.
    static POOL: LazyLock<Vec<f32>> = LazyLock::new(|| {
        let mut rng = SmallRng::seed_from_u64(0);
        let mut box_muller = |_| {
            let [radius, angle]: [f64; 2] = rng.random();
            ((-2.0 * (1.0 - radius).ln()).sqrt() * (TAU * angle).cos()) as f32
        };
        let half: Vec<f32> = (0..1 << 15).map(&mut box_muller).collect();
        half.into_iter().flat_map(|value| [value, -value]).collect()
    });
    let pool = POOL.as_slice();
    HostTensor::generate(dtype, shape, |_| pool[usize::from(rng.random::<u16>())] * spread)
}
