//! Gives a kernel's ports their bindings, and prints the functions that reach memory through them.

use std::ops::Range;

use attn_api::DType;
use attn_api::backend::fusion::Job;
use attn_api::backend::fusion::gpu::{Form, Launches, Piece, Port};

use crate::capabilities::Capabilities;

/// The call is binding 0. Then come the tensors, and last the partial results.
///
/// The ends of ragged rows are written as atomic words, and a binding has one type of cell. So
/// where the device allows it, such an output is bound twice, and keeps its vectors.
#[derive(Clone)]
pub(super) struct Bindings {
    pub(super) tensors: Vec<Binding>,
    /// How many of those, at the end, are second bindings.
    twins: usize,
    pub(super) has_partials: bool,
    width: usize,
}

/// Ports of one tensor.
#[derive(Clone)]
pub(super) struct Binding(pub(super) Vec<Port>);

/// A binding's start is moved back to a multiple of this.
pub(super) fn alignment(device: &Capabilities) -> u64 {
    u64::from(device.limits.min_storage_buffer_offset_alignment).max(16)
}

/// The most bytes in a window, whose ends may then move out.
pub(super) fn window_limit(device: &Capabilities) -> u64 {
    device.binding_bytes().saturating_sub(alignment(device) + 16)
}

impl Bindings {
    /// Factors always have their own, so that they are fetched whole whatever else reads them.
    pub(super) fn new(device: &Capabilities, job: &Job, form: &Form<'_>, are_apart: bool) -> Self {
        let mut tensors: Vec<Binding> = Vec::new();
        for port in form.ports() {
            let is_alone = are_apart || port.number >= job.reads().len() + job.writes().len();
            let shares = |Binding(ports): &&mut Binding| {
                (ports[0].tensor, ports[0].is_written) == (port.tensor, port.is_written)
            };
            match tensors.iter_mut().find(shares).filter(|_| !is_alone) {
                Some(binding) => binding.0.push(port),
                None => tensors.push(Binding(vec![port])),
            }
        }
        let has_partials = form.has_partials();
        let allowed = device.limits.max_storage_buffers_per_shader_stage as usize;
        let mut twins: Vec<_> = tensors.iter().filter(|b| b.is_mended()).cloned().collect();
        if !device.may_alias || tensors.len() + twins.len() + usize::from(has_partials) > allowed {
            twins.clear();
        }
        let count = twins.len();
        tensors.extend(twins);
        Self { tensors, twins: count, has_partials, width: form.width() }
    }

    pub(super) fn count(&self) -> usize {
        self.tensors.len() + usize::from(self.has_partials)
    }

    /// Whether each storage binding is written.
    pub(super) fn written(&self) -> impl Iterator<Item = bool> {
        let tensors = self.tensors.iter().map(|binding| binding.0[0].is_written);
        tensors.chain(self.has_partials.then_some(true))
    }

    pub(super) fn widest_window(&self, launches: &Launches) -> u64 {
        let windows = |piece| self.tensors.iter().map(move |binding| binding.window(piece));
        launches.pieces.iter().flat_map(windows).map(|w| w.end - w.start).fold(0, u64::max)
    }

    pub(super) fn source(&self) -> String {
        let declare = |number: usize, access: &str, name: &str, cell: &str| {
            format!("@group(0) @binding({number}) var<storage, {access}> {name}: array<{cell}>;\n")
        };
        let mut source = String::new();
        let own = self.tensors.len() - self.twins;
        let mut twins = own + 1..=self.tensors.len();
        for (binding, number) in self.tensors[..own].iter().zip(1..) {
            let twin = binding.is_mended().then(|| twins.next()).flatten();
            let cells = binding.cells(format!("tensor{number}"), twin.is_some());
            let access = if binding.0[0].is_written { "read_write" } else { "read" };
            source += &declare(number, access, &cells.name, &cells.type_name());
            let words = format!("tensor{}", twin.unwrap_or(number));
            source.extend(twin.map(|twin| declare(twin, "read_write", &words, "atomic<u32>")));
            for &port in &binding.0 {
                source += &cells.functions(port, self.width);
                if binding.is_mended() {
                    source += &include_str!("../kernels/fusion/mend.wgsl")
                        .replace("PORT", &port.number.to_string())
                        .replace("VALUE", value_type(port.dtype))
                        .replace("WORDS", &words);
                }
            }
        }
        if self.has_partials {
            source += &declare(self.count(), "read_write", "partials", "f32");
        }
        source
    }
}

impl Binding {
    /// The bytes that a piece may touch, counted from the tensor's first element.
    pub(super) fn window(&self, piece: &Piece) -> Range<u64> {
        let windows = self.0.iter().map(|port| &piece.windows[port.number]);
        let (start, end) =
            windows.fold((usize::MAX, 0), |(start, end), w| (w.start.min(start), w.end.max(end)));
        let bytes = self.0[0].dtype.size() as u64;
        start as u64 * bytes..end as u64 * bytes
    }

    fn is_mended(&self) -> bool {
        self.0.iter().all(|port| port.is_written && port.is_ragged)
    }

    /// Cells are vectors only if all is moved in whole ones, since a buffer may end with any word.
    fn cells(&self, name: String, has_twin: bool) -> Cells {
        let words = self.0.iter().map(|port| port.words.unwrap_or(1)).fold(4, usize::min);
        let shares_words = |p: &Port| p.is_written && p.words.is_none() && p.dtype.size() < 4;
        let is_atomic = self.0.iter().any(shares_words) || (self.is_mended() && !has_twin);
        Cells { name, words: if is_atomic { 1 } else { words }, is_atomic }
    }
}

fn value_type(dtype: DType) -> &'static str {
    if dtype == DType::I32 { "i32" } else { "f32" }
}

/// The array that a binding is declared as.
struct Cells {
    name: String,
    words: usize,
    /// The other half of a written word is another thread's, or not this tensor's at all.
    is_atomic: bool,
}

impl Cells {
    fn type_name(&self) -> String {
        match self.words {
            _ if self.is_atomic => "atomic<u32>".into(),
            1 => "u32".into(),
            words => format!("vec{words}<u32>"),
        }
    }

    fn assign(&self, cell: &str, value: &str) -> String {
        match self.is_atomic {
            true => format!("    atomicStore(&{cell}, {value});\n"),
            false => format!("    {cell} = {value};\n"),
        }
    }

    fn functions(&self, port: Port, width: usize) -> String {
        let (name, number, dtype, bytes) = (&self.name, port.number, port.dtype, port.dtype.size());
        let value = value_type(dtype);
        let first = match bytes {
            8 => "2u * at".into(),
            _ => format!("at / {}u", 4 * self.words / bytes),
        };
        let cell = |nth: usize| format!("{name}[{first} + {nth}u]");
        let shift = format!("({}u * (at % {}u))", 8 * bytes, (4 / bytes).max(1));
        let mut other = String::new();
        let (head, body) = match (port.is_written, port.words) {
            (false, None) => (
                format!("read{number}(at: u32) -> u32"),
                format!("    return {} >> {shift};\n", cell(0)),
            ),
            (false, Some(words)) => {
                if port.is_ragged {
                    other = format!(
                        "fn fringe{number}(at: u32) -> array<u32, 4> {{ return fetch{number}(at); }}\n"
                    );
                }
                let loads =
                    (0..words / self.words).map(|n| format!("    let cell{n} = {};\n", cell(n)));
                let word = |word: usize| match self.words {
                    1 => format!("cell{word}"),
                    _ => format!("cell{}[{}]", word / self.words, word % self.words),
                };
                let all: Vec<_> = (0..words).map(word).collect();
                let body = loads.chain([format!("    return array({});\n", all.join(", "))]);
                (format!("fetch{number}(at: u32) -> array<u32, {words}>"), body.collect())
            }
            (true, None) => {
                if port.is_coupled {
                    let body = self.assign(&cell(0), &format!("pair_{dtype}(low, high)"));
                    other =
                        format!("fn couple{number}(at: u32, low: f32, high: f32) {{\n{body}}}\n");
                }
                let (cell, bits) = (cell(0), format!("to_{dtype}(value)"));
                let body = match bytes {
                    4 => self.assign(&cell, &bits),
                    _ => format!(
                        "    atomicAnd(&{cell}, ~(0xffffu << {shift}));\n    \
                         atomicOr(&{cell}, {bits} << {shift});\n"
                    ),
                };
                (format!("write{number}(at: u32, value: {value})"), body)
            }
            (true, Some(words)) => {
                let word = |word: usize| match bytes {
                    4 => format!("to_{dtype}(values[{word}])"),
                    _ => format!("pair_{dtype}(values[{}], values[{}])", 2 * word, 2 * word + 1),
                };
                let packed = match (dtype, words) {
                    (DType::BF16, 4) => "chunk_bf16(values)".into(),
                    _ => format!("array({})", Vec::from_iter((0..words).map(word)).join(", ")),
                };
                let store = |nth: usize| {
                    let own = (0..self.words).map(|n| format!("words[{}]", nth * self.words + n));
                    let ty = if self.words == 1 { String::new() } else { self.type_name() };
                    self.assign(&cell(nth), &format!("{ty}({})", Vec::from_iter(own).join(", ")))
                };
                let (values, array) =
                    (format!("values: array<{value}, {width}>"), format!("array<u32, {words}>"));
                let stores: String = (0..words / self.words).map(store).collect();
                other = format!(
                    "fn pack{number}({values}) -> {array} {{ return {packed}; }}\n\
                     fn put{number}(at: u32, words: {array}) {{\n{stores}}}\n"
                );
                let body = format!("    put{number}(at, pack{number}(values));\n");
                (format!("store{number}(at: u32, {values})"), body)
            }
        };
        format!("fn {head} {{\n{body}}}\n{other}")
    }
}
