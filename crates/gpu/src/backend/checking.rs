//! What the check of new kernels needs of a [`Gpu`].

use std::collections::HashMap;
use std::path::PathBuf;

use rorqual_kernels::{Binding, Launch, Profile};
use rorqual_ops::{Buffer, Outcome, Plan, Prepared, Result, Step};
use xxhash_rust::xxh3::xxh3_64;

use super::Gpu;
use super::steps::piece;
use crate::lower::{Lowered, lower};
use crate::pager::Pager;

impl Gpu {
    /// Where to note the kernels that work on this device with this driver.
    pub(crate) fn ledger_path(&self) -> Option<PathBuf> {
        let key = xxh3_64(format!("{} {}", self.adapter.name, self.driver()).as_bytes());
        Some(self.pipelines.folder()?.join(format!("checked-{key:016x}")))
    }

    pub(crate) fn lower(&self, plan: &Plan, bundled: bool) -> Result<Lowered> {
        let profile = Profile {
            bundle_buffers: self.profile.bundle_buffers * usize::from(bundled),
            ..self.profile
        };
        lower(plan, &self.resident.inventory, profile)
    }

    /// Makes all their pipelines together, but for those that a test has `refused`.
    pub(crate) fn compile<'a>(
        &mut self,
        launches: impl Iterator<Item = &'a Launch> + Clone,
        refused: impl Fn(&Launch) -> bool,
    ) {
        for launch in launches.clone().filter(|launch| refused(launch)) {
            let why = "it was made to fail".into();
            self.pipelines.substitute(launch.variant, Err(why));
        }
        self.pipelines.make_all(&*self.device, launches);
    }

    pub(crate) fn failure(&self, launch: &Launch) -> Option<String> {
        self.pipelines.failure(launch).map(Into::into)
    }

    /// Runs a step with stops, to read each of `wanted` before its memory is used again.
    pub(crate) fn watch(
        &mut self,
        plan: Prepared,
        spans: &Step,
        wanted: &[(Buffer, usize)],
    ) -> Result<(HashMap<usize, Vec<f32>>, Outcome)> {
        self.check(plan, spans)?;
        let ready = self.ready(plan)?;
        let (dispatches, lowered) = (self.dispatch_list(ready)?, &ready.program.lowered);
        let shape = ready.program.plan.shape;
        let stop = |&(buffer, rows): &(Buffer, usize)| {
            let block = lowered.buffers[buffer.id].floats?.block;
            let last = lowered.launches.iter().rposition(|it| writes(it, block))?;
            Some((last + 1, Some((buffer, rows))))
        };
        let mut stops: Vec<_> = wanted.iter().filter_map(stop).collect();
        stops.extend(lowered.pieces().map(|piece| (piece.end, None)));
        stops.sort_by_key(|&(end, _)| end);

        let pauses = Vec::from_iter(lowered.pauses.iter().map(|pause| pause.after));

        let step = self.send_step(plan, spans)?;
        let (mut seen, mut outcome, mut done) = (HashMap::new(), Outcome::default(), 0);
        for (end, wanted) in stops {
            if end > done {
                if let Ok(pause) = pauses.binary_search(&done) {
                    self.page(plan, spans, pause, Pager::attend)?;
                }
                // SAFETY: as in `record`, and those before these have ended.
                let piece = unsafe { self.device.record(&piece(&dispatches, done..end), shape) }?;
                let ran = self.replay(plan, piece, step, spans);
                self.device.discard(piece);
                (outcome, done) = (ran?, end);
            }
            if let Some((buffer, rows)) = wanted {
                seen.insert(buffer.id, self.read_unchecked(plan, buffer, rows)?);
            }
        }
        Ok((seen, outcome))
    }
}

pub(crate) fn writes(launch: &Launch, block: usize) -> bool {
    let written = |it: &Binding| matches!(it, Binding::Write(place) if place.block == block);
    launch.buffers.iter().any(written)
}
