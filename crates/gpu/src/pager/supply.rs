//! The ways by which an expert reaches its slot.

use std::ptr::NonNull;
use std::sync::Arc;

use rayon::prelude::*;
use rorqual_ops::{Bytes, ExpertSource, Paging, Phase, Result, preload};
use rorqual_paging::{Banks, Fetch, Files, Loader, Part, Slots};

use crate::device::{Address, Device};
use crate::resident::Resident;
use crate::transfer::{self, Parcel};

/// Between two reports of progress.
const PRELOADED_ARRAYS: usize = 128;

pub enum Supply {
    /// The host reads from the files straight into the device's memory.
    Shared(Loader),
    Bus(Bus),
}

/// Copies to a device that has memory of its own.
pub struct Bus {
    pub slots: Slots,
    files: Arc<Files>,
    /// Of each of [`Banks::blocks`] that is not empty.
    blocks: Vec<Option<Address>>,
    /// Whether the device copies from the mapped files themselves, and not from a staging buffer.
    pub pinned: bool,
}

impl Supply {
    pub fn new(
        device: &mut dyn Device,
        resident: &Resident,
        banks: &Banks,
        paging: Paging,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Self> {
        let (slots, blocks) = (Slots::new(banks.clone(), 0), resident.slot_blocks());
        let start = |block: &Option<Address>| match block {
            Some(address) => device.contents(*address),
            None => Some(NonNull::dangling()),
        };
        if let (ExpertSource::Disk, Some(starts)) =
            (paging.source, blocks.iter().map(start).collect())
        {
            progress(paging.cache_bytes);
            // SAFETY: the back end drops its pager before it frees these blocks, and the only
            // experts that kernels read are those that the last pause required.
            return Ok(Self::Shared(unsafe { Loader::new(slots, starts) }?));
        }
        let matrices = || banks.layers().iter().flat_map(|layer| layer.matrices());
        let stored = matrices().flat_map(|matrix| &matrix.stack);
        let arrays = stored.flat_map(|stored| stored.arrays());
        let arrays: Vec<&Bytes> = arrays.filter(|array| !array.is_empty()).collect();
        let mut reported = 0;
        let mut advance = |done: f64| {
            let bytes = ((done * paging.cache_bytes as f64) as u64).max(reported);
            progress(bytes - std::mem::replace(&mut reported, bytes));
        };
        let in_memory = paging.source != ExpertSource::Disk;
        let pinned = in_memory && device.pin(&arrays, &mut advance);
        if in_memory && !pinned {
            for (index, batch) in arrays.chunks(PRELOADED_ARRAYS).enumerate() {
                advance((index * PRELOADED_ARRAYS) as f64 / arrays.len() as f64);
                batch.par_iter().for_each(|array| preload(array));
            }
        }
        advance(1.0);
        Ok(Self::Bus(Bus {
            files: Arc::new(Files::open(matrices().map(|matrix| &**matrix), false)?),
            slots,
            blocks,
            pinned,
        }))
    }

    pub fn slots(&self) -> &Slots {
        match self {
            Self::Shared(loader) => loader.slots(),
            Self::Bus(bus) => &bus.slots,
        }
    }

    pub fn begin_step(&mut self, phase: Phase, rows: usize) -> Result<()> {
        match self {
            Self::Shared(loader) => loader.begin_step(phase, rows),
            Self::Bus(bus) => {
                // The CPU reads its share through the mapping, where a missing page is fatal.
                bus.files.check()?;
                bus.slots.begin_step(phase, rows);
            }
        }
        Ok(())
    }

    /// Starts copying all that a layer lacks, if it is about to make enough `choices`.
    pub fn stream(&mut self, device: &mut dyn Device, layer: usize, choices: usize) -> Result<()> {
        let Self::Bus(bus) = self else { return Ok(()) };
        let fetches = bus.slots.foresee_all(layer, choices);
        bus.fetch(device, &fetches)
    }

    /// As [`Loader::require`], but copies may go on until the device next starts a recording.
    pub fn require(
        &mut self,
        device: &mut dyn Device,
        layer: usize,
        ids: &[u32],
        forecast: Option<(usize, &[u32])>,
    ) -> Result<()> {
        match self {
            Self::Shared(loader) => loader.require(layer, ids, forecast),
            Self::Bus(bus) => {
                let fetches = bus.slots.require(layer, ids);
                bus.fetch(device, &fetches)?;
                forecast.inspect(|(later, likely)| bus.announce(*later, likely));
                Ok(())
            }
        }
    }
}

impl Bus {
    fn target(&self, part: &Part) -> Address {
        let block = self.blocks[part.block].expect("it holds this part");
        block.advanced(part.offset)
    }

    /// Starts the copies, and gives their bytes.
    pub fn copy(&self, device: &mut dyn Device, fetches: &[Fetch]) -> Result<u64> {
        let parts = || fetches.iter().flat_map(|&fetch| self.slots.parts(fetch));
        if self.pinned {
            let copy = |part: Part| device.send_pinned(part.bytes, self.target(&part));
            parts().try_for_each(copy)?;
        } else {
            let parcels =
                parts().flat_map(|it| Parcel::reading(&self.files, it.bytes, self.target(&it)));
            transfer::send_beside(device, parcels)?;
        }
        Ok(parts().map(|part| part.bytes.len() as u64).sum())
    }

    fn fetch(&mut self, device: &mut dyn Device, fetches: &[Fetch]) -> Result<()> {
        let copied = self.copy(device, fetches);
        if copied.is_err() {
            fetches.iter().for_each(|&fetch| self.slots.forget(fetch));
        }
        self.slots.count_read(copied?);
        Ok(())
    }

    /// Has the disk start on likely experts. A wrong one must not take time on the bus.
    fn announce(&self, layer: usize, likely: &[u32]) {
        let (banks, files) = (self.slots.banks(), self.files.clone());
        let absent = (0..banks.layers()[layer].gate.stack.len())
            .filter(|&it| self.slots.slot(layer, it).is_none() && likely.contains(&(it as u32)));
        let parts = absent.flat_map(|expert| banks.parts(layer, expert, 0));
        let arrays = Vec::from_iter(parts.map(|part| part.bytes.clone()));
        rayon::spawn(move || arrays.iter().for_each(|array| files.announce(array)));
    }
}
