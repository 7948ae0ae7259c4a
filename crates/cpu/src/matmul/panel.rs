//! Panels: [`PANEL`] rows of weights, turned so that each row has a lane. In a panel short of
//! rows, the other lanes mean nothing.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use rorqual_ops::WIDTH_UNIT;

use super::floats::{Piece, with_floats};
use super::quantised::{Staged, unpack_all, with_scheme};
use super::scheme::Scheme;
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

/// The same place in the next half of a panel, and the next `step` along the row.
#[inline(always)]
fn ahead(weights: &Weights, step: usize) -> Ahead {
    Ahead {
        far: LANES * weights.row_bytes,
        near: step,
    }
}

/// The rows that fill one vector of a panel.
fn half_of(rows: &Range<usize>, half: usize) -> Range<usize> {
    let first = rows.start + half * LANES;
    first..rows.end.min(first + LANES)
}

/// Transposes the first `planes` vectors of [`LANES`] rows: the codes, the scales, the minimums.
#[inline(always)]
fn turn_staged<I: Isa>(s: I, staged: &[Staged], planes: usize, coded: &mut CodedRun, half: usize) {
    for plane in 0..planes {
        let (target, stride) = match plane {
            0..4 => (
                &mut cast_slice_mut(&mut coded.codes)[plane * PANEL..],
                4 * PANEL,
            ),
            4 => (cast_slice_mut(&mut coded.scales), PANEL),
            _ => (cast_slice_mut(&mut coded.minimums), PANEL),
        };
        let source = (
            &cast_slice(staged)[plane * LANES..],
            size_of::<Staged>() / 4,
        );
        transpose(s, source, (&mut target[half * LANES..], stride));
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
    let staged = &mut [Staged::zeroed(); LANES];
    let planes = 5 + usize::from(with_scheme!(weights.format, S => S::HAS_MINIMUMS));
    let ahead = ahead(weights, weights.format.row_bytes(RUN));
    for half in 0..PANEL / LANES {
        for (run, coded) in (first..).zip(&mut *panel) {
            unpack_all(
                set,
                weights,
                (half_of(rows, half), run..run + 1),
                ahead,
                staged,
            );
            let staged = &*staged;
            vectorized!(set, |s| turn_staged(s, staged, planes, coded, half));
        }
    }
}

pub(super) fn pack_codes<'a>(
    set: InstructionSet,
    weights: &Weights,
    rows: Range<usize>,
    room: &'a mut [Line],
) -> &'a mut [CodedRun] {
    let lines = weights.columns.div_ceil(RUN) * (size_of::<CodedRun>() / size_of::<Line>());
    let panel = cast_slice_mut(&mut room[..lines]);
    pack_runs(set, weights, &rows, 0, panel);
    panel
}

#[inline(always)]
fn widen_run<I: Isa>(s: I, range: CodeRange, coded: &CodedRun, panel: &mut [Line]) {
    for (column, line) in panel.iter_mut().enumerate() {
        let (group, four, byte) = (column / GROUP, column % GROUP / 4, column as u32 % 4);
        for at in [0, LANES] {
            let codes = load::<I, u32x16<I>>(s, &coded.codes[group][four][at..]).to_bytes()
                - I::bias(range);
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
    let panel = &mut room[..weights.columns];
    let range = with_scheme!(weights.format, S => S::CODES);
    let mut coded = [CodedRun::zeroed()];
    for (run, lines) in panel.chunks_mut(RUN).enumerate() {
        pack_runs(set, weights, &rows, run, &mut coded);
        let coded = &coded[0];
        vectorized!(set, |s| widen_run(s, range, coded, lines));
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
    /// The columns that are widened together: a whole tile of scales.
    const PIECE: usize = 128;
    let Aligned(staged) = &mut Aligned([[0f32; PIECE]; LANES]);
    for half in 0..PANEL / LANES {
        for (index, lines) in panel.chunks_mut(PIECE).enumerate() {
            let (rows, room) = (half_of(&rows, half), &mut *staged);
            let units = lines.len() / WIDTH_UNIT;
            with_floats!(weights.format, F => vectorized!(set, |s| {
                for (row, out) in rows.zip(room) {
                    let piece = Piece::new::<_, F>(s, weights, (row, index * PIECE), units);
                    ahead(weights, piece.bytes.len()).of(piece.bytes.as_ptr(), piece.bytes.len());
                    for (unit, out) in (0..units).zip(out.as_chunks_mut::<WIDTH_UNIT>().0) {
                        let [low, high] = piece.widen::<_, F>(s, unit);
                        store(low, out);
                        store(high, &mut out[LANES..]);
                    }
                }
            }));
            turn_rows(set, staged.as_flattened(), PIECE, lines, half);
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
