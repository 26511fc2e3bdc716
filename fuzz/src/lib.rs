//! What the fuzz targets share.

use std::io::Write;

use libfuzzer_sys::arbitrary::Unstructured;
use tempfile::NamedTempFile;

/// A case input that starts with this byte describes a file. No safetensors writer starts so.
pub const RECIPE: u8 = 1;

/// A file that holds `bytes`, and goes away when it is dropped.
pub fn file_of(bytes: &[u8]) -> NamedTempFile {
    let mut file = NamedTempFile::new().expect("the temporary folder is writable");
    file.write_all(bytes).expect("the temporary folder has room");
    file
}

/// Reads the fuzzer's bytes as choices. Zeros, and the end of the input, give the plain choice.
pub struct Choices<'a>(Unstructured<'a>);

impl<'a> Choices<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(Unstructured::new(bytes))
    }

    pub fn byte(&mut self) -> u8 {
        self.0.arbitrary().unwrap_or(0)
    }

    pub fn below(&mut self, end: usize) -> usize {
        usize::from(self.byte()) % end.max(1)
    }

    /// True for one byte in `count`.
    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    pub fn among<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    /// A number at or beside a power of two, where limits and overflows are.
    pub fn edge(&mut self) -> usize {
        let power = 1_usize.checked_shl(self.below(65) as u32).unwrap_or(0);
        power.wrapping_add_signed(self.among(&[0, -1, 1]))
    }

    /// Mostly `right`.
    pub fn near(&mut self, right: usize) -> usize {
        match self.byte() {
            ..252 => right,
            252 => 0,
            253 => right.wrapping_sub(1),
            254 => right.wrapping_add(1),
            255 => self.edge(),
        }
    }

    /// Mostly from 1 to `most`.
    pub fn size(&mut self, most: usize) -> usize {
        match self.byte() {
            byte @ ..240 => 1 + usize::from(byte) % most,
            240..248 => 0,
            _ => self.edge(),
        }
    }

    /// Mostly small, and of either sign.
    pub fn integer(&mut self) -> i64 {
        let size = self.size(40) as i64;
        if self.one_in(8) { size.wrapping_neg() } else { size }
    }

    /// Mostly between 0 and 1.
    pub fn float(&mut self) -> f32 {
        match self.byte() {
            byte @ ..224 => f32::from(byte + 1) / 256.0,
            224..240 => self.among(&[0.0, -1.0, 1.0, f32::MAX, f32::MIN, f32::INFINITY, f32::NAN]),
            _ => self.0.arbitrary().unwrap_or(0.0),
        }
    }

    /// About `len` items, and never so many that making them is the slow part.
    pub fn list<T>(&mut self, len: usize, mut item: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.near(len).min(64)).map(|_| item(self)).collect()
    }
}
