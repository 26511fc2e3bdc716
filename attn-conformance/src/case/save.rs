//! Writes cases and results as safetensors.

use std::collections::HashMap;
use std::fs;
use std::io::{self, Write};
use std::path::Path;

use attn_api::DType;
use attn_api::internal::check_room;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::header::VERSION;
use super::stored::FLOATS;
use crate::reference::{GradientReference, Reference, Wanted};
use crate::{Case, Error, HostTensor, Outputs, Result};

type Named = Vec<(&'static str, HostTensor)>;

impl Case {
    /// Writes a case file, with the f64 reference's results as its expected values. The file appears
    /// whole or not at all. An option that files lack is an error that names it.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.problem()?;
        self.beyond_files().map_or(Ok(()), |option| Err(Error::Unsavable(option)))?;
        self.check_room_to_judge(true)?;
        let options = &self.options;
        let integers = |values: &[i64]| {
            let bytes = bytemuck::cast_slice(values);
            HostTensor::filled(DType::I64, &[values.len()], |to| to.copy_from_slice(bytes))
        };
        let lens = |lens: &[usize]| integers(&Vec::from_iter(lens.iter().map(|&len| len as i64)));
        let slopes = |slopes: &[f32]| HostTensor::from_f32(DType::F32, slopes, &[slopes.len()]);
        let flags = |flags: &[bool]| {
            HostTensor::generate(DType::Bool, &[flags.len()], |head| u8::from(flags[head]).into())
        };
        let tensors = [
            ("q", Some(self.q.clone())),
            ("k", Some(self.k.clone())),
            ("v", Some(self.v.clone())),
            ("bias", options.bias.clone()),
            ("mask", options.mask.clone()),
            ("sinks", options.sinks.clone()),
            ("d_out", options.d_out.clone()),
            ("kv_len", options.kv_lens.as_deref().map(lens).transpose()?),
            ("q_offset", options.q_offsets.as_deref().map(integers).transpose()?),
            ("alibi", options.alibi.as_deref().map(slopes).transpose()?),
            ("active_heads", options.active_heads.as_deref().map(flags).transpose()?),
        ];
        let tensors = tensors.into_iter().filter_map(|(name, tensor)| Some((name, tensor?)));
        let texts = [
            ("version", Some(VERSION.to_string())),
            ("causal", Some(options.causal.to_string())),
            ("scale", options.scale.map(|scale| scale.to_string())),
            ("softcap", options.softcap.map(|cap| cap.to_string())),
            ("window_left", options.window_left.map(|left| left.to_string())),
            ("window_right", options.window_right.map(|right| right.to_string())),
        ];
        let texts = texts.into_iter().filter_map(|(name, text)| Some((name.into(), text?)));
        let tensors: Named = tensors.chain(self.exact_results()?).collect();
        let tensors = tensors.iter().map(|(name, tensor)| (*name, tensor, tensor.shape()));
        write(path.as_ref(), tensors, Some(texts.collect()))
    }

    /// The first of its options that a case file cannot hold.
    pub(crate) fn beyond_files(&self) -> Option<&'static str> {
        let options = &self.options;
        let all = [
            (self.q.dtype() == DType::F8E4M3, "fp8 inputs"),
            (options.kv_scales.is_some(), "quantised keys"),
            (options.paging.is_some(), "pages"),
            (options.q_bounds.is_some() || options.kv_bounds.is_some(), "a ragged batch"),
            (options.q_lens.is_some(), "query lengths"),
            (options.key_padding.is_some(), "key padding"),
            (!self.predicates.is_empty(), "a mask expression or a block mask"),
            (!self.score_changes.is_empty(), "a score expression"),
            (options.dropout.is_some(), "dropout"),
            (options.is_compact, "a compact output"),
            (options.d_lse.is_some(), "`d_lse`"),
        ];
        all.into_iter().find(|(is_used, _)| *is_used).map(|(_, option)| option)
    }

    /// Of a case with no ragged batch and no compact output, whose reference is so in order.
    fn exact_results(&self) -> Result<Named> {
        let narrowed = |shape: &[usize], wanted: &[Wanted]| {
            HostTensor::generate(DType::F32, shape, |place| wanted[place].value as f32)
        };
        let (reference, shape) = (Reference::whole(self), self.out_shape());
        let (out, lse) =
            (narrowed(&shape, &reference.out)?, narrowed(&shape[..3], &reference.lse)?);
        let mut results = vec![("out", out.clone()), ("lse", lse.clone())];
        if self.has_backward() {
            let gradients = GradientReference::whole(self, &Outputs::forward(out, Some(lse)));
            for (which, tensor) in self.trained() {
                let wanted = Vec::from_iter(gradients.of(which.name()).iter().map(|pair| pair.1));
                results.push((which.name(), narrowed(tensor.shape(), &wanted)?));
            }
        }
        Ok(results)
    }
}

impl Outputs {
    /// Writes `out`, `lse` and any gradients as safetensors. The file appears whole or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let tensors = self.named().map(|(name, tensor)| {
            let shape = self.saved_sinks_shape.as_deref().filter(|_| name == "d_sinks");
            (name, tensor, shape.unwrap_or(tensor.shape()))
        });
        write(path.as_ref(), tensors, None)
    }
}

/// Each tensor comes with its name, and the shape to give it.
fn write<'t>(
    path: &Path,
    tensors: impl Iterator<Item = (&'static str, &'t HostTensor, &'t [usize])>,
    metadata: Option<HashMap<String, String>>,
) -> Result<()> {
    let views = tensors.map(|(name, tensor, shape)| {
        let float = FLOATS.iter().find(|(_, dtype)| *dtype == tensor.dtype());
        let dtype = match tensor.dtype() {
            DType::F8E4M3 => Dtype::F8_E4M3,
            DType::I32 => Dtype::I32,
            DType::I64 => Dtype::I64,
            _ => float.map_or(Dtype::BOOL, |(stored, _)| *stored),
        };
        TensorView::new(dtype, shape.into(), tensor.bytes()).map(|view| (name, view))
    });
    let views: Result<Vec<_>, _> = views.collect();
    check_room(views.iter().flatten().map(|(_, view)| view.data().len()).sum(), 1)?;
    let bytes = views.and_then(|views| safetensors::serialize(views, metadata));
    let written = bytes.map_err(io::Error::other).and_then(|bytes| replace(path, &bytes));
    written.map_err(Error::io(path))
}

fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    // A rename would replace a link or a device itself, not what it stands for.
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let folder = path.parent().filter(|_| !path.exists() || path.is_file());
    let folder = folder.ok_or_else(|| io::Error::other("it is not a regular file"))?;
    let mut file = tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?;
    if let Ok(older) = fs::metadata(&path) {
        file.as_file().set_permissions(older.permissions())?;
    }
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(&path)?;
    Ok(())
}
