use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use attn_api::{AttentionBackend, Features};
use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

#[derive(Default)]
struct Page {
    /// Each block of code, with the tag on its fence.
    blocks: Vec<(String, String)>,
    links: Vec<String>,
    anchors: Vec<String>,
    /// The rows of each table, the heading first.
    tables: Vec<Vec<Vec<String>>>,
}

impl Page {
    fn read(path: impl AsRef<Path>) -> Self {
        let source = fs::read_to_string(Path::new(ROOT).join(path)).unwrap();
        let (mut page, mut text, mut fence) = (Self::default(), String::new(), String::new());
        let (mut rows, mut cells) = (Vec::new(), Vec::new());
        for event in Parser::new_ext(&source, Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.into_string());
                }
                Event::Start(Tag::CodeBlock(kind)) => {
                    text.clear();
                    fence =
                        if let CodeBlockKind::Fenced(tag) = kind { tag } else { "".into() }.into();
                }
                Event::Start(Tag::Heading { .. } | Tag::TableCell) => text.clear(),
                Event::Text(words) | Event::Code(words) => text += &words,
                Event::End(TagEnd::CodeBlock) => page.blocks.push((fence.clone(), text.clone())),
                Event::End(TagEnd::Heading(_)) => page.anchors.push(anchor(&text)),
                Event::End(TagEnd::TableCell) => cells.push(text.clone()),
                Event::End(TagEnd::TableHead | TagEnd::TableRow) => rows.push(cells.split_off(0)),
                Event::End(TagEnd::Table) => page.tables.push(rows.split_off(0)),
                _ => {}
            }
        }
        page
    }
}

fn anchor(heading: &str) -> String {
    let is_dropped = |letter: char| !letter.is_alphanumeric() && !" -_".contains(letter);
    heading.to_lowercase().replace(is_dropped, "").replace(' ', "-")
}

/// Every page's path from the root.
fn pages() -> Vec<String> {
    let files = fs::read_dir(Path::new(ROOT).join("docs")).unwrap();
    let paths = files.map(|file| format!("docs/{}", file.unwrap().file_name().display()));
    paths.filter(|path| path.ends_with(".md")).chain(["README.md".into()]).collect()
}

#[track_caller]
fn assert_none(faults: &[String]) {
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}

#[test]
fn every_rust_sample_is_a_doctest() {
    let mut faults = Vec::new();
    for path in pages() {
        let is_listed = include_str!("samples.rs").contains(&format!("\"../../{path}\""));
        for (tag, code) in Page::read(&path).blocks {
            let fault = match tag.as_str() {
                "json" | "python" | "sh" | "text" | "toml" => continue,
                "rust" | "rust,no_run" if !is_listed => "its page is not in src/manual/samples.rs",
                "rust" | "rust,no_run" if code.contains("#[test]") => "rustdoc drops a `#[test]`",
                "rust" | "rust,no_run" => continue,
                _ => "its tag may keep it from being compiled",
            };
            faults.push(format!("{path}, ```{tag} {}: {fault}", code.lines().next().unwrap_or("")));
        }
    }
    assert_none(&faults);
}

#[test]
fn every_link_leads_somewhere() {
    let mut faults = Vec::new();
    for path in pages() {
        let here = Path::new(ROOT).join(&path);
        for link in Page::read(&path).links.iter().filter(|link| !link.starts_with("https://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target =
                if file.is_empty() { here.clone() } else { here.parent().unwrap().join(file) };
            let has_anchor = || Page::read(&target).anchors.iter().any(|found| found == anchor);
            if !(target.exists() && (anchor.is_empty() || has_anchor())) {
                faults.push(format!("{path}: {link}"));
            }
        }
    }
    assert_none(&faults);
}

#[test]
fn the_readme_lists_every_page() {
    let links = Page::read("README.md").links;
    let mut missing = pages();
    missing.retain(|path| path != "README.md" && !links.contains(path));
    assert_none(&missing);
}

fn assert_readme_lists(backend: &str, features: &Features) {
    let tables = Page::read("README.md").tables;
    let table = tables.iter().find(|table| table[0][0] == "Feature").unwrap();
    let column = table[0].iter().position(|heading| heading == backend).unwrap();
    let (mut listed, mut head_size) = (BTreeSet::new(), None);
    for row in &table[1..] {
        match (row[0].as_str(), row[column].as_str()) {
            ("the largest head size", size) => head_size = size.parse().ok(),
            (names, "yes") => listed.extend(names.split(", ").map(String::from)),
            (_, cell) => assert_eq!(cell, "no"),
        }
    }
    assert_eq!(listed, features.list().iter().map(ToString::to_string).collect(), "{backend}");
    assert_eq!(head_size, Some(features.max_head_size()), "{backend}");
}

#[test]
fn the_readme_has_each_backends_own_features() {
    assert_readme_lists("cpu", &attn_cpu::CpuBackend::new().features());
    #[cfg(feature = "cuda")]
    assert_readme_lists("cuda", &attn_cuda::internal::features());
    #[cfg(feature = "wgpu")]
    assert_readme_lists("wgpu", &attn_wgpu::internal::features());
}
