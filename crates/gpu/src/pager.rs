//! The host's work in a step with paged experts: it brings each layer the experts that it chose.
//!
//! Kernels find an expert through a directory, so ids, and with them the order of every sum, are
//! those of a resident model. An expert of the CPU's share is listed at a slot of zeros.

mod share;
mod supply;

use std::sync::Mutex;

use rorqual_kernels::Place;
use rorqual_kernels::weights::Directory;
use rorqual_ops::{Backend, ExpertShare, Phase, Plan, Result, Traffic};
pub use share::Assistant;
use supply::Supply;

use crate::device::{Address, Device};
use crate::lower::{Errand, Floats, Pause};
use crate::resident::Resident;
use crate::transfer;

/// A step that is under way.
pub struct Running<'a> {
    pub device: &'a mut dyn Device,
    pub resident: &'a Resident,
    pub plan: &'a Plan,
    pub rows: usize,
    pub address: &'a dyn Fn(Place) -> Address,
}

pub struct Pager {
    supply: Supply,
    /// What the device has of each layer: the entries for gate, then for up, then for down.
    directories: Vec<Vec<[u32; 4]>>,
    /// The rows that the last fetch read, with no padding: ids, and then any of the input, the
    /// weights and the forecast.
    seen: [Vec<u32>; 4],
    received: Vec<u8>,
    sums: Vec<f32>,
    /// The lock is never taken: it only lets threads that lower plans share the GPU.
    assistant: Option<Mutex<Box<dyn Backend>>>,
}

impl Pager {
    /// `None` unless `resident` has a cache of experts.
    pub fn new(
        device: &mut dyn Device,
        resident: &Resident,
        plan: &Plan,
        assistant: Option<Assistant>,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Option<Self>> {
        let (Some(paging), Some(banks)) = (plan.placement.paging, resident.inventory.banks())
        else {
            return Ok(None);
        };
        let mut supply = Supply::new(device, resident, banks, paging, progress)?;
        let assistant = supply.choose_share(device, plan, paging, assistant)?;
        // No true entry is all ones, so each is sent before its first use.
        let unlisted = |count| vec![[u32::MAX; 4]; 3 * count];
        let counts = banks.layers().iter().map(|layer| layer.gate.stack.len());
        Ok(Some(Self {
            supply,
            directories: counts.map(unlisted).collect(),
            seen: Default::default(),
            received: Vec::new(),
            sums: Vec::new(),
            assistant: assistant.map(Mutex::new),
        }))
    }

    pub fn traffic(&self) -> Traffic {
        self.supply.slots().traffic()
    }

    pub fn cpu_percent(&self) -> u8 {
        self.supply.slots().cpu_percent()
    }

    pub fn begin_step(&mut self, phase: Phase, rows: usize) -> Result<()> {
        self.supply.begin_step(phase, rows)
    }

    /// What can be done for a pause while the launches before it still run.
    pub fn look_ahead(&mut self, step: &mut Running, pause: &Pause) -> Result<()> {
        let Errand::Fetch { experts, .. } = pause.errand else {
            return Ok(());
        };
        let choices = step.rows.min(pause.room) * experts.width;
        self.supply.stream(step.device, pause.layer, choices)
    }

    /// Does a pause's errand. The launches before it must have been started.
    pub fn attend(&mut self, step: &mut Running, pause: &Pause) -> Result<()> {
        let (layer, rows) = (pause.layer, step.rows.min(pause.room));
        match pause.errand {
            Errand::Fetch {
                experts,
                forecast,
                share,
            } => {
                let [input, weights] = share.map_or([None; 2], |share| share.map(Some));
                let wanted = [Some(experts), input, weights, forecast.map(|it| it.1)];
                self.read(step, wanted, rows)?;
                let [ids, .., likely] = &self.seen;
                let forecast = forecast.map(|(later, _)| (later, &likely[..]));
                self.supply.require(step.device, layer, ids, forecast)?;
                self.list(step, layer, share.is_some())
            }
            Errand::Assist { sums } => {
                let (slots, [experts, input, weights, _]) = (self.supply.slots(), &self.seen);
                let share = ExpertShare {
                    networks: &slots.banks().layers()[layer],
                    precision: step.plan.precision,
                    input: bytemuck::cast_slice(input),
                    experts,
                    weights: bytemuck::cast_slice(weights),
                    first: slots.first_on_cpu(layer),
                };
                self.sums.resize(rows * sums.width, 0.0);
                let assistant = self.assistant.as_mut().expect("only then is there a share");
                let assistant = assistant.get_mut().expect("it has no holder");
                assistant.assist(&share, &mut self.sums)?;
                let to = (step.address)(sums.place);
                transfer::upload(step.device, to, bytemuck::cast_slice(&self.sums))
            }
        }
    }

    /// Waits for the device, and fills `seen`.
    fn read(&mut self, step: &mut Running, wanted: [Option<Floats>; 4], rows: usize) -> Result<()> {
        let size = |buffer: Floats| 4 * ((rows - 1) * buffer.stride + buffer.width);
        let run = |buffer: Floats| ((step.address)(buffer.place), size(buffer));
        self.received.clear();
        transfer::receive(
            step.device,
            wanted.into_iter().flatten().map(run),
            |bytes| {
                self.received.extend_from_slice(bytes);
            },
        )?;
        let mut received = &self.received[..];
        for (seen, buffer) in self.seen.iter_mut().zip(wanted) {
            let Some(buffer) = buffer else { continue };
            let own = received.split_off(..size(buffer)).expect("all has come");
            seen.resize(rows * buffer.width, 0);
            let rows = seen.chunks_exact_mut(buffer.width);
            for (row, padded) in rows.zip(own.chunks(4 * buffer.stride)) {
                bytemuck::cast_slice_mut(row).copy_from_slice(&padded[..4 * buffer.width]);
            }
        }
        Ok(())
    }

    /// Brings a layer's directory up to date for the ids in `seen`.
    fn list(&mut self, step: &mut Running, layer: usize, assisted: bool) -> Result<()> {
        let (slots, directory) = (self.supply.slots(), &mut self.directories[layer]);
        let (count, mut changed) = (directory.len() / 3, false);
        let mut chosen = vec![false; count];
        (self.seen[0].iter()).for_each(|&id| chosen[(id as usize).min(count - 1)] = true);
        for expert in (0..count).filter(|&expert| chosen[expert]) {
            let slot = match assisted && expert >= slots.first_on_cpu(layer) {
                true => slots.banks().spare_slot(layer),
                false => slots.slot(layer, expert).expect("it was required"),
            };
            let mut starts = [[0; 3]; 3];
            for part in slots.banks().parts(layer, expert, slot) {
                starts[part.matrix][part.array] = part.offset;
            }
            for (matrix, entry) in starts.map(Directory::entry).into_iter().enumerate() {
                let listed = &mut directory[matrix * count + expert];
                changed |= std::mem::replace(listed, entry) != entry;
            }
        }
        if !changed {
            return Ok(());
        }
        let to = (step.resident).address(step.resident.inventory.directory(layer));
        transfer::upload(step.device, to, bytemuck::cast_slice(directory))
            .inspect_err(|_| directory.fill([u32::MAX; 4]))
    }
}

#[cfg(test)]
mod tests;
