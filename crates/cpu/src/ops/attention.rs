//! Grouped-query attention.
//!
//! A prompt is shared out by tokens and keys. Decode is bound by memory, and is shared out by
//! stretches of the cache, so that a thread reads whole rows of it in order.

use std::ops::Range;

use rorqual_ops::scalar::add_scaled;
use rorqual_ops::{Attention, PAGE_TOKENS, Phase};

use super::flash::{Flash, KEYS, QUERIES, Weight, heads_per_task};
use super::{Angles, Kernel, Setting};
use crate::cache::{pack, unpack};
use crate::grid::{Grid, GridMut, Space, nth, nth_below};
use crate::pass::{Pass, Threads};

const _: () = assert!(PAGE_TOKENS.is_multiple_of(KEYS), "a tile lies in one page");

/// The most stretches that a decoded token's keys are cut into.
const STRETCHES: usize = 32;

fn storing<'a, 's: 'a>(op: &'a Attention, space: &mut Space<'s>) -> (Angles<'a>, &'a mut [f32]) {
    (Angles::new(&op.rope, space), space.take(op.cache.width))
}

/// Stores each row's keys and values, and leaves its turned queries in `heads`.
fn store(
    op: &Attention,
    pass: &Pass,
    cache: &GridMut<u8>,
    heads: &mut GridMut<f32>,
    threads: &mut Threads,
) {
    let [queries, keys, values] = [op.queries, op.keys, op.values].map(|b| pass.input(b));
    threads.each_row(heads, |row, heads, own| {
        let (token, (mut angles, entry)) = (pass.token(row), storing(op, own));
        angles.move_to(token.position);
        heads.copy_from_slice(queries.row(row));
        let (own_keys, own_values) = entry.split_at_mut(keys.width());
        own_keys.copy_from_slice(keys.row(row));
        own_values.copy_from_slice(values.row(row));
        op.prepare([heads, own_keys, own_values]);
        for head in heads
            .chunks_mut(op.head_width)
            .chain(own_keys.chunks_mut(op.head_width))
        {
            angles.turn(head);
        }
        let place = op.cache.locate(token.span, token.position);
        // SAFETY: each token has its own row of the cache.
        let packed = unsafe { cache.claim(place, 0..op.cache.row_bytes()) };
        pack(op.cache.format, entry, packed);
    });
}

/// Consecutive rows of one sequence, some of their heads, and some tiles of the cache. With several
/// rows, the heads share one key.
struct Block {
    rows: Range<usize>,
    heads: Range<usize>,
    tiles: Range<usize>,
}

impl Block {
    /// The row and the head of each query.
    fn queries(&self) -> impl Iterator<Item = (usize, usize)> {
        (self.rows.clone()).flat_map(|row| self.heads.clone().map(move |head| (row, head)))
    }

    /// Takes queries that `flash` has begun through the block's tiles.
    fn attend(&self, op: &Attention, pass: &Pass, cache: Grid<u8>, flash: &mut Flash) {
        let (first, heads) = (pass.token(self.rows.start), &self.heads);
        let (end, sharing) = (first.position + self.rows.len(), sharing(op));
        let keys = heads.start / sharing..heads.end.div_ceil(sharing);
        let all_keys = op.keys.width / op.head_width;
        let entries = |tile: usize| {
            let place = op.cache.locate(first.span, tile * KEYS);
            cache.rows(place..place + nth_below(tile, KEYS, end).len())
        };
        for tile in self.tiles.clone() {
            let (positions, packed) = (nth_below(tile, KEYS, end), entries(tile));
            // Past the block, it is most likely this thread's next task.
            let next = (positions.end < end).then(|| entries(tile + 1));
            for key in keys.clone() {
                let fill = |flash: &mut Flash, half| {
                    if let Some(next) = next.map(|next| next.part(half, 2)) {
                        // A few rows with each key, which spreads the waiting over the work.
                        let each = next.width() / all_keys;
                        for row in nth(key - keys.start, KEYS.div_ceil(keys.len())) {
                            next.prefetch(row, keys.start * each..keys.end * each);
                        }
                    }
                    let packed = packed.part(half, 2).part(key, all_keys);
                    flash.keys.clear();
                    unpack(
                        pass.setting.set,
                        op.cache.format,
                        packed,
                        flash.keys.extend(positions.len()),
                    );
                };
                fill(flash, 0);
                flash.keys.seal();
                fill(flash, 1);
                let its = nth(key, sharing);
                let queries_of = |position: usize| {
                    let before = (position - first.position) * heads.len();
                    let query =
                        |head: usize| before + head.clamp(heads.start, heads.end) - heads.start;
                    query(its.start)..query(its.end)
                };
                // Tokens before the tile's last see only part of it, each a different part.
                let whole = first.position.max(positions.end - 1);
                for position in first.position.max(positions.start)..whole {
                    flash.attend(queries_of(position), position + 1 - positions.start);
                }
                flash.attend(
                    queries_of(whole).start..queries_of(end - 1).end,
                    positions.len(),
                );
            }
        }
    }
}

/// The heads that share each key.
fn sharing(op: &Attention) -> usize {
    op.queries.width / op.keys.width
}

/// Replaces the queries in `heads` by their results.
fn attend_prompt(
    op: &Attention,
    pass: &Pass,
    cache: Grid<u8>,
    heads: GridMut<f32>,
    threads: &mut Threads,
) {
    let (rows, width, sharing) = (pass.rows(), op.head_width, sharing(op));
    let keys = op.keys.width / width;
    let each = heads_per_task(sharing, rows * keys, threads.count());
    let tokens = (QUERIES / each).min((rows * keys).div_ceil(threads.count()));
    let parts = sharing.div_ceil(each);
    threads.share(rows.div_ceil(tokens) * keys * parts, |tasks, own| {
        let mut flash = Flash::new(pass.setting.set, [width; 2], own);
        for task in tasks {
            let (key, its) = (task / parts % keys, nth_below(task % parts, each, sharing));
            let rows = nth_below(task / parts / keys, tokens, rows);
            let block = Block {
                tiles: 0..pass.token(rows.end - 1).position / KEYS + 1,
                heads: key * sharing + its.start..key * sharing + its.end,
                rows,
            };
            // SAFETY: the block's heads are this task's, and it holds one at a time.
            let values = |(row, head)| unsafe { heads.claim(row, nth(head, width)) };
            for (query, place) in block.queries().enumerate() {
                flash.begin(query, &[values(place)], op.scale, f32::NEG_INFINITY);
            }
            block.attend(op, pass, cache, &mut flash);
            for (query, place) in block.queries().enumerate() {
                flash.finish(query, values(place));
            }
        }
    });
}

/// The tiles that a token at `position` sees, and how many of them make a stretch. Nothing else
/// has a say in the cut, so a result does not depend on the batch or on the threads.
fn cut(position: usize) -> (usize, usize) {
    let tiles = position / KEYS + 1;
    (tiles, tiles.div_ceil(STRETCHES))
}

/// For each row and each stretch, the heads' results over that stretch alone.
struct Partials<'a> {
    stretches: usize,
    results: GridMut<'a, f32>,
    weights: GridMut<'a, Weight>,
}

impl<'a> Partials<'a> {
    fn new(op: &Attention, rows: usize, context: usize, space: &mut Space<'a>) -> Self {
        let stretches = context.div_ceil(KEYS).min(STRETCHES);
        Self {
            stretches,
            results: space.grid(rows * stretches, op.queries.width),
            weights: space.grid(rows * stretches, op.queries.width / op.head_width),
        }
    }

    fn fill(
        &self,
        op: &Attention,
        pass: &Pass,
        cache: Grid<u8>,
        queries: Grid<f32>,
        threads: &mut Threads,
    ) {
        let (width, all) = (op.head_width, self.weights.view().width());
        let stretches = pass.rows() * self.stretches;
        let each = heads_per_task(all, stretches, threads.count());
        let parts = all.div_ceil(each);
        threads.share(stretches * parts, |tasks, own| {
            let mut flash = Flash::new(pass.setting.set, [width; 2], own);
            for (stretch, part) in tasks.map(|task| (task / parts, task % parts)) {
                let row = stretch / self.stretches;
                let (tiles, length) = cut(pass.token(row).position);
                let block = Block {
                    rows: row..row + 1,
                    heads: nth_below(part, each, all),
                    tiles: nth_below(stretch % self.stretches, length, tiles),
                };
                if block.tiles.is_empty() {
                    continue;
                }
                for (query, head) in block.heads.clone().enumerate() {
                    let values = &queries.row(row)[nth(head, width)];
                    flash.begin(query, &[values], op.scale, f32::NEG_INFINITY);
                }
                block.attend(op, pass, cache, &mut flash);
                for (query, head) in block.heads.enumerate() {
                    // SAFETY: this head of this stretch is this task's.
                    let (result, weight) = unsafe {
                        (
                            self.results.claim(stretch, nth(head, width)),
                            self.weights.claim(stretch, nth(head, 1)),
                        )
                    };
                    weight[0] = flash.finish(query, result);
                }
            }
        });
    }

    fn merge(&self, row: usize, position: usize, heads: std::slice::ChunksMut<f32>) {
        let (tiles, length) = cut(position);
        let stretches = (row * self.stretches..).take(tiles.div_ceil(length));
        let (results, weights) = (self.results.view(), self.weights.view());
        for (head, output) in heads.enumerate() {
            let shares = Weight::shares(stretches.clone().map(|at| weights.row(at)[head]));
            output.fill(0.0);
            for (at, share) in stretches.clone().zip(shares) {
                add_scaled(output, share, &results.row(at)[nth(head, output.len())]);
            }
        }
    }
}

impl Kernel for Attention {
    fn reserve(&self, setting: Setting, shared: &mut Space, own: &mut Space) {
        storing(self, own);
        Flash::new(setting.set, [self.head_width; 2], own);
        if setting.shape.phase == Phase::Decode {
            Partials::new(self, setting.shape.rows, setting.shape.context, shared);
        }
    }

    fn run(&self, pass: &Pass, threads: &mut Threads, shared: &mut Space) {
        let (cache, mut heads) = (pass.cache(&self.cache), pass.output(self.output));
        store(self, pass, &cache, &mut heads, threads);
        if pass.setting.shape.phase == Phase::Prompt {
            return attend_prompt(self, pass, cache.view(), heads, threads);
        }
        let ends = pass
            .step
            .iter()
            .map(|span| span.position + span.tokens.len());
        let partials = Partials::new(self, pass.rows(), ends.max().unwrap_or(0), shared);
        partials.fill(self, pass, cache.view(), heads.view(), threads);
        threads.each_row(&mut heads, |row, heads, _| {
            partials.merge(
                row,
                pass.token(row).position,
                heads.chunks_mut(self.head_width),
            );
        });
    }
}
