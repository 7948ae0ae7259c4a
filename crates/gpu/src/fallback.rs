//! A GPU whose kernels are checked before they are used, with the CPU behind it.

mod checks;
mod ledger;
mod moves;
mod probe;
mod segment;

pub use checks::Fault;
pub use probe::first_departure;

use rorqual_ops::{
    Backend, Buffer, CacheRun, Capacity, Error, ExpertSource, KernelTime, Outcome, Paging,
    Placement, Plan, Prepared, Result, Step, Traffic, identity,
};

use crate::Gpu;
use crate::resident::Inventory;
use ledger::Ledger;
use moves::{Level, Moves, Segment};
use segment::Values;

/// What a host back end is opened for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duty {
    /// A few rows of a few operations, for which it should read no weight ahead.
    Check,
    /// A part of every step.
    Compute,
}

/// Opens a back end that runs every operation, such as the CPU's.
type OpenHost = Box<dyn Fn(Duty) -> Result<Box<dyn Backend>> + Send>;

/// A [`Gpu`] that compares each new kernel with a host back end before it trusts it.
///
/// An operation whose kernel does not compile, or is wrong, moves to simpler kernels and then to
/// the host, with a warning. A plan then runs as segments, and the host carries buffers between
/// them. So it does if [`Placement::hosted`] names anything. Otherwise a plan is one segment, and
/// this adds nothing to a step.
pub struct Fallback {
    gpu: Gpu,
    open_host: OpenHost,
    /// Opened when an operation first needs it.
    host: Option<Box<dyn Backend>>,
    ledger: Ledger,
    /// What that has been given of the loaded plan's.
    host_placement: Placement,
    moves: Moves,
    fault: Option<Fault>,
    warnings: Vec<String>,
    loaded: Option<(Plan, Capacity)>,
    /// Whether the caches may hold a sequence, and so can no longer move.
    in_use: bool,
    plans: Vec<Staged>,
    /// The buffers that are between two segments, or that the caller writes or reads.
    values: Values,
}

struct Staged {
    plan: Plan,
    stages: Vec<Stage>,
}

/// A segment that its back end has prepared.
struct Stage {
    plan: Plan,
    on_host: bool,
    prepared: Prepared,
}

fn not_loaded() -> Error {
    Error::Invalid("its weights and caches are not loaded".into())
}

fn staged(plans: &[Staged], plan: Prepared) -> Result<&Staged> {
    let unknown = || Error::Invalid(format!("{plan:?} was not prepared since the last load"));
    plans.get(plan.0).ok_or_else(unknown)
}

/// Should a failure move experts that come from disk, the host too must not read them all.
fn host_placement(plan: &Plan) -> Placement {
    let from_disk = (plan.placement.paging).filter(|it| it.source == ExpertSource::Disk);
    let least = from_disk.map(|paging| Paging {
        cache_bytes: rorqual_paging::least_bytes(plan),
        ..paging
    });
    let mut placement = plan.placement.of_host();
    placement.paging = placement.paging.or(least);
    placement
}

impl Fallback {
    /// `open_host` is called only when there is a kernel to check, or work for the host.
    pub fn new(
        gpu: Gpu,
        open_host: impl Fn(Duty) -> Result<Box<dyn Backend>> + Send + 'static,
    ) -> Self {
        Self {
            ledger: Ledger::open(gpu.ledger_path()),
            gpu,
            open_host: Box::new(open_host),
            host: None,
            host_placement: Placement::default(),
            moves: Moves::default(),
            fault: None,
            warnings: Vec::new(),
            loaded: None,
            in_use: false,
            plans: Vec::new(),
            values: Values::new(),
        }
    }

    /// Checks even the kernels that passed in earlier runs.
    pub fn checking_anew(mut self) -> Self {
        self.ledger = Ledger::open(None);
        self
    }

    /// Makes a kernel fail, to test what then happens.
    #[doc(hidden)]
    pub fn with_fault(mut self, fault: Fault) -> Self {
        self.fault = Some(fault);
        self.ledger.detach();
        self
    }

    /// What has been logged about kernels that failed.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Loads on the host its own part, or everything once a failure has moved more there.
    fn load_host(&self, progress: &(dyn Fn(u64) + Sync)) -> Result<Box<dyn Backend>> {
        let (plan, capacity) = self.loaded.as_ref().ok_or_else(not_loaded)?;
        let mut part = match self.moves.need_host() {
            true => plan.clone(),
            false => segment::side(plan, true),
        };
        part.placement = self.host_placement.clone();
        let mut host = (self.open_host)(Duty::Compute)?;
        host.load(&part, *capacity, progress)?;
        Ok(host)
    }

    fn host(&mut self) -> Result<&mut dyn Backend> {
        let host = match self.host.take() {
            Some(host) => host,
            None => self.load_host(&|_| {})?,
        };
        Ok(&mut **self.host.insert(host))
    }

    fn stages(&mut self, plan: &Plan) -> Result<Vec<Stage>> {
        let segments = self.moves.cut(plan);
        let stage = |Segment {
                         level, mut plan, ..
                     }| {
            let prepared = match level {
                Level::Host => {
                    plan.placement = self.host_placement.clone();
                    self.host()?.prepare(plan.clone())?
                }
                _ => {
                    let lowered = self.lowering().lower(level, &plan)?;
                    self.gpu.prepare_lowered(plan.clone(), lowered)?
                }
            };
            Ok(Stage {
                on_host: level == Level::Host,
                plan,
                prepared,
            })
        };
        segments.into_iter().map(stage).collect()
    }

    /// The GPU's own name for a plan that it runs whole.
    fn whole(&self, plan: Prepared) -> Result<Option<Prepared>> {
        Ok(match &staged(&self.plans, plan)?.stages[..] {
            [only] if !only.on_host => Some(only.prepared),
            _ => None,
        })
    }

    /// Gives each stage in turn its inputs, has `run` run it, and takes its outputs.
    fn in_stages(
        &mut self,
        plan: Prepared,
        step: &Step,
        mut run: impl FnMut(&mut dyn Backend, &Stage) -> Result<()>,
    ) -> Result<()> {
        let Staged { plan, stages } = staged(&self.plans, plan)?;
        plan.check_step(step, self.loaded.as_ref().ok_or_else(not_loaded)?.1)?;
        let rows = step.iter().map(|span| span.tokens.len()).sum();
        for (index, stage) in stages.iter().enumerate() {
            let backend: &mut dyn Backend = match &mut self.host {
                Some(host) if stage.on_host => &mut **host,
                _ => &mut self.gpu,
            };
            segment::feed(backend, stage.prepared, &stage.plan, rows, &self.values)?;
            run(backend, stage)?;
            let later = stages[index + 1..].iter().flat_map(|it| &it.plan.inputs);
            let kept = later.chain(&plan.inputs).chain(&plan.outputs);
            self.values
                .retain(|&id, _| kept.clone().any(|it| it.id == id));
            segment::collect(backend, stage.prepared, &stage.plan, rows, &mut self.values)?;
        }
        Ok(())
    }

    /// Those of the runs that are on the GPU, and those on the host.
    fn by_home(&self, runs: &[CacheRun]) -> (Vec<CacheRun>, Vec<CacheRun>) {
        let hosted = self.loaded.as_ref().map(|(plan, _)| &plan.placement.hosted);
        let on_gpu = |CacheRun { cache, .. }: &CacheRun| {
            !self.moves.hosts(cache) && !hosted.is_some_and(|it| it.contains(&identity(cache)))
        };
        runs.iter().cloned().partition(on_gpu)
    }
}

impl Backend for Fallback {
    fn name(&self) -> String {
        match self.moves.describe() {
            Some(moved) => format!("{}, {moved}", self.gpu.name()),
            None => self.gpu.name(),
        }
    }

    fn memory(&self) -> u64 {
        self.gpu.memory()
    }

    fn shares_memory(&self) -> bool {
        self.gpu.shares_memory()
    }

    /// On the GPU.
    fn scratch_bytes(&self, plan: &Plan) -> Result<u64> {
        if plan.placement.hosted.is_empty() {
            return self.gpu.scratch_bytes(plan);
        }
        // Segments share their scratch, but the weights of each grow as they are packed.
        let growth = |plan: &Plan| {
            let (capacity, profile) = (Capacity::default(), self.gpu.kernel_profile());
            let packed = Inventory::of(plan, capacity, profile, None).bytes();
            packed.saturating_sub(plan.resident_bytes(capacity))
        };
        let mut most = 0;
        for Segment { level, plan, .. } in Moves::default().cut(plan) {
            if level != Level::Host {
                most = most.max(self.gpu.scratch_bytes(&plan)?.saturating_sub(growth(&plan)));
            }
        }
        Ok(most + growth(&segment::side(plan, false)))
    }

    fn prompt_rows(&self) -> usize {
        self.gpu.prompt_rows()
    }

    fn load(
        &mut self,
        plan: &Plan,
        capacity: Capacity,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<()> {
        self.plans.clear();
        (self.loaded, self.host, self.in_use) = (None, None, false);
        plan.check()?;
        (self.moves, self.host_placement) = (Moves::default(), host_placement(plan));
        if let Some(ExpertSource::Memory { cpu_percent }) =
            plan.placement.paging.map(|it| it.source)
            && cpu_percent != Some(0)
        {
            self.gpu.set_assistant((self.open_host)(Duty::Compute)?);
        }
        (self.gpu).load(&segment::side(plan, false), capacity, progress)?;
        self.loaded = Some((plan.clone(), capacity));
        if !plan.placement.hosted.is_empty() {
            self.host = Some(self.load_host(progress)?);
        }
        Ok(())
    }

    fn foresee(&mut self, plans: &mut dyn Iterator<Item = Plan>) -> Result<()> {
        self.settle(&Vec::from_iter(plans), false)
    }

    fn prepare(&mut self, plan: Plan) -> Result<Prepared> {
        self.settle(std::slice::from_ref(&plan), true)?;
        let stages = self.stages(&plan)?;
        self.plans.push(Staged { plan, stages });
        Ok(Prepared(self.plans.len() - 1))
    }

    fn write(&mut self, plan: Prepared, input: Buffer, values: &[f32]) -> Result<()> {
        if let Some(whole) = self.whole(plan)? {
            return self.gpu.write(whole, input, values);
        }
        let plan = &staged(&self.plans, plan)?.plan;
        plan.check_write(input, values.len())?;
        let (held, width) = (self.values.entry(input.id), plan.buffers[input.id].width);
        let held = held.or_default();
        held.resize(values.len() / input.width * width, 0.0);
        for (row, values) in held.chunks_mut(width).zip(values.chunks(input.width)) {
            row[input.start..][..input.width].copy_from_slice(values);
        }
        Ok(())
    }

    fn run(&mut self, plan: Prepared, step: &Step) -> Result<Outcome> {
        self.in_use = true;
        if let Some(whole) = self.whole(plan)? {
            return self.gpu.run(whole, step);
        }
        let mut outcome = Outcome::default();
        self.in_stages(plan, step, |backend, stage| {
            let Outcome { picks, faults } = backend.run(stage.prepared, step)?;
            outcome.picks.extend(picks);
            outcome.faults.resize(faults.len(), false);
            (outcome.faults.iter_mut().zip(faults)).for_each(|(any, fault)| *any |= fault);
            Ok(())
        })?;
        Ok(outcome)
    }

    fn read(&mut self, plan: Prepared, output: Buffer, rows: usize) -> Result<Vec<f32>> {
        if let Some(whole) = self.whole(plan)? {
            return self.gpu.read(whole, output, rows);
        }
        let plan = &staged(&self.plans, plan)?.plan;
        plan.check_read(output, rows)?;
        let held = self.values.get(&output.id).into_iter();
        let held = held.flat_map(|values| values.chunks_exact(plan.buffers[output.id].width));
        let columns = held.flat_map(|row| &row[output.start..][..output.width]);
        let values = columns.copied().chain(std::iter::repeat(f32::NAN));
        Ok(values.take(rows * output.width).collect())
    }

    /// Rows on the host follow those on the GPU.
    fn save(&mut self, runs: &[CacheRun], bytes: &mut Vec<u8>) -> Result<()> {
        let (on_gpu, on_host) = self.by_home(runs);
        self.gpu.save(&on_gpu, bytes)?;
        match on_host.is_empty() {
            true => Ok(()),
            false => self.host()?.save(&on_host, bytes),
        }
    }

    fn restore(&mut self, runs: &[CacheRun], mut bytes: &[u8]) -> Result<()> {
        self.in_use = true;
        let (on_gpu, on_host) = self.by_home(runs);
        if !on_host.is_empty() {
            let packed = |run: &CacheRun| run.rows.len() * run.cache.row_bytes();
            let rest = bytes.split_off(on_gpu.iter().map(packed).sum::<usize>()..);
            self.host()?.restore(&on_host, rest.unwrap_or_default())?;
        }
        self.gpu.restore(&on_gpu, bytes)
    }

    fn profile(&mut self, plan: Prepared, step: &Step) -> Result<Vec<KernelTime>> {
        self.in_use = true;
        if let Some(whole) = self.whole(plan)? {
            return self.gpu.profile(whole, step);
        }
        let mut times = Vec::new();
        self.in_stages(plan, step, |backend, stage| {
            for mut time in backend.profile(stage.prepared, step)? {
                time.name += if stage.on_host { " (CPU)" } else { "" };
                crate::backend::add_time(&mut times, time);
            }
            Ok(())
        })?;
        Ok(times)
    }

    fn dispatches(&self, plan: Prepared) -> Option<usize> {
        let stages = staged(&self.plans, plan).ok()?.stages.iter();
        let on_gpu = stages.filter(|stage| !stage.on_host);
        on_gpu
            .map(|stage| self.gpu.dispatches(stage.prepared))
            .sum()
    }

    fn traffic(&self) -> Option<Traffic> {
        let host = self.host.as_ref().and_then(|host| host.traffic());
        self.gpu
            .traffic()
            .into_iter()
            .chain(host)
            .reduce(|mut sum, more| {
                sum += more;
                sum
            })
    }

    fn cpu_percent(&self) -> u8 {
        self.gpu.cpu_percent()
    }

    fn bandwidth(&mut self) -> Result<f64> {
        self.gpu.bandwidth()
    }
}
