//! Runs steps of a model on a back end.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use rorqual_models::{Model, Picking};
use rorqual_ops::sampling::Rule;
use rorqual_ops::{Backend, KernelTime, Phase, Traffic};

use crate::draws::Draws;
use crate::engram::ReadAhead;
use crate::plans::{Bucket, Kind, Plans, Ready, with_notice};
use crate::sequences::Sequences;
use crate::state::Layout;
use crate::step::Step;
use crate::{Error, Fit, Limits, Output, Result, Sampling, SequenceId};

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
    pub(crate) model: Model,
    pub(crate) backend: Box<dyn Backend>,
    pub(crate) layout: Layout,
    pub(crate) sequences: Sequences,
    /// How the next step picks.
    pub(crate) draws: Draws,
    pub(crate) read_ahead: Option<ReadAhead>,
    /// [`Model::shortcut`].
    pub(crate) shortcut: Option<usize>,
    fit: Fit,
    plans: Plans,
    loaded: bool,
    foresight: bool,
}

impl Engine {
    /// `fit` comes from [`Fit::find`]. No weight is read before [`Self::load`] or the first step.
    pub fn new(model: Model, backend: Box<dyn Backend>, fit: Fit) -> Self {
        Self {
            layout: Layout::of(&model, &fit.inventory(&model)),
            sequences: Sequences::new(fit.capacity),
            draws: Draws::new(model.vocabulary()),
            read_ahead: None,
            shortcut: model.shortcut(),
            plans: Plans::default(),
            loaded: false,
            foresight: true,
            model,
            backend,
            fit,
        }
    }

    /// Compiles only the kernels that steps turn out to need, and not all of them at load.
    #[must_use]
    pub fn without_foresight(mut self) -> Self {
        self.foresight = false;
        self
    }

    pub fn model(&self) -> &Model {
        &self.model
    }

    pub fn fit(&self) -> &Fit {
        &self.fit
    }

    pub fn limits(&self) -> Limits {
        Limits {
            context: self.fit.context,
            model_context: self.model.context(),
            vocabulary: self.model.vocabulary(),
        }
    }

    /// Such as `cuda:0 (NVIDIA H200)`.
    pub fn device(&self) -> String {
        self.backend.name()
    }

    /// What paging experts has cost since the load, if any are paged.
    pub fn traffic(&self) -> Option<Traffic> {
        self.backend.traffic()
    }

    /// The share of a GPU's paged experts that the CPU computes in decode, once it has loaded.
    pub fn cpu_percent(&self) -> u8 {
        self.backend.cpu_percent()
    }

    /// Measures how many bytes a second the device reads from its memory.
    pub fn bandwidth(&mut self) -> Result<f64> {
        Ok(self.backend.bandwidth()?)
    }

    /// Gives the device the weights, once. `progress` is told of each batch of bytes.
    pub fn load(&mut self, progress: &(dyn Fn(u64) + Sync)) -> Result<()> {
        if self.loaded {
            return Ok(());
        }
        let (model, fit) = (&self.model, &self.fit);
        (self.backend).load(&fit.inventory(model), fit.capacity, progress)?;
        if self.foresight {
            let mut plans = Bucket::covering(model, fit).map(|bucket| bucket.plan(model, fit).plan);
            with_notice(|| self.backend.foresee(&mut plans))?;
        }
        self.loaded = true;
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
        &self.sequences[id].tokens
    }

    /// Whether the rings still hold what the token at `length` needs.
    pub(crate) fn can_return_to(&self, id: SequenceId, length: usize) -> bool {
        !self.layout.has_rings() || length >= self.sequences[id].earliest
    }

    /// Goes back to `length` tokens, or to none if the state there is gone, and returns how many
    /// are left. The last [`rorqual_ops::MAX_DECODE_ROWS`] rows can always be taken back.
    pub fn rewind(&mut self, id: SequenceId, length: usize) -> usize {
        let kept = self.can_return_to(id, length);
        self.sequences.set_length(id, if kept { length } else { 0 });
        self.tokens(id).len()
    }

    /// Goes back to `length` tokens even if the rings now hold later rows. The steps that follow
    /// do the same work as they would have, but their logits may be wrong.
    pub fn rewind_for_timing(&mut self, id: SequenceId, length: usize) {
        self.sequences.set_length(id, length);
        self.sequences[id].whole_from = 0;
    }

    /// The length up to which a prompt can take the model's shortcut from `position`, if it must
    /// be exact from `whole_from` on. A short stretch does not pay for its own step.
    pub(crate) fn shortcut_end(&self, position: usize, whole_from: usize) -> usize {
        let end = (self.shortcut).and_then(|catch_up| whole_from.checked_sub(catch_up));
        let pays = |&end: &usize| end > position + self.fit.prompt_rows / 4;
        end.filter(pays).unwrap_or(0)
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
        let (start, most) = (self.tokens(id).len(), self.fit.prompt_rows);
        self.limits().check(start, tokens)?;
        let shortcut = self.shortcut_end(start, start + tokens.len());
        let (shortcut, mut done) = (shortcut.saturating_sub(start), 0);
        while progress(done).is_continue() {
            let (kind, end) = match done < shortcut {
                true => (Kind::Shortcut, shortcut),
                false if tokens.len() - done > most => (Kind::Fill, tokens.len()),
                false => {
                    let batch = [(id, &tokens[done..])];
                    return (self.run(Step::new(Kind::Prompt(Picking::Greedy), &batch))).map(Some);
                }
            };
            let batch = [(id, &tokens[done..end.min(done + most)])];
            done += batch[0].1.len();
            let step = Step {
                next: &tokens[done..tokens.len().min(done + most)],
                ..Step::new(kind, &batch)
            };
            self.run(step)?.check(0)?;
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
        self.limits().check(self.tokens(id).len(), tokens)?;
        let mut chunks = tokens.chunks(Kind::Score.most_rows(&self.fit)).peekable();
        while let Some(chunk) = chunks.next() {
            let batch = [(id, chunk)];
            let step = Step {
                next: chunks.peek().copied().unwrap_or_default(),
                ..Step::new(Kind::Score, &batch)
            };
            receive(self.run(step)?.logits(0)?)?;
        }
        Ok(())
    }

    /// Appends up to [`rorqual_ops::MAX_DECODE_ROWS`] tokens to each of several sequences in one
    /// step, with logits and the likeliest token for every row.
    pub fn decode(&mut self, batch: &[Rows]) -> Result<Output<'_>> {
        self.run(Step::new(Kind::Decode(Picking::Greedy), batch))
    }

    /// As [`Self::decode`], but draws by the temperature, filters and seed of `sampling`.
    pub fn sample(&mut self, batch: &[Rows], sampling: &Sampling) -> Result<Output<'_>> {
        let kind = self.draw_all(batch, sampling)?;
        self.run(Step::new(kind, batch))
    }

    fn draw_all(&mut self, batch: &[Rows], sampling: &Sampling) -> Result<Kind> {
        sampling.check()?;
        let rule = sampling.rule();
        self.draws.clear();
        for &(id, tokens) in batch {
            for position in (self.tokens(id).len() + 1..).take(tokens.len()) {
                self.draws.add_row(&Rule { position, ..rule });
            }
        }
        Ok(Kind::Decode(self.draws.picking()))
    }

    /// Runs one chunk of a prompt, or one step of [`Self::sample`], and times its kernels.
    pub fn profile(
        &mut self,
        phase: Phase,
        batch: &[Rows],
        sampling: &Sampling,
    ) -> Result<Vec<KernelTime>> {
        let kind = match phase {
            Phase::Decode => self.draw_all(batch, sampling)?,
            Phase::Prompt => Kind::Prompt(Picking::Greedy),
        };
        let step = Step::new(kind, batch);
        let plan = self.stage(step)?;
        let times = (self.backend).profile(plan.prepared, &step.spans(&self.sequences));
        self.record(step, times)
    }

    /// The cost of a decode step of `rows` in all, whose longest sequence ends at `end`.
    pub fn decode_cost(&mut self, rows: usize, end: usize) -> Result<StepCost> {
        let bucket = self.bucket(Kind::Decode(Picking::Greedy), rows, end);
        let prepared = self.ready(bucket)?.prepared;
        Ok(StepCost {
            bytes: (bucket.plan(&self.model, &self.fit).plan).weight_bytes_read(rows),
            dispatches: self.backend.dispatches(prepared),
        })
    }

    /// Prepares now the plans of these kinds: for steps that end at `end`, or else for all.
    pub(crate) fn prepare(&mut self, kinds: &[Kind], end: Option<usize>) -> Result<()> {
        for &kind in kinds {
            let wanted = end.map(|end| self.bucket(kind, 1, end).context);
            for bucket in Bucket::all(kind, &self.model, &self.fit) {
                if wanted.is_none_or(|context| context == bucket.context) {
                    self.ready(bucket)?;
                }
            }
        }
        Ok(())
    }

    pub(crate) fn bucket(&self, kind: Kind, rows: usize, end: usize) -> Bucket {
        Bucket::holding(kind, rows, end, &self.model, &self.fit)
    }

    pub(crate) fn ready(&mut self, bucket: Bucket) -> Result<Arc<Ready>> {
        self.load(&|_| {})?;
        (self.plans).get(bucket, &self.model, &self.fit, &mut *self.backend)
    }
}
