use crate::{AttentionBackend, DType, Error, Feature, Result, Rope, limits};

/// What a [`KvCache`](super::KvCache) holds. The values are checked when it is made.
#[derive(Clone, Debug)]
#[must_use]
pub struct CacheConfig {
    pub(super) layers: usize,
    pub(super) kv_heads: usize,
    pub(super) head_size: usize,
    pub(super) value_size: usize,
    pub(super) is_latent: bool,
    pub(super) dtype: DType,
    pub(super) pages: usize,
    pub(super) page_size: usize,
    pub(super) rope: Option<Rope>,
}

impl CacheConfig {
    /// `pages` pages of 16 tokens, in each of which every layer has `kv_heads` keys and values.
    ///
    /// `dtype` is that of the queries, or fp8 or int8 to quantise each row with a scale of its own.
    pub fn new(
        layers: usize,
        kv_heads: usize,
        head_size: usize,
        dtype: DType,
        pages: usize,
    ) -> Self {
        let (value_size, page_size) = (head_size, 16);
        Self {
            layers,
            kv_heads,
            head_size,
            value_size,
            is_latent: false,
            dtype,
            pages,
            page_size,
            rope: None,
        }
    }

    /// The tokens in a page, from 1.
    pub fn page_size(mut self, tokens: usize) -> Self {
        self.page_size = tokens;
        self
    }

    /// The features of a value, where they differ from those of a key.
    pub fn value_size(mut self, features: usize) -> Self {
        self.value_size = features;
        self
    }

    /// Stores only keys, whose first `value_size` features are the values, as in multi-head latent
    /// attention.
    pub fn latent(mut self, value_size: usize) -> Self {
        self.is_latent = true;
        self.value_size(value_size)
    }

    /// Rotates keys on their way in, and their queries with them.
    pub fn rope(mut self, rope: Rope) -> Self {
        self.rope = Some(rope);
        self
    }

    pub(super) fn is_quantised(&self) -> bool {
        self.dtype.largest_code().is_some()
    }

    pub(super) fn check(&self, backend: &dyn AttentionBackend) -> Result<()> {
        let invalid = |reason: String| Err(Error::option("cache", reason));
        let sizes = [
            ("layers", self.layers),
            ("heads", self.kv_heads),
            ("key features", self.head_size),
            ("value features", self.value_size),
            ("pages", self.pages),
            ("slots in a page", self.page_size),
        ];
        if let Some((name, _)) = sizes.iter().find(|(_, size)| *size == 0) {
            return invalid(format!("it has no {name}"));
        }
        limits::check("the number of layers", self.layers, limits::MAX_LAYERS)?;
        limits::check("the number of heads", self.kv_heads, limits::MAX_HEADS)?;
        limits::check(
            "the number of slots in a pool",
            self.pages.saturating_mul(self.page_size),
            limits::MAX_LENGTH,
        )?;
        if self.is_latent && self.value_size > self.head_size {
            return invalid(format!(
                "keys of {} cannot hold values of {}",
                self.head_size, self.value_size
            ));
        }
        let storage = match Feature::for_inputs(self.dtype) {
            _ if self.is_quantised() => Feature::QuantisedKeys,
            Some(plain) => plain,
            None => {
                return invalid(format!("it is {}, but must be a float type or i8", self.dtype));
            }
        };

        let needs = [storage, Feature::Paged, Feature::Append, Feature::CopyPages];
        backend.features().check_needs(
            backend.name(),
            self.head_size.max(self.value_size),
            needs,
        )?;
        self.rope.as_ref().map_or(Ok(()), |rope| rope.checked(self.head_size).map(drop))
    }
}
