//! A model's weights and caches in device memory.

use std::collections::HashMap;
use std::sync::Arc;

use rorqual_kernels::cache::CacheRows;
use rorqual_kernels::weights::PackedMatrix;
use rorqual_kernels::{Place, packing};
use rorqual_ops::decode::IQ2_XXS_GRID;
use rorqual_ops::{Cache, Capacity, Error, Format, Matrix, Op, Plan, Result};

use crate::device::{Address, Allocation, Device};
use crate::transfer::{self, Destination};

/// Every block starts at a multiple of this.
pub const ALIGNMENT: usize = 256;

/// Blocks share allocations of about this size, since drivers limit their number.
const SLAB_BYTES: usize = 1 << 30;

/// Tells shared things apart by the address of their `Arc`.
fn identity<T: ?Sized>(shared: &Arc<T>) -> usize {
    Arc::as_ptr(shared).cast::<u8>() as usize
}

/// The blocks that a plan's weights and caches need, before any is allocated.
#[derive(Default)]
pub struct Inventory {
    /// Keeps alive everything that the maps know by address.
    _plan: Option<Plan>,
    pub capacity: Capacity,
    /// Bytes in each block, and what it holds.
    blocks: Vec<(usize, String)>,
    matrices: HashMap<usize, PackedMatrix>,
    caches: HashMap<usize, Place>,
    /// Vectors and tables are parts of block 0, after the IQ2_XXS grid.
    constants: HashMap<usize, Place>,
}

const GRID: Place = Place {
    block: 0,
    offset: 0,
};

/// Each vector and table of a plan, with its identity.
fn constants(plan: &Plan) -> impl Iterator<Item = (usize, &[u8])> {
    let vectors = plan.vectors().into_iter();
    let tables = plan.expert_tables().into_iter();
    (vectors.map(|vector| (identity(vector), bytemuck::cast_slice(vector))))
        .chain(tables.map(|table| (identity(table), bytemuck::cast_slice(table))))
}

impl Inventory {
    pub fn of(plan: &Plan, capacity: Capacity) -> Self {
        let mut inventory = Self {
            _plan: Some(plan.clone()),
            capacity,
            ..Self::default()
        };
        let mut end = size_of_val(&IQ2_XXS_GRID);
        for (identity, bytes) in constants(plan) {
            inventory.constants.insert(identity, GRID.advanced(end));
            end += bytes.len().next_multiple_of(ALIGNMENT);
        }
        inventory.block(end, "the small parameters");
        for op in &plan.ops {
            // Neighbours in one format lie end to end, so that one kernel multiplies them all.
            let joined = matches!(op, Op::Project(_));
            let mut new = op.matrices();
            new.retain(|matrix| !inventory.matrices.contains_key(&identity(matrix)));
            for run in new.chunk_by(|a, b| joined && a.format == b.format) {
                inventory.add_matrices(run);
            }
        }
        for cache in plan.caches() {
            let place = inventory.block(cache.rows(capacity) * cache.row_bytes(), "a cache");
            inventory.caches.insert(identity(cache), place);
        }
        inventory
    }

    fn block(&mut self, bytes: usize, holds: &str) -> Place {
        self.blocks
            .push((bytes.next_multiple_of(ALIGNMENT), holds.into()));
        Place {
            block: self.blocks.len() - 1,
            offset: 0,
        }
    }

    fn add_matrices(&mut self, run: &[&Arc<Matrix>]) {
        let Matrix {
            format,
            columns,
            ref name,
            ..
        } = **run[0];
        let rows: usize = run
            .iter()
            .map(|matrix| matrix.stack.len() * matrix.rows)
            .sum();
        let (quants, headers) = packing::row_bytes(format, columns);
        let mut packed = PackedMatrix {
            format,
            rows: 0,
            columns,
            quants: self.block(rows * quants, name),
            headers: (headers > 0).then(|| self.block(rows * headers, name)),
            first_row: 0,
            grid: (format == Format::Iq2Xxs).then_some(GRID),
        };
        for matrix in run {
            packed.first_row += packed.rows;
            packed.rows = matrix.rows;
            self.matrices.insert(identity(matrix), packed);
        }
    }

    pub fn bytes(&self) -> u64 {
        self.blocks.iter().map(|&(bytes, _)| bytes as u64).sum()
    }

    pub fn block_count(&self) -> usize {
        self.blocks.len()
    }

    pub fn matrix(&self, matrix: &Arc<Matrix>) -> Result<PackedMatrix> {
        find(&self.matrices, matrix, &matrix.name)
    }

    pub fn constant<T>(&self, values: &Arc<[T]>) -> Result<Place> {
        find(&self.constants, values, "a vector")
    }

    pub fn cache(&self, cache: &Arc<Cache>) -> Result<CacheRows> {
        let place = find(&self.caches, cache, "a cache")?;
        Ok(CacheRows {
            place,
            cache: **cache,
        })
    }
}

fn find<T: ?Sized, V: Copy>(map: &HashMap<usize, V>, shared: &Arc<T>, name: &str) -> Result<V> {
    let missing = || Error::Invalid(format!("{name} was not loaded"));
    map.get(&identity(shared)).copied().ok_or_else(missing)
}

#[derive(Default)]
pub struct Resident {
    pub inventory: Inventory,
    /// Of each block.
    addresses: Vec<Address>,
}

impl Resident {
    /// Every allocation is noted in `slabs` as it is made, so that it can be freed after an error.
    pub fn load(
        device: &mut dyn Device,
        plan: &Plan,
        capacity: Capacity,
        slabs: &mut Vec<Allocation>,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Self> {
        let inventory = Inventory::of(plan, capacity);
        // Kernels index in 32 bits, and caches by the byte.
        let limit = device.largest_allocation().min(u32::MAX as usize * 16);
        for (block, (bytes, holds)) in inventory.blocks.iter().enumerate() {
            let is_cache = inventory.caches.values().any(|place| place.block == block);
            let limit = if is_cache {
                limit.min(u32::MAX as usize)
            } else {
                limit
            };
            if *bytes > limit {
                let remedy = if is_cache {
                    "lower --context"
                } else {
                    "use another --device"
                };
                return Err(Error::Unsupported(format!(
                    "{holds} needs a buffer of {bytes} bytes, and this device's largest is {limit}; {remedy}"
                )));
            }
        }

        let mut addresses = Vec::new();
        let mut sizes = inventory.blocks.iter().map(|(bytes, _)| *bytes).peekable();
        while let Some(mut end) = sizes.next() {
            let mut offsets = vec![0];
            while let Some(bytes) = sizes.next_if(|bytes| end + bytes <= SLAB_BYTES.min(limit)) {
                offsets.push(end);
                end += bytes;
            }
            let allocation = device.allocate(end)?;
            slabs.push(allocation);
            addresses.extend(
                offsets
                    .into_iter()
                    .map(|offset| Address { allocation, offset }),
            );
        }
        let resident = Self {
            inventory,
            addresses,
        };
        resident.fill(device, plan, progress)?;
        Ok(resident)
    }

    fn fill(
        &self,
        device: &mut dyn Device,
        plan: &Plan,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<()> {
        let places = &self.inventory.constants;
        transfer::upload(
            device,
            self.address(GRID),
            bytemuck::cast_slice(&IQ2_XXS_GRID),
        )?;
        for (identity, bytes) in constants(plan) {
            transfer::upload(device, self.address(places[&identity]), bytes)?;
        }
        let destinations = plan.matrices().into_iter().map(|matrix| {
            let packed = self.inventory.matrix(matrix)?;
            let (quants, headers) = packing::row_bytes(matrix.format, matrix.columns);
            let at = |place: Place, row_bytes| {
                self.address(place.advanced(packed.first_row * row_bytes))
            };
            Ok(Destination {
                matrix,
                quants: at(packed.quants, quants),
                headers: at(packed.headers.unwrap_or(packed.quants), headers),
            })
        });
        transfer::upload_matrices(device, &destinations.collect::<Result<Vec<_>>>()?, progress)
    }

    pub fn address(&self, place: Place) -> Address {
        self.addresses[place.block].advanced(place.offset)
    }
}
