//! The few shapes of plan that serve every step. Each is prepared on first use, and kept.

use std::collections::HashMap;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use rorqual_models::{Logits, Model};
use rorqual_ops::{Backend, Buffer, MAX_DECODE_ROWS, Phase, Prepared, Shape};

use crate::Result;

/// DeepSeek-V4 needs no selection up to here, so its shortest plans are cheaper.
const SHORTEST_CONTEXT: usize = 2048;

pub(crate) const SHORTEST_CHUNK: usize = 32;

/// The most prompt rows whose logits are made at once: a row of them can be half a megabyte.
const LONGEST_SCORED_CHUNK: usize = 512;

/// A plan that takes longer than this to prepare is compiling kernels.
const QUIET_WAIT: Duration = Duration::from_secs(1);

/// What a step is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Decode,
    /// A chunk of a prompt, with logits for its last row.
    Prompt,
    /// A chunk of a prompt, with logits for every row.
    Score,
}

impl Kind {
    /// The most rows in a chunk of this kind, where an ordinary prompt may have `prompt_rows`.
    pub fn longest_chunk(self, prompt_rows: usize) -> usize {
        match self {
            Self::Score => prompt_rows.min(LONGEST_SCORED_CHUNK),
            _ => prompt_rows,
        }
    }
}

/// One of the plans that an engine may prepare.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Bucket {
    kind: Kind,
    rows: usize,
    context: usize,
}

impl Bucket {
    /// The smallest bucket for a step of `rows` whose positions are below `end`.
    ///
    /// Contexts stop at the model's own, not at the engine's, so that a step runs the same plan
    /// whatever limit the user has set.
    pub fn holding(kind: Kind, rows: usize, end: usize, model: &Model, prompt_rows: usize) -> Self {
        let rows = match kind {
            Kind::Decode if rows <= MAX_DECODE_ROWS => rows.next_power_of_two(),
            Kind::Decode => rows.next_multiple_of(MAX_DECODE_ROWS),
            _ => grow(SHORTEST_CHUNK, 4, rows).min(kind.longest_chunk(prompt_rows)),
        };
        let context = grow(SHORTEST_CONTEXT, 8, end).min(model.context());
        Self {
            kind,
            rows,
            context,
        }
    }

    pub fn plan(self, model: &Model) -> rorqual_models::ModelPlan {
        let (phase, logits) = match self.kind {
            Kind::Decode => (Phase::Decode, Logits::All),
            Kind::Prompt => (Phase::Prompt, Logits::Last),
            Kind::Score => (Phase::Prompt, Logits::All),
        };
        let shape = Shape {
            phase,
            rows: self.rows,
            context: self.context,
        };
        model.plan(shape, logits)
    }
}

/// The first of `size`, `size * factor`, ... that is at least `needed`.
fn grow(mut size: usize, factor: usize, needed: usize) -> usize {
    while size < needed {
        size = size.saturating_mul(factor);
    }
    size
}

#[derive(Clone, Copy)]
pub(crate) struct Ready {
    pub prepared: Prepared,
    pub logits: Buffer,
}

#[derive(Default)]
pub(crate) struct Plans {
    ready: HashMap<Bucket, Ready>,
    /// Spent so far on preparing them.
    pub time: Duration,
}

impl Plans {
    pub fn get(
        &mut self,
        bucket: Bucket,
        model: &Model,
        backend: &mut dyn Backend,
    ) -> Result<Ready> {
        if let Some(&ready) = self.ready.get(&bucket) {
            return Ok(ready);
        }
        let start = Instant::now();
        let built = bucket.plan(model);
        let ready = Ready {
            logits: built.logits.expect("every bucket asks for logits"),
            prepared: with_notice(|| backend.prepare(built.plan))?,
        };
        self.ready.insert(bucket, ready);
        self.time += start.elapsed();
        tracing::debug!("prepared {bucket:?} in {:.1?}", start.elapsed());
        Ok(ready)
    }
}

/// Explains the wait if `prepare` is slow.
fn with_notice<T>(prepare: impl FnOnce() -> T) -> T {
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
