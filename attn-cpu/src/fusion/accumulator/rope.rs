//! RoPE's chains as single actions. They read each value once, and keep no strip in memory.

use super::actions::{Action, Here};
use super::operand::*;
use super::threading::{Threaded, Walk};
use super::{Code, Operation};
use crate::fusion::strip::Strip;
use crate::simd::Simd;

/// The vectors that are turned at once, so that all the values stay in registers.
const PART: usize = 2;

/// Declares an action whose body sees each part of a strip. It leaves the accumulator as it was.
macro_rules! in_parts {
    ($(#[$doc:meta])* $name:ident, $operations:literal, |$simd:ident, $here:ident| $body:block) => {
        $(#[$doc])*
        struct $name<const X: Sort, const T: Sort>;

        impl<const X: Sort, const T: Sort> Action for $name<X, T> {
            const OPERATIONS: usize = $operations;

            #[inline(always)]
            unsafe fn apply<S: Simd, const N: usize>(x: Strip<S, N>, here: Here) -> Strip<S, N> {
                for first in (0..N).step_by(PART) {
                    let column = here.column + first * S::LANES;
                    let ($simd, $here) = (x.simd, Here { column, ..here });
                    // SAFETY: `find` matched each operation, and the parts make up the strip.
                    unsafe { $body }
                }
                x
            }
        }
    };
}

in_parts! {
    /// `a cos - b sin` and `b cos + a sin`, as two writes or as one of pairs.
    Turn, 15, |simd, here| {
        let a = here.operand::<S, PART, X>(simd);
        let b = here.after(3).operand::<S, PART, X>(simd);
        let cos = here.after(1).operand::<S, PART, T>(simd);
        let sin = here.after(4).operand::<S, PART, T>(simd);
        let (first, second) = (a.mul_add(cos, (b * sin).map(|x| -x)), a.mul_add(sin, b * cos));
        if !is_alternate(X) {
            here.after(6).write_out::<S, PART, X>(first, first);
        }
        here.after(13).write_out::<S, PART, X>(second, first);
    }
}

in_parts! {
    /// The same by a rotated copy, where each half has its own tables and the sign is a factor.
    TurnByCopy, 15, |simd, here| {
        let a = here.operand::<S, PART, X>(simd);
        let b = here.after(3).operand::<S, PART, X>(simd);
        let signed = b * here.after(4).operand::<S, PART, NUMBER>(simd);
        let first = a * here.after(1).operand::<S, PART, T>(simd);
        let first = signed.mul_add(here.after(5).operand::<S, PART, T>(simd), first);
        let second = b * here.after(9).operand::<S, PART, T>(simd);
        let second = a.mul_add(here.after(12).operand::<S, PART, T>(simd), second);
        here.after(7).write_out::<S, PART, X>(first, first);
        here.after(14).write_out::<S, PART, X>(second, second);
    }
}

const fn is_alternate(sort: Sort) -> bool {
    matches!(sort, ALTERNATE_WORDS | ALTERNATE_F16 | ALTERNATE_BF16)
}

/// The loop for RoPE on the sort `X`, with tables of the sort `T`.
pub(super) fn find<S: Threaded, const X: Sort, const T: Sort>(
    list: &[Operation],
) -> Option<Walk<S>> {
    use Code::*;
    // Operations with the same letter must have the same value as their operand.
    let is = |parts: &[&[(Code, Sort, char)]]| {
        let wanted = || parts.iter().copied().flatten();
        let pairs = || wanted().zip(list);
        wanted().count() == list.len()
            && pairs().all(|(&(code, sort, letter), own)| {
                let mut namesakes = pairs().filter(|(other, _)| letter != '_' && other.2 == letter);
                (code, sort) == (own.code, own.operand.sort)
                    && namesakes.all(|(_, other)| other.operand.value == own.operand.value)
            })
    };
    let kept = |x, table, name| [(Load, X, x), (Mul, T, table), (Store, STRIP, name)];
    let joined = |x, table, code, name| [(Load, X, x), (Mul, T, table), (code, STRIP, name)];
    let write: &[_] = &[(Write, X, '_')];
    let first = [kept('a', 'c', 'p'), joined('b', 's', SubFrom, 'p')].concat();
    let second = [kept('b', 'c', 'q'), joined('a', 's', Add, 'q')].concat();
    if is_alternate(X) {
        let pairs = [(WritePairs, X, '_'), (Load, STRIP, 'e')];
        return is(&[&first, &[(Store, STRIP, 'e')], &second, &pairs])
            .then(S::compiled::<Turn<X, T>, 15>);
    }
    if is(&[&first, write, &second, write]) {
        return Some(S::compiled::<Turn<X, T>, 15>());
    }
    let signed = [(Load, X, 'b'), (Mul, NUMBER, '_'), (Mul, T, '_'), (Add, STRIP, 'p')];
    let second = [kept('b', '_', 'q'), joined('a', '_', Add, 'q')].concat();
    is(&[&kept('a', '_', 'p'), &signed, write, &second, write])
        .then(S::compiled::<TurnByCopy<X, T>, 15>)
}
