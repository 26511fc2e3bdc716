//! Writes the wgmma instructions that a variant needs. PTX names every accumulator register,
//! so each width is its own text.

use attn_api::DType;

use super::Variant;

pub(super) fn products(variant: &Variant) -> String {
    let scores = Product {
        name: "score_product",
        columns: variant.shape.keys,
        left_in_registers: variant.shape.q_in_registers,
        transposes_right: false,
    };
    let values = Product {
        name: "value_product",
        columns: variant.value_size,
        left_in_registers: true,
        transposes_right: true,
    };
    let heads = Product { name: "head_product", columns: variant.head_size, ..values };
    let all = [scores, values].into_iter().chain(variant.is_backward().then_some(heads));
    all.map(|product| product.wrapper(variant.input)).collect()
}

/// `sums = left * right`, plus the old sums if `accumulates`, for 64 rows and 32 bytes of depth.
struct Product {
    name: &'static str,
    columns: usize,
    left_in_registers: bool,
    transposes_right: bool,
}

/// A descriptor's high word: groups of eight rows lie 1024 bytes apart, with the 128-byte swizzle.
const DESCRIPTOR_HIGH: &str = "0x40000040";

impl Product {
    fn wrapper(&self, dtype: DType) -> String {
        let Self { name, columns, .. } = self;
        let count = columns / 2;
        let list = |range: std::ops::Range<usize>, item: fn(usize) -> String| {
            range.map(item).collect::<Vec<_>>().join(", ")
        };
        let registers = |range| format!("{{{}}}", list(range, |n| format!("%{n}")));
        let sums = registers(0..count);
        let outputs = list(0..count, |n| format!("\"+f\"(sums[{n}])"));
        let (right, accumulates, left) = (count, count + 1, count + 2);

        let (argument, setup, operand, inputs) = if self.left_in_registers {
            let inputs = list(0..4, |n| format!("\"r\"(left[{n}])"));
            ("const u32 (&left)[4]", String::new(), registers(left..left + 4), inputs)
        } else {
            let setup = format!("mov.b64 a, {{%{left}, {DESCRIPTOR_HIGH}}};");
            ("u32 left", setup, "a".into(), "\"r\"(left)".into())
        };
        let (depth, ty, layouts) = match (dtype, self.left_in_registers) {
            (DType::F8E4M3, _) => (32, "e4m3".into(), String::new()),
            (_, true) => (16, dtype.to_string(), format!(", {}", u8::from(self.transposes_right))),
            (_, false) => {
                (16, dtype.to_string(), format!(", 0, {}", u8::from(self.transposes_right)))
            }
        };
        format!(
            r#"DEVICE void {name}(float (&sums)[{count}], {argument}, u32 right, bool accumulates) {{
    asm volatile("{{ .reg .pred p; .reg .b64 a, b; setp.ne.b32 p, %{accumulates}, 0;"
                 "{setup} mov.b64 b, {{%{right}, {DESCRIPTOR_HIGH}}};"
                 "wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.f32.{ty}.{ty} "
                 "{sums}, {operand}, b, p, 1, 1{layouts}; }}"
                 : {outputs}
                 : "r"(right), "r"(int(accumulates)), {inputs});
}}
"#
        )
    }
}
