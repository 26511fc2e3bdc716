use attn_api::ir::{Dialect, Program, Scalar, Type};

/// Prints one expression as WGSL, against `operations.wgsl` and `tensor.wgsl`.
#[derive(Default)]
pub(crate) struct Wgsl {
    first_parameter: usize,
    first_table: usize,
}

impl Wgsl {
    /// For a program whose words in the call start at `first_word`: its parameters, and then two
    /// for each table.
    pub(super) fn new(program: &Program, first_word: usize) -> Self {
        Self { first_parameter: first_word, first_table: first_word + program.parameters().len() }
    }

    pub(super) fn words(program: &Program) -> usize {
        program.parameters().len() + 2 * program.tables().len()
    }
}

fn from_word(word: &str, ty: Type) -> String {
    match ty {
        Type::F32 => format!("from_bits({word})"),
        Type::I32 => format!("bitcast<i32>({word})"),
        Type::Bool => format!("({word} != 0u)"),
    }
}

impl Dialect for Wgsl {
    fn type_name(&self, ty: Type) -> &'static str {
        match ty {
            Type::F32 => "f32",
            Type::I32 => "i32",
            Type::Bool => "bool",
        }
    }

    fn constant(&self, value: Scalar) -> String {
        from_word(&format!("{:#x}u", value.to_bits()), value.ty())
    }

    fn parameter(&self, parameter: usize, ty: Type) -> String {
        from_word(&format!("call_word({}u)", self.first_parameter + parameter), ty)
    }

    fn table(&self, table: usize, index: &str, ty: Type) -> String {
        from_word(&format!("table_entry({}u, {index})", self.first_table + 2 * table), ty)
    }

    fn load(&self, tensor: usize, indices: &str, ty: Type) -> String {
        format!("tensor_{tensor}_{}(vec4({indices}))", self.type_name(ty))
    }

    fn binding(&self, name: &str, ty: &str, value: &str) -> String {
        format!("let {name}: {ty} = {value};")
    }

    fn structure(&self, name: &str, fields: &[(String, &str)]) -> String {
        let fields: Vec<_> = fields.iter().map(|(name, ty)| format!("{name}: {ty}")).collect();
        format!("struct {name} {{ {} }}\n", fields.join(", "))
    }

    fn construct(&self, name: &str, fields: &str) -> String {
        format!("{name}({fields})")
    }

    fn function(&self, name: &str, arguments: &[(&str, &str)], result: &str, body: &str) -> String {
        let arguments: Vec<_> =
            arguments.iter().map(|(name, ty)| format!("{name}: {ty}")).collect();
        format!("fn {name}({}) -> {result} {{\n{body}}}\n", arguments.join(", "))
    }
}
