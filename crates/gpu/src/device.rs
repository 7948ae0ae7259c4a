//! What a host must provide. Everything that can be portable lives outside it.

use std::ops::Range;
use std::time::Duration;

use rorqual_kernels::compile::{Compiled, INFO_WORDS};
use rorqual_kernels::{Launch, Profile};
use rorqual_ops::Result;

/// Bytes in each of a host's two staging buffers.
pub const STAGING_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocation(pub usize);

#[derive(Clone, Copy, Debug)]
pub struct Pipeline(pub usize);

/// A recorded list of dispatches.
#[derive(Clone, Copy, Debug)]
pub struct Recording(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub allocation: Allocation,
    pub offset: usize,
}

impl Address {
    pub fn advanced(self, bytes: usize) -> Self {
        Self {
            offset: self.offset + bytes,
            ..self
        }
    }
}

pub struct Dispatch {
    pub pipeline: Pipeline,
    pub threads: u32,
    pub cubes: [u32; 3],
    pub buffers: Vec<Address>,
    pub info: [u32; INFO_WORDS],
    /// Earlier dispatches that must end first. None is implied by the others.
    pub after: Vec<usize>,
    /// Whether the kernel may be started before those end.
    pub waits_itself: bool,
}

/// For an API with barriers only: the earliest wave, counted from 0, that each dispatch can be in.
pub fn waves(dispatches: &[Dispatch]) -> Vec<usize> {
    let mut waves: Vec<usize> = Vec::with_capacity(dispatches.len());
    for dispatch in dispatches {
        waves.push(
            dispatch
                .after
                .iter()
                .map(|&earlier| waves[earlier] + 1)
                .max()
                .unwrap_or(0),
        );
    }
    waves
}

/// Transfers and runs take effect in the order of the calls.
pub trait Device: Send + Sync {
    fn profile(&self) -> Profile;

    /// Bytes that were free when the device was opened.
    fn free_bytes(&self) -> u64;

    fn largest_allocation(&self) -> usize;

    /// Names everything, other than the launch, that [`Device::compile`] depends on.
    fn compiler(&self) -> String;

    fn compile(&self, launch: &Launch) -> Result<Compiled<Vec<u8>>>;

    fn install(&self, kernel: &Compiled<Vec<u8>>) -> Result<Pipeline>;

    fn allocate(&mut self, bytes: usize) -> Result<Allocation>;

    /// Waits for the device first. Recordings that use the allocation must not run again.
    fn free(&mut self, allocation: Allocation) -> Result<()>;

    /// A staging buffer that no transfer is using.
    fn staging(&mut self) -> Result<&mut [u8]>;

    /// Starts copying ranges of the buffer that [`Device::staging`] last gave.
    fn send(&mut self, copies: &[(Range<usize>, Address)]) -> Result<()>;

    /// Fetches at most [`STAGING_BYTES`].
    fn receive(&mut self, from: Address, bytes: usize) -> Result<&[u8]>;

    /// # Safety
    /// Kernels check no bounds. Whenever they run, the dispatches must stay inside allocations
    /// of this device, and `after` must order all those that touch what another writes.
    unsafe fn record(&mut self, dispatches: &[Dispatch]) -> Result<Recording>;

    fn discard(&mut self, recording: Recording);

    /// Writes `words` at `step`, runs a recording, and returns the first `reply` words from there.
    fn run(
        &mut self,
        recording: Recording,
        step: Address,
        words: &[u32],
        reply: usize,
    ) -> Result<&[u32]>;

    /// Runs dispatches one after another and times each.
    ///
    /// # Safety
    /// As for [`Device::record`].
    unsafe fn time(&mut self, dispatches: &[Dispatch]) -> Result<Vec<Duration>>;
}
