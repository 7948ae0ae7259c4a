//! Tiles on NVIDIA's `mma` instruction.

use super::Tiles;
use crate::lanes::thread;
use crate::prelude::*;
use crate::ptx;

/// Tiles of 16, as two `m16n8k16` products. A lane holds two neighbouring sums of row `lane / 4`
/// and of the row eight below, in each half.
pub struct Mma;

#[cube]
impl Tiles for Mma {
    type Left = Words;
    type Right = Words;
    type Sums = Array<Quad>;

    fn left(
        source: &[OperandQuad],
        at: usize,
        #[comptime] stride: usize,
        #[comptime] _profile: Profile,
    ) -> Self::Left {
        ptx::load_matrices(
            source,
            at + thread() % 16 * stride + thread() % 32 / 16 * 2,
            false,
        )
    }

    fn reload_left(
        left: &mut Self::Left,
        source: &[OperandQuad],
        at: usize,
        #[comptime] stride: usize,
        #[comptime] profile: Profile,
    ) {
        *left = Self::left(source, at, stride, profile);
    }

    fn right(
        source: &[OperandQuad],
        at: usize,
        #[comptime] stride: usize,
        #[comptime] by_rows: bool,
        #[comptime] _profile: Profile,
    ) -> Self::Right {
        let lane = thread() % 32;
        let offset = if by_rows {
            lane % 16 * stride + lane / 16 * 2
        } else {
            (lane % 8 + lane / 16 * 8) * stride + lane / 8 % 2 * 2
        };
        ptx::load_matrices(source, at + offset, by_rows)
    }

    fn zeros(#[comptime] _profile: Profile) -> Self::Sums {
        Array::<Quad>::new(2usize)
    }

    fn multiply(
        left: &Self::Left,
        right: &Self::Right,
        sums: &mut Self::Sums,
        #[comptime] _profile: Profile,
    ) {
        #[unroll]
        for half in 0..2usize {
            sums[half] = ptx::mma(*left, *right, half, sums[half]);
        }
    }

    fn store(
        sums: &Self::Sums,
        target: &mut [f32],
        at: usize,
        #[comptime] stride: usize,
        #[comptime] _profile: Profile,
    ) {
        let first = at + thread() % 32 / 4 * stride + thread() % 4 * 2;
        #[unroll]
        for i in 0..8usize {
            target[first + (i / 4 * 8 + i % 4 / 2 * 8 * stride + i % 2)] =
                sums[i / 4].extract(i % 4);
        }
    }

    fn scale_rows(
        sums: &mut Self::Sums,
        factors: &[f32],
        first: usize,
        _staging: &mut [f32],
        #[comptime] _profile: Profile,
    ) {
        let row = first + thread() % 32 / 4;
        let (upper, lower) = (factors[row], factors[row + 8]);
        #[unroll]
        for half in 0..2usize {
            sums[half] *= four::<f32>(upper, upper, lower, lower);
        }
    }
}
