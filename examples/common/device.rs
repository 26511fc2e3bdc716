//! The examples' `--device` flag.

use anyhow::{Context, Result};
use candle_core::Device;
use clap::ValueEnum;

#[derive(Clone, Copy, ValueEnum)]
pub enum DeviceName {
    Cpu,
    Cuda,
}

impl DeviceName {
    pub fn open(self) -> Result<Device> {
        match self {
            Self::Cpu => Ok(Device::Cpu),
            Self::Cuda => {
                Device::new_cuda(0).context("CUDA needs a GPU and `--features candle-cuda`")
            }
        }
    }
}
