//! Decode products of 8-bit matrices on NVIDIA's matrix unit, which takes eight tokens for the
//! price of one. Decoding such weights to f16 costs less than reading them.
//!
//! Lane `4g + t` holds every eighth row from the `g`th on, and of each the `t`th of every four
//! groups. The planes of a cube deal out the columns, in a way that depends on the matrix alone.

use rorqual_ops::Format;

use super::Product;
use crate::activations::Sink;
use crate::codebook::{Codebook, Copies};
use crate::lanes::thread;
use crate::matmul::left_operands;
use crate::numbers::{shared_quad, swiglu};
use crate::packing::{GROUP, Packing};
use crate::prelude::*;
use crate::profile::MULTIPROCESSORS;
use crate::weights::{Piece, Weights};
use crate::{MatrixUnit, ptx};

/// Groups of each row that a lane has in flight.
const BATCH: usize = 4;
/// Columns that a plane takes at once.
const DEPTH: usize = BATCH * 4 * GROUP;
/// Planes that keep enough loads in flight on a large card.
const BUSY_PLANES: usize = 2048;
const MOST_PLANES: usize = 16;
/// With more rounds than this for a plane, the last cubes run on a card that is mostly idle.
const MOST_ROUNDS: usize = 4;

/// Planes that a multiprocessor has registers for. A gated product is squeezed, as it takes two
/// planes for each split.
fn resident_planes(terms: usize) -> usize {
    if terms == 2 { 20 } else { 16 }
}

/// How many planes share `rounds` equally, for each of `tiles` runs of 16 rows and each term.
fn splits(rounds: usize, tiles: usize, terms: usize) -> usize {
    let wanted = (BUSY_PLANES / (terms * tiles)).max(rounds.div_ceil(MOST_ROUNDS));
    let most = match tiles.div_ceil(MULTIPROCESSORS) {
        // So few cubes should all run at once.
        cubes @ ..=4 => (resident_planes(terms) / cubes).min(MOST_PLANES) / terms,
        _ => MOST_PLANES / terms,
    };
    let rounds_each = rounds.div_ceil(wanted.min(most));
    rounds.div_ceil(rounds_each)
}

pub fn suits(format: Format, columns: usize, profile: Profile) -> bool {
    let packing = Packing::of(format);
    (profile.ptx && profile.matrix_unit == MatrixUnit::Mma)
        && (packing.parts, packing.loads) == (1, 1)
        && columns.is_multiple_of(DEPTH)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// A multiple of 8.
    tokens: usize,
    /// Rows in a cube: 16 or 32.
    outputs: usize,
    /// Planes that share the columns of one matrix.
    splits: usize,
    /// 2 with an `up`.
    terms: usize,
}

arguments! {
    struct Skinny from SkinnyArg {
        step: Step,
        input: Box<[Words]>,
        /// In groups, from one token to the next and from one run of the input to the next.
        stride: usize,
        group_stride: usize,
        group_rows: usize,
        matrix: Weights,
        up: Weights,
        limit: f32,
        output: Sink,
    } const {
        tiling: Tiling,
    }
}

pub fn launch(step: StepArg, product: Product) -> Launch {
    let Product { input, matrix, .. } = product;
    let (profile, up) = (step.profile, product.up.map(|(up, _)| up));
    let terms = 1 + usize::from(up.is_some());
    let tiles = matrix.rows.div_ceil(16);
    let tokens = step.room.next_power_of_two().clamp(8, 32);
    // Many tokens weigh as much as the matrix, so more rows should share each load of them.
    let tall = product.output.bytes.is_some() || (tokens > 8 && terms * tiles >= 256);
    let tiling = Tiling {
        tokens,
        outputs: if tall { 32 } else { 16 },
        splits: splits(matrix.columns / DEPTH, tiles, terms),
        terms,
    };
    let arguments = SkinnyArg {
        step: step.silent(),
        input: Binding::read(input.halves),
        stride: input.stride / GROUP,
        group_stride: input.width / product.groups / GROUP,
        group_rows: matrix.rows.next_multiple_of(32) / product.groups,
        matrix: matrix.weights(profile),
        up: matrix.weights_or_none(up, profile),
        limit: product.up.map_or(0.0, |(_, limit)| limit),
        output: product.output.sink(),
        tiling,
    };
    let threads = 32 * terms * tiling.splits;
    let cubes = [
        step.room.div_ceil(tokens),
        matrix.rows.div_ceil(tiling.outputs),
        1,
    ];
    let name = product.name("mat-vec");
    Launch::new::<Skinny>(name, profile, threads, cubes, arguments, multiply::expand)
        .with_resident_threads(if tall {
            256
        } else {
            32 * resident_planes(terms)
        })
        .reading_weights(product.bytes())
}

#[cube]
impl Skinny {
    /// Adds this plane's columns to `sums`: a quad for each 8 tokens and 16 rows.
    fn add(&self, matrix: &Weights, codebook: &Codebook, sums: &mut Array<Quad>) {
        let tiling = comptime!(self.tiling);
        let (tiles, columns) = (tiling.outputs / 16, tiling.tokens / 8);
        let (first_output, own) = (CUBE_POS_Y as usize * tiling.outputs, thread() % 32 / 4);
        let last_token = self.step.rows() - 1;
        let start = first_output / self.group_rows * self.group_stride;
        let split = thread() / 32 % tiling.splits;
        for round in range_stepped(split, comptime!(matrix.columns / DEPTH), tiling.splits) {
            let first = round * (4 * BATCH) + thread() % 4;
            let mut pieces = Sequence::<Piece>::new();
            #[unroll]
            for i in 0..BATCH * 2 * tiles {
                let row = matrix.row(0usize, first_output + i % (2 * tiles) * 8 + own);
                pieces.push(matrix.fetch(&row, first + i / (2 * tiles) * 4, true));
            }
            self.step.await_inputs();
            #[unroll]
            for b in 0..BATCH {
                let mut lefts = Sequence::<Sequence<Words>>::new();
                #[unroll]
                for tile in 0..tiles {
                    let upper = 2 * (b * tiles + tile);
                    lefts.push(left_operands(
                        &pieces[upper],
                        &pieces[upper + 1],
                        0usize,
                        codebook,
                    ));
                }
                #[unroll]
                for column in 0..columns {
                    let token = CUBE_POS_X as usize * tiling.tokens + column * 8 + own;
                    let at = 2 * (min(token, last_token) * self.stride + start + first + b * 4);
                    let (low, high) = (self.input[at], self.input[at + 1]);
                    #[unroll]
                    for tile in 0..tiles {
                        let index = column * tiles + tile;
                        sums[index] = ptx::mma_group(&lefts[tile], low, high, sums[index]);
                    }
                }
            }
        }
    }
}

#[cube]
fn multiply(k: &mut Skinny) {
    let tiling = comptime!(k.tiling);
    let (tiles, planes) = (tiling.outputs / 16, tiling.terms * tiling.splits);
    let (first_token, active) = (CUBE_POS_X as usize * tiling.tokens, k.step.rows());
    let codebook = Codebook::load(&k.matrix, &k.up, comptime!(Copies::One));
    let mut sums = Array::<Quad>::new(tiling.tokens / 8 * tiles);
    if tiling.terms == 1 || thread() < 32 * tiling.splits {
        k.add(&k.matrix, &codebook, &mut sums);
    } else if tiling.terms == 2 {
        k.add(&k.up, &codebook, &mut sums);
    }

    // The spare quad of each token spreads the tokens over banks.
    let (quads, stride) = (tiling.outputs / 4, tiling.outputs / 4 + 1);
    let mut shares =
        Shared::<[f32]>::new_aligned_slice(planes * tiling.tokens * stride * 4, 16usize);
    #[unroll]
    for index in 0..tiling.tokens / 8 * tiles {
        #[unroll]
        for i in 0..4usize {
            let token = index / tiles * 8 + thread() % 4 * 2 + i % 2;
            let output = index % tiles * 16 + i / 2 * 8 + thread() % 32 / 4;
            shares[(thread() / 32 * tiling.tokens + token) * (stride * 4) + output] =
                sums[index].extract(i);
        }
    }
    sync_cube();
    let tokens = min(active - min(first_token, active), tiling.tokens);
    for task in range_stepped(thread(), tokens * quads, 32 * planes) {
        let (token, quad) = (task / quads, task % quads);
        let mut terms = Array::<Quad>::new(tiling.terms);
        #[unroll]
        for plane in 0..planes {
            terms[plane / tiling.splits] +=
                shared_quad(&shares, (plane * tiling.tokens + token) * stride + quad);
        }
        let values = if comptime!(tiling.terms == 2) {
            swiglu(terms[0], terms[1], k.limit)
        } else {
            terms[0]
        };
        k.output.put(
            first_token + token,
            CUBE_POS_Y as usize * quads + quad,
            values,
        );
    }
}
