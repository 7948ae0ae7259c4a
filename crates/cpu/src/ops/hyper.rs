//! Hyper-connections.

use rorqual_ops::scalar::{COEFFICIENTS, add_scaled, inverse_rms, multiply};
use rorqual_ops::{Fold, HyperConnect, STREAMS};

use super::{Kernel, Setting};
use crate::grid::{Grid, GridMut, Space, nth, nth_below};
use crate::matmul::{Inputs, Line, Weights, float_dots};
use crate::pass::{Pass, Threads};
use crate::simd::*;

/// One task multiplies this many tokens by this many rows of the mixer.
const TILE: usize = 4;

#[inline(always)]
fn fold_row<I: Isa>(s: I, [streams, branch, coefficients]: [&[f32]; 3], folded: &mut [f32]) {
    let (post, combination) = coefficients[..COEFFICIENTS].split_at(STREAMS);
    let width = branch.len();
    for at in (0..width).step_by(LANES) {
        let mut sources = [f32x16::splat(s, 0.0); STREAMS];
        for (i, source) in sources.iter_mut().enumerate() {
            *source = load(s, &streams[i * width + at..]);
        }
        for j in 0..STREAMS {
            let mut sum = load::<I, f32x16<I>>(s, &branch[at..]) * post[j];
            for (i, source) in sources.iter().enumerate() {
                sum = source.mul_add(combination[i * STREAMS + j], sum);
            }
            store(sum, &mut folded[j * width + at..]);
        }
    }
}

fn fold_in<'a>(
    fold: &Fold,
    streams: Grid<f32>,
    pass: &Pass<'a>,
    threads: &mut Threads,
) -> Grid<'a, f32> {
    let inputs = [
        streams,
        pass.input(fold.branch),
        pass.input(fold.coefficients),
    ];
    let mut folded = pass.output(fold.streams);
    threads.each_row(&mut folded, |row, folded, _| {
        let inputs = inputs.map(|input| input.row(row));
        vectorized!(pass.setting.set, |s| fold_row(s, inputs, folded));
    });
    folded.into_view()
}

fn mixes<'a>(op: &HyperConnect, setting: Setting, space: &mut Space<'a>) -> GridMut<'a, f32> {
    space.grid(setting.shape.rows, op.base.len())
}

impl Kernel for HyperConnect {
    fn reserve(&self, setting: Setting, shared: &mut Space, _: &mut Space) {
        mixes(self, setting, shared);
    }

    fn run(&self, pass: &Pass, threads: &mut Threads, shared: &mut Space) {
        let mut streams = pass.input(self.streams);
        if let Some(fold) = &self.fold {
            streams = fold_in(fold, streams, pass, threads);
        }

        let mixes = mixes(self, pass.setting, shared);
        let mixer = Weights::from_floats(&self.mixer, streams.width());
        let (rows, parts) = (streams.height(), self.base.len() / TILE);
        threads.share(rows.div_ceil(TILE) * parts, |tasks, _| {
            for task in tasks {
                let (tokens, part) = (nth_below(task / parts, TILE, rows), nth(task % parts, TILE));
                let inputs = Inputs::new(streams.rows(tokens.clone()), None);
                let keep = &mut |first: usize, lines: &[Line]| {
                    for (row, line) in (tokens.start + first..).zip(lines) {
                        // SAFETY: this tile of mixes is this task's.
                        unsafe { mixes.claim(row, part.clone()) }.copy_from_slice(&line[..TILE]);
                    }
                };
                float_dots(pass.setting.set, &mixer, part.clone(), &inputs, keep);
            }
        });

        let coefficients = self.coefficients.map(|buffer| pass.output(buffer));
        threads.each_row(&mut pass.output(self.output), |row, output, _| {
            let streams = streams.row(row);
            // SAFETY: this row is this task's.
            let mixes = unsafe { mixes.claim(row, 0..self.base.len()) };
            multiply(mixes, inverse_rms(streams, self.norm.epsilon));
            if let Some(coefficients) = &coefficients {
                // SAFETY: as above.
                let coefficients = unsafe { coefficients.claim(row, 0..COEFFICIENTS) };
                coefficients.copy_from_slice(&self.post_and_combination(mixes));
            }
            output.fill(0.0);
            for (stream, pre) in streams.chunks(output.len()).zip(self.pre(mixes)) {
                add_scaled(output, pre, stream);
            }
            self.norm.apply(output);
        });
    }
}
