//! Panels: [`PANEL`] rows of weights, turned so that each row has a lane. A panel short of rows
//! repeats its last.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use rorqual_ops::FP8_TILE;

use super::floats::{Floats, tile, widen_all, with_floats};
use super::quantised::{Quantised, Scheme, scheme, unpack, with_quantised};
use super::{GROUP, Line, PANEL, RUN, Weights};
use crate::grid::{CACHE_LINE, nth};
use crate::simd::*;

/// [`RUN`] columns of a panel of quantised weights, group by group.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct CodedRun {
    /// Four columns of a row to a lane.
    pub codes: [[[u32; PANEL]; 4]; LANES],
    pub scales: [Line; LANES],
    pub minimums: [Line; LANES],
}

/// Values on their way to being transposed.
#[repr(align(64))]
struct Staged<T>(T);

/// The rows that fill one vector of a panel.
#[inline(always)]
fn half_of(rows: &Range<usize>, half: usize) -> impl Iterator<Item = (usize, usize)> {
    let (first, last) = (rows.start + half * LANES, rows.end - 1);
    (0..LANES).map(move |lane| (lane, last.min(first + lane)))
}

/// Fills one half of the lanes of `panel`, whose first run is the rows' run `first`.
#[inline(always)]
fn pack_half<I: Isa, F: Quantised>(
    s: I,
    weights: Weights,
    (rows, half): (Range<usize>, usize),
    first: usize,
    panel: &mut [CodedRun],
) {
    let Staged([codes @ .., scales, minimums]) = &mut Staged([[0u32; LANES * LANES]; 6]);
    for (index, coded) in panel.iter_mut().enumerate() {
        for (lane, row) in half_of(&rows, half) {
            let run = unpack::<I, F>(s, &weights, (row, first + index), LANES * weights.row_bytes);
            for (staged, codes) in codes.iter_mut().zip(run.codes) {
                store(codes.bitcast::<u32x16<I>>(), &mut staged[lane * LANES..]);
            }
            store(run.scales.to_bits(), &mut scales[lane * LANES..]);
            if F::SCHEME.affine {
                store(run.minimums.to_bits(), &mut minimums[lane * LANES..]);
            }
        }
        for (four, staged) in codes.iter().enumerate() {
            let target = &mut cast_slice_mut(&mut coded.codes)[four * PANEL + half * LANES..];
            transpose(s, (staged, LANES), (target, 4 * PANEL));
        }
        turn(s, (scales, LANES), &mut coded.scales, half);
        if F::SCHEME.affine {
            turn(s, (minimums, LANES), &mut coded.minimums, half);
        }
    }
}

/// Transposes a square into one half of the first lines of `panel`.
#[inline(always)]
fn turn<I: Isa>(s: I, square: (&[u32], usize), panel: &mut [Line], half: usize) {
    transpose(
        s,
        square,
        (&mut cast_slice_mut(panel)[half * LANES..], PANEL),
    );
}

fn pack_runs(
    set: InstructionSet,
    weights: &Weights,
    rows: &Range<usize>,
    first: usize,
    panel: &mut [CodedRun],
) {
    for half in 0..PANEL / LANES {
        let (part, panel) = ((rows.clone(), half), &mut *panel);
        with_quantised!(weights.format, F => {
            vectorized!(set, |s| pack_half::<_, F>(s, *weights, part, first, panel));
        });
    }
}

pub(super) fn pack_codes<'a>(
    set: InstructionSet,
    weights: &Weights,
    rows: Range<usize>,
    room: &'a mut [Line],
) -> &'a [CodedRun] {
    let lines = weights.columns.div_ceil(RUN) * (size_of::<CodedRun>() / size_of::<Line>());
    let panel = cast_slice_mut(&mut room[..lines]);
    pack_runs(set, weights, &rows, 0, panel);
    panel
}

#[inline(always)]
fn widen_run<I: Isa>(s: I, scheme: Scheme, coded: &CodedRun, panel: &mut [Line]) {
    let bias = if scheme.affine { 0 } else { I::CODE_BIAS };
    for (column, line) in panel.iter_mut().enumerate() {
        let (group, four, byte) = (column / GROUP, column % GROUP / 4, column as u32 % 4);
        for at in [0, LANES] {
            let codes = load::<I, u32x16<I>>(s, &coded.codes[group][four][at..]).to_bytes() ^ bias;
            let code = (codes.bitcast::<i32x16<I>>() << (24 - 8 * byte)) >> 24;
            let scales: f32x16<I> = load(s, &coded.scales[group][at..]);
            let minimums: f32x16<I> = load(s, &coded.minimums[group][at..]);
            store(
                code.to_float::<f32x16<I>>() * scales - minimums,
                &mut line[at..],
            );
        }
    }
}

/// A panel of quantised weights as floats, for exact products.
pub(super) fn pack_widened<'a>(
    set: InstructionSet,
    weights: &Weights,
    rows: Range<usize>,
    room: &'a mut [Line],
) -> &'a [Line] {
    let (panel, scheme) = (&mut room[..weights.columns], scheme(weights.format));
    let mut coded = [CodedRun::zeroed()];
    for (run, lines) in panel.chunks_mut(RUN).enumerate() {
        pack_runs(set, weights, &rows, run, &mut coded);
        let coded = &coded[0];
        vectorized!(set, |s| widen_run(s, scheme, coded, lines));
    }
    panel
}

#[inline(always)]
fn pack_float_rows<I: Isa, F: Floats>(
    s: I,
    weights: Weights,
    rows: Range<usize>,
    panel: &mut [Line],
) {
    let Staged(staged) = &mut Staged([[0f32; FP8_TILE]; LANES]);
    for half in 0..PANEL / LANES {
        for (index, lines) in panel.chunks_mut(FP8_TILE).enumerate() {
            for (lane, row) in half_of(&rows, half) {
                let (bytes, scale) = tile::<F>(&weights, row, index);
                for line in bytes.chunks(CACHE_LINE) {
                    s.prefetch(line.as_ptr().wrapping_add(LANES * weights.row_bytes));
                }
                widen_all::<I, F>(s, bytes, scale, &mut staged[lane]);
            }
            for (square, lines) in lines.chunks_mut(LANES).enumerate() {
                turn(
                    s,
                    (&cast_slice(staged)[square * LANES..], FP8_TILE),
                    lines,
                    half,
                );
            }
        }
    }
}

pub(super) fn pack_floats<'a>(
    set: InstructionSet,
    weights: &Weights,
    rows: Range<usize>,
    room: &'a mut [Line],
) -> &'a [Line] {
    let panel = &mut room[..weights.columns];
    with_floats!(weights.format, F => {
        let panel = &mut *panel;
        vectorized!(set, |s| pack_float_rows::<_, F>(s, *weights, rows, panel));
    });
    panel
}

/// Turns rows of `width` into panels, one after another. There is a multiple of [`LANES`] of them.
#[inline(always)]
pub fn pack_rows<I: Isa>(s: I, rows: &[f32], width: usize, panels: &mut [Line]) {
    for (half, rows) in rows.chunks_exact(LANES * width).enumerate() {
        let panel = &mut panels[nth(half / 2, width)];
        for (square, lines) in panel.chunks_mut(LANES).enumerate() {
            turn(
                s,
                (&cast_slice(rows)[square * LANES..], width),
                lines,
                half % 2,
            );
        }
    }
}
