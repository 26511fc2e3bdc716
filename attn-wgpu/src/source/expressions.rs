//! A problem's programs as WGSL.

use attn_api::Result;
use attn_api::backend::{LoadGradient, Problem};
use attn_api::ir::Program;

use super::dialect::Wgsl;
use super::{kernel, type_code};
use crate::unsupported;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Expressions {
    functions: String,
    words: usize,
    /// Each tensor's type code, and whether it has a binding of its own.
    tensors: Vec<(u32, bool)>,
}

impl Expressions {
    pub(super) fn of(problem: &Problem, is_bound: &[bool]) -> Self {
        let (mut functions, mut words) = (String::new(), 0);
        for (name, program) in problem.programs() {
            functions += &program.print(name, &Wgsl::new(program, words));
            words += Wgsl::words(program);
        }
        let tensors = problem.tensors().iter().zip(is_bound);
        let tensors = tensors.map(|(tensor, &is_bound)| (type_code(tensor.dtype()), is_bound));
        Self { functions, words, tensors: tensors.collect() }
    }

    /// Adds a program that shares the score program's words, and gives a call of it.
    pub(super) fn add_derived(&mut self, name: &str, program: &Program) -> String {
        self.functions += &program.print(name, &Wgsl::new(program, 0));
        format!("{name}_at(score, {name}_row(at), {name}_key(at))")
    }

    /// Adds `add_loads`, which hands one score's term for each load to `tensor_sums.wgsl`.
    pub(super) fn add_loads(&mut self, loads: &[&LoadGradient]) {
        let mut body = String::new();
        for (n, load) in loads.iter().enumerate() {
            let index = [0, 1, 2, 3]
                .map(|axis| self.add_derived(&format!("load_{n}_{axis}"), &load.index()[axis]));
            let slope = load.slope().map(|slope| self.add_derived(&format!("load_{n}"), slope));
            let (index, slope) = (index.join(", "), slope.unwrap_or("1.0".into()));
            body += &format!("    add_term(4u * {n}u + lane, vec4({index}), d_score * {slope});\n");
        }
        self.functions +=
            &format!("fn add_loads(lane: u32, at: At, score: f32, d_score: f32) {{\n{body}}}\n");
    }

    /// Adds `kept_tile`, for the block mask that is this tensor.
    pub(super) fn add_block_lookup(&mut self, tensor: usize) {
        self.functions += &kernel!("block_mask").replace("INDEX", &tensor.to_string());
    }

    pub(super) fn bound(&self) -> usize {
        self.tensors.iter().filter(|(_, is_bound)| *is_bound).count()
    }

    /// The bound tensors take the bindings from `binding` on.
    pub(super) fn source(&self, mut binding: usize) -> Result<String> {
        let (tensors, quads) = (self.tensors.len().max(1), self.words.div_ceil(4).max(1));
        let mut source =
            format!("const EXPRESSION_TENSORS = {tensors}u;\nconst EXPRESSION_QUADS = {quads}u;\n");
        if self.functions.is_empty() {
            return Ok(source);
        }
        let operations = kernel!("operations");
        let mut called = self.functions.split([' ', '(']).filter(|word| word.starts_with("op_"));
        if let Some(unknown) = called.find(|name| !operations.contains(&format!("fn {name}("))) {
            return Err(unsupported(format!("the operation `{unknown}` in an expression")));
        }

        source.extend([operations, &self.functions]);
        for (index, &(dtype, is_bound)) in self.tensors.iter().enumerate() {
            let array = if is_bound { format!("tensor_{index}") } else { "table".into() };
            if is_bound {
                source +=
                    &format!("@group(0) @binding({binding}) var<storage> {array}: array<u32>;\n");
                binding += 1;
            }
            source += &kernel!("tensor")
                .replace("INDEX", &index.to_string())
                .replace("DTYPE", &format!("{dtype}u"))
                .replace("SOURCE", &array);
        }
        Ok(source)
    }
}
