//! The Metal host. All its logic is here, and runs on any system over a [`Driver`].

#[cfg(target_os = "macos")]
mod apple;
mod driver;
mod heartbeat;

pub use driver::{Command, Driver, Limits};

use std::ptr::NonNull;
use std::sync::Mutex;
use std::time::Duration;

use rorqual_kernels::compile::Compiled;
use rorqual_kernels::{Launch, Profile};
use rorqual_ops::{Bytes, Error, Result, Shape};

use crate::Adapter;
use crate::device::{
    Address, Allocation, Device, Dispatch, Pipeline, Recording, STAGING_BYTES, Transfer,
    staged_bytes,
};
use crate::schedule::{self, Batch, Wave};
use crate::views;
use heartbeat::Heartbeat;

/// Waves in a step's first command buffer, which the GPU has to wait for.
const LEAD_WAVES: usize = 8;

#[cfg(target_os = "macos")]
pub(crate) use apple::adapters;

#[cfg(not(target_os = "macos"))]
pub(crate) fn adapters() -> Result<Vec<Adapter>> {
    Ok(Vec::new())
}

#[cfg(target_os = "macos")]
pub(crate) fn open(adapter: &Adapter) -> Result<Box<dyn Device>> {
    Ok(Box::new(Metal::new(apple::Apple::open(adapter.index)?)))
}

#[cfg(not(target_os = "macos"))]
pub(crate) fn open(_: &Adapter) -> Result<Box<dyn Device>> {
    Err(Error::Unsupported("only macOS has Metal".into()))
}

struct Held<B> {
    buffer: B,
    length: usize,
    /// The file that a view shows.
    _viewed: Option<Bytes>,
}

/// Every run is waited for, so between calls the GPU is idle and the host may touch any buffer.
pub(crate) struct Metal<D: Driver> {
    /// First, so that it stops before the rest is dropped.
    heartbeat: Heartbeat,
    driver: D,
    limits: Limits,
    staging: Vec<u8>,
    buffers: Vec<Option<Held<D::Buffer>>>,
    pipelines: Mutex<Vec<D::Pipeline>>,
    /// Metal cannot replay a command buffer, so these are encoded again for each step.
    recordings: Vec<Option<(Vec<Dispatch>, Vec<Batch>)>>,
}

impl<D: Driver> Metal<D> {
    pub fn new(driver: D) -> Self {
        Self {
            heartbeat: Heartbeat::start(driver.residency_request()),
            limits: driver.limits(),
            driver,
            staging: vec![0; STAGING_BYTES],
            buffers: Vec::new(),
            pipelines: Mutex::default(),
            recordings: Vec::new(),
        }
    }

    fn hold(&mut self, buffer: D::Buffer, length: usize, viewed: Option<Bytes>) -> Allocation {
        self.heartbeat.extend();
        self.buffers.push(Some(Held {
            buffer,
            length,
            _viewed: viewed,
        }));
        Allocation(self.buffers.len() - 1)
    }

    fn held(&self, allocation: Allocation) -> &Held<D::Buffer> {
        let held = self.buffers[allocation.0].as_ref();
        held.expect("it was not freed")
    }

    fn locate(&self, address: Address, bytes: usize) -> *mut u8 {
        let held = self.held(address.allocation);
        assert!(address.offset + bytes <= held.length);
        D::contents(&held.buffer).wrapping_add(address.offset)
    }

    /// A kernel takes its buffers at indices from 0, and then its info block.
    fn commands<'a>(
        &'a self,
        pipelines: &'a [D::Pipeline],
        dispatch: &'a Dispatch,
    ) -> impl Iterator<Item = Command<'a, D>> {
        let bind = |(index, address): (usize, &Address)| Command::Buffer {
            index,
            buffer: &self.held(address.allocation).buffer,
            offset: address.offset,
        };
        let info = Command::Bytes {
            index: dispatch.buffers.len(),
            bytes: bytemuck::cast_slice(&dispatch.info),
        };
        let launch = Command::Dispatch {
            cubes: dispatch.cubes.map(|count| count as usize),
            threads: dispatch.threads as usize,
        };
        let pipeline = Command::Pipeline(&pipelines[dispatch.pipeline.0]);
        let buffers = dispatch.buffers.iter().enumerate().map(bind);
        [pipeline].into_iter().chain(buffers).chain([info, launch])
    }

    /// Submits each batch as soon as it is encoded, and then waits. Gives the GPU's time on each.
    ///
    /// # Safety
    /// As for [`Device::record`].
    unsafe fn execute(&self, dispatches: &[Dispatch], batches: &[Batch]) -> Result<Vec<Duration>> {
        self.heartbeat.extend();
        let pipelines = self.pipelines.lock().expect("no holder panics");
        let submit = |batch: &Batch| {
            let mut commands = batch.iter().enumerate().flat_map(|(index, wave)| {
                let members = wave.iter().map(|&member| &dispatches[member]);
                // Metal forbids an empty grid.
                let members = members.filter(|dispatch| !dispatch.cubes.contains(&0));
                let barrier = (index > 0).then_some(Command::Barrier);
                let work = members.flat_map(|dispatch| self.commands(&pipelines, dispatch));
                barrier.into_iter().chain(work)
            });
            // SAFETY: the caller's promise, and nothing is freed before the waits below.
            unsafe { self.driver.submit(&mut commands) }
        };
        // After a gap, later batches would read what was never written.
        let (mut submitted, mut refusal) = (Vec::with_capacity(batches.len()), None);
        for batch in batches {
            match submit(batch) {
                Ok(commands) => submitted.push(commands),
                Err(error) => {
                    refusal = Some(error);
                    break;
                }
            }
        }
        // The last is waited for first, so that the thread sleeps once. Even after an error all
        // are waited for, and the earliest error is the cause.
        let ends = submitted.into_iter().rev();
        let ends: Vec<_> = ends.map(|commands| self.driver.wait(commands)).collect();
        ends.into_iter().rev().chain(refusal.map(Err)).collect()
    }
}

impl<D: Driver> Device for Metal<D> {
    fn profile(&self) -> Profile {
        self.limits.profile
    }

    fn free_bytes(&self) -> u64 {
        self.limits.working_set
    }

    fn shares_memory(&self) -> bool {
        true
    }

    fn largest_allocation(&self) -> usize {
        self.limits.largest_buffer
    }

    fn compiler(&self) -> String {
        // macOS keeps its own cache of the machine code.
        "msl".into()
    }

    fn driver(&self) -> String {
        self.limits.driver.clone()
    }

    fn compile(&self, launch: &Launch) -> Result<Compiled<Vec<u8>>> {
        let source = launch.msl().map_err(Error::Device)?;
        Ok(Compiled {
            code: source.code.into_bytes(),
            shared_bytes: source.shared_bytes,
        })
    }

    fn install(&self, kernel: &Compiled<Vec<u8>>, launch: &Launch) -> Result<Pipeline> {
        let pipeline = self
            .driver
            .pipeline(&String::from_utf8_lossy(&kernel.code))?;
        // A dispatch that broke either rule would do nothing, or abort the process.
        let (plane, most_threads) = self.driver.threads(&pipeline);
        if plane != launch.profile.plane || most_threads < launch.threads {
            return Err(Error::Unsupported(format!(
                "it needs {} threads in simdgroups of {}, and Metal gives it {most_threads} in simdgroups of {plane}",
                launch.threads, launch.profile.plane
            )));
        }
        let mut pipelines = self.pipelines.lock().expect("no holder panics");
        pipelines.push(pipeline);
        Ok(Pipeline(pipelines.len() - 1))
    }

    fn allocate(&mut self, bytes: usize) -> Result<Allocation> {
        let length = bytes.max(1);
        let fits = length <= self.limits.largest_buffer;
        match fits.then(|| self.driver.buffer(length)).flatten() {
            Some(buffer) => Ok(self.hold(buffer, length, None)),
            None => Err(Error::Device(format!(
                "Metal cannot allocate {bytes} bytes; close other programs or lower --context"
            ))),
        }
    }

    fn wrap(
        &mut self,
        groups: &[Vec<&Bytes>],
        views: &mut Vec<Allocation>,
    ) -> Vec<Option<Vec<Address>>> {
        let mut addresses = vec![None; groups.len()];
        for view in views::cover(groups, self.limits.page, self.limits.largest_buffer) {
            let file = groups[view.groups[0]][0];
            let start = NonNull::from(&file.whole()[view.bytes.start..]).cast::<u8>();
            // SAFETY: these are whole pages, each with a byte of `file`, which `hold` keeps.
            let Some(buffer) = (unsafe { self.driver.view(start, view.bytes.len()) }) else {
                continue;
            };
            let allocation = self.hold(buffer, view.bytes.len(), Some(file.clone()));
            views.push(allocation);
            let address = |part: &&Bytes| Address {
                allocation,
                offset: part.as_ptr().addr() - start.addr().get(),
            };
            for group in view.groups {
                addresses[group] = Some(groups[group].iter().map(address).collect());
            }
        }
        addresses
    }

    fn contents(&self, address: Address) -> Option<NonNull<u8>> {
        NonNull::new(self.locate(address, 0))
    }

    fn free(&mut self, allocation: Allocation) -> Result<()> {
        let held = self.buffers[allocation.0].take().expect("it is freed once");
        self.driver.release(held.buffer);
        Ok(())
    }

    fn staging(&mut self) -> Result<&mut [u8]> {
        Ok(&mut self.staging)
    }

    fn send(&mut self, copies: &[Transfer]) -> Result<()> {
        for (range, to) in copies {
            let (from, to) = (&self.staging[range.clone()], self.locate(*to, range.len()));
            // SAFETY: `locate` checked the range, and the GPU is idle.
            unsafe { to.copy_from_nonoverlapping(from.as_ptr(), from.len()) };
        }
        Ok(())
    }

    fn receive(&mut self, copies: &[Transfer]) -> Result<&[u8]> {
        for (range, from) in copies {
            let from = self.locate(*from, range.len());
            let to = &mut self.staging[range.clone()];
            // SAFETY: `locate` checked the range, and the GPU is idle.
            unsafe { from.copy_to_nonoverlapping(to.as_mut_ptr(), to.len()) };
        }
        Ok(&self.staging[..staged_bytes(copies)])
    }

    unsafe fn record(&mut self, dispatches: &[Dispatch], shape: Shape) -> Result<Recording> {
        let batches = schedule::batches(dispatches, shape, LEAD_WAVES);
        self.recordings.push(Some((dispatches.to_vec(), batches)));
        Ok(Recording(self.recordings.len() - 1))
    }

    fn discard(&mut self, recording: Recording) {
        self.recordings[recording.0] = None;
    }

    fn start(&mut self, recording: Recording) -> Result<()> {
        let recorded = self.recordings[recording.0].as_ref();
        let (dispatches, batches) = recorded.expect("it was not discarded");
        // SAFETY: the promise made to `record`.
        unsafe { self.execute(dispatches, batches) }.map(drop)
    }

    unsafe fn time(&mut self, dispatches: &[Dispatch]) -> Result<Vec<Duration>> {
        // Apple GPUs take no time stamps within an encoder. Buffers that were queued together
        // could overlap, so each is waited for.
        let alone = |index| {
            // SAFETY: the caller's promise.
            Ok(unsafe { self.execute(dispatches, &[vec![Wave::from([index])]]) }?[0])
        };
        (0..dispatches.len()).map(alone).collect()
    }
}

impl<D: Driver> Drop for Metal<D> {
    fn drop(&mut self) {
        for held in self.buffers.drain(..).flatten() {
            self.driver.release(held.buffer);
        }
    }
}
