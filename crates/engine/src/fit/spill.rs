//! Places a model that its device cannot hold whole, or refuses it.
//!
//! Dense weights, caches and scratch come first, and routed experts get what is left. If that is
//! less than one layer's, the CPU takes all experts, and as few of the first layers as it must.

use std::collections::BTreeSet;
use std::iter::successors;
use std::sync::Arc;

use rorqual_ops::{ExpertSource, PAGE_TOKENS, Paging, Placement, SwiGlu, dense_groups, identity};

use super::search::{SHORTEST_FAST_CHUNK, Search, chunks};
use super::{Fit, Residence};
use crate::plans::SHORTEST_CHUNK;
use crate::{Error, Result};

/// The default context is shorter than this only if nothing else fits.
const LEAST_CONTEXT: usize = 2048;

/// The caches of a useful context may take the spare memory divided by this.
const USEFUL_SHARE: u64 = 3;

/// The same for a longer context, and for what a server's sequences keep of their own.
const LUXURY_SHARE: u64 = 16;

/// A paged model's chunk may be this many times the device's usual one, up to so many rows, while
/// its scratch is at most the cache of experts divided by the share.
const CHUNK_GROWTH: usize = 4;
const LONGEST_CHUNK: usize = 8192;
const GROWN_SCRATCH_SHARE: u64 = 6;

/// Where layers are hosted, scratch may take the budget divided by this.
const SCRATCH_SHARE: u64 = 4;

/// The host's available memory divided by this is left to other programs, so that none swaps.
const HEADROOM_SHARE: u64 = 10;

fn less_headroom(available: u64) -> u64 {
    available - available / HEADROOM_SHARE
}

/// A device's buffers may be too small for one layer's experts or for a long chunk, whatever its
/// memory. Another placement may still do.
fn if_supported<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::Backend(rorqual_ops::Error::Unsupported(cause))) => {
            tracing::debug!("passing over a placement: {cause}");
            Ok(None)
        }
        result => result.map(Some),
    }
}

impl Search<'_> {
    /// A useful context, if that leaves three quarters of the experts on the device.
    pub fn paging_a_few(mut self) -> Result<Option<Fit>> {
        if self.experts == 0 {
            return Ok(None);
        }
        let context = self.useful_context().next_power_of_two();
        self.demand.context = Some(context.min(self.model.context()));
        let pays = |paging: Paging| paging.cache_bytes >= self.experts / 4 * 3;
        Ok((self.spilled()?).filter(|fit| fit.placement.paging.is_some_and(pays)))
    }

    pub fn spilled(self) -> Result<Option<Fit>> {
        for search in self.filling().narrowing().filter(Self::has_few_sequences) {
            // The CPU's help comes before a context that is of little use.
            let contexts = search.contexts().into_iter();
            let (ample, cramped): (Vec<_>, _) = contexts.partition(|&it| it >= LEAST_CONTEXT);
            for contexts in [ample, cramped] {
                let paged = contexts.iter().map(|&context| search.paged(context));
                let needed = contexts.iter().filter(|&&it| !search.is_luxury(it));
                let hosted = needed.map(|&context| search.hosted(context));
                if let Some(found) = paged.chain(hosted).find_map(Result::transpose) {
                    return found.map(Some);
                }
            }
        }
        Ok(None)
    }

    /// A cache of experts fills its budget, so by default that leaves headroom in shared memory.
    fn filling(mut self) -> Self {
        if self.backend.shares_memory() && self.demand.memory.is_none() {
            let available = self.demand.host_memory;
            let available = available.unwrap_or_else(|| self.backend.memory());
            self.budget = self.budget.min(less_headroom(available));
        }
        self
    }

    /// The memory that caches compete for: with the experts, or else with dense layers.
    fn spare(&self) -> u64 {
        let left = self.budget.saturating_sub(self.weights - self.experts);
        match self.experts > 0 && left > self.least_cache {
            true => left,
            false => self.budget,
        }
    }

    fn has_few_sequences(&self) -> bool {
        let sequences = self.demand.sequences as u64;
        let (snapshots, reserve) = self.snapshots_and_reserve(Residence::Paged);
        let own = sequences * (self.rings + self.page) + snapshots.min(reserve);
        !self.demand.elastic || sequences == 1 || own <= self.spare() / LUXURY_SHARE
    }

    /// Those to try, the longest first.
    fn contexts(&self) -> Vec<usize> {
        if let Some(given) = self.demand.context {
            return vec![given];
        }
        let shorter = |&it: &usize| (it > PAGE_TOKENS).then(|| it.next_power_of_two() / 2);
        let affordable = |&context: &usize| {
            let share = match self.is_luxury(context) {
                true => LUXURY_SHARE,
                false => USEFUL_SHARE,
            };
            let bytes = self.capacity(context).pages as u64 * self.page;
            context <= LEAST_CONTEXT || bytes <= self.spare() / share
        };
        let all = successors(Some(self.model.context()), shorter);
        all.filter(affordable).collect()
    }

    fn is_luxury(&self, context: usize) -> bool {
        context > self.useful_context().next_power_of_two()
    }

    /// What the host can give to work that the device hands it, if the device does.
    fn host_room(&self) -> Option<u64> {
        let room = less_headroom(self.demand.host_memory?) + self.in_tmpfs;
        match (self.backend.shares_memory(), self.demand.memory) {
            (false, _) => Some(room),
            (true, None) => Some(room.saturating_sub(self.budget)),
            // The budget is for all that the program takes.
            (true, Some(_)) => None,
        }
    }

    /// With the smallest cache of experts.
    fn least_paging(&self) -> Placement {
        let cpu_percent = self.demand.host_memory.and(self.demand.cpu_percent);
        let host_holds = !self.backend.shares_memory() && self.host_room() >= Some(self.experts);
        let paging = Paging {
            cache_bytes: self.least_cache,
            source: match host_holds || cpu_percent.is_some_and(|percent| percent > 0) {
                true => ExpertSource::Memory { cpu_percent },
                false => ExpertSource::Disk,
            },
        };
        Placement {
            paging: (self.experts > 0).then_some(paging),
            ..Placement::default()
        }
    }

    /// Each chunk of a prompt streams the experts again, so the chunk comes before the cache.
    fn paged(&self, context: usize) -> Result<Option<Fit>> {
        let (placement, longest) = (self.least_paging(), self.backend.prompt_rows());
        let Some(mut paging) = placement.paging else {
            return Ok(None);
        };
        // A context beyond need must cost neither the chunk nor the room to stream one layer's
        // experts while another's are in use.
        let (shortest, least_spare) = match self.is_luxury(context) {
            true => (longest, self.least_cache),
            false => (SHORTEST_CHUNK, 0),
        };
        let fit = self.longest_chunk(context, chunks(longest, shortest), &placement);
        let fit = if_supported(fit)?.flatten();
        let fit = fit.map(|fit| self.with_grown_chunk(fit)).transpose()?;
        Ok(fit.and_then(|mut fit| {
            let spare = self.budget - fit.total();
            paging.cache_bytes += spare;
            (fit.weights, fit.placement.paging) = (fit.weights + spare, Some(paging));
            (spare >= least_spare).then_some(fit)
        }))
    }

    fn with_grown_chunk(&self, fit: Fit) -> Result<Fit> {
        let longest = (CHUNK_GROWTH * self.backend.prompt_rows())
            .min(LONGEST_CHUNK)
            .min(fit.context.next_power_of_two());
        for rows in chunks(longest, fit.prompt_rows).filter(|&rows| rows > fit.prompt_rows) {
            let grown = if_supported(self.attempt(fit.context, rows, &fit.placement))?.flatten();
            let cache = |grown: &Fit| self.least_cache + self.budget - grown.total();
            if let Some(grown) = grown.filter(|it| it.scratch <= cache(it) / GROWN_SCRATCH_SHARE) {
                return Ok(grown);
            }
        }
        Ok(fit)
    }

    fn hosted(&self, context: usize) -> Result<Option<Fit>> {
        let least = self.weights - self.experts + self.least_cache;
        let room = self.host_room();
        let Some(room) = room.filter(|room| room.saturating_add(self.budget) >= least) else {
            return Ok(None);
        };
        let longest = self.backend.prompt_rows().min(SHORTEST_FAST_CHUNK);
        for paged in [false, true] {
            let cuts = Cuts::new(self, paged);
            for rows in chunks(longest, SHORTEST_CHUNK) {
                let Some(mut fit) = self.hosting_least(context, rows, &cuts)? else {
                    continue;
                };
                if fit.scratch > self.budget / SCRATCH_SHARE && rows > SHORTEST_CHUNK {
                    continue;
                }
                let Some(spare) = room.checked_sub(host_bytes(&fit)) else {
                    break;
                };
                if let Some(paging) = &mut fit.placement.hosted_paging {
                    // A cache takes memory of its own, even for a file that is there already.
                    let spare = spare.saturating_sub(self.in_tmpfs);
                    paging.cache_bytes += spare;
                    fit.hosted_weights += spare;
                }
                return Ok(Some(fit));
            }
        }
        Ok(None)
    }

    /// The first cut with which the device fits.
    fn hosting_least(&self, context: usize, rows: usize, cuts: &Cuts) -> Result<Option<Fit>> {
        let (mut first, mut enough) = (0, cuts.last());
        let mut found = self.attempt(context, rows, &cuts.at(enough))?;
        while found.is_some() && first < enough {
            let cut = first.midpoint(enough);
            match self.attempt(context, rows, &cuts.at(cut))? {
                Some(fit) => (found, enough) = (Some(fit), cut),
                None => first = cut + 1,
            }
        }
        Ok(found)
    }

    /// Names the least memory with which the device would run the model.
    pub fn refusal(self) -> Result<Error> {
        let whole = self.narrowing().last().unwrap_or(self);
        let (spilling, given) = (whole.filling(), self.demand.context);
        let context = given.unwrap_or(self.model.context().min(PAGE_TOKENS));
        let rows = self.backend.prompt_rows().min(SHORTEST_CHUNK);
        let measure = |way: Placement| if_supported(spilling.measure(context, rows, &way));
        let (cuts, mut host) = (Cuts::new(&spilling, true), spilling.host_room());
        let mut hosted = host.map_or(Ok(None), |_| measure(cuts.at(cuts.last())))?;
        hosted.take_if(|fit| Some(host_bytes(fit)) > host);
        // Only a host that is itself short is a cause.
        host.take_if(|room| *room == 0 || hosted.is_some());

        let (mut search, mut needs) = (whole, whole.measure(context, rows, &Placement::default())?);
        for fit in measure(spilling.least_paging())?.into_iter().chain(hosted) {
            if fit.total() < needs.total() {
                (search, needs) = (spilling, fit);
            }
        }
        let more = match self.demand.memory {
            Some(_) => format!("raise --memory to {}M", needs.total().div_ceil(1 << 20)),
            None => "free some memory or choose another --device".into(),
        };
        let shortest = context.min(PAGE_TOKENS);
        let less = match search.attempt(shortest, rows, &needs.placement)? {
            Some(short) => {
                let longest = search.longest_context(short, context)?.context;
                format!("keep the input and --context within {longest} tokens")
            }
            None if spilling.hosted(shortest)?.is_some() => "use a shorter --context".into(),
            None => "use a smaller model or quantisation".into(),
        };
        Ok(Error::DoesNotFit {
            device: self.backend.name(),
            needs: Box::new(needs),
            budget: search.budget,
            host,
            remedy: format!("{more}, or {less}"),
        })
    }
}

/// What the CPU needs beside a GPU. Its scratch is much like the GPU's, and snapshots come out of
/// the headroom.
fn host_bytes(fit: &Fit) -> u64 {
    fit.hosted_weights + fit.hosted_caches + fit.scratch
}

/// The ways to part a model between the CPU, which has all routed experts, and a GPU.
struct Cuts {
    experts: Vec<usize>,
    groups: Vec<BTreeSet<usize>>,
    paging: Option<Paging>,
}

impl Cuts {
    fn new(search: &Search, paged: bool) -> Self {
        let inventory = search.model.inventory(search.model.context());
        let experts = inventory.expert_layers().into_iter();
        Self {
            experts: experts.flat_map(SwiGlu::matrices).map(identity).collect(),
            groups: dense_groups(&inventory),
            paging: (paged && search.experts > 0).then_some(Paging {
                cache_bytes: search.least_cache,
                source: ExpertSource::Disk,
            }),
        }
    }

    /// The GPU keeps at least the last group.
    fn last(&self) -> usize {
        self.groups.len() - 1
    }

    /// With the first `cut` groups of dense weights and caches on the CPU.
    fn at(&self, cut: usize) -> Placement {
        let hosted = self.groups[..cut].iter().flatten().chain(&self.experts);
        Placement {
            paging: None,
            hosted: Arc::new(hosted.copied().collect()),
            hosted_paging: self.paging,
        }
    }
}
