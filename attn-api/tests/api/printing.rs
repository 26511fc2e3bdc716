//! Kernel sources define the functions and fields that the printer names, so the names are pinned.

use std::collections::BTreeSet;

use attn_api::DType;
use attn_api::expr::{Slot, Table};
use attn_api::ir::{Dialect, Scalar, Type};

use crate::support::{Options, absent, mask, problem};

struct Plain;

impl Dialect for Plain {
    fn type_name(&self, ty: Type) -> &'static str {
        match ty {
            Type::F32 => "float",
            Type::I32 => "int",
            Type::Bool => "bool",
        }
    }

    fn constant(&self, value: Scalar) -> String {
        format!("#{}", value.to_bits())
    }

    fn parameter(&self, parameter: usize, _: Type) -> String {
        format!("parameter{parameter}")
    }

    fn table(&self, table: usize, index: &str, _: Type) -> String {
        format!("table{table}[{index}]")
    }

    fn load(&self, tensor: usize, indices: &str, _: Type) -> String {
        format!("tensor{tensor}[{indices}]")
    }

    fn binding(&self, name: &str, ty: &str, value: &str) -> String {
        format!("{ty} {name} = {value};")
    }

    fn structure(&self, name: &str, fields: &[(String, &str)]) -> String {
        let fields: Vec<_> = fields.iter().map(|(name, ty)| format!("{ty} {name}")).collect();
        format!("struct {name}({})\n", fields.join(", "))
    }

    fn construct(&self, name: &str, fields: &str) -> String {
        format!("{name}({fields})")
    }

    fn function(&self, name: &str, arguments: &[(&str, &str)], result: &str, body: &str) -> String {
        let arguments: Vec<_> = arguments.iter().map(|(name, ty)| format!("{ty} {name}")).collect();
        format!("{result} {name}({}):\n{body}", arguments.join(", "))
    }
}

fn print(attention: &Options) -> String {
    let problem = problem(attention, [1, 1, 1, 2, 2]).unwrap();
    problem.score().or(problem.mask()).unwrap().print("f", &Plain)
}

#[test]
fn row_and_key_terms_are_hoisted() {
    let (table, slot) = (Table::new([1.0_f32]), Slot::<f32>::new());
    let attention = Options::new()
        .score(|s, at| s * table.at(at.q() / 2) + slot.at([at.kv()]) + 1.0)
        .bind(&slot, absent(DType::F32, &[2]));
    let expected = "\
struct f_Row(float v4)
f_Row f_row(At at):
    int v1 = at.q;
    int v2 = parameter0;
    int v3 = op_div_i32(v1, v2);
    float v4 = table0[v3];
    return f_Row(v4);
struct f_Key(float v7)
f_Key f_key(At at):
    int v6 = at.kv;
    float v7 = tensor0[v6, v6, v6, v6];
    return f_Key(v7);
float f_at(float score, f_Row row, f_Key key):
    float v0 = score;
    float v4 = row.v4;
    float v5 = op_mul_f32(v0, v4);
    float v7 = key.v7;
    float v8 = op_add_f32(v5, v7);
    float v9 = parameter1;
    float v10 = op_add_f32(v8, v9);
    return v10;
";
    assert_eq!(print(&attention), expected);
}

#[test]
fn a_structure_is_never_empty() {
    let source = print(&Options::new().mask(mask(|at| at.constant(true))));
    assert!(
        source.starts_with("struct f_Row(int unused)\nf_Row f_row(At at):\n    return f_Row(#0);")
    );
    assert!(source.ends_with("    bool v0 = #1;\n    return v0;\n"));
}

#[test]
fn every_operation_and_coordinate_has_its_pinned_name() {
    let source = print(&Options::new().score(|s, at| {
        let i = at.batch() + at.head() - at.kv_head() * at.q() / at.row() % at.kv();
        let i = (!(-i).abs().min(at.q_len()).max(at.kv_len()) << 1 >> 1) & 1 | (i ^ 1);
        let f =
            (-((s + 1.0 - 1.0) * s / s)).abs().exp().ln().tanh().erf().sqrt().floor().min(s).max(s);
        let b = i.lt(0) & i.le(0) | (i.eq(0) ^ !i.ne(0));
        let b = b.when(f.lt(s) & f.le(s) & f.eq(s) & f.ne(s), true);
        b.to_i32().when(b, f.to_i32()).to_f32().when(b, s)
    }));
    let words = source.split(|c: char| !(c.is_alphanumeric() || "_.".contains(c)));
    let found: BTreeSet<&str> =
        words.filter(|word| word.starts_with("op_") || word.starts_with("at.")).collect();

    let operations = [
        (
            "f32",
            "neg abs exp ln tanh erf sqrt floor to_i32 add sub mul div min max lt le eq ne select",
        ),
        (
            "i32",
            "neg abs not to_f32 add sub mul div rem min max and or xor shl shr lt le eq ne select",
        ),
        ("bool", "not to_i32 and or xor select"),
    ];
    let operations = operations
        .into_iter()
        .flat_map(|(ty, names)| names.split(' ').map(move |name| format!("op_{name}_{ty}")));
    let fields =
        "batch head kv_head q row kv q_len kv_len".split(' ').map(|name| format!("at.{name}"));
    let expected: BTreeSet<String> = operations.chain(fields).collect();
    assert_eq!(found, expected.iter().map(String::as_str).collect());
}
