//! Kernels that give each row a cube of its own: embedding, norm and copy.

use crate::activations::{Activations, Rows, Sink};
use crate::codebook::{Codebook, Copies};
use crate::heads::inverse_rms;
use crate::lanes::{cube_sum, thread};
use crate::numbers::add_dot;
use crate::packing::GROUP;
use crate::prelude::*;
use crate::weights::{PackedMatrix, Weights};

arguments! {
    struct Embed from EmbedArg {
        step: Step,
        table: Weights,
        scale: f32,
        quads: usize,
        output: Sink,
    } const {}
}

pub fn embed(step: StepArg, table: PackedMatrix, scale: f32, output: Activations) -> Launch {
    let arguments = EmbedArg {
        step: step.silent(),
        table: table.weights(step.profile),
        scale,
        quads: output.width / 4,
        output: output.sink(),
    };
    let threads = step.profile.threads_for((output.width / 4).min(256));
    let cubes = [(output.width / 4).div_ceil(threads), step.room, 1];
    Launch::new::<Embed>(
        "embed",
        step.profile,
        threads,
        cubes,
        arguments,
        look_up::expand,
    )
}

#[cube]
fn look_up(k: &mut Embed) {
    let (row, quad) = (CUBE_POS_Y as usize, ABSOLUTE_POS_X as usize);
    let codebook = Codebook::load(&k.table, &k.table, comptime!(Copies::One));
    k.step.await_inputs();
    if row < k.step.rows() && quad < k.quads {
        let (piece, part) = k
            .table
            .locate(quad / 4 % comptime!(k.table.columns / GROUP));
        let fetched = k
            .table
            .fetch(&k.table.row(0usize, k.step.token(row)), piece, false);
        let group = fetched.values(part, &codebook);
        let mut values = group[0];
        #[unroll]
        for i in 1..4usize {
            if quad % 4 == i {
                values = group[i];
            }
        }
        k.output.put(row, quad, values * Quad::new(k.scale));
    }
}

#[derive(Clone, Copy)]
pub struct RowNorm {
    pub weight: Place,
    pub epsilon: f32,
}

arguments! {
    /// The end of a kernel whose cube norms a row. A thread holds every `threads`-th quad.
    pub struct Normed from NormedArg {
        weight: Box<[Quad]>,
        epsilon: f32,
        output: Sink,
    } const {
        width: usize,
        rounds: usize,
        threads: usize,
        plane: usize,
    }
}

impl NormedArg {
    pub(crate) fn new(
        norm: RowNorm,
        output: Activations,
        profile: Profile,
        threads: usize,
    ) -> Self {
        Self {
            weight: Binding::Read(norm.weight),
            epsilon: norm.epsilon,
            output: output.sink(),
            width: output.width,
            rounds: (output.width / 4).div_ceil(threads),
            threads,
            plane: profile.plane,
        }
    }
}

#[cube]
impl Normed {
    pub fn inside(&self, #[comptime] round: usize) -> bool {
        thread() + comptime!(round * self.threads) < comptime!(self.width / 4)
    }

    /// Threads past the end repeat the last quad.
    pub fn quad(&self, #[comptime] round: usize) -> usize {
        min(
            thread() + comptime!(round * self.threads),
            comptime!(self.width / 4 - 1),
        )
    }

    /// These can be loaded before the inputs are there.
    pub fn weights(&self) -> Sequence<Quad> {
        let mut weights = Sequence::<Quad>::new();
        #[unroll]
        for round in 0..comptime!(self.rounds) {
            weights.push(self.weight[self.quad(round)]);
        }
        weights
    }

    pub fn put(&mut self, row: usize, values: &Sequence<Quad>, weights: &Sequence<Quad>) {
        let mut squares = 0.0f32;
        #[unroll]
        for round in 0..comptime!(self.rounds) {
            squares = select(
                self.inside(round),
                add_dot(squares, values[round], values[round]),
                squares,
            );
        }
        squares = cube_sum(squares, comptime!(self.plane), comptime!(self.threads));
        let scale = Quad::new(inverse_rms(squares, comptime!(self.width), self.epsilon));
        #[unroll]
        for round in 0..comptime!(self.rounds) {
            if self.inside(round) {
                let quad = self.quad(round);
                self.output
                    .put(row, quad, values[round] * scale * weights[round]);
            }
        }
    }
}

/// A sublayer's result, its scale, and where the sum goes.
#[derive(Clone, Copy, Default)]
pub struct Addend {
    pub branch: Activations,
    pub scale: f32,
    pub sum: Activations,
}

arguments! {
    struct Norm from NormArg {
        step: Step,
        input: Rows,
        branch: Rows,
        scale: f32,
        sum: Sink,
        normed: Normed,
    } const {}
}

pub fn norm(
    step: StepArg,
    input: Activations,
    addend: Option<Addend>,
    norm: RowNorm,
    output: Activations,
) -> Launch {
    let (addend, quads) = (addend.unwrap_or_default(), output.width / 4);
    // Only a short row is worth a smaller cube, to run beside other kernels.
    let threads = match quads {
        ..512 => step.profile.threads_to_bundle(quads),
        _ => step.profile.threads_for(512),
    };
    let normed = NormedArg::new(norm, output, step.profile, threads);
    let arguments = NormArg {
        step: step.silent(),
        input: input.rows(),
        branch: addend.branch.rows(),
        scale: addend.scale,
        sum: addend.sum.sink(),
        normed,
    };
    Launch::movable::<Norm>(
        "norm",
        step.profile,
        threads,
        [step.room, 1],
        arguments,
        add_and_norm::expand,
    )
}

#[cube]
fn add_and_norm(k: &mut Norm, cube: &Cube) {
    k.step.admit_dependents();
    let row = cube.x;
    let (rows, weights) = (k.step.rows(), k.normed.weights());
    k.step.await_inputs();
    if row >= rows {
        terminate!();
    }
    let mut values = Sequence::<Quad>::new();
    #[unroll]
    for round in 0..comptime!(k.normed.rounds) {
        let quad = k.normed.quad(round);
        if comptime!(k.branch.quads.bound()) {
            let sum = fma(
                k.branch.get(row, quad),
                Quad::new(k.scale),
                k.input.get(row, quad),
            );
            if k.normed.inside(round) {
                k.sum.put(row, quad, sum);
            }
            values.push(sum);
        } else {
            values.push(k.input.get(row, quad));
        }
    }
    k.normed.put(row, &values, &weights);
}

arguments! {
    struct Transfer from TransferArg {
        step: Step,
        input: Rows,
        quads: usize,
        output: Sink,
    } const {
        only_last: bool,
    }
}

/// Writes the f32 rows of `input`, or only the last of them, in the forms that `output` has.
pub fn copy(step: StepArg, input: Activations, output: Activations, only_last: bool) -> Launch {
    let quads = input.width.next_multiple_of(32) / 4;
    let arguments = TransferArg {
        step: step.silent(),
        input: input.rows(),
        quads,
        output: output.sink(),
        only_last,
    };
    let threads = step.profile.threads_for(quads.min(256));
    let cubes = [
        quads.div_ceil(threads),
        if only_last { 1 } else { step.room },
        1,
    ];
    Launch::new::<Transfer>(
        "copy",
        step.profile,
        threads,
        cubes,
        arguments,
        transfer::expand,
    )
}

#[cube]
fn transfer(k: &mut Transfer) {
    let (row, quad) = (CUBE_POS_Y as usize, ABSOLUTE_POS_X as usize);
    k.step.await_inputs();
    if row < k.step.rows() && quad < k.quads {
        let from = if comptime!(k.only_last) {
            k.step.rows() - 1
        } else {
            row
        };
        let values = k.input.get(from, quad);
        k.output.put(row, quad, values);
    }
}
