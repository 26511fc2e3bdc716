//! The forward and backward main loops, with their operands and hooks.

use attn_api::DType;
use attn_api::backend::{BackwardProblem, LoadGradient, Operand, Problem};

use super::{Expressions, Variant, kernel, literal};
use crate::shape::{Gives, Loop, Shape};

/// A problem, and which of its expressions' tensors have a binding of their own.
#[derive(Clone, Copy)]
pub(crate) struct Reading<'a> {
    pub(crate) problem: &'a Problem,
    pub(crate) is_bound: &'a [bool],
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

/// A streamed operand, and what is done with it.
struct Streamed {
    name: &'static str,
    /// The held operand that it has dot products with.
    partner: Option<&'static str>,
    is_summed: bool,
}

impl Variant {
    /// Unless it `writes_results`, every item needs a slot for partial results.
    pub(crate) fn forward(reading: Reading<'_>, shape: &Shape, writes_results: bool) -> Self {
        let problem = reading.problem;
        let variant = Self::main_loop(reading, shape)
            .sizes(&[("FOLDED_HEADS", 0)])
            .with_input("q", problem.q(), shape)
            .with_input("k", problem.k(), shape)
            .with_input("v", problem.v(), shape)
            .with_output(problem.out(), writes_results);
        let operands = [
            Streamed { name: "k", partner: Some("q"), is_summed: false },
            Streamed { name: "v", partner: None, is_summed: true },
        ];
        match shape.main_loop {
            Loop::Cooperative { .. } => {
                variant.with_each(kernel!("staged"), &operands).with(kernel!("cooperative"))
            }
            Loop::Tiled => variant.with_each(kernel!("products"), &operands).with(kernel!("tiled")),
            Loop::Decode => variant.with(kernel!("decode")),
        }
    }

    /// The kernel for gradients of Q, K or V.
    pub(crate) fn backward(
        problem: &BackwardProblem,
        is_bound: &[bool],
        shape: &Shape,
        folded_heads: usize,
    ) -> Self {
        let constant = if shape.gives.holds_keys() && !shape.is_compact { folded_heads } else { 0 };
        let mut variant =
            Self::backward_loop(problem, is_bound, shape).sizes(&[("FOLDED_HEADS", constant)]);
        let outputs = [("d_first", "call.scale"), ("d_second", "1.0")];
        for ((name, factor), _) in outputs.into_iter().zip(shape.gives.sums()).filter(|x| x.1) {
            let names = [("OUTPUT", name), ("FACTOR", factor)];
            variant = variant.storing(name).with_names(kernel!("backward/gradient"), &names);
        }
        variant
    }

    /// The kernel for the gradient of the tensor that `loads` read.
    pub(crate) fn tensor_gradient(
        problem: &BackwardProblem,
        is_bound: &[bool],
        shape: &Shape,
        loads: &[&LoadGradient],
        shares_elements: bool,
    ) -> Self {
        let mut variant = Self::backward_loop(problem, is_bound, shape)
            .sizes(&[("LOADS", loads.len()), ("FOLDED_HEADS", 0)])
            .flags(&[("SHARES_ELEMENTS", shares_elements)])
            .with(kernel!("backward/tensor_sums"));
        variant.expressions.add_loads(loads);
        if shares_elements { variant.bind("d_first", true) } else { variant.storing("d_first") }
    }

    fn backward_loop(problem: &BackwardProblem, is_bound: &[bool], shape: &Shape) -> Self {
        let [gives_first, gives_second] = shape.gives.sums();
        let holds_second = shape.gives != Gives::Values;
        let slope = problem.slope().filter(|_| gives_first);
        let mut variant = Self::main_loop(Reading { problem, is_bound }, shape)
            .flags(&[
                ("GIVES_FIRST", gives_first),
                ("GIVES_SECOND", gives_second),
                ("GIVES_TENSOR", shape.gives == Gives::Tensor),
                ("HOLDS_SECOND", holds_second),
                ("HAS_SLOPE", slope.is_some()),
            ])
            .with_input("q", problem.q(), shape)
            .with_input("k", problem.k(), shape)
            .with_input("d_out", problem.d_out(), shape)
            .with_terms()
            .with(kernel!("backward/slopes"));
        if holds_second {
            variant = variant.with_input("v", problem.v(), shape);
        }
        if let Some(slope) = slope {
            variant.expressions.add_derived("slope", slope);
        }

        let (by_rows, by_keys) = (["q", "d_out"], ["k", "v"]);
        let (held, streamed) =
            if shape.gives.holds_keys() { (by_keys, by_rows) } else { (by_rows, by_keys) };
        let operands = [
            Streamed { name: streamed[0], partner: Some(held[0]), is_summed: gives_first },
            Streamed {
                name: streamed[1],
                partner: holds_second.then_some(held[1]),
                is_summed: gives_second,
            },
        ];
        let names = [("FIRST_INPUT", streamed[0]), ("SECOND_INPUT", streamed[1])];
        match shape.main_loop {
            Loop::Cooperative { .. } => variant
                .with_each(kernel!("staged"), &operands)
                .with_each(kernel!("backward/matrix_products"), &operands)
                .with_names(kernel!("backward/cooperative"), &names),
            _ => variant
                .with_each(kernel!("products"), &operands)
                .with_names(kernel!("backward/tiled"), &names),
        }
    }

    fn main_loop(reading: Reading<'_>, shape: &Shape) -> Self {
        let pages = reading.problem.pages();
        // A constant makes the division cheap, and 0 leaves the size to the call.
        let page_size = pages.filter(|_| !shape.is_compact).map_or(0, |pages| pages.page_size());
        let mut variant = Self::new()
            .sizes(&shape.sizes)
            .flags(&shape.flags)
            .sizes(&[
                ("HELD", shape.held),
                ("STREAMED", shape.streamed),
                ("THREADS", shape.threads),
                ("PIECE", shape.piece),
                ("PIECE_QUADS", shape.piece / 4),
                ("PAGE_SIZE", page_size),
            ])
            .flags(&[
                ("HOLDS_KEYS", shape.gives.holds_keys()),
                ("IS_PAGED", pages.is_some()),
                ("PIECES_ARE_WHOLE", shape.reads_whole_pieces),
                ("USES_MATRICES", matches!(shape.main_loop, Loop::Cooperative { .. })),
            ])
            .with(kernel!("items"))
            .with_scores(reading);
        let blocks = reading.problem.block_mask().filter(|_| shape.gives == Gives::Output);
        variant = variant.flags(&[("HAS_BLOCK_MASK", blocks.is_some())]);
        if let Some(blocks) = blocks {
            let ([rows, keys], heads) = (blocks.size(), blocks.heads_per_entry());
            variant = variant.sizes(&[
                ("BLOCK_ROWS", rows),
                ("BLOCK_KEYS", keys),
                ("BLOCK_HEADS", heads),
            ]);
            variant.expressions.add_block_lookup(blocks.tensor());
        }
        variant.settings.is_compact = shape.is_compact;
        macro_rules! preamble {
            ($enable:literal, $element:literal) => {
                concat!(
                    "enable wgpu_cooperative_matrix;\n",
                    $enable,
                    "diagnostic(off, derivative_uniformity);\nalias Element = ",
                    $element,
                    ";\n"
                )
            };
        }
        match shape.main_loop {
            Loop::Cooperative { is_half } => {
                variant.preamble =
                    if is_half { preamble!("enable f16;\n", "f16") } else { preamble!("", "f32") };
                variant.with(kernel!("matrix_types")).with(kernel!("matrices"))
            }
            Loop::Tiled => variant.with(kernel!("team")).with(kernel!("tiles")),
            Loop::Decode => variant.with(kernel!("team")),
        }
    }

    pub(super) fn with_scores(mut self, Reading { problem, is_bound }: Reading<'_>) -> Self {
        self.expressions = Expressions::of(problem, is_bound);
        if problem.kv_scales().is_some() {
            self = self.bind("k_scales", false).bind("v_scales", false);
        }
        self.with(kernel!("scores")).flags(&[
            ("SCALES_FIRST", scales_first(problem)),
            ("HAS_INPUT_SCALES", problem.dtype() == DType::F8E4M3),
            ("IS_QUANTISED", problem.kv_scales().is_some()),
            ("HAS_SCORE", problem.score().is_some()),
            ("HAS_MASK", problem.mask().is_some()),
            ("HAS_DROPOUT", problem.dropout().is_some()),
        ])
    }

    fn with_input(self, name: &'static str, tensor: &Operand, shape: &Shape) -> Self {
        let (dtype, is_aligned) = (tensor.dtype(), is_aligned(tensor, shape.piece));
        let (packed, padding) = match shape.piece * dtype.size() {
            16 if is_aligned => ("vec4<u32>", ""),
            8 if is_aligned => ("vec2<u32>", ", 0u, 0u"),
            _ => ("u32", ", 0u, 0u, 0u"),
        };
        let (widen, bytes) = match dtype {
            DType::F32 => ("widen_f32", "4u"),
            DType::F16 => ("widen_f16", "2u"),
            DType::BF16 => ("widen_bf16", "2u"),
            DType::I8 => ("widen_i8", "1u"),
            _ => ("widen_f8e4m3", "1u"),
        };
        let (origin, address) = match name {
            "q" => ("rows_origin", "row_address"),
            "d_out" => ("results_origin", "row_address"),
            _ => ("keys_origin", "key_address"),
        };
        let copies = shape.main_loop == Loop::Cooperative { is_half: true } && dtype == DType::F16;
        let names = [
            ("INPUT", name),
            ("PACKED", packed),
            ("PADDING", padding),
            ("WIDEN", widen),
            ("BYTES", bytes),
            ("ORIGIN_OF", origin),
            ("ADDRESS_OF", address),
            ("IS_ALIGNED", literal(is_aligned)),
            ("COPIES_F16", literal(copies)),
        ];
        self.bind(name, false).with_names(kernel!("input"), &names)
    }

    pub(super) fn with_output(mut self, out: &Operand, writes_results: bool) -> Self {
        if writes_results {
            self = self.bind("out", true).bind("lse", true);
        }
        self.bind("partials", true).with(kernel!("output")).flags(&[
            ("WRITES_RESULTS", writes_results),
            ("OUT_IS_ALIGNED", is_aligned(out, 4)),
            ("WRITES_F32", out.dtype() == DType::F32),
            ("WRITES_F16", out.dtype() == DType::F16),
            ("WRITES_BF16", out.dtype() == DType::BF16),
        ])
    }

    /// Adds a file once for each streamed operand.
    fn with_each(self, file: &'static str, operands: &[Streamed; 2]) -> Self {
        let places = [("FIRST", "first"), ("SECOND", "second")];
        operands.iter().zip(places).fold(self, |variant, (operand, (upper, lower))| {
            let names = [
                ("HAS_PARTNER", literal(operand.partner.is_some())),
                ("IS_SUMMED", literal(operand.is_summed)),
                ("PARTNER", operand.partner.unwrap_or_default()),
                ("INPUT", operand.name),
                ("NTH", upper),
                ("nth", lower),
            ];
            variant.with_names(file, &names)
        })
    }
}
