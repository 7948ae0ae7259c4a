//! Matrix products for prompts. The order of each sum depends on the matrix alone, never on how
//! the tokens are tiled.

mod direct;
mod staged;

pub(crate) use direct::left_operands;

use crate::activations::{Operands, Sink};
use crate::codebook;
use crate::matvec::Product;
use crate::prelude::*;
use crate::weights::Weights;

/// A step's pairs of token and expert, sorted by expert by [`crate::route::sort_pairs`].
#[derive(Clone, Copy)]
pub struct Batches {
    /// Pair numbers, `token * slots + slot`.
    pub order: Place,
    /// For each batch: its expert, where it starts in `order`, and its size, which may be zero.
    pub list: Place,
    pub slots: usize,
    pub experts: usize,
    /// The most pairs in a batch.
    pub size: usize,
    /// The most batches in a step.
    pub count: usize,
}

/// The size and the greatest count of the batches for `pairs` pairs.
pub fn batching(profile: Profile, pairs: usize, experts: usize) -> (usize, usize) {
    // A second batch decodes the expert again, so leave room for uneven routing.
    let wanted = (pairs * 5 / 4).div_ceil(experts) + 8;
    let size = staged::Tiling::choose(profile, wanted, 64, 0)
        .tokens()
        .min(wanted.next_power_of_two());
    (size, pairs.min(pairs / size + experts))
}

/// With `batches`, the output has a row for each pair. So has the input, unless there is an `up`.
pub fn mat_mul(step: StepArg, product: Product, batches: Option<Batches>) -> Launch {
    let job = Job {
        step,
        product,
        batches,
    };
    let copies = batches.map_or(1, |batches| batches.experts.min(step.room * batches.slots));
    let launch = direct::launch(&job).unwrap_or_else(|| staged::launch(&job));
    launch.reading_weights(copies * product.bytes())
}

struct Job {
    step: StepArg,
    product: Product,
    batches: Option<Batches>,
}

impl Job {
    fn name(&self) -> String {
        self.product.name(if self.batches.is_some() {
            "expert mat-mul"
        } else {
            "mat-mul"
        })
    }

    /// The most tokens that one matrix is multiplied by.
    fn tokens(&self) -> usize {
        self.batches.map_or(self.step.room, |batches| batches.size)
    }

    fn matrices(&self) -> usize {
        1 + usize::from(self.product.up.is_some())
    }

    fn codebook_bytes(&self) -> usize {
        let up = self.product.up.map(|(up, _)| up);
        codebook::shared_bytes(
            self.product.matrix,
            up,
            codebook::Copies::One,
            self.step.profile,
        )
    }

    /// The arguments and the cubes, when each takes `tokens` tokens and `rows` rows of all matrices.
    fn divide(&self, tokens: usize, rows: usize) -> (MatMulArg, [usize; 3]) {
        let Self {
            step,
            product,
            batches,
        } = *self;
        let (matrix, up) = (product.matrix, product.up.map(|(up, _)| up));
        let group_rows = matrix.rows.next_multiple_of(32) / product.groups;
        let group_cubes = group_rows.div_ceil(rows / self.matrices());
        let arguments = MatMulArg {
            step: step.silent(),
            input: product.input.operands(step.profile),
            matrix: matrix.weights(step.profile),
            up: matrix.weights_or_none(up, step.profile),
            limit: product.up.map_or(0.0, |(_, limit)| limit),
            group_rows,
            group_cubes,
            group_quads: product.input.width / product.groups / 4,
            order: Binding::read(batches.map(|batches| batches.order)),
            batches: Binding::read(batches.map(|batches| batches.list)),
            sharing: batches
                .filter(|_| up.is_some())
                .map_or(1, |batches| batches.slots),
            output: product.output.sink(),
        };
        let (across, along) = (group_cubes * product.groups, self.tokens().div_ceil(tokens));
        (
            arguments,
            batches.map_or([across, along, 1], |batches| [across, batches.count, along]),
        )
    }
}

arguments! {
    struct MatMul from MatMulArg {
        step: Step,
        input: Operands,
        matrix: Weights,
        up: Weights,
        limit: f32,
        /// Rows in a group, whose outputs start at a multiple of 32.
        group_rows: usize,
        group_cubes: usize,
        /// From one group's input to the next's, which may be more than the matrix is wide.
        group_quads: usize,
        order: Box<[u32]>,
        batches: Box<[Words]>,
        /// Pairs that share a row of the input.
        sharing: usize,
        output: Sink,
    } const {}
}

/// What one cube computes.
#[derive(CubeType)]
struct Work {
    expert: usize,
    /// The first token, or the first entry of the order.
    start: usize,
    tokens: usize,
    group: usize,
    first_output: usize,
}

#[cube]
impl MatMul {
    /// Ends the cube if it has no tokens.
    fn work(&self, #[comptime] most_tokens: usize, #[comptime] outputs: usize) -> Work {
        let mut expert = 0usize;
        let mut start = CUBE_POS_Y as usize * most_tokens;
        let mut tokens = min(max(self.step.rows(), start) - start, most_tokens);
        if comptime!(self.batches.bound()) {
            let batch = self.batches[CUBE_POS_Y as usize];
            expert = batch.extract(0usize) as usize;
            // A batch that is too long for one cube is shared out along the third axis.
            let skipped = min(
                CUBE_POS_Z as usize * most_tokens,
                batch.extract(2usize) as usize,
            );
            start = batch.extract(1usize) as usize + skipped;
            tokens = min(batch.extract(2usize) as usize - skipped, most_tokens);
        }
        if tokens == 0 {
            terminate!();
        }
        let group = CUBE_POS_X as usize / self.group_cubes;
        let first_output =
            group * self.group_rows + CUBE_POS_X as usize % self.group_cubes * outputs;
        Work {
            expert,
            start,
            tokens,
            group,
            first_output,
        }
    }

    fn output_row(&self, work: &Work, token: usize) -> usize {
        let entry = work.start + token;
        if comptime!(self.order.bound()) {
            self.order[entry] as usize
        } else {
            entry
        }
    }

    /// The first quad of a token's input. Tokens past the end repeat the last.
    fn input_start(&self, work: &Work, token: usize) -> usize {
        let row = self.output_row(work, min(token, work.tokens - 1)) / self.sharing;
        row * self.input.stride + work.group * self.group_quads
    }

    /// Stores four of the cube's outputs for one of its tokens, if they exist.
    fn put(&mut self, work: &Work, token: usize, output: usize, values: Quad) {
        let column = work.first_output + output;
        if token < work.tokens && column < (work.group + 1) * self.group_rows {
            let row = self.output_row(work, token);
            self.output.put(row, column / 4, values);
        }
    }
}
