//! Prints the score change and the mask as the methods of one kernel argument, `Expression`.

use attn_api::backend::{Operand, Problem};
use attn_api::ir::{Dialect, Program, Scalar, Type};

use super::element_type;

/// Its fields are laid out as `launch::arguments::expression` fills them.
pub(super) fn definition(problem: &Problem) -> String {
    let (mut tables, mut parameters, mut methods) = (0, 0, String::new());
    for (name, program, identity) in
        [("score", problem.score(), ("float", "score")), ("mask", problem.mask(), ("bool", "true"))]
    {
        let dialect =
            Cuda { tensors: problem.tensors(), first_table: tables, first_parameter: parameters };
        methods += &program.map_or_else(|| absent(name, identity), |p| p.print(name, &dialect));
        tables += program.map_or(0, |program| program.tables().len());
        parameters += program.map(Program::parameters).map_or(0, <[_]>::len);
    }
    let array = |ty, name, len: usize| {
        if len == 0 { String::new() } else { format!("{ty} {name}[{len}];\n") }
    };
    let fields = array("Lookup", "tensors", problem.tensors().len())
        + &array("Table", "tables", tables)
        + &array("u32", "parameters", parameters);
    format!("struct Expression {{\n{fields}{methods}}};\n")
}

fn absent(name: &str, (ty, value): (&str, &str)) -> String {
    format!(
        "struct {name}_Row {{}};\n\
         struct {name}_Key {{}};\n\
         DEVICE {name}_Row {name}_row(At) const {{ return {{}}; }}\n\
         DEVICE {name}_Key {name}_key(At) const {{ return {{}}; }}\n\
         DEVICE {ty} {name}_at(float score, {name}_Row, {name}_Key) const {{ return {value}; }}\n"
    )
}

struct Cuda<'a> {
    tensors: &'a [Operand],
    first_table: usize,
    first_parameter: usize,
}

fn from_word(word: &str, ty: Type) -> String {
    match ty {
        Type::F32 => format!("__uint_as_float({word})"),
        Type::I32 => format!("int({word})"),
        Type::Bool => format!("{word} != 0"),
    }
}

impl Dialect for Cuda<'_> {
    fn type_name(&self, ty: Type) -> &'static str {
        match ty {
            Type::F32 => "float",
            Type::I32 => "int",
            Type::Bool => "bool",
        }
    }

    fn constant(&self, value: Scalar) -> String {
        from_word(&format!("{:#x}u", value.to_bits()), value.ty())
    }

    fn parameter(&self, parameter: usize, ty: Type) -> String {
        from_word(&format!("parameters[{}]", self.first_parameter + parameter), ty)
    }

    fn table(&self, table: usize, index: &str, ty: Type) -> String {
        from_word(&format!("tables[{}].read({index})", self.first_table + table), ty)
    }

    fn load(&self, tensor: usize, indices: &str, ty: Type) -> String {
        let dtype = self.tensors[tensor].dtype();
        let element = format!("tensors[{tensor}].read<{}>({indices})", element_type(dtype));
        match ty {
            Type::F32 => format!("widen({element})"),
            Type::I32 => format!("int({element})"),
            Type::Bool => format!("{element} != 0"),
        }
    }

    fn binding(&self, name: &str, ty: &str, value: &str) -> String {
        format!("const {ty} {name} = {value};")
    }

    fn structure(&self, name: &str, fields: &[(String, &str)]) -> String {
        let fields: String = fields.iter().map(|(field, ty)| format!(" {ty} {field};")).collect();
        format!("struct {name} {{{fields} }};\n")
    }

    fn construct(&self, name: &str, fields: &str) -> String {
        format!("{name}{{{fields}}}")
    }

    fn function(&self, name: &str, arguments: &[(&str, &str)], result: &str, body: &str) -> String {
        let arguments: Vec<_> = arguments.iter().map(|(name, ty)| format!("{ty} {name}")).collect();
        format!("DEVICE {result} {name}({}) const {{\n{body}}}\n", arguments.join(", "))
    }
}
