//! Hyper-connections. The mixer's product is split over the columns, so that many cubes share
//! the reading of it; the kernels that follow add up the parts.

use rorqual_ops::STREAMS;

use crate::activations::{Activations, Rows, Scalars, Sink};
use crate::heads::inverse_rms;
use crate::lanes::{run_sum, thread};
use crate::numbers::{element, shared_quad, sigmoid, sum_of};
use crate::prelude::*;
use crate::rows::{Normed, NormedArg, RowNorm};

/// Rows that a cube folds at once.
const ROWS: usize = 16;
/// Lanes that share one of the mixer's rows.
const LANES: usize = 8;
const THREADS: usize = 256;

#[derive(Clone, Copy)]
pub struct Fold {
    pub branch: Activations,
    pub coefficients: Activations,
    pub streams: Activations,
}

#[derive(Clone, Copy)]
pub struct HyperConnection {
    pub streams: Activations,
    pub fold: Option<Fold>,
    pub mixer: Place,
    pub base: Place,
    pub scale: [f32; 3],
    pub epsilon: f32,
    pub sinkhorn_rounds: usize,
    pub norm: RowNorm,
    /// Of [`parts_bytes`].
    pub parts: Place,
    pub coefficients: Option<Activations>,
    pub output: Activations,
}

/// Columns of each stream that a cube takes.
fn columns(width: usize) -> usize {
    if width.is_multiple_of(64) { 64 } else { 32 }
}

/// A row's parts: for each output of the mixer, and last for the sum of squares, one per cube.
pub fn parts_bytes(rows: usize, width: usize) -> usize {
    4 * rows * (THREADS / LANES) * (width / columns(width))
}

pub fn hyper_connect(step: StepArg, op: HyperConnection) -> Vec<Launch> {
    let (step, profile, width) = (step.silent(), step.profile, op.output.width);
    let outputs = if op.coefficients.is_some() {
        STREAMS * (2 + STREAMS)
    } else {
        STREAMS
    };
    let none = Activations::default();
    // A cube keeps its share of the mixer in registers, so a long prompt gives it many rows.
    let cube_rows = step.room.div_ceil(8).next_power_of_two().min(8 * ROWS);
    let arguments = ProjectArg {
        step,
        streams: op.streams.rows(),
        branch: op.fold.map_or(none, |fold| fold.branch).rows(),
        coefficients: op.fold.map_or(none, |fold| fold.coefficients).rows(),
        folded: op.fold.map_or(none, |fold| fold.streams).sink(),
        mixer: Binding::Read(op.mixer),
        parts: Binding::Write(op.parts),
        cube_rows,
        width,
        outputs,
    };
    let cubes = [width / columns(width), step.room.div_ceil(cube_rows), 1];
    let project = Launch::new::<Project>(
        "hyper mixer",
        profile,
        THREADS,
        cubes,
        arguments,
        project::expand,
    )
    .with_resident_threads(768)
    .reading_weights(4 * outputs * STREAMS * width);

    let mix = MixArg {
        parts: Binding::Read(op.parts),
        base: Binding::Read(op.base),
        epsilon: op.epsilon,
        norm_epsilon: op.norm.epsilon,
        width,
        outputs,
    };
    let normed = NormedArg::new(op.norm, op.output, step);
    let arguments = CollapseArg {
        step,
        mix,
        scale: op.scale[0],
        streams: op.fold.map_or(op.streams, |fold| fold.streams).rows(),
        normed,
    };
    let cubes = [step.room, 1, 1];
    let collapse = Launch::new::<Collapse>(
        "hyper collapse",
        profile,
        normed.threads,
        cubes,
        arguments,
        collapse::expand,
    );

    // Only the next fold needs these, so they are worked out beside the sublayer.
    let balance = op.coefficients.map(|coefficients| {
        let arguments = BalanceArg {
            step,
            mix,
            post_scale: op.scale[1],
            matrix_scale: op.scale[2],
            rounds: op.sinkhorn_rounds,
            coefficients: coefficients.scalars_out(),
        };
        let threads = profile.threads_for(if step.room > ROWS { 1 } else { THREADS });
        Launch::new::<Balance>(
            "hyper sinkhorn",
            profile,
            threads,
            cubes,
            arguments,
            balance::expand,
        )
    });
    [project, collapse].into_iter().chain(balance).collect()
}

arguments! {
    struct Project from ProjectArg {
        step: Step,
        streams: Rows,
        branch: Rows,
        coefficients: Rows,
        folded: Sink,
        mixer: Box<[Quad]>,
        parts: Box<[f32]>,
        cube_rows: usize,
    } const {
        width: usize,
        outputs: usize,
    }
}

#[cube]
fn project(k: &mut Project) {
    let (width, outputs) = comptime!((k.width, k.outputs));
    let quads = comptime!(columns(width) / 4);
    let own = STREAMS * quads / LANES;
    let first_quad = CUBE_POS_X as usize * quads;
    let (output, lane) = (thread() / LANES, thread() % LANES);
    let mut mixer = Sequence::<Quad>::new();
    #[unroll]
    for i in 0..own {
        let stream = min(output, outputs - 1) * STREAMS + i * LANES / quads;
        mixer.push(k.mixer[stream * (width / 4) + first_quad + i * LANES % quads + lane]);
    }
    let start = CUBE_POS_Y as usize * k.cube_rows;
    let end = min(start + k.cube_rows, k.step.rows());
    k.step.await_inputs();

    let mut staged = Shared::<[Quad]>::new_slice(ROWS * STREAMS * quads);
    for first in range_stepped(start, end, ROWS) {
        let count = min(end - first, ROWS);
        if thread() < count * quads {
            let (row, quad) = (first + thread() / quads, first_quad + thread() % quads);
            let streams = k.fold(row, quad);
            #[unroll]
            for j in 0..STREAMS {
                staged[(thread() / quads * STREAMS + j) * quads + thread() % quads] = streams[j];
            }
        }
        sync_cube();
        if output <= outputs {
            for row in 0..count {
                let mut totals = Quad::new(0.0f32);
                #[unroll]
                for i in 0..own {
                    let values = staged[(row * own + i) * LANES + lane];
                    let weights = if output == outputs { values } else { mixer[i] };
                    totals = fma(weights, values, totals);
                }
                let total = run_sum(sum_of(totals), LANES);
                if lane == 0 {
                    let at = (first + row) * (THREADS / LANES) + output;
                    k.parts[at * CUBE_COUNT_X as usize + CUBE_POS_X as usize] = total;
                }
            }
        }
        sync_cube();
    }
}

#[cube]
impl Project {
    /// A quad of each stream, with the last sublayer folded in.
    fn fold(&mut self, row: usize, quad: usize) -> Sequence<Quad> {
        let quads = comptime!(self.width / 4);
        let mut before = Sequence::<Quad>::new();
        #[unroll]
        for i in 0..STREAMS {
            before.push(self.streams.get(row, i * quads + quad));
        }
        if comptime!(self.branch.quads.bound()) {
            let branch = self.branch.get(row, quad);
            let mut coefficients = Sequence::<Quad>::new();
            #[unroll]
            for i in 0..1 + STREAMS {
                coefficients.push(self.coefficients.get(row, i));
            }
            let mut after = Sequence::<Quad>::new();
            #[unroll]
            for j in 0..STREAMS {
                let mut stream = branch * Quad::new(coefficients[0].extract(j));
                #[unroll]
                for i in 0..STREAMS {
                    stream = fma(before[i], Quad::new(coefficients[1 + i].extract(j)), stream);
                }
                self.folded.put(row, j * quads + quad, stream);
                after.push(stream);
            }
            after
        } else {
            before
        }
    }
}

arguments! {
    struct Mix from MixArg {
        parts: Box<[f32]>,
        base: Box<[Quad]>,
        epsilon: f32,
        norm_epsilon: f32,
    } const {
        width: usize,
        outputs: usize,
    }
}

#[cube]
impl Mix {
    /// The first `quads` quads of the mixer's product with the normed streams. The whole cube
    /// must call this.
    fn products(&self, row: usize, #[comptime] quads: usize) -> Sequence<Quad> {
        let (width, outputs) = comptime!((self.width, self.outputs));
        let cubes = comptime!(width / columns(width));
        let mut totals = Shared::<[f32]>::new_aligned_slice(4 * quads + 1, 16usize);
        for index in range_stepped(thread() / LANES, 4 * quads + 1, CUBE_DIM_X as usize / LANES) {
            let start =
                (row * (THREADS / LANES) + select(index == 4 * quads, outputs, index)) * cubes;
            let mut total = 0.0f32;
            #[unroll]
            for i in 0..cubes.div_ceil(LANES) {
                let cube = i * LANES + thread() % LANES;
                total += select(
                    cube < cubes,
                    self.parts[start + min(cube, cubes - 1)],
                    0.0f32,
                );
            }
            total = run_sum(total, LANES);
            if thread() % LANES == 0 {
                totals[index] = total;
            }
        }
        sync_cube();
        let scale = Quad::new(inverse_rms(
            totals[4 * quads],
            STREAMS * width,
            self.norm_epsilon,
        ));
        let mut products = Sequence::<Quad>::new();
        #[unroll]
        for i in 0..quads {
            products.push(shared_quad(&totals, i) * scale);
        }
        products
    }
}

arguments! {
    struct Collapse from CollapseArg {
        step: Step,
        mix: Mix,
        scale: f32,
        streams: Rows,
        normed: Normed,
    } const {}
}

#[cube]
fn collapse(k: &mut Collapse) {
    let (quads, rounds) = comptime!((k.normed.width / 4, k.normed.rounds));
    let row = CUBE_POS_X as usize;
    let rows = k.step.rows();
    let (base, weights) = (k.mix.base[0], k.normed.weights());
    k.step.await_inputs();
    if row >= rows {
        terminate!();
    }
    let mut streams = Sequence::<Quad>::new();
    #[unroll]
    for i in 0..rounds * STREAMS {
        streams.push(
            k.streams
                .get(row, i % STREAMS * quads + k.normed.quad(i / STREAMS)),
        );
    }
    let products = k.mix.products(row, 1usize);
    let logits = fma(products[0], Quad::new(k.scale), base);
    let mut collapsed = Sequence::<Quad>::new();
    #[unroll]
    for round in 0..rounds {
        let mut total = Quad::new(0.0f32);
        #[unroll]
        for i in 0..STREAMS {
            let share = sigmoid(logits.extract(i)) + k.mix.epsilon;
            total = fma(streams[round * STREAMS + i], Quad::new(share), total);
        }
        collapsed.push(total);
    }
    k.normed.put(row, &collapsed, &weights);
}

arguments! {
    struct Balance from BalanceArg {
        step: Step,
        mix: Mix,
        post_scale: f32,
        matrix_scale: f32,
        rounds: usize,
        coefficients: Scalars,
    } const {}
}

#[cube]
fn balance(k: &mut Balance) {
    let row = CUBE_POS_X as usize;
    k.step.await_inputs();
    if row >= k.step.rows() {
        terminate!();
    }
    let products = k.mix.products(row, 2 + STREAMS);
    // Four lanes each hold a row of the matrix.
    let (i, epsilon) = (thread(), k.mix.epsilon);
    if i < STREAMS {
        let post = fma(products[1], Quad::new(k.post_scale), k.mix.base[1]);
        k.coefficients
            .set_float(row, i, 2.0f32 * sigmoid(element::<f32>(post, i)));

        let mut logits = products[2];
        #[unroll]
        for other in 1..STREAMS {
            if i == other {
                logits = products[2 + other];
            }
        }
        logits = fma(logits, Quad::new(k.matrix_scale), k.mix.base[2 + i]);
        let low = max(logits.extract(0usize), logits.extract(1usize));
        let peak = max(low, max(logits.extract(2usize), logits.extract(3usize)));
        let mut matrix = (logits - Quad::new(peak)).exp();
        matrix = fma(
            matrix,
            Quad::new(1.0f32 / sum_of(matrix)),
            Quad::new(epsilon),
        );
        for round in 0..k.rounds {
            if round > 0 {
                matrix *= Quad::new(1.0f32 / (sum_of(matrix) + epsilon));
            }
            let mut sums = matrix + plane_shuffle_xor(matrix, 1u32);
            sums += plane_shuffle_xor(sums, 2u32);
            matrix /= sums + Quad::new(epsilon);
        }
        #[unroll]
        for j in 0..STREAMS {
            k.coefficients
                .set_float(row, (1 + i) * STREAMS + j, matrix.extract(j));
        }
    }
}
