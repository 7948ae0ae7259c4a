//! Where a prompt is cut and its state saved.
//!
//! A cut costs a pass over the weights, which on a GPU is worth hundreds of tokens. But rings can
//! go back a few rows, so marks that are close together, or close to the end, share one.

use std::collections::BTreeSet;

use rorqual_ops::MAX_DECODE_ROWS;

use crate::Fit;

/// State is saved about this often wherever a step ends anyway.
pub(super) const SPACING: usize = 4096 - ALIGNMENT;

/// No compressor has a group open at a multiple of this, so a snapshot is smallest there.
pub(super) const ALIGNMENT: usize = 128;

/// Edits fall near the end. These are the distances from it that a long prompt is marked at.
const NEAR_THE_END: [usize; 2] = [1024, ALIGNMENT];

/// The fewest tokens whose recomputation is worth a cut to avoid.
pub(super) fn worth_a_cut(fit: &Fit) -> usize {
    let share = if fit.streams_experts() { 4 } else { 8 };
    (fit.prompt_rows / share).max(2 * MAX_DECODE_ROWS)
}

/// The lengths, still to come, at which a prompt's state is to be saved.
pub(super) struct Marks {
    lengths: BTreeSet<usize>,
    prompt: usize,
}

impl Marks {
    /// The caller's marks after `start`, and the one from which the same prompt can run again.
    pub fn new(given: &[usize], start: usize, prompt: usize) -> Self {
        let lengths = given.iter().copied().chain([prompt - 1]);
        Self {
            lengths: (lengths.filter(|length| (start + 1..prompt).contains(length))).collect(),
            prompt,
        }
    }

    pub fn add(&mut self, length: usize) {
        self.lengths.insert(length);
    }

    /// Marks `length` if that saves a later prompt at least `gain` tokens.
    pub fn add_if_it_gains(&mut self, length: usize, start: usize, gain: usize) {
        let earlier = self.lengths.range(..=length).next_back();
        if length >= earlier.unwrap_or(&start) + gain {
            self.add(length);
        }
    }

    pub fn add_near_the_end(&mut self, start: usize, gain: usize) {
        for distance in NEAR_THE_END {
            let length = self.prompt.saturating_sub(distance) / ALIGNMENT * ALIGNMENT;
            self.add_if_it_gains(length, start, gain);
        }
    }

    /// The length from which every layer must be exact, for the marks near the end to be of use.
    pub fn whole_from(&self) -> usize {
        let near = self.prompt.saturating_sub(NEAR_THE_END[0] + ALIGNMENT);
        let first = self.lengths.range(near..).next();
        first.map_or(self.prompt, |mark| self.prompt.min(mark + 1))
    }

    /// The furthest that a chunk can go with the next mark still in reach.
    pub fn next_cut(&self) -> usize {
        match self.lengths.first().map(|first| first + MAX_DECODE_ROWS) {
            Some(reach) if reach < self.prompt => {
                *(self.lengths.range(..=reach).next_back()).expect("the first is in reach")
            }
            _ => self.prompt,
        }
    }

    pub fn pop_passed(&mut self, position: usize) -> Option<usize> {
        self.lengths.first().filter(|&&first| first <= position)?;
        self.lengths.pop_first()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cuts(given: &[usize], start: usize, prompt: usize) -> Vec<usize> {
        let mut marks = Marks::new(given, start, prompt);
        marks.add_near_the_end(start, 1024);
        let mut cuts = Vec::new();
        while cuts.last() != Some(&prompt) {
            let cut = marks.next_cut();
            while marks.pop_passed(cut).is_some() {}
            cuts.push(cut);
        }
        cuts
    }

    #[test]
    fn only_cuts_that_pay_are_made() {
        assert_eq!(cuts(&[], 0, 100_000), [98_944, 100_000]);
        assert_eq!(cuts(&[], 0, 2000), [1792, 2000]);
        assert_eq!(cuts(&[50, 100_098], 100_000, 100_100), [100_100]);
        assert_eq!(cuts(&[0, 40, 50, 57, 984, 5000], 0, 1000), [50, 57, 1000]);
    }
}
