//! One decode step of every request that is past its prompt, with all their drafts.

use std::time::Duration;

use rayon::prelude::*;
use rorqual_ops::MAX_DECODE_ROWS;

use super::Generator;
use crate::picker::Picker;
use crate::plans::Kind;
use crate::step::Step;
use crate::{Finish, Guess, Result, Rows};

/// One request's part in a round.
pub(super) struct Member {
    /// Its place among the running requests.
    pub index: usize,
    /// Its last token, and then the drafts to verify.
    pub rows: Vec<u32>,
    /// Whether its rows are instead tokens that it made before it lost its sequence. They go
    /// through the decode kernels again, so that its reply stays the same to the bit.
    pub replays: bool,
    /// The most drafts that it has room for.
    pub room: usize,
    /// All that were made, verified or not.
    pub guesses: Vec<Guess>,
    /// For each of those, the confidence of the model's drafter. Empty if that did not make them.
    pub confidences: Vec<Option<f32>>,
}

/// The requests that end with this round, by their place among the running ones.
type Ends = Vec<(usize, Result<Finish>)>;

impl Generator {
    pub(super) fn round(&mut self) {
        let began = self.now();
        self.reserve_next_rows();
        let (mut members, mut ends) = (self.members(), Ends::new());
        self.draft(&mut members);
        self.add_draws(&mut members, &mut ends);
        if !members.is_empty() {
            match (self.verify(&members, &mut ends), &members[..]) {
                (Ok(()), _) => {}
                (Err(error), [alone]) => ends.push((alone.index, Err(error))),
                (Err(error), _) => {
                    tracing::warn!("a step failed, so its requests will each run alone: {error}");
                    (members.iter()).for_each(|member| self.running[member.index].suspect = true);
                }
            }
        }
        ends.sort_by_key(|&(index, _)| index);
        for (index, end) in ends.into_iter().rev() {
            self.end(index, end);
        }
        self.pace
            .note_round(self.now().saturating_duration_since(began));
    }

    /// Finds a page for each request's next row, from the youngest requests if need be.
    fn reserve_next_rows(&mut self) {
        let mut index = 0;
        while let Some(running) = self.running.get(index) {
            let end = running.position(&self.engine) + 1;
            match self.cache.reserve(&mut self.engine, running.sequence, end) {
                Ok(()) => index += 1,
                Err(error) if self.running.len() == 1 => self.end(0, Err(error)),
                Err(_) => self.preempt_youngest(),
            }
        }
    }

    fn members(&mut self) -> Vec<Member> {
        let (engine, running) = (&self.engine, &self.running);
        let decoding = (0..running.len()).filter(|&index| running[index].is_decoding(engine));
        let indices: Vec<usize> = match running.iter().position(|it| it.suspect) {
            Some(suspect) => vec![suspect],
            None => decoding.take(engine.fit().decode_rows).collect(),
        };
        let mut spare = engine.fit().decode_rows - indices.len();
        let member = |index: usize| {
            let running = &self.running[index];
            let (job, position) = (&running.job, running.position(&self.engine));
            let behind = job.tokens.len() - 1 - position;
            let wanted = match behind {
                0 if running.guesser.is_none() => 1,
                0 => job.room(),
                _ => behind.min(1 + spare),
            };
            let end = position + wanted.min(MAX_DECODE_ROWS);
            // Further rows are not worth another request's pages.
            let reserved = self.cache.reserve(&mut self.engine, running.sequence, end);
            let room = reserved.map_or(0, |()| end - position - 1);
            let replayed = if behind > 0 { room } else { 0 };
            spare -= replayed;
            Member {
                index,
                rows: job.tokens[position..=position + replayed].to_vec(),
                replays: behind > 0,
                room: room - replayed,
                guesses: Vec::new(),
                confidences: Vec::new(),
            }
        };
        indices.into_iter().map(member).collect()
    }

    /// For each member, how many of its drafts its grammar allows.
    fn look_ahead(&mut self, members: &[Member]) -> Vec<Result<usize>> {
        let mut pickers =
            Vec::from_iter(self.running.iter_mut().map(|it| Some(&mut it.job.picker)));
        let own = |member: &Member| pickers[member.index].take().filter(|_| !member.replays);
        let pickers = Vec::from_iter(members.iter().map(own));
        let look = |(picker, member): (Option<&mut Picker>, &Member)| {
            let drafts = &member.rows[1..];
            picker.map_or(Ok(drafts.len()), |picker| picker.look_ahead(drafts))
        };
        // The device waits for the masks, but one is not worth waking threads for.
        match pickers
            .iter()
            .flatten()
            .filter(|it| it.has_grammar())
            .count()
        {
            0 | 1 => pickers.into_iter().zip(members).map(look).collect(),
            _ => pickers.into_par_iter().zip(members).map(look).collect(),
        }
    }

    /// Says how each row is picked. Drafts that a grammar forbids are dropped.
    fn add_draws(&mut self, members: &mut Vec<Member>, ends: &mut Ends) {
        let mut allowed = self.look_ahead(members).into_iter();
        let draws = &mut self.engine.draws;
        draws.clear();
        members.retain_mut(|member| {
            match allowed.next().expect("there is one for each") {
                Ok(drafts) => member.rows.truncate(1 + drafts),
                Err(error) => {
                    ends.push((member.index, Err(error)));
                    return false;
                }
            }
            let job = &self.running[member.index].job;
            match member.replays {
                true => (member.rows.iter()).for_each(|_| draws.add_row(&job.picker.rule(0))),
                false => (job.picker).add_rows(job.tokens.len(), &member.rows[1..], draws),
            }
            true
        });
    }

    fn verify(&mut self, members: &[Member], ends: &mut Ends) -> Result<()> {
        let id = |member: &Member| self.running[member.index].sequence;
        let batch: Vec<Rows> = members.iter().map(|it| (id(it), &it.rows[..])).collect();
        let (kind, began) = (Kind::Decode(self.engine.draws.picking()), self.now());
        let mut output = self.engine.run(Step::new(kind, &batch))?;
        let mut results = Vec::with_capacity(members.len());
        for (share, member) in members.iter().enumerate() {
            let job = &mut self.running[member.index].job;
            let before = job.tokens.len();
            let result = match member.replays {
                true => output.check(share).map(|()| None),
                false => job.take_picks(&mut output, share, &member.rows[1..]),
            };
            results.push((before, result.transpose()));
        }

        let now = self.now();
        let rows = members.iter().map(|member| member.rows.len()).sum();
        (self.costs).note_round(rows, now.saturating_duration_since(began));
        self.counters.rounds += 1;
        for (member, (before, end)) in members.iter().zip(results) {
            let running = &mut self.running[member.index];
            running.suspect = false;
            if !member.replays {
                let time = running.job.decoding_since.map(|since| now - since);
                let stopped = matches!(end, Some(Ok(Finish::Stop)));
                self.account(member, before, stopped, time.unwrap_or_default());
            }
            match end {
                Some(end) => ends.push((member.index, end)),
                None => self.save_if_due(member.index),
            }
        }
        Ok(())
    }

    /// Takes back a request's wrong drafts, and counts its round. It had `before` tokens.
    fn account(&mut self, member: &Member, before: usize, stopped: bool, time: Duration) {
        let running = &mut self.running[member.index];
        let (picks, drafts) = (&running.job.tokens[before..], &member.rows[1..]);
        let right = picks.iter().zip(drafts);
        let right = right.take_while(|(pick, draft)| pick == draft).count();
        self.engine.rewind(running.sequence, before + right);

        let tried = member.guesses.iter().zip(&member.confidences);
        for (&pick, (guess, &confidence)) in picks.iter().zip(tried) {
            running.acceptance.note(confidence, pick == guess.token);
        }
        self.counters.generated_tokens += picks.len() as u64;
        self.counters.drafted_tokens += drafts.len() as u64;
        self.counters.accepted_tokens += right as u64;
        let summary = &mut running.job.summary;
        summary.decode.tokens += picks.len() + usize::from(stopped);
        summary.decode.time = time;
        summary.rounds += 1;
        summary.drafted += drafts.len();
        summary.accepted += right;
    }
}
