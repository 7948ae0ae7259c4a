//! What an operation sees of a step: its buffers, caches and threads.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use bytemuck::Pod;
use rorqual_ops::{Buffer, Cache, Span, Step};

use crate::cache::Caches;
use crate::grid::{Grid, GridMut, Space};
use crate::machine::Region;
use crate::ops::Setting;
use crate::paged::Paged;
use crate::pool::Pool;
use crate::program::Program;

/// One row of a step.
#[derive(Clone, Copy)]
pub struct Token<'a> {
    pub span: &'a Span<'a>,
    pub row: usize,
    pub position: usize,
    pub id: u32,
}

impl Token<'_> {
    /// The row of the step that holds a position of this token's sequence, up to its span's end.
    pub fn row_of(&self, position: usize) -> Option<usize> {
        (position >= self.span.position).then(|| self.row + position - self.position)
    }

    /// Whether a ring still holds this token's row after the step.
    pub fn stays_in(&self, ring: &Cache) -> bool {
        self.position + ring.rows_each() >= self.span.position + self.span.tokens.len()
    }
}

pub struct Pass<'a> {
    pub setting: Setting,
    pub program: &'a Program,
    pub scratch: &'a Region,
    pub caches: &'a Caches,
    pub paged: Option<&'a Paged>,
    pub step: &'a Step<'a>,
    /// For each row of the step.
    pub faults: &'a [AtomicBool],
    pub picks: &'a [AtomicU32],
}

impl<'a> Pass<'a> {
    pub fn rows(&self) -> usize {
        self.faults.len()
    }

    pub fn token(&self, row: usize) -> Token<'a> {
        let mut offset = row;
        for span in self.step {
            if let Some(&id) = span.tokens.get(offset) {
                let position = span.position + offset;
                return Token {
                    span,
                    row,
                    position,
                    id,
                };
            }
            offset -= span.tokens.len();
        }
        unreachable!("the step has no row {row}")
    }

    /// The tokens that a ring still holds after the step, and their places in it.
    pub fn kept_in(&self, ring: &Cache) -> impl Iterator<Item = (Token<'a>, usize)> {
        let tokens = (0..self.rows()).map(|row| self.token(row));
        let tokens = tokens.filter(|token| token.stays_in(ring));
        tokens.map(|token| (token, ring.locate(token.span, token.position)))
    }

    /// The step's row for one of `buffer`'s, which may have only the last.
    pub fn step_row(&self, buffer: Buffer, row: usize) -> usize {
        row + self.rows().saturating_sub(self.program.plan.rows(buffer))
    }

    pub fn fault_if(&self, faulted: bool, row: usize) {
        if faulted {
            self.faults[row].store(true, Ordering::Relaxed);
        }
    }

    pub fn input<T: Pod>(&self, buffer: Buffer) -> Grid<'a, T> {
        let columns = buffer.start..buffer.start + buffer.width;
        self.output(buffer).into_view().columns(columns)
    }

    /// An operation asks once for each buffer that it writes.
    pub fn output<T: Pod>(&self, buffer: Buffer) -> GridMut<'a, T> {
        let (values, width) = self.program.locate(self.scratch, buffer, self.rows());
        // SAFETY: in a checked plan an operation's outputs differ from each other and from its
        // inputs, and the layout keeps them apart.
        unsafe { GridMut::from_raw(values, width) }
    }

    /// All the packed rows of a cache. An operation asks once for each.
    pub fn cache(&self, cache: &Arc<Cache>) -> GridMut<'a, u8> {
        let region = self
            .caches
            .region(cache)
            .expect("checked when the plan was prepared");
        // SAFETY: one operation runs at a time, and only operations use caches.
        unsafe { GridMut::from_raw(region.values(0, region.bytes()), cache.row_bytes()) }
    }
}

/// The pool, with scratch for each of its threads.
pub struct Threads<'a> {
    pool: &'a mut Pool,
    own: GridMut<'a, u8>,
}

impl<'a> Threads<'a> {
    pub fn new(pool: &'a mut Pool, own: &'a mut [u8]) -> Self {
        let each = own.len() / pool.threads();
        let own = GridMut::new(own, each);
        Self { pool, own }
    }

    pub fn count(&self) -> usize {
        self.pool.threads()
    }

    /// Runs each of `tasks` once. `work` gets a run of them, and its thread's scratch.
    pub fn share(&mut self, tasks: usize, work: impl Fn(Range<usize>, &mut Space) + Sync) {
        let (own, bytes) = (&self.own, self.own.view().width());
        self.pool.run(tasks, &|tasks, thread| {
            let own = match bytes {
                0 => &mut [],
                // SAFETY: a thread does one run of tasks at a time.
                _ => unsafe { own.claim(thread, 0..bytes) },
            };
            work(tasks, &mut Space::new(own));
        });
    }

    /// Lets `work` write each row of `grid`.
    pub fn each_row<T: Pod + Sync>(
        &mut self,
        grid: &mut GridMut<T>,
        work: impl Fn(usize, &mut [T], &mut Space) + Sync,
    ) {
        let (grid, width) = (&*grid, grid.view().width());
        self.share(grid.view().height(), |rows, space| {
            for row in rows {
                // SAFETY: the grid is borrowed uniquely, and each row is one task's.
                work(
                    row,
                    unsafe { grid.claim(row, 0..width) },
                    &mut space.again(),
                );
            }
        });
    }
}
