//! Turns a plan's operations into launches of kernels.

mod attention;
mod bundle;
mod heads;
mod pauses;
mod pick;
mod products;
mod streams;

use std::ops::Range;
use std::sync::Arc;

pub use pauses::{Errand, Floats, Pause};
use rorqual_kernels::activations::Activations;
use rorqual_kernels::step::{self, StepArg};
use rorqual_kernels::{Launch, Place, Profile, matvec, rows, splice};
use rorqual_ops::{
    Buffer, Engram, Error, HyperConnect, Join, Matrix, Norm, Op, PAGE_TOKENS, Phase, Plan,
    Precision, Result, RmsNorm, WIDTH_UNIT,
};

use crate::device::STAGING_BYTES;
use crate::resident::{ALIGNMENT, Inventory};

/// A plan as launches over numbered blocks: first the inventory's, then scratch.
pub struct Lowered {
    pub launches: Vec<Launch>,
    /// In order. There are none unless experts are paged.
    pub pauses: Vec<Pause>,
    pub first_scratch: usize,
    /// Bytes in each block of scratch.
    pub scratch: Vec<usize>,
    /// Where the step is uploaded.
    pub step: Place,
    /// Each of the plan's buffers, whole.
    pub buffers: Vec<Activations>,
}

impl Lowered {
    pub fn view(&self, buffer: Buffer) -> Activations {
        self.buffers[buffer.id].columns(buffer.start, buffer.width)
    }

    /// The launches before each pause, and those after the last.
    pub fn pieces(&self) -> impl Iterator<Item = Range<usize>> {
        let cuts = self.pauses.iter().map(|pause| pause.after);
        let (starts, ends) = ([0].into_iter().chain(cuts.clone()), cuts);
        starts
            .zip(ends.chain([self.launches.len()]))
            .map(|(start, end)| start..end)
    }

    /// A new block of scratch.
    fn block(&mut self, bytes: usize) -> Place {
        self.scratch.push(bytes.next_multiple_of(ALIGNMENT));
        Place {
            block: self.first_scratch + self.scratch.len() - 1,
            offset: 0,
        }
    }
}

/// The forms in which a buffer is read.
#[derive(Clone, Copy, Default)]
struct Forms {
    floats: bool,
    halves: bool,
    bytes: bool,
}

impl Forms {
    const FLOATS: Self = Self {
        floats: true,
        halves: false,
        bytes: false,
    };
}

struct Lowering<'a> {
    plan: &'a Plan,
    inventory: &'a Inventory,
    profile: Profile,
    lowered: Lowered,
    /// The operation being lowered.
    current: Option<usize>,
}

pub fn lower(plan: &Plan, inventory: &Inventory, profile: Profile) -> Result<Lowered> {
    let mut lowering = Lowering::new(plan, inventory, profile)?;
    for &input in &plan.inputs {
        lowering.derive_forms(input);
    }
    for (index, op) in plan.ops.iter().enumerate() {
        lowering.current = Some(index);
        lowering.op(op)?;
    }
    if lowering.profile.bundles() {
        lowering.bundle();
    }
    // Indices are 32-bit, and some count single bytes.
    match lowering.lowered.scratch.iter().max() {
        Some(&bytes) if bytes > u32::MAX as usize => Err(too_large(plan)),
        _ => Ok(lowering.lowered),
    }
}

pub fn too_large(plan: &Plan) -> Error {
    let (rows, context) = (plan.shape.rows, plan.shape.context);
    Error::Unsupported(format!(
        "a step of {rows} rows in a context of {context} is too large for this GPU; use fewer sequences or a shorter --context"
    ))
}

/// Buffers whose writer knows only the f32 form.
fn plain_outputs(op: &Op) -> Vec<Buffer> {
    match op {
        Op::Route(_) | Op::Select(_) | Op::Pick(_) => op.writes(),
        Op::HyperConnect(op) => op
            .mixer
            .iter()
            .filter_map(|mixer| mixer.coefficients)
            .collect(),
        Op::Compress(op) => op.latent.into_iter().collect(),
        _ => Vec::new(),
    }
}

impl<'a> Lowering<'a> {
    fn new(plan: &'a Plan, inventory: &'a Inventory, profile: Profile) -> Result<Self> {
        let mut lowered = Lowered {
            launches: Vec::new(),
            pauses: Vec::new(),
            first_scratch: inventory.block_count(),
            scratch: Vec::new(),
            step: Place {
                block: 0,
                offset: 0,
            },
            buffers: Vec::new(),
        };
        let spans = if plan.shape.phase == Phase::Decode {
            plan.shape.rows
        } else {
            1
        };
        let step_bytes = 4 * step::max_words(
            plan.shape.rows,
            spans * plan.shape.context.div_ceil(PAGE_TOKENS),
        );
        if step_bytes > STAGING_BYTES {
            return Err(too_large(plan));
        }
        lowered.step = lowered.block(step_bytes);
        let mut profile = match plan.precision {
            Precision::Fast => profile,
            Precision::Exact => profile.exact(),
        };
        // A prompt's kernels are long enough for the dispatches not to count.
        if plan.shape.phase == Phase::Prompt {
            profile.bundle_buffers = 0;
        }
        let mut lowering = Self {
            plan,
            inventory,
            profile,
            lowered,
            current: None,
        };
        for (extent, forms) in plan.buffers.iter().zip(lowering.forms()) {
            let buffer = lowering.temporary(extent.rows, extent.width, forms);
            lowering.lowered.buffers.push(buffer);
        }
        Ok(lowering)
    }

    fn forms(&self) -> Vec<Forms> {
        let plan = self.plan;
        let mut forms = vec![Forms::default(); plan.buffers.len()];
        let mut floats = [&plan.inputs[..], &plan.outputs[..]].concat();
        for op in &plan.ops {
            let mut reads = op.reads();
            if let Some((input, matrices)) = products::first_products(op) {
                // A projection's matrices are each a product, and a network's gate and up are one.
                let each = if matches!(op, Op::Project(_)) { 1 } else { 2 };
                for product in matrices.chunks(each) {
                    self.add_input_forms(
                        &mut forms[input.id],
                        product,
                        matches!(op, Op::Experts(_)),
                    );
                }
                reads.remove(
                    reads
                        .iter()
                        .position(|&read| read == input)
                        .expect("it is read"),
                );
            }
            floats.extend(reads.into_iter().chain(plain_outputs(op)));
            if let Op::Experts(op) = op {
                floats.extend(self.is_assisted().then_some(op.input));
            }
            if let Op::HyperConnect(HyperConnect {
                fold: Some(fold), ..
            })
            | Op::Engram(Engram {
                fold: Some(fold), ..
            }) = op
            {
                floats.push(fold.streams);
            }
        }
        for buffer in floats {
            forms[buffer.id].floats = true;
        }
        forms
    }

    /// Adds the forms in which the matrices of one product take its input.
    fn add_input_forms(&self, forms: &mut Forms, matrices: &[&Arc<Matrix>], routed: bool) {
        let formats = matrices.iter().map(|matrix| matrix.format);
        let halves = match self.plan.shape.phase {
            Phase::Prompt => self.profile.half_operands(),
            Phase::Decode => {
                !routed && matvec::takes_halves(formats.clone(), matrices[0].columns, self.profile)
            }
        };
        for format in formats {
            match self.plan.shape.phase {
                _ if halves => forms.halves = true,
                Phase::Decode if matvec::takes_bytes(format, self.profile) => forms.bytes = true,
                _ => forms.floats = true,
            }
        }
    }

    fn temporary(&mut self, rows: usize, width: usize, forms: Forms) -> Activations {
        let stride = width.next_multiple_of(WIDTH_UNIT);
        let mut block = |bytes_per_32: usize| self.lowered.block(rows * stride / 32 * bytes_per_32);
        Activations {
            floats: forms.floats.then(|| block(128)),
            halves: forms.halves.then(|| block(64)),
            bytes: forms.bytes.then(|| (block(32), block(4))),
            stride,
            width,
        }
    }

    fn view(&self, buffer: Buffer) -> Activations {
        self.lowered.view(buffer)
    }

    fn whole_step(&self) -> StepArg {
        StepArg::new(self.lowered.step, self.plan.shape.rows, self.profile)
    }

    /// The step, for an operation on the rows of `buffer`.
    fn step(&self, buffer: Buffer) -> StepArg {
        StepArg {
            room: self.plan.rows(buffer),
            ..self.whole_step()
        }
    }

    fn optional_constant<T>(&self, values: Option<&Arc<[T]>>) -> Result<Option<Place>> {
        values.map(|it| self.inventory.constant(it)).transpose()
    }

    /// Adds launches that each write their own part of one buffer or cache.
    fn side_by_side(&mut self, add: impl FnOnce(&mut Self)) {
        let first = self.lowered.launches.len();
        add(self);
        for launch in &mut self.lowered.launches[first..] {
            launch.writes_apart = true;
        }
    }

    fn push(&mut self, mut launch: Launch) {
        launch.served.extend(self.current);
        self.lowered.launches.push(launch);
    }

    fn extend(&mut self, launches: Vec<Launch>) {
        launches.into_iter().for_each(|launch| self.push(launch));
    }

    /// Makes a buffer's other forms from its floats.
    fn derive_forms(&mut self, buffer: Buffer) {
        let whole = self.lowered.buffers[buffer.id];
        if whole.halves.is_some() || whole.bytes.is_some() {
            let others = Activations {
                floats: None,
                ..whole
            };
            self.push(rows::copy(self.step(buffer), whole, others, false));
        }
    }

    fn op(&mut self, op: &Op) -> Result<()> {
        match op {
            Op::Embed(op) => {
                let table = self.inventory.matrix(&op.table)?;
                self.push(rows::embed(
                    self.step(op.output),
                    table,
                    op.scale,
                    self.view(op.output),
                ));
            }
            Op::Norm(op) => self.norm(op)?,
            Op::HyperConnect(op) => self.hyper_connect(op)?,
            Op::Project(op) => self.project(op)?,
            Op::FeedForward(op) => self.feed_forward(op)?,
            Op::Route(op) => self.route(op)?,
            Op::Experts(op) => self.experts(op)?,
            Op::Attention(op) => self.attention(op)?,
            Op::Compress(op) => self.compress(op)?,
            Op::Select(op) => self.select(op)?,
            Op::SparseAttention(op) => self.sparse_attention(op)?,
            Op::LatentAttention(op) => self.latent_attention(op)?,
            Op::Engram(op) => self.engram(op)?,
            Op::Join(op) => self.side_by_side(|lowering| lowering.join(op)),
            Op::Store(op) => self.store(op)?,
            Op::Recall(op) => {
                let (ring, output) = (self.inventory.cache(&op.ring)?, self.view(op.output));
                let fresh = op.fresh.map(|fresh| self.view(fresh));
                self.push(splice::recall(
                    self.whole_step(),
                    ring,
                    op.back,
                    fresh,
                    output,
                ));
            }
            Op::LastRow(op) => {
                self.push(rows::copy(
                    self.step(op.input),
                    self.view(op.input),
                    self.view(op.output),
                    true,
                ));
            }
            Op::Pick(op) => self.pick(op),
        }
        for buffer in plain_outputs(op) {
            self.derive_forms(buffer);
        }
        Ok(())
    }

    fn row_norm(&self, norm: &RmsNorm) -> Result<rows::RowNorm> {
        Ok(rows::RowNorm {
            weight: self.inventory.constant(&norm.weight)?,
            epsilon: norm.epsilon,
        })
    }

    fn norm(&mut self, op: &Norm) -> Result<()> {
        let addend = op.addend.as_ref().map(|addend| rows::Addend {
            branch: self.view(addend.branch),
            scale: addend.scale,
            sum: self.view(addend.sum),
        });
        let (input, output) = (self.view(op.input), self.view(op.output));
        self.push(rows::norm(
            self.step(op.input),
            input,
            addend,
            self.row_norm(&op.norm)?,
            output,
        ));
        Ok(())
    }

    fn join(&mut self, op: &Join) {
        let mut start = 0;
        for part in &op.parts {
            let terms: Vec<_> = part.iter().map(|&term| self.view(term)).collect();
            let output = self.view(op.output).columns(start, terms[0].width);
            self.push(splice::sum(self.step(op.output), &terms, op.scale, output));
            start += output.width;
        }
    }
}
