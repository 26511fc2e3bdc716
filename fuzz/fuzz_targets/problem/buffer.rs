//! Tensors of nearly the right type and shape, in any layout.

use attn_kit::DType::{self, *};
use attn_kit::{Layout, Result, View, ViewMut};
use attn_kit_fuzz::Choices;

const TYPES: [DType; 8] = [F32, F16, BF16, F8E4M3, I8, I32, I64, Bool];
const MOST_BYTES: usize = 1 << 18;
const GUARD: usize = 64;
const UNTOUCHED: u8 = 0xa5;

#[derive(Clone)]
pub struct Buffer {
    layout: Layout,
    /// Between guards. Absent if it would be too large, which leaves a placeholder.
    bytes: Option<Vec<u8>>,
}

impl Buffer {
    pub fn new(choose: &mut Choices<'_>, dtype: DType, shape: &[usize]) -> Result<Self> {
        let (mut dtype, mut shape) = (dtype, shape.to_vec());
        if choose.one_in(32) {
            dtype = if choose.one_in(2) { choose.among(&TYPES) } else { dtype };
            shape.iter_mut().for_each(|size| *size = choose.near(*size));
            shape.drain(..usize::from(choose.one_in(4)).min(shape.len()));
        }
        let layout = match choose.below(8) {
            6 if shape.len() > 1 => {
                let [a, b] = [(); 2].map(|()| choose.below(shape.len()));
                shape.swap(a, b);
                Layout::new(dtype, &shape)?.transpose(a, b)?
            }
            7 => {
                let strides: Vec<isize> = shape.iter().map(|_| choose.integer() as isize).collect();
                Layout::strided(dtype, &shape, &strides, choose.size(200))?
            }
            _ => Layout::new(dtype, &shape)?,
        };
        let fill = choose.byte();
        let bytes = (layout.byte_len() <= MOST_BYTES).then(|| {
            let inside = (0..layout.byte_len()).map(|index| fill.wrapping_mul(index as u8 | 1));
            [UNTOUCHED; GUARD].into_iter().chain(inside).chain([UNTOUCHED; GUARD]).collect()
        });
        Ok(Self { layout, bytes })
    }

    /// Of the same type and shape, as a gradient is.
    pub fn like(&self, choose: &mut Choices<'_>) -> Result<Self> {
        Self::new(choose, self.layout.dtype(), self.layout.shape())
    }

    pub fn layout(&self) -> Layout {
        self.layout
    }

    pub fn view(&self) -> Result<View<'_>> {
        let Some(bytes) = &self.bytes else { return Ok(View::placeholder(self.layout)) };
        View::from_bytes(&bytes[GUARD..][..self.layout.byte_len()], self.layout)
    }

    pub fn view_mut(&mut self) -> Result<ViewMut<'_>> {
        let Some(bytes) = &mut self.bytes else { return ViewMut::placeholder(self.layout) };
        ViewMut::from_bytes(&mut bytes[GUARD..][..self.layout.byte_len()], self.layout)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let Some(bytes) = &self.bytes else { return };
        let mut guards = bytes[..GUARD].iter().chain(&bytes[bytes.len() - GUARD..]);
        assert!(guards.all(|&byte| byte == UNTOUCHED), "{:?} was overrun", self.layout);
    }
}
