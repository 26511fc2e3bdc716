//! The operations beside attention.

mod append;
mod copy;
mod merge;

pub(crate) use append::append;
pub(crate) use copy::copy_pages;
pub(crate) use merge::merge;
