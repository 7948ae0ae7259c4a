//! Prompts' products on Arm's i8mm, which multiplies eight columns of two rows by two tokens.
//!
//! The eight are the same four of both groups of a pair, which lie side by side in a [`Run`].

use fearless_simd::Neon;

use super::panel::CodedRun;
use super::scheme::Scheme;
use super::tiles::{Integers, Part, Tile, multiply_codes};
use super::{Inputs, Run, Sink};
use crate::simd::*;

/// Puts a row's four of each group of a pair side by side. The first group then holds the first
/// eight rows of a vector, and the second the others.
fn pair_up(s: Neon, panel: &mut [CodedRun]) {
    for [first, second] in panel.iter_mut().flat_map(|run| run.codes.as_chunks_mut().0) {
        let first = first
            .as_flattened_mut()
            .as_chunks_mut::<LANES>()
            .0
            .iter_mut();
        for (first, second) in first.zip(second.as_flattened_mut().as_chunks_mut::<LANES>().0) {
            let (early, late) =
                load::<_, u32x16<_>>(s, first).interleave(load::<_, u32x16<_>>(s, second));
            store(early, first);
            store(late, second);
        }
    }
}

/// The sums over a pair of groups, for each of two tokens.
#[inline(always)]
fn two_tokens<I: Isa>(s: I, i8mm: I8mm, part: Part, tokens: [&Run; 2]) -> (i32x16<I>, i32x16<I>) {
    let (coded, group, at) = part;
    let mut sums = [i32x16::splat(s, 0); 2];
    for four in 0..4 {
        let eights = tokens.map(|run| bytemuck::cast_slice(&run.codes[four])[group / 2]);
        for (sums, codes) in sums.iter_mut().zip(&coded.codes[group..group + 2]) {
            *sums = i8mm.multiply(s, *sums, load(s, &codes[four][at..]), eights);
        }
    }
    sums[0].deinterleave(sums[1])
}

impl Integers for I8mm {
    /// For three tokens or four. A loop over their pairs would keep the sums in memory.
    #[inline(always)]
    fn dots<I: Isa, S: Scheme>(self, s: I, part: Part, inputs: &[&Run]) -> Tile<i32x16<I>> {
        const { assert!(I::TILE_VECTORS == 1 && I::TILE_TOKENS == 4) };
        let mut dots: Tile<_> = [[i32x16::splat(s, 0); _]; _];
        let last = inputs[inputs.len() - 1];
        (dots[0][0], dots[1][0]) = two_tokens(s, self, part, [inputs[0], inputs[1]]);
        (dots[2][0], dots[3][0]) = two_tokens(s, self, part, [inputs[2], last]);
        dots
    }
}

/// For a scheme whose pairs of groups share a scale.
pub fn multiply<S: Scheme>(
    s: Neon,
    i8mm: I8mm,
    panel: &mut [CodedRun],
    inputs: &Inputs,
    sink: &mut Sink,
) {
    pair_up(s, panel);
    multiply_codes::<_, _, S>(s, i8mm, panel, inputs, sink);
}
