//! The commonest chains, each compiled as one loop from the same actions. A jump from one operation
//! to the next takes about as long as a simple one, and a norm has few others.

use std::marker::PhantomData;

use super::actions::*;
use super::threading::{Threaded, Walk};
use super::{Code, Operation};
use crate::fusion::strip::Strip;
use crate::simd::Simd;

struct Then<A, B>(PhantomData<(A, B)>);

impl<A: Action, B: Action> Action for Then<A, B> {
    const OPERATIONS: usize = A::OPERATIONS + B::OPERATIONS;

    #[inline(always)]
    unsafe fn apply<S: Simd, const N: usize>(x: Strip<S, N>, here: Here) -> Strip<S, N> {
        // SAFETY: the caller vouches for both actions, and B's operations follow A's.
        unsafe {
            let next = Here { operation: here.operation.add(A::OPERATIONS), ..here };
            B::apply(A::apply(x, here), next)
        }
    }
}

/// Whether the operations have exactly these codes, and these sorts of operand where one is given.
fn are(operations: &[Operation], chain: &[(Code, Option<usize>)]) -> bool {
    let is_same = |(operation, &(code, sort)): (&Operation, &(Code, Option<usize>))| {
        operation.code == code && sort.is_none_or(|sort| sort == operation.operand.sort())
    };
    operations.len() == chain.len() && operations.iter().zip(chain).all(is_same)
}

macro_rules! action {
    ($last:ty) => { $last };
    ($first:ty, $($rest:ty),+) => { Then<$first, action!($($rest),+)> };
}

/// The loop, if the operations are this chain. Each name is a code and its action, with the sort of
/// operand if the action has variants. `..` is each write but that of pairs.
macro_rules! compiled {
    ($operations:ident, $($name:ident $(<$sort:ident>)?)+) => {{
        const CHAIN: &[(Code, Option<usize>)] = &[$((Code::$name, [$(Some($sort),)? None][0])),+];
        are($operations, CHAIN)
            .then(S::compiled::<action!($($name $(<$sort>)?),+), { CHAIN.len() }>)
    }};
    ($operations:ident, $($a:ident $(<$x:ident>)?)+ .. $($b:ident $(<$y:ident>)?)*) => {
        compiled!($operations, $($a $(<$x>)?)+ Store<ROWS> $($b $(<$y>)?)*)
            .or(compiled!($operations, $($a $(<$x>)?)+ Stream $($b $(<$y>)?)*))
            .or(compiled!($operations, $($a $(<$x>)?)+ StreamNarrow $($b $(<$y>)?)*))
            .or(compiled!($operations, $($a $(<$x>)?)+ StoreF16 $($b $(<$y>)?)*))
            .or(compiled!($operations, $($a $(<$x>)?)+ StoreBf16 $($b $(<$y>)?)*))
            .or(compiled!($operations, $($a $(<$x>)?)+ StreamF16 $($b $(<$y>)?)*))
            .or(compiled!($operations, $($a $(<$x>)?)+ StreamBf16 $($b $(<$y>)?)*))
    };
}

/// The loop for these operations, which lack their end. It gives the same bits as they would.
pub(super) fn find<S: Threaded>(list: &[Operation]) -> Option<Walk<S>> {
    // In plain Rust they would cost more to build than they save.
    if !S::HAS_FMA {
        return None;
    }
    let loops = [
        // A norm's statistics.
        compiled!(list, Load<ROWS> FoldSum),
        compiled!(list, Load<ROWS> Add<ROWS> Store<ROWS> FoldSum),
        compiled!(list, Load<ROWS> Square FoldSum),
        compiled!(list, Load<ROWS> Sub<NUMBER> Square FoldSum),
        // Its results, alone or ahead of the next tile's statistics.
        compiled!(list, Load<ROWS> Sub<NUMBER> Mul<NUMBER> Mul<NUMBER> Add<NUMBER> ..),
        compiled!(list, Load<ROWS> Sub<NUMBER> Mul<NUMBER> Mul<ROWS> Add<ROWS> ..),
        compiled!(list, Load<ROWS> Sub<NUMBER> Mul<NUMBER> Mul<ROWS> Add<ROWS> ..
            Load<ROWS> Sub<NUMBER> Square FoldSum),
        compiled!(list, Load<ROWS> Mul<NUMBER> Mul<ROWS> .. Load<ROWS> Square FoldSum),
        // Softmax.
        compiled!(list, Load<ROWS> FoldMax),
        compiled!(list, Load<ROWS> Sub<NUMBER> Decay Store<ROWS> FoldSum),
        compiled!(list, Load<ROWS> Mul<NUMBER> ..
            Load<ROWS> Sub<NUMBER> Decay Store<ROWS> FoldSum),
        // Activations.
        compiled!(list, Load<ROWS> Add<ROWS> Gelu ..),
        compiled!(list, Load<ROWS> Silu Mul<ROWS> ..),
    ];
    loops.into_iter().flatten().next()
}
