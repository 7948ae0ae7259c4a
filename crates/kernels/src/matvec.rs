//! Matrix products for decoding, where the time goes to reading weights.
//!
//! A team, which is a plane or every other lane of one, owns a few rows of a matrix, and its lanes
//! take their pieces in turn. That fixes the order of each sum, whatever else is tuned or batched.

mod dots;
mod mma;
mod tiling;

use dots::{Input, InputArg, dot_rows};
use rorqual_ops::Format;
use tiling::Tiling;

use crate::activations::{Activations, Scalars, Sink};
use crate::codebook::{self, Codebook, Copies};
use crate::lanes::{sum_each, thread};
use crate::matmul::Batches;
use crate::numbers::{shared_quad, swiglu};
use crate::packing::GROUP;
use crate::prelude::*;
use crate::profile::MULTIPROCESSORS;
use crate::route::{Chooser, Mixture, MixtureArg, Router};
use crate::weights::{PackedMatrix, Weights};

/// What is multiplied, by this kernel or by [`crate::matmul`].
#[derive(Clone, Copy)]
pub struct Product {
    pub input: Activations,
    pub matrix: PackedMatrix,
    /// With this and its limit, the output is the SwiGLU of the two products.
    pub up: Option<(PackedMatrix, f32)>,
    /// Runs of rows, each with its own run of the input.
    pub groups: usize,
    pub output: Activations,
}

impl Product {
    pub(crate) fn name(&self, kernel: &str) -> String {
        let PackedMatrix {
            format,
            rows,
            columns,
            ..
        } = self.matrix;
        let gated = if self.up.is_some() { " gate+up" } else { "" };
        format!("{kernel} {format} {rows}x{columns}{gated}")
    }

    fn matrices(&self) -> impl Iterator<Item = PackedMatrix> {
        std::iter::once(self.matrix).chain(self.up.map(|(up, _)| up))
    }

    pub(crate) fn bytes(&self) -> usize {
        self.matrices().map(PackedMatrix::bytes).sum()
    }
}

/// Which expert each product uses.
#[derive(Clone, Copy)]
pub struct Routing {
    pub experts: Activations,
    /// Experts to choose from.
    pub count: usize,
    /// With these weights, the input has a row for each of a token's experts, and the output is
    /// their weighted sum plus `shared`. Without, it is the output that has those rows.
    pub weights: Option<Activations>,
    pub shared: Option<Activations>,
    /// With this, each cube routes its token for itself, and one of them writes the result.
    pub router: Option<Router>,
    /// With these, tokens that chose one expert share the decoding of it. The rows are then as
    /// for [`crate::matmul::mat_mul`].
    pub batches: Option<Batches>,
}

/// Whether a matrix takes its input in the byte form.
pub fn takes_bytes(format: Format, profile: Profile) -> bool {
    profile.integer_dots && format.is_integer()
}

/// Whether the matrices of a product that is not routed take its input as f16.
pub fn takes_halves(
    mut formats: impl Iterator<Item = Format>,
    columns: usize,
    profile: Profile,
) -> bool {
    formats.all(|format| mma::suits(format, columns, profile))
}

arguments! {
    struct MatVec from MatVecArg {
        step: Step,
        input: Input,
        matrix: Weights,
        up: Weights,
        limit: f32,
        group_rows: usize,
        /// Groups of 16 from one run of the input to the next.
        group_stride: usize,
        chooser: Chooser,
        experts: Scalars,
        /// No id, whoever wrote it, may lead a kernel out of the weights.
        last_expert: usize,
        order: Box<[u32]>,
        batches: Box<[Words]>,
        mixture: Mixture,
        output: Sink,
    } const {
        tiling: Tiling,
        /// Experts for each token, or 1.
        slots: usize,
    }
}

pub fn mat_vec(step: StepArg, product: Product, routing: Option<Routing>) -> Launch {
    let Product {
        input,
        matrix,
        output,
        ..
    } = product;
    let (profile, up) = (step.profile, product.up.map(|(up, _)| up));
    let formats = product.matrices().map(|it| it.format);
    if routing.is_none() && takes_halves(formats, matrix.columns, profile) {
        return mma::launch(step, product);
    }
    let batches = routing.and_then(|routing| routing.batches);
    let experts = routing.map(|routing| routing.experts).unwrap_or_default();
    let weights = routing.and_then(|routing| routing.weights);
    let router = routing.and_then(|routing| routing.router);
    let slots = experts.width.max(1);
    let (tokens, token_cubes) = match (routing, weights) {
        (None, _) => {
            // More tokens share each load of the weights, but leave fewer cubes to fill the device.
            let most = (matrix.rows * step.room.div_ceil(8) / 1024)
                .next_power_of_two()
                .clamp(2, 8);
            let tokens = step.room.next_power_of_two().min(most);
            (tokens, step.room.div_ceil(tokens))
        }
        (Some(_), None) => batches.map_or((1, step.room * slots), |it| (it.size, it.count)),
        (Some(_), Some(_)) => (1, step.room),
    };
    let terms = weights.map_or(1 + usize::from(up.is_some()), |_| slots);
    // The experts' second product starts only once their first has waited for the route. Paged
    // experts may still be on their way.
    let weights_known = routing.is_none() || (weights.is_some() && matrix.directory.is_none());
    let early = profile.overlap && weights_known && step.room == 1;
    let tiling = tiling::choose(
        profile,
        &product,
        [tokens, token_cubes],
        terms,
        slots,
        early,
    );

    let in_bytes = [Some(matrix), up].map(|m| m.map(|m| takes_bytes(m.format, profile)));
    let bytes = input.bytes.filter(|_| in_bytes.contains(&Some(true)));
    let arguments = MatVecArg {
        step: router.map_or(step.silent(), |_| step),
        input: InputArg {
            floats: Binding::read(input.floats.filter(|_| in_bytes.contains(&Some(false)))),
            bytes: Binding::read(bytes.map(|places| places.0)),
            scales: Binding::read(bytes.map(|places| places.1)),
            stride: input.stride / GROUP,
        },
        matrix: matrix.weights(profile),
        up: matrix.weights_or_none(up, profile),
        limit: product.up.map_or(0.0, |(_, limit)| limit),
        group_rows: matrix.rows.next_multiple_of(32) / product.groups,
        group_stride: input.width / product.groups / GROUP,
        chooser: router.unwrap_or_default().chooser(),
        experts: match (router, batches) {
            (None, None) => experts.scalars(),
            _ => Activations::default().scalars(),
        },
        order: Binding::read(batches.map(|batches| batches.order)),
        batches: Binding::read(batches.map(|batches| batches.list)),
        last_expert: routing.map_or(0, |routing| routing.count - 1),
        mixture: MixtureArg::new(
            weights.unwrap_or_default(),
            routing.and_then(|routing| routing.shared),
        ),
        output: output.sink(),
        tiling,
        slots,
    };
    let (name, copies) = match routing {
        None => ("mat-vec", 1),
        Some(_) => ("expert mat-vec", step.room * slots),
    };
    let cubes = [token_cubes, matrix.rows.div_ceil(tiling.outputs)];
    let threads = tiling.planes * profile.plane;
    let threads_each = (cubes[0] * cubes[1]).div_ceil(MULTIPROCESSORS) * threads;
    let resident_threads = match matrix.rows {
        // There is no use in room for more cubes than there are.
        _ if slots > 1 && up.is_some() && bytes.is_some() && threads_each <= 512 => 512,
        // These are bound by arithmetic, which more planes hide better than more registers.
        _ if slots > 1 && bytes.is_some() => 768,
        ..1024 => 256,
        _ if tokens == 1 && bytes.is_none() && matrix.format.is_integer() => 768,
        _ => 512,
    };
    let shared_bytes = codebook::shared_bytes(matrix, up, Copies::Several, profile)
        + 4 * terms * tokens * tiling.outputs
        + router.map_or(0, Router::shared_bytes);
    Launch::movable::<MatVec>(
        product.name(name),
        profile,
        threads,
        cubes,
        arguments,
        multiply::expand,
    )
    .with_resident_threads(resident_threads)
    .with_shared_bytes(shared_bytes)
    .reading_weights(copies * product.bytes())
}

#[cube]
impl MatVec {
    /// Adds a lane's share of some rows of one term, for the tokens at `starts`.
    fn dot(
        &self,
        term: usize,
        expert: usize,
        first: usize,
        starts: &Sequence<usize>,
        codebook: &Codebook,
        totals: &mut Array<f32>,
    ) {
        let (input, tiling) = (&self.input, comptime!(self.tiling));
        let mut is_up = false;
        if comptime!(self.up.quants.bound()) {
            is_up = term == 1;
            if is_up {
                dot_rows(
                    &self.step, &self.up, expert, first, input, starts, codebook, totals, tiling,
                );
            }
        }
        if !is_up {
            dot_rows(
                &self.step,
                &self.matrix,
                expert,
                first,
                input,
                starts,
                codebook,
                totals,
                tiling,
            );
        }
    }

    /// The row of the output for the `index`th of a step's tokens, or pairs of token and expert.
    fn output_row(&self, index: usize) -> usize {
        if comptime!(self.order.bound()) {
            self.order[index] as usize
        } else {
            index
        }
    }
}

#[cube]
fn multiply(k: &mut MatVec, cube: &Cube) {
    let tiling = comptime!(k.tiling);
    let plane = comptime!(k.step.profile.plane);
    let slots = comptime!(k.slots);
    let gated = comptime!(k.up.quants.bound());
    let summed = comptime!(k.mixture.weights.words.bound());
    // Rows of the output for each token, and for each row of the input.
    let spread = comptime!(if summed { 1 } else { slots });
    let fanned = comptime!(if gated { slots } else { 1 });
    let (teams, lanes) = (tiling.teams, plane / tiling.teams);
    let runs = tiling.outputs / (teams * tiling.rows);
    let first_output = cube.y * tiling.outputs;

    let codebook = Codebook::load(&k.matrix, &k.up, comptime!(Copies::Several));
    let mut start = cube.x * tiling.tokens;
    let mut end = min(start + tiling.tokens, k.step.rows() * spread);
    let mut expert = 0usize;
    if !tiling.early {
        k.step.await_inputs();
    }
    if comptime!(k.batches.bound()) {
        let batch = k.batches[cube.x];
        expert = batch.extract(0usize) as usize;
        start = batch.extract(1usize) as usize;
        end = start + batch.extract(2usize) as usize;
    }
    if start >= end {
        if tiling.early {
            k.step.await_inputs();
        }
        terminate!();
    }
    let (token, slot) = (start / spread, start % spread);
    if comptime!(k.chooser.logits.words.bound()) {
        let (writes, threads) = (slot == 0 && cube.y == 0, tiling.planes * plane);
        expert = k.chooser.choose(&mut k.step, token, slot, writes, threads);
    } else if comptime!(k.experts.words.bound() && !summed) {
        expert = min(k.experts.word(token, slot) as usize, k.last_expert);
    }

    let mut sums =
        Shared::<[f32]>::new_aligned_slice(tiling.terms * tiling.tokens * tiling.outputs, 16usize);
    let group_start = first_output / k.group_rows * k.group_stride;
    for task in range_stepped(thread() / plane, tiling.terms * runs, tiling.planes) {
        let (term, run) = (
            task / runs,
            (task % runs * teams + thread() % teams) * tiling.rows,
        );
        let mut inputs = Sequence::<usize>::new();
        if summed {
            let id = if tiling.early {
                k.experts.fresh_word(token, term)
            } else {
                k.experts.word(token, term)
            };
            expert = min(id as usize, k.last_expert);
            inputs.push((token * slots + term) * k.input.stride);
        } else {
            #[unroll]
            for t in 0..tiling.tokens {
                let row = k.output_row(min(start + t, end - 1)) / fanned;
                inputs.push(row * k.input.stride + group_start);
            }
        }
        let mut totals = Array::<f32>::new(tiling.tokens * tiling.rows);
        let first = first_output + run;
        let mut alone = false;
        if comptime!(k.batches.bound()) {
            // Most experts have one token.
            alone = end - start == 1;
            if alone {
                let mut only = Sequence::<usize>::new();
                only.push(inputs[0]);
                k.dot(term, expert, first, &only, &codebook, &mut totals);
            }
        }
        if !alone {
            k.dot(term, expert, first, &inputs, &codebook, &mut totals);
        }
        let count = tiling.tokens * tiling.rows;
        sum_each(&mut totals, count, teams, comptime!(k.step.profile));
        #[unroll]
        for i in 0..count.div_ceil(lanes) {
            let index = i * lanes + thread() / teams % lanes;
            if index < count {
                sums[(term * tiling.tokens + index / tiling.rows) * tiling.outputs
                    + run
                    + index % tiling.rows] = totals[i];
            }
        }
    }
    sync_cube();

    let quads = tiling.outputs / 4;
    let per_term = tiling.tokens * quads;
    for task in range_stepped(thread(), (end - start) * quads, tiling.planes * plane) {
        let quad = first_output / 4 + task % quads;
        let mut terms = Sequence::<Quad>::new();
        #[unroll]
        for term in 0..tiling.terms {
            terms.push(shared_quad(&sums, term * per_term + task));
        }
        let values = if summed {
            k.mixture.mix(&terms, token, quad)
        } else if gated {
            swiglu(terms[0], terms[1], k.limit)
        } else {
            terms[0]
        };
        let row = k.output_row(start + task / quads);
        k.output.put(row, quad, values);
    }
}
