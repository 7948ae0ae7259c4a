//! The blocks of memory that a plan's weights and caches need, before any is allocated.

use std::collections::HashMap;
use std::sync::Arc;

use rorqual_kernels::cache::CacheRows;
use rorqual_kernels::packing::{self, Layout};
use rorqual_kernels::weights::{self, Directory, JOINED_ROWS, PackedMatrix};
use rorqual_kernels::{Place, Profile};
use rorqual_ops::{Bytes, Cache, Capacity, Error, Matrix, Op, Plan, Result, identity};
use rorqual_paging::Banks;

use super::ALIGNMENT;
use super::slots::Paged;

/// Bytes in the widest load. Stored bytes keep their distance from a multiple of it.
pub const WIDEST_LOAD: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Weights,
    Cache,
    /// Of paged experts.
    Slots,
}

pub(super) struct Block {
    pub bytes: usize,
    pub holds: String,
    pub role: Role,
    /// For weights as stored: each part, and its offset if the block has to be a copy.
    pub parts: Vec<(Bytes, usize)>,
}

#[derive(Default)]
pub struct Inventory {
    /// Keeps alive everything that the maps know by address.
    _plan: Option<Plan>,
    pub capacity: Capacity,
    pub(super) blocks: Vec<Block>,
    pub(super) paged: Option<Paged>,
    /// Whether the CPU computes some of the paged experts in decode.
    pub assisted: bool,
    /// Matrices that share arrays, in order. Paged experts are not among them.
    pub(super) runs: Vec<Vec<Arc<Matrix>>>,
    matrices: HashMap<usize, PackedMatrix>,
    caches: HashMap<usize, Place>,
    /// Vectors and tables are parts of block 0, after the codebooks.
    constants: HashMap<usize, Place>,
}

const CODEBOOKS: Place = Place {
    block: 0,
    offset: 0,
};

/// What block 0 holds, with the identity of each part.
fn constants(plan: &Plan) -> impl Iterator<Item = (usize, &[u8])> {
    let vectors = plan.vectors().into_iter();
    let tables = plan.expert_tables().into_iter();
    std::iter::once((0, bytemuck::cast_slice(weights::codebooks())))
        .chain(vectors.map(|vector| (identity(vector), bytemuck::cast_slice(vector))))
        .chain(tables.map(|table| (identity(table), bytemuck::cast_slice(table))))
}

/// Lays parts one after another, each as aligned as it is on the host.
fn line_up<'a>(parts: impl Iterator<Item = &'a Bytes>) -> Vec<(Bytes, usize)> {
    let (mut host_end, mut end) = (0, 0usize);
    let place = |part: &Bytes| {
        let address = part.as_ptr().addr();
        let offset = match address == host_end {
            true => end,
            false => end.next_multiple_of(WIDEST_LOAD) + address % WIDEST_LOAD,
        };
        (host_end, end) = (address + part.len(), offset + part.len());
        (part.clone(), offset)
    };
    parts.filter(|part| !part.is_empty()).map(place).collect()
}

impl Inventory {
    /// With `banks`, their experts are paged.
    pub fn of(plan: &Plan, capacity: Capacity, profile: Profile, banks: Option<Banks>) -> Self {
        let mut inventory = Self {
            _plan: Some(plan.clone()),
            capacity,
            ..Self::default()
        };
        let mut end = 0;
        for (identity, bytes) in constants(plan) {
            inventory
                .constants
                .insert(identity, CODEBOOKS.advanced(end));
            end += bytes.len().next_multiple_of(ALIGNMENT);
        }
        inventory.block(end, "the small parameters", Role::Weights);
        if let Some(banks) = banks {
            inventory.add_banks(banks);
        }
        for op in &plan.ops {
            // Neighbours in one format share arrays, so that one kernel multiplies them all. A
            // matrix that several operations use keeps the place that the first gave it.
            let joined = matches!(op, Op::Project(_));
            let mut new: Vec<Arc<Matrix>> = Vec::new();
            for matrix in op.matrices() {
                let repeated = new.iter().any(|other| Arc::ptr_eq(other, matrix));
                if !repeated && !inventory.matrices.contains_key(&identity(matrix)) {
                    new.push(matrix.clone());
                }
            }
            let alike = |a: &Arc<Matrix>, b: &Arc<Matrix>| {
                joined && (a.format, a.columns) == (b.format, b.columns)
            };
            for run in new.chunk_by(alike) {
                inventory.add_run(run, profile);
            }
        }
        for cache in plan.caches() {
            let place = inventory.block(
                cache.rows(capacity) * cache.row_bytes(),
                "a cache",
                Role::Cache,
            );
            inventory.caches.insert(identity(cache), place);
        }
        inventory
    }

    pub(super) fn block(&mut self, bytes: usize, holds: &str, role: Role) -> Place {
        self.blocks.push(Block {
            bytes: bytes.next_multiple_of(ALIGNMENT),
            holds: holds.into(),
            role,
            parts: Vec::new(),
        });
        Place {
            block: self.blocks.len() - 1,
            offset: 0,
        }
    }

    fn add_run(&mut self, run: &[Arc<Matrix>], profile: Profile) {
        let (layout, arrays, directory) = match profile.as_stored {
            true => self.add_stored(run),
            false => (Layout::Packed, self.add_packed(run), None),
        };
        self.place_run(run, layout, arrays, directory);
        self.runs.push(run.to_vec());
    }

    pub(super) fn place_run(
        &mut self,
        run: &[Arc<Matrix>],
        layout: Layout,
        arrays: [Option<Place>; 3],
        directory: Option<Directory>,
    ) {
        let (first, mut first_row) = (&run[0], 0);
        for matrix in run {
            let placed = PackedMatrix {
                format: first.format,
                rows: matrix.rows,
                columns: first.columns,
                layout,
                quants: arrays[0].expect("no matrix is empty"),
                scales: arrays[1],
                biases: arrays[2],
                first_row,
                directory,
                codebooks: CODEBOOKS,
            };
            self.matrices.insert(identity(matrix), placed);
            first_row += matrix.rows;
        }
    }

    fn add_packed(&mut self, run: &[Arc<Matrix>]) -> [Option<Place>; 3] {
        let rows = run.iter().map(|matrix| matrix.stack.len() * matrix.rows);
        let rows: usize = rows.sum();
        let (quants, headers) = packing::row_bytes(run[0].format, run[0].columns);
        [quants, headers, 0]
            .map(|bytes| (bytes > 0).then(|| self.block(rows * bytes, &run[0].name, Role::Weights)))
    }

    fn add_stored(
        &mut self,
        run: &[Arc<Matrix>],
    ) -> (Layout, [Option<Place>; 3], Option<Directory>) {
        let (name, joined) = (&run[0].name, run.len() > 1);
        let entries = || run.iter().flat_map(|matrix| &matrix.stack);
        let lines = [0, 1, 2].map(|array| line_up(entries().map(|entry| entry.arrays()[array])));
        let adjacent = |pair: &[(Bytes, usize)]| pair[0].0.as_ptr_range().end == pair[1].0.as_ptr();
        let scattered = joined || !lines.iter().all(|line| line.windows(2).all(adjacent));
        let directory = scattered.then(|| {
            let count = directory_rows(run).count();
            let place = self.block(count * size_of::<[u32; 4]>(), name, Role::Weights);
            Directory { place, joined }
        });
        let layout = Layout::stored(lines.each_ref().map(|line| line.iter().map(|part| part.1)));
        let places = lines.map(|parts| {
            let (last, offset) = parts.last()?;
            let place = self.block(offset + last.len(), name, Role::Weights);
            let first = if scattered { 0 } else { parts[0].1 };
            self.blocks[place.block].parts = parts;
            Some(place.advanced(first))
        });
        (layout, places, directory)
    }

    pub fn bytes(&self) -> u64 {
        self.blocks.iter().map(|block| block.bytes as u64).sum()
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

    pub(super) fn constants<'a>(&self, plan: &'a Plan) -> impl Iterator<Item = (Place, &'a [u8])> {
        constants(plan).map(|(identity, bytes)| (self.constants[&identity], bytes))
    }

    pub fn cache(&self, cache: &Arc<Cache>) -> Result<CacheRows> {
        let place = find(&self.caches, cache, "a cache")?;
        Ok(CacheRows {
            place,
            cache: **cache,
        })
    }
}

/// For each entry of a run's directory: which part of each array it is in, and from which row.
pub(super) fn directory_rows(run: &[Arc<Matrix>]) -> impl Iterator<Item = (usize, usize)> {
    let step = if run.len() > 1 {
        JOINED_ROWS
    } else {
        usize::MAX
    };
    let parts = run
        .iter()
        .flat_map(|matrix| vec![matrix.rows; matrix.stack.len()]);
    let rows = move |(part, rows)| (0..rows).step_by(step).map(move |row| (part, row));
    parts.enumerate().flat_map(rows)
}

fn find<T: ?Sized, V: Copy>(map: &HashMap<usize, V>, shared: &Arc<T>, name: &str) -> Result<V> {
    let missing = || Error::Invalid(format!("{name} was not loaded"));
    map.get(&identity(shared)).copied().ok_or_else(missing)
}
