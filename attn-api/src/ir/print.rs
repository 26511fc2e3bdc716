use std::fmt::Debug;

use super::{Op, Program, Scalar, Type, Varies};

/// The syntax of a kernel language, for [`Program::print`].
///
/// Coordinates are `i32` fields of an argument `at`, of type `At`: `batch`, `head`, `kv_head`, `q`,
/// `row`, `kv`, `q_len` and `kv_len`. Operations are calls that the backend's own source defines,
/// named after the operation and the type of its inputs: `op_add_i32(a, b)`, `op_to_i32_f32(a)`,
/// `op_select_f32(condition, then, otherwise)`. These are all of them:
///
/// | Type | Operations |
/// |---|---|
/// | `f32` | `neg abs exp ln tanh erf sqrt floor to_i32 add sub mul div min max lt le eq ne select` |
/// | `i32` | `neg abs not to_f32 add sub mul div rem min max and or xor shl shr lt le eq ne select` |
/// | `bool` | `not to_i32 and or xor select` |
pub trait Dialect {
    /// The name of a type.
    fn type_name(&self, ty: Type) -> &'static str;
    /// A constant, exact to the bit.
    fn constant(&self, value: Scalar) -> String;
    /// A read of the program's parameter.
    fn parameter(&self, parameter: usize, ty: Type) -> String;
    /// A clamped read of the program's table.
    fn table(&self, table: usize, index: &str, ty: Type) -> String;
    /// A clamped read of the call's tensor, at four comma-separated indices.
    fn load(&self, tensor: usize, indices: &str, ty: Type) -> String;
    /// A statement that names a value.
    fn binding(&self, name: &str, ty: &str, value: &str) -> String;
    /// A structure's definition, from at least one name and type.
    fn structure(&self, name: &str, fields: &[(String, &str)]) -> String;
    /// A structure's value, from its comma-separated fields.
    fn construct(&self, name: &str, fields: &str) -> String;
    /// A function's definition, from its arguments' names and types, its result type and its body.
    fn function(&self, name: &str, arguments: &[(&str, &str)], result: &str, body: &str) -> String;
}

impl Program {
    /// Prints three functions, so that a kernel does per score only what varies by score:
    ///
    /// - `{name}_row(at) -> {name}_Row`, which does not read `at.kv`;
    /// - `{name}_key(at) -> {name}_Key`, which reads none of `at.head`, `at.q` and `at.row`;
    /// - `{name}_at(score, row, key)`, which gives the result.
    pub fn print(&self, name: &str, dialect: &impl Dialect) -> String {
        let printer = Printer { program: self, dialect, varies: self.variation() };
        let result = self.result().index();
        let is_local = |node: usize| printer.holder(node).is_none();
        let per_score = printer.reachable(&[result], is_local);

        let mut source = String::new();
        let [row_type, key_type] = ["Row", "Key"].map(|part| format!("{name}_{part}"));
        for (holder, type_name) in [("row", &row_type), ("key", &key_type)] {
            let held = per_score.iter().copied().filter(|&n| printer.holder(n) == Some(holder));
            let held: Vec<usize> = held.collect();
            let mut fields: Vec<_> = held.iter().map(|&n| (variable(n), printer.ty(n))).collect();
            let mut values = list(held.iter().copied());
            if held.is_empty() {
                fields.push(("unused".into(), dialect.type_name(Type::I32)));
                values = dialect.constant(Scalar::I32(0));
            }
            let steps = printer.reachable(&held, |_| true);
            let body = printer.body(&steps, |_| None, &dialect.construct(type_name, &values));
            source += &dialect.structure(type_name, &fields);
            source +=
                &dialect.function(&format!("{name}_{holder}"), &[("at", "At")], type_name, &body);
        }

        let body = printer.body(&per_score, |node| printer.holder(node), &variable(result));
        let arguments =
            [("score", dialect.type_name(Type::F32)), ("row", &row_type), ("key", &key_type)];
        source + &dialect.function(&format!("{name}_at"), &arguments, printer.ty(result), &body)
    }
}

struct Printer<'a, D> {
    program: &'a Program,
    dialect: &'a D,
    varies: Vec<Varies>,
}

impl<D: Dialect> Printer<'_, D> {
    /// The argument that carries a hoisted node. Parameters and constants cost nothing to read
    /// again, and would cost a register to carry.
    fn holder(&self, node: usize) -> Option<&'static str> {
        match (self.program.nodes[node].op, self.varies[node]) {
            (Op::Parameter(_) | Op::Constant(_), _) | (_, Varies::ByScore) => None,
            (_, Varies::Never | Varies::ByRow) => Some("row"),
            (_, Varies::ByKey) => Some("key"),
        }
    }

    /// `roots` and their inputs in program order, looking only through the nodes that `expands`.
    fn reachable(&self, roots: &[usize], expands: impl Fn(usize) -> bool) -> Vec<usize> {
        let mut needed = vec![false; self.program.nodes.len()];
        roots.iter().for_each(|&root| needed[root] = true);
        for (index, node) in self.program.nodes.iter().enumerate().rev() {
            if needed[index] && expands(index) {
                node.op.inputs().for_each(|input| needed[input.index()] = true);
            }
        }
        (0..needed.len()).filter(|&index| needed[index]).collect()
    }

    fn body(
        &self,
        steps: &[usize],
        holder: impl Fn(usize) -> Option<&'static str>,
        result: &str,
    ) -> String {
        let statements = steps.iter().map(|&node| {
            let name = variable(node);
            let value = holder(node).map_or_else(|| self.value(node), |h| format!("{h}.{name}"));
            format!("    {}\n", self.dialect.binding(&name, self.ty(node), &value))
        });
        statements.collect::<String>() + &format!("    return {result};\n")
    }

    fn value(&self, index: usize) -> String {
        let nodes = &self.program.nodes;
        let (op, ty) = (nodes[index].op, nodes[index].ty);
        let inputs = list(op.inputs().map(|input| input.index()));
        let call = |name: String, ty: Type| format!("op_{name}_{ty:?}({inputs})").to_lowercase();
        match op {
            Op::Score => "score".into(),
            Op::Coord(coord) => format!("at.{}", snake_case(coord)),
            Op::Constant(value) => self.dialect.constant(value),
            Op::Parameter(parameter) => self.dialect.parameter(parameter, ty),
            Op::Table { table, .. } => self.dialect.table(table, &inputs, ty),
            Op::Load { tensor, .. } => self.dialect.load(tensor, &inputs, ty),
            Op::Unary(op, a) => call(snake_case(op), nodes[a.index()].ty),
            Op::Binary(op, a, _) => call(snake_case(op), nodes[a.index()].ty),
            Op::Select { .. } => call("select".into(), ty),
        }
    }

    fn ty(&self, node: usize) -> &'static str {
        self.dialect.type_name(self.program.nodes[node].ty)
    }
}

/// A variant's name as source has it: `KvHead` is `kv_head`.
pub(crate) fn snake_case(variant: impl Debug) -> String {
    let mut name = String::new();
    for letter in format!("{variant:?}").chars() {
        if letter.is_ascii_uppercase() && !name.is_empty() {
            name.push('_');
        }
        name.push(letter.to_ascii_lowercase());
    }
    name
}

fn variable(node: usize) -> String {
    format!("v{node}")
}

fn list(nodes: impl Iterator<Item = usize>) -> String {
    nodes.map(variable).collect::<Vec<_>>().join(", ")
}
