//! Which slot and pages each sequence holds.

use rorqual_ops::{Capacity, MAX_DECODE_ROWS, PAGE_TOKENS, Span};

use crate::{Error, Result};

/// A sequence, from [`crate::Engine::open`] until [`crate::Engine::close`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SequenceId(usize);

#[derive(Default)]
struct Sequence {
    open: bool,
    /// The tokens whose state the back end holds.
    tokens: Vec<u32>,
    pages: Vec<u32>,
    /// The longest that it has been since it was last empty. Its rings hold the rows before that.
    reached: usize,
}

pub(crate) struct Sequences {
    slots: Vec<Sequence>,
    free_pages: Vec<u32>,
    has_rings: bool,
}

impl Sequences {
    pub fn new(capacity: Capacity, has_rings: bool) -> Self {
        let slots = std::iter::repeat_with(Sequence::default);
        Self {
            slots: slots.take(capacity.sequences).collect(),
            free_pages: (0..capacity.pages as u32).rev().collect(),
            has_rings,
        }
    }

    pub fn open(&mut self) -> Result<SequenceId> {
        let slot = self.slots.iter().position(|sequence| !sequence.open);
        let slot = slot.ok_or(Error::Full("sequence slot"))?;
        self.slots[slot].open = true;
        Ok(SequenceId(slot))
    }

    pub fn close(&mut self, id: SequenceId) {
        self.set_length(id, 0);
        self.slots[id.0].open = false;
    }

    pub fn tokens(&self, id: SequenceId) -> &[u32] {
        &self.slots[id.0].tokens
    }

    /// Whether the rings still hold what the token at `length` needs.
    pub fn can_return_to(&self, id: SequenceId, length: usize) -> bool {
        !self.has_rings || length + MAX_DECODE_ROWS >= self.slots[id.0].reached
    }

    /// Forgets the tokens from `length` on, and frees their pages.
    pub fn set_length(&mut self, id: SequenceId, length: usize) {
        let sequence = &mut self.slots[id.0];
        sequence.tokens.truncate(length);
        let kept = sequence.tokens.len().div_ceil(PAGE_TOKENS);
        self.free_pages.extend(sequence.pages.drain(kept..).rev());
        if length == 0 {
            sequence.reached = 0;
        }
    }

    /// Takes the pages for `count` more tokens.
    pub fn reserve(&mut self, id: SequenceId, count: usize) -> Result<()> {
        let sequence = &mut self.slots[id.0];
        while sequence.pages.len() * PAGE_TOKENS < sequence.tokens.len() + count {
            let page = self.free_pages.pop().ok_or(Error::Full("cache page"))?;
            sequence.pages.push(page);
        }
        Ok(())
    }

    pub fn span<'a>(&'a self, id: SequenceId, tokens: &'a [u32]) -> Span<'a> {
        let sequence = &self.slots[id.0];
        let position = sequence.tokens.len();
        Span {
            slot: id.0,
            pages: &sequence.pages[..(position + tokens.len()).div_ceil(PAGE_TOKENS)],
            position,
            tokens,
        }
    }

    /// Records tokens that a step has processed.
    pub fn extend(&mut self, id: SequenceId, tokens: &[u32]) {
        let sequence = &mut self.slots[id.0];
        sequence.tokens.extend_from_slice(tokens);
        sequence.reached = sequence.reached.max(sequence.tokens.len());
    }
}
