use attn_api::SparseMask;
use attn_api::backend::Problem;
use attn_api::expr::{Bool, Coords};
use attn_api::ir::{Point, Scalar};
use attn_api::limits::{MAX_LENGTH, MAX_OPERATIONS};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::support::{Options, mask, problem};

const SHAPE: [usize; 5] = [1, 1, 1, 9, 12];
const FORMS: usize = 10;

/// A comparison that may or may not bound `j - p`, written once for handles and once for numbers.
#[derive(Clone, Copy, Debug)]
struct Bound(usize, i32);

impl SparseMask for Bound {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        let (p, j, n) = (at.q(), at.kv(), self.1);
        match self.0 {
            0 => j.le(p + n),
            1 => (p - j).lt(n),
            2 => (j + n).gt(p),
            3 => (p - j).abs().le(n),
            4 => (j - p + n).abs().lt(4),
            5 => (-j).ge(n - p),
            6 => (j + p).le(n),
            7 => (j - p).abs().gt(n),
            8 => (j - p + n + n).le(0),
            _ => j.le(at.row() + n),
        }
    }
}

impl Bound {
    fn holds(self, p: i32, row: i32, j: i32) -> bool {
        let n = self.1;
        match self.0 {
            0 => j <= p.wrapping_add(n),
            1 => p - j < n,
            2 => j.wrapping_add(n) > p,
            3 => (p - j).abs() <= n,
            4 => (j - p).wrapping_add(n).wrapping_abs() < 4,
            5 => -j >= n.wrapping_sub(p),
            6 => j + p <= n,
            7 => (j - p).abs() > n,
            8 => (j - p).wrapping_add(n).wrapping_add(n) <= 0,
            _ => j <= row.wrapping_add(n),
        }
    }
}

fn keeps(problem: &Problem, row: usize, key: usize) -> bool {
    let sequence = problem.sequence(0);
    let at = Point::new(problem, sequence, 0, row, key);
    problem.band().keys(&sequence, row).contains(&key)
        && problem.mask().is_none_or(|mask| mask.evaluate(0.0, &at, &[]) == Scalar::Bool(true))
}

#[test]
#[cfg(target_pointer_width = "64")]
fn absorbing_never_changes_what_is_kept() {
    let mut rng = SmallRng::seed_from_u64(3);
    let far = MAX_LENGTH as i32;
    let mut absorbed = 0;
    for _ in 0..4000 {
        let mut near = |centres: &[i32]| {
            centres[rng.random_range(0..centres.len())].wrapping_add(rng.random_range(-5..6))
        };
        let offset = near(&[0, 0, far, -far]).clamp(-far, far);
        let centres = [0, 0, 0, 0, far, -far, 2 * far, 4 * far, -4 * far, i32::MAX, i32::MAX - far];
        let numbers = [(); 3].map(|()| near(&centres));
        let [a, b, c] = numbers.map(|n| Bound(rng.random_range(0..FORMS), n));
        let shape = rng.random_range(0..3);
        let whole = match shape {
            0 => a.and(b).and(c),
            1 => a.and(b.or(c)),
            _ => mask(move |at| {
                let shared = a.keep(at) & b.keep(at);
                shared & (shared ^ c.keep(at))
            })
            .and(a),
        };
        let attention = Options::new().q_offset(offset.into()).mask(whole);
        let problem = problem(&attention, [1, 1, 1, MAX_LENGTH, MAX_LENGTH]).unwrap();
        absorbed += usize::from(!problem.band().is_open());

        let edges = || (0..5).chain(far - 5..far);
        for (row, key) in edges().flat_map(|row| edges().map(move |key| (row, key))) {
            let [x, y, z] = [a, b, c].map(|bound| bound.holds(row + offset, row, key));
            let expected = [x && y && z, x && (y || z), x && y && !z][shape];
            let found = keeps(&problem, row as usize, key as usize);
            assert_eq!(found, expected, "{shape} {a:?} {b:?} {c:?} {offset} {row} {key}");
        }
    }
    assert!(absorbed > 1000);
}

#[test]
fn a_users_window_becomes_the_built_in_one() {
    let lowered = |attention: Options| {
        let problem = problem(&attention, SHAPE).unwrap();
        assert!(problem.mask().is_none());
        problem.band()
    };
    let new = Options::new;
    assert_eq!(lowered(new().mask(Bound(0, 0))), lowered(new().causal()));
    assert_eq!(lowered(new().mask(Bound(3, 2))), lowered(new().window(2, 2)));
    assert_eq!(lowered(new().mask(Bound(1, 4)).causal()), lowered(new().window(3, 0)));
    assert!(lowered(new().mask(Bound(3, i32::MAX))).is_open());
    assert!(lowered(new().window(i64::MAX, i64::MAX)).is_open());
}

#[test]
fn the_band_follows_each_offset() {
    let keys = |attention: Options, row| {
        let problem = problem(&attention, SHAPE).unwrap();
        problem.band().keys(&problem.sequence(0), row)
    };
    assert_eq!(keys(Options::new().causal(), 0), 0..4);
    assert_eq!(keys(Options::new().causal().q_offset(0), 0), 0..1);
    assert_eq!(keys(Options::new().window(2, 1).kv_lens(&[10]), 8), 7..10);
    assert!(keys(Options::new().causal().q_offset(-3), 2).is_empty());
}

#[test]
fn a_mask_at_the_size_limit_is_still_absorbed() {
    let full = mask(|at| {
        let odd = (0..MAX_OPERATIONS - 7).fold(at.kv().ne(at.q()), |keep, _| !keep);
        (at.kv().le(at.q()) & odd) & at.kv().eq(at.q())
    });
    let problem = problem(&Options::new().mask(full), SHAPE).unwrap();
    assert_eq!(problem.band().upper(), 0);
    assert!(keeps(&problem, 0, 3) && !keeps(&problem, 0, 2));
}
