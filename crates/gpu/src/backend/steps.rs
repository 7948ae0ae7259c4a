//! Runs a step: as one recording, or with paged experts as one between each two pauses.

use std::ops::Range;
use std::time::Instant;

use rorqual_kernels::step;
use rorqual_ops::{KernelTime, Op, Outcome, Prepared, Result, Step};

use super::{Gpu, add_time};
use crate::device::{Address, Dispatch, Recording};
use crate::lower::Pause;
use crate::pager::{Pager, Running};

/// Some neighbouring dispatches, for when all before them have ended.
pub(super) fn piece(dispatches: &[Dispatch], range: Range<usize>) -> Vec<Dispatch> {
    let mut piece = dispatches[range.clone()].to_vec();
    for dispatch in &mut piece {
        let within = dispatch
            .after
            .iter()
            .filter_map(|it| it.checked_sub(range.start));
        dispatch.after = within.collect();
    }
    piece
}

fn row_count(spans: &Step) -> usize {
    spans.iter().map(|span| span.tokens.len()).sum()
}

impl Gpu {
    /// Records a plan's pieces, unless that is done.
    pub(super) fn record(&mut self, plan: Prepared) -> Result<()> {
        let ready = self.ready(plan)?;
        if ready.recordings.len() > ready.program.lowered.pauses.len() {
            return Ok(());
        }
        let (dispatches, shape) = (self.dispatch_list(ready)?, ready.program.plan.shape);
        let ready = &mut self.plans[plan.0];
        for range in ready.program.lowered.pieces().skip(ready.recordings.len()) {
            // SAFETY: the plan passed its check, lowering sized every block from it, and each step
            // is checked against it before it runs. Before a piece starts, the pager has listed
            // each expert that its ids name.
            let recording = unsafe { self.device.record(&piece(&dispatches, range), shape) }?;
            ready.recordings.push(recording);
        }
        Ok(())
    }

    /// Sends a step with all that was written for it, and says where it goes.
    pub(super) fn send_step(&mut self, plan: Prepared, spans: &Step) -> Result<Address> {
        let ready = self.ready(plan)?;
        let (shape, paused) = (
            ready.program.plan.shape,
            !ready.program.lowered.pauses.is_empty(),
        );
        let address = self.address(ready, ready.program.lowered.step)?;
        step::encode(spans, shape.rows, &mut self.words);
        let words = bytemuck::cast_slice(&self.words);
        self.outbox.push(&mut *self.device, address, words)?;
        self.outbox.flush(&mut *self.device)?;
        if let Some(pager) = self.pager.as_mut().filter(|_| paused) {
            pager.begin_step(shape.phase, row_count(spans))?;
        }
        Ok(address)
    }

    pub(super) fn run_unchecked(&mut self, plan: Prepared, spans: &Step) -> Result<Outcome> {
        self.record(plan)?;
        let step = self.send_step(plan, spans)?;
        let pauses = self.plans[plan.0].program.lowered.pauses.len();
        for index in 0..pauses {
            self.device.start(self.plans[plan.0].recordings[index])?;
            self.page(plan, spans, index, Pager::look_ahead)?;
            self.page(plan, spans, index, Pager::attend)?;
        }
        self.replay(plan, self.plans[plan.0].recordings[pauses], step, spans)
    }

    /// Has the pager work on one of a plan's pauses.
    pub(super) fn page(
        &mut self,
        plan: Prepared,
        spans: &Step,
        pause: usize,
        work: fn(&mut Pager, &mut Running, &Pause) -> Result<()>,
    ) -> Result<()> {
        let (program, scratch) = (&self.plans[plan.0].program, self.scratch()?);
        let mut running = Running {
            device: &mut *self.device,
            resident: &self.resident,
            plan: &program.plan,
            rows: row_count(spans),
            address: &|place| program.address(place, &self.resident, scratch),
        };
        let pager = self.pager.as_mut().expect("only then are there pauses");
        let done = work(pager, &mut running, &program.lowered.pauses[pause]);
        if done.is_err() {
            // The next step may start the same recording, which must have ended by then.
            self.device.receive(&[])?;
        }
        done
    }

    /// Runs a recording of a plan's last dispatches, once the step is on its way.
    pub(super) fn replay(
        &mut self,
        plan: Prepared,
        recording: Recording,
        step: Address,
        spans: &Step,
    ) -> Result<Outcome> {
        let (plan, rows) = (&self.plans[plan.0].program.plan, row_count(spans));
        let picked = plan.ops.iter().rev().find_map(|op| match op {
            Op::Pick(pick) => Some(plan.rows(pick.logits).min(rows)),
            _ => None,
        });
        let bytes = 0..4 * step::outcome_words(plan.shape.rows);
        let reply = self.device.run(recording, &[(bytes, step)])?;
        let reply: Vec<u32> = bytemuck::pod_collect_to_vec(reply);
        let (faults, picks) = reply.split_at(plan.shape.rows);
        Ok(Outcome {
            picks: picks[..picked.unwrap_or(0)].to_vec(),
            faults: faults[..rows].iter().map(|&flag| flag != 0).collect(),
        })
    }

    /// Runs each dispatch and each pause's errand alone.
    pub(super) fn time_step(&mut self, plan: Prepared, spans: &Step) -> Result<Vec<KernelTime>> {
        self.send_step(plan, spans)?;
        let ready = self.ready(plan)?;
        let (dispatches, lowered) = (self.dispatch_list(ready)?, &ready.program.lowered);
        let errands = Vec::from_iter(lowered.pauses.iter().map(|pause| pause.errand.name()));
        let mut kernels = Vec::new();
        let mut add = |name: &str, time, bytes| {
            let name = name.into();
            add_time(
                &mut kernels,
                KernelTime {
                    name,
                    calls: 1,
                    time,
                    bytes,
                },
            );
        };
        for (index, range) in Vec::from_iter(lowered.pieces()).into_iter().enumerate() {
            // SAFETY: as in `record`.
            let times = unsafe { self.device.time(&piece(&dispatches, range.clone())) }?;
            let launches = &self.plans[plan.0].program.lowered.launches[range];
            for (launch, time) in launches.iter().zip(times) {
                add(&launch.name, time, launch.weight_bytes);
            }
            if let Some(name) = errands.get(index) {
                let read = |gpu: &Self| gpu.pager.as_ref().map_or(0, |it| it.traffic().bytes_read);
                let (began, before) = (Instant::now(), read(self));
                self.page(plan, spans, index, Pager::attend)?;
                self.device.await_beside()?;
                add(name, began.elapsed(), read(self) - before);
            }
        }
        Ok(kernels)
    }
}
