//! Reductions over neighbouring lanes and over a cube, each in one fixed order.

use crate::prelude::*;
use crate::{MatrixUnit, ptx};

#[cube]
pub fn thread() -> usize {
    UNIT_POS_X as usize
}

/// Sums over aligned runs of `lanes` lanes, all of which get the result.
#[cube]
pub fn run_sum(value: f32, #[comptime] lanes: usize) -> f32 {
    let mut total = value;
    #[unroll]
    for step in 0..comptime!(lanes.ilog2()) {
        total += plane_shuffle_xor(total, comptime!(1u32 << step));
    }
    total
}

#[cube]
pub fn run_max<T: Numeric>(value: T, #[comptime] lanes: usize) -> T {
    let mut most = value;
    #[unroll]
    for step in 0..comptime!(lanes.ilog2()) {
        most = max(most, plane_shuffle_xor(most, comptime!(1u32 << step)));
    }
    most
}

/// The whole plane must call this.
#[cube]
pub fn plane_largest(value: u32, #[comptime] profile: Profile) -> u32 {
    if comptime!(profile.ptx && profile.matrix_unit == MatrixUnit::Mma) {
        ptx::largest(value)
    } else {
        plane_max(value)
    }
}

/// Sums each of `count` values, a power of two, over a team: every `teams`-th lane of the plane.
/// Its `lanes` split the values between them as they go, so that `values[i]` of its `lane`th ends
/// as the sum of value `i * lanes + lane % count`.
#[cube]
pub fn sum_each(
    values: &mut Array<f32>,
    #[comptime] count: usize,
    #[comptime] teams: usize,
    #[comptime] profile: Profile,
) {
    #[unroll]
    for step in 0..comptime!((profile.plane / teams).ilog2()) {
        let distance = comptime!((teams as u32) << step);
        let left = comptime!((count >> step).max(1));
        let upper = UNIT_POS_X & distance != 0;
        #[unroll]
        for i in 0..left.div_ceil(2) {
            let (first, second) = (values[2 * i], values[(2 * i + 1).min(left - 1)]);
            let given = select(upper, first, second);
            let taken = if profile.ptx {
                ptx::exchange(given, distance)
            } else {
                plane_shuffle_xor(given, distance)
            };
            values[i] = select(upper, second, first) + taken;
        }
    }
}

/// Lets the first lane of each plane publish a value to the whole cube.
#[cube]
fn publish<T: Numeric>(
    value: T,
    #[comptime] plane: usize,
    #[comptime] threads: usize,
) -> Shared<[T]> {
    let mut values = Shared::<[T]>::new_aligned_slice(comptime!(threads / plane), 16usize);
    // In a loop, others may still be reading the last round.
    sync_cube();
    if thread() % plane == 0 {
        values[thread() / plane] = value;
    }
    sync_cube();
    values
}

#[cube]
pub fn cube_sum(value: f32, #[comptime] plane: usize, #[comptime] threads: usize) -> f32 {
    let sums = publish::<f32>(run_sum(value, plane), plane, threads);
    let mut total = 0.0f32;
    #[unroll]
    for other in 0..threads / plane {
        total += sums[other];
    }
    total
}

/// [`cube_sum`] of each of `count` values, behind one barrier. Not for use in a loop.
#[cube]
pub fn cube_sums(
    values: &mut Array<f32>,
    #[comptime] count: usize,
    #[comptime] plane: usize,
    #[comptime] threads: usize,
) {
    let planes = threads / plane;
    let mut sums = Shared::<[f32]>::new_slice(count * planes);
    #[unroll]
    for i in 0..count {
        let sum = run_sum(values[i], plane);
        if thread() % plane == 0 {
            sums[i * planes + thread() / plane] = sum;
        }
    }
    sync_cube();
    #[unroll]
    for i in 0..count {
        let mut total = 0.0f32;
        #[unroll]
        for round in 0..planes.div_ceil(plane) {
            let other = round * plane + thread() % plane;
            total += select(other < planes, sums[i * planes + other % planes], 0.0f32);
        }
        values[i] = run_sum(total, plane);
    }
}

#[cube]
pub fn cube_max(value: u32, #[comptime] plane: usize, #[comptime] threads: usize) -> u32 {
    let maxima = publish::<u32>(run_max::<u32>(value, plane), plane, threads);
    let mut most = 0u32;
    #[unroll]
    for other in 0..threads / plane {
        most = max(most, maxima[other]);
    }
    most
}

/// The sum of the values of all earlier threads.
#[cube]
pub fn cube_prefix(value: u32, #[comptime] plane: usize, #[comptime] threads: usize) -> u32 {
    let through = plane_inclusive_sum(value);
    let whole = plane_shuffle(through, comptime!(plane as u32 - 1));
    let sums = publish::<u32>(whole, plane, threads);
    let mut earlier = 0u32;
    #[unroll]
    for round in 0..comptime!(threads.div_ceil(plane * plane)) {
        let other = round * plane + thread() % plane;
        if other < thread() / plane {
            earlier += sums[other];
        }
    }
    plane_sum(earlier) + through - value
}
