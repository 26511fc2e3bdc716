//! Looks for the driver and the libraries before cudarc does, because cudarc panics on a missing one.

use std::sync::OnceLock;

use attn_api::Result;
use libloading::Library;

use crate::errors::unavailable;

pub(crate) fn require_driver() -> Result<()> {
    static DRIVER: OnceLock<Option<Library>> = OnceLock::new();
    match DRIVER.get_or_init(|| open(&["cuda", "nvcuda"])) {
        None => Err(unavailable(
            "no NVIDIA driver (libcuda) was found; install one for CUDA 12.8 or later",
        )),
        Some(driver) if !exports(driver, "cuEventElapsedTime_v2") => {
            Err(unavailable("the NVIDIA driver is too old; install one for CUDA 12.8 or later"))
        }
        Some(_) => Ok(()),
    }
}

pub(crate) fn require_nvrtc() -> Result<()> {
    static NVRTC: OnceLock<Option<Library>> = OnceLock::new();
    let problem = match NVRTC.get_or_init(|| open(&["nvrtc"])) {
        None => "was not found",
        Some(nvrtc) if !exports(nvrtc, "nvrtcGetLTOIR") => "is older than CUDA 12",
        Some(_) => return Ok(()),
    };
    let advice = how_to_install("nvidia-cuda-nvrtc");
    Err(unavailable(format!("the NVRTC library (libnvrtc) {problem}; {advice}")))
}

pub(crate) fn require_cublaslt() -> Result<()> {
    static CUBLASLT: OnceLock<Option<Library>> = OnceLock::new();
    check_cublaslt(CUBLASLT.get_or_init(|| open(&["cublasLt"])).as_ref())
}

fn check_cublaslt(library: Option<&Library>) -> Result<()> {
    if library.is_some_and(|library| exports(library, "cublasLtMatmulAlgoGetHeuristic")) {
        return Ok(());
    }
    Err(unavailable(format!(
        "matrix products need the cuBLASLt library (libcublasLt), which was not found; {}",
        how_to_install("nvidia-cublas")
    )))
}

fn how_to_install(package: &str) -> String {
    // cudarc looks only for the major version that it was built for, and older ones.
    let suffix = if cudarc::driver::sys::CUDA_VERSION < 13_000 { "-cu12" } else { "" };
    format!(
        "install the CUDA toolkit, or run `pip install {package}{suffix}` and add its `lib` folder \
         to LD_LIBRARY_PATH"
    )
}

/// Opens the same file that cudarc will.
fn open(names: &[&str]) -> Option<Library> {
    let mut files = names.iter().flat_map(|name| file_names(name));
    // SAFETY: these are NVIDIA's libraries, whose initialisers any program may run.
    files.find_map(|file| unsafe { Library::new(file) }.ok())
}

fn exports(library: &Library, symbol: &str) -> bool {
    // SAFETY: the symbol is looked up and never used.
    unsafe { library.get::<*const ()>(symbol) }.is_ok()
}

/// The usual ones among the names that cudarc tries. Its own list is not built when candle links it.
fn file_names(name: &str) -> [String; 7] {
    use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
    let major = cudarc::driver::sys::CUDA_VERSION / 1000;
    [
        DLL_SUFFIX.into(),
        format!("64{DLL_SUFFIX}"),
        format!("64_{major}{DLL_SUFFIX}"),
        format!("64_{major}0_0{DLL_SUFFIX}"),
        format!("{DLL_SUFFIX}.{major}"),
        format!("{DLL_SUFFIX}.12"),
        format!("{DLL_SUFFIX}.1"),
    ]
    .map(|ending| format!("{DLL_PREFIX}{name}{ending}"))
}

#[cfg(test)]
mod tests {
    use attn_api::Error;

    #[test]
    fn a_missing_cublaslt_is_unavailable_with_advice() {
        let error = super::check_cublaslt(super::open(&["cublasLtAbsent"]).as_ref()).unwrap_err();
        assert!(matches!(error, Error::Unavailable { .. }), "{error}");
        assert!(error.to_string().contains("pip install nvidia-cublas"), "{error}");
    }
}
