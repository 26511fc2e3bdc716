//! Compiled kernels on disk. A file is a checksum and then a cubin, and appears whole or not at all.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::Duration;
use std::{env, fs};

use attn_api::Result;
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

/// The end of a file's name until it is whole.
const DRAFT: &str = ".kernel-draft";
/// No live process takes this long to write one.
const ABANDONED: Duration = Duration::from_secs(3600);

pub(crate) struct DiskCache {
    folder: Option<PathBuf>,
    /// Drafts are looked for at the first write alone, since that lists the whole folder.
    swept: Once,
}

/// A file name's stem that differs whenever any of the parts does.
pub(crate) fn key(parts: &[&str]) -> String {
    Sha256::digest(parts.join("\0"))[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// It covers the key, so that one kernel's file is never taken for another's.
fn checksum(key: &str, cubin: &[u8]) -> [u8; 32] {
    Sha256::new().chain_update(key).chain_update(cubin).finalize().into()
}

/// A process that is killed while it writes leaves its draft behind.
fn remove_abandoned_drafts(folder: &Path) {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    for draft in entries.filter(|entry| entry.file_name().to_string_lossy().ends_with(DRAFT)) {
        let written = draft.metadata().and_then(|metadata| metadata.modified());
        if written.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > ABANDONED)) {
            let _ = fs::remove_file(draft.path());
        }
    }
}

impl DiskCache {
    fn new(folder: Option<PathBuf>) -> Self {
        Self { folder, swept: Once::new() }
    }

    pub(crate) fn from_environment() -> Self {
        let chosen = env::var_os("ATTN_CACHE_DIR").filter(|folder| !folder.is_empty());
        Self::new(chosen.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("attn-kit"))))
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
            self.swept.call_once(|| remove_abandoned_drafts(folder));
            let mut file = NamedTempFile::with_suffix_in(DRAFT, folder)?;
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
    use std::process::{Command, Stdio};
    use std::thread;
    use std::time::SystemTime;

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
        let cache = DiskCache::new(Some(folder.path().join("new")));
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

    const KEYS: [&str; 4] = ["a", "b", "c", "d"];
    const FOLDER: &str = "ATTN_TEST_CACHE_TO_FILL";

    /// Long enough that a process can be caught while it writes one.
    fn large(key: &str) -> Vec<u8> {
        key.repeat(1 << 19).into_bytes()
    }

    fn drafts(folder: &Path) -> Vec<PathBuf> {
        let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        paths.filter(|path| path.to_string_lossy().ends_with(DRAFT)).collect()
    }

    #[test]
    fn two_processes_fill_one_cache_and_one_is_killed_while_it_writes() {
        if let Some(folder) = env::var_os(FOLDER) {
            let cache = DiskCache::new(Some(folder.into()));
            return KEYS.iter().for_each(|key| {
                assert!(cache.get_or_compile(key, || Ok(large(key))) == Ok(large(key)));
            });
        }
        let name = thread::current().name().unwrap().to_owned();
        let start = |folder: &Path| {
            let mut command = Command::new(env::current_exe().unwrap());
            command
                .args([&name, "--exact"])
                .env(FOLDER, folder)
                .stdout(Stdio::null())
                .spawn()
                .unwrap()
        };
        // Until the kill lands between a draft's creation and its rename.
        let mut attempts = (0..200).map(|_| tempfile::tempdir().unwrap());
        let folder = attempts.find(|folder| {
            let (mut victim, mut survivor) = (start(folder.path()), start(folder.path()));
            while drafts(folder.path()).is_empty() && victim.try_wait().unwrap().is_none() {
                thread::yield_now();
            }
            victim.kill().and_then(|()| victim.wait()).unwrap();
            assert!(survivor.wait().unwrap().success());
            !drafts(folder.path()).is_empty()
        });
        let folder = folder.expect("no process was caught writing");

        let cache = DiskCache::new(Some(folder.path().into()));
        for key in KEYS {
            assert!(cache.get_or_compile(key, || panic!("`{key}` is missing")) == Ok(large(key)));
        }
        assert!(compiles(&cache, "while the draft is fresh") && drafts(folder.path()).len() == 1);
        let draft = fs::File::options().write(true).open(&drafts(folder.path())[0]).unwrap();
        draft.set_modified(SystemTime::now() - 2 * ABANDONED).unwrap();
        let cache = DiskCache::new(cache.folder);
        assert!(compiles(&cache, "once it is old") && drafts(folder.path()).is_empty());
    }

    #[test]
    fn an_unwritable_folder_still_gives_the_kernel() {
        let file = NamedTempFile::new().unwrap();
        for folder in [Some(file.path().join("inside-a-file")), None] {
            let cache = DiskCache::new(folder);
            assert!(compiles(&cache, "a") && compiles(&cache, "a"));
        }
    }
}
