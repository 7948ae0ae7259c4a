//! The [`Backend`] over any [`Device`].

use std::time::{Duration, Instant};

use rorqual_kernels::step::{self, StepArg};
use rorqual_kernels::{Launch, Place, Profile, rows};
use rorqual_ops::{
    Backend, Buffer, Capacity, Error, KernelTime, Op, Outcome, PAGE_TOKENS, Phase, Plan, Precision,
    Prepared, Result, Shape, Span, Step,
};

use crate::device::{Address, Allocation, Device, Dispatch, Pipeline, Recording};
use crate::lower::{Lowered, lower, too_large};
use crate::pipelines::Pipelines;
use crate::program::Program;
use crate::resident::{Inventory, Resident};
use crate::{Adapter, Api, cuda, transfer, vulkan};

/// Left to the driver, for compiled kernels and recordings.
const RESERVE_BYTES: u64 = 512 << 20;

pub struct Gpu {
    adapter: Adapter,
    device: Box<dyn Device>,
    profile: Profile,
    pipelines: Pipelines,
    slabs: Vec<Allocation>,
    resident: Resident,
    /// Shared by all plans, with its size.
    scratch: Option<(Allocation, usize)>,
    plans: Vec<Ready>,
    /// The step being uploaded, kept for its capacity.
    words: Vec<u32>,
}

struct Ready {
    program: Program,
    pipelines: Vec<Pipeline>,
    /// Dropped when scratch memory moves, and made again on the next use.
    recording: Option<Recording>,
}

impl Gpu {
    pub fn open(adapter: &Adapter) -> Result<Self> {
        let device: Box<dyn Device> = match adapter.api {
            Api::Cuda => Box::new(cuda::Cuda::open(adapter.index)?),
            Api::Vulkan => Box::new(vulkan::Vulkan::open(adapter.index)?),
        };
        Ok(Self {
            adapter: adapter.clone(),
            profile: device.profile(),
            pipelines: Pipelines::new(&*device),
            device,
            slabs: Vec::new(),
            resident: Resident::default(),
            scratch: None,
            plans: Vec::new(),
            words: Vec::new(),
        })
    }

    /// Sizes kernels as for an Apple GPU, as far as this device can run them: at its own plane
    /// width and matrix tile.
    pub fn with_apple_profile(mut self) -> Self {
        self.profile = Profile {
            plane: self.profile.plane,
            matrix_unit: self.profile.matrix_unit,
            ..Profile::APPLE
        };
        self
    }

    fn ready(&self, plan: Prepared) -> Result<&Ready> {
        let unknown = || Error::Invalid(format!("{plan:?} was not prepared since the last load"));
        self.plans.get(plan.0).ok_or_else(unknown)
    }

    fn add(&mut self, program: Program) -> Result<Prepared> {
        let pipelines = self
            .pipelines
            .get(&*self.device, &program.lowered.launches)?;
        let bytes = program.scratch_bytes();
        if bytes > self.device.largest_allocation() {
            return Err(too_large(&program.plan));
        }
        if self.scratch.is_none_or(|(_, size)| size < bytes) {
            self.release_scratch()?;
            self.scratch = Some((self.device.allocate(bytes)?, bytes));
        }
        self.plans.push(Ready {
            program,
            pipelines,
            recording: None,
        });
        let prepared = Prepared(self.plans.len() - 1);
        self.recording(prepared)?;
        Ok(prepared)
    }

    /// Prepares launches of the caller's own, over the buffers of a plan with no operations.
    fn prepare_launches(
        &mut self,
        plan: Plan,
        launches: impl FnOnce(&Lowered, StepArg) -> Vec<Launch>,
    ) -> Result<Prepared> {
        let mut lowered = lower(&plan, &self.resident.inventory, self.profile)?;
        lowered.launches = launches(
            &lowered,
            StepArg::new(lowered.step, plan.shape.rows, self.profile),
        );
        self.add(Program::new(plan, lowered))
    }

    /// Runs those on at most a page of rows. They must not touch a cache.
    fn run_launches(&mut self, plan: Prepared, rows: usize) -> Result<Outcome> {
        self.run_unchecked(
            plan,
            &[Span {
                slot: 0,
                pages: &[0],
                position: 0,
                tokens: &vec![0; rows],
            }],
        )
    }

    fn run_unchecked(&mut self, plan: Prepared, spans: &Step) -> Result<Outcome> {
        let address = self.encode(plan, spans)?;
        let recording = self.recording(plan)?;
        let plan = &self.plans[plan.0].program.plan;
        let rows: usize = spans.iter().map(|span| span.tokens.len()).sum();
        let picked = plan.ops.iter().rev().find_map(|op| match op {
            Op::Pick(pick) => Some(plan.rows(pick.logits).min(rows)),
            _ => None,
        });
        let reply = self.device.run(
            recording,
            address,
            &self.words,
            step::outcome_words(plan.shape.rows),
        )?;
        let (faults, picks) = reply.split_at(plan.shape.rows);
        Ok(Outcome {
            picks: picks[..picked.unwrap_or(0)].to_vec(),
            faults: faults[..rows].iter().map(|&flag| flag != 0).collect(),
        })
    }

    fn release_scratch(&mut self) -> Result<()> {
        for recording in self
            .plans
            .iter_mut()
            .filter_map(|ready| ready.recording.take())
        {
            self.device.discard(recording);
        }
        self.scratch
            .take()
            .map_or(Ok(()), |(scratch, _)| self.device.free(scratch))
    }

    fn scratch(&self) -> Result<Allocation> {
        let lost = || Error::Device("the device has no room for scratch memory".into());
        self.scratch.map(|(scratch, _)| scratch).ok_or_else(lost)
    }

    fn address(&self, ready: &Ready, place: Place) -> Result<Address> {
        Ok(ready
            .program
            .address(place, &self.resident, self.scratch()?))
    }

    fn dispatch_list(&self, ready: &Ready) -> Result<Vec<Dispatch>> {
        Ok(ready
            .program
            .dispatches(&ready.pipelines, &self.resident, self.scratch()?))
    }

    /// Where the rows of one of the host's buffers start, and the values from one to the next.
    fn rows_of(&self, ready: &Ready, buffer: Buffer) -> Result<(Address, usize)> {
        let whole = ready.program.lowered.buffers[buffer.id];
        let place = whole.floats.expect("the host's buffers have floats");
        Ok((self.address(ready, place)?, whole.stride))
    }

    fn check(&self, plan: Prepared, spans: &Step) -> Result<()> {
        self.ready(plan)?
            .program
            .plan
            .check_step(spans, self.resident.inventory.capacity)
    }

    /// Encodes a step, and says where it goes.
    fn encode(&mut self, plan: Prepared, spans: &Step) -> Result<Address> {
        let ready = self.ready(plan)?;
        let (address, rows) = (
            self.address(ready, ready.program.lowered.step)?,
            ready.program.plan.shape.rows,
        );
        step::encode(spans, rows, &mut self.words);
        Ok(address)
    }

    fn recording(&mut self, plan: Prepared) -> Result<Recording> {
        if let Some(recording) = self.ready(plan)?.recording {
            return Ok(recording);
        }
        let dispatches = self.dispatch_list(self.ready(plan)?)?;
        // SAFETY: the plan passed its check, lowering sized every block from it, and each step
        // is checked against it before it runs.
        let recording = unsafe { self.device.record(&dispatches) }?;
        self.plans[plan.0].recording = Some(recording);
        Ok(recording)
    }
}

impl Backend for Gpu {
    fn name(&self) -> String {
        let Adapter {
            api, index, name, ..
        } = &self.adapter;
        format!("{api}:{index} ({name})")
    }

    fn memory(&self) -> u64 {
        self.device.free_bytes().saturating_sub(RESERVE_BYTES)
    }

    fn scratch_bytes(&self, plan: &Plan) -> Result<u64> {
        plan.check()?;
        let inventory = Inventory::of(plan, Capacity::default());
        let lowered = lower(plan, &inventory, self.profile)?;
        // Packing makes some formats a little larger than they are in the file.
        let growth = inventory
            .bytes()
            .saturating_sub(plan.resident_bytes(Capacity::default()));
        Ok(Program::new(plan.clone(), lowered).scratch_bytes() as u64 + growth)
    }

    fn prompt_rows(&self) -> usize {
        // Many rows share each expert's weights. But a step cannot be interrupted, and a driver
        // that also runs a display ends one that takes seconds.
        match self.adapter {
            Adapter { software: true, .. } => 128,
            Adapter {
                api: Api::Vulkan, ..
            } => 1024,
            Adapter { api: Api::Cuda, .. } => 4096,
        }
    }

    fn load(
        &mut self,
        plan: &Plan,
        capacity: Capacity,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<()> {
        plan.check()?;
        self.release_scratch()?;
        self.plans.clear();
        self.resident = Resident::default();
        for slab in std::mem::take(&mut self.slabs) {
            self.device.free(slab)?;
        }
        self.resident =
            Resident::load(&mut *self.device, plan, capacity, &mut self.slabs, progress)?;
        Ok(())
    }

    fn prepare(&mut self, plan: Plan) -> Result<Prepared> {
        plan.check()?;
        let lowered = lower(&plan, &self.resident.inventory, self.profile)?;
        self.add(Program::new(plan, lowered))
    }

    fn write(&mut self, plan: Prepared, input: Buffer, values: &[f32]) -> Result<()> {
        let ready = self.ready(plan)?;
        ready.program.plan.check_write(input, values.len())?;
        let (address, stride) = self.rows_of(ready, input)?;
        let mut rows = vec![0.0f32; values.len() / input.width * stride];
        if input.width < ready.program.plan.buffers[input.id].width {
            transfer::download(
                &mut *self.device,
                address,
                bytemuck::cast_slice_mut(&mut rows),
            )?;
        }
        for (row, values) in rows.chunks_mut(stride).zip(values.chunks(input.width)) {
            row[input.start..][..input.width].copy_from_slice(values);
        }
        transfer::upload(&mut *self.device, address, bytemuck::cast_slice(&rows))
    }

    fn run(&mut self, plan: Prepared, spans: &Step) -> Result<Outcome> {
        self.check(plan, spans)?;
        self.run_unchecked(plan, spans)
    }

    fn read(&mut self, plan: Prepared, output: Buffer, rows: usize) -> Result<Vec<f32>> {
        let ready = self.ready(plan)?;
        ready.program.plan.check_read(output, rows)?;
        let (address, stride) = self.rows_of(ready, output)?;
        let mut values = vec![0.0f32; rows * stride];
        transfer::download(
            &mut *self.device,
            address,
            bytemuck::cast_slice_mut(&mut values),
        )?;
        for row in 0..rows {
            let start = row * stride + output.start;
            values.copy_within(start..start + output.width, row * output.width);
        }
        values.truncate(rows * output.width);
        Ok(values)
    }

    fn profile(&mut self, plan: Prepared, spans: &Step) -> Result<Vec<KernelTime>> {
        self.check(plan, spans)?;
        let address = self.encode(plan, spans)?;
        transfer::upload(
            &mut *self.device,
            address,
            bytemuck::cast_slice(&self.words),
        )?;
        let dispatches = self.dispatch_list(self.ready(plan)?)?;
        // SAFETY: as in `recording`.
        let times = unsafe { self.device.time(&dispatches) }?;
        let mut kernels: Vec<KernelTime> = Vec::new();
        for (launch, time) in self.ready(plan)?.program.lowered.launches.iter().zip(times) {
            let bytes = launch.weight_bytes;
            match kernels.iter_mut().find(|kernel| kernel.name == launch.name) {
                Some(kernel) => {
                    kernel.calls += 1;
                    kernel.time += time;
                    kernel.bytes += bytes;
                }
                None => kernels.push(KernelTime {
                    name: launch.name.clone(),
                    calls: 1,
                    time,
                    bytes,
                }),
            }
        }
        Ok(kernels)
    }

    fn dispatches(&self, plan: Prepared) -> Option<usize> {
        Some(self.ready(plan).ok()?.pipelines.len())
    }

    fn bandwidth(&mut self) -> Result<f64> {
        // Copies between two buffers that are too large for any cache.
        let (rows, width, copies) = (PAGE_TOKENS, 1 << 18, 8);
        let mut plan = Plan::new(
            Shape {
                phase: Phase::Prompt,
                rows,
                context: rows,
            },
            Precision::Exact,
        );
        let buffers = [plan.buffer(width), plan.buffer(width)];
        plan.outputs.extend(buffers);
        let probe = self.prepare_launches(plan, |lowered, step| {
            let view = |turn: usize| lowered.view(buffers[turn % 2]);
            (0..copies)
                .map(|turn| rows::copy(step, view(turn), view(turn + 1), false))
                .collect()
        })?;
        let mut shortest = Duration::MAX;
        for _ in 0..4 {
            let began = Instant::now();
            self.run_launches(probe, rows)?;
            shortest = shortest.min(began.elapsed());
        }
        if let Some(recording) = self.plans.pop().and_then(|probe| probe.recording) {
            self.device.discard(recording);
        }
        Ok((copies * 2 * rows * width * 4) as f64 / shortest.as_secs_f64())
    }
}

#[cfg(test)]
mod tests;
