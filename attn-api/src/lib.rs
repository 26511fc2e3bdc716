//! The problem description, expression language and backend contract of attn-kit.
//!
//! An [`Attention`] holds the options, [`Tensors`] holds the data, and an [`AttentionBackend`]
//! does the work. [`Attention::run`] does it in one call; [`Attention::plan`] prepares a [`Plan`]
//! that many calls share. [`Attention::backward`] computes [`Gradients`].
//!
//! For serving, a [`KvCache`] owns pages of keys and values. An engine with its own allocator uses
//! [`PageTables`], [`Append`] and [`copy_pages`] instead.
//!
//! Masks and score changes are written with the handles in [`expr`]. Backend authors also read
//! [`backend`] and [`ir`].

mod append;
mod attention;
pub mod backend;
mod cache;
mod copy;
mod costs;
mod dtype;
mod error;
pub mod expr;

mod gradients;
mod hints;
#[doc(hidden)]
pub mod internal;
pub mod ir;
mod layout;
pub mod limits;
mod mask;
mod memory;
mod merge;
mod pages;
mod plan;
mod plan_cache;
pub mod registry;
mod tensor;
mod tensors;
mod view;

pub use append::rope::{Pairing, Rope};
pub use append::{Append, AppendPlan, AppendTensors, Pool};
pub use attention::Attention;
pub use backend::contract::AttentionBackend;
pub use backend::features::{Feature, Features};
pub use cache::{CacheConfig, KvCache, SequenceId, Step};
pub use copy::{CopyPlan, PageCopy, copy_pages};
pub use dtype::{DType, Element, F8E4M3, WritableElement};
pub use error::{Error, Result};
pub use gradients::Gradients;
pub use half::{bf16, f16};
pub use hints::{Capacity, Choice, Hints};
pub use layout::Layout;
pub use mask::{CombinedMask, Coverage, Region, SparseMask};
pub use memory::{Memory, Readback};
pub use merge::{MergePlan, MergeTensors, merge};
pub use pages::PageTables;
pub use plan::Plan;
pub use plan_cache::PlanCache;
pub use tensor::Tensor;
pub use tensors::Tensors;
pub use view::{View, ViewMut};
