//! Decode's products: dot products along rows of weights, which are read once and in order.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use rorqual_ops::{MAX_DECODE_ROWS, WIDTH_UNIT};

use super::floats::{Floats, Piece, with_floats};
use super::quantised::{
    Quantised, Staged, Unpacked, unpack, unpack_all, with_quantised, with_scheme,
};
use super::scheme::Scheme;
use super::sums::DotSums;
use super::{Ahead, Inputs, Line, PANEL, RUN, Run, Sink, Weights};
use crate::grid::nth;
use crate::simd::*;

const AHEAD: Ahead = Ahead {
    far: 8192,
    near: 1024,
};

/// Tokens that share each widened float.
const FLOAT_TOKENS: usize = 4;

/// The rows, and the runs of each, that are unpacked together for several tokens.
const ROWS: usize = 4;
const RUNS: usize = 8;

/// A vector of partial sums for each token and each row of a panel.
type Partials = [[[f32; LANES]; PANEL]; MAX_DECODE_ROWS];

/// The lines of room that [`quantised`] needs.
pub const ROOM: usize =
    (size_of::<Partials>() + ROWS * RUNS * size_of::<Staged>()) / size_of::<Line>();

#[inline(always)]
fn add_run<I: Isa, S: Scheme>(s: I, sum: f32x16<I>, run: &Unpacked<I>, input: &Run) -> f32x16<I> {
    let totals = &input.totals[0];
    let mut dots = DotSums::<I, false>::new(S::CODES, totals.unbias(s, I::bias(S::CODES), None));
    for (four, (&codes, inputs)) in run.codes.iter().zip(&input.codes).enumerate() {
        dots.add(
            S::CODES,
            four,
            codes,
            load::<I, u32x16<I>>(s, inputs).to_bytes(),
        );
    }
    let scales = run.scales * load::<I, f32x16<I>>(s, &input.scales);
    let sum = dots.total().to_float::<f32x16<I>>().mul_add(scales, sum);
    match S::HAS_MINIMUMS {
        true => (-run.minimums).mul_add(load::<I, f32x16<I>>(s, &totals.sums), sum),
        false => sum,
    }
}

/// Leaves a vector of partial sums for each row, unless the instruction set has no such kernel.
#[inline(always)]
fn one_token<I: Isa, F: Quantised>(
    s: I,
    weights: Weights,
    rows: Range<usize>,
    input: &[Run],
    partials: &mut [[f32; LANES]],
) -> bool {
    if I::FUSES {
        for (row, partial) in rows.zip(partials) {
            let mut sum = f32x16::splat(s, 0.0);
            for (index, input) in input.iter().enumerate() {
                let run = unpack::<I, F>(s, &weights, (row, index), AHEAD);
                sum = add_run::<I, F::Scheme>(s, sum, &run, input);
            }
            store(sum, partial);
        }
    }
    I::FUSES
}

/// Adds `runs` of [`ROWS`] rows to each token's partial sums for the rows from `lane` on.
fn add_staged<S: Scheme>(
    set: InstructionSet,
    staged: &[Staged],
    (lane, runs): (usize, Range<usize>),
    inputs: &[&[Run]],
    partials: &mut Partials,
) {
    vectorized!(set, |s| {
        let rows: [_; ROWS] = std::array::from_fn(|row| &staged[nth(row, runs.len())]);
        for (input, partials) in inputs.iter().zip(partials) {
            let partials = &mut partials[lane..lane + ROWS];
            let mut sums = [f32x16::splat(s, 0.0); ROWS];
            if runs.start > 0 {
                for (sum, partial) in sums.iter_mut().zip(&*partials) {
                    *sum = load(s, partial);
                }
            }
            for (index, input) in input[runs.clone()].iter().enumerate() {
                for (sum, row) in sums.iter_mut().zip(rows) {
                    *sum = add_run::<_, S>(s, *sum, &row[index].load(s), input);
                }
            }
            for (sum, partial) in sums.into_iter().zip(partials) {
                store(sum, partial);
            }
        }
    });
}

/// As [`one_token`] for each of `inputs`, with the same arithmetic.
fn many_tokens(
    set: InstructionSet,
    weights: &Weights,
    rows: Range<usize>,
    inputs: &[&[Run]],
    (staged, partials): (&mut [Staged], &mut Partials),
) {
    let add: fn(_, &[_], _, &[&[_]], &mut _) = with_scheme!(weights.format, S => add_staged::<S>);
    let far = AHEAD.far.max(ROWS * weights.row_bytes);
    for top in rows.clone().step_by(ROWS) {
        for first in (0..inputs[0].len()).step_by(RUNS) {
            let runs = first..inputs[0].len().min(first + RUNS);
            let part = (top..rows.end.min(top + ROWS), runs.clone());
            unpack_all(set, weights, part, Ahead { far, ..AHEAD }, staged);
            add(set, staged, (top - rows.start, runs), inputs, partials);
        }
    }
}

/// Sums each vector of `partials`.
#[inline(always)]
fn total<I: Isa>(s: I, partials: &[[f32; LANES]; PANEL], line: &mut Line) {
    for at in [0, LANES] {
        let mut sums = [f32x16::splat(s, 0.0); LANES];
        for (lane, sum) in sums.iter_mut().enumerate() {
            *sum = load(s, &partials[at + lane]);
        }
        store(s.totals(sums), &mut line[at..]);
    }
}

pub fn quantised(
    set: InstructionSet,
    weights: &Weights,
    rows: Range<usize>,
    inputs: &Inputs,
    room: &mut [Line],
    sink: &mut Sink,
) {
    let (partials, staged) = room[..ROOM].split_at_mut(size_of::<Partials>() / size_of::<Line>());
    let partials: &mut Partials = &mut cast_slice_mut(partials)[0];
    let Aligned(line) = &mut Aligned([[0.0; PANEL]]);
    let mut runs: [&[Run]; MAX_DECODE_ROWS] = Default::default();
    for first in (0..inputs.count()).step_by(MAX_DECODE_ROWS) {
        let count = MAX_DECODE_ROWS.min(inputs.count() - first);
        for (token, runs) in runs[..count].iter_mut().enumerate() {
            *runs = &inputs.runs(first + token)[..weights.columns.div_ceil(RUN)];
        }
        let done = count == 1 && {
            let (rows, only, out) = (rows.clone(), runs[0], &mut partials[0]);
            with_quantised!(weights.format, F => {
                vectorized!(set, |s| one_token::<_, F>(s, *weights, rows, only, out))
            })
        };
        if !done {
            let room = (cast_slice_mut(staged), &mut *partials);
            many_tokens(set, weights, rows.clone(), &runs[..count], room);
        }
        for (token, partials) in partials[..count].iter().enumerate() {
            let out = &mut line[0];
            vectorized!(set, |s| total(s, partials, out));
            sink(first + token, line);
        }
    }
}

#[inline(always)]
fn float_rows<I: Isa, F: Floats, const TOKENS: usize>(
    s: I,
    weights: Weights,
    rows: Range<usize>,
    inputs: [&[f32]; TOKENS],
    lines: &mut [Line; FLOAT_TOKENS],
) {
    for (lane, row) in rows.enumerate() {
        let mut sums = [[f32x16::splat(s, 0.0); 2]; TOKENS];
        for column in (0..weights.columns).step_by(RUN) {
            let units = (weights.columns - column).min(RUN) / WIDTH_UNIT;
            let piece = Piece::new::<I, F>(s, &weights, (row, column), units);
            AHEAD.of(piece.bytes.as_ptr(), RUN / WIDTH_UNIT * F::UNIT_BYTES);
            let mut parts: [&[[f32; WIDTH_UNIT]]; TOKENS] = [&[]; TOKENS];
            for (part, input) in parts.iter_mut().zip(inputs) {
                *part = &input[column..].as_chunks().0[..units];
            }
            for unit in 0..units {
                let [low, high] = piece.widen::<I, F>(s, unit);
                for (sums, part) in sums.iter_mut().zip(parts) {
                    let input = &part[unit];
                    sums[0] = low.mul_add(load::<I, f32x16<I>>(s, input), sums[0]);
                    sums[1] = high.mul_add(load::<I, f32x16<I>>(s, &input[LANES..]), sums[1]);
                }
            }
        }
        for (line, [low, high]) in lines.iter_mut().zip(sums) {
            line[lane] = (low + high).reduce_sum();
        }
    }
}

pub fn floats(
    set: InstructionSet,
    weights: &Weights,
    rows: Range<usize>,
    inputs: &Inputs,
    sink: &mut Sink,
) {
    let mut lines = [[0.0; PANEL]; FLOAT_TOKENS];
    for first in (0..inputs.count()).step_by(FLOAT_TOKENS) {
        let count = FLOAT_TOKENS.min(inputs.count() - first);
        let tokens: [_; FLOAT_TOKENS] = std::array::from_fn(|token| inputs.floats(first + token));
        let (rows, out) = (rows.clone(), &mut lines);
        with_floats!(weights.format, F => match count {
            1 => vectorized!(set, |s| float_rows::<_, F, 1>(s, *weights, rows, [tokens[0]], out)),
            _ => vectorized!(set, |s| float_rows::<_, F, _>(s, *weights, rows, tokens, out)),
        });
        sink(first, &lines[..count]);
    }
}
