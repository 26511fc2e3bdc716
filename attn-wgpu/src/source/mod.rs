//! Puts a kernel's source together from the files in `kernels/`.

pub(crate) mod dialect;
mod expressions;
mod helpers;
mod main_loops;
pub(crate) mod template;

use attn_api::{DType, Result};

use expressions::Expressions;

pub(crate) use helpers::{APPEND_HEADS, MERGE_QUADS, TERMS_ROWS};
pub(crate) use main_loops::{Reading, scales_first};
pub(crate) use template::Settings;

/// The call and the table come before the tensors' bindings.
pub(crate) const FIRST_TENSOR_BINDING: usize = 2;

/// The text of a file in `kernels/`.
macro_rules! kernel {
    ($name:literal) => {
        include_str!(concat!("../kernels/", $name, ".wgsl"))
    };
}
use kernel;

/// A tensor that a kernel binds, under its name in `Call`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Binding {
    pub(crate) name: &'static str,
    pub(crate) is_written: bool,
}

/// All that a kernel's source depends on. Lengths, scales and table contents are not among it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Variant {
    preamble: &'static str,
    settings: Settings,
    /// Each with the words to replace in it, in order.
    files: Vec<(&'static str, Vec<(&'static str, &'static str)>)>,
    bindings: Vec<Binding>,
    expressions: Expressions,
}

/// The number that `numbers.wgsl` has for a type. No problem that is planned has another.
pub(crate) fn type_code(dtype: DType) -> u32 {
    use DType::{BF16, Bool, F8E4M3, F16, F32, I8, I32, I64};
    let known = [F32, F16, BF16, F8E4M3, Bool, I32, I64, I8];
    known.iter().position(|&known| known == dtype).map_or(0, |place| place as u32 + 1)
}

/// A condition that holds for one use of a file only.
fn literal(holds: bool) -> &'static str {
    if holds { "true" } else { "false" }
}

impl Variant {
    /// What every kernel starts from.
    fn new() -> Self {
        Self::default().with(kernel!("call")).with(kernel!("numbers"))
    }

    fn with(self, file: &'static str) -> Self {
        self.with_names(file, &[])
    }

    fn with_names(mut self, file: &'static str, names: &[(&'static str, &'static str)]) -> Self {
        self.files.push((file, names.to_vec()));
        self
    }

    fn sizes(mut self, sizes: &[(&'static str, usize)]) -> Self {
        self.settings.sizes.extend(sizes);
        self
    }

    fn flags(mut self, flags: &[(&'static str, bool)]) -> Self {
        self.settings.flags.extend(flags);
        self
    }

    /// Numbers a binding, which some file declares.
    fn bind(mut self, name: &'static str, is_written: bool) -> Self {
        self.bindings.push(Binding { name, is_written });
        self
    }

    fn loading(self, names: &[&'static str]) -> Self {
        names.iter().fold(self, |variant, name| {
            variant.bind(name, false).with_names(kernel!("load"), &[("INPUT", name)])
        })
    }

    fn storing(self, name: &'static str) -> Self {
        self.bind(name, true).with_names(kernel!("store"), &[("OUTPUT", name)])
    }

    /// The named tensors. The expressions' bound tensors come after them.
    pub(crate) fn bindings(&self) -> &[Binding] {
        &self.bindings
    }

    /// How many of the expressions' tensors it binds.
    pub(crate) fn bound_loads(&self) -> usize {
        self.expressions.bound()
    }

    pub(crate) fn source(&self) -> Result<String> {
        let mut source = self.preamble.to_owned();
        // Browsers demand this line, and naga refuses it.
        if cfg!(target_arch = "wasm32") && self.settings.flags.contains(&("USES_SUBGROUPS", true)) {
            source += "enable subgroups;\n";
        }
        source += &self.settings.declarations();
        let mut fields = String::new();
        for (Binding { name, .. }, number) in self.bindings.iter().zip(FIRST_TENSOR_BINDING..) {
            source += &format!("const {name}_BINDING = {number}u;\n");
            fields += &format!("{name}: Tensor, ");
        }
        for (file, names) in &self.files {
            let file = file.replace("BOUND_TENSORS", &fields);
            source += &names.iter().fold(file, |text, (from, to)| text.replace(from, to));
        }
        source += &self.expressions.source(FIRST_TENSOR_BINDING + self.bindings.len())?;
        Ok(self.settings.expand(&source))
    }
}
