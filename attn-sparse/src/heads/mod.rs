//! Head sparsity: some heads see only the first and the nearby tokens, and some are off.
//!
//! A [`Calibration`] measures a model's heads, a [`Solver`] turns that into a [`HeadTable`], and
//! each layer [applies](HeadTable::apply) its row. [`Savings`] estimates the gain, and a [`Meter`]
//! counts it while caching the plans.

mod calibration;
mod meter;
mod mode;
mod solver;
mod table;
mod time;
mod work;

pub use calibration::{Calibration, HeadErrors, Measure};
pub use meter::{Meter, Statistics};
pub use mode::{HeadMode, Workload};
pub use solver::Solver;
pub use table::HeadTable;
pub use work::{Savings, Work};
