//! NVIDIA's run-time compiler, which needs no GPU and no toolkit headers.

use std::ffi::{CStr, CString};

use cudarc::nvrtc::{result, sys};
use rorqual_ops::{Error, Result};

const MISSING: &str = "an NVIDIA card is here but NVRTC (libnvrtc) 12 or later is not: install NVIDIA's \
    `cuda-nvrtc` package, `libnvrtc12` on Debian and Ubuntu, or `nvidia-cuda-nvrtc` from PyPI \
    with its lib folder on LD_LIBRARY_PATH";

/// The installed version, such as `(13, 0)`.
pub fn version() -> Result<(i32, i32)> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the first call only tries to load the library, without which the second would panic.
    unsafe {
        if !sys::is_culib_present() {
            return Err(Error::Unsupported(MISSING.into()));
        }
        sys::nvrtcVersion(&mut major, &mut minor)
            .result()
            .map_err(failed)?;
    }
    if major < 12 {
        return Err(Error::Unsupported(MISSING.into()));
    }
    Ok((major, minor))
}

fn failed(error: impl std::fmt::Display) -> Error {
    Error::Device(format!("NVRTC: {error}"))
}

pub fn options(capability: u32) -> [String; 5] {
    [
        format!("--gpu-architecture=sm_{capability}"),
        "--std=c++17".into(),
        // Left to itself, the compiler may round two variants of one kernel differently.
        "--fmad=false".into(),
        // Within two ulps, as on Vulkan, and without the branches of the exact forms.
        "--prec-div=false".into(),
        "--prec-sqrt=false".into(),
    ]
}

/// Makes machine code, which unlike PTX also loads on a driver a little older than NVRTC.
pub fn compile(source: &str, capability: u32) -> Result<Vec<u8>> {
    let source = CString::new(source).map_err(failed)?;
    let program = result::create_program(&source, None).map_err(failed)?;
    // SAFETY: `program` and `source` live until `destroy_program`, the log ends in a zero, and
    // `cubin` has the size that NVRTC asks for.
    unsafe {
        let cubin = || {
            if result::compile_program(program, &options(capability)).is_err() {
                let log = result::get_program_log(program).map_err(failed)?;
                return Err(failed(CStr::from_ptr(log.as_ptr()).to_string_lossy()));
            }
            let mut size = 0;
            sys::nvrtcGetCUBINSize(program, &mut size)
                .result()
                .map_err(failed)?;
            let mut cubin = vec![0u8; size];
            sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast())
                .result()
                .map_err(failed)?;
            Ok(cubin)
        };
        let cubin = cubin();
        result::destroy_program(program).map_err(failed)?;
        cubin
    }
}
