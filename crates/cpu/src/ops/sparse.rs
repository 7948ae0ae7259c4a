//! DeepSeek-V4's attention over a window and compressed rows.

use std::ops::Range;

use rorqual_ops::SparseAttention;
use rorqual_ops::scalar::inverse_rms;

use super::flash::{Flash, KEYS, heads_per_task};
use super::{Angles, Kernel, Setting};
use crate::cache::{pack, unpack};
use crate::grid::{Grid, GridMut, Space, nth, nth_below};
use crate::pass::{Pass, Threads, Token};

/// The step's own keys, packed. A prompt would overrun the ring, so they go there afterwards.
fn fresh_keys<'a>(op: &SparseAttention, rows: usize, space: &mut Space<'a>) -> GridMut<'a, u8> {
    space.grid(rows, op.window.row_bytes())
}

struct Worker<'a> {
    op: &'a SparseAttention,
    angles: Angles<'a>,
    flash: Flash<'a>,
}

/// Where a step's packed keys are.
struct Sources<'a> {
    fresh: Grid<'a, u8>,
    window: Grid<'a, u8>,
    compressed: Option<Grid<'a, u8>>,
}

impl<'a> Worker<'a> {
    fn new<'s: 'a>(op: &'a SparseAttention, setting: Setting, space: &mut Space<'s>) -> Self {
        let angles = Angles::new(&op.rope, space);
        let flash = Flash::new(setting.set, op.window.width, space);
        Self { op, angles, flash }
    }

    fn store(&mut self, pass: &Pass, token: Token, packed: &mut [u8]) {
        self.flash.keys.clear();
        let key = self.flash.keys.extend(1);
        key.copy_from_slice(pass.input(self.op.key).row(token.row));
        self.op.key_norm.apply(key);
        self.angles.move_to(token.position);
        self.angles.turn(key);
        pack(self.op.window.format, key, packed);
    }

    /// `output` has just `heads`.
    fn attend(
        &mut self,
        pass: &Pass,
        sources: &Sources,
        token: Token,
        heads: Range<usize>,
        output: &mut [f32],
    ) {
        let Self { op, angles, flash } = self;
        let (width, queries) = (op.window.width, pass.input(op.queries).row(token.row));
        angles.move_to(token.position);
        for (query, head) in heads.clone().enumerate() {
            let values = &queries[nth(head, width)];
            let scale = inverse_rms(values, op.key_norm.epsilon) / (width as f32).sqrt();
            angles.turn(flash.begin(query, values, scale, op.sinks[head]));
        }

        let flush = |flash: &mut Flash| {
            flash.keys.seal();
            flash.attend(0..heads.len(), flash.keys.count());
        };
        flash.keys.clear();
        sources.visit(op, pass, token, &mut |rows, row| {
            if flash.keys.count() == KEYS {
                flush(flash);
                flash.keys.clear();
            }
            let packed = rows.rows(row..row + 1);
            unpack(
                pass.setting.set,
                op.window.format,
                packed,
                flash.keys.extend(1),
            );
        });
        flush(flash);

        for (query, output) in output.chunks_mut(width).enumerate() {
            flash.finish(query, output);
            angles.turn_back(output);
        }
    }
}

impl Sources<'_> {
    /// Calls `see` with the place of each key that `token` sees.
    fn visit(
        &self,
        op: &SparseAttention,
        pass: &Pass,
        token: Token,
        see: &mut dyn FnMut(Grid<u8>, usize),
    ) {
        for position in op.window.visible(token.position) {
            match token.row_of(position) {
                Some(row) => see(self.fresh, row),
                None => see(self.window, op.window.locate(token.span, position)),
            }
        }
        let Some((compressed, rows)) = op.compressed.as_ref().zip(self.compressed) else {
            return;
        };
        let visible = compressed.rows.visible(token.position);
        let see = |id| see(rows, compressed.rows.locate(token.span, id));
        match compressed.selected {
            None => visible.for_each(see),
            Some(selected) => {
                let ids = pass.input::<u32>(selected).row(token.row).iter();
                ids.map(|&id| id as usize)
                    .filter(|id| visible.contains(id))
                    .for_each(see);
            }
        }
    }
}

impl Kernel for SparseAttention {
    fn reserve(&self, setting: Setting, shared: &mut Space, own: &mut Space) {
        fresh_keys(self, setting.shape.rows, shared);
        Worker::new(self, setting, own);
    }

    fn run(&self, pass: &Pass, threads: &mut Threads, shared: &mut Space) {
        let mut fresh = fresh_keys(self, pass.rows(), shared);
        threads.each_row(&mut fresh, |row, packed, own| {
            Worker::new(self, pass.setting, own).store(pass, pass.token(row), packed);
        });

        let (mut window, output) = (pass.cache(&self.window), pass.output(self.output));
        let sources = Sources {
            fresh: fresh.view(),
            window: window.view(),
            compressed: self
                .compressed
                .as_ref()
                .map(|c| pass.cache(&c.rows).into_view()),
        };
        let (all, width) = (self.sinks.len(), self.window.width);
        let heads = heads_per_task(all, pass.rows(), threads.count());
        let parts = all.div_ceil(heads);
        threads.share(pass.rows() * parts, |tasks, own| {
            let mut worker = Worker::new(self, pass.setting, own);
            for task in tasks {
                let (token, heads) = (
                    pass.token(task / parts),
                    nth_below(task % parts, heads, all),
                );
                // SAFETY: these heads of this row are this task's.
                let output =
                    unsafe { output.claim(token.row, heads.start * width..heads.end * width) };
                worker.attend(pass, &sources, token, heads, output);
            }
        });

        for (token, place) in pass.kept_in(&self.window) {
            window
                .row(place)
                .copy_from_slice(fresh.view().row(token.row));
        }
    }
}
