// The operations of the expression language. Whatever involves NaN or infinity is decided on bits.

fn byte_in(word: u32, at: u32) -> u32 { return (word >> (8u * (at & 3u))) & 0xffu; }
fn not_a_number() -> f32 { return from_bits(0x7fc00000u); }
fn are_ordered(a: f32, b: f32) -> bool { return max(magnitude(a), magnitude(b)) <= 0x7f800000u; }

fn op_neg_f32(a: f32) -> f32 { return from_bits(bitcast<u32>(a) ^ 0x80000000u); }
fn op_abs_f32(a: f32) -> f32 { return abs(a); }
fn op_floor_f32(a: f32) -> f32 { return floor(a); }
fn op_exp_f32(a: f32) -> f32 { return select(exp(a), a, is_nan(a)); }
fn op_sqrt_f32(a: f32) -> f32 { return select(sqrt(a), not_a_number(), bitcast<u32>(a) > 0x80000000u); }

fn op_ln_f32(a: f32) -> f32 {
    let special = select(not_a_number(), a, bitcast<u32>(a) == 0x7f800000u);
    let nonzero = select(log(a), special, bitcast<u32>(a) >= 0x7f800000u);
    return select(nonzero, call.hidden, magnitude(a) == 0u);
}

// The built-in one may overflow, or keep only 11 bits, which a softcap multiplies. Near 0, where
// the closed form cancels, this is the Taylor series.
fn op_tanh_f32(a: f32) -> f32 {
    let x = a * a;
    let tail = 62.0 / 2835.0 + x * (-1382.0 / 155925.0 + x * (21844.0 / 6081075.0 - x * (929569.0 / 638512875.0)));
    let near = a + a * x * (-1.0 / 3.0 + x * (2.0 / 15.0 + x * (-17.0 / 315.0 + x * tail)));
    let far = 1.0 - 2.0 / (exp2(min(abs(a), 20.0) * (2.0 * LOG2_E)) + 1.0);
    return select(select(select(far, -far, a < 0.0), near, abs(a) < 0.55), a, is_nan(a));
}

// The Taylor series near 0, and elsewhere a minimax fit of `-ln(erfc(x)) / x`.
fn op_erf_f32(a: f32) -> f32 {
    let x = a * a;
    let series = 1.0 + x * (-1.0 / 3.0 + x * (0.1 + x * (-1.0 / 42.0 + x * (1.0 / 216.0 - x / 1320.0))));
    let t = min(abs(a), 4.0);
    let tail = 2.058645e-4 + t * (1.2516428e-3 + t * (-3.80965e-4 + t * 4.070319e-5));
    let far = 1.0 - exp(-t * (1.1283792 + t * (0.63661647 + t * (0.10281445 + t * (-0.019321825 + t * tail)))));
    return select(select(select(far, -far, a < 0.0), 1.1283792 * a * series, t < 0.45), a, is_nan(a));
}

fn op_to_i32_f32(a: f32) -> i32 {
    let limit = select(2147483647, -2147483647 - 1, a < 0.0);
    return select(select(i32(a), limit, magnitude(a) >= 0x4f000000u), 0, is_nan(a));
}

fn op_add_f32(a: f32, b: f32) -> f32 { return a + b; }
fn op_sub_f32(a: f32, b: f32) -> f32 { return a - b; }
fn op_mul_f32(a: f32, b: f32) -> f32 { return a * b; }
fn op_div_f32(a: f32, b: f32) -> f32 { return a / b; }
fn op_min_f32(a: f32, b: f32) -> f32 { return select(not_a_number(), min(a, b), are_ordered(a, b)); }
fn op_max_f32(a: f32, b: f32) -> f32 { return select(not_a_number(), max(a, b), are_ordered(a, b)); }
fn op_lt_f32(a: f32, b: f32) -> bool { return are_ordered(a, b) & (a < b); }
fn op_le_f32(a: f32, b: f32) -> bool { return are_ordered(a, b) & (a <= b); }
fn op_ne_f32(a: f32, b: f32) -> bool { return !op_eq_f32(a, b); }
fn op_select_f32(condition: bool, a: f32, b: f32) -> f32 { return select(b, a, condition); }

fn op_eq_f32(a: f32, b: f32) -> bool {
    return ((bitcast<u32>(a) == bitcast<u32>(b)) & !is_nan(b)) | ((magnitude(a) | magnitude(b)) == 0u);
}

fn op_neg_i32(a: i32) -> i32 { return bitcast<i32>(0u - bitcast<u32>(a)); }
fn op_abs_i32(a: i32) -> i32 { return select(a, op_neg_i32(a), a < 0); }
fn op_not_i32(a: i32) -> i32 { return ~a; }
fn op_to_f32_i32(a: i32) -> f32 { return f32(a); }
fn op_add_i32(a: i32, b: i32) -> i32 { return a + b; }
fn op_sub_i32(a: i32, b: i32) -> i32 { return a - b; }
fn op_mul_i32(a: i32, b: i32) -> i32 { return a * b; }

// On magnitudes, since drivers disagree about negative operands.
fn op_div_i32(a: i32, b: i32) -> i32 {
    let top = bitcast<u32>(op_abs_i32(a));
    let bottom = max(bitcast<u32>(op_abs_i32(b)), 1u);
    let is_negative = (a < 0) != (b < 0);
    let size = bitcast<i32>((top + select(0u, bottom - 1u, is_negative)) / bottom);
    return select(select(size, op_neg_i32(size), is_negative), 0, b == 0);
}

fn op_rem_i32(a: i32, b: i32) -> i32 { return select(a - op_div_i32(a, b) * b, 0, b == 0); }
fn op_min_i32(a: i32, b: i32) -> i32 { return min(a, b); }
fn op_max_i32(a: i32, b: i32) -> i32 { return max(a, b); }
fn op_and_i32(a: i32, b: i32) -> i32 { return a & b; }
fn op_or_i32(a: i32, b: i32) -> i32 { return a | b; }
fn op_xor_i32(a: i32, b: i32) -> i32 { return a ^ b; }
fn op_shl_i32(a: i32, b: i32) -> i32 { return bitcast<i32>(bitcast<u32>(a) << (bitcast<u32>(b) & 31u)); }
fn op_shr_i32(a: i32, b: i32) -> i32 { return a >> (bitcast<u32>(b) & 31u); }
fn op_lt_i32(a: i32, b: i32) -> bool { return a < b; }
fn op_le_i32(a: i32, b: i32) -> bool { return a <= b; }
fn op_eq_i32(a: i32, b: i32) -> bool { return a == b; }
fn op_ne_i32(a: i32, b: i32) -> bool { return a != b; }
fn op_select_i32(condition: bool, a: i32, b: i32) -> i32 { return select(b, a, condition); }

fn op_not_bool(a: bool) -> bool { return !a; }
fn op_to_i32_bool(a: bool) -> i32 { return i32(a); }
fn op_and_bool(a: bool, b: bool) -> bool { return a & b; }
fn op_or_bool(a: bool, b: bool) -> bool { return a | b; }
fn op_xor_bool(a: bool, b: bool) -> bool { return a != b; }
fn op_select_bool(condition: bool, a: bool, b: bool) -> bool { return select(b, a, condition); }
