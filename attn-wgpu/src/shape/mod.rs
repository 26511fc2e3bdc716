//! Picks a kernel family, and the sizes that its loop is compiled with.

pub(crate) mod backward;
pub(crate) mod cooperative;
pub(crate) mod teams;

use attn_api::backend::Problem;
use attn_api::{DType, Hints, Result};

use crate::capabilities::Capabilities;
use crate::{unsupported, unusable_hint};

const COOPERATIVE: &str = "cooperative";
const SUBGROUP: &str = "subgroup";
const CORE: &str = "core";

/// The head sizes up to which K, V and their gradients fit in a subgroup's registers: with room for
/// expressions and folded heads, and with none.
const ROOMY_FEATURES: usize = 96;
const MOST_FUSED_FEATURES: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Loop {
    Cooperative { is_half: bool },
    Tiled,
    Decode,
}

/// What a main loop works out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Gives {
    /// The forward pass's. All the others are gradients.
    Output,
    Queries,
    KeysAndValues,
    Keys,
    Values,
    /// Of one tensor that the score change reads.
    Tensor,
}

impl Gives {
    /// Whether it holds keys and streams rows past them, and not the reverse.
    pub(crate) fn holds_keys(self) -> bool {
        matches!(self, Self::KeysAndValues | Self::Keys | Self::Values)
    }

    /// Whether it has weighted sums with `D` features, and whether with `Dv`.
    pub(crate) fn sums(self) -> [bool; 2] {
        match self {
            Self::Queries | Self::Keys => [true, false],
            Self::Output | Self::Values => [false, true],
            Self::KeysAndValues => [true, true],
            Self::Tensor => [false, false],
        }
    }
}

/// A main loop with all its sizes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    pub(crate) family: &'static str,
    pub(crate) main_loop: Loop,
    pub(crate) gives: Gives,
    /// The positions that a workgroup holds, and those that it streams in one step.
    pub(crate) held: usize,
    pub(crate) streamed: usize,
    pub(crate) threads: usize,
    /// The features in one load.
    pub(crate) piece: usize,
    /// Whether no load reaches past a tensor's last feature.
    pub(crate) reads_whole_pieces: bool,
    /// The workgroups that share an item's features. Each of them computes the scores again.
    pub(crate) slices: usize,
    pub(crate) shared_memory: usize,
    /// Whether to write the least code, and not the fastest. A software driver spends seconds
    /// compiling a GPU's kernel, and the time grows with each memory access in it.
    pub(crate) is_compact: bool,
    /// The constants and conditions that only this loop has.
    pub(crate) sizes: Vec<(&'static str, usize)>,
    pub(crate) flags: Vec<(&'static str, bool)>,
}

impl Shape {
    /// Whether dK and dV fit in its registers together, beside the keys and values if it keeps those.
    pub(crate) fn fuses_well(&self, problem: &Problem) -> bool {
        let size = problem.head_size().max(problem.value_size());
        let is_plain = problem.group_size() == 1 && problem.programs().count() == 0;
        let most = if is_plain { MOST_FUSED_FEATURES } else { ROOMY_FEATURES };
        self.main_loop == Loop::Tiled || self.is_compact || size <= most
    }

    pub(crate) fn reason(&self) -> &'static str {
        match self.main_loop {
            Loop::Cooperative { is_half: true } => "products on f16 cooperative matrices",
            Loop::Cooperative { is_half: false } => "products on f32 cooperative matrices",
            Loop::Tiled => "products tiled in registers",
            Loop::Decode => "few rows, so keys and values stream through registers",
        }
    }
}

/// What a shape depends on in a problem.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Demand {
    pub(crate) dtype: DType,
    pub(crate) head_size: usize,
    pub(crate) value_size: usize,
    pub(crate) is_quantised: bool,
    pub(crate) gives: Gives,
    /// The most positions that one item could hold: for rows, all that share a key and value head.
    pub(crate) held: usize,
}

impl Demand {
    pub(crate) fn of(problem: &Problem, gives: Gives) -> Self {
        let rows = problem.longest_rows() * problem.group_size();
        Self {
            dtype: problem.dtype(),
            head_size: problem.head_size(),
            value_size: problem.value_size(),
            is_quantised: problem.kv_scales().is_some(),
            gives,
            held: if gives.holds_keys() { problem.longest_kv_len() } else { rows },
        }
    }

    /// Whether the keys are too wide for a tile of matrices to hold many, as those of MLA are.
    fn is_latent(self) -> bool {
        self.head_size > 512
    }

    /// The features of each weighted sum.
    pub(crate) fn summed_sizes(self) -> impl Iterator<Item = usize> {
        let sizes = [self.head_size, self.value_size].into_iter().zip(self.gives.sums());
        sizes.filter_map(|(size, is_summed)| is_summed.then_some(size))
    }

    /// The workgroups that it takes, if each has `slice` features of every sum.
    fn slices(self, slice: usize) -> usize {
        self.summed_sizes().max().unwrap_or(1).div_ceil(slice)
    }

    /// The features in the widest load, which is of 16 bytes or two quads.
    fn widest_piece(&self) -> usize {
        if self.dtype == DType::F32 { 4 } else { 8 }
    }
}

pub(crate) fn families(device: &Capabilities) -> Vec<&'static str> {
    let cooperative = (!device.matrices.is_empty()).then_some(COOPERATIVE);
    let subgroup = device.subgroup_widths.is_some().then_some(SUBGROUP);
    cooperative.into_iter().chain(subgroup).chain([CORE]).collect()
}

/// Every shape that can run the problem on this device, the fastest first.
pub(crate) fn candidates(device: &Capabilities, demand: Demand) -> Vec<Shape> {
    let widths = device.subgroup_widths.as_ref();
    let by_subgroups = widths.map(|widths| teams::shapes(device, demand, Some(*widths.start())));
    // With more than four rows, streaming is bound by arithmetic, and matrices overtake it.
    let streams_best =
        |shape: &Shape| shape.main_loop == Loop::Decode && (demand.held <= 4 || demand.is_latent());
    let (decode, others): (Vec<_>, Vec<_>) =
        by_subgroups.into_iter().flatten().partition(streams_best);
    let on_matrices = match demand.gives {
        Gives::Output => cooperative::shapes(device, demand),
        _ => backward::shapes(device, demand),
    };
    let mut shapes = [decode, on_matrices, others].concat();
    shapes.extend(teams::shapes(device, demand, None));

    let limits = &device.limits;
    let threads =
        limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
    shapes.iter_mut().for_each(|shape| shape.is_compact = device.is_software());
    shapes.retain(|shape| {
        shape.threads <= threads as usize
            && shape.shared_memory <= limits.max_compute_workgroup_storage_size as usize
    });
    shapes
}

pub(crate) fn choose(device: &Capabilities, demand: Demand, hints: &Hints) -> Result<Shape> {
    let mut shapes = candidates(device, demand);
    if shapes.is_empty() {
        return Err(unsupported("this device's limits on a workgroup, which no kernel fits"));
    }
    if let Some(family) = hints.family() {
        shapes.retain(|shape| shape.family == family);
        let families = families(device);
        if !families.contains(&family) {
            let listed = families.join(", ");
            return Err(unusable_hint(format!(
                "this device has no family `{family}`, only {listed}"
            )));
        } else if shapes.is_empty() {
            let (dtype, size) = (demand.dtype, demand.head_size);
            let reason = format!(
                "on this device, `{family}` has no kernel for {dtype} with heads of {size}"
            );
            return Err(unusable_hint(reason));
        }
    }
    if let Some(bytes) = hints.shared_memory() {
        let least = shapes.iter().map(|shape| shape.shared_memory).min().unwrap_or(0);
        shapes.retain(|shape| shape.shared_memory <= bytes);
        if shapes.is_empty() {
            let reason =
                format!("the smallest kernel needs {least} bytes of shared memory, not {bytes}");
            return Err(unusable_hint(reason));
        }
    }
    // In the backward pass, the hint is for the kernel of dQ.
    let tile = hints.tile().filter(|_| matches!(demand.gives, Gives::Output | Gives::Queries));
    let Some((rows, keys)) = tile else { return Ok(shapes.swap_remove(0)) };
    let chosen = shapes.iter().find(|shape| (shape.held, shape.streamed) == (rows, keys));
    chosen.cloned().ok_or_else(|| {
        let tiles: std::collections::BTreeSet<_> =
            shapes.iter().map(|s| (s.held, s.streamed)).collect();
        unusable_hint(format!("there is no tile of {rows} x {keys} here, only {tiles:?}"))
    })
}
