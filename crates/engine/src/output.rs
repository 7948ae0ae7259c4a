//! The results of a step.

use std::ops::Range;

use rorqual_ops::Backend;

use crate::plans::Ready;
use crate::{Error, Result, Sampling};

/// One sequence's share of a step.
pub(crate) struct Share {
    /// Its rows of the logits.
    pub rows: Range<usize>,
    /// The sequence's length after the step.
    pub end: usize,
    /// The position of its first row that faulted.
    pub fault: Option<usize>,
}

/// What a step made, for each of its sequences in turn. A fault fails only its own sequence,
/// which is then empty.
pub struct Output<'a> {
    pub(crate) backend: &'a mut dyn Backend,
    pub(crate) plan: Ready,
    pub(crate) shares: Vec<Share>,
    pub(crate) picks: Vec<u32>,
    /// Stays empty, and the logits on the device, until they are asked for.
    pub(crate) logits: Vec<f32>,
}

impl Output<'_> {
    fn rows(&self, sequence: usize) -> Result<Range<usize>> {
        let share = &self.shares[sequence];
        match share.fault {
            Some(position) => Err(Error::Fault { position }),
            None => Ok(share.rows.clone()),
        }
    }

    /// The likeliest token after each of a sequence's rows that has logits.
    pub fn picks(&self, sequence: usize) -> Result<&[u32]> {
        Ok(&self.picks[self.rows(sequence)?])
    }

    /// A sequence's logits, as `[rows, vocabulary]`.
    pub fn logits(&mut self, sequence: usize) -> Result<&[f32]> {
        let rows = self.rows(sequence)?;
        let Ready { prepared, logits } = self.plan;
        if self.logits.is_empty() {
            let count = self.shares.last().map_or(0, |share| share.rows.end);
            self.logits = self.backend.read(prepared, logits, count)?;
        }
        Ok(&self.logits[rows.start * logits.width..rows.end * logits.width])
    }

    /// Draws the token that follows a sequence's last row.
    pub fn sample(&mut self, sequence: usize, sampling: &Sampling) -> Result<u32> {
        let likeliest = self.picks[self.rows(sequence)?.end - 1];
        if sampling.is_greedy() {
            return Ok(likeliest);
        }
        let (position, width) = (self.shares[sequence].end, self.plan.logits.width);
        let logits = self.logits(sequence)?;
        Ok(sampling.draw(&logits[logits.len() - width..], likeliest, position))
    }
}
