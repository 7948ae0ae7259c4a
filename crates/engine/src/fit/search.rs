//! Measures what limits would take, and finds the widest with which a model is whole.

use std::iter::successors;

use rorqual_models::Model;
use rorqual_ops::{Backend, Capacity, MAX_DECODE_ROWS, PAGE_TOKENS, Placement, Plan};

use super::host::bytes_in_tmpfs;
use super::{Demand, Fit, Residence};
use crate::Result;
use crate::draws::{DRAWN, FULL};
use crate::pages::pages_for;
use crate::plans::{Bucket, Kind, SHORTEST_CHUNK};

/// Prompts slow down in chunks below this, so the default context gives way before they do.
pub(super) const SHORTEST_FAST_CHUNK: usize = 512;

/// Further pages may take an eighth of the weights' size, or this much beside a small model.
const LEAST_SPARE: u64 = 1 << 30;

/// Half of what a GPU's kernels can index.
const LARGEST_GROWN_CACHE: u64 = 2 << 30;

/// What a chat needs, and what the coding agents that call a server do.
const USEFUL_CONTEXT: usize = 32_768;
const USEFUL_SERVED_CONTEXT: usize = 100_000;

/// Snapshots may take this much, or in a server the weights' size divided by the share.
const USUAL_SNAPSHOTS: u64 = 256 << 20;
const SNAPSHOTS_SHARE: u64 = 32;

/// Snapshots that a budget always has room for: in all if the model is whole, and for each
/// sequence if it is not, as a prompt is then much slower to run again.
const SNAPSHOTS_IF_WHOLE: u64 = 3;
const SNAPSHOTS_IF_SPILLED: u64 = 8;

/// The tokenizer, plans, threads and staging buffers take at most this. A cache of experts would
/// otherwise leave them nothing. A small model keeps only a sixteenth of its size for them.
const PROGRAM_BYTES: u64 = 512 << 20;

const NO_STATE: Capacity = Capacity {
    sequences: 0,
    pages: 0,
};

#[derive(Clone, Copy)]
pub(super) struct Search<'a> {
    pub model: &'a Model,
    pub backend: &'a dyn Backend,
    pub demand: Demand,
    pub budget: u64,
    /// Bytes of all weights, and of the routed experts among them.
    pub weights: u64,
    pub experts: u64,
    /// The smallest cache of those.
    pub least_cache: u64,
    /// Bytes of weights that are in the host's memory even while it counts as taken.
    pub in_tmpfs: u64,
    /// Bytes of one sequence's rings, and of one page.
    pub rings: u64,
    pub page: u64,
}

/// From `rows`, by halves, down to `fewest`.
pub(super) fn chunks(rows: usize, fewest: usize) -> impl Iterator<Item = usize> {
    successors(Some(rows), move |&rows| {
        (rows > fewest).then_some(fewest.max(rows / 2))
    })
}

impl<'a> Search<'a> {
    pub fn new(model: &'a Model, backend: &'a dyn Backend, demand: &Demand) -> Self {
        let inventory = model.inventory(model.context());
        let (weights, in_tmpfs) = (
            inventory.resident_bytes(NO_STATE),
            bytes_in_tmpfs(&inventory),
        );
        let state = |sequences, pages| inventory.resident_bytes(Capacity { sequences, pages });
        // The CPU uses weights where they lie.
        let is_cpu = backend.shares_memory() && demand.host_memory.is_none();
        let free = || backend.memory() + if is_cpu { in_tmpfs } else { 0 };
        Self {
            model,
            backend,
            demand: *demand,
            budget: demand.memory.unwrap_or_else(free),
            weights,
            experts: inventory.expert_bytes(),
            least_cache: rorqual_paging::least_bytes(&inventory),
            in_tmpfs,
            rings: state(1, 0) - weights,
            page: state(0, 1) - weights,
        }
    }

    /// A default context below this is worth paging some experts to avoid.
    pub fn useful_context(&self) -> usize {
        let useful = match self.demand.elastic {
            true => USEFUL_SERVED_CONTEXT,
            false => USEFUL_CONTEXT,
        };
        (self.demand.context).unwrap_or(useful.min(self.model.context()))
    }

    /// This search, and then for a server those with ever fewer sequences.
    pub fn narrowing(self) -> impl Iterator<Item = Self> {
        successors(Some(self), |&(mut search)| {
            let demand = &mut search.demand;
            demand.sequences /= 2;
            demand.decode_rows = (demand.decode_rows / 2).max(MAX_DECODE_ROWS);
            (demand.elastic && demand.sequences > 0).then_some(search)
        })
    }

    /// The widest limits with every weight on the device.
    pub fn whole(self) -> Result<Option<Fit>> {
        for search in self.narrowing() {
            let mut fit = match search.whole_as_asked()? {
                Some(fit) if !self.demand.elastic => fit,
                Some(fit) if !search.is_crowded(&fit) => search.grown(fit),
                Some(fit) if search.demand.sequences == 1 => fit,
                _ => continue,
            };
            if self.backend.shares_memory() {
                fit.snapshots = (fit.reserve + self.budget - fit.total())
                    .min(self.wanted_snapshots())
                    .max(fit.snapshots);
            }
            return Ok(Some(fit));
        }
        Ok(None)
    }

    fn whole_as_asked(&self) -> Result<Option<Fit>> {
        let (given, whole) = (self.demand.context, &Placement::default());
        let context = given.unwrap_or(self.model.context());
        let longest = self.backend.prompt_rows();
        let fast = longest.min(SHORTEST_FAST_CHUNK);
        if let Some(fit) = self.longest_chunk(context, chunks(longest, fast), whole)? {
            return Ok(Some(fit));
        }
        let shortest_context = given.unwrap_or(context.min(PAGE_TOKENS));
        let short = self.longest_chunk(shortest_context, chunks(fast, SHORTEST_CHUNK), whole)?;
        (short.map(|fit| self.longest_context(fit, context))).transpose()
    }

    /// Whether the sequences' own state has cost much of the context.
    fn is_crowded(&self, fit: &Fit) -> bool {
        let sequences = fit.capacity.sequences;
        let own = fit.inventory(self.model).resident_bytes(Capacity {
            sequences,
            pages: sequences,
        });
        fit.context < self.demand.context.unwrap_or(self.model.context())
            && own - fit.weights > fit.caches / 4
    }

    /// With more pages, in up to half of the memory that is left.
    fn grown(&self, mut fit: Fit) -> Fit {
        let inventory = fit.inventory(self.model);
        let page_bytes = inventory.caches().into_iter().map(|cache| {
            let one_page = Capacity {
                sequences: 0,
                pages: 1,
            };
            (cache.rows(one_page) * cache.row_bytes()) as u64
        });
        let (each, largest) =
            page_bytes.fold((1, 1), |(sum, most), one| (sum + one, one.max(most)));
        let spare = ((self.budget - fit.total()) / 2).min((fit.weights / 8).max(LEAST_SPARE));
        let pages = (fit.capacity.pages + (spare / each) as usize)
            .min(fit.capacity.sequences * pages_for(fit.context))
            .min((LARGEST_GROWN_CACHE / largest) as usize);
        fit.capacity.pages = fit.capacity.pages.max(pages);
        fit.caches = inventory.resident_bytes(fit.capacity) - fit.weights;
        fit
    }

    fn wanted_snapshots(&self) -> u64 {
        match self.demand.elastic {
            true => USUAL_SNAPSHOTS.max(self.weights / SNAPSHOTS_SHARE),
            false => USUAL_SNAPSHOTS,
        }
    }

    /// The memory for snapshots, and all that the budget must keep back.
    pub fn snapshots_and_reserve(&self, residence: Residence) -> (u64, u64) {
        let wanted = self.wanted_snapshots();
        let (count, program) = match residence {
            _ if !self.backend.shares_memory() => return (wanted, 0),
            Residence::Whole => (SNAPSHOTS_IF_WHOLE, 0),
            _ => (
                SNAPSHOTS_IF_SPILLED * self.demand.sequences as u64,
                PROGRAM_BYTES.min(self.weights / 16),
            ),
        };
        let snapshots = wanted.min(count * self.rings);
        (snapshots, snapshots + program)
    }

    pub fn capacity(&self, context: usize) -> Capacity {
        let sequences = self.demand.sequences;
        // Each sequence may end in a page that is partly empty.
        let pages = pages_for(self.demand.tokens.unwrap_or(context)) + sequences - 1;
        Capacity { sequences, pages }
    }

    /// All but scratch, which takes much longer to find.
    fn weigh(&self, context: usize, prompt_rows: usize, placement: &Placement) -> Fit {
        let mut fit = Fit {
            context,
            prompt_rows,
            decode_rows: self.demand.decode_rows,
            capacity: self.capacity(context),
            placement: placement.clone(),
            experts: self.experts,
            ..Fit::default()
        };
        let inventory = fit.inventory(self.model);
        let sides = inventory.hosted_ops();
        let side = |on_host: bool, placement: Placement| {
            let ops = inventory.ops.iter().zip(&sides);
            let ops = ops.filter(|(_, side)| **side == on_host);
            let part = Plan {
                ops: ops.map(|(op, _)| op.clone()).collect(),
                placement,
                ..Plan::new(inventory.shape, inventory.precision)
            };
            let weights = part.resident_bytes(NO_STATE);
            (weights, part.resident_bytes(fit.capacity) - weights)
        };
        let (device, host) = (
            side(false, placement.clone()),
            side(true, placement.of_host()),
        );
        (
            (fit.weights, fit.caches),
            (fit.hosted_weights, fit.hosted_caches),
        ) = (device, host);
        (fit.snapshots, fit.reserve) = self.snapshots_and_reserve(fit.residence());
        fit
    }

    fn with_scratch(&self, mut fit: Fit) -> Result<Fit> {
        let drafts = Kind::of_drafts(self.model, DRAWN).into_iter();
        for kind in drafts.chain([Kind::Decode(FULL), Kind::Prompt(FULL), Kind::Score]) {
            let plan = Bucket::largest(kind, self.model, &fit).plan(self.model, &fit);
            fit.scratch = fit.scratch.max(self.backend.scratch_bytes(&plan.plan)?);
        }
        Ok(fit)
    }

    pub fn measure(&self, context: usize, rows: usize, placement: &Placement) -> Result<Fit> {
        self.with_scratch(self.weigh(context, rows, placement))
    }

    pub fn attempt(
        &self,
        context: usize,
        rows: usize,
        placement: &Placement,
    ) -> Result<Option<Fit>> {
        let fits = |fit: &Fit| fit.total() <= self.budget;
        let weighed = Some(self.weigh(context, rows, placement)).filter(fits);
        let measured = weighed.map(|fit| self.with_scratch(fit)).transpose()?;
        Ok(measured.filter(fits))
    }

    /// The first of `chunks` with which `context` fits.
    pub fn longest_chunk(
        &self,
        context: usize,
        chunks: impl Iterator<Item = usize>,
        placement: &Placement,
    ) -> Result<Option<Fit>> {
        let mut attempts = chunks.map(|rows| self.attempt(context, rows, placement));
        attempts.find_map(Result::transpose).transpose()
    }

    /// Lengthens the context of `fit` by whole pages, up to `most` tokens.
    pub fn longest_context(&self, mut fit: Fit, most: usize) -> Result<Fit> {
        let mut too_many = pages_for(most) + 1;
        loop {
            let fitting = pages_for(fit.context);
            let pages = fitting.midpoint(too_many);
            if pages == fitting {
                return Ok(fit);
            }
            let context = most.min(pages * PAGE_TOKENS);
            match self.attempt(context, fit.prompt_rows, &fit.placement)? {
                Some(longer) => fit = longer,
                None => too_many = pages,
            }
        }
    }
}
