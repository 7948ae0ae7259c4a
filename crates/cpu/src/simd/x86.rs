//! What the instruction sets of x86-64 have in common.

use std::arch::x86_64::*;

use fearless_simd::Level;

use super::*;

pub fn detect() -> impl Iterator<Item = Token> {
    let level = Level::new();
    let wide = level.as_avx512().map(Token::Avx512);
    wide.into_iter().chain(level.as_avx2().map(Token::Avx2))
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
