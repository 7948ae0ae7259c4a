//! Panels: [`PANEL`] rows of weights, turned so that each row has a lane. A panel short of rows
//! repeats its last.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use rorqual_ops::FP8_TILE;

use super::floats::{tile, widen_all, with_floats};
use super::quantised::{Quantised, Scheme, scheme, unpack, with_quantised};
use super::{Ahead, GROUP, Line, PANEL, RUN, Weights};
use crate::grid::nth;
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

/// One run of half a panel, before it is transposed: the codes, the scales and the minimums.
type Staged = [[[u32; LANES]; LANES]; 6];

/// The same place in the next half of a panel, and the next `step` along the row.
#[inline(always)]
fn ahead(weights: &Weights, step: usize) -> Ahead {
    Ahead {
        far: LANES * weights.row_bytes,
        near: step,
    }
}

/// The rows that fill one vector of a panel.
#[inline(always)]
fn half_of(rows: &Range<usize>, half: usize) -> impl Iterator<Item = (usize, usize)> + use<> {
    let (first, last) = (rows.start + half * LANES, rows.end - 1);
    (0..LANES).map(move |lane| (lane, last.min(first + lane)))
}

#[inline(always)]
fn stage<I: Isa, F: Quantised>(
    s: I,
    weights: Weights,
    rows: impl Iterator<Item = (usize, usize)>,
    run: usize,
    [codes @ .., scales, minimums]: &mut Staged,
) {
    for (lane, row) in rows {
        let run = unpack::<I, F>(s, &weights, (row, run), ahead(&weights, F::RUN_BYTES));
        for (staged, codes) in codes.iter_mut().zip(run.codes) {
            store(codes.bitcast::<u32x16<I>>(), &mut staged[lane]);
        }
        store(run.scales.to_bits(), &mut scales[lane]);
        if F::SCHEME.is_affine() {
            store(run.minimums.to_bits(), &mut minimums[lane]);
        }
    }
}

#[inline(always)]
fn turn_staged<I: Isa>(s: I, staged: &[[[u32; LANES]; LANES]], coded: &mut CodedRun, half: usize) {
    for (plane, square) in staged.iter().enumerate() {
        let (target, stride) = match plane {
            0..4 => (
                &mut cast_slice_mut(&mut coded.codes)[plane * PANEL..],
                4 * PANEL,
            ),
            4 => (cast_slice_mut(&mut coded.scales), PANEL),
            _ => (cast_slice_mut(&mut coded.minimums), PANEL),
        };
        transpose(
            s,
            (square.as_flattened(), LANES),
            (&mut target[half * LANES..], stride),
        );
    }
}

/// Fills `panel` from the rows' run `first` on.
fn pack_runs(
    set: InstructionSet,
    weights: &Weights,
    rows: &Range<usize>,
    first: usize,
    panel: &mut [CodedRun],
) {
    let Aligned(staged) = &mut Aligned(Staged::default());
    let planes = staged.len() - usize::from(!scheme(weights.format).is_affine());
    for half in 0..PANEL / LANES {
        for (run, coded) in (first..).zip(&mut *panel) {
            let (rows, room) = (half_of(rows, half), &mut *staged);
            with_quantised!(weights.format, F => {
                vectorized!(set, |s| stage::<_, F>(s, *weights, rows, run, room));
            });
            let staged = &staged[..planes];
            vectorized!(set, |s| turn_staged(s, staged, coded, half));
        }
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
    let bias = if scheme.is_affine() { 0 } else { I::CODE_BIAS };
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

/// Transposes [`LANES`] rows, `stride` apart, into one half of the lanes of `panel`.
fn turn_rows(set: InstructionSet, rows: &[f32], stride: usize, panel: &mut [Line], half: usize) {
    vectorized!(set, |s| {
        for (square, lines) in panel.chunks_mut(LANES).enumerate() {
            let source = &cast_slice(rows)[square * LANES..];
            let target = &mut cast_slice_mut(lines)[half * LANES..];
            transpose(s, (source, stride), (target, PANEL));
        }
    });
}

pub(super) fn pack_floats<'a>(
    set: InstructionSet,
    weights: &Weights,
    rows: Range<usize>,
    room: &'a mut [Line],
) -> &'a [Line] {
    let panel = &mut room[..weights.columns];
    let Aligned(staged) = &mut Aligned([[0f32; FP8_TILE]; LANES]);
    for half in 0..PANEL / LANES {
        for (index, lines) in panel.chunks_mut(FP8_TILE).enumerate() {
            let (rows, room) = (half_of(&rows, half), &mut *staged);
            with_floats!(weights.format, F => vectorized!(set, |s| {
                for (lane, row) in rows {
                    let (bytes, scale) = tile::<F>(weights, row, index);
                    ahead(weights, bytes.len()).of(bytes.as_ptr(), bytes.len());
                    widen_all::<_, F>(s, bytes, scale, &mut room[lane]);
                }
            }));
            turn_rows(set, staged.as_flattened(), FP8_TILE, lines, half);
        }
    }
    panel
}

/// Turns rows of `width` into panels, one after another. There is a multiple of [`LANES`] of them.
pub fn pack_rows(set: InstructionSet, rows: &[f32], width: usize, panels: &mut [Line]) {
    for (half, rows) in rows.chunks_exact(LANES * width).enumerate() {
        turn_rows(
            set,
            rows,
            width,
            &mut panels[nth(half / 2, width)],
            half % 2,
        );
    }
}
