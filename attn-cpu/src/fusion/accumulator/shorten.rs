//! Makes a chain's operations cheaper, once their operands are known.

use super::Code;
use super::operand::*;

/// Joins each product with the sum that follows it.
#[inline(always)]
pub(super) fn fuse(chain: &mut Vec<(Code, Operand)>) {
    let mut at = 0;
    while at + 1 < chain.len() {
        match (chain[at], chain[at + 1]) {
            (
                (Code::Mul, Operand { sort: sort @ (WORDS | NUMBER | F16 | BF16), .. }),
                (Code::Add, addend),
            ) if sort == addend.sort => {
                chain[at].0 = Code::MulAdd;
            }
            ((Code::Square, _), (Code::FoldSum, _)) => {
                chain.remove(at);
                chain[at].0 = Code::FoldSquares;
            }
            _ => {}
        }
        at += 1;
    }
}

/// A chain whose rows are all of bf16 may have its points in any order, and takes the cheapest.
/// If `all_deal`, so does each chain of the job, and they may pass words to each other.
#[inline(always)]
pub(super) fn deal(chain: &mut [(Code, Operand)], all_deal: bool) {
    let is_free = |(_, operand): &(Code, Operand)| matches!(operand.sort, BF16 | STRIP | NUMBER);
    // A chain that only writes halves may be on an instruction set that cannot read them.
    let reads = |&(code, operand): &(Code, Operand)| code != Code::Write && operand.sort == BF16;
    if all_deal || chain.iter().all(is_free) && chain.iter().any(reads) {
        for (_, operand) in chain.iter_mut().filter(|(_, operand)| operand.sort == BF16) {
            operand.sort = DEALT;
        }
    }
}
