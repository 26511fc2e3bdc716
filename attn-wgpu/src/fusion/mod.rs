//! Fused jobs: generated kernels for elementwise and row programs, and a tiled product.

mod bindings;
mod launch;
mod source;
mod tiling;

use attn_api::backend::fusion::gpu::{Blocks, Form, Launches, Room};
use attn_api::backend::fusion::{FusionBackend, Job, Kind, MAX_TENSORS, PreparedJob};
use attn_api::{DType, Error, Result};

use crate::capabilities::Capabilities;
use crate::context::saturate;
use crate::{WgpuBackend, failure};
use bindings::Bindings;
use launch::Launch;
use tiling::Tiling;

/// One shader of a job.
pub(crate) struct Kernel<'a> {
    form: Form<'a>,
    bindings: Bindings,
    threads: usize,
    /// For a product.
    tiling: Option<Tiling>,
}

impl<'a> Kernel<'a> {
    /// The shaders that between them take the job at every size, fastest first.
    pub(crate) fn all(device: &Capabilities, job: &'a Job) -> Vec<Self> {
        let limits = &device.limits;
        let most =
            limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
        // A software device gains nothing from more, and compiles them slowly.
        let (sizes, most_held) =
            if device.is_software() { (&[64][..], 2) } else { (&[256, 512, 1024][..], usize::MAX) };
        let mut threads: Vec<_> = sizes.iter().map(|&n| n.min(1 << most.ilog2())).collect();
        threads.dedup();
        // NVIDIA's compiler makes a GroupNorm of f16 a third slower if its row stays raw.
        let may_keep_raw = job.column_axes() == 1 || !job.input_types().contains(&DType::F16);
        let blocks = Blocks {
            threads: &threads,
            most_held,
            may_keep_raw,
            can_wait: false,
            mends_aligned: true,
        };
        let forms = Form::all(job, blocks);
        let mut all: Vec<_> =
            forms.iter().flat_map(|form| Self::of(device, job, form, false)).collect();
        all.sort_by_key(|kernel| kernel.tiling.is_some_and(Tiling::is_last_resort));
        all
    }

    /// If its accesses `are_apart`, each has a binding of its own.
    fn of(device: &Capabilities, job: &Job, form: &Form<'a>, are_apart: bool) -> Vec<Self> {
        let kernel = |threads, tiling| {
            let bindings = Bindings::new(device, job, form, are_apart);
            Self { form: form.clone(), bindings, threads, tiling }
        };
        if job.kind() != Kind::Product {
            return form.threads().iter().map(|&threads| kernel(threads, None)).collect();
        }
        let factors = form.ports().last().expect("a product has factors").dtype;
        let tilings = Tiling::all(device, factors, form.width()).into_iter();
        tilings.map(|tiling| kernel(tiling.threads(), Some(tiling))).collect()
    }

    fn suits(&self, device: &Capabilities, job: &Job) -> bool {
        self.form.fits() && self.tiling.is_none_or(|tiling| tiling.suits(device, job))
    }

    fn is_ragged(&self) -> bool {
        self.form.ports().any(|port| port.is_ragged)
    }
}

impl WgpuBackend {
    fn points_in_submit(&self, job: &Job) -> u64 {
        let steps = job.program().steps().len();
        self.submit_flops / job.factors().map_or(steps, |[left, _]| 2 * left.depth().0) as u64
    }

    /// Runs the job on the first of one form's kernels that suits it. A ragged one needs a `spare`.
    fn launch(&self, job: &Job, kernels: &[Kernel<'_>], spare: &[Kernel<'_>]) -> Result<Launch> {
        let (context, device) = (&self.context, &self.context.capabilities);
        let first = kernels.iter().find(|kernel| kernel.suits(device, job)).unwrap_or(&kernels[0]);
        let launches = self.launches(job, first)?;
        let is_sized =
            |kernel: &&Kernel<'_>| kernel.tiling.is_none() && kernel.threads == launches.threads;
        let kernel = kernels.iter().find(is_sized).unwrap_or(first);
        let pipeline = context.fused_pipeline(kernel, &kernel.template(device))?;
        let mut launch =
            Launch::new(context, kernel, pipeline, launches, self.points_in_submit(job))?;
        if kernel.is_ragged() {
            launch.spare = Some(self.launch(job, spare, &[])?.into());
        }
        Ok(launch)
    }

    /// The kernel's launches, with every window inside a binding and every grid inside the limits.
    fn launches(&self, job: &Job, kernel: &Kernel<'_>) -> Result<Launches> {
        let device = &self.context.capabilities;
        let (count, allowed) =
            (kernel.bindings.count(), device.limits.max_storage_buffers_per_shader_stage as usize);
        if count > allowed {
            let what = "the number of bindings of a fused job";
            return Err(Error::LimitExceeded { what, value: count, limit: allowed });
        }
        let mut points = self.points_in_submit(job);
        let (limit, mut share) = (bindings::window_limit(device), 1);
        loop {
            let room = Room::new(limit / share, points, device.busy_workgroups());
            let launches = kernel.form.launches(room)?;
            // Accesses that share a binding, as RoPE's halves do, together span more than each.
            let widest = kernel.bindings.widest_window(&launches);
            let first = &launches.pieces[0];
            let longest =
                kernel.tiling.iter().flat_map(|t| t.grid(&first.shape)).fold(0, usize::max);
            if widest > limit && share == 1 {
                share = 2;
            } else if widest > limit {
                let what = "the span of one tensor's accesses in a fused job";
                let [value, limit] = [widest, limit].map(saturate);
                return Err(Error::LimitExceeded { what, value, limit });
            } else if longest > device.limits.max_compute_workgroups_per_dimension as usize {
                points = first.shape.iter().product::<usize>() as u64 / 2;
            } else {
                return Ok(launches);
            }
        }
    }
}

impl FusionBackend for WgpuBackend {
    fn plan(&self, job: &Job) -> Result<PreparedJob> {
        let (context, device) = (&self.context, &self.context.capabilities);
        let all = Kernel::all(device, job);
        let first = all.iter().find(|kernel| kernel.suits(device, job));
        let form = &first.ok_or_else(|| failure("no kernel fits"))?.form;

        // The last takes single elements.
        let spare = &all[all.len() - 1..];

        // Only a tensor that is larger than a binding can need more than the first of these.
        let mut refusal = None;
        for (form, are_apart) in
            [(form, false), (form, true), (&form.finest(), false), (&form.finest(), true)]
        {
            let kernels = Kernel::of(device, job, form, are_apart);
            let launch = match self.launch(job, &kernels, spare) {
                Ok(launch) => launch,
                Err(error @ Error::LimitExceeded { .. }) => {
                    refusal.get_or_insert(error);
                    continue;
                }
                Err(error) => return Err(error),
            };
            // All are compiled now, so that no other batch size or length has to wait for one.
            let mut text = String::new();
            for kernel in if refusal.is_none() { &all } else { &kernels } {
                let template = kernel.template(device);
                context.fused_pipeline(kernel, &template)?;
                text += &template.generated;
            }
            return Ok(PreparedJob::new(job, text.into(), launch));
        }
        Err(refusal.expect("each try has left one"))
    }

    /// The factors have a binding each, and the partial sums one.
    fn fuses_epilogue(&self, job: &Job) -> bool {
        let mut read: Vec<_> = job.reads().iter().filter_map(|read| read.tensor()).collect();
        read.sort_unstable();
        read.dedup();
        read.len() + job.output_types().len() + 2 <= self.max_tensors()
    }

    /// One binding is for the partial results of long rows.
    fn max_tensors(&self) -> usize {
        let bindings = self.context.capabilities.limits.max_storage_buffers_per_shader_stage;
        (bindings as usize - 1).min(MAX_TENSORS)
    }
}
