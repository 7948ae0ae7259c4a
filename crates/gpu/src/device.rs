//! What a host must provide. Everything that can be portable lives outside it.

use std::ops::Range;
use std::ptr::NonNull;
use std::time::Duration;

use rorqual_kernels::compile::{Compiled, INFO_WORDS};
use rorqual_kernels::{Launch, Profile};
use rorqual_ops::{Bytes, Error, Result, Shape};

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

#[derive(Clone)]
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

/// A range of a staging buffer, and where its bytes go to or come from.
pub type Transfer = (Range<usize>, Address);

/// Bytes of a staging buffer up to the end of the last range.
pub fn staged_bytes(copies: &[Transfer]) -> usize {
    copies.iter().map(|(range, _)| range.end).max().unwrap_or(0)
}

/// Transfers and runs take effect in the order of the calls.
pub trait Device: Send + Sync {
    fn profile(&self) -> Profile;

    /// Bytes that were free when the device was opened.
    fn free_bytes(&self) -> u64;

    /// Whether those are the host's too.
    fn shares_memory(&self) -> bool;

    fn largest_allocation(&self) -> usize;

    /// Names everything, other than the launch, that [`Device::compile`] depends on.
    fn compiler(&self) -> String;

    /// Names the hardware and the driver, on which it depends whether a kernel works.
    fn driver(&self) -> String;

    fn compile(&self, launch: &Launch) -> Result<Compiled<Vec<u8>>>;

    fn install(&self, kernel: &Compiled<Vec<u8>>, launch: &Launch) -> Result<Pipeline>;

    fn allocate(&mut self, bytes: usize) -> Result<Allocation>;

    /// Lets kernels read bytes where they lie, on a device that shares the host's memory.
    ///
    /// For each group this gives the address of each part, or `None` if the group must be
    /// uploaded. A group's parts are in one allocation, as far apart and as aligned as they are on
    /// the host. New allocations are added to `views`, and keep their bytes alive until freed.
    fn wrap(
        &mut self,
        groups: &[Vec<&Bytes>],
        _views: &mut Vec<Allocation>,
    ) -> Vec<Option<Vec<Address>>> {
        vec![None; groups.len()]
    }

    /// Where the host can write the device's memory, if it can.
    fn contents(&self, _address: Address) -> Option<NonNull<u8>> {
        None
    }

    /// Locks parts of mapped files in the host's memory, in place of any locked before, and says
    /// whether [`Device::send_pinned`] can take them all. `progress` is told what part is done.
    fn pin(&mut self, _parts: &[&Bytes], _progress: &mut dyn FnMut(f64)) -> bool {
        false
    }

    /// Waits for the device first. Recordings that use the allocation must not run again.
    fn free(&mut self, allocation: Allocation) -> Result<()>;

    /// A staging buffer that no transfer is using.
    fn staging(&mut self) -> Result<&mut [u8]>;

    /// Starts copying ranges of the buffer that [`Device::staging`] last gave.
    fn send(&mut self, copies: &[Transfer]) -> Result<()>;

    /// As [`Device::send`], but the copies need not wait for recordings that have been started,
    /// so those must not touch the targets. Later recordings wait for the copies.
    fn send_beside(&mut self, copies: &[Transfer]) -> Result<()> {
        self.send(copies)
    }

    /// As [`Device::send_beside`], from bytes that are pinned.
    fn send_pinned(&mut self, _bytes: &Bytes, _to: Address) -> Result<()> {
        Err(Error::Invalid("nothing is pinned".into()))
    }

    /// Waits for the copies of those two.
    fn await_beside(&mut self) -> Result<()> {
        Ok(())
    }

    /// Fills ranges of a staging buffer, with one wait, and gives it up to the end of the last.
    fn receive(&mut self, copies: &[Transfer]) -> Result<&[u8]>;

    /// `shape` is that of their plan, and bounds how long each may take.
    ///
    /// # Safety
    /// Kernels check no bounds. Whenever they run, the dispatches must stay inside allocations
    /// of this device, and `after` must order all those that touch what another writes.
    unsafe fn record(&mut self, dispatches: &[Dispatch], shape: Shape) -> Result<Recording>;

    fn discard(&mut self, recording: Recording);

    /// Starts a recording, whose last run must have been waited for.
    fn start(&mut self, recording: Recording) -> Result<()>;

    /// Runs a recording, and then does as [`Device::receive`].
    fn run(&mut self, recording: Recording, reply: &[Transfer]) -> Result<&[u8]> {
        self.start(recording)?;
        self.receive(reply)
    }

    /// Runs dispatches one after another and times each.
    ///
    /// # Safety
    /// As for [`Device::record`].
    unsafe fn time(&mut self, dispatches: &[Dispatch]) -> Result<Vec<Duration>>;
}
