//! What the engine asks of a device.

use std::time::Duration;

use crate::{Buffer, CacheRun, Capacity, Plan, Precision, SwiGlu, Traffic};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A plan or a step breaks the rules of this crate.
    #[error("invalid plan: {0}")]
    Invalid(String),
    /// The device is absent, or cannot do what the plan needs.
    #[error("{0}")]
    Unsupported(String),
    /// The device or its driver failed.
    #[error("{0}")]
    Device(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Consecutive tokens of one sequence.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    /// Which rings are the sequence's. Rings and pages need no clearing between sequences.
    pub slot: usize,
    /// The sequence's pages, in order, through the last of `tokens`.
    pub pages: &'a [u32],
    /// The position of the first token.
    pub position: usize,
    pub tokens: &'a [u32],
}

/// The rows of one step: each span's tokens in turn. There may be fewer than the plan has room for.
pub type Step<'a> = [Span<'a>];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    /// The token picked for each row of the logits, if the plan picks.
    pub picks: Vec<u32>,
    /// For each row of the step, whether it met a value that is not finite or an id out of range.
    pub faults: Vec<bool>,
}

/// A plan that a back end has prepared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Prepared(pub usize);

/// One kernel's share of a step.
#[derive(Clone, Debug)]
pub struct KernelTime {
    pub name: String,
    pub calls: usize,
    pub time: Duration,
    /// Bytes of weights that the calls read.
    pub bytes: u64,
}

/// Some of one layer's experts in a decode step, for the CPU to compute beside a GPU.
#[derive(Clone, Copy, Debug)]
pub struct ExpertShare<'a> {
    pub networks: &'a SwiGlu,
    pub precision: Precision,
    /// Whole rows, end to end.
    pub input: &'a [f32],
    /// As many for each row. Those below `first` or out of range are left out.
    pub experts: &'a [u32],
    /// One for each of `experts`.
    pub weights: &'a [f32],
    pub first: usize,
}

/// A device that runs plans.
///
/// Plans share scratch memory, so the outputs of a step last until the next `prepare`, `write`
/// or `run`.
pub trait Backend: Send {
    /// Such as `cuda:0 (NVIDIA H200)`.
    fn name(&self) -> String;

    /// Bytes that can safely go to weights, caches and scratch.
    fn memory(&self) -> u64;

    /// Whether that memory is the host's, as for the CPU and an Apple GPU.
    fn shares_memory(&self) -> bool {
        true
    }

    /// Bytes that `plan` would need beyond [`Plan::resident_bytes`]. Nothing is allocated.
    fn scratch_bytes(&self, plan: &Plan) -> Result<u64>;

    /// The most rows that it pays to put in one prompt step.
    fn prompt_rows(&self) -> usize;

    /// Takes in every weight and cache that `plan` names, in place of any taken before. Plans
    /// prepared afterwards may use only those. `progress` is told of each batch of weight bytes.
    fn load(
        &mut self,
        plan: &Plan,
        capacity: Capacity,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<()>;

    /// Is shown, after `load`, the plans that may be prepared later, so that it can compile and
    /// check their kernels together, and before any sequence depends on them.
    fn foresee(&mut self, _plans: &mut dyn Iterator<Item = Plan>) -> Result<()> {
        Ok(())
    }

    fn prepare(&mut self, plan: Plan) -> Result<Prepared>;

    /// Fills the first rows of one of the plan's inputs. u32 values travel as their bits.
    ///
    /// It also takes one of the plan's outputs, so that a test can see what a step left unwritten.
    /// The memory of inputs and outputs is therefore not reused within the plan.
    fn write(&mut self, plan: Prepared, input: Buffer, values: &[f32]) -> Result<()>;

    fn run(&mut self, plan: Prepared, step: &Step) -> Result<Outcome>;

    /// The first `rows` rows of one of the plan's outputs.
    fn read(&mut self, plan: Prepared, output: Buffer, rows: usize) -> Result<Vec<f32>>;

    /// Appends the rows to `bytes`, in a form of the back end's own whose size depends only on the
    /// caches and the counts of rows.
    fn save(&mut self, runs: &[CacheRun], bytes: &mut Vec<u8>) -> Result<()>;

    /// Puts back what [`Backend::save`] gave for as many rows of the same caches, which may have
    /// been in other rings or pages.
    fn restore(&mut self, runs: &[CacheRun], bytes: &[u8]) -> Result<()>;

    /// Runs a step and times its kernels.
    fn profile(&mut self, plan: Prepared, step: &Step) -> Result<Vec<KernelTime>>;

    /// Kernel launches in one step, on a device that has them.
    fn dispatches(&self, _plan: Prepared) -> Option<usize> {
        None
    }

    /// Counts since `load`, if routed experts are paged.
    fn traffic(&self) -> Option<Traffic> {
        None
    }

    /// The `cpu_percent` of [`crate::ExpertSource::Memory`] that `load` settled on.
    fn cpu_percent(&self) -> u8 {
        0
    }

    /// Gives each row's weighted sum of a share of experts, read where they lie. It needs no
    /// `load`, and a row's result does not depend on the others.
    fn assist(&mut self, _share: &ExpertShare, _output: &mut [f32]) -> Result<()> {
        let reason = format!("{} cannot compute experts for another device", self.name());
        Err(Error::Unsupported(reason))
    }

    /// Measures how many bytes a second the device reads from its memory.
    fn bandwidth(&mut self) -> Result<f64>;
}
