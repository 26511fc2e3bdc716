//! Tests of the suite itself, on a backend that they emulate.

mod calibration;
mod cases;
mod emulated;
mod faults;
mod files;
mod random;
mod reports;
