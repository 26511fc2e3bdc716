//! Tests of attn-sparse through its public items, in one binary so that it is linked once.

mod classifier;
mod heads;
mod key_schedule;
mod masks;
mod patterns;
mod random_mask;
mod scheduler;
mod scores;
mod support;
