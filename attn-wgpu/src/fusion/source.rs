//! Puts a fused kernel's source together, and compiles it once.

use attn_api::Result;

use super::Kernel;
use super::tiling::{Cooperative, DEPTH_BLOCKS, DRAINED, THIN_QUADS, Tiling};
use crate::capabilities::Capabilities;
use crate::context::Context;
use crate::pipelines::Pipeline;
use crate::source::dialect::Wgsl;
use crate::source::template::Settings;

const SHARED: &str = concat!(
    include_str!("../kernels/numbers.wgsl"),
    include_str!("../kernels/operations.wgsl"),
    include_str!("../kernels/fusion/common.wgsl"),
);

/// A kernel's source before its loops are written out.
pub(crate) struct Template {
    settings: Settings,
    /// All but the files that every kernel shares.
    pub(super) generated: String,
}

impl Template {
    pub(crate) fn source(&self) -> String {
        self.settings.expand(&(self.generated.clone() + SHARED))
    }
}

impl Context {
    pub(super) fn fused_pipeline(
        &self,
        kernel: &Kernel<'_>,
        template: &Template,
    ) -> Result<Pipeline> {
        self.generated_pipeline(&template.generated, kernel.bindings.written(), || {
            template.source()
        })
    }
}

impl Kernel<'_> {
    pub(crate) fn template(&self, device: &Capabilities) -> Template {
        let form = &self.form;
        let uses_subgroups = match self.tiling {
            Some(tiling) => matches!(tiling, Tiling::Cooperative(_)),
            // Threads are numbered by their subgroups, which must all be full.
            None => {
                let widest = device.subgroup_widths.as_ref().map(|widths| *widths.end());
                form.reduces() && widest.is_some_and(|widest| widest <= self.threads)
            }
        };
        let mut settings = Settings {
            sizes: vec![
                ("THREADS", self.threads),
                ("WIDTH", form.width()),
                ("STAGED_FLOATS", form.staged_floats().unwrap_or(1)),
                ("CALL_QUADS", form.words() / 4),
            ],
            flags: vec![
                ("USES_SUBGROUPS", uses_subgroups),
                ("REDUCES", form.reduces()),
                ("FOLLOWS_IEEE", device.follows_ieee),
            ],
            ..Settings::default()
        };
        let (mut preamble, main) = match self.tiling {
            Some(tiling) => self.product(device, tiling, &mut settings),
            None => {
                let frame = include_str!("../kernels/fusion/rows.wgsl");
                (String::new(), frame.replace("STATEMENTS\n", &form.body(&Wgsl::default())))
            }
        };
        // Browsers demand these lines, and naga refuses the first. Every branch around a shuffle
        // is on the call's words and the subgroup's size, which some compilers cannot see through.
        if cfg!(target_arch = "wasm32") && uses_subgroups {
            preamble += "enable subgroups;\ndiagnostic(off, subgroup_uniformity);\n";
        }
        let generated = preamble + &settings.declarations() + &self.bindings.source() + &main;
        Template { settings, generated }
    }

    /// The lines that must come first, and the rest.
    fn product(
        &self,
        device: &Capabilities,
        tiling: Tiling,
        settings: &mut Settings,
    ) -> (String, String) {
        let (form, dialect) = (&self.form, Wgsl::default());
        let right = form.ports().last().expect("a product has factors");
        let [rows, columns] = tiling.tile();
        settings.flags.push(("IS_WIDE", form.width() > 1));
        settings.sizes.extend([
            ("TILE_ROWS", rows),
            ("TILE_COLUMNS", columns),
            ("ACCESSES", form.accesses()),
            ("FETCHED_WORDS", form.fetched_words()),
        ]);
        let mut preamble = String::new();
        let (piece, sums) = match tiling {
            Tiling::Thin => {
                settings.sizes.extend([
                    ("BATCH", 1),
                    ("ROUNDS", 1),
                    ("QUADS", THIN_QUADS),
                    ("TURNS", 4 / right.dtype.size()),
                ]);
                (4, include_str!("../kernels/fusion/thin.wgsl"))
            }
            Tiling::Registers { tile, own, depth_quads } => {
                settings.sizes.extend([
                    ("BATCH", 4),
                    ("OWN", own),
                    ("DEPTH_QUADS", depth_quads),
                    ("ROUNDS", own * own),
                    ("FETCHES", (tile / 2 * depth_quads).div_ceil(self.threads)),
                ]);
                (4, include_str!("../kernels/fusion/registers.wgsl"))
            }
            Tiling::Cooperative(shape) => {
                let Cooperative { matrices, groups, blocks, .. } = shape;
                let (piece, depth) = (shape.piece(), shape.depth());
                settings.sizes.extend([
                    ("SIDE", matrices.side),
                    ("ROW_GROUPS", groups[0]),
                    ("COLUMN_GROUPS", groups[1]),
                    ("ROW_BLOCKS", blocks[0]),
                    ("COLUMN_BLOCKS", blocks[1]),
                    ("DEPTH_BLOCKS", DEPTH_BLOCKS),
                    ("DRAINED", DRAINED),
                    ("ROUNDS", blocks[0] * blocks[1] / DRAINED),
                    ("LEFT_FETCHES", (rows * depth / piece).div_ceil(self.threads)),
                    ("RIGHT_FETCHES", (columns * depth / piece).div_ceil(self.threads)),
                    ("BATCH", (shape.drained_sums() / piece).div_ceil(self.threads)),
                ]);
                settings.flags.extend([
                    ("SIDE_IS_16", matrices.side == 16),
                    ("IS_HALF", matrices.is_half),
                    ("CELLS_ARE_SCALARS", device.is_metal),
                ]);
                preamble += "enable wgpu_cooperative_matrix;\n";
                preamble += if matrices.is_half { "enable f16;\n" } else { "" };
                // Every branch around a matrix is the same for the whole subgroup.
                preamble += "diagnostic(off, derivative_uniformity);\n";
                (piece, include_str!("../kernels/fusion/cooperative.wgsl"))
            }
        };
        settings.sizes.extend([("PIECE", piece), ("RAW_WORDS", right.words.unwrap_or(piece))]);
        let mut main = include_str!("../kernels/fusion/product.wgsl").to_owned() + sums;
        main += match tiling {
            Tiling::Cooperative(_) => include_str!("../kernels/matrix_types.wgsl"),
            _ => include_str!("../kernels/fusion/patch.wgsl"),
        };
        for (name, port) in [("left", right.number - 1), ("right", right.number)] {
            main += &include_str!("../kernels/fusion/factor.wgsl")
                .replace("NAME", name)
                .replace("PORT", &port.to_string());
        }
        let main = main
            .replace("FROM_ELEMENT", &format!("from_{}", right.dtype))
            .replace("STATEMENTS\n", &form.product_start(&dialect))
            .replace("EPILOGUE_FETCHES\n", &form.epilogue_fetches(&dialect))
            .replace("EPILOGUE\n", &form.epilogue(&dialect));
        (preamble, main)
    }
}
