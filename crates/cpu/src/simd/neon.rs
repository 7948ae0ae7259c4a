//! NEON with the dot-product extension, and with i8mm, for which stable Rust has no intrinsics.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;
use fearless_simd::{Level, Neon};

use super::*;

pub fn detect() -> impl Iterator<Item = Token> {
    let neon = (Level::new().as_neon()).filter(|_| is_aarch64_feature_detected!("dotprod"));
    let i8mm = neon.filter(|_| is_aarch64_feature_detected!("i8mm"));
    let i8mm = i8mm.map(|neon| Token::I8mm(neon, I8mm(())));
    i8mm.into_iter().chain(neon.map(Token::Neon))
}

/// Compiles `body` with the dot-product extension, which `fearless_simd` leaves out.
#[inline]
#[target_feature(enable = "dotprod")]
pub fn vectorize<R>(body: impl FnOnce() -> R) -> R {
    body()
}

/// Proof that this machine multiplies matrices of bytes.
#[derive(Clone, Copy, Debug)]
pub struct I8mm(());

impl I8mm {
    /// Adds to lane `2 * r + t` the product of the `r`th eight `codes` and the eight bytes of
    /// `inputs[t]`. All are signed.
    #[inline(always)]
    pub fn multiply<I: Isa>(
        self,
        s: I,
        sums: i32x16<I>,
        codes: u32x16<I>,
        inputs: [u64; 2],
    ) -> i32x16<I> {
        let mut sums: [int32x4_t; 4] = cast(sums.to_array());
        let codes: [uint8x16_t; 4] = cast(codes.to_array());
        let inputs: uint8x16_t = cast(inputs);
        for quarter in 0..4 {
            // SAFETY: `detect` found the instruction, which touches only its operands.
            unsafe {
                asm!(
                    ".arch_extension i8mm",
                    "smmla {0:v}.4s, {1:v}.16b, {2:v}.16b",
                    inout(vreg) sums[quarter],
                    in(vreg) codes[quarter],
                    in(vreg) inputs,
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
        }
        i32x16::load_array(s, cast(sums))
    }
}

#[inline(always)]
pub fn prefetch(due: Due, address: *const u8) {
    // SAFETY: a prefetch cannot fault, and changes nothing.
    unsafe {
        match due {
            Due::Now => asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack)),
            Due::Soon => asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack)),
        }
    }
}

impl Isa for Neon {
    const FETCHES_SINGLY: bool = true;

    #[inline(always)]
    fn dot(
        self,
        _: CodeRange,
        sums: i32x16<Self>,
        codes: u8x64<Self>,
        inputs: u8x64<Self>,
    ) -> i32x16<Self> {
        let mut sums: [int32x4_t; 4] = cast(sums.to_array());
        let codes: [int8x16_t; 4] = cast(codes.to_array());
        let inputs: [int8x16_t; 4] = cast(inputs.to_array());
        for quarter in 0..4 {
            // SAFETY: `detect` found the extension.
            sums[quarter] = unsafe { vdotq_s32(sums[quarter], codes[quarter], inputs[quarter]) };
        }
        i32x16::load_array(self, cast(sums))
    }

    #[inline(always)]
    fn widen_f16(self, halves: u16x16<Self>) -> f32x16<Self> {
        let halves: [uint16x4_t; 4] = cast(halves.to_array());
        // SAFETY: the conversion is part of NEON.
        let floats = fours!(|four| unsafe { vcvt_f32_f16(vreinterpret_f16_u16(halves[four])) });
        f32x16::load_array(self, cast(floats))
    }
}
