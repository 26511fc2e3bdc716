//! Loading a model from the Hugging Face hub or from a folder.

mod device;

use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result};
use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use serde::de::DeserializeOwned;
use tokenizers::Tokenizer;

pub use device::DeviceName;

/// A folder, or else a name on the hub.
pub struct ModelFiles<'a>(pub &'a str);

impl ModelFiles<'_> {
    pub fn config<T: DeserializeOwned>(&self) -> Result<T> {
        self.read("config.json", |path| Ok(serde_json::from_slice(&std::fs::read(path)?)?))
    }

    /// The tokenizer, without any padding or truncation that was saved with it.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        self.read("tokenizer.json", |path| {
            let mut tokenizer = Tokenizer::from_file(path).map_err(Error::from_boxed)?;
            tokenizer.with_padding(None).with_truncation(None).map_err(Error::from_boxed)?;
            Ok(tokenizer)
        })
    }

    /// The weights. Models built from them share their memory.
    pub fn weights(&self, dtype: DType, device: &Device) -> Result<VarBuilder<'static>> {
        self.read("model.safetensors", |path| {
            let mut tensors = candle_core::safetensors::load(path, device)?;
            for tensor in tensors.values_mut() {
                *tensor = tensor.to_dtype(dtype)?;
            }
            Ok(VarBuilder::from_tensors(tensors, dtype, device))
        })
    }

    fn read<T>(&self, file: &str, parse: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
        let parsed = self.path(file).and_then(|path| parse(&path));
        parsed.with_context(|| format!("cannot load {file} of {}", self.0))
    }

    fn path(&self, file: &str) -> Result<PathBuf> {
        if Path::new(self.0).is_dir() {
            return Ok(Path::new(self.0).join(file));
        }
        let (owner, name) = hf_hub::split_id(self.0);
        let repository = hf_hub::HFClientSync::new()?.model(owner, name);
        let download = repository.download_file().filename(file).send();
        download.context("it is not a folder, and the hub did not give the file")
    }
}
