//! The GPU back end: one lowering of plans to kernels, over a thin host for each API.
//!
//! Describe the work as a [`rorqual_ops::Plan`], open one of the [`adapters`] as a [`Gpu`], and use
//! that as a [`rorqual_ops::Backend`]. A [`Fallback`] around it checks its kernels first. The
//! `layer` example runs experts and sparse attention in this way.

#![warn(missing_docs)]

mod access;
mod backend;
mod cuda;
mod device;
mod fallback;
mod lower;
#[doc(hidden)]
pub mod metal;
mod outbox;
mod pager;
mod pipelines;
mod program;
mod resident;
mod schedule;
mod state;
mod transfer;
mod views;
mod vulkan;

pub use backend::Gpu;
pub use fallback::{Duty, Fallback, Fault, first_departure};
pub use rorqual_kernels::{MatrixUnit, Profile};

use rorqual_ops::Result;

/// Left to the driver, for compiled kernels and recordings.
const RESERVE_BYTES: u64 = 512 << 20;

/// A way to reach a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    /// On Apple Silicon, with macOS 15 or later.
    Metal,
    /// On NVIDIA cards.
    Cuda,
    /// On any card with Vulkan 1.2, and through MoltenVK on Intel Macs.
    Vulkan,
}

impl Api {
    /// Best first.
    pub const ALL: [Self; 3] = [Self::Metal, Self::Cuda, Self::Vulkan];
}

impl std::fmt::Display for Api {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Metal => "metal",
            Self::Cuda => "cuda",
            Self::Vulkan => "vulkan",
        })
    }
}

/// A device that can be opened.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// How it is reached. One card may be listed under two.
    pub api: Api,
    /// The API's own number for it.
    pub index: usize,
    /// As the driver gives it.
    pub name: String,
    /// Whether the processor only imitates a GPU.
    pub software: bool,
    /// Bytes of memory in all, or on a Mac the working set that the system recommends.
    pub memory: u64,
}

impl Adapter {
    /// How to let the device use `bytes`, if only a setting stands in the way.
    pub fn how_to_allow(&self, bytes: u64) -> Option<String> {
        let (limit, needed) = (self.memory >> 20, (bytes + RESERVE_BYTES).div_ceil(1 << 20));
        (self.api == Api::Metal && needed > limit).then(|| {
            format!(
                "macOS lets the GPU use {limit} MiB, and `sudo sysctl iogpu.wired_limit_mb={needed}` \
                 raises that until the next restart, if it leaves 8 GiB or so for the system"
            )
        })
    }
}

/// The devices that an API can run kernels on, best first: none if it has no driver here. The
/// error says what is missing for a device that is there.
pub fn adapters(api: Api) -> Result<Vec<Adapter>> {
    match api {
        Api::Metal => metal::adapters(),
        Api::Cuda => cuda::adapters(),
        Api::Vulkan => vulkan::adapters(),
    }
}
