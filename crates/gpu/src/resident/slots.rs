//! The blocks of a cache of routed experts.

use rorqual_kernels::Place;
use rorqual_kernels::packing::Layout;
use rorqual_kernels::weights::{Directory, REACH};
use rorqual_ops::{Plan, Result, SwiGlu};
use rorqual_paging::Banks;

use super::inventory::{Inventory, Role};
use super::{ALIGNMENT, Resident};
use crate::device::{Address, Device};
use crate::transfer::{self, Parcel};

pub(super) struct Paged {
    banks: Banks,
    /// For each of the banks' blocks that is not empty.
    blocks: Vec<Option<Place>>,
    /// For each layer: the entries of gate, then of up, then of down.
    directories: Vec<Place>,
}

/// The banks for a plan's routed experts, if they are paged.
pub fn banks(plan: &Plan, device: &dyn Device) -> Result<Option<Banks>> {
    let largest = device.largest_allocation().min(REACH) - ALIGNMENT;
    let paging = plan.placement.paging.filter(|_| plan.expert_bytes() > 0);
    (paging.map(|paging| Banks::new(plan, paging.cache_bytes, largest))).transpose()
}

impl Inventory {
    pub(super) fn add_banks(&mut self, banks: Banks) {
        let mut block = |bytes| (bytes > 0).then(|| self.block(bytes, "experts", Role::Slots));
        let blocks = Vec::from_iter(banks.blocks().map(&mut block));
        let mut directories = Vec::new();
        for (layer, networks) in banks.layers().iter().enumerate() {
            let count = networks.gate.stack.len();
            let each = count * size_of::<[u32; 4]>();
            let place = self.block(3 * each, &networks.gate.name, Role::Weights);
            directories.push(place);
            // Slots are whole multiples of the widest load apart, so the first stands for all.
            let parts = Vec::from_iter((0..count).flat_map(|it| banks.parts(layer, it, 0)));
            for (index, matrix) in networks.matrices().into_iter().enumerate() {
                let own = [0, 1, 2].map(|array| {
                    let parts = parts.iter();
                    parts.filter(move |part| (part.matrix, part.array) == (index, array))
                });
                let arrays = own.clone().map(|mut parts| blocks[parts.next()?.block]);
                let layout = Layout::stored(own.map(|parts| parts.map(|part| part.offset)));
                let directory = Directory {
                    place: place.advanced(index * each),
                    joined: false,
                };
                self.place_run(
                    std::slice::from_ref(matrix),
                    layout,
                    arrays,
                    Some(directory),
                );
            }
        }
        self.paged = Some(Paged {
            banks,
            blocks,
            directories,
        });
    }

    pub fn banks(&self) -> Option<&Banks> {
        self.paged.as_ref().map(|paged| &paged.banks)
    }

    /// The number of a layer whose experts are paged.
    pub fn paged_layer(&self, networks: &SwiGlu) -> Option<usize> {
        self.banks()?.layer(&networks.gate)
    }

    /// Of a layer that [`Self::paged_layer`] has numbered.
    pub fn directory(&self, layer: usize) -> Place {
        self.paged.as_ref().expect("a layer is paged").directories[layer]
    }
}

impl Resident {
    /// Where each of [`Banks::blocks`] starts, unless it is empty.
    pub fn slot_blocks(&self) -> Vec<Option<Address>> {
        let blocks = self.inventory.paged.iter().flat_map(|paged| &paged.blocks);
        blocks
            .map(|it| it.map(|place| self.address(place)))
            .collect()
    }

    /// In every format, an expert whose bytes are all zero gives zeros.
    pub(super) fn clear_spare_slots(&self, device: &mut dyn Device) -> Result<()> {
        let Some(banks) = self.inventory.banks() else {
            return Ok(());
        };
        let zeros = vec![0; banks.spares().fold(0, |most, spare| spare.len().max(most))];
        let blocks = self.slot_blocks().into_iter().zip(banks.spares());
        let blocks = blocks.filter_map(|(block, spare)| Some((block?, spare)));
        let parcels = blocks.flat_map(|(block, spare)| {
            Parcel::copying(&zeros[..spare.len()], block.advanced(spare.start))
        });
        transfer::send(device, parcels, &|_| {})
    }
}
