//! Where a launch's numbers lie among its words: the parameters, the header, and then a table with
//! a column for each access.

use super::Form;
use crate::backend::fusion::{MAX_AXES, Step};

/// Declares the header once, for the host that fills it and the kernel that names its fields.
macro_rules! header {
    ($($(#[$doc:meta])* $field:ident,)*) => {
        #[derive(Clone, Copy, Default)]
        pub(super) struct Header {
            $($(#[$doc])* pub(super) $field: usize,)*
        }

        pub(super) const HEADER: &[&str] = &[$(stringify!($field)),*];

        impl Header {
            pub(super) fn words(self) -> impl Iterator<Item = u32> {
                [$(self.$field as u32),*].into_iter()
            }
        }
    };
}

header! {
    rank,
    rows,
    /// The blocks, if they take their work from the last to the first, and otherwise 0.
    mirror,
    chunks,
    team,
    block_rows,
    lane_shift,
    row_shift,
    segments,
    span,
    /// The passes that this launch makes. Earlier ones have left their results in `partials`.
    first_pass,
    last_pass,
    /// The partial results of each row and reduction, and the first of this launch.
    slots,
    first_slot,
    /// Whether a product goes on from `partials`, and whether it ends here.
    resumes,
    finishes,
    /// The bits of minus infinity, which a shader's compiler should not see.
    lowest,
}

/// A line of the table.
#[derive(Clone, Copy)]
pub(super) enum Line {
    Origin,
    /// The elements in the window.
    Span,
    /// The depth's last index and its stride, and the start and size of this launch's part of it.
    DepthLast,
    DepthStride,
    DepthStart,
    DepthSize,
    /// The strides of the first axis again. Most jobs have no other before their columns.
    Outermost,
    /// The strides of an axis, counted from the last. Its size follows them.
    Axis(usize),
}

impl Form<'_> {
    /// The steps that are parameters. Each has a word, in this order.
    pub(super) fn parameters(&self) -> impl Iterator<Item = (usize, usize)> {
        self.job.program.steps().iter().enumerate().filter_map(|(index, step)| match step {
            Step::Parameter(parameter, _) => Some((index, *parameter)),
            _ => None,
        })
    }

    pub(super) fn line_words(&self) -> usize {
        self.routes.len() + 1
    }

    pub(super) fn place(&self, line: Line, number: usize) -> usize {
        let line = match line {
            Line::Origin => 0,
            Line::DepthLast => 1,
            Line::DepthStride => 2,
            Line::DepthStart => 3,
            Line::DepthSize => 4,
            Line::Outermost => 5,
            Line::Span => 6,
            Line::Axis(axis) => 7 + axis,
        };
        self.parameters().count() + HEADER.len() + line * self.line_words() + number
    }

    pub(super) fn word(&self, line: Line, number: usize) -> String {
        format!("call_word({}u)", self.place(line, number))
    }

    pub(super) fn size(&self, axis: usize) -> String {
        self.word(Line::Axis(axis), self.routes.len())
    }

    /// The length of [`Piece::words`](super::Piece::words): a multiple of 4.
    pub fn words(&self) -> usize {
        self.place(Line::Axis(MAX_AXES), 0).next_multiple_of(4)
    }

    /// The word that a port's `at` counts from. A backend points at an address that is aligned
    /// to 16 bytes, and sets this word to the elements from there to the start of the port's window.
    pub fn origin_word(&self, port: usize) -> usize {
        self.place(Line::Origin, port)
    }

    /// The word that holds the length of a port's window.
    pub fn span_word(&self, port: usize) -> usize {
        self.place(Line::Span, port)
    }
}
