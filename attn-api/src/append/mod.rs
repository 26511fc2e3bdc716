//! Writing new keys and values into pools of pages.

pub(crate) mod problem;
pub(crate) mod rope;

use std::sync::Arc;

use crate::backend::operation::{OperationPlan, Views};
use crate::backend::validate::{ALL_AXES, WIDE_FLOATS, expect, four_axes, row_scales};
use crate::internal::try_with_capacity;
use crate::{AttentionBackend, DType, Error, Result, Rope, View, ViewMut, limits};
use problem::{AppendProblem, RowWrite};

/// Where one step's new tokens go, and how they are rotated on the way.
#[derive(Clone, Debug)]
#[must_use]
pub struct Append {
    slots: Arc<[u32]>,
    rope: Option<(Rope, Arc<[usize]>)>,
}

impl Append {
    /// The slot of a padding token, whose key and value are not stored.
    pub const SKIP: u32 = u32::MAX;

    /// Sends each token to its slot, `page * page_size + place in the page`. No two may be equal.
    pub fn new(slots: &[u32]) -> Self {
        Self { slots: slots.into(), rope: None }
    }

    /// Rotates each token's keys, and its queries if they are given, to its position.
    pub fn rope(mut self, rope: &Rope, positions: &[usize]) -> Self {
        self.rope = Some((rope.clone(), positions.into()));
        self
    }

    /// Plans and runs in one call. On a GPU the work is enqueued.
    pub fn run(
        &self,
        backend: &Arc<dyn AttentionBackend>,
        tensors: AppendTensors<'_>,
    ) -> Result<()> {
        let (writes, views) = tensors.checked(self.rope.is_some())?;
        OperationPlan::new(backend, &self.problem(writes.into())?, &views)?.run(views)
    }

    /// Prepares the append for every layer of a model. The tensors are not touched, and may be
    /// placeholders.
    pub fn plan(
        &self,
        backend: &Arc<dyn AttentionBackend>,
        tensors: AppendTensors<'_>,
    ) -> Result<AppendPlan> {
        let (writes, views) = tensors.checked(self.rope.is_some())?;
        OperationPlan::new(backend, &self.problem(writes.into())?, &views).map(AppendPlan)
    }

    fn problem(&self, writes: Arc<[RowWrite]>) -> Result<AppendProblem> {
        let [batch, _, len, features] = writes[0].source.shape();
        let [pages, _, page_size, _] = writes[0].target.shape();
        let count = |option, given: usize| match batch * len {
            tokens if tokens == given => Ok(()),
            tokens => Err(Error::option(option, format!("{given} values for {tokens} tokens"))),
        };
        count("slots", self.slots.len())?;
        limits::check("the number of slots in a pool", pages * page_size, limits::MAX_LENGTH)?;
        check_slots(&self.slots, pages * page_size)?;
        let rotation = self.rope.as_ref().map(|(rope, positions)| {
            count("positions", positions.len())?;
            rope.at(positions, features)
        });
        Ok(AppendProblem { writes, slots: self.slots.clone(), rotation: rotation.transpose()? })
    }
}

fn check_slots(slots: &[u32], pool: usize) -> Result<()> {
    let mut used = try_with_capacity(slots.len())?;
    used.extend(slots.iter().copied().filter(|&slot| slot != Append::SKIP));
    used.sort_unstable();
    if let Some(last) = used.last().filter(|&&last| last as usize >= pool) {
        return Err(Error::option("slots", format!("slot {last} is past the pool's {pool} slots")));
    }
    match used.windows(2).find(|pair| pair[0] == pair[1]) {
        Some(pair) => Err(Error::option("slots", format!("slot {} is written twice", pair[0]))),
        None => Ok(()),
    }
}

/// An [`Append`] with its slots and rotations on the device, which the layers of a model share.
#[derive(Debug)]
pub struct AppendPlan(OperationPlan<AppendProblem>);

impl AppendPlan {
    /// Appends, or on a GPU enqueues the append. The tensors' layouts must be as planned.
    pub fn run(&mut self, tensors: AppendTensors<'_>) -> Result<()> {
        self.0.run(tensors.checked(self.0.problem().rotation.is_some())?.1)
    }

    /// Takes new slots and positions for as many tokens. On CUDA a captured graph of this plan's
    /// runs stays valid. After an error the plan is as it was.
    pub fn update(&mut self, append: &Append) -> Result<()> {
        let problem = append.problem(self.0.problem().writes.clone())?;
        let turned = |problem: &AppendProblem| {
            problem.rotation().map(|turn| (turn.pairing(), turn.start(), turn.width()))
        };
        if turned(&problem) != turned(self.0.problem()) {
            return Err(Error::PlanMismatch { what: "which features it rotates".into() });
        }
        self.0.update(problem)
    }
}

/// The keys or the values of every page, `[pages, heads, page size, features]`, for writing.
#[derive(Debug)]
pub struct Pool<'a> {
    rows: ViewMut<'a>,
    scales: Scales<'a>,
}

#[derive(Debug)]
enum Scales<'a> {
    None,
    Computed(ViewMut<'a>),
    Fixed(View<'a>),
}

impl<'a> Pool<'a> {
    /// A pool of f32, f16 or bf16.
    pub fn new(rows: ViewMut<'a>) -> Self {
        Self { rows, scales: Scales::None }
    }

    /// A pool of fp8 or int8, in which each new row gets a scale that fits its largest value. The
    /// scales are f32, `[pages, heads, page size, 1]`.
    pub fn quantised(rows: ViewMut<'a>, scales: ViewMut<'a>) -> Self {
        Self { rows, scales: Scales::Computed(scales) }
    }

    /// A pool of fp8 or int8 with given scales above 0, which broadcast to that shape. Values that
    /// are too large for them saturate.
    pub fn with_fixed_scales(rows: ViewMut<'a>, scales: View<'a>) -> Self {
        Self { rows, scales: Scales::Fixed(scales) }
    }

    /// `names` are those of the pool, of computed scales and of fixed ones.
    fn checked(
        self,
        names: [&'static str; 3],
        shape: [usize; 4],
        (source_name, source): (&'static str, View<'a>),
        views: &mut Views<'a>,
    ) -> Result<RowWrite> {
        let (layout, [name, computed, fixed]) = (self.rows.layout(), names);
        let is_plain = matches!(self.scales, Scales::None);
        if is_plain && layout.dtype().largest_code().is_some() {
            return Err(Error::tensor(
                name,
                format!("it is {}, but has no scales", layout.dtype()),
            ));
        }
        expect(
            name,
            &layout,
            if is_plain { WIDE_FLOATS } else { &[DType::F8E4M3, DType::I8] },
            &shape,
        )?;
        let source = views.read(source_name, source.spread(ALL_AXES));
        let target = views.write(name, self.rows.spread(ALL_AXES));
        let computes_scales = matches!(self.scales, Scales::Computed(_));
        let scales = match self.scales {
            Scales::None => None,
            Scales::Computed(scales) => {
                expect(
                    computed,
                    &scales.layout(),
                    &[DType::F32],
                    &[shape[0], shape[1], shape[2], 1],
                )?;
                Some(views.write(computed, scales.spread(ALL_AXES)))
            }
            Scales::Fixed(scales) => Some(views.read(fixed, row_scales(fixed, &scales, &layout)?)),
        };
        Ok(RowWrite { source, target, scales, computes_scales, is_pooled: true, is_rotated: false })
    }
}

/// The inputs and outputs of an [`Append`]. New rows are `[B, heads, L, features]` in f32, f16 or
/// bf16, and their tokens are counted along `L` first.
#[derive(Debug)]
#[must_use]
pub struct AppendTensors<'a> {
    keys: (View<'a>, Pool<'a>),
    values: Option<(View<'a>, Pool<'a>)>,
    queries: Option<(View<'a>, ViewMut<'a>)>,
}

impl<'a> AppendTensors<'a> {
    /// New keys, and their pool. That is all that a latent cache stores.
    pub fn new(k: View<'a>, pool: Pool<'a>) -> Self {
        Self { keys: (k, pool), values: None, queries: None }
    }

    /// New values, and their pool.
    pub fn values(mut self, v: View<'a>, pool: Pool<'a>) -> Self {
        self.values = Some((v, pool));
        self
    }

    /// The same tokens' queries, to be rotated as the keys are.
    pub fn queries(mut self, q: View<'a>, rotated: ViewMut<'a>) -> Self {
        self.queries = Some((q, rotated));
        self
    }

    fn checked(self, is_rotated: bool) -> Result<(Vec<RowWrite>, Views<'a>)> {
        let (k, pool) = self.keys;
        let [batch, heads, len, features] = four_axes("k", &k.layout())?;
        let [pages, _, page_size, _] = four_axes("k_pool", &pool.rows.layout())?;
        let check_source = |name, view: &View<'_>, heads: usize, features| {
            expect(name, &view.layout(), WIDE_FLOATS, &[batch, heads, len, features])?;
            limits::check("the number of features", features, limits::MAX_ROW_SIZE)?;
            limits::check("the number of new rows", batch * heads * len, limits::MAX_ROWS)
        };
        check_source("k", &k, heads, features)?;
        let mut views = Views::default();
        let names = ["k_pool", "k_scales", "fixed k_scales"];
        let keys =
            pool.checked(names, [pages, heads, page_size, features], ("k", k), &mut views)?;
        let mut writes = vec![RowWrite { is_rotated, ..keys }];
        if let Some((v, pool)) = self.values {
            let [.., features] = four_axes("v", &v.layout())?;
            check_source("v", &v, heads, features)?;
            let names = ["v_pool", "v_scales", "fixed v_scales"];
            writes.push(pool.checked(
                names,
                [pages, heads, page_size, features],
                ("v", v),
                &mut views,
            )?);
        }
        if let Some((q, rotated)) = self.queries {
            let [_, heads, ..] = four_axes("q", &q.layout())?;
            check_source("q", &q, heads, features)?;
            check_source("rotated q", &rotated.as_view(), heads, features)?;
            writes.push(RowWrite {
                source: views.read("q", q.spread(ALL_AXES)),
                target: views.write("rotated q", rotated.spread(ALL_AXES)),
                scales: None,
                computes_scales: false,
                is_pooled: false,
                is_rotated,
            });
        }
        Ok((writes, views))
    }
}
