//! A small Llama over bytes, with a choice of attention.

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::ops::rms_norm_slow;
use candle_nn::rotary_emb::rope_slow;
use rand::Rng;
use rand::rngs::SmallRng;

use crate::attention::{Attend, Kind};

const BYTES: usize = 256;
pub const HEAD_SIZE: usize = 64;
const HEADS: usize = 2;
const KV_HEADS: usize = 1;
const WIDTH: usize = HEADS * HEAD_SIZE;
const INNER: usize = 2 * WIDTH;
const LAYERS: usize = 2;

pub struct Model {
    pub variables: Vec<Var>,
    embedding: Tensor,
    layers: Vec<Layer>,
    norm: Tensor,
    head: Tensor,
    cos: Tensor,
    sin: Tensor,
    attend: Attend,
}

struct Layer {
    norms: [Tensor; 2],
    qkv: [Tensor; 3],
    out: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
}

/// Makes the variables. candle's CPU generator takes no seed, so the values come from `rng`.
struct Weights<'a> {
    rng: &'a mut SmallRng,
    device: &'a Device,
    variables: Vec<Var>,
}

impl Weights<'_> {
    fn matrix(&mut self, from: usize, to: usize) -> Result<Tensor> {
        let bound = (from as f32).sqrt().recip();
        let values = (0..from * to).map(|_| self.rng.random_range(-bound..bound));
        let values = Tensor::from_iter(values, self.device)?.reshape((from, to))?;
        self.variable(&values)
    }

    fn gains(&mut self) -> Result<Tensor> {
        self.variable(&Tensor::ones(WIDTH, DType::F32, self.device)?)
    }

    fn variable(&mut self, values: &Tensor) -> Result<Tensor> {
        let variable = Var::from_tensor(values)?;
        self.variables.push(variable.clone());
        Ok(variable.into_inner())
    }

    fn layer(&mut self) -> Result<Layer> {
        let [q, k, v] = [HEADS, KV_HEADS, KV_HEADS].map(|n| self.matrix(WIDTH, n * HEAD_SIZE));
        Ok(Layer {
            norms: [self.gains()?, self.gains()?],
            qkv: [q?, k?, v?],
            out: self.matrix(WIDTH, WIDTH)?,
            gate: self.matrix(WIDTH, INNER)?,
            up: self.matrix(WIDTH, INNER)?,
            down: self.matrix(INNER, WIDTH)?,
        })
    }
}

impl Model {
    pub fn new(kind: Kind, length: usize, rng: &mut SmallRng, device: &Device) -> Result<Self> {
        let mut weights = Weights { rng, device, variables: Vec::new() };
        let pairs = HEAD_SIZE / 2;
        let angle = |n: usize| (n / pairs) as f32 / 1e4_f32.powf((n % pairs) as f32 / pairs as f32);
        let angles = Tensor::from_iter((0..length * pairs).map(angle), device)?;
        let angles = angles.reshape((length, pairs))?;
        Ok(Self {
            embedding: weights.matrix(BYTES, WIDTH)?,
            layers: (0..LAYERS).map(|_| weights.layer()).collect::<Result<_>>()?,
            norm: weights.gains()?,
            head: weights.matrix(WIDTH, BYTES)?,
            variables: weights.variables,
            cos: angles.cos()?,
            sin: angles.sin()?,
            attend: kind.prepare(true, length, device)?,
        })
    }

    /// The mean cross-entropy of each byte of `windows`, `[batch, length + 1]`, after the first.
    pub fn loss(&self, windows: &Tensor) -> Result<Tensor> {
        let (batch, length) = (windows.dim(0)?, windows.dim(1)? - 1);
        let from = |start| windows.narrow(1, start, length)?.flatten_all();
        // candle's fused norm, rotation and softmax have no gradients, so these are the slow forms.
        let norm = |x: &Tensor, gains| rms_norm_slow(x, gains, 1e-5);
        let mut x = self.embedding.index_select(&from(0)?, 0)?;
        for layer in &self.layers {
            let normed = norm(&x, &layer.norms[0])?;
            let [q, k, v] = layer.qkv.each_ref().map(|weights| {
                normed.matmul(weights)?.reshape((batch, length, (), HEAD_SIZE))?.transpose(1, 2)
            });
            let [q, k] = [q?, k?].map(|heads| rope_slow(&heads, &self.cos, &self.sin));
            let y = self.attend.forward(&q?, &k?, &v?)?.transpose(1, 2)?.reshape(((), WIDTH))?;
            x = (y.matmul(&layer.out)? + x)?;
            let normed = norm(&x, &layer.norms[1])?;
            let gated = (normed.matmul(&layer.gate)?.silu()? * normed.matmul(&layer.up)?)?;
            x = (gated.matmul(&layer.down)? + x)?;
        }
        candle_nn::loss::cross_entropy(&norm(&x, &self.norm)?.matmul(&self.head)?, &from(1)?)
    }
}
