//! The unpacking of quantised weights, which decode and prompts share.

mod formats;

pub use formats::*;
use rorqual_ops::Format;

use super::{Ahead, GROUP, RUN, Weights};

use crate::simd::*;

/// [`RUN`] weights, laid out like a [`super::Run`]. A weight is `code * scale - minimum`.
pub struct Unpacked<I: Isa> {
    pub codes: [u8x64<I>; 4],
    pub scales: f32x16<I>,
    pub minimums: f32x16<I>,
}

/// What neighbouring groups have in common. A panel's product gains from it.
#[derive(Clone, Copy)]
pub enum Scheme {
    /// Signed codes, with a scale for each group.
    Signed,
    /// Signed codes, with a scale for each pair of groups.
    SignedPairs,
    /// Small codes, with a scale for each pair and a minimum for each group.
    Affine,
    /// Small codes, with a scale and a minimum for each pair.
    AffinePairs,
}

impl Scheme {
    #[inline(always)]
    pub const fn is_affine(self) -> bool {
        matches!(self, Self::Affine | Self::AffinePairs)
    }
}

pub trait Quantised {
    const FORMAT: Format;
    const SCHEME: Scheme = Scheme::SignedPairs;
    const RUN_BYTES: usize = Self::FORMAT.row_bytes(RUN);

    /// `apart` holds the scales of a format that stores them apart.
    fn unpack<I: Isa>(s: I, bytes: &[u8], apart: [u8; 8]) -> Unpacked<I>;
}

/// Evaluates `body` with `F` as the type for a quantised format.
macro_rules! with_quantised {
    ($format:expr, $F:ident => $body:expr) => {
        with_quantised!($format, $F, $body, Fp4 Q8_0 Mxfp4 Iq2Xxs Q2K Q4K Q6K)
    };
    ($format:expr, $F:ident, $body:expr, $($name:ident)*) => {
        match $format {
            $(rorqual_ops::Format::$name => {
                type $F = $crate::matmul::quantised::$name;
                $body
            })*
            other => unreachable!("{other} is not quantised"),
        }
    };
}
pub(super) use with_quantised;

pub fn scheme(format: Format) -> Scheme {
    with_quantised!(format, F => F::SCHEME)
}

/// `bytes`, filled up with zeros.
#[cold]
fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    let mut all = [0; N];
    all[..bytes.len()].copy_from_slice(bytes);
    all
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
    let mut apart = [0; 8];
    if const { F::FORMAT.scale_bytes(1, RUN) > 0 } {
        let scales = &weights.scales[(row * weights.columns + run * RUN) / 32..];
        apart = scales
            .first_chunk()
            .map_or_else(|| padded(scales), |eight| *eight);
    }
    let mut unpacked = F::unpack(s, &bytes[..F::RUN_BYTES], apart);
    let groups = (weights.columns - run * RUN) / GROUP;
    if ragged && groups < LANES {
        let within = u32x16::load_array(s, lanes!(|lane| lane as u32)).simd_lt(groups as u32);
        unpacked.scales = within.select(unpacked.scales, f32x16::splat(s, 0.0));
    }
    unpacked
}
