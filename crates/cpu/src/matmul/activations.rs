//! The inputs of a product, and their rounding to eight bits.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice};

use super::{GROUP, RUN};
use crate::grid::Grid;
use crate::simd::*;

/// [`RUN`] activations as signed bytes, with a scale for each 32.
///
/// Lane `g` of every field belongs to the `g`th group of 16 values, and `codes[j]` holds the `j`th
/// four of each group. So four dot products of whole vectors give the sums of all the groups.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Run {
    pub codes: [[u32; LANES]; 4],
    pub scales: [f32; LANES],
    /// Over each group, and over each pair of groups.
    pub totals: [Totals; 2],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Totals {
    /// What cancels a bias of 128 in a dot product.
    unbias: [i32; LANES],
    /// The sum of the rounded values, which multiplies a minimum.
    pub sums: [f32; LANES],
}

impl Totals {
    /// Where a dot product starts, so that the codes' `bias` cancels: for each group, or for one `only`.
    #[inline(always)]
    pub fn unbias<I: Isa>(&self, s: I, bias: u8, only: Option<usize>) -> i32x16<I> {
        let Some(bits) = bias.checked_ilog2() else {
            return i32x16::splat(s, 0);
        };
        let most = match only {
            Some(group) => i32x16::splat(s, self.unbias[group]),
            None => load(s, &self.unbias),
        };
        most >> (7 - bits)
    }
}

/// Each lane swapped with the other of its pair.
#[inline(always)]
fn partners<I: Isa, V: SimdBase<I, ByteVector = u8x64<I>>>(s: I, lanes: V) -> V {
    const SWAP: [u8; 16] = [4, 5, 6, 7, 0, 1, 2, 3, 12, 13, 14, 15, 8, 9, 10, 11];
    let swap = u8x64::block_splat(SWAP.simd_into(s));
    lanes.swizzle_dyn_within_blocks(swap)
}

#[inline(always)]
fn quantise_run<I: Isa>(s: I, values: &[f32], run: &mut Run) {
    let Aligned(turned) = &mut Aligned([[0; LANES]; GROUP]);
    let target = (turned.as_flattened_mut(), LANES);
    transpose(s, (cast_slice(values), GROUP), target);

    // Magnitudes order as their bits do, and there a NaN is largest instead of ignored.
    let mut peak = u32x16::splat(s, 0);
    for bits in &*turned {
        peak = peak.max(load::<I, u32x16<I>>(s, bits) & (u32::MAX >> 1));
    }
    let peak = f32x16::from_bits(peak.max(partners(s, peak)));
    let scales = peak / 127.0 + taint(peak);
    let inverse = f32x16::splat(s, 127.0) / peak.max(1e-35);

    let mut total = i32x16::splat(s, 0);
    for (codes, four) in run.codes.iter_mut().zip(turned.as_chunks::<4>().0) {
        let mut packed = u32x16::splat(s, 0);
        for (byte, bits) in four.iter().enumerate() {
            let rounded = f32x16::from_bits(load(s, bits)).mul_add(inverse, ROUNDER);
            let code = rounded.to_bits() << 24;
            packed |= code >> (24 - 8 * byte as u32);
            total += code.cast_signed() >> 24;
        }
        store(packed, codes);
    }
    store(scales, &mut run.scales);
    for (totals, total) in run
        .totals
        .iter_mut()
        .zip([total, total + partners(s, total)])
    {
        store(total * -128, &mut totals.unbias);
        store(total.to_float::<f32x16<I>>() * scales, &mut totals.sums);
    }
}

/// Rounds `values`, filling up the last run with zeros.
pub fn quantise(set: InstructionSet, values: &[f32], runs: &mut [Run]) {
    vectorized!(set, |s| {
        for (mut values, run) in values.chunks(RUN).zip(runs) {
            let mut padded;
            if values.len() < RUN {
                padded = [0.0; RUN];
                padded[..values.len()].copy_from_slice(values);
                values = &padded;
            }
            quantise_run(s, values, run);
        }
    });
}

/// The tokens that a product multiplies.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    floats: Grid<'a, f32>,
    /// The same rows, if they have been rounded.
    runs: Option<Grid<'a, Run>>,
    /// The row of each token, unless they are all the rows in order.
    picks: Option<&'a [u32]>,
}

impl<'a> Inputs<'a> {
    pub fn new(floats: Grid<'a, f32>, runs: Option<Grid<'a, Run>>) -> Self {
        let picks = None;
        Self {
            floats,
            runs,
            picks,
        }
    }

    pub fn rows(self, rows: Range<usize>) -> Self {
        let runs = self.runs.map(|runs| runs.rows(rows.clone()));
        Self::new(self.floats.rows(rows), runs)
    }

    /// One of `parts` runs of columns, each of which was rounded on its own, cut to `columns`.
    pub fn part(self, part: usize, parts: usize, columns: usize) -> Self {
        let runs = self.runs.map(|runs| runs.part(part, parts));
        Self::new(self.floats.part(part, parts).columns(0..columns), runs)
    }

    pub fn pick(self, rows: &'a [u32]) -> Self {
        let picks = Some(rows);
        Self { picks, ..self }
    }

    pub(super) fn are_quantised(&self) -> bool {
        self.runs.is_some()
    }

    #[inline(always)]
    pub(super) fn count(&self) -> usize {
        self.picks.map_or(self.floats.height(), <[u32]>::len)
    }

    #[inline(always)]
    pub(super) fn columns(&self) -> usize {
        self.floats.width()
    }

    /// Past the last token comes that token again, which fills up a tile.
    #[inline(always)]
    fn row(&self, token: usize) -> usize {
        let token = token.min(self.count() - 1);
        self.picks.map_or(token, |picks| picks[token] as usize)
    }

    #[inline(always)]
    pub(super) fn floats(&self, token: usize) -> &'a [f32] {
        self.floats.row(self.row(token))
    }

    #[inline(always)]
    pub(super) fn runs(&self, token: usize) -> &'a [Run] {
        match self.runs {
            Some(runs) => runs.row(self.row(token)),
            None => &[],
        }
    }
}
