//! One request's way of picking tokens, for rows that may be drafts.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use rorqual_models::Picking;
use rorqual_ops::sampling::{Rule, adjustment, is_allowed, mask_width};

use crate::draws::{DRAWN, Draws, FULL};
use crate::{Constraint, Error, Request, Result, Sampling};

impl Sampling {
    /// The rule for the token at position 0.
    pub(crate) fn rule(&self) -> Rule {
        let plain = Rule::default();
        Rule {
            seed: (self.seed).unwrap_or_else(|| RandomState::new().hash_one(())),
            position: 0,
            temperature: self.temperature.unwrap_or(0.0),
            top_k: self.top_k.unwrap_or(plain.top_k),
            top_p: self.top_p.unwrap_or(plain.top_p),
            min_p: self.min_p.unwrap_or(plain.min_p),
            repetition: self.repetition_penalty.unwrap_or(plain.repetition),
        }
    }
}

/// Biases and penalties.
struct Adjustments {
    /// For the token after the reply so far.
    words: Vec<f32>,
    bias: HashMap<u32, f32>,
    /// Of the reply's tokens.
    counts: HashMap<u32, usize>,
    presence: f32,
    frequency: f32,
}

impl Adjustments {
    fn new(sampling: &Sampling, prompt: &[u32], vocabulary: usize) -> Option<Self> {
        let (presence, frequency) = (sampling.presence_penalty, sampling.frequency_penalty);
        let repetition = sampling.repetition_penalty.unwrap_or(1.0);
        if sampling.bias.is_empty() && (presence, frequency, repetition) == (0.0, 0.0, 1.0) {
            return None;
        }
        let bias: HashMap<u32, f32> = sampling.bias.iter().copied().collect();
        let mut words = vec![0.0; vocabulary];
        for (&token, &bias) in &bias {
            words[token as usize] = adjustment(bias, false);
        }
        for &token in prompt {
            words[token as usize] = adjustment(words[token as usize], true);
        }
        Some(Self {
            words,
            bias,
            counts: HashMap::new(),
            presence,
            frequency,
        })
    }

    /// A token's word once it has come `more` times more, which is at least once.
    fn word(&self, token: u32, more: usize) -> f32 {
        let count = self.counts.get(&token).unwrap_or(&0) + more;
        let bias = self.bias.get(&token).unwrap_or(&0.0);
        adjustment(bias - self.presence - self.frequency * count as f32, true)
    }

    fn add_row(&self, drafts: &[u32], draws: &mut Draws) {
        let words = draws.adjust(&self.words);
        for &token in drafts {
            let more = drafts.iter().filter(|&&other| other == token).count();
            words[token as usize] = self.word(token, more);
        }
    }

    fn note(&mut self, token: u32) {
        self.words[token as usize] = self.word(token, 1);
        *self.counts.entry(token).or_default() += 1;
    }
}

struct Grammar {
    constraint: Box<dyn Constraint>,
    /// For each row of the step, whether it has a mask, and the mask.
    masks: Vec<(bool, Vec<u32>)>,
    width: usize,
    /// Drafts that the constraint has been advanced over.
    ahead: usize,
}

impl Grammar {
    /// Finds the mask of each row, and returns how many of the drafts the grammar allows.
    fn look_ahead(&mut self, drafts: &[u32]) -> Result<usize, String> {
        loop {
            if self.masks.len() == self.ahead {
                self.masks.push((false, vec![0; self.width]));
            }
            let (masked, mask) = &mut self.masks[self.ahead];
            mask.fill(0);
            *masked = self.constraint.mask(mask)?;
            if *masked && mask.iter().all(|&word| word == 0) {
                // A dead end after a draft matters only if the model goes there too.
                let kept = self.ahead.checked_sub(1).ok_or("it allows no token")?;
                return self.return_to(kept).map(|()| kept);
            }
            match drafts.get(self.ahead) {
                Some(&draft) if !*masked || is_allowed(mask, draft as usize) => {
                    self.constraint.advance(draft)?;
                    self.ahead += 1;
                }
                _ => return Ok(self.ahead),
            }
        }
    }

    fn return_to(&mut self, drafts: usize) -> Result<(), String> {
        match std::mem::replace(&mut self.ahead, drafts) - drafts {
            0 => Ok(()),
            rejected => self.constraint.roll_back(rejected),
        }
    }
}

pub(crate) struct Picker {
    rule: Rule,
    adjustments: Option<Adjustments>,
    grammar: Option<Grammar>,
    /// How many of the likeliest tokens to report, if log-probabilities are wanted.
    pub odds: Option<usize>,
}

impl Picker {
    /// Takes the constraint out of a request that has been checked.
    pub fn new(request: &mut Request, vocabulary: usize) -> Self {
        let grammar = |constraint| Grammar {
            constraint,
            masks: Vec::new(),
            width: mask_width(vocabulary),
            ahead: 0,
        };
        Self {
            rule: request.sampling.rule(),
            adjustments: Adjustments::new(&request.sampling, &request.prompt, vocabulary),
            grammar: request.constraint.take().map(grammar),
            odds: request.odds,
        }
    }

    /// For the token at `position`. A drafter that uses it shares the model's noise.
    pub fn rule(&self, position: usize) -> Rule {
        Rule {
            position,
            ..self.rule
        }
    }

    /// How its rows are picked when it runs alone, and no mask applies.
    pub fn picking(&self) -> Picking {
        match self.adjustments.is_some() || self.odds.is_some() {
            true => FULL,
            false => self.draft_picking(),
        }
    }

    pub fn draft_picking(&self) -> Picking {
        match self.rule.is_greedy() {
            true => Picking::Greedy,
            false => DRAWN,
        }
    }

    pub fn has_grammar(&self) -> bool {
        self.grammar.is_some()
    }

    /// Finds any masks for the next rows, and returns how many of the drafts could be picked.
    pub fn look_ahead(&mut self, drafts: &[u32]) -> Result<usize> {
        match &mut self.grammar {
            // The last step may have failed, and so accepted nothing.
            Some(grammar) => (grammar.return_to(0))
                .and_then(|()| grammar.look_ahead(drafts))
                .map_err(Error::Constraint),
            None => Ok(drafts.len()),
        }
    }

    /// Adds the row that picks the token at `position`, and one after each of the drafts that
    /// [`Self::look_ahead`] has kept.
    pub fn add_rows(&self, position: usize, drafts: &[u32], to: &mut Draws) {
        for row in 0..=drafts.len() {
            to.add_row(&self.rule(position + row));
            if let Some(grammar) = &self.grammar
                && let (true, mask) = &grammar.masks[row]
            {
                to.mask(mask);
            }
            if let Some(adjustments) = &self.adjustments {
                adjustments.add_row(&drafts[..row], to);
            }
        }
        if self.odds.is_some() {
            to.report();
        }
    }

    /// Moves past the drafts that were right, and the pick after them.
    pub fn accept(&mut self, tokens: &[u32]) -> Result<()> {
        if let Some(adjustments) = &mut self.adjustments {
            tokens.iter().for_each(|&token| adjustments.note(token));
        }
        if let (Some(grammar), [drafts @ .., pick]) = (&mut self.grammar, tokens) {
            grammar.return_to(drafts.len()).map_err(Error::Constraint)?;
            grammar.ahead = 0;
            (grammar.constraint.advance(*pick)).map_err(Error::Constraint)?;
        }
        Ok(())
    }
}
