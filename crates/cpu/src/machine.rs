//! What the operating system provides: memory, and facts about the processor.

use std::num::NonZero;

use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};
use rorqual_ops::{Error, Result};
use sysinfo::{CpuRefreshKind, Pid, Process, ProcessRefreshKind, ProcessesToUpdate, System};

/// Zeroed memory whose pages cost nothing until they are written.
pub struct Region(MmapRaw);

impl Region {
    pub fn new(bytes: usize) -> Result<Self> {
        let map = MmapOptions::new().len(bytes).no_reserve_swap().map_anon();
        let map = map.map_err(|why| {
            Error::Device(format!(
                "cannot set aside {bytes} bytes of memory ({why}); try a smaller context"
            ))
        })?;
        Ok(Self(map.into()))
    }

    /// A region that will be used whole, and so gains from large pages.
    pub fn dense(bytes: usize) -> Result<Self> {
        let region = Self::new(bytes)?;
        // Only a hint: small pages work too.
        #[cfg(target_os = "linux")]
        let _ = region.0.advise(memmap2::Advice::HugePage);
        Ok(region)
    }

    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    /// `count` values, from `offset` bytes in.
    pub fn values<T: Pod>(&self, offset: usize, count: usize) -> *mut [T] {
        assert!(offset + count * size_of::<T>() <= self.bytes());
        assert!(offset.is_multiple_of(align_of::<T>()));
        std::ptr::slice_from_raw_parts_mut(self.0.as_mut_ptr().wrapping_add(offset).cast(), count)
    }
}

fn system() -> System {
    System::new().expect("only unsupported operating systems fail")
}

/// Bytes that are free or hold only cached files, within the limits of the process's control group
/// and of those above it.
pub fn available_memory() -> u64 {
    let mut system = system();
    system.refresh_memory();
    let pid = Pid::from_u32(std::process::id());
    let only = ProcessesToUpdate::Some(&[pid]);
    system.refresh_processes_specifics(only, false, ProcessRefreshKind::nothing().without_tasks());
    // A container may show its own group as the root, and not under the name that the process has.
    let limits = system.process(pid).and_then(Process::cgroup_limits);
    let limits = limits.or_else(|| system.cgroup_limits());
    let allowed = limits.map_or(u64::MAX, |l| l.total_memory.saturating_sub(l.rss));
    system.available_memory().min(allowed)
}

/// One thread for each core that this process may use, since two on a core would share its vector
/// units. Apple's efficiency cores are left out: they hold up the end of every operation.
pub fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, NonZero::get);
    let cores = performance_cores().or_else(|| System::physical_core_count().ok());
    cores.map_or(allowed, |cores| cores.clamp(1, allowed))
}

#[cfg(target_os = "macos")]
fn performance_cores() -> Option<usize> {
    let name = c"hw.perflevel0.physicalcpu".as_ptr();
    let (mut cores, mut size) = (0u32, size_of::<u32>());
    let value = (&raw mut cores).cast();
    // SAFETY: the name ends in a zero, and `size` is that of the value that is written.
    let status = unsafe { libc::sysctlbyname(name, value, &mut size, std::ptr::null_mut(), 0) };
    (status == 0).then_some(cores as usize)
}

#[cfg(not(target_os = "macos"))]
fn performance_cores() -> Option<usize> {
    None
}

pub fn processor_name() -> String {
    let mut system = system();
    system.refresh_cpu_list(CpuRefreshKind::nothing());
    let brand = system.cpus().first().map(|cpu| cpu.brand().trim());
    let brand = brand.filter(|brand| !brand.is_empty());
    brand.unwrap_or(std::env::consts::ARCH).to_owned()
}
