//! Products of small square tiles, held in registers by a plane: once for each kind of
//! [`crate::MatrixUnit`]. Operands come from shared memory, where `at` and `stride` count quads.

mod cooperative;
mod lanes;
mod mma;

pub use cooperative::Cooperative;
pub use lanes::Lanes;
pub use mma::Mma;

use crate::lanes::thread;
use crate::numbers::shared_quad;
use crate::prelude::*;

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
