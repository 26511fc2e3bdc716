//! Tensors with random strides.

use attn_api::{DType, Layout, View, ViewMut};
use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;

/// A tensor in a random layout, with NaN in its gaps.
pub struct Scattered {
    words: Vec<u64>,
    layout: Layout,
}

impl Scattered {
    pub fn new(rng: &mut SmallRng, dtype: DType, shape: [usize; 4]) -> Self {
        let mut order = [3, 2, 1, 0];
        let is_plain = rng.random_bool(0.6);
        if !is_plain {
            order.shuffle(rng);
        }
        let (mut strides, mut offset, mut step) = ([0; 4], rng.random_range(0..3), 1);
        for axis in order {
            strides[axis] = step as isize;
            if !is_plain && rng.random_bool(0.3) {
                strides[axis] *= -1;
                offset += step * (shape[axis] - 1);
            }
            step = step * shape[axis] + rng.random_range(0..2);
        }
        let layout = Layout::strided(dtype, &shape, &strides, offset).unwrap();
        let mut tensor = Self { words: vec![u64::MAX; layout.byte_len().div_ceil(8)], layout };
        let mut view = tensor.view_mut();
        for index in indices(shape) {
            view.set(index, rng.random_range(-2.0..2.0));
        }
        tensor
    }

    pub fn view(&self) -> View<'_> {
        View::from_bytes(bytemuck::cast_slice(&self.words), self.layout).unwrap()
    }

    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut::from_bytes(bytemuck::cast_slice_mut(&mut self.words), self.layout).unwrap()
    }
}

pub fn indices([a, b, c, d]: [usize; 4]) -> impl Iterator<Item = [usize; 4]> {
    (0..a * b * c * d).map(move |n| [n / (b * c * d), n / (c * d) % b, n / d % c, n % d])
}
