//! Tests of the CPU backend.

mod random_problems;
