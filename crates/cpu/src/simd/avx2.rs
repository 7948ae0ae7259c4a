//! AVX2. Its shuffles are quick only within each 16 bytes, and its products of bytes are summed in
//! 16 bits, where they saturate.

use std::arch::asm;
use std::arch::x86_64::*;

use fearless_simd::{Avx2, f32x8, i16x16, i16x32, i32x8, u32x8};

use super::*;

/// An intrinsic that touches only its operands, on typed vectors.
macro_rules! avx2 {
    ($s:expr, $intrinsic:expr, $($operand:expr),*) => {{
        let s: Avx2 = $s;
        // SAFETY: the token proves AVX2 and F16C.
        SimdFrom::simd_from(s, unsafe { $intrinsic($($operand.into()),*) })
    }};
}

type Words = u32x8<Avx2>;

#[inline(always)]
fn halves(bytes: u8x64<Avx2>) -> [Words; 2] {
    as_lanes(bytes).split().into()
}

/// The first 16 bytes of both, and then the others.
#[inline(always)]
fn zip_blocks(s: Avx2, a: Words, b: Words) -> [Words; 2] {
    [
        avx2!(s, _mm256_permute2x128_si256::<0x20>, a, b),
        avx2!(s, _mm256_permute2x128_si256::<0x31>, a, b),
    ]
}

/// Within each 16 bytes, interleaves lanes, or pairs of lanes if `wide`.
#[inline(always)]
fn zip(s: Avx2, wide: bool, a: Words, b: Words) -> [Words; 2] {
    match wide {
        true => [
            avx2!(s, _mm256_unpacklo_epi64, a, b),
            avx2!(s, _mm256_unpackhi_epi64, a, b),
        ],
        false => [
            avx2!(s, _mm256_unpacklo_epi32, a, b),
            avx2!(s, _mm256_unpackhi_epi32, a, b),
        ],
    }
}

/// Transposes the first 16 bytes of four rows, and beside them the others.
#[inline(always)]
fn turn_blocks(s: Avx2, [a, b, c, d]: [Words; 4]) -> [Words; 4] {
    let (early, late) = (zip(s, false, a, b), zip(s, false, c, d));
    fours!(|four| zip(s, true, early[four / 2], late[four / 2])[four % 2])
}

/// [`Isa::deal`] for eight lanes.
#[inline(always)]
fn deal_half(s: Avx2, early: u8x64<Avx2>, late: u8x64<Avx2>) -> [Words; 4] {
    let (early, late) = (halves(early), halves(late));
    turn_blocks(
        s,
        fours!(|row| zip_blocks(s, early[row / 2], late[row / 2])[row % 2]),
    )
}

/// [`Isa::deal_nibbles`] for eight lanes.
#[inline(always)]
fn deal_half_of_nibbles(s: Avx2, bytes: u8x64<Avx2>, wide: bool) -> [Words; 4] {
    let [early, late] = halves(bytes);
    let [even, odd] = zip_blocks(s, early, late);
    let once = zip(s, false, even, odd);
    fours!(|four| zip(s, wide, once[four / 2], once[four / 2] >> 4)[four % 2])
}

/// [`Isa::totals`] for eight lanes.
#[inline(always)]
fn total_half(s: Avx2, vectors: &[f32x16<Avx2>]) -> f32x8<Avx2> {
    let rows = fours!(|row| {
        let (early, late) = (vectors[row].split(), vectors[row + 4].split());
        let [a, b] = zip_blocks(
            s,
            (early.0 + early.1).bitcast(),
            (late.0 + late.1).bitcast(),
        );
        (a.bitcast::<f32x8<_>>() + b.bitcast::<f32x8<_>>()).bitcast()
    });
    let columns = turn_blocks(s, rows);
    let [a, b, c, d] = fours!(|four| columns[four].bitcast::<f32x8<_>>());
    (a + b) + (c + d)
}

/// Hides from the compiler where `value` came from.
#[inline]
#[target_feature(enable = "avx2")]
fn opaque(mut value: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

/// The sums of neighbouring products.
#[inline(always)]
fn products(s: Avx2, range: CodeRange, mut codes: Words, mut inputs: Words) -> i16x16<Avx2> {
    if range.bits == 8 {
        inputs = avx2!(s, _mm256_sign_epi8, inputs, codes);
        codes = avx2!(s, _mm256_abs_epi8, codes);
    }
    avx2!(s, _mm256_maddubs_epi16, codes, inputs)
}

impl Isa for Avx2 {
    const FLOAT_TILE_TOKENS: usize = 6;
    const FETCHES_SINGLY: bool = true;

    /// Codes of eight bits would saturate, so they hand their signs to the inputs instead.
    #[inline(always)]
    fn bias(range: CodeRange) -> u8 {
        u8::from(range.signed && range.bits < 8) << (range.bits - 1)
    }

    #[inline(always)]
    fn dot(
        self,
        range: CodeRange,
        sums: i32x16<Self>,
        codes: u8x64<Self>,
        inputs: u8x64<Self>,
    ) -> i32x16<Self> {
        let (codes, inputs) = (halves(codes), halves(inputs));
        let early = products(self, range, codes[0], inputs[0]);
        let late = products(self, range, codes[1], inputs[1]);
        (sums.bitcast::<i16x32<Self>>() + early.combine(late)).bitcast()
    }

    /// Sixteen bits hold two products with a code of 128, and more with smaller ones.
    #[inline(always)]
    fn narrow_dots(range: CodeRange) -> Option<usize> {
        Some(128 >> range.bits.min(7))
    }

    #[inline(always)]
    fn settle(self, settled: i32x16<Self>, open: i32x16<Self>) -> i32x16<Self> {
        let ([early, late], ones) = (halves(open.to_bytes()), i16x16::splat(self, 1));
        let early: i32x8<Self> = avx2!(self, _mm256_madd_epi16, early, ones);
        let late: i32x8<Self> = avx2!(self, _mm256_madd_epi16, late, ones);
        settled + early.combine(late)
    }

    #[inline(always)]
    fn pin(self, sums: i32x16<Self>) -> i32x16<Self> {
        let (early, late) = sums.split();
        let early: i32x8<Self> = avx2!(self, opaque, early);
        let late: i32x8<Self> = avx2!(self, opaque, late);
        early.combine(late)
    }

    #[inline(always)]
    fn widen_f16(self, halves: u16x16<Self>) -> f32x16<Self> {
        let (low, high) = halves.split();
        let low: f32x8<Self> = avx2!(self, _mm256_cvtph_ps, low);
        let high: f32x8<Self> = avx2!(self, _mm256_cvtph_ps, high);
        low.combine(high)
    }

    #[inline(always)]
    fn deal(self, [a, b, c, d]: [u8x64<Self>; 4]) -> [u8x64<Self>; 4] {
        let (early, late) = (deal_half(self, a, b), deal_half(self, c, d));
        fours!(|four| early[four].combine(late[four]).to_bytes())
    }

    #[inline(always)]
    fn deal_nibbles(self, [low, high]: [u8x64<Self>; 2], wide: bool) -> [u8x64<Self>; 4] {
        let early = deal_half_of_nibbles(self, low, wide);
        let late = deal_half_of_nibbles(self, high, wide);
        fours!(|four| early[four].combine(late[four]).to_bytes())
    }

    #[inline(always)]
    fn turn(self, rows: &mut [Words; LANES]) {
        let blocks = fours!(|row| zip_blocks(self, rows[row], rows[row + 4]));
        rows[..4].copy_from_slice(&turn_blocks(self, fours!(|row| blocks[row][0])));
        rows[4..8].copy_from_slice(&turn_blocks(self, fours!(|row| blocks[row][1])));
    }

    #[inline(always)]
    fn totals(self, vectors: [f32x16<Self>; LANES]) -> f32x16<Self> {
        total_half(self, &vectors).combine(total_half(self, &vectors[8..]))
    }
}
