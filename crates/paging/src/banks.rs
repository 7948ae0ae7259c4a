//! Divides a budget into slots that each hold one expert.
//!
//! Layers whose experts are of one size share a bank of slots. A bank has a block of memory for
//! each array of each of an expert's three matrices, since a kernel binds one buffer for each.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use rorqual_ops::{Bytes, Error, Matrix, Plan, Result, SwiGlu, identity};

/// What reads that bypass the system's cache must be aligned to.
pub(crate) const SECTOR: usize = 4096;

/// For smaller experts, whole sectors would waste much of a slot.
const LEAST_IN_SECTORS: usize = 256 << 10;

/// The widest load of any kernel.
const LOAD: usize = 16;

/// A size for each array of the gate, up and down matrices.
type Sizes = [usize; 9];

/// One array of one expert, and its place in a slot.
#[derive(Clone, Copy, Debug)]
pub struct Part<'a> {
    pub bytes: &'a Bytes,
    /// Of the expert's three, in the order of [`SwiGlu::matrices`].
    pub matrix: usize,
    /// Of that matrix's three, in the order of [`rorqual_ops::Stored::arrays`].
    pub array: usize,
    /// An index into [`Banks::blocks`].
    pub block: usize,
    /// As far from a multiple of 16, or for a large expert of a sector, as the bytes are on the host.
    pub offset: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Bank {
    /// From one slot to the next.
    strides: Sizes,
    layers: Vec<usize>,
    /// Beyond these it has one more, which no expert gets.
    pub slots: usize,
}

#[derive(Clone, Debug)]
pub struct Banks {
    pub(crate) layers: Vec<SwiGlu>,
    pub(crate) banks: Vec<Bank>,
    pub(crate) bank_of: Vec<usize>,
    pub(crate) alignment: usize,
    /// By the identity of a layer's gate.
    numbers: HashMap<usize, usize>,
}

/// The smallest cache that `plan` can run with: room for the experts of any one layer.
pub fn least_bytes(plan: &Plan) -> u64 {
    let layers = Vec::from_iter(plan.expert_layers().into_iter().cloned());
    let all = by_size(&layers).into_iter().reduce(Bank::merge);
    all.map_or(0, |bank| bank.fewest(&layers) as u64 * bank.slot_bytes())
}

fn arrays(networks: &SwiGlu, expert: usize) -> impl Iterator<Item = &Bytes> {
    let matrices = networks.matrices().into_iter();
    matrices.flat_map(move |matrix| matrix.stack[expert].arrays())
}

fn alignment(layers: &[SwiGlu]) -> usize {
    let bytes = |layer| arrays(layer, 0).map(|array| array.len()).sum::<usize>();
    match layers.iter().all(|layer| bytes(layer) >= LEAST_IN_SECTORS) {
        true => SECTOR,
        false => LOAD,
    }
}

/// A bank with no slots yet for each size of expert, the smallest first.
fn by_size(layers: &[SwiGlu]) -> Vec<Bank> {
    let (alignment, mut banks) = (alignment(layers), Vec::<Bank>::new());
    for (number, layer) in layers.iter().enumerate() {
        let mut strides = Sizes::default();
        for expert in 0..layer.gate.stack.len() {
            let arrays = strides.iter_mut().zip(arrays(layer, expert));
            for (stride, array) in arrays.filter(|(_, array)| !array.is_empty()) {
                let skew = array.as_ptr().addr() % alignment;
                *stride = (skew + array.len())
                    .next_multiple_of(alignment)
                    .max(*stride);
            }
        }
        let bank = Bank {
            strides,
            layers: vec![number],
            slots: 0,
        };
        let alike = |other: &Bank| {
            let mut pairs = other.strides.iter().zip(&strides);
            pairs.all(|(a, b)| a.abs_diff(*b) <= alignment)
        };
        match banks.iter().position(alike) {
            Some(index) => banks[index] = banks[index].clone().merge(bank),
            None => banks.push(bank),
        }
    }
    banks.sort_by_key(Bank::slot_bytes);
    banks
}

impl Bank {
    fn slot_bytes(&self) -> u64 {
        self.strides.iter().sum::<usize>() as u64
    }

    fn counts(&self, layers: &[SwiGlu]) -> impl Iterator<Item = usize> {
        self.layers.iter().map(|&it| layers[it].gate.stack.len())
    }

    /// The slots that one layer may need, and the spare.
    fn fewest(&self, layers: &[SwiGlu]) -> usize {
        self.counts(layers).fold(0, usize::max) + 1
    }

    /// The slots for every expert, and the spare.
    fn most(&self, layers: &[SwiGlu]) -> usize {
        self.counts(layers).sum::<usize>() + 1
    }

    fn merge(mut self, other: Self) -> Self {
        self.strides = std::array::from_fn(|it| self.strides[it].max(other.strides[it]));
        self.layers.extend(other.layers);
        self
    }

    /// As banks that share `slots`, and whose blocks have at most `largest` bytes.
    fn split(self, slots: usize, layers: &[SwiGlu], largest: usize) -> Result<Vec<Self>> {
        let reach = largest / self.strides.iter().fold(1, |a, &b| b.max(a));
        let fewest = self.fewest(layers);
        if slots.min(reach) < fewest {
            let (name, bytes) = (&layers[self.layers[0]].gate.name, self.slot_bytes());
            return Err(Error::Unsupported(format!(
                "the cache of experts has room for {} of {bytes} bytes, and {name} needs {fewest}; \
                 raise --memory or use another --device",
                slots.min(reach)
            )));
        }
        let count = slots.div_ceil(reach).min(slots / fewest);
        let count = count.min(self.layers.len());
        // Neighbours go to different banks, so that one can be fetched while the other is in use.
        let piece = |index| {
            let own = self.layers.iter().copied().skip(index).step_by(count);
            let mut bank = Self {
                layers: own.collect(),
                ..self.clone()
            };
            bank.slots = (slots / count).min(reach).min(bank.most(layers)) - 1;
            bank
        };
        Ok((0..count).map(piece).collect())
    }
}

impl Banks {
    /// For the routed experts of `plan`, in `budget` bytes and blocks of at most `largest`.
    pub fn new(plan: &Plan, budget: u64, largest: usize) -> Result<Self> {
        let layers = Vec::from_iter(plan.expert_layers().into_iter().cloned());
        let mut sizes = by_size(&layers);
        // Each bank holds the same part of its experts. One that this leaves too small for a
        // layer joins the next in size.
        let slots = loop {
            let most = |bank: &Bank| bank.most(&layers) as u128;
            let bytes = |bank: &Bank| most(bank) * u128::from(bank.slot_bytes());
            let all: u128 = sizes.iter().map(bytes).sum();
            let share = |bank| (most(bank) * all.min(budget.into()) / all) as usize;
            match sizes.iter().position(|it| share(it) < it.fewest(&layers)) {
                Some(short) if sizes.len() > 1 => {
                    let bank = sizes.remove(short);
                    let next = short.min(sizes.len() - 1);
                    sizes[next] = sizes[next].clone().merge(bank);
                }
                _ => break Vec::from_iter(sizes.iter().map(share)),
            }
        };
        let (mut banks, mut bank_of) = (Vec::new(), vec![0; layers.len()]);
        for (bank, slots) in sizes.into_iter().zip(slots) {
            banks.extend(bank.split(slots, &layers, largest)?);
        }
        for (index, bank) in banks.iter().enumerate() {
            bank.layers.iter().for_each(|&layer| bank_of[layer] = index);
        }
        Ok(Self {
            numbers: layers
                .iter()
                .map(|it| identity(&it.gate))
                .zip(0..)
                .collect(),
            alignment: alignment(&layers),
            layers,
            banks,
            bank_of,
        })
    }

    /// In the order of their numbers.
    pub fn layers(&self) -> &[SwiGlu] {
        &self.layers
    }

    /// The number of the layer that has this gate.
    pub fn layer(&self, gate: &Arc<Matrix>) -> Option<usize> {
        self.numbers.get(&identity(gate)).copied()
    }

    /// The size of each block, which is 0 for an array that no expert of its bank has.
    pub fn blocks(&self) -> impl Iterator<Item = usize> {
        self.spares().map(|spare| spare.end)
    }

    /// The part of all experts that the slots hold.
    pub fn coverage(&self) -> f64 {
        let slots: usize = self.banks.iter().map(|bank| bank.slots).sum();
        let experts: usize = self.layers.iter().map(|it| it.gate.stack.len()).sum();
        slots as f64 / experts as f64
    }

    /// A slot that a layer's kernels can reach and that no expert gets.
    pub fn spare_slot(&self, layer: usize) -> usize {
        self.banks[self.bank_of[layer]].slots
    }

    /// For each of [`Self::blocks`], the bytes of that slot.
    pub fn spares(&self) -> impl Iterator<Item = Range<usize>> {
        let spares = |bank: &Bank| {
            bank.strides
                .map(|it| it * bank.slots..it * (bank.slots + 1))
        };
        self.banks.iter().flat_map(spares)
    }

    /// The arrays of an expert that are not empty, as they would lie in a slot.
    pub fn parts(
        &self,
        layer: usize,
        expert: usize,
        slot: usize,
    ) -> impl Iterator<Item = Part<'_>> {
        let (bank, alignment) = (self.bank_of[layer], self.alignment);
        let strides = self.banks[bank].strides;
        let arrays = arrays(&self.layers[layer], expert).enumerate();
        let arrays = arrays.filter(|(_, bytes)| !bytes.is_empty());
        arrays.map(move |(index, bytes)| Part {
            bytes,
            matrix: index / 3,
            array: index % 3,
            block: bank * strides.len() + index,
            offset: slot * strides[index] + bytes.as_ptr().addr() % alignment,
        })
    }
}
