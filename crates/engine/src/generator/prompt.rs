//! One chunk of one prompt.

use super::marks::{ALIGNMENT, SPACING};
use super::{Generator, Job};
use crate::draws::FULL;
use crate::plans::Kind;
use crate::step::Step;
use crate::{Draft, Engine, Event, Finish, Result};

impl Generator {
    /// The request whose prompt gets the next chunk.
    pub(super) fn next_prompt(&self) -> Option<usize> {
        let running = self.running.iter().enumerate();
        let mut prompts = running.filter(|(_, it)| !it.is_decoding(&self.engine));
        let next = match self.pace.is_turn_of_oldest() {
            true => prompts.next(),
            false => prompts.min_by_key(|(_, it)| it.job.prompt - it.position(&self.engine)),
        };
        next.map(|(index, _)| index)
    }

    pub(super) fn chunk(&mut self, index: usize, in_company: bool) {
        // A request that follows this one, or shares its pages, may now be able to start.
        self.changed = true;
        let result = self.run_chunk(index, self.pace.rows(in_company));
        if result.is_ok() {
            self.save_passed(index);
        }
        if let Some(end) = result.transpose() {
            self.end(index, end);
        }
    }

    fn chunk_end(&self, index: usize, most: usize) -> usize {
        let running = &self.running[index];
        let position = running.position(&self.engine);
        let mut end = match self.engine.layout.has_rings() {
            true => running.marks.next_cut(),
            false => running.job.prompt,
        };
        if position < running.shortcut_end {
            end = end.min(running.shortcut_end);
        }
        match position + most {
            furthest if end <= furthest => end,
            furthest if most < 2 * ALIGNMENT => furthest,
            furthest => furthest / ALIGNMENT * ALIGNMENT,
        }
    }

    fn run_chunk(&mut self, index: usize, most: usize) -> Result<Option<Finish>> {
        let (end, began) = (self.chunk_end(index, most), self.now());
        let (running, engine) = (&mut self.running[index], &mut self.engine);
        let position = running.position(engine);
        let job = &mut running.job;
        // A request that lost its sequence has its first token already.
        let picks = end == job.tokens.len();
        let kind = match picks {
            true => Kind::Prompt(FULL),
            false if end <= running.shortcut_end => Kind::Shortcut,
            false => Kind::Fill,
        };
        if picks {
            // This plan comes first: were it to grow the scratch, the others would be made again.
            engine.ready(engine.bucket(kind, end - position, end))?;
            prepare_rounds(engine, job, self.settings.draft)?;
            engine.draws.clear();
            job.picker.look_ahead(&[])?;
            job.picker.add_rows(end, &[], &mut engine.draws);
        }
        let batch = [(running.sequence, &job.tokens[position..end])];
        let step = Step {
            next: &job.tokens[end..job.prompt.min(end + most)],
            ..Step::new(kind, &batch)
        };
        let mut output = engine.run(step)?;
        output.check(0)?;
        let finish = match picks {
            true => job.take_picks(&mut output, 0, &[])?,
            false => None,
        };

        let now = self.now();
        let job = &mut self.running[index].job;
        (self.pace).note_chunk(end - position, now - began, end == job.prompt);
        self.counters.prompt_tokens += (end - position) as u64;
        if job.decoding_since.is_none() {
            let (cached, total) = (job.summary.cached, job.prompt);
            job.summary.prompt.tokens = end.saturating_sub(cached);
            job.summary.prompt.time = now.saturating_duration_since(job.started.unwrap_or(began));
            self.counters.generated_tokens += job.summary.tokens as u64;
            match picks {
                true => job.decoding_since = Some(now),
                false => job.tell(Event::Prompt {
                    cached,
                    done: end.max(cached),
                    total,
                }),
            }
        }
        Ok(finish)
    }

    /// Saves the state at the marks that the last chunk passed, or at its end if that is due.
    fn save_passed(&mut self, index: usize) {
        let (running, engine) = (&mut self.running[index], &mut self.engine);
        let position = running.position(engine);
        self.cache.add_pages(engine, running.sequence);
        while let Some(mark) = running.marks.pop_passed(position) {
            running.save(mark, &mut self.cache, engine);
        }
        self.save_if_due(index);
    }

    pub(super) fn save_if_due(&mut self, index: usize) {
        let running = &self.running[index];
        if running.position(&self.engine) >= running.saved + SPACING {
            self.save(index);
        }
    }
}

/// Any compiling is better done before a reply's first word than after it.
fn prepare_rounds(engine: &mut Engine, job: &Job, draft: Draft) -> Result<()> {
    let (decode, end) = (Kind::Decode(job.picker.picking()), job.tokens.len() + 1);
    if job.room() <= 1 {
        Ok(())
    } else if draft == Draft::Off {
        engine.ready(engine.bucket(decode, 1, end)).map(drop)
    } else {
        engine.prepare(&[decode], Some(end))?;
        let drafts = Kind::of_drafts(engine.model(), job.picker.draft_picking());
        engine.prepare(&drafts, Some(end))
    }
}
