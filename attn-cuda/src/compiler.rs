//! NVRTC.

use std::ffi::{CString, c_char};

use attn_api::{Error, Result};
use cudarc::nvrtc::result::{self as nvrtc, NvrtcError};
use cudarc::nvrtc::sys::{self, nvrtcProgram, nvrtcResult};

use crate::errors::failure;
use crate::libraries::require_nvrtc;

/// A compute capability, such as 86 for 8.6.
pub(crate) type Architecture = u32;

pub(crate) const AMPERE: Architecture = 80;
pub(crate) const HOPPER: Architecture = 90;

/// A compiled program.
pub(crate) struct Compiled(nvrtcProgram);

/// All that decides a source's machine code, apart from the source.
pub(crate) fn settings(architecture: Architecture) -> Result<String> {
    require_nvrtc()?;
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the library is present, and both pointers are to live integers.
    unsafe { sys::nvrtcVersion(&mut major, &mut minor) }.result().map_err(broken)?;
    Ok(format!("NVRTC {major}.{minor} {}", options(architecture).join(" ")))
}

fn options(architecture: Architecture) -> [String; 3] {
    // wgmma exists only in Hopper's own instruction set.
    let suffix = if architecture == HOPPER { "a" } else { "" };
    [
        format!("--gpu-architecture=sm_{architecture}{suffix}"),
        "--std=c++17".into(),
        "--ptxas-options=-v".into(),
    ]
}

fn broken(error: NvrtcError) -> Error {
    failure(format!("NVRTC: {:?}", error.0))
}

impl Compiled {
    pub(crate) fn new(source: &str, architecture: Architecture) -> Result<Self> {
        require_nvrtc()?;
        let source = CString::new(source).map_err(|error| failure(error.to_string()))?;
        let program = Self(nvrtc::create_program(&source, Some(c"attention.cu")).map_err(broken)?);
        // SAFETY: the program was just created, and its source is alive.
        match unsafe { nvrtc::compile_program(program.0, &options(architecture)) } {
            Ok(()) => Ok(program),
            Err(NvrtcError(nvrtcResult::NVRTC_ERROR_INVALID_OPTION)) => Err(failure(format!(
                "this NVRTC cannot compile for sm_{architecture}; cards before sm_75 need NVRTC 12, \
                 and a newer card needs a newer one: {}",
                program.log()?
            ))),
            Err(error) => Err(failure(format!("NVRTC: {:?}: {}", error.0, program.log()?))),
        }
    }

    pub(crate) fn cubin(&self) -> Result<Vec<u8>> {
        self.fetch(sys::nvrtcGetCUBINSize, sys::nvrtcGetCUBIN)
    }

    pub(crate) fn ptx(&self) -> Result<String> {
        self.fetch(sys::nvrtcGetPTXSize, sys::nvrtcGetPTX).map(text)
    }

    /// Errors and warnings, and each function's registers and spills.
    pub(crate) fn log(&self) -> Result<String> {
        self.fetch(sys::nvrtcGetProgramLogSize, sys::nvrtcGetProgramLog).map(text)
    }

    fn fetch(
        &self,
        get_size: unsafe fn(nvrtcProgram, *mut usize) -> nvrtcResult,
        get: unsafe fn(nvrtcProgram, *mut c_char) -> nvrtcResult,
    ) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the program is alive, and `size` is a live integer.
        unsafe { get_size(self.0, &mut size) }.result().map_err(broken)?;
        let mut bytes = vec![0_u8; size];
        // SAFETY: `get` writes the number of bytes that its partner `get_size` gave.
        unsafe { get(self.0, bytes.as_mut_ptr().cast()) }.result().map_err(broken)?;
        Ok(bytes)
    }
}

fn text(bytes: Vec<u8>) -> String {
    String::from_utf8_lossy(&bytes).trim_end_matches('\0').into()
}

impl Drop for Compiled {
    fn drop(&mut self) {
        // SAFETY: the program is alive, and this is its only owner.
        let _ = unsafe { nvrtc::destroy_program(self.0) };
    }
}
