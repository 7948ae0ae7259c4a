//! Fills slots in the host's memory from the files, with many reads at once.

use std::ptr::{NonNull, slice_from_raw_parts_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver};

use rayon::ThreadPool;
use rorqual_ops::{Bytes, Error, Result};

use crate::banks::SECTOR;
use crate::files::{pieces, readers};
use crate::{Fetch, Files, Part, Slots};

/// Bytes that one read owns.
struct Target(*mut [u8]);

// SAFETY: no other read, and no kernel, uses the bytes until the read has ended.
unsafe impl Send for Target {}

/// Experts on their way.
struct Batch {
    /// Each with a flag that makes its reads give up.
    fetches: Vec<(Fetch, Arc<AtomicBool>)>,
    /// Gets the index of a fetch for each read that failed or gave up, and closes after the last.
    failures: Receiver<(usize, Option<Error>)>,
}

pub struct Loader {
    slots: Slots,
    blocks: Vec<NonNull<u8>>,
    files: Arc<Files>,
    readers: ThreadPool,
    /// The reads for the last forecast.
    ahead: Option<Batch>,
    bytes_read: Arc<AtomicU64>,
}

// SAFETY: the blocks are written only on behalf of `&mut self`, and so is the receiver read.
unsafe impl Send for Loader {}
// SAFETY: as above.
unsafe impl Sync for Loader {}

impl Loader {
    /// # Safety
    /// `blocks` must be the starts of memory of the sizes in [`crate::Banks::blocks`], which outlives
    /// the loader. Others may only read it, and only the experts of the last [`Self::require`].
    pub unsafe fn new(slots: Slots, blocks: Vec<NonNull<u8>>) -> Result<Self> {
        let banks = slots.banks();
        let aligned = (banks.blocks().zip(&blocks))
            .all(|(bytes, start)| bytes == 0 || start.addr().get().is_multiple_of(SECTOR));
        let matrices = banks.layers().iter().flat_map(|layer| layer.matrices());
        // The system's cache would hold each expert a second time, outside the budget.
        let direct = aligned && banks.alignment == SECTOR;
        let files = Files::open(matrices.map(|matrix| &**matrix), direct)?;
        Ok(Self {
            readers: readers()?,
            files: Arc::new(files),
            slots,
            blocks,
            ahead: None,
            bytes_read: Arc::default(),
        })
    }

    pub fn slots(&self) -> &Slots {
        &self.slots
    }

    pub fn begin_step(&mut self, phase: rorqual_ops::Phase, rows: usize) {
        self.slots.begin_step(phase, rows);
    }

    /// Where a part of an expert lies.
    fn address(&self, part: &Part) -> *mut u8 {
        self.blocks[part.block].as_ptr().wrapping_add(part.offset)
    }

    /// The arrays of each matrix of an expert of the last [`Self::require`].
    pub fn arrays(&self, layer: usize, expert: usize) -> [[&[u8]; 3]; 3] {
        let slot = self.slots.required_slot(layer, expert);
        let mut arrays = [[&[][..]; 3]; 3];
        for part in self
            .slots
            .banks()
            .parts(layer, expert, slot.expect("it was required"))
        {
            // SAFETY: the part is in its block, and keeps its slot while the loader is borrowed.
            arrays[part.matrix][part.array] =
                unsafe { std::slice::from_raw_parts(self.address(&part), part.bytes.len()) };
        }
        arrays
    }

    /// Returns once a layer's chosen experts are in their slots, with those of `forecast`, a later
    /// layer and its likely ids, on their way. The last call's experts must no longer be in use.
    pub fn require(
        &mut self,
        layer: usize,
        ids: &[u32],
        forecast: Option<(usize, &[u32])>,
    ) -> Result<()> {
        self.end_forecast(|fetch| fetch.layer == layer && ids.contains(&(fetch.expert as u32)));
        let missing = self.slots.require(layer, ids);
        let needed = self.start(missing);
        forecast.inspect(|(layer, ids)| self.foresee(*layer, ids));
        self.finish(needed)
    }

    /// Sends for a layer's likely experts, in place of any that are on their way.
    pub fn foresee(&mut self, layer: usize, ids: &[u32]) {
        self.end_forecast(|_| false);
        let likely = self.slots.foresee(layer, ids);
        self.ahead = Some(self.start(likely));
    }

    /// Waits for the foreseen experts that are `wanted`, and gives up the others.
    fn end_forecast(&mut self, wanted: impl Fn(&Fetch) -> bool) {
        if let Some(batch) = self.ahead.take() {
            for (fetch, unwanted) in &batch.fetches {
                unwanted.store(!wanted(fetch), Relaxed);
            }
            // An expert that failed is read again if it is needed, and reported then.
            self.finish(batch).ok();
        }
    }

    fn start(&self, fetches: Vec<Fetch>) -> Batch {
        let (report, failures) = mpsc::channel();
        let fetches = Vec::from_iter(
            fetches
                .into_iter()
                .map(|it| (it, Arc::<AtomicBool>::default())),
        );
        for (index, (fetch, unwanted)) in fetches.iter().enumerate() {
            let parts = self.slots.parts(*fetch);
            for (bytes, target, lead) in parts.flat_map(|part| self.reads(part)) {
                let (files, bytes_read) = (self.files.clone(), self.bytes_read.clone());
                let (report, unwanted) = (report.clone(), unwanted.clone());
                self.readers.spawn(move || {
                    let target = target;
                    if unwanted.load(Relaxed) {
                        report.send((index, None)).ok();
                        return;
                    }
                    // SAFETY: the bytes are in this expert's slot, which keeps its holder, and
                    // has no reader, until `finish` has seen `report` dropped.
                    match files.read(&bytes, unsafe { &mut *target.0 }, lead) {
                        Ok(()) => _ = bytes_read.fetch_add(bytes.len() as u64, Relaxed),
                        Err(error) => _ = report.send((index, Some(error))),
                    }
                });
            }
        }
        Batch { fetches, failures }
    }

    /// The [`pieces`] of a part, in its slot.
    fn reads<'a>(&self, part: Part<'a>) -> impl Iterator<Item = (Bytes, Target, usize)> + use<'a> {
        let alignment = self.slots.banks().alignment;
        let skew = part.offset % alignment;
        let start = self.address(&part).wrapping_sub(skew);
        pieces(part.bytes, skew, alignment).map(move |(bytes, room, lead)| {
            let target = slice_from_raw_parts_mut(start.wrapping_add(room.start), room.len());
            (bytes, Target(target), lead)
        })
    }

    fn finish(&mut self, batch: Batch) -> Result<()> {
        let mut outcome = Ok(());
        for (index, error) in Vec::from_iter(batch.failures) {
            self.slots.forget(batch.fetches[index].0);
            outcome = outcome.and(error.map_or(Ok(()), Err));
        }
        self.slots.count_read(self.bytes_read.swap(0, Relaxed));
        outcome
    }
}

impl Drop for Loader {
    fn drop(&mut self) {
        self.end_forecast(|_| false);
    }
}
