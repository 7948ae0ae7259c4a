//! The few shapes of plan that serve every step. Each is prepared once, and kept.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use rorqual_models::{DraftStep, Drafting, Logits, Model, ModelPlan, Picking};
use rorqual_ops::{Backend, Buffer, Draw, MAX_DECODE_ROWS, Phase, Prepared, Shape};

use crate::draws::{DRAWN, FULL, MASKED};
use crate::{Fit, Result};

/// DeepSeek-V4 needs no selection up to here, so its shortest plans are cheaper.
const SHORTEST_CONTEXT: usize = 2048;

pub(crate) const SHORTEST_CHUNK: usize = 32;

/// The most prompt rows whose logits are made at once: a row of them can be half a megabyte.
const LONGEST_SCORED_CHUNK: usize = 512;

/// A plan that takes longer than this to prepare is compiling kernels.
const QUIET_WAIT: Duration = Duration::from_secs(2);

/// What a step is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Decode(Picking),
    /// A prompt's last chunk, with logits for its last row.
    Prompt(Picking),
    /// An earlier chunk.
    Fill,
    /// An earlier chunk, through only the layers that the model's shortcut needs.
    Shortcut,
    /// A chunk of a prompt, with logits for every row.
    Score,
    Draft(DraftStep, Picking),
}

impl Kind {
    pub const BLOCK: Self = Self::Draft(DraftStep::Block, Picking::Greedy);

    /// The steps of the model's drafter, if it has one.
    pub fn of_drafts(model: &Model, picking: Picking) -> Vec<Self> {
        let next = Self::Draft(DraftStep::Next, picking);
        match model.drafting() {
            Some(Drafting::Block { .. }) => vec![Self::BLOCK, next],
            Some(Drafting::Chain) => vec![next],
            None => Vec::new(),
        }
    }

    /// Every kind that generation uses, those that need most scratch first.
    pub fn of_generation(model: &Model) -> Vec<Self> {
        let mut kinds = vec![Self::Prompt(FULL), Self::Fill];
        kinds.extend(model.shortcut().map(|_| Self::Shortcut));
        kinds.extend([FULL, MASKED, DRAWN, Picking::Greedy].map(Self::Decode));
        kinds.extend(Self::of_drafts(model, DRAWN));
        kinds.extend(Self::of_drafts(model, Picking::Greedy).pop());
        kinds
    }

    pub fn phase(self) -> Phase {
        match self {
            Self::Decode(_) | Self::Draft(..) => Phase::Decode,
            _ => Phase::Prompt,
        }
    }

    /// The most rows in a step of this kind.
    pub fn most_rows(self, fit: &Fit) -> usize {
        match self {
            Self::Decode(_) | Self::Draft(..) => fit.decode_rows,
            Self::Score => fit.prompt_rows.min(LONGEST_SCORED_CHUNK),
            _ => fit.prompt_rows,
        }
    }

    /// Whether another kind has the same kernels, but for those that pick.
    fn is_variant(self) -> bool {
        matches!(
            self,
            Self::Fill | Self::Decode(Picking::Draw { .. }) | Self::Draft(_, Picking::Draw { .. })
        )
    }
}

/// One of the plans that an engine may prepare.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Bucket {
    kind: Kind,
    rows: usize,
    pub context: usize,
}

impl Bucket {
    /// The smallest bucket for a step of `rows` whose positions are below `end`.
    ///
    /// Contexts stop at the model's own, not at the engine's, so that a step runs the same plan
    /// whatever limit the user has set.
    pub fn holding(kind: Kind, rows: usize, end: usize, model: &Model, fit: &Fit) -> Self {
        let rows = match kind.phase() {
            // Powers of two, and from 32 on the points half way between them.
            Phase::Decode if rows <= 2 * MAX_DECODE_ROWS => rows.next_power_of_two(),
            Phase::Decode => rows.next_multiple_of(rows.next_power_of_two() / 4),
            Phase::Prompt => grow(SHORTEST_CHUNK, 4, rows).min(kind.most_rows(fit)),
        };
        let context = grow(SHORTEST_CONTEXT, 8, end).min(model.context());
        Self {
            kind,
            rows,
            context,
        }
    }

    pub fn largest(kind: Kind, model: &Model, fit: &Fit) -> Self {
        let longest = fit.context * fit.capacity.sequences;
        let rows = match kind.phase() {
            Phase::Decode => longest,
            Phase::Prompt => fit.context,
        };
        Self::holding(kind, rows.min(kind.most_rows(fit)), fit.context, model, fit)
    }

    /// Every bucket of a kind that `fit` allows, the largest first.
    pub fn all(kind: Kind, model: &Model, fit: &Fit) -> Vec<Self> {
        let largest = Self::largest(kind, model, fit);
        let (mut buckets, mut rows, mut end) = (Vec::new(), 1, 1);
        while end <= largest.context {
            let bucket = Self::holding(kind, rows, end, model, fit);
            let most = match kind.phase() {
                Phase::Decode => largest.rows,
                Phase::Prompt => largest.rows.min(bucket.context),
            };
            (rows, end) = match bucket.rows < most {
                true => (bucket.rows + 1, end),
                false => (1, bucket.context + 1),
            };
            buckets.push(bucket);
        }
        buckets.reverse();
        buckets
    }

    /// Buckets that between them use every kernel that any bucket does.
    pub fn covering(model: &Model, fit: &Fit) -> impl Iterator<Item = Self> {
        let kinds = Kind::of_generation(model).into_iter().chain([Kind::Score]);
        let buckets = kinds.flat_map(|kind| Self::all(kind, model, fit));
        buckets.filter(|bucket| !bucket.kind.is_variant() || bucket.context <= SHORTEST_CONTEXT)
    }

    pub fn plan(self, model: &Model, fit: &Fit) -> ModelPlan {
        let shape = Shape {
            phase: self.kind.phase(),
            rows: self.rows,
            context: self.context,
        };
        let built = match self.kind {
            Kind::Decode(picking) => model.plan(shape, Logits::All, picking),
            Kind::Prompt(picking) => model.plan(shape, Logits::Last, picking),
            Kind::Fill => model.plan(shape, Logits::None, Picking::Greedy),
            Kind::Shortcut => model.shortcut_plan(shape),
            Kind::Score => model.plan(shape, Logits::All, Picking::Greedy),
            Kind::Draft(step, picking) => model.draft_plan(shape, step, picking),
        };
        ModelPlan {
            plan: built.plan.placed(&fit.placement),
            ..built
        }
    }
}

/// The first of `size`, `size * factor`, ... that is at least `needed`.
fn grow(mut size: usize, factor: usize, needed: usize) -> usize {
    while size < needed {
        size = size.saturating_mul(factor);
    }
    size
}

/// A [`ModelPlan`] that a back end has prepared.
pub(crate) struct Ready {
    pub prepared: Prepared,
    pub logits: Option<Buffer>,
    pub draw: Option<Draw>,
    pub engram: Vec<Buffer>,
    pub confidence: Option<Buffer>,
}

#[derive(Default)]
pub(crate) struct Plans {
    ready: HashMap<Bucket, Arc<Ready>>,
    /// Spent so far on preparing them.
    pub time: Duration,
}

impl Plans {
    pub fn get(
        &mut self,
        bucket: Bucket,
        model: &Model,
        fit: &Fit,
        backend: &mut dyn Backend,
    ) -> Result<Arc<Ready>> {
        if let Some(ready) = self.ready.get(&bucket) {
            return Ok(ready.clone());
        }
        let start = Instant::now();
        let built = bucket.plan(model, fit);
        let ready = Arc::new(Ready {
            logits: built.logits,
            draw: built.draw,
            engram: built.engram,
            confidence: built.confidence,
            prepared: with_notice(|| backend.prepare(built.plan))?,
        });
        self.ready.insert(bucket, ready.clone());
        self.time += start.elapsed();
        tracing::debug!("prepared {bucket:?} in {:.1?}", start.elapsed());
        Ok(ready)
    }
}

/// Explains the wait if `prepare` is slow.
pub(crate) fn with_notice<T>(prepare: impl FnOnce() -> T) -> T {
    std::thread::scope(|scope| {
        let (_working, finished) = mpsc::channel::<()>();
        scope.spawn(move || {
            if finished.recv_timeout(QUIET_WAIT) == Err(RecvTimeoutError::Timeout) {
                tracing::info!("compiling kernels, which are kept for later starts");
            }
        });
        prepare()
    })
}
