//! Draws the gallery of docs/masks.md: `cargo run -p attn-sparse --example gallery`.

use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};

use attn_api::SparseMask;
use attn_sparse::Pattern;
use attn_sparse::masks::*;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The gallery is everything after this line of the page.
const MARK: &str = "<!-- Drawn by `cargo run -p attn-sparse --example gallery`. -->\n";
const LEN: usize = 64;

/// Each mask's name, its source, and its pattern for that many queries.
macro_rules! exhibits {
    ($($name:literal, $queries:expr => $mask:expr;)*) => {
        [$(($name, stringify!($mask), Pattern::of($mask, [1, 1, $queries, LEN])?)),*]
    };
}

/// The gallery's files, with what each should hold.
fn files() -> Result<Vec<(PathBuf, String)>> {
    let parents: Vec<_> = (0..31_usize).map(|node| node.checked_sub(1).map(|n| n / 2)).collect();
    let exhibits = exhibits! {
        "causal", LEN => Causal;
        "sliding-window", LEN => SlidingWindow::causal(12);
        "chunked", LEN => Causal.and(Chunked::new(16));
        "prefix-lm", LEN => PrefixLm::new(24);
        "documents", LEN => Causal.and(Documents::from_lengths(&[22, 6, 36]));
        "streaming", LEN => Streaming::new(4, 12);
        "dilated", LEN => SlidingWindow::new(18, 18).and(Dilated::new(3));
        "longformer", LEN => longformer(4, &[0, 1, 40]);
        "big-bird", LEN => big_bird(64, 4, 1, 1, 2, 7);
        "image", LEN => Neighbourhood::new([8, 8], [3, 3]);
        "video", LEN => Neighbourhood::new([4, 4, 4], [2, 3, 3]);
        "tree", parents.len() => Tree::new(&parents);
        "blocks", LEN => BlockList::new([64, 64], [32, 8], &[[0, 3], [2, 7]]);
        "random-blocks", LEN => BlockList::random([64, 64], [8, 8], 0.25, 1);
        "left-padding", LEN => Causal.and(KeyRange::new(20, 64));
        "expression", LEN => from_expr(|at| (at.q() ^ at.kv()).lt(24));
        "closure", LEN => from_fn([64, 64], |row, key| row & key == key);
    };

    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs");
    let page = read(&docs.join("masks.md"))?;
    let (prose, _) = page.split_once(MARK).ok_or("masks.md lacks the gallery's mark")?;
    let mut page = format!("{prose}{MARK}\n| Mask | Density | Picture |\n|---|---|---|\n");
    let mut files = Vec::new();
    for (name, source, pattern) in exhibits {
        let (source, image) = (source.replace('|', "\\|"), format!("gallery/{name}.svg"));
        let percent = 100.0 * pattern.density();
        page += &format!("| `{source}` | {percent:.1}% | ![{name}]({image}) |\n");
        files.push((docs.join(image), pattern.draw(0, 0, [LEN; 2])?.to_svg()));
    }
    files.push((docs.join("masks.md"), page));
    Ok(files)
}

/// Git may have checked the file out with Windows line ends.
fn read(path: &Path) -> Result<String> {
    Ok(fs::read_to_string(path)?.replace("\r\n", "\n"))
}

fn main() -> Result<()> {
    for (path, text) in files()? {
        fs::write(&path, text)?;
        println!("wrote {}", path.display());
    }
    Ok(())
}

#[test]
fn the_gallery_is_fresh() -> Result<()> {
    for (path, text) in files()? {
        assert!(read(&path)? == text, "{} is stale: run this example", path.display());
    }
    Ok(())
}
