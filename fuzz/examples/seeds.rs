//! Writes the first inputs of each target to `corpus/`.

use std::collections::HashMap;
use std::error::Error;
use std::fs;
use std::path::Path;

use attn_kit_fuzz::RECIPE;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn write(target: &str, inputs: impl IntoIterator<Item = Vec<u8>>) -> Result<()> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    fs::create_dir_all(&folder)?;
    for (index, input) in inputs.into_iter().enumerate() {
        fs::write(folder.join(format!("seed-{index}")), input)?;
    }
    Ok(())
}

/// Bytes low enough to choose ordinary sizes.
fn choices(seed: u32) -> Vec<u8> {
    let scrambled = |index: u32| (seed * 400 + index).wrapping_mul(0x9e37_79b9).wrapping_pow(3);
    (0..400).map(|index| ((scrambled(index) >> 16) % 200) as u8).collect()
}

fn case(names: &[&str]) -> Result<Vec<u8>> {
    let values = 0.5_f32.to_le_bytes().repeat(4);
    let view = |name| match name {
        "mask" => TensorView::new(Dtype::BOOL, vec![2, 2], &[1, 0, 1, 1]),
        "kv_len" | "q_offset" => TensorView::new(Dtype::I32, vec![1], &[1, 0, 0, 0]),
        "alibi" | "sinks" => TensorView::new(Dtype::F32, vec![1], &values[..4]),
        _ => TensorView::new(Dtype::F32, vec![1, 1, 2, 2], &values),
    };
    let views = ["q", "k", "v"].iter().chain(names).map(|&name| Ok((name, view(name)?)));
    let options = [("causal", "True"), ("scale", "1e-1"), ("window_left", "3"), ("softcap", "9")];
    let options = HashMap::from(options.map(|(name, text)| (name.into(), text.into())));
    Ok(safetensors::serialize(views.collect::<Result<Vec<_>>>()?, Some(options))?)
}

fn main() -> Result<()> {
    write("problem", (0..200).map(choices))?;

    let files = [
        case(&["out"])?,
        case(&["mask", "kv_len", "q_offset", "alibi", "out"])?,
        case(&["bias", "sinks", "d_out", "dq", "d_bias"])?,
    ];
    let recipes = (0..100).map(|seed| [vec![RECIPE], choices(seed)].concat());
    write("case_file", files.into_iter().chain(recipes))?;

    let profile = include_str!("../../src/profile/version-1.json");
    let wide = "\u{feff}".encode_utf16().chain(profile.encode_utf16()).flat_map(u16::to_le_bytes);
    let packed: String = profile.lines().map(str::trim).collect();
    write("profile", [profile.into(), packed.into(), wide.collect()])
}
