//! The reference back end, counting its calls and failing on demand.

use std::sync::{Arc, Mutex};

use rorqual_ops::reference::Reference;
use rorqual_ops::{
    Backend, Buffer, Capacity, Error, KernelTime, Outcome, Plan, Prepared, Result, Shape, Step,
};

pub const PROMPT_ROWS: usize = 64;

#[derive(Default)]
pub struct Log {
    pub loads: usize,
    pub prepared: Vec<Shape>,
    pub reads: usize,
    pub fail_next_run: bool,
}

#[derive(Default)]
pub struct Watched {
    inner: Reference,
    pub log: Arc<Mutex<Log>>,
    /// In place of [`PROMPT_ROWS`].
    pub prompt_rows: Option<usize>,
}

impl Backend for Watched {
    fn name(&self) -> String {
        "watched".into()
    }

    fn memory(&self) -> u64 {
        self.inner.memory()
    }

    fn scratch_bytes(&self, plan: &Plan) -> Result<u64> {
        // Small beside the caches, as on a real device.
        Ok(100 * plan.shape.rows as u64)
    }

    fn prompt_rows(&self) -> usize {
        self.prompt_rows.unwrap_or(PROMPT_ROWS)
    }

    fn load(&mut self, plan: &Plan, room: Capacity, tell: &(dyn Fn(u64) + Sync)) -> Result<()> {
        self.log.lock().unwrap().loads += 1;
        self.inner.load(plan, room, tell)
    }

    fn prepare(&mut self, plan: Plan) -> Result<Prepared> {
        self.log.lock().unwrap().prepared.push(plan.shape);
        self.inner.prepare(plan)
    }

    fn write(&mut self, plan: Prepared, input: Buffer, values: &[f32]) -> Result<()> {
        self.inner.write(plan, input, values)
    }

    fn run(&mut self, plan: Prepared, step: &Step) -> Result<Outcome> {
        if std::mem::take(&mut self.log.lock().unwrap().fail_next_run) {
            return Err(Error::Device("the device was lost".into()));
        }
        self.inner.run(plan, step)
    }

    fn read(&mut self, plan: Prepared, output: Buffer, rows: usize) -> Result<Vec<f32>> {
        self.log.lock().unwrap().reads += 1;
        self.inner.read(plan, output, rows)
    }

    fn profile(&mut self, plan: Prepared, step: &Step) -> Result<Vec<KernelTime>> {
        self.inner.profile(plan, step)
    }

    fn bandwidth(&mut self) -> Result<f64> {
        self.inner.bandwidth()
    }
}
