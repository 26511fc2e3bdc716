//! Joins the kernel files, a few constants and the generated expressions into one source.

pub(crate) mod expression;
mod wgmma;

use std::fmt::Write;

use attn_api::DType;
use attn_api::backend::{BackwardProblem, Operand};
use attn_api::ir::{Node, Op};

use crate::select::{Family, Gives, Pass, Shape};

/// Up to this many parts, a thread merges four features alone. Past it, a block's warps share the
/// parts of 32 features.
pub(crate) const FEW_PARTS: usize = 32;

/// Everything that decides a kernel's source. No length, stride or parameter is part of it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Variant {
    pub(crate) family: Family,
    pub(crate) shape: Shape,
    input: DType,
    /// Of the keys and values.
    stored: DType,
    output: DType,
    head_size: usize,
    value_size: usize,
    is_vectorised: bool,
    score: Option<Vec<Node>>,
    mask: Option<Vec<Node>>,
    /// The numbers of tables and of parameters, in the score change and in the mask.
    counts: [(usize, usize); 2],
    tensors: Vec<DType>,
    has_dropout: bool,
    is_paged: bool,
    values_in_keys: bool,
    has_heads: bool,
    /// Whether its plans have a capacity.
    pub(crate) is_updatable: bool,
    /// Which kernel of a backward pass it is.
    gives: Option<Gives>,
    /// In a backward pass, the programs of its tensors' gradients.
    loads: Option<Loads>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Loads {
    large_lse: usize,
    outputs: usize,
    /// Each load's output, and the nodes of its indices and slope.
    each: Vec<(usize, Vec<Vec<Node>>)>,
}

impl Variant {
    pub(crate) fn new(pass: Pass<'_>, family: Family, shape: Shape, is_vectorised: bool) -> Self {
        let problem = pass.problem();
        let loads = pass.backward().map(|problem| Loads {
            large_lse: problem.large_lse() as usize,
            outputs: problem.d_tensors().len(),
            each: Vec::from_iter(problem.loads().iter().map(|load| {
                let programs = load.index().iter().chain(load.slope());
                (load.output(), programs.map(|program| program.nodes().to_vec()).collect())
            })),
        });
        let programs = [problem.score(), problem.mask()];
        let [score, mask] = programs.map(|program| Some(program?.nodes().to_vec()));
        Self {
            family,
            shape,
            input: problem.dtype(),
            stored: problem.k().dtype(),
            output: problem.out().dtype(),
            head_size: problem.head_size(),
            value_size: problem.value_size(),
            is_vectorised: is_vectorised && family != Family::Plain,
            score,
            mask,
            counts: programs
                .map(|p| p.map_or((0, 0), |p| (p.tables().len(), p.parameters().len()))),
            tensors: problem.tensors().iter().map(Operand::dtype).collect(),
            has_dropout: problem.dropout().is_some(),
            is_paged: problem.pages().is_some(),
            values_in_keys: family == Family::Decode && problem.values_in_keys(),
            has_heads: pass.backward().is_none() && problem.active_heads().is_some(),
            is_updatable: false,
            gives: if let Pass::Backward(_, gives) = pass { Some(gives) } else { None },
            loads,
        }
    }

    pub(crate) fn is_backward(&self) -> bool {
        self.gives.is_some()
    }

    pub(crate) fn holds_keys(&self) -> bool {
        self.gives.is_some_and(|gives| gives != Gives::Dq)
    }

    /// The pass that this is a kernel of.
    pub(crate) fn backward_pass<'a>(&self, problem: &'a BackwardProblem) -> Pass<'a> {
        Pass::Backward(problem, self.gives.unwrap_or(Gives::Dq))
    }

    pub(crate) fn has_mask(&self) -> bool {
        self.mask.is_some()
    }

    pub(crate) fn refines_lists(&self) -> bool {
        self.mask.iter().flatten().any(|node| matches!(node.op(), Op::Load { .. }))
    }

    pub(crate) fn transposes_values(&self) -> bool {
        self.family == Family::Wgmma && self.input == DType::F8E4M3
    }

    /// The type that the softmax's weights are rounded to.
    fn weight(&self) -> DType {
        match self.family {
            Family::Wgmma => self.input,
            Family::Decode | Family::Mma => self.output,
            Family::Tf32 | Family::Plain => DType::F32,
        }
    }

    /// Whether a `decode` block computes so little that one on each SM keeps the memory busy.
    pub(crate) fn is_light(&self) -> bool {
        let has_options = self.score.is_some() || self.mask.is_some() || self.has_dropout;
        (self.shape.rows, self.shape.value_warps) == (16, 1) && !has_options && !self.is_quantised()
    }

    fn is_quantised(&self) -> bool {
        self.stored != self.input
    }

    /// The type of the values in their product. See `Weights`.
    fn value(&self) -> DType {
        match self.weight() {
            DType::F16 if self.is_quantised() => DType::BF16,
            weight => weight,
        }
    }
}

macro_rules! kernel_file {
    ($name:literal) => {
        include_str!(concat!("../../kernels/", $name))
    };
}

/// Append, page copy and merge.
pub(crate) const CACHE_SOURCE: &str =
    concat!(kernel_file!("numbers.cuh"), kernel_file!("cache.cu"));

pub(crate) fn source(variant: &Variant, pass: Pass<'_>) -> String {
    let (constants, expression) = (constants(variant), expression::definition(pass));
    let products = (variant.family == Family::Wgmma).then(|| wgmma::products(variant));
    let mut parts =
        vec![kernel_file!("numbers.cuh"), &constants, kernel_file!("operations.cuh"), &expression];
    parts.push(kernel_file!("work.cuh"));
    if variant.refines_lists() {
        parts.push(kernel_file!("refine.cuh"));
    }
    if variant.family != Family::Plain {
        parts.push(kernel_file!("fragments.cuh"));
    }
    match &products {
        Some(products) => parts.extend([kernel_file!("hopper.cuh"), products]),
        None if variant.family == Family::Plain => {}
        None => parts.extend([
            kernel_file!("widen.cuh"),
            kernel_file!("mma_products.cuh"),
            kernel_file!("mma_copies.cuh"),
        ]),
    }
    parts.extend(if variant.is_backward() {
        backward_files(variant)
    } else {
        forward_files(variant)
    });
    parts.join("\n")
}

fn forward_files(variant: &Variant) -> Vec<&'static str> {
    let mut files = vec![kernel_file!("forward/finish.cuh"), kernel_file!("forward/merge.cuh")];
    if variant.has_heads {
        files.push(kernel_file!("forward/clear.cuh"));
    }
    if variant.refines_lists() {
        files.push(kernel_file!("forward/refine_blocks.cuh"));
    }
    if variant.transposes_values() {
        files.push(kernel_file!("forward/transpose_values.cuh"));
    }
    if variant.family != Family::Plain {
        files.extend([kernel_file!("forward/softmax.cuh"), kernel_file!("forward/store.cuh")]);
    }
    match variant.family {
        Family::Plain => files.push(kernel_file!("forward/plain.cu")),
        Family::Decode => files.extend([
            kernel_file!("forward/decode_loads.cuh"),
            kernel_file!("forward/decode_merge.cuh"),
            kernel_file!("forward/decode.cu"),
        ]),
        Family::Mma | Family::Tf32 => files.push(kernel_file!("forward/mma.cu")),
        Family::Wgmma => {
            files.extend([
                kernel_file!("forward/wgmma_loads.cuh"),
                kernel_file!("forward/wgmma.cu"),
            ]);
        }
    }
    files
}

fn backward_files(variant: &Variant) -> Vec<&'static str> {
    let mut files = vec![kernel_file!("backward/sides.cuh")];
    if !variant.holds_keys() {
        files.extend([kernel_file!("backward/prepare.cuh"), kernel_file!("backward/sums.cuh")]);
    }
    files.push(kernel_file!("backward/weights.cuh"));
    match variant.family {
        Family::Plain => files.push(kernel_file!("backward/plain.cu")),
        Family::Wgmma => files
            .extend([kernel_file!("backward/wgmma_loads.cuh"), kernel_file!("backward/wgmma.cu")]),
        _ => files.push(kernel_file!("backward/mma.cu")),
    }
    files
}

fn constants(variant: &Variant) -> String {
    let shape = &variant.shape;
    let types = [
        ("Input", variant.input),
        ("Output", variant.output),
        ("Weight", variant.weight()),
        ("Stored", variant.stored),
        ("Value", variant.value()),
    ];
    let numbers = [
        ("HEAD_SIZE", variant.head_size),
        ("VALUE_SIZE", variant.value_size),
        ("IS_VECTORISED", variant.is_vectorised.into()),
        ("IS_WGMMA", (variant.family == Family::Wgmma).into()),
        ("HAS_SCORE", variant.score.is_some().into()),
        ("HAS_MASK", variant.mask.is_some().into()),
        ("HAS_DROPOUT", variant.has_dropout.into()),
        ("HAS_HEADS", variant.has_heads.into()),
        ("IS_PAGED", variant.is_paged.into()),
        ("IS_QUANTISED", variant.is_quantised().into()),
        ("IS_UPDATABLE", variant.is_updatable.into()),
        ("VALUES_IN_KEYS", variant.values_in_keys.into()),
        ("LARGE_LSE", variant.loads.as_ref().map_or(0, |loads| loads.large_lse)),
        ("GIVES_DQ", (variant.gives == Some(Gives::Dq)).into()),
        ("GIVES_DK", variant.gives.is_some_and(Gives::dk).into()),
        ("GIVES_DV", variant.gives.is_some_and(Gives::dv).into()),
        ("HOLDS_KEYS", variant.holds_keys().into()),
        ("SLICES", shape.slices),
        ("ROWS", shape.rows),
        ("KEYS", shape.keys),
        ("WARPS", shape.warps),
        ("VALUE_WARPS", shape.value_warps),
        ("STAGES", shape.stages),
        ("Q_STAGES", shape.q_stages),
        ("Q_IN_REGISTERS", shape.q_in_registers.into()),
        ("BANKS_IN_SHARED", shape.banks_in_shared.into()),
        ("OVERLAPS", shape.overlaps.into()),
        ("SHARED_BYTES", shape.shared_bytes),
        ("FEW_PARTS", FEW_PARTS),
    ];
    let mut text = String::new();
    for (name, dtype) in types {
        let _ = writeln!(text, "using {name} = {};", element_type(dtype));
    }
    for (name, value) in numbers {
        let _ = writeln!(text, "#define {name} {value}");
    }
    text
}

pub(crate) fn element_type(dtype: DType) -> &'static str {
    match dtype {
        DType::F32 => "float",
        DType::F16 => "f16",
        DType::BF16 => "bf16",
        DType::F8E4M3 => "f8e4m3",
        DType::I8 => "i8",
        DType::Bool => "unsigned char",
        DType::I32 => "int",
        DType::I64 => "i64",
        // A type added to attn-api after this crate was written fails to compile, by name.
        _ => "unsupported_element_type",
    }
}
