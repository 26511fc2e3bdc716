//! Joins the kernel files, a few constants and the generated expressions into one source.

mod expression;
mod wgmma;

use std::fmt::Write;

use attn_api::DType;
use attn_api::backend::{Operand, Problem};
use attn_api::ir::{Node, Op};

use crate::select::{Family, Shape};

/// Everything that decides a kernel's source. No length, stride or parameter is part of it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Variant {
    pub(crate) family: Family,
    pub(crate) shape: Shape,
    input: DType,
    output: DType,
    head_size: usize,
    value_size: usize,
    is_vectorised: bool,
    score: Option<Vec<Node>>,
    mask: Option<Vec<Node>>,
    /// The numbers of tables and of parameters, in the score change and in the mask.
    counts: [(usize, usize); 2],
    tensors: Vec<DType>,
}

impl Variant {
    pub(crate) fn new(
        problem: &Problem,
        family: Family,
        shape: Shape,
        is_vectorised: bool,
    ) -> Self {
        let programs = [problem.score(), problem.mask()];
        let [score, mask] = programs.map(|program| Some(program?.nodes().to_vec()));
        Self {
            family,
            shape,
            input: problem.dtype(),
            output: problem.out().dtype(),
            head_size: problem.head_size(),
            value_size: problem.value_size(),
            is_vectorised: is_vectorised && family != Family::Plain,
            score,
            mask,
            counts: programs
                .map(|p| p.map_or((0, 0), |p| (p.tables().len(), p.parameters().len()))),
            tensors: problem.tensors().iter().map(Operand::dtype).collect(),
        }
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
            Family::Mma => self.output,
            Family::Tf32 | Family::Plain => DType::F32,
        }
    }
}

macro_rules! kernel_file {
    ($name:literal) => {
        include_str!(concat!("../../kernels/", $name))
    };
}

pub(crate) fn source(variant: &Variant, problem: &Problem) -> String {
    let mut source = String::new();
    let mut add = |part: &str| {
        source.push_str(part);
        source.push('\n');
    };
    add(kernel_file!("numbers.cuh"));
    add(&constants(variant));
    add(kernel_file!("operations.cuh"));
    add(&expression::definition(problem));
    add(kernel_file!("work.cuh"));
    add(kernel_file!("finish.cuh"));
    if variant.refines_lists() {
        add(kernel_file!("refine.cuh"));
    }
    if variant.transposes_values() {
        add(kernel_file!("transpose_values.cuh"));
    }
    if variant.family != Family::Plain {
        add(kernel_file!("softmax.cuh"));
        add(kernel_file!("store.cuh"));
    }
    match variant.family {
        Family::Plain => add(kernel_file!("plain.cu")),
        Family::Mma | Family::Tf32 => {
            add(kernel_file!("mma_products.cuh"));
            add(kernel_file!("mma.cu"));
        }
        Family::Wgmma => {
            add(kernel_file!("hopper.cuh"));
            add(&wgmma::products(variant));
            add(kernel_file!("wgmma_loads.cuh"));
            add(kernel_file!("wgmma.cu"));
        }
    }
    source
}

fn constants(variant: &Variant) -> String {
    let shape = &variant.shape;
    let types =
        [("Input", variant.input), ("Output", variant.output), ("Weight", variant.weight())];
    let numbers = [
        ("HEAD_SIZE", variant.head_size),
        ("VALUE_SIZE", variant.value_size),
        ("IS_VECTORISED", variant.is_vectorised.into()),
        ("IS_WGMMA", (variant.family == Family::Wgmma).into()),
        ("HAS_SCORE", variant.score.is_some().into()),
        ("HAS_MASK", variant.mask.is_some().into()),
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

fn element_type(dtype: DType) -> &'static str {
    match dtype {
        DType::F32 => "float",
        DType::F16 => "f16",
        DType::BF16 => "bf16",
        DType::F8E4M3 => "f8e4m3",
        DType::Bool => "unsigned char",
        DType::I32 => "int",
        DType::I64 => "i64",
        // A type added to attn-api after this crate was written fails to compile, by name.
        _ => "unsupported_element_type",
    }
}
