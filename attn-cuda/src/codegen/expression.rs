//! Prints the problem's programs as the methods of one kernel argument, `Expression`.

use attn_api::backend::{BackwardProblem, Dropout, Operand};
use attn_api::ir::{Dialect, Program, Scalar, Type};

use super::element_type;
use crate::select::Pass;

/// Its fields are laid out as `launch::arguments::expression` fills them.
pub(super) fn definition(pass: Pass<'_>) -> String {
    let problem = pass.problem();
    let mut dialect = Cuda { tensors: problem.tensors(), first_table: 0, first_parameter: 0 };
    let mut methods =
        pass.backward().map_or_else(String::new, |problem| derivatives(problem, &dialect));
    for (name, program, identity) in [
        ("score", problem.score(), ("float", "score")),
        ("mask", problem.mask(), ("bool", "true")),
        ("dropout", problem.dropout().map(Dropout::keep), ("bool", "true")),
    ] {
        methods += &dialect.print(name, program, identity);
        dialect.first_table += program.map_or(0, |program| program.tables().len());
        dialect.first_parameter += program.map_or(0, |program| program.parameters().len());
    }
    let array = |ty, name, len: usize| {
        if len == 0 { String::new() } else { format!("{ty} {name}[{len}];\n") }
    };
    let fields = array("Lookup", "tensors", problem.tensors().len())
        + &array("Lookup", "sums", pass.backward().map_or(0, |problem| problem.d_tensors().len()))
        + &array("Table", "tables", dialect.first_table)
        + &array("u32", "parameters", dialect.first_parameter);
    format!("struct Expression {{\n{fields}{methods}}};\n")
}

/// `slope`, and `for_each_load`, which gives the element and slope of each load with a gradient. A
/// gradient's `data` is the index of its first sum.
fn derivatives(problem: &BackwardProblem, dialect: &Cuda<'_>) -> String {
    const ONE: (&str, &str) = ("float", "1.0f");
    let (mut methods, mut calls) = (dialect.print("slope", problem.slope(), ONE), String::new());
    for (n, load) in problem.loads().iter().enumerate() {
        let indices = [0, 1, 2, 3].map(|axis| {
            methods += &load.index()[axis].print(&format!("index{n}_{axis}"), dialect);
            format!("EVALUATE(index{n}_{axis}, score, at)")
        });
        methods += &dialect.print(&format!("slope{n}"), load.slope(), ONE);
        let (sums, indices) = (format!("sums[{}]", load.output()), indices.join(", "));
        calls += &format!(
            "    visit(i64({sums}.data) + {sums}.offset({indices}), EVALUATE(slope{n}, score, at));\n"
        );
    }
    if !calls.is_empty() {
        calls.insert_str(0, "    const Expression& expression = *this;\n");
    }
    let head =
        "template <class Visit> DEVICE void for_each_load(float score, At at, Visit visit) const";
    format!("{methods}{head} {{\n{calls}}}\n")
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

#[derive(Default)]
pub(crate) struct Cuda<'a> {
    tensors: &'a [Operand],
    first_table: usize,
    first_parameter: usize,
}

impl Cuda<'_> {
    /// The program, or in its absence one that always gives the `identity`, a type and a value.
    fn print(&self, name: &str, program: Option<&Program>, identity: (&str, &str)) -> String {
        program.map_or_else(|| absent(name, identity), |program| program.print(name, self))
    }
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
