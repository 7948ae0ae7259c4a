//! From sums of weighted values to attention's output.

use super::keys::{Extent, entries};
use super::{Attention, SPLITS};
use crate::activations::Sink;
use crate::lanes::{run_max, run_sum, thread};
use crate::numbers::two;
use crate::prelude::*;
use crate::rope::{Rope, RopeArg};

/// A peak that no score reaches. It is finite, as devices may assume of every constant.
pub const NO_PEAK: f32 = -1e30;

arguments! {
    pub struct Finish from FinishArg {
        sinks: Box<[f32]>,
        rope: Rope,
        output: Sink,
    } const {
        width: usize,
    }
}

impl Attention {
    pub(super) fn finish(&self, wanted: bool) -> FinishArg {
        FinishArg {
            sinks: Binding::read(self.sinks.filter(|_| wanted)),
            rope: RopeArg::of(self.turn_back.filter(|_| wanted), self.width),
            output: (if wanted {
                self.output
            } else {
                Default::default()
            })
            .sink(),
            width: self.value_width(),
        }
    }
}

#[cube]
impl Finish {
    /// What multiplies the sums of a head whose weights, relative to `peak`, add up to `total`.
    pub fn factor(&self, head: usize, peak: f32, total: f32) -> f32 {
        if comptime!(self.sinks.bound()) {
            1.0f32 / (total + (self.sinks[head] - peak).exp())
        } else {
            select(total == 0.0f32, 0.0f32, 1.0f32 / total)
        }
    }

    pub fn put(&mut self, row: usize, position: usize, head: usize, quad: usize, values: Quad) {
        let turned = self.rope.turn(values, quad, position, true);
        self.output
            .put(row, head * comptime!(self.width / 4) + quad, turned);
    }
}

/// What each split of the keys leaves for each head of each row.
#[derive(Clone, Copy)]
pub struct Partials {
    /// `[row, head, split, width]`.
    pub sums: Place,
    /// `[row, head, split]` pairs of peak and total.
    pub weights: Place,
}

impl Partials {
    /// Bytes of `sums` and of `weights`.
    pub fn bytes(rows: usize, heads: usize, width: usize) -> (usize, usize) {
        let splits = rows * heads * SPLITS;
        (4 * splits * width, 8 * splits)
    }
}

arguments! {
    struct Join from JoinArg {
        step: Step,
        sums: Box<[Quad]>,
        weights: Box<[Vector<f32, Const<2>>]>,
        finish: Finish,
    } const {
        extent: Extent,
        /// Keys in a tile.
        keys: usize,
        /// The most that a row can use.
        splits: usize,
    }
}

pub(super) fn join(
    step: StepArg,
    attention: &Attention,
    partials: Partials,
    keys: usize,
    splits: usize,
) -> Launch {
    let arguments = JoinArg {
        step: step.silent(),
        sums: Binding::Read(partials.sums),
        weights: Binding::Read(partials.weights),
        finish: attention.finish(true),
        extent: attention.sources.extent(),
        keys,
        splits,
    };
    let threads = (attention.value_width() / 4).next_multiple_of(step.profile.plane);
    let cubes = [attention.heads, step.room, 1];
    Launch::new::<Join>(
        "attention join",
        step.profile,
        threads,
        cubes,
        arguments,
        join_splits::expand,
    )
}

#[cube]
fn join_splits(k: &mut Join) {
    k.step.admit_dependents();
    let (quads, keys, splits) = comptime!((k.finish.width / 4, k.keys, k.splits));
    let (head, row) = (CUBE_POS_X as usize, CUBE_POS_Y as usize);
    let rows = k.step.rows();
    let position = k.step.position(min(row, rows - 1));
    let used = min(
        (entries(position, comptime!(k.extent)) + (keys - 1)) / keys,
        splits,
    );
    let first = (row * CUBE_COUNT_X as usize + head) * SPLITS;
    k.step.await_inputs();
    if row >= rows {
        terminate!();
    }

    let mut sums = Sequence::<Quad>::new();
    #[unroll]
    for split in 0..splits {
        sums.push(k.sums[(first + min(split, used - 1)) * quads + min(thread(), quads - 1)]);
    }
    // Each plane works out the shares for itself. That of a split with no key is exactly zero.
    let plane = comptime!(k.step.profile.plane);
    let mut weights = Sequence::<Vector<f32, Const<2>>>::new();
    let mut peak = NO_PEAK.runtime();
    #[unroll]
    for i in 0..SPLITS.div_ceil(plane) {
        let split = i * plane + thread() % plane;
        let pair = k.weights[first + min(split, used - 1)];
        weights.push(if split < used {
            pair
        } else {
            two::<f32>(NO_PEAK, 0.0f32)
        });
        peak = max(peak, pair.extract(0usize));
    }
    peak = run_max::<f32>(peak, plane);
    let mut total = 0.0f32;
    let mut sum = Quad::new(0.0f32);
    #[unroll]
    for i in 0..splits.div_ceil(plane) {
        let share = (weights[i].extract(0usize) - peak).exp();
        total = fma(share, weights[i].extract(1usize), total);
        #[unroll]
        for lane in 0..plane.min(splits - i * plane) {
            sum = fma(
                Quad::new(plane_shuffle(share, lane as u32)),
                sums[i * plane + lane],
                sum,
            );
        }
    }
    let values = sum * Quad::new(k.finish.factor(head, peak, run_sum(total, plane)));
    if thread() < quads {
        k.finish.put(row, position, head, thread(), values);
    }
}
