//! The JSON form of a profile.

use std::io::{self, Read, Write};
use std::marker::PhantomData;
use std::path::Path;
use std::{fmt, fs};

use attn_sparse::heads::HeadTable;
use serde::de::value::MapAccessDeserializer;
use serde::de::{DeserializeOwned, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use super::predictor::Class;
use super::{Entry, Error, Predictor, Profile, Result};

const FORMAT: &str = "attn-kit head profile";
pub(super) const VERSION: u64 = 1;
/// Far more than any profile takes, so that a model's weights given by mistake are not read whole.
const MOST_BYTES: u64 = 64 << 20;
const BYTE_ORDER_MARK: char = '\u{feff}';

/// What every version starts with.
#[derive(Deserialize)]
struct Header {
    format: String,
    version: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    format: String,
    version: u64,
    layers: usize,
    heads: usize,
    tables: Vec<Object<StoredTable>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    predictor: Option<Vec<Object<Class>>>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredTable {
    label: String,
    #[serde(default)]
    first_step: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    last_step: Option<usize>,
    rows: Vec<String>,
}

/// Read only from an object. serde would also take an array of the fields in their order.
#[derive(Serialize)]
struct Object<T>(T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Object<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Fields<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Fields<T> {
            type Value = T;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
                T::deserialize(MapAccessDeserializer::new(map))
            }
        }

        deserializer.deserialize_map(Fields(PhantomData)).map(Self)
    }
}

impl Profile {
    /// Reads the profile of a model with this many layers and query heads.
    pub fn load(path: impl AsRef<Path>, layers: usize, heads: usize) -> Result<Self> {
        let path = path.as_ref();
        let malformed = |reason: String| Error::InvalidFile { path: path.into(), reason };
        let mut bytes = Vec::new();
        let read =
            fs::File::open(path).and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes));
        read.map_err(|cause| Error::Io { action: "read", path: path.into(), cause })?;
        if bytes.len() as u64 > MOST_BYTES {
            return Err(malformed(format!("it is past the limit of {MOST_BYTES} bytes")));
        }
        let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
        // UTF-16 with no byte order mark can pass for UTF-8 that is full of zeros.
        if is_damaged || text.contains('\0') {
            return Err(malformed(format!("it is not {} text; save it as UTF-8", encoding.name())));
        }

        let Object::<Header>(header) = parse(&text).map_err(malformed)?;
        match header.version {
            _ if header.format != FORMAT => {
                return Err(malformed(format!(
                    "its format is `{:.40}`, not `{FORMAT}`",
                    header.format
                )));
            }
            0 => return Err(malformed("there is no version 0".into())),
            1..=VERSION => {}
            version => return Err(Error::Newer { path: path.into(), version }),
        }
        let profile = parse(&text).and_then(Stored::into_profile).map_err(malformed)?;
        if profile.shape != [layers, heads] {
            let (found, wanted) = (profile.shape, [layers, heads]);
            return Err(Error::OtherShape { path: path.into(), found, wanted });
        }
        Ok(profile)
    }

    /// Writes the profile. The file is replaced whole, or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let table = |Entry { label, steps, table }: &Entry| StoredTable {
            label: label.clone(),
            first_step: steps.start,
            last_step: (steps.end != usize::MAX).then(|| steps.end - 1),
            rows: table.to_string().lines().map(Into::into).collect(),
        };
        let stored = Stored {
            format: FORMAT.into(),
            version: VERSION,
            layers: self.shape[0],
            heads: self.shape[1],
            tables: self.entries.iter().map(table).map(Object).collect(),
            predictor: self
                .predictor
                .as_ref()
                .map(|predictor| predictor.classes().into_iter().map(Object).collect()),
        };
        let path = path.as_ref();
        replace(path, &stored).map_err(|cause| Error::Io {
            action: "write",
            path: path.into(),
            cause,
        })
    }
}

/// The parser's own words for a comment or a wrong quote do not say what it met.
fn parse<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    serde_json::from_str(text).map_err(|error| {
        if !error.is_syntax() {
            return error.to_string();
        }
        let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default();
        let rest = &line[line.floor_char_boundary(error.column().saturating_sub(1))..];
        if let Some(unseen) = rest.chars().next().filter(|&c| is_unseen(c)) {
            return format!("{error}, at the invisible character U+{:04X}", u32::from(unseen));
        }
        format!(
            "{error}, at `{rest:.30}`; it must be plain JSON, with no comments or trailing commas"
        )
    })
}

/// What pasting from a web page or joining files leaves, and an editor does not show.
fn is_unseen(character: char) -> bool {
    !character.is_ascii()
        && (character.is_whitespace() || matches!(character, '\u{200b}' | BYTE_ORDER_MARK))
}

impl Stored {
    fn into_profile(mut self) -> Result<Profile, String> {
        // In order, each is added at the end.
        self.tables.sort_by(|Object(a), Object(b)| {
            (&a.label, a.first_step).cmp(&(&b.label, b.first_step))
        });
        let mut profile =
            Profile::new(self.layers, self.heads).map_err(|error| error.to_string())?;
        for Object(StoredTable { label, first_step, last_step, rows }) in self.tables {
            // A table's text skips blank lines, which would shift the later layers.
            let lines =
                |row: &String| row.trim_start_matches(BYTE_ORDER_MARK).trim().lines().count();
            if let Some(layer) = rows.iter().position(|row| lines(row) != 1) {
                return Err(format!(
                    "in the table `{label}`, row {layer} is not one line of modes"
                ));
            }
            let add = |profile: Profile| {
                let table: HeadTable = rows.join("\n").parse()?;
                profile.with(&label, first_step..=last_step.unwrap_or(usize::MAX), table)
            };
            profile = add(profile).map_err(|error| format!("in the table `{label}`, {error}"))?;
        }
        let Some(classes) = self.predictor else { return Ok(profile) };
        let predictor = Predictor::from_classes(classes.into_iter().map(|class| class.0).collect());
        predictor
            .and_then(|predictor| profile.with_predictor(predictor))
            .map_err(|error| error.to_string())
    }
}

fn replace(path: &Path, stored: &Stored) -> io::Result<()> {
    let text = serde_json::to_string_pretty(stored)? + "\n";
    if text.len() as u64 > MOST_BYTES {
        return Err(io::Error::other(format!("it would be past the limit of {MOST_BYTES} bytes")));
    }
    // Through a link to its target, and never over a device or a pipe.
    let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let older = fs::metadata(&target).ok();
    let Some(folder) = target.parent().filter(|_| older.as_ref().is_none_or(fs::Metadata::is_file))
    else {
        return Err(io::Error::other("it is not a regular file"));
    };
    let mut draft = tempfile::Builder::new().make_in(folder, |name| fs::File::create_new(name))?;
    draft.write_all(text.as_bytes())?;
    older.map_or(Ok(()), |older| draft.as_file().set_permissions(older.permissions()))?;
    draft.as_file().sync_all()?;
    Ok(draft.persist(target).map(drop)?)
}
