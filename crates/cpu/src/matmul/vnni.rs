//! Prompts' products on VNNI in vectors of 32 bytes, where one instruction does the work of two to
//! four of AVX2's.

use fearless_simd::Avx2;

use super::panel::CodedRun;
use super::scheme::Scheme;
use super::tiles::{Integers, Part, Tile, multiply_codes};
use super::{Inputs, Run, Sink};
use crate::simd::*;

/// What makes a code of eight bits unsigned. AVX2's narrower codes already are.
const FULL_BIAS: u8 = 128;

impl Integers for Vnni {
    #[inline(always)]
    fn dots<I: Isa, S: Scheme>(self, s: I, part: Part, inputs: &[&Run]) -> Tile<i32x16<I>> {
        let (coded, first, at) = part;
        let bias = match S::CODES.bits {
            8 => FULL_BIAS,
            _ => I::bias(S::CODES),
        };
        let mut dots: Tile<_> = [[i32x16::splat(s, 0); _]; _];
        for (dots, input) in dots.iter_mut().zip(inputs) {
            dots[0] = input.totals[S::SHARING - 1].unbias(s, bias, Some(first));
        }
        for group in first..first + S::SHARING {
            for four in 0..4 {
                let codes = load(s, &coded.codes[group][four][at..]);
                for (dots, input) in dots.iter_mut().zip(inputs) {
                    dots[0] = self.dot(s, dots[0], codes, input.codes[four][group]);
                }
            }
        }
        dots
    }
}

pub fn multiply<S: Scheme>(
    s: Avx2,
    vnni: Vnni,
    panel: &mut [CodedRun],
    inputs: &Inputs,
    sink: &mut Sink,
) {
    vnni.vectorize(
        #[inline(always)]
        |vnni| {
            if S::CODES.bits == 8 {
                for run in &mut *panel {
                    let codes: &mut [u8] = bytemuck::cast_slice_mut(&mut run.codes);
                    codes.iter_mut().for_each(|code| *code ^= FULL_BIAS);
                }
            }
            multiply_codes::<_, _, S>(s, vnni, panel, inputs, sink);
        },
    );
}
