//! One GPU, and the kernels loaded on it. All backends on that GPU share it.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{env, fs, panic, thread};

use attn_api::Result;
use attn_api::backend::BackwardProblem;
use cudarc::driver::sys::{CUdevice_attribute as Attribute, CUfunction_attribute};
use cudarc::driver::{CudaContext, CudaFunction, CudaModule, DriverError};
use cudarc::nvrtc::Ptx;

use crate::codegen::{self, Variant};
use crate::compiler::{self, Compiled};
use crate::disk_cache::{self, DiskCache};
use crate::errors::{DriverResult, describe, failure, unavailable};
use crate::libraries::{require_driver, require_nvrtc};
use crate::select::{Pass, Selection, Target};

pub(crate) struct Device {
    pub(crate) context: Arc<CudaContext>,
    pub(crate) name: String,
    pub(crate) target: Target,
    pub(crate) multiprocessors: usize,
    disk: DiskCache,
    loaded: Mutex<HashMap<Variant, Arc<Entry>>>,
    /// Those that are no variant, by their source.
    modules: Mutex<HashMap<String, Module>>,
}

/// A lock for each variant, so that different ones compile at once and each compiles once.
type Entry = Mutex<Option<Arc<Kernels>>>;

/// One compiled variant.
pub(crate) struct Kernels {
    module: Module,
    /// The blocks of a main kernel that the whole GPU runs at once.
    pub(crate) resident_blocks: usize,
}

impl Kernels {
    pub(crate) fn named(&self, name: &str) -> Result<CudaFunction> {
        self.module.named(name)
    }
}

/// One compiled source.
#[derive(Clone)]
pub(crate) struct Module {
    context: Arc<CudaContext>,
    module: Arc<CudaModule>,
}

impl Module {
    pub(crate) fn named(&self, name: &str) -> Result<CudaFunction> {
        self.context
            .bind_to_thread()
            .and_then(|()| self.module.load_function(name))
            .while_doing("finding a kernel")
    }
}

/// These maps are whole after every step, so a panic elsewhere leaves them usable.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Device {
    pub(crate) fn open(ordinal: usize) -> Result<Arc<Self>> {
        static OPENED: Mutex<BTreeMap<usize, Arc<Device>>> = Mutex::new(BTreeMap::new());
        let mut opened = lock(&OPENED);
        if let Some(device) = opened.get(&ordinal) {
            return Ok(device.clone());
        }
        require_driver()?;
        let refused = |error| {
            unavailable(format!("{}; check `nvidia-smi` and CUDA_VISIBLE_DEVICES", describe(error)))
        };
        let count = CudaContext::device_count().map_err(refused)?;
        if ordinal >= count as usize {
            return Err(unavailable(format!(
                "there is no device {ordinal}; the driver sees {count}"
            )));
        }
        require_nvrtc()?;
        let device = Arc::new(Self::query(ordinal).map_err(refused)?);
        opened.insert(ordinal, device.clone());
        Ok(device)
    }

    fn query(ordinal: usize) -> Result<Self, DriverError> {
        let context = CudaContext::new(ordinal)?;
        // SAFETY: nothing is allocated yet, and a backend refuses memory of any stream but its own.
        unsafe { context.disable_event_tracking() };
        let attribute = |attribute| context.attribute(attribute).map(|value| value as usize);
        let (major, minor) = context.compute_capability()?;
        Ok(Self {
            name: context.name()?,
            target: Target {
                architecture: (10 * major + minor) as u32,
                shared_bytes: attribute(
                    Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
                )?,
            },
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            disk: DiskCache::from_environment(),
            loaded: Mutex::default(),
            modules: Mutex::default(),
            context,
        })
    }

    /// The variant's kernels: from memory, from disk, or freshly compiled.
    pub(crate) fn kernels(&self, variant: &Variant, pass: Pass<'_>) -> Result<Arc<Kernels>> {
        let entry = lock(&self.loaded).entry(variant.clone()).or_default().clone();
        let mut entry = lock(&entry);
        if let Some(kernels) = &*entry {
            return Ok(kernels.clone());
        }
        let module = self.load(variant.family.name(), &codegen::source(variant, pass))?;
        let kernels = self.measure(variant, module).while_doing("setting a kernel up")?;
        Ok(entry.insert(Arc::new(kernels)).clone())
    }

    /// The kernels of any other source. `name` starts the names of its dumped files.
    pub(crate) fn module(&self, name: &str, source: &str) -> Result<Module> {
        if let Some(module) = lock(&self.modules).get(source) {
            return Ok(module.clone());
        }
        let module = self.load(name, source)?;
        Ok(lock(&self.modules).entry(source.into()).or_insert(module).clone())
    }

    fn load(&self, name: &str, source: &str) -> Result<Module> {
        let architecture = self.target.architecture;
        let key = disk_cache::key(&[&compiler::settings(architecture)?, source]);
        let compile = || Compiled::new(source, architecture);
        let cubin = match env::var_os("ATTN_CUDA_DUMP").filter(|folder| !folder.is_empty()) {
            Some(folder) => {
                let compiled = compile()?;
                let stem = Path::new(&folder).join(format!("{name}-{key}"));
                dump(&stem, source, &compiled.ptx()?)?;
                compiled.cubin()?
            }
            None => self.disk.get_or_compile(&key, || compile()?.cubin())?,
        };
        let action = "loading a kernel, which needs a driver as new as NVRTC's major version";
        let module = self.context.load_module(Ptx::from_binary(cubin)).while_doing(action)?;
        Ok(Module { context: self.context.clone(), module })
    }

    /// [`kernels`](Self::kernels) for each kernel of a backward pass. New ones compile side by side.
    pub(crate) fn backward_kernels(
        &self,
        selections: &[Selection],
        problem: &BackwardProblem,
    ) -> Result<Vec<Arc<Kernels>>> {
        let variants = selections.iter().map(|selection| &selection.variant);
        let kernels = |variant: &Variant| self.kernels(variant, variant.backward_pass(problem));
        if variants.clone().all(|variant| lock(&self.loaded).contains_key(variant)) {
            return variants.map(kernels).collect();
        }
        thread::scope(|scope| {
            let threads = Vec::from_iter(variants.map(|variant| scope.spawn(|| kernels(variant))));
            let joined = threads.into_iter().map(|thread| thread.join());
            joined
                .map(|result| result.unwrap_or_else(|cause| panic::resume_unwind(cause)))
                .collect()
        })
    }

    fn measure(&self, variant: &Variant, module: Module) -> Result<Kernels, DriverError> {
        let shape = &variant.shape;
        let main = module.module.load_function(if variant.is_backward() {
            "backward"
        } else {
            "forward"
        })?;
        let allowance = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        main.set_attribute(allowance, shape.shared_bytes as i32)?;
        let threads = shape.block().0 as u32;
        let blocks = main
            .occupancy_max_active_blocks_per_multiprocessor(threads, shape.shared_bytes, None)?
            .max(1);
        Ok(Kernels { module, resident_blocks: blocks as usize * self.multiprocessors })
    }
}

fn dump(stem: &Path, source: &str, ptx: &str) -> Result<()> {
    let written = stem.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| {
        fs::write(stem.with_extension("cu"), source)?;
        fs::write(stem.with_extension("ptx"), ptx)
    });
    written.map_err(|error| failure(format!("ATTN_CUDA_DUMP: writing {}: {error}", stem.display())))
}
