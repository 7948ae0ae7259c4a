//! Runs steps of a model on a back end.

use std::ops::ControlFlow;
use std::time::Duration;

use rorqual_models::Model;
use rorqual_ops::{Backend, KernelTime, MAX_DECODE_ROWS, Phase, Retention, Span};

use crate::output::Share;
use crate::plans::{Bucket, Kind, Plans, Ready};
use crate::sequences::Sequences;
use crate::{Error, Fit, Output, Result, SequenceId};

/// The next tokens of one sequence.
pub type Rows<'a> = (SequenceId, &'a [u32]);

/// What a decode step asks of the device.
#[derive(Clone, Copy, Debug)]
pub struct StepCost {
    /// Bytes of weights read.
    pub bytes: u64,
    /// Kernel launches, on a device that has them.
    pub dispatches: Option<usize>,
}

pub struct Engine {
    model: Model,
    backend: Box<dyn Backend>,
    fit: Fit,
    loaded: bool,
    plans: Plans,
    sequences: Sequences,
}

impl Engine {
    /// `fit` comes from [`Fit::find`]. No weight is read before [`Self::load`] or the first step.
    pub fn new(model: Model, backend: Box<dyn Backend>, fit: Fit) -> Self {
        let plan = fit.fullest_plan(&model);
        let has_rings =
            (plan.caches().iter()).any(|cache| matches!(cache.retention, Retention::Ring { .. }));
        Self {
            sequences: Sequences::new(fit.capacity, has_rings),
            plans: Plans::default(),
            loaded: false,
            model,
            backend,
            fit,
        }
    }

    pub fn model(&self) -> &Model {
        &self.model
    }

    pub fn fit(&self) -> &Fit {
        &self.fit
    }

    /// Such as `cuda:0 (NVIDIA H200)`.
    pub fn device(&self) -> String {
        self.backend.name()
    }

    /// Measures how many bytes a second the device reads from its memory.
    pub fn bandwidth(&mut self) -> Result<f64> {
        Ok(self.backend.bandwidth()?)
    }

    /// Gives the device the weights, once. `progress` is told of each batch of bytes.
    pub fn load(&mut self, progress: &(dyn Fn(u64) + Sync)) -> Result<()> {
        if !self.loaded {
            let plan = self.fit.fullest_plan(&self.model);
            self.backend.load(&plan, self.fit.capacity, progress)?;
            self.loaded = true;
        }
        Ok(())
    }

    /// The time spent so far on preparing plans, which on a GPU may mean compiling kernels.
    pub fn preparation_time(&self) -> Duration {
        self.plans.time
    }

    /// Starts an empty sequence.
    pub fn open(&mut self) -> Result<SequenceId> {
        self.sequences.open()
    }

    /// Frees a sequence's slot and pages.
    pub fn close(&mut self, id: SequenceId) {
        self.sequences.close(id);
    }

    /// The tokens that a sequence has processed.
    pub fn tokens(&self, id: SequenceId) -> &[u32] {
        self.sequences.tokens(id)
    }

    /// Goes back to `length` tokens, or to none if the state there is gone, and returns how many
    /// are left. The last [`MAX_DECODE_ROWS`] rows can always be taken back.
    pub fn rewind(&mut self, id: SequenceId, length: usize) -> usize {
        let kept = length >= self.tokens(id).len() || self.sequences.can_return_to(id, length);
        self.sequences.set_length(id, if kept { length } else { 0 });
        self.tokens(id).len()
    }

    /// Goes back to `length` tokens even if the rings now hold later rows. The steps that follow
    /// do the same work as they would have, but their logits may be wrong.
    pub fn rewind_for_timing(&mut self, id: SequenceId, length: usize) {
        self.sequences.set_length(id, length);
    }

    /// Keeps as much of a sequence as begins `prompt`, and returns how much that is. The last
    /// token of the prompt is always left to run, since its logits are needed.
    pub fn reuse(&mut self, id: SequenceId, prompt: &[u32]) -> usize {
        let pairs = self.tokens(id).iter().zip(prompt);
        let shared = pairs.take_while(|(held, new)| held == new).count();
        self.rewind(id, shared.min(prompt.len().saturating_sub(1)))
    }

    /// Refuses tokens that could not follow `position` others.
    pub fn check(&self, position: usize, tokens: &[u32]) -> Result<()> {
        if tokens.is_empty() {
            let message = "the input is empty; give at least one token";
            return Err(Error::Invalid(message.into()));
        }
        self.check_length(position + tokens.len())?;
        let vocabulary = self.model.vocabulary();
        match tokens.iter().find(|&&token| token as usize >= vocabulary) {
            Some(&token) => Err(Error::UnknownToken { token, vocabulary }),
            None => Ok(()),
        }
    }

    /// Refuses a sequence longer than the context.
    pub fn check_length(&self, tokens: usize) -> Result<()> {
        let (context, most) = (self.fit.context, self.model.context());
        if tokens > most {
            Err(Error::PastModelContext {
                tokens,
                context: most,
            })
        } else if tokens > context {
            Err(Error::PastContext {
                tokens,
                context,
                most,
            })
        } else {
            Ok(())
        }
    }

    /// Appends `tokens` through the prompt kernels, and gives the logits of the last.
    ///
    /// `progress` is told how many are done before each chunk. If it breaks, the result is `None`
    /// and the sequence keeps those.
    pub fn prompt(
        &mut self,
        id: SequenceId,
        tokens: &[u32],
        mut progress: impl FnMut(usize) -> ControlFlow<()>,
    ) -> Result<Option<Output<'_>>> {
        self.check(self.tokens(id).len(), tokens)?;
        let mut done = 0;
        while progress(done).is_continue() {
            let chunk = &tokens[done..tokens.len().min(done + self.fit.prompt_rows)];
            done += chunk.len();
            if done == tokens.len() {
                return self.run(Kind::Prompt, &[(id, chunk)]).map(Some);
            }
            self.run(Kind::Prompt, &[(id, chunk)])?.picks(0)?;
        }
        Ok(None)
    }

    /// Appends `tokens` through the prompt kernels, and hands the logits of all of them to
    /// `receive`, some rows at a time.
    pub fn score<E: From<Error>>(
        &mut self,
        id: SequenceId,
        tokens: &[u32],
        mut receive: impl FnMut(&[f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        self.check(self.tokens(id).len(), tokens)?;
        for chunk in tokens.chunks(Kind::Score.longest_chunk(self.fit.prompt_rows)) {
            receive(self.run(Kind::Score, &[(id, chunk)])?.logits(0)?)?;
        }
        Ok(())
    }

    /// Appends up to [`MAX_DECODE_ROWS`] tokens to each of several sequences in one step, with
    /// logits for every row.
    pub fn decode(&mut self, batch: &[Rows]) -> Result<Output<'_>> {
        self.run(Kind::Decode, batch)
    }

    /// Runs one decode step, or one chunk of a prompt, and times its kernels.
    pub fn profile(&mut self, phase: Phase, batch: &[Rows]) -> Result<Vec<KernelTime>> {
        let kind = match phase {
            Phase::Decode => Kind::Decode,
            Phase::Prompt => Kind::Prompt,
        };
        let plan = self.stage(kind, batch)?;
        let step = spans(&self.sequences, batch);
        let times = self.backend.profile(plan.prepared, &step);
        self.record(batch, times)
    }

    /// Prepares now, and not at its first use, the plan for a decode step of `rows` in all whose
    /// longest sequence ends at `end`.
    pub fn prepare_decode(&mut self, rows: usize, end: usize) -> Result<()> {
        self.ready(self.bucket(Kind::Decode, rows, end)).map(drop)
    }

    /// The cost of a decode step of `rows` in all, whose longest sequence ends at `end`.
    pub fn decode_cost(&mut self, rows: usize, end: usize) -> Result<StepCost> {
        let bucket = self.bucket(Kind::Decode, rows, end);
        let prepared = self.ready(bucket)?.prepared;
        Ok(StepCost {
            bytes: bucket.plan(&self.model).plan.weight_bytes_read(rows),
            dispatches: self.backend.dispatches(prepared),
        })
    }

    fn bucket(&self, kind: Kind, rows: usize, end: usize) -> Bucket {
        Bucket::holding(kind, rows, end, &self.model, self.fit.prompt_rows)
    }

    fn ready(&mut self, bucket: Bucket) -> Result<Ready> {
        self.load(&|_| {})?;
        self.plans.get(bucket, &self.model, &mut *self.backend)
    }

    /// Checks a step, and finds its pages and its plan.
    fn stage(&mut self, kind: Kind, batch: &[Rows]) -> Result<Ready> {
        let (most_each, most) = match kind {
            Kind::Decode => (MAX_DECODE_ROWS, self.fit.decode_rows),
            _ => (self.fit.prompt_rows, self.fit.prompt_rows),
        };
        let (mut rows, mut longest, mut end) = (0, 0, 0);
        for (index, &(id, tokens)) in batch.iter().enumerate() {
            if batch[..index].iter().any(|&(other, _)| other == id) {
                return Err(Error::Invalid("a step names a sequence twice".into()));
            }
            let position = self.tokens(id).len();
            self.check(position, tokens)?;
            rows += tokens.len();
            longest = longest.max(tokens.len());
            end = end.max(position + tokens.len());
        }
        if !(1..=most).contains(&rows) || longest > most_each {
            return Err(Error::Invalid(format!(
                "a step takes 1 to {most} rows, and up to {most_each} of one sequence, but this \
                 one has {rows} and {longest}"
            )));
        }
        for &(id, tokens) in batch {
            self.sequences.reserve(id, tokens.len())?;
        }
        self.ready(self.bucket(kind, rows, end))
    }

    /// Notes a step's tokens. A step that failed leaves its sequences' state unknown, so they
    /// are emptied.
    fn record<T>(&mut self, batch: &[Rows], result: rorqual_ops::Result<T>) -> Result<T> {
        for &(id, tokens) in batch {
            match result {
                Ok(_) => self.sequences.extend(id, tokens),
                Err(_) => self.sequences.set_length(id, 0),
            }
        }
        Ok(result?)
    }

    fn run(&mut self, kind: Kind, batch: &[Rows]) -> Result<Output<'_>> {
        let plan = self.stage(kind, batch)?;
        let step = spans(&self.sequences, batch);
        let outcome = self.backend.run(plan.prepared, &step);
        let outcome = self.record(batch, outcome)?;

        let mut shares = Vec::with_capacity(batch.len());
        let mut first_row = 0;
        for &(id, tokens) in batch {
            let rows = first_row..first_row + tokens.len();
            first_row = rows.end;
            let end = self.tokens(id).len();
            let faulted = outcome.faults[rows.clone()].iter().position(|&flag| flag);
            if faulted.is_some() {
                self.sequences.set_length(id, 0);
            }
            shares.push(Share {
                rows: if kind == Kind::Prompt { 0..1 } else { rows },
                end,
                fault: faulted.map(|row| end - tokens.len() + row),
            });
        }
        Ok(Output {
            backend: &mut *self.backend,
            plan,
            shares,
            picks: outcome.picks,
            logits: Vec::new(),
        })
    }
}

fn spans<'a>(sequences: &'a Sequences, batch: &[Rows<'a>]) -> Vec<Span<'a>> {
    let span = |&(id, tokens): &Rows<'a>| sequences.span(id, tokens);
    batch.iter().map(span).collect()
}
