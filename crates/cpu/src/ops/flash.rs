//! Flash attention: many queries meet a tile of keys at a time, under a running softmax.
//!
//! Each key is unpacked once for all the queries. A query's arithmetic depends only on its own
//! keys and on where their tiles begin.

use std::ops::Range;

use rorqual_ops::CacheFormat;
use rorqual_ops::scalar::multiply;

use crate::cache::unpack;
use crate::grid::{Grid, Space, nth};
use crate::matmul::panel::pack_rows;
use crate::matmul::{Inputs, Line, PANEL, multiply_floats};
use crate::simd::*;

/// Keys in a tile.
pub const KEYS: usize = 64;

/// The most queries that share a tile.
pub const QUERIES: usize = 128;

/// How many of the `heads` that share their keys go in one task. Fewer than all repeat the
/// unpacking, which pays only if there are otherwise fewer `tasks` than threads.
pub fn heads_per_task(heads: usize, tasks: usize, threads: usize) -> usize {
    heads.div_ceil(threads.div_ceil(tasks)).min(QUERIES)
}

/// A tile of keys.
pub struct Keys<'a> {
    set: InstructionSet,
    width: usize,
    count: usize,
    rows: &'a mut [f32],
    panels: &'a mut [Line],
}

impl<'a> Keys<'a> {
    pub fn new(set: InstructionSet, width: usize, space: &mut Space<'a>) -> Self {
        Self {
            set,
            width,
            count: 0,
            rows: space.take(KEYS * width),
            panels: space.take(KEYS / PANEL * width),
        }
    }

    /// Starts a new tile.
    pub fn clear(&mut self) {
        self.count = 0;
    }

    /// Room for `count` more rows.
    pub fn extend(&mut self, count: usize) -> &mut [f32] {
        self.count += count;
        &mut self.rows[(self.count - count) * self.width..self.count * self.width]
    }

    /// Readies the rows for scoring. After that they may be replaced by their values.
    pub fn seal(&mut self) {
        let (width, panels) = (self.width, &mut *self.panels);
        let rows = &mut self.rows[..self.count.next_multiple_of(PANEL) * width];
        rows[self.count * width..].fill(0.0);
        pack_rows(self.set, rows, width, panels);
    }

    /// Makes a sealed tile of packed rows.
    pub fn fill<'r>(&mut self, rows: impl Iterator<Item = (CacheFormat, &'r [u8])>) {
        self.clear();
        for (format, packed) in rows {
            unpack(
                self.set,
                format,
                Grid::new(packed, packed.len()),
                self.extend(1),
            );
        }
        self.seal();
    }

    /// Multiplies `queries` by one panel of the keys.
    #[inline(always)]
    pub fn score<I: Isa>(
        &self,
        s: I,
        panel: usize,
        queries: Grid<f32>,
        sink: impl FnMut(usize, &[Line]),
    ) {
        let panel = Grid::new(self.panels[nth(panel, self.width)].as_flattened(), PANEL);
        multiply_floats(s, panel, &Inputs::new(queries, None), sink);
    }
}

/// The state of one query's softmax.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Softmax {
    /// The largest logit so far, which the others are taken relative to.
    peak: f32,
    total: f32,
    /// What the last rise of the peak did to the weights before it.
    shrink: f32,
}

impl Softmax {
    /// Takes in the peak of the first `count` logits, and blanks the rest.
    #[inline(always)]
    fn rise<I: Isa>(&mut self, s: I, logits: &mut [f32; KEYS], count: usize) {
        if count < KEYS {
            logits[count..].fill(f32::MIN);
        }
        let mut peaks = f32x16::splat(s, self.peak);
        for vector in logits.as_chunks::<LANES>().0 {
            peaks = peaks.max(*vector);
        }
        let before = std::mem::replace(&mut self.peak, peaks.reduce_max());
        self.shrink = match before == self.peak {
            true => 1.0,
            false => exp(s, f32x16::splat(s, before - self.peak))[0],
        };
    }

    /// Turns logits into weights.
    #[inline(always)]
    fn weigh<I: Isa>(&mut self, s: I, logits: &mut [f32; KEYS]) {
        let mut totals = f32x16::splat(s, 0.0);
        for vector in logits.as_chunks_mut::<LANES>().0 {
            let logits: f32x16<I> = load(s, vector);
            let weights = exp(s, logits - self.peak);
            totals += weights + taint(logits);
            store(weights, vector);
        }
        self.total = self.total * self.shrink + totals.reduce_sum();
    }
}

/// The sum of the exponentials of a query's logits, as `total * exp(peak)`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Weight {
    peak: f32,
    total: f32,
}

impl Weight {
    /// Each of `all` as a part of their sum.
    pub fn shares(all: impl Iterator<Item = Self> + Clone) -> impl Iterator<Item = f32> {
        let peak = all.clone().fold(f32::MIN, |peak, it| peak.max(it.peak));
        let totals = all.map(move |it| it.total * (it.peak - peak).exp());
        let sum: f32 = totals.clone().sum();
        totals.map(move |total| total / sum)
    }
}

pub struct Flash<'a> {
    pub keys: Keys<'a>,
    queries: &'a mut [f32],
    softmaxes: &'a mut [Softmax],
    weights: &'a mut [[f32; KEYS]],
    /// A value is this much of the start of its row.
    value_width: usize,
    /// For each query, the weighted sum of the values so far.
    sums: &'a mut [f32],
}

impl<'a> Flash<'a> {
    pub fn new(
        set: InstructionSet,
        [width, value_width]: [usize; 2],
        space: &mut Space<'a>,
    ) -> Self {
        Self {
            keys: Keys::new(set, width, space),
            queries: space.take(QUERIES * width),
            softmaxes: space.take(QUERIES),
            weights: space.take(QUERIES),
            value_width,
            sums: space.take(QUERIES * value_width),
        }
    }

    /// Starts a query as `scale` times its `parts` end to end, and returns it for turning. A `sink`
    /// of minus infinity is none.
    pub fn begin(&mut self, query: usize, parts: &[&[f32]], scale: f32, sink: f32) -> &mut [f32] {
        self.softmaxes[query] = Softmax {
            peak: sink.max(f32::MIN),
            total: if sink.is_nan() { sink } else { 1.0 },
            shrink: 1.0,
        };
        self.sums[nth(query, self.value_width)].fill(0.0);
        let (query, mut start) = (&mut self.queries[nth(query, self.keys.width)], 0);
        for part in parts {
            query[start..][..part.len()].copy_from_slice(part);
            start += part.len();
        }
        multiply(query, scale);
        query
    }

    /// Lets `queries` attend to the first `count` keys of the tile, whose rows hold the values.
    pub fn attend(&mut self, queries: Range<usize>, count: usize) {
        if !queries.is_empty() {
            vectorized!(self.keys.set, |s| self.attend_with(s, queries, count));
        }
    }

    /// Lets the first `queries` attend to packed rows, each of which is a key and its value.
    pub fn gather<'r>(
        &mut self,
        queries: usize,
        rows: impl Iterator<Item = (CacheFormat, &'r [u8])>,
    ) {
        let mut rows = rows.peekable();
        while rows.peek().is_some() {
            self.keys.fill(rows.by_ref().take(KEYS));
            self.attend(0..queries, self.keys.count);
        }
    }

    #[inline(always)]
    fn attend_with<I: Isa>(&mut self, s: I, queries: Range<usize>, count: usize) {
        let (width, value_width) = (self.keys.width, self.value_width);
        let (weights, softmaxes) = (
            &mut self.weights[queries.clone()],
            &mut self.softmaxes[queries.clone()],
        );
        let sums = &mut self.sums[queries.start * value_width..];
        let queries = Grid::new(self.queries, width).rows(queries);
        for panel in 0..count.div_ceil(PANEL) {
            self.keys.score(
                s,
                panel,
                queries,
                #[inline(always)]
                |first, lines| {
                    for (logits, line) in weights[first..].iter_mut().zip(lines) {
                        logits.as_chunks_mut().0[panel] = *line;
                    }
                },
            );
        }
        // Two loops, because one would be a single long chain of waits for each query.
        for (softmax, logits) in softmaxes.iter_mut().zip(&mut *weights) {
            softmax.rise(s, logits, count);
        }
        for (softmax, logits) in softmaxes.iter_mut().zip(&mut *weights) {
            softmax.weigh(s, logits);
        }
        let weights = Inputs::new(Grid::new(weights.as_flattened(), KEYS), None);
        let values = Grid::new(self.keys.rows, width).rows(0..count);
        for start in (0..value_width).step_by(PANEL) {
            multiply_floats(
                s,
                values.columns(start..start + PANEL),
                &weights,
                #[inline(always)]
                |first, lines| {
                    for (query, line) in (first..).zip(lines) {
                        for at in [0, LANES] {
                            let sums = &mut sums[query * value_width + start + at..];
                            let (old, new): (f32x16<I>, f32x16<I>) =
                                (load(s, sums), load(s, &line[at..]));
                            store(old.mul_add(softmaxes[query].shrink, new), sums);
                        }
                    }
                },
            );
        }
    }

    pub fn finish(&self, query: usize, output: &mut [f32]) -> Weight {
        let Softmax { peak, total, .. } = self.softmaxes[query];
        let scale = total.recip();
        for (output, sum) in output
            .iter_mut()
            .zip(&self.sums[nth(query, self.value_width)])
        {
            *output = sum * scale;
        }
        Weight { peak, total }
    }
}
