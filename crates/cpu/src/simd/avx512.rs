//! AVX-512 with VNNI, VBMI and GFNI.

use std::arch::x86_64::*;

use fearless_simd::Avx512;

use super::*;

impl Isa for Avx512 {
    const TILE_VECTORS: usize = 2;
    const TILE_TOKENS: usize = 6;

    #[inline(always)]
    fn bias(range: CodeRange) -> u8 {
        if range.signed { 128 } else { 0 }
    }

    #[inline(always)]
    fn dot(
        self,
        _: CodeRange,
        sums: i32x16<Self>,
        codes: u8x64<Self>,
        inputs: u8x64<Self>,
    ) -> i32x16<Self> {
        // SAFETY: the token proves VNNI.
        unsafe { _mm512_dpbusd_epi32(sums.into(), codes.into(), inputs.into()) }.simd_into(self)
    }

    #[inline(always)]
    fn widen_f16(self, halves: u16x16<Self>) -> f32x16<Self> {
        // SAFETY: the token proves AVX-512.
        unsafe { _mm512_cvtph_ps(halves.into()) }.simd_into(self)
    }

    #[inline(always)]
    fn extract(self, bytes: u8x64<Self>, field: Field) -> u8x64<Self> {
        // A matrix of bits for each pair of lanes, whose byte `7 - i` picks bit `i` of the result.
        const IDENTITY: u64 = 0x0102_0408_1020_4080;
        let rows = (IDENTITY & !(u64::MAX >> (8 * field.bits))) >> (8 * field.to);
        let shifts = u32x16::load_array(self, field.from).bitcast::<u64x8<Self>>() >> 32;
        let matrices = u64x8::splat(self, rows) << shifts;
        // SAFETY: the token proves GFNI.
        unsafe { _mm512_gf2p8affine_epi64_epi8::<0>(bytes.into(), matrices.into()) }.simd_into(self)
    }

    #[inline(always)]
    fn fields(self, words: u32x16<Self>, first: u32, bits: u32) -> u8x64<Self> {
        let starts = u64::from(first * 0x0101_0101 + bits * 0x0302_0100);
        let starts = u64x8::splat(self, starts | (starts + 0x2020_2020) << 32);
        // SAFETY: the token proves VBMI.
        unsafe { _mm512_multishift_epi64_epi8(starts.into(), words.into()) }.simd_into(self)
    }

    #[inline(always)]
    fn translate(self, table: u8x16<Self>, nibbles: u8x64<Self>) -> u8x64<Self> {
        // SAFETY: the token proves VBMI.
        unsafe { _mm512_permutexvar_epi8(nibbles.into(), u8x64::block_splat(table).into()) }
            .simd_into(self)
    }

    #[inline(always)]
    fn look_up<const N: usize>(self, table: &[u16; N], indices: u16x32<Self>) -> u16x32<Self> {
        if N > 1024 {
            let indices: u32x16<Self> = indices.bitcast();
            let (even, odd) = (
                gather(self, table, indices),
                gather(self, table, indices >> 16),
            );
            return (even & 0xffff | odd << 16).bitcast();
        }
        // Each instruction looks among 64 entries, and each higher bit halves the candidates.
        let mut found = [indices; 16];
        for (found, entries) in found.iter_mut().zip(table.as_chunks::<64>().0) {
            let low: u16x32<Self> = load(self, entries);
            let high: u16x32<Self> = load(self, &entries[32..]);
            // SAFETY: the token proves AVX-512BW.
            *found = unsafe { _mm512_permutex2var_epi16(low.into(), indices.into(), high.into()) }
                .simd_into(self);
        }
        for bit in 6..N.ilog2() {
            let clear = (indices & (1 << bit)).simd_eq(0);
            for pair in 0..found.len() / 2 {
                found[pair] = clear.select(found[2 * pair], found[2 * pair + 1]);
            }
        }
        found[0]
    }
}

/// Each lane's low half gets the entry at its index modulo `N`.
#[inline(always)]
fn gather<const N: usize>(s: Avx512, table: &[u16; N], indices: u32x16<Avx512>) -> u32x16<Avx512> {
    let pairs = indices & (N as u32 - 2);
    // SAFETY: the token proves AVX-512, and an index of at most `N - 2` has two entries to read.
    let both = unsafe { _mm512_i32gather_epi32::<2>(pairs.into(), table.as_ptr().cast()) };
    let both: u32x16<Avx512> = both.simd_into(s);
    both >> (indices << 4 & 16)
}
