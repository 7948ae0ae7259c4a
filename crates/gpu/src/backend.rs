//! The [`Backend`] over any [`Device`].

mod checking;
mod steps;

pub(crate) use checking::writes;

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rorqual_kernels::step::StepArg;
use rorqual_kernels::{Launch, Place, Profile, rows};
use rorqual_ops::{
    Backend, Buffer, CacheRun, Capacity, Error, ExpertSource, KernelTime, Op, Outcome, PAGE_TOKENS,
    Paging, Phase, Plan, Precision, Prepared, Result, Shape, Span, Step, Traffic,
};

use crate::device::{Address, Allocation, Device, Dispatch, Pipeline, Recording};
use crate::lower::{Lowered, lower, too_large};
use crate::outbox::Outbox;
use crate::pager::{Assistant, Pager};
use crate::pipelines::Pipelines;
use crate::program::Program;
use crate::resident::{self, Inventory, Resident};
use crate::{Adapter, Api, RESERVE_BYTES, cuda, metal, transfer, vulkan};

/// A GPU that runs plans with the tuned kernels, and trusts them.
pub struct Gpu {
    /// First, so that its reads end before the memory that they fill is freed.
    pager: Option<Pager>,
    /// Until the next `load` takes it.
    assistant: Mutex<Option<Box<dyn Backend>>>,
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
    outbox: Outbox,
    /// What [`Backend::scratch_bytes`] has found, by [`outline`].
    measured: Mutex<HashMap<u64, u64>>,
}

struct Ready {
    program: Program,
    pipelines: Vec<Pipeline>,
    /// One for each piece. Dropped when scratch memory moves, and made again on the next use.
    recordings: Vec<Recording>,
}

impl Gpu {
    /// Opens one of the [`crate::adapters`].
    pub fn open(adapter: &Adapter) -> Result<Self> {
        let device: Box<dyn Device> = match adapter.api {
            Api::Metal => metal::open(adapter)?,
            Api::Cuda => Box::new(cuda::Cuda::open(adapter.index)?),
            Api::Vulkan => Box::new(vulkan::Vulkan::open(adapter.index)?),
        };
        Ok(Self::new(adapter.clone(), device))
    }

    /// The Metal host over something other than Apple's framework.
    #[doc(hidden)]
    pub fn on_metal(adapter: Adapter, driver: impl metal::Driver) -> Self {
        Self::new(adapter, Box::new(metal::Metal::new(driver)))
    }

    fn new(adapter: Adapter, device: Box<dyn Device>) -> Self {
        Self {
            pager: None,
            assistant: Mutex::default(),
            adapter,
            profile: device.profile(),
            pipelines: Pipelines::new(&*device),
            device,
            slabs: Vec::new(),
            resident: Resident::default(),
            scratch: None,
            plans: Vec::new(),
            words: Vec::new(),
            outbox: Outbox::default(),
            measured: Mutex::default(),
        }
    }

    /// Sizes kernels as for an Apple GPU, as far as this device can run them: at its own plane
    /// width and matrix tile.
    pub fn with_apple_profile(mut self) -> Self {
        self.profile = Profile {
            plane: self.profile.plane,
            matrix_unit: self.profile.matrix_unit,
            bundle_buffers: match self.adapter.api {
                Api::Vulkan => self.profile.bundle_buffers,
                _ => Profile::APPLE.bundle_buffers,
            },
            ..Profile::APPLE
        };
        self.measured = Mutex::default();
        self
    }

    /// Gives the next `load` a back end that can take a share of experts from
    /// [`ExpertSource::Memory`].
    pub fn set_assistant(&mut self, assistant: Box<dyn Backend>) {
        self.assistant = Mutex::new(Some(assistant));
    }

    /// What kernels are sized for.
    pub fn kernel_profile(&self) -> Profile {
        self.profile
    }

    /// The driver and its version.
    pub fn driver(&self) -> String {
        self.device.driver()
    }

    fn ready(&self, plan: Prepared) -> Result<&Ready> {
        let unknown = || Error::Invalid(format!("{plan:?} was not prepared since the last load"));
        self.plans.get(plan.0).ok_or_else(unknown)
    }

    /// The plan must have passed its check.
    pub(crate) fn add_lowered(&mut self, plan: Plan, lowered: Lowered) -> Result<Prepared> {
        let program = Program::new(plan, lowered);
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
            recordings: Vec::new(),
        });
        Ok(Prepared(self.plans.len() - 1))
    }

    /// Drops a plan, and all that were added after it.
    pub(crate) fn forget_from(&mut self, plan: Prepared) {
        for recording in self.plans.drain(plan.0..).flat_map(|it| it.recordings) {
            self.device.discard(recording);
        }
    }

    pub(crate) fn prepare_lowered(&mut self, plan: Plan, lowered: Lowered) -> Result<Prepared> {
        let prepared = self.add_lowered(plan, lowered)?;
        self.record(prepared)?;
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
        self.add_lowered(plan, lowered)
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

    fn release_scratch(&mut self) -> Result<()> {
        self.outbox.clear();
        for recording in self
            .plans
            .iter_mut()
            .flat_map(|ready| std::mem::take(&mut ready.recordings))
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

    fn read_unchecked(&mut self, plan: Prepared, buffer: Buffer, rows: usize) -> Result<Vec<f32>> {
        self.outbox.flush(&mut *self.device)?;
        let (address, stride) = self.rows_of(self.ready(plan)?, buffer)?;
        let mut values = vec![0.0f32; rows * stride];
        let bytes = bytemuck::cast_slice_mut(&mut values);
        transfer::download(&mut *self.device, address, bytes)?;
        for row in 0..rows {
            let start = row * stride + buffer.start;
            values.copy_within(start..start + buffer.width, row * buffer.width);
        }
        values.truncate(rows * buffer.width);
        Ok(values)
    }

    fn check(&self, plan: Prepared, spans: &Step) -> Result<()> {
        self.ready(plan)?
            .program
            .plan
            .check_step(spans, self.resident.inventory.capacity)
    }
}

/// Tells apart plans that may need different amounts of memory.
fn outline(plan: &Plan) -> u64 {
    let mut hasher = DefaultHasher::new();
    (plan.shape, plan.precision, &plan.inputs, &plan.outputs).hash(&mut hasher);
    plan.placement.paging.map(|it| it.source).hash(&mut hasher);
    for extent in &plan.buffers {
        (extent.rows, extent.width).hash(&mut hasher);
    }
    for op in &plan.ops {
        (signature(op), op.reads(), op.writes()).hash(&mut hasher);
    }
    hasher.finish()
}

/// Equal for operations of one kind on like weights and caches, as in each layer of a model.
pub(crate) fn signature(op: &Op) -> u64 {
    let mut hasher = DefaultHasher::new();
    (op.name(), op.caches()).hash(&mut hasher);
    for matrix in op.matrices() {
        (
            matrix.format,
            matrix.stack.len(),
            matrix.rows,
            matrix.columns,
        )
            .hash(&mut hasher);
    }
    hasher.finish()
}

/// Adds calls to those of the same name.
pub(crate) fn add_time(kernels: &mut Vec<KernelTime>, more: KernelTime) {
    match kernels.iter_mut().find(|kernel| kernel.name == more.name) {
        Some(kernel) => {
            kernel.calls += more.calls;
            kernel.time += more.time;
            kernel.bytes += more.bytes;
        }
        None => kernels.push(more),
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

    fn shares_memory(&self) -> bool {
        self.device.shares_memory()
    }

    fn scratch_bytes(&self, plan: &Plan) -> Result<u64> {
        // The search for what fits asks again and again about a few plans.
        let (outline, mut measured) = (
            outline(plan),
            self.measured.lock().expect("no holder panics"),
        );
        if let Some(&bytes) = measured.get(&outline) {
            return Ok(bytes);
        }
        plan.check()?;
        // Scratch does not depend on the size of a cache of experts, which may not be settled.
        let mut plan = plan.clone();
        if let Some(paging) = plan.placement.paging {
            let cache_bytes = rorqual_paging::least_bytes(&plan);
            plan.placement.paging = Some(Paging {
                cache_bytes,
                ..paging
            });
        }
        let banks = resident::banks(&plan, &*self.device)?;
        let mut inventory = Inventory::of(&plan, Capacity::default(), self.profile, banks);
        inventory.assisted = plan
            .placement
            .paging
            .is_some_and(|it| it.source != ExpertSource::Disk);
        let lowered = lower(&plan, &inventory, self.profile)?;
        // Packing makes some formats a little larger than they are in the file.
        let growth = inventory
            .bytes()
            .saturating_sub(plan.resident_bytes(Capacity::default()));
        let scratch = Program::new(plan, lowered).scratch_bytes();
        let mut bytes = scratch as u64 + growth;
        // Scratch is one buffer, so past the largest the search must take a smaller plan.
        if scratch > self.device.largest_allocation() {
            bytes = bytes.max(self.adapter.memory);
        }
        measured.insert(outline, bytes);
        Ok(bytes)
    }

    fn prompt_rows(&self) -> usize {
        // Many rows share each expert's weights. But a step cannot be interrupted, and a driver
        // that also runs a display ends one that takes seconds.
        match self.adapter {
            Adapter { software: true, .. } => 128,
            Adapter { api: Api::Cuda, .. } => 4096,
            _ => 1024,
        }
    }

    fn load(
        &mut self,
        plan: &Plan,
        capacity: Capacity,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<()> {
        plan.check()?;
        // Past its limit a Mac does not refuse memory, but freezes.
        let bytes = plan.resident_bytes(capacity);
        if let Some(remedy) = self.adapter.how_to_allow(bytes) {
            return Err(Error::Unsupported(format!(
                "the weights and caches take {} MiB; {remedy}",
                bytes >> 20
            )));
        }
        self.release_scratch()?;
        self.plans.clear();
        (self.pager, self.resident) = (None, Resident::default());
        self.device.pin(&[], &mut |_| {});
        for slab in std::mem::take(&mut self.slabs) {
            self.device.free(slab)?;
        }
        self.resident = Resident::load(
            &mut *self.device,
            plan,
            capacity,
            self.profile,
            &mut self.slabs,
            progress,
        )?;
        let assistant = self.assistant.get_mut().expect("no holder panics").take();
        let assistant = assistant.map(|backend| Assistant {
            backend,
            may_pay: !self.adapter.software,
            notes: self
                .pipelines
                .folder()
                .map(|folder| (folder.into(), self.adapter.name.clone())),
        });
        let pager = Pager::new(&mut *self.device, &self.resident, plan, assistant, progress);
        self.pager = pager.inspect_err(|_| self.resident = Resident::default())?;
        self.resident.inventory.assisted = self.cpu_percent() > 0;
        Ok(())
    }

    fn prepare(&mut self, plan: Plan) -> Result<Prepared> {
        plan.check()?;
        let lowered = lower(&plan, &self.resident.inventory, self.profile)?;
        self.prepare_lowered(plan, lowered)
    }

    fn write(&mut self, plan: Prepared, input: Buffer, values: &[f32]) -> Result<()> {
        let ready = self.ready(plan)?;
        ready.program.plan.check_write(input, values.len())?;
        let (address, stride) = self.rows_of(ready, input)?;
        // Kernels may read the padding of a whole row, but a part must leave its neighbours be.
        let whole = input.width == ready.program.plan.buffers[input.id].width;
        let padding = if whole { stride - input.width } else { 0 };
        self.outbox.push_rows(
            &mut *self.device,
            address.advanced(4 * input.start),
            values.chunks(input.width).map(bytemuck::cast_slice),
            4 * stride,
            4 * padding,
        )
    }

    fn run(&mut self, plan: Prepared, spans: &Step) -> Result<Outcome> {
        self.check(plan, spans)?;
        self.run_unchecked(plan, spans)
    }

    fn read(&mut self, plan: Prepared, output: Buffer, rows: usize) -> Result<Vec<f32>> {
        self.ready(plan)?.program.plan.check_read(output, rows)?;
        self.read_unchecked(plan, output, rows)
    }

    fn save(&mut self, runs: &[CacheRun], bytes: &mut Vec<u8>) -> Result<()> {
        self.resident.save(&mut *self.device, runs, bytes)
    }

    fn restore(&mut self, runs: &[CacheRun], bytes: &[u8]) -> Result<()> {
        self.resident.restore(&mut *self.device, runs, bytes)
    }

    fn profile(&mut self, plan: Prepared, spans: &Step) -> Result<Vec<KernelTime>> {
        self.check(plan, spans)?;
        self.time_step(plan, spans)
    }

    fn traffic(&self) -> Option<Traffic> {
        self.pager.as_ref().map(Pager::traffic)
    }

    fn cpu_percent(&self) -> u8 {
        self.pager.as_ref().map_or(0, Pager::cpu_percent)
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
        self.forget_from(probe);
        Ok((copies * 2 * rows * width * 4) as f64 / shortest.as_secs_f64())
    }
}

#[cfg(test)]
mod tests;
