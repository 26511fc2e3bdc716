//! Reads a safetensors file from its header on, so that a wrong one is never read whole.

use std::io::{self, Read};

use safetensors::tensor::Metadata;

use super::stored::Parsed;

/// The version of the case format.
pub(super) const VERSION: u32 = 1;
/// A case's header takes about 2 KiB, and that of a model's weights well under this.
const MOST_HEADER_BYTES: u64 = 4 << 20;

/// How the files start that get saved or fetched by mistake.
const MISTAKES: [(&[u8], &str); 7] = [
    (
        b"PK\x03\x04",
        "a zip archive, as torch.save and numpy.savez write; use safetensors' save_file",
    ),
    (b"\x93NUMPY", "one array from numpy.save; use safetensors' save_file"),
    (b"\x80", "a pickle; use safetensors' save_file"),
    (b"\x1f\x8b", "compressed with gzip; unpack it"),
    (b"version ", "a Git LFS pointer; run `git lfs pull`"),
    (b"<", "a web page; download the raw file"),
    (b"{", "JSON text; use safetensors' save_file"),
];

/// The header and the data, once `check` has accepted the header.
pub(super) fn read(
    mut file: impl Read,
    check: impl FnOnce(&Metadata) -> Parsed<()>,
) -> io::Result<Parsed<(Metadata, Vec<u8>)>> {
    let mut next = |most: u64| {
        let mut bytes = Vec::new();
        file.by_ref().take(most).read_to_end(&mut bytes).map(|_| bytes)
    };
    let damaged = |how: &str| Ok(Err(format!("it is not a whole safetensors file: {how}")));
    let start = next(8)?;
    let len = start[..].try_into().map(u64::from_le_bytes);
    let Some(len) = len.ok().filter(|len| (1..=MOST_HEADER_BYTES).contains(len)) else {
        return match MISTAKES.iter().find(|(magic, _)| start.starts_with(magic)) {
            Some((_, mistake)) => Ok(Err(format!("it is not a safetensors file, but {mistake}"))),
            None if start.len() < 8 => damaged(&format!("it has {} bytes", start.len())),
            None => damaged("it does not start with the length of a header"),
        };
    };
    let text = next(len)?;
    if (text.len() as u64) < len {
        return damaged("it is cut short inside its header");
    }
    let header: Metadata = match serde_json::from_slice(&text) {
        Ok(header) => header,
        Err(error) => return damaged(&format!("its header is damaged ({error})")),
    };
    if let Err(reason) = check(&header) {
        return Ok(Err(reason));
    }
    let wanted = header.data_len();
    let data = next((wanted as u64).saturating_add(1))?;
    match data.len() {
        found if found < wanted => {
            damaged(&format!("it is cut short, at {found} of {wanted} bytes of data"))
        }
        found if found > wanted => {
            damaged("bytes follow its last tensor, as after a transfer in text mode")
        }
        _ => Ok(Ok((header, data))),
    }
}
