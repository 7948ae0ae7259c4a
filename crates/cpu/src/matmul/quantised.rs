//! The unpacking of quantised weights, which decode and prompts share.
//!
//! A format is compiled twice for each instruction set: into [`unpack_all`], and into the product
//! with one token. Every other product is compiled for each [`Scheme`] only.

mod blocks;
mod codebooks;
mod indexed;
mod k_quants;
mod lanes;
mod streams;

use std::ops::Range;

pub use blocks::*;
use bytemuck::{Pod, Zeroable};
pub use indexed::*;
pub use k_quants::*;
use rorqual_ops::Format;
pub use streams::*;

use super::apart::padded;
use super::scheme::Scheme;
use super::{Ahead, GROUP, RUN, Weights};
use crate::simd::*;

/// [`RUN`] weights, laid out like a [`super::Run`]. A weight is `code * scale - minimum`, and
/// each code has had [`bias`] added.
pub struct Unpacked<I: Isa> {
    pub codes: [u8x64<I>; 4],
    pub scales: f32x16<I>,
    pub minimums: f32x16<I>,
}

/// Where a run starts, for the formats that keep something apart.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    weights: &'a Weights<'a>,
    row: usize,
    column: usize,
}

pub trait Quantised {
    type Scheme: Scheme;
    const FORMAT: Format;
    const RUN_BYTES: usize = Self::FORMAT.row_bytes(RUN);

    fn unpack<I: Isa>(s: I, bytes: &[u8], place: Place) -> Unpacked<I>;
}

/// Evaluates `body` with `F` as the type for a quantised format.
macro_rules! with_quantised {
    ($format:expr, $F:ident => $body:expr) => {
        with_quantised!($format, $F, $body, [2 3 4 5 6 8]
            Fp4 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Mxfp4 Q2K Q3K Q4K Q5K Q6K
            Iq1S Iq1M Iq2Xxs Iq2Xs Iq2S Iq3Xxs Iq3S Iq4Nl Iq4Xs)
    };
    ($format:expr, $F:ident, $body:expr, [$($bits:literal)*] $($name:ident)*) => {
        match $format {
            $(rorqual_ops::Format::Affine { bits: $bits, .. } => {
                type $F = $crate::matmul::quantised::Affine<$bits>;
                $body
            })*
            $(rorqual_ops::Format::$name => {
                type $F = $crate::matmul::quantised::$name;
                $body
            })*
            other => unreachable!("{other} is not quantised"),
        }
    };
}
pub(super) use with_quantised;

/// Evaluates `body` with `S` as the [`Scheme`] of a quantised format.
macro_rules! with_scheme {
    ($format:expr, $S:ident => $body:expr) => {{
        use $crate::matmul::quantised::{Quantised, with_quantised};
        with_quantised!($format, F => {
            type $S = <F as Quantised>::Scheme;
            $body
        })
    }};
}
pub(super) use with_scheme;

/// What the instruction set needs added to a format's codes.
#[inline(always)]
pub fn bias<I: Isa, F: Quantised>() -> u8 {
    I::bias(F::Scheme::CODES)
}

/// Unpacks one run of a row, and asks for the bytes that lie `ahead` of it.
#[inline(always)]
pub(super) fn unpack<I: Isa, F: Quantised>(
    s: I,
    weights: &Weights,
    (row, run): (usize, usize),
    ahead: Ahead,
) -> Unpacked<I> {
    let mut bytes = &weights.values[row * weights.row_bytes + run * F::RUN_BYTES..];
    ahead.of(bytes.as_ptr(), F::RUN_BYTES);
    // A row of small blocks may end within a run. The rest is then read from the next row, or
    // from padding, and given a scale of zero.
    let ragged = const { F::FORMAT.block_weights() < RUN };
    let spare: [u8; Q8_0::RUN_BYTES];
    if ragged && bytes.len() < F::RUN_BYTES {
        spare = padded(bytes);
        bytes = &spare;
    }
    let column = run * RUN;
    let place = Place {
        weights,
        row,
        column,
    };
    let mut unpacked = F::unpack(s, &bytes[..F::RUN_BYTES], place);
    let groups = (weights.columns - column) / GROUP;
    if ragged && groups < LANES {
        let within = u32x16::load_array(s, lanes!(|lane| lane as u32)).simd_lt(groups as u32);
        unpacked.scales = within.select(unpacked.scales, f32x16::splat(s, 0.0));
        unpacked.minimums = within.select(unpacked.minimums, f32x16::splat(s, 0.0));
    }
    unpacked
}

/// An [`Unpacked`] in memory. Only a scheme that has minimums sets them.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Staged {
    codes: [[u8; 4 * LANES]; 4],
    scales: [f32; LANES],
    minimums: [f32; LANES],
}

impl Staged {
    #[inline(always)]
    pub fn load<I: Isa>(&self, s: I) -> Unpacked<I> {
        let [a, b, c, d] = &self.codes;
        Unpacked {
            codes: [load(s, a), load(s, b), load(s, c), load(s, d)],
            scales: load(s, &self.scales),
            minimums: load(s, &self.minimums),
        }
    }
}

/// Unpacks `runs` of each of `rows` into `out`, row after row.
pub(super) fn unpack_all(
    set: InstructionSet,
    weights: &Weights,
    (rows, runs): (Range<usize>, Range<usize>),
    ahead: Ahead,
    out: &mut [Staged],
) {
    with_quantised!(weights.format, F => vectorized!(set, |s| {
        let (weights, mut out) = (*weights, out.iter_mut());
        for row in rows {
            for (run, staged) in runs.clone().zip(&mut out) {
                let run = unpack::<_, F>(s, &weights, (row, run), ahead);
                for (staged, &codes) in staged.codes.iter_mut().zip(&run.codes) {
                    store(codes, staged);
                }
                store(run.scales, &mut staged.scales);
                if <F as Quantised>::Scheme::HAS_MINIMUMS {
                    store(run.minimums, &mut staged.minimums);
                }
            }
        }
    }));
}
