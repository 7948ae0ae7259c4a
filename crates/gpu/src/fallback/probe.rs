//! Runs a plan's own kernels on its own weights, and a host back end beside them.
//!
//! The host runs one operation at a time, from the device's inputs to that operation. So errors
//! do not add up, and the first operation that departs is the one at fault.

mod inputs;
mod rows;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fastrand::Rng;
use rorqual_ops::scalar::all_finite;
use rorqual_ops::{
    Backend, Buffer, Cache, Capacity, MAX_DECODE_ROWS, Op, Outcome, PAGE_TOKENS, Placement, Plan,
    Precision, Prepared, Result, Shape, Span, Step, identity,
};

use super::segment::{self, Values};
use rows::Scribe;

/// Where the probe's steps end. Each ends a group of every compressor. At the first, new rows
/// are much of what attention sees, and at the second a selection has twice the keys it needs.
const ENDS: [usize; 2] = [128, 17 * PAGE_TOKENS];

/// A near tie or an outlier may spoil a row once, and a fault may give the right id by chance. So
/// a row in doubt is tried this often, and may be right only once.
const ATTEMPTS: usize = 4;

const HOST_CAPACITY: Capacity = Capacity {
    sequences: 1,
    pages: 2,
};

pub struct Departure {
    pub op: usize,
    pub why: String,
}

/// What is wrong, by operation and row.
type Suspects = BTreeMap<(usize, usize), String>;

/// Runs a step, and gives so many rows of each of some buffers.
type Watch<B> = fn(&mut B, Prepared, &Step, &[(Buffer, usize)]) -> Result<(Values, Outcome)>;

/// A device, and the segments of the plan that it has prepared. Where they need the results of
/// other segments, they get random ones.
pub struct Subject<'a, B: ?Sized> {
    pub device: &'a mut B,
    pub stages: &'a [(Prepared, &'a Plan)],
    pub watch: Watch<B>,
}

/// One operation, as the host has prepared it.
struct Witness {
    op: usize,
    prepared: Prepared,
    plan: Plan,
}

pub struct Probe<'a> {
    plan: &'a Plan,
    capacity: Capacity,
    /// The operations on the device.
    all: BTreeSet<usize>,
    /// Those of them that the host runs too.
    checked: BTreeSet<usize>,
    /// Whether the device has a buffer as floats, by id.
    visible: &'a dyn Fn(usize) -> bool,
    /// Whether it is the model that is in doubt, on a back end of any kind. It is then a departure
    /// if the host too gives a value that is not finite, and saved rows are not looked into.
    doubts_model: bool,
}

/// Runs a plan on a back end that has loaded it, and every operation again on `reference`.
/// Describes the first whose results differ or are not finite. The caches lose what they held.
pub fn first_departure<B: Backend + ?Sized>(
    backend: &mut B,
    plan: &Plan,
    capacity: Capacity,
    reference: &mut dyn Backend,
) -> Result<Option<String>> {
    let mut plan = plan.clone();
    plan.outputs = plan.ops.iter().flat_map(Op::writes).collect();
    let probe = Probe {
        doubts_model: true,
        ..Probe::new(&plan, capacity, (0..plan.ops.len()).collect(), &|_| true)
    };
    let prepared = backend.prepare(plan.clone())?;
    let watch: Watch<B> = |backend, prepared, step, wanted| {
        let outcome = backend.run(prepared, step)?;
        let read = |&(it, rows): &(Buffer, _)| Ok((it.id, backend.read(prepared, it, rows)?));
        Ok((wanted.iter().map(read).collect::<Result<_>>()?, outcome))
    };
    let subject = Subject {
        device: backend,
        stages: &[(prepared, &plan)],
        watch,
    };
    let departure = probe.run(subject, reference)?;
    Ok(departure.map(|Departure { op, why }| {
        let weights = plan.ops[op].matrices().into_iter().next();
        let weights = weights.map_or(String::new(), |it| format!(", on {}", it.name));
        format!("operation {op} of {}{weights}: {why}", plan.ops.len())
    }))
}

impl<'a> Probe<'a> {
    pub fn new(
        plan: &'a Plan,
        capacity: Capacity,
        all: BTreeSet<usize>,
        visible: &'a dyn Fn(usize) -> bool,
    ) -> Self {
        Self {
            plan,
            capacity,
            checked: all.clone(),
            all,
            visible,
            doubts_model: false,
        }
    }

    /// Checks only `ops`, their readers, and whatever it takes to see their results.
    pub fn of(mut self, mut ops: BTreeSet<usize>) -> Self {
        // A reader may take a result in another form than the floats that are compared.
        let results = ops.iter().flat_map(|&op| self.plan.ops[op].writes());
        let results: BTreeSet<usize> = results.map(|buffer| buffer.id).collect();
        let reads = |op: &Op| op.reads().iter().any(|it| results.contains(&it.id));
        ops.extend(self.all.iter().filter(|&&op| reads(&self.plan.ops[op])));
        self.checked = self.linked(ops, self.plan.ops.len());
        self
    }

    /// Adds those before `end` that share with `ops` a cache, or a buffer that cannot be seen.
    fn linked(&self, mut ops: BTreeSet<usize>, end: usize) -> BTreeSet<usize> {
        let links = |op: &Op| -> Vec<usize> {
            let buffers = op.reads().into_iter().chain(op.writes()).map(|it| it.id);
            let hidden = buffers.filter(|&id| !(self.visible)(id));
            // No cache has an address as low as a buffer's id.
            hidden
                .chain(op.caches().into_iter().map(identity))
                .collect()
        };
        let links: Vec<_> = self.plan.ops.iter().map(links).collect();
        loop {
            let held: BTreeSet<_> = ops.iter().flat_map(|&op| &links[op]).collect();
            let known = ops.len();
            let shares = |&&op: &&usize| links[op].iter().any(|link| held.contains(link));
            ops.extend(self.all.range(..end).filter(shares));
            if ops.len() == known {
                return ops;
            }
        }
    }

    /// An operation, and the earlier ones whose errors would first show in its results.
    pub fn sources(&self, op: usize) -> BTreeSet<usize> {
        self.linked([op].into(), op)
    }

    /// Those on the device, each once.
    fn caches(&self) -> Vec<&'a Arc<Cache>> {
        let caches = self.all.iter().flat_map(|&op| self.plan.ops[op].caches());
        let caches = BTreeMap::from_iter(caches.map(|cache| (identity(cache), cache)));
        caches.into_values().collect()
    }

    fn rows(&self) -> usize {
        let Shape { rows, context, .. } = self.plan.shape;
        rows.min(context).min(MAX_DECODE_ROWS)
    }

    pub fn run<B: Backend + ?Sized>(
        &self,
        mut subject: Subject<B>,
        host: &mut dyn Backend,
    ) -> Result<Option<Departure>> {
        // The host needs room only for the probe's rows, and rounds nothing but its caches.
        let mut small = self.plan.clone();
        (small.shape.rows, small.precision) = (self.rows(), Precision::Exact);
        // It reads the few experts that those rows choose where they lie.
        small.placement = Placement::default();
        (small.buffers.iter_mut()).for_each(|it| it.rows = it.rows.min(self.rows()));
        let covered = segment::extract(&small, self.checked.iter().copied());
        host.load(&covered, HOST_CAPACITY, &|_| {})?;
        self.fill_caches(host, covered.caches())?;
        if let Err(error) = self.fill_caches(subject.device, self.caches()) {
            let cached = |&&op: &&usize| !self.plan.ops[op].caches().is_empty();
            let why = format!("a cache cannot be filled, as {error}");
            return Ok(self
                .all
                .iter()
                .find(cached)
                .map(|&op| Departure { op, why }));
        }
        let mut witnesses = Vec::new();
        for &op in &self.checked {
            let plan = segment::extract(&small, [op]);
            let prepared = host.prepare(plan.clone())?;
            witnesses.push(Witness { op, prepared, plan });
        }
        let mut scribe = (!self.doubts_model)
            .then(|| self.scribe(&small))
            .transpose()?;

        let reach = match self.capacity.pages {
            0 | 1 => self.plan.shape.context.min(PAGE_TOKENS),
            _ => self.plan.shape.context,
        };
        let depths = if covered.caches().is_empty() { 1 } else { 2 };
        for end in BTreeSet::from_iter(ENDS[..depths].iter().map(|&end| end.min(reach))) {
            let mut failures = BTreeMap::<_, Vec<String>>::new();
            for seed in 0..ATTEMPTS {
                if failures.is_empty() && seed * self.rows() >= 2 {
                    break;
                }
                let scribe = scribe.as_mut();
                let suspects =
                    self.attempt(&mut subject, host, &witnesses, scribe, end, seed as u64)?;
                for (place, why) in suspects {
                    failures.entry(place).or_default().push(why);
                }
            }
            if let Some((&(op, _), whys)) = failures.iter().find(|it| it.1.len() >= ATTEMPTS - 1) {
                let why = format!("{} {}", self.plan.ops[op].name(), whys[0]);
                return Ok(Some(Departure { op, why }));
            }
        }
        Ok(None)
    }

    /// Runs a step on the device. Gives what it can of the witnesses' buffers, and the picks.
    fn observe<B: Backend + ?Sized>(
        &self,
        subject: &mut Subject<B>,
        witnesses: &[Witness],
        step: &Step,
        rng: &mut Rng,
    ) -> Result<(Values, Vec<u32>)> {
        let rows = |buffer: Buffer| self.rows().min(self.plan.rows(buffer));
        let plans = witnesses.iter().map(|witness| &witness.plan);
        let used = plans.flat_map(|plan| plan.inputs.iter().chain(&plan.outputs));
        let used: BTreeSet<usize> = used.map(|buffer| buffer.id).collect();
        let (mut values, mut picks) = (Values::new(), Vec::new());
        for &(prepared, plan) in subject.stages {
            for &input in &plan.inputs {
                let random = || {
                    (0..rows(input))
                        .flat_map(|_| self.input_row(input, rng))
                        .collect()
                };
                let given = values.entry(input.id).or_insert_with(random);
                subject.device.write(prepared, input, given)?;
            }
            let is_wanted = |it: &Buffer| used.contains(&it.id) || plan.outputs.contains(it);
            let written = plan.ops.iter().flat_map(Op::writes).filter(is_wanted);
            let wanted = Vec::from_iter(written.map(|buffer| (buffer, rows(buffer))));
            let (seen, outcome) = (subject.watch)(subject.device, prepared, step, &wanted)?;
            values.extend(seen);
            picks.extend(outcome.picks);
        }
        Ok((values, picks))
    }

    fn attempt<B: Backend + ?Sized>(
        &self,
        subject: &mut Subject<B>,
        host: &mut dyn Backend,
        witnesses: &[Witness],
        scribe: Option<&mut Scribe>,
        end: usize,
        seed: u64,
    ) -> Result<Suspects> {
        let (rows, mut rng) = (self.rows(), Rng::with_seed(seed));
        let vocabulary = self.plan.vocabulary().min(u32::MAX as usize) as u32;
        let step = [Span {
            slot: 0,
            pages: &self.pages(end),
            position: end - rows,
            tokens: &Vec::from_iter((0..rows).map(|_| rng.u32(..vocabulary))),
        }];
        let (mut values, picks) = self.observe(subject, witnesses, &step, &mut rng)?;

        let mut suspects = Suspects::new();
        for &Witness {
            op,
            prepared,
            ref plan,
        } in witnesses
        {
            segment::feed(host, prepared, plan, rows, &values)?;
            let wanted = host.run(prepared, &step)?.picks;
            for (row, (&got, wanted)) in picks.iter().zip(wanted).enumerate() {
                if got != wanted {
                    suspects.insert((op, row), format!("takes token {got}, not {wanted}"));
                }
            }
            for &output in &plan.outputs {
                let wanted = host.read(prepared, output, rows.min(plan.rows(output)))?;
                let Some(got) = values.get(&output.id) else {
                    values.insert(output.id, wanted);
                    continue;
                };
                let pairs = got.chunks(output.width).zip(wanted.chunks(output.width));
                for (row, (got, wanted)) in pairs.enumerate() {
                    let verdict = match self.plan.ops[op].ids().contains(&output) {
                        true => differing_ids(got, wanted),
                        false => self.differing_values(got, wanted),
                    };
                    suspects.extend(verdict.map(|why| ((op, row), why)));
                }
            }
        }
        if let Some(scribe) = scribe {
            suspects.extend(self.compare_rows(scribe, subject.device, step[0], &values)?);
        }
        Ok(suspects)
    }

    /// The limits are far above any rounding. Compilers and drivers do not err by a little.
    fn differing_values(&self, got: &[f32], wanted: &[f32]) -> Option<String> {
        if !all_finite(wanted) {
            let why = "gives values that are not finite, so its weights may be damaged";
            return self.doubts_model.then(|| why.into());
        }
        let limit = match self.plan.precision {
            Precision::Fast => 0.1,
            Precision::Exact => 0.01,
        };
        let square = |value: f32| f64::from(value).powi(2);
        let error: f64 = got.iter().zip(wanted).map(|(a, b)| square(a - b)).sum();
        let size: f64 = wanted.iter().copied().map(square).sum();
        let share = (error / size.max(1e-20)).sqrt();
        (share.is_nan() || share > limit).then(|| format!("is off by {share:.2} of a row's norm"))
    }
}

/// Both lists ascend. Near ties may swap a few ids of a long one.
fn differing_ids(got: &[f32], wanted: &[f32]) -> Option<String> {
    let [got, wanted]: [&[u32]; 2] = [got, wanted].map(bytemuck::cast_slice);
    let absent = |ids: &[u32], from: &[u32]| {
        let absent = ids.iter().filter(|id| from.binary_search(id).is_err());
        absent.count()
    };
    let wrong = absent(got, wanted).max(absent(wanted, got));
    (wrong > wanted.len() / 16).then(|| format!("has {wrong} of {} ids wrong", wanted.len()))
}
