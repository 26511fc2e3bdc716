//! Picks a kernel family and its tile for a problem. It needs no device.

mod backward_shapes;
mod classes;
mod costs;
mod decode_shapes;
mod layouts;
mod shapes;

use attn_api::backend::{BackwardProblem, Problem};
use attn_api::{Choice, DType, Error, Hints, Result};
use attn_sparse::schedule::Tiling;

use crate::NAME;
use crate::codegen::Variant;
use crate::compiler::{AMPERE, Architecture, HOPPER};
pub(crate) use backward_shapes::Gives;
pub(crate) use classes::{Share, shares};
pub(crate) use shapes::{SWIZZLED_ROW_BYTES, Shape};

/// A new length must not cost a compile, so of all lengths only two thresholds pick a tile: the most
/// rows that share their keys in decode, and in a short run.
const DECODE_ROWS: usize = 16;
const SHORT_ROWS: usize = 64;

/// What selection knows of a GPU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    pub(crate) architecture: Architecture,
    /// The most shared memory that one block can have.
    pub(crate) shared_bytes: usize,
}

impl Target {
    /// The limits that NVIDIA lists for a compute capability.
    pub(crate) fn typical(architecture: Architecture) -> Self {
        let kibibytes = match architecture {
            70..75 => 96,
            75 => 64,
            80 | 87 => 163,
            90..120 => 227,
            81.. => 99,
            _ => 48,
        };
        Self { architecture, shared_bytes: kibibytes << 10 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Family {
    Wgmma,
    Decode,
    Mma,
    Tf32,
    Plain,
}

impl Family {
    /// Fastest first.
    pub(crate) const ALL: [Self; 5] =
        [Self::Wgmma, Self::Decode, Self::Mma, Self::Tf32, Self::Plain];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Wgmma => "wgmma",
            Self::Decode => "decode",
            Self::Mma => "mma",
            Self::Tf32 => "tf32",
            Self::Plain => "plain",
        }
    }

    pub(crate) fn runs_on(self, architecture: Architecture) -> bool {
        match self {
            Self::Wgmma => architecture == HOPPER,
            Self::Decode | Self::Mma | Self::Tf32 => architecture >= AMPERE,
            Self::Plain => true,
        }
    }

    fn takes(self, dtype: DType) -> bool {
        match self {
            Self::Wgmma | Self::Mma => dtype != DType::F32,
            Self::Decode => matches!(dtype, DType::F16 | DType::BF16),
            Self::Tf32 => dtype == DType::F32,
            Self::Plain => true,
        }
    }
}

pub(crate) struct Selection {
    pub(crate) variant: Variant,
    pub(crate) tiling: Tiling,
    reason: String,
}

impl Selection {
    pub(crate) fn choice(&self) -> Choice {
        let shape = &self.variant.shape;
        let choice = Choice::new(self.variant.family.name(), &*self.reason);
        choice.with_tile(shape.rows, shape.keys).with_shared_memory(shape.shared_bytes)
    }
}

/// A problem, with the kernel of it that is meant.
#[derive(Clone, Copy)]
pub(crate) enum Pass<'a> {
    Forward(&'a Problem),
    Backward(&'a BackwardProblem, Gives),
}

impl<'a> Pass<'a> {
    pub(crate) fn problem(self) -> &'a Problem {
        match self {
            Self::Forward(problem) => problem,
            Self::Backward(problem, _) => problem,
        }
    }

    pub(crate) fn backward(self) -> Option<&'a BackwardProblem> {
        match self {
            Self::Forward(_) => None,
            Self::Backward(problem, _) => Some(problem),
        }
    }
}

/// The kernels of a backward pass, all of one family, in the order that they run.
pub(crate) fn select_backward(
    problem: &BackwardProblem,
    hints: &Hints,
    target: Target,
) -> Result<Vec<Selection>> {
    let first = select(Pass::Backward(problem, Gives::Dq), hints, target)?;
    let later = &backward_shapes::kernels(first.variant.family, problem)[1..];
    let later = later.iter().map(|&gives| select(Pass::Backward(problem, gives), hints, target));
    [Ok(first)].into_iter().chain(later).collect()
}

/// The fastest family that can run the problem within the hints.
pub(crate) fn select(pass: Pass<'_>, hints: &Hints, target: Target) -> Result<Selection> {
    select_for(pass, hints, target, hints.capacity_for(pass.problem()).queries())
}

/// [`select`], for the sequences that have at most this many queries.
fn select_for(
    pass: Pass<'_>,
    hints: &Hints,
    target: Target,
    longest_query: usize,
) -> Result<Selection> {
    let problem = pass.problem();
    crate::backend::features().check(NAME, problem)?;
    let request = Request {
        pass,
        problem,
        hints,
        shared_bytes: hints
            .shared_memory()
            .map_or(target.shared_bytes, |most| most.min(target.shared_bytes)),
        longest_query,
    };
    let is_wanted = |family: &Family| match hints.family() {
        Some(name) => name == family.name(),
        None if *family == Family::Decode && !request.suits_decode() => false,
        None => family.runs_on(target.architecture) && family.takes(problem.dtype()),
    };
    let mut refusals = Vec::new();
    for family in Family::ALL.into_iter().filter(is_wanted) {
        match request.shape(family, target.architecture) {
            Ok(shape) => return Ok(request.selection(family, shape, &refusals)),
            Err(reason) => refusals.push(format!("{} {reason}", family.name())),
        }
    }
    if refusals.is_empty() {
        refusals.push(format!("its families are {}", Family::ALL.map(Family::name).join(", ")));
    }
    Err(Error::UnusableHint { backend: NAME.into(), reason: refusals.join("; ") })
}

struct Request<'a> {
    pass: Pass<'a>,
    problem: &'a Problem,
    hints: &'a Hints,
    shared_bytes: usize,
    longest_query: usize,
}

impl Request<'_> {
    fn shape(&self, family: Family, architecture: Architecture) -> Result<Shape, String> {
        if !family.runs_on(architecture) {
            return Err(format!("does not run on sm_{architecture}"));
        }
        if !family.takes(self.problem.dtype()) {
            return Err(format!("does not take {}", self.problem.dtype()));
        }
        if family == Family::Wgmma {
            layouts::check_bulk_copies(self.pass)?;
            let is_free = self.hints.family().is_none() && self.hints.tile().is_none();
            if is_free && self.pass.backward().is_none() && self.is_decode() {
                return Err("would leave most of its rows idle".into());
            }
        }
        if family == Family::Decode {
            if self.pass.backward().is_some() {
                return Err("has no backward kernel".into());
            }
            layouts::check_vector_rows(self.pass)?;
        }
        let shape = match self.pass {
            Pass::Forward(_) => shapes::choose(family, self),
            Pass::Backward(_, gives) => {
                let choose = |gives| backward_shapes::choose(family, gives, self);
                let mut all = backward_shapes::kernels(family, self.problem).iter();
                choose(gives).filter(|_| all.all(|&other| choose(other).is_some()))
            }
        };
        shape.ok_or_else(|| match self.hints.tile() {
            Some((rows, keys)) => {
                format!("cannot fit a tile of {rows} x {keys} at these head sizes")
            }
            None => format!("does not fit in {} bytes of shared memory", self.shared_bytes),
        })
    }

    /// The rows that share one sequence's keys.
    fn group_rows(&self) -> usize {
        self.longest_query.saturating_mul(self.problem.group_size())
    }

    fn suits_decode(&self) -> bool {
        self.pass.backward().is_none()
            && self.hints.tile().is_none()
            && self.group_rows() <= SHORT_ROWS
    }

    /// Whether there is no expression to evaluate.
    fn is_plain(&self) -> bool {
        self.problem.score().is_none()
            && self.problem.mask().is_none()
            && self.problem.dropout().is_none()
    }

    fn is_decode(&self) -> bool {
        self.group_rows() <= SHORT_ROWS || (self.longest_query <= 32 && !self.wgmma_can_fold())
    }

    /// A bulk copy fetches whole groups, so they must divide a warpgroup's rows.
    fn wgmma_can_fold(&self) -> bool {
        64_usize.is_multiple_of(self.problem.group_size())
    }

    fn selection(&self, family: Family, shape: Shape, refusals: &[String]) -> Selection {
        let problem = self.problem;
        let is_backward = self.pass.backward().is_some();
        let tiling = if is_backward || (family == Family::Wgmma && !self.wgmma_can_fold()) {
            Tiling::new(shape.rows, shape.keys)
        } else if self.longest_query < shape.rows {
            // Whatever the batch's other sequences are like, one head cannot fill these tiles.
            Tiling::folded(shape.rows, shape.keys, problem)
        } else {
            Tiling::fitted(shape.rows, shape.keys, problem, self.hints)
        };
        let reason = match self.hints.family() {
            Some(_) => "asked for by a hint".into(),
            None if refusals.is_empty() => {
                format!("the fastest for {} on this GPU", problem.dtype())
            }
            None => refusals.join("; "),
        };
        let mut variant = Variant::new(self.pass, family, shape, layouts::is_vectorised(self.pass));
        variant.is_updatable = self.hints.capacity().is_some();
        Selection { variant, tiling, reason }
    }
}
