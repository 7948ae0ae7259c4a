//! Cache rows, packed.
//!
//! An FP8 row is its codes, its BF16 tail and then its scales. An FP4 row is its codes and then
//! its scales; of each 32 values, byte `j` holds `j` and `j + 16`.

use std::collections::HashMap;
use std::sync::Arc;

use bytemuck::cast_slice_mut;
use half::f16;
use half::slice::HalfFloatSliceExt;
use rorqual_ops::rounding::{
    E4M3, bf16_from_f32, e2m1_from_f32, e4m3_from_f32, e4m3_to_f32, e8m0_to_f32, fine_scale,
    fp4_scale, fp8_scale,
};
use rorqual_ops::{
    Cache, CacheFormat, CacheRun, Capacity, FINE_CACHE_GROUP, FP4_CACHE_GROUP, Plan, Result,
    identity,
};

use crate::grid::Grid;
use crate::machine::Region;
use crate::matmul::floats::{Bf16, F16, F32, Fp8, widen_all};
use crate::matmul::widen_e2m1;
use crate::simd::*;

/// The memory of each cache of a model.
pub struct Caches {
    pub capacity: Capacity,
    /// By the address of the `Arc`, which is kept so that the address stays the cache's own.
    regions: HashMap<usize, (Arc<Cache>, Region)>,
}

impl Caches {
    pub fn new(plan: &Plan, capacity: Capacity) -> Result<Self> {
        let mut regions = HashMap::new();
        for cache in plan.caches() {
            let region = Region::new(cache.rows(capacity) * cache.row_bytes())?;
            regions.insert(identity(cache), (cache.clone(), region));
        }
        Ok(Self { capacity, regions })
    }

    pub fn region(&self, cache: &Arc<Cache>) -> Option<&Region> {
        let (_, region) = self.regions.get(&identity(cache))?;
        Some(region)
    }

    /// The packed rows of a checked run.
    pub fn bytes(&mut self, run: &CacheRun) -> Option<&mut [u8]> {
        let (region, each) = (self.region(&run.cache)?, run.cache.row_bytes());
        // SAFETY: the caches are borrowed uniquely.
        Some(unsafe { &mut *region.values(run.rows.start * each, run.rows.len() * each) })
    }
}

/// `packed` is aligned for its values.
pub fn pack(format: CacheFormat, row: &[f32], packed: &mut [u8]) {
    match format {
        CacheFormat::F32 => cast_slice_mut(packed)[..row.len()].copy_from_slice(row),
        CacheFormat::F16 => {
            cast_slice_mut::<_, f16>(packed)[..row.len()].convert_from_f32_slice(row)
        }
        CacheFormat::Fp8 { group, tail } => {
            let (groups, tail) = row.split_at(row.len() - tail);
            let (codes, rest) = packed.split_at_mut(groups.len());
            let (halves, scales) = rest.split_at_mut(2 * tail.len());
            let groups = groups.chunks(group).zip(scales);
            for ((group, scale), codes) in groups.zip(codes.chunks_mut(group)) {
                *scale = fp8_scale(group);
                let scale = e8m0_to_f32(*scale);
                for (code, value) in codes.iter_mut().zip(group) {
                    *code = e4m3_from_f32(value / scale);
                }
            }
            for (half, &value) in cast_slice_mut(halves).iter_mut().zip(tail) {
                *half = bf16_from_f32(value);
            }
        }
        CacheFormat::Fp4 => pack_e2m1(row, FP4_CACHE_GROUP, fp4_scale, e8m0_to_f32, packed),
        CacheFormat::Fp4Fine => pack_e2m1(row, FINE_CACHE_GROUP, fine_scale, e4m3_to_f32, packed),
    }
}

fn pack_e2m1(
    row: &[f32],
    group: usize,
    scale_of: fn(&[f32]) -> u8,
    widen: fn(u8) -> f32,
    packed: &mut [u8],
) {
    let (codes, scales) = packed.split_at_mut(row.len() / 2);
    for (scale, values) in scales.iter_mut().zip(row.chunks(group)) {
        *scale = scale_of(values);
    }
    for (run, codes) in codes.chunks_mut(LANES).enumerate() {
        let halves = [2 * run, 2 * run + 1].map(|half| half * LANES);
        let halves = halves.map(|start| (&row[start..], widen(scales[start / group])));
        for (index, byte) in codes.iter_mut().enumerate() {
            let [low, high] = halves.map(|(values, scale)| e2m1_from_f32(values[index] / scale));
            *byte = low | high << 4;
        }
    }
}

#[inline(always)]
fn unpack_row<I: Isa>(s: I, format: CacheFormat, packed: &[u8], row: &mut [f32]) {
    match format {
        CacheFormat::F32 => widen_all::<I, F32>(s, packed, 1.0, row),
        CacheFormat::F16 => widen_all::<I, F16>(s, packed, 1.0, row),
        CacheFormat::Fp8 { group, tail } => {
            let (groups, tail) = row.split_at_mut(row.len() - tail);
            let (codes, rest) = packed.split_at(groups.len());
            let (halves, scales) = rest.split_at(2 * tail.len());
            let groups = groups.chunks_exact_mut(group).zip(scales);
            for ((group, &scale), codes) in groups.zip(codes.chunks_exact(group)) {
                widen_all::<I, Fp8>(s, codes, e8m0_to_f32(scale), group);
            }
            widen_all::<I, Bf16>(s, halves, 1.0, tail);
        }
        CacheFormat::Fp4Fine => {
            let (codes, scales) = packed.split_at(row.len() / 2);
            let pairs = row
                .as_chunks_mut::<{ 2 * LANES }>()
                .0
                .iter_mut()
                .zip(scales.as_chunks::<2>().0);
            for ((pair, scales), codes) in pairs.zip(codes.as_chunks::<LANES>().0) {
                widen_e2m1(s, codes, 1.0, pair);
                for (group, &scale) in pair.as_chunks_mut::<LANES>().0.iter_mut().zip(scales) {
                    store(
                        load::<I, f32x16<I>>(s, group) * E4M3[usize::from(scale)],
                        group,
                    );
                }
            }
        }
        CacheFormat::Fp4 => {
            let (codes, scales) = packed.split_at(row.len() / 2);
            let groups = row
                .as_chunks_mut::<FP4_CACHE_GROUP>()
                .0
                .iter_mut()
                .zip(scales);
            for ((group, &scale), codes) in groups.zip(codes.as_chunks::<LANES>().0) {
                widen_e2m1(s, codes, e8m0_to_f32(scale), group);
            }
        }
    }
}

/// Fills `rows` with as many rows as `packed` has.
pub fn unpack(set: InstructionSet, format: CacheFormat, packed: Grid<u8>, rows: &mut [f32]) {
    let width = rows.len() / packed.height();
    vectorized!(set, |s| {
        for (index, row) in rows.chunks_exact_mut(width).enumerate() {
            unpack_row(s, format, packed.row(index), row);
        }
    });
}

#[cfg(test)]
mod tests {
    use rorqual_ops::Retention;

    use super::*;

    #[test]
    fn a_packed_row_reads_back_as_its_format_rounds_it() {
        let formats = [
            CacheFormat::F32,
            CacheFormat::F16,
            CacheFormat::Fp8 { group: 32, tail: 0 },
            CacheFormat::Fp8 {
                group: 64,
                tail: 32,
            },
            CacheFormat::Fp8 {
                group: 128,
                tail: 96,
            },
            CacheFormat::Fp4Fine,
            CacheFormat::Fp4,
        ];
        let sets = InstructionSet::available();
        for (format, set) in formats
            .iter()
            .flat_map(|&f| sets.iter().map(move |&s| (f, s)))
        {
            let (retention, width) = (Retention::Paged { ratio: 1 }, 224);
            let bytes = Cache {
                retention,
                format,
                width,
            }
            .row_bytes();
            let mut row: Vec<f32> = (0..width as i32)
                .map(|i| (i as f32).sin() * 1.5f32.powi(i % 37 - 20))
                .collect();
            row[64..128].fill(0.0);
            row[130] = f32::NAN;
            let (mut packed, mut read) = (vec![0u32; bytes / 4], vec![0.0; width]);
            let packed = cast_slice_mut(&mut packed);
            pack(format, &row, packed);
            unpack(set, format, Grid::new(packed, bytes), &mut read);
            format.round(&mut row);
            let same = |(a, b): (&f32, &f32)| a == b || a.is_nan() && b.is_nan();
            assert!(read.iter().zip(&row).all(same), "{format:?} on {set:?}");
        }
    }
}
