//! The CPU back end, recording its calls and failing on demand.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use rorqual_cpu::Cpu;
use rorqual_ops::{
    Backend, Buffer, CacheRun, Capacity, Error, KernelTime, Op, Outcome, Phase, Plan, Prepared,
    Result, Shape, Step,
};

pub const PROMPT_ROWS: usize = 64;

#[derive(Default)]
pub struct Log {
    pub loads: usize,
    pub prepared: Vec<Shape>,
    pub reads: usize,
    /// The operations and rows of each chunk of a prompt.
    pub chunks: Vec<(usize, usize)>,
    /// The logits at the end of the last prompt.
    pub prompt_logits: Vec<f32>,
    /// The tokens of every decode step, a drafter's too.
    pub decoded: Vec<Vec<u32>>,
    /// Fails each step that has this token.
    pub poison: Option<u32>,
}

pub struct Watched {
    inner: Cpu,
    /// Each plan's phase, count of operations, and logits.
    plans: HashMap<Prepared, (Phase, usize, Option<Buffer>)>,
    pub log: Arc<Mutex<Log>>,
    pub prompt_rows: usize,
    /// Its memory, if it poses as a card with its own.
    pub card: Option<u64>,
}

impl Default for Watched {
    fn default() -> Self {
        Self {
            inner: Cpu::new(Some(1)).unwrap(),
            plans: HashMap::new(),
            log: Arc::default(),
            prompt_rows: PROMPT_ROWS,
            card: None,
        }
    }
}

impl Backend for Watched {
    fn name(&self) -> String {
        "watched".into()
    }

    fn memory(&self) -> u64 {
        self.card.unwrap_or_else(|| self.inner.memory())
    }

    fn shares_memory(&self) -> bool {
        self.card.is_none()
    }

    fn scratch_bytes(&self, plan: &Plan) -> Result<u64> {
        // Small beside the caches, as on a real device.
        Ok(100 * plan.shape.rows as u64)
    }

    fn prompt_rows(&self) -> usize {
        self.prompt_rows
    }

    fn load(&mut self, plan: &Plan, room: Capacity, tell: &(dyn Fn(u64) + Sync)) -> Result<()> {
        self.log.lock().unwrap().loads += 1;
        self.inner.load(plan, room, tell)
    }

    fn prepare(&mut self, plan: Plan) -> Result<Prepared> {
        self.log.lock().unwrap().prepared.push(plan.shape);
        let logits = plan.ops.iter().find_map(|op| match op {
            Op::Pick(pick) => Some(pick.logits),
            _ => None,
        });
        let facts = (plan.shape.phase, plan.ops.len(), logits);
        let prepared = self.inner.prepare(plan)?;
        self.plans.insert(prepared, facts);
        Ok(prepared)
    }

    fn write(&mut self, plan: Prepared, input: Buffer, values: &[f32]) -> Result<()> {
        self.inner.write(plan, input, values)
    }

    fn run(&mut self, plan: Prepared, step: &Step) -> Result<Outcome> {
        let outcome = self.inner.run(plan, step)?;
        let tokens: Vec<u32> = step.iter().flat_map(|span| span.tokens).copied().collect();
        let mut log = self.log.lock().unwrap();
        if log.poison.is_some_and(|token| tokens.contains(&token)) {
            return Err(Error::Device("the device failed".into()));
        }
        match self.plans[&plan] {
            (Phase::Decode, ..) => log.decoded.push(tokens),
            (Phase::Prompt, operations, logits) => {
                log.chunks.push((operations, tokens.len()));
                if let Some(logits) = logits {
                    log.prompt_logits = self.inner.read(plan, logits, 1)?;
                }
            }
        }
        Ok(outcome)
    }

    fn save(&mut self, runs: &[CacheRun], bytes: &mut Vec<u8>) -> Result<()> {
        self.inner.save(runs, bytes)
    }

    fn restore(&mut self, runs: &[CacheRun], bytes: &[u8]) -> Result<()> {
        self.inner.restore(runs, bytes)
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
