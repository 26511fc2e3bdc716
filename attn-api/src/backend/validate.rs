//! Checks a description against its tensors. Every call to every backend passes through here.

use super::heads::ActiveHeads;
use super::sequences::Sequences;
use super::{Band, Call, Dropout, Feature, Operand, Problem, lower};
use crate::expr::{Fit, SlotId, SlotUse};
use crate::internal::check_query_shape;
use crate::ir::{Op, Program, Scalar, Type};
use crate::{Attention, DType, Error, Layout, Result, Tensors, View, limits};

pub(crate) const ALL_AXES: &[usize] = &[0, 1, 2, 3];
pub(crate) const LSE_AXES: &[usize] = &[0, 1, 2];
/// The float types that are never scaled.
pub(crate) const WIDE_FLOATS: &[DType] = &[DType::F32, DType::F16, DType::BF16];

/// A tensor's slot, and whether it is read for keys, which puts its axes elsewhere.
pub(super) type Source = (SlotId, bool);

impl Problem {
    /// Checks a description against its tensors, which may be placeholders, with no backend.
    pub fn new(attention: &Attention<View<'_>>, tensors: Tensors<'_>) -> Result<Self> {
        Ok(Call::new(attention, tensors)?.problem)
    }

    /// As [`new`](Self::new), with the tensors that [`Program::evaluate`] takes.
    #[doc(hidden)]
    pub fn with_tensors<'a>(
        attention: &Attention<View<'a>>,
        tensors: Tensors<'a>,
    ) -> Result<(Self, Vec<View<'a>>)> {
        Call::new(attention, tensors).map(|call| (call.problem, call.tensors))
    }
}

impl<'a> Call<'a> {
    pub(crate) fn new(attention: &Attention<View<'a>>, tensors: Tensors<'a>) -> Result<Self> {
        Ok(Self::with_sources(attention, tensors)?.0)
    }

    /// The call, and where each tensor of its programs comes from.
    pub(super) fn with_sources(
        attention: &Attention<View<'a>>,
        tensors: Tensors<'a>,
    ) -> Result<(Self, Vec<Source>)> {
        let heads = ActiveHeads::new(&attention.options, four_axes("q", &tensors.q.layout())?[1])?;
        check_main_tensors(&tensors, heads.as_deref().map(ActiveHeads::out_heads))?;
        check_storage(attention, &tensors)?;
        let [q, k, v] = [tensors.q, tensors.k, tensors.v].map(|view| view.spread(ALL_AXES));
        let out = tensors.out.spread(ALL_AXES);
        let lse = tensors.lse.map(|lse| lse.spread(LSE_AXES));
        let (q_shape, k_shape) = (q.layout().padded_shape(), k.layout().padded_shape());
        let sequences = Sequences::new(&attention.options, q_shape, k_shape)?;
        // A shard is checked as the whole problem that it is part of, and cut out of it at the end.
        let (shard, has_offsets) =
            (&attention.options.shard, attention.options.q_offsets.is_some());
        let whole = shard.as_ref().map(|shard| shard.whole(&sequences, has_offsets)).transpose()?;
        let sinks = sinks(attention, q_shape[1])?;
        let scales = input_scales(attention, q.layout().dtype(), &sequences, q_shape, k_shape)?;
        let kv_scales = kv_scales(attention, q.layout().dtype(), &k.layout())?;
        let (rate, seed) = attention.options.dropout.unwrap_or_default();

        let mut problem = Problem {
            q: Operand::of("q", &q),
            k: Operand::of("k", &k),
            v: Operand::of("v", &v),
            out: Operand::of("out", &out.as_view()),
            lse: lse.as_ref().map(|lse| Operand::of("lse", &lse.as_view())),
            sinks: sinks.map(|sinks| Operand::of("sinks", &sinks)),
            input_scales: scales.map(|all| all.map(|view| Operand::of("input_scales", &view))),
            kv_scales: kv_scales
                .map(|[k, v]| [Operand::of("k_scales", &k), Operand::of("v_scales", &v)]),
            tensors: Vec::new(),
            sequences: whole.unwrap_or_else(|| sequences.clone()),
            pages: attention.options.pages.clone(),
            is_shard: shard.is_some(),
            values_in_keys: attention.options.values_in_keys,
            heads,
            scale: 1.0,
            band: Band::OPEN,
            score: None,
            mask: None,
            block_mask: None,
            dropout: Dropout::new(rate, seed)?,
            backward: None,
        };
        let (scale, score) = lower::score(attention, &problem)?;
        let blocks = super::BlockMask::new(attention, &problem)?;
        let (band, mask) = lower::mask(attention, blocks)?;
        (problem.scale, problem.band) = (scale, band);

        let mut binder = Binder { attention, used: Vec::new(), views: Vec::new() };
        problem.score = score.map(|program| binder.bind(program, &problem)).transpose()?;
        problem.mask = mask.map(|program| binder.bind(program, &problem)).transpose()?;
        problem.tensors = binder.operands()?;
        problem.block_mask = blocks.and_then(|mask| mask.among(binder.views.iter().map(|v| v.0)));
        attention.options.masks.iter().try_for_each(|mask| mask.check(&problem))?;
        if let Some(shard) = shard {
            let len = |index| sequences.get(index).kv_len();
            problem = problem.keys_from(&shard.starts, Some(&shard.totals), len)?;
        }

        let (workspace, backward, input_scales) = (tensors.workspace, None, scales);
        let (sources, tensors) = binder.views.into_iter().unzip();
        let call = Self {
            problem,
            q,
            k,
            v,
            out,
            lse,
            sinks,
            input_scales,
            kv_scales,
            tensors,
            workspace,
            backward,
        };
        Ok((call, sources))
    }
}

fn check_main_tensors(tensors: &Tensors<'_>, out_heads: Option<usize>) -> Result<()> {
    let (q, k, v) = (tensors.q.layout(), tensors.k.layout(), tensors.v.layout());
    let [batch, heads, rows, head_size] = four_axes("q", &q)?;
    let [k_batch, kv_heads, keys, _] = four_axes("k", &k)?;
    let [.., value_size] = four_axes("v", &v)?;
    let dtype = q.dtype();
    if Feature::for_inputs(dtype).is_none() {
        return Err(Error::tensor("q", format!("it is {dtype}, not a float type")));
    }
    if heads % kv_heads != 0 {
        let reason = format!("its {kv_heads} heads do not divide the {heads} heads of q");
        return Err(Error::tensor("k", reason));
    }
    check_query_shape([batch, heads, rows, head_size])?;

    let is_quantised = dtype != DType::F8E4M3 && k.dtype().largest_code().is_some();
    let kv_type = if is_quantised { k.dtype() } else { dtype };
    expect("k", &k, &[kv_type], &[k_batch, kv_heads, keys, head_size])?;
    expect("v", &v, &[kv_type], &[k_batch, kv_heads, keys, value_size])?;
    let heads = out_heads.unwrap_or(heads);
    let out_types: &[DType] =
        if dtype == DType::F8E4M3 { &[DType::F16, DType::BF16] } else { &[dtype] };
    expect("out", &tensors.out.layout(), out_types, &[batch, heads, rows, value_size])?;
    let lse = tensors.lse.as_ref();
    lse.map_or(Ok(()), |lse| expect("lse", &lse.layout(), &[DType::F32], &[batch, heads, rows]))
}

fn check_storage(attention: &Attention<View<'_>>, tensors: &Tensors<'_>) -> Result<()> {
    if attention.options.pages.is_some() && tensors.q.layout().dtype() == DType::F8E4M3 {
        let reason = "paged keys need f32, f16 or bf16 queries; for an fp8 cache, use `kv_scales`";
        return Err(Error::tensor("q", reason));
    }
    let (k, v) = (tensors.k, tensors.v);
    let strides = |view: View<'_>| view.spread(ALL_AXES).layout().padded_strides();
    let holds_values = |prefix: View<'_>| {
        strides(prefix) == strides(v) && (v.layout().is_empty() || prefix.starts_with(&v))
    };
    if attention.options.values_in_keys
        && !k.narrow(3, 0, v.layout().shape()[3]).is_ok_and(holds_values)
    {
        let reason = "v is not the first features of k's own memory, as `k.narrow(3, 0, Dv)` is";
        return Err(Error::option("values_in_keys", reason));
    }
    Ok(())
}

pub(crate) fn four_axes(name: &'static str, layout: &Layout) -> Result<[usize; 4]> {
    let problem = match *layout.shape() {
        [_, 0, _, _] => "has no heads",
        [_, _, _, 0] => "has a head size of 0",
        [batch, heads, positions, features] => return Ok([batch, heads, positions, features]),
        _ => "is not [batch, head, position, feature]",
    };
    Err(Error::tensor(name, format!("its shape {:?} {problem}", layout.shape())))
}

pub(crate) fn expect(
    name: &'static str,
    layout: &Layout,
    dtypes: &[DType],
    shape: &[usize],
) -> Result<()> {
    if !dtypes.contains(&layout.dtype()) {
        let wanted = dtypes.iter().map(DType::to_string).collect::<Vec<_>>().join(" or ");
        return Err(Error::tensor(name, format!("it is {}, but must be {wanted}", layout.dtype())));
    }
    if layout.shape() != shape {
        let reason = format!("its shape is {:?}, but must be {shape:?}", layout.shape());
        return Err(Error::tensor(name, reason));
    }
    Ok(())
}

fn sinks<'a>(attention: &Attention<View<'a>>, heads: usize) -> Result<Option<View<'a>>> {
    let Some(view) = attention.bound(SlotId::Sinks) else { return Ok(None) };
    expect("sinks", &view.layout(), WIDE_FLOATS, &[heads])?;
    Ok(Some(view.spread(&[1])))
}

fn input_scales<'a>(
    attention: &Attention<View<'a>>,
    dtype: DType,
    sequences: &Sequences,
    [_, q_heads, ..]: [usize; 4],
    [_, kv_heads, ..]: [usize; 4],
) -> Result<Option<[View<'a>; 3]>> {
    let ids = [SlotId::QScale, SlotId::KScale, SlotId::VScale];
    let [Some(q), Some(k), Some(v)] = ids.map(|id| attention.bound(id)) else { return Ok(None) };
    if dtype != DType::F8E4M3 {
        return Err(Error::option("input_scales", format!("they are for fp8 inputs, not {dtype}")));
    }
    let checked = |id: SlotId, view: &View<'a>, heads| {
        expect(id.name(), &view.layout(), &[DType::F32], view.layout().shape())?;
        broadcast(id.name(), view, &[0, 1], [sequences.len(), heads, 1, 1], [false; 4])
    };
    let [q_id, k_id, v_id] = ids;
    Ok(Some([checked(q_id, q, q_heads)?, checked(k_id, k, kv_heads)?, checked(v_id, v, kv_heads)?]))
}

fn kv_scales<'a>(
    attention: &Attention<View<'a>>,
    dtype: DType,
    k: &Layout,
) -> Result<Option<[View<'a>; 2]>> {
    let bound = attention.bound(SlotId::KeyScales).zip(attention.bound(SlotId::ValueScales));
    match (bound, k.dtype() != dtype) {
        (None, false) => Ok(None),
        (Some((of_keys, of_values)), true) => {
            Ok(Some([row_scales("k_scales", of_keys, k)?, row_scales("v_scales", of_values, k)?]))
        }
        (None, true) => {
            let reason =
                format!("it is {}, but must be {dtype}, or come with `kv_scales`", k.dtype());
            Err(Error::tensor("k", reason))
        }
        (Some(_), false) => {
            let reason =
                format!("they are for fp8 or int8 keys under wider queries, but both are {dtype}");
            Err(Error::option("kv_scales", reason))
        }
    }
}

/// Checks scales that broadcast to one for each row of `rows`.
pub(crate) fn row_scales<'a>(
    name: &'static str,
    scales: &View<'a>,
    rows: &Layout,
) -> Result<View<'a>> {
    let [batch, heads, positions, _] = rows.padded_shape();
    expect(name, &scales.layout(), &[DType::F32], scales.layout().shape())?;
    broadcast(name, scales, ALL_AXES, [batch, heads, positions, 1], [false; 4])
}

/// Spreads a tensor's axes to `places` among four, each of size 1, `full`, or more where it
/// `may_exceed`.
fn broadcast<'a>(
    name: &'static str,
    view: &View<'a>,
    places: &[usize],
    full: [usize; 4],
    may_exceed: [bool; 4],
) -> Result<View<'a>> {
    let layout = view.layout();
    if layout.shape().len() <= places.len() {
        let spread = view.spread(places);
        let shape = spread.layout().padded_shape();
        let fits =
            |a: usize| shape[a] == 1 || shape[a] == full[a] || may_exceed[a] && shape[a] > full[a];
        if (0..4).all(fits) {
            return Ok(spread);
        }
    }
    let target: Vec<usize> = places.iter().map(|&axis| full[axis]).collect();
    let reason = format!("its shape {:?} does not broadcast to {target:?}", layout.shape());
    Err(Error::tensor(name, reason))
}

/// Points the loads of the score and mask programs at one list of checked tensors.
struct Binder<'s, 'a> {
    attention: &'s Attention<View<'a>>,
    used: Vec<SlotId>,
    views: Vec<(Source, View<'a>)>,
}

impl<'a> Binder<'_, 'a> {
    fn bind(&mut self, mut program: Program, problem: &Problem) -> Result<Program> {
        let heads = problem.q_heads();
        if let Some(count) = program.head_counts.iter().find(|&&count| count != heads) {
            return Err(Error::option(
                "per-head table",
                format!("{count} values for {heads} heads"),
            ));
        }

        let slots = std::mem::take(&mut program.slots);
        let places =
            slots.iter().map(|&slot| self.place(slot, problem)).collect::<Result<Vec<_>>>()?;
        for node in &mut program.nodes {
            if let Op::Load { tensor, index } = node.op {
                node.op = match places[tensor] {
                    Some(tensor) => Op::Load { tensor, index },
                    None => Op::Constant(Scalar::zero(node.ty)),
                };
            }
        }
        Ok(program)
    }

    /// The slot's index in the list, or `None` if its tensor is empty.
    fn place(&mut self, slot: SlotUse, problem: &Problem) -> Result<Option<usize>> {
        let view = self.checked(slot, problem)?;
        self.used.push(slot.id);
        if view.layout().is_empty() {
            return Ok(None);
        }
        let source = (slot.id, slot.fit == Fit::Keys);
        let known = self.views.iter().position(|&(known, _)| known == source);
        Ok(known.or_else(|| {
            self.views.push((source, view));
            Some(self.views.len() - 1)
        }))
    }

    fn checked(&self, slot: SlotUse, problem: &Problem) -> Result<View<'a>> {
        let unbound =
            || Error::option("slot", "an expression reads it, but no tensor is bound to it");
        let view = self.attention.bound(slot.id).ok_or_else(unbound)?;
        let (layout, name) = (view.layout(), slot.id.name());
        let dtype = layout.dtype();
        if dtype == DType::I8 {
            return Err(Error::tensor(name, "it is i8, which only keys and values may be"));
        }
        // A u8 tensor counts as booleans, so numbers in one would collapse to 0 and 1.
        let would_collapse = dtype == DType::Bool && slot.ty == Type::I32;
        if would_collapse || dtype.is_float() != (slot.ty == Type::F32) {
            let advice = match slot.ty {
                Type::F32 => "a float type; pass booleans as a mask",
                Type::Bool => "a boolean or integer type; pass an additive mask as a bias",
                Type::I32 if would_collapse => {
                    "i32 or i64, since u8 counts as bool; convert numbers to a wider type, or read \
                     booleans with a `Slot<bool>` and `to_i32`"
                }
                Type::I32 => "i32 or i64",
            };
            return Err(Error::tensor(name, format!("it is {dtype}, but must be {advice}")));
        }
        let places = match slot.fit {
            Fit::Rank(rank) if layout.shape().len() > rank => {
                let shape = layout.shape();
                let reason = format!("its shape is {shape:?}, but it is read with {rank} indices");
                return Err(Error::tensor(name, reason));
            }
            Fit::Rank(_) => return Ok(view.spread(ALL_AXES)),
            Fit::Exact { rank, shape } => {
                expect(name, &layout, &[dtype], &shape[..rank])?;
                return Ok(view.spread(ALL_AXES));
            }
            Fit::Scores => ALL_AXES,
            Fit::Keys => &[0, 3],
        };
        let [ragged_queries, ragged_keys] = problem.sequences.ragged();
        let mut full = [
            problem.sequences.len(),
            problem.q_heads(),
            problem.q.shape()[2],
            problem.k.shape()[2],
        ];
        if ragged_queries {
            full[2] = problem.sequences().map(|sequence| sequence.q_len()).max().unwrap_or(0);
        }
        let loose_keys =
            ragged_keys || problem.pages.is_some() || self.attention.options.shard.is_some();
        if loose_keys {
            full[3] = problem.longest_kv_len();
        }
        broadcast(name, view, places, full, [false, false, ragged_queries, loose_keys])
    }

    fn operands(&self) -> Result<Vec<Operand>> {
        let is_idle = |id: &SlotId| matches!(id, SlotId::User(_)) && !self.used.contains(id);
        if self.attention.tensors.iter().any(|(id, _)| is_idle(id)) {
            return Err(Error::option(
                "slot",
                "a tensor is bound to it, but no expression reads it",
            ));
        }
        let what = "the number of tensors in the expressions";
        limits::check(what, self.views.len(), limits::MAX_EXPRESSION_TENSORS)?;
        Ok(self.views.iter().map(|((id, _), view)| Operand::of(id.name(), view)).collect())
    }
}
