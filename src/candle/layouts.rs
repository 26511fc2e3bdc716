//! candle's types, shapes and strides in attn-kit's terms.

use attn_api::internal::check_query_shape;
use attn_api::{DType, Error, Layout, Result};
use candle_core::op::BackpropOp;
use candle_core::{Storage, StorageRef, Tensor};

use super::Attention;

/// An input, locked for reading.
pub(super) struct Input<'a> {
    pub(super) storage: StorageRef<'a>,
    pub(super) layout: Layout,
}

impl<'a> Input<'a> {
    pub(super) fn new(name: &'static str, tensor: &'a Tensor) -> Result<Self> {
        let (dtype, shape) = (dtype(name, tensor)?, shape(name, tensor)?);
        let mut strides = [0; 4];
        // The stride of an axis of size 1 can be anything.
        for ((stride, &own), &size) in strides.iter_mut().zip(tensor.stride()).zip(shape) {
            *stride = if size > 1 { own.cast_signed() } else { 0 };
        }
        let (storage, own) = tensor.storage_and_layout();
        let layout = Layout::strided(dtype, shape, &strides[..shape.len()], own.start_offset())?;
        Ok(Self { storage, layout })
    }
}

pub(super) fn dtype(name: &'static str, tensor: &Tensor) -> Result<DType> {
    use candle_core::DType as Candle;
    match tensor.dtype() {
        Candle::F32 => Ok(DType::F32),
        Candle::F16 => Ok(DType::F16),
        Candle::BF16 => Ok(DType::BF16),
        Candle::F8E4M3 => Ok(DType::F8E4M3),
        // candle has no i8, so int8 keys and values come as the same bits.
        Candle::U8 if matches!(name, "k" | "v") => Ok(DType::I8),
        Candle::U8 => Ok(DType::Bool),
        // The same bits: 0 stays 0, and large values wrap as i64 ones do.
        Candle::U32 | Candle::I32 => Ok(DType::I32),
        Candle::I64 => Ok(DType::I64),
        other => Err(Error::InvalidTensor {
            tensor: name,
            reason: format!("no kernel reads {}; convert it with `to_dtype`", other.as_str()),
        }),
    }
}

pub(super) fn shape<'a>(name: &'static str, tensor: &'a Tensor) -> Result<&'a [usize]> {
    if tensor.rank() > 4 {
        let reason = format!("its shape {:?} has more than 4 axes", tensor.dims());
        return Err(Error::InvalidTensor { tensor: name, reason });
    }
    Ok(tensor.dims())
}

/// The results to allocate. Neither has gaps.
pub(super) struct Outputs {
    pub(super) shape: [usize; 4],
    /// Whether the output is stored as `[B, L, H, D]`.
    pub(super) is_transposed: bool,
    pub(super) out: Layout,
    pub(super) lse: Option<Layout>,
}

impl Outputs {
    pub(super) fn new(
        attention: &Attention,
        [q, _, v]: [&Tensor; 3],
        with_lse: bool,
    ) -> Result<Self> {
        check_query_shape(four_axes("q", q)?)?;
        let heads = attention.output_heads(four_axes("q", q)?[1]);
        Self::like("q", q, heads, four_axes("v", v)?[3], with_lse)
    }

    /// Results with the type, the tokens and the order in memory of `q`.
    pub(super) fn like(
        name: &'static str,
        q: &Tensor,
        heads: usize,
        features: usize,
        with_lse: bool,
    ) -> Result<Self> {
        let [batch, _, rows, _] = four_axes(name, q)?;
        let shape = [batch, heads, rows, features];
        let dtype = match dtype(name, q)? {
            DType::F8E4M3 => DType::BF16,
            float if float.is_float() => float,
            _ => {
                let reason = format!("it is {}, not a float type", q.dtype().as_str());
                return Err(Error::InvalidTensor { tensor: name, reason });
            }
        };
        let is_transposed = heads > 1 && rows > 1 && (1..q.stride()[2]).contains(&q.stride()[1]);
        let out = if is_transposed {
            Layout::new(dtype, &[batch, rows, heads, features])?.transpose(1, 2)?
        } else {
            Layout::new(dtype, &shape)?
        };
        let lse = with_lse.then(|| Layout::new(DType::F32, &shape[..3])).transpose()?;
        Ok(Self { shape, is_transposed, out, lse })
    }

    /// Those of the output and of any LSE.
    pub(super) fn layouts(&self) -> Vec<Layout> {
        [self.out].into_iter().chain(self.lse).collect()
    }

    /// The memory of the [layouts](Self::layouts) as tensors outside candle's graph.
    pub(super) fn tensors(
        &self,
        mut filled: Vec<Storage>,
    ) -> candle_core::Result<(Tensor, Option<Tensor>)> {
        let constant = |storage, shape: &[usize]| {
            Tensor::from_storage(storage, shape, BackpropOp::none(), false)
        };
        let out = self.logical(constant(filled.remove(0), &self.stored_shape()))?;
        Ok((out, filled.pop().map(|lse| constant(lse, &self.shape[..3]))))
    }

    /// The output with its heads before its positions.
    pub(super) fn logical(&self, stored: Tensor) -> candle_core::Result<Tensor> {
        if self.is_transposed { stored.transpose(1, 2) } else { Ok(stored) }
    }

    /// The output's shape, in the order of its memory.
    pub(super) fn stored_shape(&self) -> [usize; 4] {
        let [batch, heads, rows, features] = self.shape;
        if self.is_transposed { [batch, rows, heads, features] } else { self.shape }
    }
}

pub(super) fn four_axes(name: &'static str, tensor: &Tensor) -> Result<[usize; 4]> {
    tensor.dims().try_into().map_err(|_| Error::InvalidTensor {
        tensor: name,
        reason: format!("its shape {:?} is not [batch, head, position, feature]", tensor.dims()),
    })
}
