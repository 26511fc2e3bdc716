//! Case files: one problem, and perhaps its results, as safetensors.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use attn_api::DType;
use attn_api::internal::check_room;
use safetensors::tensor::{Metadata, TensorInfo, TensorView};

use super::header::{self, VERSION};
use super::random::check_size;
use super::stored::{Parsed, Stored, whole};
use crate::{Case, Error, HostTensor, Result};

const TENSORS: [&str; 18] = [
    "q",
    "k",
    "v",
    "bias",
    "mask",
    "kv_len",
    "q_offset",
    "alibi",
    "sinks",
    "active_heads",
    "d_out",
    "out",
    "lse",
    "dq",
    "dk",
    "dv",
    "d_bias",
    "d_sinks",
];
const OPTIONS: [&str; 5] = ["scale", "softcap", "window_left", "window_right", "causal"];
/// Each with the tensor that it is the gradient of.
const GRADIENTS: [(&str, &str); 5] =
    [("dq", "q"), ("dk", "k"), ("dv", "v"), ("d_bias", "bias"), ("d_sinks", "sinks")];

/// The `.safetensors` files in a folder, sorted by name, or `path` itself if it is a file. A folder
/// with none is an error, so that checking it cannot pass by doing nothing.
pub fn case_files(path: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
    let path = path.as_ref();
    if !fs::metadata(path).map_err(Error::io(path))?.is_dir() {
        return Ok(vec![path.into()]);
    }
    let entries = fs::read_dir(path).and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> = entries.map_err(Error::io(path))?;
    files.retain(|file| file.extension().is_some_and(|e| e.eq_ignore_ascii_case("safetensors")));
    // macOS leaves such a companion beside each file in an archive or on a foreign disk.
    files
        .retain(|file| !file.file_name().unwrap_or_default().as_encoded_bytes().starts_with(b"._"));
    files.sort();
    if files.is_empty() {
        let reason = "the folder holds no .safetensors file".into();
        return Err(Error::InvalidFile { path: path.into(), reason });
    }
    Ok(files)
}

impl Case {
    /// Reads a case file, and checks that it describes a valid problem.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let invalid = |reason| Error::InvalidFile { path: path.into(), reason };
        let read = fs::File::open(path).and_then(|file| header::read(file, check_header));
        let (header, data) = read.map_err(Error::io(path))?.map_err(invalid)?;
        // Converted tensors may be wider than they were saved.
        check_room(data.len(), 4)?;
        parse(&header, &data).map_err(invalid)
    }
}

/// What can be refused before the data is read.
fn check_header(header: &Metadata) -> Parsed<()> {
    let version = header.metadata().as_ref().and_then(|texts| texts.get("version"));
    if let Some(text) = version.filter(|text| text.trim().parse() != Ok(VERSION)) {
        return Err(format!(
            "its `version` is {text:?}, but this attn-kit reads {VERSION}; update it for a later one"
        ));
    }
    for (name, info) in BTreeMap::from_iter(header.tensors()) {
        check_tensor_name(&name)?;
        if let ("q" | "k" | "v", Ok(shape)) = (&*name, info.shape[..].try_into()) {
            check_size(DType::F32, shape).map_err(|error| format!("`{name}`: {error}"))?;
        }
    }
    Ok(())
}

fn parse(header: &Metadata, data: &[u8]) -> Parsed<Case> {
    let tensor = |name| {
        let TensorInfo { dtype, shape, data_offsets: (start, end) } = header.info(name)?;
        let view = TensorView::new(*dtype, shape.clone(), &data[*start..*end]);
        Some(Stored { name, view: view.expect("the header was checked against the data") })
    };
    let input = |name| tensor(name).ok_or_else(|| format!("it has no tensor `{name}`"))?.input();
    let mut case = Case::new(input("q")?, input("k")?, input("v")?);
    let validate = |case: &Case| case.problem().map_err(|error| error.to_string());
    validate(&case).map_err(|reason| case.with_notes_on_shapes(reason))?;

    let ([batch, heads, ..], keys) = (case.q.four_axes(), case.k.shape()[2]);
    case.saved_sinks_shape = tensor("sinks").map(|sinks| sinks.view.shape().into());
    let options = &mut case.options;
    options.bias = tensor("bias").map(|bias| bias.floats(bias.view.shape())).transpose()?;
    options.mask = tensor("mask").map(|mask| mask.truths()).transpose()?;
    options.sinks = tensor("sinks").map(|sinks| sinks.per_head(heads)).transpose()?;
    options.alibi = tensor("alibi").map(|a| a.per_head(heads)).transpose()?.map(|a| a.to_f32());
    options.active_heads = tensor("active_heads").map(|t| t.head_flags(heads)).transpose()?;
    options.q_offsets = tensor("q_offset").map(|t| t.per_sequence(batch)).transpose()?;
    if let Some(lens) = tensor("kv_len") {
        let length = |len: i64| match usize::try_from(len) {
            Ok(len) if len <= keys => Ok(len),
            Ok(_) => Err(format!("`kv_len` has length {len}, but `k` holds {keys} keys")),
            Err(_) => Err(format!("`kv_len` holds {len}, below 0")),
        };
        let lens: Vec<usize> =
            lens.per_sequence(batch)?.into_iter().map(length).collect::<Parsed<_>>()?;
        // With no keys, a few bytes can describe millions of sequences.
        options.kv_lens = (keys > 0).then(|| lens.into_iter().cycle().take(batch).collect());
    }
    for (name, text) in header.metadata().iter().flatten().collect::<BTreeMap<_, _>>() {
        case = with_option(case, name, text.trim())?;
    }
    validate(&case)?;

    let out_shape = case.out_shape();
    for (name, shape) in [("out", &out_shape[..]), ("lse", &out_shape[..3])] {
        let Some(stored) = tensor(name) else { continue };
        case.expected.push((name, stored.shaped(shape)?));
    }
    if let Some(stored) = tensor("d_out") {
        // Autograd would round it to the output's type too.
        let d_out = stored.shaped(&out_shape)?;
        let rounded = HostTensor::generate(case.out_dtype, &out_shape, |n| d_out.value(n) as f32);
        case.options.d_out = Some(rounded.map_err(|error| format!("`d_out`: {error}"))?);
    }
    for (name, of) in GRADIENTS {
        let Some(stored) = tensor(name) else { continue };
        let needed =
            |other| tensor(other).ok_or_else(|| format!("it has `{name}`, but no `{other}`"));
        let (_, input) = (needed("d_out")?, needed(of)?);
        let expected = match of {
            "sinks" => stored.per_head(heads)?,
            _ => stored.shaped(input.view.shape())?,
        };
        case.expected.push((name, expected));
    }
    Ok(case)
}

fn check_tensor_name(name: &str) -> Parsed<()> {
    Err(match name {
        _ if TENSORS.contains(&name) => return Ok(()),
        _ if OPTIONS.contains(&name) => {
            format!("`{name}` is saved as a tensor, but belongs in the metadata, as text")
        }
        _ => format!("unknown tensor `{}`; known: {}", name.escape_debug(), TENSORS.join(", ")),
    })
}

fn with_option(case: Case, name: &str, text: &str) -> Parsed<Case> {
    let number = || text.parse::<f64>().map_err(|_| format!("`{name}` is {text:?}, not a number"));
    Ok(match name {
        "format" | "version" => case,
        _ if TENSORS.contains(&name) => {
            return Err(format!("`{name}` is in the metadata, but must be saved as a tensor"));
        }
        // What Python's `str` and `json.dumps` make of an option that is off.
        _ if OPTIONS.contains(&name) && matches!(text, "None" | "null") => case,
        "scale" => case.scale(number()? as f32),
        "softcap" => case.softcap(number()? as f32),
        "window_left" => case.window_left(whole(name, number()?)?),
        "window_right" => case.window_right(whole(name, number()?)?),
        "causal" => match text.to_ascii_lowercase().as_str() {
            "true" | "1" => case.causal(),
            "false" | "0" => case,
            _ => return Err(format!("`causal` is {text:?}, not true or false")),
        },
        _ => {
            let (name, known) = (name.escape_debug(), OPTIONS.join(", "));
            return Err(format!("unknown option `{name}`; known: {known}"));
        }
    })
}
