//! Tiles with no matrix unit.

use super::Tiles;
use crate::lanes::thread;
use crate::prelude::*;

/// Tiles of 8 in plain arithmetic. A lane holds one or both quads of row `lane % 8`.
pub struct Lanes;

#[cube]
fn own_quad(#[comptime] i: usize, #[comptime] profile: Profile) -> usize {
    (thread() % profile.plane / 8 + i) % 2
}

#[cube]
impl Tiles for Lanes {
    type Left = Array<Quad>;
    /// The eight rows of each of the lane's quads.
    type Right = Sequence<Quad>;
    type Sums = Array<Quad>;

    fn left(
        source: &[OperandQuad],
        at: usize,
        #[comptime] stride: usize,
        #[comptime] profile: Profile,
    ) -> Self::Left {
        let mut row = Array::<Quad>::new(2usize);
        Self::reload_left(&mut row, source, at, stride, profile);
        row
    }

    fn reload_left(
        left: &mut Self::Left,
        source: &[OperandQuad],
        at: usize,
        #[comptime] stride: usize,
        #[comptime] _profile: Profile,
    ) {
        #[unroll]
        for i in 0..2usize {
            left[i] = Quad::cast_from(source[at + thread() % 8 * stride + i]);
        }
    }

    fn right(
        source: &[OperandQuad],
        at: usize,
        #[comptime] stride: usize,
        #[comptime] by_rows: bool,
        #[comptime] profile: Profile,
    ) -> Self::Right {
        let mut rows = Sequence::<Quad>::new();
        #[unroll]
        for i in 0..profile.quads_per_lane() {
            let quad = own_quad(i, profile);
            #[unroll]
            for half in 0..2usize {
                let mut block = Sequence::<Quad>::new();
                #[unroll]
                for j in 0..4usize {
                    let index = if by_rows {
                        quad + (half * 4 + j) * stride
                    } else {
                        (quad * 4 + j) * stride + half
                    };
                    block.push(Quad::cast_from(source[at + index]));
                }
                #[unroll]
                for j in 0..4usize {
                    rows.push(if by_rows {
                        block[j]
                    } else {
                        four::<f32>(
                            block[0].extract(j),
                            block[1].extract(j),
                            block[2].extract(j),
                            block[3].extract(j),
                        )
                    });
                }
            }
        }
        rows
    }

    fn zeros(#[comptime] profile: Profile) -> Self::Sums {
        Array::<Quad>::new(profile.quads_per_lane())
    }

    fn multiply(
        left: &Self::Left,
        right: &Self::Right,
        sums: &mut Self::Sums,
        #[comptime] profile: Profile,
    ) {
        #[unroll]
        for i in 0..profile.quads_per_lane() {
            let mut total = sums[i];
            #[unroll]
            for k in 0..8usize {
                total = fma(
                    Quad::new(left[k / 4].extract(k % 4)),
                    right[i * 8 + k],
                    total,
                );
            }
            sums[i] = total;
        }
    }

    fn store(
        sums: &Self::Sums,
        target: &mut [f32],
        at: usize,
        #[comptime] stride: usize,
        #[comptime] profile: Profile,
    ) {
        if thread() % profile.plane < 16 {
            #[unroll]
            for i in 0..profile.quads_per_lane() {
                #[unroll]
                for j in 0..4usize {
                    target[at + thread() % 8 * stride + own_quad(i, profile) * 4 + j] =
                        sums[i].extract(j);
                }
            }
        }
    }

    fn scale_rows(
        sums: &mut Self::Sums,
        factors: &[f32],
        first: usize,
        _staging: &mut [f32],
        #[comptime] profile: Profile,
    ) {
        #[unroll]
        for i in 0..profile.quads_per_lane() {
            sums[i] *= Quad::new(factors[first + thread() % 8]);
        }
    }
}
