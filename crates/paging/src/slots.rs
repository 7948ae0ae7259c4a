//! Decides which expert has each slot: those that were used most, and most lately, stay.

use rorqual_ops::{Phase, Traffic};

use crate::{Banks, Part};

/// Tokens after which a use counts half. A whole step counts as no more tokens than this.
const HALF_LIFE: f32 = 64.0;

/// A prompt with this many choices for each of a layer's experts will need nearly all of them.
const CHOICES_FOR_ALL: usize = 4;

/// An expert that has been given a slot, and has yet to be copied there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fetch {
    pub layer: usize,
    pub expert: usize,
    pub slot: usize,
}

#[derive(Clone, Copy, Default)]
struct Expert {
    slot: Option<usize>,
    uses: f32,
    /// The last turn in which it was required or foreseen. It keeps its slot through that turn.
    turn: u64,
    /// Whether it was fetched ahead, and has not been required since.
    foreseen: bool,
}

/// Each call of [`Slots::require`] begins a turn, and ends the use of the last turn's experts.
pub struct Slots {
    banks: Banks,
    /// By layer.
    experts: Vec<Vec<Expert>>,
    /// By bank: the layer and the expert in each slot.
    holders: Vec<Vec<Option<(usize, usize)>>>,
    cpu_percent: u8,
    phase: Phase,
    /// What a use adds, in this step.
    weight: f32,
    turn: u64,
    traffic: Traffic,
}

impl Slots {
    /// All are empty. In decode, the last `cpu_percent` of each layer's experts need none.
    pub fn new(banks: Banks, cpu_percent: u8) -> Self {
        let experts = banks.layers.iter().map(|layer| layer.gate.stack.len());
        Self {
            experts: experts.map(|n| vec![Expert::default(); n]).collect(),
            holders: banks.banks.iter().map(|it| vec![None; it.slots]).collect(),
            banks,
            cpu_percent: cpu_percent.min(100),
            phase: Phase::Decode,
            weight: 1.0,
            turn: 1,
            traffic: Traffic::default(),
        }
    }

    pub fn banks(&self) -> &Banks {
        &self.banks
    }

    pub fn traffic(&self) -> Traffic {
        self.traffic
    }

    pub fn cpu_percent(&self) -> u8 {
        self.cpu_percent
    }

    /// The first of a layer's experts that the CPU computes in decode.
    pub fn first_on_cpu(&self, layer: usize) -> usize {
        let count = self.experts[layer].len();
        count - count * usize::from(self.cpu_percent) / 100
    }

    /// Where an expert is, or is being copied to.
    pub fn slot(&self, layer: usize, expert: usize) -> Option<usize> {
        self.experts[layer][expert].slot
    }

    /// Where an expert is, if this turn has required it.
    pub(crate) fn required_slot(&self, layer: usize, expert: usize) -> Option<usize> {
        let expert = self.experts[layer][expert];
        expert
            .slot
            .filter(|_| expert.turn == self.turn && !expert.foreseen)
    }

    pub fn parts(&self, fetch: Fetch) -> impl Iterator<Item = Part<'_>> {
        self.banks.parts(fetch.layer, fetch.expert, fetch.slot)
    }

    pub fn begin_step(&mut self, phase: Phase, rows: usize) {
        let tokens = HALF_LIFE.min(rows as f32);
        let decay = (-tokens / HALF_LIFE).exp2();
        for expert in self.experts.iter_mut().flatten() {
            // The floor keeps the products out of the slow subnormal range.
            expert.uses = (expert.uses * decay).max(1e-20);
        }
        (self.phase, self.weight) = (phase, tokens / rows as f32);
    }

    /// Gives a slot to each expert that a layer's rows have chosen. As in the kernels, an id out of
    /// range stands for the last.
    pub fn require(&mut self, layer: usize, ids: &[u32]) -> Vec<Fetch> {
        self.turn += 1;
        let (first_on_cpu, mut missing) = (self.first_on_cpu(layer), Vec::new());
        let experts = &mut self.experts[layer];
        let last = experts.len() - 1;
        for id in ids.iter().map(|&id| last.min(id as usize)) {
            let expert = &mut experts[id];
            if id < first_on_cpu {
                expert.uses += self.weight;
            }
            if std::mem::replace(&mut expert.turn, self.turn) == self.turn {
                continue;
            }
            match (expert.slot, std::mem::take(&mut expert.foreseen)) {
                _ if id >= first_on_cpu && self.phase == Phase::Decode => self.traffic.on_cpu += 1,
                (Some(_), false) => self.traffic.hits += 1,
                (Some(_), true) => self.traffic.foreseen += 1,
                (None, _) => missing.push(id),
            }
        }
        self.traffic.misses += missing.len() as u64;
        let fetches = self.assign(layer, missing);
        debug_assert!(
            self.experts[layer][..first_on_cpu]
                .iter()
                .all(|expert| { expert.turn < self.turn || expert.slot.is_some() })
        );
        fetches
    }

    /// Gives slots to as many of a later layer's likely experts as this turn's leave room for.
    pub fn foresee(&mut self, layer: usize, ids: &[u32]) -> Vec<Fetch> {
        let mut missing = Vec::new();
        for &id in ids {
            if let Some(expert) = self.experts[layer].get_mut(id as usize)
                && std::mem::replace(&mut expert.turn, self.turn) != self.turn
                && expert.slot.is_none()
            {
                missing.push(id as usize);
            }
        }
        let fetches = self.assign(layer, missing);
        for fetch in &fetches {
            self.experts[layer][fetch.expert].foreseen = true;
        }
        fetches
    }

    /// As [`Self::foresee`] with every id, if this step makes so many `choices` that it pays.
    pub fn foresee_all(&mut self, layer: usize, choices: usize) -> Vec<Fetch> {
        let count = self.experts[layer].len();
        match self.phase == Phase::Prompt && choices >= CHOICES_FOR_ALL * count {
            true => self.foresee(layer, &Vec::from_iter(0..count as u32)),
            false => Vec::new(),
        }
    }

    /// Notes bytes that have been copied to a slot.
    pub fn count_read(&mut self, bytes: u64) {
        self.traffic.bytes_read += bytes;
    }

    /// Empties the slot of an expert that did not arrive whole.
    pub fn forget(&mut self, fetch: Fetch) {
        self.holders[self.banks.bank_of[fetch.layer]][fetch.slot] = None;
        self.experts[fetch.layer][fetch.expert].slot = None;
    }

    fn assign(&mut self, layer: usize, mut missing: Vec<usize>) -> Vec<Fetch> {
        if missing.is_empty() {
            return Vec::new();
        }
        let holders = &mut self.holders[self.banks.bank_of[layer]];
        let worth = |(slot, holder): (usize, &Option<(usize, usize)>)| {
            let Some((its_layer, id)) = *holder else {
                return Some((0, 0, slot));
            };
            let expert = self.experts[its_layer][id];
            // A prompt is about to need most experts of the layers that it has not reached.
            let awaited = self.phase == Phase::Prompt && its_layer > layer;
            (expert.turn != self.turn).then(|| (1 + u8::from(awaited), expert.uses.to_bits(), slot))
        };
        let mut victims = Vec::from_iter(holders.iter().enumerate().filter_map(worth));
        if victims.len() > missing.len() {
            victims.select_nth_unstable(missing.len());
        }
        // Files are read fastest in order.
        missing.truncate(victims.len());
        missing.sort_unstable();
        let give = |(expert, (.., slot)): (usize, (u8, u32, usize))| {
            if let Some((its_layer, id)) = holders[slot].replace((layer, expert)) {
                self.experts[its_layer][id].slot = None;
            }
            self.experts[layer][expert].slot = Some(slot);
            Fetch {
                layer,
                expert,
                slot,
            }
        };
        missing.into_iter().zip(victims).map(give).collect()
    }
}
