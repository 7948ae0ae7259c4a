//! Turns a plan's operations into launches of kernels.

mod attention;
mod products;

use rorqual_kernels::activations::Activations;
use rorqual_kernels::step::{self, StepArg};
use rorqual_kernels::{Launch, Place, Profile, hyper, matvec, route, rows};
use rorqual_ops::{
    Buffer, Choice, Error, Format, HyperConnect, Norm, Op, PAGE_TOKENS, Phase, Plan, Precision,
    Result, RmsNorm, Route, WIDTH_UNIT,
};

use crate::device::STAGING_BYTES;
use crate::resident::{ALIGNMENT, Inventory};

/// A plan as launches over numbered blocks: first the inventory's, then scratch.
pub struct Lowered {
    pub launches: Vec<Launch>,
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
}

pub fn lower(plan: &Plan, inventory: &Inventory, profile: Profile) -> Result<Lowered> {
    let mut lowering = Lowering::new(plan, inventory, profile)?;
    for &input in &plan.inputs {
        lowering.derive_forms(input);
    }
    for op in &plan.ops {
        lowering.op(op)?;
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
        Op::Route(_) | Op::Select(_) => op.writes(),
        Op::HyperConnect(op) => op.coefficients.into_iter().collect(),
        _ => Vec::new(),
    }
}

impl<'a> Lowering<'a> {
    fn new(plan: &'a Plan, inventory: &'a Inventory, profile: Profile) -> Result<Self> {
        let mut lowered = Lowered {
            launches: Vec::new(),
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
        let profile = match plan.precision {
            Precision::Fast => profile,
            Precision::Exact => profile.exact(),
        };
        let mut lowering = Self {
            plan,
            inventory,
            profile,
            lowered,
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
                for matrix in matrices {
                    self.add_input_form(&mut forms[input.id], matrix.format);
                }
                reads.remove(
                    reads
                        .iter()
                        .position(|&read| read == input)
                        .expect("it is read"),
                );
            }
            floats.extend(reads.into_iter().chain(plain_outputs(op)));
            if let Op::HyperConnect(HyperConnect {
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

    /// Adds the form in which a matrix takes its input.
    fn add_input_form(&self, forms: &mut Forms, format: Format) {
        match self.plan.shape.phase {
            Phase::Decode if matvec::takes_bytes(format, self.profile) => forms.bytes = true,
            Phase::Prompt if self.profile.half_operands() => forms.halves = true,
            _ => forms.floats = true,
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

    /// The step, for an operation on the rows of `buffer`.
    fn step(&self, buffer: Buffer) -> StepArg {
        StepArg {
            room: self.plan.rows(buffer),
            ..StepArg::new(self.lowered.step, self.plan.shape.rows, self.profile)
        }
    }

    fn push(&mut self, launch: Launch) {
        self.lowered.launches.push(launch);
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
            Op::LastRow(op) => {
                self.push(rows::copy(
                    self.step(op.input),
                    self.view(op.input),
                    self.view(op.output),
                    true,
                ));
            }
            Op::Pick(op) => {
                self.push(rows::pick(
                    self.step(op.logits),
                    self.plan.shape.rows,
                    self.view(op.logits),
                ));
            }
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

    fn hyper_connect(&mut self, op: &HyperConnect) -> Result<()> {
        let step = self.step(op.output);
        let connection = hyper::HyperConnection {
            streams: self.view(op.streams),
            fold: op.fold.as_ref().map(|fold| hyper::Fold {
                branch: self.view(fold.branch),
                coefficients: self.view(fold.coefficients),
                streams: self.view(fold.streams),
            }),
            mixer: self.inventory.constant(&op.mixer)?,
            base: self.inventory.constant(&op.base)?,
            scale: op.scale,
            epsilon: op.epsilon,
            sinkhorn_rounds: op.sinkhorn_rounds,
            norm: self.row_norm(&op.norm)?,
            parts: self
                .lowered
                .block(hyper::parts_bytes(step.room, op.output.width)),
            coefficients: op.coefficients.map(|buffer| self.view(buffer)),
            output: self.view(op.output),
        };
        self.lowered
            .launches
            .extend(hyper::hyper_connect(step, connection));
        Ok(())
    }

    fn route(&mut self, op: &Route) -> Result<()> {
        let (bias, table) = match &op.choice {
            Choice::Best { bias } => (bias.as_ref(), None),
            Choice::ByToken { table } => (None, Some(table)),
        };
        let router = route::Router {
            logits: self.view(op.logits),
            scoring: op.scoring,
            bias: bias.map(|bias| self.inventory.constant(bias)).transpose()?,
            table: table
                .map(|table| self.inventory.constant(table))
                .transpose()?,
            scale: op.scale,
            experts: self.view(op.experts),
            weights: self.view(op.weights),
        };
        self.push(route::route(self.step(op.logits), router));
        Ok(())
    }
}
