//! Decode's products: dot products along rows of weights, which are read once and in order.

use std::ops::Range;

use rorqual_ops::{FP8_TILE, MAX_DECODE_ROWS, WIDTH_UNIT};

use super::floats::{Floats, tile, with_floats};
use super::quantised::{Quantised, Unpacked, unpack, with_quantised};
use super::{Ahead, Inputs, Line, PANEL, RUN, Run, Sink, Weights};

use crate::simd::*;

const AHEAD: Ahead = Ahead {
    far: 8192,
    near: 1024,
};

/// Tokens that share each widened float.
const FLOAT_TOKENS: usize = 4;

#[inline(always)]
fn add_run<I: Isa, F: Quantised>(
    s: I,
    sum: f32x16<I>,
    run: &Unpacked<I>,
    input: &Run,
) -> f32x16<I> {
    let totals = &input.totals[0];
    let mut dots = i32x16::splat(s, 0);
    if !F::SCHEME.is_affine() && I::CODE_BIAS != 0 {
        dots = load(s, &totals.unbias);
    }
    for (&codes, inputs) in run.codes.iter().zip(&input.codes) {
        let inputs = load::<I, u32x16<I>>(s, inputs).to_bytes();
        dots = s.dot(F::SCHEME.is_affine(), dots, codes, inputs);
    }
    let scales = run.scales * load::<I, f32x16<I>>(s, &input.scales);
    let sum = dots.to_float::<f32x16<I>>().mul_add(scales, sum);
    match F::SCHEME.is_affine() {
        true => (-run.minimums).mul_add(load::<I, f32x16<I>>(s, &totals.sums), sum),
        false => sum,
    }
}

/// Leaves a vector of partial sums for each row.
#[inline(always)]
fn one_token<I: Isa, F: Quantised>(
    s: I,
    weights: Weights,
    rows: Range<usize>,
    input: &[Run],
    partials: &mut [[f32; LANES]],
) {
    for (row, partial) in rows.zip(partials) {
        let mut sum = f32x16::splat(s, 0.0);
        for (index, input) in input.iter().enumerate() {
            let run = unpack::<I, F>(s, &weights, (row, index), AHEAD);
            sum = add_run::<I, F>(s, sum, &run, input);
        }
        store(sum, partial);
    }
}

/// The same for each row and token, the tokens of a row together.
#[inline(always)]
fn many_tokens<I: Isa, F: Quantised>(
    s: I,
    weights: Weights,
    rows: Range<usize>,
    inputs: &[&[Run]],
    partials: &mut [[f32; LANES]],
) {
    for (row, sums) in rows.zip(partials.chunks_mut(inputs.len())) {
        for index in 0..inputs[0].len() {
            let run = unpack::<I, F>(s, &weights, (row, index), AHEAD);
            for (sum, input) in sums.iter_mut().zip(inputs) {
                let before = if index == 0 {
                    f32x16::splat(s, 0.0)
                } else {
                    load(s, sum)
                };
                store(add_run::<I, F>(s, before, &run, &input[index]), sum);
            }
        }
    }
}

/// Sums every `step`th vector of `partials`. Done together, that takes far fewer shuffles.
#[inline(always)]
fn total<I: Isa>(s: I, partials: &[[f32; LANES]], step: usize, line: &mut Line) {
    for at in [0, LANES] {
        let mut sums = [f32x16::splat(s, 0.0); LANES];
        for (lane, sum) in sums.iter_mut().enumerate() {
            *sum = load(s, &partials[(at + lane) * step]);
        }
        for round in 1..=LANES.ilog2() {
            for pair in 0..LANES / 2 {
                if pair < LANES >> round {
                    let (even, odd) = sums[2 * pair].deinterleave(sums[2 * pair + 1]);
                    sums[pair] = even + odd;
                }
            }
        }
        store(sums[0], &mut line[at..]);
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
    let partials = &mut room.as_flattened_mut().as_chunks_mut().0[..PANEL * MAX_DECODE_ROWS];
    let Aligned(line) = &mut Aligned([[0.0; PANEL]]);
    let mut runs: [&[Run]; MAX_DECODE_ROWS] = Default::default();
    for first in (0..inputs.count()).step_by(MAX_DECODE_ROWS) {
        let count = MAX_DECODE_ROWS.min(inputs.count() - first);
        for (token, runs) in runs[..count].iter_mut().enumerate() {
            *runs = &inputs.runs(first + token)[..weights.columns.div_ceil(RUN)];
        }
        let (rows, runs, out) = (rows.clone(), &runs[..count], &mut *partials);
        with_quantised!(weights.format, F => match *runs {
            [only] => vectorized!(set, |s| one_token::<_, F>(s, *weights, rows, only, out)),
            _ => vectorized!(set, |s| many_tokens::<_, F>(s, *weights, rows, runs, out)),
        });
        for token in 0..count {
            let (partials, out) = (&partials[token..], &mut line[0]);
            vectorized!(set, |s| total(s, partials, count, out));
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
        for index in 0..weights.columns.div_ceil(FP8_TILE) {
            let (bytes, scale) = tile::<F>(&weights, row, index);
            for (unit, bytes) in bytes.chunks_exact(F::UNIT_BYTES).enumerate() {
                AHEAD.of(bytes.as_ptr(), F::UNIT_BYTES);
                let [low, high] = F::widen(s, bytes, scale);
                for (sums, input) in sums.iter_mut().zip(inputs) {
                    let input = &input[index * FP8_TILE + unit * WIDTH_UNIT..][..WIDTH_UNIT];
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
