//! Puts a fused kernel's source together, and compiles it once.

use attn_api::Result;

use super::Kernel;
use super::tiling::{Sums, Tiling};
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
            Some(tiling) => matches!(tiling.sums, Sums::Cooperative(..)),
            // Threads are numbered by their subgroups, which must all be full.
            None => {
                let widest = device.subgroup_widths.as_ref().map(|widths| *widths.end());
                form.reduces() && widest.is_some_and(|widest| widest <= self.threads)
            }
        };
        let mut settings = Settings {
            sizes: vec![("THREADS", self.threads), ("CALL_QUADS", form.words() / 4)],
            flags: vec![("USES_SUBGROUPS", uses_subgroups), ("REDUCES", form.reduces())],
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
        let patches = tiling.tile / 4 * tiling.depth_quads;
        settings.flags.push(("IS_WIDE", form.width() > 1));
        settings.sizes.extend([
            ("TILE", tiling.tile),
            ("DEPTH_QUADS", tiling.depth_quads),
            ("FETCHES", (2 * patches).div_ceil(tiling.threads)),
            ("ACCESSES", form.accesses()),
            ("WIDTH", form.width()),
            ("QUAD_CHUNKS", 4 / form.width()),
            ("RAW_WORDS", right.words.unwrap_or(4)),
        ]);
        let mut main = include_str!("../kernels/fusion/product.wgsl")
            .replace("FROM_ELEMENT", &format!("from_{}", right.dtype))
            .replace("STATEMENTS\n", &form.product_start(&dialect))
            .replace("EPILOGUE\n", &form.epilogue(&dialect));
        for (name, port) in [("left", right.number - 1), ("right", right.number)] {
            let patch = include_str!("../kernels/fusion/patch.wgsl").replace("NAME", name);
            main += &patch.replace("PORT", &port.to_string());
        }
        match tiling.sums {
            Sums::Registers(own) => {
                settings.sizes.push(("OWN", own));
                (String::new(), main + include_str!("../kernels/fusion/registers.wgsl"))
            }
            Sums::Cooperative(matrices, row_groups) => {
                let blocks = tiling.tile / matrices.side;
                settings.sizes.extend([
                    ("SIDE", matrices.side),
                    ("ROW_GROUPS", row_groups),
                    ("ROW_BLOCKS", blocks / row_groups),
                    ("COLUMN_BLOCKS", blocks / 2),
                ]);
                settings.flags.extend([
                    ("SIDE_IS_16", matrices.side == 16),
                    ("CELLS_ARE_SCALARS", device.is_metal),
                ]);
                let element = match matrices.is_half {
                    true => "enable f16;\nalias Element = f16;\n",
                    false => "alias Element = f32;\n",
                };
                main += include_str!("../kernels/matrices.wgsl");
                main += include_str!("../kernels/fusion/cooperative.wgsl");
                (format!("enable wgpu_cooperative_matrix;\n{element}"), main)
            }
        }
    }
}
