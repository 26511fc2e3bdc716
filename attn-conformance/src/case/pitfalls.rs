//! Notes on where another library's conventions may be why a case file failed.

use crate::{Case, HostTensor};

fn with_notes<const N: usize>(text: String, notes: [(bool, &str); N]) -> String {
    let notes = notes.into_iter().filter(|(applies, _)| *applies);
    notes.fold(text, |text, (_, note)| text + "\n  note: " + note)
}

impl Case {
    /// For inputs that do not fit each other.
    pub(super) fn with_notes_on_shapes(&self, text: String) -> String {
        let has_more_heads = matches!(*self.k.shape(), [_, heads, keys, _] if heads > keys);
        let note = "the axes are [B, H, L, D], and not FlashAttention's [B, L, H, D]";
        with_notes(text, [(has_more_heads, note)])
    }

    /// For results that are not the expected ones.
    pub(crate) fn with_notes_on_values(&self, text: String) -> String {
        let ([batch, _, rows, _], keys) = (self.q.four_axes(), self.k.shape()[2]);
        let options = &self.options;
        let is_padding = |tensor: &HostTensor| batch > 1 && tensor.shape() == [batch, keys];
        let has_nan = |tensor: &HostTensor| (0..tensor.len()).any(|n| tensor.value(n).is_nan());
        let notes = [
            (
                options.causal && options.q_offsets.is_none() && rows != keys,
                "the last query sits at the last key; PyTorch's `is_causal` needs a `q_offset` of 0",
            ),
            (options.mask.is_some(), "true keeps a key, unlike in PyTorch's `MultiheadAttention`"),
            (
                options.mask.iter().chain(&options.bias).any(is_padding),
                "two axes are [Lq, Lk]; save padding as [B, 1, 1, Lk]",
            ),
            (
                self.expected.iter().any(|(_, tensor)| has_nan(tensor)),
                "a row that sees no key gives 0, where a plain softmax gives NaN",
            ),
            (text.starts_with("`lse`"), "the LSE is a natural logarithm, of the scaled scores"),
            // Nothing in a file shows this.
            (true, "safetensors saves a NumPy array in memory order; use `np.ascontiguousarray`"),
        ];
        with_notes(self.with_notes_on_shapes(text), notes)
    }
}
