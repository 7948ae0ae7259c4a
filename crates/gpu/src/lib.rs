//! The GPU back end: one lowering of plans to kernels, over a thin host for each API.

mod backend;
mod cuda;
mod device;
mod lower;
mod pipelines;
mod program;
mod resident;
mod transfer;
mod vulkan;

pub use backend::Gpu;
pub use rorqual_kernels::{MatrixUnit, Profile};

use rorqual_ops::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Cuda,
    Vulkan,
}

impl std::fmt::Display for Api {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Cuda => "cuda",
            Self::Vulkan => "vulkan",
        })
    }
}

/// A device that can be opened.
#[derive(Clone, Debug)]
pub struct Adapter {
    pub api: Api,
    /// The API's own number for it.
    pub index: usize,
    pub name: String,
    /// Whether the processor only imitates a GPU.
    pub software: bool,
    /// Bytes of memory in all.
    pub memory: u64,
}

/// The devices that an API can run kernels on, best first: none if it has no driver here. The
/// error says what is missing for a device that is there.
pub fn adapters(api: Api) -> Result<Vec<Adapter>> {
    match api {
        Api::Cuda => cuda::adapters(),
        Api::Vulkan => vulkan::adapters(),
    }
}
