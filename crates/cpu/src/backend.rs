//! The [`Backend`].

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use rorqual_ops::{
    Backend, Buffer, Cache, CacheRun, Capacity, Error, ExpertShare, KernelTime, Op, Outcome, Plan,
    Prepared, Result, Step, Stored, Traffic,
};

use crate::cache::Caches;
use crate::grid::{Grid, GridMut, Space, nth};
use crate::machine::{self, Region};
use crate::matmul::{Inputs, PANEL, Weights, float_dots};
use crate::ops::{Assisting, Setting, kernel};
use crate::paged::Paged;
use crate::pass::{Pass, Threads};
use crate::pool::Pool;
use crate::program::{Layout, Program};
use crate::simd::InstructionSet;

/// Enough that each of 256 experts gets a dozen tokens, and few enough that a step ends soon.
const PROMPT_ROWS: usize = 512;

/// More than any operation has tasks for.
const MOST_THREADS: usize = 1024;

/// Bytes of weights that one task of loading reads.
const LOAD_BYTES: usize = 16 << 20;

/// Runs plans on the processor.
pub struct Cpu {
    set: InstructionSet,
    pool: Pool,
    preloads: bool,
    caches: Option<Caches>,
    paged: Option<Paged>,
    programs: Vec<Program>,
    scratch: Region,
    /// Apart from the scratch of plans, whose outputs must outlast an `assist`.
    assist_scratch: Region,
}

impl Cpu {
    /// Uses the fastest instruction set, and by default one thread for each core.
    pub fn new(threads: Option<usize>) -> Result<Self> {
        Self::with_instructions(InstructionSet::available()[0], threads)
    }

    pub fn with_instructions(set: InstructionSet, threads: Option<usize>) -> Result<Self> {
        let threads = threads.unwrap_or_else(|| machine::default_threads().min(MOST_THREADS));
        if !(1..=MOST_THREADS).contains(&threads) {
            let reason = format!("the CPU takes 1 to {MOST_THREADS} threads, not {threads}");
            return Err(Error::Unsupported(reason));
        }
        let pool = Pool::new(threads).map_err(|why| {
            Error::Device(format!(
                "cannot start {threads} threads ({why}); ask for fewer"
            ))
        })?;
        Ok(Self {
            set,
            pool,
            preloads: true,
            caches: None,
            paged: None,
            programs: Vec::new(),
            scratch: Region::new(0)?,
            assist_scratch: Region::new(0)?,
        })
    }

    /// Has `load` leave mapped weights unread, for one who will use only a few of them.
    #[must_use]
    pub fn without_preloading(mut self) -> Self {
        self.preloads = false;
        self
    }

    /// Runs a step, and tells `finished` of each operation and its rows.
    fn execute(
        &mut self,
        plan: Prepared,
        step: &Step,
        finished: &mut dyn FnMut(&Op, usize),
    ) -> Result<Outcome> {
        let (program, scratch) = (program(&self.programs, plan)?, &self.scratch);
        let caches = self.caches.as_ref().ok_or_else(not_loaded)?;
        let Program { plan, layout } = program;
        plan.check_step(step, caches.capacity)?;
        let rows: usize = step.iter().map(|span| span.tokens.len()).sum();
        let rows_of = |buffer| rows.min(plan.rows(buffer));
        let picked = plan.ops.iter().rev().find_map(|op| match op {
            Op::Pick(pick) => Some(rows_of(pick.logits)),
            _ => None,
        });
        let faults = Vec::from_fn(rows, |_| AtomicBool::new(false));
        let picks: Vec<_> = (0..picked.unwrap_or(0))
            .map(|_| AtomicU32::new(0))
            .collect();
        let pass = Pass {
            setting: Setting::new(plan, self.set),
            program,
            scratch,
            caches,
            paged: None,
            step,
            faults: &faults,
            picks: &picks,
        };
        // SAFETY: the layout gives these bytes to nothing else.
        let own = unsafe { &mut *scratch.values(layout.own.start, layout.own.len()) };
        let mut threads = Threads::new(&mut self.pool, own);
        if let Some(paged) = &mut self.paged {
            paged.begin_step(&pass);
        }
        for (op, bytes) in plan.ops.iter().zip(&layout.temporaries) {
            if let (Some(paged), Op::Experts(op)) = (&mut self.paged, op) {
                paged.require(op, &pass)?;
            }
            let paged = self.paged.as_ref();
            // SAFETY: while this operation runs, the layout gives these bytes to nothing else.
            let shared = unsafe { &mut *scratch.values(bytes.start, bytes.len()) };
            kernel(op).run(
                &Pass { paged, ..pass },
                &mut threads,
                &mut Space::new(shared),
            );
            finished(op, rows);
        }
        Ok(Outcome {
            picks: picks.into_iter().map(AtomicU32::into_inner).collect(),
            faults: faults.into_iter().map(AtomicBool::into_inner).collect(),
        })
    }

    /// All the columns of the first `rows` rows of the buffer that `part` belongs to.
    fn buffer(&mut self, plan: Prepared, part: Buffer, rows: usize) -> GridMut<'_, f32> {
        let (values, width) = self.programs[plan.0].locate(&self.scratch, part, rows);
        // SAFETY: the back end is borrowed uniquely, so no step is running.
        unsafe { GridMut::from_raw(values, width) }
    }
}

fn not_loaded() -> Error {
    Error::Invalid("the CPU has not loaded its weights and caches".into())
}

fn program(programs: &[Program], plan: Prepared) -> Result<&Program> {
    let unknown = || Error::Invalid(format!("the CPU has no {plan:?}; prepare it again"));
    programs.get(plan.0).ok_or_else(unknown)
}

/// Such as `Experts IQ2_XXS Q2_K`.
fn kernel_name(op: &Op) -> String {
    let mut words: Vec<&str> = op.matrices().iter().map(|m| m.format.name()).collect();
    words.dedup();
    words.insert(0, op.name());
    words.join(" ")
}

impl Backend for Cpu {
    fn name(&self) -> String {
        let (processor, threads) = (machine::processor_name(), self.pool.threads());
        let plural = if threads == 1 { "" } else { "s" };
        format!(
            "cpu ({processor}, {}, {threads} thread{plural})",
            self.set.name()
        )
    }

    fn memory(&self) -> u64 {
        machine::available_memory()
    }

    fn scratch_bytes(&self, plan: &Plan) -> Result<u64> {
        Ok(Layout::new(plan, self.set, self.pool.threads())?.bytes() as u64)
    }

    fn prompt_rows(&self) -> usize {
        PROMPT_ROWS
    }

    /// Without paging, weights are not copied. Their pages are read now, so that the first step
    /// need not wait.
    fn load(
        &mut self,
        plan: &Plan,
        capacity: Capacity,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<()> {
        plan.check()?;
        self.programs.clear();
        (self.caches, self.paged) = (None, None);
        let caches = Caches::new(plan, capacity)?;
        self.paged = Paged::new(plan, progress)?;
        self.caches = Some(caches);
        if self.paged.is_some() || !self.preloads {
            return Ok(());
        }
        let stored = plan.matrices().into_iter().flat_map(|matrix| &matrix.stack);
        let parts = stored.flat_map(Stored::arrays);
        let batches: Vec<&[u8]> = parts.flat_map(|bytes| bytes.chunks(LOAD_BYTES)).collect();
        self.pool.run(batches.len(), &|tasks, _| {
            for batch in &batches[tasks] {
                rorqual_ops::preload(batch);
                progress(batch.len() as u64);
            }
        });
        Ok(())
    }

    fn prepare(&mut self, mut plan: Plan) -> Result<Prepared> {
        let layout = Layout::new(&plan, self.set, self.pool.threads())?;
        let caches = self.caches.as_ref().ok_or_else(not_loaded)?;
        for cache in plan.caches() {
            caches.region(cache).ok_or_else(not_loaded)?;
        }
        if let Some(paged) = &self.paged {
            paged.adopt(&mut plan).ok_or_else(not_loaded)?;
        }
        if layout.bytes() > self.scratch.bytes() {
            self.scratch = Region::dense(layout.bytes())?;
        }
        self.programs.push(Program { plan, layout });
        Ok(Prepared(self.programs.len() - 1))
    }

    fn write(&mut self, plan: Prepared, input: Buffer, values: &[f32]) -> Result<()> {
        program(&self.programs, plan)?
            .plan
            .check_write(input, values.len())?;
        let mut whole = self.buffer(plan, input, values.len() / input.width);
        for (row, values) in values.chunks(input.width).enumerate() {
            whole.row(row)[input.start..][..input.width].copy_from_slice(values);
        }
        Ok(())
    }

    fn run(&mut self, plan: Prepared, step: &Step) -> Result<Outcome> {
        self.execute(plan, step, &mut |_, _| {})
    }

    fn read(&mut self, plan: Prepared, output: Buffer, rows: usize) -> Result<Vec<f32>> {
        program(&self.programs, plan)?
            .plan
            .check_read(output, rows)?;
        let whole = self.buffer(plan, output, rows).into_view();
        let part = whole.columns(output.start..output.start + output.width);
        Ok((0..rows)
            .map(|row| part.row(row))
            .collect::<Vec<_>>()
            .concat())
    }

    fn save(&mut self, runs: &[CacheRun], bytes: &mut Vec<u8>) -> Result<()> {
        let caches = self.caches.as_mut().ok_or_else(not_loaded)?;
        bytes.reserve(CacheRun::checked_bytes(
            runs,
            caches.capacity,
            Cache::row_bytes,
        )?);
        for run in runs {
            bytes.extend_from_slice(caches.bytes(run).ok_or_else(not_loaded)?);
        }
        Ok(())
    }

    fn restore(&mut self, runs: &[CacheRun], mut bytes: &[u8]) -> Result<()> {
        let caches = self.caches.as_mut().ok_or_else(not_loaded)?;
        CacheRun::check_restore(runs, bytes.len(), caches.capacity, Cache::row_bytes)?;
        for run in runs {
            let (rows, saved) = (caches.bytes(run).ok_or_else(not_loaded)?, bytes);
            rows.copy_from_slice(&saved[..rows.len()]);
            bytes = &saved[rows.len()..];
        }
        Ok(())
    }

    fn profile(&mut self, plan: Prepared, step: &Step) -> Result<Vec<KernelTime>> {
        let mut times: Vec<KernelTime> = Vec::new();
        let mut start = Instant::now();
        self.execute(plan, step, &mut |op, rows| {
            let (time, name) = (start.elapsed(), kernel_name(op));
            let bytes = op.weight_bytes_read(rows);
            if let Some(kernel) = times.iter_mut().find(|kernel| kernel.name == name) {
                kernel.calls += 1;
                kernel.time += time;
                kernel.bytes += bytes;
            } else {
                times.push(KernelTime {
                    name,
                    calls: 1,
                    time,
                    bytes,
                });
            }
            start = Instant::now();
        })?;
        Ok(times)
    }

    fn traffic(&self) -> Option<Traffic> {
        self.paged.as_ref().map(Paged::traffic)
    }

    fn assist(&mut self, share: &ExpertShare, output: &mut [f32]) -> Result<()> {
        let assisting = Assisting::new(share, output.len(), self.set)?;
        let (shared, own) = assisting.scratch_bytes();
        let bytes = shared + own * self.pool.threads();
        if bytes > self.assist_scratch.bytes() {
            self.assist_scratch = Region::new(bytes)?;
        }
        // SAFETY: nothing else uses this region.
        let (shared, own) =
            unsafe { &mut *self.assist_scratch.values(0, bytes) }.split_at_mut(shared);
        self.pool.linger();
        let mut threads = Threads::new(&mut self.pool, own);
        assisting.run(output, &mut threads, &mut Space::new(shared));
        Ok(())
    }

    /// The best of a few products with an f32 matrix that is too large for any cache.
    fn bandwidth(&mut self) -> Result<f64> {
        const COLUMNS: usize = 4096;
        const PANEL_BYTES: usize = PANEL * COLUMNS * size_of::<f32>();
        let bytes = (self.memory() / 4).min(1 << 30) as usize;
        let (set, panels) = (self.set, bytes.div_ceil(PANEL_BYTES));
        let region = Region::dense(panels * PANEL_BYTES)?;
        // SAFETY: nothing else uses the new region, which outlives the slice.
        let matrix = unsafe { &mut *region.values(0, panels * PANEL * COLUMNS) };
        // Pages that were never written would all be one page.
        matrix.fill(1.0);
        let weights = Weights::from_floats(matrix, COLUMNS);
        let input = Inputs::new(Grid::new(&matrix[..COLUMNS], COLUMNS), None);
        let mut best = Duration::MAX;
        for _ in 0..5 {
            let start = Instant::now();
            self.pool.run(panels, &|tasks, _| {
                for panel in tasks {
                    let keep = &mut |_, lines: &[_]| _ = black_box(lines);
                    float_dots(set, &weights, nth(panel, PANEL), &input, keep);
                }
            });
            best = best.min(start.elapsed());
        }
        Ok((panels * PANEL_BYTES) as f64 / best.as_secs_f64())
    }
}
