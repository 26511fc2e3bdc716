//! Compiled kernels on disk. A file is a checksum and then a cubin, and appears whole or not at all.

use std::io::{self, Write};
use std::path::PathBuf;
use std::{env, fs};

use attn_api::Result;
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

pub(crate) struct DiskCache {
    folder: Option<PathBuf>,
}

/// A file name's stem that differs whenever any of the parts does.
pub(crate) fn key(parts: &[&str]) -> String {
    Sha256::digest(parts.join("\0"))[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// It covers the key, so that one kernel's file is never taken for another's.
fn checksum(key: &str, cubin: &[u8]) -> [u8; 32] {
    Sha256::new().chain_update(key).chain_update(cubin).finalize().into()
}

impl DiskCache {
    pub(crate) fn from_environment() -> Self {
        let chosen = env::var_os("ATTN_CACHE_DIR").filter(|folder| !folder.is_empty());
        Self {
            folder: chosen.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("attn-kit"))),
        }
    }

    pub(crate) fn get_or_compile(
        &self,
        key: &str,
        compile: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        let Some(folder) = &self.folder else { return compile() };
        let path = folder.join(format!("{key}.kernel"));
        let stored = fs::read(&path).unwrap_or_default();
        if let Some((sum, cubin)) = stored.split_first_chunk()
            && *sum == checksum(key, cubin)
        {
            return Ok(cubin.to_vec());
        }

        let cubin = compile()?;
        let store = || -> io::Result<()> {
            fs::create_dir_all(folder)?;
            let mut file = NamedTempFile::new_in(folder)?;
            file.write_all(&checksum(key, &cubin))?;
            file.write_all(&cubin)?;
            file.persist(path)?;
            Ok(())
        };
        // A cache that cannot be written only costs the next process a compile.
        let _ = store();
        Ok(cubin)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether asking for `key` had to compile.
    fn compiles(cache: &DiskCache, key: &str) -> bool {
        let mut compiled = false;
        let cubin = cache.get_or_compile(key, || {
            compiled = true;
            Ok(key.repeat(40).into_bytes())
        });
        assert_eq!(cubin, Ok(key.repeat(40).into_bytes()));
        compiled
    }

    #[test]
    fn a_damaged_file_costs_one_compile() {
        let folder = tempfile::tempdir().unwrap();
        let cache = DiskCache { folder: Some(folder.path().join("new")) };
        assert!(compiles(&cache, "a") && compiles(&cache, "b") && !compiles(&cache, "a"));

        let path = folder.path().join("new/a.kernel");
        let whole = fs::read(&path).unwrap();
        let mut flipped = whole.clone();
        flipped[50] ^= 1;
        let another = fs::read(folder.path().join("new/b.kernel")).unwrap();
        for damaged in [&[][..], &whole[..20], &whole[..whole.len() - 1], &flipped, &another] {
            fs::write(&path, damaged).unwrap();
            assert!(compiles(&cache, "a") && !compiles(&cache, "a"));
        }
        assert_eq!(fs::read_dir(folder.path().join("new")).unwrap().count(), 2);
    }

    #[test]
    fn an_unwritable_folder_still_gives_the_kernel() {
        let file = NamedTempFile::new().unwrap();
        for folder in [Some(file.path().join("inside-a-file")), None] {
            let cache = DiskCache { folder };
            assert!(compiles(&cache, "a") && compiles(&cache, "a"));
        }
    }
}
