//! A BERT encoder in plain operations. Nothing here names a kernel or asks for fusion.

use attn_kit::DType;
use attn_kit::fusion::{Graph, Result, Shape, Value};

/// The model's sizes.
pub struct Sizes {
    pub vocabulary: usize,
    pub positions: usize,
    pub token_types: usize,
    pub width: usize,
    pub heads: usize,
    pub inner: usize,
    pub layers: usize,
    pub epsilon: f64,
}

/// The last layer's states, `[batch, length, width]`. The inputs are the i32 `ids`, `types` and
/// `mask`, each `[batch, length]`, and then the weights under their names in a checkpoint.
pub fn encoder<'g>(
    graph: &'g Graph,
    sizes: &Sizes,
    dtype: DType,
    typical: [usize; 2],
) -> Result<Value<'g>> {
    let (batch, length) = (graph.dim("batch", typical[0])?, graph.dim("length", typical[1])?);
    let tokens = |name| graph.input(name, DType::I32, (batch, length));
    let (ids, types, mask) = (tokens("ids")?, tokens("types")?, tokens("mask")?);
    let model = Model { graph, sizes, dtype };

    let table = |name, rows| {
        model.weight(&format!("embeddings.{name}_embeddings.weight"), [rows, sizes.width])
    };
    let x = table("word", sizes.vocabulary)?.embedding(ids)?;
    let x = (x + table("token_type", sizes.token_types)?.embedding(types)?)?;
    let x = (x + table("position", sizes.positions)?.narrow(0, 0, length)?)?;
    let mut x = model.layer_norm(x, "embeddings.LayerNorm")?;
    let is_padding = mask.eq(0.0)?.reshape((batch, 1, 1, length))?;
    for layer in 0..sizes.layers {
        let name = |part| format!("encoder.layer.{layer}.{part}");
        let y = model.attention(x, is_padding, &name("attention.self"))?;
        let y = model.linear(y, sizes.width, &name("attention.output.dense"))?;
        x = model.layer_norm((y + x)?, &name("attention.output.LayerNorm"))?;

        let y = model.linear(x, sizes.inner, &name("intermediate.dense"))?;
        let y = ((y * 0.5)? * ((y / 2_f64.sqrt())?.erf()? + 1.0)?)?;
        let y = model.linear(y, sizes.width, &name("output.dense"))?;
        x = model.layer_norm((y + x)?, &name("output.LayerNorm"))?;
    }
    Ok(x)
}

struct Model<'g, 's> {
    graph: &'g Graph,
    sizes: &'s Sizes,
    dtype: DType,
}

impl<'g> Model<'g, '_> {
    fn weight(&self, name: &str, shape: impl Shape) -> Result<Value<'g>> {
        self.graph.input(name, self.dtype, shape)
    }

    fn linear(&self, x: Value<'g>, outputs: usize, name: &str) -> Result<Value<'g>> {
        let weight = self.weight(&format!("{name}.weight"), (outputs, x.dim(-1)?))?;
        x.matmul(weight.t()?)? + self.weight(&format!("{name}.bias"), [outputs])?
    }

    fn layer_norm(&self, x: Value<'g>, name: &str) -> Result<Value<'g>> {
        let centred = (x - x.mean_keepdim(-1)?)?;
        let deviation = (centred.sqr()?.mean_keepdim(-1)? + self.sizes.epsilon)?.sqrt()?;
        let part = |part| self.weight(&format!("{name}.{part}"), [self.sizes.width]);
        ((centred / deviation)? * part("weight")?)? + part("bias")?
    }

    fn attention(&self, x: Value<'g>, is_padding: Value<'g>, name: &str) -> Result<Value<'g>> {
        let Sizes { width, heads, .. } = *self.sizes;
        let project = |part| {
            let y = self.linear(x, width, &format!("{name}.{part}"))?;
            y.reshape((x.dim(0)?, x.dim(1)?, heads, width / heads))?.transpose(1, 2)
        };
        let (q, k, v) = (project("query")?, project("key")?, project("value")?);
        let scores = (q.matmul(k.t()?)? / ((width / heads) as f64).sqrt())?;
        let weights = scores.masked_fill(is_padding, f64::NEG_INFINITY)?.softmax(-1)?;
        weights.matmul(v)?.transpose(1, 2)?.reshape(x.dims())
    }
}
