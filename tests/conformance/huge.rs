//! Tensors of more than 2^31 elements, every one of which is computed and compared.

use std::borrow::Cow;

use attn_kit::DType::{self, BF16, F8E4M3, F32};
use attn_kit::{
    Attention, Error, Gradients, Layout, Memory, PageTables, Result, Tensor, Tensors, View,
    ViewMut, bf16,
};

use crate::{Backend, Outcome, on_each_backend, open, say};

const D: usize = 128;
const POSITIONS: usize = 4096;
/// Their product is 4,097, which makes 2^31 + 2^19 elements.
const HUGE: [usize; 2] = [17, 241];
/// A prime, so that an index that wraps finds another value.
const PERIOD: usize = 65_521;
/// Each feature of the last row.
const NEEDLE: f32 = 8.0;

const SMALL: [usize; 2] = [1, 2];

on_each_backend!(small: |name| {
    check(name, SMALL, BF16, forward)?;
    check(name, SMALL, F8E4M3, read)?;
    check(name, SMALL, BF16, backward)?;
    gradient_of_queries(name, 3)
});
on_each_backend!(#[ignore = "5 GB"] bytes: |name| check(name, HUGE, F8E4M3, read));
on_each_backend!(#[ignore = "9 GB"] forward: |name| check(name, HUGE, BF16, forward));
on_each_backend!(#[ignore = "50 GB"] backward: |name| check(name, HUGE, BF16, backward));

on_each_backend!(#[ignore = "14 GB"] queries: |name| gradient_of_queries(name, HUGE[0] * HUGE[1]));

/// One tensor, which serves as every input.
struct Data {
    backend: Backend,
    memory: Box<dyn Memory>,
    dtype: DType,
    shape: [usize; 4],
    period: Vec<u8>,
}

fn encode(dtype: DType, values: impl Iterator<Item = f32>) -> Vec<u8> {
    match dtype {
        BF16 => values.flat_map(|value| bf16::from_f32(value).to_ne_bytes()).collect(),
        _ => values.map(|value| attn_kit::F8E4M3::from_f32(value).to_bits()).collect(),
    }
}

/// Both types hold it exactly.
fn value(index: usize) -> f32 {
    ((index % PERIOD).pow(2) % PERIOD % 31) as f32 / 16.0 - 15.0 / 16.0
}

impl Data {
    fn new(backend: Backend, [batch, heads]: [usize; 2], dtype: DType) -> Result<Self> {
        let (shape, period) = ([batch, heads, POSITIONS, D], encode(dtype, (0..PERIOD).map(value)));
        let len = dtype.size() * shape.iter().product::<usize>();
        let mut all = period.repeat(len.div_ceil(period.len()));
        all.truncate(len - dtype.size() * D);
        all.extend(encode(dtype, [NEEDLE; D].into_iter()));
        Ok(Self { memory: backend.upload(&all)?, backend, dtype, shape, period })
    }

    fn rows(&self) -> usize {
        self.shape[..3].iter().product()
    }

    fn view(&self, shape: &[usize]) -> Result<View<'_>> {
        View::new(&*self.memory, Layout::new(self.dtype, shape)?)
    }

    fn zeros(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        Tensor::zeros(&self.backend, dtype, shape)
    }

    /// Has `write` fill a new tensor of this shape, which must then equal this one.
    fn assert_copied(
        &self,
        shape: &[usize],
        write: impl FnOnce(ViewMut<'_>) -> Result<()>,
    ) -> Result<()> {
        let layout = Layout::new(BF16, shape)?;
        let mut memory = self.backend.allocate(layout.byte_len())?;
        write(ViewMut::new(&mut *memory, layout)?)?;
        let found = bytes_of(&*memory, layout)?;
        let (rest, last) = found.split_at(found.len() - 2 * D);
        let wrong = rest.chunks(2 * PERIOD).position(|chunk| !self.period.starts_with(chunk));
        assert_eq!(wrong.map(|chunk| chunk * PERIOD), None, "near this element of {shape:?}");
        assert_eq!(last, encode(BF16, [NEEDLE; D].into_iter()));
        Ok(())
    }
}

/// Host memory is not copied, since there may be no room.
fn bytes_of(memory: &dyn Memory, layout: Layout) -> Result<Cow<'_, [u8]>> {
    let len = layout.byte_len();
    if let Some(start) = View::new(memory, layout)?.host_ptr() {
        // SAFETY: the memory holds these bytes, and is not written while they are borrowed.
        return Ok(unsafe { std::slice::from_raw_parts(start, len) }.into());
    }
    let mut copy = memory.read().wait()?;
    copy.truncate(len);
    Ok(copy.into())
}

/// wgpu's buffers have a limit of their own, past which a test is reported as skipped.
fn is_too_large(name: &str, error: &Error) -> bool {
    let is_skipped =
        name == "wgpu" && matches!(error, Error::LimitExceeded { value, .. } if *value > 1 << 31);
    if is_skipped {
        say(format_args!("SKIPPED wgpu: {error}"));
    }
    is_skipped
}

fn check(name: &str, heads: [usize; 2], dtype: DType, test: fn(&Data) -> Result<()>) -> Outcome {
    let Some(backend) = open(name) else { return Ok(()) };
    match Data::new(backend, heads, dtype).and_then(|data| test(&data)) {
        Err(refusal) if is_too_large(name, &refusal) => Ok(()),
        result => Ok(result?),
    }
}

/// A row that sees only its own key gives that key's value.
fn diagonal() -> Attention<View<'static>> {
    Attention::new().window(0, 0)
}

fn forward(data: &Data) -> Result<()> {
    let (backend, rows) = (&data.backend, data.rows());
    for shape in [data.shape, [1, 1, rows, D]] {
        let x = data.view(&shape)?;
        data.assert_copied(&shape, |out| diagonal().run(backend, Tensors::new(x, x, x, out)))?;
    }
    read(data)
}

/// The data as keys, as a pool of pages and as a bias.
fn read(data: &Data) -> Result<()> {
    let (backend, rows) = (&data.backend, data.rows());
    let unit = Tensor::from_f32(backend, F32, &[1.0], &[1; 4])?;
    let plain = match data.dtype {
        BF16 => Attention::new(),
        _ => Attention::new().kv_scales(unit.view(), unit.view()),
    };

    // One query reads every key, and finds the last.
    let ones = Tensor::from_f32(backend, BF16, &[1.0; D], &[1, 1, 1, D])?;
    let tables = PageTables::new(16, [Vec::from_iter((0..rows as u32 / 16).rev())], &[rows])?;
    for (attention, shape) in
        [(plain.clone(), [1, 1, rows, D]), (plain.paged(&tables), [rows / 16, 1, 16, D])]
    {
        let (x, mut out) = (data.view(&shape)?, data.zeros(BF16, &[1, 1, 1, D])?);
        attention.scale(1.0).run(backend, Tensors::new(ones.view(), x, x, out.view_mut()))?;
        assert_eq!(out.to_f32().wait()?, [NEEDLE; D], "keys of {shape:?}");
    }

    // With no queries to speak of, the LSE is the bias at the row's one key.
    let (keys, queries) = (1 << 16, (rows * D) >> 16);
    let (q, k) = (data.zeros(BF16, &[1, 1, queries, D])?, data.zeros(BF16, &[1, 1, keys, D])?);
    let mut out = data.zeros(BF16, &[1, 1, queries, D])?;
    let mut lse = data.zeros(F32, &[1, 1, queries])?;
    let tensors = Tensors::new(q.view(), k.view(), k.view(), out.view_mut()).lse(lse.view_mut());
    diagonal().q_offset(0).bias(data.view(&[queries, keys])?).run(backend, tensors)?;
    for (row, found) in lse.to_f32().wait()?.into_iter().enumerate() {
        assert!((found - value(row * keys + row)).abs() < 1e-5, "the bias of row {row}");
    }
    Ok(())
}

/// With one key for each row, `dv` is `d_out`.
fn backward(data: &Data) -> Result<()> {
    let (backend, shape, x) = (&data.backend, data.shape, data.view(&data.shape)?);
    let (mut out, mut lse) = (data.zeros(BF16, &shape)?, data.zeros(F32, &shape[..3])?);
    diagonal().run(backend, Tensors::new(x, x, x, out.view_mut()).lse(lse.view_mut()))?;
    let (mut dq, mut dk) = (data.zeros(BF16, &shape)?, data.zeros(BF16, &shape)?);
    data.assert_copied(&shape, |mut dv| {
        let results = [dq.view_mut(), dk.view_mut(), dv.reborrow()];
        diagonal().backward(backend, Gradients::new([x; 3], out.view(), lse.view(), x, results))
    })
}

/// Only `dq` is large, for machines that cannot hold the whole backward pass. With one key for each
/// row and a gradient of 1 at the LSE alone, each head's `dq` is the keys.
fn gradient_of_queries(name: &str, heads: usize) -> Outcome {
    let Some(backend) = open(name) else { return Ok(()) };
    let keys = Data::new(backend.clone(), [1, 1], BF16)?;
    let (k, shape) = (keys.view(&keys.shape)?, [1, heads, POSITIONS, D]);
    let zeros = backend.allocate(2 * D)?;
    let one = backend.upload(&1.0_f32.to_ne_bytes())?;
    let zero = View::new(&*zeros, Layout::strided(BF16, &shape, &[0, 0, 0, 1], 0)?)?;
    let by_row = Layout::strided(F32, &shape[..3], &[0; 3], 0)?;
    let (lse, d_lse) = (View::new(&*zeros, by_row)?, View::new(&*one, by_row)?);

    let layout = Layout::new(BF16, &shape)?;
    let mut dq = match backend.allocate(layout.byte_len()) {
        Err(refusal) if is_too_large(name, &refusal) => return Ok(()),
        allocated => allocated?,
    };
    let (mut dk, mut dv) = (keys.zeros(BF16, &keys.shape)?, keys.zeros(BF16, &keys.shape)?);
    let results = [ViewMut::new(&mut *dq, layout)?, dk.view_mut(), dv.view_mut()];
    let gradients = Gradients::new([zero, k, k], zero, lse, zero, results).d_lse(d_lse);
    diagonal().scale(1.0).backward(&backend, gradients)?;

    let wanted = &keys.memory.read().wait()?[..k.layout().byte_len()];
    let found = bytes_of(&*dq, layout)?;
    assert_eq!(found.chunks(wanted.len()).position(|head| head != wanted), None, "in this head");
    Ok(())
}
