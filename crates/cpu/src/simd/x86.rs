//! What the instruction sets of x86-64 have in common.

use std::arch::x86_64::*;

use bytemuck::cast;
use fearless_simd::Level;

use super::*;

pub fn detect() -> impl Iterator<Item = Token> {
    let level = Level::new();
    let wide = level.as_avx512().map(Token::Avx512);
    let avx2 = level.as_avx2();
    let vex = is_x86_feature_detected!("avxvnni");
    let evex = is_x86_feature_detected!("avx512vnni") && is_x86_feature_detected!("avx512vl");
    let encodings = [(vex, Encoding::Vex), (evex, Encoding::Evex)].into_iter();
    let vnni = encodings.filter(|&(found, _)| found);
    let vnni = vnni.filter_map(move |(_, encoding)| Some(Token::Vnni(avx2?, Vnni(encoding))));
    wide.into_iter().chain(vnni).chain(avx2.map(Token::Avx2))
}

#[derive(Clone, Copy, Debug)]
enum Encoding {
    /// Intel's Core has it since Alder Lake.
    Vex,
    /// Cascade Lake has it, but not all that [`Token::Avx512`] needs.
    Evex,
}

/// Proof that this machine has VNNI for vectors of 32 bytes, and all that AVX2's token proves.
#[derive(Clone, Copy, Debug)]
pub struct Vnni(Encoding);

impl Vnni {
    /// Compiles `body` for each encoding, with that as a constant. `fearless_simd`'s operations
    /// are inlined only into code that has every feature of their token.
    #[inline(always)]
    pub fn vectorize(self, body: impl FnOnce(Self)) {
        #[target_feature(enable = "avx2,bmi1,bmi2,cmpxchg16b,f16c,fma,lzcnt,movbe,popcnt,xsave")]
        #[target_feature(enable = "avxvnni")]
        fn vex(body: impl FnOnce(Vnni)) {
            body(Vnni(Encoding::Vex));
        }
        #[target_feature(enable = "avx2,bmi1,bmi2,cmpxchg16b,f16c,fma,lzcnt,movbe,popcnt,xsave")]
        #[target_feature(enable = "avx512vl,avx512vnni")]
        fn evex(body: impl FnOnce(Vnni)) {
            body(Vnni(Encoding::Evex));
        }
        // SAFETY: `detect` found what the encoding needs.
        unsafe {
            match self.0 {
                Encoding::Vex => vex(body),
                Encoding::Evex => evex(body),
            }
        }
    }

    /// Adds to each lane the products of its four unsigned `codes` and the four signed `inputs`.
    #[inline(always)]
    pub fn dot<I: Isa>(self, s: I, sums: i32x16<I>, codes: u32x16<I>, inputs: u32) -> i32x16<I> {
        let mut sums: [__m256i; 2] = cast(sums.to_array());
        let codes: [__m256i; 2] = cast(codes.to_array());
        let inputs: __m256i = cast([inputs; 8]);
        for (sums, codes) in sums.iter_mut().zip(codes) {
            // SAFETY: `detect` found the instruction, which touches only its operands.
            *sums = unsafe {
                match self.0 {
                    Encoding::Vex => _mm256_dpbusd_avx_epi32(*sums, codes, inputs),
                    Encoding::Evex => _mm256_dpbusd_epi32(*sums, codes, inputs),
                }
            };
        }
        i32x16::load_array(s, cast(sums))
    }
}

#[inline(always)]
pub fn prefetch(due: Due, address: *const u8) {
    // SAFETY: SSE is part of x86-64, and a prefetch cannot fault.
    unsafe {
        match due {
            Due::Now => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
            Due::Soon => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
        }
    }
}
