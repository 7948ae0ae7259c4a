//! From sums of weighted values to attention's output.

use super::keys::{Extent, entries};
use super::{Attention, SPLITS};
use crate::activations::Sink;
use crate::lanes::thread;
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
            output: Some(self.output)
                .filter(|_| wanted)
                .unwrap_or_default()
                .sink(),
            width: self.width,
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
            1.0f32 / total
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
    }
}

pub(super) fn join(
    step: StepArg,
    attention: &Attention,
    partials: Partials,
    keys: usize,
) -> Launch {
    let arguments = JoinArg {
        step: step.silent(),
        sums: Binding::Read(partials.sums),
        weights: Binding::Read(partials.weights),
        finish: attention.finish(true),
        extent: attention.sources.extent(),
        keys,
    };
    let threads = step.profile.threads_for(attention.width / 4);
    let cubes = [attention.heads(), step.room, 1];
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
    let quads = comptime!(k.finish.width / 4);
    let keys = comptime!(k.keys);
    let batch = comptime!(if k.step.profile.narrow() { 1 } else { 16 });
    let (head, row) = (CUBE_POS_X as usize, CUBE_POS_Y as usize);
    let rows = k.step.rows();
    let position = k.step.position(min(row, rows - 1));
    k.step.await_inputs();
    if row >= rows {
        terminate!();
    }
    let used = min(
        (entries(position, comptime!(k.extent)) + (keys - 1)) / keys,
        SPLITS,
    );
    let first = (row * CUBE_COUNT_X as usize + head) * SPLITS;

    let mut weights = Shared::<[Vector<f32, Const<2>>]>::new_slice(SPLITS);
    for split in range_stepped(thread(), SPLITS, CUBE_DIM_X as usize) {
        let mut pair = crate::numbers::two::<f32>(NO_PEAK, 0.0f32);
        if split < used {
            pair = k.weights[first + split];
        }
        weights[split] = pair;
    }
    sync_cube();
    let mut peak = NO_PEAK.runtime();
    #[unroll]
    for split in 0..SPLITS {
        peak = max(peak, weights[split].extract(0usize));
    }

    for quad in range_stepped(thread(), quads, CUBE_DIM_X as usize) {
        let mut total = 0.0f32;
        let mut sum = Quad::new(0.0f32);
        for round in 0..(used + (batch - 1)) / batch {
            let mut loaded = Sequence::<Quad>::new();
            #[unroll]
            for i in 0..batch {
                loaded.push(k.sums[(first + min(round * batch + i, used - 1)) * quads + quad]);
            }
            // A split that saw no key has a share of exactly zero.
            #[unroll]
            for i in 0..batch {
                let pair = weights[round * batch + i];
                let share = (pair.extract(0usize) - peak).exp();
                total = fma(share, pair.extract(1usize), total);
                sum = fma(Quad::new(share), loaded[i], sum);
            }
        }
        let values = sum * Quad::new(k.finish.factor(head, peak, total));
        k.finish.put(row, position, head, quad, values);
    }
}
