//! A model's weights and caches in device memory.

mod inventory;
mod slots;

use std::sync::Arc;

pub use inventory::Inventory;
use inventory::{Block, Role, WIDEST_LOAD, directory_rows};
use rorqual_kernels::packing::{self, Layout};
use rorqual_kernels::weights::{Directory, PackedMatrix, REACH};
use rorqual_kernels::{Place, Profile};
use rorqual_ops::{Bytes, Capacity, Error, Matrix, Plan, Result};
pub use slots::banks;

use crate::device::{Address, Allocation, Device};
use crate::transfer::{self, Parcel};

/// Every block that is allocated starts at a multiple of this.
pub const ALIGNMENT: usize = 256;

/// Blocks share allocations of about this size, since drivers limit their number.
const SLAB_BYTES: usize = 1 << 30;

#[derive(Default)]
pub struct Resident {
    pub inventory: Inventory,
    /// Of each block.
    addresses: Vec<Address>,
}

/// A block that kernels read where the host has it.
struct Wrapped {
    start: Address,
    /// Of each part.
    offsets: Vec<usize>,
}

/// Asks the device to wrap every block of stored weights that kernels could reach all of.
fn wrap(
    device: &mut dyn Device,
    blocks: &[Block],
    views: &mut Vec<Allocation>,
) -> Vec<Option<Wrapped>> {
    let groups: Vec<Vec<&Bytes>> = (blocks.iter())
        .map(|block| {
            let ranges = || block.parts.iter().map(|(part, _)| part.as_ptr_range());
            let start = ranges().map(|range| range.start.addr()).min().unwrap_or(0);
            let near = ranges().all(|range| range.end.addr() - start <= REACH - WIDEST_LOAD);
            let parts = block.parts.iter().map(|(part, _)| part);
            parts.filter(|_| near).collect()
        })
        .collect();
    let wrapped = |addresses: Option<Vec<Address>>| {
        let addresses = addresses?;
        let mut start = *addresses.iter().min_by_key(|address| address.offset)?;
        start.offset -= start.offset % WIDEST_LOAD;
        let offsets = addresses.iter().map(|part| part.offset - start.offset);
        Some(Wrapped {
            start,
            offsets: offsets.collect(),
        })
    };
    device
        .wrap(&groups, views)
        .into_iter()
        .map(wrapped)
        .collect()
}

fn check_size(block: &Block, largest_allocation: usize) -> Result<()> {
    // Kernels index caches by the byte, in 32 bits.
    let (reach, remedy) = match block.role {
        Role::Cache => (u32::MAX as usize, "lower --context"),
        _ => (REACH, "use another --device"),
    };
    let (Block { bytes, holds, .. }, limit) = (block, largest_allocation.min(reach));
    if *bytes > limit {
        return Err(Error::Unsupported(format!(
            "{holds} needs a buffer of {bytes} bytes, and this device's largest is {limit}; {remedy}"
        )));
    }
    Ok(())
}

fn allocate(
    device: &mut dyn Device,
    blocks: &[&Block],
    slabs: &mut Vec<Allocation>,
) -> Result<Vec<Address>> {
    let largest = device.largest_allocation();
    blocks
        .iter()
        .try_for_each(|block| check_size(block, largest))?;
    let mut addresses = Vec::new();
    let mut blocks = blocks.iter().peekable();
    while let Some(first) = blocks.next() {
        let (mut offsets, mut end) = (vec![0], first.bytes);
        // Slots start an allocation, and so a page, as reads from a disk like best.
        while let Some(block) =
            blocks.next_if(|it| it.role != Role::Slots && end + it.bytes <= SLAB_BYTES.min(largest))
        {
            offsets.push(end);
            end += block.bytes;
        }
        let allocation = device.allocate(end)?;
        slabs.push(allocation);
        addresses.extend(offsets.iter().map(|&offset| Address { allocation, offset }));
    }
    Ok(addresses)
}

impl Resident {
    /// Every allocation is noted in `slabs` as it is made, so that it can be freed after an error.
    pub fn load(
        device: &mut dyn Device,
        plan: &Plan,
        capacity: Capacity,
        profile: Profile,
        slabs: &mut Vec<Allocation>,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Self> {
        let inventory = Inventory::of(plan, capacity, profile, banks(plan, device)?);
        let wrapped = match inventory.banks() {
            // Paging can survive a file that fails, and a view of that file could not.
            Some(_) => inventory.blocks.iter().map(|_| None).collect(),
            None => wrap(device, &inventory.blocks, slabs),
        };
        let others = inventory.blocks.iter().zip(&wrapped);
        let others = others.filter_map(|(block, wrapped)| wrapped.is_none().then_some(block));
        let mut allocated = allocate(device, &others.collect::<Vec<_>>(), slabs)?.into_iter();
        let start = |wrapped: &Option<Wrapped>| match wrapped {
            Some(wrapped) => Some(wrapped.start),
            None => allocated.next(),
        };
        let resident = Self {
            addresses: wrapped.iter().filter_map(start).collect(),
            inventory,
        };
        resident.fill(device, plan, profile, &wrapped, progress)?;
        resident.clear_spare_slots(device)?;
        Ok(resident)
    }

    fn fill(
        &self,
        device: &mut dyn Device,
        plan: &Plan,
        profile: Profile,
        wrapped: &[Option<Wrapped>],
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<()> {
        let (mut directories, mut weights) = (Vec::new(), Vec::new());
        for run in &self.inventory.runs {
            let placed = self.inventory.matrix(&run[0])?;
            if let Some(Directory { place, .. }) = placed.directory {
                directories.push((place, self.directory(run, placed, wrapped)));
            }
            for matrix in run.iter().filter(|_| placed.layout == Layout::Packed) {
                let targets = self.packed_rows(self.inventory.matrix(matrix)?);
                weights.extend(Parcel::packing(matrix, profile, targets));
            }
        }
        let directories = directories.iter();
        let small = (self.inventory.constants(plan))
            .chain(directories.map(|(place, entries)| (*place, bytemuck::cast_slice(entries))))
            .flat_map(|(place, bytes)| Parcel::copying(bytes, self.address(place)));
        transfer::send(device, small, &|_| {})?;

        let blocks = self.inventory.blocks.iter().zip(&self.addresses);
        for ((block, start), wrapped) in blocks.zip(wrapped) {
            if wrapped.is_some() {
                progress(block.parts.iter().map(|(part, _)| part.len() as u64).sum());
            } else {
                let parts = block.parts.iter();
                weights.extend(
                    parts.flat_map(|(part, at)| Parcel::copying(part, start.advanced(*at))),
                );
            }
        }
        transfer::send(device, weights, progress)
    }

    /// Where a matrix's quants and headers go.
    fn packed_rows(&self, matrix: PackedMatrix) -> [Address; 2] {
        let (quants, headers) = packing::row_bytes(matrix.format, matrix.columns);
        let arrays = [
            (matrix.quants, quants),
            (matrix.scales.unwrap_or(matrix.quants), headers),
        ];
        arrays.map(|(place, row_bytes)| self.address(place.advanced(matrix.first_row * row_bytes)))
    }

    fn directory(
        &self,
        run: &[Arc<Matrix>],
        placed: PackedMatrix,
        wrapped: &[Option<Wrapped>],
    ) -> Vec<[u32; 4]> {
        let (format, columns) = (placed.format, placed.columns);
        let entry = |(part, row): (usize, usize)| {
            let start = |array: Option<Place>, within: usize| {
                array.map_or(0, |Place { block, .. }| match &wrapped[block] {
                    Some(wrapped) => wrapped.offsets[part] + within,
                    None => self.inventory.blocks[block].parts[part].1 + within,
                })
            };
            let scales = format
                .scales()
                .map_or(0, |scales| scales.start(row, columns));
            Directory::entry([
                start(Some(placed.quants), row * format.row_bytes(columns)),
                start(placed.scales, scales),
                start(placed.biases, scales),
            ])
        };
        directory_rows(run).map(entry).collect()
    }

    pub fn address(&self, place: Place) -> Address {
        self.addresses[place.block].advanced(place.offset)
    }
}

#[cfg(test)]
mod tests;
