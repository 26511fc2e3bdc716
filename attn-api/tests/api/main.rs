//! Tests of attn-api through its public items, in one binary so that it is linked once.

mod backward;
mod band;
mod derivatives;
mod dropout;
mod expressions;
mod fusion;
mod layouts;
mod operations;
mod plans;
mod printing;
mod registry;
mod serving;
mod support;
mod validation;
