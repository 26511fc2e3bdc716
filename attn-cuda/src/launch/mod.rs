//! Plans a selected kernel on a device, and puts its runs on a stream.

pub(crate) mod approximate;
mod arguments;
pub(crate) mod backward;
mod block_mask;
pub(crate) mod cache;
pub(crate) mod forward;
mod lists;
mod part;
pub(crate) mod queue;
mod splitting;
mod tensor_maps;
mod work;
