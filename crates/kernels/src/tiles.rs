//! Products of small square tiles, held in registers by a plane: once for each kind of
//! [`MatrixUnit`]. Operands come from shared memory, where `at` and `stride` count quads.

use cubecl::cmma::{self, Matrix, MatrixIdent, MatrixLayout};

use crate::lanes::thread;
use crate::numbers::shared_quad;
use crate::prelude::*;
use crate::ptx;

/// Picks the instance of a generic kernel that a profile needs.
macro_rules! for_matrix_unit {
    ($profile:expr, $kernel:ident) => {
        match $profile.matrix_unit {
            $crate::MatrixUnit::Lanes => $kernel::expand::<$crate::tiles::Lanes>,
            $crate::MatrixUnit::Cooperative { .. } => $kernel::expand::<$crate::tiles::Cooperative>,
            $crate::MatrixUnit::Mma => $kernel::expand::<$crate::tiles::Mma>,
        }
    };
}

pub(crate) use for_matrix_unit;

#[cube]
pub trait Tiles: 'static + Send + Sync {
    type Left: CubeType;
    type Right: CubeType;
    type Sums: CubeType;

    /// Shared memory holds the tile's rows.
    fn left(
        source: &[OperandQuad],
        at: usize,
        #[comptime] stride: usize,
        #[comptime] profile: Profile,
    ) -> Self::Left;

    fn reload_left(
        left: &mut Self::Left,
        source: &[OperandQuad],
        at: usize,
        #[comptime] stride: usize,
        #[comptime] profile: Profile,
    );

    /// Shared memory holds the tile's columns, or with `by_rows` its rows.
    fn right(
        source: &[OperandQuad],
        at: usize,
        #[comptime] stride: usize,
        #[comptime] by_rows: bool,
        #[comptime] profile: Profile,
    ) -> Self::Right;

    fn zeros(#[comptime] profile: Profile) -> Self::Sums;

    fn multiply(
        left: &Self::Left,
        right: &Self::Right,
        sums: &mut Self::Sums,
        #[comptime] profile: Profile,
    );

    /// Here `at` and `stride` count single values.
    fn store(
        sums: &Self::Sums,
        target: &mut [f32],
        at: usize,
        #[comptime] stride: usize,
        #[comptime] profile: Profile,
    );

    /// Multiplies row `r` by `factors[first + r]`, perhaps by way of the plane's staging area.
    fn scale_rows(
        sums: &mut Self::Sums,
        factors: &[f32],
        first: usize,
        staging: &mut [f32],
        #[comptime] profile: Profile,
    );
}

impl Profile {
    /// Values of shared memory in which a plane stages one tile of sums.
    pub(crate) fn staging_values(self) -> usize {
        self.tile() * (self.tile() + 4)
    }

    /// Quads of a tile that fall to each lane.
    pub(crate) fn quads_per_lane(self) -> usize {
        (self.tile() * self.tile() / 4).div_ceil(self.plane)
    }
}

#[cube]
fn staging_area(#[comptime] profile: Profile) -> usize {
    thread() / profile.plane * profile.staging_values()
}

/// The row and the quad of a tile that is a lane's `i`th. Spare lanes get rows past the tile.
#[cube]
pub fn lane_quad(#[comptime] i: usize, #[comptime] profile: Profile) -> (usize, usize) {
    let index = i * profile.plane + thread() % profile.plane;
    (index / (profile.tile() / 4), index % (profile.tile() / 4))
}

/// Deals out a tile of sums to the lanes, as [`lane_quad`] says.
#[cube]
pub fn deal<T: Tiles>(
    sums: &T::Sums,
    staging: &mut [f32],
    #[comptime] profile: Profile,
) -> Sequence<Quad> {
    let (area, tile) = (staging_area(profile), comptime!(profile.tile()));
    sync_plane();
    T::store(sums, staging, area, comptime!(profile.tile() + 4), profile);
    sync_plane();
    let mut quads = Sequence::<Quad>::new();
    #[unroll]
    for i in 0..profile.quads_per_lane() {
        let (row, quad) = lane_quad(i, profile);
        quads.push(shared_quad(
            &*staging,
            area / 4 + row % tile * (profile.tile() / 4 + 1) + quad,
        ));
    }
    quads
}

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
