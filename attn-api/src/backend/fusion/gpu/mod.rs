//! What GPU backends share in running a [`Job`](super::Job): the kernel's statements, and its
//! launches.
//!
//! A team of threads takes each row, and a thread takes chunks of neighbouring points. A row that
//! fits its team's registers is read once, and so is one that fits several blocks if those can wait
//! for each other. A longer one is read in each pass, and if there are few, each is split among
//! blocks and each pass is a launch. Offsets have 32 bits: a launch sees a window of each tensor,
//! and a job that needs more is cut into pieces.
//!
//! # What a backend defines
//!
//! Statements are printed in the part of WGSL that is also C++, given `let`, `var`, `array`, `f32`,
//! `i32` and `u32`. A loop that ends in `// unroll` must be unrolled. Apart from the program's
//! [functions](super::Program::function), they use these names, where `N` numbers the [`Port`]s:
//!
//! | Name | Meaning |
//! |---|---|
//! | `call_word(index)` | one of [`Piece::words`], which start with the parameters |
//! | `block`, `thread`, `wave` | this block, this thread in it, and how many threads can shuffle |
//! | `shuffle(value, hop)` | the float of thread `thread ^ hop` |
//! | `barrier()`, `cells`, `partials` | a float for each thread of the block, and the scratch floats |
//! | `offer(partial, value)`, `awaited(partial)` | sets a scratch float for other blocks, and waits for one |
//! | `readN(at)`, `fetchN(at)` | a word that starts with an element, and the words of a chunk |
//! | `from_T(word, place)` | an element of a word, for `f32`, `f16`, `bf16`, `i32` and `bool` |
//! | `larger(a, b)`, `largest(values)` | the maximum of two floats and of a chunk, or NaN if one is that |
//! | `decay(x)`, `reciprocal(x)` | a quick `exp` for `x <= 0`, and a quick `1 / x` |
//! | `fringeN(at)` | a ragged `fetch` that may reach past the window's end |
//! | `realigned(low, high, halves)` | the chunk that starts so many half words into two neighbours |
//! | `mendN(at, values, inside)` | writes the elements of a ragged chunk whose bits are set |
//! | `staged`, `coupleN(at, low, high)` | floats that a block's threads hand each other, and a write of an aligned word of two |
//! | `writeN(at, value)`, `storeN(at, values)` | rounds and writes an element, or a chunk |

mod form;
mod gangs;
mod passes;
mod pieces;
mod points;
mod ports;
mod print;
mod ragged;
mod rows;
mod staged;
mod summary;
mod teams;
mod words;

pub use form::{Blocks, Form};
pub use pieces::{Launches, Piece, Room, tiles};
pub use ports::Port;
