//! Vectors. Every kernel is written once over [`Isa`] and `fearless_simd`, in vectors of 64 bytes,
//! which narrower machines hold in several registers.
//!
//! Code gets an instruction set only by being inlined into [`vectorized!`], so whatever handles
//! vectors is `#[inline(always)]`, closures included.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod isa;
#[cfg(target_arch = "aarch64")]
pub mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use fearless_simd::prelude::*;
pub use fearless_simd::{f32x16, i32x16, u8x16, u8x32, u8x64, u16x16, u16x32, u32x16, u64x8};
pub use isa::{CodeRange, Field, Isa};
#[cfg(target_arch = "aarch64")]
pub use neon::I8mm;
#[cfg(target_arch = "x86_64")]
pub use x86::Vnni;

use crate::grid::CACHE_LINE;

/// 32-bit values in a vector.
pub const LANES: usize = 16;

/// How soon prefetched bytes will be used.
#[derive(Clone, Copy)]
pub enum Due {
    /// They belong in the nearest cache, which can wait on few lines at once.
    Now,
    Soon,
}

/// Hints that `bytes` from `start` on, which need not be valid, will be used.
#[inline(always)]
#[cfg_attr(
    not(any(target_arch = "x86_64", target_arch = "aarch64")),
    expect(unused_variables)
)]
pub fn prefetch(due: Due, start: *const u8, bytes: usize) {
    for line in 0..bytes.div_ceil(CACHE_LINE) {
        let address = start.wrapping_add(line * CACHE_LINE);
        #[cfg(target_arch = "x86_64")]
        x86::prefetch(due, address);
        #[cfg(target_arch = "aarch64")]
        neon::prefetch(due, address);
    }
}

/// Keeps vectors on the stack from straddling cache lines.
#[repr(align(64))]
pub struct Aligned<T>(pub T);

/// Proof that this machine has an instruction set.
#[derive(Clone, Copy, Debug)]
pub enum Token {
    #[cfg(target_arch = "x86_64")]
    Avx512(fearless_simd::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(fearless_simd::Avx2),
    /// The same code, but for the products of prompts.
    #[cfg(target_arch = "x86_64")]
    Vnni(fearless_simd::Avx2, Vnni),
    /// Made only where there are dot-product instructions too.
    #[cfg(target_arch = "aarch64")]
    Neon(fearless_simd::Neon),
    /// The same code, but for the products of prompts.
    #[cfg(target_arch = "aarch64")]
    I8mm(fearless_simd::Neon, I8mm),
    Portable(portable::Baseline),
}

/// An instruction set that this machine has.
#[derive(Clone, Copy, Debug)]
pub struct InstructionSet(pub(crate) Token);

impl InstructionSet {
    /// All that this machine has, fastest first. The last is portable code.
    pub fn available() -> Vec<Self> {
        let mut tokens = Vec::new();
        #[cfg(target_arch = "x86_64")]
        tokens.extend(x86::detect());
        #[cfg(target_arch = "aarch64")]
        tokens.extend(neon::detect());
        tokens.extend([portable::token()]);
        tokens.into_iter().map(Self).collect()
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(_) => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(_) => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Token::Vnni(..) => "AVX2 with VNNI",
            #[cfg(target_arch = "aarch64")]
            Token::Neon(_) => "NEON",
            #[cfg(target_arch = "aarch64")]
            Token::I8mm(..) => "NEON with i8mm",
            Token::Portable(_) => "portable",
        }
    }
}

/// Compiles `body` once for each instruction set, and runs the copy for `set`.
macro_rules! vectorized {
    ($set:expr, |$s:ident| $body:expr) => {
        match $set.0 {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Token::Avx512($s) => $crate::simd::vectorized!(@on $s, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Token::Avx2($s) | $crate::simd::Token::Vnni($s, _) => {
                $crate::simd::vectorized!(@on $s, $body)
            }
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Token::Neon($s) | $crate::simd::Token::I8mm($s, _) => {
                let body = std::convert::identity(#[inline(always)] move || $body);
                // SAFETY: these tokens are made only where there are dot products.
                unsafe { $crate::simd::neon::vectorize(body) }
            }
            $crate::simd::Token::Portable($s) => $crate::simd::vectorized!(@on $s, $body),
        }
    };
    (@on $s:ident, $body:expr) => {
        fearless_simd::Simd::vectorize($s, #[inline(always)] move || $body)
    };
}
pub(crate) use vectorized;

/// A constant with a value for each lane.
macro_rules! lanes {
    (|$lane:ident| $value:expr) => {
        const {
            let mut $lane: usize = 0;
            let mut values = [$value; $crate::simd::LANES];
            while $lane < values.len() {
                values[$lane] = $value;
                $lane += 1;
            }
            values
        }
    };
}
pub(crate) use lanes;

/// `[body; 4]`, for each of a group's fours in turn.
macro_rules! fours {
    (|$four:ident| $body:expr) => {
        fours!($four, $body, 0 1 2 3)
    };
    ($four:ident, $body:expr, $($index:literal)*) => {
        [$({
            let $four: usize = $index;
            $body
        }),*]
    };
}
pub(crate) use fours;

/// The vector at the start of `values`.
#[inline(always)]
pub fn load<I: Isa, V: SimdBase<I>>(s: I, values: &[V::Element]) -> V {
    V::from_slice(s, &values[..V::LEN])
}

#[inline(always)]
pub fn store<I: Isa, V: SimdBase<I>>(vector: V, values: &mut [V::Element]) {
    vector.store_slice(&mut values[..V::LEN]);
}

#[inline(always)]
pub fn as_lanes<I: Isa>(bytes: u8x64<I>) -> u32x16<I> {
    bytes.bitcast()
}

/// Rearranges every 16 bytes in the same way.
#[inline(always)]
pub fn shuffle<I: Isa>(s: I, bytes: u8x64<I>, order: [u8; 16]) -> u8x64<I> {
    s.shuffle(bytes, u8x64::block_splat(order.simd_into(s)))
}

/// Lane `g` gets byte `choice[g]` of `bytes`, in each of its four bytes.
#[inline(always)]
pub fn spread<I: Isa>(s: I, bytes: u8x16<I>, choice: [u32; LANES]) -> u32x16<I> {
    let sources = (u32x16::load_array(s, choice) * 0x0101_0101).to_bytes();
    as_lanes(s.shuffle(u8x64::block_splat(bytes), sources))
}

/// Transposes a square of [`LANES`] rows. Each side is given with the distance between its rows.
#[inline(always)]
pub fn transpose<I: Isa>(s: I, source: (&[u32], usize), target: (&mut [u32], usize)) {
    // In squares of the machine's own width, which stay in its registers.
    let side = I::u32s::LEN;
    let source_values = &source.0[..(LANES - 1) * source.1 + LANES];
    let target_values = &mut target.0[..(LANES - 1) * target.1 + LANES];
    for square in 0..(LANES / side).pow(2) {
        let (top, left) = (
            square / (LANES / side) * side,
            square % (LANES / side) * side,
        );
        let mut rows = [I::u32s::splat(s, 0); LANES];
        for (index, row) in rows[..side].iter_mut().enumerate() {
            *row = load(s, &source_values[(top + index) * source.1 + left..]);
        }
        s.turn(&mut rows);
        for (index, &row) in rows[..side].iter().enumerate() {
            store(row, &mut target_values[(left + index) * target.1 + top..]);
        }
    }
}

/// `e^x` to about one unit in the last place: zero below -87, and level above 88. Callers look
/// for NaN themselves.
#[inline(always)]
pub fn exp<I: Isa>(s: I, x: f32x16<I>) -> f32x16<I> {
    /// `ln 2` in two parts, the first of which multiplies exactly.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const FACTORIALS: [f32; 7] = [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0];
    let bounded = x.max(-87.0).min(88.0);
    let shifted = bounded.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let twos = shifted - ROUNDER;
    let rest = twos.mul_add(-LN_2[1], twos.mul_add(-LN_2[0], bounded));
    let mut series = f32x16::splat(s, 1.0 / 5040.0);
    for factorial in FACTORIALS {
        series = series.mul_add(rest, 1.0 / factorial);
    }
    let power = f32x16::from_bits(series.to_bits() + (shifted.to_bits() << 23));
    x.simd_lt(-87.0).select(f32x16::splat(s, 0.0), power)
}

/// Adding this rounds a small value to an integer, which is left in the sum's low bits.
pub const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

/// Zero, or NaN where `values` is not finite. Added after a clamp, it restores what that hid.
#[inline(always)]
pub fn taint<I: Isa>(values: f32x16<I>) -> f32x16<I> {
    values * 0.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_as_exact_as_f32_allows() {
        for set in InstructionSet::available() {
            let ours = |x: f32| vectorized!(set, |s| exp(s, f32x16::splat(s, x))[0]);
            for x in (-8700..8800).map(|step| step as f32 / 100.0) {
                let error = f64::from(ours(x)) / f64::from(x).exp() - 1.0;
                assert!(error.abs() < 2e-7, "{}: {error} at {x}", set.name());
            }
            assert_eq!([0.0, -88.0, f32::MIN].map(ours), [1.0, 0.0, 0.0]);
        }
    }
}
