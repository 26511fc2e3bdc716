//! The commonest chains, each compiled as one loop from the same actions. A jump from one operation
//! to the next takes about as long as a simple one, and a norm has few others.

use std::marker::PhantomData;

use super::actions::*;
use super::operand::*;
use super::threading::{Threaded, Walk};
use super::{Code, Operation, rope};
use crate::fusion::strip::Strip;
use crate::simd::Simd;

struct Then<A, B>(PhantomData<(A, B)>);

impl<A: Action, B: Action> Action for Then<A, B> {
    const OPERATIONS: usize = A::OPERATIONS + B::OPERATIONS;

    #[inline(always)]
    unsafe fn apply<S: Simd, const N: usize>(x: Strip<S, N>, here: Here) -> Strip<S, N> {
        // SAFETY: the caller vouches for both actions, and B's operations follow A's.
        unsafe { B::apply(A::apply(x, here), here.after(A::OPERATIONS)) }
    }
}

/// Whether the operations have exactly these codes, and these sorts of operand where one is given.
fn are(mut operations: &[Operation], chain: &[(Code, Option<Sort>)]) -> bool {
    let takes = |&(code, sort): &(Code, Option<Sort>)| {
        // The addend is in an operation of its own.
        let taken = operations.split_off(..1 + usize::from(code == Code::MulAdd));
        taken.is_some_and(|taken| {
            taken[0].code == code && sort.is_none_or(|sort| sort == taken[0].operand.sort)
        })
    };
    chain.iter().all(takes) && operations.is_empty()
}

macro_rules! action {
    ($last:ty) => { $last };
    ($first:ty, $($rest:ty),+) => { Then<$first, action!($($rest),+)> };
}

/// Returns the loop, if the operations are this chain. Each name is a code and its action, with the
/// sort of its operand if it has several.
macro_rules! compiled {
    ($operations:ident, $($name:ident $(<$sort:ident>)?)+) => {{
        let chain = const { &[$((Code::$name, [$(Some($sort),)? None][0])),+] };
        if are($operations, chain) {
            const LEN: usize = 0 $(+ <$name as Action>::OPERATIONS)+;
            return Some(S::compiled::<action!($($name $(<$sort>)?),+), LEN>());
        }
    }};
}

/// The loop for these operations, which lack their end. It gives the same bits as they would,
/// but for RoPE's, which rounds once less.
pub(super) fn find<S: Threaded>(list: &[Operation]) -> Option<Walk<S>> {
    // In plain Rust they would cost more to build than they save.
    if !S::HAS_FMA {
        return None;
    }
    let finders = [
        rows::<S, WORDS, WORDS, WORDS, WORDS>,
        rows::<S, WORDS, WORDS, WORDS, F16>,
        rows::<S, WORDS, WORDS, WORDS, BF16>,
        rows::<S, WORDS, WORDS, BF16, BF16>,
        rows::<S, WORDS, WORDS, DEALT, DEALT>,
        rows::<S, F16, F16, WORDS, F16>,
        rows::<S, F16, F16, F16, F16>,
        rows::<S, BF16, DEALT, WORDS, BF16>,
        rows::<S, DEALT, DEALT, DEALT, DEALT>,
        rope::find::<S, WORDS, WORDS>,
        rope::find::<S, F16, WORDS>,
        rope::find::<S, F16, F16>,
        rope::find::<S, BF16, WORDS>,
        rope::find::<S, DEALT, DEALT>,
        rope::find::<S, ALTERNATE_WORDS, WORDS>,
        rope::find::<S, ALTERNATE_F16, F16>,
        rope::find::<S, ALTERNATE_BF16, BF16>,
        rounded_rms_norm,
    ];
    finders.into_iter().find_map(|finder| finder(list))
}

/// The chains that read `IN`, with weights of the sort `W`, and write `OUT`. A chain that has no
/// other rows reads the same input as `ALONE`.
fn rows<S: Threaded, const IN: Sort, const ALONE: Sort, const W: Sort, const OUT: Sort>(
    list: &[Operation],
) -> Option<Walk<S>> {
    // A norm's statistics.
    compiled!(list, Load<ALONE> FoldSum);
    compiled!(list, Load<IN> Add<IN> Store<WORDS> FoldSum);
    compiled!(list, Load<ALONE> FoldSquares);
    compiled!(list, Load<ALONE> Sub<NUMBER> FoldSquares);
    // Its results, alone or ahead of the next tile's statistics.
    compiled!(list, Load<IN> Sub<NUMBER> Mul<NUMBER> MulAdd<NUMBER> Write<OUT>);
    compiled!(list, Load<IN> Sub<NUMBER> Mul<NUMBER> MulAdd<W> Write<OUT>);
    compiled!(list, Load<IN> Sub<NUMBER> Mul<NUMBER> MulAdd<W> Write<OUT>
        Load<ALONE> Sub<NUMBER> FoldSquares);
    compiled!(list, Load<IN> Mul<NUMBER> Mul<W> Write<OUT> Load<ALONE> FoldSquares);
    // Softmax.
    compiled!(list, Load<ALONE> FoldMax);
    compiled!(list, Load<IN> Sub<NUMBER> Decay Store<WORDS> FoldSum);
    compiled!(list, Load<WORDS> Mul<NUMBER> Write<OUT>
        Load<IN> Sub<NUMBER> Decay Store<WORDS> FoldSum);
    // Activations.
    compiled!(list, Load<IN> Add<W> Gelu Write<OUT>);
    compiled!(list, Load<IN> Silu Mul<IN> Write<OUT>);
    None
}

/// Llama's, which rounds before its weights.
fn rounded_rms_norm<S: Threaded>(list: &[Operation]) -> Option<Walk<S>> {
    compiled!(list, Load<F16> Mul<NUMBER> RoundF16 Mul<WORDS> Write<F16> Load<F16> FoldSquares);
    compiled!(list, Load<F16> Mul<NUMBER> RoundF16 Mul<F16> Write<F16> Load<F16> FoldSquares);
    compiled!(list, Load<DEALT> Mul<NUMBER> RoundBf16 Mul<DEALT> Write<DEALT>
        Load<DEALT> FoldSquares);
    None
}
