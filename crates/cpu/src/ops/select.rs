//! The indexer: scores every compressed row, and keeps the best.

use std::ops::Range;

use rorqual_ops::scalar::{all_finite, hadamard};
use rorqual_ops::{NO_KEY, Select};

use super::flash::{KEYS, Keys};
use super::{Angles, Kernel, Setting};
use crate::cache::unpack;
use crate::grid::{Grid, GridMut, Space, nth, nth_below};
use crate::matmul::PANEL;
use crate::pass::{Pass, Threads};
use crate::simd::*;

/// Rows that are scored together. They share each unpacked key, and bound the memory for scores.
const ROWS: usize = 16;

/// An integer that orders as `score` does, with both zeros equal.
fn rank(score: f32) -> u32 {
    let bits = (score + 0.0).to_bits();
    bits ^ ((bits as i32 >> 31) as u32 | 1 << 31)
}

/// Fills `ids` with those of the highest `scores`, of which there are more, in ascending order.
fn keep_best(scores: &[f32], ranks: &mut [u32], ids: &mut [u32]) {
    let ranks = &mut ranks[..scores.len()];
    for (slot, &score) in ranks.iter_mut().zip(scores) {
        *slot = rank(score);
    }
    let (_, &mut least, above) = ranks.select_nth_unstable(scores.len() - ids.len());
    let mut ties = 1 + above.iter().filter(|&&rank| rank == least).count();
    let mut keeps = |rank: u32| {
        let tied = rank == least && ties > 0;
        ties -= usize::from(tied);
        tied || rank > least
    };
    let kept = (0..).zip(scores).filter(|&(_, &score)| keeps(rank(score)));
    for (slot, (id, _)) in ids.iter_mut().zip(kept) {
        *slot = id;
    }
}

#[inline(always)]
fn score_tile<I: Isa>(s: I, keys: &Keys, queries: Grid<f32>, weights: &[f32], scores: &mut [f32]) {
    for (panel, scores) in scores.chunks_exact_mut(PANEL).enumerate() {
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
    (setting.shape.context / op.keys.ratio()).next_multiple_of(KEYS)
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

    /// Scores the keys that the last of `rows` sees. A task is a tile of keys.
    fn score(&mut self, pass: &Pass, rows: Range<usize>, threads: &mut Threads) {
        let (op, set, last) = (self.op, pass.setting.set, pass.token(rows.end - 1));
        let (packed, weights) = (
            pass.cache(&op.keys).into_view(),
            pass.input(op.head_weights),
        );
        let visible = op.keys.visible(last.position).len();
        threads.share(visible.div_ceil(KEYS), |tiles, own| {
            let mut keys = Keys::new(set, op.keys.width, own);
            for tile in tiles {
                keys.clear();
                for id in nth_below(tile, KEYS, visible) {
                    let place = op.keys.locate(last.span, id);
                    unpack(
                        set,
                        op.keys.format,
                        packed.rows(nth(place, 1)),
                        keys.extend(1),
                    );
                }
                keys.seal();
                let ids = tile * KEYS..tile * KEYS + keys.count().next_multiple_of(PANEL);
                for (index, row) in rows.clone().enumerate() {
                    let queries = Grid::new(self.queries.view().row(index), op.keys.width);
                    // SAFETY: this tile's scores are this task's.
                    let scores = unsafe { self.scores.claim(index, ids.clone()) };
                    let (keys, weights) = (&keys, weights.row(row));
                    vectorized!(set, |s| score_tile(s, keys, queries, weights, scores));
                }
            }
        });
    }

    fn choose(
        &mut self,
        pass: &Pass,
        rows: Range<usize>,
        output: &mut GridMut<u32>,
        threads: &mut Threads,
    ) {
        threads.share(rows.len(), |tasks, _| {
            for task in tasks {
                let token = pass.token(rows.start + task);
                let visible = self.op.keys.visible(token.position);
                let scores = &self.scores.view().row(task)[visible.clone()];
                pass.fault_if(!all_finite(scores), token.row);
                // SAFETY: these rows are this task's.
                let (ranks, ids) = unsafe {
                    (
                        self.ranks.claim(task, visible),
                        output.claim(token.row, 0..self.op.output.width),
                    )
                };
                keep_best(scores, ranks, ids);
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
        let mut output = pass.output(self.output);
        let has_choice =
            |row| self.keys.visible(pass.token(row).position).len() > self.output.width;

        // A row that keeps every key needs no scores. A key that is not finite faulted the row
        // that made it.
        threads.each_row(&mut output, |row, ids, _| {
            if !has_choice(row) {
                let mut visible = self.keys.visible(pass.token(row).position);
                ids.fill_with(|| visible.next().map_or(NO_KEY, |id| id as u32));
                let finite = |buffer| all_finite(pass.input(buffer).row(row));
                pass.fault_if(!(finite(self.queries) && finite(self.head_weights)), row);
            }
        });

        let mut end = 0;
        for span in pass.step {
            let rows = end..end + span.tokens.len();
            end = rows.end;
            for first in rows.filter(|&row| has_choice(row)).step_by(ROWS) {
                let rows = first..end.min(first + ROWS);
                scoring.prepare_queries(pass, rows.clone(), threads);
                scoring.score(pass, rows.clone(), threads);
                scoring.choose(pass, rows, &mut output, threads);
            }
        }
    }
}
