//! Each thread's working memory. It is kept between calls, so a warm call touches no fresh pages.

use std::cell::Cell;

use bytemuck::{Pod, Zeroable};

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct CacheLine([f32; 16]);

// SAFETY: it is 64 bytes of floats, with no padding.
unsafe impl Zeroable for CacheLine {}
// SAFETY: as above.
unsafe impl Pod for CacheLine {}

thread_local! {
    static MEMORY: Cell<Vec<CacheLine>> = const { Cell::new(Vec::new()) };
}

/// Lends `work` buffers of these lengths, which start on cache lines and hold anything.
pub(crate) fn with_buffers<V: Pod, const N: usize>(
    lens: [usize; N],
    work: impl FnOnce([&mut [V]; N]),
) {
    let mut memory = take(lens.iter().map(|&len| lines::<V>(len)).sum());
    let mut rest = &mut memory[..];
    work(lens.map(|len| split_off(&mut rest, len)));
    keep(memory);
}

fn lines<V>(len: usize) -> usize {
    (len * size_of::<V>()).div_ceil(size_of::<CacheLine>())
}

fn take(lines: usize) -> Vec<CacheLine> {
    let memory = MEMORY.try_with(Cell::take).unwrap_or_default();
    if memory.len() < lines { vec![CacheLine::zeroed(); lines] } else { memory }
}

#[inline(never)]
fn split_off<'a, V: Pod>(rest: &mut &'a mut [CacheLine], len: usize) -> &'a mut [V] {
    let buffer = rest.split_off_mut(..lines::<V>(len)).expect("the lengths were summed");
    &mut bytemuck::cast_slice_mut(buffer)[..len]
}

fn keep(memory: Vec<CacheLine>) {
    // A thread that is shutting down has nowhere to keep it.
    _ = MEMORY.try_with(|kept| kept.set(memory));
}
