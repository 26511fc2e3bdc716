//! Puts a kernel's source together from the files in `kernels/`.

mod dialect;
mod template;

use std::ops::Range;

use attn_api::backend::{Operand, Problem};
use attn_api::ir::Program;
use attn_api::{DType, Result};

use crate::shape::{Loop, Shape};
use crate::unsupported;
use dialect::Wgsl;
use template::Settings;

// The bindings: the call, the table, Q, K, V, the output, the LSE, the partial results, and then
// those of the expressions' tensors that have one.
pub(crate) const CALL_BINDING: u32 = 0;
pub(crate) const WRITTEN_BINDINGS: Range<u32> = 5..8;
pub(crate) const FIXED_BINDINGS: u32 = 8;

/// The quads of a row that one workgroup merges.
pub(crate) const MERGE_QUADS: usize = 16;

/// All that a kernel's source depends on. Lengths, scales and table contents are not among it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Variant {
    /// `None` is the kernel that merges split rows.
    main_loop: Option<Loop>,
    settings: Settings,
    expressions: String,
    /// Each expression tensor's type code, and whether it has a binding of its own.
    tensors: Vec<(u32, bool)>,
    /// Which of them is the block mask.
    block_mask: Option<usize>,
}

/// The number that `numbers.wgsl` has for a type.
pub(crate) fn type_code(dtype: DType) -> Result<u32> {
    use DType::{BF16, Bool, F8E4M3, F16, F32, I32, I64};
    let place = [F32, F16, BF16, F8E4M3, Bool, I32, I64].iter().position(|&known| known == dtype);
    place.map(|place| place as u32 + 1).ok_or_else(|| unsupported(format!("tensors of {dtype}")))
}

/// The score program and then the mask program, which is the order of their words in the call.
pub(crate) fn programs(problem: &Problem) -> impl Iterator<Item = (&'static str, &Program)> {
    let named = [("score", problem.score()), ("mask", problem.mask())];
    named.into_iter().filter_map(|(name, program)| Some((name, program?)))
}

/// Whether scores are scaled one by one, and not inside the softmax's exponent.
pub(crate) fn scales_first(problem: &Problem) -> bool {
    problem.score().is_some() || problem.dtype() == DType::F8E4M3
}

/// Whether every row can be moved in whole, aligned vectors of `elements`.
fn is_aligned(tensor: &Operand, elements: usize) -> bool {
    let [outer @ .., step] = tensor.strides();
    step == 1
        && tensor.shape()[3].is_multiple_of(elements)
        && tensor.alignment() >= elements * tensor.dtype().size()
        && outer.iter().all(|stride| stride.unsigned_abs().is_multiple_of(elements))
}

fn output_flags(out: &Operand) -> [(&'static str, bool); 4] {
    [
        ("OUT_IS_ALIGNED", is_aligned(out, 4)),
        ("WRITES_F32", out.dtype() == DType::F32),
        ("WRITES_F16", out.dtype() == DType::F16),
        ("WRITES_BF16", out.dtype() == DType::BF16),
    ]
}

impl Variant {
    pub(crate) fn merge(problem: &Problem) -> Self {
        let sizes =
            vec![("MERGE_QUADS", MERGE_QUADS), ("EXPRESSION_TENSORS", 1), ("EXPRESSION_QUADS", 1)];
        let mut settings =
            Settings { sizes, flags: output_flags(problem.out()).into(), is_compact: false };
        settings.flags.push(("HAS_BLOCK_MASK", false));
        let (expressions, tensors) = Default::default();
        Self { main_loop: None, settings, expressions, tensors, block_mask: None }
    }

    /// `is_bound` says which of the expressions' tensors have a binding of their own.
    pub(crate) fn attention(problem: &Problem, shape: &Shape, is_bound: &[bool]) -> Result<Self> {
        let (mut expressions, mut words) = (String::new(), 0);
        for (name, program) in programs(problem) {
            expressions += &program.print(name, &Wgsl::new(program, words));
            words += Wgsl::words(program);
        }
        let tensors = problem.tensors().iter().zip(is_bound);
        let tensors = tensors.map(|(tensor, &is_bound)| Ok((type_code(tensor.dtype())?, is_bound)));

        let dtype = problem.dtype();
        let piece_words = shape.piece * dtype.size() / 4;
        let is_whole = problem.head_size().is_multiple_of(shape.feature_step)
            && problem.value_size().is_multiple_of(shape.slice);
        let Shape { sizes, flags, is_compact, .. } = shape.clone();
        let mut settings = Settings { sizes, flags, is_compact };
        settings.sizes.extend([
            ("ROWS", shape.rows),
            ("KEYS", shape.keys),
            ("THREADS", shape.threads),
            ("PIECE", shape.piece),
            ("PIECE_QUADS", shape.piece / 4),
            ("ELEMENT_BYTES", dtype.size()),
            ("EXPRESSION_TENSORS", problem.tensors().len().max(1)),
            ("EXPRESSION_QUADS", words.div_ceil(4).max(1)),
        ]);
        settings.flags.extend(output_flags(problem.out()));
        settings.flags.extend([
            ("READS_F32", dtype == DType::F32),
            ("READS_F16", dtype == DType::F16),
            ("READS_BF16", dtype == DType::BF16),
            ("READS_F8", dtype == DType::F8E4M3),
            ("PIECE_HAS_4_WORDS", piece_words == 4),
            ("PIECE_HAS_2_WORDS", piece_words == 2),
            ("PIECE_HAS_1_WORD", piece_words == 1),
            ("PIECES_ARE_WHOLE", is_whole),
            ("q_IS_ALIGNED", is_aligned(problem.q(), shape.piece)),
            ("k_IS_ALIGNED", is_aligned(problem.k(), shape.piece)),
            ("v_IS_ALIGNED", is_aligned(problem.v(), shape.piece)),
            ("SCALES_FIRST", scales_first(problem)),
            ("HAS_SCORE", problem.score().is_some()),
            ("HAS_MASK", problem.mask().is_some()),
            ("HAS_BLOCK_MASK", problem.block_mask().is_some()),
        ]);
        let block_mask = problem.block_mask().map(|blocks| {
            let ([rows, keys], heads) = (blocks.size(), blocks.heads_per_entry());
            let sizes = [("BLOCK_ROWS", rows), ("BLOCK_KEYS", keys), ("BLOCK_HEADS", heads)];
            settings.sizes.extend(sizes);
            blocks.tensor()
        });
        let tensors = tensors.collect::<Result<_>>()?;
        Ok(Self { main_loop: Some(shape.main_loop), settings, expressions, tensors, block_mask })
    }

    pub(crate) fn bindings(&self) -> u32 {
        FIXED_BINDINGS + self.tensors.iter().filter(|(_, is_bound)| *is_bound).count() as u32
    }

    pub(crate) fn source(&self) -> Result<String> {
        let mut source = String::new();
        if let Some(Loop::Cooperative { is_half }) = self.main_loop {
            source += "enable wgpu_cooperative_matrix;\n";
            source += if is_half { "enable f16;\n" } else { "" };
            source += "diagnostic(off, derivative_uniformity);\n";
            source += if is_half { "alias Element = f16;\n" } else { "alias Element = f32;\n" };
        }
        // Browsers demand this line, and naga refuses it.
        if cfg!(target_arch = "wasm32") && self.settings.flags.contains(&("USES_SUBGROUPS", true)) {
            source += "enable subgroups;\n";
        }
        source += &self.settings.declarations();
        source += include_str!("../kernels/problem.wgsl");
        source += include_str!("../kernels/numbers.wgsl");
        source += include_str!("../kernels/output.wgsl");
        if self.main_loop.is_some() {
            source += include_str!("../kernels/scores.wgsl");
            for (name, binding) in [("q", "2"), ("k", "3"), ("v", "4")] {
                let input = include_str!("../kernels/input.wgsl");
                source += &input.replace("INPUT_BINDING", binding).replace("INPUT", name);
            }
            source += &self.expression_source()?;
        }
        if let Some(index) = self.block_mask {
            source +=
                &include_str!("../kernels/block_mask.wgsl").replace("INDEX", &index.to_string());
        }
        if matches!(self.main_loop, Some(Loop::Tiled | Loop::Decode)) {
            source += include_str!("../kernels/team.wgsl");
        }
        source += match self.main_loop {
            Some(Loop::Cooperative { .. }) => include_str!("../kernels/cooperative.wgsl"),
            Some(Loop::Tiled) => include_str!("../kernels/tiled.wgsl"),
            Some(Loop::Decode) => include_str!("../kernels/decode.wgsl"),
            None => include_str!("../kernels/merge.wgsl"),
        };
        Ok(self.settings.expand(&source))
    }

    fn expression_source(&self) -> Result<String> {
        if self.expressions.is_empty() {
            return Ok(String::new());
        }
        let operations = include_str!("../kernels/operations.wgsl");
        let mut called = self.expressions.split([' ', '(']).filter(|word| word.starts_with("op_"));
        if let Some(unknown) = called.find(|name| !operations.contains(&format!("fn {name}("))) {
            return Err(unsupported(format!("the operation `{unknown}` in an expression")));
        }

        let mut source = format!("{operations}{}", self.expressions);
        let mut binding = FIXED_BINDINGS;
        for (index, &(dtype, is_bound)) in self.tensors.iter().enumerate() {
            let array = if is_bound { format!("tensor_{index}") } else { "table".into() };
            if is_bound {
                source +=
                    &format!("@group(0) @binding({binding}) var<storage> {array}: array<u32>;\n");
                binding += 1;
            }
            source += &include_str!("../kernels/tensor.wgsl")
                .replace("INDEX", &index.to_string())
                .replace("DTYPE", &format!("{dtype}u"))
                .replace("SOURCE", &array);
        }
        Ok(source)
    }
}
