//! Flash attention, for DeepSeek's gathered rows and for ordinary grouped-query caches alike.
//!
//! A cube takes queries that share their keys: heads of one token, or in an ordinary prompt
//! one group's heads of several tokens. Decoding deals the tiles of keys out to [`SPLITS`] cubes
//! in turn, so that the order of sums depends on the position alone.

mod finish;
pub(crate) mod keys;

pub use finish::Partials;
pub use keys::Sources;

pub use crate::scores::QuerySource;

use finish::{Finish, NO_PEAK};
use keys::{Keys, entries};

use crate::activations::Activations;
use crate::lanes::{run_max, run_sum, thread};
use crate::numbers::{sum_of, two};
use crate::prelude::*;
use crate::rope::Frequencies;
use crate::scores::{Layout, Queries, QueryLoader, Scorer, first_quad, first_query};
use crate::tiles::{Tiles, deal, for_matrix_unit, lane_quad};

const SPLITS: usize = 32;

/// How far a score may pass the peak that weights are taken from before the sums are rescaled.
/// Rescaling is then rare, and the weights still fit f16.
const SLACK: f32 = 5.0;

#[derive(Clone, Copy)]
pub struct Attention {
    pub queries: QuerySource,
    pub heads: usize,
    /// Of a query. A head of the output may be narrower, and then has only the first values.
    pub width: usize,
    pub scale: f32,
    pub sources: Sources,
    /// With these, a cache row holds that many keys and then as many values. Without, it is the
    /// key and the value of every head.
    pub key_heads: Option<usize>,
    pub sinks: Option<Place>,
    pub turn_back: Option<Frequencies>,
    /// Every position is below this.
    pub context: usize,
    pub output: Activations,
}

impl Attention {
    pub fn value_width(&self) -> usize {
        self.output.width / self.heads
    }
}

arguments! {
    struct Attend from AttendArg {
        step: Step,
        queries: QueryLoader,
        scale: f32,
        keys: Keys,
        finish: Finish,
        partial_sums: Box<[Quad]>,
        partial_weights: Box<[Vector<f32, Const<2>>]>,
    } const {
        layout: Layout,
        heads: usize,
        key_heads: Option<usize>,
    }
}

/// Decoding needs `partials`. Gives `None` if the heads are too wide for the device.
pub fn attend(
    step: StepArg,
    attention: Attention,
    partials: Option<Partials>,
) -> Option<Vec<Launch>> {
    let profile = step.profile;
    if attention.width > 4 * profile.max_threads {
        return None;
    }
    let groups = attention.key_heads.unwrap_or(1);
    let group_heads = attention.heads / groups;
    let joins_rows = partials.is_none() && attention.key_heads.is_some();
    // More queries share each decoded key; a decode step needs the cubes instead.
    let query_tiles = match partials {
        Some(_) => 1,
        None if joins_rows => 4,
        None => group_heads
            .div_ceil(profile.tile())
            .next_power_of_two()
            .min(4),
    };
    // The softmax's own shared memory, with room for alignment.
    let weights_bytes = |layout: Layout| {
        let stride = profile.tile_stride(layout.keys) * 4 * profile.operand_bytes();
        layout.queries() * (stride + 4) + 4 * layout.keys + 256
    };
    let (query_tiles, slice_width, keys) = match profile.narrow() {
        true => (
            query_tiles.min(if attention.width > 128 { 1 } else { 2 }),
            16,
            16,
        ),
        // A decode step's cubes are few and short, so more planes should share each.
        false if partials.is_some() && (attention.width <= 128 || !profile.ptx) => {
            (query_tiles, 32, 32)
        }
        false => (query_tiles, 64, 32),
    };
    let slices = (attention.width / slice_width).max(1);
    let layout = Layout::choose(
        profile,
        attention.width,
        query_tiles,
        slices,
        keys,
        weights_bytes,
    )?;

    let arguments = AttendArg {
        step: step.silent(),
        queries: attention.queries.loader(profile),
        scale: attention.scale,
        keys: attention.sources.keys(),
        finish: attention.finish(partials.is_none()),
        partial_sums: Binding::write(partials.map(|partials| partials.sums)),
        partial_weights: Binding::write(partials.map(|partials| partials.weights)),
        layout,
        heads: attention.heads,
        key_heads: attention.key_heads,
    };
    let splits = attention
        .sources
        .extent()
        .most(attention.context)
        .div_ceil(layout.keys)
        .min(SPLITS);
    let blocks = |queries: usize| groups * queries.div_ceil(layout.queries());
    let cubes = match partials {
        Some(_) => [blocks(group_heads), step.room, splits],
        None if joins_rows => [blocks(group_heads * step.room), 1, 1],
        None => [blocks(group_heads), step.room, 1],
    };
    let body = for_matrix_unit!(profile, run);
    let launch = Launch::new::<Attend>(
        "attention",
        profile,
        layout.threads(),
        cubes,
        arguments,
        body,
    )
    .with_resident_threads(512);
    let join =
        partials.map(|partials| finish::join(step, &attention, partials, layout.keys, splits));
    Some(std::iter::once(launch).chain(join).collect())
}

#[cube]
fn run<T: Tiles>(k: &mut Attend) {
    let layout = comptime!(k.layout);
    let (profile, tile) = (layout.profile, layout.profile.tile());
    let split = comptime!(k.partial_sums.bound());
    let grouped = comptime!(k.key_heads.is_some());
    let groups = comptime!(k.key_heads.unwrap_or(1));
    let (heads, value_quads) = comptime!((k.heads / groups, k.finish.width / 4));

    let rows = k.step.rows();
    let group = CUBE_POS_X as usize % groups;
    let queries = Queries {
        first_row: CUBE_POS_Y as usize,
        first_head: group * heads,
        start: CUBE_POS_X as usize / groups * layout.queries(),
        end: if grouped && !split {
            rows * heads
        } else {
            heads.runtime()
        },
        heads,
    };
    k.step.await_inputs();
    if queries.first_row >= rows || !queries.exists(0usize) {
        terminate!();
    }
    let last_row = queries.row(layout.queries() - 1);
    let count = if split {
        entries(k.step.position(last_row), comptime!(k.keys.extent))
    } else {
        k.keys.used_entries(&k.step, last_row)
    };
    let start = CUBE_POS_Z as usize * layout.keys;
    // The first split goes on even with no key, to give zeros.
    if start >= max(count, 1usize) {
        terminate!();
    }

    let mut scorer = Scorer::<T>::new(&k.queries, &k.step, &queries, layout);
    let mut softmax = Softmax::new(layout);
    let mut sums = Sequence::<T::Sums>::new();
    #[unroll]
    for _ in 0..layout.slice_width() / tile {
        sums.push(T::zeros(profile));
    }

    for first in range_stepped(
        start,
        count,
        comptime!(layout.keys * if split { SPLITS } else { 1 }),
    ) {
        k.keys.stage(
            &k.step,
            last_row,
            first,
            group * layout.width,
            &mut scorer.keys,
            &mut softmax.present,
            layout,
        );
        scorer.score();
        softmax.weigh::<T>(&scorer, &k.step, &queries, first, k.scale, grouped);
        if grouped {
            let values = (groups + group) * layout.width;
            k.keys.stage(
                &k.step,
                last_row,
                first,
                values,
                &mut scorer.keys,
                &mut softmax.present,
                layout,
            );
        }
        sync_cube();

        // All planes rescale or none, since some drivers make a plane's barrier the cube's.
        let mut rescaled = false;
        #[unroll]
        for i in 0..layout.queries().div_ceil(profile.plane) {
            let query = (i * profile.plane + thread() % profile.plane) % layout.queries();
            rescaled |= softmax.factors[query] != 1.0f32;
        }
        if plane_any(rescaled) {
            #[unroll]
            for i in 0..layout.slice_width() / tile {
                T::scale_rows(
                    &mut sums[i],
                    &softmax.factors,
                    first_query(layout),
                    &mut scorer.scores,
                    profile,
                );
            }
        }
        #[unroll(!profile.narrow())]
        for step in 0..layout.keys / tile {
            let stride = profile.tile_stride(layout.keys);
            let weights = T::left(
                &softmax.weights,
                first_query(layout) * stride + step * (tile / 4),
                stride,
                profile,
            );
            #[unroll]
            for i in 0..layout.slice_width() / tile {
                let at = step * (tile * layout.key_stride()) + first_quad(layout) + i * tile / 4;
                let values = T::right(&scorer.keys, at, layout.key_stride(), true, profile);
                T::multiply(&weights, &values, &mut sums[i], profile);
            }
        }
        sync_cube();
    }

    #[unroll]
    for i in 0..layout.softmax_rounds() {
        let task = i * layout.threads() + thread();
        let query = task / (layout.keys / 4);
        let total = run_sum(softmax.totals[i], layout.keys / 4);
        if task % (layout.keys / 4) == 0 && query < layout.queries() && queries.exists(query) {
            if split {
                let at = k.partial(&queries, query);
                k.partial_weights[at] = two::<f32>(softmax.peaks[i], total);
            } else {
                softmax.factors[query] =
                    k.finish
                        .factor(queries.head(query), softmax.peaks[i], total);
            }
        }
    }
    sync_cube();
    #[unroll]
    for i in 0..layout.slice_width() / tile {
        let dealt = deal::<T>(&sums[i], &mut scorer.scores, profile);
        #[unroll]
        for q in 0..profile.quads_per_lane() {
            let (offset, quad) = lane_quad(q, profile);
            let (query, quad) = (
                first_query(layout) + offset,
                first_quad(layout) + i * tile / 4 + quad,
            );
            if offset < tile && queries.exists(query) && quad < value_quads {
                if split {
                    let at = k.partial(&queries, query);
                    k.partial_sums[at * value_quads + quad] = dealt[q];
                } else {
                    let values = dealt[q] * Quad::new(softmax.factors[query]);
                    let position = k.step.position(queries.row(query));
                    k.finish.put(
                        queries.row(query),
                        position,
                        queries.head(query),
                        quad,
                        values,
                    );
                }
            }
        }
    }
}

#[cube]
impl Attend {
    fn partial(&self, queries: &Queries, query: usize) -> usize {
        (queries.row(query) * comptime!(self.heads) + queries.head(query)) * SPLITS
            + CUBE_POS_Z as usize
    }
}

impl Layout {
    /// A thread weighs four keys for one query, this many times.
    fn softmax_rounds(self) -> usize {
        (self.queries() * self.keys / 4).div_ceil(self.threads())
    }
}

/// The running softmax of a cube's queries.
#[derive(CubeType)]
struct Softmax {
    /// Nonzero for each entry of the tile that is a key.
    present: Shared<[u32]>,
    weights: Shared<[OperandQuad]>,
    /// What each query's sums must be multiplied by.
    factors: Shared<[f32]>,
    /// For each of this thread's rounds.
    peaks: Array<f32>,
    totals: Array<f32>,
    #[cube(comptime)]
    layout: Layout,
}

#[cube]
impl Softmax {
    fn new(#[comptime] layout: Layout) -> Softmax {
        let mut peaks = Array::<f32>::new(layout.softmax_rounds());
        #[unroll]
        for i in 0..layout.softmax_rounds() {
            peaks[i] = NO_PEAK;
        }
        let weights = layout.queries() * layout.profile.tile_stride(layout.keys);
        Softmax {
            present: Shared::<[u32]>::new_aligned_slice(layout.keys, 16usize),
            weights: Shared::<[OperandQuad]>::new_aligned_slice(weights, 32usize),
            factors: Shared::<[f32]>::new_slice(layout.queries()),
            peaks,
            totals: Array::<f32>::new(layout.softmax_rounds()),
            layout,
        }
    }

    /// Turns the scores of the entries from `first` on into weights.
    fn weigh<T: Tiles>(
        &mut self,
        scorer: &Scorer<T>,
        step: &Step,
        queries: &Queries,
        first: usize,
        scale: f32,
        #[comptime] causal: bool,
    ) {
        let layout = comptime!(self.layout);
        let lanes = layout.keys / 4;
        #[unroll]
        for i in 0..layout.softmax_rounds() {
            let task = i * layout.threads() + thread();
            let (query, quad) = (task / lanes, task % lanes);
            if query < layout.queries() {
                let mut scores = scorer.get(query, quad) * Quad::new(scale);
                let mut best = NO_PEAK.runtime();
                #[unroll]
                for j in 0..4usize {
                    let seen = if causal {
                        first + quad * 4 + j <= step.position(queries.row(query))
                    } else {
                        self.present[quad * 4 + j] != 0
                    };
                    // Far enough below any peak to weigh nothing, even before the first key.
                    scores.insert(j, select(seen, scores.extract(j), 2.0 * NO_PEAK));
                    best = max(best, scores.extract(j));
                }
                best = run_max::<f32>(best, lanes);

                let mut factor = 1.0f32;
                if best > self.peaks[i] + SLACK {
                    factor = select(
                        self.peaks[i] == NO_PEAK,
                        1.0f32,
                        (self.peaks[i] - best).exp(),
                    );
                    self.peaks[i] = best;
                }
                let weights = OperandQuad::cast_from((scores - Quad::new(self.peaks[i])).exp());
                self.totals[i] = fma(self.totals[i], factor, sum_of(Quad::cast_from(weights)));
                self.weights[query * layout.profile.tile_stride(layout.keys) + quad] = weights;
                if quad == 0 {
                    self.factors[query] = factor;
                }
            }
        }
    }
}
