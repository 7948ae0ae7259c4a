//! The indexer: scores the compressed rows, or those of some blocks, and keeps the best.

use std::ops::Range;

use rorqual_ops::scalar::{all_finite, hadamard, largest};
use rorqual_ops::{Blocks, NO_KEY, Select};

use super::flash::{KEYS, Keys};
use super::{Angles, Kernel, Setting};
use crate::grid::{Grid, GridMut, Space, nth, nth_below};
use crate::matmul::PANEL;
use crate::pass::{Pass, Threads, Token};
use crate::simd::*;

/// Rows that are scored together. They share each unpacked key, and bound the memory for scores.
const ROWS: usize = 16;

/// An integer that orders as `score` does, with both zeros equal.
fn rank(score: f32) -> u32 {
    let bits = (score + 0.0).to_bits();
    bits ^ ((bits as i32 >> 31) as u32 | 1 << 31)
}

/// Fills `ids` with the indices of the highest of as many scores as there are `ranks`, in
/// ascending order and padded. If all fit, no score is asked for.
fn keep_best(score: impl Fn(usize) -> f32, ranks: &mut [u32], ids: &mut [u32]) {
    let count = ranks.len();
    if count <= ids.len() {
        let mut all = 0..count as u32;
        return ids.fill_with(|| all.next().unwrap_or(NO_KEY));
    }
    for (index, slot) in ranks.iter_mut().enumerate() {
        *slot = rank(score(index));
    }
    let (_, &mut least, above) = ranks.select_nth_unstable(count - ids.len());
    let mut ties = 1 + above.iter().filter(|&&rank| rank == least).count();
    let mut keeps = |rank: u32| {
        let tied = rank == least && ties > 0;
        ties -= usize::from(tied);
        tied || rank > least
    };
    let kept = (0..count).filter(|&index| keeps(rank(score(index))));
    for (slot, index) in ids.iter_mut().zip(kept) {
        *slot = index as u32;
    }
}

#[inline(always)]
fn score_tile<I: Isa>(s: I, keys: &Keys, queries: Grid<f32>, weights: &[f32], scores: &mut [f32]) {
    for (panel, scores) in scores.as_chunks_mut::<PANEL>().0.iter_mut().enumerate() {
        let mut sums = [f32x16::splat(s, 0.0); PANEL / LANES];
        keys.score(
            s,
            panel,
            queries,
            #[inline(always)]
            |first, lines| {
                for (line, &weight) in lines.iter().zip(&weights[first..]) {
                    for (vector, sum) in sums.iter_mut().enumerate() {
                        let products: f32x16<I> = load(s, &line[vector * LANES..]);
                        *sum = (products.max(0.0) + taint(products)).mul_add(weight, *sum);
                    }
                }
            },
        );
        for (vector, sum) in sums.into_iter().enumerate() {
            store(sum, &mut scores[vector * LANES..]);
        }
    }
}

fn most_keys(op: &Select, setting: Setting) -> usize {
    let most = (op.within).map_or(usize::MAX, |blocks| blocks.size * blocks.ids.width);
    (most.min(setting.shape.context / op.keys.ratio())).next_multiple_of(KEYS)
}

/// The keys that one row chooses among, in ascending order.
#[derive(Clone, Copy)]
struct Candidates<'a> {
    visible: usize,
    count: usize,
    /// The ids and the size of the blocks that hold them, unless they are all that is visible.
    blocks: Option<(&'a [u32], usize)>,
}

impl<'a> Candidates<'a> {
    fn of(op: &Select, pass: &Pass<'a>, token: Token) -> Self {
        let visible = op.keys.visible(token.position).len();
        let (mut count, mut blocks) = (visible, None);
        if let Some(Blocks { size, ids }) = op.within {
            let ids: &[u32] = pass.input(ids).row(token.row);
            let ids = &ids[..ids.partition_point(|&block| block as usize * size < visible)];
            let end = ids.last().map_or(0, |&last| (last as usize + 1) * size);
            let held = (ids.len() * size).saturating_sub(end.saturating_sub(visible));
            if held < visible {
                (count, blocks) = (held, Some((ids, size)));
            }
        }
        Self {
            visible,
            count,
            blocks,
        }
    }

    fn id(self, index: usize) -> usize {
        self.blocks.map_or(index, |(ids, size)| {
            (ids[index / size] as usize * size + index % size).min(self.visible - 1)
        })
    }

    /// A row that keeps every key and every block needs no scores.
    fn need_scores(self, op: &Select) -> bool {
        let drops_blocks = |blocks: Blocks| self.count > blocks.size * blocks.ids.width;
        self.count > op.output.width || op.best_blocks.is_some_and(drops_blocks)
    }
}

/// The work on up to [`ROWS`] rows of one sequence.
struct Scoring<'a> {
    op: &'a Select,
    queries: GridMut<'a, f32>,
    scores: GridMut<'a, f32>,
    ranks: GridMut<'a, u32>,
}

impl<'a> Scoring<'a> {
    fn new<'s: 'a>(op: &'a Select, setting: Setting, space: &mut Space<'s>) -> Self {
        let (rows, keys) = (setting.shape.rows.min(ROWS), most_keys(op, setting));
        Self {
            op,
            queries: space.grid(rows, op.queries.width),
            scores: space.grid(rows, keys),
            ranks: space.grid(rows, keys),
        }
    }

    fn prepare_queries(&mut self, pass: &Pass, rows: Range<usize>, threads: &mut Threads) {
        let (op, input) = (self.op, pass.input(self.op.queries));
        threads.share(rows.len(), |tasks, own| {
            let mut angles = Angles::new(&op.rope, own);
            for task in tasks {
                // SAFETY: this row is this task's.
                let queries = unsafe { self.queries.claim(task, 0..input.width()) };
                queries.copy_from_slice(input.row(rows.start + task));
                angles.move_to(pass.token(rows.start + task).position);
                for query in queries.chunks_mut(op.keys.width) {
                    angles.turn(query);
                    if op.hadamard {
                        hadamard(query);
                    }
                    op.keys.format.round(query);
                }
            }
        });
    }

    /// Scores the candidates of the last of `rows` for them all. The first of `rows` is row
    /// `place` of the scratch. A task is a tile of keys.
    fn score(&mut self, pass: &Pass, rows: Range<usize>, place: usize, threads: &mut Threads) {
        let (op, set, last) = (self.op, pass.setting.set, pass.token(rows.end - 1));
        let (packed, weights) = (
            pass.cache(&op.keys).into_view(),
            pass.input(op.head_weights),
        );
        let candidates = Candidates::of(op, pass, last);
        let key = |index| packed.row(op.keys.locate(last.span, candidates.id(index)));
        threads.share(candidates.count.div_ceil(KEYS), |tiles, own| {
            let mut keys = Keys::new(set, op.keys.width, own);
            for tile in tiles.map(|tile| nth_below(tile, KEYS, candidates.count)) {
                keys.fill(tile.clone().map(|index| (op.keys.format, key(index))));
                let columns = tile.start..tile.end.next_multiple_of(PANEL);
                for (place, row) in (place..).zip(rows.clone()) {
                    let queries = Grid::new(self.queries.view().row(place), op.keys.width);
                    // SAFETY: this tile's scores are this task's.
                    let scores = unsafe { self.scores.claim(place, columns.clone()) };
                    let (keys, weights) = (&keys, weights.row(row));
                    vectorized!(set, |s| score_tile(s, keys, queries, weights, scores));
                }
            }
        });
    }

    fn choose(&mut self, pass: &Pass, rows: Range<usize>, threads: &mut Threads) {
        let op = self.op;
        let best_blocks = op
            .best_blocks
            .map(|blocks| (blocks, pass.output(blocks.ids)));
        let output = pass.output(op.output);
        threads.share(rows.len(), |tasks, _| {
            for (task, row) in tasks.map(|task| (task, rows.start + task)) {
                let candidates = Candidates::of(op, pass, pass.token(row));
                let scores = &self.scores.view().row(task)[..candidates.count];
                // A key that is not finite faulted the row that made it.
                let finite = |buffer| all_finite(pass.input(buffer).row(row));
                let sound = match candidates.need_scores(op) {
                    true => all_finite(scores),
                    false => finite(op.queries) && finite(op.head_weights),
                };
                pass.fault_if(!sound, row);
                // SAFETY: these rows are this task's.
                let (ranks, ids) = unsafe {
                    (
                        self.ranks.claim(task, 0..scores.len()),
                        output.claim(row, 0..op.output.width),
                    )
                };
                keep_best(|index| scores[index], ranks, ids);
                for id in ids.iter_mut().take(scores.len()) {
                    *id = candidates.id(*id as usize) as u32;
                }
                if let Some((Blocks { size, ids }, output)) = &best_blocks {
                    let blocks = scores.len().div_ceil(*size);
                    let score = |block| match block + 1 == blocks {
                        true => f32::INFINITY,
                        false => largest(&scores[nth(block, *size)]),
                    };
                    // SAFETY: as above.
                    let ids = unsafe { output.claim(row, 0..ids.width) };
                    keep_best(score, &mut ranks[..blocks], ids);
                }
            }
        });
    }
}

impl Kernel for Select {
    fn reserve(&self, setting: Setting, shared: &mut Space, own: &mut Space) {
        Scoring::new(self, setting, shared);
        Angles::new(&self.rope, own);
        Keys::new(setting.set, self.keys.width, own);
    }

    fn run(&self, pass: &Pass, threads: &mut Threads, shared: &mut Space) {
        let mut scoring = Scoring::new(self, pass.setting, shared);
        let candidates = |row| Candidates::of(self, pass, pass.token(row));
        let mut end = 0;
        for span in pass.step {
            let start = end;
            end += span.tokens.len();
            for rows in (start..end)
                .step_by(ROWS)
                .map(|first| first..end.min(first + ROWS))
            {
                if rows.clone().any(|row| candidates(row).need_scores(self)) {
                    scoring.prepare_queries(pass, rows.clone(), threads);
                    if rows.clone().all(|row| candidates(row).blocks.is_none()) {
                        scoring.score(pass, rows.clone(), 0, threads);
                    } else {
                        for (place, row) in rows.clone().enumerate() {
                            scoring.score(pass, row..row + 1, place, threads);
                        }
                    }
                }
                scoring.choose(pass, rows, threads);
            }
        }
    }
}
