//! What changes from one step to the next, as the words that the host uploads.
//!
//! For a plan of `capacity` rows they are: a fault flag for each row, a pick for each row, the
//! row count, a record for each row, and each sequence's pages.

use rorqual_ops::{Cache, Retention, Span};

use crate::prelude::*;
use crate::ptx;

const TOKEN: usize = 0;
const POSITION: usize = 1;
const SLOT: usize = 2;
/// Earlier rows of the same sequence in this step.
const BEHIND: usize = 3;
/// All rows of the same sequence in this step.
const SPAN: usize = 4;
/// Where the sequence's pages begin.
const PAGES: usize = 5;
const RECORD: usize = 6;

/// Words at the start of the upload that the host reads back: the faults, then the picks.
pub fn outcome_words(capacity: usize) -> usize {
    2 * capacity
}

/// The most words that [`encode`] writes, when the spans list `pages` pages in all.
pub fn max_words(capacity: usize, pages: usize) -> usize {
    outcome_words(capacity) + 1 + RECORD * capacity + pages
}

pub fn encode(spans: &[Span], capacity: usize, words: &mut Vec<u32>) {
    let rows: usize = spans.iter().map(|span| span.tokens.len()).sum();
    words.clear();
    words.resize(outcome_words(capacity), 0);
    words.push(rows as u32);
    let mut pages = 1 + RECORD * rows;
    for span in spans {
        for (behind, &token) in span.tokens.iter().enumerate() {
            let mut record = [0; RECORD];
            record[TOKEN] = token as usize;
            record[POSITION] = span.position + behind;
            record[SLOT] = span.slot;
            record[BEHIND] = behind;
            record[SPAN] = span.tokens.len();
            record[PAGES] = pages;
            words.extend(record.map(|field| field as u32));
        }
        pages += span.pages.len();
    }
    words.extend(spans.iter().flat_map(|span| span.pages));
}

arguments! {
    /// The step, as one operation sees it.
    pub struct Step from StepArg {
        words: Box<[u32]>,
        /// Bound by the kernels that report faults or picks.
        outcome: Box<[u32]>,
        /// Rows in the operation's buffers.
        room: usize,
    } const {
        profile: Profile,
    }
}

impl StepArg {
    pub fn new(upload: Place, capacity: usize, profile: Profile) -> Self {
        Self {
            words: Binding::Read(upload.advanced(4 * outcome_words(capacity))),
            // Flags are only ever raised, so kernels that write them need no order.
            outcome: Binding::Read(upload),
            room: capacity,
            profile: Profile {
                specialised: profile.specialised && capacity == 1,
                ..profile
            },
        }
    }

    /// For a kernel that reports nothing.
    pub(crate) fn silent(self) -> Self {
        Self {
            outcome: Binding::Absent,
            ..self
        }
    }
}

#[cube]
impl Step {
    /// Every thread calls this before it touches anything but weights and the step, or ends.
    pub fn await_inputs(&self) {
        if comptime!(self.profile.overlap) {
            ptx::await_producers();
        }
    }

    /// A brief kernel of few cubes calls this first, so that the product after it can load its
    /// weights meanwhile. With more rows, that product's cubes would be in the way.
    pub fn admit_dependents(&self) {
        if comptime!(self.profile.overlap) {
            if self.room == 1 {
                ptx::admit_dependents();
            }
        }
    }

    /// Rows that this operation works on.
    pub fn rows(&self) -> usize {
        if comptime!(self.profile.specialised) {
            1usize.runtime()
        } else {
            min(self.words[0] as usize, self.room)
        }
    }

    fn field(&self, row: usize, #[comptime] field: usize) -> usize {
        self.words[row * RECORD + (1 + field)] as usize
    }

    pub fn token(&self, row: usize) -> usize {
        self.field(row, TOKEN)
    }

    pub fn position(&self, row: usize) -> usize {
        self.field(row, POSITION)
    }

    pub fn behind(&self, row: usize) -> usize {
        self.field(row, BEHIND)
    }

    pub fn span(&self, row: usize) -> usize {
        self.field(row, SPAN)
    }

    /// Where entry `index` of the row's sequence lies in a cache, counted in cache rows.
    pub fn cache_row(&self, row: usize, index: usize, #[comptime] cache: Cache) -> usize {
        let each = comptime!(cache.rows_each());
        let unit = if comptime!(matches!(cache.retention, Retention::Ring { .. })) {
            self.field(row, SLOT)
        } else {
            self.words[self.field(row, PAGES) + index / each] as usize
        };
        unit * each + index % each
    }

    /// Whether a later row of the step takes this row's place in a ring.
    pub fn is_overwritten(&self, row: usize, #[comptime] ring: Cache) -> bool {
        self.behind(row) + ring.rows_each() < self.span(row)
    }

    pub fn fault(&mut self, row: usize) {
        self.outcome[row] = 1u32;
    }
}
