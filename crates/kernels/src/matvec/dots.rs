//! The inner loop of a matrix-vector product, on bytes or on floats.

use super::{Tiling, takes_bytes};
use crate::codebook::Codebook;
use crate::lanes::thread;
use crate::numbers::{ONES, add_byte_dot, add_dot, sum_of};
use crate::packing::{GROUP, Packing};
use crate::pointers::neighbour;
use crate::prelude::*;
use crate::weights::{Floats, Integers, Piece, Weights};

arguments! {
    pub struct Input from InputArg {
        floats: Box<[Quad]>,
        bytes: Box<[Words]>,
        scales: Box<[f32]>,
        /// In groups.
        stride: usize,
    } const {}
}

/// Adds this lane's share of each token's product with each row to `totals`.
#[cube]
#[allow(clippy::too_many_arguments)]
pub fn dot_rows(
    step: &Step,
    matrix: &Weights,
    expert: usize,
    first: usize,
    input: &Input,
    starts: &Sequence<usize>,
    codebook: &Codebook,
    totals: &mut Array<f32>,
    #[comptime] tiling: Tiling,
) {
    let lanes = comptime!(matrix.profile.plane / tiling.teams);
    let lane = thread() / tiling.teams % lanes;
    let parts = comptime!(Packing::of(matrix.format).parts);
    let count = comptime!(matrix.columns / (GROUP * parts));
    let stride = tiling.batch * lanes;
    let ragged = count % stride != 0;
    let rows = matrix.rows(expert, first, tiling.rows, tiling.together);
    for round in 0..count.div_ceil(stride) {
        let mut batches = Sequence::<Sequence<Piece>>::new();
        #[unroll]
        for b in 0..tiling.batch {
            let index = round * stride + b * lanes + lane;
            let index = if ragged { min(index, count - 1) } else { index };
            let mut pieces = Sequence::<Piece>::new();
            #[unroll]
            for r in 0..tiling.rows {
                pieces.push(matrix.fetch(&rows[r], index, true));
            }
            batches.push(pieces);
        }
        if tiling.early {
            step.await_inputs();
        }
        #[unroll]
        for b in 0..tiling.batch {
            let index = round * stride + b * lanes + lane;
            if !ragged || index < count {
                #[unroll]
                for part in 0..parts {
                    let group = matrix.group(index, part);
                    if comptime!(!takes_bytes(matrix.format, matrix.profile)) {
                        dot_floats(&batches[b], part, codebook, input, starts, group, totals);
                    } else if comptime!(part % Packing::parts_scaled_alike(matrix.format) == 0) {
                        dot_bytes(&batches[b], part, codebook, input, starts, group, totals);
                    }
                }
            }
        }
    }
}

/// Takes `first_part` and those that are scaled as it is.
#[cube]
fn dot_bytes(
    pieces: &Sequence<Piece>,
    first_part: usize,
    codebook: &Codebook,
    input: &Input,
    starts: &Sequence<usize>,
    group: usize,
    totals: &mut Array<f32>,
) {
    let (rows, first_piece) = (comptime!(pieces.len()), &pieces[0usize]);
    let profile = comptime!(first_piece.profile);
    let parts = comptime!(Packing::parts_scaled_alike(first_piece.format));
    let mut groups = Sequence::<Integers>::new();
    #[unroll]
    for i in 0..comptime!(rows * parts) {
        groups.push(pieces[i / parts].integers(first_part + i % parts, codebook));
    }
    let excess = groups[0usize].excess_bits(profile);
    #[unroll]
    for t in 0..comptime!(starts.len()) {
        let at = starts[t] + group;
        let mut bytes = Sequence::<Words>::new();
        let mut sum = 0i32;
        #[unroll]
        for part in 0..parts {
            bytes.push(neighbour::<Words>(&input.bytes, at, part));
            sum = add_byte_dot(sum, bytes[part], Words::new(ONES));
        }
        // Powers of two, so the result is that of products with no excess.
        sum *= (1u32 << excess) as i32;
        let scale = input.scales[at / 2] * f32::reinterpret((127 - excess) << 23);
        #[unroll]
        for r in 0..rows {
            let weights = &groups[r * parts];
            let mut dot = sum * comptime!(-weights.zero);
            #[unroll]
            for part in 0..parts {
                dot = groups[r * parts + part].add_dot(dot, bytes[part], profile);
            }
            let mut product = f32::cast_from(dot) * weights.scale;
            if comptime!(weights.has_offset) {
                product = fma(f32::cast_from(sum), weights.offset, product);
            }
            totals[t * rows + r] = fma(product, scale, totals[t * rows + r]);
        }
    }
}

#[cube]
fn dot_floats(
    pieces: &Sequence<Piece>,
    part: usize,
    codebook: &Codebook,
    input: &Input,
    starts: &Sequence<usize>,
    group: usize,
    totals: &mut Array<f32>,
) {
    let rows = comptime!(pieces.len());
    let mut groups = Sequence::<Floats>::new();
    #[unroll]
    for t in 0..comptime!(starts.len()) {
        let mut quads = Sequence::<Quad>::new();
        #[unroll]
        for i in 0..4usize {
            quads.push(neighbour::<Quad>(&input.floats, (starts[t] + group) * 4, i));
        }
        let sum = sum_of((quads[0] + quads[1]) + (quads[2] + quads[3]));
        #[unroll]
        for r in 0..rows {
            // Decoding each row just before its use leaves a lone token few registers to hold.
            if t == 0 {
                groups.push(pieces[r].floats(part, codebook));
            }
            let weights = &groups[r];
            let mut product = 0.0f32;
            if comptime!(weights.zero != 0) {
                product = sum * weights.centring();
            }
            #[unroll]
            for i in 0..4usize {
                product = add_dot(product, weights.quads[i], quads[i]);
            }
            let mut total = fma(product, weights.scale, totals[t * rows + r]);
            if comptime!(weights.has_offset) {
                total = fma(sum, weights.offset, total);
            }
            totals[t * rows + r] = total;
        }
    }
}
