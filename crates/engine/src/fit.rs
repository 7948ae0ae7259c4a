//! Works out, before anything is loaded, how much of what is asked for a device can hold, and
//! where the rest goes.

mod host;
mod search;
mod spill;
mod summary;

use rorqual_models::Model;
use rorqual_ops::{Backend, Capacity, MAX_DECODE_ROWS, Paging, Placement, Plan};

use self::search::Search;
use crate::plans::{Bucket, Kind};
use crate::{Error, Result};

/// What an engine must have room for.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    /// The longest sequence. By default the model's own, or what fits.
    pub context: Option<usize>,
    /// Bytes for weights, caches and scratch. By default what the device can safely give.
    pub memory: Option<u64>,
    /// The host's available memory, if the back end is a GPU that can hand work to the CPU.
    pub host_memory: Option<u64>,
    /// If such a GPU pages experts, the share that the CPU computes. By default the fastest.
    pub cpu_percent: Option<u8>,
    /// Sequences open at once.
    pub sequences: usize,
    /// Tokens in all sequences together. By default they share one context's worth.
    pub tokens: Option<usize>,
    /// Rows in one decode step, over all sequences.
    pub decode_rows: usize,
    /// For a server: takes fewer sequences where memory is short, and where it is plentiful more
    /// pages, for them and for the prefix cache.
    pub elastic: bool,
}

impl Default for Demand {
    fn default() -> Self {
        Self {
            context: None,
            memory: None,
            host_memory: None,
            cpu_percent: None,
            sequences: 1,
            tokens: None,
            decode_rows: MAX_DECODE_ROWS,
            elastic: false,
        }
    }
}

impl Demand {
    fn check(&self, model: &Model) -> Result<()> {
        let context = self.context.unwrap_or(model.context());
        if context > model.context() {
            return Err(Error::PastModelContext {
                tokens: context,
                context: model.context(),
            });
        }
        if [context, self.sequences, self.decode_rows].contains(&0) {
            let message = "an engine needs room for at least one token";
            return Err(Error::Invalid(message.into()));
        }
        if self.cpu_percent > Some(100) {
            let message = "the CPU's share of the experts is a percentage; give 0 to 100";
            return Err(Error::Invalid(message.into()));
        }
        Ok(())
    }
}

/// An engine's limits, where its weights go, and the bytes that they take.
#[derive(Clone, Debug, Default)]
pub struct Fit {
    /// The longest sequence.
    pub context: usize,
    /// The most rows in a chunk of a prompt.
    pub prompt_rows: usize,
    /// The most rows in a decode step.
    pub decode_rows: usize,
    pub capacity: Capacity,
    pub placement: Placement,
    /// On the device. Routed experts that are paged count as their cache.
    pub weights: u64,
    pub caches: u64,
    pub scratch: u64,
    /// Where memory is shared, what the budget keeps for snapshots and for the program itself.
    pub reserve: u64,
    /// With the CPU, beside a GPU. They too count paged experts as their cache.
    pub hosted_weights: u64,
    pub hosted_caches: u64,
    /// All routed experts, wherever they are.
    pub experts: u64,
    /// The host's memory for the prefix cache's snapshots of rings.
    pub snapshots: u64,
}

/// How much of a model its device holds, from the fastest case to the slowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Residence {
    Whole,
    /// All but some routed experts.
    Paged,
    /// Some operations run on the CPU, beside a GPU.
    Hosted,
}

impl Fit {
    /// Meets `demand` within the budget. A model is kept whole by shortening first the prompt
    /// chunk and then, unless it was given, the context. Failing that its routed experts are
    /// paged, and failing that the CPU takes what the device cannot hold.
    pub fn find(model: &Model, backend: &dyn Backend, demand: &Demand) -> Result<Self> {
        demand.check(model)?;
        let search = Search::new(model, backend, demand);
        let found = match search.whole()? {
            Some(fit) if fit.context >= search.useful_context() => Some(fit),
            Some(cramped) => Some(search.paging_a_few()?.unwrap_or(cramped)),
            None => search.spilled()?,
        };
        found.map_or_else(|| Err(search.refusal()?), Ok)
    }

    pub fn residence(&self) -> Residence {
        match (self.placement.hosted.is_empty(), self.placement.paging) {
            (true, None) => Residence::Whole,
            (true, Some(_)) => Residence::Paged,
            (false, _) => Residence::Hosted,
        }
    }

    /// How routed experts are paged, by the device or by the CPU beside it.
    pub fn paging(&self) -> Option<Paging> {
        self.placement.paging.or(self.placement.hosted_paging)
    }

    /// Whether each chunk of a prompt, however short, fetches many experts anew.
    pub(crate) fn streams_experts(&self) -> bool {
        self.paging().is_some()
    }

    /// What it takes of the device's budget.
    pub fn total(&self) -> u64 {
        self.weights + self.caches + self.scratch + self.reserve
    }

    /// About what that would be if the device held everything.
    pub fn total_if_whole(&self) -> u64 {
        let absent = (self.paging()).map_or(0, |it| self.experts.saturating_sub(it.cache_bytes));
        self.total() + self.hosted_weights + self.hosted_caches + absent
    }

    /// What the progress of [`crate::Engine::load`] adds up to.
    pub fn bytes_to_load(&self) -> u64 {
        self.weights + self.hosted_weights
    }

    /// A plan that names every weight and cache that a step within these limits uses.
    pub fn inventory(&self, model: &Model) -> Plan {
        let context = Bucket::largest(Kind::Fill, model, self).context;
        model.inventory(context).placed(&self.placement)
    }
}
