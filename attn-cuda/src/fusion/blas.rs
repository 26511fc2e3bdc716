//! cuBLASLt, which computes `D = epilogue(scale * A * B + C)` on column-major matrices.

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

use attn_api::{DType, Error, Result};
use cudarc::cublaslt::result::{self as lt, CublasError};
use cudarc::cublaslt::sys::{
    self, cublasLtMatmulDescAttributes_t as Setting,
    cublasLtMatmulPreferenceAttributes_t as Preference,
    cublasLtMatrixLayoutAttribute_t as LayoutSetting, cublasStatus_t as Status,
    cudaDataType as Type,
};
use cudarc::driver::CudaStream;

use crate::errors::{DriverResult, failure};
use crate::libraries::require_cublaslt;
use crate::{CudaMemory, graph};

/// What NVIDIA recommends for Hopper, and more than older cards need.
const WORKSPACE_BYTES: usize = 32 << 20;

pub(super) type Epilogue = sys::cublasLtEpilogue_t;

/// One of the library's objects, and the function that destroys it.
struct Owned<T>(*mut T, unsafe fn(*mut T) -> Result<(), CublasError>);

// SAFETY: the library's objects belong to no thread, and without `Sync` one has them at a time.
unsafe impl<T> Send for Owned<T> {}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: this is the object's only owner.
        let _ = unsafe { self.1(self.0) };
    }
}

fn broken(error: CublasError) -> Error {
    match error.0 {
        Status::CUBLAS_STATUS_NOT_SUPPORTED => {
            super::unsupported("this matrix product, for which cuBLASLt has no kernel")
        }
        status => failure(format!("cuBLASLt: {status:?}")),
    }
}

/// A stream's library, which is loaded for its first product.
#[derive(Default)]
pub(crate) struct LazyBlas(Mutex<Option<Arc<Blas>>>);

pub(super) struct Blas {
    stream: Arc<CudaStream>,
    /// Locked for a whole product, whose launches pass sums through the one workspace.
    handle: Mutex<Owned<sys::cublasLtContext>>,
    workspace: CudaMemory,
}

impl LazyBlas {
    pub(super) fn get(&self, stream: &Arc<CudaStream>) -> Result<Arc<Blas>> {
        stream.context().bind_to_thread().while_doing("selecting the device")?;
        let mut slot = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(blas) = &*slot {
            return Ok(blas.clone());
        }
        require_cublaslt()?;
        let handle = Mutex::new(Owned(lt::create_handle().map_err(broken)?, lt::destroy_handle));
        let workspace = CudaMemory::unset(stream, WORKSPACE_BYTES)?;
        Ok(slot.insert(Arc::new(Blas { stream: stream.clone(), handle, workspace })).clone())
    }
}

/// A batch of column-major matrices as they are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Matrix {
    pub(super) dtype: DType,
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) column_stride: usize,
    pub(super) batch_stride: usize,
    pub(super) is_transposed: bool,
    /// A power of two that divides the address of every matrix.
    pub(super) alignment: usize,
}

/// All that the library's choice of a kernel depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Shape {
    /// A, B, C and D.
    pub(super) matrices: [Matrix; 4],
    pub(super) batches: usize,
    pub(super) epilogue: Epilogue,
    pub(super) bias_alignment: Option<usize>,
}

/// A shape with its kernel.
pub(super) struct Routine {
    blas: Arc<Blas>,
    description: Owned<sys::cublasLtMatmulDescOpaque_t>,
    layouts: [Owned<sys::cublasLtMatrixLayoutOpaque_t>; 4],
    algorithm: sys::cublasLtMatmulAlgo_t,
}

/// Sets an attribute of an object, through the library's function for that kind of object.
fn set<T, Name, Value>(
    setter: unsafe fn(*mut T, Name, *const c_void, usize) -> Result<(), CublasError>,
    object: &Owned<T>,
    name: Name,
    value: Value,
) -> Result<()> {
    // SAFETY: the object and the value are alive, and the library checks the value's size.
    unsafe { setter(object.0, name, ptr::from_ref(&value).cast(), size_of::<Value>()) }
        .map_err(broken)
}

fn layout(matrix: Matrix, batches: usize) -> Result<Owned<sys::cublasLtMatrixLayoutOpaque_t>> {
    let dtype = match matrix.dtype {
        DType::F16 => Type::CUDA_R_16F,
        DType::BF16 => Type::CUDA_R_16BF,
        _ => Type::CUDA_R_32F,
    };
    let (rows, columns) = (matrix.rows as u64, matrix.columns as u64);
    let layout = lt::create_matrix_layout(dtype, rows, columns, matrix.column_stride as i64);
    let layout = Owned(layout.map_err(broken)?, lt::destroy_matrix_layout);
    let setter = lt::set_matrix_layout_attribute;
    set(setter, &layout, LayoutSetting::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batches as i32)?;
    let stride = LayoutSetting::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET;
    set(setter, &layout, stride, matrix.batch_stride as i64).map(|()| layout)
}

fn preference(shape: &Shape) -> Result<Owned<sys::cublasLtMatmulPreferenceOpaque_t>> {
    use Preference::*;
    let wishes = Owned(lt::create_matmul_pref().map_err(broken)?, lt::destroy_matmul_pref);
    let setter = lt::set_matmul_pref_attribute;
    set(setter, &wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, WORKSPACE_BYTES as u64)?;
    // The other schemes round partial sums to the result's type.
    let scheme = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    set(setter, &wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, scheme as u32)?;
    let [a, b, c, d] = shape.matrices.map(|matrix| matrix.alignment);
    for (name, alignment) in [
        (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, a),
        (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, b),
        (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, c),
        (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, d.min(shape.bias_alignment.unwrap_or(d))),
    ] {
        set(setter, &wishes, name, alignment as u32)?;
    }
    Ok(wishes)
}

impl Routine {
    pub(super) fn new(blas: &Arc<Blas>, shape: &Shape) -> Result<Self> {
        // Unlike its `FAST` siblings, this compute type never narrows f32.
        let exact = sys::cublasComputeType_t::CUBLAS_COMPUTE_32F;
        let description = lt::create_matmul_desc(exact, Type::CUDA_R_32F).map_err(broken)?;
        let description = Owned(description, lt::destroy_matmul_desc);
        let ([a, b, c, d], setter) = (shape.matrices, lt::set_matmul_desc_attribute);
        set(setter, &description, Setting::CUBLASLT_MATMUL_DESC_TRANSA, a.is_transposed as i32)?;
        set(setter, &description, Setting::CUBLASLT_MATMUL_DESC_TRANSB, b.is_transposed as i32)?;
        set(setter, &description, Setting::CUBLASLT_MATMUL_DESC_EPILOGUE, shape.epilogue as u32)?;
        if let Some(alignment) = shape.bias_alignment {
            // The search looks at this address's alignment. Each run replaces it.
            let address = blas.workspace.pointer() + alignment as u64;
            set(setter, &description, Setting::CUBLASLT_MATMUL_DESC_BIAS_POINTER, address)?;
        }
        let layout = |matrix| layout(matrix, shape.batches);
        let layouts = [layout(a)?, layout(b)?, layout(c)?, layout(d)?];
        let ([a, b, c, d], wishes) = (layouts.each_ref().map(|l| l.0), preference(shape)?);
        let handle = blas.handle.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: every object is alive.
        let best =
            unsafe { lt::get_matmul_algo_heuristic(handle.0, description.0, a, b, c, d, wishes.0) };
        let algorithm = best.map_err(broken)?.algo;
        Ok(Self { blas: blas.clone(), description, layouts, algorithm })
    }

    /// Enqueues the product. `factors` are those of `A * B` and of C.
    ///
    /// # Safety
    ///
    /// The addresses must be those of A, B, C, D and the bias, as the shape describes them, in
    /// memory that this stream orders.
    pub(super) unsafe fn run(
        &mut self,
        factors: [f32; 2],
        [a, b, c, d]: [u64; 4],
        bias: Option<u64>,
    ) -> Result<()> {
        if let Some(bias) = bias {
            let name = Setting::CUBLASLT_MATMUL_DESC_BIAS_POINTER;
            set(lt::set_matmul_desc_attribute, &self.description, name, bias)?;
        }
        let (blas, layouts) = (&self.blas, &self.layouts);
        let [alpha, beta] = factors.each_ref().map(|factor| ptr::from_ref(factor).cast());
        blas.workspace.note_use();
        let handle = blas.handle.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the caller vouches for the matrices, and every object and the workspace is alive.
        unsafe {
            lt::matmul(
                handle.0,
                self.description.0,
                alpha,
                beta,
                a as _,
                layouts[0].0,
                b as _,
                layouts[1].0,
                c as _,
                layouts[2].0,
                d as _,
                layouts[3].0,
                &self.algorithm,
                blas.workspace.pointer() as _,
                WORKSPACE_BYTES,
                graph::destination(&blas.stream).cast(),
            )
        }
        .map_err(broken)
    }
}
