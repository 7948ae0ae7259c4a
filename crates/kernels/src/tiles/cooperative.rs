//! Tiles as cooperative or simdgroup matrices, whose layout in registers is the driver's secret.

use cubecl::cmma::{self, Matrix, MatrixIdent, MatrixLayout};

use super::{Tiles, staging_area};
use crate::lanes::thread;
use crate::prelude::*;

pub struct Cooperative;

#[cube]
fn load_matrix(
    source: &[OperandQuad],
    at: usize,
    #[comptime] stride: usize,
    #[comptime] role: MatrixIdent,
    #[comptime] layout: MatrixLayout,
    #[comptime] tile: usize,
) -> Matrix<Operand> {
    // SAFETY: the next line fills it.
    let mut matrix = unsafe { Matrix::<Operand>::uninitialized(role, tile, tile, tile, layout) };
    cmma::load(
        &mut matrix,
        &source[at..at + 1],
        comptime!(4 * stride as u32),
    );
    matrix
}

#[cube]
impl Tiles for Cooperative {
    type Left = Matrix<Operand>;
    type Right = Matrix<Operand>;
    type Sums = Matrix<f32>;

    fn left(
        source: &[OperandQuad],
        at: usize,
        #[comptime] stride: usize,
        #[comptime] profile: Profile,
    ) -> Self::Left {
        load_matrix(
            source,
            at,
            stride,
            MatrixIdent::A,
            MatrixLayout::RowMajor,
            profile.tile(),
        )
    }

    fn reload_left(
        left: &mut Self::Left,
        source: &[OperandQuad],
        at: usize,
        #[comptime] stride: usize,
        #[comptime] _profile: Profile,
    ) {
        cmma::load(left, &source[at..at + 1], comptime!(4 * stride as u32));
    }

    fn right(
        source: &[OperandQuad],
        at: usize,
        #[comptime] stride: usize,
        #[comptime] by_rows: bool,
        #[comptime] profile: Profile,
    ) -> Self::Right {
        let layout = comptime!(if by_rows {
            MatrixLayout::RowMajor
        } else {
            MatrixLayout::ColMajor
        });
        load_matrix(source, at, stride, MatrixIdent::B, layout, profile.tile())
    }

    fn zeros(#[comptime] profile: Profile) -> Self::Sums {
        let tile = profile.tile();
        Matrix::<f32>::from_value(
            MatrixIdent::Accumulator,
            tile,
            tile,
            tile,
            MatrixLayout::Undefined,
            0.0f32,
        )
    }

    fn multiply(
        left: &Self::Left,
        right: &Self::Right,
        sums: &mut Self::Sums,
        #[comptime] _profile: Profile,
    ) {
        cmma::execute(left, right, &*sums, &*sums);
    }

    fn store(
        sums: &Self::Sums,
        target: &mut [f32],
        at: usize,
        #[comptime] stride: usize,
        #[comptime] _profile: Profile,
    ) {
        cmma::store(
            &mut target[at..at + 1],
            sums,
            comptime!(stride as u32),
            MatrixLayout::RowMajor,
        );
    }

    fn scale_rows(
        sums: &mut Self::Sums,
        factors: &[f32],
        first: usize,
        staging: &mut [f32],
        #[comptime] profile: Profile,
    ) {
        let (area, tile) = (staging_area(profile), comptime!(profile.tile()));
        let stride = profile.tile() + 4;
        sync_plane();
        Self::store(&*sums, staging, area, stride, profile);
        sync_plane();
        for index in range_stepped(thread() % profile.plane, tile * tile, profile.plane) {
            staging[area + index / tile * stride + index % tile] *= factors[first + index / tile];
        }
        sync_plane();
        cmma::load_with_layout(
            sums,
            &staging[area..area + 1],
            comptime!(stride as u32),
            MatrixLayout::RowMajor,
        );
    }
}
