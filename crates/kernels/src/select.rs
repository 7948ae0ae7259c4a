//! DeepSeek's indexer: a score for each visible key, then the best of them by radix selection.

use std::ops::Range;

use rorqual_ops::NO_KEY;

use crate::activations::{Activations, Operands, Scalars};
use crate::attention::Sources;
use crate::attention::keys::Keys;
use crate::cache::CacheRows;
use crate::lanes::{cube_prefix, run_sum, thread};
use crate::numbers::{is_finite_bits, peak_bits, sort_key};
use crate::prelude::*;
use crate::scores::{Layout, Queries, Scorer};
use crate::tiles::{Tiles, for_matrix_unit};

#[derive(Clone)]
pub struct Selection {
    /// From [`crate::heads::treat_heads`].
    pub queries: Activations,
    pub head_weights: Activations,
    pub keys: CacheRows,
    /// The rows of the step to select for.
    pub rows: Range<usize>,
    /// A row for each of those, with room for every key that can be visible.
    pub scores: Activations,
    pub output: Activations,
}

/// Rows of scores must be a multiple of this wide.
pub const SCORE_UNIT: usize = 128;

arguments! {
    struct Score from ScoreArg {
        step: Step,
        first_row: usize,
        queries: Operands,
        head_weights: Scalars,
        keys: Keys,
        wanted: usize,
        scores: Box<[Quad]>,
        stride: usize,
    } const {
        layout: Layout,
        heads: usize,
    }
}

/// Gives `None` if the heads are too many or too wide for the device.
pub fn select_keys(step: StepArg, selection: Selection) -> Option<[Launch; 2]> {
    let Selection {
        keys,
        rows,
        scores,
        output,
        ..
    } = selection;
    let (profile, heads) = (step.profile, selection.head_weights.width);
    let query_tiles = heads.div_ceil(profile.tile()).next_power_of_two();
    let spare = |layout: Layout| 4 * (layout.keys + layout.queries()) + 256;
    let slices = keys
        .cache
        .width
        .div_ceil(if profile.narrow() { 32 } else { 128 });
    let layout = Layout::choose(profile, keys.cache.width, query_tiles, slices, 64, spare)
        .filter(|layout| layout.queries() >= heads)?;
    let sources = Sources {
        paged: Some(keys),
        ..Sources::default()
    };
    let arguments = ScoreArg {
        step,
        first_row: rows.start,
        queries: selection.queries.operands(profile),
        head_weights: selection.head_weights.scalars(),
        keys: sources.keys(),
        wanted: output.width,
        scores: Binding::write(scores.floats),
        stride: scores.stride / 4,
        layout,
        heads,
    };
    // Enough cubes to fill a device; each loads the queries once for all of its keys.
    let splits = scores
        .width
        .div_ceil(layout.keys)
        .min(512usize.div_ceil(rows.len()));
    let body = for_matrix_unit!(profile, score);
    let cubes = [splits, rows.len(), 1];
    let score = Launch::new::<Score>(
        "index scores",
        profile,
        layout.threads(),
        cubes,
        arguments,
        body,
    );

    let threads = profile.threads_for(BINS / 2);
    let arguments = TopArg {
        step: step.silent(),
        first_row: rows.start,
        scores: Binding::read(scores.floats),
        stride: scores.stride / 4,
        wanted: output.width,
        output: output.scalars_out(),
        ratio: keys.cache.ratio(),
        threads,
    };
    let top = Launch::new::<Top>(
        "top-k",
        profile,
        threads,
        [rows.len(), 1, 1],
        arguments,
        top::expand,
    );
    Some([score, top])
}

#[cube]
fn score<T: Tiles>(k: &mut Score) {
    let layout = comptime!(k.layout);
    let heads = comptime!(k.heads);
    let row = k.first_row + CUBE_POS_Y as usize;
    let rows = k.step.rows();
    let visible = (k.step.position(min(row, rows - 1)) + 1) / comptime!(k.keys.paged.cache.ratio());
    let start = CUBE_POS_X as usize * layout.keys;
    k.step.await_inputs();
    if row >= rows {
        terminate!();
    }
    let mut weights = Shared::<[f32]>::new_slice(layout.queries());
    for head in range_stepped(thread(), layout.queries(), layout.threads()) {
        let weight = select(
            head < heads,
            k.head_weights.float(row, min(head, heads - 1)),
            0.0f32,
        );
        if !is_finite_bits(u32::reinterpret(weight)) {
            k.step.fault(row);
        }
        weights[head] = weight;
    }
    if visible <= k.wanted || start >= visible {
        terminate!();
    }

    let queries = Queries {
        first_row: row,
        first_head: 0usize,
        start: 0usize,
        end: heads.runtime(),
        heads,
    };
    let mut scorer = Scorer::<T>::new(&k.queries, &queries, layout);
    let mut present = Shared::<[u32]>::new_slice(layout.keys);
    // Eight lanes share the heads of four keys.
    let (quads, lanes) = (layout.keys / 4, 8usize);
    for first in range_stepped(start, visible, CUBE_COUNT_X as usize * layout.keys) {
        k.keys.stage(
            &k.step,
            row,
            first,
            0usize,
            &mut scorer.keys,
            &mut present,
            layout,
        );
        scorer.score();
        for quad in range_stepped(thread() / lanes, quads, layout.threads() / lanes) {
            let mut total = Quad::new(0.0f32);
            let mut peak = 0u32;
            #[unroll]
            for i in 0..layout.queries() / lanes {
                let head = i * lanes + thread() % lanes;
                let products = scorer.get(head, quad);
                peak = max(peak, peak_bits(products));
                total = fma(
                    Quad::new(weights[head]),
                    max(products, Quad::new(0.0f32)),
                    total,
                );
            }
            #[unroll]
            for j in 0..4usize {
                total.insert(j, run_sum(total.extract(j), lanes));
            }
            if !is_finite_bits(max(peak, peak_bits(total))) {
                k.step.fault(row);
            }
            if thread() % lanes == 0 {
                k.scores[CUBE_POS_Y as usize * k.stride + first / 4 + quad] = total;
            }
        }
    }
}

const BINS: usize = 2048;
/// Quads that a thread has in flight.
const BATCH: usize = 4;

arguments! {
    struct Top from TopArg {
        step: Step,
        first_row: usize,
        scores: Box<[Quad]>,
        stride: usize,
        wanted: usize,
        output: Scalars,
    } const {
        ratio: usize,
        threads: usize,
    }
}

#[cube]
fn top(k: &mut Top) {
    let threads = comptime!(k.threads);
    let plane = comptime!(k.step.profile.plane);
    let row = k.first_row + CUBE_POS_X as usize;
    let rows = k.step.rows();
    let visible = (k.step.position(min(row, rows - 1)) + 1) / comptime!(k.ratio);
    k.step.await_inputs();
    if row >= rows {
        terminate!();
    }
    if visible <= k.wanted {
        for index in range_stepped(thread(), k.wanted, threads) {
            k.output
                .set_word(row, index, select(index < visible, index as u32, NO_KEY));
        }
        terminate!();
    }
    let quads = (visible + 3) / 4;

    // Three digits, from the top, find the least key that is kept and how many of its ties are.
    let bins = Shared::<[Atomic<u32>]>::new_slice(BINS);
    let mut found = Shared::<[u32]>::new_slice(2usize);
    let mut least = 0u32;
    let mut ties = k.wanted as u32;
    let own = BINS / threads;
    #[unroll]
    for digit in 0..3u32 {
        let shift = comptime!(21u32.saturating_sub(11 * digit));
        let known = comptime!(!(u32::MAX >> (11 * digit)));
        for bin in range_stepped(thread(), BINS, threads) {
            bins[bin].store(0u32);
        }
        sync_cube();
        for first in range_stepped(thread(), quads, BATCH * threads) {
            let keys = k.keys(first, threads, visible);
            #[unroll]
            for j in 0..4 * BATCH {
                let key = keys[j];
                if key != 0 && key & known == least {
                    bins[((key & !known) >> shift) as usize].fetch_add(1u32);
                }
            }
        }
        sync_cube();
        let highest = (BINS - 1) - thread() * own;
        let mut count = 0u32;
        for i in 0..own {
            count += bins[highest - i].load();
        }
        let mut above = cube_prefix(count, plane, threads);
        for i in 0..own {
            let here = bins[highest - i].load();
            if above < ties && ties <= above + here {
                found[0] = (highest - i) as u32;
                found[1] = ties - above;
            }
            above += here;
        }
        sync_cube();
        least |= found[0] << shift;
        ties = found[1];
    }

    // Each thread lists one stretch of the keys, so the ids come out in order.
    let stretch = (quads + (threads - 1)) / threads;
    let (from, to) = (thread() * stretch, min((thread() + 1) * stretch, quads));
    let end = min(4 * to, visible);
    let mut greater = 0u32;
    let mut equal = 0u32;
    for first in range_stepped(from, to, BATCH) {
        let keys = k.keys(first, 1usize, end);
        #[unroll]
        for j in 0..4 * BATCH {
            greater += u32::cast_from(keys[j] > least);
            equal += u32::cast_from(keys[j] == least);
        }
    }
    let mut tied = cube_prefix(equal, plane, threads);
    let mut next = cube_prefix(greater, plane, threads) + min(tied, ties);
    for first in range_stepped(from, select(greater + equal > 0, to, from), BATCH) {
        let keys = k.keys(first, 1usize, end);
        #[unroll]
        for j in 0..4 * BATCH {
            let key = keys[j];
            if key > least || (key == least && tied < ties) {
                k.output
                    .set_word(row, next as usize, (first * 4 + j) as u32);
                next += 1;
            }
            tied += u32::cast_from(key == least);
        }
    }
}

#[cube]
impl Top {
    /// The sort keys of a batch of quads, `step` apart. Only scores from `end` on get zero.
    fn keys(&self, first: usize, #[comptime] step: usize, end: usize) -> Sequence<u32> {
        let mut keys = Sequence::<u32>::new();
        #[unroll]
        for i in 0..BATCH {
            let quad = first + i * step;
            let scores = self.scores[CUBE_POS_X as usize * self.stride + min(quad, (end - 1) / 4)];
            #[unroll]
            for j in 0..4usize {
                keys.push(select(
                    quad * 4 + j < end,
                    max(sort_key(scores.extract(j)), 1u32),
                    0u32,
                ));
            }
        }
        keys
    }
}
