//! Finds the kernels of some plans that fail, and moves their operations until none does.

use std::collections::{BTreeSet, HashSet};

use rayon::prelude::*;
use rorqual_kernels::Launch;
use rorqual_ops::{Backend, Error, Plan, Result};

use super::moves::{Level, Segment};
use super::probe::{Probe, Subject};
use super::{Duty, Fallback, Staged, not_loaded};
use crate::Gpu;
use crate::backend::writes;
use crate::lower::Lowered;

/// A way to break every kernel whose name starts with some words.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub enum Fault {
    /// It does not compile.
    Refused(String),
    /// It runs no threads.
    Idle(String),
}

impl Fault {
    fn strikes(&self, launch: &Launch) -> bool {
        let (Self::Refused(name) | Self::Idle(name)) = self;
        launch.name.split(" + ").any(|it| it.starts_with(name))
    }
}

/// What lowering a segment depends on. Unlike the host, it can be shared between threads.
pub struct Lowering<'a> {
    gpu: &'a Gpu,
    unbundled: bool,
    fault: Option<&'a Fault>,
}

impl Lowering<'_> {
    pub fn lower(&self, level: Level, plan: &Plan) -> Result<Lowered> {
        let bundled = level == Level::Tuned && !self.unbundled;
        let mut lowered = self.gpu.lower(plan, bundled)?;
        for launch in &mut lowered.launches {
            if let Some(fault) = self.fault.filter(|fault| fault.strikes(launch)) {
                // To the ledger and the cache, a broken kernel is another kernel.
                launch.variant ^= 1 + u64::from(matches!(fault, Fault::Idle(_)));
                launch.cubes = [0; 3];
            }
        }
        Ok(lowered)
    }
}

/// A segment for the GPU.
struct Part {
    segment: Segment,
    lowered: Lowered,
}

impl Part {
    /// The operations of the whole plan that a launch does part of, or prepares an input for.
    fn served_by(&self, launch: &Launch) -> Vec<usize> {
        let reads = |other: &&Launch| {
            let mut blocks = other.buffers.iter().filter_map(|it| it.place());
            blocks.any(|place| writes(launch, place.block))
        };
        let launches = match launch.served[..] {
            [] => self.lowered.launches.iter().filter(reads).collect(),
            _ => vec![launch],
        };
        let served = launches.into_iter().flat_map(|it| &it.served);
        served.map(|&op| self.segment.indices[op]).collect()
    }
}

/// A plan, and those of its segments that are for the GPU.
struct Candidate<'a> {
    plan: &'a Plan,
    parts: Vec<Part>,
}

impl Candidate<'_> {
    fn launches(&self) -> impl Iterator<Item = (&Part, &Launch)> + Clone {
        let parts = self.parts.iter();
        parts.flat_map(|part| part.lowered.launches.iter().map(move |it| (part, it)))
    }
}

/// Launches that may be at fault, each with its plan and its part of that.
type Blamed<'a> = Vec<(&'a Plan, &'a Part, &'a Launch)>;

struct Failure {
    kernel: String,
    cause: String,
}

impl Fallback {
    pub(super) fn lowering(&self) -> Lowering<'_> {
        Lowering {
            gpu: &self.gpu,
            unbundled: self.moves.unbundled,
            fault: self.fault.as_ref(),
        }
    }

    /// Moves operations until every kernel of `plans` has passed its check. Those that
    /// passed in an earlier run are loaded only if the plans are wanted `now`.
    pub(super) fn settle(&mut self, plans: &[Plan], now: bool) -> Result<()> {
        plans.par_iter().try_for_each(Plan::check)?;
        let (before, mut last) = (self.moves.clone(), None);
        // Plans that are ready must move along, and may then need new kernels themselves.
        let mut ready = Vec::new();
        while let Some(failure) = self.find_failure(plans.iter().chain(&ready), now)? {
            tracing::debug!("the kernel `{}` {}", failure.kernel, failure.cause);
            ready = self.plans.iter().map(|it| it.plan.clone()).collect();
            let loaded = self.loaded.iter().map(|(plan, _)| plan);
            (self.moves).follow(plans.iter().chain(&ready).chain(loaded));
            let cause = failure.cause.lines().next().unwrap_or_default();
            let failed = format!("the kernel `{}` {cause}", failure.kernel);
            // A host with only its own part must load anew to take more.
            let reloads = self.host.is_some() && self.moves.need_host() && !before.need_host();
            if self.in_use && (reloads || !self.moves.has_same_caches(&before)) {
                self.moves = before;
                return Err(Error::Device(format!(
                    "{failed}, and caches that are in use cannot move to the CPU; use another --device"
                )));
            }
            last = Some(failed);
        }
        let Some(failed) = last else { return Ok(()) };
        if !before.need_host() && self.moves.need_host() {
            self.host = None;
        }
        let warning = format!(
            "{failed}; going on more slowly on {}. Please report this, with the output of `rorqual doctor`",
            self.name()
        );
        tracing::warn!("warning: {warning}");
        self.warnings.push(warning);
        for (index, plan) in ready.into_iter().enumerate() {
            let stages = self.stages(&plan)?;
            self.plans[index] = Staged { plan, stages };
        }
        Ok(())
    }

    /// Also moves the operations that the failure is blamed on.
    fn find_failure<'a>(
        &mut self,
        plans: impl Iterator<Item = &'a Plan>,
        now: bool,
    ) -> Result<Option<Failure>> {
        let (lowering, ledger, moves) = (self.lowering(), &self.ledger, &self.moves);
        let part = |segment: Segment| {
            let lowered = lowering.lower(segment.level, &segment.plan)?;
            Ok(Part { segment, lowered })
        };
        let candidates = Vec::from_iter(plans).into_par_iter().map(|plan| {
            let segments = moves.cut(plan).into_iter();
            let parts = segments.filter(|it| it.level != Level::Host).map(part);
            let parts = parts.collect::<Result<_>>()?;
            let candidate = Candidate { plan, parts };
            let passed = candidate.launches().all(|(_, it)| ledger.has(it.variant));
            Ok((now || !passed).then_some(candidate))
        });
        let candidates = candidates.filter_map(Result::transpose);
        let candidates: Vec<Candidate> = candidates.collect::<Result<_>>()?;

        let launches = (candidates.iter())
            .flat_map(|it| it.launches().map(|(part, launch)| (it.plan, part, launch)));
        let refused = |launch: &Launch| match &self.fault {
            Some(fault @ Fault::Refused(_)) => fault.strikes(launch),
            _ => false,
        };
        self.gpu.compile(launches.clone().map(|it| it.2), refused);
        let broken: Blamed = (launches.filter(|it| self.gpu.failure(it.2).is_some())).collect();
        if let Some(&(.., launch)) = broken.last() {
            let why = self.gpu.failure(launch).unwrap_or_default();
            self.blame(&broken);
            return Ok(Some(Failure {
                kernel: launch.name.clone(),
                cause: format!("does not compile: {why}"),
            }));
        }
        let mut probes = candidates.iter().map(|candidate| self.probe(candidate));
        probes.find_map(Result::transpose).transpose()
    }

    /// A dispatch that serves several operations is taken apart before any of them is moved.
    fn blame(&mut self, blamed: &Blamed) {
        if !self.moves.unbundled && blamed.iter().any(|it| it.2.served.len() > 1) {
            self.moves.unbundled = true;
            return;
        }
        for &(plan, part, launch) in blamed {
            for op in part.served_by(launch) {
                (self.moves).demote(&plan.ops[op], plan.shape.phase, part.segment.level);
            }
        }
    }

    /// Compares the first use of each unchecked kernel with the host.
    fn probe(&mut self, candidate: &Candidate) -> Result<Option<Failure>> {
        let (Candidate { plan, parts }, mut seen) = (candidate, HashSet::new());
        let new = |(_, it): &(_, &Launch)| !self.ledger.has(it.variant) && seen.insert(it.variant);
        let served = candidate.launches().filter(new);
        let served: BTreeSet<usize> = served.flat_map(|(part, it)| part.served_by(it)).collect();
        if served.is_empty() {
            return Ok(None);
        }
        let capacity = self.loaded.as_ref().ok_or_else(not_loaded)?.1;
        let visible = |id: usize| (parts.iter()).any(|it| it.lowered.buffers[id].floats.is_some());
        let on_gpu = parts.iter().flat_map(|part| &part.segment.indices);
        let probe = Probe::new(plan, capacity, on_gpu.copied().collect(), &visible).of(served);

        let (borrowed, mut saved) = (probe.borrowed_rows(), Vec::new());
        self.gpu.save(&borrowed, &mut saved)?;
        let (mut host, mut stages) = ((self.open_host)(Duty::Check)?, Vec::new());
        for Segment { level, plan, .. } in parts.iter().map(|part| &part.segment) {
            let lowered = self.lowering().lower(*level, plan)?;
            stages.push((self.gpu.add_lowered(plan.clone(), lowered)?, plan));
        }
        let subject = Subject {
            device: &mut self.gpu,
            stages: &stages,
            watch: Gpu::watch,
        };
        let departure = probe.run(subject, &mut *host);
        self.gpu.forget_from(stages[0].0);
        self.gpu.restore(&borrowed, &saved)?;

        let Some(departure) = departure? else {
            self.ledger.add(candidate.launches().map(|it| it.1.variant));
            return Ok(None);
        };
        let ops = probe.sources(departure.op);
        let launches = candidate.launches().map(|(part, it)| (*plan, part, it));
        let serves = |it: &(_, &Part, _)| it.1.served_by(it.2).iter().any(|op| ops.contains(op));
        let blamed: Blamed = launches.filter(serves).collect();
        self.blame(&blamed);
        let names = Vec::from_iter(BTreeSet::from_iter(blamed.iter().map(|it| &*it.2.name)));
        Ok(Some(Failure {
            kernel: names.join("` or `"),
            cause: format!("is wrong: {}", departure.why),
        }))
    }
}
