//! Starts waiting requests, and makes a running one wait again when pages run out.

use rorqual_ops::PAGE_TOKENS;

use super::Generator;
use super::job::{Job, Running};
use super::marks::{Marks, worth_a_cut};
use crate::cache::{Hit, common_prefix};
use crate::draft::Acceptance;
use crate::pages::pages_for;
use crate::{Draft, Error, Event, Result, SequenceId};

impl Generator {
    /// Starts requests in order until one lacks room, and says whether any left the queue.
    pub(super) fn admit(&mut self) -> bool {
        let (queued, mut index) = (self.waiting.len(), 0);
        while self.running.len() < self.engine.fit().capacity.sequences
            && let Some(mut job) = self.waiting.remove(index)
        {
            let hit = (!self.still_awaits(&job)).then(|| self.cache.find(&job.tokens, job.prompt));
            let Some(hit) = hit.filter(|hit| !self.follow_another(&mut job, hit)) else {
                self.waiting.insert(index, job);
                index += 1;
                continue;
            };
            let common = hit.common;
            match self.open(&job, hit) {
                Ok(sequence) => self.start(job, sequence, common),
                Err(Error::Full(_)) if !self.running.is_empty() => {
                    self.waiting.insert(index, job);
                    break;
                }
                Err(error) => job.end(Err(error)),
            }
        }
        self.waiting.len() < queued
    }

    fn still_awaits(&self, job: &Job) -> bool {
        job.awaits.is_some_and(|(number, length)| {
            let leader = self.running.iter().find(|it| it.job.number == number);
            leader.is_some_and(|leader| leader.position(&self.engine) < length)
        })
    }

    /// Makes a request wait for one that is about to compute much of its prompt, if there is one.
    fn follow_another(&mut self, job: &mut Job, hit: &Hit) -> bool {
        let engine = &self.engine;
        let least = hit.at.length + worth_a_cut(engine.fit());
        let leaders = self.running.iter_mut().filter_map(|leader| {
            let position = leader.position(engine);
            let ahead = &leader.job.tokens[..leader.job.prompt - 1];
            let ahead = (position < ahead.len()).then_some(ahead)?;
            let mut length = common_prefix(ahead, &job.tokens[..job.prompt - 1]);
            // Where the leader has taken a shortcut, the follower needs room to catch up.
            if let Some(catch_up) = engine.shortcut.filter(|_| leader.shortcut_end > 0)
                && length.min(leader.shortcut_end) + catch_up > job.prompt
            {
                length = job.prompt.saturating_sub(catch_up);
            }
            (length >= least && length > position).then_some((leader, length))
        });
        let best = leaders.max_by_key(|&(_, length)| length);
        job.awaits = best.map(|(leader, length)| {
            leader.marks.add(length);
            (leader.job.number, length)
        });
        job.awaits.is_some()
    }

    /// A sequence that holds what is cached of a request's tokens, and pages for the rest.
    fn open(&mut self, job: &Job, hit: Hit) -> Result<SequenceId> {
        let pages = &self.engine.sequences.pages;
        let full = hit.pages[..hit.at.length / PAGE_TOKENS].iter();
        let shared = full.filter(|&&page| pages.is_in_use(page)).count();
        // Each running request may soon want another page.
        if pages_for(job.tokens.len()) - shared + self.running.len() > pages.available() {
            return Err(Error::Full("cache page"));
        }
        self.engine.load(&|_| {})?;
        let (engine, cache) = (&mut self.engine, &mut self.cache);
        let sequence = engine.open()?;
        (cache.resume(engine, sequence, (&job.tokens, job.prompt), hit))
            .and_then(|()| cache.reserve(engine, sequence, job.tokens.len()))
            .inspect_err(|_| engine.close(sequence))?;
        Ok(sequence)
    }

    fn start(&mut self, mut job: Job, sequence: SequenceId, common: usize) {
        let (start, prompt) = (self.engine.tokens(sequence).len(), job.prompt);
        let mut marks = Marks::new(&job.marks, start, prompt);
        if self.settings.expect_edits {
            let gain = worth_a_cut(self.engine.fit());
            // Where one prompt has parted from another, a third is likely to.
            marks.add_if_it_gains(common.min(prompt - 1), start, gain);
            marks.add_near_the_end(start, 2 * gain);
        }
        if job.started.is_none() {
            job.started = Some(self.now());
            (job.summary.queued, job.summary.cached) = (job.submitted.elapsed(), start);
            self.counters.cached_tokens += start as u64;
            job.tell(Event::Prompt {
                cached: start,
                done: start,
                total: prompt,
            });
        }
        let drafts = self.settings.draft != Draft::Off;
        let running = Running {
            guesser: drafts.then(|| (self.settings.guesser)(&job.tokens[..prompt])),
            shortcut_end: self.engine.shortcut_end(start, marks.whole_from()),
            acceptance: Acceptance::default(),
            saved: start,
            suspect: false,
            job,
            sequence,
            marks,
        };
        let older = |other: &Running| other.job.number < running.job.number;
        let place = self.running.partition_point(older);
        self.running.insert(place, running);
    }

    /// Takes its sequence from the youngest request. The oldest can therefore always go on.
    pub(super) fn preempt_youngest(&mut self) {
        let youngest = self.running.len() - 1;
        self.save(youngest);
        let job = self.release(youngest);
        let place = (self.waiting).partition_point(|other| other.number < job.number);
        self.waiting.insert(place, job);
        self.counters.preemptions += 1;
    }
}
