//! Decode's products: dot products along rows of weights, which are read once and in order.

use std::ops::Range;

use rorqual_ops::{FP8_TILE, MAX_DECODE_ROWS, WIDTH_UNIT};

use super::floats::{Floats, tile, with_floats};
use super::quantised::{Quantised, Unpacked, unpack, with_quantised};
use super::{Inputs, Line, PANEL, RUN, Run, Sink, Weights};
use crate::grid::CACHE_LINE;
use crate::simd::*;

/// How far ahead weights are asked for: the bytes that arrive during one trip to memory. The
/// processor's own prefetching stops at the end of each page.
const AHEAD: usize = 2048;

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
    if !F::SCHEME.affine && I::CODE_BIAS != 0 {
        dots = load(s, &totals.unbias);
    }
    for (&codes, inputs) in run.codes.iter().zip(&input.codes) {
        let inputs = load::<I, u32x16<I>>(s, inputs).to_bytes();
        dots = match F::SCHEME.affine {
            true => s.dot_small(dots, codes, inputs),
            false => s.dot_signed(dots, codes, inputs),
        };
    }
    let scales = run.scales * load::<I, f32x16<I>>(s, &input.scales);
    let sum = dots.to_float::<f32x16<I>>().mul_add(scales, sum);
    match F::SCHEME.affine {
        true => (-run.minimums).mul_add(load::<I, f32x16<I>>(s, &totals.sums), sum),
        false => sum,
    }
}

#[inline(always)]
fn quantised_rows<I: Isa, F: Quantised>(
    s: I,
    weights: Weights,
    rows: Range<usize>,
    inputs: &[&[Run]],
    lines: &mut [Line],
) {
    let zero = f32x16::splat(s, 0.0);
    let mut sums = [zero; MAX_DECODE_ROWS];
    for (lane, row) in rows.enumerate() {
        // The first token's sum stays in registers, since it is usually the only one.
        let mut first = zero;
        for (index, input) in inputs[0].iter().enumerate() {
            let run = unpack::<I, F>(s, &weights, (row, index), AHEAD);
            first = add_run::<I, F>(s, first, &run, input);
            for (sum, input) in sums.iter_mut().zip(&inputs[1..]) {
                *sum = add_run::<I, F>(s, *sum, &run, &input[index]);
            }
        }
        lines[0][lane] = first.reduce_sum();
        for (sum, line) in sums.iter_mut().zip(&mut lines[1..]) {
            line[lane] = std::mem::replace(sum, zero).reduce_sum();
        }
    }
}

pub fn quantised(
    set: InstructionSet,
    weights: &Weights,
    rows: Range<usize>,
    inputs: &Inputs,
    sink: &mut Sink,
) {
    let mut lines = [[0.0; PANEL]; MAX_DECODE_ROWS];
    let mut runs: [&[Run]; MAX_DECODE_ROWS] = Default::default();
    for first in (0..inputs.count()).step_by(MAX_DECODE_ROWS) {
        let count = MAX_DECODE_ROWS.min(inputs.count() - first);
        for (token, runs) in runs[..count].iter_mut().enumerate() {
            *runs = &inputs.runs(first + token)[..weights.columns.div_ceil(RUN)];
        }
        let (rows, runs, out) = (rows.clone(), &runs[..count], &mut lines[..count]);
        with_quantised!(weights.format, F => {
            vectorized!(set, |s| quantised_rows::<_, F>(s, *weights, rows, runs, out));
        });
        sink(first, &lines[..count]);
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
                for line in 0..F::UNIT_BYTES.div_ceil(CACHE_LINE) {
                    s.prefetch(bytes.as_ptr().wrapping_add(AHEAD + line * CACHE_LINE));
                }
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
