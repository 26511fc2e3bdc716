use std::collections::HashSet;

use attn_api::{DType, Error, Layout, Tensor, View, ViewMut, bf16};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::support::{FarMemory, Spy, assert_refused};

fn indices([a, b, c, d]: [usize; 4]) -> impl Iterator<Item = [usize; 4]> {
    (0..a * b * c * d).map(move |n| [n / (b * c * d), n / (c * d) % b, n / d % c, n % d])
}

#[test]
fn random_layouts_agree_with_a_list_of_their_elements() {
    let mut rng = SmallRng::seed_from_u64(1);
    let values: Vec<f32> = (0..400).map(|n| n as f32).collect();
    let (mut accepted, mut writable) = (0, 0);
    for _ in 0..4000 {
        let shape = [(); 4].map(|()| rng.random_range(0..14_usize).div_ceil(4));
        let strides = [(); 4].map(|()| rng.random_range(-8..20_i32) as isize);
        let offset = rng.random_range(0..30_usize);
        let place = |index: [usize; 4]| {
            offset as isize + (0..4).map(|a| index[a] as isize * strides[a]).sum::<isize>()
        };
        let places: Vec<isize> = indices(shape).map(place).collect();
        let Ok(layout) = Layout::strided(DType::F32, &shape, &strides, offset) else {
            assert!(places.iter().any(|&place| place < 0));
            continue;
        };
        accepted += 1;
        let needed = places.iter().max().map_or(0, |&last| last as usize + 1);
        assert_eq!((layout.byte_len(), layout.len()), (4 * needed, places.len()));
        assert!(needed == 0 || View::strided(&values[..needed - 1], layout).is_err());

        let view = View::strided(&values[..needed], layout).unwrap();
        let start = rng.random_range(0..=shape[1]);
        let part = view.narrow(1, start, shape[1] - start).unwrap().transpose(0, 3).unwrap();
        for [a, b, c, d] in indices(shape) {
            let expected = place([a, b, c, d]) as f32;
            assert_eq!(view.get([a, b, c, d]), expected);
            assert!(b < start || part.get([d, b - start, c, a]) == expected);
        }
        if ViewMut::strided(&mut values.clone(), layout).is_ok() {
            writable += 1;
            assert_eq!(places.iter().collect::<HashSet<_>>().len(), places.len());
        }
    }
    assert!(accepted > 1000 && writable > 300 && writable < accepted);
}

#[test]
fn extreme_layouts_are_refused_or_measured_exactly() {
    let mut rng = SmallRng::seed_from_u64(2);
    let sizes = [0, 1, 1, 2, 3, 1 << 20, isize::MAX as usize, usize::MAX];
    let steps = [0, 0, 1, -1, 1 << 30, isize::MAX / 8, isize::MAX, isize::MIN];
    for _ in 0..20_000 {
        let shape = [(); 3].map(|()| sizes[rng.random_range(0..8_usize)]);
        let strides = [(); 3].map(|()| steps[rng.random_range(0..8_usize)]);
        let offset = sizes[rng.random_range(0..8_usize)];
        let Ok(layout) = Layout::strided(DType::I64, &shape, &strides, offset) else { continue };
        let reach = |a: usize| (shape[a] as i128 - 1) * strides[a].max(0) as i128;
        let bytes = || 8 * (offset as i128 + (0..3).map(reach).sum::<i128>() + 1);
        assert_eq!(layout.byte_len() as i128, if layout.is_empty() { 0 } else { bytes() });
        let last = layout.narrow(0, shape[0].saturating_sub(1), shape[0].min(1)).unwrap();
        assert!(last.byte_len() <= layout.byte_len());
        assert!(ViewMut::placeholder(layout).is_err() || layout.len() <= layout.byte_len());
    }
}

#[test]
fn bad_layouts_name_their_fault() {
    let layout = Layout::new(DType::F32, &[2, 3]).unwrap();
    assert_eq!(layout.strides(), [3, 1]);
    assert_refused(Layout::new(DType::F32, &[1; 5]), "more than 4 axes");
    assert_refused(Layout::new(DType::F32, &[usize::MAX, 2]), "address space");
    assert_refused(Layout::strided(DType::F32, &[2, 2], &[1], 0), "has strides [1]");
    assert_refused(Layout::strided(DType::F32, &[3], &[-1], 1), "reach element -1");
    assert_refused(layout.transpose(0, 2), "no axis 2");
    assert_refused(layout.narrow(1, 2, 2), "leave axis 1");
    assert_refused(layout.narrow(1, usize::MAX, 2), "leave axis 1");
}

#[test]
fn bad_views_name_their_fault() {
    let layout = Layout::new(DType::F32, &[2]).unwrap();
    assert_refused(View::from_slice(&[0.0_f32; 5], &[2, 3]), "6 elements, but 5");
    assert_refused(View::strided(&[0_i32; 2], layout), "the slice of i32");
    let bytes: &[u8] = bytemuck::cast_slice(&[0_u32; 3]);
    assert_refused(View::from_bytes(&bytes[1..], layout), "not aligned for f32");
    assert_refused(View::new(&FarMemory { bytes: 7, alignment: 4 }, layout), "needs 8 bytes");
    assert_refused(View::new(&FarMemory { bytes: 8, alignment: 2 }, layout), "not aligned");
    let repeated = Layout::strided(DType::F32, &[2], &[0], 0).unwrap();
    assert_refused(ViewMut::strided(&mut [0.0_f32; 2], repeated), "overlaps");
}

#[test]
fn writes_reach_only_their_element() {
    let mut values = [0.0_f32; 6];
    let view = ViewMut::from_slice(&mut values, &[2, 3]).unwrap();
    view.transpose(0, 1).unwrap().narrow(0, 1, 2).unwrap().set([0, 0, 0, 1], 7.0);
    assert_eq!(values, [0.0, 0.0, 0.0, 0.0, 7.0, 0.0]);
}

#[test]
#[should_panic(expected = "has no element")]
fn a_read_outside_the_shape_panics() {
    View::from_slice(&[0.0_f32; 6], &[2, 3]).unwrap().get([0, 0, 0, 3]);
}

#[test]
fn tensors_round_trip_and_refuse_another_type() {
    let backend = Spy::with_workspace(0).1;
    let tensor = Tensor::from_f32(&backend, DType::BF16, &[1.0, -2.5, 257.0], &[3]).unwrap();
    assert_eq!(tensor.to_f32().wait().unwrap(), [1.0, -2.5, 256.0]);
    assert_eq!(tensor.to_vec::<bf16>().wait().unwrap()[1], bf16::from_f32(-2.5));
    assert_refused(tensor.to_vec::<f32>().wait(), "bf16 was read as f32");

    let empty = Tensor::zeros(&backend, DType::F32, &[0, 3]).unwrap();
    assert_eq!(empty.to_f32().wait().unwrap(), []);
    let huge = Tensor::zeros(&backend, DType::Bool, &[isize::MAX as usize]);
    assert!(matches!(huge, Err(Error::OutOfMemory { .. })));
}
