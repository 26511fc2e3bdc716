// FROZEN: this file stands for code that others have written against a release. Never edit it; if
// it stops passing, the change is what is wrong. See docs/compatibility.md.

//! Models trained with seeded masks and tables, which need the same choices from every release.

use attn_kit::heads::HeadTable;
use attn_kit::masks::{BlockList, big_bird};
use attn_kit::{Pattern, Result, SparseMask};

/// A word for each row of an 8 x 8 grid of blocks, with `#` for a kept one.
fn blocks(mask: Box<dyn SparseMask>) -> Result<String> {
    let picture = Pattern::of(mask, [1, 1, 32, 32])?.draw(0, 0, [8, 8])?;
    let mark = |&share: &f64| if share > 0.5 { '#' } else { '.' };
    let rows = picture.shares().chunks(8).map(|row| row.iter().map(mark).collect::<String>());
    Ok(rows.collect::<Vec<_>>().join(" "))
}

#[test]
fn a_seed_keeps_its_blocks() -> Result<()> {
    assert_eq!(
        blocks(Box::new(BlockList::random([32, 32], [4, 4], 0.25, 7)))?,
        "..##.... ..#..#.. #....#.. .#...#.. ....#.#. ....##.. .##..... .....##."
    );
    assert_eq!(
        blocks(Box::new(big_bird(32, 4, 1, 0, 2, 7)))?,
        "######## ###..#.. #.#..##. ##.#.#.. #...#.## #..###.. ###...#. #....###"
    );
    Ok(())
}

#[test]
fn a_seed_keeps_its_shuffle() -> Result<()> {
    let table: HeadTable = "0+1 0+2 0+3\n0+4 0+5 0+6".parse()?;
    assert_eq!(table.shuffled(7), "0+2 0+6 0+1\n0+3 0+5 0+4".parse()?);
    Ok(())
}
