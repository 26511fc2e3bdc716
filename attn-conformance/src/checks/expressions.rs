//! The expression language means on a backend what `Program::evaluate` says.

use std::sync::Arc;

use attn_api::DType::{self, BF16, F8E4M3, F16};
use attn_api::backend::Problem;
use attn_api::expr::{Coords, F32, Slot, Table};
use attn_api::{Layout, SparseMask, View};
use attn_sparse::masks::from_expr;

use super::build::{D, noise, random, single, tensor};
use super::probes::counting;
use super::recipe::{Recipe, STEPS};
use super::{Checks, Procedure};
use crate::case::ScoreChange;
use crate::mask_check::{lowered_keeps, point};
use crate::storage::Storage;
use crate::{Case, HostTensor, Position, Result};

/// A lowered case with the tensors that its programs read. These checks alone judge by it.
struct Evaluator {
    problem: Problem,
    tensors: Vec<(HostTensor, Layout)>,
}

impl Evaluator {
    fn new(case: &Case) -> Result<Self> {
        let attention = case.attention();
        let (problem, views) = case.lower(&attention)?;
        let owner = |view: &View<'_>| {
            let mut tensors = attention.tensors().map(|(_, tensor)| tensor);
            let owner = tensors.find(|tensor| tensor.view().host_ptr() == view.host_ptr());
            (owner.expect("each view is of a bound tensor").clone(), view.layout())
        };
        Ok(Self { problem, tensors: views.iter().map(owner).collect() })
    }

    fn views(&self) -> Vec<View<'_>> {
        let views =
            self.tensors.iter().map(|(tensor, layout)| View::from_bytes(tensor.bytes(), *layout));
        views.map(|view| view.expect("the layout came from this tensor")).collect()
    }
}

impl Case {
    /// Adds the case's only score change.
    fn evaluated_score(
        mut self,
        change: impl for<'t> FnOnce(F32<'t>, Coords<'t>) -> F32<'t>,
    ) -> Result<Self> {
        self.traced = self.traced.score(change);
        let evaluator = Evaluator::new(&self)?;
        self.score_changes.push(ScoreChange::new(move |score, at| {
            let program = evaluator.problem.score().expect("a score change was added");
            let at = point(&evaluator.problem, at);
            f32::from_bits(program.evaluate(score as f32, &at, &evaluator.views()).to_bits()).into()
        }));
        Ok(self)
    }

    fn evaluated_mask(mut self, mask: impl SparseMask) -> Result<Self> {
        self.traced = self.traced.mask(mask);
        let evaluator = Evaluator::new(&self)?;
        let keeps = move |at| lowered_keeps(&evaluator.problem, &evaluator.views(), at);
        self.predicates.push(Arc::new(keeps));
        Ok(self)
    }

    pub(super) fn bind<T>(mut self, slot: &Slot<T>, tensor: HostTensor) -> Self {
        self.traced = self.traced.bind(slot, tensor);
        self
    }
}

pub(super) fn add(checks: &mut Checks) {
    random_programs(checks);
    floats(checks);
    slots(checks);
    changes_in_order(checks);
}

/// Every coordinate differs from the others somewhere.
fn varied(dtype: DType) -> Result<Case> {
    let case = random([2, 4, 2, 21, 190, D], dtype)?;
    Ok(case.q_lens(&[21, 9]).kv_lens(&[190, 70]).q_offsets(&[60, -3]))
}

fn random_programs(checks: &mut Checks) {
    // Each step is in one score change and one mask. Longer programs compile slowly.
    const SHARES: usize = 3;
    for share in 0..SHARES {
        let recipe = move |seed| Recipe::new(seed as u64, (share..STEPS).step_by(SHARES));
        let score = move |t| varied(t)?.evaluated_score(|s, at| recipe(share).change(s, at));
        checks.add(format!("expression/random/score_{share}"), score).in_turn(share).splits(&[2]);
        let mask = move |t| varied(t)?.evaluated_mask(recipe(SHARES + share));
        checks.add(format!("expression/random/mask_{share}"), mask).in_turn(share + 2).splits(&[2]);
    }
    let edges =
        |t| random(single(26, 13), t)?.evaluated_score(|s, at| Recipe::on_edges().change(s, at));
    checks.add("expression/integer_edges", edges).only(&[F16]);
}

fn floats(checks: &mut Checks) {
    let functions = |t| {
        varied(t)?.evaluated_score(|s, at| {
            let distance = (at.q() - at.kv()).to_f32().abs();
            let by_score = s.tanh() * 2.0 + (s.min(1.0) * 0.5).exp() + (s * s + 1.0).sqrt();
            by_score / (distance * 0.01 + 1.0) - (distance + 1.0).ln() + 1.0 / (s.abs() + 2.0)
        })
    };
    checks.add("expression/functions", functions).only(&[DType::F32, BF16]);

    // What the language defines beyond IEEE 754: NaN wins a minimum, and a conversion saturates.
    let edges = |t| {
        let values = [f32::NAN, f32::INFINITY, -f32::INFINITY, 3e9, -3e9, -2.5, 2.5, -0.5, 7.0];
        let table = Table::new(values);
        random(single(9, 9), t)?.evaluated_score(|s, at| {
            let (x, y) = (table.at(at.row()), table.at(at.kv()));
            let levels =
                [x.min(y), x.max(y), y.floor(), -y].map(|value| (value.to_i32() % 11).to_f32());
            s + levels[0] * 0.3 - levels[1] * 0.2 + levels[2] * 0.1 + levels[3] * 0.15
        })
    };
    checks.add("expression/float_edges", edges).only(&[DType::F32]);
}

/// Tensors of every type and rank, read at indices that leave them on both sides.
fn slots(checks: &mut Checks) {
    let floats = |t| {
        let [a, b, c, d] = [(); 4].map(|()| Slot::<f32>::new());
        let case = varied(t)?
            .bind(&a, noise(DType::F32, &[50], 1.0)?)
            .bind(&b, noise(F16, &[3, 100], 1.0)?)
            .bind(&c, noise(BF16, &[2, 7, 5], 1.0)?)
            .bind(&d, noise(F8E4M3, &[2, 4, 21, 190], 1.0)?);
        case.evaluated_score(|s, at| {
            let by_row = c.at([at.batch(), at.row() - 4, at.kv_head()]).abs() * 0.5;
            let by_key = b.at([at.head(), at.kv() - 20]);
            s * by_row + a.at([at.kv() - at.q()]) + by_key + d.for_score(at)
        })
    };
    checks.add("expression/slots/floats", floats).only(&[BF16]).small();

    let integers = |t| {
        let (a, b, c) = (Slot::<i32>::new(), Slot::<i32>::new(), Slot::<bool>::new());
        let case = varied(t)?
            .bind(&a, noise(DType::I32, &[60], 50.0)?)
            .bind(&b, wide_integers(&[4, 33])?)
            .bind(&c, odd_truths(&[190])?)
            .stored(&["bound to a slot"], Storage::Reversed(3));
        case.evaluated_score(|s, at| {
            let index = a.at([at.kv() - at.row()]);
            s + (index % 3 + b.at([at.head(), index]) + c.at([at.kv()]).to_i32()).to_f32()
        })
    };
    checks.add("expression/slots/integers", integers).only(&[F16]).small();

    let truths = |t| {
        let [a, b, c] = [(); 3].map(|()| Slot::<bool>::new());
        let case = varied(t)?
            .bind(&a, tensor(DType::I32, &[21, 1], |[.., row, _]| (row % 3 * 256) as f32)?)
            .bind(&b, wide_integers(&[150])?)
            .bind(&c, odd_truths(&[4, 1, 190])?);
        case.evaluated_mask(from_expr(move |at| {
            a.for_score(at) ^ b.at([at.kv()]) ^ c.for_score(at)
        }))
    };
    checks.add("expression/slots/truths", truths).only(&[DType::F32, F8E4M3]).small();
}

/// i64 values whose low and high words are each sometimes zero.
fn wide_integers(shape: &[usize]) -> Result<HostTensor> {
    HostTensor::filled(DType::I64, shape, |bytes| {
        for (index, element) in (0_i64..).zip(bytemuck::cast_slice_mut::<_, i64>(bytes)) {
            *element = ((index % 2) << 32) + index % 3 - 1;
        }
    })
}

/// Booleans whose true bytes are not all 1.
fn odd_truths(shape: &[usize]) -> Result<HostTensor> {
    HostTensor::filled(DType::Bool, shape, |bytes| {
        bytes.iter_mut().zip([0, 1, 2, 0, 128, 255, 0].iter().cycle()).for_each(|(to, &b)| *to = b);
    })
}

/// These are judged by plain Rust, so they also test the order of the changes.
fn changes_in_order(checks: &mut Checks) {
    let ordered = |t| {
        let case = varied(t)?.softcap(3.0).alibi(&[0.02, 0.0, -0.01, 0.05]);
        let case = case.score(|s, _| s * 1.5, |s, _| s * 1.5);
        Ok(case.score(|s, _| s.max(-1.0), |s, _| s.max(-1.0)).window(100, 5))
    };
    checks.add("expression/order", ordered).only(&[F16]);

    // A constant gives the padding, and every hidden key, a finite score.
    let constant = |t| {
        let case = counting([2, 1, 1, 70, 131, D], t, 1)?.kv_lens(&[131, 3]).causal();
        case.score(|_, at| at.parameter(2.0), |_, _| 2.0).with_garbage()
    };
    checks.add("padding/constant_score", constant).splits(&[2]).only(&[DType::F32, BF16]);

    let hiding = |t| {
        let is_kept = |at: Position| at.kv % 5 != 0 && at.row != 3 && at.kv > 140;
        Ok(random(single(20, 300), t)?.score(
            |s, at| {
                s.when((at.kv() % 5).ne(0) & at.row().ne(3) & at.kv().gt(140), f32::NEG_INFINITY)
            },
            move |s, at| if is_kept(at) { s } else { f64::NEG_INFINITY },
        ))
    };
    checks.add("expression/hides_keys", hiding).splits(&[2]).only(&[BF16]);

    fn stretched(case: Case, by: f32) -> Case {
        let case = Case { traced: attn_api::Attention::new(), score_changes: Vec::new(), ..case };
        case.score(move |s, _| s * by, move |s, _| s * f64::from(by))
    }
    // It has the structure of a negative scale, and so shares that check's kernel.
    let reused =
        checks.add("plan_reuse/parameter", |t| Ok(stretched(random(single(70, 200), t)?, 2.0)));
    reused.procedure(Procedure::AfterOther(|case| stretched(case, 0.1))).only(&[DType::F32, BF16]);
}
